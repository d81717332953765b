//! The units that a repair puts in the place of damage, so that the log can be walked from end to end again.
//!
//! They are marked as rolled back, so neither we nor RocketMQ give them a queue or index entry.

use consumequeue::Entry;
use unit_codec::{Encoder, Placement};

use crate::broker::advances::{self, ROLLBACK};
use crate::{Message, PhysicalOffset, QueueOffset, Result, StoredMessage, Timestamp};

const TOPIC: &str = "MQSILO_REPAIRED";
const FLAG: i32 = i32::from_be_bytes(*b"MQSR");
/// With the whole topic and the whole-unit CRC.
pub(crate) const FULL_LEN: usize = unit_codec::MIN_UNIT_LEN - 1 + TOPIC.len() + 20;

#[inline]
pub(crate) fn is_placeholder(unit: &StoredMessage) -> bool {
    unit.flag() == FLAG && unit.sys_flag() == ROLLBACK && TOPIC.starts_with(unit.topic())
}

/// Whether the unit is the store's own, and no message.
#[inline]
pub(crate) fn is_bookkeeping(unit: &StoredMessage) -> bool {
    unit.sys_flag() == ROLLBACK && (is_placeholder(unit) || advances::is_record(unit))
}

/// The last resort for a lost message that has no neighbour to repeat. Its tag tells it from the message's own entry.
pub(crate) fn entry_for(unit: &StoredMessage) -> Entry {
    Entry::new(unit.physical_offset(), unit.size(), unit_codec::tag_code(TOPIC))
}

/// A placeholder of exactly `len` bytes, which must be enough for a unit. A small one gives up the end of its topic,
/// and one that is too small for a CRC takes the place of a unit that had none.
pub(crate) fn encode(offset: PhysicalOffset, len: usize, time: Timestamp) -> Result<Vec<u8>> {
    let encoder = Encoder::new().unit_crc(len + TOPIC.len() > FULL_LEN).max_body_bytes(len);
    let spare = len - encoder.prepare(&Message::new(&TOPIC[..1], b""))?.size();
    let topic = &TOPIC[..TOPIC.len().min(1 + spare)];
    let body = vec![0; 1 + spare - topic.len()];
    let mut unit = vec![0; len];
    let message = Message::new(topic, &body).flag(FLAG).sys_flag(ROLLBACK);
    encoder.prepare(&message)?.write(&mut unit, Placement::new(offset, QueueOffset::ZERO, time));
    Ok(unit)
}
