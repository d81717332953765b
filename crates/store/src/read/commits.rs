//! Converts a reader's progress into new positions for a consumer group.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Reader;
use super::queue_cursor::QueueCursor;
use crate::change::{Change, Commit, Durability, Handle, Move, MoveRule, Outcome};
use crate::groups::file::Subscription;
use crate::groups::links::{ChangeCursor, Reached, ReaderLink};
use crate::sync::IgnorePoison;
use crate::{Error, ErrorKind, Group, Result};

/// Reading and committing.
impl Group {
    /// Returns a reader of all queues of a topic. Each queue starts at the group's position, or at its oldest message
    /// if the group has no position there.
    pub fn read_topic(&self, topic: &str) -> Reader {
        Reader::of_group(self, topic, None)
    }

    /// Returns a reader of one queue. It starts at the group's position, or at the oldest message if the group has
    /// none.
    pub fn read_queue(&self, topic: &str, queue_id: u32) -> Reader {
        Reader::of_group(self, topic, Some(queue_id))
    }

    /// Durably moves the group past all messages that `reader` has yielded or skipped, and
    /// [subscribes](Self::subscribe) the group to the topic. In a queue where another reader has already moved the
    /// group further, the position is unchanged.
    ///
    /// # Errors
    /// Fails with [`Conflict`](ErrorKind::Conflict) if the group was reset, moved back or removed while `reader` was
    /// open. Create a new reader in that case. Also fails if the store is read-only or closed, the reader belongs to
    /// another store, or the positions cannot be written.
    pub fn commit(&self, reader: &Reader) -> Result<()> {
        self.check_can_commit(reader)?;
        reader.commit_to(self, Durability::Now)
    }

    /// Like [`commit`](Self::commit), but never waits for the disk. The position is saved within about a second, and
    /// when the store closes.
    ///
    /// # Errors
    /// As for [`commit`](Self::commit), except for write errors, because this call writes nothing.
    pub fn commit_later(&self, reader: &Reader) -> Result<()> {
        self.check_can_commit(reader)?;
        reader.commit_to(self, Durability::Later)
    }

    pub(crate) fn advance_past(&self, reader: &Reader) -> Result<(Move, Arc<ReaderLink>, Reached)> {
        self.check_can_commit(reader).and_then(|()| reader.advance_of(self.name()))
    }

    fn check_can_commit(&self, reader: &Reader) -> Result<()> {
        self.handle().check_writable()?;
        let foreign = || Error::new(ErrorKind::InvalidInput, "the reader belongs to another store");
        reader.handle.is_same_store(self.handle()).then_some(()).ok_or_else(foreign)
    }
}

impl Reader {
    /// Returns a reader that starts at a group's positions.
    fn of_group(group: &Group, topic: &str, queue_id: Option<u32>) -> Self {
        let (subscription, mut link) = (Subscription::new(topic, group.name()), None);
        let starts = || link.insert(group.positions().table().link_at_positions(&subscription, queue_id)).confirmed();
        let mut reader = Self::new(group.handle(), group.positions(), topic, queue_id, starts);
        reader.links = Vec::from_iter(link.clone()).into();
        reader.own_link = link;
        reader
    }

    /// Prepares a transaction to advance `group` to this reader's positions. Returns three things: the change of
    /// positions, which applies only if the group is still where this reader expects it; the reader's in-memory record
    /// of what it has committed to the group; and the positions to put in that record if the transaction succeeds.
    pub(crate) fn advance_of(&self, group: &str) -> Result<(Move, Arc<ReaderLink>, Reached)> {
        // The topic was deleted while this reader had uncommitted messages. Another reader may have processed the same
        // messages, and the group's positions, which would show that, were deleted with the topic. Report a conflict,
        // or the results could be stored twice.
        if let Some(queue_id) = self.uncommitted_at_deletion {
            return Err(Error::of_position(group, &self.topic, queue_id, None));
        }
        let link = self.link_to(group).into_owned();
        let places = self.moved_since(link.transacted_mark());
        if places.iter().any(|place| !place.is_covered_by(place.position())) {
            let cause = "`until` has left out a message before one that the reader yielded, so no position covers what \
                it has read; make the reader from the group";
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        let reached = self.reached(&places);
        let bounds = link.bounds(&reached, places.iter().map(|place| (place.id, place.began_at())));
        let (group, topic, positions) = (group.to_owned(), self.topic.clone(), reached.positions.to_vec());
        Ok((
            Move { group, topic, generation: self.generation, positions, rule: MoveRule::Within(bounds) },
            link,
            reached,
        ))
    }

    /// Commits the reader's positions to `group` without a transaction. Such a commit never moves the group backwards.
    fn commit_to(&self, group: &Group, durability: Durability) -> Result<()> {
        let link = self.link_to(group.name());
        self.move_forward(&link, group.handle(), durability, true)
    }

    /// Commits the reader's positions to a consumer group, unless the reader's topic has been deleted. `link` names the
    /// group, and is the reader's record of what it has committed there. If `updates_link` is true, that record is
    /// updated whenever the group's positions were set in memory, even if saving them to disk then failed.
    fn move_forward(
        &self,
        link: &ReaderLink,
        through: &Handle,
        durability: Durability,
        updates_link: bool,
    ) -> Result<()> {
        let reached = self.reached(&self.moved_since(link.mark()));
        let commit = Commit {
            subscription: &link.subscription,
            generation: self.generation,
            changed: &reached.positions,
            all: &|| self.reached(&self.moved_since(None)).positions.into_vec(),
            reset_in: &|| link.reset_in(),
        };
        let mut outcome = Outcome::default();
        let result = through.apply_into(Change::Commit(&commit), durability, &mut outcome);
        if outcome.had_topic && updates_link {
            link.note_commit(&reached);
        }
        result
    }

    /// Commits the messages that the reader's filter has skipped, to the consumer group that the reader was created
    /// from. An application commits only after it receives a message, so while nothing matches the filter it never
    /// commits. The skipped messages would then count as unread, and keep old segments from being pruned.
    #[cold]
    pub(crate) fn commit_passed_over(&mut self) {
        let Some(link) = self.own_link.as_ref().filter(|_| self.commits_skipped) else { return };
        let key = &link.subscription;
        let table = self.positions.table();
        let is_all_committed = self.queues.iter().all(|place| place.is_covered_by(table.position(key, place.id)));
        if !is_all_committed || table.queues(key).is_none() || table.has_other_filter(link) {
            return;
        }
        drop(table);
        self.has_passed_over = false;
        // `link` records the positions that this reader's next `Transaction::advance` expects the group to have. Update
        // that record only if this reader itself committed the messages that it has returned so far. If another reader
        // committed them, that `advance` must still fail with a conflict, or the messages would be processed twice.
        let is_own_doing = self.queues.iter().all(|place| place.is_covered_by(link.confirmed_in(place.id)));
        // Errors are ignored because no caller waits for this commit. The application's next commit reports them.
        _ = self
            .handle
            .check_writable()
            .and_then(|()| self.move_forward(link, &self.handle, Durability::Later, is_own_doing));
    }

    /// Records that the reader's filter was set or changed. If the reader was created from a consumer group, also
    /// shares a description of the filter with the group. A reader does not commit skipped messages automatically while
    /// another reader of the group, with a different filter, may want them.
    pub(crate) fn note_filter(&mut self) {
        self.is_filtered = true;
        if let Some(link) = &self.own_link {
            link.set_filter(format!("{:?}", (&self.tags, &self.properties, self.since)));
        }
    }

    /// After the reader's topic was deleted, records whether the reader had uncommitted messages, and clears its links,
    /// which hold the positions that it has committed to each group. Call this before the queue cursors are dropped.
    pub(crate) fn restart_links(&mut self) {
        let links = self.links.get_mut().ignore_poison();
        let is_uncommitted = |place: &&QueueCursor| {
            place.position() > Some(place.began_at())
                && links.iter().all(|link| link.confirmed_in(place.id) < place.position())
        };
        self.uncommitted_at_deletion =
            self.uncommitted_at_deletion.or(self.queues.iter().find(is_uncommitted).map(|place| place.id));
        links.iter().for_each(|link| link.start_again());
    }

    /// Returns the record of what this reader has committed to `group`, creating it on first use.
    fn link_to(&self, group: &str) -> Cow<'_, Arc<ReaderLink>> {
        let is_to_group = |link: &&Arc<ReaderLink>| link.subscription.group() == group;
        if let Some(own) = self.own_link.as_ref().filter(is_to_group) {
            return Cow::Borrowed(own);
        }
        let mut links = self.links.lock().ignore_poison();
        Cow::Owned(links.iter().find(is_to_group).cloned().unwrap_or_else(|| {
            let link = self.positions.table().link(&Subscription::new(&self.topic, group), self.only);
            links.push(link.clone());
            link
        }))
    }

    /// Returns the cursors that have a position, sorted by queue id. If `since` identifies an earlier commit, those that
    /// have not moved since that commit may be omitted.
    #[inline(always)]
    fn moved_since<'r>(&'r self, since: Option<ChangeCursor>) -> SmallVec<[&'r QueueCursor; 2]> {
        let mut places = SmallVec::<[_; 2]>::new();
        let mut add = |place: &'r QueueCursor| {
            if place.position().is_some() {
                places.push(place);
            }
        };
        match since.and_then(|mark| self.moves.since(mark)) {
            Some(moved) => moved.iter().filter_map(|&index| self.queues.get(index)).for_each(&mut add),
            None => self.queues.iter().for_each(&mut add),
        }
        if places.len() > 1 {
            places.sort_unstable_by_key(|place| place.id);
            places.dedup_by_key(|place| place.id);
        }
        places
    }

    /// Returns the positions to commit for these cursors. A position past the end of its queue is omitted: a reader can
    /// be started there, but has then read nothing.
    #[inline(always)]
    fn reached(&self, places: &[&QueueCursor]) -> Reached {
        let is_deleted = || self.view.catalog.generation_of(&self.topic) != self.generation;
        let mut positions = SmallVec::new();
        for place in places {
            if let Some(position) = place.position().filter(|&it| it <= place.queue_end() || is_deleted()) {
                positions.push((place.id, position));
            }
        }
        Reached { positions, mark: self.moves.mark() }
    }
}
