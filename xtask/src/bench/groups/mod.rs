//! The measurements, in groups whose rows share their setup. `benches/README.md` describes the method of each group.

mod append;
mod backup;
mod backup_to_s3;
mod calls;
mod cluster;
mod command;
mod common;
mod durable;
mod growth;
mod limits;
mod read;
mod send;

use anyhow::Result;

use super::rig::Rig;
use super::row::Row;

type Measure = fn(&Rig) -> Result<Vec<Row>>;

/// Each group's name and the function that measures it, in the order of the results file.
pub const GROUPS: [(&str, Measure); 25] = [
    ("append", append::writers),
    ("peers", append::new_store),
    ("steady", append::steady_state),
    ("disk", calls::against_the_disk),
    ("append-calls", calls::appends),
    ("read-calls", calls::consumers),
    ("limits", limits::measure),
    ("latency", append::latency),
    ("spread", append::many_queues),
    ("durable", durable::appends),
    ("transactions", durable::transactions),
    ("jobs", durable::jobs),
    ("read", read::queues_and_log),
    ("consumers", read::consumers),
    ("lookup", read::lookups),
    ("index-files", read::many_index_files),
    ("cold", read::cold),
    ("growth", growth::costs),
    ("recovery", growth::recovery),
    ("command", command::append_and_dump),
    ("operator", command::operator),
    ("backup", backup::measure),
    ("backup-to-s3", backup_to_s3::measure),
    ("send", send::measure),
    ("cluster", cluster::measure),
];
