//! A model of every message that was offered to the store, and of its current state.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use mqsilo::{ErrorKind, Message, Receipt, Store, StoredMessage, Timestamp};

use super::features::jobs;

pub const QUEUES: u32 = 2;
pub const KEYS: [&str; 3] = ["north", "south", "west"];

/// A message to be appended.
#[derive(Clone, Debug)]
pub struct Draft {
    /// A unique number, which is also stored in the first bytes of the body.
    pub serial: u64,
    pub topic: &'static str,
    pub queue: u32,
    pub tag: &'static str,
    pub key: &'static str,
    pub id: Option<&'static str>,
    pub body_bytes: usize,
    /// The serial number of the message whose processing produced this one, if any.
    pub cause: Option<u64>,
}

impl Draft {
    pub fn body(&self) -> Vec<u8> {
        let mut body = self.serial.to_be_bytes().to_vec();
        body.resize(self.body_bytes, self.serial as u8 % 7);
        body
    }

    pub fn message<'a>(&self, body: &'a [u8]) -> Message<'a> {
        let message = Message::new(self.topic, body).queue(self.queue).tag(self.tag).key(self.key);
        if let Some(id) = self.id { message.dedup_id(id) } else { message }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Stored,
    /// Deleted by retention, or to stay within the disk budget.
    Dropped,
    /// Deleted together with its topic.
    Deleted,
}

/// A message that the store has stored. If a crash loses the message, its entry is removed from the model.
#[derive(Clone, Debug)]
pub struct Entry {
    pub draft: Draft,
    pub fate: Fate,
    pub queue_offset: u64,
    pub physical_offset: u64,
    /// The serial number of the first message of the same batch or transaction.
    pub write: u64,
    is_durable: bool,
    /// The true time at which the message was stored, in milliseconds.
    pub stored_at: i64,
    /// The message's store timestamp, which differs from `stored_at` if the clock was wrong.
    pub dated: i64,
    /// By how many milliseconds the store may overestimate the message's age. The store cannot distinguish a forward
    /// clock step while it is closed from real downtime.
    pub excused_age: i64,
    /// The true time from which the store must count the message's age at the latest. It is later than `stored_at` only
    /// if a wrong clock may have hidden some of the elapsed time.
    pub counted_from: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    /// The messages by serial number, which is also their order in the log.
    pub entries: BTreeMap<u64, Entry>,
    /// The messages of a write whose outcome is not yet known, and the true time of that write.
    pub in_flight: Option<(Vec<Draft>, i64)>,
    /// A topic whose deletion has failed, but may still take effect when the store is next opened.
    pub doubtful_deletion: Option<&'static str>,
    /// The state before a deletion that a kill interrupted. The deletion is visible at once, but a power cut can undo
    /// it until the next opening has synced it.
    pub unsynced_deletion: Option<Undo>,
    /// How many times each topic has been deleted.
    pub deletions: BTreeMap<&'static str, usize>,
    pub may_have_holes: bool,
    pub was_opened_on_full_disk: bool,
    /// The next offset of each queue.
    ends: BTreeMap<(&'static str, u32), u64>,
    log_start: u64,
}

/// The model's messages and queue ends from before a topic was deleted, for undoing that deletion.
#[derive(Clone, Debug)]
pub struct Undo {
    topic: &'static str,
    entries: BTreeMap<u64, Entry>,
    ends: BTreeMap<(&'static str, u32), u64>,
}

/// Returns false for the messages of the work queue, which has a model of its own.
pub fn is_modelled(read: &mqsilo::Result<StoredMessage>) -> bool {
    !read.as_ref().is_ok_and(|message| jobs::is_own_topic(message.topic()))
}

pub fn serial_of(message: &StoredMessage) -> Result<u64> {
    Ok(u64::from_be_bytes(*message.body().first_chunk().context("a message has too short a body")?))
}

impl Model {
    pub fn stored(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.values().filter(|entry| entry.fate == Fate::Stored)
    }

    pub fn stored_in(&self, topic: &str) -> impl DoubleEndedIterator<Item = &Entry> {
        self.stored().filter(move |entry| entry.draft.topic == topic)
    }

    pub fn generation(&self, topic: &str) -> usize {
        self.deletions.get(topic).copied().unwrap_or(0)
    }

    /// Records the messages of a write that the store has acknowledged, and checks the queue offsets in its receipts.
    pub fn add(&mut self, drafts: &[Draft], receipts: &[Receipt], now: i64) -> Result<()> {
        ensure!(drafts.len() == receipts.len(), "{drafts:?} got the receipts {receipts:?}");
        for (draft, receipt) in drafts.iter().zip(receipts).filter(|(_, receipt)| !receipt.is_duplicate()) {
            let end = self.ends.entry((draft.topic, draft.queue)).or_default();
            ensure!(receipt.queue_offset().get() == *end, "{draft:?} got {receipt:?} in a queue that ended at {end}");
            *end += 1;
            let place = (receipt.queue_offset().get(), receipt.physical_offset().get());
            self.insert(draft, drafts[0].serial, place, now, receipt.store_timestamp());
            self.doubtful_deletion = None;
        }
        Ok(())
    }

    fn insert(
        &mut self,
        draft: &Draft,
        write: u64,
        (queue_offset, physical_offset): (u64, u64),
        now: i64,
        dated: Timestamp,
    ) {
        let entry = Entry {
            draft: draft.clone(),
            fate: Fate::Stored,
            queue_offset,
            physical_offset,
            write,
            is_durable: false,
            stored_at: now,
            dated: dated.as_millis(),
            excused_age: 0,
            counted_from: now,
        };
        self.entries.insert(draft.serial, entry);
    }

    pub fn note_sync(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_durable = true);
    }

    pub fn delete(&mut self, topic: &'static str) {
        self.entries.values_mut().filter(|entry| entry.draft.topic == topic).for_each(|it| it.fate = Fate::Deleted);
        self.ends.retain(|(of, _), _| *of != topic);
        *self.deletions.entry(topic).or_default() += 1;
        self.doubtful_deletion = None;
    }

    /// Marks the messages before `log_start` as dropped, and returns those that were not marked before.
    pub fn drop_before(&mut self, log_start: u64) -> Vec<Entry> {
        if std::mem::replace(&mut self.log_start, log_start) == log_start {
            return Vec::new();
        }
        let gone = self.entries.values_mut().filter(|it| it.fate == Fate::Stored && it.physical_offset < log_start);
        let drop = |entry: &mut Entry| {
            entry.fate = Fate::Dropped;
            entry.clone()
        };
        gone.map(drop).collect()
    }

    /// Updates the model from `store` after a crash, resolving every operation whose outcome was unknown. Fails if the
    /// crash has lost more than it may. `dropped_end` is the offset before which the crashed process had already
    /// deleted the log.
    pub fn reconcile(&mut self, store: &Store, is_power_cut: bool, dropped_end: u64) -> Result<()> {
        self.may_have_holes |= is_power_cut;
        let exists = |topic: &str| store.topics().iter().any(|it| it == topic);
        if let Some(undo) = self.unsynced_deletion.take_if(|_| is_power_cut).filter(|undo| exists(undo.topic)) {
            self.entries.extend(undo.entries.into_iter().filter(|(_, entry)| entry.draft.topic == undo.topic));
            self.ends.extend(undo.ends.into_iter().filter(|((topic, _), _)| *topic == undo.topic));
            *self.deletions.entry(undo.topic).or_default() -= 1;
        }
        if let Some(topic) = self.doubtful_deletion.filter(|topic| !exists(topic)) {
            self.unsynced_deletion =
                (!is_power_cut).then(|| Undo { topic, entries: self.entries.clone(), ends: self.ends.clone() });
            self.delete(topic);
        }
        // Forget deleted messages beyond the log's end: a power cut has lost them, and their offsets will be reused.
        self.entries.retain(|_, it| it.fate != Fate::Deleted || it.physical_offset < store.log_range().end.get());
        let found = self.intact(store.scan(None))?;
        let (drafts, time) = self.in_flight.take().unwrap_or_default();
        let kept =
            drafts.iter().filter_map(|draft| Some((draft, found.iter().find(|(serial, _)| *serial == draft.serial)?)));
        let kept = Vec::from_iter(kept);
        ensure!(kept.is_empty() || kept.len() == drafts.len(), "only a part of {drafts:?} was kept");
        for (draft, (_, message)) in kept {
            let place = (message.queue_offset().get(), message.physical_offset().get());
            self.insert(draft, drafts[0].serial, place, time, message.store_timestamp());
        }

        let found = BTreeSet::from_iter(found.iter().map(|(serial, _)| *serial));
        // A power cut can bring back a segment whose deletion was left unsynced by an earlier kill.
        let is_back =
            |entry: &&mut Entry| is_power_cut && entry.fate == Fate::Dropped && found.contains(&entry.draft.serial);
        self.entries.values_mut().filter(is_back).for_each(|entry| entry.fate = Fate::Stored);
        let lost = self.stored().filter(|it| it.physical_offset >= dropped_end && !found.contains(&it.draft.serial));
        for lost in Vec::from_iter(lost.cloned()) {
            ensure!(is_power_cut && !lost.is_durable, "{lost:?} was lost");
            let survivor = self.stored().find(|it| {
                found.contains(&it.draft.serial)
                    && (it.write == lost.write || it.draft.cause == Some(lost.draft.serial))
            });
            ensure!(survivor.is_none(), "{survivor:?} has outlasted {lost:?}");
            self.entries.remove(&lost.draft.serial);
        }
        if is_power_cut {
            self.note_sync();
        }
        self.reconcile_ends(store, &drafts)
    }

    /// Checks where each queue ends after a crash, and adopts that end. A queue must continue after its last surviving
    /// message, and may also skip the offsets of later messages that were lost.
    fn reconcile_ends(&mut self, store: &Store, in_flight: &[Draft]) -> Result<()> {
        let queues = store.queues()?;
        in_flight.iter().for_each(|draft| *self.ends.entry((draft.topic, draft.queue)).or_default() += 1);
        for (&(topic, id), end) in &mut self.ends {
            let is_last = |it: &&Entry| (it.draft.topic, it.draft.queue) == (topic, id) && it.fate != Fate::Deleted;
            let least = self.entries.values().rfind(is_last).map_or(0, |last| last.queue_offset + 1);
            let found =
                queues.iter().find(|it| it.topic == topic && it.queue_id == id).map_or(0, |it| it.max_offset.get());
            ensure!(
                (least..=*end).contains(&found),
                "queue {id} of {topic} ends at {found}, not from {least} to {end}"
            );
            *end = found;
        }
        Ok(())
    }

    /// Checks that a scan, each queue and each key lookup return exactly the messages that the model has as stored.
    pub fn compare_with(&self, store: &Store) -> Result<()> {
        self.expect("a scan", store.scan(None), self.stored())?;
        for topic in BTreeSet::from_iter(self.entries.values().map(|entry| entry.draft.topic)) {
            for id in 0..QUEUES {
                let expected = self.stored_in(topic).filter(|entry| entry.draft.queue == id);
                self.expect(&format!("queue {id} of {topic}"), store.read_queue(topic, id), expected)?;
            }
            // If the disk was too full to rebuild a lost index, lookups fail with `DiskFull` and cannot be compared.
            let is_refused = store
                .find(topic, KEYS[0])
                .next()
                .is_some_and(|it| it.is_err_and(|it| it.kind() == ErrorKind::DiskFull));
            for key in KEYS.into_iter().filter(|_| !(is_refused && self.was_opened_on_full_disk)) {
                let expected = self.stored_in(topic).filter(|entry| entry.draft.key == key).rev();
                self.expect(&format!("the key {key} of {topic}"), store.find(topic, key), expected)?;
            }
        }
        Ok(())
    }

    fn expect<'a>(
        &self,
        what: &str,
        found: impl Iterator<Item = mqsilo::Result<StoredMessage>>,
        expected: impl Iterator<Item = &'a Entry>,
    ) -> Result<()> {
        let (found, expected) = (self.intact(found).context(what.to_owned())?, Vec::from_iter(expected));
        let serials = Vec::from_iter(found.iter().map(|(serial, _)| *serial));
        let wanted = Vec::from_iter(expected.iter().map(|entry| entry.draft.serial));
        ensure!(serials == wanted, "{what} gives {serials:?}, and should give {wanted:?}");
        for ((_, message), entry) in found.iter().zip(expected) {
            let place = (message.queue_offset().get(), message.physical_offset().get());
            let is_same = place == (entry.queue_offset, entry.physical_offset) && message.body() == entry.draft.body();
            ensure!(is_same, "{what} gives {entry:?} with another body, or at {place:?}");
        }
        Ok(())
    }

    fn intact(&self, read: impl Iterator<Item = mqsilo::Result<StoredMessage>>) -> Result<Vec<(u64, StoredMessage)>> {
        let is_hole = |error: &mqsilo::Error| self.may_have_holes && error.kind() == ErrorKind::Damaged;
        let with_serial = |read: mqsilo::Result<StoredMessage>| {
            let message = read?;
            Ok((serial_of(&message)?, message))
        };
        read.filter(|read| !read.as_ref().is_err_and(is_hole)).filter(is_modelled).map(with_serial).collect()
    }
}
