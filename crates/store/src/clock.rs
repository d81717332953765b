//! The clocks from which a store reads the time, and the timeline that converts timestamps to ages.
//!
//! Timestamps follow the wall clock. Ages are measured in jump-corrected time, which the code calls *elapsed time*:
//! Unix time in milliseconds, with the wall clock's jumps taken out. It follows the steady clock while the store is
//! open and the wall clock while it is closed, and never goes back. Each *step* (jump) of the wall clock begins an
//! *epoch* of the log, whose timestamps differ from jump-corrected time by a fixed *skew*. If the evidence allows two
//! ages, the lower one is used, so a wrong clock can keep a message for longer but cannot drop it early.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::sync::IgnorePoison;
use crate::{PhysicalOffset, Timestamp};

static FIRST_USE: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The wall clock may gain or lose this much against the monotonic clock without that counting as a jump. Leap seconds
/// and the differences between the clocks of a cluster's nodes stay within this limit.
const TOLERANCE_MILLIS: i64 = 2000;
/// The maximum number of epochs (ranges of the log between jumps of the wall clock) that are kept. Beyond it, the two
/// oldest are merged.
const MAX_EPOCHS: usize = 256;

/// The clock of a store. It is the system clock, unless [`Options::clock`](crate::Options::clock) has set a
/// [`ManualClock`].
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<ManualClock>);

impl Clock {
    /// Returns the time on the wall clock. That clock can be wrong, and can jump in either direction.
    pub fn wall(&self) -> Timestamp {
        self.system_time().into()
    }

    /// Returns the time that has passed since a fixed moment in this process. This clock is monotonic and never jumps.
    pub fn steady(&self) -> Duration {
        self.0.as_ref().map_or_else(|| FIRST_USE.elapsed(), |manual| manual.reading().steady)
    }

    /// Returns the wall clock's time as a `SystemTime`. Converting it to a [`Timestamp`] is left to the caller, which
    /// can often skip that work.
    #[inline]
    pub(crate) fn system_time(&self) -> SystemTime {
        match &self.0 {
            None => SystemTime::now(),
            Some(manual) => manual.wall().to_system_time(),
        }
    }

    /// Reads the wall clock and the steady clock at the same moment. Retries if the thread was paused between the two
    /// readings, because the pause would look like a jump of the wall clock.
    pub(crate) fn read(&self) -> Reading {
        const MAX_PAUSE: Duration = Duration::from_millis(100);
        loop {
            let (before, wall, steady) = (self.steady(), self.wall(), self.steady());
            if steady - before <= MAX_PAUSE {
                return Reading { wall, steady };
            }
        }
    }
}

impl From<ManualClock> for Clock {
    fn from(manual: ManualClock) -> Self {
        Self(Some(manual))
    }
}

/// The values of the wall clock and the steady clock at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub(crate) wall: Timestamp,
    steady: Duration,
}

/// A clock that stands still until a test moves it. Its clones share the time.
///
/// A store uses this clock for store timestamps, and for the ages at which retention and dedup ids expire. Timeouts and
/// the scheduling of background work still use real time.
///
/// ```
/// use std::time::Duration;
///
/// use mqsilo::{ManualClock, Message, Options};
///
/// # let dir = tempfile::tempdir()?;
/// let clock = ManualClock::new(std::time::SystemTime::now());
/// let store = Options::new().clock(clock.clone()).open(dir.path())?;
/// let report = Message::new("reports", "all is well").dedup_id("weekly");
/// store.append(report.clone())?;
/// clock.advance(Duration::from_secs(7 * 24 * 3600));
/// assert!(!store.append(report)?.is_duplicate());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Mutex<Reading>>);

impl ManualClock {
    /// Creates a clock that shows `wall`. The default clock shows the start of 1970.
    pub fn new(wall: impl Into<Timestamp>) -> Self {
        Self(Arc::new(Mutex::new(Reading { wall: wall.into(), steady: Duration::ZERO })))
    }

    /// Returns the time on the wall clock.
    pub fn wall(&self) -> Timestamp {
        self.reading().wall
    }

    /// Advances both the wall clock and the steady clock by `time`, rounded up to whole milliseconds.
    pub fn advance(&self, time: Duration) {
        let millis = i64::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX);
        let mut reading = self.reading();
        reading.wall = Timestamp::from_millis(reading.wall.as_millis().saturating_add(millis));
        reading.steady = reading.steady.saturating_add(Duration::from_millis(millis.cast_unsigned()));
    }

    /// Sets the wall clock without advancing the steady clock, as an operator or a time server does.
    pub fn set_wall(&self, wall: impl Into<Timestamp>) {
        self.reading().wall = wall.into();
    }

    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().ignore_poison()
    }
}

/// Returns the timestamp for a message that is stored at `now`, when the previous message has the timestamp `latest`.
/// If the clock has been set back slightly, `latest` is repeated until the clock has caught up. This keeps the log in
/// order for searches by time.
#[inline]
pub(crate) fn next_timestamp(now: Timestamp, latest: Timestamp) -> Timestamp {
    #[cold]
    fn after_step_back(now: Timestamp, latest: Timestamp) -> Timestamp {
        if is_ahead(latest.as_millis(), now.as_millis()) { now } else { latest }
    }
    if latest <= now { now } else { after_step_back(now, latest) }
}

/// Returns true if `time` is later than `now` by more than [`TOLERANCE_MILLIS`], which is too much for a normal
/// difference between clocks. Both arguments are in milliseconds.
#[inline]
pub(crate) fn is_ahead(time: i64, now: i64) -> bool {
    time.saturating_sub(now) > TOLERANCE_MILLIS
}

pub(crate) fn millis(time: Duration) -> i64 {
    time.as_millis().try_into().unwrap_or(i64::MAX)
}

/// A range of the log that was written between two jumps of the wall clock. Subtracting `skew` from its timestamps
/// takes the jumps out, so that the ages of messages can be measured. The field names are the JSON keys in the file
/// `mqsilo/clock`, so they are part of the file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Epoch {
    pub(crate) from: PhysicalOffset,
    /// The sum of the wall clock's jumps up to the start of this range of the log, in milliseconds, with forward jumps
    /// counted as positive. Subtracting it from a timestamp in the range corrects that timestamp for the jumps.
    skew: i64,
    /// The time that the wall clock showed just after the jump with which this range of the log begins.
    began: Timestamp,
    /// The offset at which the log ended when the store was opened by the process that later noticed the wall clock's
    /// jump at `from`.
    opened_at: PhysicalOffset,
    /// True if the application gave a message in this range of the log a store timestamp in the future. The log's last
    /// timestamp then cannot be taken for a time that the wall clock really showed.
    has_future_dates: bool,
    /// The latest time at which this range of the log is known to have been the newest one: when it began, or when the
    /// store was last closed. It is in Unix milliseconds, with the wall clock's jumps taken out.
    reached: i64,
}

impl Epoch {
    const FIRST: Self = Self {
        from: PhysicalOffset::ZERO,
        skew: 0,
        began: Timestamp::MIN,
        opened_at: PhysicalOffset::ZERO,
        has_future_dates: false,
        reached: i64::MIN,
    };

    fn elapsed_at(&self, wall: Timestamp) -> i64 {
        wall.as_millis().saturating_sub(self.skew)
    }
}

/// Converts timestamps and readings of the monotonic (steady) clock to Unix milliseconds with the wall clock's jumps
/// taken out, so that the ages of messages can be measured. For that it splits the log at each jump, into ranges called
/// *epochs* that each have their own correction.
#[derive(Clone, Debug)]
pub(crate) struct Timeline {
    /// The ranges of the log between jumps of the wall clock, in log order. The list is never empty.
    epochs: Vec<Epoch>,
    /// The moment at which this process's monotonic clock showed zero, in Unix milliseconds with the wall clock's jumps
    /// taken out.
    origin: i64,
    /// The end of the log when the store was opened.
    opened_at: PhysicalOffset,
    /// The moment at which the store was opened, in Unix milliseconds with the wall clock's jumps taken out.
    opened: i64,
    /// True if the store belongs to a cluster node. Timestamps then come from the leader's clock and not the local one,
    /// so a unit's offset does not tell which of the corrections in `epochs` applies to its timestamp.
    is_dated_elsewhere: bool,
}

impl Timeline {
    /// Creates the timeline for a log that ends at `end`, and estimates how long the store was closed. `epochs` are the
    /// ranges of the log between jumps of the wall clock, as saved on disk. `latest` is the timestamp of the log's last
    /// message, or `None` if no message was written since the last jump.
    pub(crate) fn open(
        mut epochs: Vec<Epoch>,
        end: PhysicalOffset,
        latest: Option<Timestamp>,
        now: Reading,
        is_dated_elsewhere: bool,
    ) -> Self {
        epochs.extend(epochs.is_empty().then_some(Epoch::FIRST));
        // A power cut or a restore can shorten the log, so the offsets saved in `epochs` may lie beyond its end.
        for epoch in &mut epochs {
            (epoch.from, epoch.opened_at) = (epoch.from.min(end), epoch.opened_at.min(end));
        }
        let mut timeline = Self { epochs, origin: 0, opened_at: end, opened: 0, is_dated_elsewhere };
        let last = timeline.last();
        let latest = latest.filter(|_| !last.has_future_dates);
        let reached = latest.map_or(last.reached, |latest| last.elapsed_at(latest).max(last.reached));
        let fits = |epoch: &&Epoch| !is_ahead(reached, epoch.elapsed_at(now.wall));
        // Estimate the current time with the wall clock's jumps taken out. While the store was closed, the clock may
        // have jumped back to how it was set in any earlier epoch (range of the log between two jumps). So correct
        // `now.wall` by each epoch's `skew`, discard results before `reached`, a time known to have passed, and take
        // the lowest: underestimating the downtime only keeps messages for longer. If even the last epoch's result is
        // before `reached`, the clock was set back, and the downtime is taken to be zero.
        let shortest = timeline.epochs.iter().filter(fits).map(|epoch| epoch.elapsed_at(now.wall)).min();
        // Compute the time to resume from if the wall clock is behind the last message. `reached` may be far too high for
        // that, if the message was dated after a jump that was never saved. `stored_at` corrects the ages of the last
        // epoch's messages for such an overestimate, but not those of earlier epochs. So if there are any, resume from
        // the lowest reading of the clock, or from `last.reached`, a time that is recorded as having passed.
        let lowest = timeline.epochs.iter().map(|epoch| epoch.elapsed_at(now.wall)).fold(reached, i64::min);
        let resumed = if timeline.epochs.len() > 1 { lowest.max(last.reached) } else { reached };
        let elapsed = shortest.filter(|_| fits(&&last)).unwrap_or(resumed);
        (timeline.opened, timeline.origin) = (elapsed, elapsed.saturating_sub(millis(now.steady)));
        timeline.observe(now, PhysicalOffset::ZERO..end);
        timeline
    }

    /// Checks whether the wall clock has jumped relative to the monotonic clock. If so, records the jump at `log.end`,
    /// so that the timestamps of messages from that offset on are corrected by its size.
    pub(crate) fn observe(&mut self, now: Reading, log: std::ops::Range<PhysicalOffset>) {
        if !self.has_stepped(now) {
            return;
        }
        let skew = self.skew_at(now);
        self.epochs.push(Epoch {
            from: log.end,
            skew,
            began: now.wall,
            opened_at: self.opened_at,
            has_future_dates: false,
            reached: self.elapsed(now.steady),
        });
        if !self.is_dated_elsewhere {
            self.epochs.drain(..self.epochs.partition_point(|epoch| epoch.from < log.start).saturating_sub(1));
        }
        if self.epochs.len() > MAX_EPOCHS {
            let oldest = self.epochs.remove(0);
            let next = &mut self.epochs[0];
            *next = Epoch { from: oldest.from, skew: oldest.skew.min(next.skew), ..*next };
        }
    }

    pub(crate) fn has_stepped(&self, now: Reading) -> bool {
        self.skew_at(now).abs_diff(self.last().skew) > TOLERANCE_MILLIS.cast_unsigned()
    }

    pub(crate) fn has_future_dates(&self) -> bool {
        self.last().has_future_dates
    }

    pub(crate) fn note_future_date(&mut self) {
        if let Some(last) = self.epochs.last_mut() {
            last.has_future_dates = true;
        }
    }

    pub(crate) fn note_reached(&mut self, steady: Duration) {
        let reached = self.elapsed(steady);
        if let Some(last) = self.epochs.last_mut() {
            last.reached = reached;
        }
    }

    /// Returns the ranges of the log between jumps of the wall clock, for saving to disk. The list is empty if the
    /// clock has never jumped and no message has been given a store timestamp in the future.
    pub(crate) fn epochs(&self) -> &[Epoch] {
        if self.epochs == [Epoch::FIRST] { &[] } else { &self.epochs }
    }

    /// Converts a reading of this process's monotonic clock to Unix milliseconds with the wall clock's jumps taken out.
    /// Unlike the reading, the result can be compared across restarts.
    pub(crate) fn elapsed(&self, steady: Duration) -> i64 {
        self.origin.saturating_add(millis(steady))
    }

    /// Returns a time by which the unit at `offset` certainly existed, in Unix milliseconds with the wall clock's jumps
    /// taken out. That is the first jump after the unit was appended or the moment when this process opened the store,
    /// whichever came first after the append. Returns `None` if neither has happened since the append.
    pub(crate) fn seen_at(&self, offset: PhysicalOffset) -> Option<i64> {
        let next_epoch =
            self.epochs.iter().find(|epoch| offset < epoch.from).map(|epoch| epoch.elapsed_at(epoch.began));
        next_epoch.into_iter().chain((offset < self.opened_at).then_some(self.opened)).min()
    }

    /// Returns when the unit at `offset` was stored: its `timestamp` in Unix milliseconds, with the wall clock's jumps
    /// taken out. If several corrections could apply, returns the latest result, so that the unit never seems too old.
    /// `seen_at` is a time, corrected in the same way, by which the unit certainly existed.
    pub(crate) fn stored_at(&self, offset: PhysicalOffset, timestamp: Timestamp, seen_at: i64) -> i64 {
        let own = self.epoch_of(offset).elapsed_at(timestamp);
        if self.is_dated_elsewhere {
            let readings = self.epochs.iter().map(|epoch| epoch.elapsed_at(timestamp));
            return readings.filter(|&time| !is_ahead(time, seen_at)).max().unwrap_or(own);
        }
        // If the wall clock jumped back, it may have been wrongly ahead when the store was opened. The store then
        // overestimated how long it had been closed, and units from before that opening seem too old. So also correct
        // such a unit's timestamp as if it had been written after the jump, and take the later result. This applies
        // only if the timestamp is not later than what the clock showed just after the jump.
        let corrections = self.epochs.iter().filter(|epoch| offset < epoch.opened_at && timestamp <= epoch.began);
        corrections.map(|epoch| epoch.elapsed_at(timestamp).min(seen_at)).fold(own, i64::max)
    }

    /// Returns a lower bound for the timestamps in the headers of all units that were stored at `since` or later.
    /// `since` is in Unix milliseconds with the wall clock's jumps taken out, whereas the timestamps include the jumps.
    pub(crate) fn earliest_timestamp(&self, since: i64) -> Timestamp {
        let has_ended = |pair: &&[Epoch]| is_ahead(since, pair[1].elapsed_at(pair[1].began));
        let ended = if self.is_dated_elsewhere { 0 } else { self.epochs.windows(2).take_while(has_ended).count() };
        let skew = self.epochs[ended..].iter().map(|epoch| epoch.skew).min().unwrap_or_default();
        Timestamp::from_millis(since.saturating_add(skew))
    }

    /// Returns true if the wall clock did not jump between the writes at these offsets, so that their timestamps can be
    /// compared directly.
    pub(crate) fn are_in_one_epoch(&self, first: PhysicalOffset, second: PhysicalOffset) -> bool {
        self.epoch_of(first) == self.epoch_of(second)
    }

    fn skew_at(&self, now: Reading) -> i64 {
        now.wall.as_millis().saturating_sub(self.elapsed(now.steady))
    }

    fn epoch_of(&self, offset: PhysicalOffset) -> Epoch {
        self.epochs[self.epochs.partition_point(|epoch| epoch.from <= offset).saturating_sub(1)]
    }

    fn last(&self) -> Epoch {
        self.epochs[self.epochs.len() - 1]
    }
}
