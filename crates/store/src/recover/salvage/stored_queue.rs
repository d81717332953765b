//! Reads a queue's existing files as evidence of where the units in the log belong.
//!
//! If a unit has no CRC over its header, only these files can show that its topic, queue id or queue offset is corrupt.
//! An entry is trusted only if it points at an intact unit, so a damaged queue file does not lead to wrong conclusions.

use std::sync::Arc;
use std::time::Duration;

use commitlog::CommitLog;
use consumequeue::{Entry, Queue};
use unit_codec::Route;

use crate::catalog::entries::{EntryBuffer, Originals};
use crate::compat::delay_levels::Delay;
use crate::compat::{DELAY_TOPIC, TIMER_TOPIC};
use crate::dir::inventory::Inventory;
use crate::dir::layout::Feature;
use crate::dir::{Paths, is_safe_topic};
use crate::error::unless;
use crate::units::{entry_of, intact_at, is_placeholder, placement_of, undecided_at};
use crate::{ErrorKind, Options, PhysicalOffset, Result, StoredMessage};

/// The number of entries that all queues together read ahead. Each queue's share is clamped to the range from
/// [`MIN_BATCH`] to [`MAX_BATCH`].
const BUFFERED_ENTRIES: usize = 128 << 10;
const MIN_BATCH: usize = 16;
const MAX_BATCH: usize = 4096;
/// How many entries at the start of a queue are searched for its first intact message.
const MAX_LOST_FIRST_MESSAGES: u64 = 64;

/// Opens a store's queues as they are stored on disk.
#[derive(Clone, Debug)]
pub(crate) struct StoredQueues {
    pub(crate) paths: Arc<Paths>,
    pub(crate) log: CommitLog,
    options: Arc<consumequeue::Options>,
    batch: usize,
    delay_levels: Option<Vec<Duration>>,
}

/// One queue as it is stored on disk, with the state of the searches that a replay makes in it.
#[derive(Debug)]
pub(crate) struct StoredQueue {
    pub(crate) topic: String,
    pub(crate) id: u32,
    /// `None` if the files in the queue's directory do not form a valid queue.
    pub(crate) queue: Option<Queue>,
    /// Set only for a queue of delayed messages. The tag codes of its entries hold the times at which they are due.
    pub(crate) delay: Option<Delay>,
    log: CommitLog,
    /// Used to open another queue, when an entry of this queue points at a unit whose header names that other queue.
    paths: Arc<Paths>,
    options: Arc<consumequeue::Options>,
    has_extensions: bool,
    entries: EntryBuffer,
    batch: usize,
    /// The queue offset at which `find` resumes its search. The entries before it need no second look, because they
    /// point to earlier log offsets than the unit that `find` was last called for.
    searched: u64,
    /// Caches the entry that `next_held` found last, which points at a message later in the log than the unit it was
    /// called for. Its next search starts at the queue offset `searched_for_held`.
    held: Option<Held>,
    searched_for_held: u64,
}

/// A queue offset, `at`, whose stored entry points at an intact message of that queue, at the physical offset `by`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Held {
    pub(crate) at: u64,
    pub(crate) by: PhysicalOffset,
    /// True if the message's header claims the queue offset `at`.
    is_as_claimed: bool,
}

impl StoredQueues {
    /// Prepares to open the queues of the store that `inventory` describes. The units that their entries point at are
    /// read from `log`. Pass `inventory.log`, or the repaired log if a repair has changed it since the inventory was
    /// read.
    pub(crate) fn new(inventory: &Inventory, log: &CommitLog, options: &Options) -> Self {
        Self {
            delay_levels: options.delay_levels.clone(),
            paths: inventory.paths.clone().into(),
            log: log.clone(),
            options: inventory.queue_options().into(),
            batch: (BUFFERED_ENTRIES / inventory.queue_dirs.len().max(1)).clamp(MIN_BATCH, MAX_BATCH),
        }
    }

    pub(crate) fn open(&self, topic: &str, id: u32) -> Result<StoredQueue> {
        let queue = unless(ErrorKind::Unsupported, self.options.open(self.paths.queue(topic, id)))?;
        let delay =
            (topic == DELAY_TOPIC).then(|| Delay::of(id, self.delay_levels.as_deref(), queue.as_ref(), &self.log));
        Ok(StoredQueue {
            delay: delay.transpose()?,
            topic: topic.to_owned(),
            id,
            queue,
            log: self.log.clone(),
            paths: self.paths.clone(),
            options: self.options.clone(),
            has_extensions: self.paths.layout.has(Feature::QueueExtensions),
            entries: EntryBuffer::default(),
            batch: self.batch,
            searched: 0,
            held: None,
            searched_for_held: 0,
        })
    }
}

impl StoredQueue {
    pub(crate) fn first(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.first_offset().get())
    }

    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.max_offset().get())
    }

    #[inline]
    pub(crate) fn entry(&mut self, at: u64) -> Result<Option<Entry>> {
        let entry = match (self.entries.peek(at), &self.queue) {
            (None, Some(queue)) if at < self.end() => self.entries.get(queue, at, self.batch)?,
            (buffered, _) => buffered,
        };
        Ok(entry.filter(|entry| !entry.is_blank()))
    }

    /// Searches the queue's files for an entry that points at `unit`, and returns its queue offset and the entry. The
    /// search starts at `next`, the first free offset of the queue that is being rebuilt. Successive calls must pass
    /// units in log order.
    #[inline]
    pub(crate) fn find(&mut self, unit: &StoredMessage, next: u64) -> Result<Option<(u64, Entry)>> {
        let claimed = unit.queue_offset().get();
        let offset = unit.physical_offset();
        if claimed >= next
            && let Some(entry) = self.entry(claimed)?
            && entry.physical_offset() == offset
            && entry.is_message()
        {
            return Ok(Some((claimed, entry)));
        }
        // If the queue offset in the unit's header is `next`, the unit belongs there, so do not search further. Any
        // entry at a higher queue offset that points at the unit would be corrupt.
        if claimed == next || next >= self.end() {
            return Ok(None);
        }
        self.searched = self.searched.max(next).max(self.first());
        while self.searched < self.end() {
            match self.entry(self.searched)?.filter(Entry::is_message) {
                Some(entry) if (entry.physical_offset(), entry.size()) == (offset, unit.size()) => {
                    return Ok(Some((self.searched, entry)));
                }
                Some(entry) if entry.physical_offset() > offset => break,
                _ => self.searched += 1,
            }
        }
        Ok(None)
    }

    /// Derives the entry that a unit of this queue gets if no entry is stored for it.
    #[inline]
    pub(crate) fn derive(&self, unit: &StoredMessage, route: &Route<'_>) -> Entry {
        match self.delay {
            Some(delay) => delay.entry_of(route, placement_of(unit), unit.size()),
            None => entry_of(route, placement_of(unit), unit.size()),
        }
    }

    /// Returns true if this is a queue of delayed or timer messages, which a broker processes by their due times.
    ///
    /// This decides how recovery fills the place of a lost message. In such a queue it prefers an entry that points at
    /// no message, which the broker can skip at any position. Repeating the previous entry, as is often necessary in
    /// other queues, would make the broker deliver that message twice.
    pub(crate) fn is_timed(&self) -> bool {
        [DELAY_TOPIC, TIMER_TOPIC].contains(&self.topic.as_str())
    }

    /// Returns true if the `stored` entry can be kept in place of the `derived` one. Both must point at the same unit.
    /// The tag codes may differ only if the stored one is not a tag's hash, but an address in RocketMQ's queue
    /// extension files or a delayed message's due time.
    #[inline]
    pub(crate) fn is_equivalent_entry(&self, stored: Entry, derived: Entry) -> bool {
        let is_other_code = || match i32::try_from(stored.tag_code()) {
            Ok(_) => false,
            Err(_) if stored.tag_code() < 0 => self.has_extensions,
            Err(_) => self.delay.is_some(),
        };
        (stored.physical_offset(), stored.size()) == (derived.physical_offset(), derived.size())
            && (stored.tag_code() == derived.tag_code() || is_other_code())
    }

    /// Finds the upper limit for the queue offset of `unit`, a message that no entry in the queue's files points at.
    /// `next` is the first free offset of the queue that is being rebuilt.
    ///
    /// Returns the first queue offset, starting at `next`, whose entry in the files points at a message later in the
    /// log than `unit`. The caller must give `unit` a lower queue offset than that, or leave it out of the queue.
    #[inline]
    pub(crate) fn next_held(&mut self, unit: &StoredMessage, next: u64) -> Result<Option<Held>> {
        if next >= self.end() {
            return Ok(None);
        }
        if self.held.is_none_or(|held| held.at < next || held.by <= unit.physical_offset()) {
            self.held = None;
            self.searched_for_held = self.searched_for_held.max(next).max(self.first());
            while self.held.is_none() && self.searched_for_held < self.end() {
                self.held = self.held_at(self.searched_for_held, Some(unit.physical_offset()))?;
                self.searched_for_held += 1;
            }
        }
        // Ignore the entry that was found if two unit headers contradict it: the message that it points at has a queue
        // offset other than the entry's in its header, and `unit` has exactly `next` in its header.
        Ok(self.held.filter(|held| held.is_as_claimed || unit.queue_offset().get() != next))
    }

    /// Checks the entry at the queue offset `at` in the queue's files, and returns its queue offset and log offset if
    /// it is trustworthy. It must point at an intact message of this queue, at a log offset greater than `after`. It
    /// must also not be a duplicate of another entry for that message, since duplicates only fill the places of lost
    /// messages.
    fn held_at(&mut self, at: u64, after: Option<PhysicalOffset>) -> Result<Option<Held>> {
        let Some(entry) = self.entry(at)?.filter(|entry| entry.is_message() && Some(entry.physical_offset()) > after)
        else {
            return Ok(None);
        };
        let by = entry.physical_offset();
        let Some(holder) = intact_at(&self.log, by)?.filter(|holder| self.is_named_by(holder)) else { return Ok(None) };
        let claimed = holder.queue_offset().get();
        let originals =
            Originals { claimed: if claimed == at { None } else { self.entry(claimed)? }, ..Originals::default() };
        Ok((!originals.are_repeated_by(entry)).then_some(Held { at, by, is_as_claimed: claimed == at }))
    }

    /// Returns the queue offset and log offset of the first entry that points at an intact message of this queue whose
    /// header has the same queue offset. Returns `None` if the queue's files have no entry at queue offset 0, or if the
    /// first [`MAX_LOST_FIRST_MESSAGES`] entries include no such entry.
    pub(crate) fn first_message(&mut self) -> Result<Option<Held>> {
        for at in 0..MAX_LOST_FIRST_MESSAGES {
            if self.entry(at)?.is_none() {
                break;
            }
            if let Some(held) = self.held_at(at, None)?.filter(|held| held.is_as_claimed) {
                return Ok(Some(held));
            }
        }
        Ok(None)
    }

    /// Returns the unit at the log offset `offset` if it belongs at the queue offset `at` of this queue, although a
    /// corrupt header says otherwise. Call this if this queue's entry at `at` pointed at `offset`, and no unit in the
    /// log has both this queue and the queue offset `at` in its header.
    ///
    /// The unit's header counts as corrupt if it names another queue or none, and one of these conditions holds:
    ///
    /// - No CRC covers the header, and the header has the queue offset `at`.
    /// - The unit fails its CRC without being provably corrupt, and the queue that it names has no entry for it.
    ///
    /// It does not count as corrupt if the mismatch arose because an operator copied or renamed the other queue's
    /// directory to this queue's.
    pub(crate) fn misnamed_unit(&self, at: u64, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
        let unit = match intact_at(&self.log, offset)? {
            Some(unit) => Some(unit).filter(|unit| !unit.has_unit_crc() && unit.queue_offset().get() == at),
            None => match unless(ErrorKind::Expired, undecided_at(&mut self.log.cursor(), offset))?.flatten() {
                Some(unit) if !self.is_in_named_queue(&unit)? => Some(unit),
                _ => None,
            },
        };
        let unit = unit.filter(|unit| !self.is_named_by(unit) && !is_placeholder(unit));
        match unit {
            Some(unit) if !self.is_stray_for(&unit)? => Ok(Some(unit)),
            _ => Ok(None),
        }
    }

    /// Decides why an entry of this queue points at `unit`, whose header names another queue. Returns true if this
    /// queue's directory is a copy of that other queue's or was renamed from it, and false if the header is corrupt.
    ///
    /// The header counts as correct if its topic differs in length from this queue's, because a corrupt length would
    /// make the unit unreadable. It also counts as correct if the entries before and after point at units that name the
    /// same other queue, because corruption would not change them all alike. If neither of those entries points at an
    /// intact unit, the header counts as correct if the other queue has an entry for `unit`.
    fn is_stray_for(&self, unit: &StoredMessage) -> Result<bool> {
        let at = unit.queue_offset().get();
        let unit_at = |queue: &Queue, at: u64| match queue.get(at.into())?.filter(Entry::is_message) {
            Some(entry) => intact_at(&self.log, entry.physical_offset()),
            None => Ok(None),
        };
        if unit.topic().len() != self.topic.len() {
            return Ok(true);
        } else if !unit.route().is_queued() || !is_safe_topic(unit.topic()) {
            return Ok(false);
        }
        let mut neighbours = Vec::new();
        for (queue, at) in self.queue.iter().flat_map(|queue| [(queue, at.checked_sub(1)), (queue, at.checked_add(1))])
        {
            neighbours.extend(at.map(|at| unit_at(queue, at)).transpose()?.flatten());
        }
        let is_alike = |other: &StoredMessage| {
            other.physical_offset() != unit.physical_offset()
                && (other.topic(), other.queue_id()) == (unit.topic(), unit.queue_id())
        };
        if !neighbours.is_empty() {
            return Ok(neighbours.iter().all(is_alike));
        }
        self.is_in_named_queue(unit)
    }

    /// Returns true if the queue that the header of `unit` names has an entry for it, at the header's queue offset.
    fn is_in_named_queue(&self, unit: &StoredMessage) -> Result<bool> {
        let dir = is_safe_topic(unit.topic()).then(|| self.paths.queue(unit.topic(), unit.queue_id()));
        let Some(Ok(named)) = dir.filter(|_| unit.route().is_queued()).map(|dir| self.options.open(dir)) else {
            return Ok(false);
        };
        let entry = named.get(unit.queue_offset())?.filter(Entry::is_message);
        Ok(entry.is_some_and(|entry| entry.physical_offset() == unit.physical_offset()))
    }

    /// Returns true if `unit` is a queued message whose header names this queue.
    fn is_named_by(&self, unit: &StoredMessage) -> bool {
        unit.queue_id() == self.id && unit.topic() == self.topic && unit.route().is_queued()
    }
}
