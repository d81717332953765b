//! A message that owns its parts.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::properties::{KEYS, TAGS, UNIT_CRC};
use crate::{Message, Timestamp, Unit};

/// A [`Message`] that owns its parts, to send to another thread or through serde.
///
/// Each field means what the `Message` method of that name says. Only `topic` and `body` are
/// needed to deserialize one.
///
/// It is a message to append, not a full copy of a stored one. Converting a [`Unit`] loses its
/// queue offset, physical offset, store timestamp and store host. Read those from the unit first
/// if you need them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OwnedMessage {
    /// The topic.
    pub topic: String,
    /// The body.
    pub body: Vec<u8>,
    /// The queue id.
    #[serde(default)]
    pub queue_id: u32,
    /// The keys to find the message by.
    #[serde(default)]
    pub keys: Vec<String>,
    /// The tag.
    pub tag: Option<String>,
    /// The other properties.
    #[serde(default)]
    pub properties: BTreeMap<String, String>,
    /// The producer's own flag.
    #[serde(default)]
    pub flag: i32,
    /// The sys flag.
    #[serde(default)]
    pub sys_flag: i32,
    /// When the message was made.
    pub born_at: Option<Timestamp>,
    /// The producer's address.
    pub born_host: Option<SocketAddr>,
    /// The store timestamp to ask for.
    pub stored_at: Option<Timestamp>,
    /// The store's address.
    pub store_host: Option<SocketAddr>,
    /// How often the message has been redelivered.
    #[serde(default)]
    pub reconsume_times: i32,
    /// The log offset of the prepared unit that this one commits or rolls back.
    #[serde(default)]
    pub prepared_transaction_offset: i64,
    /// The id by which a store tells a repeat.
    #[serde(default)]
    pub dedup_id: Option<String>,
}

impl OwnedMessage {
    /// A message for queue 0 of `topic`, with no key, tag or property.
    pub fn new(topic: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), body: body.into(), ..Self::default() }
    }

    /// Borrows the parts.
    pub fn as_message(&self) -> Message<'_> {
        let message = Message {
            queue_id: self.queue_id,
            tag: self.tag.as_deref().unwrap_or_default(),
            flag: self.flag,
            sys_flag: self.sys_flag,
            born_at: self.born_at,
            born_host: self.born_host.map(Into::into),
            stored_at: self.stored_at,
            store_host: self.store_host.map(Into::into),
            reconsume_times: self.reconsume_times,
            prepared_transaction_offset: self.prepared_transaction_offset,
            ..Message::new(&self.topic, &self.body)
        };
        let message = self.keys.iter().fold(message, |message, key| message.key(key));
        let message = self.properties.iter().fold(message, |message, (name, value)| message.property(name, value));
        self.dedup_id.iter().fold(message, |message, id| message.dedup_id(id))
    }
}

/// Copies what the producer gave. Both offsets, the store timestamp and the store host are lost:
/// the next store assigns its own. To keep the last two, set `stored_at` and `store_host`.
impl<B: AsRef<[u8]>> From<&Unit<B>> for OwnedMessage {
    fn from(unit: &Unit<B>) -> Self {
        let others = unit.properties().filter(|(name, _)| !matches!(&**name, KEYS | TAGS | UNIT_CRC));
        Self {
            queue_id: unit.queue_id(),
            keys: unit.keys().map(Into::into).collect(),
            tag: unit.tag().map(Into::into),
            properties: others.map(|(name, value)| (name.into(), value.into())).collect(),
            flag: unit.flag(),
            sys_flag: unit.sys_flag(),
            born_at: Some(unit.born_timestamp()),
            born_host: Some(unit.born_host()),
            reconsume_times: unit.reconsume_times(),
            prepared_transaction_offset: unit.prepared_transaction_offset(),
            ..Self::new(unit.topic(), unit.body())
        }
    }
}
