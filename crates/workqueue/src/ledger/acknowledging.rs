//! Acknowledges a leased job in a transaction of the worker's.

use mqsilo::{Receipt, Store, Timestamp, Transaction};

use super::Ledger;
use crate::active::Entry;
use crate::lanes::{JOURNAL, Place};
use crate::new_job::{Committed, NewJob};
use crate::record::Record;
use crate::stamp::{JobState, Stamp};
use crate::{Error, Result};

impl Ledger {
    /// Like [`add`](Self::add), and acknowledges the leased job `number` in the same transaction.
    pub(crate) fn acknowledge_with(
        &mut self,
        store: &Store,
        number: u64,
        transaction: Transaction<'_>,
        jobs: &[NewJob<'_>],
        now: Timestamp,
    ) -> Result<Committed> {
        // The note counts only if the job's earlier changes are recorded.
        self.record_all(store)?;
        let (entry, stamp) = self.acknowledged(number, now)?;
        let (id, error, group) = (entry.id.clone(), entry.error.clone(), self.lanes.group.clone());
        let note = Record::note(JOURNAL, &stamp, entry.body.physical).about(&id, error.as_deref());
        let (committed, note) = self.add_with_note(store, &transaction.on_behalf_of(&group), jobs, Some(note), now)?;
        self.finish(stamp, note.is_some());
        self.flush(store).map(|()| committed)
    }

    /// Starts to commit `transaction` with the acknowledgement of the leased job `number`, which must have no pending
    /// change. Pass the outcome to [`note_acknowledgement`](Self::note_acknowledgement) before anything else is written.
    ///
    /// Several of these can be on their way, since they depend only on the term and not on the end of the journal.
    pub(crate) fn submit_acknowledgement(
        &self,
        number: u64,
        transaction: Transaction<'_>,
        now: Timestamp,
    ) -> Result<(Stamp, impl Future<Output = mqsilo::Result<Vec<Receipt>>> + Send + use<>)> {
        let ((entry, stamp), group) = (self.acknowledged(number, now)?, &self.lanes.group);
        let note = Record::note(JOURNAL, &stamp, entry.body.physical).about(&entry.id, entry.error.as_deref());
        let transaction = self.within_term(transaction.on_behalf_of(group).in_store_of(group));
        Ok((stamp, transaction.append(note.message(&self.lanes.names)).commit_durable_async()))
    }

    /// Takes in the outcome of a submitted acknowledgement, and returns the receipts of the worker's own messages.
    pub(crate) fn note_acknowledgement(
        &mut self,
        stamp: Stamp,
        outcome: mqsilo::Result<Vec<Receipt>>,
    ) -> Result<Vec<Receipt>> {
        let mut receipts =
            outcome.map_err(|error| self.explain(error)).inspect_err(|error| self.note_failure(error))?;
        let note = receipts.pop().filter(|note| !note.is_duplicate()).map(|note| Place::of_receipt(JOURNAL, &note));
        // If another program has written to the journal, keep the old end, so that the next write conflicts.
        if let Some(place) = note.filter(|note| note.offset == self.lanes.lane(JOURNAL).end) {
            self.note_append(place);
        }
        self.finish(stamp, note.is_some());
        Ok(receipts)
    }

    fn acknowledged(&self, number: u64, now: Timestamp) -> Result<(&Entry, Stamp)> {
        let entry = self.active.get(number).ok_or_else(Error::lease_ended)?;
        Ok((entry, Stamp { state: JobState::Acknowledged, since: now, ..entry.stamp }))
    }

    /// Ends a job. If its transaction repeated an earlier one, no note was stored, but the job is done all the same.
    fn finish(&mut self, stamp: Stamp, is_noted: bool) {
        if is_noted {
            self.active.remove(stamp.number);
        } else {
            self.change(stamp.number, |entry| entry.stamp = stamp);
        }
    }
}
