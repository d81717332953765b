//! The state that all features share: the store's process, its simulated disk and clock, and the model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use mqsilo::{ErrorKind, ManualClock, Message, Options, Receipt, Store, Timestamp};
use segment::seam::{self, Watch};

use super::features::jobs::Worker;
use super::model::{Draft, Entry, KEYS, Model, QUEUES};
use crate::crash::disk::Disk;
use crate::crash::image::Image;
use crate::crash::recorder::{Fault, Recorder};
use crate::crash::trace::trace;

pub const MINUTE: i64 = 60_000;
pub const HOUR: i64 = 60 * MINUTE;
pub const ORDERS: &str = "orders";
pub const EVENTS: &str = "events";
const START: i64 = 1_800_000_000_000;
const MAX_BODY_BYTES: usize = 7000;
/// A segment size that is too large for the disk budget and for `keep_bytes`. A store with this size also gets queue
/// and index files that are too large.
const LARGE_SEGMENT_BYTES: u64 = 256 << 10;

/// How many times each kind of event has happened. The summary prints it, to show that no feature or fault went unused.
pub type Tally = BTreeMap<&'static str, usize>;

/// How the store's process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Close,
    Kill,
    PowerCut,
}

impl Ending {
    pub fn plural(self) -> &'static str {
        match self {
            Self::Close => "closings",
            Self::Kill => "kills",
            Self::PowerCut => "power cuts",
        }
    }
}

/// The disk that a process has left to the next one.
pub struct DiskAfterExit {
    pub disk: Disk,
    /// The name of a lost file, which the next opening must mention in a warning.
    pub must_report: Option<&'static str>,
}

impl From<Disk> for DiskAfterExit {
    fn from(disk: Disk) -> Self {
        Self { disk, must_report: None }
    }
}

pub struct World {
    root: PathBuf,
    pub rng: Rng,
    pub model: Model,
    pub tally: Tally,
    /// The name of the last call to the store, which determines why messages may have been deleted.
    pub last_call: &'static str,
    /// The true time of the last call to the store.
    pub last_call_at: i64,
    /// True if the store's limits may delete messages that a group has not read.
    pub drops_unread: bool,
    /// True if the store may refuse an append because of its disk budget.
    pub may_be_over_budget: bool,
    /// True if the store has a disk budget, or will get one.
    pub has_budget: bool,
    pub segment_bytes: u64,
    /// The highest end that the log has had. Retention may have acted on that end before a crash shortened the log.
    pub highest_log_end: u64,
    /// The true time in milliseconds.
    pub now: i64,
    clock: ManualClock,
    /// The lowest clock error that the store may have in its latest record of the clock.
    known_error: i64,
    has_clock_been_wrong: bool,
    /// True if the disk has been full since the last checkpoint, so that the store may not have recorded a clock step.
    is_step_unsaved: bool,
    /// True if an opening has rebuilt or restored every file that was lost.
    pub is_whole: bool,
    opened_at: i64,
    is_disk_full: bool,
    next_serial: u64,
    /// The offset at which the log started when the previous process ended.
    dropped_end: u64,
    /// True if opening has warned that the store accepts no appends until it is opened again.
    pub must_reopen: bool,
    process: Option<Process>,
}

struct Process {
    /// The work queue must end with its process, because dropping it earlier would be a clean shutdown.
    worker: Option<Worker>,
    store: Option<Arc<Store>>,
    recorder: Arc<Recorder>,
    _watch: Watch,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.recorder.lock().is_dead = true;
    }
}

impl World {
    pub fn new(root: &Path, mut rng: Rng) -> Self {
        Self {
            root: root.to_owned(),
            segment_bytes: [32 << 10, 32 << 10, 64 << 10, 64 << 10, LARGE_SEGMENT_BYTES][rng.usize(..5)],
            rng,
            model: Model::default(),
            tally: Tally::new(),
            last_call: "open",
            last_call_at: START,
            drops_unread: false,
            may_be_over_budget: false,
            has_budget: false,
            highest_log_end: 0,
            now: START,
            clock: ManualClock::new(Timestamp::from_millis(START)),
            known_error: 0,
            has_clock_been_wrong: false,
            is_step_unsaved: false,
            is_whole: false,
            opened_at: START,
            is_disk_full: false,
            next_serial: 0,
            dropped_end: 0,
            must_reopen: false,
            process: None,
        }
    }

    pub fn dir(&self) -> PathBuf {
        self.root.join("store")
    }

    /// Returns a path outside the simulated disk, where no faults are injected.
    pub fn path_on_other_disk(&self, name: &str) -> PathBuf {
        self.root.with_file_name("other-disk").join(name)
    }

    pub fn store(&self) -> Result<Arc<Store>> {
        self.process.as_ref().and_then(|process| process.store.clone()).context("the store is closed")
    }

    /// Returns the place in which the current process keeps its work queue.
    pub fn worker(&mut self) -> Result<&mut Option<Worker>> {
        Ok(&mut self.process.as_mut().context("the store is closed")?.worker)
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn has_large_files(&self) -> bool {
        self.segment_bytes == LARGE_SEGMENT_BYTES
    }

    /// Returns the options that features start from: small files, the simulated clock, and no background threads.
    pub fn options(&self) -> Options {
        let (queue_entries, index_entries) = if self.has_large_files() { (3000, 6000) } else { (24, 96) };
        let sizes = Options::new()
            .segment_bytes(self.segment_bytes)
            .queue_file_entries(queue_entries)
            .index_slots(8)
            .index_entries(index_entries);
        sizes.clock(self.clock.clone()).background_threads(false)
    }
}

/// Calls to the store.
impl World {
    /// Makes one call to the store. The inner error is one that a program must expect: a conflict, a full disk or an
    /// exhausted budget. Any other error, or the death of the process, is returned as the outer error.
    pub fn call<T>(
        &mut self,
        name: &'static str,
        call: impl FnOnce(&Store) -> mqsilo::Result<T>,
    ) -> Result<mqsilo::Result<T>> {
        (self.last_call, self.last_call_at) = (name, self.now);
        // The store may or may not record a clock step during this call, so allow for both.
        self.known_error = self.known_error.min(self.clock_error());
        let store = self.store()?;
        let outcome = call(&store);
        self.highest_log_end = self.highest_log_end.max(store.log_range().end.get());
        trace(format_args!("{name}: {:?}", outcome.as_ref().map(drop).map_err(ToString::to_string)));
        ensure!(!self.has_died(), "the process has died");
        match outcome.as_ref().map_err(mqsilo::Error::kind) {
            Ok(_) => {}
            Err(ErrorKind::Conflict) => self.count("conflicts"),
            Err(ErrorKind::DiskFull) if self.is_disk_full || self.must_reopen => self.count("refusals on a full disk"),
            // The store never deletes saved bytes, which may be a message's only copy. Delete them as an operator
            // would.
            Err(ErrorKind::OverBudget) if outcome.as_ref().is_err_and(|it| it.to_string().contains("mqsilo/saved")) => {
                let removed = segment::fs::remove_dir_all(&self.dir().join("mqsilo/saved"));
                ensure!(removed.is_ok() && !self.has_died(), "the process has died");
                self.count("refusals for saved bytes");
            }
            Err(ErrorKind::OverBudget) if self.may_be_over_budget => self.count("refusals for the budget"),
            Err(_) => bail!("{name} fails: {}", outcome.err().context("it is an error")?),
        }
        Ok(outcome)
    }

    /// Returns a new random message for one of the two topics that features read.
    pub fn draft(&mut self) -> Draft {
        self.next_serial += 1;
        let rng = &mut self.rng;
        Draft {
            serial: self.next_serial,
            topic: if rng.bool() { ORDERS } else { EVENTS },
            queue: rng.u32(..QUEUES),
            tag: if rng.u8(..8) == 0 { "rare" } else { "usual" },
            key: KEYS[rng.usize(..KEYS.len())],
            id: None,
            body_bytes: if rng.u8(..4) == 0 {
                rng.usize(8..200)
            } else {
                rng.usize(MAX_BODY_BYTES / 2..MAX_BODY_BYTES)
            },
            cause: None,
        }
    }

    /// Calls `write` to store the drafts' messages, checks the receipts, and updates the model.
    pub fn write(
        &mut self,
        name: &'static str,
        drafts: &[Draft],
        write: impl FnOnce(&Store, Vec<Message<'_>>) -> mqsilo::Result<Vec<Receipt>>,
    ) -> Result<mqsilo::Result<Vec<Receipt>>> {
        let bodies = Vec::from_iter(drafts.iter().map(Draft::body));
        let messages = drafts.iter().zip(&bodies).map(|(draft, body)| draft.message(body)).collect();
        self.model.in_flight = Some((drafts.to_vec(), self.now));
        let outcome = self.call(name, |store| write(store, messages))?;
        self.model.in_flight = None;
        let Ok(receipts) = &outcome else { return Ok(outcome) };
        for (draft, receipt) in drafts.iter().zip(receipts) {
            trace(format_args!("  {draft:?} at {} and {}", receipt.queue_offset(), receipt.physical_offset()));
            let (time, wall) = (receipt.store_timestamp(), self.clock.wall());
            ensure!(receipt.is_duplicate() || time == wall, "{draft:?} is dated {time}, while the clock shows {wall}");
        }
        self.model.add(drafts, receipts, self.now)?;
        if !self.is_step_unsaved {
            self.known_error = self.clock_error();
        }
        self.count("writes");
        Ok(outcome)
    }

    /// Appends one message. Returns `None` if the store refused it with an expected error.
    pub fn append(&mut self, draft: &Draft) -> Result<Option<Receipt>> {
        let append = |store: &Store, mut messages: Vec<Message<'_>>| Ok(vec![store.append(messages.remove(0))?]);
        Ok(self.write("append", std::slice::from_ref(draft), append)?.ok().map(|receipts| receipts[0]))
    }
}

/// The simulated time.
impl World {
    /// Advances the time by a random number of whole minutes. Whole minutes keep every comparison clear of the store's
    /// tolerance for small clock steps.
    pub fn pass_time(&mut self) {
        let minutes = if self.rng.u8(..16) == 0 { self.rng.i64(0..24 * 60) } else { self.rng.i64(0..20) };
        self.pass(minutes * MINUTE);
    }

    pub fn pass(&mut self, millis: i64) {
        self.now += millis;
        self.clock.advance(Duration::from_millis(millis.cast_unsigned()));
    }

    pub fn clock(&self) -> ManualClock {
        self.clock.clone()
    }

    pub fn has_clock_been_wrong(&self) -> bool {
        self.has_clock_been_wrong
    }

    pub fn clock_error(&self) -> i64 {
        self.clock.wall().as_millis() - self.now
    }

    pub fn set_clock_error(&mut self, error: i64) {
        trace(format_args!("The clock is set {} minutes ahead.", error / MINUTE));
        if error < self.clock_error() {
            // The clock may have been ahead when the store was opened, so the store may now discount its apparent
            // downtime.
            let earlier = self.model.entries.values_mut().filter(|entry| entry.stored_at <= self.opened_at);
            earlier.for_each(|entry| entry.counted_from = self.now);
        }
        self.has_clock_been_wrong |= error != 0;
        self.clock.set_wall(Timestamp::from_millis(self.now + error));
    }

    /// Returns the lowest and the highest age, in milliseconds, that the store may attribute to a message.
    pub fn age_of(&self, entry: &Entry) -> (i64, i64) {
        (self.now - entry.counted_from, self.now - entry.stored_at + entry.excused_age)
    }

    /// Updates the model after a call that has made a checkpoint, which syncs every message and records any clock step.
    pub fn note_checkpoint(&mut self) {
        self.model.note_sync();
        (self.known_error, self.is_step_unsaved) = (self.clock_error(), self.is_disk_full);
    }

    fn note_downtime(&mut self) {
        let unseen_jump = (self.clock_error() - self.known_error).max(0);
        for entry in self.model.entries.values_mut() {
            entry.excused_age += unseen_jump;
            if self.has_clock_been_wrong {
                entry.counted_from = self.now;
            }
        }
        (self.known_error, self.opened_at) = (self.known_error.min(self.clock_error()), self.now);
    }
}

/// The process and its disk.
impl World {
    pub fn has_died(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.recorder.lock().is_dead)
    }

    /// Makes the process die after `count` more I/O calls. `None` cancels a scheduled death.
    pub fn die_after_calls(&mut self, count: Option<usize>) {
        if let Some(mut recording) = self.process.as_ref().map(|process| process.recorder.lock()) {
            recording.dies_at = count.map(|count| recording.calls + count);
        }
    }

    pub fn is_disk_full(&self) -> bool {
        self.is_disk_full
    }

    pub fn set_disk_full(&mut self, on: bool) {
        self.is_disk_full = on;
        self.is_step_unsaved |= on;
        if let Some(process) = &self.process {
            process.recorder.lock().fault = on.then_some(Fault::FullDisk(0));
        }
    }

    pub fn close(&mut self) -> Result<()> {
        let outcome = self.call("close", Store::shutdown)?;
        // Closing syncs the log even if the disk is too full for a checkpoint.
        if outcome.is_ok() {
            self.note_checkpoint()
        } else {
            self.model.note_sync()
        }
        Ok(())
    }

    /// Ends the store's process in the given way, and returns the state of the disk afterwards.
    pub fn end_process(&mut self, ending: Ending) -> Result<DiskAfterExit> {
        trace(format_args!("{ending:?}"));
        if self.process.is_none() {
            return Ok(Disk::holding(&Image::default()).into());
        }
        if ending == Ending::Close {
            self.close().or_else(|error| if self.has_died() { Ok(()) } else { Err(error) })?;
        }
        self.count(ending.plural());
        let process = self.process.take().context("the store was running")?;
        process.recorder.lock().die();
        let disk = process.recorder.lock().disk_at_death.take().context("the process has died")?;
        self.dropped_end = disk.cached().segments().next().map_or(0, |(base, _)| base);
        Ok(if ending == Ending::PowerCut { Disk::holding(&disk.after_power_cut(&mut self.rng)) } else { disk }.into())
    }

    /// Writes the files that the last process left, opens them read-only, and updates the model from them. Returns
    /// `None` if the store has not been created yet.
    pub fn open_read_only(&mut self, left: &DiskAfterExit, ending: Ending) -> Result<Option<Store>> {
        let image = left.disk.cached();
        trace(format_args!("The disk holds:\n{image}"));
        image.write_sparse(&self.root)?;
        self.note_downtime();
        // An interrupted deletion may be recorded in only one file until the next opening, so no file may be lost yet.
        self.is_whole &= self.model.doubtful_deletion.is_none();
        let store = match self.options().read_only(true).open(self.dir()) {
            Err(error) if error.kind() == ErrorKind::NotFound && self.model.entries.is_empty() => return Ok(None),
            opened => opened?,
        };
        self.model
            .reconcile(&store, ending == Ending::PowerCut, self.dropped_end)
            .with_context(|| format!("after {ending:?}"))?;
        Ok(Some(store))
    }

    /// Starts a process on the disk `left` and opens the store. If `dies_after` is set, the process dies after that
    /// many I/O calls.
    pub fn open(&mut self, left: DiskAfterExit, options: &Options, dies_after: Option<usize>) -> Result<()> {
        let recorder = Arc::new(Recorder::new(&self.root, left.disk));
        recorder.lock().records_crash_points = false;
        self.process =
            Some(Process { worker: None, store: None, _watch: seam::watch(&self.root, recorder.clone()), recorder });
        self.set_disk_full(self.is_disk_full);
        self.die_after_calls(dies_after);
        self.last_call = "open";
        self.model.was_opened_on_full_disk = self.is_disk_full;
        let store = options.open(self.dir())?;
        trace(format_args!("{:?}", store.recovery()));
        self.model.unsynced_deletion.take_if(|_| !self.process.iter().any(|it| it.recorder.lock().is_dead));
        let is_reported = |name: &str| store.recovery().warnings.iter().any(|warning| warning.contains(name));
        self.must_reopen = self.is_disk_full && is_reported("open the store again");
        ensure!(left.must_report.is_none_or(is_reported), "opening says nothing of {:?}", left.must_report);
        self.process.as_mut().context("the process has started")?.store = Some(Arc::new(store));
        if !self.is_disk_full && !self.has_died() {
            self.note_checkpoint();
            self.model.doubtful_deletion = None;
            self.is_whole = true;
        }
        Ok(())
    }
}
