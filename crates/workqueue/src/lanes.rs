//! The *lanes*: the store queues from which a work queue takes jobs in order, and those that hold its notes.
//!
//! Two consumer groups have a position in each lane. The work queue's own group is at the first message that has not
//! been taken out of the lane. The *hold group* is at the first message that is still needed, which keeps retention
//! from dropping the contents of a job that has been taken out and has not ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use mqsilo::{ErrorKind, Group, JOBS_PREFIX, PhysicalOffset, QueueStats, Reader, Receipt, Store, StoredMessage};

use crate::job::{DEAD_PREFIX, Job};
use crate::stamp::{JobState, Priority};
use crate::{Error, Result, wheel};

/// The lane that records each change to a job that is in memory.
pub(crate) const JOURNAL: LaneId = LaneId::Jobs(0);
/// The lane with a note for each job that was taken out of the middle of another lane.
pub(crate) const REMOVALS: LaneId = LaneId::Jobs(2);
/// The queue in which format 1 noted the cancelled jobs that it had dropped. Opening skips all its messages.
const UNUSED: LaneId = LaneId::Jobs(3);
/// The lanes of the ready jobs that are not in memory, for each of [`Priority::ALL`].
pub(crate) const READY: [LaneId; Priority::ALL.len()] = [LaneId::Jobs(210), LaneId::Jobs(1), LaneId::Jobs(211)];
/// The lane in which instances on standby store new jobs and other [requests](crate::request).
pub(crate) const REQUESTS: LaneId = LaneId::Jobs(212);
pub(crate) const REPLIES: LaneId = LaneId::Jobs(213);
/// The lane whose last note says which instance of the queue is active.
pub(crate) const TERMS: LaneId = LaneId::Jobs(214);

/// The longest group name. The jobs topic is a prefix plus the group's name, and must fit in 127 bytes.
const MAX_GROUP_BYTES: usize = 127 - JOBS_PREFIX.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LaneId {
    /// A queue of the topic to which jobs are appended.
    Topic(u32),
    /// A queue of `%JOBS%<group>`.
    Jobs(u32),
    /// Queue 0 of `%DLQ%<group>`.
    Dead,
}

impl LaneId {
    /// Returns true if the lane's messages are jobs that wait there until they are taken out.
    pub(crate) fn has_jobs(self) -> bool {
        !matches!(self, JOURNAL | REMOVALS | REQUESTS | REPLIES | TERMS)
    }
}

/// Where a message is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) lane: LaneId,
    pub(crate) offset: u64,
    pub(crate) physical: PhysicalOffset,
}

impl Place {
    pub(crate) fn of_receipt(lane: LaneId, receipt: &Receipt) -> Self {
        Self { lane, offset: receipt.queue_offset().get(), physical: receipt.physical_offset() }
    }
}

/// The names of a work queue's topics.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// The topic to which jobs are appended. It is empty if that topic was deleted while the queue was not open.
    pub(crate) topic: String,
    pub(crate) jobs: String,
    pub(crate) dead: String,
}

impl Names {
    /// Returns the names for a group. The topic is the one that the group reads, if any.
    pub(crate) fn of(group: &Group) -> Result<(Self, Vec<String>)> {
        let name = group.name();
        if name.len() > MAX_GROUP_BYTES || name.contains('@') || name.starts_with(JOBS_PREFIX) {
            return Err(Error::invalid(format!(
                "a work queue's group has at most {MAX_GROUP_BYTES} bytes and no `@`, and does not \
                 start with {JOBS_PREFIX}"
            )));
        }
        let (jobs, dead) = (format!("{JOBS_PREFIX}{name}"), format!("{DEAD_PREFIX}{name}"));
        let mut topics = group.topics();
        // Leave out retry topics too, because a RocketMQ broker subscribes the group to one.
        topics.retain(|topic| *topic != jobs && *topic != dead && !topic.starts_with("%RETRY%"));
        Ok((Self { topic: topics.last().cloned().unwrap_or_default(), jobs, dead }, topics))
    }

    pub(crate) fn queue_of(&self, lane: LaneId) -> (&str, u32) {
        match lane {
            LaneId::Topic(id) => (&self.topic, id),
            LaneId::Jobs(id) => (&self.jobs, id),
            LaneId::Dead => (&self.dead, 0),
        }
    }

    fn lane_of(&self, queue: &QueueStats) -> Option<LaneId> {
        let ids = [LaneId::Topic(queue.queue_id), LaneId::Jobs(queue.queue_id), LaneId::Dead];
        ids.into_iter().find(|&id| self.queue_of(id) == (&*queue.topic, queue.queue_id))
    }

    /// Returns the offset after a lane's last message in the store.
    pub(crate) fn end_of(&self, store: &Store, lane: LaneId) -> u64 {
        let (topic, queue_id) = self.queue_of(lane);
        store.queue_end(topic, queue_id).get()
    }

    /// Returns the place of a message of one of these topics.
    pub(crate) fn place_of(&self, message: &StoredMessage) -> Place {
        let lane = match message.queue_id() {
            id if message.has_topic(&self.jobs) => LaneId::Jobs(id),
            _ if message.has_topic(&self.dead) => LaneId::Dead,
            id => LaneId::Topic(id),
        };
        Place { lane, offset: message.queue_offset().get(), physical: message.physical_offset() }
    }

    /// Returns the job in a message of a lane. A message without a stamp, such as a dead letter that a broker wrote, is
    /// a job that has not run.
    pub(crate) fn job_in(&self, message: StoredMessage) -> Job {
        let lane = self.place_of(&message).lane;
        let own = if matches!(lane, LaneId::Topic(_)) { None } else { Job::of_record(message.clone()) };
        let mut job = own.unwrap_or_else(|| Job::new(message));
        if lane == LaneId::Dead {
            job.stamp.state = JobState::Dead;
        } else if !job.stamp.state.is_queued() {
            job.stamp.state = JobState::Ready;
        }
        job
    }
}

#[derive(Debug, Default)]
pub(crate) struct Lane {
    /// The position of the work queue's group.
    pub(crate) committed: u64,
    /// The offset at which the next opening would find the lane's first job. It is ahead of `committed` while notes in
    /// the journal stand in for moves of the group.
    pub(crate) recorded: u64,
    /// The position of the hold group.
    pub(crate) held: u64,
    /// True if the groups were last moved without a transaction. A crash can undo that and keep later records, so no
    /// record may rely on these positions until a transaction has set them again.
    pub(crate) is_unlogged: bool,
    /// The offset of the first message that has not been taken out. It is ahead of `recorded` until that is written.
    pub(crate) next: u64,
    /// The offset after the last message. It is not kept up to date for the queues of the topic.
    pub(crate) end: u64,
    /// The offsets, from `next` on, of the jobs that have been taken out of the middle of the lane.
    pub(crate) removed: BTreeSet<u64>,
    reader: Option<Box<Reader>>,
    /// The lane's first job, if the reader has returned it.
    first: Option<Job>,
}

impl Lane {
    pub(crate) fn note_move(&mut self, position: u64) {
        (self.committed, self.recorded) = (position, position);
    }
}

#[derive(Debug)]
pub(crate) struct Lanes {
    pub(crate) names: Names,
    pub(crate) group: Group,
    pub(crate) hold_group: Group,
    lanes: BTreeMap<LaneId, Lane>,
    /// All queues of the topic share one reader, which returns their messages in log order.
    topic_reader: Reader,
    /// The topic's oldest job, if the reader has returned it.
    topic_first: Option<Job>,
    /// True if the topic's reader has passed over a message that it could not read.
    has_topic_gap: bool,
    /// The place of the job that each note in [`REMOVALS`] has removed, by the note's offset.
    removal_notes: BTreeMap<u64, Place>,
}

impl Lanes {
    pub(crate) fn open(store: &Store, group: Group, names: Names) -> Result<Self> {
        let (hold_group, mut lanes) = (store.group(&names.jobs)?, BTreeMap::<_, Lane>::new());
        for queue in store.queues()? {
            let Some(id) = names.lane_of(&queue) else { continue };
            let position =
                |group: &Group| group.position(&queue.topic, queue.queue_id).unwrap_or(queue.min_offset).get();
            let (committed, held, end) = (position(&group), position(&hold_group), queue.max_offset.get());
            if committed < queue.min_offset.get() {
                tracing::warn!(topic = queue.topic, queue.queue_id, "retention has deleted jobs or their records");
            }
            let next = if id == UNUSED { end } else { committed.max(queue.min_offset.get()) };
            lanes.insert(id, Lane { committed, recorded: committed, held, next, ..Lane::default() });
        }
        // Another process may be moving jobs. With the ends read after all positions, a job that has left a lane is
        // found in its next one.
        for queue in store.queues()? {
            if let Some(id) = names.lane_of(&queue) {
                lanes.entry(id).or_default().end = queue.max_offset.get();
            }
        }
        let (topic_reader, removal_notes) = (group.read_topic(&names.topic), BTreeMap::new());
        Ok(Self {
            names,
            group,
            hold_group,
            lanes,
            topic_reader,
            topic_first: None,
            has_topic_gap: false,
            removal_notes,
        })
    }

    pub(crate) fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.entry(id).or_default()
    }

    pub(crate) fn get(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        self.lanes.iter().map(|(&id, lane)| (id, lane))
    }

    /// Returns the number of jobs in a lane that is not a queue of the topic.
    pub(crate) fn len(&self, id: LaneId) -> u64 {
        self.get(id).map_or(0, |lane| lane.end.saturating_sub(lane.next + lane.removed.len() as u64))
    }

    /// Returns the number of jobs in the topic.
    pub(crate) fn topic_len(&self) -> Result<u64> {
        let of_topic = self.lanes.range(..LaneId::Jobs(0)).map(|(_, lane)| lane);
        let taken: u64 =
            of_topic.map(|lane| lane.next.saturating_sub(lane.committed) + lane.removed.len() as u64).sum();
        Ok(self.group.lag(&self.names.topic)?.saturating_sub(taken))
    }

    /// Returns the lanes of the timing wheel that are not empty.
    pub(crate) fn of_wheel(&self) -> Vec<LaneId> {
        self.lanes.range(wheel::LANES).filter(|(_, lane)| lane.next < lane.end).map(|(&id, _)| id).collect()
    }

    /// Returns true if the message at `place` is a job that has not been taken out of its lane.
    pub(crate) fn contains(&self, place: Place) -> bool {
        let is_left = |lane: &Lane| place.offset >= lane.next && !lane.removed.contains(&place.offset);
        place.lane.has_jobs() && self.get(place.lane).is_none_or(is_left)
    }

    /// Returns true if the message at `place` is part of the state that these lanes describe. A request is not, and
    /// neither is a record that another process has written since they were opened.
    pub(crate) fn knows(&self, place: Place) -> bool {
        match place.lane {
            LaneId::Topic(_) => true,
            id => id != REQUESTS && self.get(id).is_some_and(|lane| place.offset < lane.end),
        }
    }

    /// Returns true if no record has been written, and the group has not moved, since the lanes were opened.
    pub(crate) fn are_current(&self) -> Result<bool> {
        let has_stayed = |(id, lane): (LaneId, &Lane)| {
            let (topic, queue_id) = self.names.queue_of(id);
            self.group.position(topic, queue_id).is_none_or(|position| position.get() == lane.committed)
        };
        let own = self.lanes.range(LaneId::Jobs(0)..).map(|(_, lane)| lane.end.saturating_sub(lane.committed));
        let lag = self.group.lag(&self.names.jobs)? + self.group.lag(&self.names.dead)?;
        Ok(lag == own.sum::<u64>() && self.iter().all(has_stayed))
    }

    /// Drops the messages that were read ahead. They are read again when they are needed.
    pub(crate) fn rewind(&mut self) {
        self.lanes.values_mut().for_each(|lane| (lane.reader, lane.first) = (None, None));
        (self.topic_reader, self.topic_first) = (self.group.read_topic(&self.names.topic), None);
    }

    /// Returns a reader of a lane from the offset `from` on. Reading takes nothing out of the lane.
    pub(crate) fn read(&self, store: &Store, id: LaneId, from: u64) -> Reader {
        let (topic, queue_id) = self.names.queue_of(id);
        store.read(topic, queue_id, from)
    }

    /// Returns a future that resolves once a message may have been appended to the topic.
    pub(crate) fn arrival(&mut self) -> impl Future<Output = ()> + Send + use<> {
        self.topic_reader.arrival()
    }

    /// Returns the first job of a lane. For any queue of the topic, returns the oldest job of the whole topic.
    pub(crate) fn peek(&mut self, store: &Store, id: LaneId) -> Result<Option<&Job>> {
        while self.first(id).is_some_and(|first| first.is_none()) {
            let Some(message) = self.read_next(store, id)? else { break };
            let place = self.names.place_of(&message);
            if self.contains(place) {
                self.pass(place.lane, place.offset);
                let job = self.names.job_in(message);
                match id {
                    LaneId::Topic(_) => self.topic_first = Some(job),
                    _ => self.lane(id).first = Some(job),
                }
            } else {
                self.pass(place.lane, place.offset + 1);
            }
        }
        Ok(self.first(id).and_then(|first| first.as_ref()))
    }

    /// Returns where a lane's first job is kept, or `None` if the lane is known to be empty.
    fn first(&mut self, id: LaneId) -> Option<&mut Option<Job>> {
        match id {
            LaneId::Topic(_) => Some(&mut self.topic_first),
            _ => self.lanes.get_mut(&id).filter(|lane| lane.next < lane.end).map(|lane| &mut lane.first),
        }
    }

    fn read_next(&mut self, store: &Store, id: LaneId) -> Result<Option<StoredMessage>> {
        if let LaneId::Topic(_) = id {
            return self.read_topic(store);
        }
        let Lane { next, end, .. } = *self.lane(id);
        let reader = self.lane(id).reader.take().unwrap_or_else(|| self.read(store, id, next).into());
        let message = next_intact(self.lane(id).reader.insert(reader))?;
        let offset = message.as_ref().map_or(end, |message| message.queue_offset().get());
        if offset > next {
            warn_of_gap(self.names.queue_of(id), next..offset);
            self.pass(id, offset);
        }
        Ok(message)
    }

    fn read_topic(&mut self, store: &Store) -> Result<Option<StoredMessage>> {
        let (reader, has_gap) = (&mut self.topic_reader, &mut self.has_topic_gap);
        let message = next_intact(&mut reader.by_ref().inspect(|read| *has_gap |= read.is_err()))?;
        if message.is_some() || !self.has_topic_gap {
            return Ok(message);
        }
        // No later message shows how far the reader has skipped. If it still finds nothing, it has passed all that the
        // queues held before that read.
        let queues = store.queues()?;
        let message = next_intact(reader)?;
        if message.is_none() {
            self.has_topic_gap = false;
            let topic = self.names.topic.clone();
            for queue in queues.iter().filter(|queue| queue.topic == topic) {
                self.pass(LaneId::Topic(queue.queue_id), queue.max_offset.get());
            }
        }
        Ok(message)
    }

    /// Removes and returns the job that [`peek`](Self::peek) has found.
    pub(crate) fn pop(&mut self, id: LaneId) -> Option<Job> {
        let job = self.first(id)?.take()?;
        let place = self.names.place_of(&job.message);
        self.pass(place.lane, place.offset + 1);
        Some(job)
    }

    /// Moves the front of a lane to the offset `next`.
    pub(crate) fn pass(&mut self, id: LaneId, next: u64) {
        let lane = self.lanes.entry(id).or_default();
        lane.next = lane.next.max(next);
        while lane.removed.first().is_some_and(|&first| first < next) {
            lane.removed.pop_first();
        }
    }

    /// Marks the job at `place` as taken out of its lane. `note` is the offset of the record that says so.
    pub(crate) fn remove(&mut self, place: Place, note: Option<u64>) {
        let lane = self.lanes.entry(place.lane).or_default();
        if place.offset >= lane.next {
            lane.removed.insert(place.offset);
        }
        self.removal_notes.extend(note.map(|note| (note, place)));
    }

    /// Returns the offset of the oldest note in [`REMOVALS`] that is needed if each lane is read from its `front`.
    pub(crate) fn oldest_removal_note(&self, front: impl Fn(&Lane) -> u64) -> Option<u64> {
        let is_needed = |job: &Place| self.get(job.lane).is_some_and(|lane| job.offset >= front(lane));
        self.removal_notes.iter().find(|(_, job)| is_needed(job)).map(|(&note, _)| note)
    }

    /// Forgets the notes in [`REMOVALS`] before the offset `first`.
    pub(crate) fn forget_removal_notes(&mut self, first: u64) {
        self.removal_notes = self.removal_notes.split_off(&first);
    }

    /// Drops the messages that were read ahead from `old`, the part of the log that the store wants to delete, or from
    /// before it. Each would keep its segment on the disk.
    pub(crate) fn forget_old_messages(&mut self, old: Range<PhysicalOffset>) {
        let is_before = |job: &Option<Job>, end| job.as_ref().is_some_and(|job| job.message.physical_offset() < end);
        for lane in self.lanes.values_mut().filter(|lane| is_before(&lane.first, old.end)) {
            (lane.reader, lane.first) = (None, None);
        }
        if is_before(&self.topic_first, old.start)
            && let Some(job) = self.pop(LaneId::Topic(0))
        {
            tracing::warn!(id = %job.id(), "retention has deleted a job");
        }
    }

    pub(crate) fn note_append(&mut self, place: Place) {
        let lane = self.lane(place.lane);
        lane.end = lane.end.max(place.offset + 1);
    }
}

pub(crate) fn warn_of_gap((topic, queue_id): (&str, u32), offsets: Range<u64>) {
    tracing::warn!(
        topic,
        queue_id,
        ?offsets,
        "a work queue's records are missing, so a job may be lost, run again, or run although it was cancelled"
    );
}

/// Returns the next readable message from `reader`. Damaged and expired messages are logged and skipped, because they
/// cannot be run and must not block the other jobs.
pub(crate) fn next_intact(
    reader: &mut impl Iterator<Item = mqsilo::Result<StoredMessage>>,
) -> Result<Option<StoredMessage>> {
    loop {
        match reader.next().transpose() {
            Err(cause) if matches!(cause.kind(), ErrorKind::Damaged | ErrorKind::Expired) => {
                tracing::warn!(%cause, "the work queue passes over what it cannot read");
            }
            other => return Ok(other?),
        }
    }
}

/// Returns the message at `offset`, or `None` if it is damaged or has been deleted.
pub(crate) fn intact_at(store: &Store, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
    next_intact(&mut store.get(offset).transpose().into_iter())
}
