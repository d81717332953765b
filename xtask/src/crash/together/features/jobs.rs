//! A work queue. No job is lost, early or there twice, and none that has ended comes back. Taking and ending jobs works
//! on a full disk and in a full budget, and once the faults have stopped every job ends.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use mqsilo::{Message, Store, Timestamp};
use mqsilo_workqueue::{ErrorKind, Filter, Lease, NewJob, Options, Priority, StoredQueue, WorkQueue};

use super::Feature;
use crate::crash::jobs::options_for;
use crate::crash::together::model::{KEYS, QUEUES};
use crate::crash::together::world::{Ending, HOUR, MINUTE, World};
use crate::crash::trace::trace;

const TOPIC: &str = "jobs";
const GROUP: &str = "workers";
const RESULTS: &str = "job-results";
const LONGEST_DELAY: i64 = 30 * HOUR;
/// The queue starts a delay again if the clock is set back by more than a day, and otherwise lets the job be late.
const LONGEST_LATENESS: i64 = 25 * HOUR;

/// The work queue of the current process, and the leases that it has not ended.
pub struct Worker {
    leases: Vec<Lease>,
    queue: WorkQueue,
}

#[derive(Debug)]
pub struct Jobs {
    options: Options,
    /// True once the subscriptions that protect the jobs are durable.
    is_subscribed: bool,
    /// The jobs by their ids, which are never used again.
    jobs: BTreeMap<String, Expected>,
}

#[derive(Debug, Default)]
struct Expected {
    /// The time before which the job must not run, if it was scheduled for a time.
    not_before: Option<Timestamp>,
    /// True if a wrong clock may have given the job a due time far in the future.
    is_dated: bool,
    added: Progress,
    ended: Progress,
}

/// How certain it is that a change to a job has taken effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    #[default]
    No,
    /// The call may or may not have had an effect.
    Tried,
    /// The change holds in this process, but the store may have had no room to record it.
    InMemory,
    /// The change survives a kill.
    Stored,
    Durable,
}

pub fn is_own_topic(topic: &str) -> bool {
    [TOPIC, RESULTS].contains(&topic) || topic.ends_with(GROUP)
}

/// Returns the id and the attempts of each open job and dead letter in a store. Fails if a job is there twice.
pub fn stored(store: &Store) -> Result<BTreeMap<String, u32>> {
    let mut jobs = BTreeMap::new();
    for queue in StoredQueue::all(store)? {
        for job in queue.jobs(&Filter::new())? {
            let job = job?;
            ensure!(job.body().starts_with(job.id().as_bytes()), "job {} has another body", job.id());
            ensure!(jobs.insert(job.id().into_owned(), job.attempt()).is_none(), "job {} is there twice", job.id());
        }
    }
    Ok(jobs)
}

/// Calls the queue through [`World::call`]. Returns `None` if the lease has ended, or the store had no room.
fn call<T>(
    world: &mut World,
    name: &'static str,
    call: impl FnOnce() -> mqsilo_workqueue::Result<T>,
) -> Result<Option<T>> {
    let outcome = world.call(name, |_| match call() {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::LeaseEnded => Ok(None),
        Err(error) => Err(error.store_error().cloned().unwrap_or(mqsilo::Error::new(mqsilo::ErrorKind::Io, error))),
    })?;
    ensure!(!outcome.as_ref().is_err_and(|error| error.conflict().is_some()), "{name} has a conflict");
    Ok(outcome.ok().flatten())
}

/// Like [`call`], for a call that must succeed even if the store has no room.
fn demand<T>(
    world: &mut World,
    name: &'static str,
    work: impl FnOnce() -> mqsilo_workqueue::Result<T>,
) -> Result<Option<T>> {
    let mut refusal = None;
    let outcome = call(world, name, || work().inspect_err(|error| refusal = error.store_error().cloned()))?;
    refusal.map_or(Ok(outcome), |error| bail!("{name} is refused: {error}"))
}

fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis.cast_unsigned())
}

impl Jobs {
    pub fn new(rng: &mut Rng) -> Self {
        let options = options_for(rng.u64(..)).lease_time(duration(3 * HOUR)).max_attempts(3);
        Self { options: options.backoff(duration(MINUTE), duration(HOUR)), is_subscribed: false, jobs: BTreeMap::new() }
    }

    /// Lends the process's worker to `work`, and opens the queue first if need be.
    fn with_worker<T>(
        &mut self,
        world: &mut World,
        work: impl FnOnce(&mut Self, &mut World, &mut Worker) -> Result<T>,
    ) -> Result<T> {
        let mut worker = match world.worker()?.take() {
            Some(worker) => worker,
            None => {
                let (store, options) = (world.store()?, self.options.clone().manual_clock(&world.clock()));
                // The budget allows too few queues for a timing wheel beside the other features' topics.
                let options = if world.has_budget { options.max_in_memory(usize::MAX) } else { options };
                let queue = demand(world, "open the queue", || options.open(&store, TOPIC, GROUP))?;
                Worker { leases: Vec::new(), queue: queue.context("opening ends no lease")? }
            }
        };
        // The queue's thread would do this several times a second.
        demand(world, "the queue's upkeep", || worker.queue.tick())?;
        if !self.is_subscribed {
            self.is_subscribed = world.call("subscribe", |store| store.group(GROUP)?.subscribe(TOPIC))?.is_ok();
        }
        let outcome = work(self, world, &mut worker)?;
        demand(world, "the queue's upkeep", || worker.queue.tick())?;
        *world.worker()? = Some(worker);
        Ok(outcome)
    }

    fn add(&mut self, world: &mut World, queue: &WorkQueue) -> Result<()> {
        let (id, rng) = (format!("job-{:04}", self.jobs.len()), &mut world.rng.fork());
        let body = format!("{id:<0$}", [10, 300, 5000][rng.usize(..3)]);
        let message =
            Message::new(TOPIC, &body).dedup_id(&id).key(KEYS[rng.usize(..KEYS.len())]).queue(rng.u32(..QUEUES));
        let new =
            NewJob::new(message.clone()).priority([Priority::High, Priority::Normal, Priority::Low][rng.usize(..3)]);
        let (way, delay) = (rng.u8(..5), [HOUR, LONGEST_DELAY][rng.usize(..2)]);
        let due = Timestamp::from_millis(world.clock().wall().as_millis() + delay);
        let job = self.jobs.entry(id.clone()).or_default();
        (job.added, job.not_before, job.is_dated) = (Progress::Tried, (way == 0).then_some(due), way == 0);
        let is_added = match way {
            0 => call(world, "schedule a job", || queue.add(new.at(due)))?.is_some(),
            1 => call(world, "delay a job", || queue.add(new.after(duration(delay))))?.is_some(),
            2 => call(world, "add a job", || queue.add(new))?.is_some(),
            _ => world.call("append a job", |store| store.append(message))?.is_ok(),
        };
        trace(format_args!("  {id}"));
        job.added = if is_added { Progress::Stored } else { Progress::No };
        Ok(())
    }

    fn take(&mut self, world: &mut World, queue: &WorkQueue) -> Result<Option<Lease>> {
        let Some(lease) = demand(world, "take a job", || queue.take_timeout(Duration::ZERO))?.flatten() else {
            return Ok(None);
        };
        let job = self.jobs.get_mut(&*lease.id()).context("an unknown job runs")?;
        trace(format_args!("  {} in attempt {}", lease.id(), lease.attempt()));
        ensure!(job.added > Progress::No && job.ended < Progress::InMemory, "{} runs, but is {job:?}", lease.id());
        ensure!(job.not_before.take().is_none_or(|due| due <= world.clock().wall()), "{} is early", lease.id());
        Ok(Some(lease))
    }

    fn end(&mut self, world: &mut World, lease: &Lease, way: u8) -> Result<()> {
        let (store, id) = (world.store()?, lease.id());
        let job = self.jobs.get_mut(&*id).context("an unknown job ends")?;
        let (before, may_lack_room) =
            (job.ended, world.is_disk_full() || world.must_reopen || world.may_be_over_budget);
        job.ended = before.max(if way < 4 { Progress::Tried } else { Progress::No });
        let results = store.transaction().append(Message::new(RESULTS, "").key(&id));
        let reached = match way {
            0 | 1 => demand(world, "ack", || lease.ack())?
                .map(|()| if may_lack_room { Progress::InMemory } else { Progress::Stored }),
            2 => call(world, "ack with a result", || lease.ack_with(results))?.map(|_| Progress::Stored),
            // On a full disk this would wait for other leases, in real time.
            3 if may_lack_room => None,
            3 => demand(world, "ack durably", || lease.ack_durable())?.map(|()| Progress::Durable),
            4 | 5 => demand(world, "retry", || lease.retry("failed"))?.and(None),
            6 => demand(world, "reject", || lease.reject("hopeless"))?.and(None),
            _ => demand(world, "put off", || lease.retry_after(duration(HOUR)))?.and(None),
        };
        trace(format_args!("  {id}"));
        job.ended = reached.unwrap_or(before);
        Ok(())
    }

    fn control(&mut self, world: &mut World, queue: &WorkQueue) -> Result<()> {
        let unended = Vec::from_iter(self.jobs.iter_mut().filter(|(_, job)| job.ended == Progress::No));
        let Some((id, job)) = world.rng.choice(unended) else { return Ok(()) };
        trace(format_args!("  {id}"));
        if world.rng.bool() {
            job.not_before = None;
            return call(world, "retry a job", || queue.retry(id)).map(drop);
        }
        job.ended = Progress::Tried;
        let discards = world.rng.bool();
        match call(world, "remove a job", || if discards { queue.discard(id) } else { queue.cancel(id) })? {
            Some(true) => job.ended = Progress::Stored,
            Some(false) => job.ended = Progress::No,
            None => {}
        }
        Ok(())
    }

    fn sync(&mut self, world: &mut World) -> Result<()> {
        if world.call("sync", Store::sync)?.is_ok() {
            let all = self.jobs.values_mut().flat_map(|job| [&mut job.added, &mut job.ended]);
            all.filter(|progress| **progress == Progress::Stored).for_each(|progress| *progress = Progress::Durable);
        }
        Ok(())
    }
}

impl Feature for Jobs {
    fn step(&mut self, world: &mut World) -> Result<()> {
        self.with_worker(world, |this, world, Worker { leases, queue }| {
            for _ in 0..world.rng.usize(1..10) {
                match world.rng.u8(..16) {
                    0..6 if this.is_subscribed => this.add(world, queue)?,
                    0..11 => leases.extend(this.take(world, queue)?),
                    11..14 => {
                        let Some(lease) = world.rng.choice(0..leases.len()).map(|at| leases.swap_remove(at)) else {
                            continue;
                        };
                        let way = world.rng.u8(..8);
                        this.end(world, &lease, way)?;
                    }
                    14 => this.control(world, queue)?,
                    _ => this.sync(world)?,
                }
            }
            // A lease keeps its segment on the disk, which a store that drops unread messages does not expect for long.
            for lease in std::mem::take(leases) {
                let way = world.rng.u8(..12);
                if way < 8 || world.drops_unread { this.end(world, &lease, way % 8)? } else { leases.push(lease) }
            }
            Ok(())
        })
    }

    /// Checks what the ended process has left, and settles the changes whose outcome was open.
    fn while_down(&mut self, world: &mut World, ending: Ending, store: &Store) -> Result<()> {
        let (kept, sure) =
            (stored(store)?, if ending == Ending::PowerCut { Progress::Durable } else { Progress::Stored });
        for result in store.read_topic(RESULTS).flatten() {
            let id = String::from_iter(result.keys());
            ensure!(!kept.contains_key(&id), "{id} has its result, and has not ended");
        }
        for (id, job) in &mut self.jobs {
            if kept.contains_key(id) {
                ensure!(job.added > Progress::No && job.ended < sure, "{id} is back: {job:?}");
                (job.added, job.ended) = (job.added.max(Progress::Stored), Progress::No);
            } else if job.ended > Progress::No {
                job.ended = job.ended.max(Progress::Stored);
            } else if job.added > Progress::No {
                ensure!(job.added < sure || world.drops_unread, "{id} is lost: {job:?}");
                job.ended = Progress::Stored;
            }
        }
        Ok(())
    }

    fn drain(&mut self, world: &mut World) -> Result<bool> {
        self.with_worker(world, |this, world, Worker { leases, queue }| {
            for lease in leases.drain(..) {
                this.end(world, &lease, 0)?;
            }
            while let Some(lease) = this.take(world, queue)? {
                this.end(world, &lease, 0)?;
                world.count("jobs drained");
            }
            let store = world.store()?;
            if store.topics().iter().any(|topic| topic == RESULTS) {
                drop(world.call("read the results", |_| {
                    store.group("reporter")?.reset(RESULTS, None, mqsilo::ResetTo::End)
                })?);
            }
            Ok(false)
        })
    }

    /// Lets every delay pass, and ends the jobs that are left. Until now they had to outlast the other features'
    /// traffic.
    fn finish(&mut self, world: &mut World) -> Result<()> {
        self.with_worker(world, |this, world, Worker { queue, .. }| {
            for (id, job) in this.jobs.iter_mut().filter(|_| world.has_clock_been_wrong()) {
                if job.is_dated {
                    job.not_before = None;
                    queue.retry(id)?;
                }
            }
            call(world, "redrive", || queue.redrive()).map(drop)
        })?;
        // In the timing wheel, a delay starts again only when the jobs before it have left their lane.
        for _ in 0..2 {
            world.pass(LONGEST_DELAY + LONGEST_LATENESS);
            self.drain(world)?;
        }
        let left = stored(&*world.store()?)?;
        ensure!(left.is_empty(), "the jobs {left:?} have not ended");
        let is_lost = |job: &Expected| job.added > Progress::No && job.ended == Progress::No && !world.drops_unread;
        let lost = self.jobs.iter().find(|(_, job)| is_lost(job));
        ensure!(lost.is_none(), "{lost:?} is lost");
        Ok(())
    }
}
