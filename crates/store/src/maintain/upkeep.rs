//! The changes to a store's files other than appends: cleanup after recovery, pruning, deleting a topic, closing.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use commitlog::{CommitLog, Cut};
use segment::fs;

use super::checkpoint::Checkpointer;
use super::retention::{self, Pruned};
use crate::base::error::unless_disk_full;
use crate::base::latch;
use crate::broker::config::TOPICS;
use crate::broker::topics::BrokerTopics;
use crate::recover::recovered::Cleanup;
use crate::state::positions::Positions;
use crate::{ErrorKind, PhysicalOffset, Result, Retention, Timestamp};

/// How far appends may run ahead of a limit on size: this many segments, and at least this many bytes. Freeing a file
/// is work for the disk too, so a writer that keeps the disk busy would otherwise leave retention ever further behind.
const SLACK_SEGMENTS: u64 = 4;
const MIN_SLACK_BYTES: u64 = 256 << 20;

/// Lets one thread at a time checkpoint, prune or delete.
#[derive(Debug)]
pub(crate) struct UpkeepLock {
    upkeep: Mutex<Upkeep>,
    log: CommitLog,
}

#[derive(Debug)]
pub(crate) struct Upkeep {
    pub(crate) checkpointer: Checkpointer,
    positions: Arc<Positions>,
    cleanup: Cleanup,
    /// What the store applies by itself.
    retention: Retention,
    /// What cutting the log's tail did, until recovery has reported it.
    pub(crate) cut: Option<Cut>,
    /// Pruning failed after it began to remove files, so the next must run even if no more segments go.
    is_half_pruned: bool,
    /// The newest store timestamp in each segment that retention had to scan.
    newest_in: BTreeMap<PhysicalOffset, Timestamp>,
}

impl UpkeepLock {
    pub(crate) fn new(
        mut checkpointer: Checkpointer,
        positions: Arc<Positions>,
        mut cleanup: Cleanup,
        retention: Retention,
    ) -> Result<Self> {
        cleanup.unsynced_dirs.drain(..).for_each(|dir| checkpointer.unsynced.add_dir(dir));
        let log = checkpointer.view.log.clone();
        let upkeep = Upkeep {
            checkpointer,
            positions,
            cleanup,
            retention,
            cut: None,
            is_half_pruned: false,
            newest_in: BTreeMap::new(),
        };
        upkeep.let_appends_pass(log.end())?;
        Ok(Self { upkeep: Mutex::new(upkeep), log })
    }

    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Upkeep>> {
        self.upkeep.lock().map_err(|_| latch::fail_after_panic(&self.log, "a checkpoint, pruning or a deletion"))
    }
}

impl Upkeep {
    /// Does whatever an append has to wait for.
    pub(crate) fn clear_way_for_append(&mut self) -> Result<()> {
        if self.checkpointer.writer.lock()?.has_outrun_retention() {
            self.apply_retention()?;
        }
        self.apply_pending_cleanup()
    }

    /// Prunes by the store's own limits, and says whether that dropped anything. If it cannot, appends go on.
    pub(crate) fn apply_retention(&mut self) -> Result<bool> {
        let end = self.checkpointer.view.log.end();
        let pruned =
            self.prune(&self.retention.clone()).inspect_err(|cause| tracing::warn!(%cause, "retention failed"));
        self.let_appends_pass(end)?;
        Ok(pruned.is_ok_and(|pruned| !pruned.files.is_empty()))
    }

    /// Retention has done what it can for a log that ends at `end`.
    fn let_appends_pass(&self, end: PhysicalOffset) -> Result<()> {
        let Some(keep_bytes) = self.retention.keep_bytes else { return Ok(()) };
        let log = &self.checkpointer.view.log;
        let slack = (SLACK_SEGMENTS * log.segment_bytes()).max(MIN_SLACK_BYTES);
        let full_at = log.start().get().saturating_add(keep_bytes).max(end.get());
        self.checkpointer.writer.lock()?.prune_at = full_at.saturating_add(slack).into();
        Ok(())
    }

    /// Makes the disk agree with what recovery or a deletion has decided. On a full disk it fails, and is tried again
    /// before the next append.
    pub(crate) fn apply_pending_cleanup(&mut self) -> Result<()> {
        let writer = self.checkpointer.writer.clone();
        if !writer.lock()?.is_cleanup_pending {
            return Ok(());
        }
        self.checkpointer.mark_open()?;
        let view = &self.checkpointer.view;
        let cut = writer.lock()?.appender.cut_tail()?;
        self.cut.get_or_insert(cut);
        writer.lock()?.dispatcher.store_wide.catch_up_index(&view.log)?;
        view.index_lags.store(false, Ordering::Release);
        while let Some(queue) = self.cleanup.untrimmed.last() {
            queue.trim_files()?;
            self.cleanup.untrimmed.pop();
        }
        self.checkpointer.needs_all_queues = true;
        self.checkpointer.checkpoint()?;
        self.remove_deleted()?;
        writer.lock()?.is_cleanup_pending = false;
        Ok(())
    }

    /// A broker would go on serving a topic that its `topics.json` names, so it is taken out there too.
    pub(crate) fn delete_topic(&mut self, topic: &str) -> Result<bool> {
        let config = self.checkpointer.paths.config();
        let mut topics = match BrokerTopics::read(&config) {
            Err(error) if error.kind() == ErrorKind::Damaged => None,
            other => other?,
        };
        let had_messages = self.delete_messages(topic)?;
        let Some(mut topics) = topics.take_if(|topics| topics.remove(topic)) else { return Ok(had_messages) };
        fs::replace(&config.join(TOPICS), &self.checkpointer.paths.staging(), &topics.next_version())?;
        Ok(true)
    }

    fn delete_messages(&mut self, topic: &str) -> Result<bool> {
        self.apply_pending_cleanup()?;
        let view = self.checkpointer.view.clone();
        if !view.catalog.has_messages(topic) {
            return Ok(false);
        }
        let writer = self.checkpointer.writer.clone();
        writer.lock()?.deleting = Some(topic.into());
        let outcome = self.record_and_remove(topic);
        let mut appending = writer.lock()?;
        appending.deleting = None;
        // The disk may hold half of the deletion, so now all appends wait until it agrees with the catalog.
        appending.is_cleanup_pending |= outcome.is_err();
        outcome.map(|()| true)
    }

    /// Appends to the topic wait meanwhile. Nothing else changes until the deletion is durable.
    fn record_and_remove(&mut self, topic: &str) -> Result<()> {
        let before = self.checkpointer.checkpoint_without(Some(topic))?;
        let queues = self.checkpointer.view.catalog.queues_of(topic, None);
        let mut appending = self.checkpointer.writer.lock()?;
        self.positions.remove_topic(topic, || appending.dispatcher.delete_topic(topic, before));
        drop(appending);
        // A write-out that is still to come must find nothing to bring the directory back with.
        queues.iter().for_each(|(_, queue)| queue.restart_at(0.into()));
        self.cleanup.unremoved.push(topic.to_owned());
        tracing::info!(topic, "deleted a topic");
        self.remove_deleted()
    }

    /// A deletion must be recorded before its files go, or recovery would bring them back.
    fn remove_deleted(&mut self) -> Result<()> {
        while let Some(topic) = self.cleanup.unremoved.last() {
            fs::remove_dir_all(&self.checkpointer.paths.queues().join(topic))?;
            self.cleanup.unremoved.pop();
        }
        self.positions.save()
    }

    pub(crate) fn prune(&mut self, retention: &Retention) -> Result<Pruned> {
        let view = self.checkpointer.view.clone();
        let (start, hold) =
            retention::new_start(&self.checkpointer.paths, &view, &self.positions, retention, &mut self.newest_in)?;
        if start == view.log.start() && !self.is_half_pruned {
            return retention::list_expired(&view, start, hold);
        }
        // Recovery must not need what goes. If the disk is too full to record that, the oldest segments make room.
        let is_recorded = unless_disk_full(self.checkpointer.checkpoint())?.is_some();
        if !is_recorded {
            // The next append waits for a checkpoint, so that what recovery will need is not pruned too.
            self.checkpointer.writer.lock()?.is_cleanup_pending = true;
        }
        let pruned = retention::list_expired(&view, start, hold)?;
        self.is_half_pruned = true;
        for segment in view.log.segments().into_iter().filter(|segment| !is_recorded && segment.end <= start) {
            self.checkpointer.note_ends_in(&segment)?;
            self.remove_segments(segment.end)?;
            if unless_disk_full(self.checkpointer.checkpoint())?.is_some() {
                break;
            }
        }
        self.remove_segments(start)?;
        for (.., queue) in view.catalog.queues() {
            let first = queue.first_offset();
            let outcome = queue.remove_expired(start);
            self.checkpointer.needs_all_queues |= queue.first_offset() != first;
            outcome?;
        }
        view.index.remove_expired(start)?;
        self.newest_in.retain(|&segment, _| segment >= start);
        if unless_disk_full(self.apply_pending_cleanup().and_then(|()| self.checkpointer.checkpoint()))?.is_some() {
            view.catalog.forget_deletions(start);
        }
        self.is_half_pruned = false;
        tracing::info!(files = pruned.files.len(), bytes = pruned.bytes, log_start = %start, "dropped old files");
        Ok(pruned)
    }

    fn remove_segments(&mut self, before: PhysicalOffset) -> Result<()> {
        let Checkpointer { view, unsynced, paths, .. } = &mut self.checkpointer;
        // A failure can come between a removal and its sync, which the next checkpoint then makes up for.
        Ok(view.log.remove_before(before).inspect_err(|_| unsynced.add_dir(paths.log()))?)
    }

    /// Leaves the store with nothing to recover.
    pub(crate) fn close(&mut self) -> Result<()> {
        self.apply_pending_cleanup()?;
        self.checkpointer.checkpoint()?;
        self.positions.save_for_broker()?;
        self.checkpointer.mark_closed()
    }
}
