//! The values from which a unit's queue and index entries are derived, and the Java string hash that they use.

use crate::layout::{TRANSACTION_MASK, TRANSACTION_PREPARED, TRANSACTION_ROLLBACK};
use crate::properties::{self, DELAY, KEYS, TAGS, UNIQ_KEY};
use crate::{Message, Timestamp, crc};

/// The topic in which a broker keeps delayed messages.
const SCHEDULE_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
/// A broker's default delays for levels 1 to 18.
const DELAY_SECONDS: [i64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];

/// Returns a broker's default delay in milliseconds for a delay level. The level is clamped to the range 1 to 18.
pub fn default_delay_millis(level: u32) -> i64 {
    DELAY_SECONDS[(level as usize).clamp(1, DELAY_SECONDS.len()) - 1] * 1000
}

/// The fields of a message from which its consume queue entry and its index entries are derived.
///
/// These fields are the same whether they are taken from a message before it is written, or from its unit after that
/// has been read back from the log.
#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    topic: &'a str,
    queue_id: u32,
    transaction: i32,
    delay_level: i32,
    /// The tag, or an empty slice if there is none. An empty tag and a missing tag have the same tag code.
    tag: &'a [u8],
    keys: Keys<'a>,
}

impl<'a> Route<'a> {
    #[inline]
    fn new(topic: &'a str, queue_id: u32, sys_flag: i32) -> Self {
        let transaction = sys_flag & TRANSACTION_MASK;
        Self { topic, queue_id, transaction, delay_level: 0, tag: &[], keys: Keys::default() }
    }

    #[inline(always)]
    pub(crate) fn of_message(message: &'a Message<'a>) -> Self {
        let mut route = Self::new(message.topic, message.queue_id, message.sys_flag);
        route.tag = message.tag.as_bytes();
        route.keys.listed = &message.keys;
        for (name, value) in message.properties.iter() {
            route.apply_property(name.as_bytes(), value.as_bytes());
        }
        if message.raw_properties.is_empty() {
            route
        } else {
            route.with_block(crc::without_trailer(message.raw_properties))
        }
    }

    #[inline]
    pub(crate) fn of_unit(topic: &'a str, queue_id: u32, sys_flag: i32, block: &'a [u8]) -> Self {
        Self::new(topic, queue_id, sys_flag).with_block(block)
    }

    #[inline]
    fn with_block(mut self, block: &'a [u8]) -> Self {
        for (name, value) in properties::pairs(block) {
            self.apply_property(name, value);
        }
        self
    }

    #[inline(always)]
    fn apply_property(&mut self, name: &[u8], value: &'a [u8]) {
        if name == KEYS.as_bytes() {
            self.keys.spaced = value;
        } else if name == TAGS.as_bytes() {
            self.tag = value;
        } else if name == UNIQ_KEY.as_bytes() {
            self.keys.unique = value;
        } else if name == DELAY.as_bytes() && self.topic == SCHEDULE_TOPIC {
            let level = str::from_utf8(value).ok().and_then(|level| level.parse().ok());
            self.delay_level = level.unwrap_or(0);
        }
    }

    /// Returns true if a broker is holding the message back for delayed delivery. Its [tag code](Self::tag_code) is
    /// then its delivery time instead of the hash of its tag.
    #[inline]
    pub fn is_delayed(&self) -> bool {
        self.delay_level > 0
    }

    /// Returns the topic.
    #[inline]
    pub fn topic(&self) -> &'a str {
        self.topic
    }

    /// Returns the queue id.
    #[inline]
    pub fn queue_id(&self) -> u32 {
        self.queue_id
    }

    /// Returns true if the unit gets a consume queue entry. A transactional message that is not yet committed
    /// (prepared) or was rolled back gets none, so consumers never see it.
    #[inline]
    pub fn is_queued(&self) -> bool {
        !matches!(self.transaction, TRANSACTION_PREPARED | TRANSACTION_ROLLBACK)
    }

    /// Returns the tag code for the queue entry: the tag's hash, or 0 without a tag. For a delayed message in
    /// `SCHEDULE_TOPIC_XXXX`, the code is the delivery time according to a broker's default delay levels.
    #[inline]
    pub fn tag_code(&self, store_timestamp: Timestamp) -> i64 {
        if self.delay_level > 0 {
            return store_timestamp.as_millis().wrapping_add(default_delay_millis(self.delay_level.cast_unsigned()));
        }
        JavaHash::EMPTY.append(self.tag).0.into()
    }

    /// Returns one hash per index entry, in RocketMQ's order: `UNIQ_KEY` first, then the keys including duplicates. A
    /// rolled-back transaction unit has no index entries.
    #[inline]
    pub fn key_hashes(&self) -> impl Iterator<Item = u32> + use<'a> {
        let topic = JavaHash::of_topic(self.topic);
        self.indexed_keys().map(move |key| topic.key_hash(key))
    }

    /// Returns the number of hashes that [`key_hashes`](Self::key_hashes) yields.
    #[inline]
    pub fn key_count(&self) -> usize {
        self.indexed_keys().count()
    }

    /// Returns whether the unit is indexed under `key`.
    #[inline]
    pub fn has_key(&self, key: impl AsRef<[u8]>) -> bool {
        let key = key.as_ref();
        self.indexed_keys().any(|own| properties::reads_as(own, key))
    }

    #[inline]
    fn indexed_keys(&self) -> Keys<'a> {
        if self.transaction == TRANSACTION_ROLLBACK { Keys::default() } else { self.keys }
    }
}

/// Iterates over a message's indexed keys: the `UNIQ_KEY` property (`unique`), the keys added with `Message::key`
/// (`listed`), and then the space-separated `KEYS` property (`spaced`).
#[derive(Clone, Copy, Debug, Default)]
struct Keys<'a> {
    unique: &'a [u8],
    listed: &'a [&'a str],
    spaced: &'a [u8],
}

impl<'a> Iterator for Keys<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        if !self.unique.is_empty() {
            return Some(std::mem::take(&mut self.unique));
        }
        if let Some(key) = self.listed.split_off_first() {
            return Some(key.as_bytes());
        }
        properties::take_key(&mut self.spaced)
    }

    /// Visits each of the three key sources in its own loop, which is faster than calling `next` repeatedly.
    #[inline(always)]
    fn fold<B, F: FnMut(B, &'a [u8]) -> B>(mut self, mut folded: B, mut visit: F) -> B {
        if !self.unique.is_empty() {
            folded = visit(folded, self.unique);
        }
        for key in self.listed {
            folded = visit(folded, key.as_bytes());
        }
        while !self.spaced.is_empty()
            && let Some(key) = properties::take_key(&mut self.spaced)
        {
            folded = visit(folded, key);
        }
        folded
    }
}

/// The state of Java's `String.hashCode()` after the text that has been appended so far.
#[derive(Clone, Copy)]
struct JavaHash(i32);

impl JavaHash {
    const EMPTY: Self = Self(0);

    /// Returns the hash of `topic#`, the prefix of every string that is indexed for the topic.
    #[inline]
    fn of_topic(topic: &str) -> Self {
        Self::EMPTY.append(topic.as_bytes()).step(b'#'.into())
    }

    #[inline]
    fn key_hash(self, key: &[u8]) -> u32 {
        self.append(key).0.checked_abs().unwrap_or(0).cast_unsigned()
    }

    #[inline]
    fn step(self, code_unit: u16) -> Self {
        Self(self.0.wrapping_mul(31).wrapping_add(code_unit.into()))
    }

    /// Appends `text` to the hash. Java hashes UTF-16 code units, and an ASCII byte equals its code unit. So this
    /// hashes the bytes directly, and restarts on a slow path if it finds a non-ASCII byte.
    #[inline]
    fn append(self, text: &[u8]) -> Self {
        let mut hash = self;
        let (fours, rest) = text.as_chunks();
        for &four in fours {
            if u32::from_le_bytes(four) & 0x8080_8080 != 0 {
                return self.append_unicode(text);
            }
            hash = hash.four_steps(four);
        }
        for &byte in rest {
            if !byte.is_ascii() {
                return self.append_unicode(text);
            }
            hash = hash.step(byte.into());
        }
        hash
    }

    /// Appends four ASCII bytes at once. Both byte pairs are combined in one multiplication that does not depend on the
    /// previous hash, which shortens the dependency chain.
    #[inline]
    fn four_steps(self, bytes: [u8; 4]) -> Self {
        let word = u32::from_le_bytes(bytes);
        let pairs = (word & 0x00FF_00FF) * 31 + (word >> 8 & 0x00FF_00FF);
        let four = (pairs & 0xFFFF) * 31 * 31 + (pairs >> 16);
        Self(self.0.wrapping_mul(31_i32.pow(4)).wrapping_add_unsigned(four))
    }

    #[cold]
    fn append_unicode(self, text: &[u8]) -> Self {
        String::from_utf8_lossy(text).encode_utf16().fold(self, Self::step)
    }
}

/// Returns the hash under which an index file stores `key` of `topic`. The result is at most `i32::MAX`.
#[inline]
pub fn key_hash(topic: &str, key: &str) -> u32 {
    JavaHash::of_topic(topic).key_hash(key.as_bytes())
}

/// Returns the hash of `tag` that is stored in a consume queue entry.
#[inline]
pub fn tag_code(tag: &str) -> i64 {
    JavaHash::EMPTY.append(tag.as_bytes()).0.into()
}

#[cfg(test)]
mod tests;
