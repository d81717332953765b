//! A job to add, and the outcome of adding it.

use std::time::Duration;

use mqsilo::{Message, Receipt, Timestamp};

use crate::stamp::{Priority, STAMP};

/// A job to [add](crate::WorkQueue::add): a message for the queue's topic, a due time and a priority.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewJob<'a> {
    pub(crate) message: Message<'a>,
    pub(crate) due: Due,
    pub(crate) priority: Priority,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Due {
    Now,
    /// The job is ready whatever the clock shows, and reports this due time.
    Since(Timestamp),
    At(Timestamp),
    After(Duration),
}

impl<'a> NewJob<'a> {
    /// Creates a job of normal priority that is ready at once. If the message has a [dedup id](Message::dedup_id), that
    /// is the job's id.
    pub fn new(message: Message<'a>) -> Self {
        Self { message, due: Due::Now, priority: Priority::Normal }
    }

    /// Sets the time before which the job is not leased. It must be in the years 1970 to 9999.
    ///
    /// Due times are whole milliseconds on the wall clock. If that clock steps forward, jobs run sooner, and if it
    /// steps back, they run later. Leases use a monotonic clock, and are not affected.
    pub fn at(self, due: impl Into<Timestamp>) -> Self {
        Self { due: Due::At(due.into()), ..self }
    }

    /// Makes the job due `delay` after it is added. If the clock is then set back by more than a day, the delay starts
    /// again, as does a backoff.
    pub fn after(self, delay: Duration) -> Self {
        Self { due: Due::After(delay), ..self }
    }

    /// Sets the job's priority.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Returns the job's first record, for one of the work queue's own queues.
    pub(crate) fn stamped<'m>(&self, (topic, queue_id): (&'m str, u32), stamp: &'m str) -> Message<'m>
    where
        'a: 'm,
    {
        // The queue checks the id itself. The store would skip the whole transaction for a repeated one.
        self.message.clone().allow_repeat().to_topic(topic).queue(queue_id).property(STAMP, stamp)
    }
}

impl<'a> From<Message<'a>> for NewJob<'a> {
    fn from(message: Message<'a>) -> Self {
        Self::new(message)
    }
}

/// The outcome of adding one job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Added {
    /// The job's [id](crate::Job::id).
    pub id: String,
    /// True if no job was added. Either a job with this id is open, or has run within the store's dedup window, or the
    /// whole transaction [repeats an earlier one](mqsilo::Transaction::append).
    pub is_repeat: bool,
}

/// The outcome of a transaction that adds jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Committed {
    /// The receipts of the transaction's own messages.
    pub receipts: Vec<Receipt>,
    /// The outcome for each of the jobs, in order.
    pub jobs: Vec<Added>,
}
