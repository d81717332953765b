//! What code that builds on a store, such as a work queue, needs to know about its writes.

use std::sync::Arc;
use std::time::Duration;

use crate::{Message, QueueOffset, Result, Store};

#[doc(hidden)]
impl Store {
    /// Returns for how long a dedup id makes another message with that id a duplicate.
    pub fn dedup_window(&self) -> Duration {
        self.options.dedup_window
    }

    /// Validates a message as an append does. Returns false if the message would get no queue entry, because it is
    /// flagged as a prepared or rolled-back transactional message.
    pub fn would_queue(&self, message: &Message<'_>) -> Result<bool> {
        Ok(self.options.encoder.prepare(message)?.route().is_queued())
    }

    /// Returns true if an ordinary write can take long, because it waits for a cluster or for room in a disk budget.
    pub fn writes_can_wait(&self) -> bool {
        self.is_shared() || self.local().is_ok_and(|local| local.budget.is_some())
    }

    /// Returns true if other processes write to the same log, as the nodes of a cluster do.
    pub fn is_shared(&self) -> bool {
        let destination = Arc::as_ptr(&self.handle.destination);
        self.local().is_ok_and(|local| !std::ptr::addr_eq(Arc::as_ptr(local), destination))
    }

    /// Returns true if this handle can write only for as long as its node leads a cluster.
    pub fn is_leading(&self) -> bool {
        self.handle.destination.is_leading()
    }

    /// Returns the offset that the next message of a queue gets.
    pub fn queue_end(&self, topic: &str, queue_id: u32) -> QueueOffset {
        self.view().catalog.queue(topic, queue_id).map_or(QueueOffset::ZERO, |queue| queue.max_offset())
    }

    /// Returns a number that changes whenever a topic is deleted.
    pub fn deletion_count(&self) -> u64 {
        self.view().catalog.deletion_count()
    }
}
