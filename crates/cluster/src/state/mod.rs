//! A node's persistent state: the Raft log, and the store to which it is applied.

pub(crate) mod agreement;
mod apply;
pub(crate) mod directory;
mod journal;
pub(crate) mod machine;
pub(crate) mod mark;
#[cfg(test)]
mod pinned;
pub(crate) mod proposals;
pub(crate) mod raft_log;
pub(crate) mod replica;
pub(crate) mod reserve;
pub(crate) mod startup;
#[cfg(test)]
mod suite;

pub(crate) use journal::lock;
