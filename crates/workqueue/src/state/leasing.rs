//! Begins and ends leases.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::{StoredMessage, Transaction};

use super::State;
use super::choosing::must_run_alone;
use crate::job::Job;
use crate::lanes::LaneId;
use crate::options::{Now, add_delay, check_due_time};
use crate::record::storable_error;
use crate::stamp::{JobState, Stamp};
use crate::{Committed, Error, NewJob, Result};

/// Identifies one lease.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(crate) number: u64,
    serial: u64,
}

/// A current lease.
#[derive(Debug)]
pub(super) struct Held {
    serial: u64,
    /// The reading of the monotonic clock at which the lease expires.
    deadline: Duration,
    job: Arc<Job>,
}

/// The way in which a lease ends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending<'a> {
    Done,
    /// The attempt has failed with this error. The job runs again after the delay, or by default after the backoff.
    Failed(&'a str, Option<Duration>),
    Rejected(&'a str),
    /// The lease was no attempt, and the job runs again after this delay.
    PutOff(Duration),
    /// The lease was no attempt, and the job keeps its place among the ready ones.
    HandedBack,
}

impl State {
    /// Leases an active job. Returns `None` if its message is lost.
    pub(super) fn lease(&mut self, number: u64, now: Now) -> Result<Option<(Arc<Job>, Ticket)>> {
        self.renew_term_if_due()?;
        let Some(entry) = self.ledger.active.get(number) else { return Ok(None) };
        let Some(mut job) = self.ledger.job_of(&self.store, entry)? else {
            self.ledger.give_up(number, now.wall);
            return Ok(None);
        };
        let attempts = job.stamp.attempts.saturating_add(1);
        job.stamp = Stamp { state: JobState::Leased, attempts, since: now.wall, ..job.stamp };
        // Under load, one move of the group in each millisecond is enough. In a cluster, workers share the moves.
        let is_busy = std::mem::replace(&mut self.last_leased_at, now.wall) == now.wall;
        self.ledger.change(number, |entry| entry.stamp = job.stamp).defers_move = is_busy && self.role.is_none();
        self.ledger.note_lease(&job);
        self.last_serial += 1;
        let (job, serial, deadline) =
            (Arc::new(job), self.last_serial, now.steady.saturating_add(self.options.lease_time));
        // A lease can be left over if the ledger was loaded again after the job had been put back.
        self.forget_lease(number);
        self.remember_lease(number, Held { serial, deadline, job: job.clone() });
        self.batch.begun.push(number);
        Ok(Some((job, Ticket { number, serial })))
    }

    pub(super) fn remember_lease(&mut self, number: u64, held: Held) {
        if !self.is_standby() {
            self.deadlines.insert((held.deadline, number));
            self.leases.insert(number, held);
        }
    }

    pub(super) fn forget_lease(&mut self, number: u64) -> Option<Held> {
        self.leases.remove(&number).inspect(|held| _ = self.deadlines.remove(&(held.deadline, number)))
    }

    fn is_leased(&self, number: u64) -> bool {
        self.ledger.active.get(number).is_some_and(|entry| entry.stamp.state == JobState::Leased)
    }

    /// Fails unless the lease is current, and its job has not been discarded.
    pub(super) fn check(&mut self, Ticket { number, serial }: Ticket, now: Now) -> Result<&mut Held> {
        if self.is_acknowledging(Some(number)) {
            self.settle_acknowledgements();
        }
        if self.leases.get(&number).is_some_and(|held| held.serial == serial) && !self.is_leased(number) {
            self.forget_lease(number);
        }
        let is_current = |held: &&mut Held| held.serial == serial && now.steady < held.deadline;
        self.leases.get_mut(&number).filter(is_current).ok_or_else(Error::lease_ended)
    }

    pub(crate) fn extend(&mut self, ticket: Ticket, time: Duration, now: Now) -> Result<()> {
        let held = self.check(ticket, now)?;
        let deadline = now.steady.saturating_add(time).max(held.deadline);
        let earlier = std::mem::replace(&mut held.deadline, deadline);
        self.deadlines.remove(&(earlier, ticket.number));
        self.deadlines.insert((deadline, ticket.number));
        Ok(())
    }

    pub(crate) fn end(&mut self, ticket: Ticket, ending: Ending<'_>, now: Now) -> Result<()> {
        let job = self.check(ticket, now)?.job.clone();
        if let Ending::PutOff(delay) | Ending::Failed(_, Some(delay)) = ending {
            check_due_time(add_delay(now.wall, delay))?;
        }
        if !matches!(ending, Ending::Done) {
            // The job may have to wait in the wheel, which must be up to date for that.
            self.ledger.turn_wheel(&self.store, now.wall)?;
        }
        self.change_ended(ticket.number, ending, Some(&job.message), now);
        let held = self.forget_lease(ticket.number);
        self.batch.ended.extend(held.map(|held| (ticket.number, held)));
        Ok(())
    }

    /// Marks the leased job as done, in the same transaction as `results` and the new `jobs`.
    pub(crate) fn acknowledge_with(
        &mut self,
        ticket: Ticket,
        results: Transaction<'_>,
        jobs: &[NewJob<'_>],
        now: Now,
    ) -> Result<Committed> {
        self.check(ticket, now)?;
        let committed = self.ledger.acknowledge_with(&self.store, ticket.number, results, jobs, now.wall)?;
        self.forget_lease(ticket.number);
        Ok(committed)
    }

    pub(super) fn end_expired_leases(&mut self, now: Now) {
        while let Some(&(_, number)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now.steady) {
            if let Some(held) = self.forget_lease(number).filter(|_| self.is_leased(number)) {
                self.change_ended(number, Ending::Failed("the lease ran out", None), Some(&held.job.message), now);
            }
        }
    }

    /// Ends the leases that the journal shows but no worker holds, because an earlier process held them.
    pub(super) fn end_orphaned_leases(&mut self, now: Now) {
        let is_orphan = |stamp: &Stamp| stamp.state == JobState::Leased && !self.leases.contains_key(&stamp.number);
        let mut orphans = Vec::from_iter(self.ledger.active.iter().map(|entry| entry.stamp).filter(is_orphan));
        orphans.sort_unstable_by_key(|stamp| stamp.number);
        let had_company = self.ledger.active.leased() > 1;
        for stamp in orphans {
            if stamp.is_abandoned {
                self.change_ended(stamp.number, Ending::HandedBack, None, now);
                continue;
            }
            let excused = stamp.excused.saturating_add(u32::from(had_company && !must_run_alone(&stamp)));
            self.ledger.change(stamp.number, |entry| entry.stamp.excused = excused);
            self.change_ended(stamp.number, Ending::Failed("the process ended during the lease", None), None, now);
            self.ledger.change(stamp.number, |entry| entry.stamp.has_crashed = true);
        }
    }

    /// Puts the leased jobs back into a ledger that has lost them with a deleted topic.
    pub(super) fn restore_leases(&mut self) -> Result<()> {
        for Held { job, .. } in self.leases.values() {
            if self.ledger.active.get(job.stamp.number).is_none() {
                self.ledger.restore(&self.store, Job::clone(job))?;
            }
        }
        Ok(())
    }

    /// Records that a shutdown has begun, so that the current leases are no attempts if the process now ends.
    pub(crate) fn abandon_leases(&mut self) {
        for number in Vec::from_iter(self.leases.keys().copied()) {
            let is_new = |stamp: Stamp| stamp.state == JobState::Leased && !stamp.is_abandoned;
            if self.ledger.active.get(number).is_some_and(|entry| is_new(entry.stamp)) {
                self.ledger.change(number, |entry| entry.stamp.is_abandoned = true);
            }
        }
    }

    /// Gives a leased job the state that follows `ending`.
    fn change_ended(&mut self, number: u64, ending: Ending<'_>, message: Option<&StoredMessage>, now: Now) {
        let Some(entry) = self.ledger.active.get(number) else { return };
        let (stamp, is_appended) =
            (self.stamp_after(entry.stamp, ending, now), matches!(entry.body.lane, LaneId::Topic(_)));
        let may_leave = stamp.state == JobState::Scheduled && self.ledger.is_wheel_idle(now.wall);
        let pending = self.ledger.change(number, |entry| {
            entry.stamp = stamp;
            if let Ending::Failed(error, _) | Ending::Rejected(error) = ending {
                entry.error = storable_error(error);
            }
        });
        // A job that has run belongs to the queue. The copy keeps it if the topic is deleted, and releases the topic.
        (pending.wants_copy, pending.may_leave) = (is_appended, may_leave);
        pending.message = message.filter(|_| stamp.state.is_kept()).cloned();
    }

    fn stamp_after(&self, leased: Stamp, ending: Ending<'_>, now: Now) -> Stamp {
        let stamp = Stamp { since: now.wall, is_abandoned: false, ..leased };
        let in_line_or = |state| if stamp.turn > 0 { JobState::Waiting } else { state };
        let delayed = |delay| Stamp {
            state: in_line_or(JobState::Scheduled),
            due: add_delay(now.wall, delay),
            is_timed: true,
            is_delayed: true,
            has_crashed: false,
            ..stamp
        };
        let (attempts, has_attempts_left) = (
            stamp.attempts.saturating_sub(1),
            stamp.attempts.saturating_sub(stamp.excused) < self.options.max_attempts,
        );
        match ending {
            Ending::Done => Stamp { state: JobState::Acknowledged, ..stamp },
            Ending::Failed(_, delay) if has_attempts_left => {
                delayed(delay.unwrap_or_else(|| self.options.backoff_after(stamp.attempts, stamp.number)))
            }
            Ending::Failed(..) | Ending::Rejected(_) => Stamp { state: JobState::Dead, turn: 0, ..stamp },
            Ending::PutOff(delay) => Stamp { attempts, ..delayed(delay) },
            Ending::HandedBack => {
                let since = stamp.due.min(now.wall);
                Stamp {
                    state: in_line_or(JobState::Ready),
                    attempts,
                    since,
                    is_timed: false,
                    is_delayed: false,
                    ..stamp
                }
            }
        }
    }
}
