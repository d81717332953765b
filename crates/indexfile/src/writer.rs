//! The single writer of an index, which adds keys and creates new files.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use segment::{DataFile, Words, fs};

use crate::file::{IndexFile, Recent};
use crate::format::new_name;
use crate::{Entry, FileState, Header, Index, PhysicalOffset, Result, Timestamp};

/// The number of newest files that stay mapped. Older files are read with system calls. A file and its Bloom filter use
/// two mappings each, so the total stays well below Linux's usual limit for a process (`vm.max_map_count`, 65,530).
const MAX_MAPPED: usize = 4096;

/// The exclusive writer of an index. A key is visible to lookups as soon as it is put, and is durable once it has been
/// synced. Dropping the writer does not sync.
#[derive(Debug)]
pub struct IndexWriter {
    index: Index,
    active: Option<(Arc<IndexFile>, FileState)>,
    /// The empty files that `reserve` has created in advance, in the order in which they will be used.
    spare: VecDeque<Arc<IndexFile>>,
    /// The number of keys that can be put without allocating more disk space.
    reserved: usize,
    newest_name: u64,
}

impl IndexWriter {
    pub(crate) fn new(index: Index, states: Vec<FileState>, newest_name: u64) -> Result<Self> {
        let mut writer = Self { index, active: None, spare: VecDeque::new(), reserved: 0, newest_name };
        let mut files = Vec::new();
        for (state, newer) in states.iter().zip((0..states.len()).rev()) {
            let path = writer.index.dir().join(state.file_name());
            let is_mapped = !writer.index.is_read_only() && newer < MAX_MAPPED;
            let is_active = newer == 0 && state.header.index_count < writer.index.geometry().entries();
            let map = if is_active { Words::map_to_fill } else { Words::map };
            let mapped = is_mapped.then(|| map(&DataFile::open_writable(&path)?).map(Arc::new)).transpose()?;
            let slots_end = writer.index.geometry().entry_word(0);
            if let Some(words) = mapped.as_ref().filter(|words| !words.is_readable(slots_end)) {
                // If the disk is full, lookups read the slots with system calls instead.
                _ = words.reserve(slots_end);
            }
            if is_active {
                let file = writer.open_file(path, state, mapped, writer.new_slots()?)?;
                writer.active = Some((file.clone(), state.clone()));
                files.push(file);
            } else {
                files.push(Arc::new(IndexFile::new(path, state, mapped, None)));
            }
        }
        writer.index.update_files(|table| *table = files);
        Ok(writer)
    }

    /// Returns the handle for lookups and maintenance.
    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Returns the entry count in the header of the file that is being filled, or 1 if there is no such file. The count
    /// is one more than the file's number of keys, because it includes entry 0, which is never used.
    #[inline]
    pub fn count(&self) -> u32 {
        self.active.as_ref().map_or(1, |(_, state)| state.header.index_count)
    }

    /// Returns the current state of every file that holds keys, oldest first.
    pub fn state(&self) -> Vec<FileState> {
        let mut states: Vec<_> = self.index.files().iter().filter_map(|file| file.final_state.get().cloned()).collect();
        states.extend(self.active.iter().map(|(_, state)| state.clone()));
        states
    }

    /// Returns the log offset of the most recently added key, or `None` if the index is empty.
    pub fn last_physical_offset(&self) -> Option<PhysicalOffset> {
        self.state().last().map(|state| state.header.end_physical_offset)
    }

    /// Syncs all keys that have been put.
    ///
    /// # Errors
    /// As for [`Index::sync`].
    pub fn sync(&self) -> Result<()> {
        self.index.sync(&self.state())
    }

    /// Returns the number of new files that [`reserve`](Self::reserve) would create for `keys` more keys.
    #[inline]
    pub fn files_needed(&self, keys: usize) -> usize {
        if keys <= self.reserved {
            return 0;
        }
        let entries = self.index.geometry().entries() as usize;
        let in_active = self.active.as_ref().map_or(0, |_| entries - self.count() as usize);
        keys.saturating_sub(in_active).div_ceil(entries - 1).saturating_sub(self.spare.len())
    }

    /// Creates the files and allocates the space for `keys` more keys, so that putting them cannot fail.
    ///
    /// # Errors
    /// A file cannot be created, or the disk is full.
    #[inline]
    pub fn reserve(&mut self, keys: usize) -> Result<()> {
        if keys <= self.reserved { Ok(()) } else { self.reserve_more(keys) }
    }

    #[cold]
    fn reserve_more(&mut self, keys: usize) -> Result<()> {
        /// The minimum number of keys to reserve at once, so that most puts skip this function.
        const STRIDE: usize = 1024;
        let geometry = self.index.geometry();
        let allocate = |file: &IndexFile, count: u32, keys: usize| {
            file.approximate_count.store(count, Ordering::Relaxed);
            let keys = keys.max(STRIDE).min((geometry.entries() - count) as usize);
            // The slots get no space in advance, since they would be most of a small store. They are written with
            // system calls, so a full disk only fails a sync, which can be retried.
            let entries = geometry.entry_word(0)..geometry.entry_word(count + keys as u32);
            file.mapped.as_ref().map_or(Ok(()), |words| words.reserve_only(entries)).map(|()| keys)
        };
        let mut reserved = self.active.as_ref().map_or(Ok(0), |(file, _)| allocate(file, self.count(), keys))?;
        for position in 0.. {
            if reserved >= keys {
                break;
            }
            if position == self.spare.len() {
                let file = self.create_file()?;
                self.spare.push_back(file);
            }
            reserved += allocate(&self.spare[position], 1, keys - reserved)?;
        }
        self.reserved = reserved;
        Ok(())
    }

    fn create_file(&mut self) -> Result<Arc<IndexFile>> {
        let state = FileState::new(new_name(self.newest_name), Header::EMPTY, None);
        self.newest_name = state.name;
        let path = self.index.dir().join(state.file_name());
        if self.index.is_read_only() {
            return self.open_file(path, &state, None, self.new_slots()?);
        }
        fs::create_dir_durably(self.index.dir())?;
        let (staged, slots) = self.index.take_next_file(state.name)?;
        let file = staged.rename(&path)?;
        let mapped = Words::map_to_fill(&file).map_err(Into::into);
        let opened = mapped.and_then(|words| self.open_file(path, &state, Some(Arc::new(words)), slots));
        opened.inspect_err(|_| drop(fs::remove_file(file.path())))
    }

    fn new_slots(&self) -> Result<Words> {
        Ok(Words::zeroed(self.index.geometry().slots() as usize)?)
    }

    fn open_file(
        &self,
        path: PathBuf,
        state: &FileState,
        mapped: Option<Arc<Words>>,
        slots: Words,
    ) -> Result<Arc<IndexFile>> {
        let geometry = self.index.geometry();
        let entries = match &mapped {
            Some(words) => words.clone(),
            None => Arc::new(Words::zeroed(geometry.entry_word(geometry.entries()))?),
        };
        let recent = Recent { slots, entries };
        Ok(Arc::new(IndexFile::new(path, state, mapped, Some(recent))))
    }

    /// Prefetches the slot for `hash` into the CPU cache, to speed up a [`put`](Self::put) that follows soon.
    #[inline]
    pub fn prefetch(&self, hash: u32) {
        if let Some(recent) = self.active.as_ref().and_then(|(file, _)| file.recent.as_ref()) {
            segment::prefetch(&recent.slots.as_slice()[self.index.geometry().slot_of(hash) as usize..][..1]);
        }
    }

    /// Adds a key's hash for the record at `offset`. Offsets must not decrease between calls, but times may.
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve).
    #[inline]
    pub fn put(&mut self, hash: u32, offset: PhysicalOffset, time: Timestamp) -> Result<()> {
        self.reserve(1)?;
        if self.active.is_none() {
            self.activate(offset, time);
        }
        let Some((file, FileState { header, span, .. })) = &mut self.active else { return Ok(()) };
        let Some(recent) = &file.recent else { return Ok(()) };
        let geometry = self.index.geometry();
        let slot = geometry.slot_of(hash);
        let number = header.index_count;
        let head = &recent.slots.as_slice()[slot as usize];
        let previous =
            Some(head.load(Ordering::Relaxed)).filter(|&it| it != 0).unwrap_or_else(|| file.mapped_slot(slot));
        let seconds = time.as_millis().saturating_sub(header.begin_timestamp.as_millis()) / 1000;
        let entry =
            Entry { hash, physical_offset: offset, seconds: seconds.clamp(0, i32::MAX.into()) as u32, previous };
        entry.store(recent.entries.as_slice(), geometry.entry_word(number));
        head.store(number, Ordering::Release);
        if let Some(ahead) = recent.entries.as_slice().get(geometry.entry_word(number + 16)) {
            segment::prefetch(std::slice::from_ref(ahead));
        }

        header.end_timestamp = time;
        header.end_physical_offset = offset;
        header.index_count = number + 1;
        header.used_slots = header.used_slots.wrapping_add(u32::from(previous == 0));
        if let Some(span) = span {
            *span = time.min(*span.start())..=time.max(*span.end());
        }
        self.reserved -= 1;
        if header.index_count == geometry.entries() {
            self.close_active();
        }
        Ok(())
    }

    #[cold]
    fn activate(&mut self, offset: PhysicalOffset, time: Timestamp) {
        let Some(file) = self.spare.pop_front() else { return };
        tracing::debug!(path = %file.path.display(), "opened a new index file");
        file.begin_time.get_or_init(|| time);
        file.begin_offset.get_or_init(|| offset);
        let header = Header { begin_timestamp: time, begin_physical_offset: offset, ..Header::EMPTY };
        self.index.update_files(|files| {
            files.push(file.clone());
            if let Some(old) = files.iter_mut().rev().nth(MAX_MAPPED).filter(|old| old.recent.is_none())
                && let Some(state) = old.final_state.get()
            {
                *old = Arc::new(old.reopened(state, None, None));
            }
        });
        self.active = Some((file.clone(), FileState::new(file.name, header, Some(time..=time))));
    }

    #[cold]
    fn close_active(&mut self) {
        if let Some((file, state)) = self.active.take() {
            file.final_state.get_or_init(|| state);
        }
    }
}

impl Drop for IndexWriter {
    fn drop(&mut self) {
        self.index.discard_next_file();
        // Delete the unused files. Errors are ignored, because the next open deletes any empty file.
        self.spare.iter().filter(|file| file.mapped.is_some()).for_each(|file| drop(fs::remove_file(&file.path)));
    }
}
