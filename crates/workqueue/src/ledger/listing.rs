//! Lists and counts the jobs of a ledger.

use std::collections::BTreeSet;
use std::ops::{Deref, Range};

use mqsilo::{PhysicalOffset, Reader, Store, Timestamp};

use super::Ledger;
use crate::job::Job;
use crate::lanes::{LaneId, Names, READY, intact_at, next_intact};
use crate::options::between;
use crate::stamp::{JobState, Priority, Stamp};
use crate::{Counts, Filter, Result, wheel};

/// The open and dead jobs of one moment. Their messages are read later, without the queue's lock.
#[derive(Debug)]
pub(crate) struct Snapshot {
    names: Names,
    active: std::vec::IntoIter<(Stamp, PhysicalOffset, Option<String>)>,
    /// The lanes that are left to read, last first.
    lanes: Vec<LaneSnapshot>,
}

#[derive(Debug)]
struct LaneSnapshot {
    id: LaneId,
    offsets: Range<u64>,
    removed: BTreeSet<u64>,
    reader: Option<Reader>,
}

impl Snapshot {
    /// Leaves out the jobs that the queue has not taken from its topic.
    pub(crate) fn without_topic(mut self) -> Self {
        self.lanes.retain(|lane| !matches!(lane.id, LaneId::Topic(_)));
        self
    }

    /// Iterates over the jobs, in the states in which they are stored. It ends after the first error.
    pub(crate) fn read(self, store: impl Deref<Target = Store>) -> impl Iterator<Item = Result<Job>> {
        let mut rest = Some(self);
        std::iter::from_fn(move || rest.as_mut()?.next(&store).inspect_err(|_| rest = None).transpose())
    }

    fn next(&mut self, store: &Store) -> Result<Option<Job>> {
        for (stamp, body, error) in &mut self.active {
            if let Some(message) = intact_at(store, body)? {
                return Ok(Some(Job { message, stamp, error }));
            }
        }
        while let Some(LaneSnapshot { id, offsets, removed, reader }) = self.lanes.last_mut() {
            let (topic, queue_id) = self.names.queue_of(*id);
            let reader = reader.get_or_insert_with(|| store.read(topic, queue_id, offsets.start));
            match next_intact(reader)?.filter(|message| message.queue_offset().get() < offsets.end) {
                Some(message) if removed.contains(&message.queue_offset().get()) => {}
                Some(message) => return Ok(Some(self.names.job_in(message))),
                None => drop(self.lanes.pop()),
            }
        }
        Ok(None)
    }
}

impl Ledger {
    /// Returns a snapshot with at least the jobs whose states `filter` accepts.
    pub(crate) fn snapshot(&self, store: &Store, filter: &Filter) -> Result<Snapshot> {
        let names = self.lanes.names.clone();
        let kept = self.active.iter().filter(|entry| entry.stamp.state.is_kept());
        let mut active = Vec::from_iter(kept.map(|entry| (entry.stamp, entry.body.physical, entry.error.clone())));
        active.sort_unstable_by_key(|(stamp, ..)| stamp.number);
        let of_topic = store.queues()?.into_iter().filter(|queue| queue.topic == names.topic);
        let of_topic = of_topic.map(|it| (LaneId::Topic(it.queue_id), it.min_offset.get()..it.max_offset.get()));
        let own = self.lanes.iter().filter(|(id, _)| id.has_jobs() && !matches!(id, LaneId::Topic(_)));
        let mut lanes = Vec::new();
        for (id, stored) in of_topic.chain(own.map(|(id, lane)| (id, 0..lane.end))) {
            let states: &[_] =
                if id == LaneId::Dead { &[JobState::Dead] } else { &[JobState::Ready, JobState::Scheduled] };
            let lane = self.lanes.get(id);
            let offsets = lane.map_or(0, |lane| lane.next).max(stored.start)..stored.end;
            if !offsets.is_empty() && states.iter().any(|&state| filter.accepts(state)) {
                let removed = lane.map(|lane| lane.removed.clone()).unwrap_or_default();
                lanes.push(LaneSnapshot { id, offsets, removed, reader: None });
            }
        }
        lanes.reverse();
        Ok(Snapshot { names, active: active.into_iter(), lanes })
    }

    /// Returns the jobs that match `filter` at `now`. They are read from `store` as the iterator advances. They
    /// include repeats that still wait in the topic, for which the caller must [check](Self::is_shadowed).
    pub(crate) fn select<S: Deref<Target = Store>>(
        &self,
        store: S,
        filter: Filter,
        now: Timestamp,
    ) -> Result<impl Iterator<Item = Result<Job>> + use<S>> {
        filter.check()?;
        let (with_id, snapshot) = match &filter.id {
            Some(id) => ([self.find_open(&store, id)?, self.find_dead(&store, id)?], None),
            None => ([None, None], Some(self.snapshot(&store, &filter)?)),
        };
        let jobs = with_id.into_iter().flatten().map(Ok).chain(snapshot.map(|it| it.read(store)).into_iter().flatten());
        let jobs = jobs.map(move |job| job.map(|job| job.seen_at(now)));
        Ok(jobs.filter(move |job| job.as_ref().map_or(true, |job| filter.matches(job))))
    }

    /// Counts the jobs in each state. All jobs in the timing wheel count as scheduled.
    pub(crate) fn counts(&mut self, store: &Store, now: Timestamp) -> Result<Counts> {
        self.active.advance(now);
        let mut oldest = self.active.oldest_ready();
        for lane in READY.into_iter().chain([LaneId::Topic(0)]) {
            oldest = oldest.into_iter().chain(self.lanes.peek(store, lane)?.map(|job| job.stamp.rank().0)).min();
        }
        let [ready, leased, scheduled, dead] = self.active.counts();
        let len_of = |lanes: &[LaneId]| lanes.iter().map(|&id| self.lanes.len(id)).sum::<u64>();
        Ok(Counts {
            ready: ready + len_of(&READY) + self.lanes.topic_len()?,
            leased,
            scheduled: scheduled + len_of(&self.lanes.of_wheel()),
            dead: dead + self.lanes.len(LaneId::Dead),
            oldest_ready_age: oldest.map(|since| between(since, now)),
        })
    }

    /// Returns true if a job is leased, or could be if a worker asked for one.
    pub(crate) fn has_work(&mut self, store: &Store, now: Timestamp) -> Result<bool> {
        self.active.advance(now);
        let is_ready = |priority: Priority| {
            self.active.first_runnable(priority).or(self.active.first_unlined(priority)).is_some()
                || self.lanes.len(READY[priority as usize]) > 0
        };
        Ok(self.active.leased() > 0
            || Priority::ALL.into_iter().any(is_ready)
            || self.lanes.peek(store, LaneId::Topic(0))?.is_some()
            || self.next_departure(store, now)? <= now)
    }

    /// Like [`counts`](Self::counts), for a wheel that nobody turns. It reads the jobs that are overdue to leave their
    /// lanes, and counts those that are due as ready.
    pub(crate) fn counts_while_stopped(&mut self, store: &Store, now: Timestamp) -> Result<Counts> {
        let mut counts = self.counts(store, now)?;
        for id in self.lanes.of_wheel() {
            let mut reader = self.lanes.read(store, id, self.lanes.get(id).map_or(0, |lane| lane.next));
            while let Some(message) = next_intact(&mut reader)? {
                let is_in_lane = self.lanes.contains(self.lanes.names.place_of(&message));
                let stamp = self.lanes.names.job_in(message).stamp;
                if wheel::leaves_at(id, &stamp, now) > now {
                    break;
                } else if is_in_lane && stamp.due <= now {
                    (counts.ready, counts.scheduled) = (counts.ready + 1, counts.scheduled.saturating_sub(1));
                    counts.oldest_ready_age = counts.oldest_ready_age.max(Some(between(stamp.due, now)));
                }
            }
        }
        Ok(counts)
    }
}

/// Leaves out the jobs for which `is_shadowed` returns true.
pub(crate) fn without_repeats(
    jobs: impl Iterator<Item = Result<Job>>,
    is_shadowed: impl Fn(&Job) -> Result<bool>,
) -> impl Iterator<Item = Result<Job>> {
    jobs.filter_map(move |job| job.and_then(|job| Ok((!is_shadowed(&job)?).then_some(job))).transpose())
}
