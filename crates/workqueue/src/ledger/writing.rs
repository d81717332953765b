//! Records the changes that have been made in memory.

use mqsilo::{Conflict, Group, Receipt, Store, StoredMessage, Transaction};

use super::{Ledger, MAX_BATCH_JOBS, Pending, Taken};
use crate::active::Entry;
use crate::lanes::{JOURNAL, LaneId, Place, READY, REMOVALS, TERMS, intact_at};
use crate::record::{Record, is_record, note_bytes};
use crate::stamp::{JobState, Stamp};
use crate::{Error, Result, wheel};

/// The lane to which a job is copied, and the message to copy.
type JobCopy = (LaneId, StoredMessage);

/// How much of a full disk budget a write may use.
#[derive(Clone, Copy, Debug)]
pub(super) enum Urgency {
    /// The write can wait in memory, so it leaves the last part of the budget's reserve free.
    Routine,
    /// The write frees room or a caller depends on it, so it may use the whole reserve.
    Urgent,
}

impl Ledger {
    /// Records all pending changes. If the store has no room for them, they stay pending and this still succeeds.
    pub(crate) fn flush(&mut self, store: &Store) -> Result<()> {
        if self.shortage.is_none() {
            self.shortage = self.write_first(store, self.order.len(), Urgency::Routine)?;
        }
        if self.shortage.is_some() {
            self.move_positions_without_record()?;
        }
        Ok(())
    }

    /// Like [`flush`](Self::flush), but tries again even if the last write found no room.
    pub(crate) fn resume(&mut self, store: &Store) -> Result<()> {
        if self.shortage.is_some() {
            self.release_unrecorded()?;
            self.shortage = None;
        }
        self.flush(store)
    }

    /// Lets go of all that the store can drop although changes are unrecorded.
    pub(super) fn release_unrecorded(&mut self) -> Result<()> {
        self.move_positions_without_record()?;
        self.forget_covered();
        // The messages keep their segments on the disk, and the times for the wheel are out of date.
        for pending in self.pending.values_mut() {
            (pending.message, pending.may_leave) = (None, false);
        }
        Ok(())
    }

    /// Like [`resume`](Self::resume), but fails if any change is left that a crash would undo.
    pub(crate) fn record_all(&mut self, store: &Store) -> Result<()> {
        self.resume(store)?;
        self.forget_covered();
        // A long backlog of changes would use up the room for the copies that end the shortage.
        if self.shortage.is_some() && self.order.len() <= MAX_BATCH_JOBS {
            self.shortage = self.write_first(store, self.order.len(), Urgency::Urgent)?;
        }
        self.shortage.clone().filter(|_| !self.order.is_empty()).map_or(Ok(()), Err)
    }

    /// Records the first `count` pending changes. Returns the store's refusal if it has no room for them all.
    pub(super) fn write_first(&mut self, store: &Store, count: usize, urgency: Urgency) -> Result<Option<Error>> {
        let rest = self.order.len().saturating_sub(count);
        while self.order.len() > rest {
            match self.write_batch(store, self.order.len() - rest, urgency) {
                Ok(()) => {}
                Err(error) if error.is_lack_of_room() => return Ok(Some(error)),
                Err(error) if self.skip_foreign_records(store, &error) => {}
                Err(error) => {
                    self.is_stale = true;
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    /// Records up to `count` of the oldest pending changes in one transaction. If that fails for lack of room, or
    /// because of a limit on sizes or queues, tries again with notes in place of copies.
    fn write_batch(&mut self, store: &Store, count: usize, urgency: Urgency) -> Result<()> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for number in self.order.iter().take(count) {
            let (entry, pending) = self.change_of(*number);
            let copy = self.copy_for(store, entry, pending)?;
            bytes += size_of_change(&entry.id, entry.error.as_deref(), copy.as_ref().map(|(_, message)| message));
            if !batch.is_empty() && !pending.is_tied && (bytes > self.batch_bytes || batch.len() >= MAX_BATCH_JOBS) {
                break;
            }
            batch.push((*number, copy));
        }
        match self.write_changes(store, &batch, urgency) {
            Err(error) if error.is_lack_of_room() && batch.iter().any(|(_, copy)| copy.is_some()) => {
                batch.iter_mut().for_each(|(_, copy)| *copy = None);
                self.write_changes(store, &batch, urgency)
            }
            other => other,
        }
    }

    fn change_of(&self, number: u64) -> (&Entry, &Pending) {
        (self.active.get(number).expect("a job stays active until its change is recorded"), &self.pending[&number])
    }

    fn copy_for(&self, store: &Store, entry: &Entry, pending: &Pending) -> Result<Option<JobCopy>> {
        let stamp = &entry.stamp;
        let lane = match stamp.state {
            JobState::Dead => LaneId::Dead,
            state if !state.is_open() => return Ok(None),
            _ if pending.may_leave && stamp.turn == 0 && self.waiting_in_memory() > self.max_in_memory => {
                lane_of(stamp)
            }
            _ if pending.wants_copy => JOURNAL,
            _ => return Ok(None),
        };
        let message = match &pending.message {
            Some(message) => Some(message.clone()),
            None => intact_at(store, entry.body.physical)?,
        };
        Ok(message.filter(|message| self.can_copy(message)).map(|message| (lane, message)))
    }

    fn write_changes(&mut self, store: &Store, batch: &[(u64, Option<JobCopy>)], urgency: Urgency) -> Result<()> {
        let (mut records, mut fronts) = (Vec::with_capacity(batch.len()), Vec::<(LaneId, u64)>::new());
        for (number, copy) in batch {
            let (entry, pending) = self.change_of(*number);
            self.add_records(entry, pending, copy.as_ref(), &mut records);
            if pending.taken_from == Some(Taken::Front) {
                let Place { lane, offset, .. } = entry.body;
                match fronts.iter_mut().find(|(id, _)| *id == lane) {
                    Some((_, next)) => *next = (offset + 1).max(*next),
                    None => fronts.push((lane, offset + 1)),
                }
            }
        }
        let mut transaction = store.transaction().on_behalf_of(self.payer(urgency));
        fronts.retain(|&(id, next)| self.lanes.get(id).is_some_and(|lane| lane.recorded < next));
        let is_deferred = match (batch, &mut records[..], &fronts[..]) {
            ([(number, None)], [note], &[(id @ LaneId::Topic(_), next)]) => {
                let is_first = self.lanes.get(id).is_some_and(|lane| lane.recorded + 1 == next && !lane.is_unlogged);
                note.takes_job = is_first && self.pending[number].defers_move;
                note.takes_job
            }
            _ => false,
        };
        for &(id, next) in fronts.iter().filter(|_| !is_deferred) {
            transaction = self.advance(transaction, id, next);
        }
        let receipts = if records.is_empty() { Vec::new() } else { self.commit(transaction, &records)? };
        let mut places =
            Vec::from_iter(records.iter().zip(&receipts).map(|(it, receipt)| Place::of_receipt(it.lane, receipt)));
        self.has_deferred_moves |= is_deferred;
        for (id, next) in fronts {
            let lane = self.lanes.lane(id);
            if is_deferred { lane.recorded = next } else { lane.note_move(next) }
        }
        places.iter().for_each(|&place| self.note_append(place));
        places.reverse();
        for (number, copy) in batch {
            self.note_recorded(*number, copy.as_ref().map(|(lane, _)| *lane), &mut places);
        }
        Ok(())
    }

    /// Returns the group on whose behalf to write. Either gives access to a disk budget's reserve, but the store keeps
    /// the last part of that from the hold group.
    pub(super) fn payer(&self, urgency: Urgency) -> &Group {
        match urgency {
            Urgency::Routine => &self.lanes.hold_group,
            Urgency::Urgent => &self.lanes.group,
        }
    }

    /// Builds the records for one change. [`note_recorded`](Self::note_recorded) expects them in this order.
    fn add_records<'a>(
        &self,
        entry: &'a Entry,
        pending: &Pending,
        copy: Option<&'a JobCopy>,
        out: &mut Vec<Record<'a>>,
    ) {
        let released =
            |lane| Record::note(lane, &Stamp { state: JobState::Released, ..entry.stamp }, entry.body.physical);
        if pending.taken_from == Some(Taken::Middle) {
            out.push(released(REMOVALS));
        }
        let record = match copy {
            Some((lane, message)) => {
                if *lane != JOURNAL && entry.record.is_some() {
                    out.push(released(JOURNAL));
                }
                let state = if READY.contains(lane) { JobState::Ready } else { entry.stamp.state };
                Record::copy(*lane, &Stamp { state, ..entry.stamp }, message)
            }
            None if pending.is_needed => Record::note(JOURNAL, &entry.stamp, entry.body.physical),
            None => return,
        };
        out.push(record.about(&entry.id, entry.error.as_deref()));
    }

    /// Updates a job whose change has been recorded, and pops the places of its records from `places`.
    fn note_recorded(&mut self, number: u64, copied_to: Option<LaneId>, places: &mut Vec<Place>) {
        self.order.pop_front();
        let (Some(pending), Some(entry)) = (self.pending.remove(&number), self.active.get(number)) else { return };
        if pending.taken_from == Some(Taken::Middle) {
            self.lanes.remove(entry.body, places.pop().map(|note| note.offset));
        }
        let leaves = copied_to.is_some_and(|lane| lane != JOURNAL);
        if leaves && entry.record.is_some() {
            places.pop();
        }
        let Some(place) = (copied_to.is_some() || pending.is_needed).then(|| places.pop()).flatten() else { return };
        if leaves || !entry.stamp.state.is_kept() {
            return self.active.remove(number);
        }
        self.active.update(number, |entry| {
            entry.record = Some(place);
            entry.body = if copied_to.is_some() { place } else { entry.body };
        });
    }

    /// Makes `transaction` move the work queue's group to `next`. It conflicts if anyone else has moved the group.
    pub(super) fn advance<'a>(&self, transaction: Transaction<'a>, id: LaneId, next: u64) -> Transaction<'a> {
        let (topic, queue_id) = self.lanes.names.queue_of(id);
        let (from, is_unlogged) = self.lanes.get(id).map_or((0, false), |lane| (lane.committed, lane.is_unlogged));
        let group = &self.lanes.group;
        // `advance_over` reads the queue's files, so it is used only to report a conflict or to repeat a position.
        if is_unlogged || group.position(topic, queue_id).is_some_and(|position| position.get() != from) {
            transaction.advance_over(group, topic, queue_id, from.into()..next.into())
        } else if next > from {
            transaction.advance_to(group, topic, queue_id, next)
        } else {
            transaction
        }
    }

    /// Adds `records` to `transaction`, and commits it. It conflicts if the journal has a record that this ledger does
    /// not know, such as one from a write whose outcome was unknown.
    pub(super) fn commit(&self, transaction: Transaction<'_>, records: &[Record<'_>]) -> Result<Vec<Receipt>> {
        let names = &self.lanes.names;
        let (topic, queue_id) = names.queue_of(JOURNAL);
        let journal_end = self.lanes.get(JOURNAL).map_or(0, |lane| lane.end);
        let transaction = self.within_term(transaction).if_next_offset(topic, queue_id, journal_end);
        let committed = transaction.append_all(records.iter().map(|record| record.message(names))).commit();
        committed.map_err(|error| self.explain(error))
    }

    /// Fails if another instance of the queue has taken over, even if this node has not heard of that yet.
    pub(crate) fn confirm_term(&mut self, store: &Store) -> Result<()> {
        if self.term.is_some() {
            self.commit(store.transaction(), &[]).inspect_err(|error| self.note_failure(error))?;
        }
        Ok(())
    }

    /// Makes `transaction` conflict if another instance of the queue has taken over.
    pub(super) fn within_term<'a>(&'a self, transaction: Transaction<'a>) -> Transaction<'a> {
        let (topic, queue_id) = self.lanes.names.queue_of(TERMS);
        match self.term {
            Some(term) => transaction.if_next_offset(topic, queue_id, term),
            None => transaction,
        }
    }

    /// Converts the error of a transaction [within the term](Self::within_term).
    pub(super) fn explain(&self, error: mqsilo::Error) -> Error {
        if self.is_conflict_in(TERMS, &error) { Error::standby() } else { error.into() }
    }

    /// Marks the ledger as stale if `error`, from a transaction that the caller has contributed to, may mean that the
    /// store differs from the memory.
    pub(super) fn note_failure(&mut self, error: &Error) {
        self.is_stale |= self.is_journal_conflict(error)
            || error.is_standby()
            || error.kind() == crate::ErrorKind::Store(mqsilo::ErrorKind::OutcomeUnknown);
    }

    fn is_journal_conflict(&self, error: &Error) -> bool {
        error.store_error().is_some_and(|error| self.is_conflict_in(JOURNAL, error))
    }

    fn is_conflict_in(&self, lane: LaneId, error: &mqsilo::Error) -> bool {
        let Some(Conflict::NextOffset { topic, queue_id, .. }) = error.conflict() else { return false };
        self.lanes.names.queue_of(lane) == (topic, *queue_id)
    }

    /// Returns true if a write failed with `error` only because a program has appended its own messages to the journal.
    /// They change no job, so the ledger passes over them, and the write can be tried again.
    pub(super) fn skip_foreign_records(&mut self, store: &Store, error: &Error) -> bool {
        if !self.is_journal_conflict(error) {
            return false;
        }
        let known = self.lanes.lane(JOURNAL).end;
        let mut end = known;
        for message in self.lanes.read(store, JOURNAL, known) {
            match message {
                Ok(message) if !is_record(&message) => end = message.queue_offset().get() + 1,
                _ => return false,
            }
        }
        self.lanes.lane(JOURNAL).end = end;
        end > known
    }

    pub(super) fn note_append(&mut self, place: Place) {
        // A job behind others in its lane of the wheel leaves after them, so only the first can end the idle time.
        if wheel::LANES.contains(&place.lane) && self.lanes.len(place.lane) == 0 {
            self.wheel_idle = Default::default();
        }
        self.lanes.note_append(place);
        self.written_to = place.physical;
    }
}

/// Returns the lane for a job that waits from `stamp.since` on.
pub(super) fn lane_of(stamp: &Stamp) -> LaneId {
    wheel::lane_for(stamp.due, stamp.since).filter(|_| stamp.is_timed).unwrap_or(READY[stamp.priority as usize])
}

/// Returns about how many bytes the records for one change take.
pub(super) fn size_of_change(id: &str, error: Option<&str>, copied: Option<&StoredMessage>) -> usize {
    note_bytes(id, error) + copied.map_or(0, |message| message.size() as usize)
}
