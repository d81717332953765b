//! Measures the calls that applications make, on a workload without regular patterns: random keys, and topics,
//! queues and tags in random order.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use mqsilo::{Group, Message, Reader, Store};
use mqsilo_benches::{Figures, Request, VARIED_KEY_BYTES, Work, percentiles, rate, varied_unit_bytes};

const TAGS: [&str; 2] = ["paid", "sent"];
/// How much is appended to a store with a size limit before the timing starts, as a multiple of that limit.
const UNTIMED_TURNOVERS: u64 = 2;
/// The length of the random text from which keys are cut.
const TEXT_BYTES: usize = 1 << 16;

/// Generates messages. A key is a random slice of random text, because formatting one would cost a tenth of an append.
/// Its first bytes are then replaced with a number, which makes it unique.
struct Source {
    random: Rng,
    text: String,
    topics: Vec<String>,
    queues: u32,
    body: Vec<u8>,
    has_dedup_ids: bool,
    next_number: u64,
}

impl Source {
    /// `first_number` must exceed the numbers of all messages that the store already has.
    fn new(request: &Request, first_number: u64) -> Self {
        let mut random = Rng::with_seed(first_number);
        Self {
            text: std::iter::repeat_with(|| random.alphanumeric()).take(TEXT_BYTES).collect(),
            random,
            topics: (0..request.topics).map(topic).collect(),
            queues: request.queues,
            body: vec![b'x'; request.body_bytes],
            has_dedup_ids: request.dedup_ids,
            next_number: first_number,
        }
    }

    #[inline]
    fn next_key(&mut self, key: &mut String) {
        self.next_number += 1;
        key.clear();
        key.push_str(itoa::Buffer::new().format(self.next_number));
        key.push('-');
        key.push_str(&self.text[self.random.usize(..TEXT_BYTES - VARIED_KEY_BYTES)..][..VARIED_KEY_BYTES - key.len()]);
    }

    /// Returns a message with this key. `choice` is a random number that picks its topic, queue and tag.
    #[inline]
    fn message<'a>(&'a self, key: &'a str, choice: u64) -> Message<'a> {
        let pick = |bits: u64, count: usize| ((bits & 0xFF_FFFF) as usize * count) >> 24;
        let message = Message::new(&self.topics[pick(choice, self.topics.len())], &self.body)
            .queue(pick(choice >> 24, self.queues as usize) as u32)
            .tag(TAGS[(choice >> 48) as usize % TAGS.len()]);
        if self.has_dedup_ids { message.dedup_id(key) } else { message.key(key) }
    }

    fn append(&mut self, store: &Store, messages: u64, request: &Request) -> Result<()> {
        let mut keys = vec![String::new(); request.batch as usize];
        let mut random = self.random.fork();
        for _ in 0..messages.div_ceil(request.batch) {
            keys.iter_mut().for_each(|key| self.next_key(key));
            if let [key] = &keys[..] {
                let receipt = store.append(self.message(key, random.u64(..)))?;
                ensure!(!receipt.is_duplicate(), "{key} is taken for a repeat");
            } else {
                store.append_batch(&Vec::from_iter(keys.iter().map(|key| self.message(key, random.u64(..)))))?;
            }
            if request.work == Work::VariedDurable {
                store.sync()?;
            }
        }
        Ok(())
    }
}

fn topic(number: u32) -> String {
    format!("orders-{number}")
}

/// Times appends. For the steady state, the store is first filled to its limit. The figures include `bytes_per_second`,
/// the rate at which the log grows.
pub fn append(store: &Store, request: &Request) -> Result<Figures> {
    let log_end = || store.log_range().end.get();
    let mut source = Source::new(request, log_end());
    if let Some(limit) = request.limit_bytes.filter(|_| request.work == Work::VariedSteady) {
        let unit_bytes = varied_unit_bytes(request.body_bytes) as u64;
        source.append(store, UNTIMED_TURNOVERS * limit / unit_bytes, request)?;
    }
    let (first, started) = (log_end(), Instant::now());
    source.append(store, request.messages, request)?;
    let mut figures = rate(request.messages.next_multiple_of(request.batch), started);
    figures.insert("bytes_per_second".to_owned(), (log_end() - first) as f64 / figures["seconds"]);
    Ok(figures)
}

/// Returns the percentiles of the time that an append takes while all of the request's writers append without a pause.
pub fn contended(store: &Store, request: &Request) -> Result<Figures> {
    let write = |writer: u64| -> Result<Vec<Duration>> {
        let (mut source, mut key) = (Source::new(request, writer * request.messages), String::new());
        let mut latencies = vec![Duration::MAX; request.messages.div_ceil(request.writers) as usize];
        for latency in &mut latencies {
            source.next_key(&mut key);
            let (choice, started) = (source.random.u64(..), Instant::now());
            store.append(source.message(&key, choice))?;
            *latency = started.elapsed();
        }
        Ok(latencies)
    };
    let latencies: Result<Vec<_>> = thread::scope(|scope| {
        let writers = Vec::from_iter((0..request.writers).map(|writer| scope.spawn(move || write(writer))));
        writers.into_iter().map(|writer| writer.join().map_err(|_| anyhow!("a writer panicked"))?).collect()
    });
    Ok(percentiles(latencies?.concat()))
}

/// Times reading the first topic one queue after another.
pub fn read_queues(store: &Store, request: &Request) -> Result<Figures> {
    timed_reading(request, || (0..request.queues).map(|id| count(store.read_queue(&topic(0), id))).sum())
}

/// Times reading the first topic in log order.
pub fn read_topic(store: &Store, request: &Request) -> Result<Figures> {
    timed_reading(request, || count(store.read_topic(&topic(0))))
}

/// Times reading the first topic once for each tag, and counts the messages that pass the filters.
pub fn read_tagged(store: &Store, request: &Request) -> Result<Figures> {
    timed_reading(request, || TAGS.iter().map(|tag| count(store.read_topic(&topic(0)).tags(tag.parse()?))).sum())
}

fn timed_reading(request: &Request, read: impl Fn() -> Result<u64>) -> Result<Figures> {
    let started = Instant::now();
    let read = read()?;
    ensure!(read == request.messages, "{read} messages were read where {} were stored", request.messages);
    Ok(rate(read, started))
}

fn count(mut reader: Reader) -> Result<u64> {
    Ok(reader.try_fold(0, |count, message| message.map(|message| count + u64::from(!message.body().is_empty())))?)
}

/// Times reading the first topic with a `commit_later` after each message.
pub fn commit_later(store: &Store, request: &Request) -> Result<Figures> {
    consume(store, request, |group, reader, _| group.commit_later(reader))
}

/// Times reading the first topic with a durable `commit` after each message.
pub fn commit(store: &Store, request: &Request) -> Result<Figures> {
    consume(store, request, |group, reader, _| group.commit(reader))
}

/// Times reading the first topic with a transaction after each message, which copies it and advances the group.
pub fn advance(store: &Store, request: &Request) -> Result<Figures> {
    consume(store, request, |group, reader, body| {
        store.transaction().append(Message::new("invoices", body)).advance(group, reader).commit().map(drop)
    })
}

/// Has a new group read the request's number of messages, and calls `settle` with the body of each.
fn consume(
    store: &Store,
    request: &Request,
    settle: impl Fn(&Group, &Reader, &[u8]) -> mqsilo::Result<()>,
) -> Result<Figures> {
    let (group, topic) = (store.group("billing")?, topic(0));
    let stored = group.lag(&topic)?;
    let mut reader = group.read_topic(&topic);
    let started = Instant::now();
    for _ in 0..request.messages {
        let Some(message) = reader.next().transpose()? else { break };
        settle(&group, &reader, message.body())?;
    }
    let figures = rate(request.messages, started);
    ensure!(group.lag(&topic)? + request.messages == stored, "the group has not moved past what it has read");
    group.remove()?;
    Ok(figures)
}
