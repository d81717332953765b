//! Compares a cluster of three nodes with three NATS JetStream servers, all on loopback and on one disk.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mqsilo_benches::member::{Call, Reply};

use super::common::SMALL;
use crate::bench::nats::JetStream;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::RATE;
use crate::cluster::nodes::Nodes;
use crate::cluster::proxy::Network;

const MILLIS: u64 = 3_000;
const ROUND_TRIP: Duration = Duration::from_millis(2);
const NATS_ATTEMPTS: u32 = 3;
const PAUSE: &str = "pause";

#[derive(Clone, Copy, PartialEq)]
enum Writer {
    OnLeader,
    OnFollower,
    /// On the leader, with proxies that add [`ROUND_TRIP`] between the nodes.
    FarApart,
    Nats {
        is_synced: bool,
    },
}

const SYNCED_NATS: Writer = Writer::Nats { is_synced: true };
const DEFAULT_NATS: Writer = Writer::Nats { is_synced: false };

impl fmt::Display for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OnLeader => "from the leader",
            Self::OnFollower => "from a follower",
            Self::FarApart => "from the leader, 2 ms between the nodes",
            Self::Nats { is_synced: true } => "JetStream, `sync_interval: always`",
            Self::Nats { is_synced: false } => "JetStream, not synced",
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Workers(usize);

const ONE_WORKER: Workers = Workers(1);
const MANY_WORKERS: Workers = Workers(64);

impl fmt::Display for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} worker{}", self.0, if self.0 == 1 { "" } else { "s" })
    }
}

pub fn measure(rig: &Rig) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (in_flight, name) in [(1, "1"), (64, "64"), (1024, "1,024")] {
        let writers = [Writer::OnLeader, Writer::OnFollower, Writer::FarApart, SYNCED_NATS, DEFAULT_NATS];
        let samples = rig.interleave(&writers, |it| Ok([(RATE.to_owned(), flood(rig, it, in_flight)?)].into()))?;
        let row = |writer, other| {
            Row::new(format!("append, {name} in flight, {writer}"), Unit::PerSecond, samples.rate(writer))
                .against(samples.rate(other))
        };
        rows.extend([
            row(Writer::OnLeader, SYNCED_NATS),
            row(Writer::OnLeader, DEFAULT_NATS),
            row(Writer::OnFollower, Writer::OnLeader),
            row(Writer::FarApart, Writer::OnLeader),
        ]);
    }
    for (has_results, call) in [(false, "ack"), (true, "ack_with")] {
        let samples = rig.interleave(&[ONE_WORKER, MANY_WORKERS], |workers| {
            Ok([(RATE.to_owned(), work_off(rig, workers, has_results)?)].into())
        })?;
        let row = Row::new(format!("take and `{call}`, {MANY_WORKERS}"), Unit::PerSecond, samples.rate(MANY_WORKERS));
        rows.push(row.against(samples.rate(ONE_WORKER)));
    }
    let pauses = rig.interleave(&[()], |()| Ok([(PAUSE.to_owned(), fail_over(rig)?.as_secs_f64())].into()))?;
    rows.push(Row::new("from killing the leader to the next append", Unit::Seconds, pauses.of((), PAUSE)));
    Ok(rows)
}

/// Starts a new cluster of three nodes. Returns it with the numbers of its leader and of one follower.
fn start_cluster(rig: &Rig, network: Option<&Network>) -> Result<(Nodes, u32, u32)> {
    rig.clear()?;
    let reached_at = |listen: SocketAddr| network.map_or_else(|| Ok(listen.to_string()), |it| it.proxy_for(listen));
    let nodes = Nodes::create(rig.mqsilo()?, &rig.path(""), 3, &[], &[], reached_at)?;
    let leader = nodes.leader()?;
    Ok((nodes, leader, leader % 3 + 1))
}

/// Returns the writer's acknowledged appends a second in a new cluster, after one second of warming up.
fn flood(rig: &Rig, writer: Writer, in_flight: usize) -> Result<f64> {
    let (warming, millis) = (rig.scaled(1_000), rig.scaled(MILLIS));
    if let Writer::Nats { is_synced } = writer {
        let attempt = || {
            rig.clear()?;
            let mut stream = JetStream::start(&rig.path(""), is_synced)?;
            stream.flood(in_flight, SMALL.bytes, Duration::from_millis(warming))?;
            stream.flood(in_flight, SMALL.bytes, Duration::from_millis(millis))
        };
        // Now and then JetStream leaves a publication unanswered, and this client does not send it again.
        return (1..NATS_ATTEMPTS).fold(attempt(), |outcome, _| {
            outcome.or_else(|cause| {
                eprintln!("  measuring JetStream again: {cause:#}");
                attempt()
            })
        });
    }
    let network = (writer == Writer::FarApart).then(|| Network::with_round_trip(ROUND_TRIP));
    let (nodes, leader, follower) = start_cluster(rig, network.as_ref())?;
    let node = if writer == Writer::OnFollower { follower } else { leader };
    match [warming, millis].map(|millis| nodes.call(node, Call::Flood { in_flight, body_bytes: SMALL.bytes, millis })) {
        [Reply::Rate(_), Reply::Rate(rate)] => Ok(rate),
        other => bail!("node {node} answers {other:?}"),
    }
}

/// Returns how many jobs a second the workers end on the leader of a new cluster.
fn work_off(rig: &Rig, Workers(workers): Workers, has_results: bool) -> Result<f64> {
    let (nodes, leader, _) = start_cluster(rig, None)?;
    match nodes.call(leader, Call::WorkOff { workers, has_results, millis: rig.scaled(MILLIS) }) {
        Reply::Rate(rate) => Ok(rate),
        other => bail!("node {leader} answers {other:?}"),
    }
}

fn fail_over(rig: &Rig) -> Result<Duration> {
    let (nodes, leader, follower) = start_cluster(rig, None)?;
    let append = |value| nodes.call(follower, Call::Append { queue: 0, value, expected: None }) == Reply::Stored(value);
    ensure!((0..100).all(append), "an append has failed");
    let killed = Instant::now();
    nodes.kill(leader);
    ensure!(append(100), "the append after the kill has failed");
    Ok(killed.elapsed())
}
