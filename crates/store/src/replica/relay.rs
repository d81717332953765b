//! Sends a store's changes to its cluster. They come back through another handle to the same store, once they are
//! agreed on.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::ages::Ages;
use crate::change::{Bounds, Change, Commit, Destination, Durability, Move, MoveRule, Outcome, Write, WriteKind};
use crate::clock::is_ahead;
use crate::groups::file::Subscription;
use crate::units::POSITIONS_TOPIC;
use crate::upkeep::prune::NewestTimes;
use crate::{
    AdminRecord, CLUSTER_TOPIC, ChangeRecord, Error, ErrorKind, PhysicalOffset, Pruned, Receipt, Result, Retention,
    Store, Timestamp, WriteRecord,
};

/// What a node's store did with a change.
#[derive(Debug, Default)]
pub struct Applied {
    /// One receipt for each message.
    pub receipts: SmallVec<[Receipt; 1]>,
    /// True if the change was the deletion of a topic, and that topic existed.
    pub had_topic: bool,
}

/// Resolves once a change is durable in the cluster, and has been applied to this node's store.
pub type Submitted = Pin<Box<dyn Future<Output = Result<Applied>> + Send>>;

/// Carries changes to a cluster. `mqsilo-cluster` implements it.
pub trait Relay: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Proposes a change without blocking. The change goes ahead even if the future is dropped.
    fn submit(&self, change: &ChangeRecord<'_>) -> Submitted;

    /// Proposes a change whose outcome no one waits for. A later change with the same `key` may replace it.
    ///
    /// # Errors
    /// The change was refused at once.
    fn submit_later(&self, change: &ChangeRecord<'_>, key: String) -> Result<()>;

    /// Proposes a change, and waits for its outcome.
    ///
    /// # Errors
    /// The change was refused, or the cluster has not answered in time.
    fn call(&self, change: &ChangeRecord<'_>) -> Result<Applied>;

    /// Returns the reason why the relay takes no more changes, if it has stopped.
    fn ended(&self) -> Option<Error>;

    /// Returns true if the relay takes changes only for as long as its node is the leader.
    fn is_leading(&self) -> bool;

    /// Returns a time that the clocks of a majority of the nodes have reached.
    ///
    /// # Errors
    /// Too few nodes have answered in time.
    fn time(&self) -> Result<Timestamp>;

    /// Returns true if the cluster refuses appends because its disk budget is used up.
    fn is_over_budget(&self) -> bool;
}

/// Carries out a store handle's changes by proposing them to a cluster, instead of writing to the store's files.
#[derive(Debug)]
pub(super) struct Relayed {
    pub(super) relay: Arc<dyn Relay>,
    /// The node's own store. It is only read here.
    pub(super) store: Store,
}

impl Destination for Relayed {
    fn apply(&self, change: Change<'_>, durability: Durability, outcome: &mut Outcome) -> Result<()> {
        *outcome = match change {
            Change::Append(message) => {
                self.write(&Write::of(WriteKind::Single, std::slice::from_ref(message)), durability)
            }
            Change::Write(write) => self.write(write, durability),
            Change::Commit(commit) => self.move_group(&self.as_move(commit)?, durability),
            Change::MoveGroup(wanted) => self.move_group(wanted, durability),
            Change::Subscribe { group, topic } => self.administer(AdminRecord::Subscribe { group, topic }),
            Change::RemoveGroup(group) => self.administer(AdminRecord::RemoveGroup(group)),
            Change::DeleteTopic(topic) => self.administer(AdminRecord::DeleteTopic(topic)),
            Change::Prune(retention) => {
                Ok(Outcome { pruned: Some(self.prune(retention)?.into()), ..Outcome::default() })
            }
            // The cluster has made every acknowledged write durable, so nothing needs syncing. Asking for a sync up to
            // offset 0 writes nothing, but still returns an error if this node's commit log has failed.
            Change::Sync => Ok(Outcome { sync_to: Some(PhysicalOffset::ZERO), ..Outcome::default() }),
        }?;
        Ok(())
    }

    fn ended(&self) -> Option<Error> {
        self.relay.ended()
    }

    fn is_leading(&self) -> bool {
        self.relay.is_leading()
    }

    fn is_over_budget(&self) -> bool {
        self.relay.is_over_budget()
    }
}

impl Relayed {
    /// Validates a write here, so that an invalid one never reaches the cluster, and then proposes it.
    fn write(&self, write: &Write<'_>, durability: Durability) -> Result<Outcome> {
        if let Some(own) = write.messages.iter().find(|it| [CLUSTER_TOPIC, POSITIONS_TOPIC].contains(&it.topic())) {
            return Err(Error::new(ErrorKind::InvalidInput, format!("the topic {} is the cluster's own", own.topic())));
        }
        let parts = &self.store.local()?.parts;
        (0..write.messages.len()).try_for_each(|number| parts.writer.prepare(write, number).map(drop))?;
        let record = match (write.kind, write.messages) {
            (WriteKind::Single, [message]) => ChangeRecord::Append(message.clone()),
            _ => ChangeRecord::Write(WriteRecord::encode(write, &parts.view.catalog)?),
        };
        if durability == Durability::Awaited {
            let submitted = self.relay.submit(&record);
            return Ok(Outcome {
                in_flight: Some(Box::pin(async { Ok(submitted.await?.receipts) })),
                ..Outcome::default()
            });
        }
        Ok(Outcome { receipts: self.relay.call(&record)?.receipts, ..Outcome::default() })
    }

    /// Turns a reader's commit into a conditional update of its group's positions. The condition is that the group is
    /// still at or past the positions that this node's store holds for it now. If the cluster has reset the group to an
    /// earlier position and this node has not applied that reset yet, the condition fails, so the commit cannot undo
    /// the reset.
    fn as_move(&self, commit: &Commit<'_>) -> Result<Move> {
        let subscription = commit.subscription;
        let positions = (commit.all)();
        let table = self.store.positions.table();
        table.check_commit(commit)?;
        let bounds =
            |&(queue_id, _): &(u32, _)| Bounds { queue_id, least: table.position(subscription, queue_id), most: None };
        let rule = MoveRule::Within(positions.iter().map(bounds).collect());
        Ok(Move {
            group: subscription.group().to_owned(),
            topic: subscription.topic().to_owned(),
            generation: commit.generation,
            positions,
            rule,
        })
    }

    /// Proposes a commit or a reset as a transaction without messages, so that every node's log records it.
    fn move_group(&self, wanted: &Move, durability: Durability) -> Result<Outcome> {
        let (group, topic) = (&*wanted.group, &*wanted.topic);
        let view = self.store.view();
        let subscribes = wanted.positions.is_empty()
            && self.store.positions.table().queues(&Subscription::new(topic, group)).is_none()
            && (view.catalog.has_messages(topic) || unit_codec::check_topic(topic).is_ok());
        let record = if subscribes {
            ChangeRecord::Admin(AdminRecord::Subscribe { group, topic })
        } else {
            let write = Write { moves: std::slice::from_ref(wanted), ..Write::of(WriteKind::Transaction, &[]) };
            ChangeRecord::Write(WriteRecord::encode(&write, &view.catalog)?)
        };
        if durability == Durability::Later {
            let queues = Vec::from_iter(wanted.positions.iter().map(|(queue_id, _)| queue_id));
            self.relay.submit_later(&record, format!("{topic}@{group}{queues:?}"))?;
        } else {
            self.relay.call(&record)?;
        }
        Ok(Outcome { had_topic: true, ..Outcome::default() })
    }

    fn administer(&self, record: AdminRecord<'_>) -> Result<Outcome> {
        Ok(Outcome { had_topic: self.relay.call(&ChangeRecord::Admin(record))?.had_topic, ..Outcome::default() })
    }

    /// Computes the log offset before which `retention` allows segments to be dropped, and
    /// proposes that offset to the cluster. Unless `retention` allows dropping unread messages, each node then keeps
    /// those segments before the offset that its consumer groups have yet to read.
    fn prune(&self, retention: &Retention) -> Result<Pruned> {
        let store = &self.store;
        self.ended().map_or_else(|| store.handle.check_writable(), Err)?;
        let old_before = retention.keep_for.map(|age| self.end_of_segments_older_than(age)).transpose()?;
        let drop_before = retention.drop_before.max(old_before.unwrap_or(PhysicalOffset::ZERO));
        let retention = &Retention { keep_for: None, drop_before, ..retention.clone() };
        let mut pruned = store.prune_plan(retention)?;
        let before = store.prune_plan(&retention.clone().drop_unread(true))?.log_start;
        if !pruned.files.is_empty() || before > store.held_range().end {
            self.administer(AdminRecord::Prune { before, drop_unread: retention.drop_unread })?;
        }
        if store.log_range().start < pruned.log_start {
            pruned = Pruned { files: Vec::new(), bytes: 0, ..store.prune_plan(retention)? };
        }
        Ok(Pruned { log_start: store.log_range().start, ..pruned })
    }

    /// Returns the end of the leading segments whose messages are all older than `age` by the majority's clocks.
    fn end_of_segments_older_than(&self, age: Duration) -> Result<PhysicalOffset> {
        let (view, now) = (self.store.view(), self.relay.time()?);
        let (ages, mut newest, mut end) = (Ages::at(now), NewestTimes::default(), view.log.start());
        for segment in view.log.segments().iter().take_while(|segment| segment.end < view.log.end()) {
            if !newest.is_older(&view, segment, &ages, ages.cutoff(age))? {
                break;
            }
            end = segment.end;
        }
        // If all clocks have stepped forward together, only the store's own record of that step shows the true ages.
        let is_behind = is_ahead(now.as_millis(), self.store.clock().wall().as_millis());
        if end > view.log.start() && !is_behind {
            end = end.min(self.store.prune_plan(&Retention::new().keep_for(age).drop_unread(true))?.log_start);
        }
        Ok(end)
    }
}
