//! What the harness needs of a store.

use anyhow::{Result, bail};

use crate::{Draft, Figures, Request, Transfer, Workload};

/// A store under measurement. It leaves out what it cannot do.
#[allow(clippy::missing_errors_doc, reason = "every method passes on the store's own errors")]
pub trait Subject: Sized + Sync {
    /// Whether it has [`Subject::find`].
    const HAS_KEYS: bool;

    /// Opens or creates the store in the request's directory.
    fn open(request: &Request) -> Result<Self>;

    /// Appends so that the message would survive a kill, or as near to that as the store has.
    fn append(&self, _draft: Draft) -> Result<()> {
        bail!("this store has only durable appends")
    }

    /// Like [`Subject::append`], for several messages in one call.
    fn append_batch<'a>(&self, _drafts: impl Iterator<Item = Draft<'a>>) -> Result<()> {
        bail!("this store has no batches")
    }

    /// Appends so that the message would survive a power cut.
    fn append_durable(&self, _draft: Draft) -> Result<()> {
        bail!("this store has no durable append")
    }

    /// Like [`Subject::append_durable`], without blocking the thread.
    fn append_durable_async(&self, _draft: Draft) -> impl Future<Output = Result<()>> {
        async { bail!("this store has no futures") }
    }

    /// Durably commits, and returns where the account's message lies. A repeat or a conflict is an error.
    fn transfer(&self, _transfer: Transfer) -> Result<u64> {
        bail!("this store has no transactions")
    }

    /// Enqueues a job, then leases any and acknowledges that. Returns the length of its body.
    fn run_job(&self, _draft: Draft, _is_durable: bool) -> Result<usize> {
        bail!("this store has no work queue")
    }

    /// How many bytes its log holds, if it has retention.
    fn log_bytes(&self) -> u64 {
        0
    }

    /// Leaves no work behind that could run into the next measurement.
    fn sync(&self) -> Result<()>;

    /// Fills an empty store, by a bulk load if it has one.
    fn load(&self, request: &Request) -> Result<()> {
        let mut workload = Workload::new(request.body_bytes, request.queues);
        (0..request.messages).try_for_each(|number| self.append(workload.draft(number)))
    }

    /// Decodes and checks every message of a queue, and returns the sum of their bodies' lengths.
    fn read(&self, _queue: u32) -> Result<u64> {
        bail!("this store has no queues")
    }

    /// Checks every message of the log, and returns the sum of their bodies' lengths.
    fn scan(&self) -> Result<u64> {
        bail!("this store has no scan")
    }

    /// Decodes and checks the newest message with the key, and says whether there is one.
    fn find(&self, _key: &str) -> Result<bool> {
        bail!("this store has no keys")
    }

    /// Like [`Subject::find`], for several keys in one call. Returns how many have a message.
    fn find_many<'a>(&self, _keys: impl Iterator<Item = &'a str>) -> Result<usize> {
        bail!("this store looks up one key at a time")
    }

    /// Measures a kind of work that is not compared between stores.
    fn measure_own(&self, request: &Request) -> Result<Figures> {
        bail!("this store is not measured on {}", request.work)
    }

    /// How many messages opening had to recover.
    fn replayed(&self) -> u64 {
        0
    }

    /// Stops the store cleanly.
    fn close(self) -> Result<()> {
        self.sync()
    }
}
