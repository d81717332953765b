//! What ten times the messages do to each cost, to the heap and to opening.

use anyhow::Result;
use mqsilo_benches::{Figures, Request, Work};

use super::{FEW, MANY, SMALL};
use crate::bench::contender::Contender::Mqsilo;
use crate::bench::process::HEAP;
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

const LOOKUPS: u64 = 1_000_000;
const PAST_AN_INDEX_FILE: u64 = 21_000_000;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let samples = rig.interleave(&[FEW, MANY], |messages| live_through(rig, messages))?;
    let rolled = rig.interleave(&[PAST_AN_INDEX_FILE], |messages| {
        let figures = rig.run_ours(&rig.request(Work::Append, "store", messages, SMALL.bytes))?;
        rig.clear().map(|()| figures)
    })?;
    let compare = |work: &str, unit, figure: &str| {
        Row::new(format!("{work}, 10M messages"), unit, samples.of(MANY, figure))
            .against(samples.of(FEW, figure).named("1M messages"))
    };
    for cost in ["append", "read", "lookup"] {
        outcome.rows.push(compare(&format!("each {cost}"), Unit::Seconds, cost));
    }
    outcome.rows.extend([
        compare("heap, 16 queues", Unit::Bytes, HEAP),
        Row::new("heap, 16 queues, across an index roll", Unit::Bytes, rolled.of(PAST_AN_INDEX_FILE, HEAP)),
        compare("open and first append", Unit::Seconds, "reopen"),
        Row::new("open and first append, new store", Unit::Seconds, samples.of(FEW, "create")),
    ]);
    Ok(())
}

fn live_through(rig: &Rig, messages: u64) -> Result<Figures> {
    let request = Request { lookups: rig.scaled(LOOKUPS), ..rig.request(Work::Append, "store", messages, SMALL.bytes) };
    let created = rig.run_ours(&rig.request(Work::Open, "new", 1, SMALL.bytes))?;
    let appended = rig.run_ours(&request)?;

    let mut session = rig.start(Mqsilo)?;
    let mut warm_cost = |work| -> Result<f64> {
        session.ask(&request.with(work))?;
        Ok(session.ask(&request.with(work))?[RATE].recip())
    };
    let (read, lookup) = (warm_cost(Work::Read)?, warm_cost(Work::Hit)?);
    drop(session);

    // The session was killed, so this run also recovers the store and closes it cleanly for the next.
    let read_again = rig.run_ours(&request.with(Work::Read))?;
    rig.quiesce()?;
    let reopened = rig.run_ours(&request.with(Work::Open))?;
    rig.clear()?;
    let figures = [
        ("append", appended[RATE].recip()),
        ("read", read),
        ("lookup", lookup),
        (HEAP, appended[HEAP].max(read_again[HEAP])),
        ("create", created["seconds"]),
        ("reopen", reopened["seconds"]),
    ];
    Ok(figures.map(|(name, value)| (name.to_owned(), value)).into())
}
