//! Sends this node's proposals and read barriers to the current leader, and retries when the leader changes.

use futures_util::{StreamExt, TryStreamExt, stream};
use mqsilo::Result;
use tokio::time::{sleep, timeout};

use super::shared::{RETRY_AFTER, Shared};
use super::space::Space;
use crate::error::{stopped, unavailable};
use crate::net::link::Link;
use crate::net::wire::{MAX_IN_FLIGHT, Request};
use crate::types::{LogId, Proposal, node_of};

/// Sends this node's proposals to the leader in order. After any failure, it sends those in flight again. Never
/// returns.
pub(super) async fn run(shared: &Shared) {
    loop {
        // Form no proposal while there is no leader. A call that was never sent can time out as definitely not stored,
        // whereas a sent one has an unknown outcome.
        let changed = shared.vote_changes();
        if let Some((leader, address)) = shared.leader().filter(|_| shared.live_leader().is_some()) {
            shared.proposals.rewind();
            tokio::select! {
                Err(cause) = send_all(shared, leader, &address) => tracing::debug!(%cause, "proposals are sent again"),
                () = changed => {}
            }
        }
        sleep(RETRY_AFTER).await;
    }
}

async fn send_all(shared: &Shared, leader: u64, address: &str) -> Result<()> {
    let proposals = stream::repeat(()).then(|()| next(shared));
    if leader == shared.raft_id {
        return proposals.map(|proposal| shared.lead(proposal)).buffered(MAX_IN_FLIGHT).try_collect().await;
    }
    let requests = proposals.map(|proposal| Ok((Request::Propose(proposal), shared.timing().sync_within())));
    Link::to_node(&shared.dialer, node_of(leader), address).pipeline(requests, Ok).await
}

async fn next(shared: &Shared) -> Proposal {
    loop {
        let space = Space::now(shared);
        if let Some(proposal) = shared.proposals.next(|demand, ahead| space.admit(demand, ahead)) {
            return proposal;
        }
        shared.proposals.changed.notified().await;
    }
}

/// Waits until the local store has applied every write that the cluster acknowledged before this call, and is known to
/// have applied them as the majority did.
pub(crate) async fn barrier(shared: &Shared) -> Result<()> {
    let pass = async {
        catch_up(shared).await?;
        shared.replica.agreement.settled().await;
        Ok(())
    };
    let late = |_| unavailable(format_args!("this node has not caught up with a majority within {:?}", shared.timeout));
    timeout(shared.timeout, pass).await.map_err(late)?
}

pub(super) async fn catch_up(shared: &Shared) -> Result<()> {
    let wanted: LogId = loop {
        let asked = match shared.leader() {
            Some((leader, _)) if leader == shared.raft_id => shared.read_index().await.ok(),
            Some((leader, address)) => shared.ask_leader(leader, &address, &Request::ReadIndex).await.ok(),
            None => None,
        };
        match asked {
            Some(id) => break id,
            None => sleep(RETRY_AFTER).await,
        }
    };
    // Compare ids and not indexes, so that entries of an earlier term that the majority has replaced do not count.
    let mut held = shared.replica.held.subscribe();
    let applied = held.wait_for(|held| held.as_ref().is_some_and(|it| it.mark.applied >= Some(wanted)));
    applied.await.map(drop).map_err(|_| stopped())
}
