//! Remembers the store's recent checksums, and how far a majority is known to have the same ones.
//!
//! Damage to its index can make a node decide a write unlike the others. So after an entry whose effect depends on a
//! lookup, a node answers no caller until a majority has confirmed its checksum. Plain appends do not wait for that.
//!
//! A position in this file is a number of applied entries, which is one more than the last entry's Raft index.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio::sync::watch;

use crate::state::lock;

/// How many checksums are kept for nodes that lag. A node that lags further asks again when it has caught up.
const KEPT_CHECKSUMS: usize = 8192;

#[derive(Debug, Default)]
pub(crate) struct Agreement {
    /// Pairs of position and checksum, in order.
    recent: Mutex<VecDeque<(u64, u64)>>,
    pub(crate) progress: watch::Sender<Progress>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// The position that must be confirmed before the store's present state may be used in an answer.
    pub(crate) needed: u64,
    /// The position at which a majority is known to have this node's checksum.
    pub(crate) confirmed: u64,
}

impl Agreement {
    pub(super) fn record(&self, position: u64, checksum: u64) {
        let mut recent = lock(&self.recent);
        if recent.len() == KEPT_CHECKSUMS {
            recent.pop_front();
        }
        recent.push_back((position, checksum));
    }

    pub(super) fn forget(&self) {
        lock(&self.recent).clear();
    }

    /// Returns the newest position with its checksum.
    pub(crate) fn newest(&self) -> Option<(u64, u64)> {
        lock(&self.recent).back().copied()
    }

    pub(crate) fn checksum_at(&self, position: u64) -> Option<u64> {
        let recent = lock(&self.recent);
        recent.binary_search_by_key(&position, |&(position, _)| position).ok().map(|place| recent[place].1)
    }

    pub(crate) fn progress(&self) -> Progress {
        *self.progress.borrow()
    }

    /// Holds back answers until `position` is confirmed.
    pub(crate) fn require(&self, position: u64) {
        self.progress.send_if_modified(|it| raise(&mut it.needed, position));
    }

    pub(crate) fn confirm(&self, position: u64) {
        self.progress.send_if_modified(|it| raise(&mut it.confirmed, position));
    }

    /// Waits until everything that has been required so far is confirmed.
    pub(crate) async fn settled(&self) {
        let needed = self.progress().needed;
        // The channel cannot close, because `self` has its sender.
        let _ = self.progress.subscribe().wait_for(|it| it.confirmed >= needed).await;
    }
}

fn raise(value: &mut u64, least: u64) -> bool {
    std::mem::replace(value, least.max(*value)) < least
}
