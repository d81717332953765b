//! The catalog tracks which topics and queues exist, and how far readers may read.

pub(crate) mod dispatch;
pub(crate) mod entries;
pub(crate) mod queue_map;
pub(crate) mod view;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use consumequeue::Queue;
use crossbeam_utils::CachePadded;

use crate::PhysicalOffset;
use crate::dir::queue_table::{QueueState, TopicStates};
use crate::dir::state_file::State;
use crate::sync::IgnorePoison;

/// A physical offset that one thread moves and others read. Each watermark has its own cache line, because some move on
/// every append and would otherwise evict the neighbouring fields from the readers' caches.
#[derive(Debug, Default)]
struct Watermark(CachePadded<AtomicU64>);

impl Watermark {
    #[inline]
    pub(crate) fn get(&self) -> PhysicalOffset {
        PhysicalOffset::new(self.0.load(Ordering::Acquire))
    }

    #[inline]
    pub(crate) fn set(&self, offset: PhysicalOffset) {
        self.0.store(offset.get(), Ordering::Release);
    }
}

/// A queue with its topic and id.
pub(crate) type ListedQueue = (Arc<str>, u32, Arc<Queue>);

/// Distinguishes a topic from every earlier or later topic of the same name, within one catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

/// The in-memory list of a store's topics, queues and deletions, shared by the writer and the readers. An append locks
/// the catalog only when it adds a queue.
#[derive(Debug, Default)]
pub(crate) struct Catalog {
    visible: Watermark,
    ordered_from: Watermark,
    wanted_start: Watermark,
    /// The highest offset at which a topic was deleted.
    last_deletion: Watermark,
    /// See [`recreated_to`](Self::recreated_to).
    recreated_to: Watermark,
    /// Counts the deletions of topics. Readers load it for each message, so it must not share a cache line with a lock.
    deletion_count: CachePadded<AtomicU64>,
    /// Counts the changes to the set of queues.
    version: AtomicU64,
    topics: RwLock<Topics>,
    /// If this is set, the catalog is limited to these topics, and no other topic gets queues.
    only: Option<BTreeSet<String>>,
}

#[derive(Debug, Default)]
struct Topics {
    living: BTreeMap<Arc<str>, Topic>,
    /// The names in `living` that contain a capital letter, keyed by their lower-case form. This finds the topics whose
    /// directories would collide on a file system that ignores case.
    capitalized: BTreeMap<String, BTreeSet<String>>,
    /// The deleted topics, each with the offset before which its units are deleted.
    deleted: BTreeMap<String, PhysicalOffset>,
    /// A topic is removed from `deleted` once retention has removed all of its deleted units from the log. This is the
    /// highest log offset that any topic removed in this way had in `deleted`.
    forgotten: PhysicalOffset,
}

#[derive(Debug)]
struct Topic {
    generation: Generation,
    /// Units before this log offset that carry this topic's name belong to an earlier topic of the same name, which was
    /// deleted.
    floor: PhysicalOffset,
    queues: BTreeMap<u32, Arc<Queue>>,
}

impl Catalog {
    pub(crate) fn with_deletions_of(state: Option<&State>) -> Self {
        let catalog = Self::default();
        state.iter().flat_map(|state| &state.deleted).for_each(|(topic, &before)| catalog.delete(topic, before));
        catalog
    }

    pub(crate) fn limited_to(self, only: Option<BTreeSet<String>>) -> Self {
        Self { only, ..self }
    }

    #[inline]
    pub(crate) fn admits(&self, topic: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(topic))
    }

    /// Removes from this in-memory catalog all topics other than those passed to [`limited_to`](Self::limited_to). Call
    /// this only after recovery has chosen the offset from which it reads the log to rebuild queue entries, because
    /// that choice may depend on every queue.
    pub(crate) fn drop_unadmitted(&self) {
        self.write().living.retain(|topic, _| self.admits(topic));
    }

    /// Returns the offset up to which readers may read. All units before it have their queue and index entries.
    #[inline]
    pub(crate) fn visible_end(&self) -> PhysicalOffset {
        self.visible.get()
    }

    /// Lets readers read up to `end`.
    #[inline]
    pub(crate) fn publish(&self, end: PhysicalOffset) {
        self.visible.set(end);
    }

    /// Returns the log offset from which on the units' store timestamps never decrease, so that this part of the log
    /// can be searched by time.
    #[inline]
    pub(crate) fn ordered_from(&self) -> PhysicalOffset {
        self.ordered_from.get()
    }

    /// Records that the timestamps before `offset` may be out of order.
    pub(crate) fn mark_unordered_before(&self, offset: PhysicalOffset) {
        self.ordered_from.set(offset.max(self.ordered_from.get()));
    }

    /// Returns the offset at which the log would start if the last run of retention had not kept segments that a
    /// consumer group or a broker still needs.
    pub(crate) fn wanted_start(&self) -> PhysicalOffset {
        self.wanted_start.get()
    }

    pub(crate) fn set_wanted_start(&self, start: PhysicalOffset) {
        self.wanted_start.set(start);
    }

    /// Lets readers read up to `end`, where the recovered log ends. Also lowers `ordered_from` and the offsets of topic
    /// deletions to `end`, because they may have been recorded before the log lost its tail.
    pub(crate) fn end_recovery(&self, end: PhysicalOffset) {
        self.ordered_from.set(self.ordered_from.get().min(end));
        self.limit_deletions(end);
        self.publish(end);
    }

    /// Returns a log offset that is past the start of the first message of every recreated topic, which is a topic that
    /// was deleted and then appended to again. Syncing the log to this offset makes those messages durable.
    pub(crate) fn recreated_to(&self) -> PhysicalOffset {
        self.recreated_to.get()
    }

    pub(crate) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn deletion_count(&self) -> u64 {
        self.deletion_count.load(Ordering::Acquire)
    }

    /// Returns a number that changes if the topic is deleted and created again, so that a caller can detect that.
    /// Returns `None` if the topic currently has no queue.
    pub(crate) fn generation_of(&self, topic: &str) -> Option<Generation> {
        self.read().living.get(topic).map(|topic| topic.generation)
    }

    pub(crate) fn queue(&self, topic: &str, queue_id: u32) -> Option<Arc<Queue>> {
        self.read().living.get(topic)?.queues.get(&queue_id).cloned()
    }

    /// Returns all queues of a topic, or just the one with the id `only`. A queue can be empty if the append that
    /// created it was refused.
    pub(crate) fn queues_of(&self, topic: &str, only: Option<u32>) -> Vec<(u32, Arc<Queue>)> {
        let topics = self.read();
        let ids = only.map_or(0..=u32::MAX, |id| id..=id);
        let queues = topics.living.get(topic).into_iter().flat_map(|topic| topic.queues.range(ids.clone()));
        queues.map(|(&id, queue)| (id, queue.clone())).collect()
    }

    /// Returns every queue, sorted by topic and id.
    pub(crate) fn queues(&self) -> Vec<ListedQueue> {
        self.queues_with_prefix("")
    }

    /// Returns the queues of the topics whose names start with `prefix`.
    pub(crate) fn queues_with_prefix(&self, prefix: &str) -> Vec<ListedQueue> {
        let mut all = Vec::new();
        let topics = self.read();
        let from_prefix = topics.living.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        for (topic, Topic { queues, .. }) in from_prefix.take_while(|(topic, _)| topic.starts_with(prefix)) {
            all.extend(queues.iter().map(|(&id, queue)| (topic.clone(), id, queue.clone())));
        }
        all
    }

    pub(crate) fn has_messages(&self, topic: &str) -> bool {
        self.read()
            .living
            .get(topic)
            .is_some_and(|topic| topic.queues.values().any(|queue| queue.max_offset().get() > 0))
    }

    /// Returns the existing topics whose names differ from `topic` only in the case of their letters.
    pub(crate) fn other_spellings(&self, topic: &str) -> Vec<String> {
        let (topics, lower) = (self.read(), topic.to_ascii_lowercase());
        let spellings = topics.capitalized.get(&lower).into_iter().flatten().chain([&lower]);
        spellings.filter(|name| *name != topic && topics.living.contains_key(name.as_str())).cloned().collect()
    }

    pub(crate) fn add(&self, topic: &str, queue_id: u32, queue: Arc<Queue>) {
        let mut topics = self.write();
        if topic.bytes().any(|byte| byte.is_ascii_uppercase()) && !topics.living.contains_key(topic) {
            topics.capitalized.entry(topic.to_ascii_lowercase()).or_default().insert(topic.to_owned());
        }
        if topics.deleted.contains_key(topic) && !topics.living.contains_key(topic) {
            self.recreated_to.set((self.visible_end().get() + 1).into());
        }
        let new = Topic { generation: Generation(self.version()), floor: topics.forgotten, queues: BTreeMap::new() };
        topics.living.entry(topic.into()).or_insert(new).queues.insert(queue_id, queue);
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Drops a topic's queues, and hides its units before `offset`.
    pub(crate) fn delete(&self, topic: &str, offset: PhysicalOffset) {
        let mut topics = self.write();
        topics.living.remove(topic);
        if let Entry::Occupied(mut spellings) = topics.capitalized.entry(topic.to_ascii_lowercase()) {
            spellings.get_mut().remove(topic);
            if spellings.get().is_empty() {
                spellings.remove();
            }
        }
        topics.deleted.insert(topic.to_owned(), offset);
        self.last_deletion.set(offset.max(self.last_deletion.get()));
        self.deletion_count.fetch_add(1, Ordering::Release);
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Drops the record of each topic deletion whose units all lie before `log_start` and so have left the log, so that
    /// records of short-lived topics do not accumulate.
    pub(crate) fn forget_deletions(&self, log_start: PhysicalOffset) {
        let Topics { living, deleted, forgotten, .. } = &mut *self.write();
        deleted.retain(|name, &mut before| {
            if before <= log_start {
                *forgotten = before.max(*forgotten);
                if let Some(topic) = living.get_mut(name.as_str()) {
                    topic.floor = before;
                }
            }
            before > log_start
        });
    }

    /// Lowers the offsets of all topic deletions to at most `log_end`. A deletion hides the topic's units before its
    /// offset. If the log has lost its tail, an offset beyond its end would also hide the new units that are written
    /// there.
    pub(crate) fn limit_deletions(&self, log_end: PhysicalOffset) {
        self.write().deleted.values_mut().for_each(|offset| *offset = log_end.min(*offset));
        self.last_deletion.set(log_end.min(self.last_deletion.get()));
    }

    pub(crate) fn deletions(&self) -> BTreeMap<String, PhysicalOffset> {
        self.read().deleted.clone()
    }

    /// Returns the offset before which the topic's units are deleted, or zero if no deletion of it is recorded.
    pub(crate) fn deleted_before(&self, topic: &str) -> PhysicalOffset {
        self.read().deleted.get(topic).copied().unwrap_or_default()
    }

    #[inline]
    pub(crate) fn is_deleted(&self, unit: &crate::StoredMessage) -> bool {
        let offset = unit.physical_offset();
        offset < self.last_deletion.get() && offset < self.hidden_before(unit.topic())
    }

    /// Returns the log offset before which the topic's units are hidden from readers because the topic was deleted. A
    /// topic is removed from `deleted` once retention has removed the segments with its deleted units. Those units must
    /// stay hidden even then, because a scan that is in progress can still be reading such a segment.
    fn hidden_before(&self, topic: &str) -> PhysicalOffset {
        let topics = self.read();
        let floor = || topics.living.get(topic).map_or(topics.forgotten, |topic| topic.floor);
        topics.deleted.get(topic).copied().unwrap_or_else(floor)
    }

    fn read(&self) -> RwLockReadGuard<'_, Topics> {
        self.topics.read().ignore_poison()
    }

    fn write(&self) -> RwLockWriteGuard<'_, Topics> {
        self.topics.write().ignore_poison()
    }
}

pub(crate) fn queue_states(catalog: &Catalog) -> TopicStates {
    let mut topics = TopicStates::new();
    for (topic, id, queue) in catalog.queues() {
        if let Some(state) = QueueState::of(&queue) {
            topics.entry(topic.to_string()).or_default().insert(id, state);
        }
    }
    topics
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_deletions_whose_units_have_left_the_log_are_forgotten() {
        let catalog = Catalog::default();
        [("a", 99), ("b", 100), ("c", 101)].into_iter().for_each(|(topic, at)| catalog.delete(topic, at.into()));
        catalog.forget_deletions(100.into());
        assert_eq!(catalog.deletions(), [("c".to_owned(), 101.into())].into());
    }
}
