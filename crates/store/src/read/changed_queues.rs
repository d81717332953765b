//! Tracks in which queues a reader has moved, so that a commit takes time in proportion to what was read.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::groups::links::ChangeCursor;

/// The list is cleared once it has this many elements for each queue, and the next commit then covers all queues. A
/// longer list would make such commits rarer, and take more memory.
const NOTES_PER_QUEUE: usize = 16;

/// The source of unique values for [`ChangedQueues::epoch`].
static NEXT_EPOCH: AtomicU64 = AtomicU64::new(0);

/// Records the queues in which a reader's position may have changed. Nothing is recorded for a reader of one queue.
#[derive(Debug, Default)]
pub(super) struct ChangedQueues {
    /// The number of queues that the reader has.
    queues: usize,
    /// An id for the current contents of `list`, which is renewed when the list is cleared. It is unique among all
    /// readers, so a saved position in one list is never applied to another.
    epoch: u64,
    /// The queues that the reader has accessed, and in which its read position may therefore have advanced, as indices
    /// into the reader's list of queues. Each access adds an element, so an index can repeat.
    list: Vec<usize>,
}

impl ChangedQueues {
    /// Clears the list and invalidates all positions in it that [`mark`](Self::mark) has returned. `queues` is the
    /// reader's number of queues.
    #[cold]
    pub(super) fn restart(&mut self, queues: usize) {
        self.queues = queues;
        self.list.clear();
        self.epoch = NEXT_EPOCH.fetch_add(1, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn note(&mut self, queue: usize) {
        if self.queues > 1 {
            if self.list.len() >= NOTES_PER_QUEUE * self.queues {
                self.restart(self.queues);
            }
            self.list.push(queue);
        }
    }

    /// Returns the current end of the list, from which [`since`](Self::since) can later tell what was added. Returns
    /// `None` if no list is kept.
    pub(super) fn mark(&self) -> Option<ChangeCursor> {
        (self.queues > 1).then_some(ChangeCursor { epoch: self.epoch, moves: self.list.len() })
    }

    /// Returns the indices of the queues in which the reader's position may have changed since [`mark`](Self::mark)
    /// returned `mark`. Returns `None` if the list has been cleared since, or if looking at all queues is no more work.
    pub(super) fn since(&self, mark: ChangeCursor) -> Option<&[usize]> {
        self.list.get(mark.moves..).filter(|changed| mark.epoch == self.epoch && changed.len() < self.queues)
    }
}
