//! Decides whether node 1, when it starts without data, should found a new cluster or has merely lost its data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use mqsilo::{Error, ErrorKind, Result};
use openraft::BasicNode;
use segment::fs;
use tokio::time::sleep;

use super::clocks;
use super::shared::{Shared, blocking};
use crate::config::{FOUNDED_FILE, NEW_CLUSTER_FILE, write_founded_marker};
use crate::error::{in_file, invalid};
use crate::net::link::Link;
use crate::state::directory::Directory;
use crate::state::lock;
use crate::state::mark::{Charter, Mark};
use crate::types::{Leadership, LogId, Membership, random};
use crate::{Config, Settings};

const ASK_EVERY: Duration = Duration::from_millis(100);
/// How long node 1 of a single-node configuration waits before founding the cluster. It has no other node to ask, but
/// if nodes have been added since, their leader makes contact within this time.
const LISTEN_FOR: Duration = Duration::from_secs(2);

/// Founds the cluster if this is node 1 and the cluster does not exist yet. That requires all the initial nodes to
/// respond, and none of them to have data or to have lost data. A marker file ensures that it happens at most once.
pub(super) async fn run(shared: &Arc<Shared>, config: &Config) -> Result<()> {
    let (marker, permit) = (config.dir.join(FOUNDED_FILE), config.dir.join(NEW_CLUSTER_FILE));
    if shared.file.node != 1 || fs::exists(&marker)? {
        return Ok(());
    }
    let directory = &shared.replica.directory;
    // A sole node has no one to ask, so it needs evidence that it is new. The cluster may have grown since.
    let may_be_new =
        shared.file.nodes.len() > 1 || fs::exists(&permit)? || (shared.file.brings_store && directory.has_log()?);
    if shared.replica.founding().is_none() && lock(&shared.replica.lost).is_none() {
        if !may_be_new {
            return Ok(());
        }
        let nodes = tokio::select! {
            () = shared.has_heard_of_cluster.notified() => None,
            nodes = empty_nodes(shared) => nodes,
        };
        match nodes {
            Some(_) if shared.file.brings_store && !directory.has_log()? => return Err(no_first_store(directory)),
            Some(nodes) => found(shared, nodes).await?,
            None => {}
        }
    }
    blocking(move || {
        // Like the marker, this can fail in a read-only directory.
        drop(fs::remove_file(&permit));
        write_founded_marker(&marker);
        Ok(())
    })
    .await
}

/// Fails if a sole node is to found its cluster from an existing store, but that store has no log. Otherwise a disk
/// that is not mounted would cause an empty cluster to be founded. One of several nodes first has to ask the others.
pub(crate) fn check_first_store(config: &Config, directory: &Directory) -> Result<()> {
    let is_new = fs::exists(&config.dir.join(NEW_CLUSTER_FILE))? && !fs::exists(&config.dir.join(FOUNDED_FILE))?;
    if config.file.brings_store && is_new && !directory.has_log()? { Err(no_first_store(directory)) } else { Ok(()) }
}

fn no_first_store(directory: &Directory) -> Error {
    in_file(ErrorKind::NotFound, &directory.store, "the cluster is to begin with this store, which has no log")
}

async fn found(shared: &Shared, nodes: BTreeMap<u64, BasicNode>) -> Result<()> {
    let has_all_clocks = || {
        let mut others = shared.file.nodes.keys().filter(|&&node| node != 1);
        others.all(|&node| shared.peers.wall_of(node, shared.replica.clock()).is_some())
    };
    while !has_all_clocks() {
        sleep(ASK_EVERY / 10).await;
    }
    let none = Settings::default();
    let (settings, adopted) = none.adopt(none, &shared.asked_by_voters().unwrap_or_default());
    // Mark entry 0 as applied without storing it in any Raft log. Every other node must then start from a snapshot,
    // which includes whatever the store held before the founding.
    let first = LogId::new(Leadership { term: 0, node_id: shared.raft_id }, 0);
    let members = openraft::Membership::new(vec![nodes.keys().copied().collect()], nodes).map_err(invalid)?;
    let mut mark = Mark::default();
    (mark.founding, mark.applied) = (random(), Some(first));
    mark.membership = Membership::new(Some(first), members).into();
    mark.charter = Some(Charter { settings, adopted, ..Charter::default() }.into());
    let (replica, now) = (shared.replica.clone(), clocks::timestamp(shared)?);
    blocking(move || replica.found(mark, now)).await
}

/// Polls the initial nodes until all of them report that they are new, and returns them, including this node, by Raft
/// id. Returns `None` as soon as one of them has cluster data.
async fn empty_nodes(shared: &Shared) -> Option<BTreeMap<u64, BasicNode>> {
    let nodes = &shared.file.nodes;
    if nodes.len() == 1 {
        sleep(LISTEN_FOR).await;
    }
    loop {
        let asked = nodes.iter().filter(|(node, _)| **node != 1).map(|(&node, address)| async move {
            Link::to_node(&shared.dialer, node, address).identify().await.map(|identity| (identity, address))
        });
        let answers = join_all(asked).await;
        if answers.iter().flatten().any(|(identity, _)| identity.founding.is_some()) {
            return None;
        }
        match answers.into_iter().collect::<Result<Vec<_>>>() {
            Ok(others) if others.iter().any(|(identity, _)| identity.has_lost_data) => {
                tracing::debug!("the cluster is not founded while a node says that it has lost data");
            }
            Ok(others) => {
                let all = others
                    .into_iter()
                    .map(|(it, address)| (it.raft_id, address))
                    .chain([(shared.raft_id, nodes.get(&1)?)]);
                return Some(all.map(|(id, address)| (id, BasicNode::new(address))).collect());
            }
            Err(cause) => tracing::debug!(%cause, "the cluster is founded once all its nodes run"),
        }
        sleep(ASK_EVERY).await;
    }
}
