//! Runs the built `mqsilo` as its users do.

mod append;
mod bench;
mod broker;
mod broker_conf;
mod damage;
mod docs;
mod exactly_once;
mod export_topics;
mod filters;
mod fixtures;
mod groups;
mod input;
mod inspect;
mod layouts;
mod lookup;
mod names;
mod owners;
mod process;
mod prune;
mod read;
mod repair;
mod scratch;
mod signals;
mod stat;
mod system_topics;
mod terminal;
