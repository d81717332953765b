//! What code that builds on a store, such as a work queue, needs to know about its writes.

use std::sync::Arc;
use std::time::Duration;

use crate::{Message, Result, Store};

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
        let destination = Arc::as_ptr(&self.handle.destination);
        self.local().is_ok_and(|local| local.budget.is_some() || !std::ptr::addr_eq(Arc::as_ptr(local), destination))
    }

    /// Returns a number that changes whenever a topic is deleted.
    pub fn deletion_count(&self) -> u64 {
        self.view().catalog.deletion_count()
    }
}
