//! Tests of the store through its public API. They share one binary, which keeps the time to link them short.

// Some helpers serve only the tests that need `verify` or a repair, or that make the store look like a broker's.
#![cfg_attr(not(feature = "check"), allow(unused))]

mod child;
mod files;
mod orders;
mod scratch;

mod budget;
mod changes;
mod clocks;
mod closing;
mod copy_on_write;
mod damage;
mod dedup;
mod deletion;
mod descriptors;
mod encoding;
mod events;
mod exactly_once;
mod faults;
mod fixtures;
mod follower;
mod future_times;
mod futures;
mod geometry;
mod golden;
mod groups;
mod index_damage;
mod latch;
mod lending;
mod lookup;
mod lost_positions;
mod lowered_limits;
mod many_positions;
mod many_topics;
mod misplaced;
mod model;
mod newest;
mod overtaken;
mod queues;
mod recovery;
mod reports;
mod retention;
mod snapshots;
mod stress;
mod subscriptions;
mod tailing;
mod topic_case;
mod torn;
mod transactions;
#[cfg(not(feature = "rocketmq"))]
mod without_rocketmq;
