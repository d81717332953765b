//! The form in which a change is stored in a cluster's Raft log.
//!
//! These types exist only for that format. The log encodes fields and variants by position, so their order must never
//! change, and new variants go at the end. The tests of `mqsilo-cluster` pin the bytes.

use serde::{Deserialize, Serialize};
use unit_codec::portable::{read_one, write_one};

use crate::catalog::Catalog;
use crate::catalog::view::View;
use crate::change::{Bounds, Condition, Move, MoveRule, Write, WriteKind};
use crate::{Message, PhysicalOffset, QueueOffset, Result};

/// Any change to a store that a cluster agrees on.
#[derive(Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub enum ChangeRecord<'a> {
    /// An append of one message. Unlike `Write`, it needs no heap allocation for a list of messages.
    Append(#[serde(borrow, serialize_with = "write_one", deserialize_with = "read_one")] Message<'a>),
    /// A batch or a transaction. Applying it only appends to the commit log.
    Write(#[serde(borrow)] WriteRecord<'a>),
    /// An administrative operation, such as deleting a topic, which changes files other than the commit log.
    Admin(#[serde(borrow)] AdminRecord<'a>),
}

impl<'a> ChangeRecord<'a> {
    /// Returns the record's messages if they can be merged with others into one batch without changing their meaning.
    pub fn as_batch(&self) -> Option<&[Message<'a>]> {
        match self {
            Self::Append(message) => Some(std::slice::from_ref(message)),
            Self::Write(write) if !write.is_transaction => Some(&write.messages),
            _ => None,
        }
    }

    /// Returns what kind of disk space the change needs. Only the node that proposes the change may rely on this.
    pub fn demand(&self) -> Demand {
        match self {
            Self::Admin(_) => Demand::Nothing,
            Self::Write(write) if write.messages.is_empty() => Demand::Nothing,
            Self::Write(write) if write.is_for_group => Demand::Consumer,
            _ => Demand::Producer,
        }
    }

    /// Returns true if the change's effect depends on the index or the queues' files, so that damage to those files can
    /// make one node decide unlike the others.
    pub fn depends_on_lookups(&self) -> bool {
        let has_id = |message: &Message<'_>| message.given_dedup_id().is_some();
        match self {
            Self::Append(message) => has_id(message),
            Self::Write(write) => {
                write.messages.iter().any(has_id)
                    || write.conditions.iter().any(|it| matches!(it, ConditionRecord::Newest { .. }))
            }
            Self::Admin(_) => true,
        }
    }
}

/// What kind of disk space a change needs. A cluster that fills up refuses producers first, so that consumers can
/// still make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// The change stores no message.
    Nothing,
    /// The change stores messages while it processes those of a group.
    Consumer,
    /// The change stores new messages.
    Producer,
}

/// A change to other files than the commit log. Each is idempotent, so a node can repeat it after a crash.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant is the public method of that name")]
pub enum AdminRecord<'a> {
    Subscribe { group: &'a str, topic: &'a str },
    RemoveGroup(&'a str),
    DeleteTopic(&'a str),
    Prune { before: PhysicalOffset, drop_unread: bool },
}

/// A batch or a transaction.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct WriteRecord<'a> {
    #[serde(borrow, with = "unit_codec::portable")]
    messages: Vec<Message<'a>>,
    #[serde(borrow)]
    conditions: Vec<ConditionRecord<'a>>,
    moves: Vec<MoveRecord>,
    /// False for a batch, which has only messages.
    is_transaction: bool,
    /// True if the write moves a group, or is made on behalf of one. It is not stored.
    #[serde(skip)]
    is_for_group: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum ConditionRecord<'a> {
    Newest { topic: &'a str, key: &'a str, expected: Option<PhysicalOffset> },
    NextOffset { topic: &'a str, queue_id: u32, expected: QueueOffset },
}

#[derive(Debug, Serialize, Deserialize)]
struct MoveRecord {
    group: String,
    topic: String,
    /// The end of the commit log on the node that proposed this change of a group's positions, at the time of the
    /// proposal. The change is skipped if the topic was deleted when the log had reached at least this offset. A store
    /// outside a cluster detects such a deletion by an in-memory id of the topic, but that id differs between nodes.
    valid_at: PhysicalOffset,
    positions: Vec<(u32, QueueOffset)>,
    rule: RuleRecord,
}

#[derive(Debug, Serialize, Deserialize)]
enum RuleRecord {
    NotBack,
    Set,
    Reset,
    Onward,
    /// The change of positions is a conflict unless the group's current position in each listed queue is within bounds.
    /// Each tuple holds a queue id, and the least and the greatest position allowed.
    Within(Vec<(u32, Option<QueueOffset>, Option<QueueOffset>)>),
}

impl<'a> WriteRecord<'a> {
    /// Returns a batch of these messages.
    pub fn batch(messages: Vec<Message<'a>>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Iterates over the topic and the consumer group of each change of positions in the write.
    pub fn moved(&self) -> impl Iterator<Item = (&str, &str)> {
        self.moves.iter().map(|it| (it.topic.as_str(), it.group.as_str()))
    }

    /// Encodes a write for the cluster, and leaves out the changes of group positions in topics that have already been
    /// deleted.
    pub(super) fn encode(write: &Write<'a>, catalog: &Catalog) -> Result<Self> {
        let mut moves = Vec::new();
        for wanted in write.moves {
            let valid_at = catalog.visible_end();
            if catalog.generation_of(&wanted.topic) != wanted.generation {
                wanted.check_may_be_void(!write.messages.is_empty())?;
                continue;
            }
            let Move { group, topic, positions, rule, .. } = wanted.clone();
            let rule = match rule {
                MoveRule::NotBack => RuleRecord::NotBack,
                MoveRule::Set => RuleRecord::Set,
                MoveRule::Reset => RuleRecord::Reset,
                MoveRule::Onward => RuleRecord::Onward,
                MoveRule::Within(bounds) => {
                    RuleRecord::Within(bounds.iter().map(|it| (it.queue_id, it.least, it.most)).collect())
                }
            };
            moves.push(MoveRecord { group, topic, valid_at, positions, rule });
        }
        let condition = |condition: &Condition<'a>| match *condition {
            Condition::Newest { topic, key, expected } => ConditionRecord::Newest { topic, key, expected },
            Condition::NextOffset { topic, queue_id, expected } => {
                ConditionRecord::NextOffset { topic, queue_id, expected }
            }
        };
        Ok(Self {
            messages: write.messages.to_vec(),
            conditions: write.conditions.iter().map(condition).collect(),
            moves,
            is_transaction: write.kind == WriteKind::Transaction,
            is_for_group: !write.moves.is_empty() || write.on_behalf_of.is_some(),
        })
    }

    /// Converts this record into a `Write` for the local store, whose open files are `view`, and passes it to `apply`.
    /// The conversion uses only state that is the same on every node of the cluster, so all nodes apply the same write.
    pub(super) fn decode<T>(&self, view: &View, apply: impl FnOnce(Write<'_>) -> Result<T>) -> Result<T> {
        let catalog = &view.catalog;
        let mut moves = Vec::new();
        for MoveRecord { group, topic, valid_at, positions, rule } in &self.moves {
            let rule = match rule {
                RuleRecord::NotBack => MoveRule::NotBack,
                RuleRecord::Set => MoveRule::Set,
                RuleRecord::Reset => MoveRule::Reset,
                RuleRecord::Onward => MoveRule::Onward,
                RuleRecord::Within(bounds) => MoveRule::Within(
                    bounds.iter().map(|&(queue_id, least, most)| Bounds { queue_id, least, most }).collect(),
                ),
            };
            let generation = catalog.generation_of(topic);
            let mut wanted =
                Move { group: group.clone(), topic: topic.clone(), generation, positions: positions.clone(), rule };
            let deleted_at = catalog.deleted_before(topic);
            if deleted_at >= *valid_at && deleted_at > view.log.start() {
                wanted.check_may_be_void(!self.messages.is_empty())?;
                continue;
            }
            let end_of = |id| catalog.queue(topic, id).map_or(0, |queue| queue.max_offset().get());
            wanted.positions.retain(|&(id, next)| end_of(id) >= next.get().max(1));
            moves.push(wanted);
        }
        let conditions = Vec::from_iter(self.conditions.iter().map(|condition| match *condition {
            ConditionRecord::Newest { topic, key, expected } => Condition::Newest { topic, key, expected },
            ConditionRecord::NextOffset { topic, queue_id, expected } => {
                Condition::NextOffset { topic, queue_id, expected }
            }
        }));
        let kind = if self.is_transaction { WriteKind::Transaction } else { WriteKind::Batch };
        apply(Write { conditions: &conditions, moves: &moves, ..Write::of(kind, &self.messages) })
    }
}
