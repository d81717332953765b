//! Kills a real work queue application, with its producer, its workers and the queue's background thread.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use mqsilo::{ManualClock, Message, Store, Timestamp};
use mqsilo_workqueue::{ErrorKind, Options, WorkQueue};

use super::{GROUP, MAX_ATTEMPTS, TOPIC, ack_with_result, name_of, options_for, results};
use crate::crash::image::Image;
use crate::crash::kill::KILLS_PER_STORE;
use crate::crash::workers::run_all;

const LEASE: Duration = Duration::from_millis(4);
const WORKERS: u64 = 3;

fn open(dir: &Path, options: Options) -> Result<(Arc<Store>, WorkQueue)> {
    let small =
        mqsilo::Options::new().segment_bytes(64 << 10).queue_file_entries(256).index_slots(256).index_entries(1024);
    let store = Arc::new(small.sync_interval(Some(Duration::from_millis(1))).open(dir)?);
    let options = options.lease_time(LEASE).max_attempts(MAX_ATTEMPTS).backoff(LEASE / 4, 4 * LEASE);
    let queue = options.open(&store, TOPIC, GROUP)?;
    Ok((store, queue))
}

fn now() -> i64 {
    Timestamp::from(SystemTime::now()).as_millis()
}

/// Returns the time at which a job is due, which is the last part of its name.
fn due_of(name: &str) -> Result<i64> {
    Ok(name.rsplit('-').next().unwrap_or_default().parse()?)
}

/// Runs the application that the sweep kills. It prints a line for each job that it adds, takes or acknowledges.
pub fn work_until_killed(dir: &Path, seed: u64) -> Result<()> {
    let (store, queue) = &open(dir, options_for(seed))?;
    let held = &Mutex::default();
    let fail = |error: anyhow::Error| {
        eprintln!("error: {error:#}");
        std::process::exit(1)
    };
    thread::scope(|scope| {
        for worker in 1..=WORKERS {
            scope.spawn(move || work(store, queue, held, &mut Rng::with_seed(seed ^ worker)).unwrap_or_else(fail));
        }
        produce(store, queue, seed).unwrap_or_else(fail);
    });
    Ok(())
}

fn produce(store: &Store, queue: &WorkQueue, seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    for number in 0.. {
        let due = rng.choice([3, 40, 300, 86_400_000]).filter(|_| rng.u8(..3) == 0).map(|delay| now() + delay);
        let (name, key) = (format!("{seed:x}-{number}-{}", due.unwrap_or(0)), rng.u8(..40).to_string());
        let message = Message::new(TOPIC, &name).key(&key).queue(rng.u32(..2));
        match due {
            Some(due) => drop(queue.schedule(message, Timestamp::from_millis(due))?),
            None => drop(store.append(message)?),
        }
        println!("added {name} 0");
        thread::sleep(Duration::from_micros(150));
    }
    Ok(())
}

/// Runs one worker until the process is killed. `held` maps each job that a worker holds to a time until which its
/// lease is certain to last, which lets a worker detect two leases of one job.
fn work(store: &Store, queue: &WorkQueue, held: &Mutex<BTreeMap<String, Instant>>, rng: &mut Rng) -> Result<()> {
    let held = || held.lock().map_err(|_| anyhow!("a worker panicked"));
    loop {
        let asked = Instant::now();
        let Some(job) = queue.take_timeout(LEASE / 4)? else { continue };
        let (name, attempt) = (name_of(&job), job.attempt());
        ensure!(now() >= due_of(&name)?, "{name} is early");
        let other = held()?.insert(name.clone(), asked + LEASE);
        ensure!(other.is_none_or(|until| until <= Instant::now()) || asked.elapsed() >= LEASE, "{name} has two leases");
        println!("taken {name} {attempt}");
        if job.last_error().is_some_and(|error| !error.contains("the process ended")) {
            println!("failed {name} {}", attempt - 1);
        }
        let is_slow = rng.u8(..30) == 0;
        thread::sleep(if is_slow { LEASE * 3 / 2 } else { Duration::from_micros(50) });
        held()?.retain(|own, until| (own, *until) != (&name, asked + LEASE));
        let ended = match rng.u8(..10) {
            0..2 => job.retry("failed"),
            2 => continue,
            _ => ack_with_result(&job, store).map(|()| println!("done {name} {attempt}")),
        };
        match ended {
            Err(error) if error.kind() == ErrorKind::LeaseEnded => {}
            Ok(()) if is_slow => bail!("the lease of {name} was ended after it had run out"),
            other => other?,
        }
    }
}

/// The progress that the application has printed, accumulated over all its runs.
#[derive(Default)]
struct Reports {
    added: BTreeSet<String>,
    taken: BTreeSet<(String, u32)>,
    /// For each job, how many of its attempts have failed in another way than by a kill, and were followed by another.
    failures: BTreeMap<String, u32>,
    /// The acknowledged jobs, each with the number of the attempt that acknowledged it.
    done: BTreeMap<String, u32>,
}

/// Creates one store for each seed, kills its application repeatedly, and then checks every job.
pub fn run(seeds: impl Iterator<Item = u64> + Send) -> Result<String> {
    let (kills, jobs) = (AtomicUsize::new(0), AtomicUsize::new(0));
    run_all(seeds, |seed, root| {
        let (rng, mut reports, dir) = (&mut Rng::with_seed(seed), Reports::default(), root.join("store"));
        Image::default().write(root)?;
        let killed = (0..KILLS_PER_STORE).try_for_each(|_| kill_one(&dir, rng, &mut reports));
        killed
            .and_then(|()| check(&dir, &reports))
            .with_context(|| format!("`cargo xtask crash jobs --seed {seed}` fails"))?;
        kills.fetch_add(KILLS_PER_STORE, Ordering::Relaxed);
        jobs.fetch_add(reports.added.len(), Ordering::Relaxed);
        Ok(())
    })?;
    Ok(format!("{kills:?} kills among {jobs:?} jobs"))
}

fn kill_one(dir: &Path, rng: &mut Rng, reports: &mut Reports) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["crash", "--seed", &rng.u64(..).to_string(), "--jobs-victim"]).arg(dir).stdout(Stdio::piped());
    let mut victim = command.spawn()?;
    let mut out = BufReader::new(victim.stdout.take().context("the application has no output")?);
    // Usually wait for the first output. One time in five, kill the application while it starts.
    if rng.u8(..5) > 0 {
        out.fill_buf()?;
    }
    thread::sleep(Duration::from_micros(rng.u64(..20_000)));
    victim.kill()?;
    let status = victim.wait()?;
    ensure!(status.code().is_none(), "the application ended by itself, with {status}");
    for line in out.lines() {
        let line = line?;
        let [what, name, attempt] = line.split(' ').collect::<Vec<_>>()[..] else { bail!("it printed {line:?}") };
        let (name, attempt) = (name.to_owned(), attempt.parse()?);
        let is_new = match what {
            "added" => reports.added.insert(name),
            // A kill beside other jobs does not count towards the limit.
            "taken" => attempt <= MAX_ATTEMPTS + KILLS_PER_STORE as u32 && reports.taken.insert((name, attempt)),
            "failed" => *reports.failures.entry(name).and_modify(|count| *count += 1).or_insert(1) < MAX_ATTEMPTS,
            _ => reports.done.insert(name, attempt).is_none(),
        };
        ensure!(is_new, "this is one time too many: {line}");
    }
    Ok(())
}

/// Opens the queue with the clock two days ahead and runs the remaining jobs. Every job must then be done or dead.
fn check(dir: &Path, reports: &Reports) -> Result<()> {
    let ran_again = |(name, attempt): &&(String, u32)| reports.done.get(name).is_some_and(|done| attempt > done);
    if let Some((name, _)) = reports.taken.iter().find(ran_again) {
        bail!("{name} ran again after it was acknowledged");
    }
    let clock = ManualClock::default();
    clock.set_wall(Timestamp::from_millis(now() + 2 * 86_400_000));
    let (store, queue) = open(dir, Options::new().manual_clock(&clock))?;
    // The jobs that were leased back off.
    clock.advance(Duration::from_secs(1));
    queue.tick()?;
    while let Some(job) = queue.take_timeout(Duration::ZERO)? {
        ensure!(
            !reports.taken.contains(&(name_of(&job), job.attempt())),
            "an attempt at {} is not counted",
            name_of(&job)
        );
        ack_with_result(&job, &store)?;
    }
    let mut ended = results(&store)?;
    ensure!(reports.done.keys().all(|name| ended.contains(name)), "a result is lost");
    for letter in queue.dead_letters() {
        let letter = letter?;
        ensure!(
            letter.attempt() >= MAX_ATTEMPTS && ended.insert(name_of(&letter)),
            "{} is wrongly dead",
            name_of(&letter)
        );
    }
    if let Some(name) = reports.added.difference(&ended).next() {
        bail!("{name} is lost");
    }
    ensure!(store.verify(|_| {})?.fault_count == 0, "verifying finds faults");
    Ok(())
}
