//! The *stamp*: the message property that holds a job's state in each stored record. `FORMAT.md` describes its text.

use mqsilo::{PhysicalOffset, StoredMessage, Timestamp};

use crate::options::{add_delay, between, is_clock_corrected};

pub(crate) const STAMP: &str = "MQSILO_JOB";

/// The state of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum JobState {
    /// The job is waiting for its due time, for example before a retry.
    Scheduled,
    /// The job is due, and is waiting for a worker.
    Ready,
    /// The job is due, and is in the line for its ordering key. Counts and filters include it among the ready jobs. In
    /// a stored record, it can also be holding that key until its own retry.
    Waiting,
    /// A worker holds a lease on the job.
    Leased,
    /// Only in a stored record: the job has moved, and the next record gives its new state.
    Released,
    /// The job has been completed.
    Acknowledged,
    /// The job was cancelled while it was waiting.
    Cancelled,
    /// The job has failed permanently, and is now a dead letter.
    Dead,
    /// The job or dead letter was discarded.
    Discarded,
}

impl JobState {
    const ALL: [Self; 9] = [
        Self::Scheduled,
        Self::Ready,
        Self::Waiting,
        Self::Leased,
        Self::Released,
        Self::Acknowledged,
        Self::Cancelled,
        Self::Dead,
        Self::Discarded,
    ];

    /// Returns the state's name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Ready => "ready",
            Self::Waiting => "waiting",
            Self::Leased => "leased",
            Self::Released => "released",
            Self::Acknowledged => "acknowledged",
            Self::Cancelled => "cancelled",
            Self::Dead => "dead",
            Self::Discarded => "discarded",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }

    /// Returns true if a job in this state is running or will run: it is scheduled, ready, waiting or leased.
    pub fn is_open(self) -> bool {
        self.is_queued() || self == Self::Leased
    }

    /// Returns true if the job will run, and is not running now.
    pub(crate) fn is_queued(self) -> bool {
        matches!(self, Self::Scheduled | Self::Ready | Self::Waiting)
    }

    /// Returns true if the queue must keep the job's message.
    pub(crate) fn is_kept(self) -> bool {
        self.is_open() || self == Self::Dead
    }
}

/// Decides which of the ready jobs runs next. A higher priority goes first, but cannot starve a lower one: a ready job
/// of normal priority gets a turn after 8 others, and one of low priority after 32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Runs before other jobs.
    High,
    /// The priority of every job that is appended to the topic.
    #[default]
    Normal,
    /// Runs after other jobs.
    Low,
}

impl Priority {
    /// All priorities, highest first. A priority cast to `usize` is its index here.
    pub(crate) const ALL: [Self; 3] = [Self::High, Self::Normal, Self::Low];

    /// Returns the priority's name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::High => "high",
            Self::Normal => "normal",
            Self::Low => "low",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) state: JobState,
    /// The number of leases, apart from those that were handed back or put off.
    pub(crate) attempts: u32,
    pub(crate) due: Timestamp,
    /// The time at which the job entered this state, or its lane of the timing wheel.
    pub(crate) since: Timestamp,
    /// Identifies the job: the physical offset of its first message. A job that was added later has a higher number.
    pub(crate) number: u64,
    pub(crate) priority: Priority,
    /// The job's place in the line for its ordering key, where the lowest goes first. Zero if it is in no line.
    pub(crate) turn: u64,
    /// How many of the attempts do not count towards the limit, because the process ended while other jobs ran too.
    pub(crate) excused: u32,
    /// True if the job must not run before `due`. Otherwise `due` only sorts it, so a clock that steps back does not
    /// delay it.
    pub(crate) is_timed: bool,
    /// True if `due` was given as a delay, such as a backoff, and not as a time.
    pub(crate) is_delayed: bool,
    /// True if the process ended during the job's last attempt.
    pub(crate) has_crashed: bool,
    /// True if a shutdown began during this lease. The end of the process then hands the job back.
    pub(crate) is_abandoned: bool,
    /// True if the job was a dead letter when it was discarded. `since` is then still the time of its death.
    pub(crate) was_dead: bool,
}

/// A stamp as it was read from a record.
pub(crate) struct Stored {
    pub(crate) stamp: Stamp,
    /// The offset of the message with the job's contents, which is either the record itself or an earlier message.
    pub(crate) body: PhysicalOffset,
    /// For a record of format 1, its fifth word, whose meaning depends on the lane.
    pub(crate) old_reference: Option<u64>,
}

impl Stamp {
    /// The `number` of a job that is not stored yet. It is written as `-`, which stands for the record's own offset.
    pub(crate) const UNNUMBERED: u64 = u64::MAX;

    /// Returns the stamp of a job that is ready, and has not run.
    pub(crate) fn new(number: u64, now: Timestamp) -> Self {
        Self {
            state: JobState::Ready,
            attempts: 0,
            due: now,
            since: now,
            number,
            priority: Priority::Normal,
            turn: 0,
            excused: 0,
            is_timed: false,
            is_delayed: false,
            has_crashed: false,
            is_abandoned: false,
            was_dead: false,
        }
    }

    /// Returns the key by which ready jobs of one priority are sorted: the time at which the job became ready, and then
    /// the order in which the jobs were added.
    pub(crate) fn rank(&self) -> (Timestamp, u64) {
        (self.due.max(self.since), self.number)
    }

    pub(crate) fn discarded(self, now: Timestamp) -> Self {
        let was_dead = self.state == JobState::Dead;
        Self { state: JobState::Discarded, since: if was_dead { self.since } else { now }, was_dead, ..self }
    }

    /// Returns true if the job is a dead letter, or was one until it was discarded.
    pub(crate) fn has_died(&self) -> bool {
        self.state == JobState::Dead || self.was_dead
    }

    pub(crate) fn is_early(&self, now: Timestamp) -> bool {
        self.is_timed && self.due > now
    }

    /// If the job's delay began while the clock was far ahead, returns the stamp with that delay counted from `now`.
    pub(crate) fn corrected(&self, now: Timestamp) -> Option<Self> {
        let is_wrong = self.is_delayed && self.state.is_queued() && is_clock_corrected(self.since, now);
        is_wrong.then(|| Self { due: add_delay(now, between(self.since, self.due)), since: now, ..*self })
    }

    /// Returns the stamp's text. `body` is `None` if the record itself has the job's contents.
    pub(crate) fn text(&self, body: Option<PhysicalOffset>) -> String {
        fn push(text: &mut String, word: Option<impl itoa::Integer>) {
            text.push(' ');
            match word {
                Some(number) => text.push_str(itoa::Buffer::new().format(number)),
                None => text.push('-'),
            }
        }
        let flags = [self.is_timed, self.is_delayed, self.has_crashed, self.is_abandoned, self.was_dead];
        let flags = flags.iter().rfold(0, |bits, &flag| bits << 1 | u8::from(flag));
        let mut text = String::with_capacity(96);
        text.push_str(self.state.name());
        push(&mut text, Some(self.attempts));
        push(&mut text, Some(self.due.as_millis()));
        push(&mut text, Some(self.since.as_millis()));
        push(&mut text, Some(self.number).filter(|&number| number != Self::UNNUMBERED));
        push(&mut text, body.map(PhysicalOffset::get));
        for word in [self.priority as u64, self.turn, self.excused.into(), flags.into()] {
            push(&mut text, Some(word));
        }
        text
    }

    /// Reads the stamp of a record. Returns `None` if it has none, or one that this release does not understand.
    pub(crate) fn read(record: &StoredMessage) -> Option<Stored> {
        let (text, own) = (record.property(STAMP)?, record.physical_offset());
        let mut words = text.split(' ');
        let name = words.next()?;
        let mut stamp = Self {
            state: JobState::named(name)?,
            attempts: words.next()?.parse().ok()?,
            due: Timestamp::from_millis(words.next()?.parse().ok()?),
            is_timed: true,
            ..Self::new(own.get(), Timestamp::from_millis(0))
        };
        stamp.since = Timestamp::from_millis(words.next()?.parse().ok()?);
        let offset = |word: &str| if word == "-" { Some(own.get()) } else { word.parse().ok() };
        let reference = offset(words.next()?)?;
        let Some(body) = words.next() else { return Some(Stored { stamp, body: own, old_reference: Some(reference) }) };
        stamp.number = reference;
        stamp.priority = *Priority::ALL.get(words.next()?.parse::<usize>().ok()?)?;
        stamp.turn = words.next()?.parse().ok()?;
        stamp.excused = words.next()?.parse().ok()?;
        let flags: u8 = words.next()?.parse().ok()?;
        [stamp.is_timed, stamp.is_delayed, stamp.has_crashed, stamp.is_abandoned, stamp.was_dead] =
            [1, 2, 4, 8, 16].map(|bit| flags & bit != 0);
        Some(Stored { stamp, body: offset(body)?.into(), old_reference: None })
    }
}
