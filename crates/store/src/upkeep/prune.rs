//! Decides which segments retention drops, and which queue and index files point only into them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use consumequeue::Queue;
use segment::fs;

use crate::ages::Ages;
use crate::catalog::view::View;
use crate::compat::{Backlog, Broker};
use crate::dir::Paths;
use crate::groups::positions::{Positions, unread};
use crate::groups::table::Direction;
use crate::jobs::visible_group;
use crate::{Error, Pending, PhysicalOffset, Pruned, QueueOffset, Result, Retention, is_system_group};

/// Returns what `retention` would drop, without dropping it.
pub(crate) fn plan(holds: Holds<'_>, retention: &Retention) -> Result<Pruned> {
    let (log_start, hold) = new_start(holds, retention, &mut NewestTimes::default())?;
    list_expired(holds.view, log_start, hold)
}

/// Returns the offset at which the log starts once `retention` has been applied. If a message that is still needed
/// keeps further segments from being dropped, also returns which group or broker needs that message.
pub(crate) fn new_start(
    holds: Holds<'_>,
    retention: &Retention,
    newest_in: &mut NewestTimes,
) -> Result<(PhysicalOffset, Option<Hold>)> {
    let view = holds.view;
    let mut start = view.log.start();
    let end = view.log.end();
    let ages = view.time.ages(&view.log);
    let cutoff = retention.keep_for.map(|age| ages.cutoff(age));
    let mut segments = view.log.segments();
    let mut oldest = None;
    let mut stored = if retention.keep_bytes.is_some() { view.log.bytes_in(start..end)? } else { 0 };
    segments.retain(|segment| segment.start < end);
    for (number, pair) in segments.windows(2).enumerate() {
        let segment = &pair[0];
        let next = pair[1].start;
        let must_go = segment.start < retention.drop_before || retention.keep_bytes.is_some_and(|bytes| stored > bytes);
        if !must_go && !cutoff.map_or(Ok(false), |cutoff| newest_in.is_older(view, segment, &ages, cutoff))? {
            break;
        }
        if number == 0 && !retention.drop_unread {
            oldest = holds.oldest()?;
        }
        if let Some((_, hold)) = oldest.take_if(|(offset, _)| *offset < next) {
            return Ok((start, Some(hold)));
        }
        stored = stored.saturating_sub(view.log.bytes_in(start..next)?);
        start = next;
    }
    Ok((start, None))
}

/// Gives each consumer group a position (the next queue offset to read) in every subscribed queue where it has none and
/// where messages before `new_start` are about to be dropped. The position is that of the queue's oldest message.
/// Without it, the group would start at the oldest remaining message, and never learn that it has missed any.
pub(crate) fn pin_unread(view: &View, positions: &Positions, new_start: PhysicalOffset) -> Result<()> {
    for (subscription, known) in positions.all().unwrap_or_default() {
        let queues = view.catalog.queues_of(subscription.topic(), None).into_iter();
        for (id, queue) in queues.filter(|(id, _)| !known.contains_key(id) && !is_system_group(subscription.group())) {
            let oldest = queue.min_offset(view.log.start())?;
            if oldest < queue.min_offset(new_start)? {
                // The group may have committed, or left the topic, since the positions were copied.
                let mut table = positions.table();
                if table.queues(&subscription).is_some_and(|queues| !queues.contains_key(&id)) {
                    table.set_unlogged(&subscription, [(id, oldest)], Direction::Forward);
                }
            }
        }
    }
    Ok(())
}

fn expired_files(view: &View, log_start: PhysicalOffset) -> Result<Vec<PathBuf>> {
    let segments = view.log.segments().into_iter().filter(|segment| segment.end <= log_start);
    let mut files: Vec<_> = segments.map(|segment| view.log.path_of(segment.start)).collect();
    if !files.is_empty() {
        files.extend(expired_derived_files(view, log_start)?);
    }
    Ok(files)
}

/// Returns the queue and index files whose entries all point before `log_start`.
pub(crate) fn expired_derived_files(view: &View, log_start: PhysicalOffset) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for (.., queue) in view.catalog.queues() {
        files.extend(queue.expired_files(log_start)?);
    }
    files.extend(view.index.expired_files(log_start));
    Ok(files)
}

/// Returns the report for pruning the log up to `log_start`, without removing any file.
pub(crate) fn list_expired(view: &View, log_start: PhysicalOffset, hold: Option<Hold>) -> Result<Pruned> {
    let files = expired_files(view, log_start)?;
    let len_of = |path: &PathBuf| Ok(fs::metadata(path)?.map_or(0, |file| file.len()));
    let bytes = files.iter().map(len_of).sum::<Result<_>>()?;
    let pruned = Pruned { files, bytes, log_start, ..Pruned::default() };
    Ok(match hold {
        Some(Hold::Group(backlog)) => Pruned {
            held_kind: Some(backlog.kind),
            held_by: Some(backlog.group),
            held_in: Some(backlog.topic),
            ..pruned
        },
        Some(Hold::Broker(message)) => {
            Pruned { held_kind: Some(message.kind.into()), held_for: Some(message), ..pruned }
        }
        None => pruned,
    })
}

/// The reason why a part of the log may not be dropped.
#[derive(Debug)]
pub(crate) enum Hold {
    /// A consumer group has yet to read a message in that part of the log.
    Group(Backlog),
    /// That part of the log has a message that a RocketMQ broker has yet to deliver (such as a delayed one), or one
    /// whose transaction is neither committed nor rolled back.
    Broker(Pending),
}

/// The parts of a store that are used to determine which messages are still needed, and by whom.
#[derive(Clone, Copy)]
pub(crate) struct Holds<'a> {
    pub(crate) paths: &'a Paths,
    pub(crate) view: &'a View,
    pub(crate) positions: &'a Positions,
    pub(crate) broker: &'a dyn Broker,
}

impl Holds<'_> {
    /// Returns the offset of the oldest message that a group or the broker still needs, and which of them needs it.
    pub(crate) fn oldest(self) -> Result<Option<(PhysicalOffset, Hold)>> {
        let owed = self.broker.oldest_pending(self.paths, self.view, self.positions)?;
        let mut oldest = owed.map(|message| (message.physical_offset, Hold::Broker(message)));
        for mut backlog in self.backlogs()? {
            let mut first = None;
            for (id, queue) in self.view.catalog.queues_of(&backlog.topic, None) {
                let unread = first_unread(self.view, &queue, backlog.positions.get(&id).copied())?;
                first = first.into_iter().chain(unread).min();
            }
            if let Some(offset) = first
                && oldest.as_ref().is_none_or(|(oldest, _)| offset < *oldest)
            {
                backlog.group = visible_group(&backlog.group).to_owned();
                oldest = Some((offset, Hold::Group(backlog)));
            }
        }
        Ok(oldest)
    }

    /// Returns one entry for each consumer group and each topic whose messages must be kept until that group has read
    /// them. The entry has the group's position in each queue.
    pub(crate) fn backlogs(self) -> Result<Vec<Backlog>> {
        self.broker.backlogs(self.paths, &self.view.catalog, Backlog::of_subscriptions(self.positions.all()?))
    }
}

/// Returns the physical offset of the first stored message in `queue` that a group at `position` has not read, or
/// `None` if it has read them all. Without a position, all messages are unread.
pub(crate) fn first_unread(
    view: &View,
    queue: &Queue,
    position: Option<QueueOffset>,
) -> Result<Option<PhysicalOffset>> {
    let stored = queue.min_offset(view.log.start())?..queue.max_offset();
    let next = queue.search(unread(stored, position), |_| Ok::<_, Error>(Some(true)))?;
    Ok(queue.get(next)?.map(|entry| entry.physical_offset()))
}

/// Caches when the newest unit of a segment was stored, in milliseconds corrected for jumps of the wall clock. Only
/// segments that had to be scanned to find that time are listed.
#[derive(Debug, Default)]
pub(crate) struct NewestTimes {
    by_segment: BTreeMap<PhysicalOffset, i64>,
    /// The record of the wall clock's jumps that was used to compute the times in `by_segment`. A new jump makes those
    /// times invalid, so `by_segment` is then cleared.
    ages: Option<Ages>,
}

impl NewestTimes {
    /// Returns true if all messages in `segment` were stored before `cutoff`. The segment is scanned only if its first
    /// unit and the first unit of the next segment do not settle the question.
    pub(crate) fn is_older(
        &mut self,
        view: &View,
        segment: &Range<PhysicalOffset>,
        ages: &Ages,
        cutoff: i64,
    ) -> Result<bool> {
        let first_in = |start: PhysicalOffset| view.log.read(start).ok().and_then(|unit| ages.dated(&unit));
        if first_in(segment.start).is_some_and(|first| first >= cutoff) {
            return Ok(false);
        }
        let is_in_order =
            segment.start >= view.catalog.ordered_from() && ages.are_comparable(segment.start, segment.end);
        if is_in_order && first_in(segment.end).is_some_and(|next| next < cutoff) {
            return Ok(true);
        }
        if !self.ages.as_ref().is_some_and(|earlier| ages.agrees_with(earlier)) {
            *self = Self { by_segment: BTreeMap::new(), ages: Some(ages.clone()) };
        }
        if !self.by_segment.contains_key(&segment.start) {
            self.by_segment = self.by_segment.split_off(&view.log.start());
            self.by_segment.insert(segment.start, ages.newest_in(&view.log, segment.clone())?);
        }
        Ok(self.by_segment[&segment.start] < cutoff)
    }
}
