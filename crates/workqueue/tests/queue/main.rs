//! Tests of the work queue through its public API.

mod rig;

mod bad_input;
mod model;
mod retention;
mod workers;
