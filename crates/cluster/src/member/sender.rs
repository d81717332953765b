//! Sends a snapshot to another node block by block, skipping the blocks that it already has from an earlier attempt.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use mqsilo::{ErrorKind, Result};
use openraft::raft::{AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult};
use segment::{DataFile, fs};
use tokio::time::sleep;
use twox_hash::XxHash3_64;

use super::peers::is_disputed;
use super::shared::{Shared, blocking};
use crate::error::{failed, stopped, unavailable};
use crate::net::link::Link;
use crate::net::wire::{Request, SnapshotStep};
use crate::state::lock;
use crate::state::replica::Replica;
use crate::types::{LogId, Types, Vote};

pub(super) const BLOCK_BYTES: u64 = 1 << 20;
pub(super) const HASHES_AT_ONCE: u32 = 64;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The timeout for the receiver to install a snapshot. It is long because installing includes syncing and opening the
/// store.
const INSTALL_WITHIN: Duration = Duration::from_secs(600);

pub(super) struct Sender {
    replica: Arc<Replica>,
    shared: Weak<Shared>,
    /// The number of snapshots started so far, which gives each a unique directory name.
    count: AtomicU64,
    /// Counts the snapshots that are being sent: each holds a clone of this `Arc`.
    busy: Arc<()>,
    /// The number of consecutive failed snapshot transfers to each node, which determines the backoff.
    failures: Mutex<BTreeMap<u32, u32>>,
    /// For each node, a lock that the transfer to it holds.
    turns: Mutex<BTreeMap<u32, Arc<tokio::sync::Mutex<()>>>>,
}

/// A temporary copy of the store that is being sent as a snapshot. Dropping it deletes the directory.
struct Outgoing {
    dir: PathBuf,
    _busy: Arc<()>,
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        let dir = std::mem::take(&mut self.dir);
        // Ignore a failure to delete the copy, because the node's next start deletes it.
        let remove = move || drop(fs::remove_dir_all(&dir));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(remove);
        }
    }
}

impl Sender {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self {
            replica: shared.replica.clone(),
            shared: Arc::downgrade(shared),
            count: AtomicU64::new(0),
            busy: Arc::new(()),
            failures: Mutex::default(),
            turns: Mutex::default(),
        }
    }

    /// Returns the random id that the cluster's data got when the cluster was founded. Waits while the node has no open
    /// store, as during the installation of a snapshot.
    pub(super) async fn founding(&self) -> u64 {
        let mut held = self.replica.held.subscribe();
        let held = held.wait_for(Option::is_some).await;
        held.ok().and_then(|held| Some(held.as_ref()?.mark.founding)).unwrap_or_default()
    }

    pub(super) fn is_busy(&self) -> bool {
        Arc::strong_count(&self.busy) > 1
    }

    /// Brings the node behind `link` up to at least the log entry `last`, by sending a snapshot unless it already has
    /// that entry.
    ///
    /// Raft cancels this call whenever a majority answers late, and a transfer that then started again might never end.
    /// So a transfer that has begun goes on until this node's vote changes, and the next call waits for it.
    pub(super) async fn send(
        self: &Arc<Self>,
        mut link: Link,
        vote: Vote,
        last: Option<LogId>,
    ) -> Result<SnapshotResponse<Types>> {
        let turn = lock(&self.turns).entry(link.node).or_default().clone();
        let turn = turn.lock_owned().await;
        let (this, deposed) = (self.clone(), self.shared.upgrade().ok_or_else(stopped)?.vote_changes());
        let transfer = tokio::spawn(async move {
            let _turn = turn;
            tokio::select! {
                sent = this.send_if_needed(&mut link, vote, last) => sent,
                () = deposed => Err(unavailable("this node no longer leads")),
            }
        });
        transfer.await.map_err(failed)?
    }

    async fn send_if_needed(
        &self,
        link: &mut Link,
        vote: Vote,
        last: Option<LogId>,
    ) -> Result<SnapshotResponse<Types>> {
        let step_within = 3 * link.dialer.timing.sync_within();
        // Probe with an empty append before making an expensive copy. The node may be down, or may have installed the
        // last snapshot and stopped before it could respond.
        let probe = AppendEntriesRequest { vote, prev_log_id: last, entries: Vec::new(), leader_commit: None };
        let answer = match link.ask::<StreamAppendResult<Types>>(&Request::Append(probe), step_within).await? {
            Ok(_) => SnapshotResponse::new(vote),
            Err(StreamAppendError::HigherVote(higher)) => SnapshotResponse::new(higher),
            Err(StreamAppendError::Conflict(_)) => {
                self.begin_attempt(link.node).await;
                self.copy_and_send(link, vote).await?
            }
        };
        self.failures().remove(&link.node);
        Ok(answer)
    }

    /// Waits for a backoff that depends on the node's earlier failed transfers, and then counts this attempt as failed.
    /// The caller clears the count on success.
    async fn begin_attempt(&self, node: u32) {
        // Back off exponentially, because each attempt reads the whole store, and a cause such as a full disk may
        // persist.
        let failures = self.failures().get(&node).copied().unwrap_or(0);
        sleep((FIRST_PAUSE * ((1 << failures) - 1)).min(LONGEST_PAUSE)).await;
        self.failures().insert(node, (failures + 1).min(16));
    }

    fn failures(&self) -> MutexGuard<'_, BTreeMap<u32, u32>> {
        lock(&self.failures)
    }

    async fn copy_and_send(&self, link: &mut Link, vote: Vote) -> Result<SnapshotResponse<Types>> {
        if self.shared.upgrade().is_none_or(|shared| is_disputed(&shared)) {
            // A copy would give this node's data a majority, whether or not it is right.
            return Err(unavailable("this node's store differs from another's"));
        }
        let dir = self.replica.directory.outgoing().join(self.count.fetch_add(1, Ordering::Relaxed).to_string());
        let (replica, outgoing) = (self.replica.clone(), Outgoing { dir, _busy: self.busy.clone() });
        let copied = blocking(move || {
            replica.copy_to(&outgoing.dir)?;
            Ok((files_in(&outgoing.dir, "")?, outgoing))
        });
        let (names, outgoing) = copied.await.inspect_err(|cause| {
            // This node's own data is damaged, so it must heal, and another node becomes the leader.
            if cause.kind() == ErrorKind::Damaged {
                let _ = self.replica.ended.set(cause.clone());
            }
        })?;
        // Reconnect, because the receiver may have closed the connection as idle while the copy was made.
        link.identify().await?;
        for name in names {
            send_file(link, outgoing.dir.join(&name), name).await?;
        }
        link.ask(&Request::Snapshot(SnapshotStep::Install(vote)), INSTALL_WITHIN).await
    }
}

/// Recursively lists the files in `folder` under `root`, as paths relative to `root`. `folder` must be empty or end
/// with a slash.
pub(super) fn files_in(root: &Path, folder: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::list(&root.join(folder))? {
        let Some(name) = entry.name().map(|name| format!("{folder}{name}")) else { continue };
        if entry.is_dir { names.extend(files_in(root, &format!("{name}/"))?) } else { names.push(name) }
    }
    Ok(names)
}

async fn send_file(link: &mut Link, path: PathBuf, name: String) -> Result<()> {
    let step_within = 3 * link.dialer.timing.sync_within();
    let (file, len, used) = blocking(move || {
        let file = DataFile::open(&path)?.ok_or_else(|| failed(format_args!("{} is gone", path.display())))?;
        let (len, used) = (file.size()?, file.nonzero_end(0)?);
        Ok((Arc::new(file), len, used))
    })
    .await?;
    link.ask::<()>(&Request::Snapshot(SnapshotStep::File { name, len, used }), step_within).await?;
    let blocks = used.div_ceil(BLOCK_BYTES);
    for from in (0..blocks).step_by(HASHES_AT_ONCE as usize) {
        let count = (blocks - from).min(HASHES_AT_ONCE.into()) as u32;
        let theirs: Vec<u64> = link.ask(&Request::Snapshot(SnapshotStep::Hashes { from, count }), step_within).await?;
        for (place, number) in (from..from + u64::from(count)).enumerate() {
            let file = file.clone();
            let (bytes, hash) = blocking(move || read_block(&file, number, used)).await?;
            if theirs.get(place) != Some(&hash) {
                let block = SnapshotStep::Block { number, hash, bytes: bytes.into() };
                link.ask::<()>(&Request::Snapshot(block), step_within).await?;
            }
        }
    }
    Ok(())
}

/// Reads the block `number` from the first `used` bytes of `file`, and returns its bytes and their hash.
pub(super) fn read_block(file: &DataFile, number: u64, used: u64) -> Result<(Vec<u8>, u64)> {
    let start = number.saturating_mul(BLOCK_BYTES).min(used);
    let mut bytes = vec![0; (used - start).min(BLOCK_BYTES) as usize];
    file.read_at(&mut bytes, start)?;
    let hash = XxHash3_64::oneshot(&bytes);
    Ok((bytes, hash))
}
