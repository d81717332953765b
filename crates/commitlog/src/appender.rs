//! The log's single writer: appending, rolling to a new segment, and cutting off the torn tail after a crash.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use segment::{DataFile, Lock, SegmentDir, SegmentFile, SegmentWriter, fs};
use unit_codec::FILLER_LEN;

use crate::preparer::{Preparer, REPORT_BYTES, discard};
use crate::state::watch_for_panic;
use crate::{
    CommitLog, Error, ErrorKind, MAX_UNIT_BYTES, PhysicalOffset, Placement, Prepared, QueueOffset, Result, Timestamp,
};

/// The largest append that is written with a system call by default. Larger appends always go through the mapping,
/// which bounds the size of the appender's buffer.
const MAX_UNMAPPED_BYTES: usize = 64 << 10;

/// The exclusive writer of a log. Appended units survive if the process is killed, and survive a power cut once
/// [`CommitLog::sync`] has returned. Dropping the appender does not sync.
#[derive(Debug)]
pub struct Appender {
    log: CommitLog,
    /// The offset at which the active segment starts, or at which the next one will start if none is active.
    base: u64,
    active: Option<SegmentWriter>,
    /// An append that ends before this byte position in the active segment is written at once. Any other append first
    /// calls `make_room`, which may start a new segment, or tell the background thread that prepares disk space and
    /// pages how far the writer has come.
    fast_path_end: usize,
    /// The number of bytes after which a segment takes no more appends and a new one begins. The default is the segment
    /// size.
    fill_bytes: usize,
    pending_cut: Option<PendingCut>,
    cut: Cut,
    buffer: Vec<u8>,
    max_unmapped_bytes: usize,
    preparer: Option<Preparer>,
    /// The file lock that keeps other writers out of the log. It is `None` if the code that created this appender
    /// excludes other writers by its own means.
    pub(crate) _lock: Option<Lock>,
}

#[derive(Debug)]
struct PendingCut {
    saved_dir: PathBuf,
    is_clean: bool,
}

impl Appender {
    pub(crate) fn new(log: CommitLog, saved_dir: PathBuf, is_clean: bool, prepare_ahead: bool) -> Result<Self> {
        let segments = &log.0.segments;
        let end = log.end().get();
        let base = end - end % segments.size;
        let mut active = None;
        if end > base {
            let file = DataFile::open_writable(&segments.dir.file_path(base))?;
            if file.size()? < segments.size {
                file.set_len(segments.size)?;
            }
            let writer = SegmentWriter::new(file, (end - base) as usize)?;
            segments.activate(base, writer.segment().clone());
            active = Some(writer);
        }
        let mut preparer = prepare_ahead.then(|| Preparer::start(log.clone())).flatten();
        if let (Some(preparer), None) = (&mut preparer, &active) {
            preparer.stage_first(segments.size);
        }
        let pending_cut = Some(PendingCut { saved_dir, is_clean });
        Ok(Self {
            fill_bytes: segments.size as usize,
            log,
            base,
            active,
            fast_path_end: 0,
            pending_cut,
            cut: Cut::default(),
            buffer: Vec::new(),
            max_unmapped_bytes: MAX_UNMAPPED_BYTES,
            preparer,
            _lock: None,
        })
    }

    /// Makes all appends use system calls instead of the segment's memory mapping. Call this if nearly every append is
    /// followed by a sync: the sync then writes only the modified blocks. After a write through the mapping, it would
    /// write the whole 2 MiB huge page around them.
    pub fn expect_constant_syncs(&mut self) {
        self.log.0.unmapped_until.store(u64::MAX, Ordering::Relaxed);
        self.max_unmapped_bytes = usize::MAX;
    }

    /// Seals each segment once it holds `bytes`: appends move on to a new segment, and the rest of the file stays a
    /// hole that takes no disk space. Old data is deleted a segment at a time, so a log with large segments can then be
    /// trimmed in small steps. An append larger than `bytes` gets its own segment. Call this before appending.
    ///
    /// A value of 2 MiB or more is rounded down to a multiple of 2 MiB. With less, appends use slower system calls.
    pub fn seal_early(&mut self, bytes: u64) {
        const STEP: usize = SegmentWriter::ALLOCATION_STEP;
        if bytes >= self.log.segment_bytes() {
            return;
        }
        let bytes = (bytes as usize).max(FILLER_LEN);
        self.fill_bytes = if bytes < STEP { bytes } else { bytes - bytes % STEP };
        self.fast_path_end = 0;
        // Use system calls, because a write through the mapping would allocate a whole 2 MiB huge page.
        if bytes < STEP {
            self.expect_constant_syncs();
            self.preparer = None;
        }
    }

    /// Returns the number of bytes after which appends move on to a new segment. This is the segment size, unless
    /// [`seal_early`](Self::seal_early) has set a lower limit.
    #[inline]
    pub fn fill_bytes(&self) -> u64 {
        self.fill_bytes as u64
    }

    /// Returns true if [`seal_early`](Self::seal_early) limits segments to less than their file size, and the last
    /// segment has no room left within that limit, not even for the end marker that closes a segment.
    ///
    /// The result is also true if the last segment already has its end marker, because a crash came before anything was
    /// appended to the next segment.
    pub fn is_overfull(&self) -> bool {
        self.seals_early() && self.needs_segment(0) && self.log.start() < self.log.end()
    }

    /// Returns whether an append of `len` bytes would begin a new segment.
    #[inline]
    pub fn needs_segment(&self, len: usize) -> bool {
        self.active.as_ref().is_none_or(|active| active.position() + len + FILLER_LEN > self.fill_bytes)
    }

    /// Returns the maximum disk space that a new segment will occupy if its first append has `len` bytes.
    pub fn space_for_segment(&self, len: usize) -> u64 {
        let step = if self.allocates_exactly() { 1 } else { SegmentWriter::ALLOCATION_STEP };
        ((len + FILLER_LEN).next_multiple_of(step).max(self.fill_bytes) as u64).min(self.log.segment_bytes())
    }

    /// Frees the disk space that an earlier writer preallocated after the log's end in the active segment. Any torn
    /// bytes there are [cut off](Self::cut_tail) first. Does nothing unless [`seal_early`](Self::seal_early) limits
    /// segments to less than their file size, since appends would otherwise use that space.
    ///
    /// # Errors
    /// Cutting the tail fails, or the file system cannot free the space.
    pub fn free_unused_space(&mut self) -> Result<()> {
        if self.seals_early() {
            self.cut_tail()?;
            self.fast_path_end = 0;
            self.active.as_mut().map_or(Ok(()), SegmentWriter::deallocate_remaining)?;
        }
        Ok(())
    }

    fn seals_early(&self) -> bool {
        self.fill_bytes() < self.log.segment_bytes()
    }

    fn allocates_exactly(&self) -> bool {
        self.seals_early() && self.fill_bytes < SegmentWriter::ALLOCATION_STEP
    }

    /// Allocates disk space for `len` more bytes in `writer`, normally in steps of 2 MiB. If `seal_early` has limited
    /// each segment's contents (`fill_bytes`) to less than 2 MiB, this instead allocates exactly up to that limit in
    /// one call, or further if `len` requires it.
    fn reserve(&self, writer: &SegmentWriter, len: usize) -> segment::Result<()> {
        if self.allocates_exactly() {
            writer.reserve_exactly(len.max(self.fill_bytes.saturating_sub(writer.position())))
        } else {
            writer.reserve(len)
        }
    }

    /// Returns the handle for reading and syncing this log.
    #[inline]
    pub fn log(&self) -> &CommitLog {
        &self.log
    }

    /// Removes the torn tail: any bytes that a crash left after the log's end. They are copied to the `saved` directory
    /// and then zeroed. Returns a summary. The work is done once, at the latest by the first append, and later calls
    /// return the same summary.
    ///
    /// # Errors
    /// Another writer is appending after the end, this process still borrows those bytes, or they cannot be saved or
    /// zeroed. The call can be retried.
    pub fn cut_tail(&mut self) -> Result<Cut> {
        if let Some(PendingCut { saved_dir, is_clean }) = &self.pending_cut {
            let dir = &self.log.0.segments.dir;
            self.cut = cut_after(dir, self.active.as_mut(), self.log.end().get(), *is_clean, saved_dir)?;
            self.pending_cut = None;
        }
        Ok(self.cut.clone())
    }

    /// Appends one unit and returns its offset.
    ///
    /// # Errors
    /// As for [`append_with`](Self::append_with).
    #[inline]
    pub fn append(&mut self, unit: &Prepared<'_>, queue_offset: QueueOffset, at: Timestamp) -> Result<PhysicalOffset> {
        self.append_with(unit.size(), |offset, space| unit.write(space, Placement::new(offset, queue_offset, at)))
    }

    /// Appends `len` bytes of complete units and returns their offset. `fill` receives that offset and the buffer to
    /// write to. The units go into one segment and become visible to readers atomically. If `fill` panics, the segment
    /// may contain a partial unit, so the log [fails permanently](CommitLog::failure).
    ///
    /// # Errors
    /// The units are too large for a segment, the disk is full, or the log has failed. Nothing is appended in that
    /// case.
    #[inline]
    pub fn append_with(&mut self, len: usize, fill: impl FnOnce(PhysicalOffset, &mut [u8])) -> Result<PhysicalOffset> {
        if let Some(failure) = self.log.failure() {
            return Err(failure);
        }
        let active = loop {
            match &mut self.active {
                Some(active) if active.position().saturating_add(len) < self.fast_path_end => break active,
                _ => self.make_room(len)?,
            }
        };
        let offset = PhysicalOffset::new(self.base + active.position() as u64);
        let log = &self.log;
        let fill = |space: &mut [u8]| watch_for_panic(|| fill(offset, space), || log.fail_after_panic("an append"));
        if offset.get() >= self.log.0.unmapped_until.load(Ordering::Relaxed) || len > self.max_unmapped_bytes {
            active.append(len, fill)?;
        } else {
            active.reserve(len)?;
            self.buffer.resize(len, 0);
            fill(&mut self.buffer);
            active.append_unmapped(&self.buffer).map_err(|cause| handle_failed_write(&self.log, active, len, cause))?;
        }
        self.log.0.set_end(offset.get() + len as u64);
        Ok(offset)
    }

    /// Returns the maximum number of bytes in one append.
    #[inline]
    pub fn max_append_bytes(&self) -> usize {
        // An append must fit in one segment, and leave room for the filler: the record that marks the segment's end.
        (self.log.segment_bytes() as usize - FILLER_LEN).min(MAX_UNIT_BYTES)
    }

    /// Does the occasional work before an append of `len` bytes: removes any torn bytes after the log's end, starts a
    /// new segment if needed, and tells the background thread that prepares pages how far the writer has come. Then
    /// sets `fast_path_end`, the position up to which later appends can skip this function.
    #[cold]
    fn make_room(&mut self, len: usize) -> Result<()> {
        let segments = &self.log.0.segments;
        let limit = self.max_append_bytes();
        if len > limit {
            let size = segments.size;
            let cause = format!("{len} bytes are over the limit of {limit} for one append, with segments of {size}");
            return Err(Error::new(ErrorKind::InvalidInput, segments.dir.path(), cause));
        }
        self.cut_tail()?;
        // Never roll away from an empty segment. Otherwise an append larger than `fill_bytes` would fit in no segment.
        if self.needs_segment(len) && self.active.as_ref().is_none_or(|active| active.position() > 0) {
            self.roll(len)?;
        }
        if self.active.as_ref().is_some_and(SegmentWriter::is_copy_on_write) {
            self.expect_constant_syncs();
        }
        if let Some(active) = &self.active {
            if self.allocates_exactly() {
                self.reserve(active, len)?;
            }
            let last_fitting = (self.fill_bytes - FILLER_LEN).max(active.position() + len);
            self.fast_path_end = (active.position() + len + REPORT_BYTES).min(last_fitting) + 1;
            if let Some(preparer) = &mut self.preparer {
                let is_mapped = self.log.end().get() >= self.log.0.unmapped_until.load(Ordering::Relaxed);
                // If appends use system calls, `report` makes the background thread write the still empty pages after
                // the log's end to disk, which makes later syncs cheaper. Skip it if this append is large and uses a
                // system call: writing such an append's pages twice, empty and then filled, costs more than it saves.
                if is_mapped || len <= MAX_UNMAPPED_BYTES || self.max_unmapped_bytes == MAX_UNMAPPED_BYTES {
                    preparer.report(active, self.fill_bytes, is_mapped);
                }
            }
        }
        Ok(())
    }

    /// Ends the active segment with a filler, a record that marks the rest of it as unused, and starts a new segment
    /// with room for `len` bytes. All allocation happens before the filler is written, so a full disk leaves the log's
    /// contents unchanged.
    fn roll(&mut self, len: usize) -> Result<()> {
        let segments = &self.log.0.segments;
        let base = if self.active.is_some() { self.base + segments.size } else { self.base };
        let seals_early = self.seals_early();
        if let Some(active) = &self.active {
            let len = active.remaining().min(FILLER_LEN);
            if seals_early { active.reserve_exactly(len) } else { active.reserve(len) }?;
        }
        // If a power cut lost the first segment but kept a later one, the loss would look like retention's work, and
        // recovery would keep transactions that depend on the lost units. So make the first segment's name durable.
        if self.active.is_some() && self.base == self.log.start().get() && self.log.durable_end().get() <= self.base {
            let latch =
                |cause: segment::Error| if cause.is_failed_sync() { self.log.fail_after(cause) } else { cause.into() };
            segments.dir.sync().map_err(latch)?;
        }
        let mut next = match self.preparer.as_mut().and_then(Preparer::take_next) {
            Some(next) => next,
            None => segments.dir.stage(segments.size)?,
        };
        self.reserve(&next, len).and_then(|()| segments.dir.place(&mut next, base)).inspect_err(|_| discard(&next))?;
        // Reserve again: if `place` copied the file to another file system, the copy has no space allocated yet.
        self.reserve(&next, len)?;
        if let Some(active) = self.active.as_mut().filter(|active| active.remaining() >= FILLER_LEN) {
            let filler = unit_codec::filler(active.remaining() as u32);
            if seals_early || active.is_copy_on_write() {
                active
                    .append_unmapped(&filler)
                    .map_err(|cause| handle_failed_write(&self.log, active, FILLER_LEN, cause))?;
            } else {
                active.append(FILLER_LEN, |space| space.copy_from_slice(&filler))?;
            }
            segments.note_sealed(self.base, if seals_early { active.position() as u64 } else { segments.size });
        }
        segments.activate(base, next.segment().clone());
        tracing::debug!(path = %next.segment().path().display(), "rolled to a new segment");
        self.base = base;
        self.active = Some(next);
        Ok(())
    }
}

/// Handles a failed write of `len` bytes. A copy-on-write file system can run out of space even for allocated blocks.
/// If the disk was full and no byte was written, only this append fails. After any other failure a partial unit may
/// follow the log's end, so the log fails permanently.
#[cold]
fn handle_failed_write(log: &CommitLog, active: &SegmentWriter, len: usize, cause: segment::Error) -> Error {
    let mut left = vec![0; len];
    let read = DataFile::open(active.segment().path())
        .and_then(|file| file.map(|file| file.read_at(&mut left, active.position() as u64)).transpose());
    let is_untouched = matches!(read, Ok(Some(_))) && left.iter().all(|&byte| byte == 0);
    if cause.is_disk_full() && is_untouched { cause.into() } else { log.fail_after(cause) }
}

/// A summary of the torn tail that [`Appender::cut_tail`] removed from after the log's end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cut {
    /// The number of bytes that were removed, excluding the trailing zeros of each segment.
    pub bytes: u64,
    /// The files in which the removed bytes were saved, each named by the log offset of its first byte.
    pub saved: Vec<PathBuf>,
}

/// Fails if a segment that starts at or after `end` is locked by a writer or mapped in this process. The segment that
/// contains `end` is not checked here, because mapping it for writing performs the same check.
pub(crate) fn check_unused(dir: &SegmentDir, files: &[SegmentFile], end: u64) -> Result<()> {
    let later = files.iter().filter(|file| file.base >= end);
    // Check the newest segment first, because that is the one that another writer would hold.
    for file in later.rev() {
        let path = dir.file_path(file.base);
        if Lock::is_held(&path)? {
            return Err(Error::new(ErrorKind::Locked, &path, "another writer is appending to it").at(file.base));
        }
        DataFile::open(&path)?.map_or(Ok(()), |file| file.check_writable_from(0))?;
    }
    Ok(())
}

/// Saves and zeroes all bytes after `end`, and deletes the segments after it. If stale units were left there, new
/// appends could end exactly where one starts, and the next crash recovery would accept it as valid.
///
/// `active` is the writer of the segment that contains `end`. If `is_clean` is true, that segment is known to have only
/// zeros after `end`.
fn cut_after(
    dir: &SegmentDir,
    mut active: Option<&mut SegmentWriter>,
    end: u64,
    is_clean: bool,
    saved_dir: &Path,
) -> Result<Cut> {
    let mut cut = Cut::default();
    let listing = dir.list()?;
    check_unused(dir, &listing.files, end)?;
    let oldest = listing.files.first().map(|file| file.base);
    let to_clear = listing.files.iter().filter(|file| file.end() > end && (file.base >= end || !is_clean));
    for &SegmentFile { base, .. } in to_clear {
        let file = DataFile::open_writable(&dir.file_path(base))?;
        let from = end.saturating_sub(base);
        let bytes = file.nonzero_end(from)? - from;
        if bytes > 0 {
            cut.saved.push(save_tail(&file, from, base + from, saved_dir)?);
            cut.bytes += bytes;
            match &mut active {
                Some(writer) if base < end => writer.zero_remaining()?,
                _ => file.zero_from(from)?,
            };
            tracing::warn!(path = %file.path().display(), offset = base + from, bytes, "cut off a torn tail");
        }
        if !is_clean || bytes > 0 {
            // Sync even if the tail reads as zeros: an earlier recovery may have zeroed it and been killed before its
            // sync.
            file.sync()?;
        }
        if base >= end && Some(base) != oldest {
            fs::free_file(file.path())?;
        }
    }
    // Delete the oldest file only now that all later ones are durably empty. Otherwise a power cut could leave a later
    // file that looks like the start of the log, and its dropped units would return. If the oldest file starts exactly
    // at `end`, keep it although it is empty: its name is the only record of that offset. Without it, the log would
    // restart at 0 and reuse old offsets.
    if let Some(base) = oldest.filter(|&base| base > end || end == 0) {
        fs::free_file(&dir.file_path(base))?;
    }
    Ok(cut)
}

fn save_tail(file: &DataFile, from: u64, offset: u64, saved_dir: &Path) -> segment::Result<PathBuf> {
    fs::create_dir_durably(saved_dir)?;
    let mut path = saved_dir.join(format!("{offset:020}.cut"));
    if fs::exists(&path)? {
        path = fs::next_numbered(saved_dir, &format!("{offset:020}-"), ".cut", 2)?;
    }
    let copy = DataFile::create(&path)?;
    file.copy_to(&copy, from).and_then(|()| copy.sync()).inspect_err(|_| drop(fs::remove_file(&path)))?;
    fs::sync_dir(saved_dir)?;
    Ok(path)
}
