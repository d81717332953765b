//! A job in the hands of a worker.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mqsilo::{Receipt, Transaction};

use crate::shared::Shared;
use crate::state::{Ending, State, Ticket};
use crate::{ErrorKind, Job, Result};

/// A [`Job`] that no other worker gets until the lease ends or runs out. Dropping it puts the job back at once.
///
/// Each way to end it survives a kill when it returns, and counts as an attempt. After the last attempt, a job that would
/// come back becomes a dead letter instead.
///
/// Every method fails with [`LeaseEnded`](ErrorKind::LeaseEnded) once the lease has run out or been ended, or if the
/// store cannot be written. The lease is then as it was.
#[derive(Debug)]
#[must_use = "dropping a lease puts its job back"]
pub struct Lease {
    shared: Arc<Shared>,
    job: Job,
    has_ended: AtomicBool,
}

#[allow(clippy::missing_errors_doc, reason = "the type's docs give them for all methods")]
impl Lease {
    pub(crate) fn new(shared: Arc<Shared>, job: Job) -> Self {
        Self { shared, job, has_ended: AtomicBool::new(false) }
    }

    /// The job is done. After a power cut that comes before the next sync, it runs again.
    pub fn ack(&self) -> Result<()> {
        self.end(|state, ticket| state.acknowledge(ticket, None)).map(drop)
    }

    /// Like [`ack`](Self::ack), and returns once that survives a power cut. Workers that wait together share one sync.
    pub fn ack_durable(&self) -> Result<()> {
        self.ack()?;
        Ok(self.shared.store.sync()?)
    }

    /// Acknowledges at once, and resolves when that survives a power cut.
    pub fn ack_durable_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let synced = self.ack().map(|()| self.shared.store.sync_async());
        async move { Ok(synced?.await?) }
    }

    /// Commits `results` and acknowledges the job in one transaction, so the results are stored exactly once. Returns
    /// their receipts. Follow it with [`Store::sync`](mqsilo::Store::sync) to make both durable.
    ///
    /// After a conflict the lease goes on, and this can be tried again.
    pub fn ack_with(&self, results: Transaction<'_>) -> Result<Vec<Receipt>> {
        self.end(|state, ticket| state.acknowledge(ticket, Some(results)))
    }

    /// The job has failed, and comes back after a [backoff](crate::Options::backoff). It keeps 1,000 bytes of `error`.
    pub fn retry(&self, error: impl Display) -> Result<()> {
        self.release(Ending::Backoff(&error.to_string()))
    }

    /// The job comes back after `delay`, which must end before the year 10000.
    pub fn retry_after(&self, delay: Duration) -> Result<()> {
        self.release(Ending::Delay(delay, None))
    }

    /// The job can never succeed, and becomes a dead letter at once.
    pub fn reject(&self, error: impl Display) -> Result<()> {
        self.release(Ending::Rejected(&error.to_string()))
    }

    /// Makes the lease last for at least `time` from now.
    pub fn extend(&self, time: Duration) -> Result<()> {
        self.shared.change(|state| state.extend(Ticket::of(&self.job), time))
    }

    fn release(&self, ending: Ending<'_>) -> Result<()> {
        self.end(|state, ticket| state.release(ticket, ending))
    }

    fn end<T>(&self, end: impl FnOnce(&mut State, Ticket) -> Result<T>) -> Result<T> {
        let outcome = self.shared.change(|state| end(state, Ticket::of(&self.job)));
        outcome.inspect(|_| self.has_ended.store(true, Ordering::Relaxed))
    }
}

impl Deref for Lease {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let why = if std::thread::panicking() { "the worker panicked" } else { "the lease was dropped" };
        if !*self.has_ended.get_mut()
            && let Err(cause) = self.release(Ending::Delay(Duration::ZERO, Some(why)))
            && cause.kind() != ErrorKind::LeaseEnded
        {
            tracing::warn!(%cause, "a dropped lease could not be ended; its job comes back when it runs out");
        }
    }
}
