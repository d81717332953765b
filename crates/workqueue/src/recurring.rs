//! The definition of a recurring job, and the times at which it occurs.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;
use mqsilo::{OwnedMessage, Timestamp};

use crate::options::{add_delay, check_due_time};
use crate::{Error, Priority, Result};

const MAX_NAME_BYTES: usize = 200;
const MAX_EXPRESSION_BYTES: usize = 1000;

/// A job that is [added again and again](crate::WorkQueue::recur).
///
/// Each occurrence is an ordinary job whose [due time](crate::Job::due) is the time of the occurrence. Its id is the
/// name, an `@` and that time in milliseconds. Occurrences can overlap, unless the message has a key and the queue is
/// [ordered by key](crate::Options::ordered_by_key).
///
/// If the clock steps back, no occurrence runs twice. A step of more than a day counts as the correction of a wrong
/// clock, and the occurrences then continue from the new time.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recurring {
    pub(crate) name: String,
    times: Times,
    pub(crate) message: OwnedMessage,
    pub(crate) missed: Missed,
    pub(crate) priority: Priority,
}

#[derive(Clone, Debug)]
enum Times {
    Every(Duration),
    Cron(Box<Cron>, TimeZone),
}

/// What happens to the occurrences of a recurring job that fell due while the queue was not running, or that a step of
/// the clock has passed over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missed {
    /// They do not run.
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
        Self::new(name, Times::Every(interval), message)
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
        let found = if zone == "UTC" { Ok(TimeZone::UTC) } else { TimeZone::get(zone) };
        let zone = found.map_err(|cause| Error::invalid(format!("the time zone {zone:?} is unknown: {cause}")))?;
        Self::new(name, Times::Cron(cron.into(), zone), message)
    }

    fn new(name: &str, times: Times, message: OwnedMessage) -> Result<Self> {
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
        Ok(Self { name: name.to_owned(), times, message, missed: Missed::default(), priority: Priority::default() })
    }

    /// Sets what happens to missed occurrences. The default is [`Missed::RunLatest`].
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Sets the priority of each occurrence.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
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

fn whole_second(time: Timestamp, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(jiff::Timestamp::from_second(time.as_millis().div_euclid(1000)).ok()?.to_zoned_datetime(zone.clone()))
}

fn timestamp_of(time: &ZonedDateTime) -> Timestamp {
    Timestamp::from_millis(time.timestamp().as_millisecond())
}
