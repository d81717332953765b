//! The changes that can be made to a store, and the one function through which they all pass.
//!
//! Every public method that modifies a store builds a [`Change`] and calls [`Handle::apply`]. The handle's
//! [`Destination`] carries the change out: `store/local.rs` on this store's own files, or `replica/relay.rs` through a
//! cluster.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use unit_codec::{Placement, Prepared};

use crate::catalog::Generation;
use crate::catalog::view::Current;
use crate::groups::file::Subscription;
use crate::jobs::is_hold_group;
use crate::syncer::Syncer;
use crate::units::placement_of;
use crate::{
    Error, Message, MessageId, PhysicalOffset, Pruned, QueueOffset, Result, Retention, StoredMessage, Timestamp,
};

/// A request to modify the store.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// A [`Write`] of one message. It has its own variant so that the compiler can specialize the write path for it.
    Append(&'a Message<'a>),
    Write(&'a Write<'a>),
    /// Moves a group forward to where one of its readers is, outside a transaction.
    Commit(&'a Commit<'a>),
    /// Sets a group's positions, outside a transaction.
    MoveGroup(&'a Move),
    Subscribe {
        group: &'a str,
        topic: &'a str,
    },
    RemoveGroup(&'a str),
    DeleteTopic(&'a str),
    Prune(&'a Retention),
    /// Makes all earlier writes durable.
    Sync,
}

/// Messages and new positions for consumer groups that take effect atomically, provided that the conditions hold.
#[derive(Clone, Copy)]
pub(crate) struct Write<'a> {
    pub(crate) kind: WriteKind,
    pub(crate) messages: &'a [Message<'a>],
    pub(crate) conditions: &'a [Condition<'a>],
    pub(crate) moves: &'a [Move],
    /// A consumer group whose messages this write processes, although the write does not change the group's positions.
    /// Part of the disk budget is reserved for writes that advance a group, and naming a group here lets this write use
    /// that part too.
    pub(crate) on_behalf_of: Option<&'a str>,
    /// Set when a cluster's node applies a write that the cluster has agreed on.
    pub(crate) replication: Option<&'a Replication<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteKind {
    /// One message.
    Single,
    /// Messages that a crash keeps or drops together.
    Batch,
    /// Atomic like a batch. Recovery also rolls it back if the crash lost anything that precedes it in the log, so that
    /// it never outlives a message that it has read or checked.
    Transaction,
}

/// The values that every node of a cluster uses in place of its own clock and settings, so that all store the same
/// bytes.
pub(crate) struct Replication<'a> {
    /// The store timestamp for the write's messages, taken from the Raft leader's clock. `None` means that they get the
    /// same timestamp as the last message in the store.
    pub(crate) time: Option<Timestamp>,
    pub(crate) dedup_window: Duration,
    /// An internal message that is stored after the write's own messages, in the same transaction. Its body records how
    /// far the node has applied the Raft log.
    pub(crate) progress: Message<'a>,
}

impl<'a> Write<'a> {
    /// Returns a write with no conditions and no moves.
    #[inline(always)]
    pub(crate) fn of(kind: WriteKind, messages: &'a [Message<'a>]) -> Self {
        Self { kind, messages, conditions: &[], moves: &[], on_behalf_of: None, replication: None }
    }

    #[inline(always)]
    pub(crate) fn urgency(&self) -> Urgency {
        match self.on_behalf_of {
            Some(group) if is_hold_group(group) => Urgency::Routine,
            None if self.moves.is_empty() => Urgency::Plain,
            _ => Urgency::FreesRoom,
        }
    }
}

/// Decides how much of the last free space a write may take, under a disk budget or on a full disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// The write only adds messages, so it is the first to be refused.
    Plain,
    /// The write has records that a work queue can keep in memory until there is room.
    Routine,
    /// The write lets a consumer group advance, after which old segments can be dropped. It may take all the space.
    FreesRoom,
}

/// What a transaction expects of the store. The writer checks it under its lock.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Condition<'a> {
    /// The newest message with the key is stored at `expected`, or with `None` no message has the key.
    Newest { topic: &'a str, key: &'a str, expected: Option<PhysicalOffset> },
    /// The queue's next message gets the offset `expected`.
    NextOffset { topic: &'a str, queue_id: u32, expected: QueueOffset },
}

/// A group's new positions in one topic.
#[derive(Clone, Debug)]
pub(crate) struct Move {
    pub(crate) group: String,
    pub(crate) topic: String,
    /// The topic's generation when the move was created. Deleting the topic changes its generation, and the move is
    /// then not applied.
    pub(crate) generation: Option<Generation>,
    pub(crate) positions: Vec<(u32, QueueOffset)>,
    pub(crate) rule: MoveRule,
}

/// Decides, from a consumer group's current positions, whether a [`Move`] may set its new ones.
#[derive(Clone, Debug)]
pub(crate) enum MoveRule {
    /// Fails with a conflict if the group is already past the new position. This rule is only read from Raft logs that
    /// mqsilo's release 2 wrote.
    NotBack,
    /// Sets the new positions unconditionally, whether that moves the group forward or back.
    Set,
    /// Like `Set`, but readers of the group that were opened before this reset can no longer commit afterwards.
    Reset,
    /// Fails with a conflict if the group is already past the new position. It also fails if the group is exactly at
    /// that position, and the transaction stores messages but changes no group's position.
    Onward,
    /// Fails with a conflict unless the group's current positions are within these bounds. In a queue where the group
    /// is already past the new position, it stays where it is.
    Within(Vec<Bounds>),
}

/// The range in which a group's position in one queue must be. A missing position counts as less than any other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) queue_id: u32,
    pub(crate) least: Option<QueueOffset>,
    /// `None` means no upper bound.
    pub(crate) most: Option<QueueOffset>,
}

impl Move {
    pub(crate) fn conflict(&self, queue_id: u32, found: Option<QueueOffset>) -> Error {
        Error::of_position(&self.group, &self.topic, queue_id, found)
    }

    /// Checks that this update of a group's positions may be skipped, given that its topic has been deleted.
    ///
    /// Fails with a conflict if the rule is `Onward` or `Within` and the same write stores messages. Those rules check
    /// the group's position to detect that another reader has already stored the same messages. The positions were
    /// deleted with the topic, so that check can no longer be made.
    pub(crate) fn check_may_be_void(&self, stores_messages: bool) -> Result<()> {
        match (&self.rule, self.positions.first()) {
            (MoveRule::Onward | MoveRule::Within(_), Some(&(queue_id, _))) if stores_messages => {
                Err(self.conflict(queue_id, None))
            }
            _ => Ok(()),
        }
    }
}

/// How far a reader has read, for a commit outside a transaction.
pub(crate) struct Commit<'a> {
    pub(crate) subscription: &'a Subscription,
    /// Identifies the topic that the reader has read, so that the commit is not applied to a new topic of the same name
    /// if that one has been deleted since.
    pub(crate) generation: Option<Generation>,
    /// The reader's positions in at least those queues that it has read since its last commit.
    pub(crate) changed: &'a [(u32, QueueOffset)],
    /// Returns the reader's positions in all queues.
    pub(crate) all: &'a dyn Fn() -> Vec<(u32, QueueOffset)>,
    /// Returns the id of a queue in which the group's position was reset while the reader was open, if any. Call it
    /// while holding the lock on the groups' positions, because otherwise a reset can happen right after the call.
    pub(crate) reset_in: &'a dyn Fn() -> Option<u32>,
}

/// When the caller of a change needs it to be durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    /// The caller does not wait for the disk.
    Later,
    /// The change is durable when the call returns.
    Now,
    /// The call returns at once, and the caller then awaits a future.
    Awaited,
}

/// One receipt for each message of a write. A single receipt needs no allocation.
pub(crate) type Receipts = SmallVec<[Receipt; 1]>;

/// The result of a change. Each kind of change fills in only the fields that concern it.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) receipts: Receipts,
    /// For `Change::DeleteTopic` and `Change::Commit`: true if the topic to delete, or to commit positions in, existed.
    pub(crate) had_topic: bool,
    pub(crate) pruned: Option<Box<Pruned>>,
    /// The offset up to which the local log must be synced to make the change durable, if the caller asked for that.
    pub(crate) sync_to: Option<PhysicalOffset>,
    /// Set if an [awaited](Durability::Awaited) write was sent to a cluster. The future resolves to the write's
    /// receipts once the cluster has answered, and the field `receipts` stays empty.
    pub(crate) in_flight: Option<Pin<Box<dyn Future<Output = Result<Receipts>> + Send>>>,
}

/// Carries out a store's changes, either on the store's own files or by sending them to a cluster.
pub(crate) trait Destination: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Carries out a change, and fills in `outcome`. Returning the outcome instead would copy it several times per
    /// append.
    fn apply(&self, change: Change<'_>, durability: Durability, outcome: &mut Outcome) -> Result<()>;

    /// Returns the reason why this destination no longer accepts changes, or `None` if it still does. The default suits
    /// a destination that accepts changes for as long as the store is open.
    fn ended(&self) -> Option<Error> {
        None
    }

    /// Returns true if this destination accepts changes only for as long as its node leads a cluster.
    fn is_leading(&self) -> bool {
        false
    }

    /// Returns true if a cluster's disk budget is used up. A store's own budget is not considered.
    fn is_over_budget(&self) -> bool {
        false
    }
}

/// The part of an open store that its readers, groups and futures share. It can outlive the `Store`.
#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub(crate) root: PathBuf,
    pub(crate) is_writable: bool,
    pub(crate) is_following: bool,
    pub(crate) current: Arc<Current>,
    pub(crate) syncer: Arc<Syncer>,
    pub(crate) destination: Arc<dyn Destination>,
}

impl Handle {
    /// Routes a change to this store's files or to its cluster, and syncs the log if `durability` requires it.
    #[inline(always)]
    pub(crate) fn apply(&self, change: Change<'_>, durability: Durability) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        self.apply_into(change, durability, &mut outcome)?;
        Ok(outcome)
    }

    /// Like [`apply`](Self::apply), but `outcome` is also filled in if the change took effect and then could not be made
    /// durable.
    #[inline(always)]
    pub(crate) fn apply_into(&self, change: Change<'_>, durability: Durability, outcome: &mut Outcome) -> Result<()> {
        self.destination.apply(change, durability, outcome)?;
        match (durability, outcome.sync_to) {
            (Durability::Now, Some(end)) => self.syncer.sync_to(end),
            _ => Ok(()),
        }
    }

    /// Applies the append of one message, and returns its receipt.
    #[inline(always)]
    pub(crate) fn append(&self, message: &Message<'_>, durability: Durability) -> Result<Receipt> {
        let mut outcome = Outcome::default();
        self.apply_into(Change::Append(message), durability, &mut outcome)?;
        Ok(outcome.receipts[0])
    }

    /// Applies a write at once, and returns a future that resolves to its receipts when the write is durable.
    pub(crate) fn start(&self, change: Change<'_>) -> Result<impl Future<Output = Result<Receipts>> + Send + use<>> {
        let Outcome { receipts, sync_to, in_flight, .. } = self.apply(change, Durability::Awaited)?;
        let synced = sync_to.map(|end| self.syncer.clone().synced_to(end));
        Ok(async move {
            if let Some(synced) = synced {
                synced.await?;
            }
            match in_flight {
                Some(answer) => answer.await,
                None => Ok(receipts),
            }
        })
    }

    /// Fails if the store is read-only or closed. Call this before validating a change against the store's topics and
    /// queues, because a closed store's copy of those is stale and would give a misleading error.
    pub(crate) fn check_writable(&self) -> Result<()> {
        if !self.is_writable {
            return Err(Error::read_only(&self.root));
        }
        self.destination.ended().or_else(|| self.current.waiters.ended().cloned()).map_or(Ok(()), Err)
    }

    pub(crate) fn is_same_store(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.current, &other.current)
    }
}

/// Where a message was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    placement: Placement,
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

    /// The message's offset in its queue.
    pub fn queue_offset(&self) -> QueueOffset {
        self.placement.queue_offset()
    }

    /// The message's offset in the commit log.
    pub fn physical_offset(&self) -> PhysicalOffset {
        self.placement.physical_offset()
    }

    /// The number of bytes that the message takes up in the commit log.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The time at which the message was stored.
    pub fn store_timestamp(&self) -> Timestamp {
        self.placement.store_timestamp()
    }

    /// The id by which RocketMQ's tools look the message up.
    pub fn offset_msg_id(&self) -> MessageId {
        self.id
    }

    /// Returns true if nothing was stored, because the message repeats a [dedup id](crate::Message::dedup_id). The rest
    /// of the receipt then describes the earlier message with that id.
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
    pub(crate) fn new(unit: &Prepared<'_>, queue_id: u32, placement: Placement) -> Self {
        let id = unit.offset_msg_id(placement.physical_offset());
        Self { placement, queue_id, size: unit.size() as u32, id, is_duplicate: false }
    }

    pub(crate) fn end(&self) -> PhysicalOffset {
        PhysicalOffset::new(self.physical_offset().get() + u64::from(self.size))
    }
}
