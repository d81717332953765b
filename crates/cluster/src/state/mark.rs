//! The progress *mark*: a message at the end of each of a node's transactions, which records how far the Raft log has
//! been applied. The node resumes from the last mark after a crash or after installing a snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;

use mqsilo::{CLUSTER_TOPIC, Error, ErrorKind, Result, Store, StoredMessage};
use serde::{Deserialize, Serialize};

use crate::Settings;
use crate::error::damaged;
use crate::types::{Control, LogId, Membership, Ticket, decode, encode, node_of};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// A random id chosen when the cluster was founded. It distinguishes this cluster's data from data that the same
    /// nodes held earlier. Backups decode this field, so it must stay first.
    pub(crate) founding: u64,
    /// The last Raft entry that has been applied completely.
    pub(crate) applied: Option<LogId>,
    /// The number of calls that have been applied from the entry after `applied`.
    pub(super) calls_done: u64,
    /// True if the next call is an administrative change that has been started. Such a call modifies files other than
    /// the log, and may be partly applied.
    pub(super) is_begun: bool,
    /// A checksum of the store's groups, deleted topics and log start. `None` while a change to those is in progress.
    pub(super) digest: Option<u32>,
    /// The ticket of the last proposal applied from each node, by node number. It is used to ignore duplicate
    /// proposals.
    pub(crate) tickets: BTreeMap<u32, Ticket>,
    pub(crate) membership: Arc<Membership>,
    /// The checksum of the previous transaction's bytes. Those include the previous mark, so each checksum covers the
    /// whole history. It is only stored together with `charter`.
    #[serde(skip)]
    pub(super) previous: u64,
    /// `None` in a cluster of release 2, until its first [`Control`] is applied. Up to that entry, all nodes must write
    /// the bytes that release 2 wrote, because some of them applied those entries before the upgrade.
    #[serde(skip)]
    pub(crate) charter: Option<Arc<Charter>>,
}

/// What the nodes have agreed on about their cluster, apart from its members.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Charter {
    pub(crate) settings: Settings,
    /// The values that were last [adopted](Settings::adopt) from the nodes' options.
    pub(crate) adopted: Settings,
    /// The fingerprints of the public keys of present and former members, by node number.
    pub(crate) keys: BTreeMap<u32, u64>,
}

impl Charter {
    pub(super) fn after(mut self, control: &Control) -> Self {
        match *control {
            Control::Settings { settings, adopted } => (self.settings, self.adopted) = (settings, adopted),
            Control::Key { node, key } => _ = self.keys.insert(node, key),
        }
        self
    }
}

impl Mark {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        match &self.charter {
            None => encode(&(1_u8, self)),
            Some(charter) => encode(&(2_u8, self, self.previous.to_be_bytes(), charter)),
        }
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.split_first() {
            Some((1, rest)) => decode(rest),
            Some((2, rest)) => {
                let (mark, previous, charter): (Self, _, _) = decode(rest)?;
                Ok(Self { previous: u64::from_be_bytes(previous), charter: Some(charter), ..mark })
            }
            _ => Err(Error::new(ErrorKind::Unsupported, "a newer mqsilo has written this member's store")),
        }
    }

    /// Returns the newest message of the cluster's own topic, whose body is the store's latest encoded `Mark`.
    pub(crate) fn last_message_in(store: &Store) -> Result<Option<StoredMessage>> {
        store.read_queue(CLUSTER_TOPIC, 0).newest(1)?.next().transpose()
    }

    /// Reads the progress mark at the end of the store's log. Fails if the log does not end with a mark, or if the
    /// store does not match the mark's digest.
    pub(super) fn last_in(store: &Store) -> Result<Self> {
        let lost = |cause: &str| damaged(format_args!("{}: {cause}", store.path().display()));
        let last = Self::last_message_in(store)?.ok_or_else(|| lost("the store has none of the cluster's data"))?;
        // Allow bytes after the mark only if they are the filler at the end of a segment. A crash can leave that filler
        // without the transaction that did not fit in the segment.
        let rest = store.log_range().end.get() - last.physical_offset().get() - u64::from(last.size());
        let is_at_boundary = store.log_range().end.get().is_multiple_of(store.segment_bytes());
        if rest > 0 && !(is_at_boundary && store.scan(Some(last.physical_offset())).count() == 1) {
            return Err(lost("the store's last transaction has lost its end"));
        }
        let mark = Self::from_bytes(last.body())?;
        if mark.digest.is_some_and(|digest| digest != store.digest()) {
            return Err(lost("the groups, the deleted topics or the start of the log are not what they were"));
        }
        Ok(mark)
    }

    pub(crate) fn settings(&self) -> Settings {
        self.charter.as_ref().map(|charter| charter.settings).unwrap_or_default()
    }

    /// Returns true if the public key with this fingerprint belongs to a removed node, and to no member.
    pub(crate) fn revokes(&self, key: u64) -> bool {
        let keys = self.charter.iter().flat_map(|charter| &charter.keys);
        let mut holders = keys.filter(|(_, held)| **held == key).map(|(&node, _)| node).peekable();
        holders.peek().is_some() && holders.all(|node| self.membership.nodes().all(|(&id, _)| node_of(id) != node))
    }

    pub(crate) fn ticket_of(&self, node: u32) -> Ticket {
        self.tickets.get(&node).copied().unwrap_or_default()
    }
}
