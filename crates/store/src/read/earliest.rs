//! Finds which of a reader's queues has the earliest next message.

use std::hint::select_unpredictable;

use crate::PhysicalOffset;

/// The offset that stands for a queue without a next message.
const NONE: u64 = u64::MAX;

/// A tournament tree over the physical offset of each queue's next message. An update takes the same steps whatever the
/// offsets are. A binary heap would branch on them, and queues in random order make those branches unpredictable.
#[derive(Debug)]
pub(super) struct Earliest {
    /// Each node is an offset and the index of its queue. The second half holds the leaves, one for each queue. Node
    /// `n` in the first half is the earlier of the nodes `2n` and `2n + 1`, so node 1 is the earliest of all.
    nodes: Vec<(u64, usize)>,
}

impl Earliest {
    /// Creates a tree for this many queues, none of which has a next message.
    pub(super) fn new(queues: usize) -> Self {
        Self { nodes: vec![(NONE, 0); 2 * queues.max(1)] }
    }

    /// Records where the next message of the queue with this index is, or that the queue has none.
    #[inline(always)]
    pub(super) fn set(&mut self, queue: usize, next: Option<PhysicalOffset>) {
        let mut at = self.nodes.len() / 2 + queue;
        let mut earliest = (next.map_or(NONE, PhysicalOffset::get), queue);
        while at > 1 {
            self.nodes[at] = earliest;
            let sibling = self.nodes[at ^ 1];
            earliest = select_unpredictable(sibling.0 < earliest.0, sibling, earliest);
            at /= 2;
        }
        self.nodes[1] = earliest;
    }

    /// Returns the index of the queue whose next message is the earliest in the log.
    #[inline(always)]
    pub(super) fn queue(&self) -> Option<usize> {
        let (offset, queue) = self.nodes[1];
        (offset != NONE).then_some(queue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_queue_is_found_among_any_number_of_queues() {
        let mut random = fastrand::Rng::with_seed(1);
        for queues in 1..40 {
            let (mut tree, mut offsets) = (Earliest::new(queues), vec![None; queues]);
            for _ in 0..200 {
                let (queue, next) = (random.usize(..queues), random.bool().then(|| random.u64(..1 << 62).into()));
                tree.set(queue, next);
                offsets[queue] = next;
                let expected = (0..queues).filter(|&it| offsets[it].is_some()).min_by_key(|&it| offsets[it]);
                assert_eq!(tree.queue(), expected);
            }
        }
    }
}
