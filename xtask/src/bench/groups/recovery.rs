//! Reopening after a kill, with the same amount unflushed in a small store and a large one.

use anyhow::{Result, ensure};
use mqsilo_benches::{Request, Work};

use super::{FEW, MANY, SMALL};
use crate::bench::contender::Contender::Mqsilo;
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

const UNFLUSHED: u64 = 100_000;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for stored in [FEW, MANY] {
        rig.run_ours(&rig.request(Work::Load, stored, stored, SMALL.bytes))?;
    }
    let samples = rig.interleave(&[FEW, MANY], |stored| {
        let unflushed = Request { no_timed_syncs: true, ..rig.request(Work::Append, stored, UNFLUSHED, SMALL.bytes) };
        // Dropping the session kills the writer.
        rig.start(Mqsilo)?.ask(&unflushed)?;
        let figures = rig.run_ours(&unflushed.with(Work::Open))?;
        let replayed = figures["replayed"];
        ensure!(replayed >= unflushed.messages as f64, "the kill left only {replayed} messages to recover");
        Ok(figures)
    })?;
    outcome.rows.push(
        Row::new("reopen after a kill, 10M messages", Unit::Seconds, samples.of(MANY, "seconds"))
            .against(samples.of(FEW, "seconds").named("1M messages")),
    );
    Ok(())
}
