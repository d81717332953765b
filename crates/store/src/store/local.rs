//! Applies changes to the store's own files.

use std::path::PathBuf;
use std::sync::Arc;

use crate::budget::DiskBudget;
use crate::budget::footprint::Need;
use crate::budget::reserve::DiskReserve;
use crate::catalog::view::{Current, View};
use crate::change::{Change, Destination, Durability, Outcome, Write, WriteKind};
use crate::groups::file::Subscription;
use crate::groups::table::Direction;
use crate::jobs::is_hold_group;
use crate::upkeep::checkpoint::WritableParts;
use crate::upkeep::{Recording, UpkeepLock};
use crate::write::Attempt;
use crate::write::appending::{Appending, NewUnit, Units};
use crate::{Error, ErrorKind, PhysicalOffset, Receipt, Result};

/// Carries out the changes to a store that this process has opened for writing, on the store's own files.
#[derive(Debug)]
pub(crate) struct Local {
    pub(crate) parts: Arc<WritableParts>,
    pub(crate) upkeep: Arc<UpkeepLock>,
    pub(crate) budget: Option<DiskBudget>,
    /// Stays empty if there is a budget, which has a reserve of its own.
    pub(crate) reserve: DiskReserve,
}

impl Destination for Local {
    fn apply(&self, change: Change<'_>, durability: Durability, outcome: &mut Outcome) -> Result<()> {
        let WritableParts { view, positions, writer, .. } = &*self.parts;
        let saved = || if durability == Durability::Now { positions.save() } else { Ok(()) };
        match change {
            Change::Append(message) => {
                let write = Write::of(WriteKind::Single, std::slice::from_ref(message));
                self.write(&write, &mut [NewUnit::new(writer.prepare(&write, 0)?, &write)], durability, outcome)
            }
            Change::Write(write) => self.write_any(write, durability, outcome),
            Change::Sync => {
                outcome.sync_to = Some(whole_log(view, durability));
                Ok(())
            }
            Change::DeleteTopic(topic) => self.upkeep.lock()?.delete_topic(topic).map(|had| outcome.had_topic = had),
            Change::Prune(retention) => {
                self.upkeep.lock()?.prune(retention, Recording::AtOnce).map(|it| outcome.pruned = Some(it.into()))
            }
            Change::Commit(commit) => {
                outcome.had_topic = positions.table().commit(commit, &view.catalog)?;
                saved()
            }
            Change::MoveGroup(wanted) => {
                positions.table().move_group(wanted, &view.catalog);
                saved()
            }
            Change::Subscribe { group, topic } => {
                positions.table().set_unlogged(&Subscription::new(topic, group), [], Direction::Forward);
                if is_hold_group(group) {
                    self.reserve.reconsider();
                }
                saved()
            }
            Change::RemoveGroup(group) => {
                positions.table().remove_group(group)?;
                saved()
            }
        }
    }
}

impl Local {
    /// Stores a write, and first does any maintenance that the write has to wait for, such as pruning to make room.
    #[inline(always)]
    fn write<'m>(
        &self,
        write: &Write<'m>,
        units: &mut (impl Units<'m> + ?Sized),
        durability: Durability,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let Outcome { receipts, sync_to, .. } = outcome;
        loop {
            let take_room = |appending: &Appending, units: &[NewUnit<'_>]| match &self.budget {
                Some(budget) => budget.take_room(write, appending, units),
                None => (self.reserve.is_due(write, appending) && !units.is_empty()).then(Need::default),
            };
            let attempt = self.parts.writer.try_write(write, units, durability, take_room, receipts);
            let prepared = match (attempt, &self.budget) {
                (Ok(Attempt::Done), _) => break,
                (Ok(Attempt::AwaitsUpkeep), _) => self.upkeep.lock()?.clear_way_for_append(),
                (Ok(Attempt::AwaitsRoom(need)), Some(budget)) => budget.make_room(&mut *self.upkeep.lock()?, need),
                (Ok(Attempt::AwaitsRoom(_)), None) => self.reserve.fill(),
                (Err(error), _) => Err(error),
            };
            if let Err(error) = prepared
                && !(error.kind() == ErrorKind::DiskFull && self.reserve.spend_on(write)?)
            {
                return Err(error);
            }
        }
        // A sync never stops partway through the units of one write. Syncing to the end of the last new message
        // therefore also covers the write's internal units after it, such as its consumer group positions. If the write
        // stored no new message, its success can rest on an earlier write, such as the one that it duplicates, so the
        // whole log is synced.
        let end =
            || receipts.iter().rfind(|it| !it.is_duplicate()).map_or_else(|| self.parts.view.log.end(), Receipt::end);
        *sync_to = (durability != Durability::Later).then(end);
        Ok(())
    }

    /// Makes everything durable and ends all writing. Every step is attempted, and the first failure is returned.
    pub(super) fn close(&self) -> Result<()> {
        let WritableParts { writer, syncer, positions, .. } = &*self.parts;
        if let Ok(mut appending) = writer.lock() {
            appending.begin_closing();
        }
        // The last checkpoint may need the space. If the file stays, the next opening removes it.
        drop(self.reserve.release());
        // Sync the log first, because it must be durable even if the disk is too full for the rest.
        let synced = syncer.sync();
        let closed = self.upkeep.lock().and_then(|mut upkeep| upkeep.close(synced.is_ok()));
        let outcome = synced.and(closed).and(positions.close());
        writer.close();
        outcome
    }

    /// Stores a write with any number of messages. It is never inlined, so that the copy of the write path that the
    /// compiler generates for it stays out of the code for a single append.
    #[inline(never)]
    fn write_any(&self, write: &Write<'_>, durability: Durability, outcome: &mut Outcome) -> Result<()> {
        self.write(write, &mut *self.parts.writer.prepare_all(write)?, durability, outcome)
    }
}

/// Handles the changes that are requested of a read-only store. A sync is allowed, and makes the log durable although
/// another process has written it. Every other change is refused.
#[derive(Debug)]
pub(super) struct ReadOnly {
    pub(super) root: PathBuf,
    pub(super) current: Arc<Current>,
}

impl Destination for ReadOnly {
    fn apply(&self, change: Change<'_>, durability: Durability, outcome: &mut Outcome) -> Result<()> {
        let Change::Sync = change else { return Err(Error::read_only(&self.root)) };
        outcome.sync_to = Some(whole_log(&self.current.view(), durability));
        Ok(())
    }
}

/// Returns the target offset for a sync of the whole log. A blocking sync gets `u64::MAX`, which stands for everything
/// written. An asynchronous sync gets the log's current end, because its future resolves only once the log is durable
/// up to the target.
fn whole_log(view: &View, durability: Durability) -> PhysicalOffset {
    if durability == Durability::Awaited { view.log.end() } else { PhysicalOffset::new(u64::MAX) }
}
