//! Work by one writer and by 64 concurrent ones: durable appends, durable transactions, and jobs.

use std::fmt;

use anyhow::Result;
use mqsilo_benches::{Request, Work};

use super::common::{BODIES, Body, SMALL, peer_rows};
use crate::bench::contender::Contender::{self, Mqsilo, Rocketmq4, Rocketmq5};
use crate::bench::contender::{BARE_WRITE, FJALL, OKAYWAL, RAFT_ENGINE, SQLITE, SQLITE_QUEUE};
use crate::bench::open_stores::OpenStores;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

const PEERS: [Contender; 5] = [RAFT_ENGINE, OKAYWAL, Rocketmq4, Rocketmq5, FJALL];
const JOB_QUEUES: [Contender; 2] = [SQLITE_QUEUE, Contender::Peer("apalis")];
const WRITERS: u64 = 64;
const MILLIS: u64 = 1_000;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Alone(Contender),
    Threads(Contender),
    Tasks(Contender),
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Alone(contender) | Self::Threads(contender) | Self::Tasks(contender)) = self;
        contender.fmt(f)
    }
}

/// Compares one durable writer with a bare write and sync, and 64 writers with the peers and with one writer.
pub fn appends(rig: &Rig) -> Result<Vec<Row>> {
    let peers = PEERS.map(Case::Threads);
    let ours = [Case::Alone(BARE_WRITE), Case::Alone(Mqsilo), Case::Tasks(Mqsilo), Case::Threads(Mqsilo)];
    let mut stores = OpenStores::warm(rig, &PEERS, &request(rig, Work::Durable, SMALL, WRITERS))?;
    let mut rows = Vec::new();
    for body in BODIES {
        let samples = rig.interleave(&[&ours[..], &peers].concat(), |case| match case {
            Case::Alone(contender) => stores.write(contender, &request(rig, Work::Durable, body, 1)),
            Case::Threads(contender) => stores.write(contender, &request(rig, Work::Durable, body, WRITERS)),
            Case::Tasks(contender) => stores.write(contender, &request(rig, Work::DurableTasks, body, WRITERS)),
        })?;

        let row = |who, case| Row::new(format!("durable append, {who}, {body}"), Unit::PerSecond, samples.rate(case));
        let (threads, tasks) = (|| row("64 threads", Case::Threads(Mqsilo)), || row("64 tasks", Case::Tasks(Mqsilo)));
        let alone = samples.rate(Case::Alone(Mqsilo)).named("1 writer");
        let bare = samples.rate(Case::Alone(BARE_WRITE)).named("write and fdatasync");
        rows.push(row("1 writer", Case::Alone(Mqsilo)).against(bare));
        rows.extend(peers.map(|peer| threads().against(samples.rate(peer))));
        rows.push(threads().against(alone.clone()));
        rows.extend([tasks().against(samples.fastest(&peers)), tasks().against(alone)]);
    }
    Ok(rows)
}

/// Compares durable transactions with SQLite's.
pub fn transactions(rig: &Rig) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (writers, who) in [(1, "1 writer"), (WRITERS, "64 threads")] {
        let name = format!("durable transaction, {who}, 2 × {SMALL}");
        rows.extend(compare(rig, &name, &[SQLITE], &request(rig, Work::Transfers, SMALL, writers))?);
    }
    Ok(rows)
}

/// Compares the work queue with two job queues on SQLite: a minimal one, and `apalis`.
pub fn jobs(rig: &Rig) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (work, kind) in [(Work::Jobs, "unsynced"), (Work::DurableJobs, "durable")] {
        for (writers, who) in [(1, "1 worker"), (WRITERS, "64 workers")] {
            let name = format!("enqueue, lease and acknowledge, {kind}, {who}");
            rows.extend(compare(rig, &name, &JOB_QUEUES, &request(rig, work, SMALL, writers))?);
        }
    }
    Ok(rows)
}

/// Returns a request in which `writers` do the `work` for one second.
fn request(rig: &Rig, work: Work, body: Body, writers: u64) -> Request {
    let untimed = rig.request(work, "store", body.segment_of_messages, body.bytes);
    Request { writers, millis: Some(rig.scaled(MILLIS)), ..untimed }
}

/// Runs the request on new stores of mqsilo and of the `peers`, and returns the rows that compare their rates.
fn compare(rig: &Rig, name: &str, peers: &[Contender], request: &Request) -> Result<Vec<Row>> {
    let mut stores = OpenStores::start(rig, &[], request)?;
    let samples = rig.interleave(&[&[Mqsilo], peers].concat(), |contender| stores.write(contender, request))?;
    Ok(peer_rows(name, &samples, peers))
}
