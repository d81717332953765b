//! The timed loops that write to a store.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use futures_executor::block_on;
use futures_util::future::try_join_all;

use crate::request::{has_passed, rate};
use crate::workload::Batches;
use crate::{Figures, Keys, Request, Subject, Transfer, Work, Workload};

/// How many appends run between checks of the deadline. Reading the clock for each would be a large share of its cost.
const APPENDS_PER_CLOCK_READING: u64 = 256;

const PERCENTILES: [(&str, f64); 5] =
    [("p50_us", 0.5), ("p99_us", 0.99), ("p99_9_us", 0.999), ("p99_99_us", 0.9999), ("max_us", 1.0)];

/// Appends the request's messages as fast as possible, starting with message number `first`.
pub fn append<S: Subject>(store: &S, request: &Request, first: u64) -> Result<Figures> {
    let workload = || Workload::new(request.body_bytes, request.queues);
    if request.batch == 1 {
        let append = |workload: &mut Workload, number| store.append(workload.draft(number));
        return flood(store, request, first, APPENDS_PER_CLOCK_READING, workload, append);
    }
    let end = first + request.messages;
    let append = |batches: &mut Batches, number| store.append_batch(batches.drafts(number, end));
    flood(store, request, first, APPENDS_PER_CLOCK_READING, || Batches::new(request.batch, workload()), append)
}

/// Appends the request's messages durably: each writer waits for a sync after every message.
pub fn durable<S: Subject>(store: &S, request: &Request, first: u64) -> Result<Figures> {
    ensure!(request.batch == 1, "durable appends are not measured in batches");
    let append = |workload: &mut Workload, number| store.append_durable(workload.draft(number));
    flood(store, request, first, 1, || Workload::new(request.body_bytes, request.queues), append)
}

/// Commits durable transactions. Each writer uses its own account, so no transaction has a conflict.
pub fn transfers<S: Subject>(store: &S, request: &Request, first: u64) -> Result<Figures> {
    ensure!(request.batch == 1, "transfers are not measured in batches");
    let transfer = |(workload, newest): &mut (Workload, Option<u64>), number: u64| {
        let (id, account) = (format!("transfer-{number}"), format!("account-{first}-{}", number % request.writers));
        let transfer = Transfer { id: &id, account: &account, newest: *newest, draft: workload.draft(number) };
        store.transfer(transfer).map(|place| *newest = Some(place))
    };
    flood(store, request, first, 1, || (Workload::new(request.body_bytes, request.queues), None), transfer)
}

/// Has each worker repeatedly enqueue, lease and acknowledge a job. A worker enqueues first, so it never waits for a
/// job.
pub fn jobs<S: Subject>(store: &S, request: &Request, first: u64) -> Result<Figures> {
    let run = |workload: &mut Workload, number| {
        let len = store.run_job(workload.draft(number), request.work == Work::DurableJobs)?;
        ensure!(len == request.body_bytes, "a job has a body of {len} bytes");
        Ok(())
    };
    flood(store, request, first, 1, || Workload::new(request.body_bytes, request.queues), run)
}

/// Appends durably like [`durable`], but runs each writer as an async task on the calling thread.
pub fn durable_tasks<S: Subject>(store: &S, request: &Request, first: u64) -> Result<Figures> {
    let started = Instant::now();
    let deadline = request.deadline(started);
    let write = |writer: u64| async move {
        let mut workload = Workload::new(request.body_bytes, request.queues);
        let (mut appended, mut last) = (0, None);
        for number in (first + writer..first + request.messages).step_by(request.writers as usize) {
            store.append_durable_async(workload.draft(number)).await?;
            (appended, last) = (appended + 1, Some(number));
            if has_passed(deadline) {
                break;
            }
        }
        ensure_found(store, last).map(|()| appended)
    };
    let appended = block_on(try_join_all((0..request.writers).map(write)))?;
    Ok(rate(appended.into_iter().sum(), started))
}

/// Runs the request's writers on one thread each, and returns their total rate. Each writer creates its own state with
/// `source`, and calls `append` with the number of a message, or of the first message of a batch.
fn flood<S: Subject, W>(
    store: &S,
    request: &Request,
    first: u64,
    per_clock_reading: u64,
    source: impl Fn() -> W + Sync,
    append: impl Fn(&mut W, u64) -> Result<()> + Sync,
) -> Result<Figures> {
    let started = Instant::now();
    let deadline = request.deadline(started);
    let (end, step) = (first + request.messages, request.writers * request.batch);
    let write = |writer: u64| {
        let mut source = source();
        let (mut calls, mut last) = (0, None);
        for number in (first + writer * request.batch..end).step_by(step as usize) {
            append(&mut source, number)?;
            (calls, last) = (calls + 1, Some(number));
            if calls % per_clock_reading == 0 && has_passed(deadline) {
                break;
            }
        }
        let past_the_end = last.map_or(0, |last| (last + request.batch).saturating_sub(end));
        ensure_found(store, last.map(|last| last + request.batch - past_the_end - 1))?;
        Ok(calls * request.batch - past_the_end)
    };
    let appended = thread::scope(|scope| {
        let writers: Vec<_> = (0..request.writers).map(|writer| scope.spawn(move || write(writer))).collect();
        writers.into_iter().map(|writer| writer.join().map_err(|_| anyhow!("a writer panicked"))?).sum::<Result<u64>>()
    })?;
    Ok(rate(appended, started))
}

fn ensure_found<S: Subject>(store: &S, last: Option<u64>) -> Result<()> {
    if let Some(last) = last.filter(|_| S::HAS_KEYS) {
        ensure!(store.find(Keys::default().of(last))?, "message {last} was appended and is not found");
    }
    Ok(())
}

/// Appends at the request's fixed rate, and reports latency percentiles. Each append is timed from when it was due, so
/// a stall also counts against every message that had to wait for it.
pub fn paced(store: &impl Subject, request: &Request, first: u64) -> Result<Figures> {
    let mut workload = Workload::new(request.body_bytes, request.queues);
    // Fill the vector with non-zero values, so that its pages are faulted in before the timing starts.
    let mut latencies = vec![Duration::MAX; request.messages as usize];
    let started = Instant::now();
    for (sent, latency) in (0..).zip(&mut latencies) {
        let draft = workload.draft(first + sent);
        let due = started + Duration::from_nanos(sent * 1_000_000_000 / request.rate);
        while Instant::now() < due {}
        store.append(draft)?;
        *latency = due.elapsed();
    }
    let mut figures = rate(request.messages, started);
    figures.append(&mut percentiles(latencies));
    Ok(figures)
}

/// Returns the usual percentiles of `latencies`, in microseconds. There must be at least one.
pub fn percentiles(mut latencies: Vec<Duration>) -> Figures {
    latencies.sort_unstable();
    let at_share = |share: f64| latencies[(latencies.len() as f64 * share).ceil() as usize - 1].as_secs_f64() * 1e6;
    PERCENTILES.map(|(name, share)| (name.to_owned(), at_share(share))).into()
}
