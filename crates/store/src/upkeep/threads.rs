//! The background threads of a store. Each kind of work has its own thread, so that a slow sync delays nothing else.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, select};

use super::{Upkeep, UpkeepLock};
use crate::catalog::dispatch::Chore;
use crate::catalog::view::Current;
use crate::groups::positions::Positions;
use crate::syncer::Syncer;
use crate::write::Writer;
use crate::{Error, ErrorKind, Options, Result, sync};

const UPKEEP_TICK: Duration = Duration::from_millis(250);
/// After a log with the limit `keep_bytes` has rolled to a new segment, the upkeep thread looks for the next roll at this
/// interval, for `ROLL_POLLS_LAST`. At the usual tick, a fast writer would reach the limit first, and have to wait.
const ROLL_POLL: Duration = Duration::from_millis(5);
const ROLL_POLLS_LAST: Duration = Duration::from_millis(500);
/// How often retention is applied. It is also applied after the log has rolled to a new segment.
const PRUNE_INTERVAL: Duration = Duration::from_secs(1);
/// A checkpoint is due once recovery would have to replay this many bytes, or two segments if that is less. With less
/// to replay, it is due after `CHECKPOINT_INTERVAL`.
const CHECKPOINT_BYTES: u64 = 16 << 20;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// The pause after a checkpoint is at least this many times the checkpoint's duration. This limits the load on the disk
/// when there are many queues and checkpoints are slow.
const CHECKPOINT_REST: u32 = 4;
/// Changes to consumer group positions are saved in a journal, which a RocketMQ broker cannot read. The journal is
/// merged into the broker's `consumerOffset.json` at this interval, or after `BROKER_POSITIONS_REST` times the duration
/// of the last merge if that is longer.
const BROKER_POSITIONS_INTERVAL: Duration = Duration::from_secs(5);
const BROKER_POSITIONS_REST: u32 = 100;

/// The background threads of one store. Dropping this value stops and joins them.
#[derive(Debug)]
pub(crate) struct Threads {
    current: Arc<Current>,
    /// Nothing is ever sent on this channel. Dropping the sender disconnects it, which tells the threads to stop.
    stop: Option<Sender<()>>,
    stopped: Receiver<()>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub(crate) fn new(current: Arc<Current>) -> Self {
        let (stop, stopped) = crossbeam_channel::bounded(0);
        Self { current, stop: Some(stop), stopped, handles: Vec::new() }
    }

    /// Starts a thread that calls `run` with a channel that disconnects when the thread must stop. A panic in `run` is
    /// recorded in memory as the store's fatal error, so that all writes fail until the store is reopened.
    pub(crate) fn spawn(&mut self, name: &'static str, run: impl FnOnce(Receiver<()>) + Send + 'static) -> Result<()> {
        let stopped = self.stopped.clone();
        let current = self.current.clone();
        let spawned = thread::Builder::new().name(format!("mqsilo-{name}")).spawn(move || {
            if catch_unwind(AssertUnwindSafe(|| run(stopped))).is_err() {
                sync::fail_after_panic(&current.view().log, format_args!("the thread mqsilo-{name}"));
            }
        });
        self.handles.push(spawned.map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}"))
                .with_io_kind(Some(cause.kind()))
                .with_source(cause)
        })?);
        Ok(())
    }

    pub(crate) fn start_syncing(&mut self, syncer: Arc<Syncer>, interval: Option<Duration>) -> Result<()> {
        let requests = syncer.delegate_syncs();
        let current = self.current.clone();
        // An interval of 0 would keep a core busy while there is nothing to sync.
        let interval = interval.unwrap_or(Duration::MAX).clamp(Duration::from_millis(1), Duration::from_secs(1 << 30));
        self.spawn("sync", move |stopped| {
            loop {
                select! {
                    recv(stopped) -> _ => return,
                    recv(requests) -> _ => {}
                    default(interval) => {}
                }
                // If the sync call itself fails, the log keeps that as a fatal error, which the next append, sync or
                // close reports. Only a failure that is not fatal, such as failing to open the file, is logged here.
                if let Err(cause) = syncer.sync()
                    && !current.view().log.has_failed()
                {
                    tracing::warn!(%cause, "could not open the file to sync it; retrying is safe");
                }
            }
        })
    }

    /// Starts the thread that takes two slow tasks off the appending thread: writing buffered queue entries to their
    /// files, and faulting in the pages of the index file before they are needed.
    pub(crate) fn start_chores(&mut self, writer: &Writer) -> Result<()> {
        let inbox = writer.lock()?.dispatcher_mut().delegate_chores();
        let index = self.current.view().index.clone();
        self.spawn("chores", move |stopped| {
            segment::never_preempt();
            loop {
                select! {
                    recv(stopped) -> _ => return,
                    recv(inbox) -> chore => match chore {
                        // On failure the entries stay buffered. An append that finds too many buffered entries reports
                        // the error.
                        Ok(Chore::WriteOut(queue)) => drop(queue.write_out()),
                        Ok(Chore::PrefaultIndex) => index.prefault(),
                        Err(_) => return,
                    }
                }
            }
        })
    }

    /// Starts the thread that saves positions, prunes and checkpoints. It also calls `on_tick` four times a second.
    pub(crate) fn start_upkeep(
        &mut self,
        upkeep: Arc<UpkeepLock>,
        positions: Arc<Positions>,
        options: Options,
        on_tick: impl Fn(&mut Upkeep) + Send + 'static,
    ) -> Result<()> {
        let log = self.current.view().log.clone();
        let index = self.current.view().index.clone();
        upkeep.lock()?.drops.allow_deferring();
        self.spawn("upkeep", move |stopped| {
            segment::never_preempt();
            let mut checkpointed = Instant::now();
            let mut pruned = Instant::now();
            let mut ticked = Instant::now();
            let mut save_for_broker_at = Instant::now() + BROKER_POSITIONS_INTERVAL;
            let mut rest = Duration::ZERO;
            let mut segment = 0;
            let mut polls_until = Instant::now();
            loop {
                let pause = if Instant::now() < polls_until { ROLL_POLL } else { UPKEEP_TICK };
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) || log.has_failed() {
                    return;
                }
                let newest = log.end().get() / log.segment_bytes();
                let has_rolled = std::mem::replace(&mut segment, newest) != newest;
                let is_tick = ticked.elapsed() >= UPKEEP_TICK;
                if has_rolled && options.retention.keep_bytes.is_some() {
                    polls_until = Instant::now() + ROLL_POLLS_LAST;
                }
                if is_tick {
                    ticked = Instant::now();
                    report("saving the groups' positions", positions.save_periodically());
                    let now = Instant::now();
                    if now >= save_for_broker_at {
                        report("saving the groups' positions", positions.save_for_broker());
                        save_for_broker_at = now + BROKER_POSITIONS_INTERVAL.max(now.elapsed() * BROKER_POSITIONS_REST);
                    }
                    report("building an index file's filter", add_filters(&index));
                } else if !has_rolled {
                    continue;
                }
                let Ok(mut upkeep) = upkeep.lock() else { return };
                report("reading the clock", upkeep.observe_clock());
                if options.retention.drops_anything() && (has_rolled || pruned.elapsed() >= PRUNE_INTERVAL) {
                    report("retention", upkeep.apply_retention());
                    pruned = Instant::now();
                }
                if !is_tick {
                    continue;
                }
                on_tick(&mut upkeep);
                let (lag, waited) = (upkeep.checkpoint_lag(), checkpointed.elapsed());
                let lags_far = lag >= CHECKPOINT_BYTES.min(2 * log.segment_bytes());
                let is_overdue = waited >= CHECKPOINT_INTERVAL;
                // The checkpoint that records a drop of segments makes a second one unnecessary.
                let checkpoint =
                    if upkeep.drops.has_finished_since(checkpointed) || (upkeep.drops.is_unrecorded() && is_overdue) {
                        Upkeep::record_drops
                    } else if options.sync_interval.is_some() && lag > 0 && (lags_far || is_overdue) {
                        Upkeep::checkpoint
                    } else {
                        continue;
                    };
                if waited >= rest {
                    let started = Instant::now();
                    report("a checkpoint", checkpoint(&mut upkeep));
                    checkpointed = Instant::now();
                    rest = started.elapsed() * CHECKPOINT_REST;
                }
            }
        })
    }

    pub(crate) fn stop(&mut self) {
        self.stop = None;
        self.handles.drain(..).for_each(|handle| drop(handle.join()));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Builds the missing filters of full index files. A filter lets a key lookup skip a file that lacks the key. Stops
/// after [`UPKEEP_TICK`], so that checkpoints are not starved.
fn add_filters(index: &indexfile::Index) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < UPKEEP_TICK && index.add_filter()? {}
    Ok(())
}

fn report(work: &str, outcome: Result<()>) {
    outcome.unwrap_or_else(|cause| tracing::warn!(%cause, "{work} failed"));
}
