//! The handle that reads, syncs and trims a log.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use segment::{Category, DataFile, tree};
use unit_codec::{FILLER_LEN, Frame};

use crate::cursor::{prefetch_unit, scattered_unit};
use crate::segments::{Access, Segments, Source};
use crate::state::{LogState, watch_for_panic};
use crate::{Bytes, Cursor, Error, ErrorKind, PhysicalOffset, Result, Scan, Tail, Unit, ignore_poison};

const UNTIL_REOPENED: &str = "nothing more is written until the log is reopened";

const SLOW_SYNC: Duration = Duration::from_millis(500);

/// A sync of fewer bytes than this makes the appender write with system calls instead of through the memory mapping.
/// Small syncs are frequent, and each would otherwise write back a whole huge page of the mapping.
const SMALL_SYNC_BYTES: u64 = 256 << 10;

/// A handle for reading, syncing and trimming a log. Clones are cheap and refer to the same log.
#[derive(Clone, Debug)]
pub struct CommitLog(pub(crate) Arc<LogState>);

impl CommitLog {
    pub(crate) fn new(segments: Segments, strays: Vec<PathBuf>, end: u64, durable: u64) -> Self {
        Self(Arc::new(LogState::new(segments, strays, end, durable)))
    }

    /// Returns the offset at which the oldest segment starts.
    pub fn start(&self) -> PhysicalOffset {
        self.0.start()
    }

    /// Returns the offset just after the last unit.
    #[inline]
    pub fn end(&self) -> PhysicalOffset {
        self.0.end()
    }

    /// Returns the offset up to which the log is known to be synced, and so to survive a power cut.
    pub fn durable_end(&self) -> PhysicalOffset {
        PhysicalOffset::new(self.0.group_commit.durable())
    }

    /// Returns the size of each segment file in bytes.
    #[inline]
    pub fn segment_bytes(&self) -> u64 {
        self.0.segments.size
    }

    /// Returns the range of offsets that each segment file covers, oldest first.
    pub fn segments(&self) -> Vec<Range<PhysicalOffset>> {
        self.0.segments.extents().into_iter().map(|extent| extent.start.into()..extent.end.into()).collect()
    }

    /// Returns the disk space that the segment at `start` occupies, capped at its length. A segment that was [closed
    /// before it was full](crate::Appender::seal_early) is sparse and occupies less.
    ///
    /// # Errors
    /// The file's size cannot be read.
    pub fn allocated_bytes(&self, start: PhysicalOffset) -> Result<u64> {
        let is_sealed = start.get().saturating_add(self.segment_bytes()) <= self.end().get();
        Ok(self.0.segments.allocated_bytes(start.get(), is_sealed)?)
    }

    /// Returns the number of bytes that the log stores within `range`. The result is less than the range's length if
    /// segments were [closed before they were full](crate::Appender::seal_early) or have been deleted.
    ///
    /// # Errors
    /// A file's size cannot be read.
    pub fn bytes_in(&self, range: Range<PhysicalOffset>) -> Result<u64> {
        let end = range.end.min(self.end()).get();
        let mut at = range.start.get();
        let mut bytes = 0;
        while at < end
            && let Some(extent) = self.0.segments.extent_at_or_after(at)
        {
            let is_sealed = extent.end <= self.end().get();
            let filled_end =
                if is_sealed { extent.start + self.allocated_bytes(extent.start.into())? } else { extent.end };
            bytes += filled_end.min(end).saturating_sub(at.max(extent.start));
            at = extent.end;
        }
        Ok(bytes)
    }

    /// Returns true if a unit that was read from the segment at `start` has not been dropped yet. Such a unit keeps the
    /// file mapped, so deleting the file would free no space.
    pub fn is_borrowed(&self, start: PhysicalOffset) -> bool {
        self.0.segments.is_borrowed(start.get())
    }

    /// Returns the disk space of deleted segments that are still mapped, because units read from them are still alive.
    pub fn pinned_bytes(&self) -> u64 {
        self.0.segments.pinned_bytes()
    }

    /// Returns the path of the segment file for `offset`, whether or not the file exists.
    pub fn path_of(&self, offset: PhysicalOffset) -> PathBuf {
        self.0.segments.path_of(offset.get())
    }

    /// Returns the directory entries that were ignored when the log was opened, because they are not segments.
    pub fn strays(&self) -> impl Iterator<Item = &Path> {
        self.0.strays.iter().map(PathBuf::as_path)
    }

    /// Reads and validates the unit at `offset`, with little read-ahead. For many reads at nearby offsets, a
    /// [`cursor`](Self::cursor) is faster.
    ///
    /// # Errors
    /// As for [`Cursor::read`].
    pub fn read(&self, offset: PhysicalOffset) -> Result<Unit<Bytes>> {
        scattered_unit(&self.0, offset.get()).map_or_else(|| self.cursor().read(offset), Ok)
    }

    /// Prefetches the units at `offsets` into the CPU cache, to speed up later calls to [`read`](Self::read).
    pub fn prefetch(&self, offsets: &[PhysicalOffset]) {
        self.0.segments.visit_scattered(offsets.iter().map(|offset| offset.get()), prefetch_unit);
    }

    /// Returns a cursor, which caches its current segment between reads.
    pub fn cursor(&self) -> Cursor {
        Cursor::new(self.0.clone(), false)
    }

    /// Iterates over the units from `from` on, which must be the start of a unit or a segment.
    pub fn scan(&self, from: PhysicalOffset) -> Scan {
        Scan::new(self.cursor(), from.get())
    }

    /// Returns a reader that can go beyond [`end`](Self::end), to find where the intact units in the files really end.
    /// It starts at `from`, which must be the start of a unit or a segment.
    pub fn tail(&self, from: PhysicalOffset) -> Tail {
        Tail::new(Scan::new(Cursor::new(self.0.clone(), true), from.get()))
    }

    /// Returns the start of the last segment that does not begin with zeros, or the log's start if there is none.
    ///
    /// # Errors
    /// A segment cannot be read.
    pub fn last_used_segment(&self) -> Result<PhysicalOffset> {
        let mut cursor = self.cursor();
        for segment in self.segments().into_iter().rev() {
            if Frame::peek(&cursor.bytes(segment.start, FILLER_LEN)?) != Frame::Blank {
                return Ok(segment.start);
            }
        }
        Ok(self.start())
    }

    /// Returns true if DLedger, RocketMQ's Raft library, wrote this log. Such a log can be read but must not be
    /// appended to.
    ///
    /// # Errors
    /// The first segment cannot be read.
    pub fn is_dledger(&self) -> Result<bool> {
        Ok(self.cursor().dledger_framing(self.start().get(), self.segment_bytes())?.is_some())
    }

    /// Cancels the unit at `offset`, in memory only: this read-only log then reads the unit's size and magic fields as
    /// zeros, so that scans skip it as damage. Recovery uses this for the units of an incomplete transaction. No file
    /// changes until [`erase_voided`](Self::erase_voided).
    pub fn void(&self, offset: PhysicalOffset) {
        ignore_poison(self.0.voided.write()).insert(offset.get());
    }

    /// Returns the offsets of all units that have been cancelled with [`void`](Self::void), in ascending order.
    pub fn voided(&self) -> Vec<PhysicalOffset> {
        ignore_poison(self.0.voided.read()).iter().map(|&offset| offset.into()).collect()
    }

    /// Zeroes the size and magic fields of each unit in `bytes` that has been cancelled with [`void`](Self::void), so
    /// that it no longer decodes. The caller has read `bytes` directly from the log's files at offset `start`.
    pub fn blank_voided(&self, bytes: &mut [u8], start: PhysicalOffset) {
        self.0.blank_voided(bytes, start.get());
    }

    /// Makes the cancellation of units with [`void`](Self::void) permanent, by zeroing their size and magic fields in
    /// the segment files. Nothing is synced. A segment that has other hard links is first replaced by a private copy,
    /// so that the linked files do not change. The caller must exclude other writers.
    ///
    /// # Errors
    /// A segment cannot be copied or written.
    pub fn erase_voided(&self, staging: &Path) -> Result<()> {
        for offset in self.voided() {
            let path = self.path_of(offset);
            tree::unshare(&path, staging)?;
            let (file, start) = (DataFile::open_writable(&path)?, offset.get() % self.segment_bytes());
            let mut fields = [0; FILLER_LEN];
            file.read_at(&mut fields, start)?;
            // Leave out the zeros at either end. They may lie in a block that a power cut has left unallocated, which a
            // full disk would refuse to write.
            let is_set = |&byte: &u8| byte != 0;
            if let (Some(first), Some(last)) = (fields.iter().position(is_set), fields.iter().rposition(is_set)) {
                file.write_at(&[0; FILLER_LEN][first..=last], start + first as u64)?;
            }
        }
        Ok(())
    }

    /// Updates a read-only log's start after a writer in another process has deleted its oldest segments.
    ///
    /// # Errors
    /// The directory cannot be read.
    pub fn refresh_start(&self) -> Result<()> {
        if self.0.segments.access == Access::Map { Ok(()) } else { Ok(self.0.segments.refresh_start()?) }
    }

    /// Syncs everything that has been appended so far.
    ///
    /// # Errors
    /// As for [`sync_to`](Self::sync_to).
    pub fn sync(&self) -> Result<()> {
        self.sync_to(self.end())
    }

    /// Syncs the log up to `end`. To make one unit durable, pass its offset plus its size. Concurrent callers share one
    /// sync.
    ///
    /// # Errors
    /// The sync fails, or the log [failed](Self::failure) before `end` was durable. Nothing more can then be appended
    /// or synced until the log is reopened. The call also fails if a file cannot be opened for the sync, but that error
    /// can safely be retried.
    pub fn sync_to(&self, end: PhysicalOffset) -> Result<()> {
        let sync = |from| watch_for_panic(|| self.sync_from(from), || self.fail_after_panic("a sync"));
        self.0.group_commit.wait(end.min(self.end()).get(), || self.failure(), sync)
    }

    /// Returns true if the log has a [`failure`](Self::failure) and accepts no more writes.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    /// Returns the fatal error that stops all writing until the log is reopened, if there is one. The causes are a
    /// failed write or sync, a panic during either, and a call to [`fail`](Self::fail).
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        self.0.latch.get()
    }

    /// Stops all writing because of a fatal error outside the log, such as in an index that is derived from it. Appends
    /// then fail, and so does every sync of data that is not yet durable, including syncs that are already waiting.
    ///
    /// The error has the kind [`Io`](crate::ErrorKind::Io) and displays as `message`. Only the first failure is
    /// recorded, and that one is returned.
    #[cold]
    pub fn fail(&self, path: &Path, io_kind: Option<io::ErrorKind>, message: &str) -> Error {
        self.0.fail(segment::Error::with_message(Category::Io, io_kind, path, message.to_owned()))
    }

    /// Registers `wake` to be called once when the log [fails](Self::failure), or calls it now if it has already
    /// failed.
    ///
    /// `wake` runs on the failing thread, with none of the log's locks held. It must not panic, because that thread may
    /// be unwinding. The log owns `wake` until then, so capturing a handle to this log in it would leak the log.
    pub fn on_failure(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.0.latch.listen(Box::new(wake));
    }

    /// Fails the log permanently after a failed write or sync. The contents of the file are then unknown, so even a
    /// full disk is reported as `Io`: the kind `DiskFull` would promise that appends can resume.
    pub(crate) fn fail_after(&self, cause: segment::Error) -> Error {
        self.0.fail(cause.into_io(Some(UNTIL_REOPENED)))
    }

    #[cold]
    pub(crate) fn fail_after_panic(&self, what: &str) {
        let dir = self.0.segments.dir.path();
        self.fail(dir, None, &format!("{}: {what} panicked; {UNTIL_REOPENED}", dir.display()));
    }

    /// Syncs the log from offset `from` to its current end, and returns that end.
    fn sync_from(&self, from: u64) -> Result<u64> {
        let end = self.end().get();
        let started = Instant::now();
        match self.sync_range(from..end) {
            Ok(()) => {}
            Err(cause) if cause.is_failed_sync() => return Err(self.fail_after(cause)),
            // The error came before the sync's system call, for example from opening a file, so no data is lost and the
            // next thread that needs a sync can retry. Report `Io` even for a full disk: `DiskFull` would tell the
            // caller that nothing was stored, but the units are already in the log.
            Err(cause) => return Err(cause.into_io(None).into()),
        }
        let bytes = end - from;
        let took = started.elapsed();
        if bytes < SMALL_SYNC_BYTES {
            self.0.unmapped_until.fetch_max(end + SMALL_SYNC_BYTES, Ordering::Relaxed);
        }
        if took >= SLOW_SYNC {
            tracing::warn!(bytes, ?took, "slow sync of the commit log");
        }
        Ok(end)
    }

    fn sync_range(&self, range: Range<u64>) -> segment::Result<()> {
        let segments = &self.0.segments;
        let mut at = range.start;
        let mut has_new_segment = false;
        while let Some(extent) = segments.extent_at_or_after(at).filter(|extent| extent.start < range.end) {
            let part = range.start.saturating_sub(extent.start) as usize..(range.end - extent.start) as usize;
            match segments.open(extent.start)? {
                Some((_, Source::Mapped(segment))) => segment.sync(part)?,
                Some((_, Source::Copied(file))) => file.sync()?,
                None => {}
            }
            has_new_segment |= extent.start >= range.start;
            at = extent.end;
        }
        if has_new_segment && segments.access != Access::CopyOneFile { segments.dir.sync() } else { Ok(()) }
    }

    /// Deletes the segments that end at or before `offset`, except for the last one. Units already read stay valid.
    ///
    /// # Errors
    /// The log is read-only, a sync fails, or a file cannot be removed.
    pub fn remove_before(&self, offset: PhysicalOffset) -> Result<()> {
        let segments = &self.0.segments;
        if segments.access != Access::Map {
            return Err(Error::new(ErrorKind::InvalidInput, segments.dir.path(), "the log is open read-only"));
        }
        let mut extents = segments.extents();
        extents.pop();
        for extent in extents.into_iter().take_while(|extent| extent.end <= offset.get()) {
            // Make the next segment durable first, by syncing up to its first byte. Otherwise a power cut could leave
            // no segment at all, and only the segments' names record which offset the log has reached.
            self.sync_to(PhysicalOffset::new(extent.end + 1))?;
            segments.remove(extent.start)?;
            // Sync each deletion separately. Otherwise a power cut could undo the deletion of an older segment but not
            // that of a newer one, leaving a gap in the log.
            segments.dir.sync()?;
        }
        Ok(())
    }
}
