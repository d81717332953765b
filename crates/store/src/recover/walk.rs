//! Reads the log unit by unit, skips over damage, and decides where the log ends.

use std::ops::Range;

use commitlog::{CommitLog, Cursor, Tail};
use consumequeue::Queue;
use unit_codec::{FILLER_LEN, Frame, MIN_UNIT_LEN, Unit};

use crate::dir::inventory::{Inventory, WriterStatus};
use crate::units::{end_of, last_entry, undecided_at};
use crate::{Error, ErrorKind, PhysicalOffset, Result, StoredMessage, Timestamp};

/// A queue entry that points more than this many segments past the end of the log is taken to be corrupt, rather than
/// to be evidence of lost segments.
const MAX_LOST_LAST_SEGMENTS: u64 = 16;

/// How far the log once reached, according to the store's other files.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KnownEnd {
    /// The state file records this offset. The timestamp is an upper bound for the store time of the last unit before
    /// it.
    Recorded(PhysicalOffset, Timestamp),
    /// The furthest queue entry points at a unit that ends at this offset.
    Queued(PhysicalOffset),
}

impl KnownEnd {
    /// Returns the furthest end of a unit that the last entry of any queue points at. Implausible entries are ignored.
    pub(crate) fn of_queues<'a>(queues: impl IntoIterator<Item = &'a Queue>, log: &CommitLog) -> Result<Option<Self>> {
        let limit = log.end().get().saturating_add(MAX_LOST_LAST_SEGMENTS * log.segment_bytes());
        let mut furthest = None;
        for queue in queues {
            let last = last_entry(queue)?.filter(|entry| entry.is_message());
            let end = last.map(|entry| entry.physical_offset().get().saturating_add(entry.size().into()));
            furthest = furthest.max(end.filter(|&end| end <= limit));
        }
        Ok(furthest.map(|end| Self::Queued(end.into())))
    }

    pub(crate) fn offset(self) -> PhysicalOffset {
        let (Self::Recorded(offset, _) | Self::Queued(offset)) = self;
        offset
    }
}

/// One item that a [`Walk`] has found in the log.
pub(crate) enum Walked {
    Unit(StoredMessage),
    /// A unit whose writer omitted the body CRC. The value is a copy with that CRC filled in.
    WithoutBodyCrc(StoredMessage),
    /// A unit that fails the check of its whole-unit CRC, although the evidence does not prove it corrupt. It cannot be
    /// read, but recovery must not cut it off, and a repair must not overwrite it.
    InDoubt(StoredMessage),
    /// A range of the log that holds no intact unit, and is not an unfinished write that a crash left at the log's end.
    Damage(Range<PhysicalOffset>),
}

impl Walked {
    pub(crate) fn unit(&self) -> Option<&StoredMessage> {
        match self {
            Self::Unit(unit) | Self::WithoutBodyCrc(unit) | Self::InDoubt(unit) => Some(unit),
            Self::Damage(_) => None,
        }
    }

    pub(crate) fn range(&self) -> Range<PhysicalOffset> {
        match self {
            Self::Unit(unit) | Self::WithoutBodyCrc(unit) | Self::InDoubt(unit) => unit.physical_offset()..end_of(unit),
            Self::Damage(range) => range.clone(),
        }
    }
}

/// The reason for a walk, which affects how the end of the log is determined.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The recovery of a store that is opened read-only. If RocketMQ closed the log cleanly, zeros in place of the next
    /// unit are taken for the log's end. To save time, the rest of the files is not searched for later units.
    Read,
    /// A writer's recovery.
    Write,
    /// A walk that verifies the store. Unlike in a recovery, the log's end may lie in a segment whose file is missing.
    /// The missing part is then reported as damage, because a repair can create that segment again.
    Check,
}

/// A sequential pass over the log that yields units and damaged ranges, and stops before a torn tail: the unfinished
/// writes that a crash left after the last intact unit.
pub(crate) struct Walk {
    log: CommitLog,
    tail: Tail,
    cursor: Cursor,
    writer_status: WriterStatus,
    /// True if a writer has opened the store after a crash, and has not yet recorded where the log ends.
    is_in_recovery: bool,
    known_end: Option<KnownEnd>,
    /// According to RocketMQ's `checkpoint` file, the units stored up to this time are durable.
    flushed: Timestamp,
    /// Where the log's files ended when the walk began.
    files_end: PhysicalOffset,
    /// The start of the last segment that does not begin with zeros, or the log's start if there is none.
    last_used: PhysicalOffset,
    purpose: Purpose,
    /// The store timestamp of the last unit that was walked.
    time: Option<Timestamp>,
}

impl Walk {
    pub(crate) fn new(
        inventory: &Inventory,
        from: PhysicalOffset,
        known_end: Option<KnownEnd>,
        purpose: Purpose,
    ) -> Result<Self> {
        let log = &inventory.log;
        let mut walk = Self {
            log: log.clone(),
            tail: log.tail(from),
            cursor: log.cursor(),
            writer_status: inventory.writer_status,
            is_in_recovery: inventory.is_in_recovery,
            known_end,
            flushed: inventory.flushed.surely_synced(),
            files_end: log.end(),
            last_used: log.last_used_segment()?,
            purpose,
            time: None,
        };
        walk.move_to(from)?;
        Ok(walk)
    }

    pub(crate) fn position(&self) -> PhysicalOffset {
        self.tail.next_offset()
    }

    pub(crate) fn move_to(&mut self, position: PhysicalOffset) -> Result<()> {
        let tail = self.log.tail(position);
        // Stop at the current end of the log. Otherwise the walk might never catch up with a fast writer.
        self.tail = if self.writer_status == WriterStatus::Live { tail.up_to_now()? } else { tail };
        Ok(())
    }

    /// Returns the next unit or damaged range, or `None` at the end of the log.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Walked>> {
        let intact = if self.position() < self.files_end { self.tail.next_unit()? } else { None };
        let Some(unit) = intact else { return self.next_after_stop() };
        self.time = Some(unit.store_timestamp());
        Ok(Some(Walked::Unit(unit)))
    }

    /// Handles a position that has no intact unit: decides whether it holds an unreadable unit, starts a damaged range,
    /// or is the end of the log.
    #[cold]
    fn next_after_stop(&mut self) -> Result<Option<Walked>> {
        let position = self.position();
        let is_inside = position < self.last_used || self.synced_end().is_some_and(|end| position < end);
        if !is_inside && (position >= self.files_end || self.is_trusted_blank_end(position)?) {
            return Ok(None);
        }
        if (is_inside || self.writer_status != WriterStatus::Live)
            && let Some(walked) = self.unreadable_unit(position)?
        {
            self.time = walked.unit().map(StoredMessage::store_timestamp);
            self.move_to(walked.range().end)?;
            return Ok(Some(walked));
        }
        let next = match self.next_readable(position)? {
            Some(unit) if is_inside || !self.is_left_over(&unit) => {
                self.time = self.time.or(Some(unit.store_timestamp()));
                Some(unit.physical_offset())
            }
            _ => self.end_of_last_damage(position)?,
        };
        let Some(next) = next else { return Ok(None) };
        // A running writer finishes one unit before it starts the next. If the unit at `position` can be read now, it
        // was a write in progress and not damage.
        if self.writer_status == WriterStatus::Live && self.log.tail(position).next_unit()?.is_some() && !is_inside {
            return Ok(None);
        }
        self.move_to(next)?;
        Ok(Some(Walked::Damage(position..next)))
    }

    /// Returns the offset up to which the log is known to have been complete and durable. After a crash, queue entries
    /// do not prove that, because they can reach the disk before their units.
    pub(crate) fn synced_end(&self) -> Option<PhysicalOffset> {
        let is_proof =
            |end: &KnownEnd| matches!(end, KnownEnd::Recorded(..)) || self.writer_status != WriterStatus::Crashed;
        self.known_end.filter(is_proof).map(KnownEnd::offset)
    }

    /// Returns true if there are zeros at `position` that can be taken for the end of the log without a search for
    /// later units.
    fn is_trusted_blank_end(&mut self, position: PhysicalOffset) -> Result<bool> {
        let is_trusted = match (self.writer_status, self.known_end) {
            (WriterStatus::Crashed, _) => false,
            (WriterStatus::Live, _) => !self.is_in_recovery,
            (WriterStatus::Closed, Some(KnownEnd::Recorded(end, _))) => position == end,
            (WriterStatus::Closed, _) => self.purpose == Purpose::Read,
        };
        Ok(is_trusted && self.tail.is_blank()?)
    }

    /// Returns true if `unit`, which was found after the apparent end of the log, is stale data.
    ///
    /// RocketMQ can leave old units after the end of a cleanly closed log, and recovery must not make them part of the
    /// log again. They are recognized by a store timestamp older than that of the last unit before the end. A unit that
    /// is not older is a real message, and only seems to lie past the end because its queue entry was lost.
    fn is_left_over(&self, unit: &StoredMessage) -> bool {
        let end_time = match self.known_end {
            _ if self.writer_status == WriterStatus::Crashed => None,
            Some(KnownEnd::Recorded(_, latest)) => self.time.or(Some(latest)),
            Some(KnownEnd::Queued(_)) => self.time,
            None => None,
        };
        Some(unit.store_timestamp()) < end_time
    }

    /// Returns the unit at `offset` if a normal read rejects it but recovery must keep it in the log. Either its writer
    /// omitted the body CRC, or it fails the check of its whole-unit CRC without being provably corrupt.
    fn unreadable_unit(&mut self, offset: PhysicalOffset) -> Result<Option<Walked>> {
        if let Some(unit) = with_body_crc(&mut self.cursor, offset)? {
            return Ok(Some(Walked::WithoutBodyCrc(unit)));
        }
        Ok(undecided_at(&mut self.cursor, offset)?.map(Walked::InDoubt))
    }

    /// Returns the first unit at or after `from` that recovery must keep: one that is intact, lacks only its body CRC,
    /// or fails the check of its whole-unit CRC without being provably corrupt.
    fn next_readable(&mut self, from: PhysicalOffset) -> Result<Option<StoredMessage>> {
        let mut scan = self.log.scan(from);
        while let Some(read) = scan.next() {
            let next = match read.map_err(Error::from) {
                Ok(unit) => Some(unit),
                Err(error) if error.kind() == ErrorKind::Io => return Err(error),
                Err(_) => self.unreadable_unit(scan.next_offset())?.and_then(|walked| walked.unit().cloned()),
            };
            if next.is_some() {
                return Ok(next);
            }
        }
        Ok(None)
    }

    /// Ends the walk when no unit from `position` on is to be kept. If some of the following bytes were once durable,
    /// they still belong to the log, and are returned as damage.
    ///
    /// The caller may be discarding units of incomplete transactions. Each such unit records how far the log had been
    /// synced when the unit was written, and `durable_end` is the highest of those offsets. The bytes from `position`
    /// up to it were durable, and so count as damage.
    pub(crate) fn end_at(&mut self, position: PhysicalOffset, durable_end: PhysicalOffset) -> Result<Option<Walked>> {
        let synced = Some(durable_end).filter(|&end| position < end && self.can_end_a_unit(position, end));
        let end = self.end_of_last_damage(position)?.max(synced);
        self.move_to(end.unwrap_or(position))?;
        Ok(end.map(|end| Walked::Damage(position..end)))
    }

    /// Returns the known end of the log if the unreadable bytes from `position` up to that end are damage rather than a
    /// write that a crash left unfinished. That is the case if the log was closed cleanly or checkpointed there, since
    /// those units were once complete.
    fn end_of_last_damage(&mut self, position: PhysicalOffset) -> Result<Option<PhysicalOffset>> {
        let Some(end) = self.synced_end().filter(|&end| position < end) else { return Ok(None) };
        // If only a queue entry shows `end`, and the log has zeros at `position`, the entry is more likely a leftover
        // than evidence that the log has lost units. An end that mqsilo's state file records is always believed.
        let is_believed = matches!(self.known_end, Some(KnownEnd::Recorded(..)))
            || (self.writer_status == WriterStatus::Closed
                && Frame::peek(&self.cursor.bytes(position, FILLER_LEN)?) != Frame::Blank);
        let is_in_reach = self.purpose == Purpose::Check || end <= self.files_end;
        Ok((is_believed && self.can_end_a_unit(position, end) && is_in_reach).then_some(end))
    }

    /// Returns true if units that start at `position` could end exactly at `end`. Unless `end` is a segment boundary,
    /// there must be room for a unit before it, and room after it for the record that marks the end of a segment.
    fn can_end_a_unit(&self, position: PhysicalOffset, end: PhysicalOffset) -> bool {
        let size = self.log.segment_bytes();
        let within = end.get() % size;
        let last_piece = within.min(end.get() - position.get());
        within == 0 || (last_piece >= MIN_UNIT_LEN as u64 && within + FILLER_LEN as u64 <= size)
    }

    /// Returns how far the log once reached, if it has lost units that were durable. Call this at the end of the walk.
    pub(crate) fn lost_end(&self) -> Option<PhysicalOffset> {
        let end = self.known_end?.offset();
        let was_synced = match self.writer_status {
            WriterStatus::Live => false,
            _ => {
                self.synced_end().is_some() || end > self.files_end || self.time.is_some_and(|time| time < self.flushed)
            }
        };
        (was_synced && self.position() < end).then_some(end)
    }
}

#[cfg(feature = "check")]
impl Walk {
    /// Returns where the log's files ended when the walk began.
    #[inline]
    pub(crate) fn files_end(&self) -> PhysicalOffset {
        self.files_end
    }

    /// Returns the store timestamp of the last unit that was walked.
    pub(crate) fn last_time(&self) -> Option<Timestamp> {
        self.time
    }

    /// Records the store timestamp of a unit that a read-ahead thread has supplied, as if [`next`](Self::next) had
    /// returned the unit. Returns false, and does nothing, if the unit lies beyond where the log's files ended when the
    /// walk began.
    #[inline]
    pub(crate) fn accept(&mut self, unit: &StoredMessage) -> bool {
        let is_inside = unit.physical_offset() < self.files_end;
        if is_inside {
            self.time = Some(unit.store_timestamp());
        }
        is_inside
    }
}

/// Returns the unit at `offset` with its body CRC filled in, if its writer omitted that CRC and it is otherwise intact.
pub(crate) fn with_body_crc(cursor: &mut Cursor, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
    let Frame::Unit { size } = Frame::peek(&cursor.bytes(offset, FILLER_LEN)?) else { return Ok(None) };
    let restored = unit_codec::with_body_crc(&cursor.bytes(offset, size as usize)?);
    let decoded = restored.and_then(|bytes| Unit::decode_with_doubt(bytes.into()).ok());
    Ok(decoded.filter(|(unit, doubt)| doubt.is_none() && unit.physical_offset() == offset).map(|(unit, _)| unit))
}
