//! Chooses the job that runs next.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::Timestamp;

use super::{State, Ticket};
use crate::Result;
use crate::job::Job;
use crate::lanes::{LaneId, READY};
use crate::ledger::MAX_BATCH_JOBS;
use crate::options::Now;
use crate::stamp::{Priority, Stamp};

/// For each of [`Priority::ALL`], how many other jobs may be leased while one of that priority is ready.
const PATIENCE: [u32; Priority::ALL.len()] = [u32::MAX, 8, 32];
/// After this many crashes beside other jobs, a job runs alone, to show whether it is the cause.
const MAX_SHARED_CRASHES: u32 = 3;

/// The outcome of a bounded search for a job.
#[derive(Debug)]
pub(crate) enum Step {
    Leased(Arc<Job>, Ticket),
    /// No job can be leased now.
    Idle,
    /// The search is not finished. The caller should let others have the lock, and then continue.
    Unfinished,
}

/// What earlier leases mean for the next choice.
#[derive(Debug, Default)]
pub(super) struct Turns {
    /// For each priority, how many other jobs have been leased while one of that priority was ready.
    passed_over: [u32; Priority::ALL.len()],
    /// The time until which a job that must run alone waits for the other leases to end.
    drains_until: Option<Duration>,
    /// The number of the job that was last leased to run alone, and the time until which it keeps other jobs waiting.
    alone: Option<(u64, Duration)>,
}

/// The first ready job of one source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    ready_at: Timestamp,
    number: u64,
    source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// An active job that can be leased.
    Runnable,
    /// An active job that has yet to join the line for its key.
    Unlined,
    Lane {
        id: LaneId,
        has_key: bool,
    },
}

pub(super) fn must_run_alone(stamp: &Stamp) -> bool {
    stamp.has_crashed && stamp.excused >= MAX_SHARED_CRASHES
}

impl State {
    /// Leases the next job, if one is ready.
    pub(crate) fn take(&mut self, now: Now) -> Result<Step> {
        self.add_occurrences(now);
        let is_exclusive = |(number, until): (u64, Duration)| now.steady < until && self.leases.contains_key(&number);
        if self.leases.len() >= self.options.max_in_flight || self.turns.alone.is_some_and(is_exclusive) {
            return Ok(Step::Idle);
        }
        // Jobs must join their lines in order, so none may join while an earlier one can still be in the wheel.
        let is_ordered = self.options.ordered_by_key;
        let in_wheel_from = if is_ordered { self.ledger.turn_wheel(&self.store, now.wall)? } else { Timestamp::MAX };
        for _ in 0..MAX_BATCH_JOBS {
            let mut firsts = [None; Priority::ALL.len()];
            let mut oldest_unlined = None;
            for priority in Priority::ALL {
                let unlined = self.first_unlined(priority, now.wall)?;
                let runnable = self
                    .ledger
                    .active
                    .first_runnable(priority)
                    .map(|rank| Candidate::new(rank, Source::Runnable, now.wall));
                firsts[priority as usize] = earlier(unlined, runnable);
                oldest_unlined = earlier(oldest_unlined, unlined);
            }
            let is_owed = |&index: &usize| self.turns.passed_over[index] >= PATIENCE[index];
            let owed = (0..firsts.len()).rev().filter(is_owed).find_map(|index| firsts[index]);
            let Some(chosen) = owed.or_else(|| firsts.into_iter().flatten().next()) else {
                if self.ledger.is_wheel_idle(now.wall) {
                    // The group of an idle queue should show no lag.
                    if self.ledger.has_deferred_moves {
                        self.ledger.release(&self.store)?;
                    }
                    return Ok(Step::Idle);
                }
                return self.ledger.turn_wheel(&self.store, now.wall).map(|_| Step::Unfinished);
            };
            if let Source::Unlined | Source::Lane { has_key: true, .. } = chosen.source {
                // Whatever its priority, the job must not overtake an older one that may have the same key.
                let oldest = oldest_unlined.unwrap_or(chosen);
                if oldest.ready_at >= in_wheel_from {
                    return Ok(Step::Unfinished);
                }
                self.admit(oldest, now.wall)?;
            } else if self.admit(chosen, now.wall)?
                && let Some(step) = self.lease_in_turn(chosen.number, firsts.map(|first| first.is_some()), now)?
            {
                return Ok(step);
            }
        }
        Ok(Step::Unfinished)
    }

    /// Returns the oldest ready job of this priority, among those that are not runnable yet.
    fn first_unlined(&mut self, priority: Priority, now: Timestamp) -> Result<Option<Candidate>> {
        let mut first =
            self.ledger.active.first_unlined(priority).map(|rank| Candidate::new(rank, Source::Unlined, now));
        let topic = (priority == Priority::Normal).then_some(LaneId::Topic(0));
        for id in [READY[priority as usize]].into_iter().chain(topic) {
            if let Some(job) = self.ledger.lanes.peek(&self.store, id)? {
                let has_key = self.options.ordered_by_key && job.message.keys().next().is_some();
                first = earlier(first, Some(Candidate::new(job.stamp.rank(), Source::Lane { id, has_key }, now)));
            }
        }
        Ok(first)
    }

    /// Makes a candidate active, and puts it in the line for its key if it has one. Returns false if the job turns out
    /// to be a repeat, or not to be due.
    fn admit(&mut self, Candidate { number, source, ready_at }: Candidate, now: Timestamp) -> Result<bool> {
        if let Source::Lane { id, .. } = source {
            let Some(mut job) = self.ledger.lanes.peek(&self.store, id)?.cloned() else { return Ok(false) };
            let is_appended = matches!(id, LaneId::Topic(_));
            let is_repeat = self.ledger.active.get(number).is_some()
                || (is_appended && self.ledger.is_repeat(&self.store, &job)?);
            self.ledger.lanes.pop(id);
            if is_repeat {
                return Ok(false);
            }
            if is_appended {
                // Store timestamps can be ahead of the clock.
                (job.stamp.due, job.stamp.since) = (ready_at, ready_at);
            }
            job.stamp = job.stamp.corrected(now).unwrap_or(job.stamp);
            let is_early = job.stamp.is_early(now);
            self.ledger.activate(job);
            if is_early {
                return Ok(false);
            }
        }
        if let Source::Unlined | Source::Lane { has_key: true, .. } = source {
            self.ledger.line_up(number);
        }
        Ok(true)
    }

    /// Leases a runnable job, unless it must first wait for the other leases to end. `is_ready` says which priorities
    /// have a ready job. Returns `None` if the job's message is lost.
    fn lease_in_turn(&mut self, number: u64, is_ready: [bool; Priority::ALL.len()], now: Now) -> Result<Option<Step>> {
        let Some(stamp) = self.ledger.active.get(number).map(|entry| entry.stamp) else { return Ok(None) };
        if must_run_alone(&stamp) {
            let limit = now.steady.saturating_add(self.options.lease_time);
            if !self.leases.is_empty() && now.steady < *self.turns.drains_until.get_or_insert(limit) {
                return Ok(Some(Step::Idle));
            }
            self.turns.alone = Some((number, limit));
        } else {
            self.turns.alone = None;
        }
        self.turns.drains_until = None;
        for (index, count) in self.turns.passed_over.iter_mut().enumerate() {
            *count = if is_ready[index] && index != stamp.priority as usize { count.saturating_add(1) } else { 0 };
        }
        Ok(self.lease(number, now)?.map(|(job, ticket)| Step::Leased(job, ticket)))
    }
}

impl Candidate {
    fn new((ready_at, number): (Timestamp, u64), source: Source, now: Timestamp) -> Self {
        // A job can seem to have become ready in the future, if the clock has stepped back.
        Self { ready_at: ready_at.min(now), number, source }
    }
}

fn earlier(one: Option<Candidate>, other: Option<Candidate>) -> Option<Candidate> {
    one.zip(other).map(|(one, other)| one.min(other)).or(one).or(other)
}
