//! Starts Raft and the background tasks, and later shuts them down.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::{Error, Result};
use openraft::SnapshotPolicy;
use openraft::async_runtime::WatchReceiver;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::network::Network;
use super::sender::Sender;
use super::shared::{Raft, Shared};
use super::supervisor::Supervisor;
use super::trim::Trim;
use super::{clocks, founding, leading, members, mending, peers, proposer, scrub, server, upkeep};
use crate::Config;
use crate::error::{damaged, failed, for_callers, invalid, stopped};
use crate::state::machine::Machine;
use crate::types::random;

const HAND_OVER_WITHIN: Duration = Duration::from_millis(500);
/// The number of syncs that an election can wait for, one after another: the candidate's vote, a voter's, the new
/// leader's and a follower's, some of them behind a sync that had already begun.
const SYNCS_IN_AN_ELECTION: u32 = 6;

/// Returns the Raft settings. After a leader fails, a follower waits for the election timeout and then for a random
/// time of at least half as long.
pub(super) fn raft_config(election_timeout: Duration) -> Result<openraft::Config> {
    let millis = election_timeout.as_millis().try_into().unwrap_or(u64::MAX);
    if !(40..=3_600_000).contains(&millis) {
        return Err(invalid(format_args!(
            "the election timeout must be from 40 ms to an hour, not {election_timeout:?}"
        )));
    }
    Ok(openraft::Config {
        heartbeat_interval: millis / 8,
        election_timeout_min: millis / 2,
        election_timeout_max: millis,
        enable_pre_vote: Some(true),
        // A restarted leader must not resume its old term, because the handle from `Node::lead` relies on a term ending
        // with its process.
        enable_leader_restore: Some(false),
        // A leader that has lost its majority falls silent at times. Otherwise the followers that it still reaches
        // would never vote for another node.
        quorum_loss_probe_interval: Some(3 * millis),
        // Disable openraft's automatic snapshots and purging, because `Trim` trims the log by its size instead.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX / 2,
        backoff: Some("50ms".to_owned()),
        ..openraft::Config::default()
    })
}

/// Runs the node until it is stopped or fails. Then fails all outstanding calls, hands over leadership and shuts down
/// Raft.
pub(super) async fn run(shared: &Arc<Shared>, supervisor: &Supervisor) {
    let live = async {
        let listener = supervisor.listener.try_clone().and_then(TcpListener::from_std).map_err(failed)?;
        tokio::select! {
            () = server::run(shared, listener, supervisor.tls.clone()) => Err(stopped()),
            () = peers::run(shared) => Err(stopped()),
            () = upkeep::expire_calls(shared) => Err(stopped()),
            () = upkeep::refill_reserve(shared) => Err(stopped()),
            outcome = run_raft(shared, &supervisor.config) => outcome,
        }
    };
    let mut live = std::pin::pin!(live);
    let cause: Error = shared.unless_ended(&mut live).await.err().unwrap_or_else(stopped);
    shared.end(cause.clone());
    shared.proposals.end(&for_callers(&cause));
    if let Ok(raft) = shared.raft() {
        // Handing over spares the other nodes an election timeout.
        if let Some(successor) = leading::successor(shared, |_| true) {
            drop(leading::hand_over(shared, successor, HAND_OVER_WITHIN).await);
        }
        let _ = raft.shutdown().await;
    }
}

async fn run_raft(shared: &Arc<Shared>, config: &Config) -> Result<()> {
    if shared.is_store_damaged && mending::run(shared).await {
        return Err(damaged("its store has been repaired"));
    }
    founding::run(shared, config).await?;
    let sender = Arc::new(Sender::new(shared));
    let trim = Arc::new(Trim::new(shared.log.clone(), config.raft_log_bytes));
    let network = Network::new(shared.dialer.clone(), sender.clone(), trim.clone());
    let machine = Machine { replica: shared.replica.clone(), proposals: shared.proposals.clone() };
    let settings = raft_config(config.election_timeout)?.into();
    let raft = Raft::new(shared.raft_id, settings, network, shared.log.clone(), machine).await.map_err(failed)?;
    let _ = shared.raft.set(raft.clone());
    tokio::select! {
        () = proposer::run(shared) => Err(stopped()),
        () = clocks::note_agreement(shared) => Err(stopped()),
        () = members::run(shared) => Err(stopped()),
        () = leading::keep_charter(shared) => Err(stopped()),
        () = leading::yield_to_better_node(shared) => Err(stopped()),
        () = wait_for_slow_elections(shared, &raft) => Err(stopped()),
        () = trim.run(shared, &raft, || sender.is_busy()) => Err(stopped()),
        () = upkeep::apply_limits(shared) => Err(stopped()),
        cause = scrub::run(shared, config.scrub_interval) => Err(cause),
        cause = mending::until_leader_is_lost(shared) => Err(cause),
        cause = failure_of(&raft) => Err(cause),
    }
}

/// After each vote, keeps this node from starting another election until the nodes' disks can have finished the present
/// one. Otherwise, if syncs take longer than the election timeout, each election would interrupt the last. Never
/// returns.
async fn wait_for_slow_elections(shared: &Shared, raft: &Raft) {
    let mut is_voting = shared.log.is_voting.subscribe();
    while is_voting.changed().await.is_ok() {
        raft.runtime_config().elect(false);
        loop {
            drop(is_voting.wait_for(|is_voting| !is_voting).await);
            let timing = shared.timing();
            timing.set_sync_time(timing.sync_time().max(shared.log.sync_time()));
            let pause = timing.sync_time() * (SYNCS_IN_AN_ELECTION + (random() % 3) as u32);
            if timeout(pause, is_voting.changed()).await.is_err() {
                break;
            }
        }
        raft.runtime_config().elect(true);
    }
}

async fn failure_of(raft: &Raft) -> Error {
    // Wait for Raft to stop, which closes this channel. The server metrics are used because they rarely change.
    let mut metrics = raft.server_metrics();
    while metrics.changed().await.is_ok() {}
    let cause = raft.metrics().borrow_watched().running_state.clone().err();
    failed(format_args!("the node has failed: {}", cause.map_or_else(String::new, |cause| cause.to_string())))
}
