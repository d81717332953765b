//! Releases old parts of the log to retention and to the disk budget, by moving the groups past what is no longer
//! needed.

use std::time::Duration;

use mqsilo::{Store, Timestamp};

use super::writing::Urgency;
use super::{Ledger, MAX_BATCH_JOBS};
use crate::Result;
use crate::job::Job;
use crate::lanes::{JOURNAL, LaneId, Place, REMOVALS, REPLIES, TERMS};
use crate::options::add_delay;
use crate::record::Record;

impl Ledger {
    /// Moves both groups past the messages that are no longer needed, so that the store can drop them.
    pub(crate) fn release(&mut self, store: &Store) -> Result<()> {
        let with_removals = self.lanes.iter().filter(|(_, lane)| !lane.removed.is_empty());
        for id in Vec::from_iter(with_removals.map(|(id, _)| id)) {
            self.lanes.peek(store, id)?;
        }
        self.lanes.forget_old_messages(store.held_range());
        self.flush(store)?;
        let wanted = self.wanted_positions();
        if self.shortage.is_some() || (wanted.is_empty() && !self.has_deferred_moves) {
            return Ok(());
        }
        // Notes that stood in for moves must lose their effect, or they could undo a later reset of the group.
        let is_journal_read = self.active.by_record().next().is_some() || !self.recurring.is_empty();
        let notes = Vec::from_iter((self.has_deferred_moves && is_journal_read).then(Record::of_move));
        let mut transaction = store.transaction();
        for &(id, next, hold) in &wanted {
            let (topic, queue_id) = self.lanes.names.queue_of(id);
            let (hold_group, held) = (&self.lanes.hold_group, self.lanes.get(id).map_or(0, |lane| lane.held));
            transaction = self.advance(transaction, id, next);
            if self.lanes.get(id).is_some_and(|lane| lane.is_unlogged) && hold == held {
                transaction = transaction.advance_over(hold_group, topic, queue_id, held.into()..hold.into());
            } else if hold > held {
                transaction = transaction.advance_to(hold_group, topic, queue_id, hold);
            } else if hold < held {
                // The work queue's group was moved back, so older messages are needed again.
                hold_group.commit_offset_later(topic, queue_id, hold.into())?;
            }
        }
        match self.commit(transaction.on_behalf_of(self.payer(Urgency::Routine)), &notes) {
            Ok(receipts) => {
                receipts.iter().for_each(|receipt| self.note_append(Place::of_receipt(JOURNAL, receipt)));
                self.has_deferred_moves = false;
                wanted.into_iter().for_each(|(id, next, hold)| self.note_moves(id, next, hold, false));
                Ok(())
            }
            Err(error) if error.is_lack_of_room() => self.move_positions_without_record(),
            Err(error) if self.skip_foreign_records(store, &error) => Ok(()),
            Err(error) => {
                self.is_stale = true;
                Err(error)
            }
        }
    }

    /// Moves both groups without a transaction, which needs no room. Where jobs end in order, the positions then record
    /// that in place of notes, and the store can drop the jobs' segments to make room.
    pub(super) fn move_positions_without_record(&mut self) -> Result<()> {
        self.has_lacked_room = true;
        for (id, next, hold) in self.wanted_positions() {
            if self.lanes.get(id).is_some_and(|lane| (lane.committed, lane.held) == (next, hold)) {
                continue;
            }
            let (topic, queue_id) = self.lanes.names.queue_of(id);
            for (group, position) in [(&self.lanes.group, next), (&self.lanes.hold_group, hold)] {
                group.commit_offset_later(topic, queue_id, position.into()).inspect_err(|_| self.is_stale = true)?;
            }
            self.note_moves(id, next, hold, true);
        }
        while let Some(&number) = self.order.front().filter(|&&number| self.is_covered(number)) {
            self.order.pop_front();
            self.pending.remove(&number);
            self.active.remove(number);
        }
        Ok(())
    }

    fn note_moves(&mut self, id: LaneId, next: u64, hold: u64, is_unlogged: bool) {
        let lane = self.lanes.lane(id);
        lane.note_move(next);
        (lane.held, lane.is_unlogged) = (hold, is_unlogged);
        if id == REMOVALS {
            self.lanes.forget_removal_notes(hold);
        }
    }

    /// Returns a function that makes the positions that were moved without a record durable. It waits for the disk, so
    /// call it without the queue's lock.
    pub(crate) fn position_saver(&self) -> impl FnOnce() -> Result<()> + use<> {
        let (group, topic, is_needed) = (self.lanes.group.clone(), self.lanes.names.jobs.clone(), self.has_lacked_room);
        // The group has subscribed already, so subscribing only saves all positions.
        move || if is_needed { Ok(group.subscribe(&topic)?) } else { Ok(()) }
    }

    /// Forgets the ended jobs that need no note, because the positions have passed them.
    pub(crate) fn forget_covered(&mut self) {
        for number in std::mem::take(&mut self.order) {
            if self.is_covered(number) {
                self.pending.remove(&number);
                self.active.remove(number);
            } else {
                self.order.push_back(number);
            }
        }
    }

    /// Returns true if a job has ended, and the next opening would find no trace of it.
    fn is_covered(&self, number: u64) -> bool {
        self.active.get(number).filter(|entry| !entry.stamp.state.is_kept()).is_some_and(|entry| {
            let last = entry.record.unwrap_or(entry.body);
            self.lanes.get(last.lane).is_some_and(|lane| lane.committed > last.offset)
        })
    }

    /// Returns the lanes in which a group should move, each with the new positions of the two groups.
    fn wanted_positions(&self) -> Vec<(LaneId, u64, u64)> {
        let first_body = |id, from| self.active.with_body_in(id, from).next().map(|entry| entry.body.offset);
        let mut wanted = Vec::new();
        for (id, lane) in self.lanes.iter() {
            let needed_from = match id {
                JOURNAL => {
                    let of_recurring = self.recurring.values().map(|(_, note)| note.offset);
                    of_recurring.chain(self.active.by_record().next().map(|(_, record)| record.offset)).min()
                }
                // While a lane's position lags, the notes about the jobs that it has passed are still needed.
                REMOVALS if !self.order.is_empty() => self.lanes.oldest_removal_note(|lane| lane.committed),
                REMOVALS => self.lanes.oldest_removal_note(|lane| lane.next),
                REPLIES | TERMS => None,
                _ if self.order.is_empty() => Some(lane.next),
                // A job that was taken out without a record must be found in its lane again after a crash.
                _ => Some(first_body(id, lane.recorded).map_or(lane.next, |offset| offset.min(lane.next))),
            };
            let needed_from = needed_from.unwrap_or(lane.end);
            let (next, hold) =
                (needed_from.max(lane.committed), needed_from.min(first_body(id, 0).unwrap_or(u64::MAX)));
            if (next, hold) != (lane.committed, lane.held) || lane.is_unlogged {
                wanted.push((id, next, hold));
            }
        }
        wanted
    }

    /// Releases one batch of the dead letters that are older than `keep_for`. Returns true if more may be left.
    pub(crate) fn expire_dead_letters(&mut self, store: &Store, keep_for: Duration, now: Timestamp) -> Result<bool> {
        let has_expired = |since| add_delay(since, keep_for) <= now;
        let in_memory = self.active.dead().filter(|entry| has_expired(entry.stamp.since));
        for number in Vec::from_iter(in_memory.map(|entry| entry.stamp.number)) {
            self.change(number, |entry| entry.stamp = entry.stamp.discarded(now));
        }
        for _ in 0..MAX_BATCH_JOBS {
            if !self.lanes.peek(store, LaneId::Dead)?.is_some_and(|job: &Job| has_expired(job.stamp.since)) {
                return Ok(false);
            }
            self.lanes.pop(LaneId::Dead);
        }
        Ok(true)
    }
}
