//! Builds the parts of an open store from what recovery returns, and takes them down again.

use std::path::Path;
use std::sync::Arc;

use crate::base::error::unless_disk_full;
use crate::base::latch;
use crate::broker::refusals::Refusals;
use crate::disk::paths::Paths;
use crate::disk::{detect, inventory, lock};
use crate::maintain::checkpoint::Checkpointer;
use crate::maintain::follower::Follower;
use crate::maintain::threads::Threads;
use crate::maintain::upkeep::UpkeepLock;
use crate::read::source::Source;
use crate::recover::report::Recovery;
use crate::recover::run::recover;
use crate::state::positions::Positions;
use crate::state::view::{Current, View};
use crate::write::appending::Appending;
use crate::write::syncer::Syncer;
use crate::write::writer::Writer;
use crate::{Error, ErrorKind, Options, Result};

#[derive(Debug)]
pub(super) struct Parts {
    pub(super) paths: Paths,
    pub(super) options: Options,
    pub(super) recovery: Recovery,
    pub(super) source: Arc<Source>,
    threads: Threads,
    /// `None` if the store is read-only.
    pub(super) writing: Option<Writing>,
}

#[derive(Debug)]
pub(super) struct Writing {
    pub(super) writer: Arc<Writer>,
    pub(super) upkeep: Arc<UpkeepLock>,
    /// Last, so that it is released after the others are dropped.
    _lock: lock::WriteLock,
}

impl Writing {
    pub(super) fn clean_up(&self) -> Result<()> {
        self.upkeep.lock()?.clear_way_for_append()
    }
}

impl Parts {
    pub(super) fn open(path: &Path, options: &Options) -> Result<Self> {
        let paths = detect::paths_for_topics(path, options, options.only_topics.as_ref())?;
        if !(options.is_writable() && options.create) {
            paths.check_is_store()?;
        } else if !paths.is_store()? {
            paths.check_is_not_nested()?;
        }
        if options.is_writable() { Self::open_writable(paths, options) } else { Self::open_read_only(paths, options) }
    }

    fn open_read_only(paths: Paths, options: &Options) -> Result<Self> {
        let (view, recovered) = View::open_read_only(&paths, options)?;
        let mut parts = Self::for_reading(paths, options, view, recovered.report)?;
        if options.follow {
            let Source { current, syncer, positions, .. } = &*parts.source;
            let follower = Follower::new(&parts.paths, options, current.clone(), positions.clone(), recovered.replay)?;
            parts.threads.start_syncing(syncer.clone(), None)?;
            parts.threads.spawn("follow", |stopped| follower.run(&stopped))?;
        }
        Ok(parts)
    }

    fn open_writable(paths: Paths, options: &Options) -> Result<Self> {
        paths.check_can_be_written()?;
        inventory::check_sizes(&paths, options)?;
        let lock = lock::acquire(&paths)?;
        let recovered = recover(&paths, options)?;
        let (appender, cleanup) = recovered.resume(&paths, options)?;
        let view = View::new(&recovered, appender.log().clone(), None);
        let mut parts = Self::for_reading(paths, options, view, recovered.report)?;

        let Source { current, syncer, positions, .. } = &*parts.source;
        let appending = Appending::new(appender, recovered.replay.dispatcher);
        let refusals = Refusals::read(&parts.paths, options)?;
        let writer = Arc::new(Writer::new(appending, options, refusals, current.waiters.clone(), syncer.clone()));
        let checkpointer =
            Checkpointer::new(parts.paths.clone(), current.view(), writer.clone(), syncer.clone(), recovered.last);
        let upkeep = Arc::new(UpkeepLock::new(checkpointer, positions.clone(), cleanup, options.retention.clone())?);

        let report = &mut parts.recovery;
        report.warnings.extend(positions.warning()?);
        if unless_disk_full(upkeep.lock()?.apply_pending_cleanup())?.is_none() {
            report.warnings.push("the disk is full: the store can be read and pruned, but takes no appends".to_owned());
        }
        if let Some(cut) = upkeep.lock()?.cut.take() {
            report.cut_bytes = cut.bytes;
            report.saved = cut.saved;
        }
        report.log();
        if options.background_threads {
            parts.threads.start_syncing(syncer.clone(), options.sync_interval)?;
            parts.threads.start_chores(&writer)?;
            parts.threads.start_upkeep(upkeep.clone(), positions.clone(), options.clone())?;
        }
        parts.writing = Some(Writing { writer, upkeep, _lock: lock });
        Ok(parts)
    }

    fn for_reading(paths: Paths, options: &Options, view: View, mut recovery: Recovery) -> Result<Self> {
        let positions = Arc::new(Positions::load(&paths, &view.catalog, &mut recovery.warnings)?);
        let current = Arc::new(Current::new(view));
        let syncer = Arc::new(Syncer::new(current.clone()));
        let threads = Threads::new(current.clone());
        let source = Source {
            root: paths.root.clone(),
            is_writable: options.is_writable(),
            is_following: options.follow,
            current,
            syncer,
            positions,
        };
        Ok(Self { paths, options: options.clone(), recovery, source: Arc::new(source), threads, writing: None })
    }

    /// Closing a second time does nothing.
    pub(super) fn close(&mut self) -> Result<()> {
        self.threads.stop();
        let Source { current, syncer, positions, root, .. } = &*self.source;
        let mut outcome = Ok(());
        if let Some(writing) = self.writing.take() {
            // The log comes first: it must be durable even if the disk is too full for the rest.
            outcome = syncer.sync().and_then(|()| writing.upkeep.lock()?.close());
            outcome = outcome.and(positions.close());
        } else if current.waiters.ended().is_none() {
            outcome = latch::check(&current.view().log);
        }
        current.waiters.end(Error::in_file(ErrorKind::Closed, root, "the store is closed"));
        outcome
    }
}
