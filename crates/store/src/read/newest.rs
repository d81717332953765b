//! Moves a reader to the last few messages that it would yield.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::Reader;
use crate::{Error, ErrorKind, PhysicalOffset, QueueOffset, Result, StoredMessage};

/// Each queue is searched backwards in chunks. The first chunk has this many entries, and each later one twice as many
/// as the one before.
const FIRST_STRETCH: u64 = 4;

/// The physical offsets of the newest `count` matching messages found so far, in a heap with the oldest on top.
struct Newest {
    count: usize,
    offsets: BinaryHeap<Reverse<PhysicalOffset>>,
}

impl Newest {
    fn add(&mut self, offset: PhysicalOffset) {
        self.offsets.push(Reverse(offset));
        if self.offsets.len() > self.count {
            self.offsets.pop();
        }
    }

    /// Returns the physical offset of the oldest of the `count` newest messages found so far, or `None` if fewer have
    /// been found. No message before that offset can be in the final result.
    fn start(&self) -> Option<PhysicalOffset> {
        self.offsets.peek().filter(|_| self.offsets.len() == self.count).map(|oldest| oldest.0)
    }
}

impl Reader {
    /// Skips all but the last `count` messages that the reader would yield now. Those messages are still yielded oldest
    /// first, followed by any that arrive later. Call this method after setting the filters, and before reading.
    ///
    /// The search starts at the end of each queue, so its cost depends on how far back the messages are.
    ///
    /// # Errors
    /// Fails if a file cannot be read. Damage among the selected messages is reported later, when they are read.
    pub fn newest(self, count: usize) -> Result<Self> {
        self.newest_where(count, |_| true)
    }

    /// Like [`newest`](Self::newest), but counts only the messages for which `counts` returns true. The reader also
    /// yields the other messages that come between and after them, so apply the same predicate to its output.
    ///
    /// # Errors
    /// As for [`newest`](Self::newest).
    pub fn newest_where(mut self, count: usize, mut counts: impl FnMut(&StoredMessage) -> bool) -> Result<Self> {
        // A consumer group's reader normally moves the group past the messages that its filter rejects. Turn that off,
        // because it would also move the group past the older messages that are skipped here. Those may still be
        // wanted, so only an explicit commit may pass them.
        self.commits_skipped = false;
        if let Some(link) = &self.own_link {
            link.note_use();
        }
        let mut newest = Newest { count, offsets: BinaryHeap::new() };
        let mut queues = Vec::new();
        for (id, queue) in self.view.catalog.queues_of(&self.topic, self.only) {
            let first = queue.min_offset(self.view.log.start())?;
            let end = queue.max_offset();
            let range = self.starts.get(&id).map_or(first, |&start| start.max(first))..end;
            if count > 0 {
                self.search_back(id, range.clone(), &mut newest, &mut counts)?;
            }
            queues.push((id, queue, range));
        }
        for (id, queue, range) in queues.into_iter().filter(|(.., range)| !range.is_empty()) {
            let start = match newest.start() {
                Some(start) => queue.search(range, |entry| Ok::<_, Error>(Some(entry.physical_offset() >= start)))?,
                None if count == 0 => range.end,
                None => continue,
            };
            self.starts.insert(id, start);
        }
        Ok(self)
    }

    /// Searches `range` of queue `id` backwards and adds the matching messages to `newest`. Stops once older messages
    /// can no longer be among the newest.
    fn search_back(
        &self,
        id: u32,
        range: Range<QueueOffset>,
        newest: &mut Newest,
        counts: &mut impl FnMut(&StoredMessage) -> bool,
    ) -> Result<()> {
        let is_in_order = self.view.catalog.ordered_from() <= self.view.log.start();
        let (mut end, mut len) = (range.end.get(), FIRST_STRETCH);
        while end > range.start.get() {
            let start = end.saturating_sub(len).max(range.start.get());
            let mut first = None;
            for message in self.stretch(id, start..end) {
                let message = message?;
                first.get_or_insert((message.physical_offset(), message.store_timestamp()));
                let is_too_new = super::is_too_new(&message, self.until, self.own_link.is_some(), &self.view);
                if !is_too_new && self.wants(&message) && counts(&message) {
                    newest.add(message.physical_offset());
                }
            }
            if let Some((offset, time)) = first
                && (newest.start().is_some_and(|start| offset <= start) || (is_in_order && time < self.since))
            {
                break;
            }
            (end, len) = (start, len.saturating_mul(2));
        }
        Ok(())
    }

    /// Iterates over the intact messages in `range` of queue `id`, skipping damaged and expired ones.
    fn stretch(&self, id: u32, range: Range<u64>) -> impl Iterator<Item = Result<StoredMessage>> + use<> {
        let start = || [(id, QueueOffset::new(range.start))].into();
        let mut reader =
            Reader::new(&self.handle, &self.positions, &self.topic, Some(id), start).durable_only(self.durable_only);
        std::iter::from_fn(move || {
            loop {
                let next = reader.next()?;
                if reader.queues.iter().any(|place| place.position() > Some(range.end.into())) {
                    return None;
                }
                if !next.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Expired)) {
                    return Some(next);
                }
            }
        })
    }
}
