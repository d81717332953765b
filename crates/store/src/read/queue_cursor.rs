//! Tracks a reader's position in one queue, and reads the messages at that position.

use std::hint::select_unpredictable;
use std::sync::Arc;

use commitlog::Cursor;
use consumequeue::{Entry, Queue};

use super::tag_filter::TagFilter;
use crate::catalog::entries::{EntryBuffer, Originals, is_placeholder_entry, search};
use crate::catalog::view::View;
use crate::{Error, ErrorKind, PhysicalOffset, QueueOffset, Result, StoredMessage, Timestamp};

/// The number of entries in the first batch that is fetched. Later batches grow up to the reader's limit.
const FIRST_BATCH: usize = 16;
/// How many entries ahead of the cursor a unit is prefetched into the CPU cache. The units of one queue are too far
/// apart in the log for the hardware prefetcher to predict.
const PREFETCH_ENTRIES: u64 = 6;

#[derive(Debug)]
pub(super) struct QueueCursor {
    pub(super) id: u32,
    queue: Arc<Queue>,
    /// The queue offset of the next entry to read.
    next: u64,
    /// The queue offset at which the cursor started reading.
    began_at: u64,
    /// The queue offset after the last message that matched the reader's filter, or 0 if there was none.
    yielded_end: u64,
    entries: EntryBuffer,
    /// The physical offset of the last message that was yielded or skipped.
    passed: Option<PhysicalOffset>,
    start: Start,
    /// The time before which the reader skips messages. `None` if there is no such time, or once the cursor has jumped
    /// ahead to it by binary search.
    seeks: Option<Timestamp>,
    /// The queue offset of the first message that was skipped only for being newer than the reader's `until` time. A
    /// commit does not move the consumer group past this offset.
    too_new: Option<QueueOffset>,
    /// True if the reader has reached its `until` time in this queue, and reads no further.
    pub(super) is_finished: bool,
}

/// Where a cursor starts, until its first read has resolved the starting offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Start {
    /// Start at the message that was the queue's oldest when the reader was created. The value is the physical offset
    /// at which the log started at that time. If that message has expired since, the caller must get an error.
    Oldest(PhysicalOffset),
    /// Start at an offset that the caller gave. If that offset has expired, the caller must get an error.
    Named,
    /// The starting offset has been resolved and checked for expiry.
    Begun,
}

impl QueueCursor {
    pub(super) fn new(
        id: u32,
        queue: Arc<Queue>,
        from: Option<QueueOffset>,
        log_start: PhysicalOffset,
        since: Timestamp,
    ) -> Self {
        let (next, start) = from.map_or((0, Start::Oldest(log_start)), |from| (from.get(), Start::Named));
        let seeks = Some(since).filter(|&since| since > Timestamp::MIN);
        Self {
            id,
            queue,
            next,
            began_at: next,
            yielded_end: 0,
            entries: EntryBuffer::default(),
            passed: None,
            start,
            seeks,
            too_new: None,
            is_finished: false,
        }
    }

    /// Switches to another `Queue` object for the same topic and id, for example after the store's files were reopened.
    /// The cursor continues after the last message that it passed, even if queue offsets have changed because the topic
    /// was recreated or its queues were rebuilt.
    pub(super) fn switch_to(&mut self, queue: Arc<Queue>) -> Result<()> {
        if Arc::ptr_eq(&self.queue, &queue) {
            return Ok(());
        }
        let mut next = QueueOffset::new(self.next);
        if let Some(passed) = self.passed {
            let is_new = |entry: Entry| entry.is_message() && entry.physical_offset() > passed;
            let end = queue.max_offset();
            let would_skip = queue.get(QueueOffset::new(self.next.saturating_sub(1)))?.is_some_and(is_new);
            let would_repeat = queue.get(next)?.is_some_and(|entry| entry.is_message() && !is_new(entry));
            if next > end || would_skip || would_repeat {
                next = queue.search(queue.first_offset()..end, |entry| Ok::<_, Error>(Some(is_new(entry))))?;
            }
        }
        self.queue = queue;
        self.jump(next);
        Ok(())
    }

    /// Returns the queue offset before which every message has been yielded or permanently skipped. Returns `None` if
    /// the cursor is to start at the queue's oldest message, and has not looked up that message's offset yet.
    pub(super) fn position(&self) -> Option<QueueOffset> {
        Some(self.too_new.unwrap_or(QueueOffset::new(self.next))).filter(|_| !matches!(self.start, Start::Oldest(_)))
    }

    /// Returns the offset that the queue's next new message will get.
    pub(super) fn queue_end(&self) -> QueueOffset {
        self.queue.max_offset()
    }

    pub(super) fn began_at(&self) -> QueueOffset {
        QueueOffset::new(self.began_at)
    }

    /// Records that the message that was just taken matched the reader's filter.
    #[inline]
    pub(super) fn note_yield(&mut self) {
        self.yielded_end = self.next;
    }

    /// Returns true if a group at `position` is past every message that has matched the reader's filter.
    pub(super) fn is_covered_by(&self, position: Option<QueueOffset>) -> bool {
        self.yielded_end <= position.unwrap_or_default().get()
    }

    /// Records that the message that was just taken is skipped only because it is newer than the reader's `until` time.
    pub(super) fn note_too_new(&mut self) {
        self.too_new.get_or_insert(QueueOffset::new(self.next - 1));
    }

    pub(super) fn may_have_more(&self) -> bool {
        !self.is_finished && self.next < self.queue.max_offset().get()
    }

    /// Returns the next entry that points at a message, without consuming it. After a `Damaged` or `Expired` error, the
    /// cursor has moved past the lost entries.
    #[inline]
    pub(super) fn peek(
        &mut self,
        view: &View,
        cursor: &mut Cursor,
        topic: &str,
        batch: usize,
    ) -> Result<Option<Entry>> {
        self.fetched().map_or_else(|| self.find_next(view, cursor, topic, batch), |entry| Ok(Some(entry)))
    }

    fn find_next(&mut self, view: &View, cursor: &mut Cursor, topic: &str, batch: usize) -> Result<Option<Entry>> {
        if self.start != Start::Begun {
            self.begin(view, topic)?;
        }
        let mut blank_from = None;
        loop {
            let end = self.queue.max_offset();
            let batch_len = (self.entries.len() * 4).clamp(FIRST_BATCH, batch.max(FIRST_BATCH));
            let entry = self.entries.get(&self.queue, self.next, batch_len)?;
            if entry.is_some_and(|entry| entry.is_blank()) {
                if blank_from.is_none() {
                    self.skip_expired(view, topic)?.map_or_else(|| view.check_unchanged(topic), Err)?;
                }
                blank_from.get_or_insert(self.next);
            } else if let Some(from) = blank_from {
                return Err(self.damaged(from, format!("the entries from {from} to {} are missing", self.next - 1)));
            }
            match (entry, self.seeks) {
                (Some(entry), _) if !entry.is_message() => self.next += 1,
                (Some(entry), Some(time)) if entry.physical_offset() >= view.catalog.ordered_from() => {
                    let from = QueueOffset::new(self.next);
                    self.jump(search(cursor, &self.queue, from..end.max(from), time)?);
                    self.seeks = None;
                }
                _ => return Ok(entry),
            }
        }
    }

    /// Resolves the starting offset. If it has expired, moves to the queue's start and returns an `Expired` error.
    fn begin(&mut self, view: &View, topic: &str) -> Result<()> {
        view.log.refresh_start()?;
        if let Start::Oldest(log_start) = self.start {
            // `first` is where the queue started when the reader was created, as far as the remaining queue files show.
            // If it is their very first entry and the log has been pruned since, earlier entries that the reader wanted
            // may have been deleted with their file. Start at offset 0 then, so that `skip_expired` reports the loss.
            let first = self.queue.min_offset(log_start)?;
            let is_unknown = first == self.queue.first_offset() && view.log.start() > log_start;
            self.jump(if is_unknown { QueueOffset::ZERO } else { first });
        }
        let expired = self.skip_expired(view, topic)?;
        self.start = Start::Begun;
        self.began_at = self.next;
        expired.map_or(Ok(()), Err)
    }

    /// Moves past `entry`, which [`peek`](Self::peek) has returned.
    #[inline]
    pub(super) fn pass(&mut self, entry: Entry) {
        self.passed = Some(entry.physical_offset());
        self.next += 1;
    }

    /// Moves past `entry`, whose message matches the reader's filter.
    #[inline]
    pub(super) fn pass_yielded(&mut self, entry: Entry) {
        self.pass(entry);
        self.note_yield();
    }

    fn jump(&mut self, to: QueueOffset) {
        self.next = to.get();

        self.entries.clear();
    }

    /// Reads the message of `entry`, which [`peek`](Self::peek) has returned, and advances the cursor unless the read
    /// failed and can be retried. Returns `None` if the entry is a filler, which only holds the place of a lost
    /// message.
    #[inline]
    pub(super) fn take(
        &mut self,
        entry: Entry,
        view: &View,
        cursor: &mut Cursor,
        topic: &str,
    ) -> Result<Option<StoredMessage>> {
        match cursor.read(entry.physical_offset()) {
            Ok(unit) if self.is_next(&unit, topic) => {
                self.pass(entry);
                Ok(Some(unit))
            }
            other => self.explain(other.map_err(Error::from), entry, view, topic),
        }
    }

    /// Returns the next entry if it is already buffered, points at a message, and no search by time is pending.
    #[inline(always)]
    pub(super) fn fetched(&self) -> Option<Entry> {
        self.entries.peek(self.next).filter(|entry| entry.is_message() && self.seeks.is_none())
    }

    /// Prefetches the unit of a later entry into the CPU cache, unless its tag is not among `tags`.
    #[inline(always)]
    pub(super) fn prefetch(&self, cursor: &Cursor, tags: &TagFilter) {
        if let Some(ahead) = self.entries.peek(self.next + PREFETCH_ENTRIES) {
            // Tags come in no predictable order, so choose a harmless offset instead of branching.
            let is_wanted = tags.may_match(ahead.tag_code());
            let offset = select_unpredictable(is_wanted, ahead.physical_offset(), self.passed.unwrap_or_default());
            cursor.prefetch(offset, ahead.size() as usize);
        }
    }

    /// Returns true if `unit` says that it is the queue's next message.
    #[inline(always)]
    pub(super) fn is_next(&self, unit: &StoredMessage, topic: &str) -> bool {
        unit.queue_offset().get() == self.next && unit.queue_id() == self.id && unit.has_topic(topic)
    }

    /// The slow path of [`take`](Self::take), for a read that failed or returned an unexpected unit. Decides whether
    /// the entry is a valid message, expired, damaged, or a filler, which only holds the place of a lost message and
    /// yields `None`.
    #[cold]
    fn explain(
        &mut self,
        read: Result<StoredMessage>,
        entry: Entry,
        view: &View,
        topic: &str,
    ) -> Result<Option<StoredMessage>> {
        let at = self.next;
        let offset = entry.physical_offset();
        let damage = match read {
            // The unit belongs to this queue, but the queue offset in its header is not `at`. It is still a valid
            // message, and is yielded, unless `entry` is a copy of another queue entry, made to hold a lost message's
            // place. In that case yield nothing, because the reader gets the unit through the entry that was copied.
            Ok(unit) if unit.queue_id() == self.id && unit.has_topic(topic) && unit.size() == entry.size() => {
                let previous = if at > 0 { self.queue.get(QueueOffset::new(at - 1))? } else { None };
                let originals = Originals { previous, following: None, claimed: self.queue.get(unit.queue_offset())? };
                self.pass(entry);
                return Ok(Some(unit).filter(|_| !originals.are_repeated_by(entry)));
            }
            // A repair has overwritten the damaged message with a dummy unit. A lost message's queue entry normally
            // becomes a copy of a neighbouring entry, but this queue had none, so the entry points at the dummy.
            Ok(unit) if is_placeholder_entry(entry, &unit) => {
                self.pass(entry);
                return Ok(None);
            }
            Ok(_) => self
                .damaged(at, format!("entry {at} points at another message, at offset {offset}"))
                .with_offset(Some(offset)),
            Err(error) if error.kind() == ErrorKind::Damaged => error,
            Err(error) if error.kind() == ErrorKind::Expired => match self.skip_expired(view, topic)? {
                Some(expired) => return Err(expired),
                None => self.damaged(at, format!("entry {at} points before the log's start, at offset {offset}")),
            },
            Err(error) => return Err(error),
        };
        view.check_unchanged(topic)?;
        self.next += 1;
        Err(damage)
    }

    /// If the cursor's offset has expired, moves to the queue's start and returns the `Expired` error to report.
    fn skip_expired(&mut self, view: &View, topic: &str) -> Result<Option<Error>> {
        view.log.refresh_start()?;
        let from = self.next;
        let start = self.queue.min_offset(view.log.start())?;
        // If the log still starts at offset 0, nothing has expired, so entries missing from a queue file are damage.
        if from >= start.get() || (view.log.start().get() == 0 && self.queue.first_offset().get() <= from) {
            return Ok(None);
        }
        view.check_unchanged(topic)?;
        self.jump(start);
        let cause =
            format!("messages from offset {from} of queue {} of {topic} have expired; it starts at {start}", self.id);
        Ok(Some(Error::new(ErrorKind::Expired, cause).with_queue_start(start)))
    }

    fn damaged(&self, at: u64, problem: String) -> Error {
        Error::in_file(ErrorKind::Damaged, &self.queue.path_of(QueueOffset::new(at)), problem)
    }
}
