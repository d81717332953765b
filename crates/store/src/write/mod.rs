//! The one write path. A single append, a batch and a transaction all take these steps:
//!
//! 1. **Prepare**, without the lock: validate each message, compute its size and hash its keys.
//! 2. **Check**, under the writer's lock: dedup ids, conditions, the moves of groups and the disk budget.
//! 3. **Encode** (`appending.rs`): reserve all that can fail, write the units, and add their queue and index entries.
//! 4. **Publish**: show the new end of the log to readers, release the lock, and wake them.

pub(crate) mod appending;
mod dedup;
mod limits;
pub(crate) mod transaction;

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LockResult, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use smallvec::SmallVec;
use unit_codec::{EncodeError, Encoder, Prepared};

use self::appending::{Appending, Atomicity, NewUnit, Units};
use self::dedup::Repeats;
use crate::catalog::view::{Current, View};
use crate::change::{Condition, Durability, Receipts, Write, WriteKind};
use crate::compat::Refusals;
use crate::dir::Paths;
use crate::groups::advances::record_body;
use crate::groups::file::PositionMap;
use crate::groups::positions::Positions;
use crate::groups::table::PositionTable;
use crate::jobs::is_job_topic;
use crate::sync::{IgnorePoison, Waiters, check_not_failed, fail_after_panic};
use crate::syncer::Syncer;
use crate::units::position_record;
use crate::{Conflict, Error, ErrorKind, Find, Message, Options, QueueOffset, Result, StoredMessage, Timestamp};

const MAX_NAPS: u32 = 16;
/// A nap is a sleep between two tries at the contended writer's lock. It lasts this long times the number of napping
/// threads, so many threads together wake no more often than one would.
const NAP: Duration = Duration::from_micros(100);
/// Each time that the writer has appended this many bytes, it requests a background sync if more than half as many are
/// unsynced. No single sync then has much to flush.
const EAGER_SYNC_BYTES: u64 = 32 << 20;

/// Owns the lock under which all appends are made.
#[derive(Debug)]
pub(crate) struct Writer {
    /// `None` once the store is closed.
    appending: Mutex<Option<Appending>>,
    root: PathBuf,
    napping_threads: AtomicU32,
    encoder: Encoder,
    dedup_window: Duration,
    refusals: Option<Refusals>,
    view: Arc<View>,
    positions: Arc<Positions>,
    waiters: Arc<Waiters>,
    /// `None` if nothing is synced unless the user asks.
    eager_syncer: Option<Arc<Syncer>>,
}

/// The result of one try at a write. Unless it is `Done`, nothing has been stored and the caller tries again.
pub(crate) enum Attempt<Need> {
    Done,
    /// Maintenance must finish first: a topic's deletion, the pruning of a log that is far over its size limit, or file
    /// changes that recovery or a deletion has left unfinished. The caller must take the maintenance lock
    /// (`UpkeepLock`) and complete that work.
    AwaitsUpkeep,
    /// The disk budget must find this much room first.
    AwaitsRoom(Need),
}

/// A write that holds the writer's lock, and the time at which it is stored.
struct LockedWrite<'a, 'm> {
    write: &'a Write<'m>,
    appending: Locked<'a>,
    now: Timestamp,
}

/// A guard of the writer's lock, for a writer that is still open.
pub(crate) struct Locked<'a>(MutexGuard<'a, Option<Appending>>);

impl Deref for Locked<'_> {
    type Target = Appending;

    #[inline(always)]
    fn deref(&self) -> &Appending {
        self.0.as_ref().expect("the writer was open when the lock was taken")
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Appending {
        self.0.as_mut().expect("the writer was open when the lock was taken")
    }
}

impl Writer {
    pub(crate) fn new(
        appending: Appending,
        options: &Options,
        refusals: Option<Refusals>,
        paths: &Paths,
        current: &Current,
        positions: Arc<Positions>,
        syncer: Arc<Syncer>,
    ) -> Self {
        Self {
            appending: Mutex::new(Some(appending)),
            root: paths.root.clone(),
            napping_threads: AtomicU32::new(0),
            encoder: options.encoder.clone(),
            dedup_window: options.dedup_window,
            refusals,
            view: current.view(),
            positions,
            waiters: current.waiters.clone(),
            eager_syncer: options.sync_interval.map(|_| syncer),
        }
    }

    /// Tries to store a write whose messages have been [prepared](Self::prepare) as `units`, and fills in their
    /// `receipts`. `take_room` charges the units to the disk budget, or returns the room that they need.
    ///
    /// This function is always inlined, so for a single append the compiler removes the unused checks.
    #[inline(always)]
    pub(crate) fn try_write<'m, Need>(
        &self,
        write: &Write<'m>,
        units: &mut (impl Units<'m> + ?Sized),
        durability: Durability,
        take_room: impl FnOnce(&Appending, &[NewUnit<'_>]) -> Option<Need>,
        receipts: &mut Receipts,
    ) -> Result<Attempt<Need>> {
        let wall = self.view.time.clock.system_time();

        let mut appending = self.lock_for_append(durability)?;
        if appending.must_wait(|topic| touches_topic(write, topic)) {
            return Ok(Attempt::AwaitsUpkeep);
        }
        appending.prefetch_index_slots(units.as_mut());
        let now = match write.replication {
            Some(replication) => replication.time.unwrap_or(appending.dispatcher().latest()),
            None => appending.now(wall),
        };
        let locked = LockedWrite { write, appending, now };
        let may_add_records = !write.moves.is_empty() || write.replication.is_some();
        if may_add_records || Repeats::are_possible(write) {
            // Check for duplicates before checking the write's preconditions, such as a queue's expected next offset. A
            // transaction that was stored has usually made its own preconditions false, so its retry would fail with a
            // conflict instead of succeeding as a duplicate.
            let repeats = Repeats::find(write, units.as_mut(), &self.view, now, self.dedup_window)?;
            if may_add_records || !repeats.is_empty() {
                return self.amend_and_store(locked, units.as_mut(), &repeats, take_room, receipts);
            }
        }
        check_conditions(write, &self.view)?;
        let attempt = self.store(locked, units, Atomicity::of(write, false), None, take_room)?;
        if let Attempt::Done = attempt {
            *receipts = NewUnit::receipts(units.as_mut());
        }
        Ok(attempt)
    }

    /// Checks the write's conditions and changes of group positions. Then stores its units, [without the
    /// duplicates and with any internal records](Self::amend).
    #[inline(never)]
    fn amend_and_store<Need>(
        &self,
        locked: LockedWrite<'_, '_>,
        units: &mut [NewUnit<'_>],
        repeats: &Repeats,
        take_room: impl FnOnce(&Appending, &[NewUnit<'_>]) -> Option<Need>,
        receipts: &mut Receipts,
    ) -> Result<Attempt<Need>> {
        let write = locked.write;
        if !repeats.is_whole_transaction() {
            check_conditions(write, &self.view)?;
        }
        let (mut moves, mut body) = (None, None);
        if !write.moves.is_empty() {
            let table = self.positions.table();
            let moved = table.check_moves(write, &self.view.catalog, repeats.is_whole_transaction())?;
            body = (!moved.is_empty()).then(|| record_body(&moved)).transpose()?;
            moves = Some((table, moved));
        }
        if repeats.is_empty() && body.is_none() && write.replication.is_none() {
            return self.store_amended(locked, units, repeats, moves, take_room, receipts);
        }
        let record = body.as_deref().map(position_record);
        let mut amended = self.amend(write, units, repeats, record.as_ref())?;
        self.store_amended(locked, &mut amended, repeats, moves, take_room, receipts)
    }

    /// Stores `units`, which are what remains of a write after its duplicate messages, `repeats`, were removed. Fills in
    /// a receipt for every message of the write, including the duplicates.
    fn store_amended<Need>(
        &self,
        locked: LockedWrite<'_, '_>,
        units: &mut [NewUnit<'_>],
        repeats: &Repeats,
        moves: Option<(MutexGuard<'_, PositionTable>, PositionMap)>,
        take_room: impl FnOnce(&Appending, &[NewUnit<'_>]) -> Option<Need>,
        receipts: &mut Receipts,
    ) -> Result<Attempt<Need>> {
        let write = locked.write;
        let attempt = self.store(locked, units, Atomicity::of(write, !repeats.is_empty()), moves, take_room)?;
        if let Attempt::Done = attempt {
            *receipts = repeats.receipts(write.messages.len(), units);
        }
        Ok(attempt)
    }

    /// Appends the units of a write that has passed its checks and makes them visible to readers, if the disk budget
    /// has room. `moves` holds the new consumer group positions and the lock on the table of all positions. That lock
    /// has been held since the new positions were validated, so no group can have committed or been reset since.
    #[inline(always)]
    fn store<'m, Need>(
        &self,
        LockedWrite { write, mut appending, now }: LockedWrite<'_, '_>,
        units: &mut (impl Units<'m> + ?Sized),
        atomicity: Atomicity,
        moves: Option<(MutexGuard<'_, PositionTable>, PositionMap)>,
        take_room: impl FnOnce(&Appending, &[NewUnit<'_>]) -> Option<Need>,
    ) -> Result<Attempt<Need>> {
        appending.check_size(units.as_mut())?;
        if let Some(need) = take_room(&appending, units.as_mut()) {
            return Ok(Attempt::AwaitsRoom(need));
        }
        appending.append(units, atomicity, now)?;
        let end = self.view.log.end();
        if let Some((mut table, moved)) = moves {
            table.apply_moves(write.moves, &moved, end);
            // Publish under the table's lock, so that readers see the messages and the groups' new positions together.
            self.view.catalog.publish(end);
        } else {
            self.view.catalog.publish(end);
        }
        self.announce(appending, units.as_mut());
        Ok(Attempt::Done)
    }

    /// Validates and measures the message with this number in the write.
    #[inline(always)]
    pub(crate) fn prepare<'m>(&self, write: &Write<'m>, number: usize) -> Result<Prepared<'m>> {
        let message = &write.messages[number];
        let prepared = self.encoder.prepare(message).or_else(|cause| self.prepare_copy_of_job(write, message, cause));
        let is_member = Atomicity::of(write, false) != Atomicity::Single;
        let prepared = if is_member { prepared.and_then(Prepared::into_member) } else { prepared };
        let prepared = prepared.map_err(|cause| invalid_message(write, number, cause))?;
        // `refusals` rejects appends that RocketMQ's settings rule out, such as to a compacted topic. It is computed
        // when the store opens, so a cluster's nodes could disagree. Only the node that receives a write checks it, and
        // not the nodes that apply the agreed write.
        if let (Some(refusals), None) = (&self.refusals, write.replication) {
            refusals.check(message.topic())?;
        }
        Ok(prepared)
    }

    /// Prepares a work queue's copy of a job without the limit on bodies, which may have been lowered since the job was
    /// stored. For any other message, returns `cause`, the reason why it was refused.
    #[cold]
    fn prepare_copy_of_job<'m>(
        &self,
        write: &Write<'_>,
        message: &'m Message<'_>,
        cause: EncodeError,
    ) -> std::result::Result<Prepared<'m>, EncodeError> {
        // A cluster's write was checked by the node that received it.
        let may_be_from_queue = write.on_behalf_of.is_some() || write.replication.is_some();
        if !(may_be_from_queue && is_job_topic(message.topic())) {
            return Err(cause);
        }
        self.encoder.clone().max_body_bytes(usize::MAX).prepare(message)
    }

    pub(crate) fn prepare_all<'m>(&self, write: &Write<'m>) -> Result<SmallVec<[NewUnit<'m>; 2]>> {
        let mut units = SmallVec::with_capacity(write.messages.len());
        for number in 0..write.messages.len() {
            units.push(NewUnit::new(self.prepare(write, number)?, write));
        }
        Ok(units)
    }

    /// Returns the units to store for `write`. These are `units` without the duplicates of earlier messages
    /// (`repeats`), followed by up to two internal messages: `record`, which holds the new consumer group positions,
    /// and, on a cluster node, a message that records how far the Raft log has been applied.
    fn amend<'m>(
        &self,
        write: &Write<'m>,
        units: &[NewUnit<'m>],
        repeats: &Repeats,
        record: Option<&'m Message<'m>>,
    ) -> Result<SmallVec<[NewUnit<'m>; 2]>> {
        let is_kept = |&(number, _): &(usize, _)| !repeats.contains(number);
        let mut amended: SmallVec<_> = units.iter().enumerate().filter(is_kept).map(|(_, unit)| unit.clone()).collect();
        if let Some(record) = record {
            let prepared = self.encoder.clone().max_body_bytes(usize::MAX).prepare(record)?;
            amended.push(NewUnit::new(prepared.into_member()?, write).into_bookkeeping());
        }
        if let Some(replication) = write.replication {
            amended.push(NewUnit::new(self.encoder.prepare(&replication.progress)?.into_member()?, write));
        }
        Ok(amended)
    }

    /// Starts a new segment if segments are limited to less than their file size and the last one has reached that
    /// limit. Retention never drops the last segment, so its space could not be freed otherwise. RocketMQ takes a
    /// segment's time from the timestamp of its first unit, so the new segment gets a unit that has no effect: a record
    /// of consumer group positions that lists no group.
    pub(crate) fn seal_overfull_segment(&self) -> Result<()> {
        let mut appending = self.lock()?;
        if appending.appender().is_overfull() && !appending.is_cleanup_pending() {
            let (write, record) = (Write::of(WriteKind::Transaction, &[]), position_record(b"{}"));
            let mut units = self.amend(&write, &[], &Repeats::default(), Some(&record))?;
            let now = appending.now(self.view.time.clock.system_time());
            appending.append(&mut *units, Atomicity::Transaction, now)?;
            self.view.catalog.publish(self.view.log.end());
            self.announce(appending, &units);
        }
        Ok(())
    }

    /// Releases the writer's lock, and then wakes the readers that wait for new messages in the queues to which `units`
    /// were appended.
    #[inline(always)]
    fn announce(&self, mut appending: Locked<'_>, units: &[NewUnit<'_>]) {
        if appending.has_written_since_last_check(EAGER_SYNC_BYTES) {
            self.request_sync_if_lagging();
        }
        if self.waiters.may_await_arrivals() {
            let awaited = appending.awaited_signals(&self.waiters, units);
            drop(appending);
            for signal in awaited {
                signal.notify();
            }
        }
    }

    #[cold]
    fn request_sync_if_lagging(&self) {
        let log = &self.view.log;
        if let Some(syncer) = &self.eager_syncer
            && log.durable_end().get() + EAGER_SYNC_BYTES / 2 < log.end().get()
        {
            syncer.request();
        }
    }

    /// Takes the writer's lock for work other than an append. Appends wait until the guard is dropped.
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        self.unless_closed(self.unless_poisoned(self.appending.lock())?)
    }

    /// Closes the files that only a writer has open. Every later write fails.
    pub(crate) fn close(&self) {
        drop(self.appending.lock().ignore_poison().take());
    }

    #[inline(always)]
    fn lock_for_append(&self, durability: Durability) -> Result<Locked<'_>> {
        check_not_failed(&self.view.log)?;
        let appending = self.unless_closed(self.appending.try_lock().or_else(|_| self.wait_for_lock(durability))?)?;
        if appending.is_closing() { Err(Error::closed(&self.root)) } else { Ok(appending) }
    }

    #[inline(always)]
    fn unless_closed<'a>(&self, guard: MutexGuard<'a, Option<Appending>>) -> Result<Locked<'a>> {
        if guard.is_some() { Ok(Locked(guard)) } else { Err(Error::closed(&self.root)) }
    }

    /// Waits for the writer's lock while another thread holds it. An append that will not wait for a sync sleeps and
    /// retries a few times before it blocks on the mutex. Meanwhile the holder can make further appends with a warm CPU
    /// cache, and has no waiter to wake when it unlocks. An append that will wait for a sync blocks at once, so that it
    /// can share the holder's sync.
    #[cold]
    fn wait_for_lock(&self, durability: Durability) -> Result<MutexGuard<'_, Option<Appending>>> {
        let naps = if durability == Durability::Later { MAX_NAPS } else { 0 };
        for _ in 0..naps {
            std::thread::sleep(NAP * (self.napping_threads.fetch_add(1, Ordering::Relaxed) + 1));
            self.napping_threads.fetch_sub(1, Ordering::Relaxed);
            match self.appending.try_lock() {
                Ok(appending) => return Ok(appending),
                Err(TryLockError::Poisoned(_)) => break,
                Err(TryLockError::WouldBlock) => {}
            }
        }
        self.unless_poisoned(self.appending.lock())
    }

    fn unless_poisoned<T>(&self, guard: LockResult<T>) -> Result<T> {
        guard.map_err(|_| fail_after_panic(&self.view.log, "an append"))
    }
}

fn touches_topic(write: &Write<'_>, topic: &str) -> bool {
    let is_about_topic =
        |(Condition::Newest { topic: own, .. } | Condition::NextOffset { topic: own, .. }): &_| *own == topic;
    write.messages.iter().any(|message| message.topic() == topic)
        || write.conditions.iter().any(is_about_topic)
        || write.moves.iter().any(|wanted| wanted.topic == topic)
}

#[inline(always)]
fn check_conditions(write: &Write<'_>, view: &Arc<View>) -> Result<()> {
    write.conditions.iter().try_for_each(|condition| check_condition(*condition, view))
}

fn check_condition(condition: Condition<'_>, view: &Arc<View>) -> Result<()> {
    let conflict = match condition {
        Condition::Newest { topic, key, expected } => {
            // The index also lists each message under its deduplication id, so `Find` yields messages whose id equals
            // `key` although they do not have that key. Ignore such a message unless it is at the offset `expected`,
            // because the caller may have got that offset from the same kind of lookup.
            let counts = |it: &StoredMessage| Some(it.physical_offset()) == expected || it.keys().any(|own| own == key);
            let newest = Find::new(view.clone(), topic, key).find(|found| found.as_ref().map_or(true, counts));
            let found = newest.transpose()?.map(|it| it.physical_offset());
            (found != expected).then(|| Conflict::Newest { topic: topic.to_owned(), key: key.to_owned(), found })
        }
        Condition::NextOffset { topic, queue_id, expected } => {
            let found = view.catalog.queue(topic, queue_id).map_or(QueueOffset::ZERO, |queue| queue.max_offset());
            (found != expected).then(|| Conflict::NextOffset { topic: topic.to_owned(), queue_id, found })
        }
    };
    conflict.map_or(Ok(()), |conflict| Err(Error::of_conflict(conflict)))
}

#[cold]
fn invalid_message(write: &Write<'_>, number: usize, cause: EncodeError) -> Error {
    let whole = match (write.kind, write.replication) {
        (WriteKind::Single, _) => return cause.into(),
        (WriteKind::Batch, None) => "batch",
        _ => "transaction",
    };
    Error::new(ErrorKind::InvalidInput, format!("message {number} of the {whole}: {cause}")).with_source(cause)
}
