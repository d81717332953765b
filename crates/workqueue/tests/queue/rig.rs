//! A queue on a store with small files, whose syncs take no time and whose clock the test moves.

use std::os::unix::fs::MetadataExt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, RwLock};
use std::time::Duration;
use std::{fs, io};

use mqsilo::{ManualClock, Message, Store, Timestamp};
use mqsilo_workqueue::{Lease, Options, WorkQueue};
use segment::seam::{self, Observer, Operation, Watch};
use tempfile::TempDir;

pub const TOPIC: &str = "jobs";
pub const GROUP: &str = "workers";
pub const SEGMENT_BYTES: u64 = 64 << 10;
pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Disk {
    pub is_full: AtomicBool,
    /// A directory, and the size from which on its files fill the disk.
    pub capacity: OnceLock<(PathBuf, u64)>,
    /// Every I/O call waits while a test holds this lock for writing.
    pub stall: RwLock<()>,
}

impl Observer for Disk {
    fn before(&self, operation: &Operation<'_>, _: &Path) -> io::Result<()> {
        drop(self.stall.read());
        let needs_space = matches!(operation, Operation::CreateDir | Operation::Write(_) | Operation::Allocate);
        let is_at_capacity = || self.capacity.get().is_some_and(|(dir, bytes)| used_bytes(dir) >= *bytes);
        if needs_space && (self.is_full.load(SeqCst) || is_at_capacity()) {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    fn after(&self, _: &Operation<'_>, _: &Path) {}

    fn sync(&self, _: &Operation<'_>, _: &Path, _: &'static Location<'static>) -> io::Result<()> {
        Ok(())
    }
}

fn used_bytes(path: &Path) -> u64 {
    let within = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| used_bytes(&entry.path()));
    within.sum::<u64>() + path.metadata().map_or(0, |file| file.blocks() * 512)
}

pub struct Rig {
    pub queue: WorkQueue,
    pub store: Arc<Store>,
    pub clock: ManualClock,
    pub disk: Arc<Disk>,
    options: Options,
    store_options: mqsilo::Options,
    lives: u32,
    _watch: Watch,
    root: TempDir,
}

pub fn small_files() -> mqsilo::Options {
    let small = mqsilo::Options::new().segment_bytes(SEGMENT_BYTES).queue_file_entries(100);
    small.index_slots(500).index_entries(2000)
}

impl Rig {
    pub fn new(options: Options) -> Self {
        Self::on(small_files(), options)
    }

    pub fn on(store_options: mqsilo::Options, options: Options) -> Self {
        let clock = ManualClock::new(Timestamp::from_millis(1_700_000_000_000));
        Self { clock: clock.clone(), ..Self::open(store_options.clock(clock.clone()), options.manual_clock(&clock)) }
    }

    pub fn in_real_time(options: Options) -> Self {
        Self::open(small_files(), options)
    }

    pub fn open(store_options: mqsilo::Options, options: Options) -> Self {
        let (root, disk) = (tempfile::tempdir().unwrap(), Arc::new(Disk::default()));
        let (_watch, store_options) = (seam::watch(root.path(), disk.clone()), store_options.sync_interval(None));
        let store = Arc::new(store_options.open(root.path().join("0")).unwrap());
        let queue = options.open(&store, TOPIC, GROUP).unwrap();
        Self { queue, store, clock: ManualClock::default(), disk, options, store_options, lives: 0, _watch, root }
    }

    /// Like [`crash`](Self::crash), and opens the store with other options from now on.
    pub fn crash_into(&mut self, change: impl FnOnce(mqsilo::Options) -> mqsilo::Options) {
        self.store_options = change(self.store_options.clone());
        self.crash();
    }

    /// Goes on with a copy of the files as a kill would leave them.
    pub fn crash(&mut self) {
        self.store.sync().unwrap();
        self.lives += 1;
        let next = self.root.path().join(self.lives.to_string());
        copy(self.store.path(), &next);
        self.store = Arc::new(self.store_options.open(&next).unwrap());
        self.queue = self.options.open(&self.store, TOPIC, GROUP).unwrap();
    }

    pub fn add(&self, body: &str) {
        self.store.append(Message::new(TOPIC, body)).unwrap();
    }

    pub fn after(&self, time: Duration) -> Timestamp {
        Timestamp::from_millis(self.clock.wall().as_millis() + time.as_millis() as i64)
    }

    pub fn take(&self) -> Option<Lease> {
        self.queue.tick().unwrap();
        self.queue.take_timeout(Duration::ZERO).unwrap()
    }

    /// Acknowledges every job that is ready, and returns their bodies.
    pub fn drain(&self) -> Vec<String> {
        let run = |job: Lease| job.ack().map(|()| String::from_utf8_lossy(job.body()).into_owned()).unwrap();
        self.queue.tick().unwrap();
        std::iter::from_fn(|| self.queue.take_timeout(Duration::ZERO).unwrap()).map(run).collect()
    }

    /// Ready, leased, scheduled and dead.
    pub fn counts(&self) -> [u64; 4] {
        self.queue.tick().unwrap();
        let counts = self.queue.counts().unwrap();
        [counts.ready, counts.leased, counts.scheduled, counts.dead]
    }
}

/// The store's thread can remove a file meanwhile.
pub fn copy(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().flatten().filter(|entry| entry.file_name() != "staging") {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() { copy(&entry.path(), &target) } else { drop(fs::copy(entry.path(), target)) }
    }
}
