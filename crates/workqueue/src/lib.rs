//! Background jobs on an [`mqsilo`] store: leases, retries, delays, priorities, recurring jobs and dead letters, with
//! no async runtime.
//!
//! ```
//! use std::sync::Arc;
//!
//! use mqsilo::{Message, Store};
//! use mqsilo_workqueue::WorkQueue;
//!
//! # let dir = tempfile::tempdir()?;
//! let store = Arc::new(Store::open(dir.path())?);
//! let queue = WorkQueue::open(&store, "emails", "mailer")?;
//! store.append(Message::new("emails", "Welcome!").key("ada@example.com"))?;
//!
//! let job = queue.take()?.expect("the queue has not been shut down");
//! assert_eq!((job.body(), job.attempt()), (&b"Welcome!"[..], 1));
//! job.ack()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every message of the topic is a job. Each change to a job's state is a record in the topic `%JOBS%<group>`, so all
//! of the queue's state is in the store's log.
//!
#![doc = include_str!("FORMAT.md")]

mod active;
mod claim;
mod counts;
mod error;
mod filter;
mod job;
mod joined;
mod lanes;
mod lease;
mod ledger;
mod locking;
mod new_job;
mod offload;
mod options;
mod queue;
mod record;
mod recurring;
mod request;
mod serving;
mod shared;
mod stamp;
mod standby;
mod state;
mod stopped;
mod wheel;

pub use counts::{Counts, prometheus};
pub use error::{Error, ErrorKind, Result};
pub use filter::Filter;
pub use job::Job;
pub use lease::Lease;
pub use new_job::{Added, Committed, NewJob};
pub use options::Options;
pub use queue::WorkQueue;
pub use recurring::{Missed, Recurring};
pub use stamp::{JobState, Priority};
pub use stopped::{OpenJob, StoredQueue, open_jobs, redrive};
