//! The `jobs` sweep: a work queue with failing, slow and scheduled jobs, under kills and power cuts.
//!
//! A job's body is its name. Most jobs are acknowledged in a transaction that also stores a result message with that
//! name, and each result must be stored exactly once.

mod kills;
mod power_cuts;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use mqsilo::{ErrorKind, Message, Store};
use mqsilo_workqueue::{Job, Lease, Options};

pub use kills::{run as kill, work_until_killed};
pub use power_cuts::run as cut_power;

const TOPIC: &str = "jobs";
const GROUP: &str = "workers";
const RESULTS: &str = "results";
const MAX_ATTEMPTS: u32 = 3;

/// Returns the options for a seed. Most seeds keep few jobs in memory, so that the others wait in the timing wheel.
pub fn options_for(seed: u64) -> Options {
    Options::new().ordered_by_key(seed.is_multiple_of(2)).max_in_memory([0, 2, 0, 10_000][(seed / 2 % 4) as usize])
}

fn name_of(job: &Job) -> String {
    String::from_utf8_lossy(job.body()).into_owned()
}

fn ack_with_result(lease: &Lease, store: &Store) -> mqsilo_workqueue::Result<()> {
    lease.ack_with(store.transaction().append(Message::new(RESULTS, lease.body()))).map(drop)
}

/// Returns the names of the jobs that have a result message. Fails if a job has two.
fn results(store: &Store) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    let is_lost = |read: &mqsilo::Result<_>| read.as_ref().is_err_and(|error| error.kind() == ErrorKind::Expired);
    for result in store.read_topic(RESULTS).filter(|read| !is_lost(read)) {
        let name = String::from_utf8(result?.body().to_vec())?;
        ensure!(names.insert(name.clone()), "the job {name} has two results");
    }
    Ok(names)
}
