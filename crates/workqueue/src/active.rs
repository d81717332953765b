//! The jobs that are leased or wait for their key. The journal has a copy of each, so only they need memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use mqsilo::{PhysicalOffset, Store, Timestamp};

use crate::Result;
use crate::job::{Job, JobState};
use crate::lanes::{JOURNAL, Lanes, next_job};

/// Each job goes by the offset of its first record in the journal.
#[derive(Debug, Default)]
pub(crate) struct Active {
    ordered_by_key: bool,
    entries: HashMap<u64, Entry>,
    /// By the offset of their newest records.
    by_record: BTreeMap<u64, u64>,
    /// The leased ones, by when that runs out.
    leases: BTreeSet<(Duration, u64)>,
    /// The waiting ones whose turn it is, by when they are due.
    turns: BTreeSet<(Timestamp, u64)>,
    /// The jobs of each key, in order.
    lines: HashMap<String, VecDeque<u64>>,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) job: Job,
    /// Of its newest record.
    pub(crate) record: (u64, PhysicalOffset),
    /// When its lease runs out, if it has one.
    pub(crate) deadline: Duration,
}

impl Active {
    /// The leases of an earlier process have run out.
    pub(crate) fn read(store: &Store, lanes: &Lanes, ordered_by_key: bool) -> Result<Self> {
        let mut open = BTreeMap::new();
        let mut journal = lanes.read(store, JOURNAL);
        while let Some(job) = next_job(&mut journal)? {
            match job.stamp.state {
                JobState::Leased | JobState::Waiting => open.insert(job.stamp.subject, job),
                JobState::Released | JobState::Acknowledged => open.remove(&job.stamp.subject),
                _ => None,
            };
        }
        let mut active = Self { ordered_by_key, ..Self::default() };
        for job in open.into_values() {
            let record = (job.message.queue_offset().get(), job.message.physical_offset());
            active.put(Entry { job, record, deadline: Duration::ZERO });
        }
        Ok(active)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn leased(&self) -> usize {
        self.leases.len()
    }

    pub(crate) fn get(&self, number: u64) -> Option<&Entry> {
        self.entries.get(&number)
    }

    /// From the oldest record to the newest.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.by_record.values().map(|number| &self.entries[number])
    }

    pub(crate) fn first_to_run_out(&self) -> Option<&Entry> {
        self.leases.first().map(|(_, number)| &self.entries[number])
    }

    pub(crate) fn next_turn(&self) -> Option<&Job> {
        self.turns.first().map(|(_, number)| &self.entries[number].job)
    }

    /// The key that the job must have to itself.
    pub(crate) fn key_of(&self, job: &Job) -> Option<String> {
        self.ordered_by_key.then(|| job.message.keys().next().map(Into::into))?
    }

    pub(crate) fn is_key_taken(&self, job: &Job) -> bool {
        self.key_of(job).is_some_and(|key| self.lines.contains_key(&key))
    }

    /// Adds a job, or replaces its entry.
    pub(crate) fn put(&mut self, entry: Entry) {
        let number = entry.job.stamp.subject;
        let is_new = self.unlist(number).is_none();
        let line = self.key_of(&entry.job).map(|key| self.lines.entry(key).or_default());
        let is_first = line.is_none_or(|line| {
            line.extend(is_new.then_some(number));
            line.front() == Some(&number)
        });
        if entry.job.stamp.state == JobState::Leased {
            self.leases.insert((entry.deadline, number));
        } else if is_first {
            self.turns.insert((entry.job.stamp.due, number));
        }
        self.by_record.insert(entry.record.0, number);
        self.entries.insert(number, entry);
    }

    /// It is then the turn of the next job with its key.
    pub(crate) fn remove(&mut self, number: u64) {
        let Some(key) = self.unlist(number).and_then(|entry| self.key_of(&entry.job)) else { return };
        let Some(line) = self.lines.get_mut(&key) else { return };
        line.iter().position(|&other| other == number).and_then(|place| line.remove(place));
        match line.front().map(|next| self.entries[next].job.stamp) {
            Some(next) if next.state == JobState::Waiting => _ = self.turns.insert((next.due, next.subject)),
            Some(_) => {}
            None => _ = self.lines.remove(&key),
        }
    }

    fn unlist(&mut self, number: u64) -> Option<Entry> {
        let entry = self.entries.remove(&number)?;
        self.by_record.remove(&entry.record.0);
        self.leases.remove(&(entry.deadline, number));
        self.turns.remove(&(entry.job.stamp.due, number));
        Some(entry)
    }
}
