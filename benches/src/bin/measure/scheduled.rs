//! A work queue with very many jobs that are not yet due.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqsilo_benches::{Figures, Request, Work, Workload, rate};
use mqsilo_workqueue::WorkQueue;

const HOUR_SECONDS: u64 = 3600;
const MONTH_SECONDS: u64 = 30 * 24 * HOUR_SECONDS;
/// The jobs that are timed fall due within this.
const SOON_MILLIS: u64 = 200;

pub fn measure(queue: &WorkQueue, request: &Request, opening_seconds: f64) -> Result<Figures> {
    let (mut workload, mut rng) = (Workload::new(request.body_bytes, request.queues), Rng::with_seed(1));
    let started = Instant::now();
    if request.work == Work::ScheduledLoad {
        for number in 0..request.messages {
            let due = SystemTime::now() + Duration::from_secs(rng.u64(HOUR_SECONDS..MONTH_SECONDS));
            queue.schedule(workload.draft(number).message(), due)?;
        }
        return Ok(rate(request.messages, started));
    }
    for number in 0..request.lookups {
        let due = SystemTime::now() + Duration::from_millis(rng.u64(..SOON_MILLIS));
        queue.schedule(workload.draft(number).message(), due)?;
    }
    for _ in 0..request.lookups {
        queue.take()?.context("the queue is shut down")?.ack()?;
    }
    let mut figures = rate(request.lookups, started);
    ensure!(queue.counts()?.scheduled == request.messages, "the other jobs are not all there");
    figures.insert("opening_seconds".to_owned(), opening_seconds);
    Ok(figures)
}
