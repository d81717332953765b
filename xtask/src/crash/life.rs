//! One life of a store under observation: from the state that a crash left, to the moments at which the next can strike.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqsilo::{ErrorKind, Options, Repair, Store, Verification};
use segment::seam::{self, Watch};

use super::answers::{Answers, check_verification, count_holes};
use super::disk::Disk;
use super::files::{self, Torn};
use super::image::Image;
use super::model::Model;
use super::recorder::{Fault, Recorder};
use super::step::{Step, retention};
use super::trace::trace;

/// A store at one moment, with all that it has promised by then. Left as it is, it is what a kill leaves.
#[derive(Clone)]
pub struct State {
    pub options: Arc<Options>,
    pub segment_bytes: u64,
    pub disk: Disk,
    pub model: Arc<Model>,
    pub torn: Arc<Torn>,
    /// Recovery must not need to read the log before this offset.
    pub checkpointed: u64,
    /// An opening has finished, and no closing has begun.
    pub is_marked_open: bool,
}

impl State {
    pub fn after_power_cut(&self, rng: &mut Rng) -> Self {
        self.left_with(&self.disk.after_power_cut(rng))
    }

    pub fn after_losing_all_unsynced(&self) -> Self {
        self.left_with(&self.disk.synced())
    }

    /// After a power cut that has left `image`.
    pub fn left_with(&self, image: &Image) -> Self {
        let mut model = Model::clone(&self.model);
        model.cut_power();
        Self { disk: Disk::holding(image), model: Arc::new(model), ..self.clone() }
    }
}

pub struct Life {
    dir: PathBuf,
    now: State,
    store: Option<Store>,
    /// What a read-only opening said, which recovery must bear out.
    foretold: Option<Answers>,
    /// What the power cut left, until the store has first said what that holds.
    unread: Option<Image>,
    is_thorough: bool,
    follows_power_cut: bool,
    pub recorder: Arc<Recorder>,
    pub moments: Vec<State>,
    _watch: Watch,
}

impl Life {
    /// Puts `state` under `root`, and checks it without changing it. The first step must open or repair it.
    pub fn start(root: &Path, state: State) -> Result<Self> {
        Self::start_with(root, state, true)
    }

    /// Unless `is_thorough`, the store is neither opened read-only first, nor verified after recovery.
    pub fn start_with(root: &Path, state: State, is_thorough: bool) -> Result<Self> {
        let (image, dir) = (state.disk.cached(), root.join("store"));
        image.write(root)?;
        trace(format_args!("\nA life starts with:\n{image}"));
        files::check_after_crash(&image, &state)?;
        let foretold = is_thorough.then(|| read_only_answers(&state.options, &dir)).transpose();
        let foretold = foretold.context("opened read-only")?;
        ensure!(!is_thorough || Image::read(root)? == image, "opening read-only changed the files");
        let follows_power_cut = state.model.follows_power_cut();
        let recorder = Arc::new(Recorder::new(root, state.disk.clone()));
        let _watch = seam::watch(root, recorder.clone());
        let (unread, moments) = (follows_power_cut.then_some(image), Vec::new());
        let mut life = Self {
            dir,
            now: state,
            store: None,
            foretold: None,
            unread,
            is_thorough,
            follows_power_cut,
            recorder,
            moments,
            _watch,
        };
        if let Some(answers) = foretold.as_ref().filter(|_| follows_power_cut) {
            life.settle(answers).context("opened read-only")?;
        }
        life.foretold = foretold;
        Ok(life)
    }

    pub fn is_open(&self) -> bool {
        self.store.is_some()
    }

    pub fn log_end(&self) -> u64 {
        self.store.as_ref().map_or(0, |store| store.log_range().end.get())
    }

    pub fn holds_messages(&self) -> bool {
        self.foretold.as_ref().is_some_and(|answers| !answers.messages.is_empty())
    }

    pub fn has_holes(&self) -> bool {
        self.foretold.as_ref().is_some_and(|answers| !answers.holes.is_empty())
    }

    pub fn model(&mut self) -> &mut Model {
        Arc::make_mut(&mut self.now.model)
    }

    pub fn now(&mut self) -> State {
        self.now.disk = self.recorder.lock().disk_now();
        self.now.clone()
    }

    pub fn random_step(&self, rng: &mut Rng) -> Step {
        if self.is_open() { Step::random(rng, &self.now.model, self.now.segment_bytes) } else { Step::Open }
    }

    /// Takes a step, and keeps every moment of it.
    pub fn take(&mut self, step: &Step) -> Result<()> {
        trace(format_args!("{step}"));
        let outcome = self.attempt(step).with_context(|| format!("in the step {step}"));
        self.recorder.lock().keep_moment(format_args!(
            "the step has ended with {:?}",
            outcome.as_ref().map_err(|it| format!("{it:#}"))
        ));
        self.collect_moments();
        outcome
    }

    fn collect_moments(&mut self) {
        let disks = self.recorder.lock().take_moments();
        self.moments.extend(disks.into_iter().map(|disk| State { disk, ..self.now.clone() }));
    }

    fn attempt(&mut self, step: &Step) -> Result<()> {
        self.model().begin(step);
        let mut pruned_to = None;
        if let (Step::Prune { keep_bytes }, Some(store)) = (step, &self.store) {
            let start = store.prune_plan(&retention(*keep_bytes))?.log_start.get();
            let may_be_full = matches!(self.recorder.lock().fault, Some(Fault::FullDisk(_)));
            self.model().allow_pruning(*pruned_to.insert(start), may_be_full);
        }
        let holes = match (step, &self.store) {
            (Step::Close, Some(store)) => count_holes(store)?,
            _ => 0,
        };
        let log_end = self.log_end();
        self.now.is_marked_open &= !matches!(step, Step::Close | Step::Open) || !self.is_open();
        let outcome = match (step, &self.store) {
            (Step::Open, _) => self.open().map(|()| Vec::new()),
            (Step::Close, _) => self.store.take().map_or(Ok(()), Store::close).map(|()| Vec::new()),
            (Step::Repair, _) => self.repair().map(|()| Vec::new()),
            (Step::SyncAsReader, _) => {
                read_only(&self.now.options, &self.dir).and_then(|reader| reader.sync()).map(|()| Vec::new())
            }
            (_, store) => step.take(store.as_ref().context("the store is closed")?),
        };
        self.collect_moments();
        self.model().finish(step, &outcome?)?;
        pruned_to.into_iter().for_each(|start| self.model().finish_pruning(start));
        match step {
            Step::Checkpoint => self.now.checkpointed = log_end,
            Step::Close => {
                self.now.checkpointed = log_end;
                self.check_verification(&Verification::of(&self.dir, |_| {})?, holes)?;
            }
            Step::Open => self.read().and_then(|holes| self.check_recovery(holes))?,
            Step::Repair => self.check_repair()?,
            Step::Read => drop(self.read()?),
            _ => {}
        }
        Ok(())
    }

    /// Recovery can rebuild queues and index from the whole log, which would hide a sync that they lacked.
    fn check_recovery(&mut self, holes: usize) -> Result<()> {
        let store = self.store.as_ref().context("the store is closed")?;
        let (recovery, checkpointed) = (store.recovery(), self.now.checkpointed);
        ensure!(recovery.replayed_from.get() >= checkpointed, "after a checkpoint at {checkpointed}: {recovery:?}");
        self.now.is_marked_open |= self.recorder.lock().failed_calls == 0;
        if self.is_thorough && self.follows_power_cut && self.recorder.lock().failed_calls == 0 {
            files::check_index_is_durable(&self.recorder.lock().disk_now())?;
        }
        if self.is_thorough { self.check_verification(&store.verify(|_| {})?, holes) } else { Ok(()) }
    }

    /// The queues can hold entries for what a repair has covered, until that is run to its end.
    fn check_verification(&self, verification: &Verification, holes: usize) -> Result<()> {
        if self.dir.join("mqsilo/repair").exists() { Ok(()) } else { check_verification(verification, holes) }
    }

    fn repair(&mut self) -> mqsilo::Result<()> {
        (self.foretold, self.now.checkpointed, self.now.is_marked_open) = (None, 0, false);
        // A crash alone needs no repair. This makes it take every step all the same, as after one that was stopped.
        if self.dir.join("abort").exists() {
            segment::fs::create_dir_durably(&self.dir.join("mqsilo/repair"))?;
        }
        Repair::prepare(&self.dir, &self.now.options, |_| {})?.apply(|_| {})
    }

    fn check_repair(&mut self) -> Result<()> {
        // Its last record must be true from the moment that it is durable.
        let record = files::durable_record(&self.recorder.lock().disk_now());
        let has_it = |moment: &&mut State| files::durable_record(&moment.disk) == record;
        for moment in self.moments.iter_mut().rev().take_while(has_it) {
            moment.checkpointed = record.as_deref().and_then(files::reach_of).unwrap_or(0);
        }
        // A killed writer can have left changes unsynced that are none of a repair's business.
        if self.follows_power_cut {
            files::check_is_durable(&self.recorder.lock().disk_now())?;
        }
        let steps = Repair::plan_with(&self.dir, &self.now.options, |_| {})?.steps().to_vec();
        ensure!(steps.is_empty(), "a second repair would take the steps {steps:?}");
        Ok(())
    }

    fn open(&mut self) -> mqsilo::Result<()> {
        self.store = None;
        self.store = Some(self.now.options.open(&self.dir)?);
        Ok(())
    }

    /// Returns how many holes the log has.
    fn read(&mut self) -> Result<usize> {
        let store = self.store.as_ref().context("the store is closed")?;
        let answers = Answers::of(store)?;
        if self.recorder.lock().fault.is_none() && self.is_thorough {
            answers.check_repeats(store)?;
        }
        if let Some(foretold) = self.foretold.take() {
            ensure!(answers == foretold, "read-only it had {foretold}, and after recovery {answers}");
        }
        self.settle(&answers).map(|()| answers.holes.len())
    }

    fn settle(&mut self, answers: &Answers) -> Result<()> {
        trace(format_args!("It has {answers}"));
        self.model().settle(answers)?;
        if let Some(image) = self.unread.take() {
            self.now.torn = Arc::new(Torn::of(answers, &image));
            // It held the same all through recovery.
            for moment in &mut self.moments {
                (moment.model, moment.torn) = (self.now.model.clone(), self.now.torn.clone());
            }
        }
        Ok(())
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        self.recorder.lock().is_over = true;
    }
}

fn read_only(options: &Options, dir: &Path) -> mqsilo::Result<Store> {
    options.clone().read_only(true).open(dir)
}

pub fn read_only_answers(options: &Options, dir: &Path) -> Result<Answers> {
    match read_only(options, dir) {
        Ok(store) => {
            let answers = Answers::of(&store)?;
            answers.check_one_topic(options, dir).map(|()| answers)
        }
        // A crash can come before there is a store.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Answers::default()),
        Err(error) => Err(error.into()),
    }
}
