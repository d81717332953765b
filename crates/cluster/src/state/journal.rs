//! Stores the Raft log as records in a commit log. The log is append-only: even a truncation is written as a record.
//!
//! A second file, `synced`, records how far the log has been synced. It distinguishes a torn tail, which was never
//! acknowledged, from the loss of acknowledged entries.
//!
//! The crash tests compile this file by itself, so it must not import anything else from this crate.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use commitlog::{Appender, Bytes, CommitLog, Encoder, Message, Shutdown, Unit};
use mqsilo::{Error, ErrorKind, PhysicalOffset, Result, Timestamp};
use segment::{DataFile, fs};

const TOPIC: &str = "raft";
/// The record kind for a Raft entry. Each record stores its kind in the unit's flag, and its Raft index in the unit's
/// queue offset.
const ENTRY: i32 = 1;
const TRUNCATE_FROM: i32 = 2;
const PURGE_TO: i32 = 3;
const VOTE: i32 = 4;
/// About how many bytes a record takes in addition to its body.
const RECORD_OVERHEAD: u64 = 115;
const SYNCED_RANGE_BYTES: usize = 3 * 8 + 4;

#[derive(Debug)]
pub(crate) struct Journal {
    appender: Appender,
    encoder: Encoder,
    contents: Contents,
    syncer: Arc<Syncer>,
}

#[derive(Debug, Default)]
struct Contents {
    /// The place of each Raft entry, starting with the entry at `first_index`.
    places: VecDeque<Place>,
    first_index: u64,
    /// The total size of all records so far. Offsets do not give sizes, because a segment can be sealed early.
    bytes: u64,
    vote: Option<Vec<u8>>,
    /// The encoded log id of the last entry that was purged.
    purged: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    offset: u64,
    bytes_before: u64,
}

/// Syncs the journal and frees its old segments. It is separate from [`Journal`] so that a sync does not block appends.
#[derive(Debug)]
pub(crate) struct Syncer {
    log: CommitLog,
    synced: Mutex<(DataFile, SyncedRange)>,
}

/// The contents of the file `synced`: the Raft id that owns the journal, and the range of the log that must be intact.
#[derive(Clone, Copy, Debug)]
struct SyncedRange {
    owner: u64,
    /// The log offset from which records are still needed. Everything from here to `end` has been synced.
    start: u64,
    end: u64,
}

impl Journal {
    /// Replaces whatever is in `dir` with an empty journal that belongs to the Raft id `owner`.
    pub(crate) fn create(dir: &Path, owner: u64) -> Result<()> {
        fs::remove_file(&dir.join("synced"))?;
        fs::create_dir_durably(dir)?;
        fs::sync_dir(dir)?;
        fs::remove_dir_all(&dir.join("log"))?;
        fs::create_dir_durably(&dir.join("log"))?;
        Ok(fs::replace(&dir.join("synced"), &dir.join("staging"), &SyncedRange { owner, start: 0, end: 0 }.to_bytes())?)
    }

    /// Opens the journal in `dir` and truncates any torn tail. Returns `None` if there is no journal, and fails with
    /// [`ErrorKind::Damaged`] if anything that was synced has been lost.
    pub(crate) fn open(dir: &Path, options: commitlog::Options) -> Result<Option<Self>> {
        Self::open_needing(dir, options, None)
    }

    /// Like [`open`](Self::open), but with `needed_from` it tolerates damage that is followed by the vote and by all
    /// entries from that index on. Everything before the damage is then left out.
    pub(crate) fn open_needing(
        dir: &Path,
        options: commitlog::Options,
        needed_from: Option<u64>,
    ) -> Result<Option<Self>> {
        let damaged =
            |cause: &dyn std::fmt::Display| Error::new(ErrorKind::Damaged, format!("{}: {cause}", dir.display()));
        let path = dir.join("synced");
        let Some(file) = DataFile::open(&path)? else { return Ok(None) };
        let synced =
            SyncedRange::read(&file)?.ok_or_else(|| damaged(&"the note of how far the Raft log reaches is damaged"))?;
        let options = options.side_dir(dir);
        let unless_io = |cause: commitlog::Error| {
            if cause.kind() == commitlog::ErrorKind::Io { cause.into() } else { damaged(&format_args!("{cause:#}")) }
        };
        let found = options.inspect(dir.join("log")).map_err(unless_io)?;
        let (mut contents, mut tail) = (Contents::default(), found.tail(found.start()));
        let mut has_gap = false;
        loop {
            match tail.next_unit().map_err(unless_io)? {
                Some(unit) if contents.replay(&unit).is_some() => continue,
                Some(_) if needed_from.is_none() => {
                    return Err(damaged(&"the Raft log has a record that makes no sense"));
                }
                Some(_) => {}
                None if needed_from.is_none() || tail.next_offset().get() >= synced.end => break,
                None if tail.skip_damage().map_err(unless_io)?.is_none() => break,
                None => {}
            }
            // The lost records may have been of any kind, so nothing that precedes them is known to be still valid.
            (contents, has_gap) = (Contents { first_index: u64::MAX, ..Contents::default() }, true);
        }
        if has_gap && (contents.vote.is_none() || Some(contents.first_index) > needed_from) {
            return Err(damaged(&"the Raft log has lost records that are still needed"));
        }
        let (start, end) = (found.start(), tail.next_offset());
        if start.get() > synced.start || end.get() < synced.end {
            let SyncedRange { start: from, end: to, .. } = synced;
            return Err(damaged(&format!(
                "the Raft log is intact from offset {start} to {end}, and was from {from} to {to}"
            )));
        }
        fs::remove_dir_all(&dir.join("staging"))?;
        let mut appender = options.resume(dir.join("log"), end, Shutdown::UnsyncedFrom(start)).map_err(unless_io)?;
        appender.cut_tail()?;
        appender.expect_constant_syncs();
        fs::remove_dir_all(&dir.join("saved"))?;
        let synced = Mutex::new((DataFile::open_writable(&path)?, synced));
        let syncer = Arc::new(Syncer { log: appender.log().clone(), synced });
        let encoder = Encoder::new().max_body_bytes(commitlog::MAX_UNIT_BYTES);
        let mut journal = Self { appender, encoder, contents, syncer };
        if end.get() == 0 {
            // Write a no-op record into an empty log, so that its first segment is synced now. Otherwise a power cut
            // could leave the second segment without the first, which would look like data loss.
            journal.truncate_from(0)?;
        }
        // Sync before returning, because Raft assumes that everything it finds at start-up is durable.
        journal.syncer.sync().map(|()| Some(journal))
    }

    pub(crate) fn owner(&self) -> u64 {
        lock(&self.syncer.synced).1.owner
    }

    pub(crate) fn syncer(&self) -> Arc<Syncer> {
        self.syncer.clone()
    }

    pub(crate) fn indexes(&self) -> Range<u64> {
        self.contents.indexes()
    }

    pub(crate) fn vote(&self) -> Option<&[u8]> {
        self.contents.vote.as_deref()
    }

    pub(crate) fn purged(&self) -> Option<&[u8]> {
        self.contents.purged.as_deref()
    }

    /// Reads the record of the entry at `index`, which must be within [`indexes`](Self::indexes). The encoded entry is
    /// the body of the returned unit.
    pub(crate) fn entry(&self, index: u64) -> Result<Unit<Bytes>> {
        let place = self.contents.place_of(index).map(|place| place.offset.into());
        Ok(self.appender.log().read(place.unwrap_or(self.appender.log().end()))?)
    }

    /// Returns the total size of the records before the entry at `index`. An index before the first entry counts as the
    /// first entry, and one after the last as the end of the log.
    pub(crate) fn bytes_before(&self, index: u64) -> u64 {
        self.contents.place_of(index).map_or(self.contents.bytes, |place| place.bytes_before)
    }

    /// Returns the index of the first entry that starts within the last `bytes` bytes of the log.
    pub(crate) fn first_within(&self, bytes: u64) -> u64 {
        let from = self.contents.bytes.saturating_sub(bytes);
        self.contents.first_index + self.contents.places.partition_point(|place| place.bytes_before < from) as u64
    }

    /// Starts a new segment after every `bytes`, so that a purge can free the log in smaller steps.
    pub(crate) fn limit_segments(&mut self, bytes: u64) {
        const STEP: u64 = 2 << 20;
        let whole = self.appender.log().segment_bytes();
        // An appender cannot return to filling whole segments, but it can come close.
        if bytes < whole || self.appender.fill_bytes() < whole {
            self.appender.seal_early(bytes.min(whole.saturating_sub(STEP)));
        }
    }

    /// Records the end of the log and the vote again, so that damage to the records before them
    /// [can be tolerated](Self::open_needing).
    pub(crate) fn restate(&mut self) -> Result<()> {
        self.truncate_from(self.indexes().end)?;
        self.contents.vote.clone().map_or(Ok(()), |vote| self.set_vote(&vote))
    }

    /// Appends the entry at `index`, replacing any entries from that index on. Like every write to the journal, it only
    /// becomes durable with the next sync.
    pub(crate) fn append(&mut self, index: u64, entry: &[u8]) -> Result<()> {
        if !self.contents.can_append(index) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("entry {index} would leave a hole in the Raft log"),
            ));
        }
        self.write(ENTRY, index, entry).map(drop)
    }

    pub(crate) fn truncate_from(&mut self, index: u64) -> Result<()> {
        self.write(TRUNCATE_FROM, index, &[]).map(drop)
    }

    pub(crate) fn set_vote(&mut self, vote: &[u8]) -> Result<()> {
        self.write(VOTE, 0, vote).map(drop)
    }

    /// Purges all entries up to and including `index`, whose encoded log id is `name`. The vote is written again so
    /// that it survives. Returns the offset before which the log can be [freed](Syncer::free_before).
    pub(crate) fn purge_to(&mut self, index: u64, name: &[u8]) -> Result<u64> {
        let record = self.write(PURGE_TO, index, name)?;
        let needed_from = self.contents.places.front().map_or(record, |place| place.offset);
        self.contents.vote.clone().map_or(Ok(()), |vote| self.set_vote(&vote))?;
        Ok(needed_from)
    }

    fn write(&mut self, kind: i32, index: u64, body: &[u8]) -> Result<u64> {
        let message = Message::new(TOPIC, body).flag(kind);
        let offset = self.appender.append(&self.encoder.prepare(&message)?, index.into(), Timestamp::default())?;
        self.contents.apply_record(kind, index, body, offset);
        Ok(offset.get())
    }
}

impl Contents {
    fn indexes(&self) -> Range<u64> {
        self.first_index..self.first_index + self.places.len() as u64
    }

    fn place_of(&self, index: u64) -> Option<&Place> {
        self.places.get(index.saturating_sub(self.first_index).try_into().ok()?)
    }

    fn can_append(&self, index: u64) -> bool {
        self.places.is_empty() || index <= self.indexes().end
    }

    fn replay(&mut self, unit: &Unit<Bytes>) -> Option<()> {
        let (kind, index) = (unit.flag(), unit.queue_offset().get());
        let is_valid = (ENTRY..=VOTE).contains(&kind) && (kind != ENTRY || self.can_append(index));
        // Require the whole-unit CRC. If damage hits that property's name, the unit still parses but only its body is
        // verified.
        (is_valid && unit.has_unit_crc()).then(|| self.apply_record(kind, index, unit.body(), unit.physical_offset()))
    }

    fn apply_record(&mut self, kind: i32, index: u64, body: &[u8], offset: PhysicalOffset) {
        let count_before = |index: u64| (index.clamp(self.first_index, self.indexes().end) - self.first_index) as usize;
        match kind {
            ENTRY => {
                self.places.truncate(count_before(index));
                self.first_index = index - self.places.len() as u64;
                self.places.push_back(Place { offset: offset.get(), bytes_before: self.bytes });
            }
            TRUNCATE_FROM => {
                self.places.truncate(count_before(index));
                self.first_index = self.first_index.min(index);
            }
            PURGE_TO => {
                let count = count_before(index.saturating_add(1));
                self.places.drain(..count);
                self.first_index += count as u64;
                self.purged = Some(body.to_vec());
            }
            _ => self.vote = Some(body.to_vec()),
        }
        self.bytes += RECORD_OVERHEAD + body.len() as u64;
    }
}

impl Syncer {
    /// Makes all records written so far durable, and updates the file `synced`.
    ///
    /// That file is not itself synced, which would double the cost. If a power cut leaves an older version of it, the
    /// smaller range in that version is still correct.
    pub(crate) fn sync(&self) -> Result<()> {
        let end = self.log.end();
        self.log.sync_to(end)?;
        let (file, synced) = &mut *lock(&self.synced);
        synced.end = synced.end.max(end.get());
        Ok(file.write_at(&synced.to_bytes(), 0)?)
    }

    /// Deletes the segments that end at or before `offset`. The purge record that made them unnecessary must have been
    /// synced first.
    pub(crate) fn free_before(&self, offset: u64) -> Result<()> {
        let start = offset - offset % self.log.segment_bytes();
        if start > self.log.start().get() {
            let mut guard = lock(&self.synced);
            let (file, synced) = &mut *guard;
            synced.start = synced.start.max(start);
            file.write_at(&synced.to_bytes(), 0).and_then(|()| file.sync())?;
            drop(guard);
            self.log.remove_before(start.into())?;
        }
        Ok(())
    }
}

impl SyncedRange {
    fn to_bytes(self) -> Vec<u8> {
        let numbers = [self.owner, self.start, self.end].map(u64::to_be_bytes);
        [numbers.as_flattened(), &crc32fast::hash(numbers.as_flattened()).to_be_bytes()].concat()
    }

    fn read(file: &DataFile) -> Result<Option<Self>> {
        let mut bytes = [0; SYNCED_RANGE_BYTES];
        file.read_at(&mut bytes, 0)?;
        let number = |place: usize| u64::from_be_bytes(bytes.as_chunks().0[place]);
        Ok(Some(Self { owner: number(0), start: number(1), end: number(2) })
            .filter(|synced| synced.to_bytes() == bytes))
    }
}

/// Locks `mutex` and ignores poisoning, so that a node can still report its failure and shut down after a panic.
///
/// The whole crate uses this function. It is defined here because the crash tests compile this file by itself.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
