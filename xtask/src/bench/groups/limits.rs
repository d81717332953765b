//! Runs the small programs in `benches/peers/src/bin/limits`, which show what limits some rates even without mqsilo.

use anyhow::Result;
use mqsilo_benches::varied_unit_bytes;

use super::common::SMALL;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

/// Each experiment, its number of operations, and its two sizes with their descriptions.
type Experiment = (&'static str, u64, [(u64, &'static str); 2]);

const EXPERIMENTS: [Experiment; 5] = [
    ("dedup", 4_000_000, [(1, "write a record, and look its key up before adding it"), (0, "no lookup")]),
    ("queues", 4_000_000, [(3_200, "write a record, and an entry for one of 3,200 queues"), (16, "16 queues")]),
    ("read", 1_000_000, [(2, "compute the CRC of a queue's record, with a tag that half have"), (1, "every record")]),
    ("filters", 1_000_000, [(100, "read a block in each of 100 filters"), (1, "1 filter")]),
    ("threads", 20_000, [(64, "write a record and wait for a shared sync, 64 threads"), (1, "1 thread")]),
];

pub fn measure(rig: &Rig) -> Result<Vec<Row>> {
    let run = |name, size, operations| {
        let figures = rig.run_limits(name, size, rig.scaled(operations))?;
        rig.clear().map(|()| figures)
    };
    let mut rows = Vec::new();
    for (name, operations, sizes) in EXPERIMENTS {
        let samples = rig.interleave(&sizes, |(size, _)| run(name, size, operations))?;
        let [loaded, plain] = sizes.map(|size| samples.of(size, RATE).map(f64::recip).named(size.1));
        rows.push(Row::new(format!("without mqsilo: {}", sizes[0].1), Unit::Seconds, loaded).against(plain));
    }

    /// About as many queue and index files as a store under this budget creates for each segment.
    const SMALL_FILES: u64 = 9;
    const RECORDS: u64 = 5_000_000;
    let unit_bytes = varied_unit_bytes(SMALL.bytes);
    let samples = rig.interleave(&[true, false], |has_budget| match has_budget {
        true => run("budget", SMALL_FILES, RECORDS),
        false => {
            rig.run_ring(unit_bytes, rig.scaled(RECORDS) * unit_bytes as u64).and_then(|it| rig.clear().map(|()| it))
        }
    })?;
    let budgeted = samples.of(true, RATE).map(|rate| rate * unit_bytes as f64);
    rows.push(
        Row::new("without mqsilo: a ring with small files under a hard limit", Unit::BytesPerSecond, budgeted)
            .against(samples.of(false, "bytes_per_second").named("ring")),
    );
    Ok(rows)
}
