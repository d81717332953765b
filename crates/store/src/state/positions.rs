//! All groups' positions, in memory and in their file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use segment::fs;

use super::position_journal::{self, Journal, Steps, StoredJournal};
use crate::broker::config::{self, MAX_FILE_BYTES, POSITIONS};
use crate::broker::offset_file::OffsetFile;
use crate::derive::catalog::Catalog;
use crate::disk::paths::Paths;
use crate::{Error, ErrorKind, QueueOffset, Result};

pub(crate) type QueuePositions = BTreeMap<u32, QueueOffset>;

/// A moment in the life of one reader. It lets the next commit take only the queues that were read since.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReaderMark {
    pub(crate) epoch: u64,
    pub(crate) moves: usize,
}

#[derive(Debug)]
pub(crate) struct Positions {
    paths: Paths,
    table: Mutex<Table>,
    /// `None` once the store is closed. Held while saving.
    saved: Mutex<Option<Saved>>,
}

#[derive(Debug)]
struct Table {
    /// A file that makes no sense is never written over: groups fail instead, and the rest of the store works.
    file: Result<OffsetFile>,
    version: u64,
    /// `None` once there is a change that the journal cannot take.
    unsaved: Option<Steps>,
    /// By key, if nothing but that reader's commit has changed it since.
    marks: HashMap<String, ReaderMark>,
    /// Positions were moved back, so the file is copied before it is first replaced.
    is_copy_due: bool,
}

/// What is on the disk.
#[derive(Debug)]
struct Saved {
    version: u64,
    /// `None` if the next save must write the whole file.
    journal: Option<Journal>,
    may_have_journal: bool,
}

impl Positions {
    pub(crate) fn load(paths: &Paths, catalog: &Catalog, warnings: &mut Vec<String>) -> Result<Self> {
        let (table, may_have_journal) = read_table(paths, catalog, warnings)?;
        let saved = Saved { version: 0, journal: None, may_have_journal };
        Ok(Self { paths: paths.clone(), table: Mutex::new(table), saved: Mutex::new(Some(saved)) })
    }

    /// What a writer has to say if loading moved positions back.
    pub(crate) fn warning(&self) -> Result<Option<String>> {
        let cause = "some positions lie past the ends of their queues, and are moved back; the file is first copied to";
        Ok(self.due_copy()?.map(|copy| format!("{}: {cause} {}", self.paths.positions().display(), copy.display())))
    }

    fn due_copy(&self) -> Result<Option<PathBuf>> {
        if !self.table().is_copy_due {
            return Ok(None);
        }
        let number = |entry: &fs::DirEntry| {
            entry.name()?.strip_prefix("consumerOffset-")?.strip_suffix(".json")?.parse::<u32>().ok()
        };
        let copies = self.paths.own().join("saved");
        let last = fs::list(&copies)?.iter().filter_map(number).max().unwrap_or(0);
        Ok(Some(copies.join(format!("consumerOffset-{}.json", u64::from(last) + 1))))
    }

    /// Takes in what a writer in another process has committed.
    pub(crate) fn reload(&self, catalog: &Catalog) -> Result<()> {
        *self.table() = read_table(&self.paths, catalog, &mut Vec::new())?.0;
        Ok(())
    }

    /// Fails if the file makes no sense.
    pub(crate) fn check(&self) -> Result<()> {
        self.table().file.as_ref().map(drop).map_err(Error::clone)
    }

    pub(crate) fn of(&self, topic: &str, group: &str) -> QueuePositions {
        let table = self.table();
        table.file.as_ref().ok().and_then(|file| file.table.get(&key(topic, group))).map(typed).unwrap_or_default()
    }

    pub(crate) fn in_queue(&self, topic: &str, group: &str, queue_id: u32) -> Option<QueueOffset> {
        let offset =
            *self.table().file.as_ref().ok()?.table.get(&key(topic, group))?.get(&queue_id.try_into().ok()?)?;
        offset.try_into().ok().map(QueueOffset::new)
    }

    /// By topic and group.
    pub(crate) fn all(&self) -> Result<Vec<(String, String, QueuePositions)>> {
        let table = self.table();
        let entries = table.file.as_ref().map_err(Error::clone)?.table.iter();
        let split = |(key, queues): (&String, _)| {
            key.split_once('@').map(|(topic, group)| (topic.into(), group.into(), typed(queues)))
        };
        Ok(entries.filter_map(split).collect())
    }

    /// `positions` is given the mark of the last commit, and may leave out what has not moved since. `still_applies` is
    /// asked under the lock, so a deletion of the topic cannot come between it and the change.
    pub(crate) fn set<P: IntoIterator<Item = (u32, QueueOffset)>>(
        &self,
        topic: &str,
        group: &str,
        mark: Option<ReaderMark>,
        positions: impl FnOnce(Option<ReaderMark>) -> P,
        still_applies: impl FnOnce() -> bool,
    ) -> Result<()> {
        let key = key(topic, group);
        let Table { file, version, unsaved, marks, .. } = &mut *self.table();
        let file = file.as_mut().map_err(|error| error.clone())?;
        let mut positions = positions(marks.get(&key).copied()).into_iter().peekable();
        if positions.peek().is_none() || !still_applies() {
            return Ok(());
        }
        let queues = file.table.entry(key.clone()).or_default();
        for (id, offset) in positions.map(|(id, offset)| (id.cast_signed(), offset.get().cast_signed())) {
            let from = queues.insert(id, offset);
            *version += u64::from(from != Some(offset));
            match unsaved {
                Some(steps) if from < Some(offset) => steps.add(&key, id, (from, offset)),
                _ if from > Some(offset) => *unsaved = None,
                _ => {}
            }
        }
        match mark {
            Some(mark) => marks.insert(key, mark),
            None => marks.remove(&key),
        };
        Ok(())
    }

    /// `delete` runs under the lock, or a new reader could take the old positions for those of the name's next topic.
    pub(crate) fn remove_topic(&self, topic: &str, delete: impl FnOnce()) {
        let mut table = self.table();
        delete();
        let prefix = key(topic, "");
        // If the file makes no sense, opening the store drops these positions once it does.
        let from_prefix = table.file.iter().flat_map(|file| file.table.range(prefix.clone()..).map(|(key, _)| key));
        let keys = from_prefix.take_while(|key| key.starts_with(&prefix)).cloned().collect();
        table.remove_keys(keys);
    }

    pub(crate) fn remove(&self, is_removed: impl Fn(&str, &str) -> bool) -> Result<()> {
        self.check().map(|()| self.table().remove(is_removed))
    }

    /// Makes all changes so far durable. Callers that wait at the same time share one write.
    pub(crate) fn save(&self) -> Result<()> {
        self.save_as(false)
    }

    /// Like [`save`](Self::save), and leaves them all in the file that a broker reads.
    pub(crate) fn save_for_broker(&self) -> Result<()> {
        self.save_as(true)
    }

    fn save_as(&self, is_for_broker: bool) -> Result<()> {
        let wanted = self.table().version;
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        let closed = || Error::in_file(ErrorKind::Closed, &self.paths.positions(), "the store is closed");
        let saved = saved.as_mut().ok_or_else(closed)?;
        let has_lines = saved.journal.as_ref().is_some_and(|journal| !journal.is_empty());
        if saved.version >= wanted && !(is_for_broker && has_lines) {
            return Ok(());
        }
        // After any failure from here on, the next save writes the whole file.
        if let Some(journal) = saved.journal.take().filter(|_| !is_for_broker) {
            let (steps, version) = self.table().take_unsaved();
            let had_journal = std::mem::replace(&mut saved.may_have_journal, true);
            saved.journal = steps.map_or(Ok(None), |steps| journal.add(&steps, &self.paths))?;
            if saved.journal.is_some() {
                saved.version = version;
                return Ok(());
            }
            saved.may_have_journal = had_journal;
        }
        saved.version = 0;
        let (text, version) = {
            let mut table = self.table();
            (table.file.as_ref().map_err(Error::clone)?.to_text(), table.take_unsaved().1)
        };
        self.write_file(&text)?;
        if saved.may_have_journal {
            position_journal::remove(&self.paths)?;
        }
        *saved = Saved { version, journal: Some(Journal::after(&text)), may_have_journal: false };
        Ok(())
    }

    fn write_file(&self, text: &str) -> Result<()> {
        let path = self.paths.positions();
        let staging = self.paths.staging();
        if let Some(copy) = self.due_copy()? {
            copy.parent().map_or(Ok(()), fs::create_dir_durably)?;
            fs::replace(&copy, &staging, &fs::read(&path, MAX_FILE_BYTES)?.unwrap_or_default())?;
            self.table().is_copy_due = false;
        }
        fs::create_dir_durably(&self.paths.config())?;
        Ok(fs::replace(&path, &staging, text.as_bytes())?)
    }

    /// Saves, and sees to it that a group that outlives the store writes nothing without the lock.
    pub(crate) fn close(&self) -> Result<()> {
        let outcome = self.save_for_broker();
        *self.saved.lock().unwrap_or_else(PoisonError::into_inner) = None;
        outcome
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// With the version that they lead to.
    fn take_unsaved(&mut self) -> (Option<Steps>, u64) {
        (self.unsaved.replace(Steps::default()), self.version)
    }

    fn remove(&mut self, is_removed: impl Fn(&str, &str) -> bool) {
        let keys = self.file.iter().flat_map(|file| file.table.keys());
        let removed = keys.filter(|key| key.split_once('@').is_some_and(|(topic, group)| is_removed(topic, group)));
        self.remove_keys(removed.cloned().collect());
    }

    fn remove_keys(&mut self, keys: Vec<String>) {
        for key in keys {
            self.file.iter_mut().for_each(|file| _ = file.table.remove(&key));
            self.marks.remove(&key);
            self.unsaved = None;
            self.version += 1;
        }
    }
}

/// The part of a queue's stored range that a group has yet to read. Without a position, that is all of it.
pub(crate) fn unread(stored: Range<QueueOffset>, position: Option<QueueOffset>) -> Range<QueueOffset> {
    stored.start.max(position.unwrap_or_default()).min(stored.end)..stored.end
}

fn key(topic: &str, group: &str) -> String {
    format!("{topic}@{group}")
}

fn typed(queues: &BTreeMap<i32, i64>) -> QueuePositions {
    queues
        .iter()
        .filter_map(|(&id, &offset)| Some((id.try_into().ok()?, QueueOffset::new(offset.try_into().ok()?))))
        .collect()
}

/// Also says whether there was a journal.
fn read_table(paths: &Paths, catalog: &Catalog, warnings: &mut Vec<String>) -> Result<(Table, bool)> {
    let journal = StoredJournal::read(paths)?;
    let mut file = read_file(&paths.positions(), warnings)?;
    if let Err(error) = &file {
        let until = if error.kind() == ErrorKind::Damaged { " until the store is repaired" } else { "" };
        warnings.push(format!("{error}; consumer groups cannot be used{until}"));
    }
    let mut version = 0;
    if let (Some(journal), Ok(file)) = (&journal, &mut file) {
        warnings.extend(journal.apply_to(file, paths));
        version += 1;
    }
    let mut table = Table { file, version, unsaved: None, marks: HashMap::default(), is_copy_due: false };
    let is_deleted = |topic: &str| catalog.deleted_before(topic).get() > 0 && !catalog.has_messages(topic);
    table.remove(|topic, _| !catalog.admits(topic) || is_deleted(topic));
    table.is_copy_due = table.file.as_mut().is_ok_and(|file| fit(file, catalog));
    table.version += u64::from(table.is_copy_due);
    Ok((table, journal.is_some()))
}

fn read_file(path: &Path, warnings: &mut Vec<String>) -> Result<Result<OffsetFile>> {
    let loaded = config::load(path.parent().unwrap_or(path), POSITIONS)?;
    let used =
        |backup: PathBuf| format!("{}: it is missing or damaged, so {} is used", path.display(), backup.display());
    warnings.extend(loaded.backup.map(used));
    Ok(loaded.content.map(Option::unwrap_or_default))
}

/// A position past a queue's end would skip the messages that are appended next. Says whether there was one.
fn fit(file: &mut OffsetFile, catalog: &Catalog) -> bool {
    let mut is_changed = false;
    for (key, queues) in &mut file.table {
        let Some((topic, _)) = key.split_once('@') else { continue };
        for (&id, offset) in queues {
            let end =
                catalog.queue(topic, id.cast_unsigned()).map_or(0, |queue| queue.max_offset().get().cast_signed());
            is_changed |= *offset > end;
            *offset = end.min(*offset);
        }
    }
    is_changed
}
