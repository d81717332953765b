//! Builds the parts of an open store from what recovery returns, and shuts them down again.

use std::path::Path;
use std::sync::{Arc, Mutex};

use super::local::{Local, ReadOnly};
use crate::budget::reserve::DiskReserve;
use crate::budget::{DiskBudget, TOO_FULL_TO_RESIZE, sizes};
use crate::catalog::view::{Current, View};
use crate::change::Handle;
use crate::compat::Broker;
use crate::compat::delay_levels::DelayLevels;
use crate::dir::lock::{self, WriteLock};
use crate::dir::state_file::Sizes;
use crate::dir::{Paths, inventory};
use crate::error::unless_disk_full;
use crate::groups::positions::Positions;
use crate::groups::stored::refresh_copy;
use crate::read::follower::Follower;
use crate::recover::report::Recovery;
use crate::recover::{Recovered, open_read_only_view, recover};
use crate::sync::{IgnorePoison, check_not_failed};
use crate::syncer::Syncer;
use crate::upkeep::UpkeepLock;
use crate::upkeep::checkpoint::WritableParts;
use crate::upkeep::prune::Holds;
use crate::upkeep::threads::Threads;
use crate::write::Writer;
use crate::write::appending::Appending;
use crate::{Error, ErrorKind, Options, Result, Retention};

/// A message store in one directory. Share it between threads by reference or in an `Arc`.
///
/// Dropping it [closes](Self::close) it, and only logs a failure.
#[derive(Debug)]
pub struct Store {
    pub(crate) paths: Paths,
    pub(crate) options: Options,
    pub(crate) handle: Arc<Handle>,
    pub(crate) positions: Arc<Positions>,
    broker: Arc<dyn Broker>,
    pub(super) recovery: Recovery,
    /// Carries out changes on the store's files. `None` if the store is read-only.
    pub(super) local: Option<Arc<Local>>,
    /// `None` once the store is closed.
    running: Mutex<Option<Running>>,
}

/// What a store holds until it is closed.
#[derive(Debug)]
struct Running {
    threads: Threads,
    /// Declared last, so that the lock is released only after the threads have ended.
    _lock: Option<WriteLock>,
}

impl Store {
    pub(crate) fn open_with(path: &Path, options: &Options, broker: Arc<dyn Broker>) -> Result<Self> {
        let paths = broker.inspect(path, options, options.only_topics.as_ref())?;
        if !(options.is_writable() && options.create) {
            paths.check_is_store()?;
        } else if !paths.is_store()? {
            paths.check_is_not_nested()?;
            paths.check_is_not_cluster_settings(options)?;
        }
        if options.is_writable() {
            Self::open_writer(paths, options, broker)
        } else {
            Self::open_reader(paths, options, broker)
        }
    }

    fn open_reader(paths: Paths, options: &Options, broker: Arc<dyn Broker>) -> Result<Self> {
        let (view, recovered) = open_read_only_view(&paths, options, &*broker)?;
        let Recovered { report, positions, advances, replay, .. } = recovered;

        let current = Arc::new(Current::new(view));
        let syncer = Arc::new(Syncer::new(current.clone()));
        let positions = Arc::new(Positions::new(&paths, current.clone(), positions, &advances));
        let mut threads = Threads::new(current.clone());
        if options.follow {
            let follower =
                Follower::new(&paths, options, broker.clone(), current.clone(), positions.clone(), replay, advances)?;
            threads.start_syncing(syncer.clone(), None)?;
            threads.spawn("follow", |stopped| follower.run(&stopped))?;
        }
        let root = paths.root.clone();
        let destination = Arc::new(ReadOnly { root: root.clone(), current: current.clone() });
        let handle =
            Arc::new(Handle { root, is_writable: false, is_following: options.follow, current, syncer, destination });
        let running = Mutex::new(Some(Running { threads, _lock: None }));
        Ok(Self { paths, options: options.clone(), handle, positions, broker, recovery: report, local: None, running })
    }

    fn open_writer(paths: Paths, options: &Options, broker: Arc<dyn Broker>) -> Result<Self> {
        paths.check_can_be_written(options)?;
        let mut options = sizes::fitted(&paths, options)?;
        if options.is_member {
            (options.retention, options.budget) = (Retention::new(), None);
        }
        inventory::check_sizes(&paths, &options)?;
        let lock = lock::acquire(&paths)?;
        let mut store = Self::recover_writer(paths, options, broker)?;
        let first_start = store.view().log.start();
        if let Some(sizes) = sizes::smaller_sizes(store.view().sizes, &store.view().catalog, &store.options) {
            store = store.reopen_with_sizes(sizes)?;
        }
        let local = store.local()?.clone();
        if let Some(budget) = &local.budget {
            store.recovery.warnings.extend(budget.enter(&mut *local.upkeep.lock()?, first_start));
        }
        if !store.options.is_new_snapshot {
            store.recovery.log();
        }
        let mut threads = Threads::new(store.handle.current.clone());
        if store.options.background_threads {
            threads.start_syncing(store.handle.syncer.clone(), store.options.sync_interval)?;
            threads.start_chores(&local.parts.writer)?;
            threads.start_upkeep(
                local.upkeep.clone(),
                store.positions.clone(),
                store.options.clone(),
                move |upkeep| {
                    if let Some(budget) = &local.budget {
                        budget.make_awaited_room(upkeep);
                    }
                },
            )?;
        }
        store.running = Mutex::new(Some(Running { threads, _lock: Some(lock) }));
        Ok(store)
    }

    /// Recovers the store for writing. The caller holds the store's lock, and starts the threads afterwards.
    fn recover_writer(paths: Paths, options: Options, broker: Arc<dyn Broker>) -> Result<Self> {
        sizes::resume_resize(&paths)?;

        let mut recovered = recover(&paths, &options, &*broker)?;

        if !recovered.positions.is_from_copy {
            unless_disk_full(refresh_copy(&paths))?;
        }
        let (mut appender, cleanup) = recovered.resume(&paths, &options)?;
        appender.seal_early(sizes::fill_bytes_for(recovered.sizes, recovered.replay.dispatcher().catalog(), &options));
        let current = Arc::new(Current::new(recovered.view(&paths, &options, appender.log().clone(), None)?));
        let Recovered { report: mut recovery, positions, advances, replay, last, .. } = recovered;

        let view = current.view();
        let syncer = Arc::new(Syncer::new(current.clone()));
        let positions = Arc::new(Positions::new(&paths, current.clone(), positions, &advances));
        let delays = DelayLevels::read(options.delay_levels.as_deref(), &view.catalog, &view.log)?;
        let appending = Appending::new(appender, replay.into_dispatcher(), view.time.clone(), delays);
        let refusals = broker.refusals(&paths, &options)?;
        let parts = Arc::new(WritableParts {
            writer: Writer::new(appending, &options, refusals, &paths, &current, positions.clone(), syncer.clone()),
            paths: paths.clone(),
            view,
            syncer: syncer.clone(),
            positions: positions.clone(),
            waiters: current.waiters.clone(),
            broker: broker.clone(),
        });
        let upkeep = Arc::new(UpkeepLock::new(parts.clone(), last, cleanup, options.retention.clone())?);
        recovery.warnings.extend(positions.warning()?);
        upkeep.lock()?.finish_opening(&mut recovery)?;

        let budget = options.budget.map(|budget| DiskBudget::new(budget, parts.clone()));
        let local = Arc::new(Local { reserve: DiskReserve::new(parts.clone()), parts, upkeep, budget });
        let (root, destination) = (paths.root.clone(), local.clone());
        let handle = Arc::new(Handle { root, is_writable: true, is_following: false, current, syncer, destination });
        Ok(Self { paths, options, handle, positions, broker, recovery, local: Some(local), running: Mutex::default() })
    }

    /// Closes a store that has just been recovered, and recovers it again after reducing the size of each queue file
    /// and index file to `sizes`. If the disk is too full for that, the old sizes stay and a warning is recorded.
    fn reopen_with_sizes(self, sizes: Sizes) -> Result<Self> {
        let local = self.local()?;
        if let Some(budget) = &local.budget {
            // Delete the segments that exceed the disk budget before resizing the queue and index files. An error is
            // ignored, because it only costs time: the last step of opening the store applies the budget again, and
            // reports the error if it recurs.
            drop(budget.drop_excess(&mut *local.upkeep.lock()?));
        }
        let is_closed = unless_disk_full(local.close())?.is_some();
        let (paths, options, broker) = (self.paths.clone(), self.options.clone(), self.broker.clone());
        let mut recovery = self.recovery.clone();
        drop(self);
        let is_resized = is_closed && unless_disk_full(sizes::resize(&paths, sizes))?.is_some();
        if is_resized {
            let Sizes { queue_file_entries, index, .. } = sizes;
            let (index_slots, index_entries) = (index.slots(), index.entries());
            tracing::info!(queue_file_entries, index_slots, index_entries, "made the files smaller for the budget");
        } else {
            recovery.warnings.push(TOO_FULL_TO_RESIZE.to_owned());
        }
        let mut store = Self::recover_writer(paths, options, broker)?;
        if let (Some(budget), false) = (&store.local()?.budget, is_resized) {
            budget.note_failed_resize();
        }
        for warning in &store.recovery.warnings {
            if !recovery.warnings.contains(warning) {
                recovery.warnings.push(warning.clone());
            }
        }
        store.recovery = recovery;
        Ok(store)
    }

    /// Returns another handle to this store, whose changes go to `destination`. Closing that handle does nothing.
    #[cfg(feature = "replica")]
    pub(crate) fn redirected(&self, destination: Arc<dyn crate::change::Destination>) -> Self {
        Self {
            paths: self.paths.clone(),
            options: self.options.clone(),
            handle: Arc::new(Handle { destination, ..Handle::clone(&self.handle) }),
            positions: self.positions.clone(),
            broker: self.broker.clone(),
            recovery: self.recovery.clone(),
            local: self.local.clone(),
            running: Mutex::default(),
        }
    }

    /// Like [`close`](Self::close), for a store that is shared, as in an `Arc`. Every write from then on, on any
    /// thread, gets [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Errors
    /// As for [`close`](Self::close). A second call only waits for the first, and returns `Ok`.
    pub fn shutdown(&self) -> Result<()> {
        let mut slot = self.running.lock().ignore_poison();
        let Some(mut running) = slot.take() else { return Ok(()) };
        running.threads.stop();
        let current = &self.handle.current;
        let outcome = match &self.local {
            Some(local) => local.close(),
            None if current.waiters.ended().is_none() => check_not_failed(&current.view().log),
            None => Ok(()),
        };
        current.waiters.end(Error::closed(self.path()));
        outcome
    }
}

impl Store {
    #[inline]
    pub(crate) fn view(&self) -> Arc<View> {
        self.handle.current.view()
    }

    pub(crate) fn view_of_all_topics(&self) -> Result<Arc<View>> {
        if self.options.only_topics.is_some() {
            let cause = "this needs every topic, and the store was opened with only some";
            return Err(Error::in_file(ErrorKind::InvalidInput, self.path(), cause));
        }
        Ok(self.view())
    }

    pub(crate) fn local(&self) -> Result<&Arc<Local>> {
        self.local.as_ref().ok_or_else(|| Error::read_only(self.path()))
    }

    pub(crate) fn holds<'a>(&'a self, view: &'a View) -> Holds<'a> {
        Holds { paths: &self.paths, view, positions: &self.positions, broker: &*self.broker }
    }

    /// Returns a function that checks whether the disk budget has room for appends. It returns `Some(Ok(()))` if so,
    /// `None` while the budget is used up, and `Some(Err(_))` once the store is closed or has failed.
    pub(super) fn room_check(&self) -> impl Fn() -> Option<Result<()>> + use<> {
        let (handle, local) = (self.handle.clone(), self.local.clone());
        move || match handle.destination.ended().or_else(|| handle.current.ended()) {
            Some(error) => Some(Err(error)),
            None if handle.destination.is_over_budget() => None,
            None => (!local.iter().flat_map(|local| &local.budget).any(DiskBudget::is_used_up)).then_some(Ok(())),
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Err(cause) = self.shutdown() {
            tracing::error!(%cause, "the store was not closed cleanly");
        }
    }
}
