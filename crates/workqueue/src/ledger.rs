//! The *ledger*: where each job of a work queue is, in memory and in the store.
//!
//! A job is either in a [lane](crate::lanes) or [active](crate::active). Every change is first made to an active job in
//! memory, and [`Ledger::flush`] then records it. If the store has no room for the record, the change stays in memory,
//! so jobs can still run and end. The ledger knows nothing about workers, and also serves a queue that is not open.

mod acknowledging;
mod adding;
mod controls;
mod copying;
mod listing;
mod loading;
mod lookup;
mod releasing;
mod serving;
mod turning;
mod writing;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use foldhash::HashMap;
use mqsilo::{PhysicalOffset, Store, StoredMessage, Timestamp};

pub(crate) use self::controls::{Action, act_on_all};
pub(crate) use self::listing::without_repeats;
pub(crate) use self::serving::Served;
use crate::active::{Active, Entry};
use crate::job::Job;
use crate::lanes::{LaneId, Lanes, Place, intact_at};
use crate::record::properties_fit;
use crate::recurring::Progress;
use crate::stamp::JobState;
use crate::{Error, Result};

/// The most jobs that one transaction, or one step under the queue's lock, deals with.
pub(crate) const MAX_BATCH_JOBS: usize = 256;

#[derive(Debug)]
pub(crate) struct Ledger {
    pub(crate) lanes: Lanes,
    pub(crate) active: Active,
    /// The changes that have not been written to the store yet, by the job's number.
    pending: HashMap<u64, Pending>,
    /// The keys of `pending`, in the order in which they must be recorded.
    order: VecDeque<u64>,
    /// For each recurring job, its progress and the note that records it.
    recurring: BTreeMap<String, (Progress, Place)>,
    /// Why the last write was refused, if the store had no room for it. Writing then pauses until
    /// [`resume`](Self::resume), because each refusal can take milliseconds.
    shortage: Option<Error>,
    /// True if notes in the journal stand in for moves of the group, since the last note that ends their effect.
    pub(crate) has_deferred_moves: bool,
    /// True if the groups have ever been moved without a record.
    has_lacked_room: bool,
    /// True if a write has failed in a way that may have left the memory different from the store. The ledger must then
    /// be loaded again.
    pub(crate) is_stale: bool,
    /// If several instances can write the store and this one is active, the offset at which [`TERMS`] must end for its
    /// writes to be stored.
    ///
    /// [`TERMS`]: crate::lanes::TERMS
    pub(crate) term: Option<u64>,
    /// How many of the records that loading needed were damaged or missing.
    pub(crate) lost_records: u64,
    /// The highest [turn](crate::stamp::Stamp::turn) so far.
    last_turn: u64,
    /// The time range in which no job is due to leave its lane of the timing wheel.
    wheel_idle: Range<Timestamp>,
    /// Once this many jobs wait in memory, further ones wait in lanes.
    max_in_memory: usize,
    /// The size at which a transaction takes no further job.
    pub(crate) batch_bytes: usize,
    /// The limit on the combined size of the body and the properties of a job that is copied.
    max_contents_bytes: usize,
    /// The offset of the newest record that this ledger has written.
    pub(crate) written_to: PhysicalOffset,
    segment_bytes: u64,
    allowance: copying::Allowance,
    overtaking: copying::Overtaking,
}

/// What is left to record about an active job.
#[derive(Debug, Default)]
pub(crate) struct Pending {
    /// Set if the job has just been taken out of its lane.
    taken_from: Option<Taken>,
    /// False if the job's state is recorded, so that the change can be dropped if the job cannot be copied.
    is_needed: bool,
    /// True if the job's contents should be copied to the journal, so that their old message can be released.
    pub(crate) wants_copy: bool,
    /// True if the job may go to a lane, should too many jobs be in memory.
    pub(crate) may_leave: bool,
    /// True if the job's note may stand in for the move of the group past the job, which costs more than the note.
    pub(crate) defers_move: bool,
    /// True if the change must be in the same transaction as the one before it.
    is_tied: bool,
    /// The job's contents, if they are at hand. They are not kept for long, since they keep their segment on the disk.
    pub(crate) message: Option<StoredMessage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Taken {
    Front,
    Middle,
}

impl Ledger {
    /// Changes an active job in memory, and returns the options for recording the change.
    pub(crate) fn change(&mut self, number: u64, change: impl FnOnce(&mut Entry)) -> &mut Pending {
        self.active.update(number, change);
        let pending = self.pending.entry(number).or_insert_with(|| {
            self.order.push_back(number);
            Pending::default()
        });
        (pending.is_needed, pending.may_leave) = (true, false);
        pending
    }

    /// Makes a job active that has been popped from its lane.
    pub(crate) fn activate(&mut self, job: Job) -> &mut Pending {
        self.activate_from(job, Taken::Front)
    }

    fn activate_from(&mut self, job: Job, from: Taken) -> &mut Pending {
        let number = job.stamp.number;
        // The job can be active already if the group was moved back. It then stays one job.
        if self.active.get(number).is_some() {
            return self.change(number, |_| {});
        }
        self.active.insert(&job, self.lanes.names.place_of(&job.message), None);
        let pending = self.change(number, |_| {});
        (pending.taken_from, pending.message) = (Some(from), Some(job.message));
        pending
    }

    /// Makes a job active that is anywhere in its lane.
    fn take_out(&mut self, store: &Store, job: Job) -> Result<()> {
        let place = self.lanes.names.place_of(&job.message);
        if self.lanes.peek(store, place.lane)?.is_some_and(|first| first.message.physical_offset() == place.physical) {
            self.lanes.pop(place.lane);
            self.activate(job);
        } else {
            self.lanes.remove(place, None);
            self.activate_from(job, Taken::Middle);
        }
        Ok(())
    }

    /// Adds a leased job again whose records or message have been deleted with a topic.
    pub(crate) fn restore(&mut self, store: &Store, job: Job) -> Result<()> {
        let mut body = self.lanes.names.place_of(&job.message);
        if intact_at(store, body.physical)?.is_none() {
            // The offset means nothing in a new topic of the same name, so put the job in a queue that cannot exist.
            body.lane = LaneId::Topic(u32::MAX);
        }
        self.last_turn = self.last_turn.max(job.stamp.turn);
        self.active.insert(&job, body, None);
        let pending = self.change(job.stamp.number, |_| {});
        (pending.wants_copy, pending.message) = (true, Some(job.message));
        Ok(())
    }

    /// Puts an active job at the end of the line for its ordering key.
    pub(crate) fn line_up(&mut self, number: u64) {
        self.last_turn = self.last_turn.saturating_add(1);
        let turn = self.last_turn;
        self.change(number, |entry| (entry.stamp.state, entry.stamp.turn) = (JobState::Waiting, turn));
    }

    /// Returns an active job with its message, or `None` if that message is damaged or has been deleted.
    pub(crate) fn job_of(&self, store: &Store, entry: &Entry) -> Result<Option<Job>> {
        let at_hand = self.pending.get(&entry.stamp.number).and_then(|pending| pending.message.clone());
        let message = at_hand.map_or_else(|| intact_at(store, entry.body.physical), |message| Ok(Some(message)))?;
        Ok(message.map(|message| Job { message, stamp: entry.stamp, error: entry.error.clone() }))
    }

    /// Ends an active job whose message can no longer be read.
    pub(crate) fn give_up(&mut self, number: u64, now: Timestamp) {
        self.change(number, |entry| {
            tracing::warn!(id = entry.id, "a job is discarded, because its message is damaged or has been deleted");
            entry.stamp = entry.stamp.discarded(now);
            entry.error = Some("the job's message was damaged or deleted".to_owned());
        });
    }

    /// Returns true if the job has a change that has not been written to the store.
    pub(crate) fn is_pending(&self, number: u64) -> bool {
        self.pending.contains_key(&number)
    }

    /// Returns the reason why changes are kept in memory, if the store has no room for them.
    pub(crate) fn shortage(&self) -> Option<&Error> {
        self.shortage.as_ref()
    }

    /// Returns after how many operations it is worth trying again to write, during a shortage. Each try visits all
    /// pending changes.
    pub(crate) fn changes_between_tries(&self) -> usize {
        MAX_BATCH_JOBS.max(self.order.len() / 4)
    }

    /// Returns false for a job that is so large that a copy of it might not fit in a transaction. Such a job stays in
    /// memory, and its message stays where it is.
    fn can_copy(&self, message: &StoredMessage) -> bool {
        let is_own = !matches!(self.lanes.names.place_of(message).lane, LaneId::Topic(_));
        (is_own || message.body().len() + message.raw_properties().len() <= self.max_contents_bytes)
            && properties_fit(message)
    }

    fn waiting_in_memory(&self) -> usize {
        self.active.len() - self.active.leased()
    }
}
