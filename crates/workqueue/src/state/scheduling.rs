//! Puts jobs into the wheel, moves them on, and cancels them.

use mqsilo::{Message, MessageId, Receipt, Timestamp};

use super::State;
use crate::job::{Job, JobState, STAMP, Stamp};
use crate::lanes::{CANCELLED, DROPPED, FIRST_OF_WHEEL, next_intact};
use crate::options::possible;
use crate::record::Record;
use crate::{Error, Result, wheel};

const TOO_LARGE: &str = "the job's body or properties leave no room for what the queue adds";

impl State {
    /// Returns the job's id.
    pub(crate) fn schedule(&mut self, message: Message<'_>, due: Timestamp) -> Result<String> {
        if message.topic() != self.topic {
            let cause =
                format!("the message is for the topic {:?}, and the queue for {:?}", message.topic(), self.topic);
            return Err(Error::invalid(cause));
        }
        if message.contents_len() > self.lanes.max_contents_bytes {
            return Err(Error::invalid(TOO_LARGE));
        }
        let now = self.options.now().wall;
        let (lane, stamp) = wheel::file(0, possible(due)?, now);
        let stamp = stamp.to_string();
        let message = message.to_topic(&self.lanes.jobs_topic).queue(lane).property(STAMP, &stamp);
        let (mut receipt, mut job) = self.store_job(message.clone())?;
        let is_cancelled = |record: Job| record.stamp.state == JobState::Cancelled;
        if receipt.is_duplicate() && self.newest_record_of(&job.id())?.is_some_and(is_cancelled) {
            (receipt, job) = self.store_job(message.allow_repeat())?;
        }
        if !receipt.is_duplicate() {
            self.lanes.note_append(lane, &receipt);
            self.note_filing(lane);
        }
        Ok(job.id().into_owned())
    }

    fn store_job(&self, message: Message<'_>) -> Result<(Receipt, Job)> {
        let receipt = self.store.transaction().append(message).commit()?[0];
        let stored = self.store.get(receipt.physical_offset())?.filter(|stored| stored.route().is_queued());
        let stored = stored.ok_or_else(|| Error::invalid("a prepared or rolled-back message cannot be a job"))?;
        Ok((receipt, Job::new(stored)))
    }

    /// Says whether the job was still waiting for its time.
    pub(crate) fn cancel(&mut self, id: &str) -> Result<bool> {
        let Some(job) = self.newest_record_of(id)? else { return Ok(false) };
        let (lane, at) = (job.message.queue_id(), job.message.queue_offset().get());
        if lane < FIRST_OF_WHEEL || at < self.lanes.lane(lane).next {
            return Ok(false);
        }
        let subject = job.message.physical_offset().get();
        let stamp = Stamp { state: JobState::Cancelled, since: self.options.now().wall, subject, ..job.stamp };
        let store = self.store.clone();
        self.lanes.write(store.transaction(), &[Record::copy(CANCELLED, &job, stamp)], &[]).map(|_| true)
    }

    fn newest_record_of(&self, id: &str) -> Result<Option<Job>> {
        let mut found = self.store.find(&self.lanes.jobs_topic, id);
        while let Some(message) = next_intact(&mut found)? {
            if message.uniq_key().as_deref() == Some(id) {
                return Ok(Job::of_record(message));
            }
        }
        // Its first record could not yet name its own offset.
        let Ok(first) = id.parse::<MessageId>() else { return Ok(None) };
        let message = self.store.get(first.physical_offset())?.filter(|it| it.has_topic(&self.lanes.jobs_topic));
        Ok(message.and_then(Job::of_record).filter(|job| job.id() == id))
    }

    /// The record with which a job waits until `due`.
    pub(super) fn filed<'a>(&mut self, job: &'a Job, due: Timestamp, now: Timestamp) -> Record<'a> {
        if !self.lanes.can_copy(job) {
            let why = format!("{TOO_LARGE}; all of it is at offset {}", job.message.physical_offset());
            let mut letter = self.dead_letter(job, now).with_error(&why);
            letter.has_body = !self.lanes.is_too_large(job);
            return letter;
        }
        let (lane, stamp) = wheel::file(job.stamp.attempts, due, now);
        self.note_filing(lane);
        Record::copy(lane, job, stamp)
    }

    /// Only a lane's first job can bring the end of the wheel's rest forward.
    fn note_filing(&mut self, lane: u32) {
        if lane >= FIRST_OF_WHEEL && self.lanes.len(lane) <= 1 {
            self.wheel_rests = Default::default();
        }
    }

    /// Files a batch of jobs again whose time in their lane is over, those that have waited longest first.
    pub(super) fn turn_wheel(&mut self, now: Timestamp) -> Result<()> {
        if self.wheel_rests.contains(&now) {
            return Ok(());
        }
        let mut first = None;
        for lane in self.lanes.of_wheel() {
            let leaves = self.lanes.peek(&self.store, lane)?.map(|job| (wheel::leaves_at(lane, job, now), lane));
            first = first.into_iter().chain(leaves).min();
        }
        match first {
            Some((leaves, lane)) if leaves <= now => {
                self.file_again(lane, now, |job| wheel::leaves_at(lane, job, now) <= now)?;
            }
            _ => self.wheel_rests = now..first.map_or(Timestamp::MAX, |(leaves, _)| leaves),
        }
        Ok(())
    }

    /// Moves a batch from the front of a lane of the wheel. Returns how many bytes those jobs had.
    pub(super) fn file_again(&mut self, lane: u32, now: Timestamp, is_wanted: impl Fn(&Job) -> bool) -> Result<u64> {
        let store = self.store.clone();
        let jobs = self.lanes.pop_batch(&store, lane, is_wanted)?;
        let mut records = Vec::with_capacity(jobs.len());
        for job in &jobs {
            let is_cancelled = self.lanes.is_cancelled(&store, job).inspect_err(|_| self.lanes.rewind(lane))?;
            let dropped = || Record::note(DROPPED, Stamp { state: JobState::Cancelled, ..job.stamp });
            records.push(if is_cancelled { dropped() } else { self.filed(job, job.stamp.due, now) });
        }
        if !records.is_empty() {
            self.wheel_rests = Default::default();
            self.lanes.write(store.transaction(), &records, &[lane])?;
        }
        Ok(jobs.iter().map(|job| u64::from(job.message.size())).sum())
    }
}
