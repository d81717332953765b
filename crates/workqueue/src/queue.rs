//! The public handle of a work queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use event_listener::EventListener;
use mqsilo::{Message, Store, Timestamp, Transaction};

use crate::ledger::{Action, without_repeats};
use crate::offload::yield_now;
use crate::options::Now;
use crate::request::Request;
use crate::shared::{Shared, TICK, wait};
use crate::state::{State, Step};
use crate::stopped::flatten;
use crate::{
    Added, Committed, Counts, Error, ErrorKind, Filter, Job, JobState, Lease, NewJob, Options, Recurring, Result,
    serving, standby,
};

/// `take_async` yields to the executor's other tasks once in this many calls, even if a job is ready.
const TAKES_PER_YIELD: u32 = 64;

/// Distributes the messages of one topic among any number of workers, so that each message is with one worker at a
/// time. Clones refer to the same queue.
///
/// Every message appended to the topic is a job, and runs at least once. The group's name separates this queue's
/// progress from that of the topic's other readers.
///
/// The queue's topics can be [deleted](Store::delete_topic) while it is open. That discards the jobs that are stored in
/// the deleted topic, except those that are leased, and the queue carries on.
///
/// In a cluster, every node can open the queue. One instance at a time is [active](Self::is_active) and hands out jobs,
/// and the workers of the others wait until theirs takes over. All other methods work on every instance.
#[derive(Clone, Debug)]
pub struct WorkQueue(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    shared: Arc<Shared>,
    topic: String,
    group: String,
    async_takes: AtomicU32,
    threads: Vec<JoinHandle<()>>,
}

impl Options {
    /// Opens the work queue of `group` on `topic`, and starts its upkeep thread. The attempts that an earlier process
    /// left unfinished count as failed, and their jobs run again after a backoff.
    ///
    /// # Errors
    /// Fails if an option or a name is invalid, the group already reads another topic, the queue is [in
    /// use](ErrorKind::InUse), or the store cannot be written.
    pub fn open(&self, store: &Arc<Store>, topic: &str, group: &str) -> Result<WorkQueue> {
        let mut options = self.clone();
        if !options.is_manual {
            options.clock = store.clock().clone();
        }
        let shared = Arc::new(Shared::open(store, topic, group, &options)?);
        let (topic, group) = (topic.to_owned(), group.to_owned());
        let mut handle = Handle { shared, topic, group, async_takes: AtomicU32::new(1), threads: Vec::new() };
        if !options.is_manual {
            handle.spawn("mqsilo-jobs", Shared::run_upkeep)?;
        }
        if store.is_shared() {
            handle.spawn("mqsilo-requests", serving::keep_serving)?;
        } else if let Err(cause) = serving::serve(&handle.shared, &mut None) {
            tracing::warn!(%cause, "a work queue could not serve the requests that are left from its cluster");
        }
        Ok(WorkQueue(Arc::new(handle)))
    }
}

impl Handle {
    fn spawn(&mut self, name: &str, run: fn(&Shared)) -> Result<()> {
        let shared = self.shared.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || run(&shared));
        self.threads.push(thread.map_err(Error::cannot_spawn)?);
        Ok(())
    }
}

/// Opening and closing.
impl WorkQueue {
    /// Opens a work queue with the default [`Options`].
    ///
    /// # Errors
    /// Fails in the same cases as [`Options::open`].
    pub fn open(store: &Arc<Store>, topic: &str, group: &str) -> Result<Self> {
        Options::new().open(store, topic, group)
    }

    /// Returns the topic whose messages are the queue's jobs.
    pub fn topic(&self) -> &str {
        &self.0.topic
    }

    /// Returns the name of the queue's group.
    pub fn group(&self) -> &str {
        &self.0.group
    }

    /// Returns true if this instance hands out the jobs, as far as it knows. That is always so outside a cluster.
    pub fn is_active(&self) -> bool {
        !self.0.shared.inspect(|state| state.is_standby())
    }

    /// Stops leasing jobs, and waits until every current lease has been ended or has expired. From now on, dropping a
    /// lease [hands its job back](Lease::hand_back).
    ///
    /// Returns false if leases remain after `timeout`. They stay valid. If the process ends before they do, their jobs
    /// are handed back too.
    ///
    /// Also returns false if the disk or the budget has no room to record how some jobs have ended. Those jobs run
    /// again after a restart, unless you free some room and call this again.
    pub fn shutdown(&self, timeout: Duration) -> bool {
        let deadline = Instant::now().checked_add(timeout);
        abandon_leases(&self.0.shared);
        while let Some(listener) = self.0.shared.begin_shutdown() {
            if !wait(listener, deadline) {
                return false;
            }
        }
        finish_shutdown(&self.0.shared)
    }

    /// The async version of [`shutdown`](Self::shutdown), which works on any executor and has no timeout.
    pub async fn shutdown_async(&self) -> bool {
        let begin = |shared: &Arc<Shared>| {
            abandon_leases(shared);
            Ok(shared.begin_shutdown())
        };
        while let Ok(Some(listener)) = self.0.shared.start(begin).await {
            listener.await;
        }
        self.0.shared.offload(|shared| Ok(finish_shutdown(shared))).await.unwrap_or(false)
    }

    /// Does all pending upkeep on the calling thread, for tests that use a manual clock and so have no upkeep thread.
    #[doc(hidden)]
    pub fn tick(&self) -> Result<()> {
        let shared = &self.0.shared;
        while shared.run(State::upkeep)? || shared.run(State::release)? {}
        shared.announce_ends();
        Ok(())
    }
}

/// Adding jobs.
impl WorkQueue {
    /// Adds a job. Only this work queue sees the job, and the topic's other readers do not. The job survives a process
    /// crash at once, and a power cut after [`Store::sync`].
    ///
    /// If the message has a [dedup id](Message::dedup_id), that is the job's id. Nothing is added while a job with that
    /// id is open, or if one has run within the store's dedup window. The same rule decides whether an appended
    /// message is a job. An id can therefore be added again as soon as its job is cancelled.
    ///
    /// # Errors
    /// Fails if the message is for another topic or nearly fills a segment, if the due time is not in the years 1970 to
    /// 9999, or in the same cases as [`Store::append`].
    pub fn add<'a>(&self, job: impl Into<NewJob<'a>>) -> Result<Added> {
        Ok(self.add_with(self.0.shared.store.transaction(), &[job.into()])?.jobs.remove(0))
    }

    /// [Adds](Self::add) a job that is not leased before `due`, and returns the job's id.
    ///
    /// # Errors
    /// Fails in the same cases as [`add`](Self::add).
    pub fn schedule(&self, message: Message<'_>, due: impl Into<Timestamp>) -> Result<String> {
        Ok(self.add(NewJob::new(message).at(due))?.id)
    }

    /// Commits `transaction`, and [adds](Self::add) `jobs` in it, so that all or none are stored.
    ///
    /// A job that is a repeat is left out, and the rest is stored. If the transaction's own messages make it [a repeat
    /// as a whole](Transaction::append), no job is added.
    ///
    /// # Errors
    /// Fails in the same cases as [`add`](Self::add) and [`Transaction::commit`].
    pub fn add_with(&self, transaction: Transaction<'_>, jobs: &[NewJob<'_>]) -> Result<Committed> {
        let (shared, mut committed) = (&self.0.shared, None);
        let outcome = shared.run(|state, now| {
            state.ledger.turn_wheel(&shared.store, now.wall)?;
            state.ledger.add(&shared.store, &transaction, jobs, now.wall).map(|it| committed = Some(it))
        });
        // Once the transaction is stored, a failure to record other changes is no concern of this caller.
        match (committed, outcome) {
            (Some(committed), _) => Ok(committed),
            (None, Err(error)) if !error.is_standby() => Err(error),
            (None, _) => standby::add(shared, transaction, jobs),
        }
    }

    /// Adds an occurrence of `job` whenever one is due, for as long as the queue is open. It replaces any recurring job
    /// with the same name.
    ///
    /// Call this each time that the queue is opened. The store keeps only the time of the last occurrence, together
    /// with that occurrence, so none is added twice. In a cluster, call it on every instance.
    ///
    /// # Errors
    /// Fails if the job has no future occurrence, or its message is one that [`add`](Self::add) refuses.
    pub fn recur(&self, job: Recurring) -> Result<()> {
        self.0.shared.inspect(|state| state.recur(job))?;
        let added = self.0.shared.run(|state, now| {
            state.add_occurrences(now);
            Ok(())
        });
        added.or_else(|error| if error.is_standby() { Ok(()) } else { Err(error) })
    }

    /// Stops a recurring job, and forgets its last occurrence. Occurrences that have been added still run. Returns
    /// false if there is no such job. In a cluster, call it on every instance that has defined the job.
    ///
    /// # Errors
    /// Fails if the store cannot be written.
    pub fn stop_recurring(&self, name: &str) -> Result<bool> {
        let stopped = serving::submit(&self.0.shared, &Request::StopRecurring(name.to_owned()))?;
        Ok(self.0.shared.inspect(|state| state.undefine(name)) || stopped > 0)
    }
}

/// Taking jobs.
impl WorkQueue {
    /// Waits for a job and leases it. Returns `None` once the queue has been [shut down](Self::shutdown).
    ///
    /// # Errors
    /// Fails if the store is closed, or cannot be read or written. A full disk or budget is no error, and neither is a
    /// cluster without a majority.
    pub fn take(&self) -> Result<Option<Lease>> {
        unless_shut_down(self.take_timeout(Duration::MAX))
    }

    /// Waits for a job and leases it like [`take`](Self::take), but returns `None` if no job is available within
    /// `timeout`.
    ///
    /// # Errors
    /// Fails in the same cases as [`take`](Self::take), and with [`ShutDown`](ErrorKind::ShutDown) after a shutdown.
    pub fn take_timeout(&self, timeout: Duration) -> Result<Option<Lease>> {
        let (shared, mut deadline, mut listener) = (&self.0.shared, None, None);
        loop {
            match unless_interrupted(shared.take(listener.is_some()).wait())? {
                Some(Step::Leased(job, ticket)) => return Ok(Some(Lease::new(shared.clone(), job, ticket))),
                Some(Step::Unfinished) => thread::yield_now(),
                Some(Step::Idle) | None => {
                    let deadline = *deadline.get_or_insert_with(|| Instant::now().checked_add(timeout));
                    match listener.take() {
                        Some(listener) => _ = wait(listener, deadline),
                        None if deadline.is_some_and(|deadline| Instant::now() >= deadline) => return Ok(None),
                        // Listen, and then look once more, so that no wake-up is missed.
                        None => listener = Some(shared.work.0.listen()),
                    }
                }
            }
        }
    }

    /// The async version of [`take`](Self::take), which works on any executor. Dropping the future loses no job, and
    /// uses no attempt.
    ///
    /// In a cluster or under a disk budget, where a write can take long, the queue's futures leave their work to its
    /// upkeep thread.
    ///
    /// # Errors
    /// Fails in the same cases as [`take`](Self::take).
    pub async fn take_async(&self) -> Result<Option<Lease>> {
        if self.0.async_takes.fetch_add(1, Ordering::Relaxed).is_multiple_of(TAKES_PER_YIELD) {
            yield_now().await;
        }
        let mut listener = None;
        loop {
            let will_wait = listener.is_some();
            // The lease is created together with its record, so that it is handed back if this future is dropped.
            let step = self.0.shared.start(move |shared| {
                Ok(shared.take(will_wait).map(|step| match step {
                    Step::Leased(job, ticket) => Ok(Lease::undelivered(shared.clone(), job, ticket)),
                    step => Err(step),
                }))
            });
            match unless_interrupted(step.await?.wait_async().await) {
                Ok(Some(Ok(lease))) => return Ok(Some(lease.delivered())),
                Ok(Some(Err(Step::Unfinished))) => yield_now().await,
                Ok(_) => match listener.take() {
                    Some(listener) => listener.await,
                    None => listener = Some(self.0.shared.work.0.listen()),
                },
                Err(error) => return unless_shut_down(Err(error)),
            }
        }
    }
}

/// Looking at jobs.
impl WorkQueue {
    /// Returns the number of jobs in each state.
    ///
    /// # Errors
    /// Fails if the store cannot be read.
    pub fn counts(&self) -> Result<Counts> {
        let store = &self.0.shared.store;
        self.0.shared.look(Duration::ZERO, |state, now| state.ledger.counts(store, now.wall))
    }

    /// Returns the job with this [id](Job::id), with its state, attempts and last error. If several jobs have had the
    /// id, that is the open one, or else the one that ended last.
    ///
    /// An ended job is known until retention deletes its last record. Its body is empty if retention has deleted that
    /// first.
    ///
    /// # Errors
    /// Fails if the store cannot be read.
    pub fn job(&self, id: &str) -> Result<Option<Job>> {
        let store = &self.0.shared.store;
        self.0
            .shared
            .look(Duration::ZERO, |state, now| Ok(state.ledger.find(store, id)?.map(|job| job.seen_at(now.wall))))
    }

    /// Waits until the job with this id has been acknowledged, cancelled or discarded, or is dead. Returns the job like
    /// [`job`](Self::job). If `timeout` passes first, the job's state is still [open](JobState::is_open).
    ///
    /// The call follows the job that has the id when it begins, even if a newer job takes the id over.
    ///
    /// # Errors
    /// Fails if the store is closed or cannot be read.
    pub fn wait(&self, id: &str, timeout: Duration) -> Result<Option<Job>> {
        let deadline = Instant::now().checked_add(timeout);
        let mut number = None;
        loop {
            let (job, listener) = watch(&self.0.shared, id, number)?;
            number = job.as_ref().map(|job| job.stamp.number);
            if !listener.is_some_and(|listener| wait(listener, deadline)) {
                return Ok(job);
            }
        }
    }

    /// The async version of [`wait`](Self::wait), which works on any executor and has no timeout.
    ///
    /// # Errors
    /// Fails in the same cases as [`wait`](Self::wait).
    pub async fn wait_async(&self, id: &str) -> Result<Option<Job>> {
        let mut number = None;
        loop {
            let id = id.to_owned();
            let (job, listener) = self.0.shared.start(move |shared| watch(shared, &id, number)).await?;
            let Some(listener) = listener else { return Ok(job) };
            number = job.map(|job| job.stamp.number);
            listener.await;
        }
    }

    /// Iterates over the open jobs and dead letters that `filter` selects, as they were at this call. Their order is
    /// unspecified.
    pub fn jobs(&self, filter: &Filter) -> impl Iterator<Item = Result<Job>> + use<> {
        // The iterator must not keep the queue open.
        let (shared, topic) = (Arc::downgrade(&self.0.shared), self.0.topic.clone());
        without_repeats(self.select(filter), move |job| match shared.upgrade().filter(|_| job.may_be_repeat(&topic)) {
            Some(shared) => shared.inspect(|state| state.ledger.is_shadowed(&shared.store, job)),
            None => Ok(false),
        })
    }

    fn select(&self, filter: &Filter) -> impl Iterator<Item = Result<Job>> + use<> {
        let store = &self.0.shared.store;
        let select = |state: &mut State, now: Now| state.ledger.select(store.clone(), filter.clone(), now.wall);
        flatten(self.0.shared.look(Duration::ZERO, select))
    }

    /// Iterates over the dead letters that can still be [redriven](Self::redrive).
    ///
    /// A dead letter keeps the job's body, keys, tag and properties. Two kinds of job are too large to be copied to the
    /// dead-letter topic: one with over 31,000 bytes of properties, and one within 2,500 bytes of the segment size.
    /// They are listed here like any other, but their messages stay where they are and hold back retention.
    ///
    /// If a few dead letters or open jobs hold back retention or a disk budget, the queue copies them to the end of the
    /// log. A reader of the dead-letter topic can therefore see a job twice until the older copy is deleted. These
    /// copies add at most half to what is otherwise written.
    pub fn dead_letters(&self) -> impl Iterator<Item = Result<Job>> + use<> {
        self.jobs(&Filter::new().state(JobState::Dead))
    }
}

/// Changing jobs.
///
/// These methods fail if the store cannot be read or written, and each job has then either been changed or not. If the
/// error is a lack of room, the changes hold while the queue is open, and are recorded once there is room. If a
/// cluster's active instance fails during the call, the next one repeats it, and the result counts only its changes.
#[allow(clippy::missing_errors_doc, reason = "the block's docs give them for all methods")]
impl WorkQueue {
    /// Makes a job ready now, if it is a dead letter or is waiting for its due time. Returns false otherwise.
    ///
    /// A dead letter starts again with no attempts. It stays dead while a newer job with its id is open.
    pub fn retry(&self, id: &str) -> Result<bool> {
        Ok(self.retry_all(&Filter::new().id(id))? > 0)
    }

    /// Cancels a job that is waiting to run, whether it was added or appended. Returns true if the job now never runs
    /// again, and false if it is leased, dead, ended or unknown.
    pub fn cancel(&self, id: &str) -> Result<bool> {
        Ok(self.cancel_all(&Filter::new().id(id))? > 0)
    }

    /// Removes a job in any state, also a dead letter. If it is leased, the worker is not interrupted, but its lease
    /// has [ended](ErrorKind::LeaseEnded). Returns false if the job has ended or is unknown.
    pub fn discard(&self, id: &str) -> Result<bool> {
        Ok(self.discard_all(&Filter::new().id(id))? > 0)
    }

    /// [Retries](Self::retry) the jobs that `filter` selects, and returns how many it has changed.
    pub fn retry_all(&self, filter: &Filter) -> Result<u64> {
        self.act(Action::Retry, filter)
    }

    /// [Cancels](Self::cancel) the jobs that `filter` selects, and returns how many it has changed.
    pub fn cancel_all(&self, filter: &Filter) -> Result<u64> {
        self.act(Action::Cancel, filter)
    }

    /// [Discards](Self::discard) the jobs that `filter` selects, and returns how many it has changed.
    pub fn discard_all(&self, filter: &Filter) -> Result<u64> {
        self.act(Action::Discard, filter)
    }

    /// [Retries](Self::retry) all dead letters, and returns how many it has made ready.
    pub fn redrive(&self) -> Result<u64> {
        self.retry_all(&Filter::new().state(JobState::Dead))
    }

    fn act(&self, action: Action, filter: &Filter) -> Result<u64> {
        filter.check()?;
        serving::submit(&self.0.shared, &Request::Act(action, filter.clone()))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.end_threads();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        if let Err(cause) = self.shared.run(State::record_all)
            && cause.is_lack_of_room()
        {
            tracing::warn!(%cause, "a work queue is closed with unrecorded changes, so ended jobs may run again");
        }
        // Move the groups one last time. If that fails, the next opening merely replays more of the journal.
        let released = self.shared.run(|state, _| state.ledger.release(&self.shared.store));
        drop(released.and_then(|()| self.shared.run(|state, _| state.vacate())));
    }
}

/// Returns false if a restart would undo changes to jobs.
fn finish_shutdown(shared: &Shared) -> bool {
    match shared.record_all() {
        Err(cause) if !cause.is_standby() => {
            tracing::warn!(%cause, "the shutdown could not record all changes to jobs");
            false
        }
        _ => {
            // If this fails, another instance takes over a few seconds later.
            drop(shared.run(|state, _| state.vacate()));
            true
        }
    }
}

/// Records that the current leases are no attempts if the process ends.
fn abandon_leases(shared: &Shared) {
    shared.inspect(|state| state.is_shut_down = true);
    let recorded = shared.run(|state, _| {
        state.abandon_leases();
        // The store may be closed next, so leave the group exactly after the jobs that have been taken.
        if state.ledger.has_deferred_moves { state.ledger.release(&shared.store) } else { Ok(()) }
    });
    if let Err(cause) = recorded {
        tracing::debug!(%cause, "the shutdown could not be recorded, so unfinished leases will count as attempts");
    }
}

/// Looks a job up, by its number too if that is known. If it is open, also returns a listener that is notified when it
/// may have ended.
fn watch(shared: &Shared, id: &str, number: Option<u64>) -> Result<(Option<Job>, Option<EventListener>)> {
    // On standby, all who are woken by the same tick share one reading of the journal.
    shared.look(number.map_or(Duration::ZERO, |_| TICK / 2), |state, now| {
        let job = match number {
            Some(number) => state.ledger.find_numbered(&shared.store, id, number)?,
            None => state.ledger.find(&shared.store, id)?,
        };
        let job = job.map(|job| job.seen_at(now.wall));
        let open = job.as_ref().filter(|job| job.state().is_open());
        let listener = open.map(|job| shared.check_open().map(|()| shared.end_of(job.stamp.number).listen()));
        Ok((job, listener.transpose()?))
    })
}

/// Returns the step that a search for a job has recorded. Returns `None` if a cluster has not answered or another
/// instance has taken over, in which case the worker keeps waiting.
fn unless_interrupted<T>(joined: Result<(T, Result<bool>)>) -> Result<Option<T>> {
    match joined.and_then(|(step, recorded)| recorded.map(|_| step)) {
        Err(error) if error.is_standby() || error.is_outage() => Ok(None),
        step => step.map(Some),
    }
}

fn unless_shut_down(taken: Result<Option<Lease>>) -> Result<Option<Lease>> {
    taken.or_else(|error| if error.kind() == ErrorKind::ShutDown { Ok(None) } else { Err(error) })
}
