//! Carries out an operator's orders on the leader.

use std::sync::Arc;

use mqsilo::Result;

use super::relay::relayed_store;
use super::shared::{Shared, blocking};
use super::{leading, members};
use crate::error::{invalid, unavailable};
use crate::net::wire::{Order, Verdict};
use crate::types::Control;

/// Carries out `order`. `is_repeat` means that an earlier attempt may have succeeded. After an error of the kind
/// `Unavailable`, the order may or may not take effect.
pub(super) async fn carry_out(shared: &Arc<Shared>, order: Order, is_repeat: bool) -> Result<Verdict> {
    let _turn = shared.administering.lock().await;
    if shared.own_leadership().is_none() {
        return Ok(Verdict::NotNow(format!("node {} no longer leads", shared.file.node)));
    }
    match order {
        Order::Add { node, address, key } => {
            members::add(shared, node, address).await?;
            // The node is a member now, whatever follows. Its key is also recorded when it first answers.
            drop(record_key(shared, node, key).await);
        }
        Order::Remove { node, key } => {
            if let Some(obstacle) = members::obstacle_to_removal(shared, node, is_repeat)? {
                return Ok(Verdict::NotNow(obstacle));
            }
            record_key(shared, node, shared.peers.get(node).and_then(|peer| peer.key).or(key)).await?;
            members::remove(shared, node).await?;
        }
        Order::HandOver(node) if node == shared.file.node => {}
        Order::HandOver(node) if !shared.nodes().contains_key(&node) => {
            return Err(invalid(format_args!("node {node} is no member")));
        }
        Order::HandOver(node) => {
            let Some(successor) = leading::successor(shared, |it| it == node) else {
                return Ok(Verdict::NotNow(format!("node {node} does not answer, does not vote, or lags")));
            };
            leading::hand_over(shared, successor, shared.timing().sync_within()).await?;
            // The operator repeats the order, and only the new leader can report success.
            return Err(unavailable(format_args!("node {node} is being elected")));
        }
        Order::Configure(settings) => {
            settings.check(relayed_store(shared)?.segment_bytes())?;
            let adopted = shared.replica.mark().and_then(|mark| Some(mark.charter?.adopted)).unwrap_or_default();
            shared.control(&Control::Settings { settings, adopted }).await?;
        }
        Order::Prune { limits, drop_before } => {
            let store = relayed_store(shared)?;
            blocking(move || store.prune(&limits.retention().drop_before(drop_before))).await?;
        }
    }
    Ok(Verdict::Done)
}

/// Records a node's key, unless the cluster knows one already.
async fn record_key(shared: &Shared, node: u32, key: Option<u64>) -> Result<()> {
    let is_known = shared.replica.mark().and_then(|mark| mark.charter).is_some_and(|it| it.keys.contains_key(&node));
    match key.filter(|_| !is_known) {
        Some(key) => shared.control(&Control::Key { node, key }).await,
        None => Ok(()),
    }
}
