//! A validated unit, whose fields are read directly from its stored bytes.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::ops::Range;
use std::{fmt, iter};

use byteorder::{BigEndian, ByteOrder};

use crate::decode::{self, Shape};
use crate::error::{Cause, Preview};
use crate::host::Host;
use crate::layout::{
    self, BODY_CRC_AT, BORN_HOST_AT, BORN_TIMESTAMP_AT, FLAG_AT, PHYSICAL_OFFSET_AT, QUEUE_ID_AT, QUEUE_OFFSET_AT,
    RECONSUME_TIMES_BACK, SYS_FLAG_AT, TRANSACTION_OFFSET_BACK,
};
use crate::properties::{self, KEYS, TAGS, UNIQ_KEY};
use crate::{
    Compression, DecodeError, DecompressError, Doubt, MessageId, PhysicalOffset, QueueOffset, Route, Span, Timestamp,
    crc,
};

/// A stored message that has passed validation. Its fields are read from the bytes in `B`, which may borrow or own
/// them. Two units are equal if their bytes are equal.
#[derive(Clone)]
pub struct Unit<B> {
    bytes: B,
    shape: Shape,
}

impl<B: AsRef<[u8]>> Unit<B> {
    /// Validates and decodes the unit at the start of `bytes`. Any bytes after the unit are ignored.
    ///
    /// # Errors
    ///
    /// The unit is truncated or malformed, or fails its whole-unit CRC, or has none and fails its body CRC: see
    /// [`DecodeErrorKind`](crate::DecodeErrorKind).
    #[inline(always)]
    pub fn decode(bytes: B) -> Result<Self, DecodeError> {
        let shape = decode::check_in_isolation(bytes.as_ref()).map_err(DecodeError)?;
        Ok(Self { bytes, shape })
    }

    /// Decodes like [`decode`](Self::decode), but leaves it to the caller to decide whether a wrong or missing
    /// whole-unit CRC means corruption, if the unit's bytes alone cannot show that. For example, a broker may have
    /// copied the CRC property from another unit. In such a case the unit is returned with a [`Doubt`], which the
    /// caller can [resolve](Doubt::resolve) by looking at the neighbouring units in the log.
    ///
    /// # Errors
    /// The unit is certainly corrupt.
    pub fn decode_with_doubt(bytes: B) -> Result<(Self, Option<Doubt>), DecodeError> {
        let (shape, doubt) = match decode::check(bytes.as_ref()) {
            Err(Cause::InDoubt(doubt)) => (decode::check_without_unit_crc(bytes.as_ref()), Some(doubt)),
            other => (other, None),
        };
        Ok((Self { shape: shape.map_err(DecodeError)?, bytes }, doubt))
    }

    /// Decodes like [`decode_with_doubt`](Self::decode_with_doubt), but fails wherever that would return a [`Doubt`],
    /// which makes it faster.
    ///
    /// # Errors
    /// The unit is corrupt, or its whole-unit CRC is wrong or missing and its bytes alone cannot show whether
    /// corruption is the cause.
    #[inline(always)]
    pub fn decode_strict(bytes: B) -> Result<Self, DecodeError> {
        let shape = decode::check(bytes.as_ref()).map_err(DecodeError)?;
        Ok(Self { bytes, shape })
    }

    /// Replaces the unit in `slot` with another, in place. `seek` must point the container at the other unit's bytes,
    /// which are then validated as by [`decode_strict`](Self::decode_strict). If `seek` returns false or the bytes are
    /// not an intact unit, `slot` is emptied.
    #[inline(always)]
    pub fn decode_over(slot: &mut Option<Self>, seek: impl FnOnce(&mut B) -> bool) {
        if let Some(unit) = slot
            && seek(&mut unit.bytes)
            && let Ok(shape) = decode::check(unit.bytes.as_ref())
        {
            unit.shape = shape;
        } else {
            *slot = None;
        }
    }

    /// Converts the container of the unit's bytes, without validating them again.
    ///
    /// `convert` must preserve the bytes. Otherwise the accessors return wrong values, or panic if bytes are missing.
    #[inline]
    pub fn map_bytes<C>(self, convert: impl FnOnce(B) -> C) -> Unit<C> {
        Unit { bytes: convert(self.bytes), shape: self.shape }
    }

    /// Returns the total size in bytes.
    #[inline]
    pub fn size(&self) -> u32 {
        self.shape.size
    }

    /// Returns the unit's stored bytes, excluding any bytes that followed it in the input.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes.as_ref()[..self.shape.size as usize]
    }

    /// Returns the topic, which is safe to use as one directory name.
    #[inline]
    pub fn topic(&self) -> &str {
        str::from_utf8(self.shape.topic(self.bytes.as_ref())).unwrap_or_default()
    }

    /// Returns true if the unit's topic equals `topic`. Faster than [`topic`](Self::topic), which validates UTF-8.
    #[inline]
    pub fn has_topic(&self, topic: impl AsRef<[u8]>) -> bool {
        self.shape.topic(self.bytes.as_ref()) == topic.as_ref()
    }

    /// Returns the queue id, at most `i32::MAX`.
    #[inline]
    pub fn queue_id(&self) -> u32 {
        BigEndian::read_u32(self.at(QUEUE_ID_AT))
    }

    /// Returns the unit's offset in its queue. An uncommitted (prepared) or rolled-back transactional message is in no
    /// queue, and has offset 0.
    #[inline]
    pub fn queue_offset(&self) -> QueueOffset {
        BigEndian::read_u64(self.at(QUEUE_OFFSET_AT)).into()
    }

    /// Returns the physical offset stored in the unit's header.
    #[inline]
    pub fn physical_offset(&self) -> PhysicalOffset {
        BigEndian::read_u64(self.at(PHYSICAL_OFFSET_AT)).into()
    }

    /// Returns the flag, an integer whose meaning is up to the producer.
    #[inline]
    pub fn flag(&self) -> i32 {
        BigEndian::read_i32(self.at(FLAG_AT))
    }

    /// Returns the sys flag, which has the bits for compression, transaction state and IPv6 hosts.
    #[inline]
    pub fn sys_flag(&self) -> i32 {
        BigEndian::read_i32(self.at(SYS_FLAG_AT))
    }

    /// Returns the body CRC as stored.
    #[inline]
    pub fn body_crc(&self) -> u32 {
        BigEndian::read_u32(self.at(BODY_CRC_AT))
    }

    /// Returns the time at which the producer created the message.
    #[inline]
    pub fn born_timestamp(&self) -> Timestamp {
        Timestamp::from_millis(BigEndian::read_i64(self.at(BORN_TIMESTAMP_AT)))
    }

    /// Returns the producer's address.
    #[inline]
    pub fn born_host(&self) -> SocketAddr {
        self.host(BORN_HOST_AT..layout::store_timestamp_at(self.sys_flag()))
    }

    /// Returns the time at which the unit was stored.
    #[inline]
    pub fn store_timestamp(&self) -> Timestamp {
        let at = layout::store_timestamp_at(self.sys_flag());
        Timestamp::from_millis(BigEndian::read_i64(self.at(at)))
    }

    /// Returns the store's address.
    #[inline]
    pub fn store_host(&self) -> SocketAddr {
        let end = self.shape.body_at() - RECONSUME_TIMES_BACK;
        self.host(layout::store_host_at(self.sys_flag())..end)
    }

    /// Returns the number of times that the message has been redelivered.
    #[inline]
    pub fn reconsume_times(&self) -> i32 {
        BigEndian::read_i32(self.at(self.shape.body_at() - RECONSUME_TIMES_BACK))
    }

    /// Returns the log offset of the prepared (not yet committed) transactional message that this unit commits or rolls
    /// back.
    #[inline]
    pub fn prepared_transaction_offset(&self) -> i64 {
        BigEndian::read_i64(self.at(self.shape.body_at() - TRANSACTION_OFFSET_BACK))
    }

    /// Returns the body as stored, compressed or not.
    #[inline]
    pub fn body(&self) -> &[u8] {
        self.shape.body(self.bytes.as_ref())
    }

    /// Returns the property block as stored.
    #[inline]
    pub fn raw_properties(&self) -> &[u8] {
        self.shape.properties(self.bytes())
    }

    /// Returns all property names and values in stored order, including `KEYS`, `TAGS` and `__CRC32#`.
    ///
    /// As in RocketMQ, a pair without a name or a value is skipped, and invalid UTF-8 becomes U+FFFD. If a name occurs
    /// twice, the last value is the effective one.
    #[inline]
    pub fn properties(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
        properties::pairs(self.raw_properties())
            .map(|(name, value)| (String::from_utf8_lossy(name), String::from_utf8_lossy(value)))
    }

    /// Returns the value of the last property called `name`.
    #[inline]
    pub fn property(&self, name: &str) -> Option<Cow<'_, str>> {
        properties::find(self.raw_properties(), name).map(String::from_utf8_lossy)
    }

    /// Returns the tag that readers filter by, if the message has one.
    #[inline]
    pub fn tag(&self) -> Option<Cow<'_, str>> {
        self.property(TAGS)
    }

    /// Returns true if the [tag](Self::tag) is one of `tags`. This is faster than comparing the result of `tag`.
    #[inline]
    pub fn has_tag_among<'t>(&self, tags: impl IntoIterator<Item = &'t str>) -> bool {
        let Some(own) = properties::find(self.raw_properties(), TAGS) else { return false };
        tags.into_iter().any(|tag| properties::reads_as(own, tag.as_bytes()))
    }

    /// Returns the keys in the `KEYS` property, including duplicates.
    #[inline]
    pub fn keys(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let mut keys = properties::find(self.raw_properties(), KEYS).unwrap_or_default();
        iter::from_fn(move || properties::take_key(&mut keys)).map(String::from_utf8_lossy)
    }

    /// Returns the `UNIQ_KEY` property, the id that the producer assigned to the message.
    #[inline]
    pub fn uniq_key(&self) -> Option<Cow<'_, str>> {
        self.property(UNIQ_KEY)
    }

    /// Returns true if a valid CRC covers the whole unit, and false if only the body is checksummed.
    ///
    /// A `__CRC32#` property alone does not prove this, because a broker may have copied it from another unit.
    #[inline]
    pub fn has_unit_crc(&self) -> bool {
        self.shape.has_unit_crc
    }

    /// Returns true if the stored body CRC matches the body. Decoding has already checked this unless the unit has a
    /// valid whole-unit CRC, so only such a unit can give false. Its whole-unit CRC proves that its bytes are
    /// unchanged, so false means that the writer stored a wrong body CRC, not that the body is corrupt.
    #[inline]
    pub fn body_crc_matches(&self) -> bool {
        crc::checksum(self.body()) == self.body_crc()
    }

    /// Returns the range of the log that the unit's batch or transaction occupies and depends on, or `None` if the unit
    /// was appended alone.
    #[inline]
    pub fn span(&self) -> Option<Span> {
        Span::read(self.raw_properties(), self.physical_offset())
    }

    /// Returns the offset up to which the log had been synced when this unit was written. Returns `None` unless the
    /// unit is part of an mqsilo transaction, because other units do not store that offset.
    pub fn durable_end(&self) -> Option<PhysicalOffset> {
        self.span()?.durable_end(self.size())
    }

    /// Returns RocketMQ's offset message id, which consists of the store host and the physical offset.
    #[inline]
    pub fn offset_msg_id(&self) -> MessageId {
        MessageId::new(self.store_host(), self.physical_offset())
    }

    /// Returns the fields, such as the topic, queue id, tag and keys, from which the unit's consume queue entry and
    /// index entries are derived.
    #[inline(always)]
    pub fn route(&self) -> Route<'_> {
        Route::of_unit(self.topic(), self.queue_id(), self.sys_flag(), self.raw_properties())
    }

    /// Returns the codec with which the producer compressed the body, or `None` if the body is not compressed.
    #[inline]
    pub fn compression(&self) -> Option<Compression> {
        Compression::of(self.sys_flag())
    }

    /// Returns the decompressed body. A body that is not compressed is borrowed, and `limit` does not apply to it.
    ///
    /// # Errors
    ///
    /// The result would exceed `limit` bytes, the compressed data is corrupt, or the crate was built without the
    /// codec's feature (`zlib`, `lz4` or `zstd`).
    pub fn plain_body(&self, limit: usize) -> Result<Cow<'_, [u8]>, DecompressError> {
        match self.compression() {
            Some(compression) => compression.decompress(self.body(), limit).map(Cow::Owned),
            None => Ok(Cow::Borrowed(self.body())),
        }
    }

    #[inline]
    fn at(&self, position: usize) -> &[u8] {
        &self.bytes.as_ref()[position..]
    }

    #[inline]
    fn host(&self, range: Range<usize>) -> SocketAddr {
        self.bytes().get(range).and_then(Host::read).unwrap_or(Host::LOOPBACK).address()
    }
}

impl<B: AsRef<[u8]>, C: AsRef<[u8]>> PartialEq<Unit<C>> for Unit<B> {
    fn eq(&self, other: &Unit<C>) -> bool {
        self.bytes() == other.bytes()
    }
}

impl<B: AsRef<[u8]>> Eq for Unit<B> {}

impl<B: AsRef<[u8]>> fmt::Debug for Unit<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = properties::pairs(self.raw_properties()).map(|(name, value)| (Preview(name), Preview(value)));
        f.debug_struct("Unit")
            .field("topic", &self.topic())
            .field("queue_id", &self.queue_id())
            .field("queue_offset", &self.queue_offset().get())
            .field("physical_offset", &self.physical_offset().get())
            .field("store_timestamp", &self.store_timestamp().as_millis())
            .field("properties", &pairs.collect::<Vec<_>>())
            .field("body", &Preview(self.body()))
            .finish_non_exhaustive()
    }
}
