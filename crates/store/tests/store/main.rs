//! Tests of the store through its public API. They share one binary, which keeps the time to link them short.

mod child;
mod files;
mod orders;
mod scratch;

mod changes;
mod closing;
mod damage;
mod deletion;
mod descriptors;
mod encoding;
mod events;
mod faults;
mod fixtures;
mod follower;
mod future_times;
mod futures;
mod geometry;
mod golden;
mod groups;
mod latch;
mod lookup;
mod many_positions;
mod many_topics;
mod misplaced;
mod model;
mod newest;
mod queues;
mod recovery;
mod reports;
mod retention;
mod stress;
mod tailing;
