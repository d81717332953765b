//! Reading queues and the log of a cached store.

use anyhow::Result;
use mqsilo_benches::Work;

use super::stocked::Stocked;
use super::{BODIES, FEW, LARGE, SMALL, lookup};
use crate::bench::chart::Panel;
use crate::bench::contender::Contender::{self, Chronicle, Mqsilo, Rocketmq4, Rocketmq5};
use crate::bench::contender::{COMMITLOG, FJALL, ROCKETMQ};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

const WITH_KEYS: [Contender; 4] = [Mqsilo, Rocketmq4, Rocketmq5, FJALL];
const WITH_QUEUES: [Contender; 5] = [Mqsilo, Chronicle, Rocketmq4, Rocketmq5, FJALL];
const WITH_SCAN: [Contender; 2] = [Mqsilo, COMMITLOG];

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for body in BODIES {
        let messages = if body == SMALL { FEW } else { FEW / 2 };
        let request = rig.request(Work::Read, "store", messages, body.bytes);
        let mut stores = Stocked::loaded(rig, &[&WITH_QUEUES[..], &[COMMITLOG]].concat(), &request)?;

        let reads = stores.read(&WITH_QUEUES, &request)?;
        outcome.rows.extend([&[Chronicle][..], &ROCKETMQ, &[FJALL]].map(|peers| {
            Row::new(format!("read a queue, {body}"), Unit::PerSecond, reads.rate(Mqsilo)).against(reads.fastest(peers))
        }));
        let scans = stores.read(&WITH_SCAN, &request.with(Work::Scan))?;
        outcome.rows.push(
            Row::new(format!("scan the log, {body}"), Unit::PerSecond, scans.rate(Mqsilo))
                .against(scans.rate(COMMITLOG)),
        );

        if body == LARGE {
            // Twenty million of these would fit in no cache, so their lookups are measured here.
            let hits = stores.read(&WITH_KEYS, &request.with(Work::Hit))?;
            outcome.rows.extend(lookup::rows(
                &format!("lookup hit, {}k keys, {body}", messages / 1000),
                &hits,
                &ROCKETMQ,
            ));
        } else {
            outcome.panels.push(Panel::new(format!("Read a queue, {body}"), &reads, &WITH_QUEUES));
        }
        drop(stores);
        rig.clear()?;
    }
    Ok(())
}
