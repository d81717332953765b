//! The definition of a recurring job, and the times at which it occurs.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;
use mqsilo::{OwnedMessage, Timestamp};

use crate::options::{MAX_STEP_BACK, add_delay, between, check_due_time, is_clock_corrected};
use crate::{Error, Priority, Result};

const MAX_NAME_BYTES: usize = 200;
const MAX_EXPRESSION_BYTES: usize = 1000;
/// A clock that shows a time before this one, in September 2001, has not been set. Such clocks start in 1970 or 2000.
const EARLIEST_SET_CLOCK: Timestamp = Timestamp::from_millis(1_000_000_000_000);

/// A job that is [added again and again](crate::WorkQueue::recur).
///
/// Each occurrence is an ordinary job whose [due time](crate::Job::due) is the time of the occurrence. Its id is the
/// name, an `@` and that time in milliseconds. Occurrences can overlap, unless the message has a key and the queue is
/// [ordered by key](crate::Options::ordered_by_key).
///
/// If the clock steps back, no occurrence runs twice. A step of more than a day counts as the correction of a wrong
/// clock, and the occurrences then continue from the new time. If the clock later returns, they continue from where
/// they had been, so the time in between does not count as missed.
///
/// A changed interval, expression or time zone applies from when it is given to the queue. Nothing before that counts
/// as missed.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recurring {
    pub(crate) name: String,
    times: Times,
    /// Identifies `times` across restarts.
    schedule: u64,
    pub(crate) message: OwnedMessage,
    pub(crate) missed: Missed,
    pub(crate) priority: Priority,
}

#[derive(Clone, Debug)]
enum Times {
    Every(Duration),
    Cron(Box<Cron>, TimeZone),
}

/// What the store keeps about a recurring job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    /// The time up to which the occurrences have been added.
    pub(crate) last: Timestamp,
    /// The hash of the schedule. Older notes have none.
    pub(crate) schedule: Option<u64>,
    /// The highest `last` from before the clock was set far back, until the clock is there again.
    pub(crate) peak: Option<Timestamp>,
}

/// What happens to the occurrences of a recurring job that fell due while the queue was not running, or that a step of
/// the clock has passed over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missed {
    /// They do not run. While the queue is running, an occurrence counts as missed if it cannot be added within 60
    /// seconds of its time.
    Skip,
    /// Only the latest of them runs.
    #[default]
    RunLatest,
    /// Each of them runs.
    RunAll,
}

impl Recurring {
    /// Creates a job that occurs once in each `interval`, counted from when it is first given to the queue. `name`
    /// identifies it across restarts, and has 1 to 200 bytes without spaces.
    ///
    /// # Errors
    /// Fails if the name is invalid, or the interval is less than a millisecond.
    pub fn every(name: &str, interval: Duration, message: OwnedMessage) -> Result<Self> {
        if interval < Duration::from_millis(1) {
            return Err(Error::invalid(format!(
                "the interval of the recurring job {name:?} is less than a millisecond"
            )));
        }
        Self::new(name, Times::Every(interval), &interval.as_nanos().to_string(), message)
    }

    /// Creates a job that occurs at the times of a cron expression, such as `30 2 * * MON-FRI`, in an IANA time zone,
    /// such as `Europe/Berlin` or `UTC`. An optional sixth field, at the start, gives the seconds.
    ///
    /// A fixed time of day that daylight saving skips occurs right after the gap, and one that it repeats occurs once.
    ///
    /// # Errors
    /// Fails if the [name](Self::every) or the expression is invalid, or the system does not know the time zone.
    pub fn cron(name: &str, expression: &str, zone: &str, message: OwnedMessage) -> Result<Self> {
        if expression.len() > MAX_EXPRESSION_BYTES {
            return Err(Error::invalid(format!("a cron expression has at most {MAX_EXPRESSION_BYTES} bytes")));
        }
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(expression);
        let cron =
            cron.map_err(|cause| Error::invalid(format!("the cron expression {expression:?} is invalid: {cause}")))?;
        let schedule = Vec::from_iter(expression.split_whitespace().chain([zone])).join(" ").to_ascii_lowercase();
        let found = if zone == "UTC" { Ok(TimeZone::UTC) } else { TimeZone::get(zone) };
        let zone = found.map_err(|cause| Error::invalid(format!("the time zone {zone:?} is unknown: {cause}")))?;
        Self::new(name, Times::Cron(cron.into(), zone), &schedule, message)
    }

    fn new(name: &str, times: Times, schedule: &str, message: OwnedMessage) -> Result<Self> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || name.contains(|it: char| it.is_whitespace() || it.is_control())
        {
            let shown = String::from_iter(name.chars().take(40));
            return Err(Error::invalid(format!(
                "the name {shown:?} is not 1 to {MAX_NAME_BYTES} bytes without spaces"
            )));
        }
        if message.dedup_id.is_some() {
            return Err(Error::invalid(format!(
                "the recurring job {name:?} has a dedup id, but each occurrence gets its own"
            )));
        }
        let schedule = stable_hash(schedule);
        Ok(Self {
            name: name.to_owned(),
            times,
            schedule,
            message,
            missed: Missed::default(),
            priority: Priority::default(),
        })
    }

    /// Sets what happens to missed occurrences. The default is [`Missed::RunLatest`].
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Sets the priority of each occurrence.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Returns the progress from which to continue at `now`. It differs from the stored one if the clock has been wrong
    /// or the schedule has changed.
    pub(crate) fn resume(&self, stored: Option<Progress>, now: Timestamp) -> Progress {
        let schedule = Some(self.schedule);
        let Some(Progress { mut last, mut peak, schedule: earlier }) = stored else {
            return Progress { last: now, schedule, peak: None };
        };
        // A clock that jumps most of the way to the peak is being corrected, and has passed over no occurrence.
        let overdue = || self.next_after(last).map_or(Duration::ZERO, |next| between(next, now));
        let has_returned = |peak| peak <= now || overdue() > between(now, peak).max(MAX_STEP_BACK);
        if let Some(reached) = peak.take_if(|peak| has_returned(*peak)) {
            last = last.max(reached);
        }
        if is_clock_corrected(last, now) {
            (last, peak) = (now, peak.max(Some(last)));
        }
        let was_unset = last < EARLIEST_SET_CLOCK && now >= EARLIEST_SET_CLOCK;
        if was_unset || earlier.is_some_and(|earlier| earlier != self.schedule) {
            last = last.max(now);
        }
        Progress { last, schedule, peak }
    }

    /// Returns the first occurrence after `last`, if there is one.
    pub(crate) fn next_after(&self, last: Timestamp) -> Option<Timestamp> {
        let next = match &self.times {
            Times::Every(interval) => add_delay(last, *interval),
            Times::Cron(cron, zone) => {
                timestamp_of(&cron.find_next_occurrence(&whole_second(last, zone)?, false).ok()?)
            }
        };
        check_due_time(next).ok().filter(|&next| next > last)
    }

    /// Returns the last occurrence up to `now`. `first` must be an occurrence that is not after `now`.
    pub(crate) fn latest(&self, first: Timestamp, now: Timestamp) -> Timestamp {
        let latest = match &self.times {
            Times::Every(interval) => {
                let interval = add_delay(Timestamp::from_millis(0), *interval).as_millis();
                let overdue = now.as_millis().saturating_sub(first.as_millis());
                Some(Timestamp::from_millis(now.as_millis() - overdue % interval))
            }
            Times::Cron(cron, zone) => {
                let previous = whole_second(now, zone).and_then(|now| cron.find_previous_occurrence(&now, true).ok());
                previous.as_ref().map(timestamp_of)
            }
        };
        latest.filter(|latest| (first..=now).contains(latest)).unwrap_or(first)
    }
}

/// FNV-1a. The result is stored, so it must not depend on the release or the platform.
fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

fn whole_second(time: Timestamp, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(jiff::Timestamp::from_second(time.as_millis().div_euclid(1000)).ok()?.to_zoned_datetime(zone.clone()))
}

fn timestamp_of(time: &ZonedDateTime) -> Timestamp {
    Timestamp::from_millis(time.timestamp().as_millisecond())
}
