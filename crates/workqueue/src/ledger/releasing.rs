//! Releases old parts of the log to retention and to the disk budget: moves the groups past what is no longer needed,
//! and copies the few jobs that are left there to the end of the log.

use std::time::Duration;

use mqsilo::{PhysicalOffset, Store, Timestamp};

use super::writing::size_of_change;
use super::{Ledger, MAX_BATCH_JOBS, Pending};
use crate::Result;
use crate::job::Job;
use crate::lanes::{JOURNAL, LaneId, Place, REMOVALS};
use crate::options::add_delay;
use crate::record::Record;
use crate::stamp::{JobState, Stamp};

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

/// Moving the groups.
impl Ledger {
    /// Moves both groups past the messages that are no longer needed, so that the store can drop them.
    pub(crate) fn release(&mut self, store: &Store) -> Result<()> {
        let with_removals = self.lanes.iter().filter(|(_, lane)| !lane.removed.is_empty());
        for id in Vec::from_iter(with_removals.map(|(id, _)| id)) {
            self.lanes.peek(store, id)?;
        }
        self.lanes.forget_old_messages(store.held_range());
        self.flush(store)?;
        let wanted = self.wanted_positions();
        if self.shortage.is_some() || (wanted.is_empty() && !self.has_deferred_moves) {
            return Ok(());
        }
        // Notes that stood in for moves must lose their effect, or they could undo a later reset of the group.
        let is_journal_read = self.active.by_record().next().is_some() || !self.recurring.is_empty();
        let notes = Vec::from_iter((self.has_deferred_moves && is_journal_read).then(Record::of_move));
        let mut transaction = store.transaction();
        for &(id, next, hold) in &wanted {
            let (topic, queue_id) = self.lanes.names.queue_of(id);
            let (hold_group, held) = (&self.lanes.hold_group, self.lanes.get(id).map_or(0, |lane| lane.held));
            transaction = self.advance(transaction, id, next);
            if self.lanes.get(id).is_some_and(|lane| lane.is_unlogged) && hold == held {
                transaction = transaction.advance_over(hold_group, topic, queue_id, held.into()..hold.into());
            } else if hold > held {
                transaction = transaction.advance_to(hold_group, topic, queue_id, hold);
            } else if hold < held {
                // The work queue's group was moved back, so older messages are needed again.
                hold_group.commit_offset_later(topic, queue_id, hold.into())?;
            }
        }
        match self.commit(transaction.on_behalf_of(&self.lanes.group), &notes) {
            Ok(receipts) => {
                receipts.iter().for_each(|receipt| self.note_append(Place::of_receipt(JOURNAL, receipt)));
                self.has_deferred_moves = false;
                wanted.into_iter().for_each(|(id, next, hold)| self.note_moves(id, next, hold, false));
                Ok(())
            }
            Err(error) if error.is_lack_of_room() => self.move_positions_without_record(),
            Err(error) => {
                self.is_stale = true;
                Err(error)
            }
        }
    }

    /// Moves both groups without a transaction, which needs no room. Where jobs end in order, the positions then record
    /// that in place of notes, and the store can drop the jobs' segments to make room.
    pub(super) fn move_positions_without_record(&mut self) -> Result<()> {
        self.has_lacked_room = true;
        for (id, next, hold) in self.wanted_positions() {
            if self.lanes.get(id).is_some_and(|lane| (lane.committed, lane.held) == (next, hold)) {
                continue;
            }
            let (topic, queue_id) = self.lanes.names.queue_of(id);
            for (group, position) in [(&self.lanes.group, next), (&self.lanes.hold_group, hold)] {
                group.commit_offset_later(topic, queue_id, position.into()).inspect_err(|_| self.is_stale = true)?;
            }
            self.note_moves(id, next, hold, true);
        }
        while let Some(&number) = self.order.front().filter(|&&number| self.is_covered(number)) {
            self.order.pop_front();
            self.pending.remove(&number);
            self.active.remove(number);
        }
        Ok(())
    }

    fn note_moves(&mut self, id: LaneId, next: u64, hold: u64, is_unlogged: bool) {
        let lane = self.lanes.lane(id);
        lane.note_move(next);
        (lane.held, lane.is_unlogged) = (hold, is_unlogged);
    }

    /// Returns a function that makes the positions that were moved without a record durable. It waits for the disk, so
    /// call it without the queue's lock.
    pub(crate) fn position_saver(&self) -> impl FnOnce() -> Result<()> + use<> {
        let (group, topic, is_needed) = (self.lanes.group.clone(), self.lanes.names.jobs.clone(), self.has_lacked_room);
        // The group has subscribed already, so subscribing only saves all positions.
        move || if is_needed { Ok(group.subscribe(&topic)?) } else { Ok(()) }
    }

    /// Forgets the ended jobs that need no note, because the positions have passed them.
    pub(crate) fn forget_covered(&mut self) {
        for number in std::mem::take(&mut self.order) {
            if self.is_covered(number) {
                self.pending.remove(&number);
                self.active.remove(number);
            } else {
                self.order.push_back(number);
            }
        }
    }

    /// Returns true if a job has ended, and the next opening would find no trace of it.
    fn is_covered(&self, number: u64) -> bool {
        self.active.get(number).filter(|entry| !entry.stamp.state.is_kept()).is_some_and(|entry| {
            let last = entry.record.unwrap_or(entry.body);
            self.lanes.get(last.lane).is_some_and(|lane| lane.committed > last.offset)
        })
    }

    /// Returns the lanes in which a group should move, each with the new positions of the two groups.
    fn wanted_positions(&self) -> Vec<(LaneId, u64, u64)> {
        let first_body = |id, from| self.active.with_body_in(id, from).next().map(|entry| entry.body.offset);
        let mut wanted = Vec::new();
        for (id, lane) in self.lanes.iter() {
            let needed_from = match id {
                JOURNAL => {
                    let of_recurring = self.recurring.values().map(|(_, note)| note.offset);
                    of_recurring.chain(self.active.by_record().next().map(|(_, record)| record.offset)).min()
                }
                // While a lane's position lags, the notes about the jobs that it has passed are still needed.
                REMOVALS if !self.order.is_empty() => Some(lane.held),
                REMOVALS => self.lanes.oldest_removal_note(),
                _ if self.order.is_empty() => Some(lane.next),
                // A job that was taken out without a record must be found in its lane again after a crash.
                _ => Some(first_body(id, lane.recorded).map_or(lane.next, |offset| offset.min(lane.next))),
            };
            let needed_from = needed_from.unwrap_or(lane.end);
            let (next, hold) =
                (needed_from.max(lane.committed), needed_from.min(first_body(id, 0).unwrap_or(u64::MAX)));
            if (next, hold) != (lane.committed, lane.held) || lane.is_unlogged {
                wanted.push((id, next, hold));
            }
        }
        wanted
    }
}

/// Copying jobs forward.
impl Ledger {
    /// Records one batch of unfinished jobs again at the end of the log, so that the store can drop their old segments.
    /// Returns true if anything was written.
    pub(crate) fn copy_forward(&mut self, store: &Store, now: Timestamp) -> Result<bool> {
        let log = store.log_range();
        let earned = store.log_bytes(self.allowance.counted_to..log.end)? / 2;
        if earned > 0 {
            self.allowance.bytes =
                self.allowance.bytes.saturating_add_unsigned(earned).min(store.log_bytes(log)? as i64);
        }
        let held = store.held_range();
        let before = if self.allowance.bytes > 0 && !held.is_empty() { held.end } else { PhysicalOffset::ZERO };
        let written_to = self.written_to;
        let outcome = self.renew(store, before, now);
        self.allowance.counted_to = store.log_range().end;
        let (bytes, has_written) = (outcome?, self.written_to != written_to);
        if has_written {
            self.allowance.bytes -= bytes as i64;
        }
        Ok(bytes > 0 && has_written && self.shortage.is_none())
    }

    /// Renews one batch of what is stored before the offset `before`. Returns about how many bytes that takes.
    fn renew(&mut self, store: &Store, before: PhysicalOffset, now: Timestamp) -> Result<usize> {
        let mut bytes = self.renew_active(store, before, now)?;
        self.resume(store)?;
        if self.shortage.is_some() {
            return Ok(bytes);
        }
        let lagging = self.journal_lag_limit();
        let is_old = |offset, physical| offset < lagging || physical < before;
        let old = self.recurring.iter().filter(|(_, (_, note))| is_old(note.offset, note.physical));
        for (name, last) in Vec::from_iter(old.map(|(name, (last, _))| (name.clone(), *last))) {
            self.note_recurring(store, &name, Some(last), None, now)?;
        }
        let wheel = if self.is_wheel_idle(now) { self.lanes.of_wheel() } else { Vec::new() };
        for lane in wheel.into_iter().chain([LaneId::Dead]) {
            if bytes < self.batch_bytes && self.shortage.is_none() {
                bytes += self.rotate(store, lane, before, now)?;
            }
        }
        Ok(bytes)
    }

    fn journal_lag_limit(&self) -> u64 {
        let end = self.lanes.get(JOURNAL).map_or(0, |lane| lane.end);
        end.saturating_sub(MAX_JOURNAL_LAG + 4 * self.active.len() as u64)
    }

    /// Asks for new records of the active jobs whose records or contents are old, and of the dead letters that could
    /// not be copied to their topic so far.
    fn renew_active(&mut self, store: &Store, before: PhysicalOffset, now: Timestamp) -> Result<usize> {
        let in_lane = |(id, _)| self.active.with_body_in(id, 0).take_while(|entry| entry.body.physical < before);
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
        let before = if copies.is_empty() { before } else { PhysicalOffset::ZERO };
        // These copies go before any backlog of changes, since they are what lets the store make room for it.
        for number in copies {
            let pending = self.pending.entry(number).or_insert_with(|| {
                self.order.push_front(number);
                Pending::default()
            });
            pending.wants_copy = true;
        }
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

    /// Releases one batch of the dead letters that are older than `keep_for`. Returns true if more may be left.
    pub(crate) fn expire_dead_letters(&mut self, store: &Store, keep_for: Duration, now: Timestamp) -> Result<bool> {
        let has_expired = |since| add_delay(since, keep_for) <= now;
        let in_memory = self.active.dead().filter(|entry| has_expired(entry.stamp.since));
        for number in Vec::from_iter(in_memory.map(|entry| entry.stamp.number)) {
            self.change(number, |entry| entry.stamp.state = JobState::Discarded);
        }
        for _ in 0..MAX_BATCH_JOBS {
            if !self.lanes.peek(store, LaneId::Dead)?.is_some_and(|job: &Job| has_expired(job.stamp.since)) {
                return Ok(false);
            }
            self.lanes.pop(LaneId::Dead);
        }
        Ok(true)
    }
}
