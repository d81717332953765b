//! A worker's exclusive, time-limited hold on a job.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use event_listener::EventListener;
use mqsilo::{Receipt, Transaction};

use crate::joined::Joined;
use crate::shared::{Shared, wait};
use crate::state::{Ending, Ticket};
use crate::{Committed, ErrorKind, Job, NewJob, Result};

/// How long a durable acknowledgement that found no room waits for the group's position to pass its job.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(5);

/// An exclusive hold on a [`Job`]. No other worker receives the job until the lease is ended or expires.
///
/// A lease that expires or is dropped is a failed attempt, like a [`retry`](Self::retry). After the last allowed
/// attempt, a job that would be retried becomes a dead letter instead. During a [shutdown](crate::WorkQueue::shutdown),
/// dropping the lease [hands the job back](Self::hand_back).
///
/// However a lease is ended, the result survives a process crash once the call returns. The exception is a store whose
/// disk or budget is full. The queue then keeps the change in memory until there is room, and moves its group past the
/// jobs that have ended, so that the store can drop them. A crash in that time can run an ended job again.
///
/// Every method fails with [`LeaseEnded`](ErrorKind::LeaseEnded) once the lease has expired or been ended, or the job
/// has been discarded, or another node of a cluster has taken over. A method also fails if the store cannot be written for another reason than lack of room, and the
/// lease is then unchanged.
#[derive(Debug)]
#[must_use = "dropping a lease counts as a failed attempt"]
pub struct Lease {
    shared: Arc<Shared>,
    job: Arc<Job>,
    ticket: Ticket,
    /// True if dropping the lease has nothing to do.
    has_ended: AtomicBool,
    /// False while a future holds the lease that no worker has seen yet.
    is_delivered: bool,
}

#[allow(clippy::missing_errors_doc, reason = "the type's docs give them for all methods")]
impl Lease {
    pub(crate) fn new(shared: Arc<Shared>, job: Arc<Job>, ticket: Ticket) -> Self {
        Self { shared, job, ticket, has_ended: AtomicBool::new(false), is_delivered: true }
    }

    /// Creates a lease that is handed back if it is dropped before it is [delivered](Self::delivered).
    pub(crate) fn undelivered(shared: Arc<Shared>, job: Arc<Job>, ticket: Ticket) -> Self {
        Self { shared, job, ticket, has_ended: AtomicBool::new(false), is_delivered: false }
    }

    pub(crate) fn delivered(mut self) -> Self {
        self.is_delivered = true;
        self
    }

    /// Marks the job as done. The acknowledgement is not synced, so the job runs again if the power fails before the
    /// store's next sync.
    pub fn ack(&self) -> Result<()> {
        self.end(Ending::Done).map(drop)
    }

    /// Marks the job as done like [`ack`](Self::ack), and waits until the acknowledgement is synced to disk. Workers
    /// that wait at the same time share one sync.
    ///
    /// If the store is too full to make the acknowledgement durable, the job is done all the same, and the call fails
    /// with the store's error.
    pub fn ack_durable(&self) -> Result<()> {
        if !self.end(Ending::Done)? {
            let deadline = Instant::now() + MAX_WAIT_FOR_ROOM;
            while let Some(listener) = save_position(&self.shared, self.ticket, deadline)? {
                wait(listener, Some(deadline));
            }
        }
        Ok(self.shared.store.sync()?)
    }

    /// The async version of [`ack_durable`](Self::ack_durable), which works on any executor. The job is marked as done
    /// even if the future is dropped.
    pub fn ack_durable_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (shared, ticket) = (self.shared.clone(), self.ticket);
        // If the acknowledgement fails, the lease is left to expire, since dropping it must not overtake this call.
        self.has_ended.store(true, Ordering::Relaxed);
        let ended = shared.start(move |shared| Ok((end(shared, ticket, Ending::Done), shared.store.sync_async())));
        async move {
            let (ended, synced) = ended.await?;
            if ended.wait_async().await?.1? {
                return Ok(synced.await?);
            }
            let deadline = Instant::now() + MAX_WAIT_FOR_ROOM;
            while let Some(listener) = shared.offload(move |shared| save_position(shared, ticket, deadline)).await? {
                listener.await;
            }
            Ok(shared.store.sync_async().await?)
        }
    }

    /// Commits `results` and acknowledges the job in one transaction, so that the results are stored exactly once.
    /// Returns the receipts of the results. Call [`Store::sync`](mqsilo::Store::sync) afterwards to make the
    /// transaction durable.
    ///
    /// Dedup ids work [as in any transaction](Transaction::append): if all of them have been stored before, none of the
    /// results is stored. The job is acknowledged in that case too.
    ///
    /// If the transaction fails with a conflict or for lack of room, the lease stays valid and the call can be retried.
    pub fn ack_with(&self, results: Transaction<'_>) -> Result<Vec<Receipt>> {
        Ok(self.ack_and_add(results, &[])?.receipts)
    }

    /// Like [`ack_with`](Self::ack_with), and also [adds](crate::WorkQueue::add_with) `jobs` to this queue in the same
    /// transaction.
    pub fn ack_and_add(&self, results: Transaction<'_>, jobs: &[NewJob<'_>]) -> Result<Committed> {
        let committed = if jobs.is_empty() && self.shared.store.is_shared() {
            Committed { receipts: self.ack_in_batch(results)?, jobs: Vec::new() }
        } else {
            self.shared.run(|state, now| state.acknowledge_with(self.ticket, results, jobs, now))?
        };
        self.has_ended.store(true, Ordering::Relaxed);
        self.shared.end_of(self.ticket.number).notify(usize::MAX);
        Ok(committed)
    }

    /// Acknowledges the job with `results` in a round trip to the cluster that other workers share.
    fn ack_in_batch(&self, results: Transaction<'_>) -> Result<Vec<Receipt>> {
        let joined = self.shared.join(|state, now| state.submit_acknowledgement(self.ticket, results, now));
        let (receipts, recorded) = joined.wait()?;
        let receipts = receipts.wait()?;
        // A transaction that is a repeat stores no acknowledgement, so the batch has to.
        if !receipts.is_empty() && receipts.iter().all(Receipt::is_duplicate) {
            recorded?;
        }
        Ok(receipts)
    }

    /// Marks the attempt as failed, and schedules a retry after a [backoff](crate::Options::backoff). The first 1,000
    /// bytes of `error` are stored with the job.
    pub fn retry(&self, error: impl Display) -> Result<()> {
        self.end(Ending::Failed(&error.to_string(), None)).map(drop)
    }

    /// Like [`retry`](Self::retry), with `delay` in place of the backoff.
    pub fn retry_with_delay(&self, error: impl Display, delay: Duration) -> Result<()> {
        self.end(Ending::Failed(&error.to_string(), Some(delay))).map(drop)
    }

    /// Puts the job off: it runs again after `delay`. This is no failure, and uses no attempt. The resulting due time
    /// must be before the year 10000.
    pub fn retry_after(&self, delay: Duration) -> Result<()> {
        self.end(Ending::PutOff(delay)).map(drop)
    }

    /// Makes the job ready again at once, ahead of newer jobs. This is no failure, and uses no attempt.
    pub fn hand_back(&self) -> Result<()> {
        self.end(Ending::HandedBack).map(drop)
    }

    /// Marks the job as permanently failed, so that it becomes a dead letter without further retries.
    pub fn reject(&self, error: impl Display) -> Result<()> {
        self.end(Ending::Rejected(&error.to_string())).map(drop)
    }

    /// Extends the lease so that it lasts for at least `time` from now.
    pub fn extend(&self, time: Duration) -> Result<()> {
        self.shared.run(|state, now| state.extend(self.ticket, time, now))
    }

    /// Ends the lease. Returns false if the store had no room to record that.
    fn end(&self, ending: Ending<'_>) -> Result<bool> {
        end(&self.shared, self.ticket, ending).wait()?.1.inspect(|_| self.has_ended.store(true, Ordering::Relaxed))
    }
}

fn end(shared: &Shared, ticket: Ticket, ending: Ending<'_>) -> Joined<()> {
    let ended = shared.join(|state, now| state.end(ticket, ending, now));
    shared.end_of(ticket.number).notify(usize::MAX);
    ended
}

/// Saves the groups' positions, if they have passed a job whose end found no room or that end is recorded by now.
/// Otherwise returns a listener that is notified when it is worth trying again, or fails once `deadline` has passed.
fn save_position(shared: &Shared, ticket: Ticket, deadline: Instant) -> Result<Option<EventListener>> {
    let (listener, save) = shared.inspect(|state| {
        let ledger = &mut state.ledger;
        ledger.forget_covered();
        let listener = match ledger.shortage().filter(|_| ledger.is_pending(ticket.number)) {
            Some(cause) if Instant::now() >= deadline => Err(cause.clone()),
            waits => Ok(waits.map(|_| shared.lease_ended.listen())),
        };
        (listener, ledger.position_saver())
    });
    let listener = listener?;
    if listener.is_none() {
        save()?;
    }
    Ok(listener)
}

impl Deref for Lease {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let ticket = self.ticket;
        if *self.has_ended.get_mut() {
            return;
        }
        if !self.is_delivered {
            return drop(self.shared.start(move |shared| Ok(end(shared, ticket, Ending::HandedBack))));
        }
        let ending = if std::thread::panicking() {
            Ending::Failed("the worker panicked", None)
        } else if self.shared.inspect(|state| state.is_shut_down) {
            Ending::HandedBack
        } else {
            Ending::Failed("the lease was dropped", None)
        };
        if let Err(cause) = self.end(ending)
            && cause.kind() != ErrorKind::LeaseEnded
        {
            tracing::warn!(%cause, "a dropped lease could not be ended; its job comes back when it runs out");
        }
    }
}
