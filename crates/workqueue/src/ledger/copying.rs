//! Copies the few jobs that hold back an old part of the log to its end, so that the store can drop that part.
//!
//! A *backlog* of jobs that only wait for a worker is left where it is. Workers take the oldest jobs first, which frees
//! the log from its start. If those jobs were copied to the end, finishing them would free nothing.

use foldhash::HashSet;
use mqsilo::{PhysicalOffset, Store, Timestamp};

use super::writing::{Urgency, size_of_change};
use super::{Ledger, MAX_BATCH_JOBS};
use crate::Result;
use crate::active::Entry;
use crate::job::Job;
use crate::lanes::{JOURNAL, LaneId, READY};
use crate::stamp::{JobState, Stamp};

/// The most batches that one step copies during a shortage. Writing is tried only now and then at such a time, so a
/// step must be able to clear several segments.
const MAX_URGENT_BATCHES: usize = 16;
/// How many records an active job may be behind the end of the journal, plus four per active job, before it is noted
/// again. This bounds the time to open the queue, which replays the journal from the oldest active job.
const MAX_JOURNAL_LAG: u64 = 20_000;

/// A budget for copying unfinished jobs out of the part of the log that the store wants to drop.
///
/// If those jobs are larger than what the store keeps, the copying would never end. So the budget grows by only half of
/// the bytes that are written to the log for other reasons.
#[derive(Debug)]
pub(super) struct Allowance {
    /// Negative if the last batch took more than was left.
    bytes: i64,
    /// The end of the log at the time when `bytes` was last updated.
    counted_to: PhysicalOffset,
}

impl Allowance {
    pub(super) fn new(store: &Store) -> Self {
        Self { bytes: 0, counted_to: store.log_range().start }
    }
}

/// Detects a backlog that does not run in the order of the log, because of priorities, retries or earlier copies.
#[derive(Debug, Default)]
pub(super) struct Overtaking {
    /// The end of the segment with the oldest job of the backlog, if there is a backlog.
    segment_end: Option<PhysicalOffset>,
    /// How many more bytes of jobs have been leased from later segments than from that one.
    bytes: u64,
}

impl Ledger {
    /// Tells the ledger that a worker has been given `job`.
    pub(crate) fn note_lease(&mut self, job: &Job) {
        let (Overtaking { segment_end, bytes }, size) = (&mut self.overtaking, job.message.size().into());
        let is_later = segment_end.is_some_and(|end| job.message.physical_offset() >= end);
        *bytes = if is_later { bytes.saturating_add(size) } else { bytes.saturating_sub(size) };
    }

    /// Records one batch of unfinished jobs again at the end of the log, so that the store can drop their old segments.
    /// Returns true if more may be left.
    pub(crate) fn copy_forward(&mut self, store: &Store, now: Timestamp) -> Result<bool> {
        let log = store.log_range();
        let earned = store.log_bytes(self.allowance.counted_to..log.end)? / 2;
        if earned > 0 {
            self.allowance.bytes =
                self.allowance.bytes.saturating_add_unsigned(earned).min(store.log_bytes(log)? as i64);
        }
        let written_to = self.written_to;
        let outcome = self.renew(store, now);
        self.allowance.counted_to = store.log_range().end;
        outcome.map(|has_more| has_more && self.written_to != written_to)
    }

    /// Renews one batch of what the store wants to drop, and charges it to the allowance. Returns true if more may be
    /// left.
    fn renew(&mut self, store: &Store, now: Timestamp) -> Result<bool> {
        let held = store.held_range();
        let wanted = if held.is_empty() { PhysicalOffset::ZERO } else { held.end };
        let droppable = self.droppable_before(store, wanted, now)?;
        if self.shortage.is_some() && self.clear_oldest_segments(store, droppable, now)? {
            return Ok(true);
        }
        self.resume(store)?;
        if self.shortage.is_some() {
            return Ok(false);
        }
        let before = if self.allowance.bytes > 0 { wanted } else { PhysicalOffset::ZERO };
        let written_to = self.written_to;
        let mut bytes = self.renew_active(store, before, droppable, now)?;
        self.flush(store)?;
        if self.shortage.is_none() {
            self.renew_recurring(store, before, now)?;
        }
        for lane in self.rotating_lanes(now) {
            if bytes < self.batch_bytes && self.shortage.is_none() {
                bytes += self.rotate(store, lane, before, now)?;
            }
        }
        if self.written_to != written_to {
            self.allowance.bytes -= bytes as i64;
        }
        Ok(bytes > 0 && self.shortage.is_none())
    }

    /// Returns how far the store can drop the log, up to `wanted`, if all jobs before that offset are copied. The
    /// backlog sets the limit. Its first segment is included once the workers have been passing over that segment.
    fn droppable_before(&mut self, store: &Store, wanted: PhysicalOffset, now: Timestamp) -> Result<PhysicalOffset> {
        if wanted == PhysicalOffset::ZERO {
            self.overtaking = Overtaking::default();
            return Ok(wanted);
        }
        let mut limit = wanted;
        for lane in READY.into_iter().chain([LaneId::Topic(0)]) {
            let first = self.lanes.peek(store, lane)?.map(|job| job.message.physical_offset());
            limit = first.map_or(limit, |first| limit.min(segment_start(first, self.segment_bytes)));
        }
        let log_end = store.log_range().end;
        let first_in = |(id, _)| self.stored_before(id, limit).find(|entry| self.is_backlog(entry, log_end, now));
        let first = self.lanes.iter().filter_map(first_in).map(|entry| entry.body.physical).min();
        let start = first.map(|first| segment_start(first, self.segment_bytes));
        let segment_end = start.map(|start| PhysicalOffset::new(start.get().saturating_add(self.segment_bytes)));
        if self.overtaking.segment_end != segment_end {
            self.overtaking = Overtaking { segment_end, bytes: 0 };
        }
        let Some((start, end)) = start.zip(segment_end) else { return Ok(limit) };
        let is_passed_over = self.overtaking.bytes > store.log_bytes(start..end)? / 2;
        Ok(if is_passed_over { end.min(limit) } else { start })
    }

    /// Returns true if a job waits only for the workers to reach it. In a key's line, that depends on the first job.
    fn is_backlog(&self, entry: &Entry, log_end: PhysicalOffset, now: Timestamp) -> bool {
        let is_due = |entry: &Entry| entry.stamp.state.is_queued() && !entry.stamp.is_early(now);
        let is_recent =
            |physical: PhysicalOffset| log_end.get().saturating_sub(physical.get()) < self.batch_bytes as u64;
        let has_just_begun = |first: &Entry| {
            first.stamp.state == JobState::Leased
                && first.body.physical < entry.body.physical
                && (self.is_pending(first.stamp.number) || first.record.is_some_and(|it| is_recent(it.physical)))
        };
        is_due(entry) && self.active.first_in_line_of(entry).is_none_or(|first| is_due(first) || has_just_begun(first))
    }

    /// Iterates over the active jobs whose contents are in `lane`, before the offset `before`.
    fn stored_before(&self, lane: LaneId, before: PhysicalOffset) -> impl Iterator<Item = &Entry> {
        self.active.with_body_in(lane, 0).take_while(move |entry| entry.body.physical < before)
    }

    /// During a shortage, copies the jobs before the offset `before` ahead of all other changes, from the last part of
    /// a budget's reserve. Each segment that this clears gives that room back. Returns true if more may be left.
    fn clear_oldest_segments(&mut self, store: &Store, before: PhysicalOffset, now: Timestamp) -> Result<bool> {
        self.release_unrecorded()?;
        match self.renew_recurring(store, before, now) {
            Err(error) if error.is_lack_of_room() => return Ok(false),
            outcome => outcome?,
        }
        for _ in 0..MAX_URGENT_BATCHES {
            let mut rotated = 0;
            for lane in self.rotating_lanes(now) {
                if self.allowance.bytes > 0 && self.stored_before(lane, before).next().is_none() {
                    let bytes = self.rotate(store, lane, before, now)?;
                    self.allowance.bytes -= bytes as i64;
                    rotated += bytes;
                }
            }
            if rotated > 0 {
                self.release_unrecorded()?;
            }
            let (numbers, renewed_bytes) = self.oldest_jobs(store, before)?;
            if numbers.is_empty() {
                return Ok(false);
            }
            self.copy_first(&numbers);
            let written_to = self.written_to;
            let refusal = self.write_first(store, numbers.len(), Urgency::Urgent)?;
            self.move_positions_without_record()?;
            if self.written_to != written_to {
                self.allowance.bytes -= renewed_bytes as i64;
            }
            let is_left = |&number| self.active.get(number).is_some_and(|entry| entry.body.physical < before);
            if refusal.is_some() || numbers.iter().any(is_left) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns one batch of the active jobs in the oldest segment that has any, and the size of those that count
    /// against the allowance because they have no change to record anyway.
    ///
    /// The batch leaves out no earlier job, because recording a job moves the group past all before it in its lane.
    fn oldest_jobs(&self, store: &Store, before: PhysicalOffset) -> Result<(Vec<u64>, usize)> {
        let in_lane = |(id, _)| self.stored_before(id, before).take(MAX_BATCH_JOBS);
        let mut oldest = Vec::from_iter(self.lanes.iter().flat_map(in_lane));
        oldest.sort_unstable_by_key(|entry| entry.body.physical);
        let segment_of = |entry: &Entry| segment_start(entry.body.physical, self.segment_bytes);
        let (mut numbers, mut bytes, mut renewed_bytes) = (Vec::new(), 0, 0);
        for entry in oldest.iter().take(MAX_BATCH_JOBS).take_while(|it| segment_of(it) == segment_of(oldest[0])) {
            let Some(job) = self.job_of(store, entry)?.filter(|job| self.can_copy(&job.message)) else { break };
            let is_renewal = !self.pending.get(&entry.stamp.number).is_some_and(|pending| pending.is_needed);
            if bytes >= self.batch_bytes || (is_renewal && self.allowance.bytes <= 0) {
                break;
            }
            let size = size_of_change(&entry.id, entry.error.as_deref(), Some(&job.message));
            bytes += size;
            renewed_bytes += if is_renewal { size } else { 0 };
            numbers.push(entry.stamp.number);
        }
        Ok((numbers, renewed_bytes))
    }

    /// Asks for copies of these active jobs, in this order and before any other change.
    fn copy_first(&mut self, numbers: &[u64]) {
        let moved = HashSet::from_iter(numbers.iter().copied());
        self.order.retain(|number| !moved.contains(number));
        for &number in numbers.iter().rev() {
            self.order.push_front(number);
            self.pending.entry(number).or_default().wants_copy = true;
        }
    }

    fn renew_recurring(&mut self, store: &Store, before: PhysicalOffset, now: Timestamp) -> Result<()> {
        let lagging = self.journal_lag_limit();
        let is_old = |offset, physical| offset < lagging || physical < before;
        let old = self.recurring.iter().filter(|(_, (_, note))| is_old(note.offset, note.physical));
        for (name, progress) in Vec::from_iter(old.map(|(name, (progress, _))| (name.clone(), *progress))) {
            self.note_recurring(store, &name, Some(progress), None, now)?;
        }
        Ok(())
    }

    /// Returns the lanes whose jobs can be moved to the end of the log.
    fn rotating_lanes(&self, now: Timestamp) -> Vec<LaneId> {
        let mut lanes = if self.is_wheel_idle(now) { self.lanes.of_wheel() } else { Vec::new() };
        lanes.push(LaneId::Dead);
        lanes
    }

    fn journal_lag_limit(&self) -> u64 {
        let end = self.lanes.get(JOURNAL).map_or(0, |lane| lane.end);
        end.saturating_sub(MAX_JOURNAL_LAG + 4 * self.active.len() as u64)
    }

    /// Asks for new records of the active jobs whose records or contents are old, and of the dead letters that could
    /// not be copied to their topic so far. Leased jobs and the backlog are about to end, so they are renewed only
    /// before the offset `droppable`.
    fn renew_active(
        &mut self,
        store: &Store,
        before: PhysicalOffset,
        droppable: PhysicalOffset,
        now: Timestamp,
    ) -> Result<usize> {
        let log_end = store.log_range().end;
        let is_in_the_way = |entry: &&Entry| {
            entry.body.physical < droppable
                || (entry.stamp.state != JobState::Leased && !self.is_backlog(entry, log_end, now))
        };
        let in_lane = |(id, _)| self.stored_before(id, before).filter(is_in_the_way);
        let (mut copies, mut lost, mut bytes) = (Vec::new(), Vec::new(), 0);
        for entry in self.lanes.iter().flat_map(in_lane).chain(self.active.dead()) {
            match self.job_of(store, entry)? {
                Some(job) if self.can_copy(&job.message) => {
                    bytes += size_of_change(&entry.id, entry.error.as_deref(), Some(&job.message));
                    copies.push(entry.stamp.number);
                }
                None if entry.stamp.state != JobState::Leased => lost.push(entry.stamp.number),
                _ => {}
            }
            if bytes >= self.batch_bytes || copies.len() + lost.len() >= MAX_BATCH_JOBS {
                break;
            }
        }
        lost.into_iter().for_each(|number| self.give_up(number, now));
        // A copy renews the job's record too, so old records are only noted again once nothing is left to copy.
        let before = if copies.is_empty() { before.min(droppable) } else { PhysicalOffset::ZERO };
        // A dead letter can be listed twice.
        let mut seen = HashSet::default();
        copies.retain(|&number| seen.insert(number));
        self.copy_first(&copies);
        let lagging = self.journal_lag_limit();
        let old = self.active.by_record().take_while(|(_, record)| record.offset < lagging || record.physical < before);
        for number in Vec::from_iter(old.take(MAX_BATCH_JOBS).map(|(entry, _)| entry.stamp.number)) {
            bytes += size_of_change("", None, None);
            self.change(number, |_| {});
        }
        Ok(bytes)
    }

    /// Moves one batch of jobs from the front of a lane to the end of the log, if they are stored before the offset
    /// `before`. It also does so if most of the lane's jobs have been removed, because each removal takes memory until
    /// the front of the lane has passed it.
    fn rotate(&mut self, store: &Store, id: LaneId, before: PhysicalOffset, now: Timestamp) -> Result<usize> {
        let removed = self.lanes.get(id).map_or(0, |lane| lane.removed.len());
        let is_sparse = removed > self.max_in_memory && removed as u64 > self.lanes.len(id);
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        while jobs.len() < MAX_BATCH_JOBS {
            let first = match self.lanes.peek(store, id) {
                Err(_) if !jobs.is_empty() => None,
                first => first?.filter(|job| is_sparse || job.message.physical_offset() < before),
            };
            let size = first.map(|job| size_of_change("", None, Some(&job.message)));
            let Some(size) = size.filter(|size| jobs.is_empty() || bytes + size <= self.batch_bytes) else { break };
            bytes += size;
            jobs.extend(self.lanes.pop(id));
        }
        for job in jobs.iter_mut().filter(|_| id != LaneId::Dead) {
            job.stamp = job.stamp.corrected(now).unwrap_or(Stamp { since: now, ..job.stamp });
            self.wheel_idle = Default::default();
        }
        self.requeue(jobs);
        self.flush(store).map(|()| bytes)
    }
}

fn segment_start(offset: PhysicalOffset, segment_bytes: u64) -> PhysicalOffset {
    PhysicalOffset::new(offset.get() - offset.get() % segment_bytes)
}
