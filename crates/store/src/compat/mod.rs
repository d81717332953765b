//! The minimum that the storage engine must know about a RocketMQ broker.
//!
//! A broker keeps state of its own in a store: timers, transactions, POP checkpoints and a table of topics. The engine
//! queries that state through the [`Broker`] trait, which `rocketmq/` implements. A build without the `rocketmq`
//! feature uses `without_rocketmq.rs`, which refuses any operation that could harm such state.

pub(crate) mod delay_levels;
#[cfg(not(feature = "rocketmq"))]
pub(crate) mod without_rocketmq;

use std::collections::BTreeSet;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};

use indexfile::Survey;
use segment::fs;

use crate::catalog::Catalog;
use crate::catalog::view::View;
use crate::dir::inventory::Inventory;
use crate::dir::json::{DELAY_POSITIONS, FILTERS, GROUPS, TOPICS, backup_of};
use crate::dir::{LMQ_POSITIONS, POSITIONS, Paths};
use crate::groups::file::{PositionMap, QueuePositions, Subscription};
use crate::groups::positions::Positions;
use crate::{Error, ErrorKind, LossKind, Options, Pending, PhysicalOffset, Result, StoredMessage};

/// The topic in which a broker keeps delayed messages and consumers' retries, with one queue for each delay level.
pub(crate) const DELAY_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";

pub(crate) const TIMER_TOPIC: &str = "rmq_sys_wheel_timer";

const SYSTEM_GROUP_PREFIX: &str = "CID_RMQ_SYS_";

/// The consumer groups that every broker creates for its tools.
const TOOL_GROUPS: [&str; 3] = ["TOOLS_CONSUMER", "FILTERSRV_CONSUMER", "SELF_TEST_C_GROUP"];

/// Returns true if this consumer group is reserved for the internal use of a RocketMQ broker or its tools.
pub fn is_system_group(group: &str) -> bool {
    group.starts_with(SYSTEM_GROUP_PREFIX) || TOOL_GROUPS.contains(&group)
}

/// Gives the core of the store access to the files that a RocketMQ broker has left in the store's directory, such as
/// its timers, transactions and table of topics.
pub(crate) trait Broker: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Returns the paths of the store in `root`, along with which of RocketMQ's optional storage features it uses. If
    /// `only` is given, topics that are not in that set need not be inspected.
    fn inspect(&self, root: &Path, options: &Options, only: Option<&BTreeSet<String>>) -> Result<Paths>;

    /// Returns a filter that recognizes the messages of topics that the broker has deleted. It applies only before the
    /// log offset `dispatched_end`, because later messages may lack queue entries merely because of a crash.
    fn deleted_topics(&self, inventory: &Inventory, dispatched_end: PhysicalOffset) -> Option<Box<dyn DeletedTopics>>;

    /// Returns true if the stored index has entries for tags, in which case tags must also be indexed when the index is
    /// rebuilt from the log.
    fn indexes_tags(&self, inventory: &Inventory, index: &Survey) -> Result<bool>;

    /// Returns the rules for refusing appends whose messages the broker would later discard or never deliver, or `None`
    /// if all appends are allowed.
    fn refusals(&self, paths: &Paths, options: &Options) -> Result<Option<Refusals>>;

    /// Calls `delete_messages` and then removes the topic from the broker's own records. Returns whether the topic
    /// existed.
    fn delete_topic(
        &self,
        paths: &Paths,
        topic: &str,
        delete_messages: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<bool>;

    /// Extends `subscribed`, which holds each consumer group's positions in the topics that it has subscribed to, and
    /// returns it. The added items are the retry and dead-letter topics whose messages must be kept although no group
    /// has subscribed to them.
    fn backlogs(&self, paths: &Paths, catalog: &Catalog, subscribed: Vec<Backlog>) -> Result<Vec<Backlog>>;

    /// Returns the oldest message that the broker has yet to act on: a timer, delayed or retried message to deliver, or
    /// a prepared transaction to commit or roll back. Retention must keep that message.
    fn oldest_pending(&self, paths: &Paths, view: &View, positions: &Positions) -> Result<Option<Pending>>;
}

/// Recognizes the units of topics that a broker has deleted. A broker removes such a topic's queues, but leaves no
/// record of the deletion.
pub(crate) trait DeletedTopics: fmt::Debug + Send {
    /// Returns true if `unit`, to which no queue entry points, was stored before its topic was deleted.
    fn covers(&mut self, unit: &StoredMessage) -> Result<bool>;
}

impl DeletedTopics for Option<Box<dyn DeletedTopics>> {
    #[inline]
    fn covers(&mut self, unit: &StoredMessage) -> Result<bool> {
        self.as_mut().map_or(Ok(false), |deleted| deleted.covers(unit))
    }
}

/// The messages of one topic that one group has yet to consume.
#[derive(Debug)]
pub(crate) struct Backlog {
    pub(crate) kind: LossKind,
    pub(crate) topic: String,
    pub(crate) group: String,
    /// The group's position in each queue. In a queue that has no position here, all messages are unread.
    pub(crate) positions: QueuePositions,
}

impl Backlog {
    /// Returns a backlog for each subscription, except those of a broker's system groups. Those groups' positions do
    /// not reach the ends of their queues, so they would block pruning forever. The messages that they really need are
    /// reported by [`Broker::oldest_pending`].
    pub(crate) fn of_subscriptions(positions: PositionMap) -> Vec<Self> {
        let backlog = |(it, positions): (Subscription, _)| Self {
            kind: LossKind::Unread,
            topic: it.topic().to_owned(),
            group: it.group().to_owned(),
            positions,
        };
        positions.into_iter().filter(|(it, _)| !is_system_group(it.group())).map(backlog).collect()
    }
}

/// Returns true if the directory `config` has a file that only a broker creates. The JSON files that list the topics
/// and the groups' positions do not count, because mqsilo writes them too. Their `.bak` copies do count.
pub(crate) fn has_broker_run(config: &Path) -> Result<bool> {
    for name in [GROUPS, DELAY_POSITIONS, FILTERS, "timercheck"] {
        if fs::exists(&config.join(name))? {
            return Ok(true);
        }
    }
    for name in [GROUPS, DELAY_POSITIONS, TOPICS, POSITIONS, LMQ_POSITIONS] {
        if fs::exists(&backup_of(&config.join(name)))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The rules for refusing appends to a broker's store that the broker would discard or never deliver.
#[derive(Debug)]
pub(crate) struct Refusals {
    pub(crate) root: PathBuf,
    /// The file that shows that this store is a replica that a RocketMQ controller manages. If it is set, every append
    /// is refused, because the broker would cut the message off when it rejoins the other replicas.
    pub(crate) replica_sign: Option<PathBuf>,
    pub(crate) compacted_topics: BTreeSet<String>,
}

impl Refusals {
    #[cold]
    pub(crate) fn check(&self, topic: &str) -> Result<()> {
        if let Some(sign) = &self.replica_sign {
            let cause = "this store is a member of a controller's replica set. What is appended here is on no other replica, \
                         and the broker cuts it off when it joins them again. Send it through the master";
            return Err(Error::in_file(ErrorKind::Unsupported, sign, cause));
        }
        if self.compacted_topics.contains(topic) {
            let cause = format!(
                "the topic {topic} is compacted. A broker serves it from its `compaction` directory, which mqsilo does not \
                 write, so no consumer would get the message. Send it through the broker"
            );
            return Err(Error::in_file(ErrorKind::Unsupported, &self.root, cause));
        }
        Ok(())
    }
}
