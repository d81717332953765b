//! What an append returns.

use unit_codec::{Placement, Prepared};

use crate::derive::units::placement_of;
use crate::{MessageId, PhysicalOffset, QueueOffset, StoredMessage, Timestamp};

/// Where a message was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub(super) placement: Placement,
    queue_id: u32,
    size: u32,
    id: MessageId,
    is_duplicate: bool,
}

impl Receipt {
    /// The message's queue.
    pub fn queue_id(&self) -> u32 {
        self.queue_id
    }

    /// Its position in that queue.
    pub fn queue_offset(&self) -> QueueOffset {
        self.placement.queue_offset()
    }

    /// Its position in the commit log.
    pub fn physical_offset(&self) -> PhysicalOffset {
        self.placement.physical_offset()
    }

    /// The bytes that it takes up there.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// When it was stored.
    pub fn store_timestamp(&self) -> Timestamp {
        self.placement.store_timestamp()
    }

    /// The id by which RocketMQ's tools know it.
    pub fn offset_msg_id(&self) -> MessageId {
        self.id
    }

    /// Whether nothing was stored, since the message repeats a [dedup id](crate::Message::dedup_id). The rest of the
    /// receipt is then that of the first.
    pub fn is_duplicate(&self) -> bool {
        self.is_duplicate
    }

    pub(crate) fn repeated(self) -> Self {
        Self { is_duplicate: true, ..self }
    }

    pub(crate) fn for_repeat_of(first: &StoredMessage) -> Self {
        let (placement, id) = (placement_of(first), first.offset_msg_id());
        Self { placement, queue_id: first.queue_id(), size: first.size(), id, is_duplicate: true }
    }

    #[inline(always)]
    pub(super) fn new(unit: &Prepared<'_>, queue_id: u32, placement: Placement) -> Self {
        let id = unit.offset_msg_id(placement.physical_offset());
        Self { placement, queue_id, size: unit.size() as u32, id, is_duplicate: false }
    }

    pub(crate) fn end(&self) -> PhysicalOffset {
        PhysicalOffset::new(self.physical_offset().get() + u64::from(self.size))
    }
}
