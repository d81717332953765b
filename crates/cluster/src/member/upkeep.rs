//! A node's periodic tasks: timing out calls, keeping disk space in reserve, and applying the cluster's limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mqsilo::Result;
use tokio::time::sleep;

use super::peers::is_disputed;
use super::relay::relayed_store;
use super::shared::{Shared, blocking};
use super::space::retention_for_budget;

const EXPIRE_EVERY: Duration = Duration::from_millis(50);
const REFILL_EVERY: Duration = Duration::from_millis(250);
const CHECK_BUDGET_EVERY: Duration = Duration::from_millis(50);
const PRUNE_EVERY: Duration = Duration::from_secs(1);
/// The pause after applying retention is at least this many times as long as that took, since it can read a segment.
const REST_FACTOR: u32 = 10;

/// Periodically fails the calls whose timeout has passed. Never returns.
pub(super) async fn expire_calls(shared: &Shared) {
    loop {
        sleep(EXPIRE_EVERY).await;
        shared.proposals.expire();
    }
}

/// Periodically tries to regain the reserve of disk space, and wakes the callers that wait for room. Never returns.
pub(super) async fn refill_reserve(shared: &Shared) {
    loop {
        sleep(REFILL_EVERY).await;
        shared.replica.store().inspect(|store| store.notify_of_room());
        let replica = shared.replica.clone();
        drop(tokio::task::spawn_blocking(move || replica.refill_reserve()).await);
    }
}

/// Prunes the cluster's store by its retention and its budget, while this node is the leader. Never returns.
pub(super) async fn apply_limits(shared: &Arc<Shared>) {
    let mut retention_due = Instant::now();
    loop {
        sleep(CHECK_BUDGET_EVERY).await;
        if !shared.leads_and_has_caught_up() || is_disputed(shared) {
            continue;
        }
        let (started, is_retention_due) = (Instant::now(), retention_due <= Instant::now());
        if let Err(cause) = prune(shared, is_retention_due).await {
            tracing::warn!(%cause, "retention failed");
            sleep(PRUNE_EVERY).await;
        }
        if is_retention_due {
            retention_due = Instant::now() + (started.elapsed() * REST_FACTOR).clamp(PRUNE_EVERY, 10 * PRUNE_EVERY);
        }
        // With many queues, finding out what the groups still need takes long too.
        sleep(started.elapsed().min(PRUNE_EVERY)).await;
    }
}

async fn prune(shared: &Arc<Shared>, is_retention_due: bool) -> Result<()> {
    let settings = shared.replica.settings();
    let has_retention = settings.keep_for_millis.is_some() || settings.keep_bytes.is_some();
    let retention = (has_retention && is_retention_due).then(|| settings.retention());
    if retention.is_none() && settings.disk_budget.is_none() {
        return Ok(());
    }
    let store = relayed_store(shared)?;
    blocking(move || {
        retention.iter().try_for_each(|it| store.prune(it).map(drop))?;
        retention_for_budget(&settings, &store)?.map_or(Ok(()), |it| store.prune(&it).map(drop))
    })
    .await
}
