//! A replicated store that survives the loss of a machine. Each instance of a service embeds a [`Node`], and the nodes
//! together maintain one store.
//!
//! ```no_run
//! use mqsilo::Message;
//! use mqsilo_cluster::{Config, Node};
//!
//! // `mqsilo cluster init`, or `Setup`, has made a directory for each node.
//! let node = Node::start(Config::read("cluster/node-1")?)?;
//! let store = node.store()?;
//! store.append(Message::new("orders", "42.00 EUR").key("order-17"))?; // a majority has synced it
//!
//! node.barrier()?; // now this node has all that any node has acknowledged
//! assert!(store.find("orders", "order-17").next().is_some());
//! # Ok::<(), mqsilo::Error>(())
//! ```
//!
//! The store is an ordinary [`mqsilo::Store`]. Its reads are local, and its writes go through Raft. Without a
//! majority, a write fails with [`Unavailable`](mqsilo::ErrorKind::Unavailable) or
//! [`OutcomeUnknown`](mqsilo::ErrorKind::OutcomeUnknown).
//!
//! A node runs its own threads, so the application needs no async runtime, and the node's futures work on any executor.
//! Building this crate requires a C compiler.
//!
#![doc = include_str!("FORMAT.md")]

mod admin;
mod config;
mod error;
mod member;
mod net;
mod node;
mod settings;
mod setup;
mod state;
mod status;
mod types;

pub use admin::Admin;
pub use config::Config;
pub use node::Node;
pub use settings::Settings;
pub use setup::Setup;
pub use state::directory::detach;
pub use status::{Answer, Health, Member, Role, Status};
