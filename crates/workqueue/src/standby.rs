//! Changes jobs from an instance that is on standby: stores a request, and waits for the active instance's reply.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mqsilo::{Receipt, Transaction};

use crate::lanes::{JOURNAL, Names, REPLIES, REQUESTS, TERMS};
use crate::request::{Request, read_reply};
use crate::shared::{Shared, TICK};
use crate::{Added, Committed, Error, NewJob, Result};

/// A caller stops waiting for a reply once the queue has stood still for this many times the takeover time.
const TAKEOVERS_TO_WAIT: u32 = 5;

/// Commits `transaction` together with a request for each of `jobs`.
pub(crate) fn add(shared: &Shared, transaction: Transaction<'_>, jobs: &[NewJob<'_>]) -> Result<Committed> {
    let (stamps, group) = shared.inspect(|state| {
        let (ledger, now) = (&state.ledger, shared.store.clock().wall());
        let stamp_of = |job| Ok(ledger.check(&shared.store, job, now)?.text(None));
        (jobs.iter().map(stamp_of).collect::<Result<Vec<_>>>(), ledger.lanes.group.clone())
    });
    let (stamps, replies) = (stamps?, Replies::from_now(shared));
    let messages = jobs.iter().zip(&stamps).map(|(job, stamp)| job.stamped(replies.names.queue_of(REQUESTS), stamp));
    let mut receipts = transaction.in_store_of(&group).append_all(messages).commit()?;
    let requests = receipts.split_off(receipts.len() - jobs.len());
    let counts = match replies.wait_for(&requests) {
        // A job without an id is never a repeat, and the next active instance accepts it.
        Err(_) if jobs.iter().all(|job| job.message.given_dedup_id().is_none()) => BTreeMap::new(),
        counts => counts?.ok_or_else(unreadable)?,
    };
    let outcome = |(job, receipt): (&NewJob<'_>, &Receipt)| Added {
        id: job.message.given_dedup_id().map_or_else(|| receipt.offset_msg_id().to_string(), str::to_owned),
        is_repeat: receipt.is_duplicate() || counts.get(&receipt.queue_offset().get()) == Some(&0),
    };
    Ok(Committed { receipts, jobs: jobs.iter().zip(&requests).map(outcome).collect() })
}

/// Has the active instance carry out `request`, and returns how many jobs that has changed.
pub(crate) fn ask(shared: &Shared, request: &Request) -> Result<u64> {
    let (group, replies) = (shared.inspect(|state| state.ledger.lanes.group.clone()), Replies::from_now(shared));
    let transaction = || shared.store.transaction().on_behalf_of(&group);
    let receipts = request.with_message(&replies.names, |message| transaction().append(message).commit())?;
    Ok(replies.wait_for(&receipts)?.ok_or_else(unreadable)?.into_values().sum())
}

/// The replies that are stored from some moment on.
struct Replies<'a> {
    shared: &'a Shared,
    names: Names,
    from: u64,
    patience: Duration,
}

impl<'a> Replies<'a> {
    fn from_now(shared: &'a Shared) -> Self {
        let (names, takeover) = shared.inspect(|state| (state.ledger.lanes.names.clone(), state.takeover_after()));
        let from = names.end_of(&shared.store, REPLIES);
        Self { shared, names, from, patience: takeover.saturating_mul(TAKEOVERS_TO_WAIT) }
    }

    /// Returns the count in the reply to each of the `requests` that is no duplicate, by the request's offset. Returns
    /// `None` if the active instance has passed over any of them.
    fn wait_for(&self, requests: &[Receipt]) -> Result<Option<BTreeMap<u64, u64>>> {
        let store = &self.shared.store;
        let offsets = Vec::from_iter(requests.iter().filter(|it| !it.is_duplicate()).map(|it| it.queue_offset().get()));
        let (topic, queue_id) = self.names.queue_of(REPLIES);
        let (mut reader, mut counts) = (store.read(topic, queue_id, self.from), BTreeMap::new());
        // The active instance writes to one of these lanes even while a request takes long.
        let activity = || self.names.end_of(store, JOURNAL) + self.names.end_of(store, TERMS);
        let (mut last_activity, mut active_at, mut next_request) = (activity(), Instant::now(), 0);
        while offsets.last().is_some_and(|&last| last >= next_request) {
            if std::mem::replace(&mut last_activity, activity()) != last_activity {
                active_at = Instant::now();
            } else if active_at.elapsed() > self.patience {
                return Err(unknown_outcome(format_args!("no instance has answered within {:?}", self.patience)));
            }
            let reply = reader.next_timeout(TICK).transpose().map_err(unknown_outcome)?;
            if let Some((next, answers)) = reply.as_ref().and_then(read_reply) {
                next_request = next;
                counts.extend(answers.into_iter().filter(|(offset, _)| offsets.binary_search(offset).is_ok()));
            }
        }
        Ok(Some(counts).filter(|counts| counts.len() == offsets.len()))
    }
}

fn unreadable() -> Error {
    let message = "the active instance of the work queue could not read the request, and has passed over it";
    mqsilo::Error::new(mqsilo::ErrorKind::Damaged, message).into()
}

fn unknown_outcome(cause: impl std::fmt::Display) -> Error {
    let message = format!("the request to the work queue is stored, but its outcome is unknown: {cause}");
    mqsilo::Error::new(mqsilo::ErrorKind::OutcomeUnknown, message).into()
}
