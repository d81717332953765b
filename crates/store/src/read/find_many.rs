//! Looks many keys up together.

use std::collections::VecDeque;
use std::sync::Arc;

use super::find::Find;
use crate::state::view::View;
use crate::{PhysicalOffset, Result, StoredMessage, Timestamp};

/// So many lookups wait for memory together.
const BATCH_KEYS: usize = 32;

/// Yields, for each key in order, the newest message of a topic that has it, or `None`. All keys see the store as
/// it was when the search was made.
///
/// It takes several keys from their iterator at a time. A key gives an error where its [`Find`] would start with one,
/// and the other keys are still answered.
#[derive(Debug)]
#[must_use = "a search does nothing until it is asked for a message"]
pub struct FindMany<I: Iterator> {
    view: Arc<View>,
    topic: Box<str>,
    keys: I,
    at: Timestamp,
    end: PhysicalOffset,
    /// The keys that have been taken, with their hashes.
    prefetched: VecDeque<(I::Item, u32)>,
}

impl<I: Iterator> FindMany<I> {
    pub(crate) fn new(view: Arc<View>, topic: &str, keys: I) -> Self {
        let end = view.catalog.visible.get();
        Self { view, topic: topic.into(), keys, at: Timestamp::MAX, end, prefetched: VecDeque::new() }
    }

    /// Leaves out messages stored after `time`.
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
