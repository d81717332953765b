//! The hard limit on a store's directory.

/// What a store does when an append would take it past its [disk budget](crate::Options::disk_budget).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Drop the oldest messages, read or not.
    DropOldest,
    /// Drop the oldest messages if every group that reads their topic has committed them, and otherwise refuse the
    /// append as [`OverBudget`](crate::ErrorKind::OverBudget). A topic that no group reads loses nothing.
    Refuse,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub(crate) bytes: u64,
    pub(crate) when_full: WhenFull,
}
