//! What an operator can do without running a work queue, and so without knowing its options.

use std::time::SystemTime;

use mqsilo::{PhysicalOffset, Store, Timestamp};

use crate::active::Active;
use crate::claim::Claim;
use crate::job::JOBS_PREFIX;
use crate::lanes::{DEAD, DUE, Lanes, next_job};
use crate::{Error, Job, JobState, Result};

/// A job that a work queue has taken in and not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenJob {
    /// The queue's group.
    pub group: String,
    /// The queue's topic.
    pub topic: String,
    /// The job's [id](Job::id).
    pub id: String,
    /// Its keys.
    pub keys: Vec<String>,
    /// Scheduled, ready, waiting or leased.
    pub state: JobState,
    /// How often it has been handed out.
    pub attempts: u32,
    /// When it is or was due.
    pub due: Timestamp,
    /// Where its newest copy lies.
    pub physical_offset: PhysicalOffset,
}

/// The open jobs of all work queues, but for the messages that are still unread in their topics. The store may be
/// read-only.
///
/// # Errors
/// The store cannot be read.
pub fn open_jobs(store: &Store) -> Result<Vec<OpenJob>> {
    let mut open = Vec::new();
    for group in store.topics().iter().filter_map(|topic| topic.strip_prefix(JOBS_PREFIX)) {
        let lanes = Lanes::open(store, group)?;
        // A copy of a store has the records, and no group that could tell which of them still count.
        let Some(topic) = lanes.other_topics().pop() else { continue };
        let describe = |job: &Job| OpenJob {
            group: group.to_owned(),
            topic: topic.clone(),
            id: job.id().into_owned(),
            keys: job.message.keys().map(Into::into).collect(),
            state: job.state(),
            attempts: job.attempt(),
            due: job.due(),
            physical_offset: job.message.physical_offset(),
        };
        open.extend(Active::read(store, &lanes, false)?.iter().map(|entry| describe(&entry.job)));
        for lane in lanes.of_wheel().into_iter().chain([DUE]) {
            let mut reader = lanes.read(store, lane);
            while let Some(job) = next_job(&mut reader)? {
                open.extend((!lanes.is_cancelled(store, &job)?).then(|| describe(&job)));
            }
        }
    }
    Ok(open)
}

/// Like [`WorkQueue::redrive`](crate::WorkQueue::redrive), for a work queue that is not open.
///
/// # Errors
/// The group has no work queue, that is [in use](crate::ErrorKind::InUse), or the store cannot be read or written.
pub fn redrive(store: &Store, group: &str) -> Result<u64> {
    let _claim = Claim::take(store, group)?;
    let mut lanes = Lanes::open(store, group)?;
    if !lanes.group.topics().contains(&lanes.jobs_topic) {
        return Err(Error::invalid(format!("the group {group} has no work queue")));
    }
    let end = lanes.lane(DEAD).end;
    let batch = || lanes.redrive(store, end, SystemTime::now().into());
    std::iter::repeat_with(batch).take_while(|sent| !matches!(sent, Ok(0))).sum()
}
