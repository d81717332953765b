//! Finds the state that is kept for a unit's queue, by topic and queue id. Appends, replay and `verify` do that for
//! every unit, so the usual cases need no hashing.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;

/// A queue id below this is always found without hashing.
const LOW_IDS: usize = 32;

/// Maps each topic to a value `T`, and each of its queues to a value `Q`.
///
/// A lookup has two steps: [`select`](Self::select) the topic, and then [`find`](Self::find) the queue in it.
#[derive(Debug)]
pub(crate) struct QueueMap<T, Q> {
    topics: Vec<Topic<T, Q>>,
    by_name: HashMap<Arc<str>, usize>,
    /// The index in `topics` of the topic that was selected last. Most units have the topic of the unit before.
    selected: usize,
    queue_count: usize,
}

#[derive(Debug)]
struct Topic<T, Q> {
    name: Arc<str>,
    value: T,
    /// Each queue's id and value, in the order of insertion.
    slots: Vec<(u32, Q)>,
    /// The index in `slots` for each queue id.
    by_id: HashMap<u32, usize>,
    /// Repeats `by_id` for the ids below this table's length, which are then found without hashing.
    by_low_id: Vec<Option<u32>>,
}

/// Identifies a queue within one map. It is valid until a topic is removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotId {
    topic: usize,
    slot: usize,
}

impl<T, Q> QueueMap<T, Q> {
    pub(crate) fn new() -> Self {
        Self { topics: Vec::new(), by_name: HashMap::default(), selected: 0, queue_count: 0 }
    }

    #[inline(always)]
    pub(crate) fn queue_count(&self) -> usize {
        self.queue_count
    }

    /// Makes `name` the selected topic, on which `find` and `insert` then operate, and returns its value. An unknown
    /// topic is added, with the value that `new` returns.
    #[inline(always)]
    pub(crate) fn select(&mut self, name: &str, new: impl FnOnce() -> T) -> &T {
        if self.topics.get(self.selected).is_none_or(|topic| *topic.name != *name) {
            self.selected = self.find_topic(name, new);
        }
        &self.topics[self.selected].value
    }

    fn find_topic(&mut self, name: &str, new: impl FnOnce() -> T) -> usize {
        self.by_name.get(name).copied().unwrap_or_else(|| {
            let name = Arc::<str>::from(name);
            self.by_name.insert(name.clone(), self.topics.len());
            self.topics.push(Topic {
                name,
                value: new(),
                slots: Vec::new(),
                by_id: HashMap::default(),
                by_low_id: Vec::new(),
            });
            self.topics.len() - 1
        })
    }

    pub(crate) fn selected_topic(&self) -> &Arc<str> {
        &self.topics[self.selected].name
    }

    /// Looks up a queue of the topic that was last passed to [`select`](Self::select).
    #[inline(always)]
    pub(crate) fn find(&self, queue_id: u32) -> Option<SlotId> {
        self.find_in(self.selected, queue_id)
    }

    /// Looks up a queue of any topic. Unlike [`select`](Self::select), this never adds the topic, and does not change
    /// which topic later calls of `find` and `insert` operate on.
    #[inline]
    pub(crate) fn find_by_name(&self, topic: &str, queue_id: u32) -> Option<SlotId> {
        let is_selected = self.topics.get(self.selected).is_some_and(|it| *it.name == *topic);
        self.find_in(if is_selected { self.selected } else { *self.by_name.get(topic)? }, queue_id)
    }

    #[inline(always)]
    fn find_in(&self, topic: usize, queue_id: u32) -> Option<SlotId> {
        let Topic { by_low_id, by_id, .. } = &self.topics[topic];
        let slot = match by_low_id.get(queue_id as usize) {
            Some(slot) => slot.map(|slot| slot as usize),
            None => by_id.get(&queue_id).copied(),
        };
        Some(SlotId { topic, slot: slot? })
    }

    /// Adds a queue to the topic that was last passed to [`select`](Self::select). The topic must not have that queue
    /// yet.
    pub(crate) fn insert(&mut self, queue_id: u32, value: Q) -> SlotId {
        let Topic { slots, by_low_id, by_id, .. } = &mut self.topics[self.selected];
        by_id.insert(queue_id, slots.len());
        // Extend the table only in proportion to the number of queues, so that one large id takes no more memory.
        let low_ids = queue_id as usize + 1;
        if low_ids <= LOW_IDS.max(2 * slots.len()) {
            let slot_of = |id: usize| by_id.get(&(id as u32)).map(|&slot| slot as u32);
            by_low_id.extend((by_low_id.len()..low_ids).map(slot_of));
        }
        if let Some(slot) = by_low_id.get_mut(queue_id as usize) {
            *slot = Some(slots.len() as u32);
        }
        slots.push((queue_id, value));
        self.queue_count += 1;
        SlotId { topic: self.selected, slot: slots.len() - 1 }
    }

    /// Returns a queue's topic, id and value.
    pub(crate) fn entry_mut(&mut self, id: SlotId) -> (&str, u32, &mut Q) {
        let Topic { name, slots, .. } = &mut self.topics[id.topic];
        let (queue_id, value) = &mut slots[id.slot];
        (name, *queue_id, value)
    }

    /// Returns the value of the queue that was added to the same topic right after the queue `id`.
    #[inline(always)]
    pub(crate) fn after(&self, id: SlotId) -> Option<&Q> {
        self.topics[id.topic].slots.get(id.slot + 1).map(|(_, value)| value)
    }

    #[cfg(feature = "check")]
    pub(crate) fn values(&self) -> impl Iterator<Item = &Q> {
        self.topics.iter().flat_map(|topic| &topic.slots).map(|(_, value)| value)
    }

    pub(crate) fn remove_topic(&mut self, name: &str) {
        if let Some(position) = self.by_name.remove(name) {
            self.queue_count -= self.topics.swap_remove(position).slots.len();
            if let Some(moved) = self.topics.get(position) {
                self.by_name.insert(moved.name.clone(), position);
            }
        }
    }
}

impl<T, Q> Index<SlotId> for QueueMap<T, Q> {
    type Output = Q;

    #[inline(always)]
    fn index(&self, id: SlotId) -> &Q {
        &self.topics[id.topic].slots[id.slot].1
    }
}

impl<T, Q> IndexMut<SlotId> for QueueMap<T, Q> {
    #[inline(always)]
    fn index_mut(&mut self, id: SlotId) -> &mut Q {
        &mut self.topics[id.topic].slots[id.slot].1
    }
}
