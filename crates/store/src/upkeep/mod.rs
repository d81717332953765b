//! Makes all changes to a store's files other than appends: checkpoints, cleanup after recovery, pruning, deleting a
//! topic, and closing.

pub(crate) mod checkpoint;
mod drops;
pub(crate) mod prune;
pub(crate) mod threads;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use commitlog::{CommitLog, Cut};
use consumequeue::Queue;
use segment::fs;

use self::checkpoint::{Checkpointer, WritableParts};
use self::drops::Drops;
pub(crate) use self::drops::Recording;
use self::prune::{Hold, NewestTimes};
use crate::catalog::dispatch;
use crate::catalog::view::View;
use crate::dir::sync_dirs;
use crate::error::unless_disk_full;
use crate::recover::{Cleanup, LastCheckpoint};
use crate::write::appending::Admission;
use crate::{Error, PhysicalOffset, Pruned, Recovery, Result, Retention, sync};

/// The log may exceed the retention limit `keep_bytes` by `keep_bytes / SLACK_PARTS`, or by one segment if that is
/// more, before appends wait for retention. Removing a file also takes disk time, so without this bound a writer that
/// saturates the disk would leave retention further and further behind.
const SLACK_PARTS: u64 = 4;

/// Lets one thread at a time checkpoint, prune or delete a topic.
#[derive(Debug)]
pub(crate) struct UpkeepLock {
    upkeep: Mutex<Upkeep>,
    log: CommitLog,
}

/// The state of the work that changes a store's files other than by appending.
#[derive(Debug)]
pub(crate) struct Upkeep {
    parts: Arc<WritableParts>,
    checkpointer: Checkpointer,
    cleanup: Cleanup,
    /// The retention limits from the store's options, which are applied automatically.
    retention: Retention,
    is_closed: bool,
    /// The result of cutting off the partly written data that a crash left at the end of the log. It is kept until it
    /// is moved into the recovery report.
    cut: Option<Cut>,
    /// True if pruning failed after it began to remove files. The next pruning must then run to completion even if it
    /// has no more segments to drop.
    is_half_pruned: bool,
    newest_in: NewestTimes,
    drops: Drops,
}

impl UpkeepLock {
    pub(crate) fn new(
        parts: Arc<WritableParts>,
        last: LastCheckpoint,
        mut cleanup: Cleanup,
        retention: Retention,
    ) -> Result<Self> {
        let mut checkpointer = Checkpointer::new(parts.clone(), last);
        cleanup.unsynced_dirs.drain(..).for_each(|dir| checkpointer.include_dir(dir));
        let log = parts.view.log.clone();
        let upkeep = Upkeep {
            parts,
            checkpointer,
            cleanup,
            retention,
            is_closed: false,
            cut: None,
            is_half_pruned: false,
            newest_in: NewestTimes::default(),
            drops: Drops::default(),
        };
        upkeep.update_growth_limit(log.end())?;
        Ok(Self { upkeep: Mutex::new(upkeep), log })
    }

    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Upkeep>> {
        let poisoned = |_| sync::fail_after_panic(&self.log, "a checkpoint, pruning or a deletion");
        let upkeep = self.upkeep.lock().map_err(poisoned)?;
        if upkeep.is_closed { Err(Error::closed(&upkeep.parts.paths.root)) } else { Ok(upkeep) }
    }
}

impl Upkeep {
    /// Does the work that a blocked append is waiting for: pruning, if the log has grown too far past its size limit,
    /// and the file changes that recovery or a topic deletion has left unfinished.
    pub(crate) fn clear_way_for_append(&mut self) -> Result<()> {
        if self.parts.writer.lock()?.has_outrun_retention() {
            self.apply_retention()?;
        }
        self.apply_pending_cleanup()
    }

    /// Prunes by the store's configured retention. A failure to prune is only logged, and appends are allowed to
    /// continue.
    pub(crate) fn apply_retention(&mut self) -> Result<()> {
        let end = self.parts.view.log.end();
        if let Err(cause) = self.prune(&self.retention.clone(), Recording::ByNextTick) {
            tracing::warn!(%cause, "retention failed");
        }
        self.update_growth_limit(end)
    }

    /// Tells the writer how far the log may grow before appends must wait for retention again. `end` is the end of the
    /// log at the time when retention was last applied.
    fn update_growth_limit(&self, end: PhysicalOffset) -> Result<()> {
        let Some(keep_bytes) = self.retention.keep_bytes else { return Ok(()) };
        let log = &self.parts.view.log;
        let left = keep_bytes.saturating_sub(log.bytes_in(log.start()..end)?);
        let mut appending = self.parts.writer.lock()?;
        let slack = appending.appender().fill_bytes().max(keep_bytes / SLACK_PARTS);
        appending.allow_growth(end, left.saturating_add(slack));
        Ok(())
    }

    pub(crate) fn checkpoint(&mut self) -> Result<()> {
        self.checkpointer.checkpoint()
    }

    /// Returns how many bytes of the log recovery would have to replay after a crash.
    fn checkpoint_lag(&self) -> u64 {
        let recorded = self.checkpointer.last_state().map_or(0, |state| state.queues_end.get());
        self.parts.view.log.end().get().saturating_sub(recorded)
    }

    /// Finishes opening the store: applies recovery's changes to the files, frees the last segment's unused disk space,
    /// and starts a new segment if the last one holds more than the size limits allow. On a full disk the store still
    /// opens, and `recovery` gets a warning.
    pub(crate) fn finish_opening(&mut self, recovery: &mut Recovery) -> Result<()> {
        let outcome = self.apply_pending_cleanup().and_then(|()| {
            self.parts.writer.lock()?.free_unused_space()?;
            self.parts.writer.seal_overfull_segment()
        });
        if unless_disk_full(outcome)?.is_none() {
            recovery
                .warnings
                .push("the disk is full: the store can be read and pruned, but takes no appends".to_owned());
        }
        if let Some(cut) = self.cut.take() {
            (recovery.cut_bytes, recovery.saved) = (cut.bytes, cut.saved);
        }
        Ok(())
    }

    /// Brings the files up to date with what recovery or a topic deletion has so far changed only in memory, and then
    /// unblocks appends. On a full disk this fails, and the next append calls it again.
    pub(crate) fn apply_pending_cleanup(&mut self) -> Result<()> {
        let WritableParts { writer, view, .. } = &*self.parts.clone();
        if !writer.lock()?.is_cleanup_pending() {
            return Ok(());
        }
        self.checkpointer.mark_open()?;
        let cut = writer.lock()?.cut_tail()?;
        self.cut.get_or_insert(cut);
        writer.lock()?.dispatcher_mut().catch_up_index(&view.log)?;
        view.index_lags.store(false, Ordering::Release);
        while let Some(queue) = self.cleanup.untrimmed.last() {
            queue.trim_files()?;
            self.cleanup.untrimmed.pop();
        }
        self.checkpointer.include_all_queues();
        self.checkpointer.checkpoint()?;
        self.remove_deleted()?;
        writer.lock()?.admit(Admission::All);
        Ok(())
    }

    /// Durably deletes a topic, also from a broker's records, and returns whether it existed.
    pub(crate) fn delete_topic(&mut self, topic: &str) -> Result<bool> {
        let parts = self.parts.clone();
        parts.broker.delete_topic(&parts.paths, topic, &mut || self.delete_messages(topic))
    }

    /// Deletes a topic's queues, and the consumer groups' positions in them. Returns false if the topic has no
    /// messages.
    fn delete_messages(&mut self, topic: &str) -> Result<bool> {
        self.apply_pending_cleanup()?;
        let view = self.parts.view.clone();
        if !view.catalog.has_messages(topic) {
            return Ok(false);
        }
        self.parts.writer.lock()?.admit(Admission::AllExceptTopic(topic.into()));
        let outcome = self.record_and_remove(topic);
        // After a failure the deletion may be only partly on the disk, so all appends must wait until
        // `apply_pending_cleanup` has made the files match the in-memory catalog of topics and queues.
        self.parts.writer.lock()?.admit(if outcome.is_ok() { Admission::All } else { Admission::AfterCleanup });
        outcome.map(|()| true)
    }

    /// Records the deletion of `topic` in a checkpoint, and then removes the topic from memory and from the disk.
    /// Nothing is removed until that checkpoint is durable. The caller must have blocked appends to the topic.
    fn record_and_remove(&mut self, topic: &str) -> Result<()> {
        let checkpointed = self.checkpointer.checkpoint_without(Some(topic));
        // A checkpoint can fail after it has recorded the deletion. The topic must then disappear now, and not only
        // after the next crash.
        let state = self.checkpointer.last_state();
        let recorded = state.filter(|it| it.deleted.get(topic) == Some(&it.queues_end)).map(|it| it.queues_end);
        let Some(before) = recorded.filter(|&before| before > self.parts.view.catalog.deleted_before(topic)) else {
            return checkpointed;
        };
        let queues = self.parts.view.catalog.queues_of(topic, None);
        let mut appending = self.parts.writer.lock()?;
        // Lock the table of consumer group positions before the topic is removed from the in-memory list of topics.
        // Otherwise a new reader could apply the old positions to a later topic with the same name.
        let mut table = self.parts.positions.table();
        appending.dispatcher_mut().delete_topic(topic, before);
        table.remove_topic(topic);
        drop((table, appending));
        // Discard the queue entries that are buffered in memory, so that the background thread that writes them to
        // files cannot recreate the topic's directory.
        queues.iter().for_each(|(_, queue)| queue.restart_at(0.into()));
        self.cleanup.unremoved.push(topic.to_owned());
        tracing::info!(topic, "deleted a topic");
        checkpointed.and_then(|()| self.remove_deleted())
    }

    /// Durably removes the queue directories of deleted topics, and saves the groups' positions. A checkpoint must
    /// already have recorded the deletions, or recovery would rebuild the queues from the log.
    fn remove_deleted(&mut self) -> Result<()> {
        let WritableParts { paths, view, .. } = &*self.parts;
        for topic in &self.cleanup.unremoved {
            if !dispatch::is_directory_taken(paths, &view.catalog, topic)? {
                fs::remove_dir_all(&paths.queues().join(topic))?;
            }
        }
        // If a power cut brought the files back, they could be taken for those of a new topic of the same name, or
        // outlive the record of the deletion.
        sync_dirs(self.cleanup.unremoved.first().map(|_| paths.queues()))?;
        self.cleanup.unremoved.clear();
        self.parts.positions.save()
    }

    /// Records a jump of the wall clock (as when the system time is set), if one has occurred, so that it does not
    /// change the ages of messages. This must also run while nothing is appended: after a crash, an unrecorded jump
    /// would be mistaken for time that passed while the store was down.
    pub(crate) fn observe_clock(&self) -> Result<()> {
        if self.parts.view.time.has_stepped() {
            self.parts.writer.lock()?.observe_clock();
        }
        Ok(())
    }

    /// Drops the files that `retention` does not keep, and reports them.
    pub(crate) fn prune(&mut self, retention: &Retention, recording: Recording) -> Result<Pruned> {
        self.observe_clock()?;
        let holds = self.parts.holds();
        let view = holds.view;
        let (start, hold) = prune::new_start(holds, retention, &mut self.newest_in)?;
        if hold.is_some() {
            let unheld = retention.clone().drop_unread(true);
            view.catalog.set_wanted_start(prune::new_start(holds, &unheld, &mut self.newest_in)?.0);
        }
        if start == view.log.start() && !self.is_half_pruned {
            prune::list_expired(view, start, hold)
        } else {
            self.drop_before(start, hold, recording)
        }
    }

    /// Drops the segments before `start`, and the queue and index files that point only into them. `hold` names the
    /// group or broker that keeps later segments from being dropped, and is only copied into the report.
    pub(crate) fn drop_before(
        &mut self,
        start: PhysicalOffset,
        hold: Option<Hold>,
        recording: Recording,
    ) -> Result<Pruned> {
        let view = self.parts.view.clone();
        prune::pin_unread(&view, &self.parts.positions, start)?;
        // Save the positions first. Otherwise a crash could move a group back to messages that were dropped because it
        // had read them.
        unless_disk_full(self.parts.positions.save())?;
        // Recovery must not need the segments that are dropped, so checkpoint unless the last checkpoint ensures that. If
        // the disk is too full, the loop below removes the oldest segments one at a time until a checkpoint succeeds.
        let is_recorded =
            self.can_drop_without_checkpoint(start)? || unless_disk_full(self.checkpointer.checkpoint())?.is_some();
        if !is_recorded {
            // Without a checkpoint, recovery learns a queue's end offset either from the queue's last message in the
            // log, or from a note file that the loop below writes before it drops that message. Block appends until a
            // checkpoint succeeds: a queue that got a new, unsynced message would get no note, and a crash could then
            // lose both that message and the end offset.
            self.parts.writer.lock()?.admit(Admission::AfterCleanup);
        }
        let pruned = prune::list_expired(&view, start, hold)?;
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
            if queue.first_offset() != first {
                self.checkpointer.include_all_queues();
            }
            outcome?;
        }
        view.index.remove_expired(start)?;

        if !(self.drops.note_removal(recording) && is_recorded) {
            self.record_drops()?;
        }
        self.drops.note_finished();
        self.is_half_pruned = false;
        tracing::info!(files = pruned.files.len(), bytes = pruned.bytes, log_start = %start, "dropped old files");
        Ok(pruned)
    }

    /// Takes a checkpoint if segments have been deleted since this function last took one. If the disk is full, it
    /// returns `Ok` without a checkpoint. After a full disk or an error, the next call tries again.
    fn record_drops(&mut self) -> Result<()> {
        if self.drops.is_unrecorded()
            && unless_disk_full(self.apply_pending_cleanup().and_then(|()| self.checkpointer.checkpoint()))?.is_some()
        {
            self.parts.view.catalog.forget_deletions(self.parts.view.log.start());
            self.drops.note_recorded();
        }
        Ok(())
    }

    /// Returns true if the last checkpoint has made durable all that must outlive the segments before `start`. That is
    /// the usual case under a fast writer, whose appends a further checkpoint would slow down.
    fn can_drop_without_checkpoint(&mut self, start: PhysicalOffset) -> Result<bool> {
        let is_covered = self.checkpointer.last_state().is_some_and(|it| it.queues_end.min(it.index_end) > start);
        if !is_covered || self.is_half_pruned || self.parts.writer.lock()?.is_cleanup_pending() {
            return Ok(false);
        }
        self.checkpointer.mark_open()?;
        let View { catalog, sizes, .. } = &*self.parts.view;
        let file_entries = u64::from(sizes.queue_file_entries);
        let has_several_files = |queue: &Queue| queue.max_offset().get() > queue.first_offset().get() + file_entries;
        for (.., queue) in catalog.queues().into_iter().filter(|(.., queue)| has_several_files(queue)) {
            // If a queue's first remaining entry begins a file, that file may not be durable yet. Once the earlier files
            // are gone, a power cut could then leave no file that shows a broker where the queue's numbering stands.
            let first = queue.min_offset(start)?;
            if first > queue.first_offset() && first.get().is_multiple_of(file_entries) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn remove_segments(&mut self, before: PhysicalOffset) -> Result<()> {
        let WritableParts { view, paths, .. } = &*self.parts;
        // A failure can occur after a file is removed but before the directory is synced, so have the next checkpoint
        // sync the directory.
        Ok(view.log.remove_before(before).inspect_err(|_| self.checkpointer.include_dir(paths.log()))?)
    }

    /// Makes all later checkpoints, prunings and topic deletions fail as closed. If `is_synced` says that the log is
    /// durable, this first records a clean close, so that the next opening has nothing to recover.
    pub(crate) fn close(&mut self, is_synced: bool) -> Result<()> {
        self.is_closed = true;
        let outcome = if is_synced { self.record_clean_close() } else { Ok(()) };
        self.checkpointer.end_recovery();
        outcome
    }

    fn record_clean_close(&mut self) -> Result<()> {
        self.apply_pending_cleanup()?;
        self.checkpointer.checkpoint()?;
        // The next opening detects a broker's writes by a time in RocketMQ's `checkpoint` file that is later than
        // `checkpoint_time`. If the clock was set back, the checkpoint above has lowered the time in that file, but has
        // kept the file's previous, higher time as `checkpoint_time`. A broker's writes before that higher time would
        // go unnoticed, so take a second checkpoint, which lowers `checkpoint_time` too.
        if self.checkpointer.last_state().is_some_and(|state| state.checkpoint_time > state.latest) {
            self.checkpointer.checkpoint()?;
        }
        self.parts.positions.save_for_broker()?;
        self.parts.view.time.note_closing();
        self.checkpointer.mark_closed()
    }
}
