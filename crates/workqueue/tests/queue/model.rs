//! Random operations on a queue and on a list of jobs, under a simulated clock. `MQSILO_SEEDS=7..8` repeats a failure.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use mqsilo::{Message, Retention, Timestamp};
use mqsilo_workqueue::{ErrorKind, JobState, Lease, NewJob, Options, Priority, open_jobs};

use crate::rig::{Rig, TOPIC};

const STEPS: usize = 400;
const MAX_ATTEMPTS: u32 = 3;
const MAX_IN_FLIGHT: usize = 6;
const LEASE_MILLIS: i64 = 5_000;
const BACKOFF_MILLIS: i64 = 1_000;
/// After this many crashes beside other jobs, a job runs alone.
const MAX_SHARED_CRASHES: u32 = 3;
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
    /// The attempts that ended in a crash beside other jobs.
    excused: u32,
    has_crashed: bool,
    /// Whether it has been leased, and so holds its key.
    has_begun: bool,
    key: Option<&'static str>,
    id: String,
    /// The due time of a scheduled job that has not begun.
    due: Option<i64>,
    /// Whether it came through the topic, and has not been dead.
    is_in_line: bool,
}

impl Expected {
    fn runs_alone(&self) -> bool {
        self.has_crashed && self.excused >= MAX_SHARED_CRASHES
    }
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

fn may_be_due(job: &Expected, now: i64) -> bool {
    matches!(job.phase, Phase::Open(due, _) if due <= now)
}

impl Run {
    fn new(seed: u64) -> Self {
        let is_ordered = seed % 2 == 1;
        let options = Options::new().lease_time(millis(LEASE_MILLIS)).max_attempts(MAX_ATTEMPTS);
        let options =
            options.backoff(millis(BACKOFF_MILLIS), millis(3 * BACKOFF_MILLIS / 2)).max_in_flight(MAX_IN_FLIGHT);
        let options = options.max_in_memory([0, 3, 1000][seed as usize / 2 % 3]);
        let (rig, rng) = (Rig::new(options.ordered_by_key(is_ordered)), Rng::with_seed(seed));
        Self { leases: Vec::new(), rig, rng, is_ordered, jobs: BTreeMap::new(), added: 0, steady: 0, stepped_back: 0 }
    }

    fn now(&self) -> i64 {
        self.rig.clock.wall().as_millis()
    }

    fn step(&mut self) {
        match self.rng.u8(..42) {
            0..9 => self.add(),
            9..20 => _ = self.take(),
            20..30 => self.end_a_lease(),
            30..35 => self.pass_time(),
            35 => self.cancel(),
            36 => self.crash(),
            37 => self.redrive(),
            38 => drop(self.rig.store.prune(&Retention::new().keep_bytes(0)).unwrap()),
            39..41 => self.control(),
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
        let own_id = format!("id-{}", self.added);
        let (message, own_id) =
            if self.rng.bool() { (message.dedup_id(&own_id), Some(&own_id)) } else { (message, None) };
        let priority = [Priority::High, Priority::Normal, Priority::Low][self.rng.usize(..3)];
        let id = match due.map(Timestamp::from_millis) {
            Some(due) => self.rig.queue.add(NewJob::new(message).at(due).priority(priority)).unwrap().id,
            None => self.rig.store.append(message).unwrap().offset_msg_id().to_string(),
        };
        let id = own_id.cloned().unwrap_or(id);
        let phase = due.map_or(Phase::Open(0, self.now()), |due| Phase::Open(due, due));
        let key = key.filter(|_| self.is_ordered);
        let (is_in_line, has_crashed, has_begun) = (due.is_none(), false, false);
        let job = Expected { phase, attempts: 0, excused: 0, has_crashed, has_begun, key, id, due, is_in_line };
        self.jobs.insert(self.added, job);
    }

    fn take(&mut self) -> bool {
        let now = self.now();
        let Some(lease) = self.rig.take() else {
            let is_leased = |job: &&Expected| matches!(job.phase, Phase::Leased(_));
            let is_late = |job: &Expected| matches!(job.phase, Phase::Open(_, due) if due + self.stepped_back <= now);
            let holds_up = |job: &Expected, other: &Expected| {
                job.key.is_some() && other.key == job.key && other.phase != Phase::Dead && !is_late(other)
            };
            let is_owed = |job: &&Expected| is_late(job) && !self.jobs.values().any(|other| holds_up(job, other));
            let leased = self.jobs.values().filter(is_leased).count();
            let is_alone = |job: &Expected| job.runs_alone() && (is_leased(&job) || may_be_due(job, now));
            let is_full = leased == MAX_IN_FLIGHT || (leased > 0 && self.jobs.values().any(is_alone));
            assert!(is_full || !self.jobs.values().any(|job| is_owed(&job)), "at {now}: {:?}", self.jobs);
            return false;
        };
        let number = number_of(lease.body());
        let job = &self.jobs[&number];
        assert!(may_be_due(job, now), "at {now}: {job:?}");
        assert_eq!(lease.attempt(), job.attempts + 1);
        assert_eq!(job.id, lease.id());
        for (&other, rival) in
            self.jobs.iter().filter(|(_, it)| it.key.is_some() && it.key == job.key && it.phase != Phase::Dead)
        {
            let is_due_together = job.due.is_some() && rival.due == job.due && self.stepped_back == 0;
            let comes_first =
                rival.has_begun || (other < number && (is_due_together || rival.is_in_line && job.is_in_line));
            assert!(other == number || !comes_first, "{number} has passed {other}: {rival:?}");
        }
        let job = self.jobs.get_mut(&number).unwrap();
        (job.phase, job.attempts) = (Phase::Leased(self.steady + LEASE_MILLIS), job.attempts + 1);
        (job.has_begun, job.due) = (true, None);
        // The model tells leases apart by their attempts, which can repeat.
        for earlier in self.leases.extract_if(.., |it| (it.body(), it.attempt()) == (lease.body(), lease.attempt())) {
            assert_eq!(earlier.ack().unwrap_err().kind(), ErrorKind::LeaseEnded);
        }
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
        match self.rng.u8(..11) {
            0..2 => lease.ack().map(|()| _ = self.jobs.remove(&number)),
            2 => lease
                .ack_with(self.rig.store.transaction().append(Message::new("results", "")))
                .map(|_| _ = self.jobs.remove(&number)),
            3..5 => lease.retry("failed").map(|()| self.back_off(number)),
            5 => lease.retry_after(millis(delay)).map(|()| self.put_off(number, now + delay, now + delay)),
            8 => lease.hand_back().map(|()| self.put_off(number, 0, now)),
            9 => lease.retry_with_delay("failed", millis(delay)).map(|()| self.fail(number, now + delay, now + delay)),
            6 => lease.reject("hopeless").map(|()| self.jobs.get_mut(&number).unwrap().phase = Phase::Dead),
            7 => lease.extend(millis(delay)).map(|()| {
                self.jobs.get_mut(&number).unwrap().phase = Phase::Leased(deadline.max(self.steady + delay));
                self.leases.push(lease);
            }),
            _ => return self.back_off(number),
        }
        .unwrap();
    }

    fn fail(&mut self, number: u32, earliest: i64, latest: i64) {
        let job = self.jobs.get_mut(&number).unwrap();
        job.phase =
            if job.attempts - job.excused == MAX_ATTEMPTS { Phase::Dead } else { Phase::Open(earliest, latest) };
        job.has_crashed = false;
    }

    fn back_off(&mut self, number: u32) {
        let most = (BACKOFF_MILLIS << (self.jobs[&number].attempts - 1)).min(3 * BACKOFF_MILLIS / 2);
        self.fail(number, self.now() + most / 2, self.now() + most);
    }

    /// A job that is handed back has no earliest time, and still runs alone if it had to.
    fn put_off(&mut self, number: u32, earliest: i64, latest: i64) {
        let job = self.jobs.get_mut(&number).unwrap();
        (job.phase, job.attempts) = (Phase::Open(earliest, latest), job.attempts - 1);
        job.has_crashed &= earliest == 0;
    }

    fn leased_until(&self, steady: i64) -> Vec<u32> {
        let has_run_out = |job: &Expected| matches!(job.phase, Phase::Leased(deadline) if deadline <= steady);
        self.jobs.iter().filter(|(_, job)| has_run_out(job)).map(|(&number, _)| number).collect()
    }

    fn pass_time(&mut self) {
        let time = [1, 8, 300, 1_500, 5_000, 100_000, 50_000_000][self.rng.usize(..7)];
        self.rig.clock.advance(millis(time));
        self.steady += time;
        self.leased_until(self.steady).into_iter().for_each(|number| self.back_off(number));
    }

    fn cancel(&mut self) {
        let Some((&number, job)) = self.rng.choice(&self.jobs) else { return };
        let (id, is_waiting) = (job.id.clone(), matches!(job.phase, Phase::Open(..)));
        assert_eq!(self.rig.queue.cancel(&id).unwrap(), is_waiting, "{job:?}");
        if is_waiting {
            self.jobs.remove(&number);
            assert!(!self.rig.queue.cancel(&id).unwrap());
            assert_eq!(self.rig.queue.job(&id).unwrap().unwrap().state(), JobState::Cancelled);
        }
    }

    /// Looks one job up, and then adds its id again, retries it or discards it.
    fn control(&mut self) {
        let Some(&number) = self.rng.choice(self.jobs.keys()) else { return };
        let (now, queue, job) = (self.now(), &self.rig.queue, self.jobs.get_mut(&number).unwrap());
        let found = queue.job(&job.id).unwrap().unwrap();
        assert_eq!((number_of(found.body()), found.attempt()), (number, job.attempts));
        assert_eq!(found.state() == JobState::Dead, job.phase == Phase::Dead);
        assert_eq!(found.state() == JobState::Leased, matches!(job.phase, Phase::Leased(_)));
        match self.rng.u8(..3) {
            0 if job.phase != Phase::Dead => {
                assert!(queue.add(Message::new(TOPIC, "").dedup_id(&job.id)).unwrap().is_repeat)
            }
            1 if queue.retry(&job.id).unwrap() => {
                assert!(!matches!(job.phase, Phase::Leased(_)));
                self.make_ready(number);
            }
            1 => assert!(may_be_due(job, now) || matches!(job.phase, Phase::Leased(_)), "{job:?}"),
            // The worker of a discarded job would keep its place among those in flight, which the model does not know.
            _ if matches!(job.phase, Phase::Leased(_)) => {}
            _ => assert!(queue.discard(&self.jobs.remove(&number).unwrap().id).unwrap()),
        }
    }

    fn make_ready(&mut self, number: u32) {
        let (now, job) = (self.now(), self.jobs.get_mut(&number).unwrap());
        if job.phase == Phase::Dead {
            (job.attempts, job.excused, job.has_crashed, job.has_begun) = (0, 0, false, false);
        }
        (job.phase, job.due, job.is_in_line) = (Phase::Open(0, now), None, false);
    }

    fn crash(&mut self) {
        let listed = Vec::from_iter(open_jobs(&self.rig.store).map(Result::unwrap));
        let is_taken_in = |job: &&Expected| job.phase != Phase::Dead && (job.has_begun || !job.is_in_line);
        let open = self.jobs.values().filter(|job| job.phase != Phase::Dead).count();
        assert!((self.jobs.values().filter(is_taken_in).count()..=open).contains(&listed.len()), "{listed:?}");
        self.rig.crash();
        self.leases.clear();
        let leased = self.leased_until(i64::MAX);
        for &number in &leased {
            let job = self.jobs.get_mut(&number).unwrap();
            job.excused += u32::from(leased.len() > 1 && !job.runs_alone());
            self.back_off(number);
            self.jobs.get_mut(&number).unwrap().has_crashed = true;
        }
    }

    fn redrive(&mut self) {
        let mut dead = Vec::from_iter(self.rig.queue.dead_letters().map(|letter| number_of(letter.unwrap().body())));
        dead.sort_unstable();
        assert!(dead.iter().eq(self.jobs.iter().filter(|(_, job)| job.phase == Phase::Dead).map(|(number, _)| number)));
        assert_eq!(self.rig.queue.redrive().unwrap(), dead.len() as u64);
        dead.into_iter().for_each(|number| self.make_ready(number));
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
    let seeds = std::env::var("MQSILO_SEEDS").unwrap_or_else(|_| "0..18".to_owned());
    let (from, to) = seeds.split_once("..").expect("MQSILO_SEEDS is a range such as 7..8");
    for seed in from.parse::<u64>().unwrap()..to.parse().unwrap() {
        println!("MQSILO_SEEDS={seed}..{}", seed + 1);
        let mut run = Run::new(seed);
        (0..STEPS).for_each(|_| run.step());
        run.finish();
    }
}
