//! Retries, cancels and discards jobs at the request of a program or an operator.

use mqsilo::{Store, Timestamp};

use super::{Ledger, MAX_BATCH_JOBS};
use crate::job::Job;
use crate::stamp::{JobState, Stamp};
use crate::{Filter, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Retry,
    Cancel,
    Discard,
}

impl Action {
    pub(crate) const ALL: [Self; 3] = [Self::Retry, Self::Cancel, Self::Discard];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::Cancel => "cancel",
            Self::Discard => "discard",
        }
    }
}

/// Passes `jobs` to `act` in batches, so that workers can take the queue's lock in between. Returns the sum of what
/// `act` returns.
pub(crate) fn act_on_all(
    mut jobs: impl Iterator<Item = Result<Job>>,
    mut act: impl FnMut(Vec<Job>) -> Result<u64>,
) -> Result<u64> {
    let mut count = 0;
    loop {
        let batch = jobs.by_ref().take(MAX_BATCH_JOBS).collect::<Result<Vec<_>>>()?;
        if batch.is_empty() {
            return Ok(count);
        }
        count += act(batch)?;
    }
}

impl Ledger {
    /// Applies `action` to those of `jobs` that still match `filter`, and that are in a state that it applies to.
    /// Returns how many those are. The caller must [record](Self::record_all) the changes.
    pub(crate) fn act(
        &mut self,
        store: &Store,
        action: Action,
        jobs: Vec<Job>,
        filter: &Filter,
        now: Timestamp,
    ) -> Result<u64> {
        // Look at all jobs before changing any, or the repeat of a job that has just ended would seem to be a job too.
        let mut current = Vec::with_capacity(jobs.len());
        for job in jobs {
            current.extend(self.refresh(store, job)?.map(|job| job.seen_at(now)).filter(|job| filter.matches(job)));
        }
        let mut count = 0;
        for job in current {
            let Some(stamp) = self.outcome_of(store, action, &job, now)? else { continue };
            let (number, was_dead) = (job.stamp.number, job.state() == JobState::Dead);
            if self.active.get(number).is_none() {
                self.take_out(store, job)?;
            }
            let pending = self.change(number, |entry| entry.stamp = stamp);
            // A copy keeps the job safe from a later deletion of the dead-letter topic.
            (pending.may_leave, pending.wants_copy) = (true, was_dead);
            count += 1;
        }
        Ok(count)
    }

    /// Returns the job's stamp after `action`, or `None` if the action does not apply to the job.
    fn outcome_of(&self, store: &Store, action: Action, job: &Job, now: Timestamp) -> Result<Option<Stamp>> {
        let stamp = Stamp { since: now, ..job.stamp };
        Ok(match (action, stamp.state) {
            (Action::Retry, JobState::Dead) if self.find_open(store, &job.id())?.is_none() => {
                Some(Stamp { priority: stamp.priority, ..Stamp::new(stamp.number, now) })
            }
            (Action::Retry, state) if state.is_queued() && stamp.is_early(now) => {
                let state = if stamp.turn > 0 { JobState::Waiting } else { JobState::Ready };
                Some(Stamp { state, due: now, is_timed: false, is_delayed: false, ..stamp })
            }
            (Action::Cancel, state) if state.is_queued() => Some(Stamp { state: JobState::Cancelled, ..stamp }),
            (Action::Discard, _) => Some(job.stamp.discarded(now)),
            _ => None,
        })
    }
}
