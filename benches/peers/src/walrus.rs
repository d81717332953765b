//! `walrus-rust`: a write-ahead log with a topic for each queue, and no keys. Reading a topic consumes it.

use anyhow::Result;
use mqsilo_benches::{Draft, Request, Subject, TOPIC, Work};
use walrus_rust::{FsyncSchedule, ReadConsistency};

use crate::record;

/// Its docs advise this kind of consistency for throughput.
const CONSISTENCY: ReadConsistency = ReadConsistency::AtLeastOnce { persist_every: 1000 };
/// As often as mqsilo syncs.
const SYNC_MILLIS: u64 = 500;
const READ_BYTES: usize = 1 << 20;

pub struct Walrus {
    log: walrus_rust::Walrus,
    topics: Vec<String>,
}

impl Subject for Walrus {
    const HAS_KEYS: bool = false;

    fn open(request: &Request) -> Result<Self> {
        // SAFETY: it takes these two settings only from the environment, and no other thread runs yet.
        unsafe {
            std::env::set_var("WALRUS_DATA_DIR", &request.dir);
            std::env::set_var("WALRUS_QUIET", "1");
        }
        let schedule = match request.work {
            Work::Durable => FsyncSchedule::SyncEach,
            _ => FsyncSchedule::Milliseconds(SYNC_MILLIS),
        };
        let topics = (0..request.queues).map(|queue| format!("{TOPIC}-{queue}")).collect();
        Ok(Self { log: walrus_rust::Walrus::with_consistency_and_schedule(CONSISTENCY, schedule)?, topics })
    }

    fn append(&self, draft: Draft) -> Result<()> {
        Ok(self.log.append_for_topic(&self.topics[draft.queue as usize], &record::encode(draft))?)
    }

    /// The schedule decides, and a store that is opened for durable appends syncs each.
    fn append_durable(&self, draft: Draft) -> Result<()> {
        self.append(draft)
    }

    /// It has no call that syncs.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// Works only once.
    fn read(&self, queue: u32) -> Result<u64> {
        let mut body_bytes = 0;
        loop {
            // It checks each entry's checksum.
            let entries = self.log.batch_read_for_topic(&self.topics[queue as usize], READ_BYTES, true)?;
            if entries.is_empty() {
                return Ok(body_bytes);
            }
            for entry in entries {
                body_bytes += record::decode(&entry.data)?.body.len() as u64;
            }
        }
    }
}
