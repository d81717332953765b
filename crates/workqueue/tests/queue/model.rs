//! Random operations on a queue and on a list of jobs, under a simulated clock. `MQSILO_SEEDS=7..8` repeats a failure.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use mqsilo::{Message, Retention, Timestamp};
use mqsilo_workqueue::{ErrorKind, Lease, Options, open_jobs};

use crate::rig::{Rig, TOPIC};

const STEPS: usize = 400;
const MAX_ATTEMPTS: u32 = 3;
const MAX_IN_FLIGHT: usize = 6;
const LEASE_MILLIS: i64 = 5_000;
const BACKOFF_MILLIS: i64 = 1_000;
/// How late a job can be after its due time.
const SLACK_MILLIS: i64 = 8;
const DELAYS: [i64; 7] = [0, 1, 9, 700, 4_000, 90_000, 86_400_000];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// It is not handed out before the first time, and is ready from the second on.
    Open(i64, i64),
    /// Until this reading of the steady clock.
    Leased(i64),
    Dead,
}

#[derive(Debug)]
struct Expected {
    phase: Phase,
    attempts: u32,
    key: Option<&'static str>,
    /// Of a scheduled job.
    id: Option<String>,
    /// Whether it came through the topic, and has not been dead.
    is_in_line: bool,
}

struct Run {
    leases: Vec<Lease>,
    rig: Rig,
    rng: Rng,
    is_ordered: bool,
    /// Those that have not ended, by their bodies.
    jobs: BTreeMap<u32, Expected>,
    added: u32,
    steady: i64,
    /// How far the wall clock has been stepped back in all, which can make jobs that late.
    stepped_back: i64,
}

fn millis(count: i64) -> Duration {
    Duration::from_millis(count as u64)
}

fn number_of(body: &[u8]) -> u32 {
    str::from_utf8(body).unwrap().trim_end().parse().unwrap()
}

impl Run {
    fn new(seed: u64) -> Self {
        let is_ordered = seed % 2 == 1;
        let options = Options::new().lease_time(millis(LEASE_MILLIS)).max_attempts(MAX_ATTEMPTS);
        let options =
            options.backoff(millis(BACKOFF_MILLIS), millis(3 * BACKOFF_MILLIS / 2)).max_in_flight(MAX_IN_FLIGHT);
        let (rig, rng) = (Rig::new(options.ordered_by_key(is_ordered)), Rng::with_seed(seed));
        Self { leases: Vec::new(), rig, rng, is_ordered, jobs: BTreeMap::new(), added: 0, steady: 0, stepped_back: 0 }
    }

    fn now(&self) -> i64 {
        self.rig.clock.wall().as_millis()
    }

    fn step(&mut self) {
        match self.rng.u8(..40) {
            0..9 => self.add(),
            9..20 => _ = self.take(),
            20..30 => self.end_a_lease(),
            30..35 => self.pass_time(),
            35 => self.cancel(),
            36 => self.crash(),
            37 => self.redrive(),
            38 => drop(self.rig.store.prune(&Retention::new().keep_bytes(0)).unwrap()),
            _ => {
                let step = [-3_600_000, -50, 50, 3_600_000][self.rng.usize(..4)];
                self.stepped_back += (-step).max(0);
                self.rig.clock.set_wall(Timestamp::from_millis(self.now() + step));
            }
        }
        let [ready, leased, scheduled, dead] = self.rig.counts();
        let count =
            |is_counted: fn(&Phase) -> bool| self.jobs.values().filter(|job| is_counted(&job.phase)).count() as u64;
        let expected = [
            count(|phase| matches!(phase, Phase::Open(..))),
            count(|phase| matches!(phase, Phase::Leased(_))),
            count(|phase| *phase == Phase::Dead),
        ];
        assert_eq!([ready + scheduled, leased, dead], expected);
    }

    fn add(&mut self) {
        self.added += 1;
        let (body, key) = (format!("{:<900}", self.added), self.rng.choice([Some("a"), Some("b"), None]).flatten());
        let message = key.into_iter().fold(Message::new(TOPIC, &body).queue(self.rng.u32(..3)), Message::key);
        let due = self.rng.choice(DELAYS).filter(|_| self.rng.u8(..3) == 0).map(|delay| self.now() + delay);
        let id = match due {
            Some(due) => Some(self.rig.queue.schedule(message, Timestamp::from_millis(due)).unwrap()),
            None => self.rig.store.append(message).map(|_| None).unwrap(),
        };
        let phase = due.map_or(Phase::Open(0, self.now()), |due| Phase::Open(due, due));
        let key = key.filter(|_| self.is_ordered);
        self.jobs.insert(self.added, Expected { phase, attempts: 0, key, id, is_in_line: due.is_none() });
    }

    fn take(&mut self) -> bool {
        let now = self.now();
        let Some(lease) = self.rig.take() else {
            let is_leased = |job: &&Expected| matches!(job.phase, Phase::Leased(_));
            let is_late = |job: &Expected| matches!(job.phase, Phase::Open(_, due) if due + SLACK_MILLIS + self.stepped_back <= now);
            let holds_up = |job: &Expected, other: &Expected| {
                job.key.is_some() && other.key == job.key && other.phase != Phase::Dead && !is_late(other)
            };
            let is_owed = |job: &&Expected| is_late(job) && !self.jobs.values().any(|other| holds_up(job, other));
            let is_full = self.jobs.values().filter(is_leased).count() == MAX_IN_FLIGHT;
            assert!(is_full || !self.jobs.values().any(|job| is_owed(&job)), "at {now}: {:?}", self.jobs);
            return false;
        };
        let number = number_of(lease.body());
        let job = &self.jobs[&number];
        assert!(matches!(job.phase, Phase::Open(due, _) if due <= now), "at {now}: {job:?}");
        assert_eq!(lease.attempt(), job.attempts + 1);
        assert!(job.id.as_ref().is_none_or(|id| *id == lease.id()));
        for (&other, rival) in
            self.jobs.iter().filter(|(_, it)| it.key.is_some() && it.key == job.key && it.phase != Phase::Dead)
        {
            let comes_first = rival.attempts > 0 || (rival.is_in_line && job.is_in_line && other < number);
            assert!(other == number || !comes_first, "{number} has passed {other}: {rival:?}");
        }
        let job = self.jobs.get_mut(&number).unwrap();
        (job.phase, job.attempts) = (Phase::Leased(self.steady + LEASE_MILLIS), job.attempts + 1);
        assert!(self.jobs.values().filter(|job| matches!(job.phase, Phase::Leased(_))).count() <= MAX_IN_FLIGHT);
        self.leases.push(lease);
        true
    }

    fn end_a_lease(&mut self) {
        let Some(at) = self.rng.choice(0..self.leases.len()) else { return };
        let lease = self.leases.swap_remove(at);
        let (number, attempt, now) = (number_of(lease.body()), lease.attempt(), self.now());
        let deadline = match self.jobs.get(&number) {
            Some(&Expected { phase: Phase::Leased(deadline), attempts, .. }) if attempts == attempt => deadline,
            _ => return assert_eq!(lease.ack().unwrap_err().kind(), ErrorKind::LeaseEnded),
        };
        let delay = DELAYS[self.rng.usize(..DELAYS.len())];
        match self.rng.u8(..9) {
            0..2 => lease.ack().map(|()| _ = self.jobs.remove(&number)),
            2 => lease
                .ack_with(self.rig.store.transaction().append(Message::new("results", "")))
                .map(|_| _ = self.jobs.remove(&number)),
            3..5 => {
                let most = (BACKOFF_MILLIS << (attempt - 1)).min(3 * BACKOFF_MILLIS / 2);
                lease.retry("failed").map(|()| self.put_back(number, now + most / 2, now + most))
            }
            5 => lease.retry_after(millis(delay)).map(|()| self.put_back(number, now + delay, now + delay)),
            6 => lease.reject("hopeless").map(|()| self.jobs.get_mut(&number).unwrap().phase = Phase::Dead),
            7 => lease.extend(millis(delay)).map(|()| {
                self.jobs.get_mut(&number).unwrap().phase = Phase::Leased(deadline.max(self.steady + delay));
                self.leases.push(lease);
            }),
            _ => return self.put_back(number, now, now),
        }
        .unwrap();
    }

    fn put_back(&mut self, number: u32, earliest: i64, latest: i64) {
        let job = self.jobs.get_mut(&number).unwrap();
        job.phase = if job.attempts == MAX_ATTEMPTS { Phase::Dead } else { Phase::Open(earliest, latest) };
    }

    fn put_back_leases_until(&mut self, steady: i64) {
        let has_run_out = |job: &Expected| matches!(job.phase, Phase::Leased(deadline) if deadline <= steady);
        for number in Vec::from_iter(self.jobs.iter().filter(|(_, job)| has_run_out(job)).map(|(&number, _)| number)) {
            self.put_back(number, self.now(), self.now());
        }
    }

    fn pass_time(&mut self) {
        let time = [1, 8, 300, 1_500, 5_000, 100_000, 50_000_000][self.rng.usize(..7)];
        self.rig.clock.advance(millis(time));
        self.steady += time;
        self.put_back_leases_until(self.steady);
    }

    fn cancel(&mut self) {
        let scheduled = Vec::from_iter(self.jobs.iter().filter_map(|(&number, job)| Some((number, job.id.clone()?))));
        let Some((number, id)) = self.rng.choice(scheduled) else { return };
        let job = &self.jobs[&number];
        let is_early =
            matches!(job.phase, Phase::Open(due, _) if due > self.now() + self.stepped_back) && job.attempts == 0;
        if self.rig.queue.cancel(&id).unwrap() {
            assert!(matches!(self.jobs.remove(&number).unwrap().phase, Phase::Open(..)));
            assert!(!self.rig.queue.cancel(&id).unwrap());
        } else {
            assert!(!is_early, "{job:?}");
        }
    }

    fn crash(&mut self) {
        let listed = Vec::from_iter(open_jobs(&self.rig.store).map(Result::unwrap));
        let is_taken_in = |job: &&Expected| job.phase != Phase::Dead && (job.attempts > 0 || !job.is_in_line);
        let open = self.jobs.values().filter(|job| job.phase != Phase::Dead).count();
        assert!((self.jobs.values().filter(is_taken_in).count()..=open).contains(&listed.len()), "{listed:?}");
        self.rig.crash();
        self.leases.clear();
        self.put_back_leases_until(i64::MAX);
    }

    fn redrive(&mut self) {
        let mut dead = Vec::from_iter(self.rig.queue.dead_letters().map(|letter| number_of(letter.unwrap().body())));
        dead.sort_unstable();
        assert!(dead.iter().eq(self.jobs.iter().filter(|(_, job)| job.phase == Phase::Dead).map(|(number, _)| number)));
        assert_eq!(self.rig.queue.redrive().unwrap(), dead.len() as u64);
        // Their attempts start again, so an old lease could pass for a new one here.
        self.leases.retain(|lease| !dead.contains(&number_of(lease.body())));
        let now = self.now();
        for number in dead {
            let job = self.jobs.get_mut(&number).unwrap();
            (job.phase, job.attempts, job.is_in_line) = (Phase::Open(now, now), 0, false);
        }
    }

    fn finish(mut self) {
        self.crash();
        self.redrive_and_drain();
        assert_eq!((self.rig.counts(), self.jobs.len()), ([0; 4], 0));
    }

    fn redrive_and_drain(&mut self) {
        self.rig.queue.tick().unwrap();
        self.redrive();
        self.rig.clock.advance(millis(10 * 86_400_000));
        while self.take() {
            let lease = self.leases.pop().unwrap();
            lease.ack().unwrap();
            self.jobs.remove(&number_of(lease.body()));
        }
    }
}

#[test]
fn the_queue_agrees_with_the_model_after_any_operations() {
    let seeds = std::env::var("MQSILO_SEEDS").unwrap_or_else(|_| "0..16".to_owned());
    let (from, to) = seeds.split_once("..").expect("MQSILO_SEEDS is a range such as 7..8");
    for seed in from.parse::<u64>().unwrap()..to.parse().unwrap() {
        println!("MQSILO_SEEDS={seed}..{}", seed + 1);
        let mut run = Run::new(seed);
        (0..STEPS).for_each(|_| run.step());
        run.finish();
    }
}
