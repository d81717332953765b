//! Appends that depend on what the store holds: transactions, conditions, dedup ids and the disk budget.

pub(crate) mod committer;
mod condition;
mod repeats;
pub(crate) mod transaction;
