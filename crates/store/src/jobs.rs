//! All that the store knows about the work queues of `mqsilo-workqueue`: the names of their topics and groups.
//!
//! A work queue with the consumer group `g` keeps its records in the topic `%JOBS%g`, and its dead letters in `%DLQ%g`.
//! It also has a second group, the *hold group* `%JOBS%g`, whose positions keep retention from deleting open jobs.

/// The prefix of the topic that holds a work queue's records. The name of the work queue's consumer group follows it.
/// This constant is public only for the other crates of this workspace.
pub const JOBS_PREFIX: &str = "%JOBS%";

/// The ids of the queues that a work queue cannot do without. It falls back on these if it may not create others.
const ESSENTIAL_QUEUES: [u32; 6] = [0, 1, 2, 212, 213, 214];

/// Returns true if this topic holds a work queue's records.
pub(crate) fn is_record_topic(topic: &str) -> bool {
    topic.starts_with(JOBS_PREFIX)
}

/// Returns true if a work queue writes to this topic: it holds the queue's records or its dead letters.
pub(crate) fn is_job_topic(topic: &str) -> bool {
    is_record_topic(topic) || topic.starts_with("%DLQ%")
}

/// Returns true if a work queue needs this queue to end the jobs that are already stored.
pub(crate) fn is_essential_queue(topic: &str, queue_id: u32) -> bool {
    ESSENTIAL_QUEUES.contains(&queue_id) && is_job_topic(topic)
}

pub(crate) fn is_hold_group(group: &str) -> bool {
    group.starts_with(JOBS_PREFIX)
}

/// Returns the name by which users know a group. For a hold group, that is the name of its work queue's own group.
pub(crate) fn visible_group(group: &str) -> &str {
    group.strip_prefix(JOBS_PREFIX).unwrap_or(group)
}
