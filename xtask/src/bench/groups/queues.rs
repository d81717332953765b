//! Thousands of queues, with few descriptors.

use anyhow::Result;
use mqsilo_benches::{Figures, QUEUES, Request, Work};

use super::{SMALL, files};
use crate::bench::process::{HEAP, WALL};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

const SPREAD: u32 = 10_000;
const THOUSANDS: u64 = 20_000;
const TEN_TIMES: u64 = 10 * THOUSANDS;
const MESSAGES_PER_QUEUE: u64 = 10;
const DESCRIPTORS: u64 = 256;
const DISK: &str = "disk_bytes";

pub fn measure_spread(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let spread = rig.scaled(SPREAD.into()) as u32;
    let rates = rig.interleave(&[QUEUES, spread], |queues| {
        let request = rig.request(Work::Append, "store", SMALL.segment_of_messages, SMALL.bytes);
        let figures = rig.run_ours(&Request { queues, ..request })?;
        rig.clear()?;
        Ok(figures)
    })?;
    outcome.rows.push(
        Row::new("append over 10,000 queues", Unit::PerSecond, rates.of(spread, RATE))
            .against(rates.of(QUEUES, RATE).named("16 queues")),
    );
    Ok(())
}

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let samples = rig.interleave(&[THOUSANDS, TEN_TIMES], |queues| write_reopen_and_read(rig, queues))?;
    let compare = |what: &str, unit, figure: &str| {
        Row::new(format!("200,000 queues, {what}"), unit, samples.of(TEN_TIMES, figure))
            .against(samples.of(THOUSANDS, figure).named("20,000 queues"))
    };
    outcome.rows.extend([
        Row::new("20,000 queues, disk", Unit::Bytes, samples.of(THOUSANDS, DISK)),
        compare("disk", Unit::Bytes, DISK),
        compare("write, reopen and read", Unit::Seconds, WALL),
        compare("heap", Unit::Bytes, HEAP),
    ]);
    Ok(())
}

fn write_reopen_and_read(rig: &Rig, queues: u64) -> Result<Figures> {
    let request = Request {
        queues: rig.scaled(queues) as u32,
        descriptors: Some(DESCRIPTORS),
        ..rig.request(Work::Append, "store", queues * MESSAGES_PER_QUEUE, SMALL.bytes)
    };
    let written = rig.run_ours(&request)?;
    let read = rig.run_ours(&request.with(Work::Read))?;
    let disk = files::disk_bytes(&request.dir.join("consumequeue"))?;
    rig.clear()?;
    let figures = [(WALL, written[WALL] + read[WALL]), (HEAP, written[HEAP].max(read[HEAP])), (DISK, disk as f64)];
    Ok(figures.map(|(name, value)| (name.to_owned(), value)).into())
}
