//! Reads one queue, or all of a topic's queues in log order, with optional filters, and waits for more messages.

mod changed_queues;
pub(crate) mod commits;
mod earliest;
pub(crate) mod find;
pub(crate) mod follower;
pub(crate) mod newest;
pub(crate) mod queue_cursor;
pub(crate) mod scan;
pub(crate) mod stats;
pub(crate) mod tag_filter;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use commitlog::Cursor;
use consumequeue::Entry;

use self::changed_queues::ChangedQueues;
use self::earliest::Earliest;
use self::queue_cursor::QueueCursor;
use self::tag_filter::TagFilter;
use crate::catalog::Generation;
use crate::catalog::view::{SameLog, View};
use crate::change::Handle;
use crate::groups::links::ReaderLink;
use crate::groups::positions::Positions;
use crate::sync::Signal;
use crate::{Error, PhysicalOffset, QueueOffset, Result, StoredMessage, Timestamp};

/// The maximum number of entries that a reader buffers, summed over all its queues.
const BUFFERED_ENTRIES: usize = 1 << 16;
/// The maximum number of entries that a reader buffers for one queue.
const MAX_BATCH: usize = 2048;

/// Iterates over the messages of one queue, or of all queues of a topic in log order, including queues that are created
/// later.
///
/// `None` means that the reader has caught up. Call `next` again later, or wait with
/// [`next_timeout`](Self::next_timeout) or [`next_async`](Self::next_async). After a
/// [`Damaged`](crate::ErrorKind::Damaged) or [`Expired`](crate::ErrorKind::Expired) error, the reader continues after
/// the lost messages. After any other error, the next call retries the same read.
#[derive(Debug)]
#[must_use = "a reader does nothing until it is asked for a message"]
pub struct Reader {
    handle: Arc<Handle>,
    positions: Arc<Positions>,
    view: Arc<View>,
    cursor: Cursor,
    same_log: SameLog,
    topic: String,
    /// The id of the only queue to read, or `None` to read all queues of the topic.
    only: Option<u32>,
    /// The start offsets for queues that have no cursor yet. A queue that is not listed starts at its oldest message.
    starts: BTreeMap<u32, QueueOffset>,
    /// The start of the log at the time the reader was created.
    log_start: PhysicalOffset,
    /// One cursor for each queue, sorted by queue id.
    queues: Vec<QueueCursor>,
    moves: ChangedQueues,
    /// The version of the catalog (the store's list of topics and queues) when `queues` was last updated. `None` forces
    /// an update at the start of the next round (see `round_end`).
    catalog_version: Option<u64>,
    /// The generation of the topic to which `queues` and `starts` refer. A topic that is deleted and created again has
    /// a different generation.
    generation: Option<Generation>,
    /// The log offset before which the topic's messages are deleted, as of the last deletion of the topic that this
    /// reader has noticed, or zero if there was none. A higher value in the store reveals a new deletion. Unlike
    /// `generation`, this offset stays comparable after a read-only store has reopened its files and replaced `view`.
    deleted_before: PhysicalOffset,
    /// The store's count of topic deletions when the reader last checked whether its topic was deleted.
    deletion_count: u64,
    /// The store's count of syncs that failed only because a file could not be opened, as of the reader's last check.
    /// The reader reports such a failure only if the count has changed since, so it reports none twice.
    missed_syncs: u64,
    /// The log offset up to which the reader currently yields messages. It moves forward only when all queues have been
    /// read up to it, and each such stretch is called a round. Without a fixed end, a new message in a queue that was
    /// just found empty could be overtaken by a later message in another queue, which would break the log order.
    round_end: PhysicalOffset,
    /// The indices in `queues` of the queues whose next entry has not been looked up yet.
    unknown: Vec<usize>,
    /// Orders the queues by their next entry in this round. It is up to date only for those that are not in `unknown`.
    earliest: Earliest,
    tags: TagFilter,
    properties: Vec<(String, String)>,
    since: Timestamp,
    until: Timestamp,
    /// True if any of `tags`, `properties`, `since` and `until` has been set.
    is_filtered: bool,
    durable_only: bool,
    /// The signal that is notified when messages arrive for this reader. It is obtained on the first wait.
    arrival: Option<Arc<Signal>>,
    /// One link for each group that the reader was created from or has been committed to. A link records the positions
    /// that the reader last committed to its group, and whether the group has been reset since.
    links: Mutex<Vec<Arc<ReaderLink>>>,
    /// The link to the group that the reader was created from, if any.
    own_link: Option<Arc<ReaderLink>>,
    /// True if the reader may, without being asked, advance the consumer group that it was created from past the
    /// messages that the reader's filter skips.
    commits_skipped: bool,
    /// The id of a queue from which the reader had yielded uncommitted messages when its topic was deleted.
    uncommitted_at_deletion: Option<u32>,
    /// True if the tag or property filter has skipped a message that the group may still count as unread.
    has_passed_over: bool,
}

impl Reader {
    /// Creates a reader of the queue `only`, or with `None` of the whole topic. `starts` returns the start offsets by
    /// queue id, and is called after the topic's generation has been recorded, so that the reader notices if the topic
    /// is deleted after those offsets were read.
    pub(crate) fn new(
        handle: &Arc<Handle>,
        positions: &Arc<Positions>,
        topic: &str,
        only: Option<u32>,
        starts: impl FnOnce() -> BTreeMap<u32, QueueOffset>,
    ) -> Self {
        let view = handle.current.view();
        Self {
            handle: handle.clone(),
            positions: positions.clone(),
            cursor: view.log.cursor(),
            same_log: view.same_log(),
            topic: topic.to_owned(),
            only,
            deletion_count: view.catalog.deletion_count(),
            missed_syncs: handle.syncer.missed_count(),
            generation: view.catalog.generation_of(topic),
            deleted_before: view.catalog.deleted_before(topic),
            starts: starts(),
            log_start: view.log.start(),
            queues: Vec::new(),
            moves: ChangedQueues::default(),
            catalog_version: None,
            round_end: PhysicalOffset::ZERO,
            unknown: Vec::new(),
            earliest: Earliest::new(0),
            tags: TagFilter::default(),
            properties: Vec::new(),
            since: Timestamp::MIN,
            until: Timestamp::MAX,
            is_filtered: false,
            durable_only: false,
            arrival: None,
            links: Mutex::default(),
            own_link: None,
            commits_skipped: true,
            uncommitted_at_deletion: None,
            has_passed_over: false,
            view,
        }
    }

    /// Skips messages that have none of these tags.
    ///
    /// If the reader was created from a group that has subscribed to the topic, it commits the skipped messages
    /// automatically, once every message that it has yielded is committed. It does not do so while the group has
    /// another open reader with a different filter.
    pub fn tags(mut self, tags: TagFilter) -> Self {
        self.tags = tags;
        self.note_filter();
        self
    }

    /// Skips messages whose property `name` does not equal `value`. Call this method again to require several
    /// properties. A group moves past the skipped messages as described for [`tags`](Self::tags).
    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties.push((name.to_owned(), value.to_owned()));
        self.note_filter();
        self
    }

    /// Skips messages that were stored before `time`.
    pub fn since(mut self, time: impl Into<Timestamp>) -> Self {
        self.since = time.into();
        self.note_filter();
        self
    }

    /// Excludes messages that were stored after `time`.
    ///
    /// Excluded messages stay unread: committing this reader to a consumer group never advances the group past the
    /// first excluded message of a queue. A reader that was created from a group also stops reading that queue there.
    /// Such a reader does not exclude a message that was really stored by `time`, and whose timestamp is later only
    /// because the system clock was ahead.
    pub fn until(mut self, time: impl Into<Timestamp>) -> Self {
        self.until = time.into();
        self.note_filter();
        self
    }

    /// Sets whether a message is yielded only once it is durable, so that it would survive a power cut. Off by default.
    pub fn durable_only(mut self, on: bool) -> Self {
        self.durable_only = on;
        self
    }

    /// Returns the topic that the reader reads.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Like [`next`](Iterator::next), but reads the message into `slot` and lends it from there. Reusing one slot is
    /// faster than creating each message anew. The slot is left empty if there is no message, or an error.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let store = mqsilo::Store::open(dir.path())?;
    /// let (mut reader, mut slot) = (store.read_topic("orders"), None);
    /// while let Some(message) = reader.next_into(&mut slot) {
    ///     println!("{} bytes", message?.body().len());
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn next_into<'s>(&mut self, slot: &'s mut Option<StoredMessage>) -> Option<Result<&'s StoredMessage>> {
        if let Some((index, entry)) = self.next_entry_if_simple()
            && let Some(message) = self.cursor.intact_unit_over(entry.physical_offset().get(), slot)
            && self.is_simple(index, message)
        {
            self.queues[index].pass_yielded(entry);
            return slot.as_ref().map(Ok);
        }
        *slot = None;
        Some(self.next_in_general()?.map(|message| &*slot.insert(message)))
    }

    /// Returns the next message, waiting for up to `timeout` if there is none yet. If no message is left and the store
    /// is closed, returns a [`Closed`](crate::ErrorKind::Closed) error.
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<Result<StoredMessage>> {
        self.next().or_else(|| self.signal().wait_for(timeout, || self.next_or_end()))
    }

    /// Waits for the next message and returns it. The future works on any executor, and cancelling it loses no message.
    /// While there is a backlog, the future is always ready, so it does not yield to other tasks.
    ///
    /// # Errors
    /// Returns the same errors as the iterator, or [`Closed`](crate::ErrorKind::Closed) if no message is left and
    /// the store is closed.
    pub async fn next_async(&mut self) -> Result<StoredMessage> {
        if let Some(message) = self.next() {
            return message;
        }
        self.signal().wait(|| self.next_or_end()).await
    }

    /// Returns a future that resolves once more messages may have arrived since this call, or the store has closed.
    ///
    /// The future does not borrow the reader, so a reader that several tasks share need not stay locked during the
    /// wait. Call this method first, then read, and await the future only if the read returned `None`.
    pub fn arrival(&mut self) -> impl Future<Output = ()> + Send + use<> {
        let signal = self.signal();
        let listener = signal.listen();
        async move {
            listener.await;
            // Keep the signal alive until the wait is over: appends can notify it only while a reference exists.
            drop(signal);
        }
    }

    fn signal(&mut self) -> Arc<Signal> {
        let waiters = &self.handle.current.waiters;
        if self.durable_only {
            return waiters.synced.clone();
        }
        self.arrival.get_or_insert_with(|| waiters.arrival(&self.topic, self.only)).clone()
    }

    /// Like `next`, but returns an error instead of `None` if the store is closed or has failed, or if a sync that the
    /// reader is waiting for could not be made.
    fn next_or_end(&mut self) -> Option<Result<StoredMessage>> {
        // Check for a closed or failed store before reading. In the opposite order, a message could arrive and the
        // store could close between the two steps, and the caller would get the error without that message.
        let ended = self.handle.current.ended();
        self.next().or_else(|| ended.or_else(|| self.missed_sync()).map(Err))
    }

    /// If this is a `durable_only` reader that is waiting for a sync, and a sync has failed to open a file since the
    /// last check, returns that sync's error.
    fn missed_sync(&mut self) -> Option<Error> {
        let is_held_up = self.durable_only && self.view.log.durable_end() < self.view.catalog.visible_end();
        is_held_up.then(|| self.handle.syncer.missed_since(&mut self.missed_syncs)).flatten()
    }

    /// Returns the next entry and the index of its queue, if finding it needs no I/O because the entries are buffered.
    /// `None` means that [`try_next`](Self::try_next) must continue from here.
    #[inline(always)]
    fn next_entry_if_simple(&mut self) -> Option<(usize, Entry)> {
        // A filter by property may reject most messages, each of which `try_next` would then read a second time.
        if !self.properties.is_empty() || self.has_store_changed() {
            return None;
        }
        let end = self.round_end.min(self.same_log.checked_end());
        let next_entry = |place: &QueueCursor| place.fetched().filter(|entry| entry.physical_offset() < end);
        // After a message has been taken, only its own queue's next entry is unknown.
        let [index] = &mut self.unknown[..] else { return None };
        loop {
            let mut entry = next_entry(&self.queues[*index])?;
            if self.queues.len() > 1 {
                self.earliest.set(*index, Some(entry.physical_offset()));
                *index = self.earliest.queue()?;
                self.moves.note(*index);
                entry = next_entry(&self.queues[*index])?;
            }
            self.queues[*index].prefetch(&self.cursor, &self.tags);
            if self.tags.may_match(entry.tag_code()) {
                return Some((*index, entry));
            }
            self.queues[*index].pass(entry);
            self.has_passed_over = true;
        }
    }

    /// Returns true if `message`, which was read for the next entry of the queue with this index, can be yielded as it
    /// is. Otherwise [`try_next`](Self::try_next) must decide what to do with the entry.
    #[inline(always)]
    fn is_simple(&self, index: usize, message: &StoredMessage) -> bool {
        self.queues[index].is_next(message, &self.topic)
            && (!self.is_filtered || (message.store_timestamp() <= self.until && self.wants(message)))
    }

    /// Returns true if, since the last call of `catch_up_with_store`, any topic has been deleted or `self.view` has
    /// become outdated. `self.view` is the set of open log, queue and index files, and a read-only store replaces it
    /// when it reopens them.
    #[inline(always)]
    fn has_store_changed(&self) -> bool {
        self.view.catalog.deletion_count() != self.deletion_count || self.view.is_replaced.load(Ordering::Acquire)
    }

    #[inline(never)]
    fn next_in_general(&mut self) -> Option<Result<StoredMessage>> {
        match self.try_next() {
            // Another process has changed the files. The thread that follows that process is about to reopen the files
            // and will then wake waiting readers, so this is not an error for the caller.
            Err(error) if error.is_race() && self.handle.is_following && self.handle.current.ended().is_none() => None,
            other => other.transpose(),
        }
    }

    #[inline]
    fn try_next(&mut self) -> Result<Option<StoredMessage>> {
        loop {
            if self.has_store_changed() {
                self.catch_up_with_store();
            }
            let view = &*self.view;
            let batch = (BUFFERED_ENTRIES >> self.queues.len().max(1).ilog2()).min(MAX_BATCH);
            while let Some(&index) = self.unknown.last() {
                self.moves.note(index);
                let entry = self.queues[index].peek(view, &mut self.cursor, &self.topic, batch)?;
                self.unknown.pop();
                let offset = entry.and_then(|entry| match entry.physical_offset() {
                    offset if offset < self.round_end => Some(offset),
                    // An entry that points past the end of the log is damaged. Take it first, because `round_end` would
                    // not reach it, and it would block the rest of its queue.
                    offset => (offset >= view.log.end()).then_some(PhysicalOffset::ZERO),
                });
                self.earliest.set(index, offset);
            }
            let Some(index) = self.earliest.queue() else {
                if self.has_passed_over {
                    self.commit_passed_over();
                }
                if self.start_round()? {
                    continue;
                }
                self.cursor.release();
                return Ok(None);
            };
            self.unknown.push(index);
            self.moves.note(index);
            let place = &mut self.queues[index];
            let Some(entry) = place.peek(view, &mut self.cursor, &self.topic, batch)? else { continue };
            place.prefetch(&self.cursor, &self.tags);
            if !self.tags.may_match(entry.tag_code()) {
                place.pass(entry);
                self.has_passed_over = true;
            } else if let Some(message) = place.take(entry, view, &mut self.cursor, &self.topic)? {
                self.same_log.check_at(message.physical_offset())?;
                let is_of_group = self.own_link.is_some();
                if is_too_new(&message, self.until, is_of_group, view) {
                    place.note_too_new();
                    // A commit cannot move a group past this unread message, so a group's reader stops here: any later
                    // message that it yielded would be delivered to the group again. Other readers stop only in the
                    // part of the log where timestamps are in order, because there all later messages are too new as
                    // well.
                    place.is_finished = is_of_group || message.physical_offset() >= view.catalog.ordered_from();
                    if place.is_finished {
                        self.unknown.clear();
                        self.earliest.set(index, None);
                    }
                } else if self.wants(&message) {
                    self.queues[index].note_yield();
                    return Ok(Some(message));
                } else {
                    self.has_passed_over |= message.store_timestamp() >= self.since;
                }
            }
        }
    }

    /// Returns true if the message passes the `since`, tag and property filters. `until` is checked separately, because
    /// it leaves a message unread, whereas the other filters skip it permanently.
    #[inline(always)]
    fn wants(&self, message: &StoredMessage) -> bool {
        message.store_timestamp() >= self.since
            && self.tags.matches(message)
            && self.properties.iter().all(|(name, value)| message.property(name).is_some_and(|own| own == *value))
    }

    /// Starts a round, in which the reader yields its queues' messages up to the offset at which the readable log ends
    /// now. Returns false if there is nothing new to read.
    fn start_round(&mut self) -> Result<bool> {
        let view = &self.view;
        let mut end = view.catalog.visible_end();
        if self.durable_only {
            if !self.handle.is_writable && view.log.durable_end() < end {
                // A read-only store cannot learn how far the writing process has synced, but it can sync the files
                // itself.
                self.handle.syncer.request();
            }
            end = end.min(view.log.durable_end());
        }
        let version = Some(view.catalog.version());
        if end <= self.round_end && version == self.catalog_version {
            return Ok(false);
        }
        if version != self.catalog_version {
            self.find_queues()?;
            self.catalog_version = version;
        }
        self.round_end = end;
        self.unknown.extend((0..self.queues.len()).filter(|&index| self.queues[index].may_have_more()));
        Ok(true)
    }

    /// Creates a cursor for each new queue of the topic. Queues that already have a cursor keep their position.
    #[cold]
    fn find_queues(&mut self) -> Result<()> {
        if let Some(link) = &self.own_link {
            link.note_use();
        }
        let catalog = &self.view.catalog;
        self.generation = self.generation.or_else(|| catalog.generation_of(&self.topic));
        let found = self.generation.map(|_| catalog.queues_of(&self.topic, self.only)).unwrap_or_default();
        let queue_of = |id| found.binary_search_by_key(&id, |(id, _)| *id).ok().map(|at| found[at].1.clone());
        self.moves.restart(found.len());
        self.earliest = Earliest::new(found.len());
        for place in &mut self.queues {
            queue_of(place.id).map_or(Ok(()), |queue| place.switch_to(queue))?;
        }
        // Drop the cursors of queues that RocketMQ has deleted. If such a queue is recreated, it starts at offset 0.
        let mut old =
            std::mem::take(&mut self.queues).into_iter().filter(|place| queue_of(place.id).is_some()).peekable();
        for (id, queue) in &found {
            let new = || QueueCursor::new(*id, queue.clone(), self.starts.remove(id), self.log_start, self.since);
            self.queues.push(old.next_if(|place| place.id == *id).unwrap_or_else(new));
        }
        Ok(())
    }

    /// Switches to the store's current view, which is its set of open log, queue and index files. If the topic has been
    /// deleted, also discards the reader's positions in it.
    #[cold]
    fn catch_up_with_store(&mut self) {
        let old_view = std::mem::replace(&mut self.view, self.handle.current.view());
        let catalog = &self.view.catalog;
        self.cursor = self.view.log.cursor();
        self.deletion_count = catalog.deletion_count();
        let old_generation = std::mem::replace(&mut self.generation, catalog.generation_of(&self.topic));
        let deleted_before = catalog.deleted_before(&self.topic);
        // A higher `deleted_before` shows that the topic was deleted, but the catalog may forget that offset once old
        // segments are pruned. So also compare the topic's generation, an in-memory id that changes when the topic is
        // deleted. The ids are assigned anew when the store reopens its files, so compare them only if `view` is the
        // same.
        let has_ended =
            old_generation.is_some() && old_generation != self.generation && Arc::ptr_eq(&old_view, &self.view);
        if has_ended || deleted_before > self.deleted_before {
            // The old positions are invalid: a new topic of the same name starts at offset 0.
            self.restart_links();
            (self.deleted_before, self.queues, self.starts) = (deleted_before, Vec::new(), BTreeMap::new());
        }
        self.moves.restart(self.queues.len());
        self.catalog_version = None;
        self.unknown.clear();
        self.earliest = Earliest::new(0);
    }
}

impl Iterator for Reader {
    type Item = Result<StoredMessage>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if let Some((index, entry)) = self.next_entry_if_simple()
            && let Some(message) = self.cursor.intact_unit(entry.physical_offset().get())
            && self.is_simple(index, &message)
        {
            self.queues[index].pass_yielded(entry);
            return Some(Ok(message));
        }
        self.next_in_general()
    }
}

/// Returns true if `message` was stored after the time `until`, normally judged by its timestamp.
///
/// `is_of_group` is true for a reader that was created from a consumer group. Such a reader stops at the first message
/// that is too new, so a timestamp from a clock that ran ahead would block the group. If the timestamp lies in the
/// future, that reader therefore goes by the current time minus the message's age instead.
#[inline]
fn is_too_new(message: &StoredMessage, until: Timestamp, is_of_group: bool, view: &View) -> bool {
    message.store_timestamp() > until && !(is_of_group && view.time.was_stored_no_later_than(message, until, &view.log))
}
