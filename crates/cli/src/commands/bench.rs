use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use anyhow::{Context, ensure};
use clap::value_parser;
use indicatif::{HumanBytes, HumanCount, ProgressBar};
use mqsilo::{Message, Options, Store};
use serde::Serialize;

use super::append::DEFAULT_MAX_BODY_BYTES;
use crate::help::help;
use crate::open::FileSizes;
use crate::output::table::Table;
use crate::output::{Output, counted, progress};
use crate::size;
use crate::status::Status;

const TOPIC: &str = "orders";
const KEY_PREFIX: &str = "order-";
const QUEUES: u64 = 16;
const MAX_THREADS: u64 = 1024;
/// Only one append in this many is timed, because reading the clock costs about as much as an append. The number is
/// prime so that the samples do not align with queues or pages.
const APPENDS_PER_SAMPLE: u64 = 251;
const MAX_SAMPLES: u64 = 1 << 16;
const CHECKED_MESSAGES: u64 = 64;

/// Append the standard workload to a new store, and print rates and latencies
#[derive(clap::Args)]
#[command(after_help = help!("bench"))]
pub struct Bench {
    /// Where to create the store
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// How many messages to append in all [default: 1000000, or 10000 with --sync]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    messages: Option<u64>,
    /// Size of each body
    #[arg(long, value_name = "SIZE", default_value = "128", value_parser = size::at_most::<DEFAULT_MAX_BODY_BYTES>)]
    body_bytes: usize,
    /// How many threads append at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MAX_THREADS))]
    threads: u64,
    /// Make each thread wait until each of its messages is durable
    #[arg(long)]
    sync: bool,
    #[command(flatten)]
    sizes: FileSizes,
}

#[derive(Serialize)]
struct Results {
    messages: u64,
    body_bytes: usize,
    threads: u64,
    sync: bool,
    appended_per_second: u64,
    synced_per_second: u64,
    append_seconds: f64,
    total_seconds: f64,
    latency_ns: Latencies,
}

#[derive(Serialize)]
struct Latencies {
    p50: u64,
    p99: u64,
    p99_9: u64,
    max: u64,
    samples: usize,
}

impl Bench {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let is_used = fs::read_dir(&self.store).is_ok_and(|mut entries| entries.next().is_some());
        ensure!(!is_used, "{} is not empty; bench needs a new store, so give another path", self.store.display());
        let messages = self.messages();
        let body = vec![b'x'; self.body_bytes];
        let store = self.sizes.open_or_create(Options::new(), &self.store)?;

        let bar = progress::messages("appending", messages);
        let started = Instant::now();
        let samples = self.append_on_threads(&store, &body, &bar)?;
        let append_seconds = started.elapsed().as_secs_f64();
        store.checkpoint()?;
        let total_seconds = started.elapsed().as_secs_f64();
        drop(bar);

        self.check(&store, &body)?;
        store.close()?;
        let results = Results {
            messages,
            body_bytes: self.body_bytes,
            threads: self.threads,
            sync: self.sync,
            appended_per_second: (messages as f64 / append_seconds) as u64,
            synced_per_second: (messages as f64 / total_seconds) as u64,
            append_seconds,
            total_seconds,
            latency_ns: Latencies::of(samples),
        };
        match out.wants_json() {
            true => out.json_line(&results)?,
            false => results.table().print(out),
        }
        Ok(Status::Done)
    }

    fn messages(&self) -> u64 {
        self.messages.unwrap_or(if self.sync { 10_000 } else { 1_000_000 })
    }

    fn append_on_threads(&self, store: &Store, body: &[u8], bar: &ProgressBar) -> anyhow::Result<Vec<Duration>> {
        let start_of = |thread| (u128::from(self.messages()) * u128::from(thread) / u128::from(self.threads)) as u64;
        let append_share = |thread| self.append(store, start_of(thread)..start_of(thread + 1), body, bar);
        thread::scope(|scope| {
            let spawn = |thread| thread::Builder::new().spawn_scoped(scope, move || append_share(thread));
            let others =
                (1..self.threads).map(spawn).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
            let mut samples = append_share(0)?;
            for other in others {
                samples.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
            }
            Ok(samples)
        })
    }

    /// Appends the messages with the given `numbers`, and returns latency samples. The messages are split into short
    /// runs, and only the last append of each run is timed.
    fn append(
        &self,
        store: &Store,
        numbers: Range<u64>,
        body: &[u8],
        bar: &ProgressBar,
    ) -> mqsilo::Result<Vec<Duration>> {
        let run = if self.sync { 1 } else { APPENDS_PER_SAMPLE }.max((self.messages() / MAX_SAMPLES) | 1);
        let mut samples = Vec::with_capacity((numbers.end - numbers.start).div_ceil(run) as usize);
        let mut key = String::from(KEY_PREFIX);
        let mut append = |number: u64| {
            key.truncate(KEY_PREFIX.len());
            key.push_str(itoa::Buffer::new().format(number));
            let message = Message::new(TOPIC, body).queue((number % QUEUES) as u32).key(&key).tag("paid");
            if self.sync { store.append_durable(message) } else { store.append(message) }.map(drop)
        };
        let shows_progress = !bar.is_hidden();
        for first in numbers.clone().step_by(run as usize) {
            let last = first.saturating_add(run).min(numbers.end) - 1;
            (first..last).try_for_each(&mut append)?;
            let started = Instant::now();
            append(last)?;
            samples.push(started.elapsed());
            if shows_progress {
                bar.inc(last + 1 - first);
            }
        }
        Ok(samples)
    }

    /// Verifies the benchmark's result: the queues must hold every message, and a sample of the messages must be found
    /// both by key and by queue offset.
    fn check(&self, store: &Store, body: &[u8]) -> anyhow::Result<()> {
        let messages = self.messages();
        let queued: u64 = store.queues()?.iter().map(|queue| queue.max_offset.get()).sum();
        ensure!(queued == messages, "the queues hold {queued} of the {messages} messages appended");
        for number in (0..messages).rev().step_by(messages.div_ceil(CHECKED_MESSAGES) as usize) {
            let key = format!("{KEY_PREFIX}{number}");
            let by_key = store.find(TOPIC, &key).next().with_context(|| format!("key {key} finds nothing"))??;
            let by_queue = store.read(TOPIC, (number % QUEUES) as u32, by_key.queue_offset()).next().transpose()?;
            let same = by_queue.is_some_and(|by_queue| by_queue.physical_offset() == by_key.physical_offset());
            ensure!(same && by_key.body() == body, "the message with key {key} is not the same in its queue");
        }
        Ok(())
    }
}

impl Latencies {
    fn of(mut samples: Vec<Duration>) -> Latencies {
        samples.sort_unstable();
        let at = |per_mille: usize| samples[(samples.len() * per_mille).div_ceil(1000) - 1].as_nanos() as u64;
        Latencies { p50: at(500), p99: at(990), p99_9: at(999), max: at(1000), samples: samples.len() }
    }
}

impl Results {
    fn table(&self) -> Table<2> {
        let messages = counted(self.messages, "message");
        let threads = counted(self.threads, "thread");
        let durable = if self.sync { ", each durable before the next" } else { "" };
        let rate = |per_second, seconds| format!("{} messages/s ({seconds:.3} s)", HumanCount(per_second));
        let Latencies { p50, p99, p99_9, max, samples } = self.latency_ns;
        let [p50, p99, p99_9, max] = [p50, p99, p99_9, max].map(Duration::from_nanos);
        let samples = counted(samples as u64, "sample");

        let mut table = Table::pairs();
        table.row([
            &"workload",
            &format_args!("{messages} of {}, {threads}{durable}", HumanBytes(self.body_bytes as u64)),
        ]);
        table.row([&"appended", &rate(self.appended_per_second, self.append_seconds)]);
        table.row([&"with the final sync", &rate(self.synced_per_second, self.total_seconds)]);
        table.row([
            &"latency",
            &format_args!("p50 {p50:.1?}, p99 {p99:.1?}, p99.9 {p99_9:.1?}, max {max:.1?} ({samples})"),
        ]);
        table
    }
}
