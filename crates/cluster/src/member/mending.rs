//! Repairs a damaged store with bytes from the other nodes' logs, before the node starts Raft.
//!
//! This needs no leader, and a node serves its log even while its own store is damaged. So the nodes can all repair one
//! another, as long as each message is intact on one of them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use mqsilo::{Error, PeerLog, Result};
use segment::DataFile;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::relay::wait;
use super::sender::BLOCK_BYTES;
use super::shared::{Shared, blocking};
use crate::error::{damaged, invalid, stopped, unavailable};
use crate::net::link::Link;
use crate::net::wire::Request;

const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Returns true once the store is whole again. Returns false if it cannot be repaired but the cluster has a leader,
/// which can send a snapshot instead. Without a leader, it keeps trying.
pub(super) async fn run(shared: &Arc<Shared>) -> bool {
    let mut pause = shared.timing().election / 4;
    loop {
        sleep(pause).await;
        let (nodes, peers) = (shared.nodes(), shared.peers.heard_within(shared.timing().answer_within()));
        let log_of = |node: u32| {
            let link = Arc::new(Mutex::new(Link::to_node(&shared.dialer, node, nodes.get(&node)?)));
            Some(Box::new(RemoteLog { link, runtime: Handle::current() }) as Box<dyn PeerLog>)
        };
        let logs = peers.iter().filter_map(|peer| log_of(peer.report.node)).collect();
        let (replica, started) = (shared.replica.clone(), Instant::now());
        match blocking(move || replica.mend(logs)).await {
            Ok(()) => return true,
            Err(cause) => tracing::warn!(%cause, "the store was not repaired"),
        }
        if is_any_leader_known(shared) {
            return false;
        }
        // Each attempt reads the whole store.
        pause = (2 * pause).min(shared.timing().sync_within()).max(started.elapsed()).min(MAX_PAUSE);
    }
}

/// Waits while a node that could not repair its store waits for a snapshot. Returns if the cluster has lost its leader
/// meanwhile, because no snapshot would come, and the node must try to repair its store again.
pub(super) async fn until_leader_is_lost(shared: &Shared) -> Error {
    let mut known_at = Instant::now();
    while shared.is_store_damaged && shared.replica.store().is_none() {
        if is_any_leader_known(shared) {
            known_at = Instant::now();
        } else if known_at.elapsed() > shared.timing().sync_within() {
            return damaged("its store is damaged, and no leader is left to send a snapshot");
        }
        sleep(shared.timing().election).await;
    }
    std::future::pending().await
}

fn is_any_leader_known(shared: &Shared) -> bool {
    shared.peers.heard_within(shared.timing().answer_within()).iter().any(|peer| peer.report.knows_leader)
}

/// Answers another node's [`Request::ReadLog`].
pub(super) async fn read_log(shared: &Shared, base: u64, position: u64, len: u32) -> Result<Bytes> {
    if u64::from(len) > BLOCK_BYTES {
        return Err(invalid(format_args!("{len} bytes are over the limit of {BLOCK_BYTES} for one read")));
    }
    let path = shared.replica.directory.segment(base);
    blocking(move || {
        let mut bytes = vec![0; len as usize];
        DataFile::open(&path)?.map_or(Ok(()), |file| file.read_at(&mut bytes, position))?;
        Ok(bytes.into())
    })
    .await
}

/// Reads another node's log for the repair, which runs on a thread that may block.
struct RemoteLog {
    link: Arc<Mutex<Link>>,
    runtime: Handle,
}

impl PeerLog for RemoteLog {
    fn read(&mut self, base: u64, position: u64, buffer: &mut [u8]) -> Result<()> {
        for (position, part) in (position..).step_by(BLOCK_BYTES as usize).zip(buffer.chunks_mut(BLOCK_BYTES as usize))
        {
            let (link, request) = (self.link.clone(), Request::ReadLog { base, position, len: part.len() as u32 });
            let asked = self.runtime.spawn(async move {
                let mut link = link.lock().await;
                let within = link.dialer.timing.sync_within();
                link.ask::<Bytes>(&request, within).await
            });
            let bytes = wait(asked).map_err(|_| stopped())??;
            if bytes.len() != part.len() {
                return Err(unavailable(format_args!(
                    "a node has sent {} bytes instead of {}",
                    bytes.len(),
                    part.len()
                )));
            }
            part.copy_from_slice(&bytes);
        }
        Ok(())
    }
}

impl fmt::Debug for RemoteLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteLog").finish_non_exhaustive()
    }
}
