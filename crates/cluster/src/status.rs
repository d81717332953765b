//! The status that a node reports about itself and its cluster.

use serde::{Deserialize, Serialize};

use crate::Settings;

/// A node's view of its cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The number of the reporting node.
    pub node: u32,
    /// The node's current role in the cluster.
    pub role: Role,
    /// The number of the leader, if the node has heard from it in the last few seconds.
    pub leader: Option<u32>,
    /// The current Raft term, which increases with each election.
    pub term: u64,
    /// The index of the last Raft entry applied to the node's store, or `None` if it has no data yet.
    pub applied_index: Option<u64>,
    /// The end offset of the store's commit log, which is the same on all nodes with the same applied index.
    pub log_end: Option<u64>,
    /// The cluster's members, sorted by node number.
    pub members: Vec<Member>,
    /// The last reason for which the node has had to repair or replace its data since it was started.
    pub lost: Option<String>,
    /// The cluster's settings, or `None` if the node has no data yet.
    pub settings: Option<Settings>,
    /// What is wrong with the node now. The list is empty for a healthy node.
    pub problems: Vec<String>,
    /// What an operator should know although the node is healthy, such as options that do not apply.
    pub warnings: Vec<String>,
}

/// The result of a health check, from [`Admin::health`](crate::Admin::health) or [`Node::health`](crate::Node::health).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Each member's response, sorted by node number.
    pub answers: Vec<Answer>,
}

impl Health {
    /// Returns true if a write through any member would succeed, and the members agree on their data and on the time.
    pub fn is_healthy(&self) -> bool {
        self.problems().is_empty()
    }

    /// Returns the problems of all members. Each names its node.
    pub fn problems(&self) -> Vec<String> {
        let of_member = |Answer { node, status, .. }: &Answer| match status {
            Ok(status) => status.problems.iter().map(|problem| format!("node {node}: {problem}")).collect(),
            Err(cause) => vec![cause.to_string()],
        };
        let nobody = self.answers.is_empty().then(|| "the settings list no node".to_owned());
        self.answers.iter().flat_map(of_member).chain(nobody).collect()
    }
}

/// One member's response to a status request from an [`Admin`](crate::Admin).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The member's node number.
    pub node: u32,
    /// The address to which the request was sent.
    pub address: String,
    /// The member's status, or the error that prevented getting it.
    pub status: mqsilo::Result<Status>,
}

/// A node's role in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The node does not count towards a majority, because it is new, has lost its data or was removed. A node that is
    /// installing a snapshot also has this role.
    Waiting,
    /// The node is a voter that replicates the leader's log.
    Follower,
    /// The node is asking for votes to become the leader, or was the leader and has lost contact with the majority.
    Candidate,
    /// The node is the leader, which decides the order of all writes.
    Leader,
}

/// One node of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// The member's node number.
    pub node: u32,
    /// The address at which the other nodes reach the member.
    pub address: String,
    /// True if the member votes. A newly added node only becomes a voter once it has caught up.
    pub is_voter: bool,
}
