//! Builds the records that a work queue writes: a *copy* of a job with a new stamp, or a *note*, which holds a stamp
//! and points at the message with the job's contents.

use std::borrow::Cow;

use mqsilo::{Message, PhysicalOffset, StoredMessage, Timestamp};

use crate::job::LAST_ERROR;
use crate::lanes::{JOURNAL, LaneId, Names};
use crate::recurring::Progress;
use crate::stamp::{STAMP, Stamp};

const UNIQ_KEY: &str = "UNIQ_KEY";
const UNIT_CRC: &str = "__CRC32#";
/// The property in which RocketMQ stores a dead letter's original topic.
const ORIGIN: &str = "RETRY_TOPIC";
/// The property of a note about a recurring job. It holds the name and, unless the job was stopped, its [`Progress`].
const RECURRING: &str = "MQSILO_RECURRING";
/// The property of a note which stands in for a move of the group past the job's message in the topic.
pub(crate) const TAKEN: &str = "MQSILO_TAKEN";
/// The property of a note which says that the group's positions include all earlier notes with [`TAKEN`].
pub(crate) const MOVED: &str = "MQSILO_MOVED";
const MAX_ERROR_BYTES: usize = 1000;
/// A longer id is left out of notes, which must fit in the smallest segment.
const MAX_NOTED_ID_BYTES: usize = 1000;
/// The limit on a job's own properties. The format allows 32,767 bytes, and the rest is reserved for the properties
/// that the work queue adds to a copy.
pub(crate) const MAX_PROPERTY_BYTES: usize = 31_000;
/// An upper bound on the bytes that a record takes besides the job's contents, id and error.
const OVERHEAD_BYTES: usize = 450;

type Property<'a> = (Cow<'a, str>, Cow<'a, str>);

pub(crate) struct Record<'a> {
    pub(crate) lane: LaneId,
    /// The name and the value of the property that says what the record means.
    meaning: (&'static str, String),
    attempts: u32,
    /// True if the record has the property [`TAKEN`].
    pub(crate) takes_job: bool,
    id: Option<&'a str>,
    error: Option<&'a str>,
    contents: Option<(&'a StoredMessage, Vec<Property<'a>>)>,
}

impl<'a> Record<'a> {
    pub(crate) fn new(lane: LaneId, property: &'static str, value: String) -> Self {
        Self { lane, meaning: (property, value), attempts: 0, takes_job: false, id: None, error: None, contents: None }
    }

    /// Creates a note that the job whose contents are at `body` has the state `stamp`.
    pub(crate) fn note(lane: LaneId, stamp: &Stamp, body: PhysicalOffset) -> Self {
        Self { attempts: stamp.attempts, ..Self::new(lane, STAMP, stamp.text(Some(body))) }
    }

    /// Creates a copy of `message` with a new stamp.
    pub(crate) fn copy(lane: LaneId, stamp: &Stamp, message: &'a StoredMessage) -> Self {
        let contents = Some((message, own_properties(message).filter(|(name, _)| name != UNIQ_KEY).collect()));
        Self { attempts: stamp.attempts, contents, ..Self::new(lane, STAMP, stamp.text(None)) }
    }

    /// Creates a note with the progress of a recurring job, or one that says that it was stopped.
    pub(crate) fn of_recurring(name: &str, progress: Option<Progress>) -> Self {
        let mut words = vec![name.to_owned()];
        if let Some(Progress { last, schedule, peak }) = progress {
            words.push(last.as_millis().to_string());
            words.extend(schedule.map(|hash| hash.to_string()));
            words.extend(schedule.and(peak).map(|peak| peak.as_millis().to_string()));
        }
        Self::new(JOURNAL, RECURRING, words.join(" "))
    }

    /// Creates a note with the property [`MOVED`].
    pub(crate) fn of_move() -> Self {
        Self::new(JOURNAL, MOVED, "1".to_owned())
    }

    /// Adds the job's id and its last error. Lookups and traces find the record by that id.
    pub(crate) fn about(self, id: &'a str, error: Option<&'a str>) -> Self {
        Self { id: Some(id).filter(|id| self.contents.is_some() || id.len() <= MAX_NOTED_ID_BYTES), error, ..self }
    }

    pub(crate) fn message<'m>(&'m self, names: &'m Names) -> Message<'m> {
        let (topic, queue_id) = names.queue_of(self.lane);
        let mut message = match &self.contents {
            Some((first, properties)) => {
                let message = Message::new(topic, first.body())
                    .flag(first.flag())
                    .sys_flag(first.sys_flag())
                    .born_at(first.born_timestamp())
                    .born_host(first.born_host());
                let is_replaced = |name: &str| self.lane == LaneId::Dead && name == ORIGIN && !names.topic.is_empty();
                let kept = properties.iter().filter(|(name, _)| !is_replaced(name));
                kept.fold(message, |message, (name, value)| message.property(name, value))
            }
            None => Message::new(topic, ""),
        };
        message = message.property(self.meaning.0, &self.meaning.1);
        let origin = Some(&*names.topic).filter(|_| self.lane == LaneId::Dead);
        let taken = self.takes_job.then_some("1");
        for (name, value) in [(UNIQ_KEY, self.id), (TAKEN, taken), (LAST_ERROR, self.error), (ORIGIN, origin)] {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                message = message.property(name, value);
            }
        }
        message.queue(queue_id).reconsume_times(self.attempts.try_into().unwrap_or(i32::MAX)).copied(true)
    }
}

/// Returns true if a work queue may have written `message`.
pub(crate) fn is_record(message: &StoredMessage) -> bool {
    [STAMP, RECURRING, MOVED].iter().any(|name| message.property(name).is_some())
}

/// Returns an upper bound on the size of a note with this id and error.
pub(crate) fn note_bytes(id: &str, error: Option<&str>) -> usize {
    OVERHEAD_BYTES + id.len().min(MAX_NOTED_ID_BYTES) + error.map_or(0, str::len)
}

/// Parses a note that [`Record::of_recurring`] has built.
pub(crate) fn read_recurring(record: &StoredMessage) -> Option<(String, Option<Progress>)> {
    let text = record.property(RECURRING)?;
    let mut words = text.split(' ');
    let name = words.next()?.to_owned();
    let Some(last) = words.next() else { return Some((name, None)) };
    let time = |word: &str| word.parse().map(Timestamp::from_millis);
    let schedule = words.next().map(str::parse).transpose().ok()?;
    let peak = words.next().map(time).transpose().ok()?;
    Some((name, Some(Progress { last: time(last).ok()?, schedule, peak })))
}

/// Returns as much of an error as is stored, without the control characters that the format reserves.
pub(crate) fn storable_error(error: &str) -> Option<String> {
    let clean = error.chars().map(|letter| if letter.is_control() && letter != '\n' { ' ' } else { letter });
    let mut len = 0;
    let fits = |letter: &char| {
        len += letter.len_utf8();
        len <= MAX_ERROR_BYTES
    };
    Some(String::from_iter(clean.take_while(fits))).filter(|error| !error.is_empty())
}

/// Returns true if all of the message's properties fit in a copy.
pub(crate) fn properties_fit(message: &StoredMessage) -> bool {
    // Fast path: even if every byte is invalid UTF-8 and becomes a 3-byte replacement character, the properties fit.
    3 * message.raw_properties().len() <= MAX_PROPERTY_BYTES
        || own_properties(message).map(|(name, value)| name.len() + value.len() + 2).sum::<usize>()
            <= MAX_PROPERTY_BYTES
}

fn own_properties(message: &StoredMessage) -> impl Iterator<Item = Property<'_>> {
    message.properties().filter(|(name, _)| ![STAMP, LAST_ERROR, UNIT_CRC].contains(&&**name))
}
