//! Looks up a hash across all index files, newest first, and prefetches the data for a batch of lookups.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::chain::{ChainWalk, TimeOrder};
use crate::file::{FileList, IndexFile};
use crate::filter::{FilterAnswer, Probe};
use crate::format::ENTRY_WORDS;
use crate::{Entry, Geometry, PhysicalOffset, Result, Timestamp};

/// The number of newest files in which the key's hash slot and Bloom filter block are prefetched when a lookup starts.
const LIKELY_FILES: usize = 2;
/// The number of older files whose Bloom filter blocks are prefetched together as a lookup moves on to them.
const FILTERS_AHEAD: usize = 32;

/// One result of [`Lookup::next_candidate`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::exhaustive_enums, reason = "a caller that ignored a variant would miss records")]
pub enum Candidate {
    /// The record at this position may have the key.
    At(PhysicalOffset),
    /// An index file has lost slots or entries, so any record in this range may have the key. The lookup continues with
    /// the next file. For the file that is being filled, the range ends at `u64::MAX`.
    Unknown(RangeInclusive<PhysicalOffset>),
}

/// Iterates over the log offsets of the records that may have a key, newest first. After an error, the iterator
/// continues with the next file.
///
/// In a corrupt file the iterator scans every entry, so it misses only keys whose own entries are lost. Use
/// [`next_candidate`](Self::next_candidate) to learn which ranges of the log may contain those.
#[derive(Debug)]
pub struct Lookup {
    /// The files to search, or `None` after `pause` has released them and until the lookup is resumed.
    files: Option<FileList>,
    /// The name of the file that was being searched when the lookup was paused, or `None` if it had not started.
    paused_in: Option<u64>,
    /// The position in `files` of the file being searched. The older files before it have not been searched yet.
    current: usize,
    is_walking: bool,
    /// True if the search of the current file has found no match so far, and the file is eligible for a Bloom filter
    /// but has none that could answer for the key. A filter might have avoided this search, so each file counts such
    /// searches, and the counts decide which file gets a filter.
    is_wasted_walk: bool,
    /// The position in `files` from which on the key's block of each file's Bloom filter has been prefetched.
    prefetched: usize,
    probe: Probe,
    walk: ChainWalk,
    last: Option<PhysicalOffset>,
}

impl Lookup {
    #[inline]
    pub(crate) fn new(files: FileList, geometry: Geometry, hash: u32, times: RangeInclusive<Timestamp>) -> Self {
        let probe = Probe::new(hash, geometry);
        let prefetched = files.len().saturating_sub(LIKELY_FILES);
        for file in &files[prefetched..] {
            file.prefetch_slot(geometry.slot_of(hash));
            if let Some(filter) = &file.filter {
                filter.prefetch(&probe);
            }
        }
        Self {
            current: files.len(),
            is_walking: false,
            is_wasted_walk: false,
            prefetched,
            files: Some(files),
            paused_in: None,
            probe,
            walk: ChainWalk::new(geometry, hash, times),
            last: None,
        }
    }

    /// Returns an independent lookup that continues from this lookup's current position.
    pub fn fork(&self) -> Self {
        Self { files: self.files.clone(), walk: self.walk.fork(), is_wasted_walk: false, ..*self }
    }

    /// Releases the index's files, so that an idle lookup does not keep a deleted file's disk space in use. The lookup
    /// yields nothing until it is [resumed](crate::Index::resume).
    #[inline]
    pub fn pause(&mut self) {
        if let Some(files) = self.files.take() {
            self.paused_in = files.get(self.current).map(|file| file.name);
        }
    }

    #[inline]
    pub(crate) fn is_paused(&self) -> bool {
        self.files.is_none()
    }

    pub(crate) fn resume(&mut self, files: FileList) {
        // Files are removed oldest first, so the current file's position in the list can only have decreased.
        let found = files.iter().take(self.current + 1).rposition(|file| Some(file.name) == self.paused_in);
        match found {
            Some(position) => {
                self.current = position;
                self.walk.resume_in(&files[position]);
            }
            None => {
                self.current = if self.paused_in.is_some() { 0 } else { files.len() };
                self.is_walking = false;
            }
        }
        self.prefetched = self.prefetched.min(self.current);
        self.files = Some(files);
    }

    /// Returns the next offset like [`next`](Iterator::next). The caller guarantees that the times of the log's records
    /// never decrease from the log offset `ordered_from` on. If a key has many entries that are newer than the time
    /// range being looked up, they are then skipped by binary search instead of one by one.
    ///
    /// `time_of` must return the exact time of the record at an offset, whatever its key, or `None` if that is unknown.
    pub fn next_ordered(
        &mut self,
        ordered_from: PhysicalOffset,
        mut time_of: impl FnMut(PhysicalOffset) -> Option<Timestamp>,
    ) -> Option<Result<PhysicalOffset>> {
        loop {
            match self.next_candidate(ordered_from, &mut time_of)? {
                Ok(Candidate::At(offset)) => return Some(Ok(offset)),
                Ok(Candidate::Unknown(_)) => {
                    self.is_walking = true;
                    self.walk.scan_past_break();
                }
                Err(error) => return Some(Err(error)),
            }
        }
    }

    /// Returns the next candidate like [`next_ordered`](Self::next_ordered), but reports a corrupt file as a range of
    /// the log for the caller to search, instead of scanning the file's entries.
    #[inline]
    pub fn next_candidate(
        &mut self,
        ordered_from: PhysicalOffset,
        time_of: impl FnMut(PhysicalOffset) -> Option<Timestamp>,
    ) -> Option<Result<Candidate>> {
        let mut order = TimeOrder { from: ordered_from, time_of };
        loop {
            if !self.is_walking {
                self.begin_next_file()?;
            }
            let file = &self.files.as_deref()?[self.current];
            match self.walk.next(file, &mut order) {
                Ok(Some(offset)) => {
                    self.is_wasted_walk = false;
                    // Skip duplicates: a record can have the same key twice, and RocketMQ's recovery can index a record
                    // twice.
                    if self.last.replace(offset) != Some(offset) {
                        return Some(Ok(Candidate::At(offset)));
                    }
                }
                Ok(None) => {
                    self.is_walking = false;
                    if self.walk.is_broken() {
                        file.note_damage();
                        let (first, last) = file.records().into_inner();
                        // Report the file's range of the log for the caller to search. Results come newest first, so
                        // end the range before the last returned offset: the records from there on have been covered
                        // already.
                        match self.last.map(|newer| newer.get().checked_sub(1)) {
                            None => return Some(Ok(Candidate::Unknown(first..=last))),
                            Some(Some(older)) => return Some(Ok(Candidate::Unknown(first..=last.min(older.into())))),
                            Some(None) => {}
                        }
                    } else if self.is_wasted_walk {
                        file.wasted_walks.fetch_add(1, Ordering::Relaxed);
                    }
                }
                Err(error) => {
                    self.is_walking = false;
                    return Some(Err(error));
                }
            }
        }
    }

    /// Starts searching the next older file whose time range and Bloom filter do not rule the key out. Returns `None`
    /// if no such file is left.
    #[inline]
    fn begin_next_file(&mut self) -> Option<()> {
        let files = self.files.as_deref()?;
        loop {
            self.current = self.current.checked_sub(1)?;
            if self.current < self.prefetched {
                self.prefetched = self.prefetched.saturating_sub(FILTERS_AHEAD);
                let filters =
                    files[self.prefetched..=self.current].iter().rev().filter_map(|file| file.filter.as_ref());
                filters.for_each(|filter| filter.prefetch(&self.probe));
            }
            let file = &files[self.current];
            if !self.walk.overlaps(file) {
                continue;
            }
            let answer = file.query_filter(&self.probe);
            if answer != FilterAnswer::Absent {
                self.is_walking = true;
                self.is_wasted_walk = answer == FilterAnswer::Unknown && file.can_have_filter();
                self.walk.restart();
                return Some(());
            }
        }
    }
}

impl Iterator for Lookup {
    type Item = Result<PhysicalOffset>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_ordered(PhysicalOffset::new(u64::MAX), |_| None)
    }
}

/// The most entries that are prefetched from one hash slot's list of entries. A longer list belongs to a frequent key,
/// and the rest of it is read only by the lookup itself.
const MAX_PREFETCHED_STEPS: usize = 16;

struct PendingLookup {
    hash: u32,
    slot: u32,
    probe: Probe,
    /// The number of the entry that has been prefetched and is read next, or 0 if the chain has ended.
    next: u32,
    is_found: bool,
}

/// Follows the linked lists of entries for all `hashes` in lockstep to warm the CPU cache, and returns the first
/// matching log offset of each, where one is found. Each pass prefetches one cache line per hash before the next pass
/// reads any of them, so that the misses overlap. No lookup result depends on this function.
pub(crate) fn prefetch_chains(files: &[Arc<IndexFile>], geometry: Geometry, hashes: &[u32]) -> Vec<PhysicalOffset> {
    let mut found = Vec::with_capacity(hashes.len());
    let wanted = |&hash| PendingLookup {
        hash,
        slot: geometry.slot_of(hash),
        probe: Probe::new(hash, geometry),
        next: 0,
        is_found: false,
    };
    let mut all: Vec<_> = hashes.iter().map(wanted).collect();
    for file in files.iter().rev() {
        let readable = file.mapped.as_ref().filter(|words| words.is_readable(geometry.entry_word(0)));
        let Some(words) = readable.filter(|_| !all.is_empty()).map(|words| words.as_slice()) else {
            break;
        };
        let fetch = |number: u32| {
            let entry = words.get(geometry.entry_word(number)..).and_then(|rest| rest.get(..ENTRY_WORDS));
            segment::prefetch(entry.unwrap_or_default());
            number
        };
        if let Some(filter) = &file.filter {
            all.iter().for_each(|key| filter.prefetch(&key.probe));
        }
        let mut walking: Vec<_> =
            all.iter_mut().filter(|key| file.query_filter(&key.probe) != FilterAnswer::Absent).collect();
        walking.iter().for_each(|key| file.prefetch_slot(key.slot));
        for key in &mut walking {
            let recent = file.recent_slot(key.slot);
            key.next = fetch(if recent == 0 { file.mapped_slot(key.slot) } else { recent });
        }
        for _ in 0..MAX_PREFETCHED_STEPS {
            walking.retain_mut(|key| {
                let Some(entry) = Entry::load(words, geometry.entry_word(key.next)).filter(|_| key.next > 0) else {
                    return false;
                };
                key.is_found = entry.hash == key.hash;
                if key.is_found {
                    found.push(entry.physical_offset)
                } else {
                    key.next = fetch(entry.previous)
                }
                !key.is_found
            });
        }
        all.retain(|key| !key.is_found);
    }
    found
}
