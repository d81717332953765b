//! `mqsilo append` from JSON Lines and `mqsilo dump`, as whole processes.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Stdio;

use anyhow::Result;
use mqsilo_benches::{Draft, QUEUES, TAG, TOPIC, Work, Workload};

use super::SMALL;
use crate::bench::process::{self, HEAP, WALL};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

const SHORT: u64 = 300_000;
const LONG: u64 = 10 * SHORT;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let input = |lines| rig.path(format!("{lines}.jsonl"));
    for lines in [SHORT, LONG] {
        write_input(&input(lines), rig.scaled(lines))?;
    }
    let appends = rig.interleave(&[SHORT, LONG], |lines| {
        let store = rig.path(lines);
        if store.exists() {
            fs::remove_dir_all(&store)?;
            rig.quiesce()?;
        }
        let (figures, _) = process::watch(rig.cli("append", &store)?.arg(input(lines)))?;
        // Reading fails unless every line was stored.
        rig.run_ours(&rig.request(Work::Read, lines, lines, SMALL.bytes))?;
        Ok(figures)
    })?;
    let dumps = rig.interleave(&[SHORT, LONG], |lines| {
        Ok(process::watch_printing_to(Stdio::null(), &mut rig.cli("dump", &rig.path(lines))?)?.0)
    })?;

    for (name, samples) in [("append", appends), ("dump", dumps)] {
        let rate = samples.of(LONG, WALL).into_rate(rig.scaled(LONG));
        outcome.rows.extend([
            Row::new(format!("`mqsilo {name}`, {SMALL}"), Unit::PerSecond, rate),
            Row::new(format!("`mqsilo {name}`, heap, 3M lines"), Unit::Bytes, samples.of(LONG, HEAP))
                .against(samples.of(SHORT, HEAP).named("300k lines")),
        ]);
    }
    Ok(())
}

fn write_input(path: &Path, lines: u64) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let mut workload = Workload::new(SMALL.bytes, QUEUES);
    for number in 0..lines {
        let Draft { queue, key, body, .. } = workload.draft(number);
        let body = str::from_utf8(body)?;
        writeln!(file, r#"{{"topic":"{TOPIC}","queue_id":{queue},"tag":"{TAG}","keys":["{key}"],"body":"{body}"}}"#)?;
    }
    Ok(file.flush()?)
}
