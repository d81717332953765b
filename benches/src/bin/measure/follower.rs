//! What a follower costs when nothing happens, and how soon it sees a busy writer's messages.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mqsilo::{Options, Store};
use mqsilo_benches::{Figures, Request, TOPIC, Workload};

const UNTIL_IDLE: Duration = Duration::from_secs(2);
const COUNTED: Duration = Duration::from_secs(2);

pub fn follow(store: &Store, request: &Request) -> Result<Figures> {
    let follower = Options::new().follow(true).open(store.path())?;
    let mut reader = follower.read_topic(TOPIC);
    let mut workload = Workload::new(request.body_bytes, request.queues);
    let mut delays = Vec::new();
    for number in 0..request.messages {
        store.append(workload.draft(number).message())?;
        let appended = Instant::now();
        reader.next_timeout(Duration::from_secs(10)).context("the follower does not see a message")??;
        delays.push(appended.elapsed());
    }
    delays.sort_unstable();

    sleep(UNTIL_IDLE);
    let before = wakes()?;
    sleep(COUNTED);
    let idle_wakes = (wakes()? - before) / COUNTED.as_secs_f64();
    Ok([("delay".to_owned(), delays[delays.len() / 2].as_secs_f64()), ("idle_wakes".to_owned(), idle_wakes)].into())
}

/// How often the follower's thread has gone to sleep.
fn wakes() -> Result<f64> {
    for thread in fs::read_dir("/proc/self/task")? {
        let status = fs::read_to_string(thread?.path().join("status"))?;
        let value = |name| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        if value("Name:") == Some("mqsilo-follow") {
            return Ok(value("voluntary_ctxt_switches:").context("Linux counts no context switches")?.parse()?);
        }
    }
    anyhow::bail!("there is no follower's thread")
}
