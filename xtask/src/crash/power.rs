//! The `power` sweep: cuts the power at every crash point of a workload, and again during the runs that follow.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use fastrand::Rng;

use super::sites::Site;
use super::start::{self, FIXTURES};
use super::step::{Record, Step};
use super::store_run::{State, StoreRun};
use super::workers::{catch_panic, run_all};

const WORKLOAD_STEPS: usize = 40;
/// How many further crashes follow the first one, each after a recovery and a few steps.
const CRASHES_IN_A_ROW: usize = 6;
const THOROUGH_ONE_IN: u8 = 4;
const MAX_STEPS_IN_A_RUN: usize = 4;
/// Workloads with hundreds of files or messages are slow to check, so only one in this many crash points is sampled.
const LARGE_STATE_ONE_IN: usize = 24;

#[derive(Default)]
pub struct Sweep {
    /// If greater than 1, only one in this many crash points is checked.
    pub one_in: usize,
    pub only_point: Option<usize>,
    pub disabled_sync: Option<Site>,
    pub tally: Mutex<Tally>,
}

#[derive(Default)]
pub struct Tally {
    pub workloads: usize,
    pub opened: usize,
    pub kills: usize,
    pub repairs: usize,
    pub in_recovery: usize,
    /// Fingerprints of the states that a power cut left, and that were then opened, appended to and crashed again.
    pub distinct: HashSet<u64>,
    pub reached_syncs: BTreeSet<Site>,
}

/// The seed and the crash point at which a sweep failed.
#[derive(Debug)]
pub struct Failure {
    pub seed: u64,
    pub point: usize,
}

impl Sweep {
    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("counting does not panic")
    }

    /// Runs one workload for each seed, until `states` distinct crash states have been checked.
    pub fn run(&self, seeds: impl Iterator<Item = u64> + Send, states: usize) -> Result<()> {
        run_all(seeds.take_while(|_| self.tally().distinct.len() < states), |seed, root| self.run_seed(seed, root))
    }

    fn run_seed(&self, seed: u64, root: &Path) -> Result<()> {
        let again = |point| Failure { seed, point };
        let rng = &mut Rng::with_seed(seed);
        let (points, one_in) = catch_panic(|| self.run_workload(seed, root, rng)).context(again(0))?;
        // Only a few crash points can reveal a missing sync in a repair, so none is skipped when one is disabled.
        let is_aimed_at = starts_with_repair(seed) && self.disabled_sync.as_ref().is_some_and(Site::is_in_repair);
        let one_in = if is_aimed_at { 1 } else { one_in * self.one_in.max(1) };
        for (number, point) in points.iter().enumerate() {
            // Each crash point has its own random stream, so a sampled sweep checks a subset of the full sweep's
            // states.
            let rng = &mut rng.fork();
            let is_drawn = (rng.u32(..) as usize).is_multiple_of(one_in) || number + 1 == points.len();
            if self.only_point.map_or(is_drawn, |only| only == number) {
                catch_panic(|| self.crash_repeatedly(root, point, rng)).with_context(|| again(number))?;
            }
        }
        self.tally().workloads += 1;
        Ok(())
    }

    /// Runs the seed's workload. Returns its crash points, and N such that one in N of them should be checked.
    fn run_workload(&self, seed: u64, root: &Path, rng: &mut Rng) -> Result<(Vec<State>, usize)> {
        let (mut steps, mut random, mut one_in) = (vec![Step::Open], WORKLOAD_STEPS, 1);
        let state = match seed % 16 {
            1 => start::with_a_stray_file(rng),
            2 => start::in_a_new_directory(rng),
            _ if starts_with_repair(seed) => {
                steps.insert(0, Step::Repair);
                start::with_a_lost_segment(rng, root)?
            }
            4 => start::with_a_shortened_log(rng, root)?,
            5 | 13 => {
                steps.extend(Step::append_and_commit(rng));
                random /= 2;
                start::with_large_positions(rng)
            }
            6 => {
                // Keep the workload short. A long one would prune these messages, and hide entries that their
                // checkpoint failed to sync.
                (random, one_in) = (MAX_STEPS_IN_A_RUN, 2 * LARGE_STATE_ONE_IN);
                steps.extend(Step::append_to_many_queues(rng));
                start::empty(rng)
            }
            7 if seed % 64 == 7 => {
                random = MAX_STEPS_IN_A_RUN;
                start::with_a_new_budget(rng, root)?
            }
            9 if seed % 32 == 9 => {
                steps.extend(Step::transact_without_syncs(rng));
                random /= 2;
                start::empty(rng)
            }
            14 | 15 => {
                one_in = LARGE_STATE_ONE_IN;
                start::fixture(FIXTURES[(seed / 16 * 2 + seed % 2) as usize % FIXTURES.len()], root)?
            }
            _ => start::empty(rng),
        };
        let (points, _) = self.execute(StoreRun::start(root, state)?, &steps, random, rng)?;
        Ok((points, one_in))
    }

    fn crash_repeatedly(&self, root: &Path, point: &State, rng: &mut Rng) -> Result<()> {
        let (mut state, mut crashes) = (point.after_power_cut(rng), "a power cut".to_owned());
        for _ in 0..CRASHES_IN_A_ROW {
            let fingerprint = state.model.follows_power_cut().then(|| state.disk.cached().fingerprint());
            let (append, steps) = (vec![Step::Append(Record::random(rng))], rng.usize(..=MAX_STEPS_IN_A_RUN));
            let (points, recovering) =
                self.recover(root, state, append, steps, rng).context(format!("after {crashes}"))?;
            let at = if rng.u8(..3) == 0 { rng.usize(..recovering) } else { rng.usize(recovering..points.len()) };
            let crash;
            (state, crash) = match rng.u8(..6) {
                0 => (points[at].clone(), "a kill"),
                1 => (points[at].after_losing_all_unsynced(), "a power cut that lost all it could"),
                _ => (points[at].after_power_cut(rng), "a power cut"),
            };
            crashes += &format!(", then {crash} at crash point {at} (opening took {recovering})");
            let mut tally = self.tally();
            tally.distinct.extend(fingerprint);
            tally.kills += usize::from(!state.model.follows_power_cut());
            tally.in_recovery += usize::from(at < recovering);
        }
        self.recover(root, state, Vec::new(), 0, rng).context(format!("after {crashes}")).map(drop)
    }

    /// Recovers the store from `state`, sometimes after a repair, and then executes the `first` steps and `random`
    /// more.
    fn recover(
        &self,
        root: &Path,
        state: State,
        mut first: Vec<Step>,
        random: usize,
        rng: &mut Rng,
    ) -> Result<(Vec<State>, usize)> {
        let run = StoreRun::start_with(root, state, rng.u8(..THOROUGH_ONE_IN) == 0)?;
        first.insert(0, Step::Open);
        if run.holds_messages() && rng.u8(..if run.has_holes() { 2 } else { 10 }) == 0 {
            first.insert(0, Step::Repair);
        }
        self.execute(run, &first, random, rng)
    }

    /// Executes the `first` steps and then `random` random ones. Returns the crash points, and how many of them had
    /// passed when the store was open.
    fn execute(&self, mut run: StoreRun, first: &[Step], random: usize, rng: &mut Rng) -> Result<(Vec<State>, usize)> {
        run.recorder.lock().disabled_sync = self.disabled_sync.clone();
        let mut recovering = 0;
        for step in first {
            run.take(step)?;
            if matches!(step, Step::Open) {
                recovering = run.points.len();
            }
        }
        for _ in 0..random {
            let is_readers_turn = run.is_open() && rng.u8(..32) == 0;
            run.take(&if is_readers_turn { Step::SyncAsReader } else { run.random_step(rng) })?;
        }
        let mut tally = self.tally();
        tally.opened += 1;
        tally.repairs += usize::from(matches!(first, [Step::Repair, ..]));
        tally.reached_syncs.append(&mut run.recorder.lock().reached_syncs);
        Ok((std::mem::take(&mut run.points), recovering))
    }
}

fn starts_with_repair(seed: u64) -> bool {
    matches!(seed % 16, 3 | 8 | 11)
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`cargo xtask crash power --seed {} --at {}` runs this failure again", self.seed, self.point)
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} distinct states, from {} workloads; {} openings in all, {} after a kill, {} after a repair, {} after a crash in recovery or repair",
            self.distinct.len(),
            self.workloads,
            self.opened,
            self.kills,
            self.repairs,
            self.in_recovery
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_power_cut_while_a_whole_log_is_cut_brings_no_dropped_message_back() {
        Sweep { only_point: Some(80), ..Sweep::default() }.run(810_217..=810_217, usize::MAX).unwrap();
    }
}
