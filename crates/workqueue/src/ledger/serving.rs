//! Accepts the jobs that instances on standby have stored as requests, and replies to requests.

use mqsilo::{Store, Timestamp};

use super::{Ledger, MAX_BATCH_JOBS};
use crate::Result;
use crate::job::Job;
use crate::lanes::{JOURNAL, LaneId, Place, REPLIES, REQUESTS, next_intact};
use crate::options::{add_delay, between};
use crate::record::Record;
use crate::request::{Answer, REPLY, Request, reply_text};
use crate::stamp::Stamp;

/// The outcome of one step of serving requests.
#[derive(Debug)]
pub(crate) enum Served {
    /// No request is waiting.
    All,
    Some,
    /// The caller must carry out the request at this offset, and then [reply](Ledger::reply).
    UpTo(u64, Request),
}

impl Ledger {
    /// Accepts one batch of the new jobs at the front of the requests. If the first request is of another kind, returns it.
    pub(crate) fn serve(&mut self, store: &Store, now: Timestamp) -> Result<Served> {
        let (from, end) = (self.first_request(), self.lanes.names.end_of(store, REQUESTS));
        if from >= end {
            return Ok(Served::All);
        }
        let (mut reader, mut jobs, mut bytes) = (self.lanes.read(store, REQUESTS, from), Vec::new(), 0);
        while let Some(message) = next_intact(&mut reader)? {
            bytes += super::writing::size_of_change("", None, Some(&message));
            match Job::of_record(message.clone()) {
                Some(job) if jobs.is_empty() || (jobs.len() < MAX_BATCH_JOBS && bytes <= self.batch_bytes) => {
                    jobs.push(job);
                }
                _ if !jobs.is_empty() => break,
                _ => {
                    let offset = message.queue_offset().get();
                    if let Some(request) = Request::read(&message) {
                        return Ok(Served::UpTo(offset, request));
                    }
                    tracing::warn!(offset, "a work queue passes over a request that it does not understand");
                    return self.answer(store, offset + 1, &[], &[]).map(|()| Served::Some);
                }
            }
        }
        // If all the requests are damaged, a reply without answers shows their senders that none will come.
        let outcome = if jobs.is_empty() { self.answer(store, end, &[], &[]) } else { self.accept(store, jobs, now) };
        outcome.map(|()| Served::Some)
    }

    /// Returns the offset of the oldest request that has no reply.
    fn first_request(&self) -> u64 {
        self.lanes.get(REQUESTS).map_or(0, |lane| lane.next)
    }

    /// Replies to one request, unless that has been done, and moves the group past it.
    pub(crate) fn reply(&mut self, store: &Store, answer @ (offset, _): Answer) -> Result<()> {
        if offset < self.first_request() { Ok(()) } else { self.answer(store, offset + 1, &[answer], &[]) }
    }

    fn accept(&mut self, store: &Store, jobs: Vec<Job>, now: Timestamp) -> Result<()> {
        self.turn_wheel(store, now)?;
        let (mut accepted, mut answers) = (Vec::<(Job, LaneId)>::new(), Vec::new());
        for mut job in jobs {
            let is_repeat = match job.message.uniq_key() {
                Some(id) => accepted.iter().any(|(other, _)| other.id() == id) || self.is_id_taken(store, &id, now)?,
                None => false,
            };
            answers.push((job.message.queue_offset().get(), u64::from(!is_repeat)));
            if !is_repeat {
                job.stamp = by_own_clock(job.stamp, now);
                let lane = self.lane_for_new(&job.stamp, accepted.len(), now);
                accepted.push((job, lane));
            }
        }
        let next = answers.last().map_or(0, |(offset, _)| offset + 1);
        match self.answer(store, next, &answers, &accepted) {
            Err(error) if error.is_lack_of_room() && accepted.iter().any(|(_, lane)| *lane != JOURNAL) => {
                accepted.iter_mut().for_each(|(_, lane)| *lane = JOURNAL);
                self.answer(store, next, &answers, &accepted)
            }
            outcome => outcome,
        }
    }

    /// In one transaction, records the `accepted` jobs, replies, and moves the group to the request at `next`.
    fn answer(&mut self, store: &Store, next: u64, answers: &[Answer], accepted: &[(Job, LaneId)]) -> Result<()> {
        let ids = Vec::from_iter(accepted.iter().map(|(job, _)| job.id()));
        let mut records = Vec::with_capacity(accepted.len() + 1);
        for ((job, lane), id) in accepted.iter().zip(&ids) {
            let record = match *lane {
                JOURNAL => Record::note(JOURNAL, &job.stamp, job.message.physical_offset()),
                lane => Record::copy(lane, &job.stamp, &job.message),
            };
            records.push(record.about(id, None));
        }
        records.push(Record::new(REPLIES, REPLY, reply_text(next, answers)));
        let transaction = self.advance(store.transaction(), REQUESTS, next);
        let receipts = self.commit(transaction, &records).inspect_err(|error| {
            self.is_stale |= !error.is_lack_of_room();
        })?;
        self.lanes.pass(REQUESTS, next);
        self.lanes.lane(REQUESTS).note_move(next);
        for (index, (record, receipt)) in records.iter().zip(&receipts).enumerate() {
            let place = Place::of_receipt(record.lane, receipt);
            self.note_append(place);
            if let Some((job, JOURNAL)) = accepted.get(index) {
                self.active.insert(job, self.lanes.names.place_of(&job.message), Some(place));
            }
        }
        Ok(())
    }
}

/// Counts a new job's delay from `now`, because the instance that stamped it may have another clock.
fn by_own_clock(stamp: Stamp, now: Timestamp) -> Stamp {
    let is_fixed = stamp.is_timed && !stamp.is_delayed;
    Stamp {
        due: if is_fixed { stamp.due } else { add_delay(now, between(stamp.since, stamp.due)) },
        since: now,
        ..stamp
    }
}
