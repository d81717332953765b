//! Finds the messages of a write whose dedup ids have been stored before.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::appending::NewUnit;
use crate::ages::Ages;
use crate::catalog::view::View;
use crate::change::{Receipts, Write, WriteKind};
use crate::jobs::is_record_topic;
use crate::units::{end_of, is_position_record};
use crate::{CLUSTER_TOPIC, Conflict, Error, ErrorKind, Find, Receipt, Result, StoredMessage, Timestamp};

/// The first message with a dedup id, which a new message with the same id duplicates.
enum Original {
    Stored(StoredMessage),
    /// The message with this number in the same write.
    Earlier(usize),
}

/// The messages of one write that are not to be stored again.
#[derive(Default)]
pub(super) struct Repeats {
    /// For each message of the write, in order, the earlier message that it duplicates, if any. The list is empty if no
    /// message is a duplicate.
    originals: SmallVec<[Option<Original>; 1]>,
    is_whole_transaction: bool,
}

impl Repeats {
    /// Returns true if any of the write's messages has a dedup id.
    #[inline(always)]
    pub(super) fn are_possible(write: &Write<'_>) -> bool {
        write.messages.iter().any(|message| message.given_dedup_id().is_some())
    }

    /// Looks up the write's dedup ids. The caller must hold the writer's lock.
    pub(super) fn find(
        write: &Write<'_>,
        units: &[NewUnit<'_>],
        view: &Arc<View>,
        now: Timestamp,
        window: Duration,
    ) -> Result<Self> {
        if !Self::are_possible(write) {
            return Ok(Self::default());
        }
        let window = write.replication.map_or(window, |replication| replication.dedup_window);
        let count = write.messages.len();
        let is_replicated = write.replication.is_some();
        // All nodes of a cluster must agree on which stored dedup ids are still within `window`. So in a cluster,
        // message ages are measured from `now`, which is the same on every node, and not by this node's clock.
        let ages = if is_replicated { Ages::at(now) } else { view.time.ages(&view.log) };
        let mut repeats = Self::default();
        let mut new_ids = HashMap::default();
        let mut has_new_id = false;
        for (number, message) in write.messages.iter().enumerate() {
            let Some(id) = message.given_dedup_id() else { continue };
            let topic = message.topic();
            let hash = units[number].first_key_hash().unwrap_or_else(|| unit_codec::key_hash(topic, id));
            let find = |ages: &Ages, cutoff| {
                let since = ages.earliest_timestamp(cutoff);
                if Find::is_ruled_out(view, hash, since) {
                    return Ok(None);
                }
                stored_with_id(view, topic, id, ages, cutoff, is_replicated)
            };
            let mut stored = find(&ages, ages.cutoff(window))?;
            // If the caller has given the message a past timestamp, search again, back to `window` before that
            // timestamp instead of before the present.
            if let Some(given) = units[number].stored_at().filter(|&given| given < now && stored.is_none()) {
                stored = find(&Ages::at(now), Ages::at(given).cutoff(window))?;
            }
            has_new_id |= stored.is_none();
            match stored.map(Original::Stored).or_else(|| new_ids.get(&(topic, id)).copied().map(Original::Earlier)) {
                Some(original) => {
                    repeats.originals.resize_with(count, || None);
                    repeats.originals[number] = Some(original);
                }
                // No later message can repeat the last one, so a single append allocates no map.
                None if number + 1 < count => _ = new_ids.insert((topic, id), number),
                None => {}
            }
        }
        if write.kind == WriteKind::Transaction && !has_new_id {
            repeats.is_whole_transaction = true;
            repeats.match_messages_without_ids(units, view)?;
        }
        Ok(repeats)
    }

    /// For a transaction whose dedup ids have all been stored before, pairs each message that has no id with its
    /// counterpart in the earlier transaction, by order, topic and queue. Fails with a conflict if the two
    /// transactions' messages do not pair up. The records that a work queue adds to a transaction need no counterpart,
    /// so that the caller's messages count as a repeat whether or not a work queue commits them.
    fn match_messages_without_ids(&mut self, units: &[NewUnit<'_>], view: &View) -> Result<()> {
        let stored = self.originals.iter().filter_map(|original| match original {
            Some(Original::Stored(stored)) => Some(stored),
            _ => None,
        });
        let newest = stored.max_by_key(|stored| stored.physical_offset()).cloned();
        let Some(newest) = newest.filter(|_| self.originals.iter().any(Option::is_none)) else { return Ok(()) };
        let differs = || Error::of_conflict(Conflict::Repeat { found: newest.physical_offset() });
        let mut members = transaction_members(&newest, view)?.into_iter().peekable();
        for (route, original) in units.iter().map(NewUnit::route).zip(&mut self.originals) {
            if let Some(Original::Stored(stored)) = original {
                // This message has a dedup id and is already paired with `stored`. Step over `stored` in the earlier
                // transaction's messages. If `stored` is not next there, it is an older message that the earlier
                // transaction also duplicated and so did not store again.
                members.next_if(|member| member.physical_offset() == stored.physical_offset());
            } else {
                let member = members.next_if(|it| it.has_topic(route.topic()) && it.queue_id() == route.queue_id());
                let member = member.or_else(|| is_record_topic(route.topic()).then(|| newest.clone()));
                *original = Some(Original::Stored(member.ok_or_else(differs)?));
            }
        }
        members.find(|member| !is_record_topic(member.topic())).map_or(Ok(()), |_| Err(differs()))
    }

    /// Returns true if the write is a transaction whose dedup ids have all been stored before, so that none of its
    /// messages is stored again.
    pub(super) fn is_whole_transaction(&self) -> bool {
        self.is_whole_transaction
    }

    pub(super) fn is_empty(&self) -> bool {
        self.originals.is_empty()
    }

    pub(super) fn contains(&self, number: usize) -> bool {
        self.originals.get(number).is_some_and(Option::is_some)
    }

    /// Returns a receipt for each of the write's `count` messages. `written` has the units that were stored, in order:
    /// the messages that are not duplicates, and then any units that the store added for its own use, which get no
    /// receipt.
    pub(super) fn receipts(&self, count: usize, written: &[NewUnit<'_>]) -> Receipts {
        if self.is_empty() {
            return NewUnit::receipts(&written[..count]);
        }
        let mut receipts = Receipts::with_capacity(count);
        let mut written = written.iter();
        for number in 0..count {
            let receipt = match self.originals.get(number) {
                Some(Some(Original::Stored(stored))) => Receipt::for_repeat_of(stored),
                Some(Some(Original::Earlier(number))) => receipts[*number].repeated(),
                _ => written.next().expect("each message without an original was stored").receipt(),
            };
            receipts.push(receipt);
        }
        receipts
    }
}

/// Returns the newest message of `topic` with this dedup id that was stored at or after `cutoff`, a time in
/// milliseconds from [`Ages::cutoff`].
///
/// A damaged message that may have the id is ignored, because storing a duplicate is safer than dropping the new
/// message. In a cluster the damage is an error instead, since the other nodes can read their own copies, and would
/// drop the new message that this node stores.
fn stored_with_id(
    view: &Arc<View>,
    topic: &str,
    id: &str,
    ages: &Ages,
    cutoff: i64,
    is_replicated: bool,
) -> Result<Option<StoredMessage>> {
    for found in Find::new(view.clone(), topic, id).since(ages.earliest_timestamp(cutoff)) {
        match found {
            Ok(message)
                if message.uniq_key().as_deref() == Some(id) && ages.stored_at(&message, &view.log)? >= cutoff =>
            {
                return Ok(Some(message));
            }
            Err(error) if is_replicated || error.kind() != ErrorKind::Damaged => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

/// Returns the user's messages of the transaction that contains `member`.
fn transaction_members(member: &StoredMessage, view: &View) -> Result<Vec<StoredMessage>> {
    let Some(span) = member.span() else { return Ok(vec![member.clone()]) };
    let (mut at, mut members) = (span.start, Vec::new());
    while at < span.end {
        let unit = view.log.read(at)?;
        at = end_of(&unit);
        if !is_position_record(&unit) && !unit.has_topic(CLUSTER_TOPIC) {
            members.push(unit);
        }
    }
    Ok(members)
}
