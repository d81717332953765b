//! The work queue: against one on SQLite, and with ten times the scheduled jobs.

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::stocked::Stocked;
use super::{FEW, MANY, SMALL};
use crate::bench::contender::Contender::Mqsilo;
use crate::bench::contender::SQLITE_QUEUE;
use crate::bench::process::HEAP;
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

const MILLIS: u64 = 1_000;
const FALLING_DUE: u64 = 100_000;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for (work, kind) in [(Work::Jobs, "unsynced"), (Work::DurableJobs, "durable")] {
        for (writers, who) in [(1, "1 worker"), (64, "64 workers")] {
            let jobs = rig.request(work, "store", SMALL.segment_of_messages, SMALL.bytes);
            let request = Request { writers, millis: Some(rig.scaled(MILLIS)), ..jobs };
            let mut stores = Stocked::start(rig, &[], &request)?;
            let samples = rig.interleave(&[Mqsilo, SQLITE_QUEUE], |contender| stores.write(contender, &request))?;
            let row = Row::new(
                format!("enqueue, lease and acknowledge, {kind}, {who}"),
                Unit::PerSecond,
                samples.rate(Mqsilo),
            );
            outcome.rows.push(row.against(samples.rate(SQLITE_QUEUE)));
        }
    }

    let request = |work, scheduled| Request {
        lookups: rig.scaled(FALLING_DUE),
        ..rig.request(work, scheduled, scheduled, SMALL.bytes)
    };
    [FEW, MANY]
        .into_iter()
        .try_for_each(|scheduled| rig.run_ours(&request(Work::ScheduledLoad, scheduled)).map(drop))?;
    let samples = rig.interleave(&[FEW, MANY], |scheduled| rig.run_ours(&request(Work::ScheduledTake, scheduled)))?;
    let figures = [
        ("schedule, take and acknowledge a due job", Unit::Seconds, RATE, f64::recip as fn(f64) -> f64),
        ("heap", Unit::Bytes, HEAP, std::convert::identity),
        ("open the store and the queue", Unit::Seconds, "opening_seconds", std::convert::identity),
    ];
    for (work, unit, figure, convert) in figures {
        let row = Row::new(format!("{work}, 10M scheduled"), unit, samples.of(MANY, figure).map(convert));
        outcome.rows.push(row.against(samples.of(FEW, figure).map(convert).named("1M scheduled")));
    }
    Ok(())
}
