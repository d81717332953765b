//! The timeouts of requests between nodes. They follow from the election timeout, and grow while disks are slow.

use std::sync::Mutex;
use std::time::Duration;

use crate::state::lock;

/// A longer sync counts as this long, so that a disk that has hung once does not delay elections for long.
const MAX_SYNC_TIME: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Timing {
    pub(crate) election: Duration,
    sync_time: Mutex<Duration>,
}

impl Timing {
    pub(crate) fn new(election: Duration) -> Self {
        Self { election, sync_time: Mutex::default() }
    }

    /// Returns how long a sync has recently taken on the slowest node.
    pub(crate) fn sync_time(&self) -> Duration {
        *lock(&self.sync_time)
    }

    pub(crate) fn set_sync_time(&self, time: Duration) {
        *lock(&self.sync_time) = time.min(MAX_SYNC_TIME);
    }

    /// Returns the timeout for connecting, and for requests that rarely wait for a sync, such as heartbeats. It is
    /// short because a node gets no further heartbeat until the previous one is answered or times out.
    pub(crate) fn answer_within(&self) -> Duration {
        2 * self.election + 2 * self.sync_time()
    }

    /// Returns the timeout for requests that wait for a sync.
    pub(crate) fn sync_within(&self) -> Duration {
        5 * self.election + 4 * self.sync_time()
    }
}
