//! mqsilo's own record of the last checkpoint, from which recovery starts. `reference/files.md` gives its layout.
//!
//! The record consists of the state file, a queue table that holds most of the queues if there are many, and a second
//! copy of the topic deletions.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use byteorder::{BigEndian, ReadBytesExt};
use commitlog::CommitLog;
use indexfile::{FileState, Geometry, Header};
use segment::fs;

use super::queue_table::{self, QueueState, QueueStates, QueueTable, TableName, TopicStates};
use super::{Paths, is_safe_topic};
use crate::error::unless;
use crate::{Error, ErrorKind, PhysicalOffset, Result, Timestamp};

const MAGIC: &[u8; 8] = b"mqsilo\0\0";
const VERSION: u32 = 1;
const VERSION_WITH_TABLE: u32 = 2;
/// The size limit of a state file. It is enough for several million queues.
const MAX_BYTES: u64 = 1 << 30;
pub(crate) const FINGERPRINT_BYTES: u64 = 32;

/// The number of queues that the state file may list before they move to a separate file, the queue table. With small
/// segments, the limit is one queue for each 2 KiB of a segment, so that the state file stays smaller than a segment.
const MAX_RECENT_QUEUES: u64 = 1024;
const SEGMENT_BYTES_PER_QUEUE: u64 = 2048;
/// The maximum number of retries when a writer replaces the queue table after a reader has read the state file, but
/// before the reader has opened the table.
const MAX_RACES: u32 = 16;

/// The sizes of a store's segments, queue files and index files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub(crate) segment_bytes: u64,
    pub(crate) queue_file_entries: u32,
    pub(crate) index: Geometry,
}

/// What a checkpoint records about a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub(crate) sizes: Sizes,
    pub(crate) log_start: PhysicalOffset,
    /// All units before this offset are durable, and so are their queue entries.
    pub(crate) queues_end: PhysicalOffset,
    /// The offset before which the index entries of all units are durable.
    pub(crate) index_end: PhysicalOffset,
    /// The value that `queues_end` had before recovery lowered it to rebuild the queues. It is set only during that
    /// rebuild, and shows that the log itself is still durable up to here.
    pub(crate) rewound_from: Option<PhysicalOffset>,
    /// A CRC of the last log bytes before `queues_end`. It shows whether the log is still the one that was recorded.
    pub(crate) fingerprint: u32,
    /// The offset from which store timestamps never go backwards.
    pub(crate) ordered_from: PhysicalOffset,
    /// The store timestamp of the last message.
    pub(crate) latest: Timestamp,
    /// The highest time that mqsilo has written to RocketMQ's `checkpoint` file. A later time in that file shows that
    /// RocketMQ has written the store since.
    pub(crate) checkpoint_time: Timestamp,
    /// The deleted topics, each with the log offset at which it was deleted. The topic's units before that offset count
    /// as deleted, although they are still in the log.
    pub(crate) deleted: Deletions,
    pub(crate) topics: TopicStates,
    pub(crate) index_files: Vec<FileState>,
}

/// The contents of the state file itself, without the rows of the queue table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StateFile {
    /// If `older` is set, this state lists only the queues that have changed since the queue table was written. That
    /// separate file has the others.
    pub(crate) state: State,
    pub(crate) older: Option<OlderQueues>,
}

/// The state file's reference to the queue table, which holds the queues that have not changed recently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OlderQueues {
    table: TableName,
    /// The topics that were deleted after the queue table was written. Their rows in that table must be ignored.
    pub(crate) dropped: BTreeSet<String>,
}

/// A queue's topic and id, and its first and end queue offsets as they were last recorded before the current recovery
/// or repair.
pub(crate) type FormerEnd = (String, u32, QueueState);

/// Returns a CRC of up to [`FINGERPRINT_BYTES`] log bytes before `end`. It covers only bytes in the segment of `end`.
pub(crate) fn fingerprint(log: &CommitLog, end: PhysicalOffset) -> Result<u32> {
    let len = (end.get() % log.segment_bytes()).min(FINGERPRINT_BYTES);
    let bytes = log.cursor().bytes(PhysicalOffset::new(end.get() - len), len as usize)?;
    Ok(crc32fast::hash(&bytes))
}

impl StateFile {
    /// Reads the state file, or returns `None` if it is missing. Fails with [`ErrorKind::Damaged`] if it is invalid.
    pub(crate) fn read(paths: &Paths) -> Result<Option<Self>> {
        Self::read_at(&paths.state())
    }

    pub(crate) fn read_at(path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = fs::read(path, MAX_BYTES)? else { return Ok(None) };
        let damaged = || Error::in_file(ErrorKind::Damaged, path, "this record of the last checkpoint is damaged");
        let (content, crc) = bytes.split_last_chunk().ok_or_else(damaged)?;
        let mut rest = content
            .strip_prefix(MAGIC)
            .filter(|_| crc32fast::hash(content).to_be_bytes() == *crc)
            .ok_or_else(damaged)?;
        match rest.read_u32::<BigEndian>() {
            Ok(version @ (VERSION | VERSION_WITH_TABLE)) => {
                Self::decode(&mut rest, version == VERSION_WITH_TABLE).map(Some).map_err(|_| damaged())
            }
            Ok(version) => {
                let cause = format!(
                    "a newer mqsilo wrote this store, in format {version}; this one knows {VERSION_WITH_TABLE}"
                );
                Err(Error::in_file(ErrorKind::Unsupported, path, cause))
            }
            Err(_) => Err(damaged()),
        }
    }

    pub(crate) fn write_at(&self, path: &Path, paths: &Paths) -> Result<()> {
        let version = if self.older.is_some() { VERSION_WITH_TABLE } else { VERSION };
        let mut out = Output([&MAGIC[..], &version.to_be_bytes()].concat());
        self.state.encode(&mut out);
        if let Some(OlderQueues { table, dropped }) = &self.older {
            out.numbers([table.id, table.pages, dropped.len() as u64]);
            dropped.iter().for_each(|topic| out.text(topic));
        }
        if let Some(offset) = self.state.rewound_from {
            out.numbers([offset.get()]);
        }
        let crc = crc32fast::hash(&out.0);
        out.0.extend(crc.to_be_bytes());
        Ok(fs::replace(path, &paths.staging(), &out.0)?)
    }

    fn decode(input: &mut &[u8], has_table: bool) -> io::Result<Self> {
        let mut state = State::decode(input)?;
        let mut older = || {
            let table = TableName { id: number(input)?, pages: number(input)? };
            io::Result::Ok(OlderQueues { table, dropped: list(input, topic)? })
        };
        let older = has_table.then(&mut older).transpose()?;
        state.rewound_from = (!input.is_empty()).then(|| offset(input)).transpose()?;
        Ok(Self { state, older })
    }
}

impl State {
    /// Creates the record of a checkpoint that covers `range` of the log, and whose last unit was stored at `latest`.
    ///
    /// The record has no queues, index files or deletions yet, and treats all store timestamps in `range` as possibly
    /// out of order.
    pub(crate) fn new(log: &CommitLog, sizes: Sizes, range: Range<PhysicalOffset>, latest: Timestamp) -> Result<Self> {
        Ok(Self {
            sizes,
            log_start: range.start,
            queues_end: range.end,
            index_end: range.end,
            rewound_from: None,
            fingerprint: fingerprint(log, range.end)?,
            ordered_from: range.end,
            latest,
            checkpoint_time: latest,
            deleted: Deletions::new(),
            topics: TopicStates::new(),
            index_files: Vec::new(),
        })
    }

    /// Reads only the state file, which may not list every queue, to see what another process has recorded since the
    /// store was opened. Returns `None` on any failure.
    pub(crate) fn peek(paths: &Paths) -> Option<Self> {
        Some(StateFile::read(paths).ok()??.state)
    }

    /// Durably records this state, which must list all of the store's queues.
    pub(crate) fn write(&self, paths: &Paths) -> Result<()> {
        write_record(StateFile { state: self.clone(), older: None }, paths).map(drop)
    }

    /// Returns true if `log` still has the bytes that it had before `queues_end` when the checkpoint was taken.
    pub(crate) fn matches(&self, log: &CommitLog) -> Result<bool> {
        Ok(fingerprint(log, self.queues_end)? == self.fingerprint)
    }

    /// Returns the offset up to which a checkpoint has covered the log. No crash can have lost a write before it,
    /// because the checkpoint synced the log.
    pub(crate) fn settled_end(&self) -> PhysicalOffset {
        self.rewound_from.unwrap_or(self.queues_end)
    }

    fn encode(&self, out: &mut Output) {
        let Sizes { segment_bytes, queue_file_entries, index } = self.sizes;
        out.numbers([segment_bytes, queue_file_entries.into(), index.slots().into(), index.entries().into()]);
        out.numbers([self.log_start, self.queues_end, self.index_end, self.ordered_from].map(PhysicalOffset::get));
        out.numbers([self.fingerprint.into(), bits(self.latest), bits(self.checkpoint_time)]);
        out.numbers([self.deleted.len() as u64]);
        for (topic, before) in &self.deleted {
            out.text(topic);
            out.numbers([before.get()]);
        }
        out.numbers([self.topics.len() as u64]);
        for (topic, queues) in &self.topics {
            out.text(topic);
            out.numbers([queues.len() as u64]);
            for (&id, queue) in queues {
                out.numbers([id.into(), queue.first.get(), queue.end.get(), queue.last.get()]);
            }
        }
        out.numbers([self.index_files.len() as u64]);
        for file in &self.index_files {
            let (earliest, latest) = file.span.clone().unwrap_or(Timestamp::MAX..=Timestamp::MIN).into_inner();
            out.numbers([file.name, bits(earliest), bits(latest)]);
            out.0.extend(file.header.to_bytes());
        }
    }

    fn decode(input: &mut &[u8]) -> io::Result<Self> {
        let segment_bytes = number(input)?;
        let queue_file_entries = number(input)?;
        let index = Geometry::new(number(input)?, number(input)?).ok_or(io::ErrorKind::InvalidData)?;
        let log_start = offset(input)?;
        let queues_end = offset(input)?;
        let index_end = offset(input)?;
        let ordered_from = offset(input)?;
        let fingerprint = number(input)?;
        let latest = time(input)?;
        let checkpoint_time = time(input)?;
        let deleted = list(input, |input| Ok((topic(input)?, offset(input)?)))?;
        let queue = |input: &mut &[u8]| {
            Ok((number(input)?, QueueState { first: offset(input)?, end: offset(input)?, last: offset(input)? }))
        };
        let topics = list(input, |input| Ok((topic(input)?, list(input, queue)?)))?;
        let index_files = list(input, |input| {
            let name = number(input)?;
            let span = time(input)?..=time(input)?;
            let mut header = [0; 40];
            input.read_exact(&mut header)?;
            Ok(FileState::new(name, Header::from_bytes(&header), Some(span).filter(|span| !span.is_empty())))
        })?;
        let sizes = Sizes { segment_bytes, queue_file_entries, index };
        Ok(Self {
            sizes,
            log_start,
            queues_end,
            index_end,
            rewound_from: None,
            fingerprint,
            ordered_from,
            latest,
            checkpoint_time,
            deleted,
            topics,
            index_files,
        })
    }
}

struct Output(Vec<u8>);

impl Output {
    fn numbers<const N: usize>(&mut self, numbers: [u64; N]) {
        self.0.extend(numbers.map(u64::to_be_bytes).as_flattened());
    }

    fn text(&mut self, text: &str) {
        self.numbers([text.len() as u64]);
        self.0.extend(text.as_bytes());
    }
}

fn bits(time: Timestamp) -> u64 {
    time.as_millis().cast_unsigned()
}

fn number<T: TryFrom<i64>>(input: &mut &[u8]) -> io::Result<T> {
    input.read_i64::<BigEndian>()?.try_into().map_err(|_| io::ErrorKind::InvalidData.into())
}

fn offset<T: From<u64>>(input: &mut &[u8]) -> io::Result<T> {
    number::<u64>(input).map(T::from)
}

fn time(input: &mut &[u8]) -> io::Result<Timestamp> {
    number(input).map(Timestamp::from_millis)
}

fn topic(input: &mut &[u8]) -> io::Result<String> {
    let len: usize = number(input)?;
    let name = input.split_off(..len).and_then(|bytes| str::from_utf8(bytes).ok());
    Ok(name.filter(|name| is_safe_topic(name)).ok_or(io::ErrorKind::InvalidData)?.to_owned())
}

/// Reads a count and then that many items. Each item consumes input, so a corrupt count causes an error and not a large
/// allocation.
fn list<T, C: FromIterator<T>>(input: &mut &[u8], item: impl Fn(&mut &[u8]) -> io::Result<T>) -> io::Result<C> {
    (0..number::<u64>(input)?).map(|_| item(input)).collect()
}

/// The first and end offsets of every queue at the last checkpoint. `recent` holds those that the state file lists, and
/// the others are read on demand from the separate file `table`.
#[derive(Debug)]
pub(crate) struct RecordedQueues {
    recent: TopicStates,
    older: OlderQueues,
    table: QueueTable,
}

impl RecordedQueues {
    fn open(paths: &Paths, recent: &TopicStates, older: &OlderQueues) -> Result<Self> {
        Ok(Self { table: QueueTable::open(paths, older.table)?, recent: recent.clone(), older: older.clone() })
    }

    pub(crate) fn of(&self, topics: &BTreeSet<String>) -> Result<TopicStates> {
        let mut selected = TopicStates::new();
        for topic in topics {
            let is_dropped = self.older.dropped.contains(topic);
            let mut queues = if is_dropped { QueueStates::new() } else { self.table.queues_of(topic)? };
            queues.extend(self.recent.get(topic).into_iter().flatten());
            selected.extend((!queues.is_empty()).then(|| (topic.clone(), queues)));
        }
        Ok(selected)
    }

    pub(crate) fn all(&self) -> Result<TopicStates> {
        let mut topics = self.table.all()?;
        self.older.dropped.iter().for_each(|topic| _ = topics.remove(topic));
        self.recent.iter().for_each(|(topic, queues)| topics.entry(topic.clone()).or_default().extend(queues));
        Ok(topics)
    }
}

/// Reads the state file, and opens its queue table (the separate file for queues that have not changed recently) if it
/// has one. Returns `None` if the state file is missing.
///
/// The outer result is that of the state file, and the inner one that of the table. Each can fail with
/// [`ErrorKind::Damaged`] independently.
pub(crate) fn read_record(paths: &Paths) -> Result<Option<(State, Result<Option<RecordedQueues>>)>> {
    let mut races = 0;
    loop {
        let Some(StateFile { state, older }) = StateFile::read(paths)? else { return Ok(None) };
        let queues = older.as_ref().map(|older| RecordedQueues::open(paths, &state.topics, older)).transpose();
        if queues.is_ok() || races == MAX_RACES || StateFile::read(paths)?.is_some_and(|now| now.older == older) {
            return Ok(Some((state, queues)));
        }
        races += 1;
    }
}

/// Durably records `file`, but if it lists too many queues, first moves them to a new queue table, which is a separate
/// file. Returns what the state file then holds.
///
/// An error of the kind [`ErrorKind::Damaged`] means that the old table is damaged, and that nothing was written.
pub(crate) fn write_record(mut file: StateFile, paths: &Paths) -> Result<StateFile> {
    segment::fs::create_dir_durably(&paths.own())?;
    let old_table = file.older.as_ref().map(|older| older.table);
    if is_too_large(&file) {
        if let Some(older) = &file.older {
            file.state.topics = RecordedQueues::open(paths, &file.state.topics, older)?.all()?;
            file.older = None;
        }
        if is_too_large(&file)
            && let Some(table) = queue_table::write(paths, &file.state.topics)?
        {
            file.state.topics.clear();
            file.older = Some(OlderQueues { table, dropped: Default::default() });
        }
    }
    file.write_at(&paths.state(), paths)?;
    let table = file.older.as_ref().map(|older| older.table);
    if old_table.is_none() || old_table != table {
        queue_table::remove_all_but(paths, table)?;
    }
    Ok(file)
}

fn is_too_large(StateFile { state, older }: &StateFile) -> bool {
    let (dropped, pages) = older.as_ref().map_or((0, 0), |older| (older.dropped.len(), older.table.pages));
    let rows = dropped + state.topics.values().map(QueueStates::len).sum::<usize>();
    let limit = (state.sizes.segment_bytes / SEGMENT_BYTES_PER_QUEUE).clamp(2, MAX_RECENT_QUEUES);
    // The queues that changed recently stay in the state file until there are too many, and then the separate queue
    // table is rewritten in full to take them in. Allow at least as many of them as that table has pages, so that a
    // rewrite costs at most one page for each changed queue.
    rows as u64 > limit.max(pages)
}

pub(crate) type Deletions = BTreeMap<String, PhysicalOffset>;

/// Reads the file `deletions-copy`, which duplicates the state file's list of deleted topics in case the state file is
/// lost. It has the same format, but lists no queues or index files. Returns `None` if it is missing or damaged.
pub(crate) fn read_deletions_copy(paths: &Paths) -> Result<Option<State>> {
    Ok(unless(ErrorKind::Damaged, StateFile::read_at(&paths.deletions_copy()))?.flatten().map(|file| file.state))
}

/// Rewrites the file `deletions-copy`, which duplicates the state file's list of deleted topics, if its list differs
/// from `state.deleted`. Call this after `state` has been written to the state file. `copied` caches the list in
/// `deletions-copy` between calls, and is `None` while that list is unknown.
pub(crate) fn refresh_deletions_copy(paths: &Paths, state: &State, copied: &mut Option<Deletions>) -> Result<()> {
    let known = match copied.take() {
        Some(known) => known,
        None => read_deletions_copy(paths)?.map(|copy| copy.deleted).unwrap_or_default(),
    };
    if known != state.deleted {
        let state = State { topics: BTreeMap::new(), index_files: Vec::new(), ..state.clone() };
        StateFile { state, older: None }.write_at(&paths.deletions_copy(), paths)?;
    }
    *copied = Some(state.deleted.clone());
    Ok(())
}
