//! Durable appends: one writer against a bare write and sync, and 64 against every peer and against one. Also durable
//! transactions, against SQLite.

use std::fmt;

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::stocked::Stocked;
use super::{BODIES, Body, SMALL};
use crate::bench::chart::Panel;
use crate::bench::contender::Contender::{self, Mqsilo, Rocketmq4, Rocketmq5};
use crate::bench::contender::{BARE_WRITE, FJALL, OKAYWAL, RAFT_ENGINE, SQLITE, WALRUS};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

const PEERS: [Contender; 6] = [Rocketmq4, Rocketmq5, OKAYWAL, FJALL, RAFT_ENGINE, WALRUS];
const WRITERS: u64 = 64;
const MILLIS: u64 = 1_000;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Alone(Contender),
    Crowd(Contender),
    Tasks(Contender),
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Alone(contender) | Self::Crowd(contender) | Self::Tasks(contender)) = self;
        contender.fmt(f)
    }
}

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let request = |body: Body, writers| Request {
        writers,
        millis: Some(rig.scaled(MILLIS)),
        ..rig.request(Work::Durable, "store", body.segment_of_messages, body.bytes)
    };
    let peers = PEERS.map(Case::Crowd);
    let crowds = [&[Case::Crowd(Mqsilo)][..], &peers].concat();
    let cases = [&[Case::Alone(BARE_WRITE), Case::Alone(Mqsilo), Case::Tasks(Mqsilo)][..], &crowds].concat();
    let mut stores = Stocked::warm(rig, &PEERS, &request(SMALL, WRITERS))?;
    for body in BODIES {
        let samples = rig.interleave(&cases, |case| match case {
            Case::Alone(contender) => stores.write(contender, &request(body, 1)),
            Case::Crowd(contender) => stores.write(contender, &request(body, WRITERS)),
            Case::Tasks(contender) => stores.write(contender, &request(body, WRITERS).with(Work::DurableTasks)),
        })?;

        let alone = samples.rate(Case::Alone(Mqsilo));
        outcome.rows.push(
            Row::new(format!("durable append, 1 writer, {body}"), Unit::PerSecond, alone.clone())
                .against(samples.rate(Case::Alone(BARE_WRITE)).named("write and fdatasync")),
        );
        for (case, kind) in [(Case::Crowd(Mqsilo), "threads"), (Case::Tasks(Mqsilo), "tasks")] {
            let row =
                || Row::new(format!("durable append, {WRITERS} {kind}, {body}"), Unit::PerSecond, samples.rate(case));
            outcome
                .rows
                .extend([row().against(samples.fastest(&peers)), row().against(alone.clone().named("1 writer"))]);
        }
        if body == SMALL {
            outcome.panels.push(Panel::new(format!("Durable append, {WRITERS} writers, {body}"), &samples, &crowds));
        }
    }
    Ok(())
}

pub fn measure_transactions(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for (writers, who) in [(1, "1 writer".to_owned()), (WRITERS, format!("{WRITERS} threads"))] {
        let transfers = rig.request(Work::Transfers, "store", SMALL.segment_of_messages, SMALL.bytes);
        let request = Request { writers, millis: Some(rig.scaled(MILLIS)), ..transfers };
        let mut stores = Stocked::start(rig, &[], &request)?;
        let samples = rig.interleave(&[Mqsilo, SQLITE], |contender| stores.write(contender, &request))?;
        let row = Row::new(format!("durable transaction, {who}, 2 × {SMALL}"), Unit::PerSecond, samples.rate(Mqsilo));
        outcome.rows.push(row.against(samples.rate(SQLITE)));
    }
    Ok(())
}
