//! What the store has promised so far, and the check of its answers against that.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use mqsilo::Receipt;

use super::answers::Answers;
use super::step::{Record, Step, Transact};

/// A topic and a queue id.
pub type QueueName = (String, u32);
/// A group, and a queue that it reads.
pub type Position = (&'static str, QueueName);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Promise {
    /// It may or may not be there.
    None,
    /// It survives a kill.
    Written,
    /// It survives a power cut.
    Durable,
}

#[derive(Clone)]
struct Sent {
    record: Arc<Record>,
    queue_offset: u64,
    physical_offset: Option<u64>,
    promise: Promise,
    /// The number of the step that sent it. A crash keeps all of a step's messages or none.
    step: u64,
    /// It is kept only with all that was sent before it.
    is_transacted: bool,
}

/// A value that a position can have.
#[derive(Clone, Copy, Debug, Default)]
struct Candidate {
    next: Option<u64>,
    /// The step whose messages it stands or falls with.
    step: Option<u64>,
}

impl Candidate {
    fn committed(next: Option<u64>) -> Self {
        Self { next, step: None }
    }
}

#[derive(Clone, Default)]
pub struct Model {
    /// In log order. Whatever else the store returns is a phantom, or has come back from the dead.
    sent: Vec<Sent>,
    /// Where each queue can end after a crash. While the store runs, it ends at the top of that range.
    ends: BTreeMap<QueueName, RangeInclusive<u64>>,
    /// The values that each position can have. The last is the newest.
    positions: BTreeMap<Position, Vec<Candidate>>,
    steps: u64,
    /// A deletion that was begun and not acknowledged: all of the topic is there, or none.
    deleting: Option<String>,
    /// Retention was allowed to remove what lies before this offset.
    may_start_at: u64,
    /// The same on a full disk, where a transaction's moves can go with its messages before they are saved.
    may_lose_moves_before: u64,
    /// Retention has said that it did.
    starts_at: u64,
    /// What survived a power cut is on the disk, so it is durable from then on.
    follows_power_cut: bool,
}

impl Model {
    /// A store that durably holds `answers`.
    pub fn holding(answers: Answers) -> Self {
        let sent = answers.messages.into_iter().map(|found| Sent {
            record: Arc::new(found.record),
            queue_offset: found.queue_offset,
            physical_offset: Some(found.physical_offset),
            promise: Promise::Durable,
            step: 0,
            is_transacted: false,
        });
        let ends = answers.queues.into_iter().map(|(queue, range)| (queue, range.end..=range.end)).collect();
        Self { sent: sent.collect(), ends, ..Self::default() }
    }

    pub fn queue_ends(&self) -> impl ExactSizeIterator<Item = (&QueueName, u64)> {
        self.ends.iter().map(|(queue, end)| (queue, *end.end()))
    }

    /// From now on the step may have happened, in part or in full.
    pub fn begin(&mut self, step: &Step) {
        self.steps += 1;
        if let Step::Transact(Transact { records, group: Some(group), .. }) = step
            && let Some(end) = self.ends.get(&records[0].queue).map(|end| *end.end()).filter(|&end| end > 0)
        {
            let candidate = Candidate { next: Some(end), step: Some(self.steps) };
            self.candidates((group, records[0].queue.clone())).push(candidate);
        }
        for record in step.records() {
            let end = self.ends.entry(record.queue.clone()).or_insert(0..=0);
            let queue_offset = *end.end();
            *end = *end.start()..=queue_offset + 1;
            self.sent.push(Sent {
                record: record.clone(),
                queue_offset,
                physical_offset: None,
                promise: Promise::None,
                step: self.steps,
                is_transacted: matches!(step, Step::Transact(_)),
            });
        }
        match step {
            Step::Commit { group, queue, next } => {
                self.candidates((group, queue.clone())).push(Candidate::committed(Some(*next)));
            }
            Step::DeleteTopic(topic) => self.deleting = Some(topic.clone()),
            _ => {}
        }
    }

    fn candidates(&mut self, position: Position) -> &mut Vec<Candidate> {
        self.positions.entry(position).or_insert(vec![Candidate::default()])
    }

    /// The step was acknowledged.
    pub fn finish(&mut self, step: &Step, receipts: &[Receipt]) -> Result<()> {
        let first = self.sent.len() - step.records().len();
        self.sent[first..].iter_mut().for_each(|sent| sent.promise = Promise::Written);
        for (sent, receipt) in self.sent[first..].iter_mut().zip(receipts) {
            ensure!(receipt.queue_offset().get() == sent.queue_offset, "{sent} got {receipt:?}");
            sent.physical_offset = Some(receipt.physical_offset().get());
        }
        match step {
            Step::AppendDurable(_)
            | Step::Transact(Transact { is_durable: true, .. })
            | Step::Sync
            | Step::SyncAsReader
            | Step::Checkpoint
            | Step::Close
            | Step::Repair => self.make_durable(),
            Step::Commit { group, queue, next } => {
                drop(self.positions.insert((group, queue.clone()), vec![Candidate::committed(Some(*next))]))
            }
            Step::DeleteTopic(_) => self.finish_deleting(),
            _ => {}
        }
        Ok(())
    }

    fn make_durable(&mut self) {
        for sent in self.sent.iter_mut().filter(|sent| sent.promise == Promise::Written) {
            sent.promise = Promise::Durable;
            if let Some(end) = self.ends.get_mut(&sent.record.queue) {
                *end = (sent.queue_offset + 1).max(*end.start())..=*end.end();
            }
        }
    }

    fn finish_deleting(&mut self) {
        let Some(topic) = self.deleting.take() else { return };
        self.sent.retain(|sent| sent.record.queue.0 != topic);
        self.ends.retain(|queue, _| queue.0 != topic);
        self.positions.retain(|(_, queue), _| queue.0 != topic);
    }

    pub fn allow_pruning(&mut self, log_start: u64, may_be_full: bool) {
        self.may_start_at = self.may_start_at.max(log_start);
        if may_be_full {
            self.may_lose_moves_before = self.may_start_at;
        }
    }

    pub fn finish_pruning(&mut self, log_start: u64) {
        self.starts_at = log_start;
    }

    pub fn follows_power_cut(&self) -> bool {
        self.follows_power_cut
    }

    pub fn cut_power(&mut self) {
        self.sent.iter_mut().filter(|sent| sent.promise == Promise::Written).for_each(|it| it.promise = Promise::None);
        self.follows_power_cut = true;
    }

    /// Checks that `answers` keep every promise, and then holds the store to them.
    pub fn settle(&mut self, answers: &Answers) -> Result<()> {
        if self.deleting.as_ref().is_some_and(|topic| answers.queues.keys().all(|queue| queue.0 != *topic)) {
            self.finish_deleting();
        }
        self.deleting = None;
        let is_kept_by_step = self.settle_messages(answers)?;
        self.settle_ends(answers)?;
        self.settle_positions(answers, &is_kept_by_step)?;
        if std::mem::take(&mut self.follows_power_cut) {
            self.make_durable();
        }
        Ok(())
    }

    /// Returns whether each step's messages were kept.
    fn settle_messages(&mut self, answers: &Answers) -> Result<BTreeMap<u64, bool>> {
        ensure!(answers.log.start >= self.starts_at, "the log was pruned up to {}, and is back", self.starts_at);
        let bodies: HashSet<_> = self.sent.iter().map(|sent| &sent.record.body).collect();
        if let Some(found) = answers.messages.iter().find(|found| !bodies.contains(&found.record.body)) {
            bail!("{found} was refused, deleted, lost before or never sent");
        }
        let mut found = answers.messages.iter().peekable();
        let (mut is_kept_by_step, mut first_lost) = (BTreeMap::new(), None);
        for mut sent in std::mem::take(&mut self.sent) {
            if self.has_expired(&sent, answers) {
                let has_kept_moves = sent.physical_offset.is_none_or(|it| it >= self.may_lose_moves_before);
                is_kept_by_step.extend(has_kept_moves.then_some((sent.step, true)));
                continue;
            }
            let found = found.next_if(|found| found.record == *sent.record);
            let is_kept = *is_kept_by_step.entry(sent.step).or_insert(found.is_some());
            ensure!(is_kept == found.is_some(), "{sent} has not shared the fate of its batch or transaction");
            if let Some(found) = found {
                if let Some(lost) = first_lost.as_ref().filter(|_| sent.is_transacted) {
                    bail!("{sent} is of a transaction, and has outlasted {lost}");
                }
                let is_in_place = found.queue_offset == sent.queue_offset
                    && *sent.physical_offset.get_or_insert(found.physical_offset) == found.physical_offset;
                ensure!(is_in_place, "{sent} has become {found}");
                sent.promise = sent.promise.max(Promise::Written);
                self.sent.push(sent);
            } else {
                ensure!(sent.promise == Promise::None, "{sent} is lost");
                first_lost.get_or_insert(sent);
            }
        }
        match found.next() {
            Some(found) => bail!("{found} is a duplicate, changed or out of order"),
            None => Ok(is_kept_by_step),
        }
    }

    fn has_expired(&self, sent: &Sent, answers: &Answers) -> bool {
        match sent.physical_offset {
            Some(offset) => offset < self.may_start_at.min(answers.log.start),
            // A killed writer tells no receipts, and its disk budget can drop what it has just written.
            None => {
                let queue = answers.queues.get(&sent.record.queue);
                (1..=self.may_start_at).contains(&answers.log.start)
                    && queue.is_some_and(|it| sent.queue_offset < it.start)
            }
        }
    }

    fn settle_ends(&mut self, answers: &Answers) -> Result<()> {
        if let Some(queue) = answers.queues.keys().find(|queue| !self.ends.contains_key(queue)) {
            bail!("{queue:?} should not exist");
        }
        for (queue, allowed) in &mut self.ends {
            let end = answers.queues.get(queue).map_or(0, |range| range.end);
            ensure!(allowed.contains(&end), "{queue:?} ends at {end}, outside {allowed:?}");
            *allowed = *allowed.start()..=end;
        }
        self.ends.retain(|_, allowed| *allowed.end() > 0);
        Ok(())
    }

    fn settle_positions(&mut self, answers: &Answers, is_kept_by_step: &BTreeMap<u64, bool>) -> Result<()> {
        for position in answers.positions.keys().filter(|_| self.may_start_at > 0).cloned().collect::<Vec<_>>() {
            self.candidates(position);
        }
        if let Some(position) = answers.positions.keys().find(|position| !self.positions.contains_key(position)) {
            bail!("{position:?} should have no position");
        }
        for (position, candidates) in &mut self.positions {
            let fate = |candidate: &Candidate| is_kept_by_step.get(&candidate.step?).copied();
            candidates.retain(|candidate| fate(candidate) != Some(false));
            // A position past the end of a recovered queue must skip nothing new, and neither must none at all.
            let range = answers.queues.get(&position.1).cloned().unwrap_or_default();
            candidates.iter_mut().filter_map(|it| it.next.as_mut()).for_each(|next| *next = range.end.min(*next));
            let allowed = &candidates[candidates.iter().rposition(|it| fate(it) == Some(true)).unwrap_or(0)..];
            let found = answers.positions.get(position).copied();
            // Pruning gives a group a position where it had none, so that it learns what it has missed.
            let agrees =
                |it: &Candidate| it.next.map_or(0..=range.start, |next| next..=next).contains(&found.unwrap_or(0));
            ensure!(allowed.iter().any(agrees), "{position:?} is at {found:?}, and not one of {allowed:?}");
            if self.follows_power_cut {
                *candidates = vec![Candidate::committed(found)];
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Sent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { record, queue_offset, physical_offset, promise, .. } = self;
        write!(f, "message {queue_offset} of {:?} (offset {physical_offset:?}, promise: {promise:?})", record.queue)
    }
}
