//! The standard workload, and a harness that times any store on it.
//!
//! The `measure` binary plugs mqsilo into the harness, and the package in `peers/` plugs in the other Rust stores, so
//! all are timed by the same loops.

mod appends;
pub mod member;
mod reads;
mod request;
mod runner;
mod steady;
mod subject;
mod workload;

pub use appends::percentiles;
pub use request::{Figures, Request, Work, rate};
pub use runner::run;
pub use subject::Subject;
pub use workload::{
    Draft, Keys, QUEUES, TAG, TOPIC, Transfer, UNIT_OVERHEAD, VARIED_KEY_BYTES, Workload, varied_unit_bytes,
};
