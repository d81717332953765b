//! The `measure` program, which benchmarks mqsilo through its public API. See `measure --help`.

mod consumers;
mod hot_key;
mod varied;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mqsilo::{Message, Options, PhysicalOffset, Retention, Store, WhenFull};
use mqsilo_benches::{Draft, Figures, Request, Subject, TAG, TOPIC, Transfer, Work, Workload, rate};
use mqsilo_workqueue::WorkQueue;

/// How many messages of a trickle share a checkpoint. A store checkpoints every five seconds, and a trickle simulates
/// one message a second.
const TRICKLED_PER_CHECKPOINT: u64 = 5;

fn main() -> Result<()> {
    mqsilo_benches::run::<Mqsilo>(std::env::args_os().collect())
}

struct Mqsilo {
    store: Arc<Store>,
    /// The work queue, which is opened only if the first request measures jobs.
    queue: Option<WorkQueue>,
}

impl Subject for Mqsilo {
    const HAS_KEYS: bool = true;

    fn open(request: &Request) -> Result<Self> {
        let mut options = Options::new();
        if let Some(entries) = request.index_entries {
            options = options.index_entries(entries);
        }
        if let Some(slots) = request.index_slots {
            options = options.index_slots(slots);
        }
        if let Some(bytes) = request.segment_bytes {
            options = options.segment_bytes(bytes);
        }
        match request.limit_bytes.or(request.keep_bytes()) {
            Some(bytes) if request.budget => options = options.disk_budget(bytes, WhenFull::DropOldest),
            Some(bytes) => options = options.retention(Retention::new().keep_bytes(bytes)),
            None => {}
        }
        if request.no_timed_syncs {
            options = options.sync_interval(None);
        }
        let store = Arc::new(options.open(&request.dir)?);
        let has_jobs = matches!(request.work, Work::Jobs | Work::DurableJobs);
        let queue = has_jobs.then(|| WorkQueue::open(&store, TOPIC, "workers")).transpose()?;
        Ok(Self { store, queue })
    }

    fn append(&self, draft: Draft) -> Result<()> {
        self.store.append(draft.message())?;
        Ok(())
    }

    fn append_durable(&self, draft: Draft) -> Result<()> {
        self.store.append_durable(draft.message())?;
        Ok(())
    }

    fn append_batch<'a>(&self, drafts: impl Iterator<Item = Draft<'a>>) -> Result<()> {
        self.store.append_batch(&Vec::from_iter(drafts.map(Draft::message)))?;
        Ok(())
    }

    async fn append_durable_async(&self, draft: Draft<'_>) -> Result<()> {
        self.store.append_durable_async(draft.message()).await?;
        Ok(())
    }

    fn transfer(&self, Transfer { id, account, newest, draft }: Transfer) -> Result<u64> {
        let entry = Message::new(TOPIC, draft.body).queue(draft.queue).key(account).tag(TAG).dedup_id(id);
        let transaction = self.store.transaction().if_newest(TOPIC, account, newest.map(PhysicalOffset::new));
        let receipts = transaction.append(entry).append(draft.message()).commit_durable()?;
        ensure!(!receipts[0].is_duplicate(), "{id} is a repeat");
        Ok(receipts[0].physical_offset().get())
    }

    fn run_job(&self, draft: Draft, is_durable: bool) -> Result<usize> {
        let queue = self.queue.as_ref().context("there is no work queue")?;
        let message = draft.message().queue(0);
        if is_durable { self.store.append_durable(message) } else { self.store.append(message) }?;
        let job = queue.take()?.context("the queue is shut down")?;
        if is_durable { job.ack_durable() } else { job.ack() }?;
        Ok(job.body().len())
    }

    fn log_bytes(&self) -> u64 {
        let log = self.store.log_range();
        log.end.get() - log.start.get()
    }

    fn sync(&self) -> Result<()> {
        Ok(self.store.checkpoint()?)
    }

    fn read(&self, queue: u32) -> Result<u64> {
        let (mut reader, mut slot, mut body_bytes) = (self.store.read_queue(TOPIC, queue), None, 0);
        while let Some(message) = reader.next_into(&mut slot) {
            body_bytes += message?.body().len() as u64;
        }
        Ok(body_bytes)
    }

    fn scan(&self) -> Result<u64> {
        let (mut scan, mut slot, mut body_bytes) = (self.store.scan(None), None, 0);
        while let Some(message) = scan.next_into(&mut slot) {
            body_bytes += message?.body().len() as u64;
        }
        Ok(body_bytes)
    }

    fn find(&self, key: &str) -> Result<bool> {
        Ok(self.store.find(TOPIC, key).next().transpose()?.is_some())
    }

    fn measure_own(&self, request: &Request) -> Result<Figures> {
        let measure = match request.work {
            Work::HotLoad => hot_key::load,
            Work::HotEarly => hot_key::look_up,
            Work::Trickle => trickle,
            Work::CommitQueues => consumers::commit_queues,
            Work::Follow => consumers::follow,
            Work::Varied | Work::VariedSteady | Work::VariedDurable => varied::append,
            Work::Contended => varied::contended,
            Work::ReadQueues => varied::read_queues,
            Work::ReadTopic => varied::read_topic,
            Work::ReadTagged => varied::read_tagged,
            Work::CommitLater => varied::commit_later,
            Work::Commit => varied::commit,
            Work::Advance => varied::advance,
            other => bail!("{other} is for the harness to measure"),
        };
        measure(&self.store, request)
    }

    fn replayed(&self) -> u64 {
        self.store.recovery().replayed_units
    }

    fn close(self) -> Result<()> {
        drop(self.queue);
        Ok(self.store.shutdown()?)
    }
}

fn trickle(store: &Store, request: &Request) -> Result<Figures> {
    let mut workload = Workload::new(request.body_bytes, request.queues);
    let started = Instant::now();
    for number in 1..=request.messages {
        store.append_durable(workload.draft(number).message())?;
        if number % TRICKLED_PER_CHECKPOINT == 0 {
            store.checkpoint()?;
        }
    }
    Ok(rate(request.messages, started))
}
