//! Adds the occurrences of recurring jobs when they are due.

use std::collections::BTreeMap;
use std::time::Duration;

use mqsilo::{Store, Timestamp};

use super::State;
use crate::ledger::{Ledger, MAX_BATCH_JOBS};
use crate::new_job::Due;
use crate::options::{MAX_STEP_BACK, Now, between};
use crate::recurring::Progress;
use crate::{Error, Missed, NewJob, Recurring, Result};

/// How long the queue waits before it tries again to add an occurrence that the store has refused.
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// Under [`Missed::Skip`], an occurrence counts as missed if it is added later than this.
const MAX_LATENESS_MILLIS: i64 = 60_000;

/// The recurring jobs that the program has defined.
#[derive(Debug, Default)]
pub(super) struct Occurrences {
    by_name: BTreeMap<String, Defined>,
    /// The earliest of the jobs' next occurrences.
    next: Option<Timestamp>,
    /// The reading of the monotonic clock before which nothing is tried again.
    paused_until: Duration,
}

#[derive(Debug)]
struct Defined {
    job: Recurring,
    /// The time at which the job was given to this queue. Earlier occurrences were missed.
    since: Timestamp,
    /// The time at which the job must be looked at again.
    next: Timestamp,
}

impl Occurrences {
    pub(super) fn next_due(&self, now: Now) -> Timestamp {
        self.next.filter(|_| now.steady >= self.paused_until).unwrap_or(Timestamp::MAX)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    /// Returns true if the active instance should have recorded a start or added an occurrence by `now`.
    pub(super) fn is_any_due(&self, ledger: &Ledger, now: Timestamp) -> bool {
        self.by_name.values().any(|Defined { job, .. }| {
            ledger.progress_of(&job.name).is_none_or(|it| job.next_after(it.last).is_some_and(|next| next <= now))
        })
    }

    /// Makes the queue look at every job again, because the clock or the stored progress has changed.
    pub(super) fn reconsider(&mut self) {
        self.by_name.values_mut().for_each(|defined| defined.next = Timestamp::MIN);
        self.update_next();
    }

    fn update_next(&mut self) {
        self.next = self.by_name.values().map(|defined| defined.next).min();
    }
}

impl State {
    /// Defines a recurring job. On standby, the definition waits until this instance is active.
    pub(crate) fn recur(&mut self, job: Recurring) -> Result<()> {
        let now = self.options.now();
        self.ledger.check(&self.store, &NewJob::new(job.message.as_message()), now.wall)?;
        if job.next_after(now.wall).is_none() {
            return Err(Error::invalid(format!("the recurring job {:?} has no future occurrence", job.name)));
        }
        self.occurrences.by_name.insert(job.name.clone(), Defined { job, since: now.wall, next: Timestamp::MIN });
        self.occurrences.update_next();
        Ok(())
    }

    /// Forgets the definition of a recurring job. Returns false if there is none.
    pub(crate) fn undefine(&mut self, name: &str) -> bool {
        let was_defined = self.occurrences.by_name.remove(name).is_some();
        self.occurrences.update_next();
        was_defined
    }

    pub(crate) fn stop_recurring(&mut self, name: &str, now: Now) -> Result<bool> {
        let is_stored = self.ledger.progress_of(name).is_some();
        if is_stored {
            self.ledger.note_recurring(&self.store, name, None, None, now.wall)?;
        }
        Ok(self.undefine(name) || is_stored)
    }

    /// Adds a bounded number of the occurrences that are due. A failure is only logged, since it must not keep the
    /// stored jobs from running.
    pub(crate) fn add_occurrences(&mut self, now: Now) {
        if self.is_shut_down || self.occurrences.next_due(now) > now.wall {
            return;
        }
        for defined in self.occurrences.by_name.values_mut().filter(|defined| defined.next <= now.wall) {
            if let Err(cause) = defined.catch_up(&mut self.ledger, &self.store, now.wall) {
                tracing::warn!(%cause, name = defined.job.name, "could not add a recurring job; retrying");
                self.occurrences.paused_until = now.steady.saturating_add(RETRY_AFTER);
            }
        }
        self.occurrences.update_next();
    }
}

impl Defined {
    fn catch_up(&mut self, ledger: &mut Ledger, store: &Store, now: Timestamp) -> Result<()> {
        let Self { job, since, next } = self;
        let stored = ledger.progress_of(&job.name);
        let progress = job.resume(stored, now);
        if stored != Some(progress) {
            ledger.note_recurring(store, &job.name, Some(progress), None, now)?;
        }
        let mut last = progress.last;
        *since = now.min(*since);
        for _ in 0..MAX_BATCH_JOBS {
            *next = job.next_after(last).unwrap_or(Timestamp::MAX);
            if *next > now {
                break;
            }
            last = if job.missed == Missed::RunAll { *next } else { job.latest(*next, now) };
            let is_missed = last < *since || now.as_millis().saturating_sub(last.as_millis()) > MAX_LATENESS_MILLIS;
            let id = format!("{}@{}", job.name, last.as_millis());
            let occurrence = NewJob {
                message: job.message.as_message().dedup_id(&id),
                due: Due::Since(last),
                priority: job.priority,
            };
            let is_skipped = (is_missed && job.missed == Missed::Skip)
                || (progress.peak.is_some() && has_run_on_time(ledger, store, &id)?);
            let occurrence = (!is_skipped).then_some(occurrence);
            ledger.note_recurring(store, &job.name, Some(Progress { last, ..progress }), occurrence, now)?;
        }
        Ok(())
    }
}

/// Returns true if an occurrence ran before the clock was set back. One that ran long after its time does not count,
/// since a clock that was far ahead made it look missed.
fn has_run_on_time(ledger: &Ledger, store: &Store, id: &str) -> Result<bool> {
    Ok(ledger.find(store, id)?.is_some_and(|job| between(job.due(), job.stamp.since) <= MAX_STEP_BACK))
}
