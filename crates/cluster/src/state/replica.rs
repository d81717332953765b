//! A node's replica: its local store, which is only open while the node has the cluster's data.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use mqsilo::{Applied, Clock, Error, Options, PeerLog, Result, Store, Timestamp, Verification};
use openraft::type_config::alias::SnapshotMetaOf;
use openraft::{LogIdOptionExt, SnapshotMeta};
use tokio::sync::{SetOnce, watch};

use super::agreement::Agreement;
use super::apply::Applier;
use super::directory::Directory;
use super::mark::Mark;
use super::reserve::Reserve;
use crate::Settings;
use crate::error::{damaged, unavailable};
use crate::state::lock;
use crate::types::{Entry, Types};

#[derive(Debug)]
pub(crate) struct Replica {
    pub(crate) directory: Directory,
    pub(crate) options: Options,
    pub(crate) agreement: Agreement,
    pub(crate) reserve: Arc<Reserve>,
    /// The error that ends the use of this `Replica`. If the node can recover from it, the node reopens its files
    /// and creates a new `Replica`.
    pub(crate) ended: Arc<SetOnce<Error>>,
    /// The last reason for which the node has repaired or replaced its data.
    pub(crate) lost: Mutex<Option<String>>,
    /// Applies entries to the open store, or is `None` if there is no store. The lock is held during disk I/O, so only
    /// threads that may block can take it.
    applier: Mutex<Option<Applier>>,
    pub(crate) held: watch::Sender<Option<Held>>,
    /// The metadata of the last state that was synced to disk. Raft treats it as the current snapshot, and may purge
    /// its log up to there.
    synced: Mutex<Option<SnapshotMetaOf<Types>>>,
}

/// A node's open store, with the progress mark of the last entry applied to it.
#[derive(Clone, Debug)]
pub(crate) struct Held {
    pub(crate) store: Arc<Store>,
    pub(crate) mark: Mark,
}

impl Replica {
    pub(super) fn new(directory: Directory, options: Options) -> Self {
        let ended = Arc::<SetOnce<Error>>::default();
        Self {
            reserve: Reserve::new(directory.reserve(), ended.clone()).into(),
            directory,
            options,
            agreement: Agreement::default(),
            ended,
            lost: Mutex::default(),
            applier: Mutex::default(),
            held: watch::Sender::new(None),
            synced: Mutex::default(),
        }
    }

    /// Opens the existing store and verifies all of it. Fails if the store is damaged or does not end with a valid
    /// progress mark.
    pub(super) fn open(&self) -> Result<()> {
        let (store, mark) = self.open_verified()?;
        self.hold(&mut self.applier(), Some(Applier::new(store.into(), mark, self.reserve.clone())?));
        Ok(())
    }

    fn open_verified(&self) -> Result<(Store, Mark)> {
        let store = self.options.clone().create(false).open(&self.directory.store)?;
        if store.recovery().has_lost_end || !store.recovery().damaged.is_empty() {
            return Err(damaged(format_args!("{}: the store's log has lost messages", store.path().display())));
        }
        check_sound(&store.verify(|_| {})?)?;
        Mark::last_in(&store).map(|mark| (store, mark))
    }

    /// Repairs the closed store with bytes from the logs of `peers`. Succeeds only if the store is then whole again.
    pub(crate) fn mend(&self, peers: Vec<Box<dyn PeerLog>>) -> Result<()> {
        let saved = self.options.mend_member(&self.directory.store, peers)?;
        self.open_verified()?.0.close()?;
        // Nothing was lost, so the files that the repair has replaced would only fill the disk.
        Ok(segment::fs::remove_dir_all(&saved)?)
    }

    /// Opens or creates the store, verifies it, and appends `mark`, which makes the store's contents the initial data
    /// of a new cluster.
    pub(crate) fn found(&self, mark: Mark, now: Timestamp) -> Result<()> {
        let store = self.options.open(&self.directory.store)?;
        let hint = |cause| damaged(format_args!("{cause}; detach and repair the store before it founds a cluster"));
        check_sound(&store.verify(|_| {})?).map_err(hint)?;
        mark.settings().check(store.segment_bytes())?;
        let mut applier = Applier::new(store.into(), mark.clone(), self.reserve.clone())?;
        applier.write_mark(mark, Some(now))?;
        applier.store.checkpoint()?;
        self.directory.set_joined(true)?;
        self.hold(&mut self.applier(), Some(applier));
        Ok(())
    }

    /// Applies `entries` to the store in order. For each proposal that takes effect, calls `report` with its results
    /// once readers can see them.
    pub(super) fn apply(&self, entries: &[Entry], mut report: impl FnMut(&Entry, Vec<Result<Applied>>)) -> Result<()> {
        let mut guard = self.applier();
        let applier = guard.as_mut().ok_or_else(has_no_data)?;
        for entry in entries {
            let outcomes = applier.apply(entry)?;
            self.agreement.record(entry.log_id.index + 1, applier.checksum);
            if applier.has_looked_up {
                self.agreement.require(entry.log_id.index + 1);
            }
            self.held.send_modify(|held| {
                if let Some(held) = held {
                    held.mark = applier.mark.clone();
                }
            });
            if let Some(outcomes) = outcomes {
                report(entry, outcomes);
            }
        }
        Ok(())
    }

    pub(crate) fn clock(&self) -> &Clock {
        self.options.given_clock()
    }

    pub(crate) fn store(&self) -> Option<Arc<Store>> {
        self.held.borrow().as_ref().map(|held| held.store.clone())
    }

    pub(crate) fn settings(&self) -> Settings {
        self.held.borrow().as_ref().map(|held| held.mark.settings()).unwrap_or_default()
    }

    /// Returns the size of the store's log.
    pub(crate) fn log_bytes(&self) -> u64 {
        // A segment's size is unreadable only while it is being dropped.
        self.store().and_then(|store| store.log_bytes(store.log_range()).ok()).unwrap_or(0)
    }

    /// Grows the reserve of disk space to the size that suits the store, if the disk has room.
    pub(crate) fn refill_reserve(&self) {
        const MIN_BYTES: u64 = 4 << 20;
        const MAX_BYTES: u64 = 128 << 20;
        let most = self.settings().disk_budget.map_or(MAX_BYTES, |budget| MAX_BYTES.min(budget / 16));
        let refilled = self.reserve.refill((self.log_bytes() / 4).max(MIN_BYTES).min(most));
        refilled.unwrap_or_else(|cause| tracing::warn!(%cause, "no disk space was reserved"));
    }

    pub(crate) fn mark(&self) -> Option<Mark> {
        self.held.borrow().as_ref().map(|held| held.mark.clone())
    }

    /// Returns true if `store` is still this replica's open store. That stops being true as soon as a snapshot begins
    /// to replace it.
    pub(crate) fn holds(&self, store: &Weak<Store>) -> bool {
        self.held.borrow().as_ref().is_some_and(|held| Arc::as_ptr(&held.store) == store.as_ptr())
    }

    pub(crate) fn founding(&self) -> Option<u64> {
        self.held.borrow().as_ref().map(|held| held.mark.founding)
    }

    /// Syncs everything that has been applied, and returns the matching snapshot metadata. No copy is made, because the
    /// store itself serves as Raft's snapshot.
    pub(super) fn sync(&self) -> Result<SnapshotMetaOf<Types>> {
        let Some(Held { store, mark }) = self.held.borrow().clone() else { return Ok(SnapshotMeta::default()) };
        // This is also correct if a snapshot has replaced the store meanwhile, because closing the store synced it.
        self.reserve.insist(|| store.sync())?;
        let meta = meta_of(&mark);
        let mut synced = lock(&self.synced);
        if synced.as_ref().is_none_or(|synced| synced.last_log_id <= meta.last_log_id) {
            *synced = Some(meta.clone());
        }
        Ok(meta)
    }

    pub(super) fn synced(&self) -> Option<SnapshotMetaOf<Types>> {
        lock(&self.synced).clone()
    }

    /// Copies the current store into `dir`, and verifies the copy. An error of the kind
    /// [`Damaged`](mqsilo::ErrorKind::Damaged) means that this node's own data is damaged.
    pub(crate) fn copy_to(&self, dir: &Path) -> Result<()> {
        let store = self.store().ok_or_else(has_no_data)?;
        store.snapshot(dir)?;
        check_sound(&Verification::of(dir, |_| {})?)
    }

    /// Returns the last applied log id and the membership of the snapshot that has been received.
    pub(crate) fn incoming_meta(&self) -> Result<SnapshotMetaOf<Types>> {
        Mark::last_in(&Store::open_read_only(self.directory.incoming())?).map(|mark| meta_of(&mark))
    }

    /// Closes the store, replaces it with the received snapshot, and opens the result.
    pub(super) fn install(&self) -> Result<()> {
        let mut slot = self.applier();
        let has_other_history = slot.as_ref().is_some_and(|old| !self.is_continued_by_incoming(&old.store));
        self.hold(&mut slot, None).map_or(Ok(()), |old| old.store.shutdown())?;
        if has_other_history {
            self.note_loss("this node had applied writes that the majority does not have".to_owned());
            self.directory.set_joined(false)?;
        }
        self.directory.install_incoming()?;
        let store = self.options.clone().create(false).open(&self.directory.store)?;
        let mark = Mark::last_in(&store)?;
        self.hold(&mut slot, Some(Applier::new(store.into(), mark, self.reserve.clone())?));
        self.sync().map(drop)
    }

    /// Returns true if the received snapshot has the last mark of `store`, or has already dropped that part of the log.
    fn is_continued_by_incoming(&self, store: &Store) -> bool {
        let compare = || {
            let Some(last) = Mark::last_message_in(store)? else { return Ok(true) };
            let (incoming, offset) = (Store::open_read_only(self.directory.incoming())?, last.physical_offset());
            let is_same = incoming.get(offset)?.is_some_and(|theirs| theirs.bytes() == last.bytes());
            Ok::<_, Error>(is_same || offset < incoming.log_range().start)
        };
        compare().unwrap_or(false)
    }

    pub(crate) fn note_loss(&self, cause: String) {
        tracing::error!(cause, "this node repairs or replaces its data");
        *lock(&self.lost) = Some(cause);
    }

    pub(crate) fn close(&self) -> Result<()> {
        self.hold(&mut self.applier(), None).map_or(Ok(()), |old| old.store.shutdown())
    }

    /// Puts `new` into `slot` and publishes its store to readers. Returns the previous applier.
    fn hold(&self, slot: &mut Option<Applier>, new: Option<Applier>) -> Option<Applier> {
        self.agreement.forget();
        if let Some(Applier { mark, checksum, .. }) = &new {
            // A store that is in the middle of an entry gets its next checksum when it has applied the rest.
            if mark.calls_done == 0 && !mark.is_begun {
                self.agreement.record(mark.applied.next_index(), *checksum);
            }
            self.agreement.require(mark.applied.next_index());
        }
        self.held.send_replace(new.as_ref().map(|it| Held { store: it.store.clone(), mark: it.mark.clone() }));
        std::mem::replace(slot, new)
    }

    fn applier(&self) -> MutexGuard<'_, Option<Applier>> {
        lock(&self.applier)
    }
}

fn meta_of(mark: &Mark) -> SnapshotMetaOf<Types> {
    SnapshotMeta { last_log_id: mark.applied, last_membership: (*mark.membership).clone() }
}

fn check_sound(found: &Verification) -> Result<()> {
    found.faults.first().map_or(Ok(()), |fault| Err(damaged(fault)))
}

fn has_no_data() -> mqsilo::Error {
    unavailable("this node does not have the cluster's data")
}
