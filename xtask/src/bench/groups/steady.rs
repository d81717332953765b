//! One writer in a store at its retention limit, so that old files go as fast as new ones come.

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::stocked::Stocked;
use super::{BODIES, SMALL};
use crate::bench::chart::Panel;
use crate::bench::contender::Contender::{self, Chronicle, Mqsilo, Rocketmq4};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

/// RocketMQ takes long over this much, so only its faster release takes part.
const CONTENDERS: [Contender; 3] = [Mqsilo, Chronicle, Rocketmq4];
const BATCH: u64 = 64;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for body in BODIES {
        let usual = rig.request(Work::Steady, "store", 1, body.bytes);
        let request =
            Request { segment_bytes: usual.segment_bytes.map(|bytes| rig.scaled(bytes >> 20) << 20), ..usual };
        let mut stores =
            Stocked::start(rig, &CONTENDERS, &Request { millis: Some(rig.scaled(1_000)), ..request.clone() })?;
        let mut cases = CONTENDERS.map(|contender| (contender, 1)).to_vec();
        if body == SMALL {
            cases.extend([(Mqsilo, BATCH), (Rocketmq4, BATCH)]);
        }
        let samples = rig
            .interleave(&cases, |(contender, batch)| stores.write(contender, &Request { batch, ..request.clone() }))?;
        drop(stores);
        rig.clear()?;

        let rate = |contender, batch| samples.of((contender, batch), RATE).named(contender);
        let work = format!("append until readable, steady state, {body}");
        outcome.rows.extend(
            [Chronicle, Rocketmq4].map(|peer| Row::new(&work, Unit::PerSecond, rate(Mqsilo, 1)).against(rate(peer, 1))),
        );
        if body == SMALL {
            let row = || Row::new(format!("the same in batches of {BATCH}"), Unit::PerSecond, rate(Mqsilo, BATCH));
            outcome.rows.extend([
                row().against(rate(Rocketmq4, 1).named(format!("{Rocketmq4}, one by one"))),
                row().against(rate(Rocketmq4, BATCH)),
            ]);
        }
        let work =
            format!("the log at its largest, limited to {} MiB, {body}", request.keep_bytes().unwrap_or(0) >> 20);
        let most = |contender| samples.of((contender, 1), "most_log_bytes").named(contender);
        outcome.rows.push(Row::new(work, Unit::Bytes, most(Mqsilo)).against(most(Rocketmq4)));
        outcome
            .panels
            .push(Panel::of(format!("Append in steady state, {body}"), CONTENDERS.map(|it| rate(it, 1)).to_vec()));
    }
    Ok(())
}
