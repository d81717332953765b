//! Reads and lookups by a new process, with none of the store's pages cached, and what a slow writer makes dirty.

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::{SMALL, files};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

/// So few that most of them find nothing that an earlier one brought in.
const LOOKUPS: u64 = 200;
const TRICKLED: u64 = 200;
const TRICKLED_BYTES: usize = 100;
const CASES: [(Work, &str); 4] = [
    (Work::Read, "read every queue"),
    (Work::Scan, "scan the log"),
    (Work::Hit, "lookup hit"),
    (Work::Miss, "lookup miss"),
];

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let load = Request { lookups: LOOKUPS, ..rig.request(Work::Load, "store", SMALL.segment_of_messages, SMALL.bytes) };
    rig.run_ours(&load)?;
    let samples = rig.interleave(&CASES, |(work, _)| {
        files::evict(&load.dir)?;
        rig.run_ours(&load.with(work))
    })?;
    for case @ (_, name) in CASES {
        outcome.rows.push(Row::new(format!("{name}, cold, {SMALL}"), Unit::PerSecond, samples.of(case, RATE)));
    }
    let read = samples.of(CASES[2], "read_bytes").map(|bytes| bytes / LOOKUPS as f64);
    outcome.rows.push(Row::new(format!("lookup hit, cold, {SMALL}, read from disk"), Unit::Bytes, read));

    let trickle = Request { messages: TRICKLED, body_bytes: TRICKLED_BYTES, ..load.with(Work::Trickle) };
    let samples = rig.interleave(&[()], |()| {
        files::evict(&load.dir)?;
        rig.run_ours(&trickle)
    })?;
    let dirtied = samples.of((), "write_bytes").map(|bytes| bytes / TRICKLED as f64);
    outcome.rows.push(Row::new("a trickle of 100 B messages, made dirty by each", Unit::Bytes, dirtied));
    Ok(())
}
