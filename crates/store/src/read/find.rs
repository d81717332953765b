//! Looks messages up by key and time.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use indexfile::{Candidate, Lookup};
use smallvec::SmallVec;

use crate::catalog::view::View;
use crate::{Error, ErrorKind, PhysicalOffset, Result, StoredMessage, Timestamp};

/// The number of keys that [`FindMany`] prefetches at once, so that their cache misses overlap.
const BATCH_KEYS: usize = 32;

/// [`OldestFirst`] splits a key's offsets into stages of this many, and holds only one stage in memory at a time.
const STAGE_LEN: usize = 4096;

/// Iterates over the messages of a topic that have a given key, from the last appended to the first. Each message is
/// yielded once. Set all options before requesting the first message.
///
/// A damaged message that may have the key yields one error, and the search continues.
#[derive(Debug)]
#[must_use = "a search does nothing until it is asked for a message"]
pub struct Find {
    view: Arc<View>,
    /// The bytes of the topic followed by those of the key. Most pairs fit without a heap allocation.
    names: SmallVec<[u8; 64]>,
    topic_len: usize,
    hash: u32,
    since: Timestamp,
    at: Timestamp,
    after: Option<PhysicalOffset>,
    durable_only: bool,
    /// `None` until the first message is requested.
    lookup: Option<NewestFirst>,
    oldest_first: Option<Box<OldestFirst>>,
    /// The range of the log that remains to be searched. It shrinks past each yielded message, and offsets outside it
    /// are skipped, so no message is yielded twice.
    rest: Range<PhysicalOffset>,
}

impl Find {
    #[inline]
    pub(crate) fn new(view: Arc<View>, topic: &str, key: &str) -> Self {
        let end = view.catalog.visible_end();
        Self::hashed(view, topic, key, unit_codec::key_hash(topic, key), end)
    }

    #[inline]
    pub(super) fn hashed(view: Arc<View>, topic: &str, key: &str, hash: u32, end: PhysicalOffset) -> Self {
        let mut names = SmallVec::from_slice(topic.as_bytes());
        names.extend_from_slice(key.as_bytes());
        Self {
            names,
            topic_len: topic.len(),
            hash,
            since: Timestamp::MIN,
            at: Timestamp::MAX,
            after: None,
            durable_only: false,
            lookup: None,
            oldest_first: None,
            rest: PhysicalOffset::ZERO..end,
            view,
        }
    }

    /// Returns true if the index alone shows that a search for a key with this hash would find nothing from `since` on.
    /// This is much cheaper than the search.
    #[inline]
    pub(crate) fn is_ruled_out(view: &View, hash: u32, since: Timestamp) -> bool {
        let mut lookup = view.index.lookup(hash, since..=Timestamp::MAX);
        !view.index_lags.load(Ordering::Acquire) && lookup.next_candidate(u64::MAX.into(), |_| None).is_none()
    }

    /// Excludes messages that were stored after `time`.
    pub fn at(mut self, time: impl Into<Timestamp>) -> Self {
        self.at = time.into();
        self
    }

    /// Excludes messages that were stored before `time`.
    pub fn since(mut self, time: impl Into<Timestamp>) -> Self {
        self.since = time.into();
        self
    }

    /// Yields the messages from the first appended to the last. The index is walked once before the first message is
    /// yielded, which takes about one byte of memory for every 20 messages.
    pub fn oldest_first(mut self) -> Self {
        self.oldest_first = Some(Box::default());
        self
    }

    /// Resumes a search after the message at `offset`. The search continues with older messages, or with newer ones if
    /// it runs [oldest first](Self::oldest_first).
    pub fn after(mut self, offset: PhysicalOffset) -> Self {
        self.after = Some(offset);
        self
    }

    /// Sets whether to exclude messages that would not yet survive a power cut. Off by default. A read-only store
    /// cannot tell how far the writer has synced, so it syncs the writer's log itself.
    pub fn durable_only(mut self, on: bool) -> Self {
        self.durable_only = on;
        self
    }

    /// Shrinks `rest`, the range of the log left to search, according to the options `durable_only` and `after`. Fails
    /// if a full disk has left the index incomplete.
    #[cold]
    fn narrow(&mut self) -> Result<()> {
        let view = &*self.view;
        // Leave `rest` empty until the end of this function, so that the search yields nothing after an error.
        let Range { mut start, mut end } = std::mem::take(&mut self.rest);
        if view.index_lags.load(Ordering::Acquire) {
            let cause = "the disk is too full to complete the index; make room, or open the store read-only";
            return Err(Error::in_file(ErrorKind::DiskFull, view.index.dir(), cause));
        }
        if self.durable_only {
            view.origin.iter().try_for_each(|_| view.log.sync_to(end))?;
            end = end.min(view.log.durable_end());
        }
        match self.after {
            Some(offset) if self.oldest_first.is_some() => start = offset.get().saturating_add(1).into(),
            Some(offset) => end = end.min(offset),
            None => {}
        }
        self.rest = start..end;
        Ok(())
    }

    fn try_next(&mut self) -> Result<Option<StoredMessage>> {
        let times = self.since..=self.at;
        if self.lookup.is_none() {
            self.lookup = Some(NewestFirst::new(&self.view, self.hash, times.clone()));
            if self.durable_only || self.after.is_some() || self.view.index_lags.load(Ordering::Acquire) {
                self.narrow()?;
            }
        }
        let Some(lookup) = &mut self.lookup else { return Ok(None) };
        let view = &*self.view;
        let (topic, key) = self.names.split_at(self.topic_len);
        loop {
            let next = match &mut self.oldest_first {
                Some(reversed) => reversed.next(lookup, view, &self.rest),
                None => lookup.next(view),
            };
            let Some(offset) = next.transpose()? else { return Ok(None) };
            if !self.rest.contains(&offset) {
                continue;
            }
            let message = match view.log.read(offset) {
                Err(error) if error.kind() == commitlog::ErrorKind::Expired => continue,
                other => other.or_else(|error| {
                    view.check_unchanged(str::from_utf8(topic).unwrap_or_default()).and(Err(error.into()))
                })?,
            };
            if message.has_topic(topic)
                && message.route().has_key(key)
                && times.contains(&message.store_timestamp())
                && !view.catalog.is_deleted(&message)
            {
                match self.oldest_first {
                    Some(_) => self.rest.start = (offset.get() + 1).into(),
                    None => self.rest.end = offset,
                }
                return Ok(Some(message));
            }
        }
    }
}

impl Iterator for Find {
    type Item = Result<StoredMessage>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.try_next().transpose();
        if let Some(lookup) = &mut self.lookup {
            lookup.pause();
        }
        next
    }
}

/// Yields, for each key in order, the newest message of a topic that has the key, or `None` if there is none. All
/// lookups see the store as it was when the search was created.
///
/// Keys are taken from their iterator in batches. If the first item of a key's [`Find`] would be an error, that error
/// is yielded for the key, and the remaining keys are still looked up.
#[derive(Debug)]
#[must_use = "a search does nothing until it is asked for a message"]
pub struct FindMany<I: Iterator> {
    view: Arc<View>,
    topic: Box<str>,
    keys: I,
    at: Timestamp,
    end: PhysicalOffset,
    /// The keys that have been taken from `keys` and not looked up yet, with their hashes.
    prefetched: VecDeque<(I::Item, u32)>,
}

impl<I: Iterator> FindMany<I> {
    pub(crate) fn new(view: Arc<View>, topic: &str, keys: I) -> Self {
        let end = view.catalog.visible_end();
        Self { view, topic: topic.into(), keys, at: Timestamp::MAX, end, prefetched: VecDeque::new() }
    }

    /// Excludes messages that were stored after `time`.
    pub fn at(mut self, time: impl Into<Timestamp>) -> Self {
        self.at = time.into();
        self
    }
}

impl<I: Iterator<Item: AsRef<str>>> Iterator for FindMany<I> {
    type Item = Result<Option<StoredMessage>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.prefetched.is_empty() {
            let hashed = |key: I::Item| {
                let hash = unit_codec::key_hash(&self.topic, key.as_ref());
                (key, hash)
            };
            self.prefetched.extend(self.keys.by_ref().take(BATCH_KEYS).map(hashed));
            let hashes = Vec::from_iter(self.prefetched.iter().map(|&(_, hash)| hash));
            self.view.log.prefetch(&self.view.index.prefetch(&hashes));
        }
        let (key, hash) = self.prefetched.pop_front()?;
        let mut find = Find::hashed(self.view.clone(), &self.topic, key.as_ref(), hash, self.end).at(self.at);
        Some(find.next().transpose())
    }
}

/// Yields the physical offsets of the units that may have a key with the hash `hash`, newest first. The offsets come
/// from the index, or from a scan of the log where an index file is damaged.
#[derive(Debug)]
pub(crate) struct NewestFirst {
    lookup: Lookup,
    hash: u32,
    /// The range of the log that must still be scanned for the key, because the index file that covers it is damaged.
    unindexed: Range<PhysicalOffset>,
}

impl NewestFirst {
    #[inline]
    pub(crate) fn new(view: &View, hash: u32, times: RangeInclusive<Timestamp>) -> Self {
        Self { lookup: view.index.lookup(hash, times), hash, unindexed: Range::default() }
    }

    fn fork(&self) -> Self {
        let mut fork = Self { lookup: self.lookup.fork(), hash: self.hash, unindexed: self.unindexed.clone() };
        fork.pause();
        fork
    }

    /// Drops this lookup's references to the index files, so that it does not keep a deleted file's disk space in use
    /// while it is idle. The next call to `next` takes them again.
    #[inline]
    pub(crate) fn pause(&mut self) {
        self.lookup.pause();
    }

    #[inline]
    pub(crate) fn next(&mut self, view: &View) -> Option<Result<PhysicalOffset>> {
        view.index.resume(&mut self.lookup);
        loop {
            if !self.unindexed.is_empty()
                && let Some(found) = self.next_unindexed(view).transpose()
            {
                return Some(found);
            }
            let time_of = |offset| view.log.read(offset).ok().map(|unit| unit.store_timestamp());
            match self.lookup.next_candidate(view.catalog.ordered_from(), time_of)? {
                Ok(Candidate::At(offset)) => return Some(Ok(offset)),
                Ok(Candidate::Unknown(range)) => {
                    let end = PhysicalOffset::new(range.end().get().saturating_add(1));
                    self.unindexed = *range.start()..end.min(view.catalog.visible_end());
                }
                Err(error) => return Some(Err(error.into())),
            }
        }
    }

    #[cold]
    fn next_unindexed(&mut self, view: &View) -> Result<Option<PhysicalOffset>> {
        let range = std::mem::take(&mut self.unindexed);
        let found = view.lost_keys.newest(&view.log, self.hash, range.clone())?;
        self.unindexed = range.start..found.unwrap_or(range.start);
        Ok(found)
    }
}

/// Reverses a [`NewestFirst`] lookup without holding all its offsets in memory.
///
/// A hash chain links only from newer to older entries. It is therefore walked once to split it into stages of
/// [`STAGE_LEN`] offsets, and each stage is walked again when its offsets are needed.
#[derive(Debug, Default)]
pub(crate) struct OldestFirst {
    /// One element for each batch of up to [`STAGE_LEN`] offsets that has not been loaded yet: the batch's newest
    /// offset, and a copy of the lookup that yields its other offsets. The oldest batch is last.
    stages: Vec<(PhysicalOffset, NewestFirst)>,
    /// The physical offsets that have been loaded from one element of `stages` and not yielded yet. The oldest is last.
    offsets: Vec<PhysicalOffset>,
    /// The number of offsets that the last element of `stages` stands for. Every other one stands for [`STAGE_LEN`].
    len: usize,
    /// True once the first walk over the key's index entries, which fills `stages`, has finished.
    is_cut: bool,
}

impl OldestFirst {
    pub(crate) fn next(
        &mut self,
        lookup: &mut NewestFirst,
        view: &View,
        wanted: &Range<PhysicalOffset>,
    ) -> Option<Result<PhysicalOffset>> {
        if !self.is_cut
            && let Err(error) = self.cut(lookup, view, wanted)
        {
            return Some(Err(error));
        }
        if self.offsets.is_empty() {
            let (first, mut lookup) = self.stages.pop()?;
            let len = std::mem::replace(&mut self.len, STAGE_LEN);
            self.offsets.push(first);
            while self.offsets.len() < len {
                match lookup.next(view) {
                    Some(Ok(offset)) => self.offsets.push(offset),
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
            }
        }
        self.offsets.pop().map(Ok)
    }

    /// Runs `lookup` from the key's newest offset back to the start of `wanted`. Every [`STAGE_LEN`] offsets, saves a
    /// copy of `lookup` in `stages`, so that those offsets can be listed again later. After an error, another call
    /// continues where this one stopped.
    fn cut(&mut self, lookup: &mut NewestFirst, view: &View, wanted: &Range<PhysicalOffset>) -> Result<()> {
        while let Some(offset) = lookup.next(view).transpose()? {
            // `lookup` yields decreasing offsets, so one before `wanted` normally ends the loop. A damaged index entry
            // can point anywhere, though, so trust the offset only if a unit can be read there.
            if offset < wanted.start && view.log.read(offset).is_ok() {
                break;
            }
            if self.stages.is_empty() || self.len == STAGE_LEN {
                self.stages.push((offset, lookup.fork()));
                self.len = 0;
            }
            self.len += 1;
        }
        self.is_cut = true;
        Ok(())
    }
}
