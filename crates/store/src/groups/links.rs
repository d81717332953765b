//! Links between open readers and groups. A link records the positions at which its reader last left the group, and
//! whether the group has been reset since.
//!
//! Links exist only in memory, like the readers that own them. Lock order: the table of positions first, then a link.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::file::{QueuePositions, Subscription};
use crate::QueueOffset;
use crate::change::Bounds;
use crate::sync::IgnorePoison;

/// A position in the list of queues that a reader has accessed (`read::ChangedQueues`). It lets the next commit include
/// only the queues that were read since.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChangeCursor {
    /// The id of the list that the position refers to. A list gets a new id when it is cleared.
    pub(crate) epoch: u64,
    /// The length of the list when this position was taken.
    pub(crate) moves: usize,
}

/// How far a reader has come at the time of a commit.
#[derive(Clone, Debug)]
pub(crate) struct Reached {
    /// The reader's positions by queue id, in at least those queues in which it has moved since its last commit.
    pub(crate) positions: SmallVec<[(u32, QueueOffset); 2]>,
    /// Where the reader's list of accessed queues ended.
    pub(crate) mark: Option<ChangeCursor>,
}

/// Records the positions that one open reader has committed to one group, and whether the group has been reset since.
#[derive(Debug)]
pub(crate) struct ReaderLink {
    pub(crate) subscription: Subscription,
    /// `None` for a reader of all the topic's queues.
    queue_id: Option<u32>,
    state: Mutex<LinkState>,
}

#[derive(Debug, Default)]
struct LinkState {
    /// The group's positions when the reader was created, advanced by each commit of the reader that is known to have
    /// succeeded.
    confirmed: QueuePositions,
    /// The group positions that the reader's newest transaction will set if it succeeds. `None` once the transaction is
    /// known to have succeeded or failed.
    in_flight: Option<QueuePositions>,
    /// The reader logs each access to a queue in a list. This is where that list ended at an earlier successful commit,
    /// so the next commit needs to include only the queues that were logged after this point.
    mark: Option<ChangeCursor>,
    /// Like `mark`, for the last successful transaction. A transaction cannot go by a plain commit's mark, because a
    /// crash could lose that commit and keep the transaction.
    transacted_mark: Option<ChangeCursor>,
    /// The id of a queue in which the group was reset after the link was created.
    reset_in: Option<u32>,
    /// True if the reader has not been asked for a message yet.
    is_unused: bool,
    /// Describes the reader's filter. It is equal for readers that skip the same messages, and empty without a filter.
    filter: String,
}

impl ReaderLink {
    /// Returns where the group must be for a transaction to advance it to `next`: at the positions that the reader last
    /// committed, or started from. `starts` has the queues to check, each with the offset at which the reader began in
    /// it. Where the reader knows of no position, the group must not be past that offset.
    ///
    /// The outcome of the reader's previous transaction may not be known yet. If `next` is past that transaction's
    /// target in any queue, the new transaction follows on from it, so the result includes that target. Otherwise the
    /// new transaction is a retry. It then gets the same result as the previous one did, so that at most one of the two
    /// succeeds.
    pub(crate) fn bounds(&self, next: &Reached, starts: impl Iterator<Item = (u32, QueueOffset)>) -> Vec<Bounds> {
        let LinkState { confirmed, in_flight, .. } = &*self.state();
        let target = |id: &u32| in_flight.as_ref().and_then(|it| it.get(id)).max(confirmed.get(id));
        let follows_on = in_flight.is_some() && next.positions.iter().any(|(id, next)| target(id) < Some(next));
        let bounds = |(queue_id, start)| {
            let least = if follows_on { target(&queue_id) } else { confirmed.get(&queue_id) }.copied();
            Bounds { queue_id, least, most: least.or(Some(start)) }
        };
        starts.map(bounds).collect()
    }

    pub(crate) fn note_in_flight(&self, reached: &Reached) {
        self.state().in_flight = Some(reached.positions.iter().copied().collect());
    }

    pub(crate) fn note_failure(&self) {
        self.state().in_flight = None;
    }

    /// Records that a commit outside a transaction has succeeded.
    pub(crate) fn note_commit(&self, reached: &Reached) {
        self.state().confirm(reached);
    }

    /// Records that a transaction has succeeded.
    pub(crate) fn note_transaction(&self, reached: &Reached) {
        let mut state = self.state();
        state.confirm(reached);
        state.transacted_mark = reached.mark;
    }

    /// Clears all state except the filter. This is for a reader whose topic was deleted, and which restarts at offset
    /// 0.
    pub(crate) fn start_again(&self) {
        let state = &mut *self.state();
        *state = LinkState { filter: std::mem::take(&mut state.filter), ..LinkState::default() };
    }

    pub(crate) fn note_use(&self) {
        self.state().is_unused = false;
    }

    pub(crate) fn confirmed(&self) -> QueuePositions {
        self.state().confirmed.clone()
    }

    pub(crate) fn mark(&self) -> Option<ChangeCursor> {
        self.state().mark
    }

    /// Returns the mark after which the queues of the next transaction were accessed. Returns `None` after a reset, so
    /// that the transaction checks every queue and notices it.
    pub(crate) fn transacted_mark(&self) -> Option<ChangeCursor> {
        let state = self.state();
        state.transacted_mark.filter(|_| state.reset_in.is_none())
    }

    pub(crate) fn confirmed_in(&self, queue_id: u32) -> Option<QueueOffset> {
        self.state().confirmed.get(&queue_id).copied()
    }

    pub(crate) fn reset_in(&self) -> Option<u32> {
        self.state().reset_in
    }

    pub(crate) fn set_filter(&self, filter: String) {
        self.state().filter = filter;
    }

    fn reads(&self, queue_id: u32) -> bool {
        self.queue_id.is_none_or(|own| own == queue_id)
    }

    fn state(&self) -> MutexGuard<'_, LinkState> {
        self.state.lock().ignore_poison()
    }
}

impl LinkState {
    fn confirm(&mut self, reached: &Reached) {
        for &(id, offset) in &reached.positions {
            let position = self.confirmed.entry(id).or_default();
            *position = offset.max(*position);
        }
        self.in_flight.take_if(|in_flight| in_flight.iter().all(|(id, next)| self.confirmed.get(id) >= Some(next)));
        self.mark = reached.mark;
    }
}

/// The links of all open readers.
#[derive(Debug, Default)]
pub(crate) struct ReaderLinks(HashMap<Subscription, Vec<Weak<ReaderLink>>>);

impl ReaderLinks {
    /// Creates and registers the record of what one reader commits to a consumer group. `start` holds the group's
    /// current positions if the reader is new and starts reading from them. It is `None` for a reader that was not
    /// created from the group.
    pub(crate) fn add(
        &mut self,
        subscription: &Subscription,
        queue_id: Option<u32>,
        start: Option<QueuePositions>,
    ) -> Arc<ReaderLink> {
        // Remove the links of dropped readers only when a collection is full, so that an insertion takes amortized
        // constant time.
        let is_open = |link: &Weak<ReaderLink>| link.strong_count() > 0;
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, links| links.iter().any(is_open));
            self.0.reserve(self.0.len());
        }
        let links = self.0.entry(subscription.clone()).or_default();
        if links.len() == links.capacity() {
            links.retain(is_open);
            links.reserve(links.len());
        }
        let state = Mutex::new(LinkState {
            is_unused: start.is_some(),
            confirmed: start.unwrap_or_default(),
            ..LinkState::default()
        });
        let link = Arc::new(ReaderLink { subscription: subscription.clone(), queue_id, state });
        links.push(Arc::downgrade(&link));
        link
    }

    /// Records that the group was reset to `to` in one queue, so that commits which could undo the reset fail.
    pub(crate) fn note_reset(&self, key: &Subscription, queue_id: u32, to: QueueOffset) {
        for link in self.open(key).filter(|link| link.reads(queue_id)) {
            let mut state = link.state();
            // A reader that has not read anything yet, and starts at or before `to`, will still read every message from
            // `to` on, so its commits cannot undo the reset.
            if !(state.is_unused && state.confirmed.get(&queue_id) <= Some(&to)) {
                state.reset_in = Some(queue_id);
            }
        }
    }

    /// Records that the subscription was removed, which counts as a reset for all its open readers.
    pub(crate) fn note_removal(&self, key: &Subscription) {
        self.open(key).for_each(|link| link.state().reset_in = Some(link.queue_id.unwrap_or(0)));
    }

    /// Returns true if another open reader of the group shares a queue with the reader that `own` tracks, but has a
    /// different message filter. The other reader may then want messages that this one skips.
    pub(crate) fn has_other_filter(&self, key: &Subscription, own: &ReaderLink) -> bool {
        let filter = own.state().filter.clone();
        self.open(key).any(|link| own.queue_id.is_none_or(|id| link.reads(id)) && link.state().filter != filter)
    }

    fn open(&self, key: &Subscription) -> impl Iterator<Item = Arc<ReaderLink>> {
        self.0.get(key).into_iter().flatten().filter_map(Weak::upgrade)
    }
}
