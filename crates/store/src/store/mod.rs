//! The public methods of [`Store`]. Each delegates to one of the store's components.

pub(crate) mod lifecycle;
pub(crate) mod local;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use self::local::Local;
use crate::catalog::entries;
use crate::change::{Change, Durability, Write, WriteKind};
use crate::clock::Clock;
use crate::dir::layout::Use;
use crate::read::{scan, stats};
use crate::sync::IgnorePoison;
use crate::upkeep::prune;
use crate::{
    Find, FindMany, Group, Message, PhysicalOffset, Pruned, QueueOffset, QueueStats, Reader, Receipt, Recovery, Result,
    Retention, Scan, Stats, Store, StoredMessage, Timestamp, Transaction, snapshot,
};

/// Opening and closing.
impl Store {
    /// Returns the store's directory as an absolute path.
    pub fn path(&self) -> &Path {
        &self.paths.root
    }

    /// Returns the clock that the store uses.
    pub fn clock(&self) -> &Clock {
        &self.options.clock
    }

    /// Returns the report of what recovery found and did when the store was opened.
    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    /// Syncs all data, stops the store's threads and releases its lock. Open readers can still read the stored
    /// messages. Readers that wait for more get a [`Closed`](crate::ErrorKind::Closed) error.
    ///
    /// # Errors
    /// Fails if a write or a sync has failed, now or earlier, or if one of the store's threads has panicked. The lock
    /// is released in any case, and the store is recovered when it is next opened.
    pub fn close(self) -> Result<()> {
        self.shutdown()
    }
}

/// Writing.
impl Store {
    /// Appends a message. When this call returns, the message can be read by queue and by key, and it survives the
    /// process being killed. Its store timestamp comes from the clock, unless [`Message::stored_at`] sets one.
    ///
    /// # Errors
    /// Fails if the message is invalid or too large, the disk is full, or the store is read-only or has failed. Fails
    /// with [`Unsupported`](crate::ErrorKind::Unsupported) if the store belongs to a replica set that a RocketMQ
    /// controller manages or the topic is compacted, and with [`OverBudget`](crate::ErrorKind::OverBudget) if the disk
    /// budget is used up. A rejected message takes no offset and leaves nothing in the store.
    #[inline]
    pub fn append(&self, message: Message<'_>) -> Result<Receipt> {
        self.handle.append(&message, Durability::Later)
    }

    /// Appends messages contiguously to the log, so that the messages of each queue get consecutive offsets. Readers
    /// see all of them at once, and a crash keeps all or none. A message that repeats a [dedup id](Message::dedup_id)
    /// is not stored.
    ///
    /// # Errors
    /// As for [`append`](Self::append), or if the messages do not fit in one segment together. No message is then
    /// stored.
    pub fn append_batch(&self, messages: &[Message<'_>]) -> Result<Vec<Receipt>> {
        let write = Write::of(WriteKind::Batch, messages);
        Ok(self.handle.apply(Change::Write(&write), Durability::Later)?.receipts.into_vec())
    }

    /// Begins a transaction: an atomic batch of appends that can also change consumer groups' positions, and can be
    /// made to depend on conditions such as a queue's next offset.
    pub fn transaction(&self) -> Transaction<'_> {
        Transaction::new(&self.handle)
    }

    /// Waits until the store has room in its [disk budget](crate::Options::disk_budget) again, so that an append that
    /// was rejected as [`OverBudget`](crate::ErrorKind::OverBudget) is worth retrying. Returns false if `timeout`
    /// passes first. The store checks for free space four times a second.
    ///
    /// # Errors
    /// Fails if the store is closed or has failed.
    pub fn wait_for_room(&self, timeout: Duration) -> Result<bool> {
        let room = self.handle.current.waiters.room.wait_for(timeout, self.room_check());
        room.transpose().map(|room| room.is_some())
    }

    /// Like [`wait_for_room`](Self::wait_for_room), but asynchronous and without a timeout. It works on any executor.
    ///
    /// # Errors
    /// Fails if the store is closed or has failed.
    pub fn wait_for_room_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (signal, has_room) = (self.handle.current.waiters.room.clone(), self.room_check());
        async move { signal.wait(has_room).await }
    }

    /// Makes every message appended so far survive a power cut. Threads that wait at the same time share one sync.
    ///
    /// # Errors
    /// Fails if this sync or an earlier one has failed. The store then accepts no more writes until it is reopened.
    ///
    /// Also fails if a file cannot be opened, for example because the process has run out of file descriptors. Nothing
    /// is lost in that case, and the sync can be retried.
    pub fn sync(&self) -> Result<()> {
        self.handle.apply(Change::Sync, Durability::Now).map(drop)
    }

    /// Appends a message, and returns once the message would survive a power cut.
    ///
    /// # Errors
    /// As for [`append`](Self::append) and [`sync`](Self::sync). If the sync fails, the message may or may not be kept.
    pub fn append_durable(&self, message: Message<'_>) -> Result<Receipt> {
        self.handle.append(&message, Durability::Now)
    }

    /// Like [`sync`](Self::sync), but the sync runs on one of the store's threads. The future works on any executor,
    /// and is safe to cancel.
    ///
    /// # Errors
    /// As for [`sync`](Self::sync).
    pub fn sync_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let started = self.handle.start(Change::Sync);
        async move { started?.await.map(drop) }
    }

    /// Appends a message immediately, and returns a future that resolves once the message would survive a power cut.
    /// The future works on any executor, and does not block the executor during the sync. Dropping the future cancels
    /// only the wait: the message stays appended.
    ///
    /// Like any append, the call itself blocks on the disk in these cases:
    ///
    /// - Another thread is [deleting the message's topic](Self::delete_topic).
    /// - Appends have [outrun retention](Retention::keep_bytes).
    /// - A segment must be dropped to stay within the [disk budget](crate::Options::disk_budget).
    /// - It is the first append after a deletion has failed, or after the store was opened or pruned on a full disk.
    ///
    /// # Errors
    /// As for [`append_durable`](Self::append_durable).
    pub fn append_durable_async(&self, message: Message<'_>) -> impl Future<Output = Result<Receipt>> + Send + use<> {
        let started = self.handle.start(Change::Append(&message));
        async move { Ok(started?.await?[0]) }
    }
}

/// Reading.
impl Store {
    /// Returns a reader of one queue that starts at offset `from`. If that offset has expired, the reader's first item
    /// is an error that gives the queue's current start.
    pub fn read(&self, topic: &str, queue_id: u32, from: impl Into<QueueOffset>) -> Reader {
        Reader::new(&self.handle, &self.positions, topic, Some(queue_id), || [(queue_id, from.into())].into())
    }

    /// Returns a reader of one queue that starts at the queue's oldest message.
    pub fn read_queue(&self, topic: &str, queue_id: u32) -> Reader {
        Reader::new(&self.handle, &self.positions, topic, Some(queue_id), BTreeMap::new)
    }

    /// Returns a reader of all queues of a topic. It yields the messages in log order, starting with the oldest.
    pub fn read_topic(&self, topic: &str) -> Reader {
        Reader::new(&self.handle, &self.positions, topic, None, BTreeMap::new)
    }

    /// Returns a handle to the consumer group with this name. The group is created by its first subscription, commit or
    /// reset, and holds back [retention](crate::Retention::drop_unread) only from then on.
    ///
    /// # Errors
    /// Fails if the name is invalid, or the file of positions is damaged. A name consists of 1 to 255 of the characters
    /// `%|a-zA-Z0-9_-`. It may be followed by `@broadcast`, to select the positions that a broker keeps for a
    /// broadcasting group.
    pub fn group(&self, name: &str) -> Result<Group> {
        Group::new(&self.handle, &self.positions, name)
    }

    /// Finds the messages of a topic that have `key` among their keys or as their `UNIQ_KEY`, newest first. The results
    /// are exact: the topic, the key and the millisecond timestamp of each candidate are checked in the message itself.
    pub fn find(&self, topic: &str, key: &str) -> Find {
        Find::new(self.view(), topic, key)
    }

    /// Yields, for each of `keys` in order, the first message that [`find`](Self::find) would yield. In a large
    /// writable store this is faster than calling `find` for each key, because the cache misses of the lookups overlap.
    pub fn find_many<K: IntoIterator<Item: AsRef<str>>>(&self, topic: &str, keys: K) -> FindMany<K::IntoIter> {
        FindMany::new(self.view(), topic, keys.into_iter())
    }

    /// Returns the offset of a queue's first message that was stored at or after `time`, or the queue's next offset if
    /// there is no such message.
    ///
    /// This is a binary search in the part of the log where mqsilo has kept timestamps in order. Messages that RocketMQ
    /// wrote are read one by one, because a broker's clock can step back.
    ///
    /// # Errors
    /// Fails if a file cannot be read.
    pub fn offset_at(&self, topic: &str, queue_id: u32, time: impl Into<Timestamp>) -> Result<QueueOffset> {
        let view = self.view();
        let queue = view.catalog.queue(topic, queue_id);
        queue.map_or(Ok(QueueOffset::ZERO), |queue| entries::offset_at(&view, &queue, time.into()))
    }

    /// Scans the log from the offset `from`, which must be the start of a unit, or with `None` from the start of the
    /// log.
    pub fn scan(&self, from: Option<PhysicalOffset>) -> Scan {
        let view = self.view();
        Scan::new(view.log.scan(from.unwrap_or(view.log.start())), view.catalog.clone(), view.same_log())
    }

    /// Returns the message at a physical offset, or `None` if no message starts there, or it has expired or was
    /// deleted.
    ///
    /// # Errors
    /// Fails if a damaged message starts at the offset, or the segment cannot be read.
    pub fn get(&self, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
        scan::get(&self.view(), offset)
    }

    /// Returns the real time that has elapsed since a message of this store was stored. Retention and dedup ids use
    /// this age. If the wall clock has stepped, it differs from the current time minus the store timestamp.
    ///
    /// # Errors
    /// Fails if the log cannot be read.
    pub fn age_of(&self, message: &StoredMessage) -> Result<Duration> {
        let view = self.view();
        view.time.ages(&view.log).age_of(message, &view.log)
    }

    /// Returns the range of physical offsets that the log currently covers.
    pub fn log_range(&self) -> Range<PhysicalOffset> {
        let log = &self.view().log;
        log.start()..log.end()
    }

    /// Returns the number of bytes that the log holds in `range`. This is less than the length of the range if segments
    /// have been dropped, or were closed early for a [disk budget](crate::Options::disk_budget) or for
    /// [`keep_bytes`](Retention::keep_bytes).
    ///
    /// # Errors
    /// Fails if a segment's size cannot be read.
    pub fn log_bytes(&self, range: Range<PhysicalOffset>) -> Result<u64> {
        Ok(self.view().log.bytes_in(range)?)
    }

    /// Returns the names of all topics, sorted.
    pub fn topics(&self) -> Vec<String> {
        stats::topics(&self.view())
    }

    /// Returns every queue with its range of offsets, sorted by topic and id.
    ///
    /// # Errors
    /// Fails if a queue's files cannot be read.
    pub fn queues(&self) -> Result<Vec<QueueStats>> {
        stats::queues(&self.view())
    }

    /// Returns the file sizes, the ranges of the log and of every queue, the index headers, and the lag of every group.
    /// If the file of positions is damaged, the result lists no groups, and [`recovery`](Self::recovery) has a warning.
    ///
    /// # Errors
    /// Fails if a queue's files cannot be read.
    pub fn stats(&self) -> Result<Stats> {
        let index_files = match &self.local {
            Some(local) => local.parts.writer.lock()?.dispatcher().index().state(),
            None => self.view().index_files.lock().ignore_poison().clone(),
        };
        stats::stats(&self.handle, &self.positions, index_files)
    }
}

/// Maintenance.
impl Store {
    /// Syncs the log, the queues, the index and the groups' positions, so that recovery has nothing to replay. The
    /// store does this automatically unless [`sync_interval`](crate::Options::sync_interval) is `None`.
    ///
    /// # Errors
    /// Fails if the disk is full, a write or a sync fails, or the store is read-only.
    pub fn checkpoint(&self) -> Result<()> {
        self.local()?.upkeep.lock()?.checkpoint()?;
        if !self.options.background_threads {
            self.view().index.add_filter()?;
        }
        self.positions.save()
    }

    /// Makes a durable copy of the store's current state in a new or empty directory. The copy can be opened as a
    /// store. It includes every group, and never a partial transaction. Appends and retention continue during the call.
    ///
    /// On the same file system, the log's full segments are hard-linked and take no extra space. All other files are
    /// copied. Later changes that mqsilo makes to either store do not affect the other. A disk failure affects both, so
    /// a snapshot is not a backup.
    ///
    /// # Errors
    /// Fails if the store is read-only, `dir` is not empty or is inside the store, or the disk is full or fails. A
    /// failed call leaves no files of its own in `dir`.
    pub fn snapshot(&self, dir: impl AsRef<Path>) -> Result<()> {
        let Local { parts, upkeep, budget, .. } = &**self.local()?;
        let recover = |copy: &Path| snapshot::recovery_options(&self.options).open(copy)?.close();
        snapshot::take(parts, upkeep, budget.is_some(), dir.as_ref(), recover)
    }

    /// Removes the data that `retention` does not keep. This works on a full disk, and readers that are using a removed
    /// file can finish reading it.
    ///
    /// # Errors
    /// Fails if the store is read-only, or a file cannot be read or removed.
    pub fn prune(&self, retention: &Retention) -> Result<Pruned> {
        Ok(*self.handle.apply(Change::Prune(retention), Durability::Now)?.pruned.unwrap_or_default())
    }

    /// Returns what [`prune`](Self::prune) would remove, without removing it. This also works on a read-only store.
    ///
    /// # Errors
    /// Fails if a file cannot be read, or the store was opened with [only some topics](crate::Options::only_topics).
    pub fn prune_plan(&self, retention: &Retention) -> Result<Pruned> {
        self.paths.layout.check(Use::Write)?;
        prune::plan(self.holds(&*self.view_of_all_topics()?), retention)
    }

    /// Returns the range of the log that the last pruning kept only because a consumer group or a broker still needs
    /// messages in it. If a group is waiting on only a few of those messages, the application can append copies of them
    /// and move the group past the range, so that the range can be pruned.
    pub fn held_range(&self) -> Range<PhysicalOffset> {
        let view = self.view();
        let start = view.log.start();
        start..view.catalog.wanted_start().max(start)
    }

    /// Durably deletes a topic, its queues and the groups' positions in it. Returns true if the topic existed.
    ///
    /// The topic's messages can no longer be read, but they stay on disk until their segments are removed. The name can
    /// be used again, starting from offset 0. The topic's entry in a broker's `config/topics.json` is removed too.
    ///
    /// The deletion includes a checkpoint. Appends to this topic wait for it, but appends to other topics do not.
    ///
    /// # Errors
    /// Fails if the store is read-only, or the deletion cannot be recorded. In the second case, the deletion may still
    /// take effect.
    pub fn delete_topic(&self, topic: &str) -> Result<bool> {
        Ok(self.handle.apply(Change::DeleteTopic(topic), Durability::Now)?.had_topic)
    }
}
