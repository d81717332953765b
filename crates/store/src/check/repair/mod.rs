//! Plans a repair from the findings of a verification, and carries it out in an order that is safe to interrupt.

pub(crate) mod config;
pub(crate) mod deliveries;
pub(crate) mod donor;
pub(crate) mod given_up;
pub(crate) mod groups;
pub(crate) mod history;
pub(crate) mod intake;
pub(crate) mod log;
pub(crate) mod rebuild;
pub(crate) mod saved;
pub(crate) mod step;
pub(crate) mod timers;

use std::path::Path;
use std::sync::Mutex;

use commitlog::CommitLog;
use segment::fs;

use self::donor::Donor;
use self::given_up::GivenUp;
use self::groups::GroupPlan;
use self::intake::Intake;
use self::log::Patch;
use self::rebuild::{EarlyRebuilder, HeadStart, Rebuild, RebuildParts};
use self::saved::Saved;
use self::timers::TimerPlan;
use super::verify::pass::{Diagnosis, UnitVisitor, diagnose, diagnose_with_size};
use crate::budget::footprint::discard_saved_derived_dirs;
use crate::budget::sizes;
use crate::dir::checkpoint_file::Flushed;
use crate::dir::inventory::{Inventory, WriterStatus};
use crate::dir::json::is_positions;
use crate::dir::layout::Use;
use crate::dir::state_file::State;
use crate::dir::{Paths, end_notes, lock, queue_table};
use crate::rocketmq::{detect, lost_messages};
use crate::sync::IgnorePoison;
use crate::{Error, ErrorKind, Losses, Options, Progress, Result, Verification};

pub use self::step::{Step, StepKind};

/// A plan that makes a damaged store sound again, for both mqsilo and RocketMQ.
///
/// Every intact message keeps its physical offset. It also keeps its queue offset, unless its queue entry is lost and
/// an earlier message has the same queue offset in its header.
///
/// A repair overwrites damage in the log with placeholders: dummy units of the topic `MQSILO_REPAIRED` that are marked
/// as rolled back. It rebuilds the queues and the index from the log. Deleted topics stay deleted, and each queue's
/// numbering continues from its last known end.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("data");
/// # mqsilo::Store::open(&path)?.append(mqsilo::Message::new("orders", b"42.00 EUR"))?;
/// std::fs::remove_dir_all(path.join("consumequeue"))?;
///
/// let repair = mqsilo::Repair::plan(&path, |_| {})?;
/// repair.steps().iter().for_each(|step| println!("{step}"));
/// repair.apply(|_| {})?;
/// assert_eq!(mqsilo::Verification::of(&path, |_| {})?.checked_queue_entries, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Repair {
    found: Diagnosis,
    options: Options,
    intake: Intake,
    /// The changes to the log up to its present end, one for each affected segment.
    patches: Vec<Patch>,
    /// The patches that append units from a replica or a backup after the present end of the log.
    tail: Vec<Patch>,
    groups: GroupPlan,
    parts: RebuildParts,
    /// True if the repair changes the log, the queues, the index or the checkpoint. False if it changes at most the
    /// consumer groups' positions and a RocketMQ broker's configuration and timer files.
    mends_storage: bool,
    timers: Option<TimerPlan>,
    given_up: GivenUp,
    saved: Saved,
    steps: Vec<Step>,
    /// The new queue and index files that [`prepare`](Self::prepare) began to build during verification. `None` unless
    /// they are the ones that the finished plan needs.
    head_start: Mutex<Option<HeadStart>>,
    donors: Mutex<Vec<Box<dyn Donor>>>,
}

impl Repair {
    /// Verifies the store in the directory `path` and plans its repair, without changing anything.
    ///
    /// # Errors
    /// Fails with [`NotFound`](ErrorKind::NotFound) if there is no store, and with
    /// [`Unsupported`](ErrorKind::Unsupported) if its layout [cannot be written](crate::Options::open). Also fails if a
    /// file cannot be read.
    pub fn plan(path: impl AsRef<Path>, progress: impl FnMut(Progress)) -> Result<Self> {
        Self::plan_with(path, &Options::new(), progress)
    }

    /// Like [`plan`](Self::plan), but takes the file sizes from `options` if no remaining file shows them. RocketMQ
    /// needs the files to have the sizes that it is configured with.
    ///
    /// # Errors
    /// Fails like [`plan`](Self::plan), or if a size is out of range.
    pub fn plan_with(path: impl AsRef<Path>, options: &Options, mut progress: impl FnMut(Progress)) -> Result<Self> {
        Self::plan_with_visitor(path.as_ref(), options, &mut (), &mut progress)
    }

    /// Like [`plan_with`](Self::plan_with), for a caller that will [`apply`](Self::apply) the plan at once. The plan is
    /// the same, but if the queues or the index are lost and the log is intact, planning and applying together take
    /// about half the time.
    ///
    /// As soon as verification finds such a fault, this method takes the store's lock and builds the new files under
    /// `mqsilo/repair`, in the same pass over the log. It replaces nothing yet. Dropping the plan removes those files
    /// and releases the lock.
    ///
    /// # Errors
    /// Fails like [`plan_with`](Self::plan_with), or if the disk is full or cannot be written.
    pub fn prepare(path: impl AsRef<Path>, options: &Options, mut progress: impl FnMut(Progress)) -> Result<Self> {
        // On this kind of store, `apply` refuses a plan that loses messages, and a refused repair must leave the store
        // untouched. So only plan here, and do not start building new queue and index files.
        if detect::paths(path.as_ref(), options)?.layout.check(Use::LossyRepair).is_err() {
            return Self::plan_with(path, options, progress);
        }
        let mut rebuilder = EarlyRebuilder::new(options);
        let plan = Self::plan_with_visitor(path.as_ref(), options, &mut rebuilder, &mut progress)?;
        let head_start = rebuilder.head_start.filter(|begun| begun.builds(plan.parts));
        Ok(Self { head_start: Mutex::new(head_start), ..plan })
    }

    fn plan_with_visitor(
        path: &Path,
        options: &Options,
        visitor: &mut impl UnitVisitor,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let paths = detect::paths(path, options)?;
        paths.check_is_store()?;
        paths.check_can_be_written(options)?;
        Self::for_diagnosis(diagnose(&paths, options, visitor, progress)?, options, Vec::new())
    }

    /// Plans again, so that each missing part of the store is taken from the first of `donors` (replicas or backups)
    /// that has it. This method exists for the crate `mqsilo-backup`.
    #[doc(hidden)]
    pub fn with_donors(self, mut donors: Vec<Box<dyn Donor>>) -> Result<Self> {
        let Self { mut found, options, mut head_start, .. } = self;
        let Inventory { paths, state, segments, .. } = &found.disk.inventory;
        // Without a state file to record the segment size, a single truncated segment looks like a complete segment of
        // a smaller size. So verify again with the segment size of the first replica or backup in `donors`, and keep
        // that result if that source then has data that the store lacks.
        if let Some(size) = donors.first().map(|donor| donor.segment_bytes())
            && size != found.disk.sizes.segment_bytes
            && state.is_none()
            && segments.len() <= 1
        {
            head_start = Mutex::default();
            let resized = diagnose_with_size(paths, &options, size)?;
            if resized.disk.sizes.segment_bytes == size && !Intake::plan(&resized, &mut donors[..1])?.taken.is_empty() {
                found = resized;
            }
        }
        let name = donors.first().map(|donor| donor.name());
        donors.retain(|donor| donor.segment_bytes() == found.disk.sizes.segment_bytes);
        let mut plan = Self { head_start, ..Self::for_diagnosis(found, &options, donors)? };
        let Self { found, intake, donors, .. } = &mut plan;
        let donors = donors.get_mut().ignore_poison();
        // Treat a replica or backup that cannot be read as a copy of this store. Its read error must not stop a repair
        // that needs nothing from it.
        let is_related = |donor: &mut Box<dyn Donor>| intake.has_same_history(found, &mut **donor).unwrap_or(true);
        if intake.taken.is_empty() && !donors.iter_mut().any(is_related) {
            let warning = |name| format!("nothing is taken from {name}: its log is not known to be this store's");
            found.verification.warnings.extend(name.map(warning));
        }
        Ok(plan)
    }

    fn for_diagnosis(mut found: Diagnosis, options: &Options, mut donors: Vec<Box<dyn Donor>>) -> Result<Self> {
        let mut intake = Intake::plan(&found, &mut donors)?;
        let mut groups = GroupPlan::new(&found, &intake, &mut donors)?;
        intake.advances.forget_deleted(&groups.deleted);
        found.verification.warnings.extend(intake.warnings.drain(..).chain(groups.warnings.drain(..)));
        found.config.files.retain(|file| !is_positions(file.name) || !groups.replaces_file());
        let disk = &found.disk;
        let paths = &disk.inventory.paths;
        disk.inventory.queue_options().create(paths.queues())?;
        let (patches, tail) = log::plan(&found, &intake)?;
        // A crash alone needs no repair. But if a crashed store has any fault, everything is rebuilt, because
        // verification did not check the parts that the crash may have torn.
        let is_faulty = found.findings.are_queues_faulty
            || found.findings.is_index_faulty
            || !patches.is_empty()
            || !disk.strays.is_empty()
            || disk.inventory.state_damage.is_some();
        let is_torn = is_faulty && disk.inventory.writer_status == WriterStatus::Crashed;
        // Damage in the log forces a full rebuild. The repair overwrites the damage, so the old queue and index entries
        // for the messages that were there must not survive.
        let all = found.findings.has_damage
            || is_torn
            || disk.is_in_repair
            || found.damage.lost_end.is_some()
            || !intake.taken.is_empty();
        let parts = RebuildParts::of(disk, found.findings, all);
        let timers =
            found.are_timers_faulty.then(|| TimerPlan::new(&disk.inventory, options, found.latest)).transpose()?;
        let mut steps = step::for_storage(&found, patches.iter().chain(&tail), &donors, parts)?;
        let given_up = GivenUp::list(&found, &intake)?;
        if let Some(step) = steps.iter_mut().find(|step| step.kind == StepKind::RebuildQueues) {
            step.given_up = Some(given_up.losses.clone()).filter(|losses| *losses != Losses::default());
        }
        let mends_storage = !steps.is_empty();
        steps.append(&mut groups.steps);
        steps.extend(step::for_broker(&found, timers.as_ref()));
        Ok(Self {
            saved: Saved::in_new_dir(paths)?,
            found,
            options: options.clone(),
            intake,
            patches,
            tail,
            groups,
            parts,
            mends_storage,
            timers,
            given_up,
            steps,
            head_start: Mutex::default(),
            donors: Mutex::new(donors),
        })
    }

    /// Returns the steps that [`apply`](Self::apply) takes, in order. A store without faults needs no steps, even after
    /// a crash.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Returns the messages that [`apply`](Self::apply) cannot restore, and the consumer groups that have not read
    /// them.
    pub fn given_up(&self) -> &Losses {
        &self.given_up.losses
    }

    /// Returns the result of the verification on which the plan is based.
    pub fn verification(&self) -> &Verification {
        &self.found.verification
    }

    /// Returns the new directory inside the store in which the repair saves everything that it replaces. Remove the
    /// directory once you no longer need it. If a [disk budget](Options::disk_budget) is set, the saved queue and index
    /// files are deleted automatically.
    pub fn saved_dir(&self) -> &Path {
        self.saved.dir()
    }

    /// Checks that [`apply`](Self::apply) would accept this plan.
    ///
    /// # Errors
    /// Fails with [`Unsupported`](ErrorKind::Unsupported) if the repair would drop a message that it cannot restore,
    /// and a RocketMQ broker keeps state for this store in RocksDB. mqsilo cannot read that state, which may still
    /// point to the message.
    pub fn check_is_allowed(&self) -> Result<()> {
        if self.is_lossy() { self.found.disk.inventory.paths.layout.check(Use::LossyRepair) } else { Ok(()) }
    }

    /// Returns true if a part of the log stays lost after the repair.
    pub(crate) fn is_lossy(&self) -> bool {
        !self.intake.lost.is_empty() || self.found.damage.lost_end > Some(self.intake.range.end)
    }

    /// Returns the range that the log covered before it was damaged, as far as that is known, and its segment size.
    pub(crate) fn former_log(&self) -> (std::ops::Range<u64>, u64) {
        let Diagnosis { range, damage, disk, .. } = &self.found;
        let start = disk.inventory.current_state().map_or(range.start, |state| state.log_start.min(range.start));
        (start.get()..range.end.max(damage.lost_end.unwrap_or(range.end)).get(), disk.sizes.segment_bytes)
    }

    /// Takes the store's lock and carries out the steps. The disk needs room for a second copy of everything that is
    /// rebuilt, and for a copy of one segment.
    ///
    /// A repair that fails or is interrupted loses no message. Plan and apply it again.
    ///
    /// # Errors
    /// Fails with [`Locked`](ErrorKind::Locked) if a writer has the store open or has opened it since planning began.
    /// Also fails if the plan [is not allowed](Self::check_is_allowed), or if the disk is full or fails. If the store
    /// has changed since planning, [`Error::is_race`] is true and a new plan can succeed.
    pub fn apply(&self, progress: impl FnMut(Progress)) -> Result<()> {
        self.check_is_allowed()?;
        self.apply_anyway(progress)
    }

    /// Applies the plan without calling [`check_is_allowed`](Self::check_is_allowed). A restore uses this, because it
    /// must reproduce what the store held even if the store was damaged.
    pub(crate) fn apply_anyway(&self, mut progress: impl FnMut(Progress)) -> Result<()> {
        let disk = &self.found.disk;
        let paths = &disk.inventory.paths;
        if self.steps.is_empty() && disk.inventory.writer_status != WriterStatus::Live {
            return Ok(());
        }
        let mut head_start = self.head_start.lock().ignore_poison().take();
        let _lock = head_start.is_none().then(|| lock::acquire(paths)).transpose()?;
        self.check_is_unchanged()?;
        sizes::abandon_resize(paths)?;
        let begun = head_start.as_mut().and_then(HeadStart::take);
        let work = Paths::new(&paths.repair());
        let clear = || {
            lock::resume_refill(paths)?;
            paths.finish_queue_swap()?;
            let dirs = [work.queues(), paths.repaired_queues(), work.index(), paths.staging()];
            dirs.iter().try_for_each(|dir| fs::remove_dir_all(dir)).map_err(Error::from)
        };
        if begun.is_none() {
            fs::create_dir_durably(&work.root)?;
            clear()?;
        }
        // On failure, remove the partly built files, which would otherwise keep a full disk full.
        self.take_steps(&work, begun, &mut progress).inspect_err(|_| drop(clear()))?;
        if self.mends_storage {
            fs::remove_file(&paths.abort())?;
        }
        fs::sync_dir(&paths.root)?;
        fs::remove_dir_all(&work.root)?;
        if self.options.budget.is_some() {
            discard_saved_derived_dirs(paths)?;
        }
        Ok(fs::sync_dir(&paths.own())?)
    }

    /// Fails if a writer has changed the store since the plan was made. The caller must hold the store's lock.
    fn check_is_unchanged(&self) -> Result<()> {
        let disk = &self.found.disk;
        let paths = &disk.inventory.paths;
        let now = Inventory::read(
            paths,
            &self.options,
            WriterStatus::under_lock(paths)?,
            Some(disk.sizes.segment_bytes),
            None,
        )?;
        // A unit after the log's end, as found during planning, usually shows that a writer has appended since. The
        // exception is a unit of a batch or transaction (it has a `span`) in a crashed store. Planning puts the end
        // before a transaction that the crash left incomplete, so such a unit may have been there all along.
        let next = disk.inventory.log.tail(self.found.range.end).next_unit()?;
        let has_grown =
            next.is_some_and(|unit| unit.span().is_none() || disk.inventory.writer_status == WriterStatus::Closed);
        if has_grown || !are_same(&now, &disk.inventory) {
            let cause = "the store has been written since this repair was planned; plan it again";
            return Err(Error::in_file(ErrorKind::Locked, &paths.root, cause).in_race());
        }
        Ok(())
    }

    fn take_steps(&self, work: &Paths, begun: Option<Rebuild>, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let inventory = &self.found.disk.inventory;
        let paths = &inventory.paths;
        let (log, ends) = match self.mends_storage.then(|| self.mend_storage(work, begun, progress)).transpose()? {
            Some((log, state)) => {
                let queues =
                    state.topics.iter().flat_map(|(topic, queues)| queues.iter().map(move |queue| (topic, queue)));
                (log, queues.map(|(topic, (&id, queue))| ((topic.clone(), id), queue.end.get())).collect())
            }
            None => {
                self.groups.take_positions(inventory, &inventory.log, &self.intake.advances, &self.saved)?;
                (inventory.log.clone(), self.found.queue_ends.clone())
            }
        };
        self.found.config.files.iter().try_for_each(|file| config::mend(paths, file, &log, &ends, &self.saved))?;
        if !self.tail.is_empty() {
            config::serve_new_queues(paths, &self.found.queue_ends, &ends, &self.saved)?;
        }
        config::fit_positions(paths, &ends, &self.saved)?;
        self.timers.iter().try_for_each(|plan| plan.apply(inventory, &log, work, &self.saved))
    }

    /// Repairs the log, rebuilds the queues and the index as planned, and records on disk that they are complete.
    /// Returns the repaired log and the contents of the new state file.
    ///
    /// The log is repaired first, because the old queue files are the evidence of where the log ends and of which units
    /// have corrupt headers.
    fn mend_storage(
        &self,
        work: &Paths,
        begun: Option<Rebuild>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(CommitLog, State)> {
        let disk = &self.found.disk;
        let paths = &disk.inventory.paths;
        disk.strays.iter().try_for_each(|stray| self.saved.take_stray(stray))?;
        // Record the lost messages before overwriting the damage. If this repair is interrupted afterwards, the next
        // one can no longer tell which messages were there.
        lost_messages::record(paths, &self.given_up.records, self.intake.range.start)?;
        let mut donors = self.donors.lock().ignore_poison();
        let (mut log, has_changed) = log::mend(&self.found, &self.patches, &mut donors, &self.saved)?;
        let taken_from = (!self.tail.is_empty()).then_some(self.found.range.end);
        if taken_from.is_some() {
            self.groups.record_deletions(&disk.inventory, &self.saved)?;
            log = log::extend(&self.found, &self.tail, &mut donors, &self.saved)?;
        }
        let Intake { range, advances, .. } = &self.intake;
        self.groups.take_positions(&disk.inventory, &log, advances, &self.saved)?;
        config::keep_advances(paths, advances, &self.saved)?;
        let rebuild = match begun.filter(|_| !has_changed && taken_from.is_none()) {
            Some(begun) => begun,
            None => {
                let mut rebuild = Rebuild::begin(disk, &log, self.parts, taken_from, &self.options)?;
                rebuild.delete(&self.groups.deleted);
                rebuild.read(&log, range.clone(), progress)?;
                rebuild
            }
        };
        let state = rebuild.finish(&self.found, &log, range.clone())?;

        // Write a temporary version of the state file, in case the repair is interrupted while it replaces the old
        // queue and index directories with the rebuilt ones. That version keeps the topic deletions and each queue's
        // end, but does not claim that any queue or index entry is safely on disk.
        for path in queue_table::files(paths)?.iter().chain([&paths.state()]) {
            self.saved.copy(path, std::iter::once(0..u64::MAX))?;
        }
        let interim = State {
            ordered_from: state.ordered_from,
            checkpoint_time: state.latest.max(disk.inventory.flushed.log),
            deleted: state.deleted.clone(),
            topics: state.topics.clone(),
            ..State::new(&log, state.sizes, state.log_start..state.log_start, state.latest)?
        };
        interim.write(paths)?;
        fs::rename(&work.queues(), &paths.repaired_queues())?;
        let parts = [
            (self.parts.queues, paths.repaired_queues(), paths.queues()),
            (self.parts.index, work.index(), paths.index()),
        ];
        for (_, new, place) in parts.iter().filter(|(is_rebuilt, ..)| *is_rebuilt) {
            self.saved.swap(new, place)?;
        }
        fs::sync_dir(&paths.root)?;
        self.saved.copy(&paths.checkpoint(), std::iter::once(0..u64::MAX))?;
        // RocketMQ's `checkpoint` file records the timestamp up to which the index was written. If the index stops
        // short of the queues, because the broker has indexing turned off, keep the old timestamp. A new one would
        // suggest that index files were written, and their absence would then look like a lost index.
        let index = if state.index_end < state.queues_end { disk.inventory.flushed.index } else { state.latest };
        Flushed { index, ..Flushed::once_closed(state.latest) }.write(paths, state.queues_end)?;
        state.write(paths)?;
        end_notes::remove_all(paths).map(|()| (log, state))
    }
}

/// Returns true if two inventories of a store's directory show that no writer changed the store in between.
fn are_same(a: &Inventory, b: &Inventory) -> bool {
    (a.writer_status, a.flushed.log, &a.state, &a.segments) == (b.writer_status, b.flushed.log, &b.state, &b.segments)
}
