//! The state that a node's tasks share, and queries on that state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use mqsilo::{Demand, Error, Relay, Result};
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, RaftMetrics, ReadPolicy, ServerState};
use tokio::sync::{Mutex, Notify, SetOnce, oneshot};

use super::clocks;
use super::peers::{Peer, Peers};
use super::relay::ToCluster;
use crate::config::NodeFile;
use crate::error::{damaged, for_callers, stopped, unavailable};
use crate::net::link::{Dialer, Link};
use crate::net::timing::Timing;
use crate::net::wire::{Report, Request};
use crate::state::lock;
use crate::state::machine::Machine;
use crate::state::proposals::Proposals;
use crate::state::raft_log::RaftLog;
use crate::state::replica::Replica;
use crate::state::startup::Opened;
use crate::types::{Control, Leadership, LogId, Proposal, Types, node_of};
use crate::{Config, Settings};

pub(crate) type Raft = openraft::Raft<Types, Machine>;

pub(super) const RETRY_AFTER: Duration = Duration::from_millis(20);

pub(crate) struct Shared {
    pub(crate) file: NodeFile,
    pub(super) raft_id: u64,
    pub(super) timeout: Duration,
    /// The settings that this node's options ask for.
    pub(super) asked: Settings,
    /// The fingerprint of this node's public key.
    pub(super) key: Option<u64>,
    pub(super) is_store_damaged: bool,
    pub(crate) dialer: Dialer,
    pub(crate) replica: Arc<Replica>,
    pub(super) log: RaftLog,
    pub(crate) proposals: Arc<Proposals>,
    pub(super) peers: Peers,
    /// Unset until Raft starts, which is after any repair of the store, and on node 1 after it has decided whether to
    /// found the cluster.
    pub(super) raft: SetOnce<Raft>,
    /// Notified when a node that has the cluster's data connects, which proves that the cluster has already been
    /// founded.
    pub(super) has_heard_of_cluster: Notify,
    /// True if the node's data has turned out not to be the cluster's.
    pub(super) is_abandoned: AtomicBool,
    /// True if the clocks of a majority have agreed at some time since the node opened its files.
    pub(super) have_clocks_agreed: AtomicBool,
    /// Each call that waits for the lead holds a clone of this `Arc`.
    pub(crate) lead_waiters: Arc<()>,
    /// The relay of the handle that `Node::lead` last returned.
    pub(crate) lead_relay: std::sync::Mutex<Weak<ToCluster>>,
    /// This lock serializes the leader's changes to the cluster's membership and settings.
    pub(super) administering: Mutex<()>,
    pub(super) receiving_snapshot: Arc<Mutex<()>>,
    /// A pool of idle connections to the leader.
    links: std::sync::Mutex<Vec<Link>>,
}

impl Shared {
    /// Returns the state of a node whose files have just been opened, and the thread that syncs its Raft log.
    pub(super) fn new(
        config: &Config,
        asked: Settings,
        dialer: &Dialer,
        key: Option<u64>,
        Opened { raft_id, log, syncing, replica, is_store_damaged }: Opened,
    ) -> (Self, JoinHandle<()>) {
        let (node, held, mut dialer) = (config.file.node, replica.held.subscribe(), dialer.clone());
        dialer.is_revoked = Arc::new(move |key| held.borrow().as_ref().is_some_and(|held| held.mark.revokes(key)));
        let last_number = replica.mark().unwrap_or_default().ticket_of(node).number;
        let shared = Self {
            file: config.file.clone(),
            raft_id,
            timeout: config.timeout,
            asked,
            key,
            is_store_damaged,
            dialer,
            replica: replica.into(),
            log,
            proposals: Proposals::new(node, config.timeout, last_number).into(),
            peers: Default::default(),
            raft: Default::default(),
            has_heard_of_cluster: Default::default(),
            is_abandoned: Default::default(),
            have_clocks_agreed: Default::default(),
            lead_waiters: Default::default(),
            lead_relay: Default::default(),
            administering: Default::default(),
            receiving_snapshot: Default::default(),
            links: Default::default(),
        };
        (shared, syncing)
    }

    pub(super) fn raft(&self) -> Result<&Raft> {
        self.raft.get().ok_or_else(|| unavailable("this node waits for the others"))
    }

    pub(super) fn timing(&self) -> &Timing {
        &self.dialer.timing
    }

    pub(super) fn metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> Option<T> {
        Some(read(&self.raft.get()?.metrics().borrow_watched()))
    }

    /// Returns the address of each member by number, or `None` while the node has no data.
    pub(super) fn members(&self) -> Option<BTreeMap<u32, String>> {
        let of = |it: &RaftMetrics<Types>| {
            BTreeMap::from_iter(it.membership_config.nodes().map(|(&id, node)| (node_of(id), node.addr.clone())))
        };
        self.metrics(of).filter(|nodes| !nodes.is_empty())
    }

    /// Returns the [`members`](Self::members). A node that has no data goes by its settings and by the nodes that have
    /// contacted it, since all those in its settings may have been replaced.
    pub(crate) fn nodes(&self) -> BTreeMap<u32, String> {
        self.members().unwrap_or_else(|| self.dialer.addresses.known())
    }

    /// Returns the numbers of the voters. During a change of the members, these are the old voters.
    pub(super) fn voters(&self) -> BTreeSet<u32> {
        let of = |it: &RaftMetrics<Types>| {
            Some(it.membership_config.get_joint_config().first()?.iter().copied().map(node_of).collect())
        };
        self.metrics(of).flatten().unwrap_or_else(|| self.file.nodes.keys().copied().collect())
    }

    pub(super) fn recent_peers(&self) -> Vec<Peer> {
        self.peers.heard_within(self.timing().sync_within())
    }

    /// Returns the settings that each voter's options ask for, or `None` until every voter has reported them.
    pub(super) fn asked_by_voters(&self) -> Option<Vec<Settings>> {
        self.voters().into_iter().map(|node| self.asked_by(node)).collect()
    }

    fn asked_by(&self, node: u32) -> Option<Settings> {
        if node == self.file.node { Some(self.asked) } else { Some(self.peers.get(node)?.report.asked) }
    }

    pub(super) fn report(&self) -> Report {
        let lead_relay = lock(&self.lead_relay).upgrade();
        Report {
            node: self.file.node,
            address: self.file.nodes.get(&self.file.node).cloned(),
            moved: self.dialer.addresses.moved_from(&self.nodes()),
            founding: self.replica.founding(),
            wall: self.replica.clock().wall(),
            asked: self.asked,
            room: self.replica.reserve.room(),
            sync_time: self.log.sync_time(),
            wants_lead: Arc::strong_count(&self.lead_waiters) > 1 || lead_relay.is_some_and(|it| it.ended().is_none()),
            knows_leader: self.live_leader().is_some(),
        }
    }

    /// Returns the id of the current leadership term if this node is the leader and a majority has recently answered
    /// it. A newer leader may exist that it has not heard of yet.
    pub(crate) fn own_leadership(&self) -> Option<Leadership> {
        let within = self.timing().sync_within();
        self.metrics(|it| {
            let has_majority = it.last_quorum_acked.as_ref().is_some_and(|at| at.elapsed() < within)
                || it.membership_config.voter_ids().eq([self.raft_id]);
            (it.state == ServerState::Leader && has_majority).then_some(it.vote.leader_id)
        })?
    }

    /// Returns true if this node leads, and has applied all that earlier leaders committed, such as new settings.
    pub(super) fn leads_and_has_caught_up(&self) -> bool {
        let applied = self.metrics(|it| it.last_applied).flatten();
        self.own_leadership().zip(applied).is_some_and(|(leadership, applied)| applied.leader_id == leadership)
    }

    /// Returns the number of the leader, if there is recent evidence that it still leads.
    pub(super) fn live_leader(&self) -> Option<u32> {
        let within = self.timing().sync_within();
        let heard = |it: &RaftMetrics<Types>| {
            it.current_leader.filter(|_| it.last_leader_contact.as_ref().is_some_and(|at| at.elapsed() < within))
        };
        self.own_leadership().map(|_| self.raft_id).or_else(|| self.metrics(heard)?).map(node_of)
    }

    /// Returns the Raft id and the address of the last known leader.
    pub(super) fn leader(&self) -> Option<(u64, String)> {
        self.metrics(|it| {
            let leader = it.current_leader?;
            Some((leader, it.membership_config.get_node(&leader)?.addr.clone()))
        })?
    }

    /// Returns a future that resolves once this node's Raft vote differs from its value at the time of this call, as it
    /// does after an election.
    pub(crate) fn vote_changes(&self) -> impl Future<Output = ()> + use<> {
        let metrics = self.raft().map(Raft::server_metrics);
        let vote = metrics.as_ref().map(|it| it.borrow_watched().vote).ok();
        async move {
            let Ok(mut metrics) = metrics else { return std::future::pending().await };
            while Some(metrics.borrow_watched().vote) == vote && metrics.changed().await.is_ok() {}
        }
    }

    /// Sends `request` to the leader over a pooled connection, and returns the response. Fails early if this node's
    /// vote changes, which indicates a new election.
    pub(super) async fn ask_leader<T: serde::de::DeserializeOwned>(
        &self,
        leader: u64,
        address: &str,
        request: &Request,
    ) -> Result<T> {
        let links = || lock(&self.links);
        let idle = links().pop().filter(|link| link.node == node_of(leader));
        let mut link = idle.unwrap_or_else(|| Link::to_node(&self.dialer, node_of(leader), address));
        let answer = tokio::select! {
            answer = link.ask(request, self.timing().sync_within()) => answer,
            () = self.vote_changes() => Err(unavailable("the leader has changed")),
        };
        links().push(link);
        answer
    }

    /// Appends a proposal to the Raft log with the cluster's time and dedup window, and waits until it is committed.
    /// Only succeeds on the leader.
    pub(super) async fn lead(&self, proposal: Proposal) -> Result<()> {
        let is_member =
            |it: &RaftMetrics<Types>| it.membership_config.nodes().any(|(&id, _)| node_of(id) == proposal.node);
        if self.metrics(is_member) != Some(true) {
            return Err(unavailable(format_args!("node {} is no member", proposal.node)));
        }
        let asked = self.voters().into_iter().filter_map(|node| self.asked_by(node));
        let (time, dedup_window_millis) =
            (clocks::timestamp(self)?, self.replica.settings().dedup_window_millis(asked));
        let written = self.raft()?.client_write(Proposal { time, dedup_window_millis, ..proposal }).await;
        written.map(drop).map_err(unavailable)
    }

    /// Proposes `control`, and waits until this node has applied it.
    pub(super) async fn control(&self, control: &Control) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.proposals.add(control.to_call(), Demand::Nothing, None, Box::new(|outcome| drop(reply.send(outcome))));
        answer.await.map_err(|_| stopped())?.map(drop)
    }

    /// Returns a Raft log id that is at least that of every acknowledged write, for a linearizable read. Only succeeds
    /// on the leader.
    pub(super) async fn read_index(&self) -> Result<LogId> {
        Ok(*self.raft()?.get_read_log_id(ReadPolicy::ReadIndex).await.map_err(unavailable)?.0.log_id())
    }

    /// Tells the node to stop because of `cause`. Only the first cause is kept.
    pub(crate) fn end(&self, cause: Error) {
        let _ = self.replica.ended.set(cause);
    }

    /// Makes the node give up its data and its Raft id, and get the data from the others.
    pub(super) fn abandon(&self, cause: String) {
        if self.replica.ended.set(damaged(cause)).is_ok() {
            self.is_abandoned.store(true, Ordering::SeqCst);
        }
    }

    /// Returns the error for callers, if the node has stopped.
    pub(crate) fn ended(&self) -> Option<Error> {
        self.replica.ended.get().map(for_callers)
    }

    /// Runs `work` to completion, unless the node stops first, in which case the reason for stopping is returned.
    pub(crate) async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            cause = self.replica.ended.wait() => Err(cause.clone()),
            outcome = work => outcome,
        }
    }
}

/// Runs `work`, which may block on disk I/O, on tokio's blocking thread pool.
pub(super) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| stopped())?
}
