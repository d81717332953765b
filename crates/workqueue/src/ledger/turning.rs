//! Turns the [timing wheel](crate::wheel).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use mqsilo::{Store, Timestamp};

use super::writing::size_of_change;
use super::{Ledger, MAX_BATCH_JOBS};
use crate::job::Job;
use crate::lanes::LaneId;
use crate::stamp::Stamp;
use crate::{Result, wheel};

/// When the first job of a lane leaves it, that job's number, and the lane. Jobs leave in the order of these tuples.
type Departure = (Timestamp, u64, LaneId);

impl Ledger {
    /// Returns true if no job is overdue to leave its lane. Only then may a job enter the wheel, or it could overtake
    /// one that is due at the same time.
    pub(crate) fn is_wheel_idle(&self, now: Timestamp) -> bool {
        self.wheel_idle.contains(&now)
    }

    /// Returns the time at which the wheel must next be turned.
    pub(crate) fn next_turn(&self, now: Timestamp) -> Timestamp {
        if self.is_wheel_idle(now) { self.wheel_idle.end } else { now }
    }

    /// Moves one batch of the jobs whose time in their lanes is over. Returns the time at which the next job leaves its
    /// lane: every job that was due before then is out of the wheel.
    pub(crate) fn turn_wheel(&mut self, store: &Store, now: Timestamp) -> Result<Timestamp> {
        if self.is_wheel_idle(now) {
            return Ok(self.wheel_idle.end);
        }
        let mut jobs = Vec::new();
        let outcome = self.pop_departures(store, now, &mut jobs);
        // After an error, nothing is known about the next departure, and the jobs must not skip any lane.
        let next = *outcome.as_ref().unwrap_or(&(Timestamp::MIN, 0));
        for Job { stamp, .. } in &mut jobs {
            self.skip_lanes(stamp, next, now);
        }
        self.requeue(jobs);
        self.flush(store)?;
        outcome?;
        self.wheel_idle = now..self.next_departure(store, now)?;
        Ok(self.wheel_idle.end)
    }

    /// Pops a batch of jobs in the order of their departures, and sets `since` to that time. Returns the time and the
    /// number of the first departure that is left.
    fn pop_departures(&mut self, store: &Store, now: Timestamp, jobs: &mut Vec<Job>) -> Result<(Timestamp, u64)> {
        let (mut departures, mut bytes) = (self.departures(store, now)?, 0);
        while let Some(Reverse((time, number, lane))) = departures.pop() {
            let first = self.lanes.peek(store, lane)?;
            bytes += first.map_or(0, |job| size_of_change("", None, Some(&job.message)));
            if time > now || jobs.len() >= MAX_BATCH_JOBS || (bytes > self.batch_bytes && !jobs.is_empty()) {
                return Ok((time, number));
            }
            if let Some(job) = self.lanes.pop(lane) {
                jobs.push(Job { stamp: job.stamp.corrected(now).unwrap_or(Stamp { since: time, ..job.stamp }), ..job });
            }
            departures.extend(self.departure_from(store, lane, now)?);
        }
        Ok((Timestamp::MAX, 0))
    }

    pub(super) fn next_departure(&mut self, store: &Store, now: Timestamp) -> Result<Timestamp> {
        Ok(self.departures(store, now)?.peek().map_or(Timestamp::MAX, |Reverse(first)| first.0))
    }

    fn departures(&mut self, store: &Store, now: Timestamp) -> Result<BinaryHeap<Reverse<Departure>>> {
        self.lanes.of_wheel().into_iter().filter_map(|lane| self.departure_from(store, lane, now).transpose()).collect()
    }

    fn departure_from(&mut self, store: &Store, lane: LaneId, now: Timestamp) -> Result<Option<Reverse<Departure>>> {
        let first = self.lanes.peek(store, lane)?;
        Ok(first.map(|job| Reverse((wheel::leaves_at(lane, &job.stamp, now), job.stamp.number, lane))))
    }

    /// Lets a job skip the lanes that it would already have left, as far as it overtakes no job that is still to move.
    /// Unless jobs are ordered by key, one that is due skips all lanes.
    fn skip_lanes(&self, stamp: &mut Stamp, next: (Timestamp, u64), now: Timestamp) {
        if stamp.due <= now && !self.active.ordered_by_key {
            stamp.since = stamp.due;
        }
        while let Some(lane) = wheel::lane_for(stamp.due, stamp.since) {
            let leaves = wheel::leaves_at(lane, stamp, now);
            if leaves > now || (leaves, stamp.number) > next {
                break;
            }
            stamp.since = leaves;
        }
    }

    /// Gives new places to jobs that have been popped from their lanes. They are recorded in one transaction, because
    /// they are sorted here, and the group's positions can only cover them all at once.
    pub(super) fn requeue(&mut self, mut jobs: Vec<Job>) {
        jobs.sort_by_key(|job| (job.stamp.since, job.stamp.number));
        for (index, job) in jobs.into_iter().enumerate() {
            let pending = self.activate(job);
            (pending.may_leave, pending.wants_copy, pending.is_tied) = (true, true, index > 0);
        }
    }
}
