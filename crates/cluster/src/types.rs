//! The types that Raft replicates, and the ids that identify nodes to Raft.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use bytes::Bytes;
use mqsilo::{ChangeRecord, Result, Timestamp};
use openraft::BasicNode;
use openraft::type_config::alias::{CommittedLeaderIdOf, EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use serde::{Deserialize, Serialize};

use crate::Settings;
use crate::error::damaged;

/// The limit on the encoded size of one call, including its messages' keys and properties.
pub(crate) const MAX_CALL_BYTES: usize = 16 << 20;
/// The size at which a batch is closed: no more calls are added to a proposal, and no more entries to a replication
/// request.
pub(crate) const BATCH_BYTES: usize = 2 << 20;

openraft::declare_raft_types!(pub(crate) Types: D = Proposal, R = (), NodeId = u64, Node = BasicNode);

pub(crate) type Entry = EntryOf<Types>;
pub(crate) type LogId = LogIdOf<Types>;
pub(crate) type Vote = VoteOf<Types>;
pub(crate) type Membership = StoredMembershipOf<Types>;
/// Identifies one period of leadership, by the Raft term and the leader's Raft id.
pub(crate) type Leadership = CommittedLeaderIdOf<Types>;

/// Returns a random number that is seeded by the operating system. A shared generator is avoided because an application
/// could seed it, which would make these ids repeat.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// Generates a Raft id for `node`, with the node's number in the high 32 bits and a random nonzero value in the low 32
/// bits. A node that has lost its data takes a new id, so that Raft treats it as a different member.
pub(crate) fn new_raft_id(node: u32) -> u64 {
    absent_raft_id(node) | (random() >> 32).max(1)
}

/// Returns the placeholder Raft id for a node that has been added but has not yet reported its real id. The low 32 bits
/// are zero.
pub(crate) fn absent_raft_id(node: u32) -> u64 {
    u64::from(node) << 32
}

pub(crate) fn node_of(raft_id: u64) -> u32 {
    (raft_id >> 32) as u32
}

/// A batch of write calls from one node, which becomes one Raft entry. A proposal can be sent any number of times, and
/// takes effect only once.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) node: u32,
    pub(crate) ticket: Ticket,
    /// The time at which the calls are stored. The leader sets it by the majority's clocks.
    pub(crate) time: Timestamp,
    /// The leader sets this from the cluster's settings.
    pub(crate) dedup_window_millis: u64,
    /// The encoded [`Call`]s, concatenated.
    pub(crate) calls: Bytes,
}

/// Identifies a proposal, so that duplicates can be ignored. A proposal takes effect only if its number is one more
/// than that of the last applied proposal from the same node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) number: u64,
    /// A random id of the proposing process. It distinguishes this process's proposal from one with the same number
    /// that an earlier process left in flight.
    pub(crate) process: u64,
}

/// One write to the cluster: an optional leadership period and a change. If the period is given, the change is rejected
/// unless it is committed in that period. Its encoding starts with the byte 0 or 1.
pub(crate) type ChangeCall<'a> = (Option<Leadership>, ChangeRecord<'a>);
/// The byte that precedes an encoded [`Control`] among a proposal's calls.
pub(crate) const CONTROL: u8 = 2;
/// The byte that precedes the calls of a proposal that was formed while the previous one was in flight.
pub(crate) const PIPELINED: u8 = 3;

#[allow(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub(crate) enum Call<'a> {
    Change(ChangeCall<'a>),
    Control(Control),
}

/// A change to what the nodes know about their cluster, and not to the store's contents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Replaces the settings, and the record of which of the nodes' options have been adopted.
    Settings { settings: Settings, adopted: Settings },
    /// Records the fingerprint of a member's public key, so that the key can be refused once the member is removed.
    Key { node: u32, key: u64 },
}

impl Control {
    pub(crate) fn to_call(&self) -> Vec<u8> {
        encode(&(CONTROL, self))
    }
}

impl Proposal {
    pub(crate) fn calls(&self) -> Result<Vec<Call<'_>>> {
        let (mut rest, mut calls) = (&self.calls[usize::from(self.is_pipelined())..], Vec::new());
        while let Some((&first, after)) = rest.split_first() {
            let next = match first {
                CONTROL => postcard::take_from_bytes(after).map(|(it, rest)| (Call::Control(it), rest)),
                _ => postcard::take_from_bytes(rest).map(|(it, rest)| (Call::Change(it), rest)),
            };
            let call;
            (call, rest) = next.map_err(|cause| damaged(format_args!("{self}: {cause}")))?;
            calls.push(call);
        }
        Ok(calls)
    }

    /// Returns true if this proposal takes effect when `last` is the ticket of its node's last applied proposal. A
    /// pipelined proposal must follow one of its own process, or its calls could overtake earlier ones.
    pub(crate) fn follows(&self, last: Ticket) -> bool {
        self.ticket.number == last.number + 1 && (!self.is_pipelined() || self.ticket.process == last.process)
    }

    fn is_pipelined(&self) -> bool {
        self.calls.first() == Some(&PIPELINED)
    }
}

/// Prints the same summary as `Display`. The calls are left out because they contain users' data.
impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "proposal {} of node {}", self.ticket.number, self.node)
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let encoded = postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default())
        .and_then(|len| postcard::to_extend(value, Vec::with_capacity(len)));
    encoded.expect("every sequence has a known length")
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| damaged(format_args!("a record cannot be decoded: {cause}")))
}
