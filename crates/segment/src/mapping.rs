//! A memory mapping that tracks how much of its file is allocated on disk, so that writes cannot raise `SIGBUS`.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::claim::{Claim, Usage};
use crate::operation::Operation;
use crate::{DataFile, Error, Result, ignore_poison, sys};

/// Disk space is allocated in aligned steps of this many bytes, the size of a huge page. The first write to a mapped
/// huge page needs disk space for all of that page.
pub(crate) const STEP_BYTES: usize = 2 << 20;

/// Returns true if a huge page is at most `STEP_BYTES`, the amount of disk space that is allocated at a time, given the
/// system's base page size. A write needs disk space for its whole huge page, so larger ones are not used: they would
/// cost a small store up to a gigabyte.
fn can_use_huge_pages(page_bytes: usize) -> bool {
    sys::huge_page_bytes(page_bytes) <= STEP_BYTES
}

fn prefer_huge_pages(map: &MmapRaw) {
    if can_use_huge_pages(sys::page_bytes()) {
        sys::prefer_huge_pages(map);
    }
}

/// The way in which writes reach a mapped file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writes {
    /// Writes are plain memory stores to a shared mapping.
    Mapped,
    /// Writes are system calls. A copy-on-write file system needs new space even to overwrite a block, so on a full
    /// disk a write through the mapping would raise `SIGBUS`, whereas a system call returns an error.
    Unmapped,
    /// Writes are stores to a private mapping, which buffers them until they are written back with system calls.
    Buffered,
}

/// A mapped file or anonymous memory. Keeps no descriptor open, so thousands can exist under a low `ulimit -n`.
#[derive(Debug)]
pub(crate) struct Mapping {
    /// Registers the bytes that readers may borrow as in use, so that this process cannot change them. `None` for
    /// anonymous memory. Declared first so that it is dropped before the file is unmapped.
    borrowed: Option<Claim>,
    map: MmapRaw,
    /// A second mapping of the same file, used for random access. A page fault in it reads one page, without
    /// read-ahead.
    scattered: Option<MmapRaw>,
    writes: Writes,
    /// True if reading a hole through the mapping may need disk space, and so raise `SIGBUS` on a full disk.
    allocates_on_read: bool,
    first_path: PathBuf,
    moved_to: OnceLock<PathBuf>,
    /// The length of the prefix that can be written without allocating disk space. Never exceeds the mapping's length.
    allocated: AtomicUsize,
    prefaulted: AtomicUsize,
    prewritten: AtomicUsize,
    /// The error of a failed `prewrite`, which starts writing empty pages to disk ahead of the writer. When the kernel
    /// fails to start writeback, it may drop dirty pages and tells only `prewrite`, so every later sync must report
    /// this error. `prewrite` holds the lock during its system call, so that no concurrent sync misses the error.
    prewrite_failure: Mutex<Option<io::ErrorKind>>,
    allocating: Mutex<()>,
}

impl Mapping {
    /// Maps a file read-only, and registers all of it as in use, so that this process cannot modify it while it is
    /// mapped.
    pub(crate) fn read_only(file: &DataFile) -> Result<Self> {
        Operation::Map.run(file.path(), || {
            let claim = file.claim(Usage::Borrow, 0..u64::MAX)?;
            let map = MmapOptions::new().map_raw_read_only(&file.file)?;
            let scattered = MmapOptions::new().len(map.len()).map_raw_read_only(&file.file)?;
            claim.set_end(map.len() as u64);
            Ok(Self::new(map, Some(scattered), file.path(), 0, Some(claim)))
        })
    }

    /// Maps a file for writing from byte `write_from` on. Also returns a guard for the bytes from there on: while it
    /// lives, conflicting uses of them in this process fail. The mapping itself holds a second guard, which keeps this
    /// process from changing the bytes before `write_from`.
    pub(crate) fn writable(file: &DataFile, usage: Usage, write_from: usize) -> Result<(Self, Claim)> {
        Operation::Map.run(file.path(), || {
            // Register the range as in use before the file's length is read for mapping, so that this process cannot
            // truncate the file in between. The range has no upper bound, so it is valid even if the file has grown.
            let written = file.claim(usage, write_from as u64..u64::MAX)?;
            let borrowed = file.claim(Usage::Borrow, 0..write_from as u64)?;
            let map = MmapOptions::new().map_raw(&file.file)?;
            let scattered = MmapOptions::new().len(map.len()).map_raw(&file.file)?;
            let allocated = write_from - write_from % STEP_BYTES;
            prefer_huge_pages(&map);
            let writes = if file.is_copy_on_write()? { Writes::Unmapped } else { Writes::Mapped };
            let allocates_on_read = sys::allocates_on_read(&file.file)?;
            let mapping = Self::new(map, Some(scattered), file.path(), allocated, Some(borrowed));
            Ok((Self { writes, allocates_on_read, ..mapping }, written))
        })
    }

    /// Replaces a writable mapping of `file`, to which nothing has been written yet, with a private (`MAP_PRIVATE`)
    /// one. Writes then stay in memory until the caller copies them to the file.
    pub(crate) fn into_buffered(self, file: &DataFile) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.len(self.len()).no_reserve_swap();
        // SAFETY: the mapping is converted to a raw mapping immediately, so no reference to its bytes is created here.
        let map = MmapRaw::from(Operation::Map.run(file.path(), || unsafe { options.map_copy(&file.file) })?);
        // Ignore a failure: without the hint, the system only reads more than necessary.
        let _ = map.advise(Advice::Random);
        Ok(Self { map, scattered: None, writes: Writes::Buffered, ..self })
    }

    #[inline]
    pub(crate) fn writes(&self) -> Writes {
        self.writes
    }

    /// Discards the private copies of the pages in `range`, so that they show the file's contents again. A page in
    /// which the range starts is included. A page in which it ends is kept, unless the range reaches the end of the
    /// mapping.
    ///
    /// # Safety
    /// The mapping must be accessed only through atomics.
    pub(crate) unsafe fn drop_buffered(&self, range: Range<usize>) -> Result<()> {
        let round_down = |at: usize| at - at % sys::page_bytes();
        let pages = round_down(range.start)..if range.end < self.len() { round_down(range.end) } else { self.len() };
        if pages.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller guarantees that the mapping is accessed only through atomics, as this call requires.
        Operation::Map.run(self.path(), || unsafe { sys::drop_private_pages(&self.map, pages) })
    }

    /// Maps `len` bytes of zeroed anonymous memory. Pages use no physical memory until they are first accessed.
    pub(crate) fn anonymous(len: usize) -> Result<Self> {
        let path = Path::new("memory");
        let map = MmapRaw::from(Operation::Map.run(path, || MmapOptions::new().len(len).map_anon())?);
        prefer_huge_pages(&map);
        Ok(Self::new(map, None, path, len, None))
    }

    fn new(map: MmapRaw, scattered: Option<MmapRaw>, path: &Path, allocated: usize, borrowed: Option<Claim>) -> Self {
        if let Some(scattered) = &scattered {
            // Ignore a failure: without the hint, the system only reads more than necessary.
            let _ = scattered.advise(Advice::Random);
        }
        let allocated = allocated.min(map.len());
        Self {
            borrowed,
            map,
            scattered,
            writes: Writes::Mapped,
            allocates_on_read: false,
            first_path: path.to_owned(),
            moved_to: OnceLock::new(),
            allocated: AtomicUsize::new(allocated),
            prefaulted: AtomicUsize::new(allocated),
            prewritten: AtomicUsize::new(allocated),
            prewrite_failure: Mutex::new(None),
            allocating: Mutex::new(()),
        }
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// Returns the address of the random-access mapping, or of the main mapping if there is only one. The pointer
    /// covers the same bytes as [`as_ptr`](Self::as_ptr) and is valid for equally long.
    #[inline]
    pub(crate) fn scattered_ptr(&self) -> *mut u8 {
        self.scattered.as_ref().unwrap_or(&self.map).as_mut_ptr()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    pub(crate) fn path(&self) -> &Path {
        self.moved_to.get().unwrap_or(&self.first_path)
    }

    /// Renames the mapped file to `to`. A mapping can be moved only once.
    pub(crate) fn move_file(&self, file: &mut DataFile, to: &Path) -> Result<()> {
        if self.moved_to.get().is_some() {
            return Err(Error::new("move a second time", self.path(), io::ErrorKind::InvalidInput.into()));
        }
        // Keep other threads from allocating disk space during the rename, because they would open the file by its old
        // path.
        let _allocating = ignore_poison(self.allocating.lock());
        file.move_to(to)?;
        self.moved_to.get_or_init(|| to.to_owned());
        Ok(())
    }

    /// Stops further disk allocation, and makes the mapping keep this process from changing its first `published`
    /// bytes, which readers may borrow. The writer must call this before it drops the guard that
    /// [`writable`](Self::writable) returned, or the bytes that it appended would be unprotected for a moment.
    pub(crate) fn end_writing(&self, published: usize) {
        // Wait for a running allocation, and prevent later ones. Without `fallocate`, space is allocated by reading
        // bytes and writing them back, which could undo the writes of the file's next writer.
        let _allocating = ignore_poison(self.allocating.lock());
        self.allocated.store(self.len(), Ordering::Release);
        if let Some(borrowed) = &self.borrowed {
            borrowed.set_end(published as u64);
        }
    }

    /// Ensures that the bytes before `end` have disk space. Fails if `end` is beyond the mapping or the disk is full.
    #[inline]
    pub(crate) fn reserve(&self, end: usize) -> Result<()> {
        if end <= self.allocated.load(Ordering::Acquire) { Ok(()) } else { self.allocate(end, STEP_BYTES) }
    }

    /// Returns true if the bytes before `end` can be read even on a full disk.
    #[inline]
    pub(crate) fn is_readable(&self, end: usize) -> bool {
        !self.allocates_on_read || end <= self.allocated.load(Ordering::Acquire)
    }

    /// Frees the disk space from position `from` on. Only the file's writer may call this, and only for bytes that it
    /// has not appended yet, which no reader can see.
    pub(crate) fn deallocate(&self, file: &DataFile, from: usize) -> Result<()> {
        if from >= self.len() {
            return Ok(());
        }
        let _allocating = ignore_poison(self.allocating.lock());
        self.allocated.fetch_min(from - from % STEP_BYTES, Ordering::Release);
        Operation::Deallocate.run(self.path(), || sys::deallocate(&file.file, from as u64..self.len() as u64))
    }

    pub(crate) fn check_in_bounds(&self, end: usize) -> Result<()> {
        if end > self.len() {
            let cause = format!("byte {end} is past the file's {} bytes", self.len());
            return Err(Error::new("write", self.path(), io::Error::new(io::ErrorKind::InvalidInput, cause)));
        }
        Ok(())
    }

    /// Allocates disk space up to `end`, rounded up to a multiple of `step` and capped at the mapping's length.
    #[cold]
    pub(crate) fn allocate(&self, end: usize, step: usize) -> Result<()> {
        self.allocate_range(0..end, step)
    }

    /// Like [`allocate`](Self::allocate), but the steps before the one in which `wanted` starts may stay holes, if
    /// those can be read without disk space.
    #[cold]
    pub(crate) fn allocate_range(&self, wanted: Range<usize>, step: usize) -> Result<()> {
        self.check_in_bounds(wanted.end)?;
        let _allocating = ignore_poison(self.allocating.lock());
        let (allocated, end) =
            (self.allocated.load(Ordering::Acquire), wanted.end.next_multiple_of(step).min(self.len()));
        if allocated >= end {
            return Ok(());
        }
        let file = DataFile::open_writable(self.path())?;
        Operation::Allocate.run(self.path(), || {
            if Some(file.id()?) != self.borrowed.as_ref().map(Claim::file) {
                return Err(io::Error::new(io::ErrorKind::NotFound, "another file has replaced the mapped one"));
            }
            let start = wanted.start - wanted.start % step;
            if start > allocated && !self.allocates_on_read {
                return sys::allocate(&file.file, start as u64..end as u64);
            }
            sys::allocate(&file.file, allocated as u64..end as u64)
                .map(|()| self.allocated.store(end, Ordering::Release))
        })
    }

    /// Allocates disk space for `range`, clamped to the mapping, and faults its pages in for writing.
    pub(crate) fn prefault(&self, range: Range<usize>) -> Result<()> {
        let Range { start, end } = self.advance_prepared(range, &self.prefaulted)?;
        // Fault in only `STEP_BYTES` per system call, because each call holds a kernel lock that other threads of this
        // process may need.
        for step in (start..end).step_by(STEP_BYTES) {
            sys::prefault(&self.map, step..end.min(step + STEP_BYTES));
        }
        Ok(())
    }

    /// Splits the huge page at byte `at`, if the random-access mapping has one there.
    pub(crate) fn split_huge_page(&self, at: usize) {
        self.scattered.iter().for_each(|scattered| sys::split_huge_page(scattered, at));
    }

    /// Allocates disk space for `range`, clamped to the mapping, and starts writing its pages to disk unchanged.
    pub(crate) fn prewrite(&self, range: Range<usize>) -> Result<()> {
        let range = self.advance_prepared(range, &self.prewritten)?;
        let Some(scattered) = self.scattered.as_ref().filter(|_| !range.is_empty()) else { return Ok(()) };
        let file = DataFile::open_writable(self.path())?;
        sys::prefault(scattered, range.clone());
        Operation::Allocate.run(self.path(), || {
            let mut failure = ignore_poison(self.prewrite_failure.lock());
            sys::start_writing(&file.file, range.start as u64..range.end as u64)
                .inspect_err(|cause| *failure = Some(cause.kind()))
        })
    }

    /// The shared first step of `prefault` and `prewrite`. Allocates disk space for `range`, clamped to the mapping,
    /// and returns the part of it whose pages the caller has yet to touch. `done` is the file position that the
    /// caller's earlier calls have reached, and is advanced to the end of the range.
    fn advance_prepared(&self, range: Range<usize>, done: &AtomicUsize) -> Result<Range<usize>> {
        let end = range.end.min(self.len());
        self.reserve(end)?;
        // On a copy-on-write file system, dirtying pages early only wastes space: every later write needs new blocks.
        if self.writes != Writes::Mapped {
            return Ok(end..end);
        }
        Ok(done.fetch_max(end, Ordering::Relaxed).max(range.start)..end)
    }

    #[track_caller]
    pub(crate) fn sync(&self, range: Range<usize>) -> Result<()> {
        let range = range.start..range.end.min(self.len());
        if range.is_empty() {
            return Ok(());
        }
        let operation = Operation::Sync(range.start as u64..range.end as u64);
        // `msync` has no effect on a private mapping, so a buffered mapping must be synced through a descriptor.
        let needs_file = sys::MSYNC_NEEDS_FILE || self.writes == Writes::Buffered;
        let file = needs_file.then(|| crate::fs::open_to_sync(self.path())).transpose()?;
        operation.run_sync(self.path(), || {
            sys::sync_mapped(&self.map, file, range)?;
            let failure = *ignore_poison(self.prewrite_failure.lock());
            failure
                .map_or(Ok(()), |kind| Err(io::Error::new(kind, "an earlier write of this file could not be started")))
        })
    }
}

#[cfg(all(test, not(miri)))]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_are_used_only_where_a_step_covers_one() {
        assert_eq!([4 << 10, 16 << 10, 64 << 10].map(sys::huge_page_bytes), [2 << 20, 32 << 20, 512 << 20]);
        assert_eq!([4 << 10, 16 << 10, 64 << 10].map(can_use_huge_pages), [true, false, false]);
    }

    #[test]
    fn prewriting_changes_no_byte_and_its_failure_fails_every_later_sync() {
        let dir = tempfile::tempdir().unwrap();
        let file = DataFile::stage(dir.path(), 1 << 16).unwrap();
        file.write_at(b"kept", 5000).unwrap();
        let (mapping, _claim) = Mapping::writable(&file, Usage::Append, 0).unwrap();
        mapping.prewrite(0..usize::MAX).unwrap();
        mapping.sync(0..8192).unwrap();
        assert_eq!(std::fs::read(file.path()).unwrap()[4999..5005], *b"\0kept\0");

        *mapping.prewrite_failure.lock().unwrap() = Some(io::ErrorKind::StorageFull);
        assert!(mapping.sync(0..8192).unwrap_err().is_failed_sync());
    }
}
