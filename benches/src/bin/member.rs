//! A test service that embeds a cluster node, for `cargo xtask cluster` and the benchmark.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use futures_executor::block_on;
use mqsilo::{Conflict, ErrorKind, Message, Options, ResetTo, Result, Retention, Store};
use mqsilo_benches::member::{Call, FILLER, JOB_EVERY, JOBS, RESULTS, Reply, VALUES};
use mqsilo_benches::{QUEUES, Workload};
use mqsilo_cluster::{Config, Node, Role};
use mqsilo_workqueue::{NewJob, WorkQueue};

const SMALL_SEGMENT_BYTES: u64 = 256 << 10;
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// More jobs than a worker ends during a measurement.
const BACKLOG_PER_WORKER: usize = 10_000;

#[derive(Parser)]
struct Args {
    /// The node's directory
    dir: PathBuf,
    /// The address on which the node listens for other nodes
    listen: String,
    /// The address on which the service listens for clients
    service: String,
    /// Use small files, a short Raft log and a short timeout, so that rare code paths run often
    #[arg(long)]
    small: bool,
    /// Acknowledge some conditional appends before the cluster has committed them, to test that the checks detect this
    #[arg(long)]
    ack_early: bool,
    /// Run an outbox that turns some values into jobs, and workers for those jobs
    #[arg(long)]
    jobs: bool,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let mut config = Config::read(&args.dir)?.listen(args.listen);
    if args.small {
        let sizes = Options::new().segment_bytes(SMALL_SEGMENT_BYTES).queue_file_entries(2000);
        let kept = Retention::new().keep_bytes(16 * SMALL_SEGMENT_BYTES);
        config = config.options(sizes.index_slots(256).index_entries(8192).retention(kept));
        config = config.raft_log_bytes(512 << 10).timeout(Duration::from_secs(1));
    }
    let (node, listener) = (Arc::new(Node::start(config)?), TcpListener::bind(&args.service)?);
    if args.jobs {
        let node = node.clone();
        thread::spawn(move || {
            loop {
                drop(run_jobs(&node));
                thread::sleep(RETRY_AFTER);
            }
        });
    }
    let serving = node.clone();
    thread::spawn(move || {
        for (client, node) in listener.incoming().flatten().zip(std::iter::repeat(serving)) {
            thread::spawn(move || serve(&node, &client, args.ack_early));
        }
    });
    let mut reported = None;
    while node.failure().is_none() {
        let status = node.status();
        if let Some(cause) = status.lost.filter(|cause| reported.as_ref() != Some(cause)) {
            eprintln!("node {} heals: {}", status.node, reported.insert(cause));
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(node.shutdown()?)
}

/// Runs the outbox and the workers until the node's store is closed.
fn run_jobs(node: &Node) -> anyhow::Result<()> {
    let store = node.store()?;
    let queue = WorkQueue::open(&store, JOBS, "workers")?;
    // Faults make both fail all the time. The harness checks their results, and that they get through them all.
    let repeat = |step: fn(&Node, &Store, &WorkQueue) -> anyhow::Result<()>| {
        while store.wait_for_room(Duration::ZERO).is_ok() {
            if step(node, &store, &queue).is_err() {
                thread::sleep(RETRY_AFTER);
            }
        }
    };
    thread::scope(|scope| {
        for step in [copy_values, run_job, run_job, run_job] {
            scope.spawn(move || repeat(step));
        }
    });
    Ok(())
}

/// Turns some values into jobs, half by appending and half by adding them. Every node does so, and the group's position
/// makes each job unique.
fn copy_values(node: &Node, store: &Store, queue: &WorkQueue) -> anyhow::Result<()> {
    thread::sleep(Duration::from_millis(200));
    node.barrier()?;
    let group = store.group("outbox")?;
    let mut reader = group.read_topic(VALUES);
    let values = reader.by_ref().take(2000).collect::<Result<Vec<_>>>()?;
    if !values.is_empty() {
        let with_rest = |rest| values.iter().filter(move |it| value_of(it.body()) % (2 * JOB_EVERY) == rest);
        let [appended, added] = [0, JOB_EVERY].map(|rest| with_rest(rest).map(|it| Message::new(JOBS, it.body())));
        let transaction = store.transaction().append_all(appended).advance(&group, &reader);
        queue.add_with(transaction, &Vec::from_iter(added.map(NewJob::new)))?;
    }
    Ok(())
}

fn run_job(_: &Node, store: &Store, queue: &WorkQueue) -> anyhow::Result<()> {
    if let Some(job) = queue.take_timeout(Duration::from_secs(1))? {
        job.ack_with(store.transaction().append(Message::new(RESULTS, job.body())))?;
    }
    Ok(())
}

/// Returns how many jobs of a backlog `workers` end in a second, each with a result or without.
fn work_off(store: &Arc<Store>, workers: usize, has_results: bool, time: Duration) -> anyhow::Result<f64> {
    let backlog = vec![Message::new(JOBS, &[b'x'; 128]); 1000];
    (0..BACKLOG_PER_WORKER * workers.min(20) / backlog.len())
        .try_for_each(|_| store.append_batch(&backlog).map(drop))?;
    let (queue, started) = (WorkQueue::open(store, JOBS, "workers")?, Instant::now());
    let work = || {
        let mut count = 0;
        while let Some(job) =
            (started.elapsed() < time).then(|| queue.take_timeout(Duration::ZERO)).transpose()?.flatten()
        {
            let results = store.transaction().append(Message::new(RESULTS, job.body()));
            if has_results { job.ack_with(results).map(drop) } else { job.ack() }?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    let ended: u64 = thread::scope(|scope| {
        let threads = Vec::from_iter((0..workers).map(|_| scope.spawn(work)));
        threads.into_iter().map(|thread| thread.join().expect("a worker does not panic")).sum::<anyhow::Result<_>>()
    })?;
    Ok(ended as f64 / started.elapsed().as_secs_f64())
}

fn value_of(body: &[u8]) -> u64 {
    String::from_utf8_lossy(body).parse().unwrap_or(u64::MAX)
}

fn serve(node: &Node, mut client: &TcpStream, acks_early: bool) -> anyhow::Result<()> {
    for line in BufReader::new(client).lines() {
        let reply = answer(node, serde_json::from_str(&line?)?, acks_early).unwrap_or_else(|error| {
            match (error.kind(), error.conflict()) {
                (_, Some(Conflict::NextOffset { found, .. })) => Reply::End(found.get()),
                (ErrorKind::Unavailable | ErrorKind::Closed | ErrorKind::DiskFull, _) => Reply::Refused,
                (ErrorKind::OutcomeUnknown, _) => Reply::Unknown,
                _ => Reply::Failed(error.to_string()),
            }
        });
        client.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())?;
    }
    Ok(())
}

fn answer(node: &Node, call: Call, acks_early: bool) -> Result<Reply> {
    let end_of = |store: &Store, queue| Ok(newest(store, queue, 1)?.first().map_or(0, |(offset, _)| offset + 1));
    match call {
        Call::State => {
            let status = node.status();
            let voters = status.members.iter().filter(|member| status.problems.is_empty() && member.is_voter).count();
            Ok(Reply::State {
                leads: status.role == Role::Leader,
                voters,
                log_end: status.log_end,
                problems: status.problems,
            })
        }
        // The node has no store yet, and `Node::store` would block until it has one.
        _ if node.status().log_end.is_none() => Ok(Reply::Refused),
        Call::Append { queue, value, expected } => {
            let (store, body, key) = (node.store()?, format!("{value:0100}"), format!("queue-{queue}"));
            let message = Message::new(VALUES, &body).queue(queue).key(&key);
            let Some(expected) = expected else {
                return Ok(Reply::Stored(store.append(message)?.queue_offset().get()));
            };
            let mut transaction = store.transaction().if_next_offset(VALUES, queue, expected).append(message);
            // Also exercise a condition on the key. It holds whenever the condition on the queue offset does.
            if let Some(before) = expected.checked_sub(1).and_then(|it| store.read(VALUES, queue, it).next()) {
                transaction = transaction.if_newest(VALUES, &key, before?.physical_offset());
            }
            let stored = transaction.commit_durable_async();
            if acks_early && end_of(&store, queue)? == expected && value.is_multiple_of(8) {
                return Ok(Reply::Stored(expected));
            }
            Ok(Reply::Stored(block_on(stored)?[0].queue_offset().get()))
        }
        Call::End { queue } => node.barrier().and_then(|()| end_of(&*node.store()?, queue)).map(Reply::End),
        Call::Read { queue } => newest(&*node.store()?, queue, 8).map(Reply::Values),
        Call::Fill => fill(&*node.store()?).map(|()| Reply::Done),
        Call::Chore(number) => chore(&*node.store()?, number).map(|()| Reply::Done),
        Call::Flood { in_flight, body_bytes, millis } => {
            flood(&*node.store()?, in_flight, body_bytes, Duration::from_millis(millis)).map(Reply::Rate)
        }
        Call::WorkOff { workers, has_results, millis } => {
            let rate = work_off(&node.store()?, workers, has_results, Duration::from_millis(millis));
            Ok(rate.map_or_else(|error| Reply::Failed(error.to_string()), Reply::Rate))
        }
    }
}

fn newest(store: &Store, queue: u32, count: usize) -> Result<Vec<(u64, u64)>> {
    let messages = store.read_queue(VALUES, queue).newest(count)?.take(count);
    messages.map(|message| message.map(|it| (it.queue_offset().get(), value_of(it.body())))).collect()
}

fn fill(store: &Store) -> Result<()> {
    [VALUES, RESULTS].iter().try_for_each(|topic| store.group("keeper")?.subscribe(topic))?;
    let body = vec![b'x'; SMALL_SEGMENT_BYTES as usize * 2 / 3];
    (0..20).try_for_each(|_| store.append(Message::new(FILLER, &body)).map(drop))
}

fn chore(store: &Store, number: u8) -> Result<()> {
    let group = store.group(["a", "b", "c"][usize::from(number % 3)])?;
    match number {
        0..4 => {
            let range = store.log_range();
            let kept = (range.end.get() - range.start.get()).saturating_sub(SMALL_SEGMENT_BYTES);
            store.prune(&Retention::new().keep_bytes(kept)).map(drop)
        }
        4..20 => store.delete_topic(FILLER).map(drop),
        20..40 => group.remove(),
        40..80 => store.append(Message::new(FILLER, "").dedup_id(&number.to_string())).map(drop),
        80..100 => group.subscribe(FILLER),
        100..140 if store.topics().iter().any(|it| it == VALUES) => group.reset(VALUES, None, ResetTo::Start),
        _ => loop {
            let mut reader = group.read_topic(VALUES);
            reader.by_ref().take(50).try_for_each(|message| message.map(drop))?;
            match group.commit(&reader) {
                // Another client has reset or removed the group since this reader was created, so retry with a new one.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                outcome => break outcome,
            }
        },
    }
}

fn flood(store: &Store, in_flight: usize, body_bytes: usize, time: Duration) -> Result<f64> {
    let (mut workload, mut pending) = (Workload::new(body_bytes, QUEUES), VecDeque::new());
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed() < time {
        while pending.len() < in_flight {
            pending.push_back(store.append_durable_async(workload.draft(count).message()));
            count += 1;
        }
        pending.pop_front().map(block_on).transpose()?;
    }
    pending.into_iter().try_for_each(|append| block_on(append).map(drop))?;
    Ok(count as f64 / started.elapsed().as_secs_f64())
}
