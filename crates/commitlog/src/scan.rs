//! Sequential readers: [`Scan`] iterates up to the end that the log's handle reports, and [`Tail`] reads on beyond it
//! to find where the intact units in the files really end.

use std::borrow::Borrow;
use std::ops::Range;

use segment::DataFile;
use unit_codec::{CLAIM_LEN, FILLER_LEN, Frame};

use crate::cursor::{Content, DamagedUnit};
use crate::segments::Access;
use crate::{Bytes, Cursor, ErrorKind, PhysicalOffset, Result, Unit};

/// The first byte of both the V1 and the V2 unit magic, which is stored `MAGIC_POSITION` bytes into a unit.
const MAGIC_FIRST_BYTE: u8 = 0xDA;
const MAGIC_POSITION: u64 = 4;

/// How many bytes ahead of its position a scan prefetches the log into the CPU cache. The scan must do this itself,
/// because the CPU's own prefetcher stops at each page boundary.
const PREFETCH_BYTES: u64 = 4096;

/// Iterates over a log's units in order.
///
/// A corrupt region yields one [`Damaged`](ErrorKind::Damaged) error, and the scan continues after it. After an
/// [`Expired`](ErrorKind::Expired) error the scan continues at the log's start, and after any other error it retries
/// the same unit. `None` means that the scan has reached the log's current end, and it can be polled again later.
#[derive(Debug)]
pub struct Scan {
    cursor: Cursor,
    position: u64,
}

impl Scan {
    pub(crate) fn new(cursor: Cursor, position: u64) -> Self {
        Self { cursor, position }
    }

    /// Returns the offset at which the scan continues. After a `Damaged` error, this is the end of the corrupt region.
    pub fn next_offset(&self) -> PhysicalOffset {
        PhysicalOffset::new(self.position)
    }

    /// Returns the current end of the log that is being scanned.
    #[inline]
    pub fn log_end(&self) -> PhysicalOffset {
        self.cursor.log.end()
    }

    /// Reads the next unit that starts before `end`. On damage, returns the inner error and stays at the damaged
    /// offset.
    fn step(&mut self, end: u64) -> Result<Option<std::result::Result<Unit<Bytes>, DamagedUnit>>> {
        while self.position < end {
            match self.cursor.find(self.position)? {
                Content::Unit(unit) => return Ok(Some(Ok(self.advance_past(unit)))),
                Content::SkipTo(next) => self.position = next,
                Content::Damage(damage) => return Ok(Some(Err(damage))),
            }
        }
        Ok(None)
    }

    /// Returns the next unit if it starts before `end`, is intact, and is within the bytes that the scan has cached. If
    /// the result is `None`, the scan has not moved and [`next`](Iterator::next) handles the general case.
    #[inline(always)]
    pub fn intact_unit(&mut self, end: u64) -> Option<Unit<Bytes>> {
        let unit = if self.position < end { self.cursor.intact_unit(self.position)? } else { return None };
        Some(self.advance_past(unit))
    }

    /// Like [`intact_unit`](Self::intact_unit), but overwrites the unit in `slot` as [`Cursor::intact_unit_over`] does.
    #[inline(always)]
    pub fn intact_unit_over<'s>(&mut self, end: u64, slot: &'s mut Option<Unit<Bytes>>) -> Option<&'s Unit<Bytes>> {
        let unit = if self.position < end { self.cursor.intact_unit_over(self.position, slot)? } else { return None };
        Some(self.advance_past(unit))
    }

    #[cold]
    fn next_slow(&mut self, end: u64) -> Option<Result<Unit<Bytes>>> {
        match self.step(end) {
            Ok(Some(Ok(unit))) => Some(Ok(unit)),
            Ok(None) => None,
            Ok(Some(Err(damage))) => Some(self.skip_target(&damage, end).and_then(|next| {
                self.position = next.unwrap_or(end);
                Err(damage.error)
            })),
            Err(error) => {
                if error.kind() == ErrorKind::Expired {
                    self.position = self.cursor.log.start().get();
                }
                Some(Err(error))
            }
        }
    }

    #[inline(always)]
    fn advance_past<U: Borrow<Unit<Bytes>>>(&mut self, unit: U) -> U {
        let size = unit.borrow().size();
        self.position += u64::from(size);
        self.cursor.prefetch(PhysicalOffset::new(self.position + PREFETCH_BYTES), size as usize);
        unit
    }

    /// Returns the offset at which the scan can continue after `damage`: the end of the damaged unit if that is known,
    /// or else the next unit header before `end`. Returns `None` if there is no such header.
    fn skip_target(&mut self, damage: &DamagedUnit, end: u64) -> Result<Option<u64>> {
        if damage.end.is_some() {
            return Ok(damage.end);
        }
        let log = self.cursor.log.clone();
        let mut from = self.position + 1;
        while let Some(extent) = log.segments.extent_at_or_after(from).filter(|extent| extent.start < end) {
            if let Some(file) = DataFile::open(&log.segments.path_of(extent.start))?
                && let Some(found) = self.search(&file, extent.start, from.max(extent.start), end)?
            {
                return Ok(Some(found));
            }
            from = extent.end;
        }
        Ok(None)
    }

    /// Searches the segment `file`, which starts at `base`, for the first unit header between `from` and `end`. A
    /// header must store its own offset, which rules out a unit that is embedded in a message body.
    fn search(&mut self, file: &DataFile, base: u64, from: u64, end: u64) -> Result<Option<u64>> {
        let mut chunk = Vec::new();
        let mut at = from - base + MAGIC_POSITION;
        while base + at < end
            && let Some(position) = file.next_nonzero_chunk(at, &mut chunk)?.filter(|position| base + position < end)
        {
            for (index, _) in chunk.iter().enumerate().filter(|&(_, &byte)| byte == MAGIC_FIRST_BYTE) {
                let offset = PhysicalOffset::new(base + position + index as u64 - MAGIC_POSITION);
                if unit_codec::claimed_offset(&self.cursor.bytes(offset, CLAIM_LEN)?) == Some(offset) {
                    return Ok(Some(offset.get()));
                }
            }
            at = position + chunk.len() as u64;
        }
        Ok(None)
    }
}

impl Iterator for Scan {
    type Item = Result<Unit<Bytes>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let end = self.log_end().get();
        match self.intact_unit(end) {
            Some(unit) => Some(Ok(unit)),
            None => self.next_slow(end),
        }
    }
}

/// Reads intact units even beyond [`CommitLog::end`](crate::CommitLog::end), to find where the log really ends after a
/// crash or while another process is appending.
#[derive(Debug)]
pub struct Tail {
    scan: Scan,
    /// The offset at or after which no unit is returned.
    limit: u64,
}

impl Tail {
    pub(crate) fn new(scan: Scan) -> Self {
        Self { scan, limit: u64::MAX }
    }

    /// Limits the tail to the data written so far, so that reading terminates even if a writer keeps appending. The
    /// tail then returns every unit that is complete now, and neither reads nor searches beyond the last nonzero byte.
    /// Calling this again moves the limit.
    ///
    /// Finding the limit reads only the log's trailing zeros. On Linux, holes and preallocated space are skipped.
    ///
    /// # Errors
    /// The directory or a segment cannot be read.
    pub fn up_to_now(mut self) -> Result<Self> {
        self.scan.cursor.release();
        let log = &self.scan.cursor.log;
        log.segments.refresh_from(self.scan.position)?;
        // Keep the limit at or after the log's start. If the segment at the tail's position has been deleted, the
        // position is then still below the limit, so the next read reports `Expired` and not the end of the log.
        self.limit = log.segments.nonzero_end(self.scan.position)?.max(log.segments.start().unwrap_or(0));
        Ok(self)
    }

    /// Returns the offset at which the next read starts. This is the end of the last unit that was read, or the start
    /// of the next segment if a later read has skipped the unused rest of that unit's segment.
    pub fn next_offset(&self) -> PhysicalOffset {
        self.scan.next_offset()
    }

    /// Returns the next unit, or `None` if no intact unit starts at the current offset. A later call checks again.
    ///
    /// # Errors
    /// A segment cannot be read, or has expired.
    #[inline(always)]
    pub fn next_unit(&mut self) -> Result<Option<Unit<Bytes>>> {
        match self.scan.intact_unit(self.limit) {
            Some(unit) => Ok(Some(unit)),
            None => self.next_unit_slow(),
        }
    }

    /// Returns the next intact unit, skipping damage, or `None` at the log's actual end. `on_damage` receives each
    /// corrupt range that is skipped. Trailing damage with no intact unit after it is not reported, and starts at the
    /// [next offset](Self::next_offset).
    ///
    /// # Errors
    /// A segment cannot be read, or has expired.
    #[inline(always)]
    pub fn next_past_damage(&mut self, on_damage: impl FnMut(Range<PhysicalOffset>)) -> Result<Option<Unit<Bytes>>> {
        match self.scan.intact_unit(self.limit) {
            Some(unit) => Ok(Some(unit)),
            None => self.next_past_damage_slow(on_damage),
        }
    }

    #[cold]
    fn next_past_damage_slow(
        &mut self,
        mut on_damage: impl FnMut(Range<PhysicalOffset>),
    ) -> Result<Option<Unit<Bytes>>> {
        loop {
            if let Some(unit) = self.next_unit_slow()? {
                return Ok(Some(unit));
            }
            let Some(skipped) = self.skip_damage()? else { return Ok(None) };
            if !skipped.is_empty() {
                on_damage(skipped);
            }
        }
    }

    #[cold]
    fn next_unit_slow(&mut self) -> Result<Option<Unit<Bytes>>> {
        match self.scan.step(self.limit)? {
            Some(Ok(unit)) => Ok(Some(unit)),
            _ => self.reread(),
        }
    }

    /// Discards the cached bytes and reads the next unit again, because a concurrent writer may have completed the unit
    /// or created a new segment since they were copied.
    fn reread(&mut self) -> Result<Option<Unit<Bytes>>> {
        while self.scan.position < self.limit {
            let segments = &self.scan.cursor.log.segments;
            let from = self.scan.position;
            if segments.extent_at_or_after(from).is_none_or(|extent| extent.start >= from) {
                segments.refresh_from(from)?;
            }
            self.scan.cursor.release();
            let unit = self.scan.step(self.limit)?.and_then(std::result::Result::ok);
            // Loop again only if the position moved but no unit was found. The read has then skipped a newly written
            // end-of-segment record, and the next round looks for the segment that follows it.
            if unit.is_some() || self.scan.position == from {
                return Ok(unit);
            }
        }
        Ok(None)
    }

    /// Returns true if nothing is written at the [next offset](Self::next_offset), or that offset has reached the limit
    /// set by [`up_to_now`](Self::up_to_now).
    ///
    /// # Errors
    /// The segment cannot be read.
    pub fn is_blank(&mut self) -> Result<bool> {
        if self.scan.position >= self.limit {
            return Ok(true);
        }
        let head = self.scan.cursor.bytes(self.next_offset(), FILLER_LEN)?;
        Ok(head.is_empty() || Frame::peek(&head) == Frame::Blank)
    }

    /// Advances to the next intact unit and returns the range that was skipped. If there is no such unit, returns
    /// `None` without moving. The range is empty if the apparent damage was a write in progress that has since
    /// completed.
    ///
    /// # Errors
    /// A segment cannot be read.
    pub fn skip_damage(&mut self) -> Result<Option<Range<PhysicalOffset>>> {
        let from = self.next_offset();
        let found = self.next_intact();
        self.scan.position = from.get();
        let Some(next) = found? else { return Ok(None) };
        // The first read may have seen a write in progress. But a later unit is intact, and a writer completes units in
        // order, so that write has finished by now. If a second read still fails, the bytes are damaged.
        let is_damaged = self.reread()?.is_none() && self.next_offset() == from;
        self.scan.position = if is_damaged { next } else { from.get() };
        Ok(Some(from..self.next_offset()))
    }

    fn next_intact(&mut self) -> Result<Option<u64>> {
        loop {
            match self.scan.step(self.limit)? {
                Some(Ok(unit)) => return Ok(Some(unit.physical_offset().get())),
                Some(Err(damage)) => match self.scan.skip_target(&damage, self.limit)? {
                    Some(next) => self.scan.position = next,
                    None => return Ok(None),
                },
                None => return Ok(None),
            }
        }
    }

    /// Sets the end of a read-only log to the [next offset](Self::next_offset), for all of the log's handles. Does
    /// nothing on a writable log, whose end the appender maintains.
    pub fn publish(&self) {
        let log = &self.scan.cursor.log;
        if log.segments.access != Access::Map {
            log.set_end(self.scan.position);
        }
    }
}
