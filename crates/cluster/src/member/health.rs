//! Describes a node's state and its problems, and tests whether a write would succeed.

use std::collections::BTreeMap;
use std::time::Duration;

use mqsilo::Demand;
use openraft::{LogIdOptionExt, ServerState};
use tokio::time::timeout;

use super::shared::Shared;
use super::space::Space;
use super::{clocks, proposer};
use crate::state::lock;
use crate::types::node_of;
use crate::{Member, Role, Status};

impl Shared {
    pub(crate) fn status(&self) -> Status {
        let held = self.replica.held.borrow().clone();
        let mut status = Status {
            node: self.file.node,
            role: Role::Waiting,
            leader: self.live_leader(),
            term: 0,
            applied_index: held.as_ref().and_then(|held| Some(held.mark.applied?.index)),
            log_end: held.as_ref().map(|held| held.store.log_range().end.get()),
            members: Vec::new(),
            lost: lock(&self.replica.lost).clone(),
            settings: held.as_ref().map(|held| held.mark.settings()),
            problems: Vec::new(),
            warnings: Vec::new(),
        };
        self.metrics(|it| {
            // During a membership change, report the old set of voters, which is listed first. Their majority is still
            // required.
            let voters = it.membership_config.get_joint_config().first().cloned().unwrap_or_default();
            let mut members = BTreeMap::new();
            for (id, node) in it.membership_config.nodes() {
                let member = Member { node: node_of(*id), address: node.addr.clone(), is_voter: false };
                members.entry(member.node).or_insert(member).is_voter |= voters.contains(id);
            }
            status.role = match it.state {
                // Report `Waiting` while there is no open store too, because Raft learns a snapshot's membership before
                // the snapshot is installed.
                _ if self.ended().is_some() || held.is_none() || !voters.contains(&self.raft_id) => Role::Waiting,
                ServerState::Leader if status.leader.is_some() => Role::Leader,
                ServerState::Leader | ServerState::Candidate => Role::Candidate,
                _ => Role::Follower,
            };
            (status.term, status.members) = (it.current_term, members.into_values().collect());
        });
        status.problems = self.problems(&status);
        let overridden = status.settings.iter().flat_map(|settings| settings.overridden(&self.asked));
        status.warnings = overridden.map(|name| format!("its own {name} does not apply; the cluster's does")).collect();
        status
    }

    fn problems(&self, status: &Status) -> Vec<String> {
        let mut problems = Vec::from_iter(match (self.ended(), status.role) {
            (Some(cause), _) => Some(cause.to_string()),
            _ if status.log_end.is_none() => {
                Some("it waits for the cluster's data, or for all nodes of a new cluster to run".to_owned())
            }
            (_, Role::Waiting) => Some("it does not vote".to_owned()),
            _ => status.leader.is_none().then(|| "it is not in touch with a leader that has a majority".to_owned()),
        });
        problems.extend(Space::now(self).admit(Demand::Producer, 0).err().map(|refusal| refusal.to_string()));
        problems.extend(clocks::problem(self));
        for peer in self.recent_peers() {
            let node = peer.report.node;
            if peer.report.founding.zip(self.replica.founding()).is_some_and(|(theirs, own)| theirs != own) {
                problems.push(format!("node {node} has the data of another founding of this cluster"));
            } else if let Some((position, _)) = peer.difference {
                problems.push(format!("its store differs from that of node {node} after {position} entries"));
            }
        }
        problems
    }

    /// Returns the status after testing each step of a write, without adding anything to the store.
    pub(super) async fn checked_status(&self, within: Duration) -> Status {
        let mut step = "it has not caught up with a leader";
        let check = async {
            proposer::catch_up(self).await.ok()?;
            step = "a majority has not confirmed its store's checksum";
            self.replica.agreement.require(self.replica.mark()?.applied.next_index());
            self.replica.agreement.settled().await;
            step = "its disk has not completed a write";
            self.log.restate().ok()?;
            self.log.sync().await.ok()
        };
        let within_if_voting = if self.status().role == Role::Waiting { Duration::ZERO } else { within };
        let has_passed = timeout(within_if_voting, check).await == Ok(Some(()));
        let mut status = self.status();
        if !has_passed && status.problems.is_empty() {
            status.problems.push(format!("{step} within {within:?}"));
        }
        status
    }
}
