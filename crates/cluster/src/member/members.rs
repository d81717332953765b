//! Maintains the cluster's membership on the leader.
//!
//! An operator only adds and removes node numbers. This module discovers which Raft id each number currently has. A new
//! id, including one that replaces the id of a node that lost its data, joins as a learner and becomes a voter once it
//! has caught up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use mqsilo::Result;
use openraft::{BasicNode, ChangeMembers, Instant, LogIdOptionExt, Precondition, RaftMetrics};
use tokio::time::{sleep, timeout};

use super::shared::Shared;
use crate::error::{invalid, unavailable};
use crate::net::link::Link;
use crate::setup::check_address;
use crate::types::{LogId, Types, absent_raft_id, node_of};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A learner counts as caught up if it lags by fewer than this many entries. As a voter it then cannot delay a majority
/// for long.
const NEAR_ENTRIES: u64 = 256;

type Edit = ChangeMembers<u64, BasicNode>;

/// The leader's current view of the membership, including which nodes are responding and which have caught up.
struct MembershipView {
    log_id: Option<LogId>,
    nodes: BTreeMap<u64, BasicNode>,
    voters: BTreeSet<u64>,
    is_joint: bool,
    answering: BTreeSet<u64>,
    caught_up: BTreeSet<u64>,
}

impl MembershipView {
    fn of(shared: &Shared) -> Option<Self> {
        let silent_after = shared.timing().election * 2 / 3;
        let read = |it: &RaftMetrics<Types>| {
            let members = &it.membership_config;
            let heard =
                it.heartbeat.iter().flatten().filter(|(_, at)| at.is_some_and(|at| at.elapsed() < silent_after));
            let is_near = |matched: &Option<LogId>| {
                matched.is_some() && matched.next_index() + NEAR_ENTRIES > it.last_log_index.unwrap_or(0)
            };
            Self {
                log_id: *members.log_id(),
                nodes: members.nodes().map(|(&id, node)| (id, node.clone())).collect(),
                voters: members.voter_ids().collect(),
                is_joint: members.get_joint_config().len() > 1,
                answering: heard.map(|(&id, _)| id).chain([shared.raft_id]).collect(),
                caught_up: it
                    .replication
                    .iter()
                    .flatten()
                    .filter(|(_, matched)| is_near(matched))
                    .map(|(&id, _)| id)
                    .collect(),
            }
        };
        shared.own_leadership().and_then(|_| shared.metrics(read))
    }

    fn ids_of(&self, node: u32) -> BTreeSet<u64> {
        self.nodes.keys().copied().filter(|&id| node_of(id) == node).collect()
    }

    /// Returns the membership edits that remove `ids`, whether they are voters or learners.
    fn without(&self, ids: &BTreeSet<u64>) -> Vec<Edit> {
        vec![Edit::RemoveVoters(ids & &self.voters), Edit::RemoveNodes(ids - &self.voters)]
    }

    /// Returns the next membership change that can be decided without contacting other nodes: finishing a joint
    /// configuration, promoting a learner that has caught up, or removing a node's former Raft ids.
    fn next_edit(&self) -> Option<Edit> {
        if self.is_joint {
            // An earlier leader failed in the middle of a change. An empty edit makes Raft complete that change.
            return Some(Edit::AddVoterIds(BTreeSet::new()));
        }
        self.answering.iter().filter(|id| self.nodes.contains_key(id)).find_map(|&id| {
            let former = &self.ids_of(node_of(id)) - &[id].into();
            match self.voters.contains(&id) {
                true => (!former.is_empty()).then(|| Edit::Batch(self.without(&former))),
                false => self
                    .caught_up
                    .contains(&id)
                    .then(|| Edit::Batch([vec![Edit::AddVoterIds([id].into())], self.without(&former)].concat())),
            }
        })
    }

    /// Returns an edit that records the new addresses of the nodes that have moved.
    fn find_moves(&self, shared: &Shared) -> Option<Edit> {
        let moved = self.nodes.iter().filter(|(id, _)| self.answering.contains(id)).filter_map(|(&id, recorded)| {
            let report = if id == shared.raft_id { shared.report() } else { shared.peers.get(node_of(id))?.report };
            let address =
                report.address.filter(|it| *it != recorded.addr && check_address(it, shared.file.tls).is_ok());
            Some((id, BasicNode::new(address?)))
        });
        Some(BTreeMap::from_iter(moved)).filter(|moved| !moved.is_empty()).map(Edit::SetNodes)
    }

    /// Asks each node that is not answering heartbeats for its current Raft id, which is new if the node was just added
    /// or has lost its data. Returns an edit that adds the new ids as learners.
    async fn find_new_ids(&self, shared: &Shared) -> Option<Edit> {
        let is_silent = |&(&id, _): &(&u64, &BasicNode)| self.ids_of(node_of(id)).is_disjoint(&self.answering);
        let silent: BTreeMap<_, _> =
            self.nodes.iter().filter(is_silent).map(|(&id, it)| (node_of(id), it.clone())).collect();
        let asked = silent.into_iter().map(|(node, place)| async move {
            let identity = Link::to_node(&shared.dialer, node, &place.addr).identify().await.ok()?;
            let is_ours = identity.founding.is_none() || identity.founding == shared.replica.founding();
            (is_ours && identity.is_ready && !self.nodes.contains_key(&identity.raft_id))
                .then_some((identity.raft_id, place))
        });
        let newcomers: BTreeMap<_, _> = join_all(asked).await.into_iter().flatten().collect();
        (!newcomers.is_empty()).then_some(Edit::AddNodes(newcomers))
    }

    /// Applies `edit` to the Raft membership. Fails if the membership has changed since this view was taken.
    async fn apply(&self, shared: &Shared, edit: Edit) -> Result<()> {
        tracing::info!(?edit, "changing the members");
        let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: self.log_id };
        let changed =
            timeout(shared.timing().sync_within(), shared.raft()?.change_membership_if(edit, false, [unchanged])).await;
        changed.map_err(|_| unavailable("no majority has answered"))?.map(drop).map_err(unavailable)
    }
}

/// Periodically makes the membership changes that are needed while this node is the leader. Never returns.
pub(super) async fn run(shared: &Shared) {
    loop {
        sleep(LOOK_EVERY).await;
        let Some(view) = MembershipView::of(shared) else { continue };
        let edit = match view.next_edit().or_else(|| view.find_moves(shared)) {
            None => view.find_new_ids(shared).await,
            edit => edit,
        };
        if let Some(edit) = edit {
            let _turn = shared.administering.lock().await;
            view.apply(shared, edit)
                .await
                .unwrap_or_else(|cause| tracing::debug!(%cause, "the members were not changed"));
        }
    }
}

/// Returns the Raft ids of the voters that answer and have caught up. It is empty unless this node leads.
pub(super) fn ready_voters(shared: &Shared) -> BTreeSet<u64> {
    MembershipView::of(shared).map(|view| &(&view.voters & &view.answering) & &view.caught_up).unwrap_or_default()
}

/// Returns the number of entries that every follower that answers has received, if this node leads.
pub(super) fn least_replicated(shared: &Shared) -> Option<u64> {
    let answering = MembershipView::of(shared)?.answering;
    shared.metrics(|it| {
        let followers = it.replication.iter().flatten().filter(|(id, _)| answering.contains(id));
        followers.filter_map(|(_, matched)| matched.map(|id| id.index + 1)).min()
    })?
}

fn leaders_view(shared: &Shared) -> Result<MembershipView> {
    MembershipView::of(shared).ok_or_else(|| unavailable("it no longer leads"))
}

pub(super) async fn add(shared: &Shared, node: u32, address: String) -> Result<()> {
    let view = leaders_view(shared)?;
    let is_taken = |&(&id, it): &(&u64, &BasicNode)| (node_of(id) == node) != (it.addr == address);
    if let Some((&id, it)) = view.nodes.iter().find(is_taken) {
        return Err(invalid(format_args!("node {} has the address {} already", node_of(id), it.addr)));
    }
    view.apply(shared, Edit::AddNodes([(absent_raft_id(node), BasicNode::new(address))].into())).await
}

/// Fails if the node can never be removed, and returns the reason if it cannot be removed now. `is_repeat` means that
/// an earlier attempt may have succeeded, so a node that is no longer a member is not an error.
pub(super) fn obstacle_to_removal(shared: &Shared, node: u32, is_repeat: bool) -> Result<Option<String>> {
    let view = leaders_view(shared)?;
    let ids = view.ids_of(node);
    if ids.is_empty() && !is_repeat {
        return Err(invalid(format_args!("node {node} is no member")));
    } else if view.voters.is_subset(&ids) {
        return Err(invalid(format_args!("node {node} is the last that votes")));
    }
    let left = &view.voters - &ids;
    let costs_majority = 2 * left.intersection(&view.answering).count() <= left.len() && !ids.is_disjoint(&view.voters);
    Ok(costs_majority.then(|| format!("without node {node}, too few nodes would answer for a majority")))
}

pub(super) async fn remove(shared: &Shared, node: u32) -> Result<()> {
    let view = leaders_view(shared)?;
    view.apply(shared, Edit::Batch(view.without(&view.ids_of(node)))).await
}
