//! The *active* jobs: those that are in memory, and whose state is recorded in the journal. They are the jobs that are
//! leased or wait for their ordering key, and a limited number of other waiting jobs.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use mqsilo::{MessageId, StoredMessage, Timestamp};

use crate::job::Job;
use crate::lanes::{LaneId, Place};
use crate::stamp::{JobState, Priority, Stamp};

/// Jobs in the order of their [rank](Stamp::rank).
type Ranked = BTreeSet<(Timestamp, u64)>;

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) stamp: Stamp,
    pub(crate) id: String,
    /// The hash of `id`, unless the job can be found by the number in its id.
    id_hash: Option<u64>,
    /// The hash of the job's ordering key. Jobs whose keys collide merely run one at a time.
    pub(crate) key: Option<u64>,
    pub(crate) error: Option<String>,
    /// The message with the job's contents.
    pub(crate) body: Place,
    /// The job's newest record in the journal, if it has one.
    pub(crate) record: Option<Place>,
}

#[derive(Debug, Default)]
pub(crate) struct Active {
    pub(crate) ordered_by_key: bool,
    hasher: RandomState,
    entries: HashMap<u64, Entry>,
    indexes: Indexes,
}

/// The numbers of the active jobs, sorted in the ways that the queue needs. Each job that is waiting to run is in
/// exactly one of `timers`, `runnable`, `unlined` and `blocked`.
#[derive(Debug, Default)]
struct Indexes {
    /// The latest time that [`Active::advance`] was given.
    now: Timestamp,
    /// The jobs that were not due at `now`, by due time.
    timers: BTreeSet<(Timestamp, u64)>,
    /// For each priority, the jobs that can be leased.
    runnable: [Ranked; Priority::ALL.len()],
    /// For each priority, the jobs that are due, and have yet to join the line for their ordering key.
    unlined: [Ranked; Priority::ALL.len()],
    /// The jobs that are not the first in their line.
    blocked: Ranked,
    /// The ordering key, the turn and the number of each job that is in a line.
    lines: BTreeSet<(u64, u64, u64)>,
    leased: usize,
    dead: BTreeSet<u64>,
    ids: BTreeSet<(u64, u64)>,
    /// The lane and the offset of each message that must be kept because it has a job's contents.
    bodies: BTreeSet<(LaneId, u64, u64)>,
    /// The offset of each journal record that the next opening must read.
    records: BTreeSet<(u64, u64)>,
}

impl Active {
    pub(crate) fn new(ordered_by_key: bool) -> Self {
        Self { ordered_by_key, ..Self::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn get(&self, number: u64) -> Option<&Entry> {
        self.entries.get(&number)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// Iterates over the jobs with this id. Dead letters and ended jobs can share their id with an open job.
    pub(crate) fn with_id(&self, id: &str) -> impl Iterator<Item = &Entry> {
        let hash = self.hasher.hash_one(id);
        let listed = self.indexes.ids.range((hash, 0)..=(hash, u64::MAX)).map(|&(_, number)| number);
        let named = id.parse::<MessageId>().ok().map(|id| id.physical_offset().get());
        listed.chain(named).filter_map(|number| self.get(number)).filter(move |entry| entry.id == id)
    }

    /// Returns the hash of a job's ordering key, which is its first message key, if jobs are ordered by key.
    pub(crate) fn key_of(&self, message: &StoredMessage) -> Option<u64> {
        self.ordered_by_key.then(|| message.keys().next().map(|key| self.hasher.hash_one(&*key)))?
    }

    /// Adds a job whose message is at `body`. No active job may have its number. Jobs that already have a turn must be
    /// added in the order of their turns.
    pub(crate) fn insert(&mut self, job: &Job, body: Place, record: Option<Place>) {
        let id = job.id();
        let id_hash = job.message.uniq_key().is_some().then(|| self.hasher.hash_one(&*id));
        let (key, error) = (self.key_of(&job.message), job.error.clone());
        let entry = Entry { stamp: job.stamp, id: id.into_owned(), id_hash, key, error, body, record };
        self.indexes.ids.extend(id_hash.map(|hash| (hash, job.stamp.number)));
        self.indexes.lines.extend(entry.place_in_line());
        self.indexes.bodies.extend(entry.needed_body());
        self.indexes.records.extend(entry.needed_record());
        self.indexes.list(&entry);
        self.entries.insert(job.stamp.number, entry);
    }

    /// Changes a job, and updates the indexes. If the job leaves its line, the next one there can run.
    pub(crate) fn update(&mut self, number: u64, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        let indexes = &mut self.indexes;
        let (stamp, line, body, record) =
            (entry.stamp, entry.place_in_line(), entry.needed_body(), entry.needed_record());
        change(entry);
        replace(&mut indexes.bodies, body, entry.needed_body());
        replace(&mut indexes.records, record, entry.needed_record());
        if stamp == entry.stamp {
            return;
        }
        replace(&mut indexes.lines, line, entry.place_in_line());
        indexes.unlist(&stamp);
        indexes.list(entry);
        if let Some((key, ..)) = line.filter(|_| entry.place_in_line().is_none())
            && let Some(next) = indexes.first_in_line(key).and_then(|next| self.entries.get(&next))
        {
            indexes.unlist(&next.stamp);
            indexes.list(next);
        }
    }

    pub(crate) fn remove(&mut self, number: u64) {
        if self.get(number).is_some_and(|entry| entry.stamp.state.is_kept()) {
            self.update(number, |entry| entry.stamp.state = JobState::Released);
        }
        if let Some(hash) = self.entries.remove(&number).and_then(|entry| entry.id_hash) {
            self.indexes.ids.remove(&(hash, number));
        }
    }

    /// Sorts the jobs into those that are due at `now` and those that are not.
    pub(crate) fn advance(&mut self, now: Timestamp) {
        let Self { indexes, entries, .. } = self;
        let mut moved = Vec::from_iter(indexes.timers.range(..=(now, u64::MAX)).map(|&(_, number)| number));
        if now < std::mem::replace(&mut indexes.now, now) {
            let due = indexes.runnable.iter().chain(&indexes.unlined);
            moved.extend(due.flat_map(|ranked| ranked.range((now, 0)..)).map(|&(_, number)| number));
        }
        for entry in moved.iter().filter_map(|number| entries.get(number)) {
            indexes.unlist(&entry.stamp);
            indexes.list(entry);
        }
    }

    pub(crate) fn next_due(&self) -> Option<Timestamp> {
        self.indexes.timers.first().map(|&(due, _)| due)
    }

    /// Returns the rank of the first job of this priority that can be leased.
    pub(crate) fn first_runnable(&self, priority: Priority) -> Option<(Timestamp, u64)> {
        self.indexes.runnable[priority as usize].first().copied()
    }

    /// Returns the rank of the first job of this priority that is due, and has yet to join the line for its key.
    pub(crate) fn first_unlined(&self, priority: Priority) -> Option<(Timestamp, u64)> {
        self.indexes.unlined[priority as usize].first().copied()
    }

    /// Returns the first job of the line that `entry` is in, if it is in one.
    pub(crate) fn first_in_line_of(&self, entry: &Entry) -> Option<&Entry> {
        self.get(self.indexes.first_in_line(entry.place_in_line()?.0)?)
    }

    /// Returns the numbers of ready, leased, scheduled and dead jobs.
    pub(crate) fn counts(&self) -> [u64; 4] {
        let Indexes { timers, leased, dead, .. } = &self.indexes;
        [self.ready().map(BTreeSet::len).sum(), *leased, timers.len(), dead.len()].map(|count| count as u64)
    }

    /// Returns the time at which the oldest ready job became ready.
    pub(crate) fn oldest_ready(&self) -> Option<Timestamp> {
        self.ready().filter_map(BTreeSet::first).map(|&(time, _)| time).min()
    }

    fn ready(&self) -> impl Iterator<Item = &Ranked> {
        self.indexes.runnable.iter().chain(&self.indexes.unlined).chain([&self.indexes.blocked])
    }

    pub(crate) fn leased(&self) -> usize {
        self.indexes.leased
    }

    pub(crate) fn dead(&self) -> impl Iterator<Item = &Entry> {
        self.indexes.dead.iter().map(|number| &self.entries[number])
    }

    /// Iterates over the jobs whose contents are in `lane` at the offset `from` or later, in the lane's order.
    pub(crate) fn with_body_in(&self, lane: LaneId, from: u64) -> impl Iterator<Item = &Entry> {
        self.indexes
            .bodies
            .range((lane, from, 0)..=(lane, u64::MAX, u64::MAX))
            .map(|(.., number)| &self.entries[number])
    }

    /// Iterates over the jobs that have a record in the journal and have not ended, oldest record first.
    pub(crate) fn by_record(&self) -> impl Iterator<Item = (&Entry, Place)> {
        let entries = self.indexes.records.iter().map(|(_, number)| &self.entries[number]);
        entries.filter_map(|entry| Some((entry, entry.record?)))
    }
}

impl Entry {
    fn place_in_line(&self) -> Option<(u64, u64, u64)> {
        let Stamp { state, turn, number, .. } = self.stamp;
        self.key.filter(|_| turn > 0 && state.is_open()).map(|key| (key, turn, number))
    }

    fn needed_body(&self) -> Option<(LaneId, u64, u64)> {
        self.stamp.state.is_kept().then_some((self.body.lane, self.body.offset, self.stamp.number))
    }

    fn needed_record(&self) -> Option<(u64, u64)> {
        self.record.filter(|_| self.stamp.state.is_kept()).map(|record| (record.offset, self.stamp.number))
    }
}

impl Indexes {
    fn first_in_line(&self, key: u64) -> Option<u64> {
        self.lines.range((key, 0, 0)..=(key, u64::MAX, u64::MAX)).next().map(|&(.., number)| number)
    }

    fn list(&mut self, entry: &Entry) {
        let stamp @ Stamp { number, .. } = entry.stamp;
        let line = entry.place_in_line();
        match stamp.state {
            JobState::Leased => self.leased += 1,
            JobState::Dead => _ = self.dead.insert(number),
            state if !state.is_queued() => {}
            _ if line.is_some_and(|(key, ..)| self.first_in_line(key) != Some(number)) => {
                self.blocked.insert(stamp.rank());
            }
            _ if stamp.is_early(self.now) => _ = self.timers.insert((stamp.due, number)),
            _ if entry.key.is_some() && line.is_none() => {
                _ = self.unlined[stamp.priority as usize].insert(stamp.rank())
            }
            _ => _ = self.runnable[stamp.priority as usize].insert(stamp.rank()),
        }
    }

    fn unlist(&mut self, stamp: &Stamp) {
        let (rank, priority) = (stamp.rank(), stamp.priority as usize);
        match stamp.state {
            JobState::Leased => self.leased -= 1,
            JobState::Dead => _ = self.dead.remove(&stamp.number),
            _ => {
                _ = self.runnable[priority].remove(&rank)
                    || self.timers.remove(&(stamp.due, stamp.number))
                    || self.unlined[priority].remove(&rank)
                    || self.blocked.remove(&rank);
            }
        }
    }
}

fn replace<T: Ord>(set: &mut BTreeSet<T>, old: Option<T>, new: Option<T>) {
    if old != new {
        if let Some(old) = old {
            set.remove(&old);
        }
        set.extend(new);
    }
}
