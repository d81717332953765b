//! Checks a write against the store and appends it, all in one turn at the writer's lock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::condition::{Condition, new_positions};
use super::repeats::Repeats;
use crate::base::budget::{Budget, WhenFull};
use crate::broker::advances;
use crate::maintain::upkeep::UpkeepLock;
use crate::read::group::Move;
use crate::read::source::Source;
use crate::write::batch::{Batch, Grouping};
use crate::write::room::Room;
use crate::write::writer::{Contention, Writer};
use crate::{Error, ErrorKind, Message, Options, Receipt, Result};

#[derive(Debug)]
pub(crate) struct Committer {
    pub(crate) writer: Arc<Writer>,
    pub(crate) upkeep: Arc<UpkeepLock>,
    pub(super) source: Arc<Source>,
    dedup_window: Duration,
    budget: Option<Budget>,
}

#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) messages: &'a [Message<'a>],
    pub(super) conditions: &'a [Condition<'a>],
    pub(super) moves: &'a [Move],
    pub(super) grouping: Grouping,
    pub(super) contention: Contention,
}

enum Attempt {
    Done(Vec<Receipt>),
    Needs(Room),
}

impl Committer {
    pub(crate) fn new(writer: Arc<Writer>, upkeep: Arc<UpkeepLock>, source: Arc<Source>, options: &Options) -> Self {
        Self { writer, upkeep, source, dedup_window: options.dedup_window, budget: options.budget }
    }

    #[inline]
    pub(crate) fn append(&self, message: &Message<'_>, contention: Contention) -> Result<Receipt> {
        if self.budget.is_some() || message.given_dedup_id().is_some() {
            return self.append_checked(message, contention);
        }
        self.writer.append(message, contention, || self.clean_up())
    }

    #[inline(never)]
    fn append_checked(&self, message: &Message<'_>, contention: Contention) -> Result<Receipt> {
        let messages = std::slice::from_ref(message);
        Ok(self.commit(Request { messages, conditions: &[], moves: &[], grouping: Grouping::Single, contention })?[0])
    }

    pub(crate) fn append_batch(&self, messages: &[Message<'_>]) -> Result<Vec<Receipt>> {
        let (grouping, contention) = (Grouping::Batch, Contention::Nap);
        self.commit(Request { messages, conditions: &[], moves: &[], grouping, contention })
    }

    /// Returns a receipt for each message.
    pub(super) fn commit(&self, request: Request<'_>) -> Result<Vec<Receipt>> {
        let batch = self.writer.prepare(request.messages, request.grouping)?;
        loop {
            match self.attempt(request, &batch)? {
                Attempt::Done(receipts) => return Ok(receipts),
                Attempt::Needs(room) => self.upkeep.lock()?.make_room(room)?,
            }
        }
    }

    fn attempt(&self, request: Request<'_>, batch: &Batch<'_>) -> Result<Attempt> {
        let Request { messages, conditions, moves, grouping, contention } = request;
        let Source { current, positions, .. } = &*self.source;
        let view = current.view();
        let is_for = |topic: &str| {
            batch.routes().any(|route| route.topic() == topic)
                || conditions.iter().any(|condition| condition.topic() == topic)
                || moves.iter().any(|wanted| wanted.topic == topic)
        };
        let mut appending = self.writer.lock_for_append(contention, is_for, || self.clean_up())?;

        // Ids come first, since a transaction has usually made its own conditions false.
        let mut repeats = Repeats::find(messages, batch, &view, self.dedup_window)?;
        let is_repeat = grouping == Grouping::Transaction && repeats.are_all_stored;
        if is_repeat {
            repeats.extend_to_all(batch, &view)?;
        } else {
            conditions.iter().try_for_each(|condition| condition.check(&view))?;
        }
        let new_positions = new_positions(moves, &view, positions, is_repeat)?;
        let body = (!new_positions.is_empty()).then(|| serde_json::to_vec(&new_positions)).transpose();
        let body = body.map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))?;
        let record = body.as_deref().map(advances::message);
        let amended;
        let batch = if record.is_some() || !repeats.is_empty() {
            amended = batch
                .amended(|number| !repeats.contains(number), record.as_ref().map(|it| (&self.writer.encoder, it)))?;
            &amended
        } else {
            batch
        };

        appending.check_fits(batch)?;
        if let Some(budget) = self.budget {
            let needed = Room::needed_for(batch, &appending.dispatcher, view.log.end(), view.sizes);
            // Only a group that moves on can free room, so a segment is kept for the transactions that move one.
            let is_held_back = budget.when_full == WhenFull::Refuse && moves.is_empty() && batch.prepared().len() > 0;
            let asked = Room { bytes: needed.bytes + u64::from(is_held_back) * view.sizes.segment_bytes, ..needed };
            let Some(left) = appending.room.less(asked).and(appending.room.less(needed)) else {
                return Ok(Attempt::Needs(asked));
            };
            appending.room = left;
        }
        let written = appending.append_batch(batch, SystemTime::now())?;
        if !new_positions.is_empty() {
            let end = view.log.end();
            positions.advance(new_positions, end, || view.catalog.visible.set(end));
        }
        self.writer.announce(appending, batch);
        Ok(Attempt::Done(repeats.receipts(messages.len(), written)))
    }

    fn clean_up(&self) -> Result<()> {
        self.upkeep.lock()?.clear_way_for_append()
    }
}
