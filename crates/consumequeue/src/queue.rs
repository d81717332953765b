//! A queue, which combines the entries in its files with the newer entries in its memory buffer.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use segment::DataFile;
use segment::fs::{self, Unsynced};

use crate::files::{ENTRY_BYTES, Files};
use crate::{ENTRY_LEN, Entry, Error, PhysicalOffset, QueueOffset, Result, ignore_poison};

/// The maximum number of entries that one read returns.
const MAX_READ: usize = 1 << 16;
/// The number of entries per read when scanning a queue backwards.
const STRIDE: u64 = 1024;
/// The number of entries per read in a binary search, which is about one page.
const SEARCH_BLOCK: u64 = 256;
/// The distance, in entries, at which the buffer is prefetched ahead of a push.
const PREFETCH_ENTRIES: usize = 4;

/// One consume queue. Threads can push, read and write out entries concurrently, and a push never waits for I/O.
///
/// New entries stay in memory until [`write_out`](Self::write_out) or [`sync`](Self::sync), and are lost on drop.
#[derive(Debug)]
#[repr(C)] // Keeps the fields that a push touches together, for when the queues outgrow the cache.
pub struct Queue {
    end: AtomicU64,
    buffer: Mutex<Buffer>,
    files: Files,
    /// The files and directories that need a sync. This lock also serializes all changes to the queue's files.
    unsynced: Mutex<Unsynced>,
}

impl Queue {
    pub(crate) fn new(files: Files, first: u64, end: u64, last: Option<PhysicalOffset>) -> Self {
        let buffer = Mutex::new(Buffer::new(first, end, last));
        Self { end: AtomicU64::new(end), buffer, files, unsynced: Mutex::default() }
    }

    /// Returns the queue's end: the offset that the next pushed entry will get.
    #[inline]
    pub fn max_offset(&self) -> QueueOffset {
        QueueOffset::new(self.end.load(Ordering::Acquire))
    }

    /// Returns the offset at which the oldest file starts. The first message can be later: the file may begin with
    /// entries that only pad it up to the queue's start, or whose messages have been deleted from the commit log.
    pub fn first_offset(&self) -> QueueOffset {
        QueueOffset::new(self.buffer().first)
    }

    /// Returns the commit log offset that the last entry points to, or `None` if the queue has no entry.
    pub fn last_physical_offset(&self) -> Option<PhysicalOffset> {
        self.buffer().last
    }

    /// Returns the path of the file for the entry at `offset`, whether or not the file exists yet.
    pub fn path_of(&self, offset: QueueOffset) -> PathBuf {
        self.files.path_of(offset.get())
    }

    /// Prefetches the memory for the next push into the CPU cache. This helps only if thousands of queues are in use.
    #[inline]
    pub fn prefetch(&self) {
        segment::prefetch(self.buffer().pending.spare_capacity_mut().get(..1).unwrap_or_default());
    }

    /// Appends an entry at [`max_offset`](Self::max_offset), in memory only. Returns the number of entries that have
    /// been pushed since the last [`write_out`](Self::write_out) began to write the buffer to the files.
    #[inline]
    pub fn push(&self, entry: Entry) -> usize {
        self.push_all([entry])
    }

    /// Appends several entries like [`push`](Self::push), but takes the lock only once.
    #[inline]
    pub fn push_all(&self, entries: impl IntoIterator<Item = Entry>) -> usize {
        let mut buffer = self.buffer();
        for entry in entries {
            buffer.push(entry);
            self.end.store(self.end.load(Ordering::Relaxed) + 1, Ordering::Release);
        }
        buffer.pending.len()
    }

    /// Returns the entry at `offset`, or `None` if the offset is outside the queue or the entry is blank, meaning that
    /// it was never written or has been lost.
    ///
    /// # Errors
    /// The file cannot be read.
    pub fn get(&self, offset: QueueOffset) -> Result<Option<Entry>> {
        let mut one = Vec::new();
        self.read(offset, 1, &mut one)?;
        Ok(one.pop().filter(|entry| !entry.is_blank()))
    }

    /// Replaces the contents of `out` with up to `count` entries, starting at `from`. A short read can happen anywhere,
    /// but an empty one only at the queue's end. Entries that are not stored, as in a deleted file, are returned as
    /// zeros.
    ///
    /// # Errors
    /// The file cannot be read.
    pub fn read(&self, from: QueueOffset, count: usize, out: &mut Vec<Entry>) -> Result<()> {
        let from = from.get();
        let count = count.min(MAX_READ);
        out.clear();
        let buffer = self.buffer();
        if from >= buffer.written {
            buffer.read(from, count, out);
            return Ok(());
        }
        let count = (buffer.written - from).min(count as u64);
        drop(buffer);
        self.files.read(from, count, out)
    }

    /// Writes the buffered entries to the files, without syncing.
    ///
    /// # Errors
    /// A file cannot be created or written. The entries stay buffered.
    pub fn write_out(&self) -> Result<()> {
        let mut unsynced = self.unsynced();
        let end = self.max_offset().get();
        loop {
            let Some((from, entries)) = self.buffer().start_write() else { return Ok(()) };
            self.files.write(from, &entries, &mut unsynced)?;
            self.buffer().finish_write();
            if from + entries.len() as u64 >= end {
                return Ok(());
            }
        }
    }

    /// Makes the next sync cover all of the queue's files. Call this if the entries that the files were found with may be
    /// only in the operating system's cache, because the process that wrote them has crashed.
    ///
    /// # Errors
    /// The queue's directory cannot be listed.
    pub fn mark_all_unsynced(&self) -> Result<()> {
        let mut unsynced = self.unsynced();
        for file in self.files.dir.list()?.files {
            unsynced.add_file(self.files.dir.file_path(file.base));
        }
        Ok(())
    }

    /// Moves the paths that this queue has written but not synced into `all`, so that many queues can be synced
    /// together.
    pub fn take_unsynced(&self, all: &mut Unsynced) {
        all.absorb(std::mem::take(&mut self.unsynced()));
    }

    /// Writes out and syncs all entries.
    ///
    /// # Errors
    /// A write or a sync fails. After a failed sync, entries may be lost even if a later one succeeds.
    pub fn sync(&self) -> Result<()> {
        self.write_out()?;
        let mut unsynced = self.unsynced();
        Ok(unsynced.sync()?)
    }

    /// Returns the files whose entries all point before `log_start`. The last file is never included, because it
    /// records the queue's next offset.
    ///
    /// # Errors
    /// The files cannot be read.
    pub fn expired_files(&self, log_start: PhysicalOffset) -> Result<Vec<PathBuf>> {
        let first = self.first_offset().get();
        let kept = self.first_kept(log_start)?;
        Ok((first..kept).step_by(self.files.entries as usize).map(|offset| self.files.path_of(offset)).collect())
    }

    /// Deletes the [expired files](Self::expired_files).
    ///
    /// # Errors
    /// A file cannot be read or removed.
    pub fn remove_expired(&self, log_start: PhysicalOffset) -> Result<()> {
        let _changing = self.unsynced();
        let kept = self.first_kept(log_start)?;
        for first in (self.first_offset().get()..kept).step_by(self.files.entries as usize) {
            self.buffer().first = first + self.files.entries;
            fs::free_file(&self.files.path_of(first))?;
        }
        Ok(())
    }

    /// Returns the offset at which the first file starts that has a message at or after `log_start`, or the last file.
    fn first_kept(&self, log_start: PhysicalOffset) -> Result<u64> {
        let last_file = self.files.first_of(self.buffer().written.saturating_sub(1));
        // An entry that points after the queue's last message is damaged, and must not keep its file forever.
        let newest = self.last_physical_offset().filter(|&last| last >= log_start).unwrap_or(u64::MAX.into());
        let is_kept = |entry: &Entry| (log_start..=newest).contains(&entry.physical_offset());
        let (mut first, mut tail) = (self.first_offset().get(), Vec::new());
        while first < last_file {
            let end = QueueOffset::new(first + self.files.entries);
            // The file's last message settles the question. Look at many, because that one may be damaged.
            tail.clear();
            self.files.read(end.get() - SEARCH_BLOCK.min(self.files.entries), SEARCH_BLOCK, &mut tail)?;
            tail.retain(Entry::is_message);
            let search = || self.search(first.into()..end, |entry| Ok::<_, Error>(Some(is_kept(&entry))));
            if tail.iter().any(is_kept) || (tail.len() < 2 && search()? < end) {
                break;
            }
            first = end.get();
        }
        Ok(first)
    }

    #[inline]
    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        ignore_poison(self.buffer.lock())
    }

    fn unsynced(&self) -> MutexGuard<'_, Unsynced> {
        ignore_poison(self.unsynced.lock())
    }

    /// Returns the queue offset of the first message that is stored at or after `log_start` in the commit log, or
    /// [`max_offset`](Self::max_offset) if there is none.
    ///
    /// # Errors
    /// A file cannot be read.
    pub fn min_offset(&self, log_start: PhysicalOffset) -> Result<QueueOffset> {
        let all = self.first_offset()..self.max_offset();
        // Skip the search in the two common cases: all entries have expired, or none has.
        if self.last_physical_offset().is_none_or(|last| last < log_start) {
            return Ok(all.end);
        }
        if self.get(all.start)?.is_some_and(|first| first.is_message() && first.physical_offset() >= log_start) {
            return Ok(all.start);
        }
        self.search(all, |entry| Ok::<_, Error>(Some(entry.physical_offset() >= log_start)))
    }

    /// Binary-searches `range` for the first message for which `is_reached` returns true, and returns its offset, or
    /// the range's end if there is none. `is_reached` must also be true for all later messages. It may return `None`
    /// for an entry that it cannot evaluate, which is then skipped like an entry without a message.
    ///
    /// # Errors
    /// A file cannot be read, or `is_reached` fails.
    pub fn search<E: From<Error>>(
        &self,
        range: Range<QueueOffset>,
        mut is_reached: impl FnMut(Entry) -> std::result::Result<Option<bool>, E>,
    ) -> std::result::Result<QueueOffset, E> {
        let mut low = range.start.get();
        let mut high = range.end.get();
        let mut found = range.end;
        let (mut block, mut block_start) = (Vec::new(), 0);
        'halving: while low < high {
            let middle = low + (high - low) / 2;
            let upper_half = middle..high;
            for at in upper_half {
                // Read the entries on both sides, for the next steps. That read may stop short of `at`.
                for start in [at.saturating_sub(SEARCH_BLOCK / 2).max(low), at] {
                    if !(block_start..block_start + block.len() as u64).contains(&at) {
                        block_start = start;
                        self.read(start.into(), SEARCH_BLOCK as usize, &mut block)?;
                    }
                }
                let Some(&entry) = block.get((at - block_start) as usize) else { break };
                match if entry.is_message() { is_reached(entry)? } else { None } {
                    Some(true) => (found, high) = (QueueOffset::new(at), middle),
                    Some(false) => low = at + 1,
                    None => continue,
                }
                continue 'halving;
            }
            high = middle;
        }
        Ok(found)
    }
}

/// Recovery methods. No other thread may use the queue while they run. Only [`trim_files`](Self::trim_files) writes to
/// disk, so a reader without write permission can recover in memory. A writer must call `trim_files` after moving the
/// queue's end, or the discarded entries reappear when the queue is next opened.
impl Queue {
    /// Moves the queue's end back to just after the last stored entry that points before the commit log offset
    /// `offset`. All buffered entries are discarded.
    ///
    /// # Errors
    /// A file cannot be read.
    pub fn rewind(&self, offset: PhysicalOffset) -> Result<()> {
        let Buffer { first, written: mut end, .. } = *self.buffer();
        let mut entries = Vec::new();
        let mut last = None;
        while end > first && last.is_none() {
            let from = end.saturating_sub(STRIDE).max(self.files.first_of(end - 1));
            entries.clear();
            self.files.read(from, end - from, &mut entries)?;
            end = from;
            while let Some(entry) = entries.pop() {
                let at = from + entries.len() as u64;
                if entry.is_blank() || entry.physical_offset() >= offset {
                    continue;
                }
                // A torn write can zero the start of an entry, which holds its commit log offset. The entry then
                // wrongly seems to point before `offset`, so accept it only if the preceding entry exists and shows no
                // such loss.
                let is_torn =
                    at > first && self.files.get(at - 1)?.is_none_or(|previous| has_lost_front(entry, previous));
                if !is_torn {
                    end = at + 1;
                    last = Some(entry.physical_offset());
                    break;
                }
            }
        }
        self.reset(if last.is_some() { Buffer::new(first, end, last) } else { Buffer::new(0, 0, None) });
        Ok(())
    }

    /// Discards all entries, so that the next entry gets `offset`. Stored offsets are signed, so `offset` is capped at
    /// `i64::MAX`.
    pub fn restart_at(&self, offset: QueueOffset) {
        let offset = offset.get().min(i64::MAX as u64);
        let first = self.files.first_of(offset);
        let mut buffer = Buffer::new(first, first, None);
        buffer.pending.resize((offset - first) as usize, Entry::PADDING.to_bytes());
        self.reset(buffer);
    }

    /// Replaces the queue's last entry with `entry`. Does nothing if the queue is empty.
    pub fn replace_last(&self, entry: Entry) {
        let _changing = self.unsynced();
        let mut buffer = self.buffer();
        if let Some(unwritten) = buffer.writing.take() {
            buffer.pending.splice(..0, unwritten.iter().copied());
        }
        if buffer.pending.pop().is_none() {
            if buffer.written == buffer.first {
                return;
            }
            buffer.written -= 1;
        }
        buffer.push(entry);
    }

    fn reset(&self, buffer: Buffer) {
        let _changing = self.unsynced();
        self.end.store(buffer.written + buffer.pending.len() as u64, Ordering::Release);
        *self.buffer() = buffer;
    }

    /// Returns the entry that the files contain at `offset`, ignoring the buffer and the queue's current end.
    ///
    /// # Errors
    /// The file cannot be read.
    pub fn stored_entry(&self, offset: QueueOffset) -> Result<Option<Entry>> {
        self.files.get(offset.get())
    }

    /// Deletes the files outside the queue's range, and zeroes the entries after its end. Also schedules the directory
    /// and any partly filled file for the next sync, in case a killed process left them unsynced.
    ///
    /// # Errors
    /// A file cannot be read, written or removed.
    pub fn trim_files(&self) -> Result<()> {
        let mut unsynced = self.unsynced();
        let first = self.first_offset().get();
        let end = self.max_offset().get();
        let listing = self.files.dir.list()?;
        for base in listing.files.iter().map(|file| file.base) {
            let file_first = base / ENTRY_BYTES;
            let path = self.files.dir.file_path(base);
            if !(first..end).contains(&file_first) {
                fs::remove_file(&path)?;
            } else if end < file_first + self.files.entries {
                DataFile::open_writable(&path)?.zero_from(self.files.position_of(end))?;
                unsynced.add_file(path);
            }
        }
        // A power cut can leave a new file with length zero, and RocketMQ refuses to load such a file.
        for path in listing.empty {
            fs::remove_file(&path)?;
        }
        unsynced.add_dir(self.files.dir.path().to_owned());
        Ok(())
    }
}

type Encoded = Vec<[u8; ENTRY_LEN]>;

/// The in-memory state of a queue. The queue consists of the entries from offset `first` to `written`, which are in its
/// files, followed by the entries in `writing` and then those in `pending`.
#[derive(Debug)]
struct Buffer {
    first: u64,
    written: u64,
    /// The entries that are being written to the files. The writing thread shares them, so it needs no lock during I/O.
    writing: Option<Arc<Encoded>>,
    pending: Encoded,
    last: Option<PhysicalOffset>,
}

impl Buffer {
    fn new(first: u64, end: u64, last: Option<PhysicalOffset>) -> Self {
        Self { first, written: end, writing: None, pending: Vec::new(), last }
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        self.pending.push(entry.to_bytes());
        self.last = Some(entry.physical_offset());
        // Prefetch the memory that a later push will write. Unlocking the buffer's mutex after a push makes the CPU
        // finish its outstanding writes to memory, so a cache miss on the pushed entry would delay the unlock.
        if let Some(ahead) = self.pending.spare_capacity_mut().get(PREFETCH_ENTRIES..=PREFETCH_ENTRIES) {
            segment::prefetch(ahead);
        }
    }

    /// Appends up to `count` buffered entries, starting at offset `from`, to `out`. `from` must be at least `written`.
    fn read(&self, from: u64, count: usize, out: &mut Vec<Entry>) {
        let writing = self.writing.as_deref().map_or(&[][..], Vec::as_slice);
        let skip = usize::try_from(from - self.written).unwrap_or(usize::MAX);
        out.extend(writing.iter().chain(&self.pending).skip(skip).take(count).map(Entry::from_bytes));
    }

    /// Returns the next entries to write to the files and the offset of the first, or `None` if there are none. After a
    /// failed write, the same entries are returned again.
    fn start_write(&mut self) -> Option<(u64, Arc<Encoded>)> {
        if self.writing.is_none() {
            // Size the new buffer by recent use, so that a busy queue need not regrow it and an idle queue frees the
            // memory.
            let next = Vec::with_capacity(self.pending.len() + self.pending.len() / 4);
            self.writing =
                Some(std::mem::replace(&mut self.pending, next)).filter(|full| !full.is_empty()).map(Arc::new);
        }
        Some((self.written, self.writing.clone()?))
    }

    fn finish_write(&mut self) {
        self.written += self.writing.take().map_or(0, |entries| entries.len() as u64);
    }
}

/// Returns true if a torn write has zeroed the start of `entry`, so that it points before the `previous` entry. That
/// happens when a lost sector ends inside or just after the entry's offset field. Entries are aligned to four bytes, so
/// either the high half of the offset or all of it is then zero.
fn has_lost_front(entry: Entry, previous: Entry) -> bool {
    let (offset, previous) = (entry.physical_offset().get(), previous.physical_offset().get());
    entry.is_message() && offset < previous && (offset == 0 || (offset >> 32 == 0 && previous >> 32 > 0))
}
