//! Looks messages up by key and time.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use indexfile::Lookup;
use smallvec::SmallVec;

use crate::state::view::View;
use crate::{Error, ErrorKind, PhysicalOffset, Result, StoredMessage, Timestamp};

/// Iterates over the messages of a topic that have a key, from the last appended to the first, and each once.
///
/// A message that may have the key and is damaged gives one error, and the search goes on.
#[derive(Debug)]
#[must_use = "a search does nothing until it is asked for a message"]
pub struct Find {
    view: Arc<View>,
    /// The topic and then the key. Most fit without an allocation.
    names: SmallVec<[u8; 64]>,
    topic_len: usize,
    hash: u32,
    since: Timestamp,
    at: Timestamp,
    lookup: Option<Lookup>,
    /// Whatever comes next lies before this.
    before: PhysicalOffset,
}

impl Find {
    #[inline]
    pub(crate) fn new(view: Arc<View>, topic: &str, key: &str) -> Self {
        Self::hashed(view, topic, key, unit_codec::key_hash(topic, key))
    }

    #[inline]
    pub(super) fn hashed(view: Arc<View>, topic: &str, key: &str, hash: u32) -> Self {
        let mut names = SmallVec::from_slice(topic.as_bytes());
        names.extend_from_slice(key.as_bytes());
        Self {
            names,
            topic_len: topic.len(),
            hash,
            since: Timestamp::MIN,
            at: Timestamp::MAX,
            lookup: None,
            before: view.log.end(),
            view,
        }
    }

    /// Leaves out messages stored after `time`.
    pub fn at(mut self, time: impl Into<Timestamp>) -> Self {
        self.at = time.into();
        self
    }

    /// Leaves out messages stored before `time`.
    pub fn since(mut self, time: impl Into<Timestamp>) -> Self {
        self.since = time.into();
        self
    }

    fn try_next(&mut self) -> Result<Option<StoredMessage>> {
        let view = &*self.view;
        let times = self.since..=self.at;
        let is_new = self.lookup.is_none();
        let lookup = self.lookup.get_or_insert_with(|| view.index.lookup(self.hash, times.clone()));
        if is_new && view.index_lags.load(Ordering::Acquire) {
            self.before = PhysicalOffset::ZERO;
            let cause = "the disk is too full to complete the index; make room, or open the store read-only";
            return Err(Error::in_file(ErrorKind::DiskFull, view.index.dir(), cause));
        }
        let (topic, key) = self.names.split_at(self.topic_len);
        let time_of = |offset| view.log.read(offset).ok().map(|unit| unit.store_timestamp());
        while let Some(offset) = lookup.next_ordered(view.catalog.ordered_from.get(), time_of) {
            let offset = offset?;
            if offset >= self.before {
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
                self.before = offset;
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}

impl Iterator for Find {
    type Item = Result<StoredMessage>;

    fn next(&mut self) -> Option<Self::Item> {
        self.try_next().transpose()
    }
}
