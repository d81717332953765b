//! Adds a unit's entries to its queue and to the index. Both appends and replays use this module.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use commitlog::CommitLog;
use consumequeue::{Entry, Queue};
use crossbeam_channel::{Receiver, Sender};
use indexfile::IndexWriter;
use segment::fs;
use unit_codec::{Placement, Route};

use super::queue_map::{QueueMap, SlotId};
use super::{Catalog, ListedQueue};
use crate::dir::{Identity, Paths};
use crate::sync::{Signal, Waiters};
use crate::units::{end_of, indexed_tag_hash, intact_in, placement_of};
use crate::{Error, ErrorKind, PhysicalOffset, QueueOffset, Result, Timestamp};

/// The number of 20-byte entries that all queues together may buffer. Each queue's share is clamped to the range from
/// `MIN_QUEUE_BUFFER` to `MAX_QUEUE_BUFFER`.
const BUFFERED_ENTRIES: usize = 256 << 10;
const MIN_QUEUE_BUFFER: usize = 1024;
const MAX_QUEUE_BUFFER: usize = 16 << 10;
/// Up to about this many queues stay in the processor's cache without prefetching.
const CACHED_QUEUES: usize = 256;
/// Each time this many keys have been added, the index file's next pages are faulted in ahead of use, so that appends
/// take no page faults.
const INDEX_PREFAULT_KEYS: u32 = 1 << 16;
/// The index file's pages are faulted in ahead of use only if the last [`INDEX_PREFAULT_KEYS`] keys arrived within this
/// time. Doing so creates huge pages, and at a lower rate each checkpoint would write out a whole one for a few new
/// keys.
const INDEX_PREFAULT_WITHIN: Duration = Duration::from_secs(10);

/// Work that an append hands to a background thread.
#[derive(Debug)]
pub(crate) enum Chore {
    WriteOut(Arc<Queue>),
    PrefaultIndex,
}

/// Adds the queue and index entries of units. It belongs to the writer, or to a replay of the log.
#[derive(Debug)]
pub(crate) struct Dispatcher {
    catalog: Arc<Catalog>,
    index: IndexWriter,
    /// The store timestamp of the last unit, ignoring units that the application backdated with `Message::stored_at`.
    latest: Timestamp,
    /// The physical offset of the first unit whose keys were not added to the index because the disk was full.
    unindexed_from: Option<PhysicalOffset>,
    /// True if the units from `unindexed_from` on need index entries for their tags as well as for their keys.
    owes_tag_entries: bool,
    index_prefault_considered: Instant,
    chores: Option<Sender<Chore>>,
    paths: Paths,
    queue_options: consumequeue::Options,
    is_writable: bool,
    /// True once recovery is over. Only then can a new topic be refused for a name that collides with another topic's
    /// directory. A replayed unit is already in the log, so it is too late to refuse it.
    is_appending: bool,
    /// The queues that this dispatcher has used. They are also in the shared `catalog`, but an append can find its
    /// queue here without taking a lock.
    slots: QueueMap<(), Slot>,
    /// The topic and id of each queue that was used since the last checkpoint.
    changed: Vec<(Arc<str>, u32)>,
    /// A queue that has buffered this many entries is written out before it takes more.
    buffer_limit: usize,
    /// Counts the writes (appends, batches and transactions). A queue offset in [`Slot::reserved`] is valid only if the
    /// count stored with it equals this one.
    write_number: u64,
}

/// The dispatcher's state for one queue.
#[derive(Debug)]
struct Slot {
    number: usize,
    queue: Arc<Queue>,
    buffered: usize,
    is_changed: bool,
    /// The `write_number` of the last write that reserved offsets in this queue, and the queue offset that the next
    /// unit of that write would get.
    reserved: (u64, u64),
    /// The signals that wake the readers who wait for a new message in this queue, and in its whole topic. `None` until
    /// any reader has waited.
    arrivals: Option<[Arc<Signal>; 2]>,
}

/// One queue, borrowed from the dispatcher so that entries can be added to it.
pub(crate) struct Target<'a> {
    slot: &'a mut Slot,
    catalog: &'a Catalog,
    chores: &'a Option<Sender<Chore>>,
    buffer_limit: usize,
}

impl Dispatcher {
    pub(crate) fn new(
        paths: Paths,
        queue_options: consumequeue::Options,
        is_writable: bool,
        catalog: Arc<Catalog>,
        index: IndexWriter,
        latest: Timestamp,
    ) -> Self {
        Self {
            catalog,
            index,
            latest,
            unindexed_from: None,
            owes_tag_entries: false,
            index_prefault_considered: Instant::now(),
            chores: None,
            paths,
            queue_options,
            is_writable,
            is_appending: false,
            slots: QueueMap::new(),
            changed: Vec::new(),
            buffer_limit: usize::MAX,
            write_number: 0,
        }
    }

    /// Marks the end of recovery: all further units are new appends.
    pub(crate) fn begin_appending(&mut self) {
        self.is_appending = true;
    }

    /// Returns the channel on which a background thread receives the work that appends would otherwise do themselves.
    pub(crate) fn delegate_chores(&mut self) -> Receiver<Chore> {
        let (chores, inbox) = crossbeam_channel::unbounded();
        self.chores = Some(chores);
        inbox
    }

    #[inline]
    pub(crate) fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    #[inline]
    pub(crate) fn index(&self) -> &IndexWriter {
        &self.index
    }

    /// Starts a new write (one append, batch or transaction). From now on, [`reserve_entry`](Self::reserve_entry) hands
    /// out consecutive offsets from each queue's current end, ignoring what earlier writes reserved.
    #[inline(always)]
    pub(crate) fn begin_write(&mut self) {
        self.write_number += 1;
    }

    /// Returns the queue of a new unit and the offset that the unit gets there, and makes room for its entry. The queue
    /// itself does not change, so a write that fails afterwards needs no rollback.
    #[inline(always)]
    pub(crate) fn reserve_entry(&mut self, route: &Route<'_>) -> Result<(SlotId, QueueOffset)> {
        let id = self.locate(route.topic(), route.queue_id())?;
        if self.slots.queue_count() > CACHED_QUEUES {
            self.prefetch(id);
        }
        let write_number = self.write_number;
        let mut target = self.target_in(id);
        target.make_room()?;
        if !route.is_queued() {
            return Ok((id, QueueOffset::ZERO));
        }
        let Slot { reserved, queue, .. } = target.slot;
        let offset = if reserved.0 == write_number { reserved.1 } else { queue.max_offset().get() };
        *reserved = (write_number, offset + 1);
        Ok((id, QueueOffset::new(offset)))
    }

    /// Prefetches into the CPU cache the memory where queue `id` will buffer its next entry, so that the load overlaps
    /// with encoding the unit. Also prefetches the following queue's `Queue` object, because producers usually write to
    /// a topic's queues round-robin.
    #[inline(always)]
    fn prefetch(&self, id: SlotId) {
        self.slots[id].queue.prefetch();
        if let Some(next) = self.slots.after(id) {
            segment::prefetch(std::slice::from_ref(&*next.queue));
        }
    }

    /// Returns the offset that a queue's next message gets, without creating the queue.
    #[inline]
    pub(crate) fn queue_end(&self, topic: &str, queue_id: u32) -> QueueOffset {
        match self.slots.find_by_name(topic, queue_id) {
            Some(id) => self.slots[id].queue.max_offset(),
            None => self.catalog.queue(topic, queue_id).map_or(QueueOffset::ZERO, |queue| queue.max_offset()),
        }
    }

    /// Returns a queue, which is created if it does not exist.
    #[inline(always)]
    pub(crate) fn target(&mut self, topic: &str, queue_id: u32) -> Result<Target<'_>> {
        let id = self.locate(topic, queue_id)?;
        Ok(self.target_in(id))
    }

    #[inline(always)]
    pub(crate) fn target_in(&mut self, id: SlotId) -> Target<'_> {
        let slot = &mut self.slots[id];
        Target { slot, catalog: &self.catalog, chores: &self.chores, buffer_limit: self.buffer_limit }
    }

    /// Returns the two signals that wake the readers who wait for a new message: in this queue, and in its whole topic.
    pub(crate) fn arrival_signals(&mut self, waiters: &Waiters, id: SlotId) -> &[Arc<Signal>; 2] {
        let (name, queue_id, slot) = self.slots.entry_mut(id);
        slot.arrivals.get_or_insert_with(|| [Some(queue_id), None].map(|id| waiters.arrival(name, id)))
    }

    /// Returns the queues that may have been given an entry since the last call.
    pub(crate) fn take_changed(&mut self) -> Vec<ListedQueue> {
        let take = |(name, id): (Arc<str>, u32)| {
            let found = self.slots.find_by_name(&name, id)?;
            let slot = &mut self.slots[found];
            std::mem::take(&mut slot.is_changed).then(|| (name, id, slot.queue.clone()))
        };
        self.changed.drain(..).filter_map(take).collect()
    }

    /// Forgets a topic's queues, and hides its units that are stored before the offset `before`.
    pub(crate) fn delete_topic(&mut self, topic: &str, before: PhysicalOffset) {
        self.slots.remove_topic(topic);
        self.catalog.delete(topic, before);
    }

    /// Finds or creates the dispatcher's state for a queue, and adds the queue to those that the next checkpoint must
    /// record.
    #[inline(always)]
    fn locate(&mut self, topic: &str, queue_id: u32) -> Result<SlotId> {
        self.slots.select(topic, || ());
        match self.slots.find(queue_id) {
            Some(id) if self.slots[id].is_changed => Ok(id),
            _ => self.mark_changed(queue_id),
        }
    }

    /// Adds a queue to those that the next checkpoint must record, and creates the queue if necessary. Its topic is the
    /// one that was last passed to `self.slots.select`.
    #[cold]
    fn mark_changed(&mut self, queue_id: u32) -> Result<SlotId> {
        let id = self.slots.find(queue_id).map_or_else(|| self.add_slot(queue_id), Ok)?;
        self.slots[id].is_changed = true;
        self.changed.push((self.slots.selected_topic().clone(), queue_id));
        Ok(id)
    }

    /// Adds a [`Slot`] for queue `id` of the topic that was last passed to `self.slots.select`. The queue itself is
    /// created too, unless the store already has it.
    #[cold]
    fn add_slot(&mut self, id: u32) -> Result<SlotId> {
        let name = self.slots.selected_topic();
        let queue = match self.catalog.queue(name, id) {
            Some(opened) => opened,
            None => {
                if self.is_appending && self.catalog.generation_of(name).is_none() {
                    check_new_topic(&self.paths, &self.catalog, name)?;
                }
                let created = Arc::new(self.queue_options.create(self.paths.queue(name, id))?);
                self.catalog.add(name, id, created.clone());
                created
            }
        };
        let number = self.slots.queue_count();
        if self.is_writable {
            self.buffer_limit = (BUFFERED_ENTRIES / (number + 1)).clamp(MIN_QUEUE_BUFFER, MAX_QUEUE_BUFFER);
        }
        Ok(self
            .slots
            .insert(id, Slot { number, queue, buffered: 0, is_changed: false, reserved: (0, 0), arrivals: None }))
    }
}

/// Methods that track the order of store timestamps.
impl Dispatcher {
    #[inline(always)]
    pub(crate) fn latest(&self) -> Timestamp {
        self.latest
    }

    /// Raises `self.latest`, the store timestamp of the last unit, to at least `time`, which comes from the record of
    /// the last checkpoint and not from the log.
    pub(crate) fn raise_latest(&mut self, time: Timestamp) {
        self.latest = self.latest.max(time);
    }

    /// Records the store timestamp of a unit of `size` bytes. If it is older than `self.latest`, timestamps are out of
    /// order, so a search by time may no longer use bisection in the log before this unit. `is_from_clock` tells
    /// whether the clock was set back, or the application chose the older timestamp. Call this before adding the unit's
    /// queue and index entries, so that no search finds the unit while the log before it still counts as ordered.
    #[inline]
    pub(crate) fn note_time(&mut self, placement: Placement, size: u32, is_from_clock: impl FnOnce() -> bool) {
        let (offset, time) = (placement.physical_offset(), placement.store_timestamp());
        if time >= self.latest {
            self.latest = time;
        } else if is_from_clock() {
            self.step_back(time, offset);
        } else {
            self.catalog.mark_unordered_before(PhysicalOffset::new(offset.get() + u64::from(size)));
        }
    }

    /// Records that the clock has stepped back to `time`, so timestamps are in order only from `offset` on.
    #[cold]
    pub(crate) fn step_back(&mut self, time: Timestamp, offset: PhysicalOffset) {
        self.catalog.mark_unordered_before(offset);
        self.latest = time;
    }
}

/// Methods that maintain the index.
impl Dispatcher {
    /// Allocates the disk space for this many keys, so that [`add_keys`](Self::add_keys) cannot fail for them.
    #[inline(always)]
    pub(crate) fn reserve_keys(&mut self, count: usize) -> Result<()> {
        Ok(self.index.reserve(count)?)
    }

    #[inline(always)]
    pub(crate) fn add_keys(&mut self, hashes: impl Iterator<Item = u32>, placement: Placement) -> Result<()> {
        for hash in hashes {
            self.index.put(hash, placement.physical_offset(), placement.store_timestamp())?;
            if self.index.count().is_multiple_of(INDEX_PREFAULT_KEYS) {
                self.prefault_index();
            }
        }
        Ok(())
    }

    #[cold]
    fn prefault_index(&mut self) {
        if std::mem::replace(&mut self.index_prefault_considered, Instant::now()).elapsed() < INDEX_PREFAULT_WITHIN {
            match &self.chores {
                Some(chores) => _ = chores.send(Chore::PrefaultIndex),
                None => self.index.index().prefault(),
            }
        }
    }

    /// Returns the offset of the first unit that is not indexed because the disk was full.
    #[inline]
    pub(crate) fn unindexed_from(&self) -> Option<PhysicalOffset> {
        self.unindexed_from
    }

    /// Stops indexing at `offset` because the disk is full. [`catch_up_index`](Self::catch_up_index) indexes the
    /// remaining units later.
    pub(crate) fn suspend_indexing(&mut self, offset: PhysicalOffset, indexes_tags: bool) {
        (self.unindexed_from, self.owes_tag_entries) = (Some(offset), indexes_tags);
    }

    /// Indexes the units for which recovery had no disk space. After a failure it can be called again.
    pub(crate) fn catch_up_index(&mut self, log: &CommitLog) -> Result<()> {
        let Some(from) = self.unindexed_from else { return Ok(()) };
        for unit in intact_in(log, from.max(log.start())..log.end()) {
            let unit = unit?;
            self.unindexed_from = Some(unit.physical_offset());
            if !self.catalog.is_deleted(&unit) {
                let route = unit.route();
                let tag = self.owes_tag_entries.then(|| indexed_tag_hash(&unit, &route)).flatten();
                self.index.reserve(route.key_count() + usize::from(tag.is_some()))?;
                self.add_keys(route.key_hashes().chain(tag), placement_of(&unit))?;
            }
            self.unindexed_from = Some(end_of(&unit));
        }
        self.unindexed_from = None;
        Ok(())
    }
}

impl Target<'_> {
    /// Returns the queue's index among the queues of all topics, which is not its queue id. Indexes count up from 0 in
    /// the order in which the dispatcher first used the queues, as long as no topic is deleted.
    #[inline]
    pub(crate) fn number(&self) -> usize {
        self.slot.number
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Queue {
        &self.slot.queue
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        self.catalog
    }

    /// Writes out the queue's buffer if it is full. This bounds memory use when the background thread lags or the disk
    /// is full.
    #[inline]
    pub(crate) fn make_room(&mut self) -> Result<()> {
        if self.slot.buffered >= self.buffer_limit {
            self.slot.queue.write_out()?;
            self.slot.buffered = 0;
        }
        Ok(())
    }

    /// Appends the entries to the queue's in-memory buffer. When the buffer becomes half full, asks the background
    /// thread to write it to the queue's files.
    #[inline(always)]
    pub(crate) fn add_entries(&mut self, entries: impl IntoIterator<Item = Entry>) {
        let mut added = 0;
        self.slot.buffered = self.slot.queue.push_all(entries.into_iter().inspect(|_| added += 1));
        let half = self.buffer_limit / 2;
        if self.slot.buffered >= half
            && self.slot.buffered - added < half
            && let Some(chores) = self.chores
        {
            _ = chores.send(Chore::WriteOut(self.slot.queue.clone()));
        }
    }
}

/// Fails if a new topic's queues would overwrite those of another topic. The caller must hold the writer's lock.
pub(crate) fn check_new_topic(paths: &Paths, catalog: &Catalog, topic: &str) -> Result<()> {
    for other in catalog.other_spellings(topic) {
        // Write out the other topic's queues, because its directory does not exist until its first entries are written.
        catalog.queues_of(&other, None).iter().try_for_each(|(_, queue)| queue.write_out())?;
        if would_be_same(&paths.queues().join(topic), &paths.queues().join(&other))? {
            let cause = format!(
                "the topic {topic} cannot be stored beside the topic {other}, since this file system ignores case in names"
            );
            return Err(Error::in_file(ErrorKind::InvalidInput, &paths.queues(), cause));
        }
    }
    Ok(())
}

/// Returns true if the path of a deleted topic's directory now leads to the directory of another topic. This can happen
/// on a file system that ignores case.
pub(crate) fn is_directory_taken(paths: &Paths, catalog: &Catalog, deleted: &str) -> Result<bool> {
    for other in catalog.other_spellings(deleted).iter().filter(|other| catalog.has_messages(other)) {
        if Identity::are_same(&paths.queues().join(deleted), &paths.queues().join(other))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns true if the two paths lead to the same directory, or would do so once it is created.
fn would_be_same(new: &Path, other: &Path) -> Result<bool> {
    if fs::exists(new)? || fs::exists(other)? {
        return Identity::are_same(new, other);
    }
    // Neither directory exists yet, for example because one batch starts both topics. The only way to find out is to
    // create one of them.
    fs::create_dir_all(new)?;
    let outcome = Identity::are_same(new, other);
    fs::remove_dir_all(new)?;
    outcome
}
