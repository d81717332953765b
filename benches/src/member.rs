//! The protocol of the `member` program, a test service that embeds a cluster node. Each request and reply is a line of
//! JSON.

use serde::{Deserialize, Serialize};

/// The topic that holds the test values. A value is a number, stored as decimal digits in a message's body.
pub const VALUES: &str = "values";
/// A topic whose messages are not checked, so that it may be pruned and deleted.
pub const FILLER: &str = "filler";

/// The topic into which the nodes' outboxes copy each value that is a multiple of [`JOB_EVERY`].
pub const JOBS: &str = "jobs";
/// The topic into which the work queue copies each of the [`JOBS`].
pub const RESULTS: &str = "results";
/// One in this many values becomes a job.
pub const JOB_EVERY: u64 = 64;

/// A request to the service.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Call {
    /// Appends a value. If `expected` is set, the append succeeds only if the message gets that queue offset.
    Append { queue: u32, value: u64, expected: Option<u64> },
    /// Waits for a barrier, and then returns the queue's next offset.
    End { queue: u32 },
    /// Returns the newest values that this node has in a queue, without a barrier.
    Read { queue: u32 },
    /// Appends a few segments of messages to [`FILLER`], and subscribes a group that keeps the values from being
    /// pruned.
    Fill,
    /// Runs a maintenance operation that the number selects, such as moving a group, deleting a topic or pruning.
    Chore(u8),
    /// Appends the standard workload for `millis`, keeping `in_flight` appends outstanding.
    Flood { in_flight: usize, body_bytes: usize, millis: u64 },
    /// Appends a backlog of jobs, and has `workers` take and acknowledge them for `millis`.
    WorkOff { workers: usize, has_results: bool, millis: u64 },
    /// Returns the node's role and progress.
    State,
}

/// The service's reply to a [`Call`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Reply {
    /// The value was stored at this queue offset.
    Stored(u64),
    /// The queue's next offset. In reply to a conditional append, this means that the condition failed.
    End(u64),
    /// The values that were read, as pairs of queue offset and value.
    Values(Vec<(u64, u64)>),
    /// The number of acknowledged appends or jobs a second.
    Rate(f64),
    /// The call succeeded and has no result.
    Done,
    /// The node's state. `voters` is the number of voting members, or 0 while this node is waiting or has any problem.
    State { leads: bool, voters: usize, log_end: Option<u64>, problems: Vec<String> },
    /// The call was refused, and nothing was stored.
    Refused,
    /// The outcome is unknown: the write may or may not have been stored.
    Unknown,
    /// An error that no injected fault should be able to cause.
    Failed(String),
}
