//! Applies committed Raft entries to the store.
//!
//! Applying is deterministic: it depends only on the store and the entry. All nodes therefore write the same bytes, and
//! so does a node that restarts from any [`Mark`].

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use mqsilo::{
    AdminRecord, Applied, ChangeRecord, Error, ErrorKind, Message, Receipt, Result, Retention, Stamp, Store, Timestamp,
    WriteRecord,
};
use openraft::EntryPayload;
use twox_hash::XxHash3_64;

use super::mark::Mark;
use super::reserve::Reserve;
use crate::error::outcome_lost_in_snapshot;
use crate::types::{Call, Control, Entry, Leadership, Membership, Proposal};

/// The size limit for combining consecutive appends into one transaction, which needs only one progress mark. The limit
/// is lowered to a quarter of a segment if that is less.
const MAX_COMBINED_BYTES: u64 = 1 << 20;
/// An upper bound on the bytes that a stored message needs in addition to its contents.
const UNIT_OVERHEAD: usize = 400;

#[derive(Debug)]
pub(super) struct Applier {
    pub(super) store: Arc<Store>,
    /// The progress mark that was most recently written to the store.
    pub(super) mark: Mark,
    /// The checksum of the store's last transaction, which [covers](Mark::previous) all earlier ones.
    pub(super) checksum: u64,
    /// True if the effect of the last entry depended on lookups in the store's files.
    pub(super) has_looked_up: bool,
    digest: u32,
    batch_bytes: usize,
    reserve: Arc<Reserve>,
}

/// The state of applying one Raft entry's calls to the store.
struct EntryApplication<'a> {
    applier: &'a mut Applier,
    /// The progress mark to write once the whole entry has been applied. Its digest is filled in at that time.
    done: Mark,
    time: Timestamp,
    dedup_window: Duration,
}

impl Applier {
    pub(super) fn new(store: Arc<Store>, mark: Mark, reserve: Arc<Reserve>) -> Result<Self> {
        let batch_bytes = MAX_COMBINED_BYTES.min(store.segment_bytes() / 4) as usize;
        let checksum = XxHash3_64::oneshot(&store.last_applied_bytes()?);
        Ok(Self { digest: store.digest(), store, mark, checksum, has_looked_up: false, batch_bytes, reserve })
    }

    /// Appends `mark` in a transaction that has no other messages. If `time` is `None`, the mark gets the timestamp of
    /// the previous message.
    pub(super) fn write_mark(&mut self, mark: Mark, time: Option<Timestamp>) -> Result<()> {
        let mark = Mark { digest: Some(self.digest).filter(|_| !mark.is_begun), ..mark };
        self.store_with_mark(&WriteRecord::default(), mark, time, Duration::ZERO).map(drop)
    }

    fn store_with_mark(
        &mut self,
        write: &WriteRecord<'_>,
        mark: Mark,
        time: Option<Timestamp>,
        dedup_window: Duration,
    ) -> Result<Vec<Receipt>> {
        let mark = Mark { previous: self.checksum, ..mark };
        let stamp = Stamp { time, dedup_window, mark: &mark.to_bytes() };
        let receipts = self.reserve.insist(|| self.store.apply(write, &stamp))?;
        (self.mark, self.checksum) = (mark, XxHash3_64::oneshot(&self.store.last_applied_bytes()?));
        Ok(receipts)
    }

    /// Applies one Raft entry to the store. Returns the result of each call if the entry is a proposal that takes
    /// effect, and `None` for a duplicate proposal or any other entry. The outer error means that this node has failed.
    pub(super) fn apply(&mut self, entry: &Entry) -> Result<Option<Vec<Result<Applied>>>> {
        let mut done = Mark { applied: Some(entry.log_id), calls_done: 0, is_begun: false, ..self.mark.clone() };
        self.has_looked_up = false;
        match &entry.payload {
            EntryPayload::Normal(it) if it.follows(self.mark.ticket_of(it.node)) => {
                done.tickets.insert(it.node, it.ticket);
                let dedup_window = Duration::from_millis(it.dedup_window_millis);
                let application = EntryApplication { applier: self, done, time: it.time, dedup_window };
                return application.run(it, entry.log_id.leader_id).map(Some);
            }
            EntryPayload::Membership(members) => {
                done.membership = Membership::new(Some(entry.log_id), members.clone()).into()
            }
            _ => {}
        }
        // Record the progress anyway. This entry has no time of its own, so the mark reuses the previous message's
        // timestamp.
        self.write_mark(done, None).map(|()| None)
    }
}

impl EntryApplication<'_> {
    fn run(mut self, proposal: &Proposal, leadership: Leadership) -> Result<Vec<Result<Applied>>> {
        let calls = proposal.calls()?;
        let mut next = self.applier.mark.calls_done as usize;
        // A snapshot can end in the middle of an entry. The calls that it already includes are skipped, and their
        // results are unknown.
        let mut outcomes = Vec::from_iter(calls.iter().take(next).map(|_| Err(outcome_lost_in_snapshot())));
        self.applier.has_looked_up =
            calls.iter().any(|call| matches!(call, Call::Change((_, change)) if change.depends_on_lookups()));
        while let Some(call) = calls.get(next) {
            let (required_leadership, change) = match call {
                Call::Change(change) => change,
                Call::Control(control) => {
                    next += 1;
                    outcomes.push(Ok(self.control(control, next)?));
                    continue;
                }
            };
            let batchable = self.batchable(&calls[next..], leadership);
            let together = || WriteRecord::batch(batchable.concat());
            if batchable.len() > 1
                && let Ok(receipts) = self.write(&together(), next + batchable.len(), calls.len())?
            {
                let mut receipts = receipts.into_iter();
                outcomes.extend(batchable.iter().map(|messages| Ok(stored(receipts.by_ref().take(messages.len())))));
                next += batchable.len();
                continue;
            }
            outcomes.push(match change {
                _ if required_leadership.is_some_and(|wanted| wanted != leadership) => {
                    Err(Error::new(ErrorKind::Closed, "this node no longer leads, so nothing was stored"))
                }
                ChangeRecord::Append(message) => {
                    self.write(&WriteRecord::batch(vec![message.clone()]), next + 1, calls.len())?.map(stored)
                }
                ChangeRecord::Write(write) => self.write(write, next + 1, calls.len())?.map(stored),
                ChangeRecord::Admin(admin) => self.administer(*admin, next)?,
            });
            next += 1;
        }
        if self.applier.mark.applied != self.done.applied {
            self.applier.write_mark(self.done, Some(self.time))?;
        }
        Ok(outcomes)
    }

    /// Returns the messages of each call in the longest prefix of `calls` that can be combined into one batch within
    /// the size limit.
    fn batchable<'c>(&self, calls: &'c [Call<'c>], leadership: Leadership) -> Vec<&'c [Message<'c>]> {
        let mut bytes = 0;
        let shares = |call: &'c Call<'c>| {
            let Call::Change((required_leadership, change)) = call else { return None };
            let messages =
                change.as_batch().filter(|_| required_leadership.is_none_or(|wanted| wanted == leadership))?;
            bytes += messages.iter().map(|message| message.contents_len() + UNIT_OVERHEAD).sum::<usize>();
            (bytes <= self.applier.batch_bytes).then_some(messages)
        };
        calls.iter().map_while(shares).collect()
    }

    fn write(&mut self, write: &WriteRecord<'_>, calls_done: usize, calls: usize) -> Result<Result<Vec<Receipt>>> {
        let Applier { store, mark: last, digest, .. } = &*self.applier;
        let moved: BTreeSet<_> = write.moved().collect();
        let digest_of_moved =
            |store: &Store| moved.iter().fold(0, |all, (topic, group)| all ^ store.digest_of(topic, group));
        let before = digest_of_moved(store);
        // A write that moves group positions changes the digest, and the new value is only known afterwards. Its mark
        // therefore has no digest, and another mark follows.
        let mark = match moved.is_empty() {
            true if calls_done == calls => Mark { digest: Some(*digest), ..self.done.clone() },
            is_known => Mark {
                calls_done: calls_done as u64,
                is_begun: false,
                digest: is_known.then_some(*digest),
                ..last.clone()
            },
        };
        let outcome = unless_failed(self.applier.store_with_mark(write, mark, Some(self.time), self.dedup_window))?;
        self.applier.digest ^= before ^ digest_of_moved(&self.applier.store);
        Ok(outcome)
    }

    fn control(&mut self, control: &Control, calls_done: usize) -> Result<Applied> {
        let charter = self.done.charter.as_deref().cloned().unwrap_or_default().after(control);
        self.done.charter = Some(charter.into());
        let (charter, calls_done) = (self.done.charter.clone(), calls_done as u64);
        let mark = Mark { calls_done, is_begun: false, charter, ..self.applier.mark.clone() };
        self.applier.write_mark(mark, Some(self.time)).map(|()| Applied::default())
    }

    /// Applies an administrative change, such as deleting a topic or pruning. Such a change is not atomic with the log,
    /// so a mark that it has begun is synced first. After a crash the change is then repeated, on a store that contains
    /// nothing later.
    fn administer(&mut self, admin: AdminRecord<'_>, calls_done: usize) -> Result<Result<Applied>> {
        let applier = &mut *self.applier;
        let calls_done = calls_done as u64;
        if !(applier.mark.is_begun && applier.mark.calls_done == calls_done) {
            applier.write_mark(Mark { calls_done, is_begun: true, ..applier.mark.clone() }, Some(self.time))?;
        }
        let store = &applier.store;
        applier.reserve.insist(|| store.sync())?;
        let had_topic = matches!(admin, AdminRecord::DeleteTopic(topic) if store.topics().iter().any(|it| it == topic));
        let outcome = applier.reserve.insist(|| match admin {
            AdminRecord::Subscribe { group, topic } => store.group(group).and_then(|it| it.subscribe(topic)),
            AdminRecord::RemoveGroup(group) => store.group(group).and_then(mqsilo::Group::remove),
            // Unsubscribe explicitly. A crash can leave a deleted topic's subscriptions behind, and repeating the
            // deletion alone would then do nothing.
            AdminRecord::DeleteTopic(topic) => store.delete_topic(topic).and_then(|_| store.unsubscribe_all(topic)),
            AdminRecord::Prune { before, drop_unread } => {
                // Checkpoint after pruning, so that a full disk is reported. Pruning itself continues even if it cannot
                // save the groups' positions.
                let pruned = store.prune(&Retention::new().drop_before(before).drop_unread(drop_unread));
                pruned.and_then(|_| store.checkpoint())
            }
        });
        applier.digest = store.digest();
        Ok(unless_failed(outcome)?.map(|()| Applied { had_topic, ..Applied::default() }))
    }
}

fn stored(receipts: impl IntoIterator<Item = Receipt>) -> Applied {
    Applied { receipts: receipts.into_iter().collect(), had_topic: false }
}

/// Separates deterministic rejections, which every node reaches and which become the inner error, from failures of this
/// node, which become the outer error.
fn unless_failed<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error)
            if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Conflict | ErrorKind::Unsupported) =>
        {
            Err(error)
        }
        other => Ok(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{LogId, Ticket, encode};

    fn applier(dir: &std::path::Path, mark: Mark) -> Applier {
        let options = mqsilo::Options::new().segment_bytes(1 << 16).for_member(1 << 16);
        Applier::new(options.open(dir).unwrap().into(), mark, reserve(dir)).unwrap()
    }

    fn reserve(dir: &std::path::Path) -> Arc<Reserve> {
        Reserve::new(dir.join("reserve"), Arc::default()).into()
    }

    #[test]
    fn a_checksum_covers_earlier_entries_and_survives_a_restart() {
        let checksums = ["one", "other"].map(|first| {
            let dir = tempfile::tempdir().unwrap();
            let mut applier = applier(dir.path(), Mark { charter: Some(Arc::default()), ..Mark::default() });
            applier.apply(&entry(&[ChangeRecord::Append(Message::new("t", &format!("{first:5}")))])).unwrap();
            applier.write_mark(applier.mark.clone(), None).unwrap();
            let (checksum, mark) = (applier.checksum, Mark::last_in(&applier.store).unwrap());
            drop(applier);
            assert_eq!(self::applier(dir.path(), mark).checksum, checksum);
            checksum
        });
        assert_ne!(checksums[0], checksums[1]);
    }

    fn entry(changes: &[ChangeRecord<'_>]) -> Entry {
        let calls = changes.iter().flat_map(|change| encode(&(None::<Leadership>, change))).collect();
        let ticket = Ticket { number: 1, process: 0 };
        let proposal = Proposal { node: 1, ticket, time: Timestamp::default(), dedup_window_millis: 0, calls };
        Entry { log_id: LogId::new(Leadership { term: 1, node_id: 1 }, 1), payload: EntryPayload::Normal(proposal) }
    }

    #[test]
    fn an_entry_that_a_snapshot_ends_in_gives_each_call_its_own_outcome() {
        let dir = tempfile::tempdir().unwrap();
        let mut applier = applier(dir.path(), Mark { calls_done: 1, ..Mark::default() });
        let append = |topic| ChangeRecord::Append(Message::new(topic, ""));
        let outcomes = applier.apply(&entry(&[append("first"), append("second")])).unwrap().unwrap();
        let kinds = Vec::from_iter(outcomes.iter().map(|outcome| outcome.as_ref().err().map(Error::kind)));
        assert_eq!(kinds, [Some(ErrorKind::OutcomeUnknown), None]);
        assert_eq!(applier.store.topics(), [mqsilo::CLUSTER_TOPIC, "second"]);
    }

    #[test]
    fn pruning_drops_the_same_segments_whether_or_not_their_files_have_holes() {
        let dir = tempfile::tempdir().unwrap();
        // These options seal segments early, which leaves most of each file as a sparse hole. A snapshot does the same
        // to the unused end of a segment.
        let sparse = mqsilo::Options::new().segment_bytes(1 << 24).retention(Retention::new().keep_bytes(1 << 23));
        let store = sparse.open(dir.path()).unwrap();
        while store.log_range().end.get() < 3 << 24 {
            store.append(Message::new("t", &vec![0; 100_000])).unwrap();
        }
        store.close().unwrap();
        let mut applier =
            Applier::new(Store::open(dir.path()).unwrap().into(), Mark::default(), reserve(dir.path())).unwrap();
        assert_eq!(applier.store.log_range().start.get(), 0);
        let before = (2 << 24).into();
        applier.apply(&entry(&[ChangeRecord::Admin(AdminRecord::Prune { before, drop_unread: false })])).unwrap();
        assert_eq!(applier.store.log_range().start, before);
    }

    #[test]
    fn a_deletion_that_is_made_again_removes_the_subscriptions_that_a_crash_has_left() {
        let dir = tempfile::tempdir().unwrap();
        let mut applier = applier(dir.path(), Mark { is_begun: true, ..Mark::default() });
        let digest = applier.store.digest();
        applier.store.group("g").unwrap().subscribe("t").unwrap();
        applier.apply(&entry(&[ChangeRecord::Admin(AdminRecord::DeleteTopic("t"))])).unwrap();
        assert_eq!(applier.mark.digest, Some(digest));
    }
}
