//! The wire protocol between nodes. Each frame is a 4-byte length followed by an encoded value. A connection starts
//! with a greeting, and then carries requests, which are answered in order.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use mqsilo::{Error, ErrorKind, PhysicalOffset, Timestamp};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};

use crate::Settings;
use crate::state::reserve::Room;
use crate::types::{BATCH_BYTES, MAX_CALL_BYTES, Proposal, Types, Vote, encode};

pub(crate) const VERSION: u32 = 3;
/// How many requests may await their answers on one connection.
pub(crate) const MAX_IN_FLIGHT: usize = 8;
pub(crate) const MAX_GREETING_BYTES: usize = 1024;
/// The largest frame allowed. It has room for a full batch of log entries that ends with the largest possible proposal.
pub(crate) const MAX_FRAME_BYTES: usize = MAX_CALL_BYTES + 4 * BATCH_BYTES;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) version: u32,
    pub(crate) cluster: String,
    /// The number of the node that the caller intends to reach.
    pub(crate) node: u32,
    /// Set on a connection for Raft's own requests: the Raft id that the receiver must have, and the founding id of the
    /// caller's data.
    pub(crate) raft: Option<(u64, u64)>,
}

/// A node's response to a greeting, which says who it is and whether it has data.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) raft_id: u64,
    /// The random id that the node's data got when its cluster was founded, or `None` if the node has no data.
    pub(crate) founding: Option<u64>,
    /// True if the node set its data aside at start-up because it was damaged or missing. The data may be usable again
    /// at its next start.
    pub(crate) has_lost_data: bool,
    /// True once the node runs Raft. Until then it may still be repairing the data of its former Raft id.
    pub(crate) is_ready: bool,
}

/// What a node regularly tells the others about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) node: u32,
    /// The node's address according to its own settings.
    pub(crate) address: Option<String>,
    /// The new addresses of nodes that have moved, until the cluster has recorded them.
    pub(crate) moved: BTreeMap<u32, String>,
    pub(crate) founding: Option<u64>,
    pub(crate) wall: Timestamp,
    /// The settings that the node's options ask for.
    pub(crate) asked: Settings,
    pub(crate) room: Room,
    pub(crate) sync_time: Duration,
    /// True if the node's application waits for the lead, or is using it.
    pub(crate) wants_lead: bool,
    pub(crate) knows_leader: bool,
}

/// A node's checksum after it had applied the entry that it was asked about.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Checksum {
    pub(crate) value: u64,
    /// True if the node knows that a majority has the same checksum.
    pub(crate) is_confirmed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TakeOver(TransferLeaderRequest<Types>),
    Snapshot(SnapshotStep),
    Propose(Proposal),
    /// Tells a node that it lacks entries that it has acknowledged.
    Reverted,
    /// Asks the leader for the Raft log id that a read barrier must wait for.
    ReadIndex,
    /// Asks for the node's [`Report`], and for its [`Checksum`] after it had applied this many entries.
    Exchange {
        report: Report,
        entries: Option<u64>,
    },
    /// Asks for bytes of the segment of the store's log that starts at the offset `base`.
    ReadLog {
        base: u64,
        position: u64,
        len: u32,
    },
    /// Asks for the node's status. With a time, the node first tests for that long whether a write would succeed.
    Status {
        check_within: Option<Duration>,
    },
    Administer {
        order: Order,
        is_repeat: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SnapshotStep {
    /// Starts the next file of the snapshot. The file is `len` bytes long, and everything after the first `used` bytes
    /// is zero.
    File {
        name: String,
        len: u64,
        used: u64,
    },
    /// Asks for the hashes of `count` blocks of the receiver's copy of the current file, starting at the block `from`.
    /// The sender then skips the blocks that match.
    Hashes {
        from: u64,
        count: u32,
    },
    Block {
        number: u64,
        hash: u64,
        bytes: Bytes,
    },
    Install(Vote),
}

/// An operator's request to the leader. `key` is the fingerprint of the node's public key, if the operator has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Add { node: u32, address: String, key: Option<u64> },
    Remove { node: u32, key: Option<u64> },
    HandOver(u32),
    Configure(Settings),
    Prune { limits: Settings, drop_before: PhysicalOffset },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Done,
    /// The order has certainly not been carried out, for this reason, which may pass.
    NotNow(String),
}

/// An error as it is sent over the network.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Refusal {
    /// True if the request is invalid, so that a retry would fail too.
    is_final: bool,
    cause: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { is_final: error.kind() == ErrorKind::InvalidInput, cause: error.to_string() }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { is_final, cause }: Refusal) -> Self {
        Self::new(if is_final { ErrorKind::InvalidInput } else { ErrorKind::Unavailable }, cause)
    }
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub(crate) struct Connection {
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
    /// The fingerprint of the other end's public key, if the connection uses TLS.
    pub(crate) key: Option<u64>,
}

pub(crate) struct Reader(BufReader<ReadHalf<Box<dyn Stream>>>);

pub(crate) struct Writer(WriteHalf<Box<dyn Stream>>);

/// An encoded value, prefixed with its length as 4 big-endian bytes.
pub(crate) struct Frame(Vec<u8>);

impl Frame {
    pub(crate) fn of(value: &impl Serialize) -> Self {
        let mut bytes = encode(&([0_u8; 4], value));
        let len = (bytes.len() - 4) as u32;
        bytes[..4].copy_from_slice(&len.to_be_bytes());
        Self(bytes)
    }

    pub(crate) fn answer(outcome: mqsilo::Result<impl Serialize>) -> Self {
        Self::of(&outcome.map_err(Refusal::from))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

impl Connection {
    pub(crate) fn new(key: Option<u64>, stream: impl Stream + 'static) -> Self {
        let (reader, writer) = tokio::io::split(Box::new(stream) as Box<dyn Stream>);
        Self { reader: Reader(BufReader::new(reader)), writer: Writer(writer), key }
    }
}

impl Writer {
    pub(crate) async fn send(&mut self, frame: &Frame) -> io::Result<()> {
        self.0.write_all(&frame.0).await?;
        self.0.flush().await
    }
}

impl Reader {
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self, max_len: usize) -> io::Result<T> {
        let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
        let len = self.0.read_u32().await? as usize;
        if len > max_len {
            return Err(invalid(format!("a frame of {len} bytes is over the limit of {max_len}")));
        }
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).await?;
        postcard::from_bytes(&bytes).map_err(|cause| invalid(format!("a frame makes no sense: {cause}")))
    }
}
