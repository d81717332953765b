//! Finds a job by its id. Jobs that are not in memory are found through the store's index.

use std::time::Duration;

use mqsilo::{ErrorKind, MessageId, Store, StoredMessage, Timestamp};

use super::Ledger;
use crate::Result;
use crate::job::Job;
use crate::lanes::{intact_at, next_intact};
use crate::options::between;
use crate::stamp::{JobState, Stamp};

type Found = mqsilo::Result<StoredMessage>;

impl Ledger {
    /// Returns the job with this id that is open or, failing that, the one that died or ended last.
    pub(crate) fn find(&self, store: &Store, id: &str) -> Result<Option<Job>> {
        if let Some(job) = self.find_open(store, id)? {
            return Ok(Some(job));
        }
        self.find_closed(store, id)?.map(|job| with_contents(store, job)).transpose()
    }

    /// Like [`find`](Self::find), for the job with this number, even if a newer job has taken over its id.
    pub(crate) fn find_numbered(&self, store: &Store, id: &str, number: u64) -> Result<Option<Job>> {
        if let Some(entry) = self.active.get(number) {
            return self.job_of(store, entry);
        }
        let (names, is_it) = (&self.lanes.names, |job: &Job| job.stamp.number == number);
        for topic in [&names.topic, &names.jobs, &names.dead] {
            if let Some(job) = self.find_in_lane(store, topic, id, is_it)? {
                return Ok(Some(job));
            }
        }
        let mut records = self.with_id(store, &names.jobs, id);
        while let Some(message) = next_intact(&mut records)? {
            if let Some(job) = Job::of_record(message).filter(is_it) {
                return (!job.state().is_kept()).then(|| with_contents(store, job)).transpose();
            }
        }
        Ok(None)
    }

    /// Returns the job with this id that is scheduled, ready, waiting or leased.
    pub(super) fn find_open(&self, store: &Store, id: &str) -> Result<Option<Job>> {
        if let Some(entry) = self.active.with_id(id).find(|entry| entry.stamp.state.is_open()) {
            return self.job_of(store, entry);
        }
        if let Some(job) = self.newest_record(store, id)?.filter(|job| self.is_in_lane(job)) {
            return Ok(Some(job));
        }
        let (mut appended, mut oldest) = (self.with_id(store, &self.lanes.names.topic, id), None);
        while let Some(job) = next_intact(&mut appended)?.map(Job::new) {
            if self.is_in_lane(&job) && !self.is_repeat(store, &job)? {
                oldest = Some(job);
            }
        }
        Ok(oldest)
    }

    /// Returns the job with this id that died or ended last.
    fn find_closed(&self, store: &Store, id: &str) -> Result<Option<Job>> {
        if let Some(entry) = self.active.with_id(id).max_by_key(|entry| entry.stamp.number) {
            return self.job_of(store, entry);
        }
        let names = &self.lanes.names;
        let newest = next_intact(&mut self.with_id(store, &names.jobs, id))?.and_then(Job::of_record);
        let ended = newest.filter(|job| !job.state().is_kept());
        let dead = self.find_in_lane(store, &names.dead, id, |_| true)?;
        Ok(ended.into_iter().chain(dead).max_by_key(|job| job.message.physical_offset()))
    }

    /// Returns the dead letter with this id, even if a newer job has the same id.
    pub(super) fn find_dead(&self, store: &Store, id: &str) -> Result<Option<Job>> {
        match self.active.with_id(id).find(|entry| entry.stamp.state == JobState::Dead) {
            Some(entry) => self.job_of(store, entry),
            None => self.find_in_lane(store, &self.lanes.names.dead, id, |_| true),
        }
    }

    /// Returns the present state of a job that was read earlier, or `None` if the job has ended.
    pub(super) fn refresh(&self, store: &Store, job: Job) -> Result<Option<Job>> {
        let number = job.stamp.number;
        if let Some(entry) = self.active.get(number) {
            return Ok(self.job_of(store, entry)?.filter(|job| job.state().is_kept()));
        }
        if self.is_in_lane(&job) {
            return Ok((!self.is_shadowed(store, &job)?).then_some(job));
        }
        let find = |topic| self.find_in_lane(store, topic, &job.id(), |other| other.stamp.number == number);
        find(&self.lanes.names.jobs)?.map_or_else(|| find(&self.lanes.names.dead), |job| Ok(Some(job)))
    }

    /// Returns true if `job` is a message that still waits in the topic, but will be dropped as a repeat.
    pub(crate) fn is_shadowed(&self, store: &Store, job: &Job) -> Result<bool> {
        if !job.may_be_repeat(&self.lanes.names.topic) || !self.is_in_lane(job) {
            return Ok(false);
        }
        Ok(self.find_open(store, &job.id())?.is_none_or(|open| open.stamp.number != job.stamp.number))
    }

    fn find_in_lane(&self, store: &Store, topic: &str, id: &str, is_it: impl Fn(&Job) -> bool) -> Result<Option<Job>> {
        let mut found = self.with_id(store, topic, id);
        while let Some(job) = next_intact(&mut found)?.map(|message| self.lanes.names.job_in(message)) {
            if self.is_in_lane(&job) && is_it(&job) {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    /// Like [`all_with_id`], without the messages that are no part of this ledger.
    fn with_id<'a>(&'a self, store: &'a Store, topic: &'a str, id: &'a str) -> impl Iterator<Item = Found> {
        let is_known = |message: &StoredMessage| self.lanes.knows(self.lanes.names.place_of(message));
        all_with_id(store, topic, id).filter(move |found| found.as_ref().map_or(true, is_known))
    }

    fn is_in_lane(&self, job: &Job) -> bool {
        self.lanes.contains(self.lanes.names.place_of(&job.message))
    }

    /// Returns the newest record that a job with this id got while it was open, or when it ended. Dead
    /// letters do not hold their ids, so the records about them are left out.
    fn newest_record(&self, store: &Store, id: &str) -> Result<Option<Job>> {
        let mut found = self.with_id(store, &self.lanes.names.jobs, id);
        while let Some(message) = next_intact(&mut found)? {
            let record = Job::of_record(message);
            if record.as_ref().is_some_and(|job| !job.stamp.has_died()) {
                return Ok(record);
            }
        }
        Ok(None)
    }

    /// Returns true if a message of the topic is no new job, because a job with its id was open when it was appended,
    /// or had run within the dedup window before that.
    pub(crate) fn is_repeat(&self, store: &Store, appended: &Job) -> Result<bool> {
        let Some(id) = appended.message.uniq_key() else { return Ok(false) };
        if self.active.with_id(&id).any(|entry| entry.stamp.state.is_open()) {
            return Ok(true);
        }
        let record = match self.newest_record(store, &id) {
            // A full disk has left the index incomplete. Running a job twice is better than stopping the queue.
            Err(error) if error.is_lack_of_room() => None,
            record => record?,
        };
        let Some(record) = record.filter(|it| it.stamp.number != appended.stamp.number || self.is_in_lane(it)) else {
            return Ok(false);
        };
        // A job that appends its own id again in its acknowledgement's transaction has ended by then.
        let offset = appended.message.physical_offset();
        let written_at = record.message.span().map_or(record.message.physical_offset(), |span| span.start);
        if self.is_in_lane(&record) || written_at > offset {
            return Ok(true);
        }
        let Some(job) = self.find_closed(store, &id)? else { return Ok(false) };
        let (waited, now) = (store.age_of(&appended.message)?, store.clock().wall());
        let age = if job.message.physical_offset() < offset {
            time_since_run(store, &job, now)?
        } else {
            // A record about a dead letter can be written long after its death, so only the stamp has that time.
            job.stamp.has_died().then(|| between(job.stamp.since, now))
        };
        Ok(age.is_some_and(|age| age.saturating_sub(waited) < store.dedup_window()))
    }

    /// Returns true if a new job with this id would be a repeat: a job with the id is open, or has run within the
    /// store's dedup window.
    pub(super) fn is_id_taken(&self, store: &Store, id: &str, now: Timestamp) -> Result<bool> {
        if self.find_open(store, id)?.is_some() {
            return Ok(true);
        }
        let Some(job) = self.find_closed(store, id)? else { return Ok(false) };
        Ok(time_since_run(store, &job, now)?.is_some_and(|age| age < store.dedup_window()))
    }
}

/// Returns how long ago a job was acknowledged or died, or `None` if it ended in another way.
fn time_since_run(store: &Store, job: &Job, now: Timestamp) -> Result<Option<Duration>> {
    Ok(match job.state() {
        JobState::Acknowledged => Some(store.age_of(&job.message)?),
        // The message of a dead letter can be a recent copy.
        JobState::Dead => Some(store.age_of(&job.message)?.max(between(job.stamp.since, now))),
        _ => None,
    })
}

/// Gives an ended job its contents. The note about its end has none, but the message that it points at may still exist.
fn with_contents(store: &Store, job: Job) -> Result<Job> {
    let body = Stamp::read(&job.message).map_or(Ok(None), |stored| intact_at(store, stored.body))?;
    Ok(Job { message: body.filter(|_| !job.state().is_kept()).unwrap_or(job.message), ..job })
}

/// Iterates over the messages of `topic` that belong to a job with this id, newest first.
fn all_with_id<'a>(store: &'a Store, topic: &'a str, id: &'a str) -> impl Iterator<Item = Found> {
    let has_id = move |message: &StoredMessage| message.uniq_key().as_deref() == Some(id);
    let mut found = store.find(topic, id).peekable();
    if found.peek().is_some_and(|first| first.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull)) {
        // The disk was too full to complete the index when the store was opened. Any write tries that again.
        drop(store.transaction().commit());
        found = store.find(topic, id).peekable();
    }
    let indexed = found.filter(move |found| found.as_ref().map_or(true, has_id));
    // A job without a dedup id is named after the offset of its first message, which that message cannot contain.
    let first = id.parse::<MessageId>().into_iter().filter_map(move |name| {
        let is_it = |it: &StoredMessage| it.has_topic(topic) && it.offset_msg_id() == name && it.uniq_key().is_none();
        store.get(name.physical_offset()).map(|found| found.filter(is_it)).transpose()
    });
    indexed.chain(first)
}
