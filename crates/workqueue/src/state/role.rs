//! Decides which instance of a queue is *active*, in a store that several instances can write, such as a cluster's.
//!
//! The active instance alone hands out jobs and writes records. The others are on *standby*. An instance becomes active
//! by appending a note to the lane [`TERMS`], and each of its writes has the condition that this lane has not grown
//! since. While it runs jobs it keeps appending such notes. If they stop while work is waiting, another instance takes
//! over. An idle queue therefore writes nothing.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use mqsilo::{Conflict, Retention};

use super::State;
use crate::lanes::{Place, REQUESTS, TERMS, next_intact};
use crate::ledger::Ledger;
use crate::options::Now;
use crate::record::Record;
use crate::{Error, Result};

/// The property of a note in [`TERMS`]. Its value names the instance, or is [`VACANT`].
const TERM: &str = "MQSILO_TERM";
const VACANT: &str = "vacant";
/// How many notes the active instance writes within the time after which another takes over.
const RENEWALS_PER_TAKEOVER: u32 = 5;
/// If retention is held back and no instance has run a job for this long, one takes over to copy the waiting jobs.
const TAKE_OVER_FOR_RETENTION_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct Role {
    /// A random name for this instance.
    instance: String,
    renewed_at: Instant,
    /// True while this instance carries out a request, which can take long without any write.
    is_serving: bool,
    /// When a worker last asked this instance for a job while it was on standby.
    asked_at: Option<Instant>,
    loaded_at: Instant,
    terms_end: Sighting<u64>,
    /// The offset of the oldest request without a reply, if there is one.
    request: Sighting<Option<u64>>,
    has_work: Sighting<bool>,
}

/// A value, and the time since which it has been seen.
#[derive(Debug)]
struct Sighting<T>(T, Instant);

impl<T: PartialEq> Sighting<T> {
    /// Returns for how long the value has been `value`.
    fn see(&mut self, value: T) -> Duration {
        if self.0 != value {
            *self = Self(value, Instant::now());
        }
        self.1.elapsed()
    }
}

impl Role {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            instance: format!("{:016x}", RandomState::new().hash_one(())),
            renewed_at: now,
            is_serving: false,
            asked_at: None,
            loaded_at: now,
            terms_end: Sighting(0, now),
            request: Sighting(None, now),
            has_work: Sighting(false, now),
        }
    }
}

impl State {
    pub(crate) fn is_standby(&self) -> bool {
        self.role.is_some() && self.ledger.term.is_none()
    }

    pub(crate) fn takeover_after(&self) -> Duration {
        self.options.takeover_after
    }

    /// Returns false if another instance has taken over, as far as this store has heard.
    pub(super) fn is_term_current(&self) -> bool {
        self.ledger.term.is_none_or(|term| term == self.terms_end())
    }

    fn terms_end(&self) -> u64 {
        self.ledger.lanes.names.end_of(&self.store, TERMS)
    }

    /// Returns the value of the note before the offset `end`, unless that is damaged or has been deleted.
    fn note_before(&self, end: u64) -> Result<Option<String>> {
        let Some(last) = end.checked_sub(1) else { return Ok(Some(VACANT.to_owned())) };
        let note = next_intact(&mut self.ledger.lanes.read(&self.store, TERMS, last))?;
        Ok(note.filter(|it| it.queue_offset().get() == last).and_then(|it| Some(it.property(TERM)?.into_owned())))
    }

    /// Notes that a worker wants a job from an instance on standby.
    pub(crate) fn note_demand(&mut self) {
        if let Some(role) = &mut self.role {
            role.asked_at = Some(Instant::now());
        }
    }

    pub(crate) fn set_serving(&mut self, is_serving: bool) {
        self.role.iter_mut().for_each(|role| role.is_serving = is_serving);
    }

    /// Returns true if the other instances must keep hearing from this one.
    pub(super) fn is_at_work(&self) -> bool {
        self.role.as_ref().is_some_and(|role| role.is_serving || !self.leases.is_empty())
    }

    /// Makes a newly opened queue active, if no other instance is, or if its store comes from `Node::lead`.
    pub(super) fn claim_if_vacant(&mut self) -> Result<()> {
        let end = self.terms_end();
        if self.is_standby() && (self.store.is_leading() || self.note_before(end)?.as_deref() == Some(VACANT)) {
            self.claim(end);
        }
        Ok(())
    }

    /// Has the next operation begin a term, unless another note is appended to [`TERMS`] at the offset `end` first.
    fn claim(&mut self, end: u64) {
        (self.ledger.term, self.ledger.is_stale) = (Some(end), true);
    }

    /// On standby, takes over if the active instance has been silent for too long while something waits for it.
    pub(crate) fn consider_taking_over(&mut self) -> Result<()> {
        let (end, takeover) = (self.terms_end(), self.options.takeover_after);
        let grace = takeover / RENEWALS_PER_TAKEOVER;
        let (topic, queue_id) = self.ledger.lanes.names.queue_of(REQUESTS);
        let first_request = self.ledger.lanes.group.position(topic, queue_id).unwrap_or_default().get();
        let request = (first_request < self.store.queue_end(topic, queue_id).get()).then_some(first_request);
        let (is_vacant, is_shut_down) = (self.note_before(end)?.as_deref() == Some(VACANT), self.is_shut_down);
        let Some(role) = self.role.as_mut().filter(|_| self.ledger.term.is_none()) else { return Ok(()) };
        let (silence, request_age) = (role.terms_end.see(end), role.request.see(request));
        let is_silent = is_vacant || silence >= takeover;
        let has_workers = !is_shut_down && role.asked_at.is_some_and(|time| time.elapsed() < takeover);
        // An instance that has been shut down leaves the request to any other that is there.
        let patience = if is_shut_down {
            2 * grace
        } else if is_vacant {
            Duration::ZERO
        } else {
            grace
        };
        let is_request_stuck = request.is_some() && request_age >= patience;

        let has_work = is_silent && !is_shut_down && self.has_work(has_workers)?;
        let holds_retention = silence >= TAKE_OVER_FOR_RETENTION_AFTER && !is_shut_down && self.holds_retention()?;
        let Some(role) = &mut self.role else { return Ok(()) };
        // The instance that is active may be idle, and about to notice the same job.
        let is_work_stuck = role.has_work.see(has_work) >= patience && has_work;
        if is_silent && (is_request_stuck || is_work_stuck || holds_retention) {
            // If the attempt fails, wait for a full silence again, so that this instance can be read meanwhile.
            role.terms_end = Sighting(end, Instant::now());
            self.claim(end);
            self.run(|_, _| Ok(())).inspect_err(|_| self.go_on_standby())?;
        }
        Ok(())
    }

    fn holds_retention(&self) -> Result<bool> {
        let held = self.store.held_range();
        let holder = || self.store.prune_plan(&Retention::new().drop_before(held.end)).map(|plan| plan.held_by);
        Ok(!held.is_empty() && holder()?.as_deref() == Some(self.ledger.lanes.group.name()))
    }

    fn has_work(&mut self, has_workers: bool) -> Result<bool> {
        if !has_workers && self.occurrences.is_empty() {
            return Ok(false);
        }
        self.look_on_standby(Duration::ZERO, |state, now| {
            let is_due = state.occurrences.is_any_due(&state.ledger, now.wall);
            Ok(is_due || (has_workers && state.ledger.has_work(&state.store, now.wall)?))
        })
    }

    /// Reads the jobs as the active instance has recorded them, at most `max_age` ago.
    pub(super) fn look_on_standby<T>(
        &mut self,
        max_age: Duration,
        look: impl FnOnce(&mut Self, Now) -> Result<T>,
    ) -> Result<T> {
        let is_recent = self.role.as_ref().is_some_and(|role| role.loaded_at.elapsed() < max_age);
        if self.ledger.is_stale || !(is_recent || self.ledger.lanes.are_current()?) {
            self.ledger = self.load()?;
            self.role.iter_mut().for_each(|role| role.loaded_at = Instant::now());
        }
        let outcome = look(self, self.options.now());
        // The next look may be far off, and a message that was read ahead would keep its segment on the disk.
        self.ledger.lanes.rewind();
        outcome
    }

    pub(super) fn load(&self) -> Result<Ledger> {
        let (group, names) = (self.ledger.lanes.group.clone(), self.ledger.lanes.names.clone());
        Ledger::load(&self.store, group, names, self.options.ordered_by_key, self.options.max_in_memory)
    }

    /// Shows the other instances that this one is at work, unless it has done so recently.
    pub(super) fn renew_term_if_due(&mut self) -> Result<()> {
        let interval = self.options.takeover_after / RENEWALS_PER_TAKEOVER;
        if self.role.as_ref().is_some_and(|role| role.renewed_at.elapsed() >= interval) {
            self.renew_term()?;
        }
        Ok(())
    }

    /// Appends a note for this instance, after which none of its earlier writes can still be stored. If another
    /// instance has taken over, goes on standby and fails.
    pub(super) fn renew_term(&mut self) -> Result<()> {
        let Some(instance) = self.role.as_ref().map(|role| role.instance.clone()) else { return Ok(()) };
        self.append_note(&instance, &instance).inspect_err(|error| {
            self.ledger.is_stale = true;
            if error.is_standby() {
                self.go_on_standby();
            }
        })
    }

    /// Lets another instance take over at once, if this one is active and has no leases.
    pub(crate) fn vacate(&mut self) -> Result<()> {
        let Some(role) = self.role.as_ref().filter(|_| !self.is_standby() && self.leases.is_empty()) else {
            return Ok(());
        };
        let outcome = self.append_note(&role.instance.clone(), VACANT);
        self.go_on_standby();
        outcome
    }

    fn go_on_standby(&mut self) {
        if self.ledger.term.take().is_some() {
            tracing::info!(group = self.ledger.lanes.group.name(), "this instance of the work queue goes on standby");
        }
        self.ledger.is_stale = true;
        self.leases.clear();
        self.deadlines.clear();
    }

    fn append_note(&mut self, instance: &str, value: &str) -> Result<()> {
        let note = Record::new(TERMS, TERM, value.to_owned());
        let (names, mut expected) = (&self.ledger.lanes.names, self.ledger.term.ok_or_else(Error::standby)?);
        let (topic, queue_id) = names.queue_of(TERMS);
        let receipts = loop {
            let transaction = self.store.transaction().on_behalf_of(&self.ledger.lanes.group);
            let error = match transaction.if_next_offset(topic, queue_id, expected).append(note.message(names)).commit()
            {
                Ok(receipts) => break receipts,
                Err(error) => error,
            };
            let Some(Conflict::NextOffset { found, .. }) = error.conflict() else { return Err(error.into()) };
            // A note of this instance whose outcome was unknown has been stored, or the topic has been deleted.
            expected = found.get();
            if expected > 0 && self.note_before(expected)?.as_deref() != Some(instance) {
                return Err(Error::standby());
            }
        };
        self.ledger.term = Some(expected + 1);
        receipts.iter().for_each(|receipt| self.ledger.lanes.note_append(Place::of_receipt(TERMS, receipt)));
        self.role.iter_mut().for_each(|role| role.renewed_at = Instant::now());
        Ok(())
    }
}
