//! Stores new jobs, in the caller's transaction and together with any note that depends on it.

use mqsilo::{Receipt, Store, Timestamp, Transaction};

use super::Ledger;
use super::writing::lane_of;
use crate::job::Job;
use crate::lanes::{JOURNAL, LaneId, Place, intact_at};
use crate::new_job::{Added, Committed, Due, NewJob};
use crate::options::{add_delay, check_due_time};
use crate::record::Record;
use crate::recurring::Progress;
use crate::stamp::{JobState, Stamp};
use crate::{Error, Result};

/// A job that is about to be stored.
struct Draft<'a> {
    job: &'a NewJob<'a>,
    stamp: Stamp,
    lane: LaneId,
}

impl Ledger {
    /// Commits `transaction` together with those of `jobs` that are not repeats.
    pub(crate) fn add(
        &mut self,
        store: &Store,
        transaction: &Transaction<'_>,
        jobs: &[NewJob<'_>],
        now: Timestamp,
    ) -> Result<Committed> {
        Ok(self.add_with_note(store, transaction, jobs, None, now)?.0)
    }

    pub(crate) fn progress_of(&self, name: &str) -> Option<Progress> {
        self.recurring.get(name).map(|&(progress, _)| progress)
    }

    /// Records the progress of a recurring job, and adds `job` in the same transaction. If `progress` is `None`, the
    /// recurring job is forgotten.
    pub(crate) fn note_recurring(
        &mut self,
        store: &Store,
        name: &str,
        progress: Option<Progress>,
        job: Option<NewJob<'_>>,
        now: Timestamp,
    ) -> Result<()> {
        let group = self.lanes.group.clone();
        let transaction = if job.is_some() { store.transaction() } else { store.transaction().on_behalf_of(&group) };
        let note = Some(Record::of_recurring(name, progress));
        match progress.zip(self.add_with_note(store, &transaction, job.as_slice(), note, now)?.1) {
            Some(noted) => self.recurring.insert(name.to_owned(), noted),
            None => self.recurring.remove(name),
        };
        Ok(())
    }

    /// Returns the outcome, and the place of `note` if it was stored.
    pub(super) fn add_with_note(
        &mut self,
        store: &Store,
        transaction: &Transaction<'_>,
        jobs: &[NewJob<'_>],
        note: Option<Record<'_>>,
        now: Timestamp,
    ) -> Result<(Committed, Option<Place>)> {
        let (mut drafts, mut repeats) = (Vec::<Draft<'_>>::new(), Vec::new());
        for job in jobs {
            let stamp = self.check(store, job, now)?;
            let id = job.message.given_dedup_id();
            let is_twice = id.is_some() && drafts.iter().any(|draft| draft.job.message.given_dedup_id() == id);
            let is_repeat = is_twice || id.map_or(Ok(false), |id| self.is_id_taken(store, id, now))?;
            repeats.push(is_repeat);
            if !is_repeat {
                drafts.push(Draft { job, stamp, lane: self.lane_for_new(&stamp, drafts.len(), now) });
            }
        }
        let mut receipts = loop {
            let error = match self.commit_drafts(transaction.clone(), &drafts, note.as_slice()) {
                Ok(receipts) => break receipts,
                Err(error) => error,
            };
            if error.kind() == crate::ErrorKind::InvalidInput && drafts.iter().any(|draft| draft.lane != JOURNAL) {
                // A disk budget may allow no further queue for a lane.
                drafts.iter_mut().for_each(|draft| draft.lane = JOURNAL);
            } else if !self.skip_foreign_records(store, &error) {
                self.note_failure(&error);
                return Err(error);
            }
        };
        let note = note.and_then(|_| receipts.pop()).filter(|receipt| !receipt.is_duplicate());
        let note = note.map(|receipt| Place::of_receipt(JOURNAL, &receipt));
        let own = receipts.split_off(receipts.len() - drafts.len());
        let mut stored = drafts.iter().zip(&own);
        let mut added = Vec::with_capacity(jobs.len());
        for (job, is_repeat) in jobs.iter().zip(repeats) {
            added.push(match (!is_repeat).then(|| stored.next()).flatten() {
                Some((draft, receipt)) => {
                    self.note_added(store, draft, receipt).inspect_err(|_| self.is_stale = true)?
                }
                None => Added { id: job.message.given_dedup_id().unwrap_or_default().to_owned(), is_repeat },
            });
        }
        note.into_iter().for_each(|place| self.note_append(place));
        Ok((Committed { receipts, jobs: added }, note))
    }

    /// Returns the lane for a new job that is stored together with `earlier` others.
    pub(super) fn lane_for_new(&self, stamp: &Stamp, earlier: usize, now: Timestamp) -> LaneId {
        let is_memory_full = self.waiting_in_memory() + earlier >= self.max_in_memory;
        if is_memory_full && self.order.is_empty() && self.is_wheel_idle(now) { lane_of(stamp) } else { JOURNAL }
    }

    /// Validates a new job, and returns its first stamp.
    pub(crate) fn check(&self, store: &Store, job: &NewJob<'_>, now: Timestamp) -> Result<Stamp> {
        let (message, topic) = (&job.message, &self.lanes.names.topic);
        if message.topic() != topic {
            let cause = format!("the message is for the topic {:?}, and the queue for {topic:?}", message.topic());
            return Err(Error::invalid(cause));
        }
        if message.contents_len() > self.max_contents_bytes {
            return Err(Error::invalid("the job's body or properties leave no room for what the queue adds"));
        }
        if !store.would_queue(message)? {
            return Err(Error::invalid("a prepared or rolled-back message cannot be a job"));
        }
        let mut stamp = Stamp { priority: job.priority, ..Stamp::new(Stamp::UNNUMBERED, now) };
        match job.due {
            Due::Now => {}
            Due::Since(time) => stamp.due = time,
            Due::At(time) => (stamp.due, stamp.is_timed) = (check_due_time(time)?, true),
            Due::After(delay) => {
                (stamp.due, stamp.is_timed, stamp.is_delayed) = (check_due_time(add_delay(now, delay))?, true, true);
            }
        }
        stamp.state = if stamp.is_early(now) { JobState::Scheduled } else { JobState::Ready };
        Ok(stamp)
    }

    fn commit_drafts(&self, tx: Transaction<'_>, drafts: &[Draft<'_>], notes: &[Record<'_>]) -> Result<Vec<Receipt>> {
        let stamps = Vec::from_iter(drafts.iter().map(|draft| draft.stamp.text(None)));
        let stamped = drafts.iter().zip(&stamps);
        let messages = stamped.map(|(draft, stamp)| draft.job.stamped(self.lanes.names.queue_of(draft.lane), stamp));
        self.commit(tx.in_store_of(&self.lanes.group).append_all(messages), notes)
    }

    fn note_added(&mut self, store: &Store, draft: &Draft<'_>, receipt: &Receipt) -> Result<Added> {
        let stored = intact_at(store, receipt.physical_offset())?;
        let job = stored.map(|message| Job::of_record(message.clone()).unwrap_or_else(|| Job::new(message)));
        let id = match (draft.job.message.given_dedup_id(), &job) {
            (Some(id), _) => id.to_owned(),
            (None, Some(job)) => job.id().into_owned(),
            (None, None) => receipt.offset_msg_id().to_string(),
        };
        if !receipt.is_duplicate() {
            let place = Place::of_receipt(draft.lane, receipt);
            self.note_append(place);
            if let Some(job) = job.filter(|_| draft.lane == JOURNAL) {
                self.active.insert(&job, place, Some(place));
            }
        }
        Ok(Added { id, is_repeat: receipt.is_duplicate() })
    }
}
