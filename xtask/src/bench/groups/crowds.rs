//! Single operations among a crowd of topics, queues, groups or readers, and among ten times as many.

use anyhow::{Result, ensure};
use mqsilo_benches::{Request, Work};

use super::{FEW, SMALL};
use crate::bench::contender::Contender::Mqsilo;
use crate::bench::process::{self, WALL};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::{RATE, Samples};

const TOPICS: [u64; 2] = [10_000, 100_000];
const OTHERS: [u64; 2] = [1_000, 10_000];
/// In three rounds, enough for the table of queues to be written again, so that its cost is in the mean.
const CHECKPOINTS: u64 = 1_100;
const DELETIONS: u64 = 200;
const COMMITS: u64 = 5_000;
/// One run of a few milliseconds is too short to time alone.
const OPENINGS: u32 = 20;
const FOLLOWED_MESSAGES: u64 = 300;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    among_topics(rig, outcome)?;
    for (work, crowd) in [(Work::CommitQueues, "queues"), (Work::CommitGroups, "groups")] {
        let samples = in_new_stores(rig, work, COMMITS)?;
        for figure in ["commit", "commit_later"] {
            outcome.rows.push(row(&format!("`{figure}`"), &samples, OTHERS, crowd, figure));
        }
    }
    let appends = in_new_stores(rig, Work::Awaited, FEW)?;
    outcome.rows.push(Row { unit: Unit::PerSecond, ..row("append", &appends, OTHERS, "waiting readers", RATE) });

    let follower = rig.interleave(&[()], |()| {
        rig.clear()?;
        rig.run_ours(&rig.request(Work::Follow, "store", FOLLOWED_MESSAGES, SMALL.bytes))
    })?;
    outcome.rows.extend([
        Row::new("an idle follower wakes", Unit::PerSecond, follower.of((), "idle_wakes")),
        Row::new("a busy follower sees a message after", Unit::Seconds, follower.of((), "delay")),
    ]);
    Ok(())
}

fn among_topics(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for topics in TOPICS {
        rig.run_ours(&request(rig, Work::TopicsLoad, topics, 1))?;
    }
    let openings = rig.interleave(&TOPICS, |topics| {
        let mut seconds = 0.0;
        for number in 0..OPENINGS {
            let topic = format!("topic-{number}");
            let (figures, printed) =
                process::watch(rig.cli("read", &rig.path(topics))?.args(["-t", &topic, "--json"]))?;
            ensure!(String::from_utf8_lossy(&printed).contains(&topic), "{topic} is not read");
            seconds += figures[WALL] / f64::from(OPENINGS);
        }
        Ok([(WALL.to_owned(), seconds)].into())
    })?;
    outcome.rows.push(row("`mqsilo read` of one topic", &openings, TOPICS, "topics", WALL));

    let mut sessions = [rig.start(Mqsilo)?, rig.start(Mqsilo)?];
    let mut measure = |work, count| {
        rig.interleave(&TOPICS, |topics| {
            sessions[usize::from(topics == TOPICS[1])].ask(&request(rig, work, topics, count))
        })
    };
    let checkpoints = measure(Work::Checkpoint, CHECKPOINTS)?;
    let deletions = measure(Work::DeleteTopic, DELETIONS)?;
    outcome.rows.extend([
        row("a checkpoint", &checkpoints, TOPICS, "topics", "checkpoint"),
        row("deleting a topic", &deletions, TOPICS, "topics", "delete"),
        row("p99 of appends to another meanwhile", &deletions, TOPICS, "topics", "append_p99"),
    ]);
    Ok(())
}

fn in_new_stores(rig: &Rig, work: Work, count: u64) -> Result<Samples<u64>> {
    rig.interleave(&OTHERS, |crowd| {
        rig.clear()?;
        rig.quiesce()?;
        rig.run_ours(&request(rig, work, crowd, count))
    })
}

fn request(rig: &Rig, work: Work, crowd: u64, count: u64) -> Request {
    Request { crowd: rig.scaled(crowd) as u32, ..rig.request(work, crowd, count, SMALL.bytes) }
}

fn row(work: &str, samples: &Samples<u64>, [usual, larger]: [u64; 2], crowd: &str, figure: &str) -> Row {
    let among = |size: u64| format!("{},000 {crowd}", size / 1000);
    Row::new(format!("{work}, {}", among(larger)), Unit::Seconds, samples.of(larger, figure))
        .against(samples.of(usual, figure).named(among(usual)))
}
