//! The leader's duties apart from replication: recording settings and keys, and passing the lead to a better node.

use std::time::{Duration, Instant};

use mqsilo::Result;
use openraft::LogIdOptionExt;
use tokio::time::{sleep, timeout};

use super::shared::Shared;
use crate::error::unavailable;
use crate::net::wire::Report;
use crate::state::reserve::Room;
use crate::types::{Control, node_of};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// For how long another node must have been the better leader. This gives an application time to call `lead` again.
const YIELD_AFTER: Duration = Duration::from_secs(1);

/// Records what the leader learns from the other nodes' reports. Never returns.
pub(super) async fn keep_charter(shared: &Shared) {
    loop {
        sleep(LOOK_EVERY).await;
        if shared.leads_and_has_caught_up() {
            let _turn = shared.administering.lock().await;
            let recorded = async {
                futures_util::future::try_join_all(controls(shared).iter().map(|it| shared.control(it))).await
            };
            if let Err(cause) = recorded.await {
                tracing::debug!(%cause, "the cluster's settings were not recorded");
            }
        }
    }
}

fn controls(shared: &Shared) -> Vec<Control> {
    let Some((mark, store)) = shared.replica.mark().zip(shared.replica.store()) else { return Vec::new() };
    let charter = mark.charter.as_deref().cloned().unwrap_or_default();
    let current = (charter.settings, charter.adopted);
    let next = shared.asked_by_voters().map(|asked| charter.settings.adopt(charter.adopted, &asked));
    let (settings, adopted) = next.filter(|(it, _)| it.check(store.segment_bytes()).is_ok()).unwrap_or(current);
    let is_new = mark.charter.is_none() || (settings, adopted) != current;

    let key_of = |node| if node == shared.file.node { shared.key } else { shared.peers.get(node)?.key };
    let keys = shared.nodes().into_keys().filter_map(|node| Some((node, key_of(node)?)));
    let keys = keys.filter(|(node, key)| charter.keys.get(node) != Some(key));
    let keys = keys.map(|(node, key)| Control::Key { node, key });
    is_new.then_some(Control::Settings { settings, adopted }).into_iter().chain(keys).collect()
}

/// Hands the lead to a node that has room on its disk if this one has none, or else to a node whose application waits
/// for the lead if this one's does not. Never returns.
pub(super) async fn yield_to_better_node(shared: &Shared) {
    let rank = |report: &Report| (report.room == Room::Plenty, report.wants_lead);
    let mut was_best_at = Instant::now();
    loop {
        sleep(LOOK_EVERY).await;
        let (own, peers) = (rank(&shared.report()), shared.peers.heard_within(shared.timing().answer_within()));
        let is_better = |node| peers.iter().any(|peer| peer.report.node == node && rank(&peer.report) > own);
        let Some(successor) = successor(shared, is_better) else {
            was_best_at = Instant::now();
            continue;
        };
        if was_best_at.elapsed() > YIELD_AFTER {
            let handed = hand_over(shared, successor, shared.timing().sync_within()).await;
            handed.unwrap_or_else(|cause| tracing::debug!(%cause, "the lead was not handed over"));
            was_best_at = Instant::now();
        }
    }
}

/// Returns the Raft id of the most up-to-date voter among the nodes that `is_eligible` accepts, if this node leads and
/// that voter has caught up.
pub(super) fn successor(shared: &Shared, is_eligible: impl Fn(u32) -> bool) -> Option<u64> {
    let ready = super::members::ready_voters(shared);
    shared.metrics(|it| {
        let followers = it.replication.iter().flatten().filter(|(id, _)| **id != shared.raft_id);
        let followers = followers.filter(|(id, _)| ready.contains(id) && is_eligible(node_of(**id)));
        followers.max_by_key(|(_, matched)| matched.next_index()).map(|(&id, _)| id)
    })?
}

/// Transfers the leadership to `successor`, and waits until an election has begun.
pub(super) async fn hand_over(shared: &Shared, successor: u64, within: Duration) -> Result<()> {
    let changed = shared.vote_changes();
    shared.raft()?.trigger().transfer_leader(successor).await.map_err(unavailable)?;
    timeout(within, changed)
        .await
        .map_err(|_| unavailable(format_args!("node {} has not taken over", node_of(successor))))
}
