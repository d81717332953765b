//! Operations for an operator that work without opening the work queue, and so without knowing its options.

use std::collections::BTreeSet;

use mqsilo::{JOBS_PREFIX, PhysicalOffset, Store, Timestamp};

use crate::claim::Claim;
use crate::lanes::Names;
use crate::ledger::{Action, Ledger, act_on_all, without_repeats};
use crate::options::MAX_IN_MEMORY;
use crate::{Counts, Error, Filter, Job, JobState, Result};

/// A work queue as it is stored, for tools that do not run its jobs. Each call reads the queue's state anew.
///
/// Reading works on a read-only store, also beside a process that runs the queue. Changing jobs needs a writable store
/// in which the queue is not open.
#[derive(Clone, Debug)]
pub struct StoredQueue<'a> {
    store: &'a Store,
    group: mqsilo::Group,
    names: Names,
}

#[allow(clippy::missing_errors_doc, reason = "the methods fail like those of `WorkQueue`, which they link to")]
impl<'a> StoredQueue<'a> {
    /// Returns the work queue of `group`. Fails if the group has none.
    pub fn new(store: &'a Store, group: &str) -> Result<Self> {
        Self::find(store, group)?.ok_or_else(|| Error::invalid(format!("the group {group} has no work queue")))
    }

    /// Returns every work queue of the store, sorted by group. Fails if the groups cannot be read.
    pub fn all(store: &'a Store) -> Result<Vec<Self>> {
        let names = store.topics().into_iter().chain(store.stats()?.groups.into_iter().map(|it| it.group));
        let groups = BTreeSet::from_iter(names.filter_map(|name| Some(name.strip_prefix(JOBS_PREFIX)?.to_owned())));
        let find = |group: &String| match Self::find(store, group) {
            Err(error) if error.kind() == crate::ErrorKind::InvalidInput => None,
            found => found.transpose(),
        };
        groups.iter().filter_map(find).collect()
    }

    /// Returns `None` if the group has not subscribed to the topics of a work queue. That is so in a copy of a store's
    /// messages, which has the records but not the positions that show which of them are still current.
    fn find(store: &'a Store, group: &str) -> Result<Option<Self>> {
        let group = store.group(group)?;
        let (names, _) = Names::of(&group)?;
        let is_queue = group.topics().contains(&names.jobs) || !store.group(&names.jobs)?.topics().is_empty();
        Ok(is_queue.then_some(Self { store, group, names }))
    }

    /// Returns the name of the queue's group.
    pub fn group(&self) -> &str {
        self.group.name()
    }

    /// Returns the queue's topic. It is empty if the topic was deleted, and the queue has not been opened since.
    pub fn topic(&self) -> &str {
        &self.names.topic
    }

    /// Like [`WorkQueue::counts`](crate::WorkQueue::counts). Jobs that an ended process had leased count as leased.
    pub fn counts(&self) -> Result<Counts> {
        self.load()?.counts_while_stopped(self.store, self.now())
    }

    /// Returns how many of the records that give the state of the queue's current jobs are damaged or missing. Each can
    /// make a job run again, run although it was cancelled, or be lost.
    pub fn lost_records(&self) -> Result<u64> {
        Ok(self.load()?.lost_records)
    }

    /// Like [`WorkQueue::job`](crate::WorkQueue::job).
    pub fn job(&self, id: &str) -> Result<Option<Job>> {
        Ok(self.load()?.find(self.store, id)?.map(|job| job.seen_at(self.now())))
    }

    /// Like [`WorkQueue::jobs`](crate::WorkQueue::jobs).
    pub fn jobs(&self, filter: &Filter) -> Result<impl Iterator<Item = Result<Job>> + use<'a>> {
        let (store, ledger) = (self.store, self.load()?);
        let jobs = ledger.select(store, filter.clone(), self.now())?;
        Ok(without_repeats(jobs, move |job| ledger.is_shadowed(store, job)))
    }

    /// Like [`WorkQueue::retry_all`](crate::WorkQueue::retry_all). Also fails if the queue is open.
    pub fn retry_all(&self, filter: &Filter) -> Result<u64> {
        self.act(Action::Retry, filter)
    }

    /// Like [`WorkQueue::cancel_all`](crate::WorkQueue::cancel_all). Also fails if the queue is open.
    pub fn cancel_all(&self, filter: &Filter) -> Result<u64> {
        self.act(Action::Cancel, filter)
    }

    /// Like [`WorkQueue::discard_all`](crate::WorkQueue::discard_all). Also fails if the queue is open.
    pub fn discard_all(&self, filter: &Filter) -> Result<u64> {
        self.act(Action::Discard, filter)
    }

    fn act(&self, action: Action, filter: &Filter) -> Result<u64> {
        let (store, _claim) = (self.store, Claim::take(self.store, self.group())?);
        let mut ledger = self.load()?;
        ledger.subscribe()?;
        let count = act_on_all(ledger.select(store, filter.clone(), self.now())?, |jobs| {
            let count = ledger.act(store, action, jobs, filter, self.now())?;
            ledger.release(store).map(|()| count)
        })?;
        ledger.record_all(store)?;
        ledger.position_saver()().map(|()| count)
    }

    fn load(&self) -> Result<Ledger> {
        Ledger::load(self.store, self.group.clone(), self.names.clone(), false, MAX_IN_MEMORY)
    }

    fn now(&self) -> Timestamp {
        self.store.clock().wall()
    }

    fn open_jobs(self) -> Result<impl Iterator<Item = Result<OpenJob>> + use<'a>> {
        let open = Filter::new().state(JobState::Ready).state(JobState::Scheduled);
        let jobs = self.load()?.snapshot(self.store, &open)?.without_topic().read(self.store);
        let describe = move |job: Job| OpenJob {
            group: self.group().to_owned(),
            topic: self.topic().to_owned(),
            id: job.id().into_owned(),
            keys: job.message.keys().map(Into::into).collect(),
            state: job.state(),
            attempts: job.attempt(),
            due: job.due(),
            physical_offset: job.message.physical_offset(),
        };
        Ok(jobs.filter(|job| job.as_ref().map_or(true, |job| job.state().is_open())).map(move |job| job.map(&describe)))
    }
}

/// A job that a work queue has read or scheduled, and has not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenJob {
    /// The name of the work queue's group.
    pub group: String,
    /// The work queue's topic.
    pub topic: String,
    /// The job's [id](Job::id).
    pub id: String,
    /// The keys of the job's message.
    pub keys: Vec<String>,
    /// The job's state, which is scheduled, ready, waiting or leased.
    pub state: JobState,
    /// The number of times that the job has been leased.
    pub attempts: u32,
    /// The time at which the job is or was due.
    pub due: Timestamp,
    /// The log offset of the message with the job's contents.
    pub physical_offset: PhysicalOffset,
}

/// Iterates over the unfinished jobs of all work queues in the store, except for messages that a queue has not yet read
/// from its topic. Works on a read-only store. Yields an error where the store cannot be read.
pub fn open_jobs(store: &Store) -> impl Iterator<Item = Result<OpenJob>> {
    flatten(StoredQueue::all(store).map(|queues| queues.into_iter().flat_map(|queue| flatten(queue.open_jobs()))))
}

/// Turns a failure to create an iterator into that iterator's only item.
pub(crate) fn flatten<T>(items: Result<impl Iterator<Item = Result<T>>>) -> impl Iterator<Item = Result<T>> {
    let error = items.as_ref().err().cloned().map(Err);
    items.into_iter().flatten().chain(error)
}

/// Makes a group's dead letters ready again like [`WorkQueue::redrive`](crate::WorkQueue::redrive), but for a work
/// queue that is not open.
///
/// # Errors
/// Fails if the group has no work queue, the work queue is [in use](crate::ErrorKind::InUse), or the store cannot be
/// read or written.
pub fn redrive(store: &Store, group: &str) -> Result<u64> {
    StoredQueue::new(store, group)?.retry_all(&Filter::new().state(JobState::Dead))
}
