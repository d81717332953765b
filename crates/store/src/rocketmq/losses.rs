//! Counts and lists the messages that pruning or a repair discards.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use serde::Serialize;

use super::queued::QueuedIter;
use super::{backlogs, pending};
use crate::compat::Backlog;
use crate::dir::layout::Use;
use crate::groups::positions::unread;
use crate::jobs::{is_hold_group, visible_group};
use crate::upkeep::prune::Holds;
use crate::{LossKind, Pending, PhysicalOffset, QueueOffset, Result, StoredMessage};

/// The maximum number of messages listed in one [`LossTotal`].
const MAX_LISTED: usize = 1000;
/// The approximate limit on the memory that the listed messages of all totals use together.
const MAX_LISTED_BYTES: usize = 16 << 20;

/// The messages that pruning or a repair discards. The counts are exact, but each total lists only its first messages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Losses {
    /// One total for each combination of [`LossKind`], topic and consumer group. A message that two groups have not
    /// read is counted for both groups.
    pub totals: Vec<LossTotal>,
    /// The reasons why more messages may be discarded than the totals count. Empty if the totals are complete.
    pub incomplete: Vec<String>,
}

/// The discarded messages of one kind, topic and group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LossTotal {
    /// The reason why the messages were still needed.
    pub kind: LossKind,
    /// The messages' topic. For messages that the broker is holding back, such as timers and uncommitted transactional
    /// messages, this is the topic to which they would have been delivered.
    pub topic: String,
    /// The group that loses the messages, if any.
    pub group: Option<String>,
    /// The number of messages, including those that are not listed.
    pub count: u64,
    /// Up to 1,000 of the messages, in log order. Fewer are listed once all totals together use about 16 MiB.
    pub messages: Vec<ListedMessage>,
}

/// Identifies one discarded message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ListedMessage {
    /// Those of the message's keys that can still be read.
    pub keys: Vec<String>,
    /// The message's `UNIQ_KEY`.
    pub uniq_key: Option<String>,
    /// The id of the message's queue, or `None` for a message that the broker is holding back, such as a timer or an
    /// uncommitted transactional message.
    pub queue_id: Option<u32>,
    /// The message's offset in its queue, or `None` whenever `queue_id` is.
    pub queue_offset: Option<QueueOffset>,
    /// The message's offset in the commit log.
    pub physical_offset: PhysicalOffset,
}

impl ListedMessage {
    pub(crate) fn of(unit: &StoredMessage) -> Self {
        Self {
            keys: unit.keys().map(Into::into).collect(),
            uniq_key: unit.uniq_key().map(Into::into),
            queue_id: Some(unit.queue_id()),
            queue_offset: Some(unit.queue_offset()),
            physical_offset: unit.physical_offset(),
        }
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let names = self.keys.iter().chain(&self.uniq_key);
        size_of::<Self>() + names.map(|name| size_of::<String>() + name.len()).sum::<usize>()
    }
}

/// The kind, topic and group that identify a total.
type TotalKey = (LossKind, String, Option<String>);

/// Accumulates [`Losses`], and enforces the limits on how many messages are listed.
#[derive(Debug, Default)]
pub(crate) struct LossCounter {
    totals: BTreeMap<TotalKey, (u64, Vec<ListedMessage>)>,
    listed_bytes: usize,
    incomplete: Vec<String>,
}

impl LossCounter {
    /// Adds `count` to the total for a kind, topic and group. The iterator `messages` is advanced only while there is
    /// room to list another message.
    pub(crate) fn add(
        &mut self,
        (kind, topic, group): (LossKind, &str, Option<&str>),
        count: u64,
        messages: impl IntoIterator<Item = ListedMessage>,
    ) {
        let (total, listed) = self.totals.entry((kind, topic.to_owned(), group.map(Into::into))).or_default();
        *total = total.saturating_add(count);
        let mut messages = messages.into_iter();
        while listed.len() < MAX_LISTED
            && self.listed_bytes < MAX_LISTED_BYTES
            && let Some(message) = messages.next()
        {
            self.listed_bytes += message.memory_bytes();
            listed.push(message);
        }
    }

    pub(crate) fn note_incomplete(&mut self, reason: impl Display) {
        let reason = reason.to_string();
        if !self.incomplete.contains(&reason) {
            self.incomplete.push(reason);
        }
    }

    pub(crate) fn finish(self) -> Losses {
        // A work queue's hold group is never ahead of its own group, so its total includes the other's.
        let (held, others): (Vec<_>, Vec<_>) =
            self.totals.into_iter().partition(|((.., group), _)| group.as_deref().is_some_and(is_hold_group));
        let mut totals = BTreeMap::new();
        for ((kind, topic, group), (count, mut messages)) in others.into_iter().chain(held) {
            messages.sort_by_key(|message| message.physical_offset);
            let group = group.map(|group| visible_group(&group).to_owned());
            totals.insert((kind, topic.clone(), group.clone()), LossTotal { kind, topic, group, count, messages });
        }
        Losses { totals: totals.into_values().collect(), incomplete: self.incomplete }
    }
}

/// Returns the messages before `new_start` that a group or the broker still needs.
///
/// A read error marks the list as incomplete instead of failing, because discarding messages must remain a way to free
/// disk space when the store's other files are damaged.
pub(super) fn before(holds: Holds<'_>, new_start: PhysicalOffset) -> Losses {
    let mut losses = LossCounter::default();
    if new_start > holds.view.log.start() {
        let outcomes = [
            holds.paths.layout.check(Use::ListLosses),
            count_pending(holds, new_start, &mut losses),
            count_unread(holds, new_start, &mut losses),
        ];
        for error in outcomes.into_iter().filter_map(Result::err) {
            losses.note_incomplete(error);
        }
    }
    losses.finish()
}

fn count_pending(holds: Holds<'_>, new_start: PhysicalOffset, losses: &mut LossCounter) -> Result<()> {
    let mut count = |Pending { kind, topic, keys, uniq_key, group, physical_offset, .. }| {
        let message = ListedMessage { keys, uniq_key, queue_id: None, queue_offset: None, physical_offset };
        let group = group.as_deref().or(backlogs::group_named_by(&topic));
        losses.add((kind.into(), &topic, group), 1, [message]);
    };
    pending::each_before(holds.paths, holds.view, holds.positions, new_start, &mut count)?.map_or(Ok(()), Err)
}

/// Counts the messages before `new_start` that groups have not read. Like a group's lag, the count is computed from
/// queue offsets, so only the listed messages are read from the log.
fn count_unread(holds: Holds<'_>, new_start: PhysicalOffset, losses: &mut LossCounter) -> Result<()> {
    let log = &holds.view.log;
    for Backlog { kind, topic, group, positions } in holds.backlogs()? {
        for (id, queue) in holds.view.catalog.queues_of(&topic, None) {
            let dropped = queue.min_offset(log.start())?..queue.min_offset(new_start)?;
            let Range { start, end } = unread(dropped, positions.get(&id).copied());
            if start < end {
                let queued = QueuedIter::new(log, queue, start.get())?.map_while(Result::ok);
                let messages = queued.take_while(|it| it.at < end.get()).map(|it| ListedMessage::of(&it.unit));
                losses.add((kind, &topic, Some(&group)), end.get() - start.get(), messages);
            }
        }
    }
    Ok(())
}
