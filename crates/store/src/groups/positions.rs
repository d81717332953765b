//! Shares the table of positions between threads, and saves it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use segment::fs;

use super::advances::Advances;
use super::file::{PositionFile, PositionMap, QueuePositions, Subscription};
use super::stored::{self, Journal, StoredPositions, replace_both};
use super::table::PositionTable;
use crate::catalog::Catalog;
use crate::catalog::view::Current;
use crate::dir::Paths;
use crate::dir::json::MAX_FILE_BYTES;
use crate::jobs::is_hold_group;
use crate::sync::IgnorePoison;
use crate::{Error, PhysicalOffset, QueueOffset, Result};

/// How many saves rewrite a small `consumerOffset.json` before further saves append to the journal instead. The count
/// restarts when [`Positions::save_for_broker`] finds the journal empty. A broker cannot read the journal, so this
/// keeps the broker's file up to date for programs that seldom commit.
const SMALL_FILE_REWRITES: u32 = 8;

/// The positions of all groups: the table in memory, and the state of its files on disk.
#[derive(Debug)]
pub(crate) struct Positions {
    paths: Paths,
    current: Arc<Current>,
    table: Mutex<PositionTable>,
    /// `None` once the store is closed. This lock is held during a save.
    saved: Mutex<Option<Saved>>,
}

/// The state of the position files on disk.
#[derive(Debug)]
struct Saved {
    /// The value that the in-memory position table's change counter had when the table was last saved.
    version: u64,
    /// The file to which a save appends just the changed positions, instead of rewriting `consumerOffset.json`. `None`
    /// if the next save must rewrite `consumerOffset.json`.
    journal: Option<Journal>,
    /// True if a journal (the file of position changes since `consumerOffset.json` was last written) may exist on disk.
    /// The journal must then be removed after `consumerOffset.json` is rewritten.
    may_have_journal: bool,
    /// True if `consumerOffset.json` was damaged when it was loaded, or had positions past the ends of their queues.
    /// Saving would lose that data, so the file is first copied to `mqsilo/saved`.
    must_keep_old_file: bool,
    /// How often `consumerOffset.json` has been rewritten since a merge last found the journal empty.
    rewrites: u32,
}

impl Positions {
    pub(crate) fn new(paths: &Paths, current: Arc<Current>, stored: StoredPositions, advances: &Advances) -> Self {
        let (may_have_journal, is_damaged) = (stored.has_journal, stored.is_damaged);
        let table = PositionTable::new(stored, advances, &current.view().catalog);
        let saved = Saved {
            version: 0,
            journal: None,
            may_have_journal,
            must_keep_old_file: is_damaged || table.has_moved_back(),
            rewrites: 0,
        };
        Self { paths: paths.clone(), current, table: Mutex::new(table), saved: Mutex::new(Some(saved)) }
    }

    /// Returns a warning if some positions lay past the ends of their queues when they were loaded, and were therefore
    /// moved back. A writable store reports this warning, which says where the old file is copied to.
    pub(crate) fn warning(&self) -> Result<Option<String>> {
        let cause = "some positions lie past the ends of their queues, and are moved back; the file is first copied to";
        let has_moved_back = self.table().has_moved_back();
        let kept = has_moved_back.then(|| self.place_for_old_file()).transpose()?;
        Ok(kept.map(|kept| format!("{}: {cause} {}", self.paths.positions().display(), kept.display())))
    }

    fn place_for_old_file(&self) -> Result<PathBuf> {
        Ok(fs::next_numbered(&self.paths.saved(), "consumerOffset-", ".json", 1)?)
    }

    /// Replaces the in-memory consumer group positions with those that a writer in another process has committed.
    pub(crate) fn replace(&self, stored: StoredPositions, advances: &Advances, catalog: &Catalog) {
        *self.table() = PositionTable::new(stored, advances, catalog);
    }

    /// Fails if the stored positions could not be loaded, for example because the file is corrupt.
    pub(crate) fn check(&self) -> Result<()> {
        self.table().file().map(drop)
    }

    pub(crate) fn of(&self, topic: &str, group: &str) -> QueuePositions {
        self.table().queues(&Subscription::new(topic, group)).cloned().unwrap_or_default()
    }

    pub(crate) fn in_queue(&self, topic: &str, group: &str, queue_id: u32) -> Option<QueueOffset> {
        self.table().position(&Subscription::new(topic, group), queue_id)
    }

    /// Returns the log offset at which the last transaction that moved a group ends.
    pub(crate) fn log_offset(&self) -> PhysicalOffset {
        self.table().file().map(PositionFile::log_offset).unwrap_or_default()
    }

    /// Returns a copy of all consumer group positions, and the log's end offset at the same moment: the copy reflects
    /// all transactions before that offset, and none after it. The copy is `None` if the positions could not be loaded
    /// from disk.
    pub(crate) fn snapshot_with_log_end(&self) -> (Option<PositionFile>, PhysicalOffset) {
        let table = self.table();
        (table.file().ok().cloned(), self.current.view().catalog.visible_end())
    }

    /// Returns a copy of all positions.
    pub(crate) fn all(&self) -> Result<PositionMap> {
        Ok(self.table().file()?.table.clone())
    }

    /// Returns true if any of the groups belongs to a work queue. Unreadable positions count as none, so that they do
    /// not fail a write that fits.
    pub(crate) fn has_work_queue(&self) -> bool {
        self.table().file().is_ok_and(|file| file.table.keys().any(|subscription| is_hold_group(subscription.group())))
    }

    /// Makes all changes so far durable. Callers that wait at the same time share one write.
    pub(crate) fn save(&self) -> Result<()> {
        let wanted = self.table().version();
        self.save_up_to(wanted, false)
    }

    /// Like [`save`](Self::save), but writes only if a transaction has set a position that is so far recorded only in
    /// the commit log.
    pub(crate) fn save_transacted(&self) -> Result<()> {
        let wanted = self.table().transacted_version();
        self.save_up_to(wanted, false)
    }

    /// Like [`save`](Self::save), but also merges the journal of recent changes into `consumerOffset.json`, because a
    /// broker reads only that file.
    pub(crate) fn save_for_broker(&self) -> Result<()> {
        let wanted = self.table().version();
        self.save_up_to(wanted, true)
    }

    /// Like [`save_for_broker`](Self::save_for_broker) if `consumerOffset.json` is small, so that rewriting it is
    /// cheap, and otherwise like [`save`](Self::save).
    pub(crate) fn save_periodically(&self) -> Result<()> {
        let saved = self.saved.lock().ignore_poison();
        let is_small = saved.as_ref().and_then(|it| it.journal.as_ref()).is_some_and(Journal::is_for_small_file);
        drop(saved);
        if is_small { self.save_for_broker() } else { self.save() }
    }

    /// Saves the in-memory positions, unless the table's change counter was already at least `wanted` at the last save.
    /// If possible, only the changes are appended to the journal file. Otherwise, or if `is_for_broker` is set, all of
    /// `consumerOffset.json` is rewritten.
    fn save_up_to(&self, wanted: u64, is_for_broker: bool) -> Result<()> {
        let mut saved = self.saved.lock().ignore_poison();
        let saved = saved.as_mut().ok_or_else(|| Error::closed(&self.paths.positions()))?;
        let has_lines = saved.journal.as_ref().is_some_and(|journal| !journal.is_empty());
        if is_for_broker && !has_lines {
            saved.rewrites = 0;
        }
        if saved.version >= wanted && !(is_for_broker && has_lines) {
            return Ok(());
        }
        // Take the journal out of `saved`, so that after any failure below, the next save writes the whole file.
        let pays_off = |it: &Journal| !it.is_for_small_file() || saved.rewrites >= SMALL_FILE_REWRITES;
        if let Some(journal) = saved.journal.take().filter(|journal| !is_for_broker && pays_off(journal)) {
            let (steps, version) = self.table().take_unsaved();
            self.sync_log()?;
            let had_journal = std::mem::replace(&mut saved.may_have_journal, true);
            saved.journal = steps.map_or(Ok(None), |steps| journal.add(&steps, &self.paths))?;
            if saved.journal.is_some() {
                saved.version = version;
                self.table().note_saved(version);
                return Ok(());
            }
            saved.may_have_journal = had_journal;
        }
        saved.version = 0;
        let (text, version) = {
            let mut table = self.table();
            (table.file()?.to_text(), table.take_unsaved().1)
        };
        self.sync_log()?;
        if saved.must_keep_old_file {
            self.keep_old_file()?;
            saved.must_keep_old_file = false;
        }
        replace_both(&self.paths, text.as_bytes())?;
        if saved.may_have_journal {
            stored::remove_journal(&self.paths)?;
        }
        let (journal, rewrites) = (Some(Journal::after(&text)), saved.rewrites.saturating_add(1));
        *saved = Saved { version, journal, may_have_journal: false, must_keep_old_file: false, rewrites };
        self.table().note_saved(version);
        Ok(())
    }

    /// Syncs the part of the log that saved positions must not outlive:
    ///
    /// - The last transaction that moved a group, whose positions would otherwise survive without its messages.
    /// - The first message of a topic that was deleted and is used again. Without it, recovery would take the positions
    ///   for leftovers from before the deletion, and drop them together with the group's subscription.
    fn sync_log(&self) -> Result<()> {
        let view = self.current.view();
        let outcome = view.log.sync_to(self.log_offset().max(view.catalog.recreated_to()));
        self.current.waiters.synced.notify();
        Ok(outcome?)
    }

    fn keep_old_file(&self) -> Result<()> {
        let kept = self.place_for_old_file()?;
        if let Some(bytes) = fs::read(&self.paths.positions(), MAX_FILE_BYTES)? {
            fs::create_dir_durably(&self.paths.saved())?;
            fs::replace(&kept, &self.paths.staging(), &bytes)?;
        }
        Ok(())
    }

    /// Saves the positions and rejects all later saves, so that a `Group` that outlives the store cannot write files
    /// after the store's lock is released.
    pub(crate) fn close(&self) -> Result<()> {
        let outcome = self.save_for_broker();
        *self.saved.lock().ignore_poison() = None;
        outcome
    }

    /// Locks the table. Hold one guard across both a check and the change that depends on it.
    pub(crate) fn table(&self) -> MutexGuard<'_, PositionTable> {
        self.table.lock().ignore_poison()
    }
}

/// Returns the part of a queue's stored range that a group has not read yet. Without a position, that is the whole
/// range.
pub(crate) fn unread(stored: Range<QueueOffset>, position: Option<QueueOffset>) -> Range<QueueOffset> {
    stored.start.max(position.unwrap_or_default()).min(stored.end)..stored.end
}
