//! Implements openraft's log storage on top of the journal. Appends return at once, and a single thread syncs them in
//! groups.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mqsilo::{Error, Result};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use tokio::sync::{SetOnce, oneshot, watch};

use super::journal::{Journal, Syncer};
use super::reserve::{RETRY_FULL_AFTER, Reserve};
use crate::error::failed;
use crate::state::lock;
use crate::types::{BATCH_BYTES, Entry, LogId, Types, Vote, decode, encode};

/// How many of the newest entries are cached in memory. An entry that is larger than a batch is not cached.
const NEWEST_ENTRIES: u64 = 16;
/// The smallest limit for a segment of the Raft log, which applies while the disk is full.
const MIN_SEGMENT_BYTES: u64 = 256 << 10;

/// A callback that is invoked with the result of a sync, once everything written before it was registered is durable.
type Waiter = Box<dyn FnOnce(io::Result<()>) + Send>;

/// The duration of the slowest recent sync, and when the last sync ended. It fades with each sync and with time.
#[derive(Default)]
struct SyncTime(Option<(Duration, Instant)>);

impl SyncTime {
    const HALVED_EVERY_SECONDS: u64 = 10;

    fn get(&self) -> Duration {
        let halvings = |at: Instant| (at.elapsed().as_secs() / Self::HALVED_EVERY_SECONDS).min(31);
        self.0.map_or(Duration::ZERO, |(time, at)| time / (1 << halvings(at)))
    }

    fn note(&mut self, time: Duration) {
        self.0 = Some((time.max(self.get() * 3 / 4), Instant::now()));
    }
}

#[derive(Clone)]
pub(crate) struct RaftLog {
    journal: Arc<Mutex<Journal>>,
    /// A cache of the newest entries and their encoded sizes, since they are about to be replicated and applied. To
    /// hold both locks, lock `journal` first.
    newest: Arc<Mutex<VecDeque<(Entry, usize)>>>,
    waiters: mpsc::Sender<Waiter>,
    sync_time: Arc<Mutex<SyncTime>>,
    /// True while a vote is being saved.
    pub(crate) is_voting: watch::Sender<bool>,
    reserve: Arc<Reserve>,
    ended: Arc<SetOnce<Error>>,
}

impl RaftLog {
    /// Wraps `journal` and starts the thread that syncs it. The thread exits when the last clone of the `RaftLog` is
    /// dropped.
    pub(super) fn start(
        journal: Journal,
        reserve: Arc<Reserve>,
        ended: Arc<SetOnce<Error>>,
    ) -> Result<(Self, JoinHandle<()>)> {
        let (waiters, waiting) = mpsc::channel();
        let syncer = journal.syncer();
        let (journal, newest, sync_time, is_voting) =
            (Arc::new(journal.into()), Arc::default(), Arc::default(), Default::default());
        let log = Self { journal, newest, waiters, sync_time, is_voting, reserve, ended };
        let sync_time = log.sync_time.clone();
        let builder = thread::Builder::new().name("mqsilo-raft-sync".to_owned());
        Ok((log, builder.spawn(move || sync_for(&waiting, &syncer, &sync_time)).map_err(failed)?))
    }

    /// Returns how long the slowest of the recent syncs has taken.
    pub(crate) fn sync_time(&self) -> Duration {
        lock(&self.sync_time).get()
    }

    /// Returns the stored size in bytes of the entries in `indexes`. Entries that are not in the log count as zero.
    pub(crate) fn bytes_of(&self, indexes: Range<u64>) -> u64 {
        let journal = self.journal();
        journal.bytes_before(indexes.end).saturating_sub(journal.bytes_before(indexes.start))
    }

    pub(crate) fn indexes(&self) -> Range<u64> {
        self.journal().indexes()
    }

    /// Reads the entry at `index` from its file and validates it. Returns its id, or `None` if the log lacks the entry.
    pub(crate) fn id_at(&self, index: u64) -> Result<Option<LogId>> {
        let journal = self.journal();
        // An encoded entry starts with its id.
        journal.indexes().contains(&index).then(|| decode(journal.entry(index)?.body())).transpose()
    }

    pub(crate) fn limit_segments(&self, bytes: u64) {
        self.journal().limit_segments(bytes.max(MIN_SEGMENT_BYTES));
    }

    /// [Restates](Journal::restate) the vote and the end of the log. The next sync makes that durable.
    pub(crate) fn restate(&self) -> Result<()> {
        self.journal().restate()
    }

    /// Waits until everything that has been written is durable.
    pub(crate) async fn sync(&self) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.after_sync(Box::new(|outcome| drop(done.send(outcome))))?;
        synced.await.map_err(io::Error::other)?
    }

    /// Returns the index of the first entry that starts within the last `bytes` bytes of the log.
    pub(crate) fn first_within(&self, bytes: u64) -> u64 {
        self.journal().first_within(bytes)
    }

    fn journal(&self) -> MutexGuard<'_, Journal> {
        lock(&self.journal)
    }

    fn newest(&self) -> MutexGuard<'_, VecDeque<(Entry, usize)>> {
        lock(&self.newest)
    }

    /// Reads the entries in `wanted` that the log holds. Stops after the entry that brings the total size to
    /// `max_bytes` or more.
    fn read(&self, wanted: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let journal = self.journal();
        let held = journal.indexes();
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for index in wanted.start.max(held.start)..wanted.end.min(held.end) {
            let known = self.newest().iter().rfind(|(entry, _)| entry.log_id.index == index).cloned();
            let stored = || journal.entry(index).and_then(|unit| Ok((decode(unit.body())?, unit.body().len())));
            let (entry, len) = known.map_or_else(stored, Ok).map_err(|cause| fail(&self.ended, cause))?;
            entries.push(entry);
            bytes += len;
            if bytes >= max_bytes {
                break;
            }
        }
        Ok(entries)
    }

    fn after_sync(&self, waiter: Waiter) -> io::Result<()> {
        self.waiters.send(waiter).map_err(|_| io::Error::other("the thread that syncs the Raft log has ended"))
    }

    /// Writes to the journal, and waits for room if the disk is full.
    async fn write<T>(&self, write: impl Fn(&mut Journal) -> Result<T>) -> io::Result<T> {
        loop {
            let outcome = write(&mut self.journal());
            match outcome {
                Err(cause) if self.reserve.should_retry(&cause) => self.limit_segments(0),
                outcome => return outcome.map_err(|cause| fail(&self.ended, cause)),
            }
            if !self.reserve.release() {
                tokio::time::sleep(RETRY_FULL_AFTER).await;
            }
        }
    }
}

/// Stops the node because of `cause`, and returns the error for Raft. Raft would not preserve the error's kind, which
/// decides whether the node can heal.
pub(super) fn fail(ended: &SetOnce<Error>, cause: Error) -> io::Error {
    let _ = ended.set(cause.clone());
    io::Error::other(cause)
}

fn sync_for(waiting: &mpsc::Receiver<Waiter>, syncer: &Syncer, sync_time: &Mutex<SyncTime>) {
    for first in waiting {
        let waiters: Vec<_> = [first].into_iter().chain(waiting.try_iter()).collect();
        let (started, outcome) = (Instant::now(), syncer.sync());
        lock(sync_time).note(started.elapsed());
        waiters.into_iter().for_each(|tell| tell(outcome.clone().map_err(io::Error::other)));
    }
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, BATCH_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        self.journal().vote().map(decode).transpose().map_err(io::Error::other)
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.journal().purged().map(decode).transpose().map_err(io::Error::other)?;
        let end = self.journal().indexes().end;
        let last = self.read(end.saturating_sub(1)..end, usize::MAX)?.pop().map(|entry| entry.log_id);
        Ok(LogState { last_purged_log_id, last_log_id: last.or(last_purged_log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.is_voting.send_replace(true);
        self.write(|journal| journal.set_vote(&encode(vote))).await?;
        self.sync().await.map(|()| _ = self.is_voting.send_replace(false))
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        for entry in entries {
            let (index, bytes) = (entry.log_id.index, encode(&entry));
            self.write(|journal| journal.append(index, &bytes)).await?;
            let mut newest = self.newest();
            newest.retain(|(older, _)| older.log_id.index < index && index - older.log_id.index < NEWEST_ENTRIES);
            newest.extend(Some((entry, bytes.len())).filter(|_| bytes.len() <= BATCH_BYTES));
        }
        self.after_sync(Box::new(|outcome| callback.io_completed(outcome)))
    }

    /// Removes the entries after `last`, and waits for a sync. Without the sync, a power cut could bring back the old
    /// entries next to a store that has already applied their replacements.
    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.write(|journal| journal.truncate_from(last.next_index())).await?;
        self.sync().await
    }

    /// Removes the entries up to `last` from the Raft log. This returns before the removal is synced, because openraft
    /// handles no heartbeats until it has returned. If a power cut undoes the removal, the entries merely stay.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let needed_from = self.write(|journal| journal.purge_to(last.index, &encode(&last))).await?;
        let (log, syncer) = (self.clone(), self.journal().syncer());
        tokio::spawn(async move {
            let free = move || syncer.free_before(needed_from).map_err(io::Error::other);
            let freed = async { log.sync().await.map(|()| tokio::task::spawn_blocking(free))?.await? };
            freed.await.unwrap_or_else(|cause| tracing::warn!(%cause, "the Raft log was not trimmed"));
        });
        Ok(())
    }
}
