//! Rebuilds a ledger from the store.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use mqsilo::{Group, PhysicalOffset, Reader, Store, StoredMessage};

use super::Ledger;
use super::copying::Allowance;
use crate::Result;
use crate::active::Active;
use crate::job::{Job, LAST_ERROR};
use crate::lanes::{JOURNAL, LaneId, Lanes, Names, Place, REMOVALS, intact_at, next_intact, warn_of_gap};
use crate::record::{MOVED, TAKEN, read_recurring};
use crate::stamp::{JobState, Stamp, Stored};

const MAX_BATCH_BYTES: u64 = 1 << 20;
/// An upper bound on the bytes that a transaction for one job needs besides the job's body and properties: a header, a
/// stamp, an error, a note and a group position.
const HEADROOM_BYTES: u64 = 2500;
/// The store's limit on the size of one transaction, however large its segments are.
const MAX_WRITE_BYTES: u64 = 128 << 20;

/// The newest journal record of a job.
struct Newest {
    stamp: Stamp,
    body: PhysicalOffset,
    error: Option<String>,
    record: Place,
}

/// What the journal has shown so far.
#[derive(Default)]
struct Replay {
    jobs: HashMap<u64, Newest>,
    /// In format 1 the records of a job share a reference instead of a number. This maps each reference to the offset
    /// of its newest record, which becomes the job's number.
    old_numbers: HashMap<u64, u64>,
    /// The messages of the topic that the group's positions may not have passed, although their jobs were taken.
    taken: Vec<PhysicalOffset>,
}

impl Ledger {
    /// Reads a work queue's state. It writes nothing, so the store may be read-only.
    pub(crate) fn load(
        store: &Store,
        group: Group,
        names: Names,
        ordered_by_key: bool,
        max_in_memory: usize,
    ) -> Result<Self> {
        let segment_bytes = store.stats()?.segment_bytes;
        let mut ledger = Self {
            lanes: Lanes::open(store, group, names)?,
            active: Active::new(ordered_by_key),
            pending: HashMap::default(),
            order: Default::default(),
            recurring: BTreeMap::new(),
            shortage: None,
            has_deferred_moves: false,
            has_lacked_room: false,
            is_stale: false,
            term: None,
            lost_records: 0,
            last_turn: 0,
            wheel_idle: Default::default(),
            max_in_memory,
            batch_bytes: (segment_bytes / 4).min(MAX_BATCH_BYTES) as usize,
            max_contents_bytes: segment_bytes.min(MAX_WRITE_BYTES).saturating_sub(HEADROOM_BYTES) as usize,
            written_to: store.log_range().end,
            segment_bytes,
            allowance: Allowance::new(store),
            overtaking: Default::default(),
        };
        ledger.load_removals(store)?;
        ledger.load_journal(store)?;
        Ok(ledger)
    }

    fn load_removals(&mut self, store: &Store) -> Result<()> {
        // Start at the hold group's position. Format 1 had no such group, and moved the other one past needed notes.
        let offsets = self.lanes.get(REMOVALS).map_or(0..0, |lane| lane.held.min(lane.next)..lane.end);
        let gaps = read_all(self.lanes.read(store, REMOVALS, offsets.start), offsets, |note| {
            let Some(Stored { body, old_reference, .. }) = Stamp::read(note) else { return Ok(()) };
            if let Some(removed) = intact_at(store, old_reference.map_or(body, PhysicalOffset::new))? {
                self.lanes.remove(self.lanes.names.place_of(&removed), Some(note.queue_offset().get()));
            }
            Ok(())
        })?;
        self.note_gaps(REMOVALS, &gaps);
        Ok(())
    }

    fn load_journal(&mut self, store: &Store) -> Result<()> {
        let Range { start, end } = self.lanes.get(JOURNAL).map_or(0..0, |lane| lane.next..lane.end);
        let (mut replay, gaps) = self.replay_all(self.lanes.read(store, JOURNAL, start), start..end)?;
        self.note_gaps(JOURNAL, &gaps);
        if !gaps.is_empty() {
            // A job whose newest record is lost continues from an earlier one, if retention has left any.
            let (topic, queue_id) = self.lanes.names.queue_of(JOURNAL);
            replay.jobs = self.replay_all(store.read_queue(topic, queue_id), 0..end)?.0.jobs;
        }
        self.redo_deferred_moves(store, &replay.taken)?;
        let mut jobs = Vec::from_iter(replay.jobs.into_values());
        jobs.sort_unstable_by_key(|job| (job.stamp.turn, job.stamp.number));
        for Newest { stamp, body, error, record } in jobs {
            let Some(message) = intact_at(store, body)? else {
                tracing::warn!(offset = %body, "a job's message is damaged or deleted, so it will not be leased again");
                continue;
            };
            self.last_turn = stamp.turn;
            let body = self.lanes.names.place_of(&message);
            self.active.insert(&Job { message, stamp, error }, body, Some(record));
        }
        Ok(())
    }

    fn note_gaps(&mut self, lane: LaneId, gaps: &[Range<u64>]) {
        for gap in gaps {
            self.lost_records += gap.end - gap.start;
            warn_of_gap(self.lanes.names.queue_of(lane), gap.clone());
        }
    }

    fn replay_all(&mut self, records: Reader, offsets: Range<u64>) -> Result<(Replay, Vec<Range<u64>>)> {
        let mut replay = Replay::default();
        let gaps = read_all(records, offsets, |record| {
            self.replay(record, &mut replay);
            Ok(())
        })?;
        Ok((replay, gaps))
    }

    /// Takes the messages at the offsets `taken` out of the topic. Each must be the first of its queue, because the
    /// group may have been moved since, and that move counts.
    fn redo_deferred_moves(&mut self, store: &Store, taken: &[PhysicalOffset]) -> Result<()> {
        self.has_deferred_moves = !taken.is_empty();
        for &offset in taken {
            let place = intact_at(store, offset)?.map(|message| self.lanes.names.place_of(&message));
            if let Some(Place { lane, offset, .. }) = place.filter(|it| self.lanes.lane(it.lane).next == it.offset) {
                self.lanes.pass(lane, offset + 1);
                self.lanes.lane(lane).recorded = offset + 1;
            }
        }
        Ok(())
    }

    fn replay(&mut self, message: &StoredMessage, Replay { jobs, old_numbers, taken }: &mut Replay) {
        let record = self.lanes.names.place_of(message);
        let Some(Stored { mut stamp, body, old_reference }) = Stamp::read(message) else {
            match read_recurring(message) {
                Some((name, Some(progress))) => _ = self.recurring.insert(name, (progress, record)),
                Some((name, None)) => _ = self.recurring.remove(&name),
                None if message.property(MOVED).is_some() => taken.clear(),
                None => tracing::warn!(offset = %record.physical, "a work queue's journal has an unknown record"),
            }
            return;
        };
        taken.extend(message.property(TAKEN).map(|_| body));
        if let Some(reference) = old_reference {
            if let Some(earlier) = old_numbers.remove(&reference) {
                jobs.remove(&earlier);
            }
            if matches!(stamp.state, JobState::Leased | JobState::Waiting) {
                old_numbers.insert(reference, stamp.number);
            }
            stamp.turn = reference.saturating_add(1);
        }
        if stamp.state.is_kept() {
            let error = message.property(LAST_ERROR).map(Into::into);
            jobs.insert(stamp.number, Newest { stamp, body, error, record });
        } else {
            jobs.remove(&stamp.number);
        }
    }

    /// Subscribes both groups to the work queue's topics, so that retention keeps what they need. On a full disk the
    /// subscriptions take effect at once, and the store saves them later.
    pub(crate) fn subscribe(&self) -> Result<()> {
        let Lanes { names, group, hold_group, .. } = &self.lanes;
        for group in [hold_group, group] {
            let known = group.topics();
            for topic in [&names.topic, &names.jobs, &names.dead] {
                if !topic.is_empty() && !known.contains(topic) {
                    match group.subscribe(topic) {
                        Err(error) if error.kind() != mqsilo::ErrorKind::DiskFull => return Err(error.into()),
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns false if one of the work queue's topics has been deleted, which removes the subscriptions to it.
    pub(crate) fn is_subscribed(&self) -> bool {
        let Lanes { names, group, hold_group, .. } = &self.lanes;
        let has_all = |known: Vec<String>| [&names.topic, &names.jobs, &names.dead].iter().all(|it| known.contains(it));
        has_all(group.topics()) && has_all(hold_group.topics())
    }
}

/// Calls `visit` with each intact record at these offsets. Returns the ranges of offsets that could not be read.
fn read_all(
    mut records: Reader,
    offsets: Range<u64>,
    mut visit: impl FnMut(&StoredMessage) -> Result<()>,
) -> Result<Vec<Range<u64>>> {
    let (mut gaps, mut next) = (Vec::new(), offsets.start);
    loop {
        // Another process can have written newer records since the lane's end was read.
        let record = next_intact(&mut records)?.filter(|record| record.queue_offset().get() < offsets.end);
        let offset = record.as_ref().map_or(offsets.end, |record| record.queue_offset().get());
        gaps.extend((offset > next).then_some(next..offset));
        let Some(record) = record else { return Ok(gaps) };
        visit(&record)?;
        next = offset + 1;
    }
}
