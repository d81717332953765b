//! One writer against every peer.

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::stocked::Stocked;
use super::{BODIES, Body, SMALL};
use crate::bench::chart::Panel;
use crate::bench::contender::Contender::{self, Chronicle, Mqsilo};
use crate::bench::contender::{COMMITLOG, FJALL, OKAYWAL, RAFT_ENGINE, ROCKETMQ, WALRUS};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

/// Each has a row for its fastest. `okaywal` takes messages in batches, and a kill would lose the open one.
const RIVALS: [&[Contender]; 5] = [&[Chronicle], &ROCKETMQ, &[COMMITLOG, FJALL, RAFT_ENGINE], &[WALRUS], &[OKAYWAL]];
/// A peer stops early, which spares it the rolls and compactions of a longer run.
const PEER_MILLIS: u64 = 1_000;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let contenders = [vec![Mqsilo], RIVALS.concat()].concat();
    let request = |body: Body| rig.request(Work::Append, "store", body.segment_of_messages, body.bytes);
    let mut stores = Stocked::warm(rig, &contenders, &request(SMALL))?;
    for body in BODIES {
        let samples = rig.interleave(&contenders, |contender| {
            let millis = (contender != Mqsilo).then(|| rig.scaled(PEER_MILLIS));
            stores.write(contender, &Request { millis, ..request(body) })
        })?;
        outcome.rows.extend(RIVALS.map(|peers| {
            Row::new(format!("append until readable, {body}"), Unit::PerSecond, samples.rate(Mqsilo))
                .against(samples.fastest(peers))
        }));
        outcome.panels.push(Panel::new(format!("Append to a new store, {body}"), &samples, &contenders));
    }
    Ok(())
}
