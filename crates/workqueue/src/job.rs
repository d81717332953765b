//! A job: its message, and the state that it had when it was read.

use std::borrow::Cow;

use mqsilo::{JOBS_PREFIX, StoredMessage, Timestamp};

use crate::stamp::{JobState, Priority, Stamp};

pub(crate) const LAST_ERROR: &str = "MQSILO_ERROR";
pub(crate) const DEAD_PREFIX: &str = "%DLQ%";

/// A job and its state. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) message: StoredMessage,
    pub(crate) stamp: Stamp,
    pub(crate) error: Option<String>,
}

impl Job {
    /// Parses a record that a work queue wrote to its jobs or dead-letter topic. Returns `None` for any other message.
    /// A record that only notes a change of state has no body, keys or tag.
    pub fn of_record(message: StoredMessage) -> Option<Self> {
        let is_own = [JOBS_PREFIX, DEAD_PREFIX].iter().any(|prefix| message.topic().starts_with(prefix));
        let stamp = Stamp::read(&message).filter(|_| is_own)?.stamp;
        Some(Self { error: message.property(LAST_ERROR).map(Cow::into_owned), message, stamp })
    }

    /// Returns a message that no work queue has written as a job that is ready.
    pub(crate) fn new(message: StoredMessage) -> Self {
        Self { stamp: Stamp::new(message.physical_offset().get(), message.store_timestamp()), message, error: None }
    }

    /// Replaces the stored state of a queued job with the one that holds at `now`. No record is written when a job
    /// becomes due.
    pub(crate) fn seen_at(mut self, now: Timestamp) -> Self {
        self.stamp.state = match self.stamp.state {
            state if state.is_queued() && self.stamp.is_early(now) => JobState::Scheduled,
            JobState::Scheduled => JobState::Ready,
            state => state,
        };
        self
    }

    /// Returns true if the job is a message of `topic` with an id that another job could have too.
    pub(crate) fn may_be_repeat(&self, topic: &str) -> bool {
        self.message.has_topic(topic) && self.message.uniq_key().is_some()
    }

    /// Returns the id with which the job can be looked up, cancelled or traced. This is the message's dedup id if it
    /// has one, and otherwise the offset message id of the original message.
    pub fn id(&self) -> Cow<'_, str> {
        self.message.uniq_key().unwrap_or_else(|| self.message.offset_msg_id().to_string().into())
    }

    /// Returns the body of the job's message.
    pub fn body(&self) -> &[u8] {
        self.message.body()
    }

    /// Returns the job's message, with its keys, tag and properties. The topic and offsets may be those of the work
    /// queue's internal copy and not of the original.
    pub fn message(&self) -> &StoredMessage {
        &self.message
    }

    /// Returns how many attempts the job has had. The count includes the current lease, so it is 1 during the first
    /// attempt. A lease that was handed back or put off is not an attempt.
    pub fn attempt(&self) -> u32 {
        self.stamp.attempts
    }

    /// Returns the error recorded for the job's last failed attempt, if any.
    pub fn last_error(&self) -> Option<Cow<'_, str>> {
        self.error.as_deref().map(Cow::Borrowed)
    }

    /// Returns the time at which the job is or was due.
    pub fn due(&self) -> Timestamp {
        self.stamp.due
    }

    /// Returns the job's priority.
    pub fn priority(&self) -> Priority {
        self.stamp.priority
    }

    /// Returns the state that the job had when it was read.
    pub fn state(&self) -> JobState {
        self.stamp.state
    }
}
