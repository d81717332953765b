//! The tasks of a running node, and the state that they share.

mod clocks;
pub(crate) mod founding;
mod health;
mod history;
mod leading;
mod members;
mod mending;
mod network;
mod orders;
pub(crate) mod peers;
pub(crate) mod proposer;
mod receiver;
pub(crate) mod relay;
mod run;
mod scrub;
mod sender;
mod server;
pub(crate) mod shared;
mod space;
pub(crate) mod supervisor;
mod trim;
mod upkeep;
