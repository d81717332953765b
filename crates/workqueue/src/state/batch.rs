//! Records the changes of several operations together, so that the workers of a cluster share its round trips.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use mqsilo::{Receipt, Transaction};

use super::leasing::Held;
use super::{State, Ticket};
use crate::joined::Promise;
use crate::ledger::MAX_BATCH_JOBS;
use crate::options::Now;
use crate::stamp::Stamp;
use crate::{Error, Result};

/// The operations whose changes have not been recorded yet.
#[derive(Debug, Default)]
pub(super) struct Batch {
    /// The numbers of the jobs that have been leased. If the batch fails, no worker gets these leases.
    pub(super) begun: Vec<u64>,
    /// The leases that have been ended. If the batch fails, they are valid again unless their end was stored.
    pub(super) ended: Vec<(u64, Held)>,
    submitted: Vec<Submitted>,
    /// The error of an operation after which the ledger may differ from the store. The whole batch then fails with it.
    pub(super) failure: Option<Error>,
    /// Where the operations' callers get the outcome, and how many they are.
    waiters: Option<(Arc<Promise<bool>>, usize)>,
}

/// An acknowledgement with results, whose transaction is on its way to the store.
struct Submitted {
    stamp: Stamp,
    receipts: Pin<Box<dyn Future<Output = mqsilo::Result<Vec<Receipt>>> + Send>>,
    outcome: Arc<Promise<Vec<Receipt>>>,
}

impl fmt::Debug for Submitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stamp.fmt(f)
    }
}

impl State {
    /// Leaves the changes so far to a later call of [`record`](Self::record), whose result the promise then has.
    /// Returns `None` if they must be recorded now.
    pub(crate) fn postpone(&mut self) -> Option<Arc<Promise<bool>>> {
        if self.ledger.is_stale || self.batch.failure.is_some() {
            return None;
        }
        let (promise, count) = self.batch.waiters.get_or_insert_with(|| (Promise::new(), 0));
        *count += 1;
        (*count < MAX_BATCH_JOBS).then(|| promise.clone())
    }

    pub(crate) fn has_postponed(&self) -> bool {
        self.batch.waiters.is_some()
    }

    /// Records all changes. Returns false if the store has no room for them, so that they stay in memory.
    pub(crate) fn record(&mut self) -> Result<bool> {
        self.settle_acknowledgements();
        let failure = self.batch.failure.take().or_else(|| self.is_standby().then(Error::standby));
        let flushed = failure.map_or_else(|| self.ledger.flush(&self.store), Err);
        let outcome = flushed.map(|()| self.ledger.shortage().is_none());
        if outcome.is_err() {
            for number in std::mem::take(&mut self.batch.begun) {
                self.forget_lease(number);
            }
            for (number, held) in std::mem::take(&mut self.batch.ended) {
                self.remember_lease(number, held);
            }
        }
        self.batch.begun.clear();
        self.batch.ended.clear();
        if let Some((promise, _)) = self.batch.waiters.take() {
            promise.fulfil(outcome.clone());
        }
        outcome.inspect(|_| self.release_if_due())
    }

    /// Starts to commit `results` together with the acknowledgement of a leased job. The promise is fulfilled when the
    /// batch is recorded, at the latest.
    pub(crate) fn submit_acknowledgement(
        &mut self,
        ticket: Ticket,
        results: Transaction<'_>,
        now: Now,
    ) -> Result<Arc<Promise<Vec<Receipt>>>> {
        self.check(ticket, now)?;
        if self.ledger.is_pending(ticket.number) {
            // The note counts only if the job's earlier changes are recorded.
            self.settle_acknowledgements();
            self.ledger.record_all(&self.store)?;
        }
        let (stamp, receipts) = self.ledger.submit_acknowledgement(ticket.number, results, now.wall)?;
        let outcome = Promise::new();
        self.batch.submitted.push(Submitted { stamp, receipts: Box::pin(receipts), outcome: outcome.clone() });
        Ok(outcome)
    }

    /// Returns true if an acknowledgement is on its way, of any job or of the job with this number.
    pub(super) fn is_acknowledging(&self, number: Option<u64>) -> bool {
        self.batch.submitted.iter().any(|it| number.is_none_or(|number| it.stamp.number == number))
    }

    /// Waits for the acknowledgements that are on their way. The ledger can write nothing else before that, because
    /// it does not know where the journal will end.
    pub(super) fn settle_acknowledgements(&mut self) {
        for Submitted { stamp, receipts, outcome } in std::mem::take(&mut self.batch.submitted) {
            let receipts = self.ledger.note_acknowledgement(stamp, pollster::block_on(receipts));
            if receipts.is_ok()
                && let Some(held) = self.forget_lease(stamp.number)
                && self.ledger.is_pending(stamp.number)
            {
                self.batch.ended.push((stamp.number, held));
            }
            outcome.fulfil(receipts);
        }
    }
}
