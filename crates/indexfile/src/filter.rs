//! A Bloom filter for a full index file. It rules out a hash with one cache miss, where searching the file takes
//! several.
//!
//! The filter consists of blocks of eight 32-bit words: seven hold the filter's bits, and the last is their checksum. A
//! block with a wrong checksum rules nothing out. Corruption of the filter's file therefore cannot hide a key, and the
//! file is never synced.
//!
//! The filters' directory also holds *damage notes*: empty files that name the index files found to be corrupt.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use segment::{DataFile, Words, fs};

use crate::format::{WORD_BYTES, format_name, parse_name};
use crate::stored::MAX_READ;
use crate::{Entry, FileState, Geometry, Result, StoredFile};

const BIT_WORDS: usize = 7;
const BLOCK_WORDS: usize = BIT_WORDS + 1;
/// The number of keys per 32-byte block. At two bytes per key, the false positive rate is about 1 in 300.
const KEYS_PER_BLOCK: u32 = 16;
/// The number of keys whose blocks are prefetched together while a filter is built.
const BUILD_BATCH: usize = 64;

type Block = [AtomicU32; BLOCK_WORDS];

#[derive(Debug)]
pub(crate) struct Filter {
    words: Words,
    /// A hash of the index file's name and header. It seeds the checksum of each block, so that a filter that was built
    /// for other contents fails its checksums and is ignored.
    seed: u32,
    /// The position in the file of block 0, after which the blocks wrap around. A key has the same block number in all
    /// filters. At equal positions, those blocks would compete for one set of the CPU cache and evict one another.
    rotation: usize,
}

/// The block number and bit masks for one key hash, which are the same in every filter of an index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Probe {
    block: u32,
    bits: [u32; BIT_WORDS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FilterAnswer {
    Absent,
    MayBePresent,
    /// The file has no filter, or the probed block of the filter is corrupt.
    Unknown,
}

impl Probe {
    #[inline]
    pub(crate) fn new(hash: u32, geometry: Geometry) -> Self {
        let mixed = mix(hash.into());
        let block = ((mix(mixed) >> 32) * u64::from(block_count(geometry))) >> 32;
        Self { block: block as u32, bits: std::array::from_fn(|word| 1 << ((mixed >> (5 * word)) & 31)) }
    }
}

impl Filter {
    /// Maps the filter at `path` for the index file `state`. Returns `None` if the filter is missing or has the wrong
    /// size.
    pub(crate) fn open(path: &Path, state: &FileState, geometry: Geometry) -> Result<Option<Self>> {
        if fs::metadata(path)?.is_none_or(|file| file.len() != geometry.filter_bytes()) {
            return Ok(None);
        }
        Ok(Some(Self::new(Words::map(&DataFile::open_writable(path)?)?, state)))
    }

    /// Builds the filter for the index file `source` and writes it to `path`. Returns false and writes nothing if the
    /// index file has lost entries, because the filter would then wrongly report their keys as absent.
    pub(crate) fn build(path: &Path, staging: &Path, state: &FileState, source: &StoredFile) -> Result<bool> {
        let staged = DataFile::stage(staging, source.geometry.filter_bytes())?;
        let staged_path = staged.path().to_owned();
        let fill_and_place = || {
            let filter = Self::new(Words::map_to_fill(&staged)?, state);
            filter.words.prefault(0..filter.words.as_slice().len())?;
            if !filter.fill(source, state.header.index_count)? {
                return Ok(fs::remove_file(&staged_path).map(|()| false)?);
            }
            filter.words.write_back(0..filter.words.as_slice().len())?;
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            // Delete any old filter first: across file systems `rename` would overwrite it in place, though it may be
            // mapped.
            fs::remove_file(path)?;
            Ok(staged.rename(path).map(|_| true)?)
        };
        fill_and_place().inspect_err(|_| drop(fs::remove_file(&staged_path)))
    }

    fn new(words: Words, state: &FileState) -> Self {
        let seed = state.header.to_bytes().iter().fold(state.name, |seed, &byte| mix(seed ^ u64::from(byte)));
        let rotation = (seed >> 32) as usize % (words.as_slice().len() / BLOCK_WORDS).max(1);
        Self { words, seed: seed as u32, rotation }
    }

    fn fill(&self, source: &StoredFile, count: u32) -> Result<bool> {
        for first in (1..count).step_by(MAX_READ as usize) {
            let entries = source.entries(first..count)?;
            if (first..).zip(&entries).any(|(number, entry)| entry.is_zeroed(number)) {
                return Ok(false);
            }
            self.add(&entries, source.geometry);
        }
        for (number, block) in
            (0..block_count(source.geometry)).filter_map(|number| Some((number, self.block(number)?)))
        {
            block[BIT_WORDS].store(self.check_word(number, &bits_of(block)), Relaxed);
        }
        Ok(true)
    }

    fn add(&self, entries: &[Entry], geometry: Geometry) {
        let mut probes = Vec::with_capacity(BUILD_BATCH);
        for batch in entries.chunks(BUILD_BATCH) {
            probes.extend(
                batch.iter().map(|entry| Probe::new(entry.hash, geometry)).inspect(|probe| self.prefetch(probe)),
            );
            for probe in probes.drain(..) {
                for (word, bit) in self.block(probe.block).into_iter().flatten().zip(probe.bits) {
                    word.store(word.load(Relaxed) | bit, Relaxed);
                }
            }
        }
    }

    #[inline]
    pub(crate) fn prefetch(&self, probe: &Probe) {
        if let Some(block) = self.block(probe.block) {
            segment::prefetch(&block[..1]);
        }
    }

    #[inline]
    pub(crate) fn query(&self, probe: &Probe) -> FilterAnswer {
        let Some(block) = self.block(probe.block) else { return FilterAnswer::Unknown };
        let bits = bits_of(block);
        if block[BIT_WORDS].load(Relaxed) != self.check_word(probe.block, &bits) {
            return FilterAnswer::Unknown;
        }
        let missing = bits.iter().zip(probe.bits).fold(0, |missing, (word, bit)| missing | (bit & !word));
        if missing == 0 { FilterAnswer::MayBePresent } else { FilterAnswer::Absent }
    }

    #[inline]
    fn block(&self, number: u32) -> Option<&Block> {
        let (blocks, position) = (self.words.as_slice().as_chunks().0, number as usize + self.rotation);
        blocks.get(position.checked_sub(blocks.len()).unwrap_or(position))
    }

    /// Returns the checksum of block `number`. The nonzero initial value depends on the block number, so that a zeroed
    /// or misplaced block fails the check.
    #[inline]
    fn check_word(&self, number: u32, bits: &[u32; BIT_WORDS]) -> u32 {
        let constant = (self.seed ^ number.wrapping_mul(0x9E37_79B9)).max(1);
        bits.iter().fold(constant, |sum, word| sum.rotate_left(5).wrapping_add(*word))
    }
}

#[inline]
fn bits_of(block: &Block) -> [u32; BIT_WORDS] {
    std::array::from_fn(|word| block[word].load(Relaxed))
}

#[inline]
fn block_count(geometry: Geometry) -> u32 {
    geometry.entries().div_ceil(KEYS_PER_BLOCK)
}

impl Geometry {
    /// Returns the size in bytes of the [filter](crate::Options::filter_dir) for one full index file.
    pub fn filter_bytes(self) -> u64 {
        u64::from(block_count(self)) * (BLOCK_WORDS * WORD_BYTES) as u64
    }
}

/// Scrambles the bits of `value`. Similar keys have similar Java hashes, which would otherwise cluster in the filter.
#[inline]
fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x243F_6A88_85A3_08D3) * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as u64 ^ product as u64
}

/// The suffix of a damage note: an empty file in the filter directory, named after an index file in which a lookup
/// found corruption. Opening cannot afford to check every file, so it checks those with notes. A note only triggers a
/// check, so a lost or stale note never changes a lookup's result.
const DAMAGE_NOTE_SUFFIX: &str = ".damaged";

/// Records that the index file `file` is corrupt by creating an empty file in `dir` that is named after it, so that the
/// index file is checked in full when the index is next opened. Errors are ignored, because every sync of the index
/// calls this function again.
pub(crate) fn write_damage_note(dir: &Path, file: u64) {
    let path = dir.join(format_name(file) + DAMAGE_NOTE_SUFFIX);
    if fs::exists(&path).is_ok_and(|exists| !exists) {
        let _ = fs::create_dir_all(dir).and_then(|()| DataFile::create(&path));
    }
}

/// Returns the damage notes in `dir`: the empty files that mark index files as corrupt. Each is returned as the name of
/// its index file and the path of the note.
pub(crate) fn list_damage_notes(dir: Option<&Path>) -> Vec<(u64, PathBuf)> {
    let entries = dir.and_then(|dir| fs::list(dir).ok()).unwrap_or_default();
    let named = |entry: fs::DirEntry| Some((parse_name(entry.name()?.strip_suffix(DAMAGE_NOTE_SUFFIX)?)?, entry.path));
    entries.into_iter().filter_map(named).collect()
}

pub(crate) fn remove_damage_notes(dir: Option<&Path>) -> Result<()> {
    Ok(list_damage_notes(dir).iter().try_for_each(|(_, path)| fs::remove_file(path))?)
}
