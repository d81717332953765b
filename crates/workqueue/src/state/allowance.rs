//! How much a work queue may copy to let go of the log.

use mqsilo::{PhysicalOffset, Store};

/// Open jobs are copied out of the part of the log that retention wants to drop. If they are more than retention would
/// keep, that would never end. So the copies may come to only half of what is written otherwise.
#[derive(Debug)]
pub(super) struct Allowance {
    pub(super) bytes: u64,
    /// The log's end when `bytes` was last brought up to date.
    pub(super) counted_to: PhysicalOffset,
}

impl Allowance {
    pub(super) fn new(store: &Store) -> Self {
        Self { bytes: 0, counted_to: store.log_range().start }
    }
}
