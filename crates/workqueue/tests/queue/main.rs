//! Tests of the work queue through its public API.

mod rig;

mod bad_input;
mod controls;
mod failures;
mod golden;
mod ids;
mod model;
mod no_room;
mod order;
mod recurring;
mod retention;
mod workers;
