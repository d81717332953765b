//! Nodes in one process, on loopback. `cargo xtask cluster` does worse to real processes.

mod access;
mod failures;
mod golden;
mod healing;
mod jobs;
mod limits;
mod members;
mod rig;
mod writes;
