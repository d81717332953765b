//! A work queue's options, and helpers for its clock and due times.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::FixedState;
use mqsilo::{Clock, ManualClock, Timestamp};

use crate::{Error, Result};

/// The latest allowed due time, which is the end of the year 9999. A larger value was most likely given in microseconds
/// by mistake.
const LATEST: Timestamp = Timestamp::from_millis(253_402_300_799_999);

/// If the clock steps back by more than this, the times that it showed before are taken to have been wrong.
pub(crate) const MAX_STEP_BACK: Duration = Duration::from_secs(24 * 3600);
/// The default for the number of waiting jobs in memory, which then take a few megabytes.
pub(crate) const MAX_IN_MEMORY: usize = 10_000;

/// The options for opening a [`WorkQueue`](crate::WorkQueue). They are not stored, so they can differ each time the
/// queue is opened.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) lease_time: Duration,
    pub(crate) max_attempts: u32,
    first_backoff: Duration,
    longest_backoff: Duration,
    pub(crate) max_in_flight: usize,
    pub(crate) ordered_by_key: bool,
    pub(crate) keep_dead_for: Option<Duration>,
    pub(crate) takeover_after: Duration,
    pub(crate) max_in_memory: usize,
    /// The queue's clock. Opening the queue sets it to the store's clock, unless a test has supplied a manual one.
    pub(crate) clock: Clock,
    /// True if a test has supplied a manual clock. The queue then starts no upkeep thread, and the test drives the
    /// upkeep.
    pub(crate) is_manual: bool,
}

/// The current time by both the wall clock and the monotonic clock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// The wall-clock time, which is used for due times because they must survive a restart. It can jump.
    pub(crate) wall: Timestamp,
    /// The monotonic time, which is used for lease deadlines because it never jumps.
    pub(crate) steady: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self {
            lease_time: Duration::from_secs(60),
            max_attempts: 16,
            first_backoff: Duration::from_secs(1),
            longest_backoff: Duration::from_secs(3600),
            max_in_flight: 1024,
            ordered_by_key: false,
            keep_dead_for: None,
            takeover_after: Duration::from_secs(3),
            max_in_memory: MAX_IN_MEMORY,
            clock: Clock::default(),
            is_manual: false,
        }
    }

    /// Sets how long a lease lasts unless it is extended. The default is one minute.
    pub fn lease_time(mut self, time: Duration) -> Self {
        self.lease_time = time;
        self
    }

    /// Sets how many attempts at a job may fail before it becomes a dead letter. The default is 16.
    ///
    /// If the process ends while several jobs are leased, it is unknown which of them is to blame, so the attempt does
    /// not count against any. After three such attempts a job runs alone: the queue lets the other leases end first,
    /// and hands out no other job beside it. Each of those two waits lasts for one [lease time](Self::lease_time) at
    /// most.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// Sets the delay after a failed attempt. The delay starts at `first` and doubles with each attempt
    /// up to `longest`, and random jitter then shortens it by up to half. The defaults are one second and one hour.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.first_backoff, self.longest_backoff) = (first, longest);
        self
    }

    /// Sets the maximum number of jobs that can be leased at the same time. The default is 1,024.
    pub fn max_in_flight(mut self, leases: usize) -> Self {
        self.max_in_flight = leases;
        self
    }

    /// Sets whether jobs with the same first key run one at a time, in the order in which they become ready. Those that
    /// are due together run in the order in which they were added, whatever their priorities. A job keeps blocking its
    /// key while it waits for a retry. Off by default.
    ///
    /// To reach the jobs of other keys, the queue reads past those that must wait, and keeps each of them in memory
    /// without its body.
    pub fn ordered_by_key(mut self, on: bool) -> Self {
        self.ordered_by_key = on;
        self
    }

    /// Sets the minimum time for which dead letters are protected from retention and can be redriven. By default they
    /// are kept until they are redriven.
    pub fn keep_dead_for(mut self, time: Duration) -> Self {
        self.keep_dead_for = Some(time);
        self
    }

    /// In a cluster, sets for how long the active instance may be silent before another takes over. It should be several
    /// times as long as a write can take, and the same on all nodes. The default is three seconds, and the minimum one.
    pub fn takeover_after(mut self, time: Duration) -> Self {
        self.takeover_after = time;
        self
    }

    /// Makes the queue use `clock`, for tests. The queue then starts no thread, and does its upkeep only in
    /// `WorkQueue::tick`.
    #[doc(hidden)]
    pub fn manual_clock(mut self, clock: &ManualClock) -> Self {
        (self.clock, self.is_manual) = (clock.clone().into(), true);
        self
    }

    /// Sets how many jobs wait in memory before further ones wait on disk, so that tests need few jobs to cover both.
    #[doc(hidden)]
    pub fn max_in_memory(mut self, jobs: usize) -> Self {
        self.max_in_memory = jobs;
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let zero = [
            ("lease_time", self.lease_time.is_zero()),
            ("max_attempts", self.max_attempts == 0),
            ("max_in_flight", self.max_in_flight == 0),
        ];
        if let Some((name, _)) = zero.iter().find(|(_, is_zero)| *is_zero) {
            return Err(Error::invalid(format!("{name} must be more than 0")));
        }
        if self.takeover_after < Duration::from_secs(1) {
            return Err(Error::invalid("takeover_after must be at least one second"));
        }
        if self.first_backoff > self.longest_backoff {
            return Err(Error::invalid("the first backoff is longer than the longest"));
        }
        check_due_time(add_delay(self.now().wall, self.longest_backoff)).map(drop)
    }

    pub(crate) fn now(&self) -> Now {
        Now { wall: self.clock.wall(), steady: self.clock.steady() }
    }

    /// Returns the delay before retrying after the failed `attempt`: exponential backoff with jitter. The jitter is
    /// derived from `seed`, which should differ between jobs.
    pub(crate) fn backoff_after(&self, attempt: u32, seed: u64) -> Duration {
        let factor = 1u32.checked_shl(attempt.saturating_sub(1)).unwrap_or(u32::MAX);
        let full = self.first_backoff.saturating_mul(factor).min(self.longest_backoff);
        let share = FixedState::default().hash_one((seed, attempt)) as f64 / u64::MAX as f64;
        full - full.mul_f64(share / 2.0)
    }
}

/// Returns `time` plus `delay`. The delay is rounded up to whole milliseconds, so that a job never runs early.
pub(crate) fn add_delay(time: Timestamp, delay: Duration) -> Timestamp {
    let millis = i64::try_from(delay.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX);
    Timestamp::from_millis(time.as_millis().saturating_add(millis))
}

/// Returns the duration from `from` to `to`, or zero if `to` is not later.
pub(crate) fn between(from: Timestamp, to: Timestamp) -> Duration {
    Duration::from_millis(to.as_millis().saturating_sub(from.as_millis()).try_into().unwrap_or(0))
}

/// Returns true if the clock has been set back so far since it showed `earlier` that this time must have been wrong.
pub(crate) fn is_clock_corrected(earlier: Timestamp, now: Timestamp) -> bool {
    between(now, earlier) > MAX_STEP_BACK
}

pub(crate) fn check_due_time(due: Timestamp) -> Result<Timestamp> {
    let impossible =
        || Error::invalid(format!("the due time {due}, in milliseconds, is not in the years 1970 to 9999"));
    (Timestamp::default()..=LATEST).contains(&due).then_some(due).ok_or_else(impossible)
}
