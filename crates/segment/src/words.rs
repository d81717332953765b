//! A mapping that threads share as an array of atomic 32-bit integers.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::claim::{Claim, Usage};
use crate::mapping::{Mapping, STEP_BYTES, Writes};
use crate::sys::CHUNK_BYTES;
use crate::{DataFile, Result};

const WORD_BYTES: usize = size_of::<u32>();

/// A mapped file or zeroed memory, accessed as atomic 32-bit words. All positions and lengths count words, not bytes.
/// See [what mapping a file assumes](crate#what-mapping-a-file-assumes).
///
/// Accessing a word of a file reads or dirties only its own small page, unless [`prefault`](Self::prefault) has placed
/// the word in a huge page.
#[derive(Debug)]
pub struct Words {
    /// Registers the file's bytes as in use, so that this process cannot truncate them or map them as a segment. `None`
    /// for anonymous memory. Declared first so that it is dropped before the mapping.
    _claim: Option<Claim>,
    mapping: Mapping,
}

impl Words {
    /// Maps a file that was opened for writing. Call [`reserve`](Self::reserve) before storing to a word, or a full
    /// disk raises `SIGBUS`. On a copy-on-write file system only [`map_to_fill`](Self::map_to_fill) prevents that.
    ///
    /// # Errors
    /// The file cannot be mapped, or this process has it mapped as a segment.
    pub fn map(file: &DataFile) -> Result<Self> {
        let (mapping, claim) = Mapping::writable(file, Usage::Atomics, 0)?;
        claim.set_end(mapping.len() as u64);
        Ok(Self { _claim: Some(claim), mapping })
    }

    /// Maps a file whose words will be stored from front to back and then [written back](Self::write_back). On a
    /// copy-on-write file system, stores are buffered in memory until then, so a full disk cannot raise `SIGBUS`.
    ///
    /// # Errors
    /// The file cannot be mapped, or this process has it mapped as a segment.
    pub fn map_to_fill(file: &DataFile) -> Result<Self> {
        let mut words = Self::map(file)?;
        if words.mapping.writes() == Writes::Unmapped && words.mapping.len() > 0 {
            words.mapping = words.mapping.into_buffered(file)?;
        }
        Ok(words)
    }

    /// Writes the range `words` from memory to the file, without syncing. Does nothing unless
    /// [`map_to_fill`](Self::map_to_fill) chose to buffer modified pages in memory. The call then discards those
    /// buffered pages, including the one in which the range starts. So every modified word before the range must
    /// already have been written back, and no word before the range's end may be modified afterwards.
    ///
    /// While a page is still buffered, the mapping may not show data that a system call writes to that page of the
    /// file.
    ///
    /// # Errors
    /// The disk is full, or a write fails. The call can be retried.
    pub fn write_back(&self, words: Range<usize>) -> Result<()> {
        if self.mapping.writes() != Writes::Buffered {
            return Ok(());
        }
        let file = DataFile::open_writable(self.mapping.path())?;
        let words = words.start..words.end.min(self.as_slice().len());
        let chunks = self.as_slice().get(words.clone()).unwrap_or_default().chunks(CHUNK_BYTES / WORD_BYTES);
        for (chunk, position) in chunks.zip((bytes_of(words.clone()).start as u64..).step_by(CHUNK_BYTES)) {
            let bytes = Vec::from_iter(chunk.iter().map(|word| word.load(Ordering::Relaxed).to_ne_bytes()));
            file.write_at(bytes.as_flattened(), position)?;
        }
        // SAFETY: this type hands out the mapping only as atomics.
        unsafe { self.mapping.drop_buffered(bytes_of(words)) }
    }

    /// Creates `len` zeroed words in anonymous memory. Pages use no physical memory until they are first accessed.
    ///
    /// # Errors
    /// The system cannot map that much memory.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { _claim: None, mapping: Mapping::anonymous(len.saturating_mul(WORD_BYTES))? })
    }

    /// Returns all words as a slice.
    #[inline]
    pub fn as_slice(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is writable, starts on a page boundary and lives as long as `self`. Any bit pattern is a
        // valid `AtomicU32`. `self._claim` registers these bytes as in use, which prevents both truncation and a
        // `&[u8]` over them. A system call that writes to the file acts like an atomic store from another thread.
        unsafe { std::slice::from_raw_parts(self.mapping.scattered_ptr().cast(), self.mapping.len() / WORD_BYTES) }
    }

    /// Ensures that the words before `end` have disk space.
    ///
    /// # Errors
    /// `end` is beyond the last word, or the disk is full.
    #[inline]
    pub fn reserve(&self, end: usize) -> Result<()> {
        self.mapping.reserve(end.saturating_mul(WORD_BYTES))
    }

    /// Returns true if the words before `end` can be loaded even on a full disk. On tmpfs, loading from a hole needs
    /// space, so this is false there until the words have been [reserved](Self::reserve).
    #[inline]
    pub fn is_readable(&self, end: usize) -> bool {
        self.mapping.is_readable(end.saturating_mul(WORD_BYTES))
    }

    /// Like [`reserve`](Self::reserve), but only for `words`. The words before them can be read, but must not be stored
    /// to. A call can take system calls even if the space exists.
    ///
    /// # Errors
    /// The range ends beyond the last word, or the disk is full.
    pub fn reserve_only(&self, words: Range<usize>) -> Result<()> {
        self.mapping.allocate_range(bytes_of(words), STEP_BYTES)
    }

    /// Allocates disk space for `words` and faults them in, using huge pages if possible. Call this on a background
    /// thread, and only for words that will all be written soon.
    ///
    /// # Errors
    /// The disk is full.
    pub fn prefault(&self, words: Range<usize>) -> Result<()> {
        self.mapping.prefault(bytes_of(words))
    }

    /// Splits the huge page that holds this word, if there is one, so that a later store there dirties only a small
    /// page. This is a hint, and works only for a page that has been stored to and then synced.
    pub fn split_huge_page(&self, word: usize) {
        self.mapping.split_huge_page(word.saturating_mul(WORD_BYTES));
    }

    /// Syncs the range `words` to disk.
    ///
    /// # Errors
    /// The sync fails. The words may then be lost, even if a later sync succeeds.
    #[track_caller]
    pub fn sync(&self, words: Range<usize>) -> Result<()> {
        self.mapping.sync(bytes_of(words))
    }
}

fn bytes_of(words: Range<usize>) -> Range<usize> {
    words.start.saturating_mul(WORD_BYTES)..words.end.saturating_mul(WORD_BYTES)
}

#[cfg(test)]
mod tests;
