//! Finds *hazards*: contents of a store that a RocketMQ broker or its clients would mishandle.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use mqsilo::{CLUSTER_TOPIC, DecompressErrorKind, ErrorKind, JOBS_PREFIX, Store, StoredMessage, is_system_topic};

/// The longest topic that a RocketMQ 4.9 broker can read, because it reads the length as a signed byte.
const MAX_SHORT_TOPIC_BYTES: usize = 127;
/// The longest group name for which the retry topic, `%RETRY%` plus the name, fits in 127 bytes.
const MAX_GROUP_BYTES: usize = 120;
/// The default size limit for one frame in RocketMQ's network protocol.
const MAX_FRAME_BYTES: u32 = 16 << 20;
/// The fewest hex digits that a message id needs. A RocketMQ 4.9 client reads a timestamp from bytes 11 to 14 of an id
/// before looking the id up.
const MIN_ID_DIGITS: usize = 28;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Version {
    #[value(name = "4.9")]
    V4_9,
    #[value(name = "5.5")]
    V5_5,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Hazard {
    Damage,
    LongTopic,
    LongGroup,
    HugeMessage,
    CorruptCompression,
    EmptyBody,
    ForeignId,
}

impl Hazard {
    fn is_only_in_4_9(self) -> bool {
        matches!(self, Self::LongTopic | Self::EmptyBody | Self::ForeignId)
    }

    /// Returns a description of the hazard and of its consequence, for the message to the user.
    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Damage => ("damage in the log", "a broker can cut the log there; run `mqsilo repair`"),
            Self::LongTopic => ("a topic of over 127 bytes", "a 4.9 broker cannot read the log past it"),
            Self::LongGroup => (
                "a group name of over 120 bytes",
                "a 5.5 broker refuses to create the group, and a 4.9 broker to store its retries",
            ),
            Self::HugeMessage => ("a message of 16 MiB or more", "a client drops the connection on which it comes"),
            Self::CorruptCompression => {
                ("a body that is marked as compressed and does not decompress", "a client cannot decode the message")
            }
            Self::EmptyBody => {
                ("an empty body", "a 4.9 push consumer throws on it and loses the messages that were pulled with it")
            }
            Self::ForeignId => (
                "a message id that is not at least 28 hex digits",
                "a 4.9 client's lookup by that id throws or misses, though consumers get the message",
            ),
        }
    }
}

/// One kind of hazard found in a store, with the number of occurrences and the location of the first.
pub(super) struct Finding {
    hazard: Hazard,
    count: u64,
    first: String,
}

impl Finding {
    pub(super) fn is_only_in_4_9(&self) -> bool {
        self.hazard.is_only_in_4_9()
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, consequence) = self.hazard.describe();
        let more = if self.count > 1 { format!(", and {} more", self.count - 1) } else { String::new() };
        write!(f, "{what} ({}{more}): {consequence}", self.first)
    }
}

/// Scans the whole log and the group names for hazards that affect the given RocketMQ `version`. If `version` is
/// `None`, reports the hazards of both versions.
pub(super) fn find(store: &Store, version: Option<Version>) -> mqsilo::Result<Vec<Finding>> {
    let mut found = BTreeMap::new();
    let mut note = |hazard: Hazard, first: &dyn Fn() -> String| {
        found.entry(hazard).or_insert_with(|| Finding { hazard, count: 0, first: first() }).count += 1;
    };
    for unit in store.scan(None) {
        match unit {
            Ok(unit) => {
                let place = || format!("at offset {} in topic `{}`", unit.physical_offset(), unit.topic());
                for hazard in hazards_of(&unit) {
                    note(hazard, &place);
                }
            }
            Err(error) if error.kind() == ErrorKind::Damaged => note(Hazard::Damage, &|| error.to_string()),
            Err(error) => return Err(error),
        }
    }
    let groups: BTreeSet<_> = store.stats()?.groups.into_iter().map(|position| position.group).collect();
    // No client uses the group with which a work queue holds its jobs' messages.
    let groups = groups.iter().filter(|name| !name.starts_with(JOBS_PREFIX));
    for group in groups.filter(|name| name.trim_end_matches("@broadcast").len() > MAX_GROUP_BYTES) {
        note(Hazard::LongGroup, &|| format!("`{group}`"));
    }
    Ok(found.into_values().filter(|finding| version != Some(Version::V5_5) || !finding.is_only_in_4_9()).collect())
}

fn hazards_of(unit: &StoredMessage) -> impl Iterator<Item = Hazard> {
    let topic = unit.topic();
    // Determine whether consumers will receive this message. Timers, delayed messages and transactions are stored in
    // system topics, but are delivered under their real topic.
    let is_consumed = match unit.property("REAL_TOPIC").filter(|_| is_system_topic(topic)) {
        Some(real_topic) => !is_system_topic(&real_topic),
        None => {
            let is_internal = is_system_topic(topic) || topic.starts_with(JOBS_PREFIX) || topic == CLUSTER_TOPIC;
            !is_internal && unit.route().is_queued()
        }
    };
    let is_corrupt =
        || unit.plain_body(MAX_FRAME_BYTES as usize).is_err_and(|error| error.kind() == DecompressErrorKind::Corrupt);
    let is_brokers_id = |id: &str| id.len() >= MIN_ID_DIGITS && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    let checks = [
        (Hazard::LongTopic, topic.len() > MAX_SHORT_TOPIC_BYTES),
        (Hazard::HugeMessage, is_consumed && unit.size() >= MAX_FRAME_BYTES),
        (Hazard::CorruptCompression, is_consumed && is_corrupt()),
        (Hazard::EmptyBody, is_consumed && unit.body().is_empty()),
        (Hazard::ForeignId, is_consumed && unit.uniq_key().is_some_and(|id| !is_brokers_id(&id))),
    ];
    checks.into_iter().filter_map(|(hazard, applies)| applies.then_some(hazard))
}
