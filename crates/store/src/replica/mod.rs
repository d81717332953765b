//! The feature `replica`: what a node of `mqsilo-cluster` needs of its store, beyond the public methods.

pub(crate) mod record;
pub(crate) mod relay;

use std::sync::Arc;
use std::time::Duration;

use self::relay::Relayed;
use crate::change::{Change, Destination, Durability, Outcome, Replication, Write};
use crate::groups::file::{PositionFile, Subscription};
use crate::{CLUSTER_TOPIC, Message, Options, Receipt, Relay, Result, Retention, Store, Timestamp, WriteRecord};

/// The values that every node must use in place of its own clock and settings when it applies a write.
#[derive(Debug)]
pub struct Stamp<'a> {
    /// The leader's time, or `None` to repeat the timestamp of the last message.
    pub time: Option<Timestamp>,
    /// For how long after a message is stored a second one with the same dedup id is dropped, as configured on the node
    /// that received the write.
    pub dedup_window: Duration,
    /// The body of an extra message that is appended to [`CLUSTER_TOPIC`] after the write's own messages. It records
    /// how far the Raft log has been applied.
    pub mark: &'a [u8],
}

#[doc(hidden)]
impl Options {
    /// For `mqsilo-cluster`: returns the options for one node's store, followed by `self`'s retention and dedup window,
    /// which the cluster applies itself. The new options take the file sizes, clock and retention from `self`, and
    /// otherwise use the defaults, so that every node writes the same bytes. Returns `None` if a disk budget is set.
    pub fn for_member(&self, max_body_bytes: usize) -> Option<(Self, Retention, Duration)> {
        let Self { segment_bytes, queue_file_entries, index_slots, index_entries, chosen, .. } = *self;
        let sizes = Self { segment_bytes, queue_file_entries, index_slots, index_entries, chosen, ..Self::new() };
        let member = Self { is_member: true, clock: self.clock.clone(), ..sizes }
            .max_body_bytes(max_body_bytes)
            .dedup_window(self.dedup_window)
            .retention(self.retention.clone());
        self.budget.is_none().then(|| (member, self.retention.clone(), self.dedup_window))
    }

    /// Returns the current time on the wall clock that these options use. Other crates of this workspace call this.
    pub fn wall_time(&self) -> crate::Timestamp {
        self.clock.wall()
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
