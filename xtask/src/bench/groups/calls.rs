//! The calls that applications make, on the varied workload: each against the plainest call of its kind, and the steady
//! state against what the disk can take.

use anyhow::Result;
use mqsilo_benches::{QUEUES, Request, Work, varied_unit_bytes};

use super::common::{BODIES, FEW, SMALL};
use crate::bench::contender::Contender::Mqsilo;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;

const BYTE_RATE: &str = "bytes_per_second";

/// Compares the rate at which a log at its size limit is written with the rate of the yardstick, `ring`.
pub fn against_the_disk(rig: &Rig) -> Result<Vec<Row>> {
    /// Each limit's name, its size, and whether it is a disk budget.
    const LIMITS: [(&str, u64, bool); 3] = [
        ("`keep_bytes` of 256 MiB", 256 << 20, false),
        ("`keep_bytes` of 3 GiB", 3 << 30, false),
        ("a budget of 256 MiB", 256 << 20, true),
    ];
    /// A run is timed over this many bytes, or over its limit if that is more.
    const TIMED_BYTES: u64 = 3 << 29;

    let mut rows = Vec::new();
    for body in BODIES {
        let unit_bytes = varied_unit_bytes(body.bytes);
        let samples = rig.interleave(&[&[None][..], &LIMITS.map(Some)].concat(), |limit| {
            let figures = match limit {
                None => rig.run_ring(unit_bytes, rig.scaled(TIMED_BYTES))?,
                Some((_, bytes, budget)) => {
                    let messages = bytes.max(TIMED_BYTES) / unit_bytes as u64;
                    let request = rig.request(Work::VariedSteady, "store", messages, body.bytes);
                    rig.run_ours(&Request { limit_bytes: Some(rig.scaled(bytes)), budget, ..request })?
                }
            };
            rig.clear().map(|()| figures)
        })?;
        rows.extend(LIMITS.map(|limit| {
            let work = format!("steady state under {}, {body}", limit.0);
            Row::new(work, Unit::BytesPerSecond, samples.of(Some(limit), BYTE_RATE))
                .against(samples.of(None, BYTE_RATE).named("ring"))
        }));
    }
    Ok(rows)
}

/// Compares each way of appending with a plain append, in a new store.
pub fn appends(rig: &Rig) -> Result<Vec<Row>> {
    /// A budget that the run does not use up.
    const BUDGET_BYTES: u64 = 16 << 30;

    let plain = rig.request(Work::Varied, "store", SMALL.segment_of_messages, SMALL.bytes);
    let cases = [
        ("plain", plain.clone()),
        ("in batches of 64", Request { batch: 64, ..plain.clone() }),
        ("with a dedup id", Request { dedup_ids: true, ..plain.clone() }),
        ("under a budget", Request { limit_bytes: Some(BUDGET_BYTES), budget: true, ..plain.clone() }),
        ("over 200 topics", Request { topics: 200, ..plain.clone() }),
        ("in batches of 4,096, each synced", Request { batch: 4096, ..plain.with(Work::VariedDurable) }),
        ("from 8 threads", Request { writers: 8, ..plain.with(Work::Contended) }),
    ];
    let samples = rig.interleave(&Vec::from_iter(0..cases.len()), |case| {
        let figures = rig.run_ours(&cases[case].1)?;
        rig.clear().map(|()| figures)
    })?;
    let row = |case: usize| {
        Row::new(format!("append {}", cases[case].0), Unit::PerSecond, samples.of(case, RATE))
            .against(samples.of(0, RATE).named("plain"))
    };
    let [durable, contended] = [cases.len() - 2, cases.len() - 1];
    let mut rows = Vec::from_iter((1..durable).map(row));
    rows.push(Row::new(format!("append {}", cases[durable].0), Unit::BytesPerSecond, samples.of(durable, BYTE_RATE)));
    rows.extend([("p99", "p99_us"), ("p99.99", "p99_99_us")].map(|(name, figure)| {
        let latency = samples.of(contended, figure).map(|micros| micros / 1e6);
        Row::new(format!("append {}, {name}", cases[contended].0), Unit::Seconds, latency)
    }));
    Ok(rows)
}

/// Compares each way of reading and committing with the plainest call that does part of its work.
pub fn consumers(rig: &Rig) -> Result<Vec<Row>> {
    const MANY_QUEUES: u32 = 1_000;
    const DURABLE_CALLS: u64 = 5_000;
    /// The requests of one round, in order, each with its number of messages.
    const STEPS: [(Work, u64); 8] = [
        (Work::Varied, FEW),
        (Work::ReadQueues, FEW),
        (Work::ReadTopic, FEW),
        (Work::ReadTagged, FEW),
        (Work::CommitLater, FEW),
        (Work::Advance, FEW),
        (Work::Durable, DURABLE_CALLS),
        (Work::Commit, DURABLE_CALLS),
    ];

    let samples = rig.interleave(&[QUEUES, MANY_QUEUES], |queues| {
        let mut session = rig.start(Mqsilo)?;
        let rates = STEPS.map(|(work, messages)| {
            let figures = session.ask(&Request { queues, ..rig.request(work, "store", messages, SMALL.bytes) })?;
            rig.quiesce().map(|()| (work.to_string(), figures[RATE]))
        });
        drop(session);
        rig.clear()?;
        rates.into_iter().collect()
    })?;
    let rate = |queues, work: Work| samples.of(queues, &work.to_string());
    let row = |name, work, (other, other_name)| {
        Row::new(name, Unit::PerSecond, rate(QUEUES, work)).against(rate(QUEUES, other).named(other_name))
    };
    let advance = "read, append and `advance` in a transaction";
    Ok(vec![
        row("`read_topic`, 16 queues", Work::ReadTopic, (Work::ReadQueues, "one queue at a time")),
        row("`read_topic`, with a tag that half have", Work::ReadTagged, (Work::ReadQueues, "one queue at a time")),
        row("read and `commit_later` each message", Work::CommitLater, (Work::ReadTopic, "`read_topic`")),
        row("read and `commit` each message", Work::Commit, (Work::Durable, "durable append")),
        row(advance, Work::Advance, (Work::Varied, "plain append")),
        Row::new(format!("{advance}, 1,000 queues"), Unit::PerSecond, rate(MANY_QUEUES, Work::Advance))
            .against(rate(QUEUES, Work::Advance).named("16 queues")),
    ])
}
