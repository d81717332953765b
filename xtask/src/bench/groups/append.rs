//! Appends against the bare loop, and many writers against one.

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::BODIES;
use crate::bench::process::WALL;
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    BareLoop,
    Writers(u64),
}

const SEVERAL: [u64; 3] = [2, 8, 64];

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for body in BODIES {
        let request = rig.request(Work::Append, "store", body.segment_of_messages, body.bytes);
        let cases = [&[Case::BareLoop, Case::Writers(1)][..], &SEVERAL.map(Case::Writers)].concat();
        let samples = rig.interleave(&cases, |case| {
            let figures = match case {
                Case::BareLoop => rig.run_bare_loop(&request)?,
                Case::Writers(writers) => rig.run_ours(&Request { writers, ..request.clone() })?,
            };
            rig.clear()?;
            Ok(figures)
        })?;

        let whole = |case| samples.of(case, WALL).into_rate(request.messages);
        outcome.rows.push(
            Row::new(format!("append, whole process with its sync, {body}"), Unit::PerSecond, whole(Case::Writers(1)))
                .against(whole(Case::BareLoop).named("bare loop")),
        );
        let rate = |writers| samples.of(Case::Writers(writers), RATE);
        outcome.rows.extend(SEVERAL.map(|writers| {
            Row::new(format!("append, {writers} writers, {body}"), Unit::PerSecond, rate(writers))
                .against(rate(1).named("1 writer"))
        }));
    }
    Ok(())
}
