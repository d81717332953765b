//! Checkpoints: makes the queues and the index durable, and records the log offset up to which they are complete.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use consumequeue::Unsynced;
use segment::fs;

use super::prune::Holds;
use crate::catalog::ListedQueue;
use crate::catalog::view::View;
use crate::compat::Broker;
use crate::dir::checkpoint_file::Flushed;
use crate::dir::queue_table::QueueState;
use crate::dir::state_file::{self, Deletions, OlderQueues, State, StateFile};
use crate::dir::{Paths, end_notes, inventory, lock};
use crate::error::catch_damage;
use crate::groups::advances;
use crate::groups::positions::Positions;
use crate::groups::stored::StoredPositions;
use crate::recover::LastCheckpoint;
use crate::sync::{self, Waiters};
use crate::syncer::Syncer;
use crate::write::Writer;
use crate::{Error, ErrorKind, PhysicalOffset, Result};

/// The parts of a writable store on which checkpoints, pruning and the disk budget work.
#[derive(Debug)]
pub(crate) struct WritableParts {
    pub(crate) paths: Paths,
    pub(crate) view: Arc<View>,
    pub(crate) writer: Writer,
    pub(crate) syncer: Arc<Syncer>,
    pub(crate) positions: Arc<Positions>,
    pub(crate) waiters: Arc<Waiters>,
    pub(crate) broker: Arc<dyn Broker>,
}

impl WritableParts {
    pub(crate) fn holds(&self) -> Holds<'_> {
        Holds { paths: &self.paths, view: &self.view, positions: &self.positions, broker: &*self.broker }
    }
}

/// Writes checkpoints, and tracks what the next one must sync and record.
#[derive(Debug)]
pub(crate) struct Checkpointer {
    parts: Arc<WritableParts>,
    last: LastCheckpoint,
    /// A reference to the separate file that records the offset ranges of the queues that have not changed recently.
    /// The state in `last` does not list those queues.
    older: Option<OlderQueues>,
    /// True if something other than an append may have changed a queue, so the next checkpoint must record them all.
    needs_all_queues: bool,
    /// True if RocketMQ's `checkpoint` file has been written for the latest checkpoint, with the timestamps for a store
    /// that is still open rather than cleanly closed.
    has_told_rocketmq: bool,
    /// True if the disk may hold end notes, which the next checkpoint must remove. These files record where queues end
    /// when pruning finds the disk too full for a checkpoint (see `dir/end_notes.rs`).
    may_have_end_notes: bool,
    /// The list of deleted topics is stored twice: in the state file and in a backup file. This field caches the
    /// contents of the backup file, and is `None` until they are known.
    copied_deletions: Option<Deletions>,
    /// The files and directories that the next checkpoint must sync.
    unsynced: Unsynced,
}

impl Checkpointer {
    pub(super) fn new(parts: Arc<WritableParts>, last: LastCheckpoint) -> Self {
        Self {
            parts,
            last,
            older: None,
            needs_all_queues: true,
            has_told_rocketmq: false,
            may_have_end_notes: true,
            copied_deletions: None,
            unsynced: Unsynced::default(),
        }
    }

    /// Returns the state that the last checkpoint recorded, unless writing it failed.
    pub(super) fn last_state(&self) -> Option<&State> {
        self.last.state.as_ref()
    }

    /// Makes the next checkpoint record every queue, and not only those that appends have changed.
    pub(super) fn include_all_queues(&mut self) {
        self.needs_all_queues = true;
    }

    /// Makes the next checkpoint sync this directory.
    pub(super) fn include_dir(&mut self, dir: PathBuf) {
        self.unsynced.add_dir(dir);
    }

    /// Releases the lock that tells readers that recovery is still running.
    pub(super) fn end_recovery(&mut self) {
        self.last.recovery_lock = None;
    }

    pub(super) fn checkpoint(&mut self) -> Result<()> {
        self.checkpoint_without(None)
    }

    /// Writes a checkpoint that records the topic `deleted`, if given, as already deleted.
    pub(super) fn checkpoint_without(&mut self, deleted: Option<&str>) -> Result<()> {
        let had_table = !self.needs_all_queues && self.older.is_some();
        match self.record(deleted) {
            // The queue table, the file in which earlier checkpoints recorded the unchanged queues, is damaged. The
            // failed attempt has set `needs_all_queues`, so the retry records every queue from the catalog and does not
            // need the old table.
            Err(error) if error.kind() == ErrorKind::Damaged && had_table => self.record(deleted),
            other => other,
        }
    }

    /// Makes one attempt at [`checkpoint_without`](Self::checkpoint_without).
    fn record(&mut self, deleted: Option<&str>) -> Result<()> {
        self.mark_open()?;
        let log = &self.parts.view.log;
        // `snapshot` consumes the list of changed queues, so if this attempt fails, the next one must record all
        // queues. The flag is cleared again on success.
        let includes_all_queues = std::mem::replace(&mut self.needs_all_queues, true);
        let (mut state, queues) = self.snapshot(includes_all_queues)?;
        let mut older = self.older.clone().filter(|_| !includes_all_queues);
        if let Some(topic) = deleted {
            state.topics.remove(topic);
            state.deleted.insert(topic.to_owned(), state.queues_end);
            older.iter_mut().for_each(|older| _ = older.dropped.insert(topic.to_owned()));
        }

        self.parts.syncer.sync_to(state.queues_end)?;
        self.parts.view.time.save()?;
        // A transaction that advances a consumer group records the new position in the log. After this checkpoint,
        // recovery no longer reads this part of the log, so save those positions to their own file now.
        self.parts.positions.save_transacted()?;
        for (.., queue) in &queues {
            queue.write_out()?;
            queue.take_unsynced(&mut self.unsynced);
        }
        // After a failed sync the state of the disk is unknown, so the store stops all writing, even if the cause was
        // only a full disk.
        let note = |is_final: bool, cause: Error| if is_final { sync::fail_store(log, &cause) } else { cause };
        self.unsynced.sync().map_err(|cause| note(cause.is_failed_sync(), cause.into()))?;
        self.parts.view.index.sync(&state.index_files).map_err(|cause| note(cause.is_failed_sync(), cause.into()))?;

        let flushed = Flushed::while_open(state.latest);
        let end = state.queues_end.min(state.index_end);
        let is_recorded = self.last.state.as_ref() == Some(&state) && self.older == older;
        // Just after recovery, `self.last.state` lists all queues, but does not say which of them are stored in the
        // state file itself and which in the separate queue table file. If the state is unchanged, read the state file
        // to find out instead of rewriting it.
        let on_disk = if is_recorded && includes_all_queues {
            catch_damage(StateFile::read(&self.parts.paths))?
        } else {
            Ok(None)
        };
        if let Ok(Some(file)) = on_disk {
            (self.last.state, self.older) = (Some(file.state), file.older);
        } else if !is_recorded || includes_all_queues {
            self.last.state = None;
            self.has_told_rocketmq = false;
            let file = state_file::write_record(StateFile { state, older }, &self.parts.paths)?;
            (self.last.state, self.older) = (Some(file.state), file.older);
        }
        self.end_recovery();
        if let Some(state) = &self.last.state {
            state_file::refresh_deletions_copy(&self.parts.paths, state, &mut self.copied_deletions)?;
        }
        if !self.has_told_rocketmq {
            flushed.write(&self.parts.paths, end)?;
            self.has_told_rocketmq = true;
            self.last.rocketmq_time = flushed.log;
        }
        if self.may_have_end_notes {
            end_notes::remove_all(&self.parts.paths)?;
            self.may_have_end_notes = false;
        }
        self.needs_all_queues = false;
        Ok(())
    }

    /// Preserves what recovery needs from `segment` when the segment must be dropped and the disk is too full for a
    /// checkpoint. It records the end offset of each queue whose last message is in the segment, and the consumer group
    /// positions that the segment's transactions set. These notes are empty files whose names hold the data, so they
    /// need no free disk block.
    pub(super) fn note_ends_in(&mut self, segment: &Range<PhysicalOffset>) -> Result<()> {
        // A queue whose last message is in a later segment gets no note, because recovery finds its end by reading that
        // segment. So the log must be durable.
        self.parts.syncer.sync()?;
        let state = if self.last.state.is_some() { inventory::read_state(&self.parts.paths, None)?.0 } else { None };
        let recorded = |topic: &str, id| Some(state.as_ref()?.topics.get(topic)?.get(&id)?.end);
        let mut ends = Vec::new();
        for (topic, id, queue) in self.parts.view.catalog.queues() {
            let state = QueueState::of(&queue)
                .filter(|state| segment.contains(&state.last) && recorded(&topic, id) < Some(state.end));
            ends.extend(state.map(|state| (topic.to_string(), id, state)));
        }
        self.may_have_end_notes = true;
        let path = self.parts.view.log.path_of(segment.start);
        end_notes::write(&self.parts.paths, &ends, &path, segment.start)?;
        let saved = StoredPositions::read(&self.parts.paths)?.log_offset();
        if self.parts.positions.log_offset() > saved && saved < segment.end {
            advances::write_move_notes(&self.parts.paths, &path, segment.start, saved)?;
        }
        Ok(())
    }

    /// Creates the `abort` file, which marks the store as open, unless that is already done. This must be called before
    /// any change to the store's files. Fails if an earlier failure has stopped all writing.
    pub(super) fn mark_open(&mut self) -> Result<()> {
        sync::check_not_failed(&self.parts.view.log)?;
        if !self.last.is_marked_open {
            lock::mark_open(&self.parts.paths)?;
            self.last.is_marked_open = true;
        }
        Ok(())
    }

    /// Records on disk that the store was closed cleanly, by updating RocketMQ's `checkpoint` file and removing the
    /// `abort` file. This tells the next program that opens the store (mqsilo or RocketMQ) that the last checkpoint
    /// covers everything.
    pub(super) fn mark_closed(&self) -> Result<()> {
        if let Some(state) = &self.last.state {
            Flushed::once_closed(state.latest).write(&self.parts.paths, state.queues_end)?;
        }
        Ok(fs::remove_file(&self.parts.paths.abort())?)
    }

    /// Returns the state to record, and the queues to sync: all queues if `includes_all_queues`, and otherwise those
    /// that have changed since the last checkpoint. Appends are blocked only while the ends of those queues are copied.
    /// The rest of the state changes only under the lock that serializes checkpoints, pruning and topic deletions,
    /// which the caller holds.
    fn snapshot(&self, includes_all_queues: bool) -> Result<(State, Vec<ListedQueue>)> {
        let View { log, catalog, sizes, .. } = &*self.parts.view;
        let version = catalog.version();
        let mut queues = if includes_all_queues { catalog.queues() } else { Vec::new() };
        let mut ends = Vec::with_capacity(queues.len());

        let mut appending = self.parts.writer.lock()?;
        appending.observe_clock();
        let changed = appending.dispatcher_mut().take_changed();
        if !includes_all_queues {
            queues = changed;
        } else if catalog.version() != version {
            queues = catalog.queues();
        }
        ends.extend(queues.iter().map(|(.., queue)| (queue.max_offset(), queue.last_physical_offset())));
        let dispatcher = appending.dispatcher();
        let (range, latest, ordered_from) = (log.start()..log.end(), dispatcher.latest(), catalog.ordered_from());
        let (index_end, index_files) = (dispatcher.unindexed_from().unwrap_or(range.end), dispatcher.index().state());
        let is_cleanup_pending = appending.is_cleanup_pending();
        drop(appending);

        let mut state = State {
            index_end,
            ordered_from,
            checkpoint_time: latest.max(self.last.rocketmq_time),
            deleted: catalog.deletions(),
            index_files,
            ..State::new(log, *sizes, range, latest)?
        };
        state.deleted.retain(|_, before| *before > state.log_start || is_cleanup_pending);
        if let Some(last) = self.last.state.as_ref().filter(|_| !includes_all_queues) {
            state.topics = last.topics.clone();
        }
        for ((topic, id, queue), (end, last)) in queues.iter().zip(ends) {
            if let Some(last) = last {
                let first = queue.first_offset();
                state.topics.entry(topic.to_string()).or_default().insert(*id, QueueState { first, end, last });
            }
        }
        Ok((state, queues))
    }
}
