//! A measurement request, given as command-line arguments or as a line of JSON.
//!
//! The gate sends the same JSON to the `measure` program of its base commit. A field or a kind of work that the base
//! requires can therefore be renamed or removed only together with a change of `gate-base`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::QUEUES;

const SEGMENTS_KEPT: u64 = 4;

/// The results of one measurement, by name.
pub type Figures = BTreeMap<String, f64>;

/// A kind of measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// Append messages, and stop the clock when the last one can be found by its key
    Append,
    /// Fill the store to its retention limit, then time appending ten times that limit
    Steady,
    /// Append, with each writer waiting for a sync after every message
    Durable,
    /// Append like `durable`, with each writer as an async task on one thread
    DurableTasks,
    /// Commit durable transactions of two messages, each with a condition and an id
    Transfers,
    /// Have each worker enqueue a job, lease one and acknowledge it
    Jobs,
    /// Run jobs like `jobs`, waiting for a sync after each enqueue and each acknowledgement
    DurableJobs,
    /// Append at a fixed rate, timing each message from when it was due
    Paced,
    /// Fill the store by its fastest method, and sync it
    Load,
    /// Open the store and append one message
    Open,
    /// Read every queue from its start
    Read,
    /// Read the log from its start
    Scan,
    /// Look up random keys that exist
    Hit,
    /// Look up random keys that do not exist
    Miss,
    /// Append messages that share one key, with store times a millisecond apart
    HotLoad,
    /// Look up the key that `hot-load` wrote, at times among its oldest messages
    HotEarly,
    /// Sync after every message and checkpoint after every fifth, as a store does at one message a second
    Trickle,
    /// Time the commits of one reader whose topic has `--crowd` queues
    CommitQueues,
    /// Time how long a follower takes to see each appended message
    Follow,
    /// Append messages with random keys, to `--topics` topics and their queues in random order
    Varied,
    /// Append like `varied`, after twice `--limit-bytes` have been appended untimed
    VariedSteady,
    /// Append like `varied`, with a sync after each call
    VariedDurable,
    /// Append from `--writers` threads as fast as possible, timing each call
    Contended,
    /// Read what `varied` wrote, one queue after another
    ReadQueues,
    /// Read what `varied` wrote in log order, with one reader
    ReadTopic,
    /// Read like `read-topic`, with a filter for each of the two tags in turn
    ReadTagged,
    /// Read like `read-topic`, with a `commit_later` after each message
    CommitLater,
    /// Read like `read-topic`, with a durable `commit` after each message
    Commit,
    /// Read like `read-topic`, with a transaction after each message that appends and advances
    Advance,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Runs one measurement and prints its figures as JSON.
///
/// Without arguments, the program reads requests as JSON Lines from standard input, and keeps the store open between
/// them.
#[derive(Clone, Debug, Deserialize, Parser, Serialize)]
pub struct Request {
    /// What to measure
    pub work: Work,
    /// The store's directory, which is left in place
    pub dir: PathBuf,
    /// How many messages to append, or how many the store holds
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub messages: u64,
    /// The size of each body
    #[arg(long, default_value_t = 128)]
    pub body_bytes: usize,
    /// How many messages each call appends, all to one queue
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    pub batch: u64,
    /// How many threads or tasks append
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    pub writers: u64,
    /// How many queues the messages are spread over
    #[arg(long, default_value_t = QUEUES, value_parser = clap::value_parser!(u32).range(1..))]
    pub queues: u32,
    /// How many topics `varied` uses, each with `--queues` queues
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub topics: u32,
    /// Give each message of `varied` a dedup id in place of its key
    #[arg(long)]
    pub dedup_ids: bool,
    /// Open the store with this `keep_bytes`, and let it choose its file sizes
    #[arg(long)]
    pub limit_bytes: Option<u64>,
    /// Make `--limit-bytes` a disk budget that drops the oldest messages
    #[arg(long, requires = "limit_bytes")]
    pub budget: bool,
    /// How many queues `commit-queues` uses
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub crowd: u32,
    /// How many keys to look up
    #[arg(long, default_value_t = 2_000_000)]
    pub lookups: u64,
    /// Stop appends and lookups after this many milliseconds, and repeat reads for this long
    #[arg(long)]
    pub millis: Option<u64>,
    /// How many messages `paced` appends each second
    #[arg(long, default_value_t = 500_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub rate: u64,
    /// The size of each segment of a new store; `steady` keeps four, of 64 MiB by default
    #[arg(long, default_value_if("work", "steady", "67108864"))]
    pub segment_bytes: Option<u64>,
    /// Entries in each index file of a new store
    #[arg(long)]
    pub index_entries: Option<u32>,
    /// Slots in each index file of a new store
    #[arg(long)]
    pub index_slots: Option<u32>,
    /// Disable periodic syncs and checkpoints
    #[arg(long)]
    pub no_timed_syncs: bool,
}

impl Request {
    /// Returns a request with the default value for every option.
    pub fn new(work: Work, dir: &Path) -> Self {
        Self { dir: dir.to_owned(), ..Self::parse_from(["measure", &work.to_string(), "."]) }
    }

    /// Returns a copy of this request for another kind of work.
    pub fn with(&self, work: Work) -> Self {
        Self { work, ..self.clone() }
    }

    /// Returns the retention limit in bytes for a store that this request opens. Only `steady` has one.
    pub fn keep_bytes(&self) -> Option<u64> {
        self.segment_bytes.filter(|_| self.work == Work::Steady).map(|bytes| SEGMENTS_KEPT * bytes)
    }

    pub(crate) fn deadline(&self, started: Instant) -> Option<Instant> {
        self.millis.map(|millis| started + Duration::from_millis(millis))
    }
}

/// Returns the count, the duration and the rate of `operations` that began at `started` and have just finished.
pub fn rate(operations: u64, started: Instant) -> Figures {
    let (operations, seconds) = (operations as f64, started.elapsed().as_secs_f64());
    [("operations", operations), ("seconds", seconds), ("per_second", operations / seconds)]
        .map(|(name, value)| (name.to_owned(), value))
        .into()
}

/// Returns true if `deadline` has passed. Without a deadline, the clock is not read.
pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
