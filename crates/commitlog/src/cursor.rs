//! Reads and validates units by offset, through a *window*: the mapped or copied bytes of one segment.

use std::fmt::Display;
use std::sync::Arc;

use segment::WeakBytes;
use unit_codec::{DecodeError, DecodeErrorKind, FILLER_LEN, Frame, Verdict};

use crate::segments::{Access, Source};
use crate::state::LogState;
use crate::{Bytes, Error, ErrorKind, PhysicalOffset, Result, Unit};

/// The largest unit that is written or read. This bounds the memory that a corrupt size field can make a read allocate.
pub const MAX_UNIT_BYTES: usize = 128 << 20;

/// The bounds on read-ahead for an unmapped file. It starts small for a random read, and doubles while reads are
/// sequential.
const MIN_READ_AHEAD: usize = 2 << 10;
const MAX_READ_AHEAD: usize = 256 << 10;

/// The number of bytes to prefetch for a unit whose size is not known yet.
const USUAL_UNIT_BYTES: usize = 384;
/// The largest unit that is read through a segment's mapping for random access, which does no read-ahead. For a larger
/// unit that is not in the page cache, read-ahead is faster than faulting in one page at a time.
const MAX_SCATTERED_BYTES: u32 = 16 << 10;

/// Reads units by offset, and caches its current segment between reads. A cursor does not prevent a deleted segment's
/// disk space from being freed.
#[derive(Debug)]
pub struct Cursor {
    pub(crate) log: Arc<LogState>,
    /// True if the cursor may read beyond the end that the log's handle reports, in order to discover new units.
    past_end: bool,
    last: Option<WeakWindow>,
    /// Owns the bytes that were read last, if they were copied from a file and not mapped. `last` refers to them only
    /// weakly, so they would otherwise be freed.
    copied: Option<Bytes>,
}

/// A contiguous range of one segment's bytes, which are mapped or copied.
#[derive(Debug)]
struct Window<B = Bytes> {
    /// The log offset of the first byte in `bytes`.
    start: u64,
    bytes: B,
    segment_end: u64,
}

/// A weak reference to the range of segment bytes that a cursor read last, cached for its next read. It does not keep
/// the segment mapped, so an idle cursor cannot hold on to a deleted file's disk space. Upgrading it fails once the
/// bytes have been unmapped or freed.
type WeakWindow = Window<WeakBytes>;

/// The result of examining one offset of the log.
pub(crate) enum Content {
    Unit(Unit<Bytes>),
    /// The offset holds no message, but a record that marks the rest of the segment as unused, or a header written by
    /// DLedger, RocketMQ's Raft library. The next unit can start at the given offset at the earliest.
    SkipTo(u64),
    Damage(DamagedUnit),
}

pub(crate) struct DamagedUnit {
    pub(crate) error: Error,
    /// The offset at which the unit ends, if its length fields are consistent and only its contents are corrupt.
    pub(crate) end: Option<u64>,
    /// Set if the unit's only problem is that the CRC over the whole unit is wrong or missing. That can be harmless,
    /// for example if a broker stored a message again together with its old CRC. Holds the decoded unit, and a
    /// `Verdict` (`Damaged` or `Undecided`) that is based on its bytes and on whether the neighbouring units have such
    /// CRCs.
    in_doubt: Option<(Unit<Bytes>, Verdict)>,
}

impl Cursor {
    pub(crate) fn new(log: Arc<LogState>, past_end: bool) -> Self {
        Self { log, past_end, last: None, copied: None }
    }

    /// Reads and validates the unit at `offset`.
    ///
    /// # Errors
    /// [`Expired`](crate::ErrorKind::Expired) if `offset` is before the log's start,
    /// [`Damaged`](crate::ErrorKind::Damaged) if no intact unit starts there, or an I/O error if the segment cannot be
    /// read.
    #[inline]
    pub fn read(&mut self, offset: PhysicalOffset) -> Result<Unit<Bytes>> {
        match self.window(offset.get(), FILLER_LEN)?.and_then(|window| window.intact_unit(offset.get())) {
            Some(unit) => Ok(unit),
            None => self.read_slow(offset.get()),
        }
    }

    #[cold]
    fn read_slow(&mut self, offset: u64) -> Result<Unit<Bytes>> {
        match self.find(offset)? {
            Content::Unit(unit) => Ok(unit),
            Content::SkipTo(_) => Err(self.damage(offset, None, "is missing: the segment ends there").error),
            Content::Damage(damage) => Err(damage.error),
        }
    }

    /// Returns the unit at `offset` if [`read`](Self::read) rejects it only because the CRC over the whole unit is
    /// [wrong or missing](unit_codec::Doubt), and `None` in all other cases. Such a unit may still be intact, for
    /// example if a broker stored a message again together with its old CRC. The `Verdict` is `Damaged` or `Undecided`,
    /// based on the unit's bytes and on whether the neighbouring units have such CRCs.
    ///
    /// # Errors
    /// The offset has expired, or the segment cannot be read.
    pub fn refused_in_doubt(&mut self, offset: PhysicalOffset) -> Result<Option<(Unit<Bytes>, Verdict)>> {
        Ok(match self.find(offset.get())? {
            Content::Damage(damage) => damage.in_doubt,
            Content::Unit(_) | Content::SkipTo(_) => None,
        })
    }

    /// Returns the unit at `offset` if it is intact and within the bytes that the cursor has cached, without any system
    /// call. If the result is `None`, call [`read`](Self::read).
    #[inline(always)]
    pub fn intact_unit(&self, offset: u64) -> Option<Unit<Bytes>> {
        self.last.as_ref()?.upgrade()?.intact_unit(offset)
    }

    /// Like [`intact_unit`](Self::intact_unit), but overwrites the unit in `slot`, which saves copying a unit and
    /// updating its reference count. Also returns `None` if `slot` is empty or has a unit from another segment.
    #[inline(always)]
    pub fn intact_unit_over<'s>(&self, offset: u64, slot: &'s mut Option<Unit<Bytes>>) -> Option<&'s Unit<Bytes>> {
        let last = self.last.as_ref()?;
        let start = offset.wrapping_sub(last.start) as usize;
        Unit::decode_over(slot, |bytes| {
            let frame = last.bytes.reslice(bytes, start, FILLER_LEN).then(|| Frame::peek(bytes));
            let Some(Frame::Unit { size }) = frame else { return false };
            last.bytes.reslice(bytes, start, MAX_UNIT_BYTES.min(size as usize))
        });
        slot.as_ref().filter(|unit| unit.physical_offset().get() == offset)
    }

    /// Returns up to `len` raw bytes at `offset`, without validation. The result is shorter if the segment or log ends
    /// first.
    ///
    /// # Errors
    /// The segment cannot be read.
    pub fn bytes(&mut self, offset: PhysicalOffset, len: usize) -> Result<Bytes> {
        let offset = offset.get();
        let len = len.min(MAX_UNIT_BYTES);
        let bytes = self.window(offset, len)?.and_then(|window| window.lend(offset, len));
        Ok(bytes.unwrap_or_default())
    }

    /// Prefetches `len` bytes at `offset` into the CPU cache, if they are in the cursor's current segment.
    #[inline]
    pub fn prefetch(&self, offset: PhysicalOffset, len: usize) {
        /// The most bytes to prefetch. Beyond this length, the hardware prefetcher takes over.
        const MAX_BYTES: usize = 1536;
        if let Some(last) = &self.last {
            last.bytes.prefetch(offset.get().wrapping_sub(last.start) as usize, len.min(MAX_BYTES));
        }
    }

    /// Drops the cursor's reference to its current segment, and any bytes that were copied from it.
    pub fn release(&mut self) {
        self.last = None;
        self.copied = None;
    }

    pub(crate) fn find(&mut self, offset: u64) -> Result<Content> {
        let Some(window) = self.window(offset, FILLER_LEN)? else { return self.missing(offset) };
        let room = window.segment_end - offset;
        let segment_end = window.segment_end;
        let problem = match Frame::peek(window.rest(offset)) {
            Frame::Unit { size } if u64::from(size) <= room && size as usize <= MAX_UNIT_BYTES => {
                return self.unit(offset, size as usize);
            }
            Frame::Filler { size } if u64::from(size) == room => return Ok(Content::SkipTo(segment_end)),
            Frame::Unit { size } => format!("claims {size} bytes, where the segment has {room} left"),
            Frame::Filler { size } => format!("is a filler of {size} bytes, where the segment has {room} left"),
            Frame::Blank => "is missing: there are only zeros".to_owned(),
            _ => match self.dledger_framing(offset, room)? {
                Some(len) => return Ok(Content::SkipTo(offset + len)),
                None => "has no valid size and magic".to_owned(),
            },
        };
        Ok(Content::Damage(self.damage(offset, None, problem)))
    }

    pub(crate) fn dledger_framing(&mut self, offset: u64, room: u64) -> Result<Option<u64>> {
        Ok(dledger_framing_len(&self.bytes(offset.into(), DLEDGER_HEADER_LEN)?, offset, room))
    }

    fn unit(&mut self, offset: u64, size: usize) -> Result<Content> {
        let Some(bytes) = self.window(offset, size)?.and_then(|window| window.lend(offset, size)) else {
            return self.missing(offset);
        };
        let end = offset + size as u64;
        let (unit, doubt) = match Unit::decode_with_doubt(bytes) {
            Ok((unit, _)) if unit.physical_offset().get() != offset => {
                let problem = format!("claims to be at offset {}", unit.physical_offset());
                return Ok(Content::Damage(self.damage(offset, None, problem)));
            }
            Ok((unit, None)) => return Ok(Content::Unit(unit)),
            Ok((unit, Some(doubt))) => (unit, doubt),
            Err(error) => {
                return Ok(Content::Damage(self.damage(offset, has_valid_lengths(&error).then_some(end), error)));
            }
        };
        let segment = self.log.segments.extent_at_or_after(offset).unwrap_or(offset..end);
        // The unit's CRC is wrong or missing. That probably means corruption if the neighbouring units have valid CRCs,
        // because their writer was then adding one to every unit. Read the neighbours with a separate cursor, so that
        // this cursor keeps the bytes that it has cached.
        let mut neighbours = Self::new(self.log.clone(), self.past_end);
        let verdict = doubt.resolve(&unit, segment, |at, len| neighbours.bytes(at.into(), len))?;
        let problem = match verdict {
            Verdict::Intact => return Ok(Content::Unit(unit)),
            Verdict::Undecided => "fails its CRC, but may be intact if a broker copied that CRC or it never had one",
            Verdict::Damaged => "fails its CRC",
        };
        Ok(Content::Damage(DamagedUnit { in_doubt: Some((unit, verdict)), ..self.damage(offset, Some(end), problem) }))
    }

    #[cold]
    fn missing(&self, offset: u64) -> Result<Content> {
        let segments = &self.log.segments;
        let start = self.log.start();
        if offset < start.get() {
            let cause = format!("offset {offset} has expired: the log starts at {start}");
            return Err(Error::new(ErrorKind::Expired, segments.dir.path(), cause).at(offset));
        }
        let problem = match segments.extent_at_or_after(offset) {
            Some(next) if next.start > offset => {
                format!("is missing: this segment is gone or cut short, and the log goes on at offset {}", next.start)
            }
            _ => format!("is past the log's end, {}", self.log.end()),
        };
        Ok(Content::Damage(self.damage(offset, None, problem)))
    }

    #[cold]
    fn damage(&self, offset: u64, end: Option<u64>, problem: impl Display) -> DamagedUnit {
        let cause = format!("the unit at offset {offset} {problem}");
        DamagedUnit {
            error: Error::new(ErrorKind::Damaged, &self.log.segments.path_of(offset), cause).at(offset),
            end,
            in_doubt: None,
        }
    }

    /// Returns a range of segment bytes that contains `offset` and as many of the next `len` bytes as the segment and
    /// the log have. The range from the previous read is reused if it suffices. Returns `None` if the offset is outside
    /// the log.
    #[inline(always)]
    fn window(&mut self, offset: u64, len: usize) -> Result<Option<Window>> {
        match self.last.as_ref().and_then(WeakWindow::upgrade) {
            Some(window) if window.rest(offset).len() >= len.max(1) => Ok(Some(window)),
            _ => self.move_window(offset, len),
        }
    }

    #[inline(never)]
    fn move_window(&mut self, offset: u64, len: usize) -> Result<Option<Window>> {
        let window = self.open_window(offset, len)?;
        let is_copied = self.log.segments.access != Access::Map;
        self.last = window.as_ref().map(Window::downgrade);
        self.copied = window.as_ref().filter(|_| is_copied).map(|window| window.bytes.clone());
        if let Some(window) = &window {
            prefetch_unit(window.rest(offset));
        }
        Ok(window)
    }

    fn open_window(&self, offset: u64, len: usize) -> Result<Option<Window>> {
        let end = if self.past_end { u64::MAX } else { self.log.end().get() };
        let Some((extent, source)) = self.log.segments.open(offset)?.filter(|_| offset < end) else { return Ok(None) };
        let (start, bytes) = match source {
            Source::Mapped(segment) => (extent.start, segment.lend()),
            Source::Copied(file) => {
                let wanted = len + self.read_ahead(offset, len);
                let mut bytes = vec![0; (extent.end.min(end) - offset).min(wanted as u64) as usize];
                file.read_at(&mut bytes, offset - extent.start)?;
                self.log.blank_voided(&mut bytes, offset);
                (offset, bytes.into())
            }
        };
        Ok(Some(Window { start, bytes, segment_end: extent.end }))
    }

    fn read_ahead(&self, offset: u64, len: usize) -> usize {
        let reach = |window: &WeakWindow| window.start + (window.bytes.size() + 4 * MIN_READ_AHEAD) as u64;
        let continued = self.last.as_ref().filter(|window| (window.start..reach(window)).contains(&offset));
        continued.map_or(MIN_READ_AHEAD, |window| (window.bytes.size() * 2).min(MAX_READ_AHEAD.max(len / 4)))
    }
}

/// Reads one unit without a cursor, through the segment's mapping for random access, which does no read-ahead. Returns
/// `None` unless the segment is mapped and the unit is small and intact, and the caller then falls back to a cursor.
#[inline]
pub(crate) fn scattered_unit(log: &LogState, offset: u64) -> Option<Unit<Bytes>> {
    let (extent, bytes) = log.segments.lend_scattered(offset).filter(|_| offset < log.end().get())?;
    let window = Window { start: extent.start, bytes, segment_end: extent.end };
    prefetch_unit(window.rest(offset));
    let is_small = matches!(Frame::peek(window.rest(offset)), Frame::Unit { size } if size <= MAX_SCATTERED_BYTES);
    if is_small { window.intact_unit(offset) } else { None }
}

/// Prefetches the unit at the start of `rest`. After a random seek none of it is in the CPU cache, so requesting its
/// cache lines together overlaps the misses.
#[inline]
pub(crate) fn prefetch_unit(rest: &[u8]) {
    segment::prefetch(&rest[..rest.len().min(USUAL_UNIT_BYTES)]);
}

impl WeakWindow {
    #[inline(always)]
    fn upgrade(&self) -> Option<Window> {
        Some(Window { start: self.start, bytes: self.bytes.upgrade()?, segment_end: self.segment_end })
    }
}

impl Window {
    fn downgrade(&self) -> WeakWindow {
        WeakWindow { start: self.start, bytes: self.bytes.downgrade(), segment_end: self.segment_end }
    }

    #[inline]
    fn rest(&self, offset: u64) -> &[u8] {
        self.bytes.get(offset.wrapping_sub(self.start) as usize..).unwrap_or_default()
    }

    #[inline(always)]
    fn intact_unit(self, offset: u64) -> Option<Unit<Bytes>> {
        let rest = self.rest(offset);
        let unit = Unit::decode_strict(&rest[..rest.len().min(MAX_UNIT_BYTES)]).ok()?;
        if unit.physical_offset().get() != offset {
            return None;
        }
        let size = unit.size() as usize;
        // The unit borrows from `self.bytes`. End that borrow by giving the unit an empty array for now, so that
        // `self.bytes` can be moved into it. A clone would cost an atomic increment of the reference count.
        let unit = unit.map_bytes(|_| [0; 0]);
        let from = offset.wrapping_sub(self.start) as usize;
        let bytes = self.bytes.into_slice(from..from + size)?;
        Some(unit.map_bytes(|_| bytes))
    }

    #[inline]
    fn lend(self, offset: u64, len: usize) -> Option<Bytes> {
        let from = (offset - self.start) as usize;
        let end = (from + len).min(self.bytes.len());
        self.bytes.into_slice(from..end)
    }
}

/// Returns true if a unit that failed with `error` has consistent lengths, so that the start of the next unit is known.
fn has_valid_lengths(error: &DecodeError) -> bool {
    matches!(error.kind(), DecodeErrorKind::BodyCrc | DecodeErrorKind::ZeroBodyCrc | DecodeErrorKind::UnitCrc)
}

/// The length of the header that DLedger, RocketMQ's Raft library, puts before each unit. Its fields are magic (4),
/// size (4), index (8), term (8), own offset (8), channel (4), two CRCs (4 each) and body size (4).
const DLEDGER_HEADER_LEN: usize = 48;
const DLEDGER_SIZE_AT: usize = 4;
const DLEDGER_OWN_OFFSET_AT: usize = 24;
const DLEDGER_BODY_SIZE_AT: usize = 44;
/// The magic with which DLedger marks the unused space at the end of a segment.
const DLEDGER_BLANK_MAGIC: [u8; 4] = [0xFF; 4];

/// Returns the number of bytes to skip if `bytes`, read at `offset`, start with a DLedger entry header or DLedger's
/// end-of-segment marker. `room` is the number of bytes left in the segment.
fn dledger_framing_len(bytes: &[u8], offset: u64, room: u64) -> Option<u64> {
    let number_at = |at: usize| Some(u64::from(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?)));
    let size = number_at(DLEDGER_SIZE_AT)?;
    if bytes.starts_with(&DLEDGER_BLANK_MAGIC) && size == room {
        return Some(room);
    }
    let is_header = size == DLEDGER_HEADER_LEN as u64 + number_at(DLEDGER_BODY_SIZE_AT)?
        && size <= room
        && bytes[DLEDGER_OWN_OFFSET_AT..].starts_with(&offset.to_be_bytes());
    is_header.then_some(DLEDGER_HEADER_LEN as u64)
}
