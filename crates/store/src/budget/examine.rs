//! Measures the directory, and decides what must be dropped for a write to fit in the disk budget.

use std::collections::BTreeSet;

use super::footprint::{Footprint, Need, Room, counts_as_queue, in_blocks, saved_derived_dirs};
use crate::catalog::view::View;
use crate::compat::Backlog;
use crate::dir::state_file::Sizes;
use crate::options::{Budget, WhenFull};
use crate::upkeep::checkpoint::WritableParts;
use crate::upkeep::prune::{self, Hold, first_unread};
use crate::{Error, ErrorKind, LossKind, PhysicalOffset, Result};

/// While a store fills up, it is examined at least this many times, so that [`announce_next_drops`] runs early enough.
const EXAMINATIONS_PER_BUDGET: u64 = 16;

/// The result of [`examine`]: either the write can go ahead, or the caller must take a step to make room.
pub(crate) enum Finding {
    /// The write fits. The value is the room that writes may take before the next examination, including the part that
    /// this write needs.
    Fits(Room),
    /// The write does not fit, but is admitted anyway. The store was already over its budget when it was opened, and
    /// the write comes from a consumer group that must read those old messages before they can be dropped. The value is
    /// the room that the write may take.
    Overdraft(Room),
    /// The caller must remove the old queue and index files that repairs have replaced and kept as a backup, and then
    /// call `examine` again.
    DiscardSaved,
    /// The caller must drop the segments before this offset, and then call `examine` again.
    DropBefore(PhysicalOffset),
    /// The write would fit if old segments were not still mapped by readers. The caller may wait and try again, and
    /// returns this error if the segments stay in use.
    InUse(Error),
}

/// A segment that is not the last, and so can be dropped.
struct OldSegment {
    /// The start of the following segment, which is where the log starts once this segment is dropped.
    next: PhysicalOffset,
    /// The disk space that the segment occupies.
    bytes: u64,
    /// True if a message read from this segment is still alive, so deleting the file would free no space yet.
    is_borrowed: bool,
}

/// Measures the store's directory, and decides whether `need` fits in the budget or what must be removed first.
///
/// The caller must keep other appends from being charged to the budget during the call. If the store is within its
/// budget and `need` names no consumer group, the result asks for segments to be dropped only if dropping them
/// can free enough space for the write.
///
/// `inherited_end` is the end of the log at opening if the store was already over its budget then, and zero otherwise.
pub(super) fn examine(
    store: &WritableParts,
    budget: Budget,
    need: &Need,
    inherited_end: PhysicalOffset,
    has_work_queue: bool,
) -> Result<Finding> {
    let WritableParts { paths, view, writer, .. } = store;
    let refuse = |kind, cause: String| {
        Error::in_file(kind, &paths.root, format_args!("the disk budget of {} bytes {cause}", budget.bytes))
    };
    let footprint = Footprint::of(Sizes { segment_bytes: writer.lock()?.appender().fill_bytes(), ..view.sizes });
    let mut queues = 0;
    for (topic, id, queue) in view.catalog.queues() {
        // Queue entries that are buffered in memory have already been charged to the budget, but their file may not
        // exist yet. Write them out so that the measurement includes it.
        queue.write_out()?;
        queues += u64::from(queue.max_offset().get() > 0 && counts_as_queue(&topic, id));
    }
    let most_queues = footprint.most_queues(budget.bytes);
    let free_queues = most_queues.saturating_sub(queues);
    if need.room.queues > free_queues {
        return Err(refuse(ErrorKind::InvalidInput, format!("allows for {most_queues} queues with these file sizes")));
    }
    let mut old = old_segments(view)?;
    let last = view.log.segments().last().map(|last| view.log.allocated_bytes(last.start)).transpose()?;
    let last_bytes = last.map_or(0, |bytes| in_blocks(bytes).max(footprint.segment));
    let pinned = view.log.pinned_bytes();
    let used = footprint.measure(paths)? + bytes_of(&old) + last_bytes + pinned;
    let kept = footprint.kept_from_appends(budget.bytes, has_work_queue);
    let not_for_old = used - bytes_of(&old) + kept + footprint.segment;
    announce_next_drops(view, &old, budget.bytes.saturating_sub(not_for_old));
    let lacking = (used + need.room.bytes).saturating_sub(budget.bytes);
    if lacking == 0 {
        let bytes = (budget.bytes - used).min(need.room.bytes + budget.bytes / EXAMINATIONS_PER_BUDGET);
        return Ok(Finding::Fits(Room { bytes, queues: free_queues }));
    }
    if !saved_derived_dirs(paths)?.is_empty() {
        return Ok(Finding::DiscardSaved);
    }

    let freed_with = |old: &[OldSegment]| match old.last() {
        Some(last) => footprint.freed_by(paths, &prune::expired_derived_files(view, last.next)?),
        None => Ok(0),
    };
    // Finding the queue and index files that would go takes many reads, and matters only if the segments fall short.
    let unborrowed = |old: &[OldSegment]| bytes_of(old.iter().filter(|segment| !segment.is_borrowed));
    let mut derived_bytes = if unborrowed(&old) >= lacking { 0 } else { freed_with(&old)? };
    if let Some(short @ 1..) = lacking.checked_sub(bytes_of(&old) + derived_bytes + pinned) {
        let saved = Footprint::saved_bytes(paths)?;
        if saved >= short {
            let place = paths.saved();
            let cause = format!(
                "is used up, and {} holds {saved} bytes that were cut from the log; remove them once they are not needed",
                place.display()
            );
            return Err(refuse(ErrorKind::OverBudget, cause));
        }
        let cause =
            "leaves too little room even without any old segment; raise it, or remove what else the directory holds";
        return Err(refuse(ErrorKind::InvalidInput, cause.to_owned()));
    }
    let mut why = None;
    if let Some((offset, why_unread)) = oldest_kept(store, budget)? {
        old.retain(|segment| segment.next <= offset);
        derived_bytes = freed_with(&old)?;
        if bytes_of(&old) + derived_bytes + pinned < lacking {
            why = Some(why_unread);
        }
    }
    if unborrowed(&old) + derived_bytes >= lacking {
        // Pick only enough segments to free half of the `lacking` bytes. Dropping a segment also removes the queue and
        // index files that point into it, which can be as large as the segment itself. If that is not enough, the next
        // call picks more.
        let mut freed = 0;
        let enough = old.iter().find(|segment| {
            freed += if segment.is_borrowed { 0 } else { segment.bytes };
            freed > lacking / 2
        });
        if let Some(segment) = enough.or(old.last()) {
            return Ok(Finding::DropBefore(segment.next));
        }
    }
    if budget.when_full == WhenFull::Refuse {
        if let Some(read) = old.last().filter(|_| used > budget.bytes || !need.groups.is_empty()) {
            return Ok(Finding::DropBefore(read.next));
        }
        if works_backlog_off(store, &need.groups, inherited_end)? {
            return Ok(Finding::Overdraft(Room { bytes: need.room.bytes, queues: free_queues }));
        }
    }
    let used_up = |why: &str| refuse(ErrorKind::OverBudget, format!("is used up, and {why}"));
    match why {
        Some(why) => Err(used_up(&why)),
        None => Ok(Finding::InUse(used_up("messages that this program still holds keep their segments on the disk"))),
    }
}

/// Extends [`Store::held_range`](crate::Store::held_range) over the segments that the budget will need next: all but
/// the newest ones that fill half of `room`, the space that appends can use for old segments. A work queue can then
/// copy its few waiting jobs out of those segments while there is still room for the copies.
fn announce_next_drops(view: &View, old: &[OldSegment], room: u64) {
    let mut newer_bytes = 0;
    let newest_wanted = old.iter().rfind(|segment| {
        newer_bytes += segment.bytes;
        newer_bytes > room / 2
    });
    if let Some(segment) = newest_wanted {
        view.catalog.set_wanted_start(segment.next.max(view.catalog.wanted_start()));
    }
}

/// Returns the offset before which segments must be dropped so that the remaining ones, not counting the last segment
/// or any other file, fit in the budget. The offset never passes a message that the budget's policy must keep.
pub(super) fn start_without_excess(store: &WritableParts, budget: Budget) -> Result<PhysicalOffset> {
    let old = old_segments(&store.view)?;
    let kept_from = oldest_kept(store, budget)?.map(|(offset, _)| offset);
    let mut start = store.view.log.start();
    let mut bytes = bytes_of(&old);
    for segment in old {
        if bytes <= budget.bytes || kept_from.is_some_and(|offset| offset < segment.next) {
            break;
        }
        bytes -= segment.bytes;
        start = segment.next;
    }
    Ok(start)
}

/// Returns every segment except the last, oldest first.
fn old_segments(view: &View) -> Result<Vec<OldSegment>> {
    let log = &view.log;
    let describe = |pair: &[std::ops::Range<PhysicalOffset>]| {
        let bytes = in_blocks(log.allocated_bytes(pair[0].start)?);
        Ok(OldSegment { next: pair[1].start, bytes, is_borrowed: log.is_borrowed(pair[0].start) })
    };
    log.segments().windows(2).map(describe).collect()
}

fn bytes_of<'a>(segments: impl IntoIterator<Item = &'a OldSegment>) -> u64 {
    segments.into_iter().map(|segment| segment.bytes).sum()
}

/// Returns true if one of `groups` has unread messages before `inherited_end`, which is the end of the log at opening
/// if the store was over its budget then. Those messages can be dropped only once they have been read, so refusing that
/// group's transactions would leave the store over its budget forever.
fn works_backlog_off(store: &WritableParts, groups: &BTreeSet<String>, inherited_end: PhysicalOffset) -> Result<bool> {
    let WritableParts { view, positions, .. } = store;
    if groups.is_empty() || inherited_end <= view.log.start() {
        return Ok(false);
    }
    for (subscription, positions) in positions.all()?.into_iter().filter(|(it, _)| groups.contains(it.group())) {
        for (id, queue) in view.catalog.queues_of(subscription.topic(), None) {
            let unread = first_unread(view, &queue, positions.get(&id).copied())?;
            if unread.is_some_and(|offset| offset < inherited_end) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Returns the offset of the oldest message that the budget may not drop, together with a text for error messages that
/// says why the message must be kept.
fn oldest_kept(store: &WritableParts, budget: Budget) -> Result<Option<(PhysicalOffset, String)>> {
    if budget.when_full == WhenFull::DropOldest {
        return Ok(None);
    }
    let held = store.holds().oldest()?.map(|(offset, hold)| match hold {
        Hold::Group(Backlog { kind: LossKind::DeadLetter, topic, .. }) => {
            (offset, format!("no group has read the dead letters in {topic:?}, which are the oldest messages"))
        }
        Hold::Group(Backlog { group, .. }) => {
            (offset, format!("the group {group} has yet to commit the oldest messages"))
        }
        Hold::Broker(_) => (offset, "a broker has yet to deliver the oldest messages".to_owned()),
    });
    let without_group = oldest_without_group(store)?
        .map(|(offset, topic)| (offset, format!("no group reads {topic:?}, which has the oldest messages")));
    Ok(held.into_iter().chain(without_group).min_by_key(|&(offset, _)| offset))
}

/// Returns the offset and the topic of the oldest message among the topics that no group reads. A cluster's own
/// records are not messages in that sense.
pub(crate) fn oldest_without_group(store: &WritableParts) -> Result<Option<(PhysicalOffset, String)>> {
    let WritableParts { view, positions, .. } = store;
    let read: BTreeSet<_> = positions.all()?.into_keys().map(|it| it.topic().to_owned()).collect();
    let mut oldest: Option<(PhysicalOffset, String)> = None;
    let is_unread = |topic: &str| !read.contains(topic) && topic != crate::CLUSTER_TOPIC;
    for (topic, _, queue) in view.catalog.queues().into_iter().filter(|(topic, ..)| is_unread(topic)) {
        if let Some(offset) = first_unread(view, &queue, None)?
            && oldest.as_ref().is_none_or(|(oldest, _)| offset < *oldest)
        {
            oldest = Some((offset, topic.to_string()));
        }
    }
    Ok(oldest)
}
