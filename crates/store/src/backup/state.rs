//! Moves the state that a backup recorded (queue ends, topic deletions and the groups' positions) back or forward to
//! what it was at another point in the log, for a point-in-time restore.
//!
//! The log records the group positions that transactions set (their *moves*), but not commits outside a transaction or
//! resets. Where a group's position is unknown, the group gets the earliest possible one, because delivering a message
//! again is safer than skipping it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use commitlog::CommitLog;

use super::capture::in_config;
use super::outline::{Files, TOPICS_FILE, Topics};
use crate::check::repair::donor::DonorRecords;
use crate::dir::queue_table::QueueState;
use crate::dir::state_file::Deletions;
use crate::dir::{LMQ_POSITIONS, POSITIONS, is_safe_topic, json};
use crate::groups::advances::Advances;
use crate::groups::file::{PositionFile, Subscription};
use crate::rocketmq::deletions::find_recreated;
use crate::units::{intact_in, is_bookkeeping};
use crate::{Error, ErrorKind, PhysicalOffset, QueueOffset, Result, StoredMessage, Timestamp};

/// The maximum number of warnings about groups' positions. One further warning says how many were omitted.
const MAX_WARNINGS: usize = 100;

/// The state of the topics and groups that a restore writes to the new store.
pub(crate) struct BackupState {
    pub(crate) topics: Topics,
    pub(crate) positions: PositionFile,
    /// The queues, by topic and id, that received their first message after the backup was taken.
    pub(crate) new_queues: BTreeSet<(String, u32)>,
}

/// Parses the [`Topics`] in a backup's files. Topic names become paths, so an unsafe name is rejected as damage.
pub(crate) fn topics_in(files: &Files) -> Result<Topics> {
    let damaged = |cause: &dyn std::fmt::Display| Error::in_file(ErrorKind::Damaged, Path::new(TOPICS_FILE), cause);
    let bytes = files.get(TOPICS_FILE).ok_or_else(|| damaged(&"the backup lacks this file"))?;
    let topics: Topics = serde_json::from_slice(bytes).map_err(|cause| damaged(&cause).with_source(cause))?;
    let mut names = topics.deleted.keys().chain(topics.queues.keys()).chain(topics.beginnings.keys());
    match names.find(|name| !is_safe_topic(name)) {
        Some(name) => Err(damaged(&format_args!("{name:?} cannot be a topic"))),
        None => Ok(topics),
    }
}

/// Returns the path, within the store, of the file that holds the groups' positions.
pub(crate) fn positions_name(files: &Files) -> String {
    let [plain, light] = [POSITIONS, LMQ_POSITIONS].map(in_config);
    if files.contains_key(&light) && !files.contains_key(&plain) { light } else { plain }
}

/// Parses the groups' positions in a backup's files. Returns `None` if the backup has no positions file, because the
/// store had none or no valid one.
fn positions_in(files: &Files) -> Result<Option<PositionFile>> {
    let name = positions_name(files);
    files.get(&name).map(|bytes| json::parse(Path::new(&name), bytes)).transpose()
}

impl DonorRecords {
    /// Reads which topics were deleted, and the consumer groups' positions, from `files`: the metadata files of a store
    /// or a backup, keyed by their paths.
    ///
    /// # Errors
    /// Fails if `files` lacks the entry `queues`, which describes the topics, or if that entry or the positions file is
    /// malformed.
    pub fn of(files: &Files) -> Result<Self> {
        Ok(Self { deleted: topics_in(files)?.deleted, positions: positions_in(files)? })
    }
}

impl BackupState {
    pub(crate) fn of(files: &Files, log: &CommitLog) -> Result<Self> {
        let mut topics = topics_in(files)?;
        // A broker does not record topic deletions. mqsilo normally infers them from the broker's queue files, but a
        // backup does not keep those files. So find the topics that a broker deleted and recreated now, and record them
        // in `topics.deleted` as if mqsilo had deleted them.
        for (topic, beginning) in find_recreated(log, log.start(), std::mem::take(&mut topics.beginnings))? {
            let before = topics.deleted.entry(topic).or_default();
            *before = beginning.at.max(*before);
            topics.deleted_by = None;
        }
        Ok(Self { topics, positions: positions_in(files)?.unwrap_or_default(), new_queues: BTreeSet::new() })
    }

    /// Advances the queues, topic deletions and group positions from the moment of the backup to `time`. `range` is the
    /// part of the log that was written in between, and `later` holds the metadata files of a later backup that
    /// includes it. Returns warnings about positions and deletions that could not be determined.
    pub(crate) fn go_forward(
        &mut self,
        log: &CommitLog,
        range: Range<PhysicalOffset>,
        time: Timestamp,
        later: &Files,
    ) -> Result<Vec<String>> {
        let later_positions = positions_in(later)?.unwrap_or_default();
        let mut later = topics_in(later)?;
        later.deleted.retain(|topic, before| self.topics.deleted.get(topic) < Some(before));
        let (mut deleted, mut undone) = divide_deletions(&mut later, log, range.end, time)?;
        let beginnings = later.beginnings.into_iter().filter(|(_, beginning)| beginning.at >= range.start);
        let beginnings: Deletions = beginnings.map(|(topic, beginning)| (topic, beginning.at)).collect();
        let lives = undone.keys().chain(beginnings.keys()).map(|topic| {
            let queues = self.topics.queues.get(topic).into_iter().flatten();
            (topic.clone(), queues.map(|(&id, queue)| (id, (PhysicalOffset::ZERO, queue.last))).collect())
        });
        deleted.extend(restarts(log, range.clone(), lives.collect())?);
        undone.extend(beginnings.into_iter().filter(|&(_, at)| at >= range.end));
        for (topic, before) in deleted {
            if self.topics.deleted.get(&topic) < Some(&before) {
                self.topics.queues.remove(&topic);
                self.positions.table.retain(|key, _| key.topic() != topic);
                self.topics.deleted.insert(topic, before);
            }
        }
        let mut moves = Moves::default();
        for unit in intact_in(log, range.clone()) {
            let unit = unit?;
            moves.note_kept(&unit);
            let (topic, id, last) = (unit.topic(), unit.queue_id(), unit.physical_offset());
            let is_known = self.topics.queues.get(topic).is_some_and(|queues| queues.contains_key(&id));
            if !is_known && unit.route().is_queued() && self.topics.deleted.get(topic) <= Some(&last) {
                let state = QueueState { first: QueueOffset::ZERO, end: QueueOffset::ZERO, last };
                self.topics.queues.entry(topic.to_owned()).or_default().insert(id, state);
                self.new_queues.insert((topic.to_owned(), id));
            }
        }
        moves.forget_deleted(&self.topics.deleted);
        let mut warnings = self.doubtful_deletions(log, range.end, &undone)?;
        let is_same_topic = |topic: &str| !undone.contains_key(topic);
        warnings.extend(advance_positions(&mut self.positions, &moves, &later_positions, is_same_topic));
        Ok(warnings)
    }

    /// Rewinds the queue ends, topic deletions and group positions to what they were at `time`. `range` is the part of
    /// the log from `time` to the end of the backup.
    ///
    /// Returns warnings about positions and deletions that could not be determined, and about unconsumed messages that
    /// retention dropped before they were backed up.
    pub(crate) fn go_back(
        &mut self,
        log: &CommitLog,
        range: Range<PhysicalOffset>,
        time: Timestamp,
    ) -> Result<Vec<String>> {
        let (deleted, undone) = divide_deletions(&mut self.topics, log, range.start, time)?;
        self.topics.deleted = deleted;
        let lives = undone.keys().map(|topic| (topic.clone(), BTreeMap::new())).collect();
        self.topics.deleted.extend(restarts(log, log.start()..range.start, lives)?);
        // Recompute the end of each queue that has messages in `range`. The queue ends after its last message before
        // `range`. If the log no longer has such a message, it ends at the queue offset of its first message in
        // `range`.
        let mut ends = BTreeMap::new();
        let mut moves = Moves::default();
        for unit in intact_in(log, range.clone()) {
            let unit = unit?;
            moves.undone.note(&unit);
            let queues = self.topics.queues.get_mut(unit.topic()).filter(|_| unit.route().is_queued());
            if queues.and_then(|queues| queues.remove(&unit.queue_id())).is_some() {
                let end = unit.queue_offset();
                let expired = log.start().get().checked_sub(1).filter(|_| end.get() > 0);
                let state = expired.map(|last| QueueState { first: end, end, last: last.into() });
                ends.entry(unit.topic().to_owned()).or_insert_with(BTreeMap::new).insert(unit.queue_id(), state);
            }
        }
        let mut stored = BTreeMap::<String, BTreeMap<u32, Range<u64>>>::new();
        for unit in intact_in(log, log.start()..range.start) {
            let unit = unit?;
            moves.note_kept(&unit);
            let last = unit.physical_offset();
            if !unit.route().is_queued() || self.topics.deleted.get(unit.topic()) > Some(&last) {
                continue;
            }
            let (at, end) = (unit.queue_offset().get(), unit.queue_offset().get().saturating_add(1));
            stored.entry(unit.topic().to_owned()).or_default().entry(unit.queue_id()).or_insert(at..end).end = end;
            if let Some(state) = ends.get_mut(unit.topic()).and_then(|ends| ends.get_mut(&unit.queue_id())) {
                *state = Some(QueueState { first: QueueOffset::ZERO, end: end.into(), last });
            }
        }
        for (topic, ends) in ends {
            let ends = ends.into_iter().filter_map(|(id, state)| Some((id, state?)));
            self.topics.queues.entry(topic).or_default().extend(ends);
        }
        moves.forget_deleted(&self.topics.deleted);
        // Deleting a topic also removed its groups' positions, so the backup lacks them. If the restore brings such a
        // topic back, recover those positions from the transactions in the log.
        for (key, id, next, _) in moves.kept.iter().filter(|(key, ..)| undone.contains_key(key.topic())) {
            self.positions.table.entry(key.to_owned()).or_default().entry(id).or_insert(next);
        }
        let stored = |topic: &str, id| {
            let expired_end = self.topics.queues.get(topic).and_then(|queues| queues.get(&id));
            let expired_end = expired_end.map_or(0, |queue| queue.end.get());
            stored.get(topic).and_then(|queues| queues.get(&id)).cloned().unwrap_or(expired_end..expired_end)
        };
        let mut warnings = rewind_positions(&mut self.positions, &moves, stored);
        self.positions.set_log_offset(self.positions.log_offset().min(range.start));
        warnings.extend(self.doubtful_deletions(log, range.start, &undone)?);
        Ok(warnings)
    }

    /// Returns a warning for each topic that the restored store contains although it may have been deleted before the
    /// time being restored. `undone` holds the topic deletions that the restore does not apply, each with its log
    /// offset, and `end` is the offset at which the restored log ends. A topic gets no warning if the log after `end`
    /// shows that it still existed at that point.
    fn doubtful_deletions(&self, log: &CommitLog, end: PhysicalOffset, undone: &Deletions) -> Result<Vec<String>> {
        let mut open: BTreeSet<_> = undone.keys().map(String::as_str).collect();
        let mut doubtful: BTreeSet<_> = open.iter().copied().filter(|&topic| undone[topic] <= end).collect();
        for unit in intact_in(log, end..log.end()) {
            let unit = unit?;
            if open.is_empty() {
                break;
            }
            // If the topic's first message after `end` has queue offset 0, it may be the first message of a recreated
            // topic. Only a topic's last deletion is recorded, so there may have been an earlier one, and the message
            // does not prove that the topic existed at the time being restored.
            if let Some(topic) = unit.route().is_queued().then(|| open.take(unit.topic())).flatten()
                && unit.queue_offset() == QueueOffset::ZERO
                && unit.physical_offset() <= undone[topic]
            {
                doubtful.insert(topic);
            }
        }
        let mut restored = BTreeSet::new();
        for unit in intact_in(log, if doubtful.is_empty() { end..end } else { log.start()..end }) {
            let unit = unit?;
            if self.topics.deleted.get(unit.topic()) <= Some(&unit.physical_offset()) {
                restored.extend(doubtful.take(unit.topic()));
            }
        }
        let warning = |topic| {
            format!(
                "the topic {topic} was deleted, and no backup shows whether it still existed at that time. Its \
                 messages are restored; delete it again if they should be gone"
            )
        };
        Ok(restored.into_iter().map(warning).collect())
    }
}

/// Takes the records of deleted topics out of `topics`, and returns them in two sets: the deletions that certainly
/// happened before `time`, and all others. `end` is the offset at which the log ended at `time`.
fn divide_deletions(
    topics: &mut Topics,
    log: &CommitLog,
    end: PhysicalOffset,
    time: Timestamp,
) -> Result<(Deletions, Deletions)> {
    let are_all_earlier = topics.deleted_by.is_some_and(|deleted_by| deleted_by <= time);
    // A topic deletion is recorded with the log offset at which it happened, but not with a time. It is proven to
    // precede `time` only if a message was stored between that offset and `end`. It is not enough that the offset is
    // below `end`, because the log also grows without a new message: when the writer skips the rest of a segment, or a
    // transaction only sets a group's position.
    let is_followed = |before: PhysicalOffset| -> Result<bool> {
        let mut units = intact_in(log, before..end);
        Ok(units.find(|unit| !unit.as_ref().is_ok_and(is_bookkeeping)).transpose()?.is_some())
    };
    let (mut earlier, mut others) = (Deletions::new(), Deletions::new());
    for (topic, before) in std::mem::take(&mut topics.deleted) {
        let is_earlier = before <= end && (are_all_earlier || before < log.start() || is_followed(before)?);
        if is_earlier { &mut earlier } else { &mut others }.insert(topic, before);
    }
    Ok((earlier, others))
}

/// The physical offsets of the first and the last message in each of a topic's queues since the topic was last deleted,
/// keyed by queue id.
type Life = BTreeMap<u32, (PhysicalOffset, PhysicalOffset)>;

/// Infers unrecorded topic deletions from queues whose queue offsets restart at 0 within the log range `range`. mqsilo
/// records only a topic's last deletion, and a broker records none.
///
/// `lives` holds the topics to examine, each with the physical offsets of the first and the last message in each of its
/// queues before `range`. Returns, for each topic that restarted, the physical offset before which its messages were
/// certainly deleted. If in doubt, the lower offset is chosen, so that no message of the recreated topic counts as
/// deleted.
fn restarts(log: &CommitLog, range: Range<PhysicalOffset>, mut lives: BTreeMap<String, Life>) -> Result<Deletions> {
    let mut deleted = Deletions::new();
    for unit in intact_in(log, if lives.is_empty() { range.end..range.end } else { range }) {
        let unit = unit?;
        // A transaction that moves a group in a queue proves that the queue still existed, as a message does. The move
        // must fall before the inferred deletion, or it would apply to the recreated queue and skip its messages.
        let mut moves = Advances::default();
        moves.note(&unit);
        for (subscription, id, _, end) in moves.iter() {
            if let Some((_, last)) = lives.get_mut(subscription.topic()).and_then(|life| life.get_mut(&id)) {
                *last = end.get().saturating_sub(1).into();
            }
        }
        let Some(life) = lives.get_mut(unit.topic()).filter(|_| unit.route().is_queued()) else { continue };
        let (id, offset) = (unit.queue_id(), unit.physical_offset());
        if let Some(&(_, mut last)) = life.get(&id).filter(|_| unit.queue_offset() == QueueOffset::ZERO) {
            // A deletion covers all queues of a topic. So any queue whose first message precedes a deleted message was
            // deleted too, up to and including its own last message.
            let mut queues = Vec::from_iter(life.values().copied());
            queues.sort();
            for (first, own_last) in queues {
                last = if first <= last { last.max(own_last) } else { last };
            }
            life.retain(|_, (first, _)| *first > last);
            deleted.insert(unit.topic().to_owned(), last.get().saturating_add(1).into());
        }
        life.entry(id).or_insert((offset, offset)).1 = offset;
    }
    Ok(deleted)
}

/// The moves of consumer groups (the positions that transactions in the log set), classified by when they happened
/// relative to the restore's target time.
#[derive(Default)]
pub(crate) struct Moves {
    /// The group positions that transactions set before the time being restored.
    kept: Advances,
    /// The group positions that may have been set before or after the time being restored. A transaction without
    /// messages repeats the timestamp of the preceding message, so its own time is unknown until a restored message
    /// that follows it in the log proves that it was early enough.
    undated: Advances,
    /// The group positions that transactions set after the time being restored.
    undone: Advances,
}

impl Moves {
    /// Records the group positions that `unit` sets, if any. Call this for each unit that the restored store keeps, in
    /// log order.
    pub(crate) fn note_kept(&mut self, unit: &StoredMessage) {
        if !is_bookkeeping(unit) {
            self.kept.extend(std::mem::take(&mut self.undated));
        } else if unit.span().is_some_and(|span| span.start == unit.physical_offset()) {
            self.undated.note(unit);
        } else {
            self.kept.note(unit);
        }
    }

    /// Forgets each group position whose topic was deleted after the transaction that set it.
    pub(crate) fn forget_deleted(&mut self, deleted: &Deletions) {
        [&mut self.kept, &mut self.undated, &mut self.undone].into_iter().for_each(|it| it.forget_deleted(deleted));
    }
}

fn by_place(moves: &Advances) -> BTreeMap<(Subscription, u32), QueueOffset> {
    moves.iter().map(|(key, id, next, _)| ((key.to_owned(), id), next)).collect()
}

/// Rewinds the group positions in `file`, which comes from a backup, to the earlier time that is being restored.
/// `stored` returns the range of queue offsets that a queue holds in the restored store.
///
/// Returns warnings about groups whose positions at that time are unknown, and about messages that a group may not have
/// consumed by then but that retention has dropped.
pub(crate) fn rewind_positions(
    file: &mut PositionFile,
    moves: &Moves,
    stored: impl Fn(&str, u32) -> Range<u64>,
) -> Vec<String> {
    let [kept, undated, undone] = [&moves.kept, &moves.undated, &moves.undone].map(by_place);
    for ((key, id), &next) in undone.iter().chain(&undated) {
        file.table.entry(key.clone()).or_default().entry(*id).or_insert(next);
    }
    let mut warnings = Vec::new();
    for (key, queues) in &mut file.table {
        let (topic, group) = (key.topic(), key.group());
        let (mut unknown, mut lost, mut maybe_lost) = (Vec::new(), Vec::new(), Vec::new());
        queues.retain(|&id, position| {
            let place = (key.clone(), id);
            let Range { start, end } = stored(topic, id);
            let first = QueueOffset::new(start);
            let Some(&moved_to) = kept.get(&place) else {
                unknown.extend((start < end && *position > first).then(|| format!("offset {first} of queue {id}")));
                maybe_lost.extend((start > 0).then(|| format!("before offset {first} of queue {id}")));
                // Keep an explicit position, because a broker would start a group without one at the queue's end.
                *position = first.min(*position);
                return end > 0;
            };
            let undated = undated.get(&place).copied();
            // If the position in the backup equals the one that the group's last transaction set, assume that the group
            // commits only through transactions. Its exact position at the time being restored is then `moved_to`,
            // which its last transaction before that time set.
            if undated.is_none() && *position == undone.get(&place).copied().unwrap_or(moved_to) {
                *position = moved_to;
            } else {
                *position = moved_to.min(*position).min(undated.unwrap_or(moved_to));
                unknown.push(format!("offset {position} of queue {id}"));
            }
            lost.extend((*position < first).then(|| format!("{position} to {} of queue {id}", start - 1)));
            true
        });
        if !lost.is_empty() {
            warnings.insert(0, expired_warning(topic, group, "had not consumed the messages", &lost));
        }
        if !maybe_lost.is_empty() {
            warnings.push(expired_warning(topic, group, "may not have consumed the messages", &maybe_lost));
        }
        warnings.extend(unknown_warning(topic, group, &unknown));
    }
    limited(warnings)
}

/// Advances the group positions in `file`, which comes from a backup, to the later time that is being restored. Returns
/// a warning for each group and topic whose positions at that time are uncertain.
///
/// `later` holds the positions in the next backup. If one of them is lower, the group was reset between the two
/// backups, possibly before the time being restored, so the lower position is used. `is_same_topic` returns false for a
/// topic that was deleted between the two backups.
pub(crate) fn advance_positions(
    file: &mut PositionFile,
    moves: &Moves,
    later: &PositionFile,
    is_same_topic: impl Fn(&str) -> bool,
) -> Vec<String> {
    moves.kept.apply_to(file);
    let undated = by_place(&moves.undated);
    let mut warnings = Vec::new();
    for (key, queues) in &mut file.table {
        let (topic, group) = (key.topic(), key.group());
        let later = later.table.get(key).filter(|_| is_same_topic(topic));
        let mut unknown = Vec::new();
        for (&id, position) in queues {
            let reset = later.map(|later| later.get(&id).copied().unwrap_or_default()).filter(|later| later < position);
            if let Some(other) = undated.get(&(key.clone(), id)).copied().into_iter().chain(reset).min() {
                *position = other.min(*position);
                unknown.push(format!("offset {position} of queue {id}"));
            }
        }
        warnings.extend(unknown_warning(topic, group, &unknown));
    }
    limited(warnings)
}

fn unknown_warning(topic: &str, group: &str, places: &[String]) -> Option<String> {
    (!places.is_empty()).then(|| {
        format!(
            "no backup shows where the group {group} was in {topic} at that time, so it is put back to {} and may get \
             messages again",
            places.join(", ")
        )
    })
}

fn expired_warning(topic: &str, group: &str, claim: &str, messages: &[String]) -> String {
    format!(
        "at that time the group {group} {claim} {} of {topic}. They are missing, because retention dropped them before \
         the oldest backup; restore that backup's own time to get all that was still unconsumed then",
        messages.join(", ")
    )
}

fn limited(mut warnings: Vec<String>) -> Vec<String> {
    if let Some(more @ 1..) = warnings.len().checked_sub(MAX_WARNINGS) {
        warnings.truncate(MAX_WARNINGS);
        warnings.push(format!("{more} more warnings about the positions of groups are left out"));
    }
    warnings
}
