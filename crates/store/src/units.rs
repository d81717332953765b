//! Helpers for single units, and the two kinds of unit that the store writes for itself: placeholders and position
//! records.
//!
//! A *placeholder* is a unit that a repair writes over damage that it cannot restore. Both kinds are flagged as rolled
//! back, so neither mqsilo nor RocketMQ gives them a queue or index entry.

use commitlog::{CommitLog, Cursor};
use consumequeue::{Entry, Queue};
use unit_codec::{Encoder, FILLER_LEN, Placement, Route, Verdict};

use crate::{Error, ErrorKind, Message, PhysicalOffset, QueueOffset, Result, StoredMessage, Timestamp};

pub(crate) const PLACEHOLDER_TOPIC: &str = "MQSILO_REPAIRED";
pub(crate) const PLACEHOLDER_FLAG: i32 = i32::from_be_bytes(*b"MQSR");
/// The size in bytes of the smallest placeholder (the dummy unit with which a repair overwrites damage) that has room
/// for both the whole of `PLACEHOLDER_TOPIC` and a CRC of the whole unit.
pub(crate) const FULL_PLACEHOLDER_LEN: usize = unit_codec::MIN_UNIT_LEN - 1 + PLACEHOLDER_TOPIC.len() + 20;

/// The topic of the message that ends each transaction in a cluster. That message records how far the Raft log has been
/// applied.
pub const CLUSTER_TOPIC: &str = "MQSILO_CLUSTER";

/// The `sysFlag` of a rolled-back message. RocketMQ gives such a unit no queue entry, so no consumer sees it.
pub(crate) const ROLLBACK: i32 = 0xC;

pub(crate) const POSITIONS_TOPIC: &str = "MQSILO_POSITIONS";

const POSITIONS_FLAG: i32 = i32::from_be_bytes(*b"MQSP");

/// Returns the queue entry for a unit of `size` bytes. The entry's log offset comes from `placement`. Its tag code is
/// the hash of the tag in `route` or, for a delayed message, the due time computed from the store timestamp in
/// `placement`.
#[inline]
pub(crate) fn entry_of(route: &Route<'_>, placement: Placement, size: u32) -> Entry {
    Entry::new(placement.physical_offset(), size, route.tag_code(placement.store_timestamp()))
}

#[inline]
pub(crate) fn placement_of(unit: &StoredMessage) -> Placement {
    Placement::new(unit.physical_offset(), unit.queue_offset(), unit.store_timestamp())
}

#[inline]
pub(crate) fn end_of(unit: &StoredMessage) -> PhysicalOffset {
    PhysicalOffset::new(unit.physical_offset().get() + u64::from(unit.size()))
}

pub(crate) fn last_entry(queue: &Queue) -> Result<Option<Entry>> {
    Ok(queue.get(QueueOffset::new(queue.max_offset().get().saturating_sub(1)))?)
}

/// Returns the unit at `offset`, or `None` if it is damaged or has expired.
pub(crate) fn intact_at(log: &CommitLog, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
    unless_lost(log.read(offset)).transpose()
}

/// Returns the unit at `offset` if it fails the check of its whole-unit CRC without being provably corrupt.
pub(crate) fn undecided_at(cursor: &mut Cursor, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
    if cursor.bytes(offset, FILLER_LEN)?.is_empty() {
        return Ok(None);
    }
    Ok(cursor.refused_in_doubt(offset)?.filter(|(_, verdict)| *verdict == Verdict::Undecided).map(|(unit, _)| unit))
}

/// Iterates over the intact units that start in `range`. The range may begin in the middle of a unit.
pub(crate) fn intact_in(
    log: &CommitLog,
    range: std::ops::Range<PhysicalOffset>,
) -> impl Iterator<Item = Result<StoredMessage>> + use<> {
    let scan = (!range.is_empty()).then(|| log.scan(range.start)).into_iter().flatten();
    scan.filter_map(unless_lost)
        .take_while(move |unit| !unit.as_ref().is_ok_and(|unit| unit.physical_offset() >= range.end))
}

/// Converts the result of a read to `None` if the unit is damaged or has expired. Other errors are passed on.
fn unless_lost(read: commitlog::Result<StoredMessage>) -> Option<Result<StoredMessage>> {
    match read.map_err(Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Expired) => None,
        other => Some(other),
    }
}

#[inline]
pub(crate) fn is_placeholder(unit: &StoredMessage) -> bool {
    unit.flag() == PLACEHOLDER_FLAG && unit.sys_flag() == ROLLBACK && PLACEHOLDER_TOPIC.starts_with(unit.topic())
}

/// Returns true if the store wrote the unit for itself, so that it is not a message: a placeholder, which a repair puts
/// over damage, or a record of consumer group positions.
#[inline]
pub(crate) fn is_bookkeeping(unit: &StoredMessage) -> bool {
    unit.sys_flag() == ROLLBACK && (is_placeholder(unit) || is_position_record(unit))
}

/// Encodes a placeholder, the dummy unit with which a repair overwrites damage, of exactly `len` bytes. `len` must be
/// at least the minimum size of a unit.
///
/// If `len` is too small for the whole topic name, the name is truncated. If even a one-letter topic leaves no room for
/// the CRC of the whole unit, that CRC is omitted. The damaged unit was then too small to have had such a CRC either.
pub(crate) fn encode_placeholder(offset: PhysicalOffset, len: usize, time: Timestamp) -> Result<Vec<u8>> {
    let encoder = Encoder::new().unit_crc(len + PLACEHOLDER_TOPIC.len() > FULL_PLACEHOLDER_LEN).max_body_bytes(len);
    let spare = len - encoder.prepare(&Message::new(&PLACEHOLDER_TOPIC[..1], b""))?.size();
    let topic = &PLACEHOLDER_TOPIC[..PLACEHOLDER_TOPIC.len().min(1 + spare)];
    let body = vec![0; 1 + spare - topic.len()];
    let mut unit = vec![0; len];
    let message = Message::new(topic, &body).flag(PLACEHOLDER_FLAG).sys_flag(ROLLBACK);
    encoder.prepare(&message)?.write(&mut unit, Placement::new(offset, QueueOffset::ZERO, time));
    Ok(unit)
}

/// Returns the unit in which a transaction records the new positions of consumer groups.
pub(crate) fn position_record(body: &[u8]) -> Message<'_> {
    Message::new(POSITIONS_TOPIC, body).flag(POSITIONS_FLAG).sys_flag(ROLLBACK)
}

#[inline]
pub(crate) fn is_position_record(unit: &StoredMessage) -> bool {
    unit.flag() == POSITIONS_FLAG && unit.sys_flag() == ROLLBACK && unit.has_topic(POSITIONS_TOPIC)
}

/// Returns the hash under which a broker that indexes tags indexes the unit's tag, or `None` if the unit has no tag.
pub(crate) fn tag_hash(unit: &StoredMessage) -> Option<u32> {
    unit.tag().map(|tag| unit_codec::key_hash(unit.topic(), &["T#", &tag].concat()))
}

/// Returns the [`tag_hash`] that the unit gets in an index that includes tags. Such a broker skips a unit that has neither
/// a queue entry nor a key.
pub(crate) fn indexed_tag_hash(unit: &StoredMessage, route: &Route<'_>) -> Option<u32> {
    (route.is_queued() || route.key_count() > 0).then(|| tag_hash(unit)).flatten()
}
