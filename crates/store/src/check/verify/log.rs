//! Checks the commit log itself, and records where it is damaged.
//!
//! While the log is free of damage, a second thread reads ahead and verifies the CRCs.

use std::iter::once;
use std::ops::Range;
use std::thread::{self, JoinHandle};

use commitlog::{CommitLog, Tail};
use crossbeam_channel::{Receiver, Sender};
use segment::DataFile;

use super::disk_state::DiskState;
use super::report::{Fault, FaultKind, Faults, MAX_LISTED};
use crate::dir::inventory::WriterStatus;
use crate::dir::layout::Feature;
use crate::groups::stored::StoredPositions;
use crate::recover::transactions::TransactionWalk;
use crate::recover::walk::{KnownEnd, Purpose, Walked};
use crate::units::end_of;
use crate::{Error, ErrorKind, Options, PhysicalOffset, Result, StoredMessage, Timestamp};

/// The number of log bytes that the checking thread reads by itself before it starts or restarts the read-ahead thread.
/// Damage stops that thread, so a log with damage throughout would otherwise start a great many threads.
const WALKED_BYTES: u64 = 1 << 20;

/// The read-ahead thread sends units in batches of about this many bytes. At most `WAITING_BATCHES` batches can be
/// queued, which bounds the memory use.
const BATCH_BYTES: u64 = 128 << 10;
const WAITING_BATCHES: usize = 8;

/// A range of the log that contains no intact unit.
#[derive(Clone, Debug)]
pub(crate) struct Stretch {
    pub(crate) range: Range<PhysicalOffset>,
    /// The store timestamp of the preceding unit, or of the following unit if there is no preceding one.
    pub(crate) time: Option<Timestamp>,
}

impl Stretch {
    /// Returns the element of `stretches` whose log range contains `offset`. `stretches` must be in log order.
    #[inline]
    pub(crate) fn containing(stretches: &[Self], offset: PhysicalOffset) -> Option<&Self> {
        let after = stretches.partition_point(|stretch| stretch.range.start <= offset);
        stretches[..after].last().filter(|stretch| offset < stretch.range.end)
    }
}

/// The damage found in the log, in the form that a repair needs. The lists of ranges are in log order.
#[derive(Debug, Default)]
pub(crate) struct LogDamage {
    pub(crate) stretches: Vec<Stretch>,
    /// Runs of placeholders, the dummy units with which earlier repairs overwrote damage. They are not faults, but a
    /// replica or a backup may still have the messages that they replaced.
    pub(crate) covered: Vec<Stretch>,
    /// Runs of units that lack only their body CRC.
    pub(crate) without_body_crc: Vec<Range<PhysicalOffset>>,
    pub(crate) has_trailing_bytes: bool,
    /// If units that were once durable are missing from the end of the log, the offset at which the log used to end.
    pub(crate) lost_end: Option<PhysicalOffset>,
    /// The lost messages, known from queue entries that point into `stretches`.
    pub(crate) lost: Vec<LostRun>,
}

/// A run of consecutive lost messages in one queue. `places` holds the queue offsets of the first and the last message,
/// and `offsets` holds their physical offsets.
#[derive(Debug)]
pub(crate) struct LostRun {
    pub(crate) topic: String,
    pub(crate) queue_id: u32,
    pub(crate) places: (u64, u64),
    pub(crate) offsets: (PhysicalOffset, PhysicalOffset),
}

impl LogDamage {
    pub(crate) fn note_lost(&mut self, topic: &str, queue_id: u32, at: u64, offset: PhysicalOffset) {
        let count = self.lost.len();
        match self.lost.last_mut() {
            Some(run) if (&*run.topic, run.queue_id, run.places.1 + 1) == (topic, queue_id, at) => {
                run.places.1 = at;
                run.offsets.1 = offset;
            }
            _ if count == MAX_LISTED => {}
            _ => self.lost.push(LostRun {
                topic: topic.to_owned(),
                queue_id,
                places: (at, at),
                offsets: (offset, offset),
            }),
        }
    }

    #[cold]
    pub(crate) fn note_placeholder(&mut self, unit: &StoredMessage) {
        let range = unit.physical_offset()..end_of(unit);
        match self.covered.last_mut() {
            Some(last) if last.range.end == range.start => last.range.end = range.end,
            _ => self.covered.push(Stretch { range, time: Some(unit.store_timestamp()) }),
        }
    }

    pub(crate) fn contains(&self, offset: PhysicalOffset) -> bool {
        Stretch::containing(&self.stretches, offset).is_some()
    }
}

/// Yields the units of the log in order, and records the damage that it passes.
pub(crate) struct LogCheck<'a> {
    disk: &'a DiskState,
    log: &'a CommitLog,
    pub(crate) walk: TransactionWalk,
    /// The read-ahead thread, if one is running, and the end of the last unit taken from it. While this is set, units
    /// come from that thread instead of `walk`, so the position of `walk` is out of date.
    ahead: Option<(ReadAhead, PhysicalOffset)>,
    may_read_ahead: bool,
    /// The offset at which reading ahead last started or stopped, from which [`WALKED_BYTES`] is measured.
    walked_from: PhysicalOffset,
    pub(crate) known_end: Option<PhysicalOffset>,
    /// The start of the log. It advances if retention deletes segments that the check has not read yet.
    pub(crate) start: PhysicalOffset,
    pub(crate) damage: LogDamage,
    pub(crate) faults: Faults,
}

impl<'a> LogCheck<'a> {
    pub(crate) fn new(disk: &'a DiskState, options: &Options) -> Result<Self> {
        let start = disk.log_start();
        let known_end = disk.known_end()?;
        Ok(Self {
            disk,
            log: &disk.inventory.log,
            walk: TransactionWalk::new(
                &disk.inventory,
                &StoredPositions::read(&disk.inventory.paths)?,
                start,
                known_end,
                Purpose::Check,
            )?,
            ahead: None,
            // Do not read ahead while a writer is appending: the read-ahead thread bypasses `walk`, and only `walk`
            // knows where reading must stop in a log that is growing.
            may_read_ahead: options.background_threads && disk.inventory.writer_status != WriterStatus::Live,
            walked_from: start,
            known_end: known_end.map(KnownEnd::offset),
            start,
            damage: LogDamage::default(),
            faults: Faults::default(),
        })
    }

    pub(crate) fn position(&self) -> PhysicalOffset {
        self.ahead.as_ref().map_or(self.walk.position(), |ahead| ahead.1)
    }

    /// Returns an upper bound for the offsets that the log has ever used: the end of its last segment file, or the
    /// offset that the log is known to have reached earlier, whichever is greater.
    #[inline]
    pub(crate) fn reach(&self) -> PhysicalOffset {
        self.walk.units().files_end().max(self.known_end.unwrap_or_default())
    }

    #[inline]
    pub(crate) fn next_unit(&mut self) -> Result<Option<StoredMessage>> {
        if let Some((ahead, position)) = &mut self.ahead {
            if let Some(unit) = ahead.next().filter(|unit| self.walk.accept(unit)) {
                *position = end_of(&unit);

                return Ok(Some(unit));
            }
            self.walked_from = *position;
            self.ahead = None;
            self.walk.move_to(self.walked_from)?;
        }
        self.walk_on()
    }

    #[inline]
    fn walk_on(&mut self) -> Result<Option<StoredMessage>> {
        loop {
            match self.walk.next() {
                Ok(Some(Walked::Unit(unit))) if has_its_body_crc(&unit) => {
                    if self.may_read_ahead && unit.physical_offset().get() >= self.walked_from.get() + WALKED_BYTES {
                        self.start_reading_ahead();
                    }
                    return Ok(Some(unit));
                }
                Ok(Some(Walked::Unit(unit) | Walked::WithoutBodyCrc(unit))) => {
                    self.note_body_crc(&unit);
                    return Ok(Some(unit));
                }
                Ok(Some(Walked::InDoubt(unit))) => {
                    self.note_undecided(unit.physical_offset());
                    return Ok(Some(unit));
                }
                Ok(Some(Walked::Damage(range))) => self.note_damage(range)?,
                Ok(None) => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Expired => self.go_to_log_start()?,
                Err(error) => return Err(error),
            }
        }
    }

    #[cold]
    fn start_reading_ahead(&mut self) {
        self.walked_from = self.position();
        self.ahead = ReadAhead::start(self.log.tail(self.walked_from)).map(|ahead| (ahead, self.walked_from));
    }

    /// Skips to the oldest segment that still exists, after the segment to be read turned out to be gone. If the store
    /// was closed cleanly and no writer has it open, retention cannot be running, so the skipped range is recorded as
    /// damage. Otherwise retention is assumed to have deleted the skipped segments.
    #[cold]
    fn go_to_log_start(&mut self) -> Result<()> {
        if self.disk.is_closed() {
            self.note_damage(self.position()..self.log.start())?;
        } else {
            self.start = self.log.start();
        }
        self.walk.move_to(self.log.start())
    }

    #[cold]
    fn note_damage(&mut self, range: Range<PhysicalOffset>) -> Result<()> {
        // If no file holds this offset, `finish` reports the missing segment, so no fault is added here.
        let is_stored = !self.log.cursor().bytes(range.start, 1)?.is_empty();
        if let Some(error) = self.log.read(range.start).err().filter(|_| is_stored).map(Error::from) {
            if error.kind() == ErrorKind::Io {
                return Err(error);
            }
            let problem = if self.log.voided().binary_search(&range.start).is_ok() {
                format!("the unit at offset {} is part of a transaction that a crash has torn", range.start)
            } else {
                error.message_about(&self.log.path_of(range.start))
            };
            let problem = format!("{problem}; the log goes on at offset {}", range.end);
            self.faults.add(self.fault(FaultKind::DamagedLog, range.start, problem));
        }
        if !range.is_empty() {
            self.damage.stretches.push(Stretch { range, time: self.walk.units().last_time() });
        }
        Ok(())
    }

    /// Reports a unit that fails the check of its whole-unit CRC but may still be intact. A broker may have copied the
    /// CRC property from another unit along with the message, or the unit may never have had such a CRC. The unit is
    /// not added to the damaged ranges, so that a repair does not overwrite it.
    #[cold]
    fn note_undecided(&mut self, offset: PhysicalOffset) {
        let problem = format!(
            "the unit at offset {offset} fails its CRC and cannot be read. It may be intact if a broker copied that CRC or \
             it never had one, so a repair leaves it as it is, unless a queue's entry contradicts its header"
        );
        self.faults.add(self.fault(FaultKind::DamagedLog, offset, problem));
    }

    /// Records `unit` as damaged although it passes its own checks. Call this when a queue entry points at the unit,
    /// but the unit's header names another queue or none, which proves that the header is corrupt.
    pub(crate) fn note_misnamed(&mut self, unit: &StoredMessage, problem: &str) {
        let range = unit.physical_offset()..end_of(unit);
        if !self.damage.contains(range.start) {
            self.faults.add(self.fault(
                FaultKind::DamagedLog,
                range.start,
                format!("the unit at offset {} {problem}", range.start),
            ));
            let at = self.damage.stretches.partition_point(|stretch| stretch.range.start < range.start);
            self.damage.stretches.insert(at, Stretch { range, time: Some(unit.store_timestamp()) });
        }
    }

    fn note_body_crc(&mut self, unit: &StoredMessage) {
        let offset = unit.physical_offset();
        let size = self.log.segment_bytes();
        match self.damage.without_body_crc.last_mut() {
            Some(run) if run.end == offset => run.end = end_of(unit),
            _ => self.damage.without_body_crc.push(offset..end_of(unit)),
        }
        let path = || self.log.path_of(offset);
        self.faults.add_to_run(FaultKind::ZeroBodyCrc, (0, offset.get() / size), |kind| {
            let cause = "as when another writer stores a batch with a CRC of 0; RocketMQ would cut the log there";
            let problem = format!("the unit at offset {offset} is whole but lacks its body CRC, {cause}");
            Fault::new(kind, path(), offset.get() % size, problem).at(offset)
        });
    }

    /// Checks for missing or truncated segments, and for data after the log's end. Call this after the last unit, when
    /// the end is known.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let end = self.position();
        let size = self.log.segment_bytes();
        let is_closed = self.disk.is_closed();
        let mut expected = self.start;
        let mut missing = Vec::new();
        for segment in self.log.segments().into_iter().filter(|segment| is_closed || segment.start < end) {
            missing.push(expected..segment.start.min(end));
            expected = PhysicalOffset::new(segment.start.get() + size);
            if is_closed || segment.end < end {
                missing.push(segment.end..expected);
            }
        }
        missing.push(expected..end);
        let is_spread = self.disk.inventory.paths.layout.has(Feature::SpreadLog);
        for Range { start, end } in missing.into_iter().filter(|range| !range.is_empty() && !is_spread) {
            let what = if start.get().is_multiple_of(size) { "missing" } else { "cut short" };
            let problem = format!("this segment is {what}, so the log lacks the offsets from {start} to {end}");
            self.faults.add(self.fault(FaultKind::MissingSegment, start, problem));
        }
        // Report a log that is shorter than it once was. This is skipped if the store was closed cleanly, because the
        // check of the consume queues then already reports the queue entries that point past the log's end.
        if let Some(former) = self.walk.lost_end().filter(|_| !is_closed) {
            self.damage.lost_end = Some(former);
            let problem =
                format!("the log ends at offset {end}, though it was on the disk up to offset {former} at least");
            self.faults.add(self.fault(FaultKind::MissingSegment, end, problem));
        }
        if is_closed && let Some(offset) = self.trailing_bytes(end)? {
            self.damage.has_trailing_bytes = true;
            let problem =
                format!("the log ends at offset {end}, but there is unexpected data after the end, at offset {offset}");
            self.faults.add(self.fault(FaultKind::TrailingBytes, offset, problem));
        }
        Ok(())
    }

    /// Returns the offset of the first unexpected non-zero byte after the log's `end`. mqsilo leaves only zeros there.
    /// RocketMQ marks the end with eight zero bytes, and can leave arbitrary data after them.
    fn trailing_bytes(&mut self, end: PhysicalOffset) -> Result<Option<PhysicalOffset>> {
        let is_ours = self.disk.final_state(end).is_some();
        let mut chunk = Vec::new();
        for segment in self.log.segments().into_iter().filter(|segment| segment.end > end) {
            let from = segment.start.max(end);
            if (is_ours || !self.log.tail(from).is_blank()?)
                && let Some(file) = DataFile::open(&self.log.path_of(from))?
                && let Some(position) = file.next_nonzero_chunk(from.get() - segment.start.get(), &mut chunk)?
            {
                let zeros = chunk.iter().take_while(|&&byte| byte == 0).count() as u64;
                return Ok(Some(PhysicalOffset::new(segment.start.get() + position + zeros)));
            }
        }
        Ok(None)
    }

    fn fault(&self, kind: FaultKind, offset: PhysicalOffset, problem: String) -> Fault {
        Fault::new(kind, self.log.path_of(offset), offset.get() % self.log.segment_bytes(), problem).at(offset)
    }
}

/// Reads and verifies units on a background thread. It yields units until it reaches anything other than a plainly
/// intact unit, and then stops without giving a reason. The caller continues from that point to find out whether the
/// cause is damage, an error or the end of the log.
pub(crate) struct ReadAhead {
    batch: std::vec::IntoIter<StoredMessage>,
    batches: Receiver<Vec<StoredMessage>>,
    thread: Option<JoinHandle<()>>,
}

impl ReadAhead {
    /// Starts a thread that reads units with the log cursor `tail`. Returns `None` if the thread cannot be spawned.
    pub(crate) fn start(tail: Tail) -> Option<Self> {
        let (sender, batches) = crossbeam_channel::bounded(WAITING_BATCHES);
        let thread =
            thread::Builder::new().name("mqsilo-read".into()).spawn(move || read_batches(tail, &sender)).ok()?;
        Some(Self { batch: Vec::new().into_iter(), batches, thread: Some(thread) })
    }

    #[inline]
    pub(crate) fn next(&mut self) -> Option<StoredMessage> {
        while self.batch.as_slice().is_empty() {
            self.batch = self.batches.recv().ok()?.into_iter();
        }
        self.batch.next()
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        // Dropping the receiver makes the thread's next send fail, so the thread exits and can be joined.
        self.batches = crossbeam_channel::never();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn read_batches(mut tail: Tail, sender: &Sender<Vec<StoredMessage>>) {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while let Ok(Some(unit)) = tail.next_unit()
        && has_its_body_crc(&unit)
    {
        bytes += u64::from(unit.size());
        batch.push(unit);
        if bytes >= BATCH_BYTES {
            let next = Vec::with_capacity(batch.len() + 1);
            // An oversized batch is followed by empty ones, so that it occupies channel capacity in proportion to its
            // size. Large units could otherwise exceed the memory bound.
            let empty = (1..bytes / BATCH_BYTES).map(|_| Vec::new());
            if once(std::mem::replace(&mut batch, next)).chain(empty).any(|batch| sender.send(batch).is_err()) {
                return;
            }
            bytes = 0;
        }
    }
    drop(sender.send(batch));
}

/// Returns true if the body CRC of a decoded unit is correct. A unit can also have a *unit CRC*, which covers all its
/// bytes, and decoding then verifies only that one. RocketMQ by default verifies only the body CRC, so in such a unit
/// the body CRC needs this separate check.
#[inline]
pub(crate) fn has_its_body_crc(unit: &StoredMessage) -> bool {
    !unit.has_unit_crc() || unit.body_crc_matches()
}
