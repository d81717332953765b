//! `cargo xtask crash together`: each seed picks some [`features`] and some kinds of [`faults`], and interleaves them.
//!
//! All features act on one [`world`], and the store's contents are compared with the [`model`]. Then the faults stop,
//! and the store must make progress: it must accept appends again, drain every backlog, and stay within its limits.

mod faults;
mod features;
mod model;
mod reader;
mod world;

use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqsilo::{FaultKind, Repair, Verification};

use self::faults::Faults;
use self::features::Feature;
use self::model::Draft;
use self::world::{Ending, Tally, World};
use super::image::Image;
use super::trace::{self, trace};
use super::workers::{catch_panic, run_all};
use crate::workspace;

const STEPS: usize = 150;
/// The number of rounds of draining and appending that follow once the faults have stopped.
const PROGRESS_ROUNDS: usize = 4;

pub fn run(seeds: Range<u64>, is_traced: bool, examples: usize) -> Result<String> {
    if is_traced {
        trace::turn_on();
    }
    let outcomes = Mutex::new((Tally::new(), Vec::new()));
    let lock = || outcomes.lock().expect("counting does not panic");
    run_all(seeds.clone(), |seed, root| {
        let outcome = catch_panic(|| Run::new(seed, root).play());
        if is_traced && outcome.is_err() {
            let kept = workspace::scratch()?.keep();
            Image::read(root)?.write(&kept)?;
            println!("The disk is kept in {}", kept.display());
        }
        match outcome {
            Ok(tally) => tally.into_iter().for_each(|(what, count)| *lock().0.entry(what).or_default() += count),
            Err(error) => lock().1.push(format!("`cargo xtask crash together --seed {seed}`: {error:#}")),
        }
        Ok(())
    })?;
    let (total, failures) = outcomes.into_inner()?;
    let listed = failures[..failures.len().min(examples)].join("\n");
    ensure!(failures.is_empty(), "{} seeds fail. These commands run some of them again:\n{listed}", failures.len());
    let counts = Vec::from_iter(total.iter().map(|(what, count)| format!("{count} {what}")));
    Ok(format!("{} seeds, with {}", seeds.end - seeds.start, counts.join(", ")))
}

struct Run {
    world: World,
    features: Vec<Box<dyn Feature>>,
    faults: Faults,
}

impl Run {
    fn new(seed: u64, root: &Path) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (features, faults) = (features::pick(seed, &mut rng), Faults::pick(&mut rng));
        trace(format_args!("{features:?}\n{faults:?}"));
        Self { world: World::new(root, rng), features, faults }
    }

    fn play(mut self) -> Result<Tally> {
        // Delete the backups and restores that an earlier seed has left at the same paths.
        segment::fs::remove_dir_all(&self.world.path_on_other_disk(""))?;
        self.restart(Ending::Kill)?;
        for number in 0..STEPS {
            self.step().with_context(|| format!("in step {number}"))?;
        }
        self.check_progress().context("after the faults had stopped")?;
        Ok(std::mem::take(&mut self.world.tally))
    }

    fn step(&mut self) -> Result<()> {
        self.world.pass_time();
        if let Some(ending) = self.faults.inject(&mut self.world) {
            return self.restart(ending);
        }
        let feature = self.world.rng.usize(..self.features.len());
        let outcome = self.features[feature].step(&mut self.world).and_then(|()| self.check());
        // If the process died during the step, ignore the step's outcome: its errors come from the simulated death.
        if !self.world.has_died() {
            return outcome;
        }
        let ending = self.faults.crash(&mut self.world.rng);
        self.restart(ending)
    }

    /// Ends the store's process and starts a new one. Repeats that until a process survives opening the store.
    fn restart(&mut self, mut ending: Ending) -> Result<()> {
        loop {
            self.features.iter_mut().for_each(|feature| feature.end_process());
            let left = self.world.end_process(ending)?;
            let left = self.faults.while_down(&mut self.world, left);
            if let Some(store) = self.world.open_read_only(&left, ending)? {
                self.check_store(&store).with_context(|| format!("opened read-only after {ending:?}"))?;
                for feature in &mut self.features {
                    feature.while_down(&mut self.world, ending, &store).with_context(|| format!("after {ending:?}"))?;
                }
            }
            let options = self
                .features
                .iter_mut()
                .fold(self.world.options(), |options, it| it.configure(options, &mut self.world));
            let dies_after = self.faults.death_of_next_process(&mut self.world.rng);
            let opened = self.world.open(left, &options, dies_after).and_then(|()| self.check_fully());
            if !self.world.has_died() {
                return opened.with_context(|| format!("opened after {ending:?}"));
            }
            ending = self.faults.crash(&mut self.world.rng);
        }
    }

    fn check(&mut self) -> Result<()> {
        self.check_store(&*self.world.store()?)
    }

    fn check_fully(&mut self) -> Result<()> {
        self.check()?;
        self.world.model.compare_with(&*self.world.store()?)
    }

    /// Checks that each newly deleted message was allowed to be deleted and is not needed, then runs each feature's
    /// checks.
    fn check_store(&mut self, store: &mqsilo::Store) -> Result<()> {
        for message in self.world.model.drop_before(store.log_range().start.get()) {
            let world = &self.world;
            ensure!(
                self.features.iter().any(|it| it.allows_drop(world, &message)),
                "{message:?} was dropped too early"
            );
            let needed_by = self.features.iter().find(|it| !world.drops_unread && it.needs(world, &message));
            ensure!(needed_by.is_none(), "{message:?} was dropped before {needed_by:?} had read it");
            self.world.count("messages dropped");
        }
        self.features.iter_mut().try_for_each(|feature| feature.check(&self.world, store))
    }

    fn check_progress(&mut self) -> Result<()> {
        trace(format_args!("The faults stop."));
        self.faults.stop(&mut self.world);
        if self.world.must_reopen {
            self.restart(Ending::Close)?;
        }
        let bytes = self.features.iter().map(|feature| feature.turnover_bytes()).max().unwrap_or(0) / PROGRESS_ROUNDS;
        for _ in 0..PROGRESS_ROUNDS {
            self.drain()?;
            let mut appended = 0;
            while appended <= bytes {
                let draft = self.world.draft();
                appended += draft.body_bytes;
                if !self.append(&draft)? {
                    self.drain()?;
                    let draft = Draft { serial: self.world.draft().serial, ..draft };
                    ensure!(self.append(&draft)?, "an append is refused though every backlog has drained");
                }
            }
        }
        self.drain()?;
        for number in 0..self.features.len() {
            self.features[number].finish(&mut self.world)?;
            self.check()?;
        }
        self.check_fully()?;
        self.features.clear();
        self.world.close()?;
        self.verify()
    }

    fn append(&mut self, draft: &Draft) -> Result<bool> {
        let is_stored = self.world.append(draft)?.is_some();
        self.check().map(|()| is_stored)
    }

    /// Drains every feature's backlog. It makes two passes, because one feature's output can be another's backlog.
    fn drain(&mut self) -> Result<()> {
        for number in (0..self.features.len()).cycle().take(2 * self.features.len()) {
            let mut has_more = true;
            while has_more {
                has_more = self.features[number].drain(&mut self.world)?;
                self.check()?;
            }
        }
        Ok(())
    }

    /// Verifies the closed store. The only fault allowed is a hole where a power cut lost unsynced messages, and a
    /// repair must then remove that fault.
    fn verify(&self) -> Result<()> {
        let dir = self.world.dir();
        let faults = Verification::of(&dir, |_| {})?.faults;
        let is_hole =
            |kind| self.world.model.may_have_holes && matches!(kind, FaultKind::DamagedLog | FaultKind::MissingSegment);
        ensure!(faults.iter().all(|fault| is_hole(fault.kind)), "verify finds {faults:?}");
        if !faults.is_empty() {
            Repair::plan(&dir, |_| {})?.apply(|_| {})?;
            let faults = Verification::of(&dir, |_| {})?.faults;
            ensure!(faults.is_empty(), "after a repair, verify finds {faults:?}");
            self.world.model.compare_with(&self.world.options().read_only(true).open(&dir)?)?;
        }
        Ok(())
    }
}
