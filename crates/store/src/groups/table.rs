//! The positions of all groups in memory, the rules for moving them, and what has changed since they were saved.

use std::cmp::Ordering::{Equal, Greater};
use std::sync::Arc;

use super::advances::Advances;
use super::file::{BROADCAST_SUFFIX, PositionFile, PositionMap, QueuePositions, Subscription};
use super::links::{ReaderLink, ReaderLinks};
use super::stored::{Steps, StoredPositions};
use crate::catalog::Catalog;
use crate::change::{Bounds, Commit, Move, MoveRule, Write};
use crate::jobs::visible_group;
use crate::{Error, PhysicalOffset, QueueOffset, Result};

/// Whether an update may only advance a consumer group's positions, or may also move them back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// A position that the group has already passed is ignored.
    Forward,
    Any,
}

#[derive(Debug)]
pub(crate) struct PositionTable {
    /// The positions, or an error if `consumerOffset.json` is corrupt. A corrupt file is never overwritten: operations
    /// on consumer groups return the error, and the rest of the store works.
    file: Result<PositionFile>,
    /// Counts the changes, so that a save knows whether the disk is up to date.
    version: u64,
    /// The value of `version` after the last transaction that set a position.
    transacted: u64,
    /// The value of `version` after the last position was set outside a transaction, or `None` once that is saved. Such
    /// a change has no record in the commit log, so a crash before the save loses it.
    unlogged: Option<u64>,
    /// The changes since the last save, to be appended to the journal, a file of the changes that `consumerOffset.json`
    /// lacks. `None` if `consumerOffset.json` must be rewritten instead, for example after a position has moved
    /// backwards or a subscription was removed.
    unsaved: Option<Steps>,
    links: ReaderLinks,
    /// True if loading moved some positions back to the ends of their queues.
    has_moved_back: bool,
}

/// Loading and saving.
impl PositionTable {
    /// Builds the table from the stored positions and those that later transactions have recorded in the log. Positions
    /// in deleted topics are dropped, and those past the end of a queue are moved back to that end.
    pub(super) fn new(stored: StoredPositions, advances: &Advances, catalog: &Catalog) -> Self {
        let StoredPositions { mut file, has_journal, has_notes, is_from_copy, .. } = stored;
        let has_advanced =
            file.as_mut().is_ok_and(|file| take_advances(file, advances, catalog.visible_end())) || has_notes;
        let mut table = Self {
            version: u64::from(has_advanced || ((has_journal || is_from_copy) && file.is_ok())),
            file,
            transacted: u64::from(has_advanced),
            unlogged: None,
            unsaved: None,
            links: ReaderLinks::default(),
            has_moved_back: false,
        };
        table.remove(|subscription| !catalog.admits(subscription.topic()));
        table.forget_deleted(catalog);
        let end_of = |topic: &str, id| catalog.queue(topic, id).map(|queue| queue.max_offset().get());
        table.has_moved_back = table.file.as_mut().is_ok_and(|file| !file.fit(end_of).is_empty());
        table.version += u64::from(table.has_moved_back);
        table
    }

    /// Drops the positions in deleted topics. They remain in `consumerOffset.json` if a crash came after the deletion
    /// but before that file was saved. A group that has read nothing stays subscribed to the topic, without positions,
    /// because it may have subscribed after the deletion.
    fn forget_deleted(&mut self, catalog: &Catalog) {
        let is_deleted = |topic: &str| catalog.deleted_before(topic).get() > 0 && !catalog.has_messages(topic);
        let Ok(file) = &mut self.file else { return };
        file.table.retain(|subscription, queues| {
            if queues.is_empty() || !is_deleted(subscription.topic()) {
                return true;
            }
            self.version += 1;
            std::mem::take(queues).values().all(|&offset| offset == QueueOffset::ZERO)
        });
    }

    /// Applies the positions that the transactions of a writer in another process have set.
    pub(crate) fn follow(&mut self, advances: &Advances) {
        if let Ok(file) = &mut self.file {
            advances.apply_to(file);
        }
    }

    pub(super) fn has_moved_back(&self) -> bool {
        self.has_moved_back
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn transacted_version(&self) -> u64 {
        self.transacted
    }

    /// Returns the position changes since the last save and the current value of the change counter `version`, and
    /// starts an empty list of changes. The changes are `None` if the whole positions file must be rewritten.
    pub(super) fn take_unsaved(&mut self) -> (Option<Steps>, u64) {
        (self.unsaved.replace(Steps::default()), self.version)
    }

    pub(super) fn note_saved(&mut self, version: u64) {
        self.unlogged.take_if(|unlogged| *unlogged <= version);
    }
}

/// Reading.
impl PositionTable {
    /// Returns all positions, or the reason why the stored file cannot be used.
    pub(crate) fn file(&self) -> Result<&PositionFile> {
        self.file.as_ref().map_err(Error::clone)
    }

    /// Returns a group's positions in a topic, or `None` if it has not subscribed.
    pub(crate) fn queues(&self, subscription: &Subscription) -> Option<&QueuePositions> {
        self.file.as_ref().ok()?.table.get(subscription)
    }

    pub(crate) fn position(&self, subscription: &Subscription, queue_id: u32) -> Option<QueueOffset> {
        self.file.as_ref().ok()?.position(subscription, queue_id)
    }

    /// Registers a new reader that starts at the group's positions, in one queue or with `None` in all. The returned
    /// link holds those positions, and is told if the group is reset.
    pub(crate) fn link_at_positions(&mut self, subscription: &Subscription, queue_id: Option<u32>) -> Arc<ReaderLink> {
        let positions = match queue_id {
            Some(id) => self.position(subscription, id).map(|offset| (id, offset)).into_iter().collect(),
            None => self.queues(subscription).cloned().unwrap_or_default(),
        };
        self.links.add(subscription, queue_id, Some(positions))
    }

    /// Registers a reader that commits to the group although it did not start at the group's positions. The returned
    /// link is shared with the reader, and records whether the group's position has since been reset.
    pub(crate) fn link(&mut self, subscription: &Subscription, queue_id: Option<u32>) -> Arc<ReaderLink> {
        self.links.add(subscription, queue_id, None)
    }

    /// Returns true if the reader that `link` belongs to shares its group and a queue with another open reader that has
    /// a different message filter. That reader may want messages that this one skips.
    pub(crate) fn has_other_filter(&self, link: &ReaderLink) -> bool {
        self.links.has_other_filter(&link.subscription, link)
    }
}

/// Changes outside transactions. A topic can be deleted, and even created again, after a change was prepared for it. To
/// detect that, the change carries the topic's generation, a number that differs between topics of the same name. It is
/// compared under the table's lock, so a deletion cannot come between the check and the change.
impl PositionTable {
    /// Fails if `consumerOffset.json` is corrupt, or if the group's position was reset while the committing reader was
    /// open, so that the commit would undo the reset.
    pub(crate) fn check_commit(&self, commit: &Commit<'_>) -> Result<()> {
        self.file()?;
        let key = commit.subscription;
        let conflict = |id| Error::of_position(key.group(), key.topic(), id, self.position(key, id));
        (commit.reset_in)().map_or(Ok(()), |queue_id| Err(conflict(queue_id)))
    }

    /// Moves a group forward to where its reader is. Returns false, and does nothing, if the reader's topic has been
    /// deleted.
    pub(crate) fn commit(&mut self, commit: &Commit<'_>, catalog: &Catalog) -> Result<bool> {
        self.check_commit(commit)?;
        let subscription = commit.subscription;
        let still_applies = match commit.generation {
            Some(_) => catalog.generation_of(subscription.topic()) == commit.generation,
            None => unit_codec::check_topic(subscription.topic()).is_ok(),
        };
        if still_applies {
            self.set_unlogged(subscription, commit.changed.iter().copied(), Direction::Forward);
        }
        Ok(still_applies)
    }

    /// Sets a group's positions, unless the topic has been deleted since `wanted` was created.
    pub(crate) fn move_group(&mut self, wanted: &Move, catalog: &Catalog) {
        if catalog.generation_of(&wanted.topic) == wanted.generation {
            self.note_reset(wanted);
            self.set_unlogged(
                &Subscription::new(&wanted.topic, &wanted.group),
                wanted.positions.iter().copied(),
                Direction::Any,
            );
        }
    }

    /// Sets positions without a record in the log. This subscribes the group even if there are no positions.
    pub(crate) fn set_unlogged(
        &mut self,
        subscription: &Subscription,
        positions: impl IntoIterator<Item = (u32, QueueOffset)>,
        direction: Direction,
    ) {
        let before = self.version;
        self.set(subscription, positions, direction);
        if self.version > before {
            self.unlogged = Some(self.version);
        }
    }

    /// Removes the subscriptions that `is_removed` selects. Later commits of their open readers fail, as after a reset.
    pub(crate) fn remove(&mut self, is_removed: impl Fn(&Subscription) -> bool) {
        let all = self.file.iter().flat_map(|file| file.table.keys());
        for subscription in Vec::from_iter(all.filter(|subscription| is_removed(subscription)).cloned()) {
            self.links.note_removal(&subscription);
            self.forget(&subscription);
        }
    }

    /// Removes all of a group's subscriptions, including those that a broker keeps for it as a broadcasting group, and
    /// those with which its work queue holds the messages of open jobs.
    pub(crate) fn remove_group(&mut self, group: &str) -> Result<()> {
        self.file()?;
        self.remove(|it| {
            let name = it.group();
            [Some(name), name.strip_suffix(BROADCAST_SUFFIX), Some(visible_group(name))].contains(&Some(group))
        });
        Ok(())
    }

    /// Removes all subscriptions to a topic that is being deleted. Does nothing if `consumerOffset.json` is corrupt.
    /// The subscriptions are then removed when the store is first opened after that file has been repaired.
    pub(crate) fn remove_topic(&mut self, topic: &str) {
        let from_topic = self.file.iter().flat_map(|file| file.table.range(Subscription::new(topic, "")..));
        let of_topic = from_topic.map(|(subscription, _)| subscription).take_while(|it| it.topic() == topic);
        for subscription in Vec::from_iter(of_topic.cloned()) {
            self.forget(&subscription);
        }
    }

    fn forget(&mut self, subscription: &Subscription) {
        if let Ok(file) = &mut self.file {
            file.table.remove(subscription);
            self.unsaved = None;
            self.version += 1;
        }
    }

    /// If `wanted` resets a group's positions, notifies the group's open readers of the affected queues. Their later
    /// commits then fail if they could undo the reset.
    fn note_reset(&self, wanted: &Move) {
        if matches!(wanted.rule, MoveRule::Reset) {
            let subscription = Subscription::new(&wanted.topic, &wanted.group);
            wanted.positions.iter().for_each(|&(queue_id, to)| self.links.note_reset(&subscription, queue_id, to));
        }
    }

    fn set(
        &mut self,
        subscription: &Subscription,
        positions: impl IntoIterator<Item = (u32, QueueOffset)>,
        direction: Direction,
    ) {
        let Self { file: Ok(file), version, unsaved, links, .. } = self else { return };
        let (queues, is_new) = match file.table.get_mut(subscription) {
            Some(queues) => (queues, false),
            None => (file.table.entry(subscription.clone()).or_default(), true),
        };
        for (id, offset) in positions {
            let from = match queues.get_mut(&id) {
                Some(position) if direction == Direction::Forward && *position > offset => continue,
                Some(position) => Some(std::mem::replace(position, offset)),
                None => queues.insert(id, offset),
            };
            *version += u64::from(from != Some(offset));
            match unsaved {
                Some(steps) if from < Some(offset) => steps.add(subscription, id, (from, offset)),
                _ if from > Some(offset) => {
                    *unsaved = None;
                    links.note_reset(subscription, id, offset);
                }
                _ => {}
            }
        }
        if is_new && queues.is_empty() {
            *version += 1;
            *unsaved = None;
        }
    }
}

/// Transactions.
impl PositionTable {
    /// Checks the changes of group positions that `write` requests (`write.moves`): each group's current position must
    /// satisfy the change's [`MoveRule`]. Returns the new positions, which the write must record in the commit log.
    ///
    /// `is_repeat` means that the transaction is a retry whose messages are all stored already. A group that is already
    /// past the requested position then causes no error.
    pub(crate) fn check_moves(&self, write: &Write<'_>, catalog: &Catalog, is_repeat: bool) -> Result<PositionMap> {
        let stores_messages = !write.messages.is_empty() && !is_repeat;
        let mut new = PositionMap::new();
        let mut moves_a_group = false;
        let mut already_there = None;
        for wanted in write.moves {
            if catalog.generation_of(&wanted.topic) != wanted.generation {
                wanted.check_may_be_void(stores_messages)?;
                continue;
            }
            let subscription = Subscription::new(&wanted.topic, &wanted.group);
            if let MoveRule::Within(bounds) = &wanted.rule {
                for &Bounds { queue_id, least, most } in bounds {
                    let found = self.position(&subscription, queue_id);
                    if found < least || (!is_repeat && most.is_some() && found > most) {
                        return Err(wanted.conflict(queue_id, found));
                    }
                }
            }
            for &(queue_id, next) in &wanted.positions {
                let earlier_move = new.get(&subscription).and_then(|queues| queues.get(&queue_id)).copied();
                let earlier_move = earlier_move.filter(|_| !matches!(wanted.rule, MoveRule::NotBack));
                let found = earlier_move.or(self.position(&subscription, queue_id));
                match (&wanted.rule, found.cmp(&Some(next))) {
                    (MoveRule::NotBack | MoveRule::Onward, Greater) if !is_repeat => {
                        return Err(wanted.conflict(queue_id, found));
                    }
                    (MoveRule::NotBack | MoveRule::Onward | MoveRule::Within(_), Greater) => continue,
                    (MoveRule::Onward, Equal) => already_there = Some((wanted, queue_id, found)),
                    (_, Equal) => {}
                    _ => moves_a_group = true,
                }
                // Put even an unchanged position into the transaction's log record if some position that was set
                // outside a transaction is not saved yet. This position may be that one, and exist only in memory. A
                // crash could then lose it but keep the transaction, and the group would read the processed messages
                // again.
                if found != Some(next) || self.unlogged.is_some() {
                    new.entry(subscription.clone()).or_default().insert(queue_id, next);
                }
            }
        }
        match already_there {
            Some((wanted, queue_id, found)) if stores_messages && !moves_a_group => {
                Err(wanted.conflict(queue_id, found))
            }
            _ => Ok(new),
        }
    }

    /// Updates the table in memory for a transaction that has been written to the commit log and ends at the offset
    /// `end`. `moves` are the changes of group positions that it requested, and `new` are the resulting positions,
    /// which [`check_moves`](Self::check_moves) returned.
    pub(crate) fn apply_moves(&mut self, moves: &[Move], new: &PositionMap, end: PhysicalOffset) {
        moves.iter().for_each(|wanted| self.note_reset(wanted));
        if new.is_empty() {
            return;
        }
        for (subscription, queues) in new {
            self.set(subscription, queues.iter().map(|(&id, &next)| (id, next)), Direction::Any);
        }
        if let Ok(file) = &mut self.file {
            file.set_log_offset(end);
        }
        if let Some(steps) = &mut self.unsaved {
            steps.set_log_offset(end);
        }
        self.version += 1;
        self.transacted = self.version;
    }
}

/// Applies to `file` the group positions that recovery found in the log's transactions, and returns whether `file`
/// changed. `file.log_offset()` says that the file includes all transactions up to that offset. If the log now ends
/// earlier, the offset is lowered to `log_end`. Otherwise new transactions would be written below it, and the next
/// recovery would skip them as already included.
fn take_advances(file: &mut PositionFile, advances: &Advances, log_end: PhysicalOffset) -> bool {
    let is_ahead = file.log_offset() > log_end;
    if is_ahead {
        file.set_log_offset(log_end);
    }
    advances.apply_to(file) || is_ahead
}
