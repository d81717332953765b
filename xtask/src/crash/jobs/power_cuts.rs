//! Cuts the power at every crash point of a work queue with a simulated clock, and then runs all the remaining jobs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqsilo::{ManualClock, Message, Retention, Store, Timestamp};
use mqsilo_workqueue::{ErrorKind, Lease, WorkQueue};
use segment::seam;

use super::{GROUP, MAX_ATTEMPTS, RESULTS, TOPIC, ack_with_result, name_of, options_for, results};
use crate::crash::disk::Disk;
use crate::crash::image::Image;
use crate::crash::recorder::Recorder;
use crate::crash::workers::{catch_panic, run_all};

const STEPS: usize = 70;
const LEASE: Duration = Duration::from_secs(5);
const START: Timestamp = Timestamp::from_millis(1_700_000_000_000);
const DELAYS: [u64; 4] = [20, 3_000, 70_000, 86_400_000];

/// How far an operation on a job has progressed. Only a `Durable` operation must survive a power cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    #[default]
    NotBegun,
    Begun,
    Durable,
}

#[derive(Clone, Debug, Default)]
struct Promises {
    due: Timestamp,
    added: Progress,
    /// The progress of the acknowledgement or cancellation that ends the job.
    ended: Progress,
    /// True if the job was acknowledged together with a result message, which must then exist if the job has ended.
    has_result: bool,
}

struct QueueRun {
    leases: Vec<Lease>,
    queue: WorkQueue,
    store: Arc<Store>,
    clock: ManualClock,
    jobs: BTreeMap<String, Promises>,
    /// The id and the name of each job that was scheduled for later.
    scheduled: Vec<(String, String)>,
}

impl QueueRun {
    fn open(root: &Path, now: Timestamp, seed: u64) -> Result<Self> {
        let small = mqsilo::Options::new().segment_bytes(4096).queue_file_entries(16).index_slots(8).index_entries(48);
        let store = Arc::new(small.sync_interval(None).background_threads(false).open(root.join("store"))?);
        let clock = ManualClock::default();
        clock.set_wall(now);
        let options = options_for(seed).lease_time(LEASE).max_attempts(MAX_ATTEMPTS);
        let queue = options.manual_clock(&clock).open(&store, TOPIC, GROUP)?;
        Ok(Self { leases: Vec::new(), queue, store, clock, jobs: BTreeMap::new(), scheduled: Vec::new() })
    }

    /// Performs one random operation. Returns true if everything written so far is then durable.
    fn step(&mut self, rng: &mut Rng) -> Result<bool> {
        match rng.u8(..32) {
            0..8 => self.add(rng)?,
            8..15 => self.leases.extend(self.queue.take_timeout(Duration::ZERO)?),
            15..22 => return self.end_a_lease(rng),
            22..25 => self.clock.advance(Duration::from_millis(DELAYS[rng.usize(..3)])),
            25 => self.cancel(rng)?,
            26 => drop(self.queue.redrive()?),
            27 => return Ok(self.store.sync().map(|()| true)?),
            28 => return Ok(self.store.checkpoint().map(|()| true)?),
            29 => drop(self.store.prune(&Retention::new().keep_bytes(0))?),
            _ => self.queue.tick()?,
        }
        Ok(false)
    }

    fn add(&mut self, rng: &mut Rng) -> Result<()> {
        let (name, key) = (self.jobs.len().to_string(), rng.u8(..4).to_string());
        let message = Message::new(TOPIC, &name).key(&key);
        let delay = rng.choice(DELAYS).filter(|_| rng.u8(..3) == 0);
        let due = delay.map(|delay| Timestamp::from_millis(self.clock.wall().as_millis() + delay as i64));
        match due {
            Some(due) => self.scheduled.push((self.queue.schedule(message, due)?, name.clone())),
            None => drop(self.store.append(message)?),
        }
        self.jobs
            .insert(name, Promises { due: due.unwrap_or_default(), added: Progress::Begun, ..Promises::default() });
        Ok(())
    }

    fn end_a_lease(&mut self, rng: &mut Rng) -> Result<bool> {
        let Some(at) = rng.choice(0..self.leases.len()) else { return Ok(false) };
        let (lease, way) = (self.leases.swap_remove(at), rng.u8(..8));
        let ended = match way {
            0 => lease.ack(),
            1 => lease.ack_durable(),
            2..4 => ack_with_result(&lease, &self.store),
            4..6 => lease.retry("failed"),
            6 => lease.reject("hopeless"),
            _ => Ok(()),
        };
        match ended {
            Err(error) if error.kind() == ErrorKind::LeaseEnded => return Ok(false),
            other => other?,
        }
        if let Some(job) = self.jobs.get_mut(&name_of(&lease)).filter(|_| way < 4) {
            (job.ended, job.has_result) = (Progress::Begun, way >= 2);
        }
        Ok(way == 1)
    }

    fn cancel(&mut self, rng: &mut Rng) -> Result<()> {
        if let Some((id, name)) = rng.choice(&self.scheduled)
            && self.queue.cancel(id)?
        {
            self.jobs.entry(name.clone()).or_default().ended = Progress::Begun;
        }
        Ok(())
    }

    /// Runs every remaining job. Returns the names of those jobs and of the dead letters.
    fn drain(&self, promised: &BTreeMap<String, Promises>) -> Result<BTreeSet<String>> {
        let mut left = BTreeSet::new();
        for delay in [0].into_iter().chain(DELAYS) {
            self.clock.advance(Duration::from_millis(delay));
            self.queue.tick()?;
            loop {
                // Hold all the leases at once, so that a duplicated job shows up as two leases.
                let leases = std::iter::from_fn(|| self.queue.take_timeout(Duration::ZERO).transpose());
                let leases = leases.collect::<Result<Vec<_>, _>>()?;
                for lease in &leases {
                    let name = name_of(lease);
                    ensure!(promised.get(&name).is_some_and(|job| job.due <= self.clock.wall()), "job {name} is early");
                    ensure!(left.insert(name.clone()), "job {name} is there twice");
                    lease.ack()?;
                }
                if leases.is_empty() {
                    break;
                }
            }
        }
        for letter in self.queue.dead_letters() {
            let name = name_of(&letter?);
            ensure!(left.insert(name.clone()), "job {name} is dead, and there once more");
        }
        Ok(left)
    }
}

/// Runs one workload for each seed, until `states` distinct crash states have been checked.
pub fn run(seeds: impl Iterator<Item = u64> + Send, states: usize, one_in: usize) -> Result<String> {
    let distinct = Mutex::new(HashSet::new());
    let distinct = || distinct.lock().expect("counting does not panic");
    run_all(seeds.take_while(|_| distinct().len() < states), |seed, root| {
        let rng = &mut Rng::with_seed(seed);
        let again = || format!("`cargo xtask crash jobs --seed {seed}` runs this failure again");
        for (number, point) in catch_panic(|| record(root, seed, rng)).with_context(again)?.iter().enumerate() {
            let rng = &mut rng.fork();
            let image = point.disk.after_power_cut(rng);
            if rng.usize(..one_in) == 0 && distinct().insert(image.fingerprint()) {
                catch_panic(|| check(root, seed, &image, point))
                    .context(format!("at crash point {number}"))
                    .with_context(again)?;
            }
        }
        Ok(())
    })?;
    Ok(format!("{} distinct states after a power cut", distinct().len()))
}

struct CrashPoint {
    disk: Disk,
    now: Timestamp,
    jobs: Arc<BTreeMap<String, Promises>>,
}

fn record(root: &Path, seed: u64, rng: &mut Rng) -> Result<Vec<CrashPoint>> {
    Image::default().write(root)?;
    let recorder = Arc::new(Recorder::new(root, Disk::holding(&Image::default())));
    let _watch = seam::watch(root, recorder.clone());
    let (mut run, mut points) = (QueueRun::open(root, START, seed)?, Vec::new());
    // Usually keep the results from being pruned, because the check cannot distinguish a pruned result from a lost one.
    if !seed.is_multiple_of(3) {
        run.store.group("audit")?.subscribe(RESULTS)?;
    }
    for _ in 0..STEPS {
        let is_durable = run.step(rng)?;
        recorder.lock().add_crash_point(format_args!("the step has ended"));
        let (jobs, now) = (Arc::new(run.jobs.clone()), run.clock.wall());
        points.extend(recorder.lock().take_crash_points().into_iter().map(|disk| CrashPoint {
            disk,
            now,
            jobs: jobs.clone(),
        }));
        for job in run.jobs.values_mut().filter(|_| is_durable) {
            for progress in [&mut job.added, &mut job.ended].into_iter().filter(|it| **it == Progress::Begun) {
                *progress = Progress::Durable;
            }
        }
    }
    recorder.lock().is_dead = true;
    Ok(points)
}

fn check(root: &Path, seed: u64, image: &Image, point: &CrashPoint) -> Result<()> {
    image.write(root)?;
    let run = QueueRun::open(root, point.now, seed)?;
    let (left, results) = (run.drain(&point.jobs)?, results(&run.store)?);
    for (name, job) in point.jobs.iter() {
        let (is_left, has_result) = (left.contains(name), results.contains(name));
        let may_have_ended =
            job.ended > Progress::NotBegun && (!job.has_result || has_result || seed.is_multiple_of(3));
        ensure!(is_left || job.added < Progress::Durable || may_have_ended, "job {name} is lost: {job:?}");
        ensure!(!is_left || (job.ended < Progress::Durable && !has_result), "job {name} runs again: {job:?}");
    }
    Ok(())
}
