//! The state of an open work queue, which a single lock protects: the ledger of its jobs, and what only a running queue
//! has, such as leases and the definitions of recurring jobs.

mod batch;
mod choosing;
mod leasing;
mod occurrences;
mod role;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use mqsilo::{JOBS_PREFIX, PhysicalOffset, Store, Timestamp};

use self::batch::Batch;
pub(crate) use self::choosing::Step;
use self::choosing::Turns;
use self::leasing::Held;
pub(crate) use self::leasing::{Ending, Ticket};
use self::occurrences::Occurrences;
use self::role::Role;
use crate::lanes::Names;
use crate::ledger::Ledger;
use crate::options::{Now, between, is_clock_corrected};
use crate::{Error, Options, Result};

#[derive(Debug)]
pub(crate) struct State {
    store: Arc<Store>,
    options: Options,
    pub(crate) ledger: Ledger,
    /// `None` if no other instance of the queue can write the store.
    role: Option<Role>,
    batch: Batch,
    /// The current leases, by the job's number.
    leases: HashMap<u64, Held>,
    /// The deadline and the job's number of each lease.
    deadlines: BTreeSet<(Duration, u64)>,
    /// The number of leases so far.
    last_serial: u64,
    last_leased_at: Timestamp,
    turns: Turns,
    occurrences: Occurrences,
    /// The store's count of deleted topics, when the queue last checked that none of them was its own.
    deletion_count: u64,
    /// The time of the last operation.
    now: Now,
    /// How far the ledger had written when it last released old records.
    released_at: PhysicalOffset,
    /// The number of operations since then that found no room for their records.
    unrecorded: usize,
    pub(crate) is_shut_down: bool,
}

impl State {
    pub(crate) fn open(store: &Arc<Store>, topic: &str, group: &str, options: &Options) -> Result<Self> {
        let handle = store.group(group)?;
        let (names, topics) = Names::of(&handle)?;
        if topic.starts_with(JOBS_PREFIX) || topic == names.dead {
            return Err(Error::invalid(format!("the topic {topic:?} holds a work queue's own records")));
        }
        if let Some(other) = topics.into_iter().find(|other| other != topic) {
            let cause = format!("the group {group} reads the topic {other:?}; a work queue needs a group of its own");
            return Err(Error::invalid(cause));
        }
        // This checks the topic's name, and that the store can be written, before anything else is changed.
        match handle.subscribe(topic) {
            Err(error) if error.kind() != mqsilo::ErrorKind::DiskFull => return Err(error.into()),
            _ => {}
        }
        let (names, deletion_count) = (Names { topic: topic.to_owned(), ..names }, store.deletion_count());
        let ledger = Ledger::load(store, handle, names, options.ordered_by_key, options.max_in_memory)?;
        ledger.subscribe()?;
        let mut state = Self {
            store: store.clone(),
            options: options.clone(),
            released_at: ledger.written_to,
            ledger,
            role: store.is_shared().then(Role::new),
            batch: Batch::default(),
            leases: HashMap::default(),
            deadlines: BTreeSet::new(),
            last_serial: 0,
            last_leased_at: Timestamp::MIN,
            turns: Turns::default(),
            occurrences: Occurrences::default(),
            deletion_count,
            now: Now { wall: Timestamp::MAX, steady: Duration::ZERO },
            unrecorded: 0,
            is_shut_down: false,
        };
        state.claim_if_vacant()?;
        let started = state.run(|state, now| {
            state.end_orphaned_leases(now);
            state.ledger.release(store)
        });
        started.or_else(|error| if error.is_standby() { Ok(()) } else { Err(error) }).map(|()| state)
    }

    /// Runs one operation, and records its changes. Fails without running it if this instance is on standby.
    pub(crate) fn run<T>(&mut self, operation: impl FnOnce(&mut Self, Now) -> Result<T>) -> Result<T> {
        if self.has_postponed() {
            // The callers of those operations get the outcome.
            drop(self.record());
        }
        let outcome = self.step(operation);
        let recorded = self.record();
        outcome.and_then(|value| recorded.map(|_| value))
    }

    /// Runs an operation that changes no job, whether this instance is active or not. On standby, it may see the jobs
    /// as they were `max_age` ago.
    pub(crate) fn look<T>(
        &mut self,
        max_age: Duration,
        mut look: impl FnMut(&mut Self, Now) -> Result<T>,
    ) -> Result<T> {
        match self.run(&mut look) {
            Err(error) if error.is_standby() => self.look_on_standby(max_age, look),
            outcome => outcome,
        }
    }

    /// Runs one operation, whose changes the caller must then [record](Self::record) or [postpone](Self::postpone).
    pub(crate) fn step<T>(&mut self, operation: impl FnOnce(&mut Self, Now) -> Result<T>) -> Result<T> {
        let now = self.options.now();
        self.catch_up(now).inspect_err(|error| self.batch.failure = Some(error.clone()))?;
        operation(self, now).inspect_err(|error| {
            if self.ledger.is_stale {
                self.batch.failure = Some(error.clone());
            }
        })
    }

    /// Brings the ledger up to date with the store and the clock.
    fn catch_up(&mut self, now: Now) -> Result<()> {
        if self.is_standby() {
            return Err(Error::standby());
        }
        if !self.has_postponed() {
            self.reload_if_stale(now)?;
            if self.is_at_work() {
                self.renew_term_if_due()?;
            }
        }
        let is_corrected = is_clock_corrected(std::mem::replace(&mut self.now, now).wall, now.wall);
        if self.is_acknowledging(None) && (is_corrected || self.next_change().is_zero()) {
            self.settle_acknowledgements();
        }
        if is_corrected {
            self.correct_delays(now.wall);
        }
        self.end_expired_leases(now);
        self.ledger.active.advance(now.wall);
        Ok(())
    }

    /// Loads the ledger again if a write may have left it different from the store, one of its topics was deleted, or
    /// another instance may have taken over.
    fn reload_if_stale(&mut self, now: Now) -> Result<()> {
        let deletion_count = self.store.deletion_count();
        let has_lost_topic = deletion_count != self.deletion_count && !self.ledger.is_subscribed();
        if self.ledger.is_stale || has_lost_topic || !self.is_term_current() {
            self.renew_term()?;
            let mut ledger = self.load()?;
            ledger.subscribe()?;
            ledger.term = self.ledger.term;
            self.ledger = ledger;
            if has_lost_topic {
                self.restore_leases()?;
            }
            self.end_orphaned_leases(now);
            self.occurrences.reconsider();
        }
        self.deletion_count = deletion_count;
        Ok(())
    }

    /// A fast queue must not wait for its upkeep thread to release what it has finished, or it could fill a budget.
    fn release_if_due(&mut self) {
        self.unrecorded += usize::from(self.ledger.shortage().is_some());
        let written = self.ledger.written_to.get().saturating_sub(self.released_at.get());
        if (written > self.ledger.batch_bytes as u64 || self.unrecorded > self.ledger.changes_between_tries())
            && let Err(cause) = self.release(self.now)
        {
            tracing::warn!(%cause, "the work queue could not release its old records, and will try again");
        }
    }

    fn correct_delays(&mut self, now: Timestamp) {
        for stamp in Vec::from_iter(self.ledger.active.iter().filter_map(|entry| entry.stamp.corrected(now))) {
            self.ledger.change(stamp.number, |entry| entry.stamp = stamp);
        }
        self.occurrences.reconsider();
    }

    /// Does a bounded amount of the work that time brings. Returns true if more may be left.
    pub(crate) fn upkeep(&mut self, now: Now) -> Result<bool> {
        self.ledger.turn_wheel(&self.store, now.wall)?;
        self.add_occurrences(now);
        Ok(self.next_change().is_zero())
    }

    /// Does a bounded amount of the work that lets the store drop old segments. Returns true if more may be left.
    pub(crate) fn release(&mut self, now: Now) -> Result<bool> {
        self.unrecorded = 0;
        self.released_at = self.ledger.written_to;
        let has_expired = match self.options.keep_dead_for {
            Some(time) => self.ledger.expire_dead_letters(&self.store, time, now.wall)?,
            None => false,
        };
        self.ledger.turn_wheel(&self.store, now.wall)?;
        // Release first, because the copies may need the room.
        self.ledger.release(&self.store)?;
        let has_copied = self.ledger.copy_forward(&self.store, now.wall)?;
        self.ledger.release(&self.store)?;
        self.released_at = self.ledger.written_to;
        Ok(has_expired || has_copied)
    }

    /// Records all changes, and first frees what room it can if there is a shortage. Fails if any change is left.
    pub(crate) fn record_all(&mut self, now: Now) -> Result<()> {
        while self.ledger.shortage().is_some() && self.release(now)? {}
        self.ledger.record_all(&self.store)
    }

    pub(crate) fn leased(&self) -> usize {
        self.leases.len()
    }

    /// Returns the time from the last operation until the next lease expires or the next job becomes due. Returns zero
    /// if that had already happened and has not been handled yet.
    pub(crate) fn next_change(&self) -> Duration {
        if self.is_standby() {
            return Duration::MAX;
        }
        let now = self.now;
        let due = self.ledger.active.next_due().unwrap_or(Timestamp::MAX);
        let due = due.min(self.ledger.next_turn(now.wall)).min(self.occurrences.next_due(now));
        let lease = self.deadlines.first().map_or(Duration::MAX, |&(deadline, _)| deadline);
        between(now.wall, due).min(lease.saturating_sub(now.steady))
    }
}
