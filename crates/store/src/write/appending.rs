//! The state behind the writer's lock, and the step of the write path that encodes units into the log.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use commitlog::{Appender, Cut};
use smallvec::SmallVec;
use unit_codec::{Placement, Prepared, Route, Span};

use crate::ages::StoreTime;
use crate::catalog::dispatch::Dispatcher;
use crate::catalog::queue_map::SlotId;
use crate::change::{Receipt, Receipts, Write, WriteKind};
use crate::clock::{is_ahead, next_timestamp};
use crate::compat::delay_levels::DelayLevels;
use crate::sync::{Signal, Waiters};
use crate::{Error, ErrorKind, PhysicalOffset, QueueOffset, Result, Timestamp};

/// A validated message on its way into the log.
#[derive(Clone)]
pub(crate) struct NewUnit<'m> {
    prepared: Prepared<'m>,
    route: Route<'m>,
    key_hashes: SmallVec<[u32; 4]>,
    /// True for a unit that the store writes for its own use, such as a record of consumer groups' positions. Such a
    /// unit is given a timestamp no later than the newest one already in the store.
    is_bookkeeping: bool,
    /// The unit's queue, and its offsets and timestamp. [`Appending::append`] assigns them.
    slot: SlotId,
    placement: Placement,
}

/// The units of one write: a slice, or an array of one unit. The write path is generic over this trait so that, for a
/// single append, the compiler knows the length and removes the loops.
pub(crate) trait Units<'m>: AsMut<[NewUnit<'m>]> {}

impl<'m> Units<'m> for [NewUnit<'m>] {}
impl<'m> Units<'m> for [NewUnit<'m>; 1] {}

impl<'m> NewUnit<'m> {
    #[inline(always)]
    pub(crate) fn new(prepared: Prepared<'m>, write: &Write<'_>) -> Self {
        // Seals are extra properties that show that mqsilo, and not RocketMQ, wrote a unit. A write in a cluster omits
        // them, because all nodes must store the same bytes even if they run different mqsilo releases. Such units are
        // still recognizable as mqsilo's, because each has a property with the log range of the write that it is part
        // of.
        let prepared = if write.replication.is_some() { prepared.without_seals() } else { prepared };
        let (route, slot) = (prepared.route(), SlotId::default());
        let placement = Placement::new(PhysicalOffset::ZERO, QueueOffset::ZERO, Timestamp::default());
        let mut key_hashes = SmallVec::new();
        route.key_hashes().for_each(|hash| key_hashes.push(hash));
        Self { prepared, route, key_hashes, is_bookkeeping: false, slot, placement }
    }

    /// Returns the receipt of a unit that has been appended.
    #[inline(always)]
    pub(super) fn receipt(&self) -> Receipt {
        Receipt::new(&self.prepared, self.route.queue_id(), self.placement)
    }

    #[inline(always)]
    pub(super) fn receipts(units: &[Self]) -> Receipts {
        match units {
            [unit] => Receipts::from_buf([unit.receipt()]),
            units => Receipts::from_vec(units.iter().map(Self::receipt).collect()),
        }
    }

    #[inline(always)]
    fn size(&self) -> u32 {
        self.prepared.size() as u32
    }

    pub(super) fn into_bookkeeping(self) -> Self {
        Self { is_bookkeeping: true, ..self }
    }

    #[inline(always)]
    pub(crate) fn route(&self) -> &Route<'m> {
        &self.route
    }

    /// Returns the hash of the unit's first index entry, which is that of its dedup id if it has one.
    pub(super) fn first_key_hash(&self) -> Option<u32> {
        self.key_hashes.first().copied()
    }

    /// Returns the store timestamp that the application has set on the message to be used instead of the clock, if any.
    pub(super) fn stored_at(&self) -> Option<Timestamp> {
        self.prepared.stored_at()
    }

    #[inline(always)]
    pub(crate) fn total_size(units: &[Self]) -> usize {
        units.iter().map(|unit| unit.prepared.size()).sum()
    }

    #[inline(always)]
    pub(crate) fn total_keys(units: &[Self]) -> usize {
        units.iter().map(|unit| unit.key_hashes.len()).sum()
    }
}

/// What recovery may keep of a write after a crash. It decides the span that is stored in each unit of the write: the
/// range of the log that must be intact for recovery to keep the unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Atomicity {
    /// A write of one unit. It depends on no other unit, so no range of the log is recorded in it.
    Single,
    /// All units or none.
    Batch,
    /// All units or none, and none if any earlier write is lost.
    Transaction,
    /// Like `Transaction`, for a write in a cluster. Each unit records the range of the log that must be intact for
    /// recovery to keep it. For `Transaction` that range starts where the synced part of the log ends. Here it starts
    /// at offset 0, because the nodes have synced to different offsets but must store the same bytes.
    Replicated,
}

impl Atomicity {
    #[inline(always)]
    pub(super) fn of(write: &Write<'_>, has_repeats: bool) -> Self {
        match write.kind {
            _ if write.replication.is_some() => Self::Replicated,
            WriteKind::Transaction => Self::Transaction,
            _ if write.messages.len() <= 1 => Self::Single,
            // Some messages are left out as duplicates of earlier ones, which may not be durable yet. If a crash loses
            // those, it must drop this write too, or only part of the batch would remain.
            _ if has_repeats => Self::Transaction,
            _ => Self::Batch,
        }
    }
}

/// Which appends the writer accepts.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    All,
    /// Appends to this topic wait until it has been deleted.
    AllExceptTopic(Box<str>),
    /// All appends wait until the files on disk have been brought in line with the store's state in memory. The two can
    /// differ after recovery, after a failed deletion of a topic, and while old segments are pruned on a full disk.
    AfterCleanup,
}

#[derive(Debug)]
pub(crate) struct Appending {
    appender: Appender,
    dispatcher: Dispatcher,
    admission: Admission,
    /// Once the log reaches this offset, appends wait until retention has caught up.
    retention_limit: PhysicalOffset,
    is_closing: bool,
    next_sync_check: u64,
    time: Arc<StoreTime>,
    delays: DelayLevels,
    /// The last reading of the wall clock, and the millisecond during which it is valid. Thousands of appends share one
    /// reading, and comparing a `SystemTime` is cheaper than converting it.
    now: Timestamp,
    millisecond: Range<SystemTime>,
}

impl Appending {
    pub(crate) fn new(
        appender: Appender,
        mut dispatcher: Dispatcher,
        time: Arc<StoreTime>,
        delays: DelayLevels,
    ) -> Self {
        dispatcher.begin_appending();
        Self {
            appender,
            dispatcher,
            admission: Admission::AfterCleanup,
            retention_limit: PhysicalOffset::new(u64::MAX),
            is_closing: false,
            next_sync_check: 0,
            time,
            delays,
            now: Timestamp::default(),
            millisecond: UNIX_EPOCH..UNIX_EPOCH,
        }
    }

    /// Stores the units next to one another, and gives each its offsets and timestamp. Every step that can fail comes
    /// before the first byte is written, so a failure leaves no trace.
    #[inline(always)]
    pub(super) fn append<'m>(
        &mut self,
        units: &mut (impl Units<'m> + ?Sized),
        atomicity: Atomicity,
        now: Timestamp,
    ) -> Result<()> {
        if units.as_mut().is_empty() {
            return Ok(());
        }
        self.reserve(units.as_mut(), now)?;
        self.encode(units, atomicity, now)?;
        self.add_entries(units.as_mut())
    }

    /// Assigns each unit its queue offset, and makes room for its entries in the queue's buffer and in the index.
    #[inline(always)]
    fn reserve(&mut self, units: &mut [NewUnit<'_>], now: Timestamp) -> Result<()> {
        self.dispatcher.begin_write();
        for unit in &mut *units {
            if unit.prepared.stored_at().is_some_and(|given| is_ahead(given.as_millis(), now.as_millis())) {
                self.time.note_future_date();
            }
            let (slot, queue_offset) = self.dispatcher.reserve_entry(&unit.route)?;
            (unit.slot, unit.placement) = (slot, Placement::new(PhysicalOffset::ZERO, queue_offset, now));
        }
        self.dispatcher.reserve_keys(NewUnit::total_keys(units))
    }

    /// Starts loading the index slot of each unit's first key, which is seldom in the processor's cache. The dedup id
    /// is the first key, if there is one.
    #[inline(always)]
    pub(super) fn prefetch_index_slots(&self, units: &[NewUnit<'_>]) {
        for hash in units.iter().filter_map(NewUnit::first_key_hash) {
            self.dispatcher.index().prefetch(hash);
        }
    }

    #[inline(always)]
    fn encode<'m>(
        &mut self,
        units: &mut (impl Units<'m> + ?Sized),
        atomicity: Atomicity,
        now: Timestamp,
    ) -> Result<()> {
        let size = NewUnit::total_size(units.as_mut());
        let mut latest = self.dispatcher.latest();
        let durable_end = (atomicity == Atomicity::Transaction).then(|| self.appender.log().durable_end());
        self.appender.append_with(size, |start, space| {
            let units = units.as_mut();
            let end = PhysicalOffset::new(start.get() + size as u64);
            let span = match atomicity {
                Atomicity::Single => None,
                Atomicity::Batch => Some(Span { from: start, start, end }),
                Atomicity::Transaction => {
                    durable_end.map(|durable| Span::of_transaction(durable, start, end, units.len()))
                }
                Atomicity::Replicated => Some(Span { from: PhysicalOffset::ZERO, start, end }),
            };
            let mut at = 0;
            for NewUnit { prepared, is_bookkeeping, placement, .. } in units {
                let by_clock = next_timestamp(now, latest);
                let time =
                    prepared.stored_at().unwrap_or(if *is_bookkeeping { by_clock.min(latest) } else { by_clock });
                latest = if prepared.stored_at().is_some() { latest.max(time) } else { time };
                *placement =
                    Placement::new(PhysicalOffset::new(start.get() + at as u64), placement.queue_offset(), time);
                let out = &mut space[at..at + prepared.size()];
                match span {
                    None => prepared.write(out, *placement),
                    Some(span) => prepared.write_member(out, *placement, span),
                }
                at += prepared.size();
            }
        })?;
        Ok(())
    }

    /// Adds the queue and index entries of units that are in the log. A queue's lock is taken only once for consecutive
    /// units of that queue.
    #[inline(always)]
    fn add_entries(&mut self, mut units: &[NewUnit<'_>]) -> Result<()> {
        while let [first, rest @ ..] = units {
            let run;
            (run, units) = units.split_at(1 + rest.iter().take_while(|unit| unit.slot == first.slot).count());
            for unit in run {
                self.dispatcher.note_time(unit.placement, unit.size(), || unit.prepared.stored_at().is_none());
            }
            let queued = run.iter().filter(|unit| unit.route.is_queued());
            let entries = queued.map(|unit| self.delays.entry_of(&unit.route, unit.placement, unit.size()));
            self.dispatcher.target_in(first.slot).add_entries(entries);
            for unit in run {
                self.dispatcher.add_keys(unit.key_hashes.iter().copied(), unit.placement)?;
            }
        }
        Ok(())
    }

    /// Fails if the units together do not fit in one segment.
    #[inline(always)]
    pub(super) fn check_size(&self, units: &[NewUnit<'_>]) -> Result<()> {
        let (size, limit) = (NewUnit::total_size(units), self.appender.max_append_bytes());
        if size <= limit {
            return Ok(());
        }
        let segment = self.appender.log().segment_bytes();
        let cause = format!(
            "{size} bytes are over the limit of {limit} for one append, with segments of {segment} bytes, \
             whose size follows from `segment_bytes` or from a small disk budget"
        );
        Err(Error::new(ErrorKind::InvalidInput, cause))
    }

    /// Returns the signals on which readers of these units' queues are waiting, each signal once.
    #[inline(never)]
    pub(super) fn awaited_signals(&mut self, waiters: &Waiters, units: &[NewUnit<'_>]) -> SmallVec<[Arc<Signal>; 2]> {
        let mut awaited = SmallVec::<[Arc<Signal>; 2]>::new();
        for run in units.chunk_by(|left, right| left.slot == right.slot) {
            let signals = self.dispatcher.arrival_signals(waiters, run[0].slot);
            awaited.extend(signals.iter().filter(|signal| signal.is_awaited()).cloned());
        }
        awaited.sort_unstable_by_key(Arc::as_ptr);
        awaited.dedup_by(|left, right| Arc::ptr_eq(left, right));
        awaited
    }

    /// Returns true once for every `bytes` by which the log grows.
    #[inline(always)]
    pub(super) fn has_written_since_last_check(&mut self, bytes: u64) -> bool {
        let end = self.appender.log().end().get();
        let is_due = end >= self.next_sync_check;
        if is_due {
            self.next_sync_check = end + bytes;
        }
        is_due
    }

    /// Returns the current time for an append. `wall` was read before the lock was taken, so it may be older than the
    /// previous append's time, and serves only to test whether the cached reading is still valid.
    #[inline(always)]
    pub(super) fn now(&mut self, wall: SystemTime) -> Timestamp {
        if !self.millisecond.contains(&wall) {
            self.next_millisecond();
        }
        self.now
    }

    #[cold]
    fn next_millisecond(&mut self) {
        self.now = self.observe_clock();
        let start = self.now.to_system_time();
        self.millisecond = start..start.checked_add(Duration::from_millis(1)).unwrap_or(start);
        if is_ahead(self.dispatcher.latest().as_millis(), self.now.as_millis()) {
            self.dispatcher.step_back(self.now, self.appender.log().end());
        }
    }

    /// Reads the wall clock, and records any step (a jump forwards or backwards) that it has made. The cached reading
    /// is discarded, so that no later append is dated by a reading from before the step.
    pub(crate) fn observe_clock(&mut self) -> Timestamp {
        self.millisecond = UNIX_EPOCH..UNIX_EPOCH;
        self.time.observe(self.appender.log())
    }

    /// Returns true if a write must wait for maintenance: a cleanup of files, a topic's deletion or retention.
    /// `touches` tests whether the write concerns a topic.
    #[inline(always)]
    pub(super) fn must_wait(&self, touches: impl FnOnce(&str) -> bool) -> bool {
        let is_admitted = match &self.admission {
            Admission::All => true,
            Admission::AllExceptTopic(topic) => !touches(topic),
            Admission::AfterCleanup => false,
        };
        !is_admitted || self.has_outrun_retention()
    }

    pub(crate) fn admit(&mut self, admission: Admission) {
        self.admission = admission;
    }

    pub(crate) fn is_cleanup_pending(&self) -> bool {
        self.admission == Admission::AfterCleanup
    }

    /// Refuses all further appends, while the closing store can still checkpoint.
    pub(crate) fn begin_closing(&mut self) {
        self.is_closing = true;
    }

    #[inline(always)]
    pub(super) fn is_closing(&self) -> bool {
        self.is_closing
    }

    #[inline(always)]
    pub(crate) fn has_outrun_retention(&self) -> bool {
        self.appender.log().end() >= self.retention_limit
    }

    /// Lets appends add `bytes` to a log that ended at `end` before they have to wait for retention.
    pub(crate) fn allow_growth(&mut self, end: PhysicalOffset, bytes: u64) {
        let (size, fill) = (self.appender.log().segment_bytes(), self.appender.fill_bytes());
        // Each segment takes only `fill` bytes, and the offsets then jump to the next segment.
        let within = end.get() % size;
        let ahead = within.min(fill).saturating_add(bytes);
        let distance = (ahead / fill).saturating_mul(size).saturating_add(ahead % fill);
        self.retention_limit = (end.get() - within).saturating_add(distance).into();
    }

    /// Copies any bytes that a crash has left after the log's end to the `saved` directory, and zeroes them in the log.
    pub(crate) fn cut_tail(&mut self) -> Result<Cut> {
        Ok(self.appender.cut_tail()?)
    }

    /// Frees the disk space that is preallocated after the log's end in the last segment. Does nothing unless segments
    /// are limited to less than their file size (see [`Appender::seal_early`]).
    pub(crate) fn free_unused_space(&mut self) -> Result<()> {
        Ok(self.appender.free_unused_space()?)
    }

    pub(crate) fn appender(&self) -> &Appender {
        &self.appender
    }

    #[inline(always)]
    pub(crate) fn dispatcher(&self) -> &Dispatcher {
        &self.dispatcher
    }

    pub(crate) fn dispatcher_mut(&mut self) -> &mut Dispatcher {
        &mut self.dispatcher
    }
}
