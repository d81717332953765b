//! Checks the consume queues against the log, by passing each unit to the check of its own queue.

use std::collections::BTreeMap;
use std::fmt::Display;

use consumequeue::{ENTRY_LEN, Entry, Queue};
use unit_codec::Route;

use super::broker::QueueEnds;
use super::disk_state::DiskState;
use super::log::LogCheck;
use super::report::{Fault, FaultKind, Faults};
use crate::catalog::entries::{Originals, is_placeholder_entry};
use crate::catalog::queue_map::QueueMap;
use crate::compat::DeletedTopics;
use crate::dir::inventory::WriterStatus;
use crate::dir::layout::Feature;
use crate::dir::queue_table::QueueState;
use crate::recover::salvage::misnamed::Misnamed;
use crate::recover::salvage::stored_queue::{StoredQueue, StoredQueues};
use crate::rocketmq::delay_file::NamedDelay;
use crate::rocketmq::deletions::BrokerDeletions;
use crate::units::intact_at;
use crate::{Options, PhysicalOffset, QueueOffset, Result, StoredMessage};

/// How many entries of one gap are examined in the files before a queue's start. This bounds the work for a queue whose
/// first files have expired.
const MAX_GAP_BEFORE_START: u64 = 64;

pub(crate) struct QueuesCheck<'a> {
    disk: &'a DiskState,
    queues: Queues<'a>,
    pub(crate) deletions: BrokerDeletions,
    misnamed: Misnamed,
    pub(crate) agreeing: u64,
    /// The physical offset of the first unit whose entry is not at the queue offset in the unit's header, and the
    /// number of such units.
    pub(crate) renumbered: Option<(PhysicalOffset, u64)>,
    /// The delay levels (a broker's fixed delays) that have messages with a missing or wrong queue entry. The entry
    /// holds the message's due time, so a repair must compute that time again.
    pub(crate) derived_delays: BTreeMap<u32, NamedDelay>,
    pub(crate) faults: Faults,
    /// Faults for messages whose place in their queue is taken by another message. They are kept apart from `faults`
    /// because rebuilding the queues would not fix them.
    pub(crate) displaced: Faults,
}

struct Queues<'a> {
    disk: &'a DiskState,
    stored: StoredQueues,
    checks: QueueMap<Topic, QueueCheck<'a>>,
}

struct Topic {
    deleted_before: PhysicalOffset,
    /// True if the topic's queues are stored in a format that is not checked, such as RocksDB.
    has_unchecked_queue_format: bool,
}

impl<'a> QueuesCheck<'a> {
    pub(crate) fn new(disk: &'a DiskState, options: &Options) -> Self {
        let stored = StoredQueues::new(&disk.inventory, &disk.inventory.log, options);
        Self {
            disk,
            queues: Queues { disk, stored, checks: QueueMap::new() },
            deletions: BrokerDeletions::new(&disk.inventory, disk.trusted.dispatched_end),
            misnamed: Misnamed::new(disk.inventory.log.clone(), &[], PhysicalOffset::ZERO),
            agreeing: 0,
            renumbered: None,
            derived_delays: BTreeMap::new(),
            faults: Faults::default(),
            displaced: Faults::default(),
        }
    }

    /// Checks the unit's queue entry. Returns true if the unit's keys must be indexed, which is the case unless its
    /// topic was deleted.
    #[inline]
    pub(crate) fn check(&mut self, unit: &StoredMessage, route: &Route<'_>, log: &mut LogCheck<'_>) -> Result<bool> {
        let offset = unit.physical_offset();
        let topic = self.queues.select(route.topic());
        let is_trusted = offset < self.disk.trusted.queues_end;
        let is_in_flux = !is_trusted && self.disk.inventory.writer_status == WriterStatus::Live;
        if offset < topic.deleted_before || !route.is_queued() || topic.has_unchecked_queue_format || is_in_flux {
            return Ok(offset >= topic.deleted_before);
        }
        let queue = self.queues.of_selected(route.queue_id())?;
        let wanted = queue.stored.derive(unit, route);
        let claimed = unit.queue_offset().get();
        // Only the units before `trusted.queues_end` must have correct queue entries. Recovery would rebuild the
        // entries of later units from the log, so faults in those are discarded. They are still compared, because an
        // entry can prove that its unit's header is damaged.
        let mut ignored = None;
        let faults = if is_trusted { &mut self.faults } else { ignored.insert(Faults::default()) };

        let found = queue.stored.find(unit, queue.next)?;
        if let Some(delay) = queue.stored.delay
            && found.is_none_or(|(_, stored)| !queue.stored.is_equivalent_entry(stored, wanted))
        {
            let level = route.queue_id() + 1;
            self.derived_delays.insert(
                level,
                NamedDelay(level, wanted.tag_code().saturating_sub(unit.store_timestamp().as_millis()), delay),
            );
        }
        if let Some((at, stored)) = found {
            self.agreeing += u64::from(queue.compare(at, stored, wanted, log, faults)? && is_trusted);
            if at != claimed {
                self.renumbered.get_or_insert((offset, 0)).1 += 1;
            }
        } else if self.deletions.covers(unit)? {
            return Ok(false);
        } else if let Some(held) = queue.stored.next_held(unit, queue.next)?
            // No entry points at this unit. `held` is the next entry that points at a later message, so the unit can
            // only be queued before `held.at`. It is left out if no queue offset is free there. Offsets can be free
            // because the queue's first entries have expired, but a unit whose topic or queue id is damaged must not
            // get one of those, and is left out too.
            && (held.at == queue.next || (claimed >= held.at && !unit.has_unit_crc() && self.misnamed.contains(offset)?))
        {
            queue.note_displaced(unit, held.at, held.by, &mut self.displaced);
        } else if let Some(rival) = queue.rival_of(unit)
            && !unit.has_unit_crc()
            && self.misnamed.contains(offset)?
        {
            queue.note_displaced(unit, claimed, rival, &mut self.displaced);
        } else {
            // If `claimed`, the queue offset in this unit's header, is below `queue.next`, an earlier unit already has
            // it. Recovery will not overwrite that unit's entry, so count this unit among those whose real queue offset
            // differs from their header's.
            if !is_trusted && claimed < queue.next {
                self.renumbered.get_or_insert((offset, 0)).1 += 1;
            }
            queue.reached = queue.reached.max(claimed.saturating_add(1));
            queue.note_unqueued(unit, wanted, faults)?;
        }
        Ok(true)
    }

    /// Returns the end of each queue, according to either its files or its units, whichever reaches further. Queues
    /// that show no sign of ever having had a message are omitted.
    pub(crate) fn ends(&self) -> QueueEnds {
        let queues = self.queues.checks.values();
        let ends =
            queues.map(|queue| ((queue.stored.topic.clone(), queue.stored.id), queue.reached.max(queue.stored.end())));
        ends.filter(|&(_, end)| end > 0).collect()
    }

    /// Checks the entries after each queue's last unit, and compares each queue's end with the end that mqsilo last
    /// recorded for it.
    pub(crate) fn finish(&mut self, log: &mut LogCheck<'_>) -> Result<()> {
        let disk = self.disk;
        if disk.inventory.writer_status == WriterStatus::Live || disk.inventory.paths.layout.has(Feature::RocksDbQueues)
        {
            return Ok(());
        }
        let mut ignored = Faults::default();
        let faults = if disk.is_closed() { &mut self.faults } else { &mut ignored };
        for (topic, id) in &disk.inventory.queue_dirs {
            self.queues.select(topic);
            let queue = self.queues.of_selected(*id)?;
            queue.check_gap(queue.stored.end(), None, log, faults)?;
        }
        // If a queue's units have expired or were lost, only the state file shows which entries it should have.
        let is_final = disk.final_state(log.position()).is_some();
        for (topic, id, recorded) in disk.inventory.recorded_ends() {
            self.queues.select(&topic);
            let queue = self.queues.of_selected(id)?;
            let end = recorded.end.get();
            queue.reached = queue.reached.max(end);
            if queue.next < end {
                queue.note_if_misnamed(end - 1, recorded.last, log)?;
            }
            let (kind, problem) = match queue.stored.queue.as_ref().and_then(QueueState::of) {
                _ if !is_final => continue,
                _ if queue.stored.end() < end && queue.next < end => (FaultKind::MissingQueueEntry, "is missing"),
                Some(stored) if faults.count == 0 && (stored.end, stored.last) != (recorded.end, recorded.last) => {
                    (FaultKind::WrongQueueEntry, "does not end the queue as it did when the store was closed")
                }
                _ => continue,
            };
            queue.note(faults, kind, end.saturating_sub(1), recorded.last, problem);
        }
        Ok(())
    }
}

impl<'a> Queues<'a> {
    #[inline]
    fn select(&mut self, name: &str) -> &Topic {
        let DiskState { inventory, queues, .. } = self.disk;
        self.checks.select(name, || {
            let layout = &inventory.paths.layout;
            let has_unchecked_queue_format =
                layout.has(Feature::RocksDbQueues) || (layout.has_other_queues() && !queues.contains_key(name));
            Topic { deleted_before: inventory.deleted_before(name).unwrap_or_default(), has_unchecked_queue_format }
        })
    }

    /// Returns the check of the queue `id` in the topic that was last passed to `select`. The queue's files are opened
    /// on first use.
    #[inline]
    fn of_selected(&mut self, id: u32) -> Result<&mut QueueCheck<'a>> {
        let slot = match self.checks.find(id) {
            Some(slot) => slot,
            None => {
                let stored = self.stored.open(self.checks.selected_topic(), id)?;
                self.checks.insert(id, QueueCheck::new(self.checks.queue_count(), self.disk, stored))
            }
        };
        Ok(&mut self.checks[slot])
    }
}

/// Compares one queue's entries with its units, which must be passed in log order.
pub(crate) struct QueueCheck<'a> {
    /// A unique number for this queue, so that its faults are not merged with those of other queues.
    number: usize,
    disk: &'a DiskState,
    stored: StoredQueue,
    /// The queue as it was opened when the verification listed the store's files. `None` if it has no directory, or if
    /// its files do not form a valid queue.
    listed: Option<&'a Queue>,
    /// The queue offset of the first entry that has not been compared yet.
    next: u64,
    /// The queue offset that the queue should reach even if its files end earlier. It is the highest end shown by the
    /// state file or by the header of a unit that has no entry.
    reached: u64,
    /// The queue entry of this queue's most recently checked unit. If no stored entry points at that unit, this is the
    /// entry that it should have, computed from the unit.
    previous: Option<Entry>,
}

impl<'a> QueueCheck<'a> {
    pub(crate) fn new(number: usize, disk: &'a DiskState, stored: StoredQueue) -> Self {
        let listed = disk.queues.get(&stored.topic).and_then(|queues| queues.get(&stored.id));
        Self { number, disk, stored, listed, next: 0, reached: 0, previous: None }
    }

    /// Compares the `stored` entry at queue offset `at`, which points at the current unit, with the `wanted` one.
    /// Returns true if the size and tag code agree too. Any entries skipped before `at` are checked first.
    #[inline]
    pub(crate) fn compare(
        &mut self,
        at: u64,
        stored: Entry,
        wanted: Entry,
        log: &mut LogCheck<'_>,
        faults: &mut Faults,
    ) -> Result<bool> {
        if at > self.next {
            self.check_gap(at, Some(stored), log, faults)?;
        }
        let agrees = self.stored.is_equivalent_entry(stored, wanted);
        if !agrees {
            self.note_wrong(faults, at, stored, wanted);
        }
        self.next = at + 1;
        self.previous = Some(stored);
        Ok(agrees)
    }

    /// Reports a missing or wrong entry for a unit that no entry points at.
    #[cold]
    pub(crate) fn note_unqueued(&mut self, unit: &StoredMessage, wanted: Entry, faults: &mut Faults) -> Result<()> {
        let at = unit.queue_offset().get();
        let offset = unit.physical_offset();
        match self.stored.entry(at)?.filter(|_| at >= self.next) {
            Some(stored) => self.note_wrong(faults, at, stored, wanted),
            None => self.note(
                faults,
                FaultKind::MissingQueueEntry,
                at,
                offset,
                format_args!("for the unit at offset {offset} is missing"),
            ),
        }
        // Advance only if the unit's header has the expected queue offset, or the unit is the first of a queue without
        // entries. A unit that is out of sequence may itself be damaged, and must not make the following units look
        // wrong.
        if at == self.next || (self.previous.is_none() && self.stored.end() == 0) {
            self.next = at.saturating_add(1);
            self.previous = Some(wanted);
        }
        Ok(())
    }

    /// Returns the physical offset of this queue's previous unit, if that unit already occupies the queue offset in the
    /// header of `unit`.
    pub(crate) fn rival_of(&self, unit: &StoredMessage) -> Option<PhysicalOffset> {
        self.previous.filter(|_| unit.queue_offset().get() + 1 == self.next).map(|entry| entry.physical_offset())
    }

    /// Reports that `unit` cannot be queued, because its only possible queue offset, `at`, belongs to the message at
    /// physical offset `rival`.
    #[cold]
    pub(crate) fn note_displaced(&self, unit: &StoredMessage, at: u64, rival: PhysicalOffset, faults: &mut Faults) {
        let offset = unit.physical_offset();
        let problem = format_args!(
            "belongs to the unit at offset {rival}, so the one at offset {offset} has no place in this queue. It can be \
             read by key or offset, and a repair leaves it as it is"
        );
        self.note(faults, FaultKind::MissingQueueEntry, at, offset, problem);
    }

    /// Checks the entries from `self.next` up to queue offset `end`, which matched no unit in the log. `following` is
    /// the entry at `end`, if there is one.
    #[cold]
    pub(crate) fn check_gap(
        &mut self,
        end: u64,
        following: Option<Entry>,
        log: &mut LogCheck<'_>,
        faults: &mut Faults,
    ) -> Result<()> {
        // A missing or truncated file makes the queue start after that file. The entries before that start are not
        // checked, but a rebuild reads them, so what they prove about a unit's header must be found now.
        let start = self.stored.first().clamp(self.next.min(end), end);
        for at in self.next.max(start.saturating_sub(MAX_GAP_BEFORE_START))..start {
            if let Some(entry) = self.stored.entry(at)?.filter(Entry::is_message) {
                self.note_if_misnamed(at, entry.physical_offset(), log)?;
            }
        }
        for at in self.next.max(start)..end {
            let entry = self.stored.entry(at)?;
            let offset = entry.map_or(PhysicalOffset::ZERO, |entry| entry.physical_offset());
            let has_expired = offset < log.start || entry == Some(Entry::PADDING);
            let is_in_front = self.previous.is_none_or(|previous| previous.physical_offset() < log.start);
            let originals = Originals { previous: self.previous, following, claimed: None };
            match entry {
                _ if has_expired && is_in_front => {}
                Some(entry) if originals.are_repeated_by(entry) => {}
                Some(_) if log.damage.contains(offset) => {
                    log.damage.note_lost(&self.stored.topic, self.stored.id, at, offset)
                }
                Some(entry) if self.holds_a_place(entry, log)? || self.note_if_misnamed(at, offset, log)? => {}
                Some(entry) => {
                    let why = if offset < log.position() { "no message of this queue" } else { "past the log's end" };
                    let problem = format_args!("has {}, which is {why}", Shown(entry));
                    self.note(faults, FaultKind::ExtraQueueEntry, at, offset, problem);
                }
                None => {
                    let near = following.map_or(log.position(), |entry| entry.physical_offset());
                    self.note(faults, FaultKind::MissingQueueEntry, at, near, "is blank");
                }
            }
        }
        Ok(())
    }

    /// Handles an entry at queue offset `at` that points at `offset` but matched no unit of this queue. If the entry
    /// proves that the header of the unit at `offset` is damaged, records that damage and returns true.
    pub(crate) fn note_if_misnamed(&self, at: u64, offset: PhysicalOffset, log: &mut LogCheck<'_>) -> Result<bool> {
        let Some(unit) = self.stored.misnamed_unit(at, offset)?.filter(|_| offset < log.position()) else {
            return Ok(false);
        };
        let StoredQueue { topic, id, .. } = &self.stored;
        log.note_misnamed(&unit, &format!("is entry {at} of queue {id} of {topic}, but its header says otherwise"));
        Ok(true)
    }

    /// Returns true if `entry` validly stands in for a lost message, so that later messages keep their queue offsets.
    /// It must be either a void entry, which points across a segment's end so that RocketMQ skips it, or an entry that
    /// points at a placeholder, the dummy unit with which a repair overwrites damage.
    fn holds_a_place(&self, entry: Entry, log: &LogCheck<'_>) -> Result<bool> {
        let after = PhysicalOffset::new(entry.physical_offset().get().saturating_add(1));
        if entry == Entry::void(after) {
            return Ok(after <= log.position()
                && (self.stored.is_timed() || after.get().is_multiple_of(self.disk.sizes.segment_bytes)));
        }
        let unit = intact_at(&self.disk.inventory.log, entry.physical_offset())?;
        Ok(unit.is_some_and(|unit| is_placeholder_entry(entry, &unit)))
    }

    #[cold]
    fn note_wrong(&self, faults: &mut Faults, at: u64, stored: Entry, wanted: Entry) {
        let problem = format_args!("has {}, and should have {}", Shown(stored), Shown(wanted));
        self.note(faults, FaultKind::WrongQueueEntry, at, wanted.physical_offset(), problem);
    }

    pub(crate) fn note(
        &self,
        faults: &mut Faults,
        kind: FaultKind,
        at: u64,
        offset: PhysicalOffset,
        problem: impl Display,
    ) {
        let StoredQueue { topic, id, .. } = &self.stored;
        let entries = u64::from(self.disk.sizes.queue_file_entries);
        // A queue that is missing entirely is reported as one fault, however many files it had.
        let file = self.listed.map_or(0, |_| at / entries);
        faults.add_to_run(kind, (self.number, file), |kind| {
            let dir = || self.disk.inventory.paths.queue(topic, *id);
            let path = self.listed.map_or_else(dir, |queue| queue.path_of(QueueOffset::new(at)));
            Fault::new(kind, path, at % entries * ENTRY_LEN as u64, format_args!("entry {at} {problem}")).at(offset)
        });
    }
}

/// Formats a queue entry for a fault's message.
struct Shown(Entry);

impl Display for Shown {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "offset {}, size {} and tag code {}", self.0.physical_offset(), self.0.size(), self.0.tag_code())
    }
}
