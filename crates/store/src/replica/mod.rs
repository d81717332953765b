//! The feature `replica`: what a node of `mqsilo-cluster` needs of its store, beyond the public methods.

#[cfg(feature = "check")]
pub(crate) mod mend;
pub(crate) mod record;
pub(crate) mod relay;

use std::sync::Arc;
use std::time::Duration;

use self::relay::Relayed;
use crate::budget::examine::oldest_without_group;
use crate::change::{Change, Destination, Durability, Outcome, Replication, Write};
use crate::groups::file::{PositionFile, Subscription};
use crate::units::last_entry;
use crate::{
    Bytes, CLUSTER_TOPIC, Clock, Message, Options, PhysicalOffset, Receipt, Relay, Result, Retention, Store, Timestamp,
    WhenFull, WriteRecord,
};

/// The values that every node must use in place of its own clock and settings when it applies a write.
#[derive(Debug)]
pub struct Stamp<'a> {
    /// The leader's time, or `None` to repeat the timestamp of the last message.
    pub time: Option<Timestamp>,
    /// For how long after a message is stored a second one with the same dedup id is dropped.
    pub dedup_window: Duration,
    /// The body of an extra message that is appended to [`CLUSTER_TOPIC`] after the write's own messages. It records
    /// how far the Raft log has been applied.
    pub mark: &'a [u8],
}

#[doc(hidden)]
impl Options {
    /// For `mqsilo-cluster`: returns the options for one node's store. They take the file sizes and the clock from
    /// `self`, and otherwise use the defaults, so that every node writes the same bytes. The retention and the budget
    /// only determine the file sizes of a new store, because the cluster applies its limits itself.
    pub fn for_member(&self, max_body_bytes: usize) -> Self {
        let Self { segment_bytes, queue_file_entries, index_slots, index_entries, chosen, budget, .. } = *self;
        let sizes = Self { segment_bytes, queue_file_entries, index_slots, index_entries, chosen, ..Self::new() };
        Self { is_member: true, clock: self.clock.clone(), budget, ..sizes }
            .max_body_bytes(max_body_bytes)
            .retention(self.retention.clone())
    }

    /// For `mqsilo-cluster`: returns the retention, the dedup window and the disk budget.
    pub fn limits(&self) -> (&Retention, Duration, Option<(u64, WhenFull)>) {
        (&self.retention, self.dedup_window, self.budget.map(|budget| (budget.bytes, budget.when_full)))
    }

    /// For `mqsilo-cluster`: returns the clock.
    pub fn given_clock(&self) -> &Clock {
        &self.clock
    }
}

#[doc(hidden)]
impl Retention {
    /// For `mqsilo-cluster`: returns the values of `keep_for`, `keep_bytes`, `drop_unread` and `drop_before`.
    pub fn limits(&self) -> (Option<Duration>, Option<u64>, bool, PhysicalOffset) {
        (self.keep_for, self.keep_bytes, self.drop_unread, self.drop_before)
    }
}

#[doc(hidden)]
impl Store {
    /// Returns another handle to this store, which passes each change to the cluster through `relay` instead of writing
    /// it to the store directly.
    pub fn relayed(&self, relay: Arc<dyn Relay>) -> Self {
        self.redirected(Arc::new(Relayed { relay, store: self.redirected(self.handle.destination.clone()) }))
    }

    /// Applies a write that the cluster has agreed on, and in the same transaction appends a message to
    /// [`CLUSTER_TOPIC`] whose body is `stamp.mark`. Stores with the same contents end up with the same bytes.
    pub fn apply(&self, record: &WriteRecord<'_>, stamp: &Stamp<'_>) -> Result<Vec<Receipt>> {
        let Stamp { time, dedup_window, mark } = *stamp;
        let replication = Replication { time, dedup_window, progress: Message::new(CLUSTER_TOPIC, mark) };
        record.decode(&self.view(), |write| {
            let write = Write { replication: Some(&replication), ..write };
            // Pass `Awaited` so that, if another thread holds the write lock, this one blocks on it at once instead of
            // sleeping and retrying. `Awaited` leaves the sync to the caller, and none is done here, because the Raft
            // log already makes the write durable.
            let mut outcome = Outcome::default();
            self.local()?.apply(Change::Write(&write), Durability::Awaited, &mut outcome)?;
            Ok(outcome.receipts.into_vec())
        })
    }

    /// Returns the bytes that the last [`apply`](Self::apply) has added to the log. They are empty if there was none.
    pub fn last_applied_bytes(&self) -> Result<Bytes> {
        let view = self.view();
        let last = view.catalog.queue(CLUSTER_TOPIC, 0).map(|queue| last_entry(&queue)).transpose()?.flatten();
        // A store that has left a cluster may have dropped that record, or have other messages in its topic.
        let last = last.map(|entry| entry.physical_offset()).filter(|&offset| offset >= view.log.start());
        let mut cursor = view.log.cursor();
        let span = last.map(|offset| cursor.read(offset)).transpose()?.and_then(|unit| unit.span());
        let Some(span) = span.filter(|span| span.start <= span.end) else { return Ok(Vec::new().into()) };
        Ok(cursor.bytes(span.start, (span.end.get() - span.start.get()) as usize)?)
    }

    /// Returns the size of the log's segments.
    pub fn segment_bytes(&self) -> u64 {
        self.view().log.segment_bytes()
    }

    /// Returns the start of the first segment that has a message of a topic that no group reads.
    pub fn first_segment_without_group(&self) -> Result<Option<PhysicalOffset>> {
        let oldest = oldest_without_group(&self.local()?.parts)?;
        Ok(oldest.map(|(offset, _)| (offset.get() - offset.get() % self.segment_bytes()).into()))
    }

    /// Makes the callers of [`wait_for_room`](Self::wait_for_room) check the cluster's budget again.
    pub fn notify_of_room(&self) {
        self.handle.current.waiters.room.notify();
    }

    /// Durably removes every group's positions in a topic.
    pub fn unsubscribe_all(&self, topic: &str) -> Result<()> {
        self.positions.check()?;
        self.positions.table().remove(|subscription| subscription.topic() == topic);
        self.positions.save()
    }

    /// Returns a checksum of the state that cannot be derived from the log's messages: the log's start offset, the
    /// topic deletions and the consumer groups' positions. Changing a group's positions XORs the checksum with that
    /// group's old and new [`digest_of`](Self::digest_of).
    pub fn digest(&self) -> u32 {
        let view = self.view();
        let mut crc = crc32fast::Hasher::new();
        crc.update(&view.log.start().get().to_be_bytes());
        for (topic, before) in view.catalog.deletions().iter().filter(|(_, before)| **before > view.log.start()) {
            crc.update(topic.as_bytes());
            crc.update(&before.get().to_be_bytes());
        }
        let table = self.positions.table();
        let groups = table.file().into_iter().flat_map(|file| file.table.keys().map(move |it| digest(file, it)));
        groups.fold(crc.finalize(), |all, one| all ^ one)
    }

    /// Returns a checksum of a group's positions in a topic, or 0 if the group has not subscribed.
    pub fn digest_of(&self, topic: &str, group: &str) -> u32 {
        self.positions.table().file().map_or(0, |file| digest(file, &Subscription::new(topic, group)))
    }
}

/// Returns a checksum of one subscription's positions, or 0 if there is no such subscription. Nodes store it in their
/// logs, so it must be the same in every release. It is therefore computed from the positions' file form, which is
/// fixed.
fn digest(file: &PositionFile, subscription: &Subscription) -> u32 {
    let Some(offsets) = file.stored_offsets(subscription) else { return 0 };
    let mut crc = crc32fast::Hasher::new();
    crc.update(subscription.as_stored().as_bytes());
    for (id, offset) in offsets {
        crc.update([id.into(), offset].map(i64::to_be_bytes).as_flattened());
    }
    crc.finalize()
}
