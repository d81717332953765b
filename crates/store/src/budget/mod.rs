//! The disk budget: a hard limit on the space that a store's directory takes.
//!
//! Measuring the directory is slow, so it is measured only now and then, and each append subtracts what it needs from
//! the [`Room`] that was free at that time. When the room is used up, the directory is measured again, and old segments
//! are dropped if the budget allows it.

pub(crate) mod examine;
pub(crate) mod footprint;
pub(crate) mod reserve;
pub(crate) mod sizes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use self::examine::{Finding, start_without_excess};
use self::footprint::{Footprint, Need, Room, discard_saved_derived_dirs};
use crate::change::{Urgency, Write};
use crate::dir::state_file::Sizes;
use crate::error::unless_disk_full;
use crate::options::{Budget, WhenFull};
use crate::sync::IgnorePoison;
use crate::upkeep::checkpoint::WritableParts;
use crate::upkeep::{Recording, Upkeep};
use crate::write::appending::{Appending, NewUnit};
use crate::{Error, ErrorKind, PhysicalOffset, Result};

pub(crate) const TOO_FULL_TO_RESIZE: &str =
    "the disk was too full to make the files smaller for the budget; make room, and open the store again";
/// How many times an append retries, `IN_USE_WAIT` apart, when it needs the disk space of a deleted segment that is
/// still memory-mapped. That space is freed only when the segment is unmapped. The store itself keeps such a segment
/// mapped only briefly (to sync it, read it, or release it once it is full), so the retries run out only if the
/// application holds a message from it. If an earlier write is still waiting for space, the append does not retry.
const IN_USE_WAITS: u32 = 200;
const IN_USE_WAIT: Duration = Duration::from_millis(5);

/// Enforces the budget of one writable store. The methods that take an [`Upkeep`] run under the upkeep lock, which
/// serializes checkpoints, pruning and topic deletions.
#[derive(Debug)]
pub(crate) struct DiskBudget {
    budget: Budget,
    parts: Arc<WritableParts>,
    /// How many more bytes appends may write, and how many more queues they may create, before the disk usage of the
    /// store's directory must be measured again. No other lock is taken while this one is held.
    room: Mutex<Room>,
    /// True if a write was refused for lack of room, and no room has been found since.
    is_used_up: AtomicBool,
    /// True if the store had a work queue when it was last measured, so that it needs a reserve for copying jobs.
    has_work_queue: AtomicBool,
    /// Locked only by a thread that already holds the lock on [`Upkeep`], which serializes checkpoints, pruning and
    /// topic deletions.
    state: Mutex<BudgetState>,
}

#[derive(Debug, Default)]
struct BudgetState {
    /// The disk space that refused writes are waiting for. The key is the set of consumer groups that the write
    /// advances or names in `Transaction::on_behalf_of`, and is empty for a plain append. The value is what the last
    /// refused write with that key needed.
    awaited: BTreeMap<BTreeSet<String>, Room>,
    /// If the store was already over its budget when it was opened, the log's end offset at that time. Otherwise zero.
    inherited_end: PhysicalOffset,
    /// True if the budget requires smaller queue and index files, but the disk was too full to resize them when the
    /// store was opened.
    awaits_smaller_files: bool,
}

impl DiskBudget {
    pub(crate) fn new(budget: Budget, parts: Arc<WritableParts>) -> Self {
        let (is_used_up, has_work_queue) = Default::default();
        Self { budget, parts, room: Mutex::default(), is_used_up, has_work_queue, state: Mutex::default() }
    }

    /// Subtracts the disk space that a write's messages need from `self.room`, the space known to be left in the
    /// budget, and returns `None`. If the messages do not fit, subtracts nothing and returns the space that must be
    /// made available first. The caller must hold the lock that serializes appends.
    #[inline]
    pub(crate) fn take_room(&self, write: &Write<'_>, appending: &Appending, units: &[NewUnit<'_>]) -> Option<Need> {
        let sizes = self.parts.view.sizes;
        let needed = Room::needed_for(units, appending, sizes);
        let refuses = self.budget.when_full == WhenFull::Refuse;
        // Under `WhenFull::Refuse`, a segment is dropped only after the consumer groups have read it, so space is freed
        // only when a group's position advances. Plain appends must therefore leave part of the budget unused, as a
        // reserve for the transactions that advance a group.
        let footprint = || Footprint::of(Sizes { segment_bytes: appending.appender().fill_bytes(), ..sizes });
        let reserve = match write.urgency() {
            _ if !refuses || units.is_empty() => 0,
            Urgency::Plain => {
                footprint().kept_from_appends(self.budget.bytes, self.has_work_queue.load(Ordering::Relaxed))
            }
            Urgency::Routine => footprint().kept_for_copies(self.budget.bytes),
            Urgency::FreesRoom => 0,
        };
        if needed == Room::default() && reserve == 0 {
            return None;
        }
        let asked = Room { bytes: needed.bytes + reserve, ..needed };
        let mut room = self.room.lock().ignore_poison();
        if let Some(left) = room.less(asked).and(room.less(needed)) {
            *room = left;
            return None;
        }
        let groups = write.moves.iter().map(|wanted| wanted.group.as_str()).chain(write.on_behalf_of);
        Some(Need { room: asked, groups: groups.filter(|_| refuses).map(str::to_owned).collect() })
    }

    pub(crate) fn is_used_up(&self) -> bool {
        self.is_used_up.load(Ordering::Acquire)
    }

    /// Drops the oldest segments for as long as the log alone exceeds the budget, except those with messages that must
    /// be kept. Opening does this before it resizes the queues and the index, so that it has less to copy.
    pub(crate) fn drop_excess(&self, upkeep: &mut Upkeep) -> Result<()> {
        let start = start_without_excess(&self.parts, self.budget)?;
        if start > self.parts.view.log.start() {
            upkeep.drop_before(start, None, Recording::AtOnce)?;
        }
        Ok(())
    }

    pub(crate) fn note_failed_resize(&self) {
        self.state.lock().ignore_poison().awaits_smaller_files = true;
    }

    /// Brings a store that has just been opened within its budget, and returns warnings. If that is impossible the
    /// store still opens, so that its consumer groups can read the old messages, which can then be dropped.
    /// `first_start` is the log's start offset from before opening dropped any segment.
    pub(crate) fn enter(&self, upkeep: &mut Upkeep, first_start: PhysicalOffset) -> Vec<String> {
        let log = &self.parts.view.log;
        let mut warnings = Vec::new();
        if let Err(cause) = self.make_room(upkeep, Need::default()) {
            self.state.lock().ignore_poison().inherited_end = log.end();
            warnings.push(cause.to_string());
        }
        if log.start() > first_start && self.budget.when_full == WhenFull::DropOldest {
            warnings.push(format!(
                "the log before offset {} was dropped, read or not, to fit the disk budget",
                log.start()
            ));
        }
        warnings
    }

    /// Frees the disk space that a write needs, or fails with the reason why that is impossible.
    pub(crate) fn make_room(&self, upkeep: &mut Upkeep, need: Need) -> Result<()> {
        let state = &mut *self.state.lock().ignore_poison();
        let outcome = self.free(upkeep, state, &need).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::OverBudget if state.awaits_smaller_files => {
                Error::in_file(ErrorKind::DiskFull, &self.parts.paths.root, TOO_FULL_TO_RESIZE)
            }
            _ => error,
        });
        if is_refusal(&outcome) {
            state.awaited.insert(need.groups, need.room);
        } else if need.groups.is_empty() {
            state.awaited.clear();
        } else {
            state.awaited.remove(&need.groups);
        }
        self.tell_waiters(state.awaited.is_empty());
        *self.room.lock().ignore_poison() = outcome?;
        Ok(())
    }

    /// Tries again to free the room that refused writes are waiting for, and wakes their threads if it succeeds. Errors
    /// are ignored here, because each write reports them when it is retried.
    pub(crate) fn make_awaited_room(&self, upkeep: &mut Upkeep) {
        let for_appends = self.state.lock().ignore_poison().awaited.get(&BTreeSet::new()).copied();
        if let Some(room) = for_appends {
            drop(self.make_room(upkeep, Need { room, groups: BTreeSet::new() }));
        }
        // A transaction that advances a consumer group may use a part of the budget that plain appends must leave free,
        // so it can fit when they do not. Wake such a transaction if it fits now, but leave it in `awaited` until its
        // retry succeeds. Otherwise, if an append were refused before the transaction's thread ran, `is_used_up` would
        // be set again and nothing would wake that thread.
        let state = &mut *self.state.lock().ignore_poison();
        for (groups, room) in state.awaited.clone().into_iter().filter(|(groups, _)| !groups.is_empty()) {
            if !is_refusal(&self.free(upkeep, state, &Need { room, groups })) {
                self.tell_waiters(true);
            }
        }
    }

    fn tell_waiters(&self, has_room: bool) {
        self.is_used_up.store(!has_room, Ordering::Release);
        self.parts.waiters.room.notify();
    }

    /// Deletes files until the budget has space for `need`. Returns how much appends may then use before the disk usage
    /// must be measured again.
    fn free(&self, upkeep: &mut Upkeep, state: &mut BudgetState, need: &Need) -> Result<Room> {
        // Set the space available to appends to zero, so that no append creates a file while the disk usage is
        // measured. An append that was granted its space earlier may still be running. `seal_overfull_segment` takes
        // the lock that serializes appends, and so also waits for that append to finish.
        *self.room.lock().ignore_poison() = Room::default();
        unless_disk_full(self.parts.writer.seal_overfull_segment())?;
        let mut waits_left: u32 = if state.awaited.is_empty() { IN_USE_WAITS } else { 0 };
        let has_work_queue = self.budget.when_full == WhenFull::Refuse && self.parts.positions.has_work_queue();
        self.has_work_queue.store(has_work_queue, Ordering::Relaxed);
        loop {
            match examine::examine(&self.parts, self.budget, need, state.inherited_end, has_work_queue)? {
                Finding::Fits(room) => return Ok(room),
                Finding::Overdraft(room) => {
                    // The write is allowed although it exceeds the budget. Add an entry to `awaited`, as if a write had
                    // been refused, so that the background thread keeps trying to free space. Segments are then dropped
                    // once the consumer groups have read them, even if nothing more is appended.
                    state.awaited.entry(BTreeSet::new()).or_default();
                    return Ok(room);
                }
                Finding::InUse(refusal) => {
                    waits_left = waits_left.checked_sub(1).ok_or(refusal)?;
                    self.parts.view.log.sync()?;
                    self.parts.waiters.synced.notify();
                    std::thread::sleep(IN_USE_WAIT);
                }
                Finding::DiscardSaved => discard_saved_derived_dirs(&self.parts.paths)?,
                Finding::DropBefore(start) => drop(upkeep.drop_before(start, None, Recording::ByNextTick)?),
            }
        }
    }
}

fn is_refusal(outcome: &Result<Room>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OverBudget)
}
