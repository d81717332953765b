//! Appends that do not wait for a sync: their rate in a new store and at the retention limit, and their latency.

use anyhow::{Result, ensure};
use mqsilo_benches::{QUEUES, Request, UNIT_OVERHEAD, Work};

use super::common::{BODIES, Body, SMALL, peer_rows};
use crate::bench::contender::Contender::{self, Chronicle, Mqsilo, Rocketmq4, Rocketmq5, SyncedChronicle};
use crate::bench::contender::{COMMITLOG, FJALL, RAFT_ENGINE};
use crate::bench::open_stores::OpenStores;
use crate::bench::process::WALL;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

/// Compares one writer with the bare loop, and several writers with one.
pub fn writers(rig: &Rig) -> Result<Vec<Row>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Case {
        BareLoop,
        Writers(u64),
    }
    const SEVERAL: [u64; 3] = [2, 8, 64];

    let mut rows = Vec::new();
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
        rows.push(
            Row::new(format!("append, whole process with its sync, {body}"), Unit::PerSecond, whole(Case::Writers(1)))
                .against(whole(Case::BareLoop).named("bare loop")),
        );
        let rate = |writers| samples.of(Case::Writers(writers), RATE);
        rows.extend(SEVERAL.map(|writers| {
            Row::new(format!("append, {writers} writers, {body}"), Unit::PerSecond, rate(writers))
                .against(rate(1).named("1 writer"))
        }));
    }
    Ok(rows)
}

/// Compares one writer in a new store with every peer that has an unsynced append.
pub fn new_store(rig: &Rig) -> Result<Vec<Row>> {
    const CONTENDERS: [Contender; 7] = [Mqsilo, Chronicle, Rocketmq4, Rocketmq5, COMMITLOG, RAFT_ENGINE, FJALL];
    /// How long a peer appends. Stopping early favours it, since it avoids the rolls and compactions of a longer run.
    const PEER_MILLIS: u64 = 1_000;

    let request = |body: Body| rig.request(Work::Append, "store", body.segment_of_messages, body.bytes);
    let mut stores = OpenStores::warm(rig, &CONTENDERS, &request(SMALL))?;
    let mut rows = Vec::new();
    for body in BODIES {
        let samples = rig.interleave(&CONTENDERS, |contender| {
            let millis = (contender != Mqsilo).then(|| rig.scaled(PEER_MILLIS));
            stores.write(contender, &Request { millis, ..request(body) })
        })?;
        rows.extend(peer_rows(&format!("append until readable, {body}"), &samples, &CONTENDERS));
    }
    Ok(rows)
}

/// Measures one writer in a store at its retention limit, where old files are deleted as fast as new ones are created.
pub fn steady_state(rig: &Rig) -> Result<Vec<Row>> {
    const BATCH: u64 = 64;
    const PEERS: [Contender; 3] = [Chronicle, SyncedChronicle, Rocketmq4];

    let contenders = [&[Mqsilo][..], &PEERS].concat();
    let mut rows = Vec::new();
    for body in BODIES {
        let usual = rig.request(Work::Steady, "store", 1, body.bytes);
        let request =
            Request { segment_bytes: usual.segment_bytes.map(|bytes| rig.scaled(bytes >> 20) << 20), ..usual };
        let mut stores =
            OpenStores::start(rig, &contenders, &Request { millis: Some(rig.scaled(1_000)), ..request.clone() })?;
        let mut cases = Vec::from_iter(contenders.iter().map(|&contender| (contender, 1)));
        if body == SMALL {
            cases.extend([(Mqsilo, BATCH), (Rocketmq4, BATCH)]);
        }
        let samples = rig
            .interleave(&cases, |(contender, batch)| stores.write(contender, &Request { batch, ..request.clone() }))?;
        drop(stores);
        rig.clear()?;

        let rate = |contender, batch| samples.of((contender, batch), RATE).named(contender);
        let work = format!("append until readable, steady state, {body}");
        rows.extend(PEERS.map(|peer| Row::new(&work, Unit::PerSecond, rate(Mqsilo, 1)).against(rate(peer, 1))));
        if body == SMALL {
            let row = || Row::new(format!("{work}, in batches of {BATCH}"), Unit::PerSecond, rate(Mqsilo, BATCH));
            rows.push(row().against(rate(Rocketmq4, 1).named(format!("{Rocketmq4}, one by one"))));
            rows.push(row().against(rate(Rocketmq4, BATCH)));
        }
        let work =
            format!("the log at its largest, limited to {} MiB, {body}", request.keep_bytes().unwrap_or(0) >> 20);
        let most = |contender| samples.of((contender, 1), "most_log_bytes").named(contender);
        rows.push(Row::new(work, Unit::Bytes, most(Mqsilo)).against(most(Rocketmq4)));
    }
    Ok(rows)
}

/// Measures the latency of appends at a fixed rate, while a segment and an index file fill up and are replaced.
pub fn latency(rig: &Rig) -> Result<Vec<Row>> {
    /// The rate of appends. Every contender can sustain it, so that no figure measures an overload.
    const PER_SECOND: u64 = 100_000;
    const TIMED_MESSAGES: u64 = 4 * PER_SECOND;
    const MIN_SHARE_OF_RATE: f64 = 0.97;
    const SEGMENT_BYTES: u64 = 1 << 30;
    const USUAL_KEY_BYTES: usize = 13;
    /// RocketMQ is slow to load this much, so only its faster release takes part.
    const CONTENDERS: [Contender; 3] = [Mqsilo, Chronicle, Rocketmq4];

    let mut rows = Vec::new();
    for body in BODIES {
        // The segment ends halfway through the timed messages, and the index file after three quarters of them.
        let loaded = SEGMENT_BYTES / (UNIT_OVERHEAD + USUAL_KEY_BYTES + body.bytes) as u64 - TIMED_MESSAGES / 2;
        let load = Request {
            index_entries: Some(rig.scaled(loaded + TIMED_MESSAGES * 3 / 4) as u32),
            ..rig.request(Work::Load, "store", loaded, body.bytes)
        };
        let paced = Request { rate: PER_SECOND, messages: rig.scaled(TIMED_MESSAGES), ..load.with(Work::Paced) };
        let samples = rig.interleave(&CONTENDERS, |contender| {
            let mut session = rig.start(contender)?;
            session.ask(&load)?;
            rig.quiesce()?;
            let figures = session.ask(&paced)?;
            drop(session);
            rig.clear()?;
            ensure!(figures[RATE] >= MIN_SHARE_OF_RATE * PER_SECOND as f64, "{contender} does not hold the rate");
            Ok(figures)
        })?;

        for (name, figure) in [("p99", "p99_us"), ("p99.99", "p99_99_us")] {
            let latency = |contender| samples.of(contender, figure).map(|micros| micros / 1e6).named(contender);
            let work = format!("append at {}k/s, {name}, {body}", PER_SECOND / 1000);
            let row = |peer| Row::new(&work, Unit::Seconds, latency(Mqsilo)).against(latency(peer));
            rows.extend([Chronicle, Rocketmq4].map(row));
        }
    }
    Ok(rows)
}

/// Compares appends that are spread over 10,000 queues with appends to the usual 16.
pub fn many_queues(rig: &Rig) -> Result<Vec<Row>> {
    let many = rig.scaled(10_000) as u32;
    let rates = rig.interleave(&[QUEUES, many], |queues| {
        let request = rig.request(Work::Append, "store", SMALL.segment_of_messages, SMALL.bytes);
        let figures = rig.run_ours(&Request { queues, ..request })?;
        rig.clear()?;
        Ok(figures)
    })?;
    let row = Row::new("append over 10,000 queues", Unit::PerSecond, rates.of(many, RATE));
    Ok(vec![row.against(rates.of(QUEUES, RATE).named("16 queues"))])
}
