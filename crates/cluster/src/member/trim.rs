//! Trims the Raft log by size, while keeping enough of it for nodes that are catching up.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use openraft::LogIdOptionExt;
use tokio::time::sleep;

use super::shared::{Raft, Shared};
use crate::state::lock;
use crate::state::raft_log::RaftLog;
use crate::state::reserve::Room;
use crate::types::LogId;

const TRIM_EVERY: Duration = Duration::from_millis(200);
const RESTATE_EVERY: Duration = Duration::from_secs(1);
/// The factor by which the Raft log may exceed its usual size limit while a node is catching up, from a snapshot or
/// from the log.
const GROWTH: u64 = 16;
/// How long the raised size limit stays in force after a lagging node last made progress.
const GROWN_FOR: Duration = Duration::from_secs(10);

pub(super) struct Trim {
    log: RaftLog,
    kept_bytes: u64,
    /// The last time at which a lagging node made progress or a snapshot was being sent.
    last_catch_up: Mutex<Option<Instant>>,
}

impl Trim {
    pub(super) fn new(log: RaftLog, kept_bytes: u64) -> Self {
        Self { log, kept_bytes, last_catch_up: Mutex::default() }
    }

    /// Returns false if a follower that needs the entry `id` lags so far that replication to it should stop.
    /// Raft never purges entries that it is sending, so a follower that keeps falling behind would make the log grow
    /// without limit.
    pub(super) fn may_send(&self, id: Option<LogId>) -> bool {
        self.bytes_after(id) <= self.kept_bytes.saturating_mul(2 * GROWTH)
    }

    pub(super) fn note_progress(&self, has_up_to: Option<LogId>) {
        if self.bytes_after(has_up_to) > self.kept_bytes / 2 {
            self.hold();
        }
    }

    fn hold(&self) {
        *lock(&self.last_catch_up) = Some(Instant::now());
    }

    /// Periodically purges the oldest entries of the Raft log once it exceeds its size limit. Never returns.
    pub(super) async fn run(&self, shared: &Shared, raft: &Raft, is_sending_snapshot: impl Fn() -> bool) {
        let mut restated = (Instant::now(), 0);
        loop {
            sleep(TRIM_EVERY).await;
            if is_sending_snapshot() {
                self.hold();
            }
            let end = self.log.indexes().end;
            if restated.1 != end && restated.0.elapsed() > RESTATE_EVERY && self.log.restate().is_ok() {
                restated = (Instant::now(), end);
            }
            let limit = self.limit(shared);
            self.log.limit_segments(limit / 4);
            let mut first = self.log.first_within(limit);
            if limit == 0 {
                // Keep what the other nodes still need, because a full disk has no room for a snapshot.
                first = first.min(super::members::least_replicated(shared).unwrap_or(first));
            }
            if self.log.bytes_of(0..first) > limit / 4 {
                let synced = shared.metrics(|it| it.snapshot.next_index()).unwrap_or(0);
                // Ignore errors. Both calls fail only if Raft has stopped, which stops the node anyway.
                let _ = if synced < first { raft.trigger().snapshot().await } else { Ok(()) };
                let _ = raft.trigger().purge_log(first.saturating_sub(1)).await;
            }
        }
    }

    /// Returns how many bytes of the Raft log are to be kept now. On a full disk, the store needs the room more.
    fn limit(&self, shared: &Shared) -> u64 {
        if shared.replica.reserve.room() < Room::Plenty {
            return 0;
        }
        let usual = self.kept_bytes.min(shared.replica.settings().disk_budget.map_or(u64::MAX, |budget| budget / 16));
        let is_grown = lock(&self.last_catch_up).is_some_and(|at| at.elapsed() < GROWN_FOR);
        usual.saturating_mul(if is_grown { GROWTH } else { 1 })
    }

    /// Returns the size of the log entries after `id`, less one maximum frame. The allowance ensures that a follower
    /// which only lacks the latest request never counts as lagging, however small the limit is.
    fn bytes_after(&self, id: Option<LogId>) -> u64 {
        self.log.bytes_of(id.next_index()..u64::MAX).saturating_sub(crate::net::wire::MAX_FRAME_BYTES as u64)
    }
}
