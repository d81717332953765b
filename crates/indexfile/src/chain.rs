//! Walks the hash chain for one key through one index file, from the newest entry to the oldest. A chain is the linked
//! list of all entries whose hashes fall into one slot of the file's hash table.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

use crate::file::IndexFile;
use crate::stored::MAX_READ;
use crate::{Entry, Geometry, PhysicalOffset, Result, StoredFile, Timestamp};

/// The number of entries per read from an unmapped file. A frequent key's entries are close together and share a read.
const CHAIN_BLOCK: u32 = 128;
/// The number of entries that a lookup visits in one hash chain before it assumes that the key is frequent. It then
/// tries a shortcut: a binary search past all entries that are newer than the requested time range.
const STEPS_BEFORE_SHORTCUT: u32 = 16;
/// Once a binary search has found where the entries become too new, a lookup needs the key's newest entry before that
/// point. It can keep following the key's hash chain, or scan all entries backwards from that point, and either may be
/// far faster. So it alternates between this many chain steps and `SCANNED_PER_TURN` scanned entries, which cost about
/// the same.
const STEPS_PER_TURN: u32 = 256;
const SCANNED_PER_TURN: u32 = 2048;
/// The size of a disk sector, the smallest amount of data that a torn write can lose.
const SECTOR_BYTES: u64 = 512;

/// Information about the store timestamps of the messages in the commit log, which lets a lookup binary-search the
/// index entries by time. `time_of` returns the exact store timestamp of the message at a log offset.
pub(crate) struct TimeOrder<F> {
    /// The log offset after which the messages are in time order: from this offset on, store timestamps never decrease.
    pub(crate) from: PhysicalOffset,
    pub(crate) time_of: F,
}

#[derive(Debug)]
pub(crate) struct ChainWalk {
    geometry: Geometry,
    hash: u32,
    slot: u32,
    times: RangeInclusive<Timestamp>,
    step: Step,
    steps: u32,
    /// An entry number, set once a binary search by time has succeeded. This entry and all later ones can be skipped:
    /// they are newer than the requested time range, or have been scanned without a match. The entries before it are
    /// scanned backwards for the hash, which may find the next match sooner than following the hash chain does.
    shortcut: Option<u32>,
    copied: Option<Box<CopiedEntries>>,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Start,
    /// The next entry to visit is the given one, which was added after the file was opened.
    Recent(u32),
    /// The next entry to visit is `number`, which is read from the file. If that entry turns out to be corrupt, the
    /// entries before `from` count as not searched. `from` is the entry whose `previous` field pointed at `number`, or
    /// `u32::MAX` if the hash slot pointed at it, or `number + 1` if the lookup got there without following a pointer.
    Stored {
        number: u32,
        from: u32,
    },
    /// The linked list of entries is corrupt before the given entry. The search of this file ends, unless
    /// `scan_past_break` is called to scan the older entries one by one.
    Broken(u32),
    /// All entries before the given one are scanned one by one, ignoring their `previous` fields.
    FullScan(u32),
    Done,
}

#[derive(Debug)]
struct CopiedEntries {
    file: StoredFile,
    first: u32,
    entries: Vec<Entry>,
}

impl ChainWalk {
    #[inline]
    pub(crate) fn new(geometry: Geometry, hash: u32, times: RangeInclusive<Timestamp>) -> Self {
        Self {
            geometry,
            hash,
            slot: geometry.slot_of(hash),
            times,
            step: Step::Done,
            steps: 0,
            shortcut: None,
            copied: None,
        }
    }

    pub(crate) fn fork(&self) -> Self {
        Self { times: self.times.clone(), copied: None, ..*self }
    }

    /// Returns true if `file` may contain an entry in the requested time range.
    #[inline]
    pub(crate) fn overlaps(&self, file: &IndexFile) -> bool {
        let span = file.final_state.get().and_then(|state| state.span.as_ref());
        span.is_none_or(|span| span.start() <= self.times.end() && span.end() >= self.times.start())
    }

    /// Resets the search, so that the next call to `next` starts at the key's newest entry in the file that it is
    /// given.
    #[inline]
    pub(crate) fn restart(&mut self) {
        self.step = Step::Start;
        self.steps = 0;
        self.shortcut = None;
        self.copied = None;
    }

    /// Prepares a lookup that was paused between two results to continue in `file`, the current handle of the index
    /// file that it was searching. If the file has become full and been synced in the meantime, the handle no longer
    /// has `recent`, its in-memory state for the entries added since the file was opened. A lookup that was about to
    /// visit such an entry then reads it from the file, like any older entry.
    #[inline]
    pub(crate) fn resume_in(&mut self, file: &IndexFile) {
        if let (Step::Recent(number), None) = (self.step, &file.recent) {
            self.step = Step::stored(number, number + 1);
        }
    }

    #[inline]
    pub(crate) fn is_broken(&self) -> bool {
        matches!(self.step, Step::Broken(_))
    }

    /// If the search stopped at a corrupt entry or pointer, makes it continue by scanning all older entries of the file
    /// one by one.
    pub(crate) fn scan_past_break(&mut self) {
        if let Step::Broken(before) = self.step {
            self.step = Step::FullScan(before);
        }
    }

    /// Returns the log offset of the next older entry that matches the hash and may match the time range. Returns
    /// `None` when the chain ends or is [broken](Self::is_broken).
    pub(crate) fn next(
        &mut self,
        file: &IndexFile,
        order: &mut TimeOrder<impl FnMut(PhysicalOffset) -> Option<Timestamp>>,
    ) -> Result<Option<PhysicalOffset>> {
        loop {
            let (number, entry) = match self.step {
                Step::Done | Step::Broken(_) => return Ok(None),
                Step::Start => {
                    self.step = self.start(file)?;
                    continue;
                }
                Step::Recent(number) => (number, self.recent(file, number)?),
                Step::Stored { number, from } => (number, self.stored(file, number, from)?),
                Step::FullScan(before) => {
                    let entry = if before > 1 { self.read(file, before - 1, MAX_READ)? } else { None };
                    self.step = if entry.is_some() { Step::FullScan(before - 1) } else { Step::Done };
                    (before.saturating_sub(1), entry)
                }
            };
            let Some(entry) = entry else { continue };
            self.steps = self.steps.wrapping_add(1);
            if self.steps == STEPS_BEFORE_SHORTCUT && *self.times.end() < Timestamp::MAX {
                self.shortcut = self.first_too_new(file, number, order)?;
            }
            match self.shortcut.filter(|&from| number >= from) {
                Some(from) if self.steps % STEPS_PER_TURN == STEPS_BEFORE_SHORTCUT => self.scan(file, from)?,
                Some(_) => {}
                None if entry.hash == self.hash && self.may_match(file, number, &entry) => {
                    return Ok(Some(entry.physical_offset));
                }
                None => {}
            }
        }
    }

    /// Binary-searches the entries up to `last`, regardless of their keys, for the first that is newer than the
    /// requested time range. Returns `None` if there is none, or the result cannot be confirmed.
    #[cold]
    fn first_too_new(
        &mut self,
        file: &IndexFile,
        last: u32,
        order: &mut TimeOrder<impl FnMut(PhysicalOffset) -> Option<Timestamp>>,
    ) -> Result<Option<u32>> {
        let end = *self.times.end();
        let mut is_too_new = |walk: &mut Self, number: u32, trusts_seconds: bool| -> Result<bool> {
            let entry = walk.entry(file, number, 1)?.filter(|entry| entry.physical_offset >= order.from);
            Ok(entry.is_some_and(|entry| match second_of(file, &entry).filter(|_| trusts_seconds) {
                Some(second) if !second.contains(&end) => *second.start() > end,
                _ => (order.time_of)(entry.physical_offset).is_some_and(|time| time > end),
            }))
        };
        if !is_too_new(self, last, true)? {
            return Ok(None);
        }
        let mut low = 1;
        let mut high = last;
        while low < high {
            let middle = low + (high - low) / 2;
            if is_too_new(self, middle, true)? { high = middle } else { low = middle + 1 }
        }
        // The search trusted the seconds that the entries store. Confirm its result with the time in the log record
        // itself, because one corrupt entry could otherwise make the lookup skip many valid ones.
        Ok(is_too_new(self, high, false)?.then_some(high))
    }

    /// Scans one batch of entries backwards from `from`, regardless of their slots, for the key's hash. If an entry has
    /// it, the lookup jumps to that entry and follows the `previous` fields from there.
    #[cold]
    fn scan(&mut self, file: &IndexFile, from: u32) -> Result<()> {
        let until = from.saturating_sub(SCANNED_PER_TURN).max(1);
        for number in (until..from).rev() {
            let entry = self.entry(file, number, SCANNED_PER_TURN)?;
            if entry.is_none_or(|entry| entry.is_zeroed(number)) {
                self.shortcut = None;
                self.step = Step::Broken(number);
                return Ok(());
            }
            if entry.is_some_and(|entry| entry.hash == self.hash) {
                self.shortcut = None;
                self.step =
                    if number < file.stored_count { Step::stored(number, number + 1) } else { Step::Recent(number) };
                return Ok(());
            }
        }
        self.shortcut = Some(until);
        if until == 1 {
            self.step = Step::Done;
        }
        Ok(())
    }

    fn entry(&mut self, file: &IndexFile, number: u32, block: u32) -> Result<Option<Entry>> {
        match file.recent.as_ref().filter(|_| number >= file.stored_count) {
            Some(recent) => Ok(Entry::load(recent.entries.as_slice(), self.geometry.entry_word(number))),
            None => self.read(file, number, block),
        }
    }

    fn start(&mut self, file: &IndexFile) -> Result<Step> {
        if file.recent_slot(self.slot) == 0 {
            let step = self.stored_head(file)?;
            // When an entry is added, its hash slot is updated in memory first, and a later sync copies the slot to the
            // file. If another thread did both while `stored_head` was reading the slot from the file, the value read
            // is unreliable. The in-memory slot is nonzero in that case, so check the in-memory slot again.
            if file.recent_slot(self.slot) == 0 {
                return Ok(step);
            }
        }
        Ok(Step::Recent(file.recent_slot(self.slot)))
    }

    fn stored_head(&mut self, file: &IndexFile) -> Result<Step> {
        let number = match file.mapped.as_ref().filter(|words| words.is_readable(self.geometry.entry_word(0))) {
            Some(_) => file.mapped_slot(self.slot),
            None if file.stored_count == 1 => 0,
            None => {
                let slot = self.slot;
                let Some(copied) = self.open(file)? else { return Ok(Step::Broken(file.stored_count)) };
                copied.file.slot(slot)?
            }
        };
        let is_lost = number == 0 && !file.has_all_slots(self.geometry)?;
        Ok(if is_lost { Step::Broken(file.stored_count) } else { Step::stored(number, u32::MAX) })
    }

    #[inline(always)]
    fn recent(&mut self, file: &IndexFile, number: u32) -> Result<Option<Entry>> {
        let words = file.recent.as_ref().map_or(&[][..], |recent| recent.entries.as_slice());
        let entry = Entry::load(words, self.geometry.entry_word(number));
        if let Some(entry) = entry.filter(|entry| entry.previous == 0 || entry.hash == 0)
            && number < file.synced_count.load(Relaxed)
            && (!self.is_in_chain(&entry) || entry.is_zeroed(number) || self.is_partly_zeroed(file, number, &entry)?)
        {
            self.step = Step::Broken(number + 1);
            return Ok(None);
        }
        self.step = match entry.map_or(0, |entry| entry.previous) {
            previous if (file.stored_count..number).contains(&previous) => Step::Recent(previous),
            // A read-only index keeps new entries in memory, and the oldest in-memory entry of a hash chain does not
            // point to the chain's entries in the file. So read the hash slot from the file, which points at the
            // chain's newest entry there.
            _ if file.mapped.is_none() => self.stored_head(file)?,
            previous if previous < file.stored_count => Step::stored(previous, number),
            _ => Step::Broken(file.stored_count),
        };
        Ok(entry)
    }

    #[inline(always)]
    fn stored(&mut self, file: &IndexFile, number: u32, from: u32) -> Result<Option<Entry>> {
        let entry = self.read(file, number, CHAIN_BLOCK)?;
        let entry = match entry.filter(|it| self.is_in_chain(it) && it.is_valid_link(self.geometry, self.slot, number))
        {
            Some(entry) if entry.previous != 0 && entry.hash != 0 => entry,
            Some(entry) if !self.is_partly_zeroed(file, number, &entry)? => entry,
            _ => {
                self.step = Step::Broken(from.min(file.stored_count));
                return Ok(None);
            }
        };
        self.step = match entry.previous {
            // `previous` is 0, which normally ends the list. But this is the file's last entry, and that field lies in
            // a different disk sector than the entry's start. A torn write may have zeroed that sector, and there is no
            // later entry whose zeros would reveal it. So scan all older entries.
            0 if number + 1 == file.stored_count && self.ends_in_next_sector(number) => Step::FullScan(number),
            previous => Step::stored(previous, number),
        };
        // Skip entries that another process has added since this process opened the file.
        Ok(Some(entry).filter(|_| number < file.stored_count))
    }

    /// Returns true if a zeroed disk sector has wiped the last field of `entry` (`previous`) or its first (`hash`).
    /// Entries straddle sectors, so one at the edge of a zeroed region is only partly zeroed, and 0 is a valid value
    /// for both fields. The damage shows in the adjacent entry on that side, which is then all zeros.
    #[inline(always)]
    fn is_partly_zeroed(&mut self, file: &IndexFile, number: u32, entry: &Entry) -> Result<bool> {
        let has_next = number.saturating_add(1) < file.synced_count.load(Relaxed);
        let mut is_zeroed = |neighbour: u32| -> Result<bool> {
            Ok(self.read(file, neighbour, CHAIN_BLOCK)?.is_some_and(|it| it.is_zeroed(neighbour)))
        };
        Ok((entry.previous == 0 && has_next && is_zeroed(number + 1)?) || (entry.hash == 0 && is_zeroed(number - 1)?))
    }

    fn ends_in_next_sector(&self, number: u32) -> bool {
        let [start, end] = [number, number + 1].map(|it| self.geometry.entry_position(it));
        start / SECTOR_BYTES != (end - 1) / SECTOR_BYTES
    }

    fn is_in_chain(&self, entry: &Entry) -> bool {
        let is_lost = entry.hash == 0 && entry.physical_offset == PhysicalOffset::ZERO && self.hash != 0;
        self.geometry.slot_of(entry.hash) == self.slot && !is_lost
    }

    /// Returns true if the entry's time may be in the requested range. An entry stores only whole seconds since the
    /// file's first entry, and 0 also represents any earlier time, so the test must be conservative.
    fn may_match(&self, file: &IndexFile, number: u32, entry: &Entry) -> bool {
        let Some(second) = second_of(file, entry) else { return true };
        let is_too_new = entry.seconds > 0 && number > 1 && second.start() > self.times.end();
        let is_too_old = entry.seconds < i32::MAX as u32 && second.end() < self.times.start();
        !is_too_new && !is_too_old
    }

    #[inline(always)]
    fn read(&mut self, file: &IndexFile, number: u32, block: u32) -> Result<Option<Entry>> {
        match &file.mapped {
            Some(words) => Ok(Entry::load(words.as_slice(), self.geometry.entry_word(number))),
            None => self.copy(file, number, block),
        }
    }

    fn copy(&mut self, file: &IndexFile, number: u32, block: u32) -> Result<Option<Entry>> {
        let Some(copied) = self.open(file)? else { return Ok(None) };
        if number.wrapping_sub(copied.first) as usize >= copied.entries.len() {
            // Also read the entry after `number`. If an entry's `previous` field is 0, `is_partly_zeroed` checks the
            // next entry to tell the real end of a list from a zeroed disk sector.
            let first = number.saturating_sub(block - 1);
            copied.entries = copied.file.entries(first..number.saturating_add(2))?;
            copied.first = first;
        }
        Ok(copied.entries.get((number - copied.first) as usize).copied())
    }

    /// Opens the index file so that entries can be read into a buffer instead of through a memory mapping, unless it is
    /// already open. Returns `None` if another process has deleted the file, because the file expired or the index is
    /// being rebuilt.
    fn open(&mut self, file: &IndexFile) -> Result<Option<&mut CopiedEntries>> {
        if self.copied.is_none() {
            let opened = StoredFile::open(&file.path, self.geometry)?;
            self.copied = opened.map(|file| Box::new(CopiedEntries { file, first: 0, entries: Vec::new() }));
        }
        Ok(self.copied.as_deref_mut())
    }
}

/// Returns the one-second range of times that `entry` stands for, or `None` if the file has no begin time yet.
#[inline]
fn second_of(file: &IndexFile, entry: &Entry) -> Option<RangeInclusive<Timestamp>> {
    let earliest = file.begin_time.get()?.as_millis().saturating_add(i64::from(entry.seconds) * 1000);
    Some(Timestamp::from_millis(earliest)..=Timestamp::from_millis(earliest.saturating_add(999)))
}

impl Step {
    fn stored(number: u32, from: u32) -> Self {
        if number == 0 { Self::Done } else { Self::Stored { number, from } }
    }
}
