//! Appends at a steady rate, while a segment and an index file fill up and the next ones open.

use anyhow::{Result, ensure};
use mqsilo_benches::{Request, UNIT_OVERHEAD, Work};

use super::BODIES;
use crate::bench::contender::Contender::{self, Chronicle, Mqsilo, Rocketmq4};
use crate::bench::contender::EMPTY_LOOP;
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

const OTHERS: [Contender; 3] = [EMPTY_LOOP, Chronicle, Rocketmq4];
/// Every contender holds this rate, so no figure is one of overload.
const PER_SECOND: u64 = 100_000;
const TIMED_MESSAGES: u64 = 4 * PER_SECOND;
const LEAST_SHARE_OF_RATE: f64 = 0.97;
const SEGMENT_BYTES: u64 = 1 << 30;
const USUAL_KEY_BYTES: usize = 13;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for body in BODIES {
        // The segment ends halfway through the timed messages, and the index file after three quarters of them.
        let loaded = SEGMENT_BYTES / (UNIT_OVERHEAD + USUAL_KEY_BYTES + body.bytes) as u64 - TIMED_MESSAGES / 2;
        let load = Request {
            index_entries: Some(rig.scaled(loaded + TIMED_MESSAGES * 3 / 4) as u32),
            ..rig.request(Work::Load, "store", loaded, body.bytes)
        };
        let paced = Request { rate: PER_SECOND, messages: rig.scaled(TIMED_MESSAGES), ..load.with(Work::Paced) };
        let samples = rig.interleave(&[&[Mqsilo][..], &OTHERS].concat(), |contender| {
            let mut session = rig.start(contender)?;
            session.ask(&load)?;
            rig.quiesce()?;
            let figures = session.ask(&paced)?;
            drop(session);
            rig.clear()?;
            ensure!(figures[RATE] >= LEAST_SHARE_OF_RATE * PER_SECOND as f64, "{contender} does not hold the rate");
            Ok(figures)
        })?;

        for (name, figure) in [("p99", "p99_us"), ("p99.99", "p99_99_us")] {
            let latency = |contender| samples.of(contender, figure).map(|micros| micros / 1e6).named(contender);
            let work = format!("append at {}k/s, {name}, {body}", PER_SECOND / 1000);
            outcome
                .rows
                .extend(OTHERS.map(|other| Row::new(&work, Unit::Seconds, latency(Mqsilo)).against(latency(other))));
        }
    }
    Ok(())
}
