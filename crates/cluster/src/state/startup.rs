//! Opens a node's files at start-up, and decides whether the node can keep its Raft id.
//!
//! A node that has lost any data takes a new Raft id. It rejects requests addressed to the old id, so it neither votes
//! nor counts towards a majority until the leader has sent it the data and replaced the old id with the new one.

use std::thread::JoinHandle;

use mqsilo::{CLUSTER_TOPIC, ErrorKind, Options, Result, Store};
use openraft::LogIdOptionExt;
use segment::{Lock, fs};

use super::directory::Directory;
use super::journal::Journal;
use super::raft_log::RaftLog;
use super::replica::Replica;
use crate::error::{damaged, in_file};
use crate::types::{LogId, decode, encode, new_raft_id, node_of};

/// The segment size of the Raft log, which is enough for two proposals of the maximum size.
const JOURNAL_SEGMENT_BYTES: u64 = 40 << 20;

pub(crate) struct Opened {
    pub(crate) raft_id: u64,
    pub(crate) log: RaftLog,
    pub(crate) syncing: JoinHandle<()>,
    pub(crate) replica: Replica,
    /// True if the store is damaged. If it can be repaired, the node gets its former Raft id back.
    pub(crate) is_store_damaged: bool,
}

/// Checks that the node may use the directory, and takes its lock.
pub(crate) fn lock(directory: &Directory, node: u32) -> Result<Lock> {
    directory.check_is_on_one_file_system()?;
    check_is_not_foreign_store(directory, node)?;
    directory.lock()
}

/// Opens the node's files. The caller must hold the [`lock`].
pub(crate) fn open(directory: &Directory, node: u32, options: &Options) -> Result<Opened> {
    directory.spending_reserve(|| try_open(directory, node, options))
}

fn try_open(directory: &Directory, node: u32, options: &Options) -> Result<Opened> {
    directory.finish_install()?;
    directory.restore_former_journal()?;
    fs::remove_dir_all(&directory.outgoing())?;
    let replica = Replica::new(directory.clone(), options.clone());
    let store = if directory.is_joined()? { replica.open() } else { Ok(()) };
    let is_store_damaged = store.is_err() && directory.has_log()?;
    let journal = match store.and_then(|()| open_matching_journal(&replica)) {
        Err(cause) if matches!(cause.kind(), ErrorKind::Damaged | ErrorKind::NotFound) => {
            replica.note_loss(cause.to_string());
            None
        }
        outcome => outcome?,
    };
    let journal = match journal {
        Some(journal) if node_of(journal.owner()) == node => journal,
        Some(journal) => {
            let cause = format!("this is the store of node {}, and not of node {node}", node_of(journal.owner()));
            return Err(in_file(ErrorKind::InvalidInput, &directory.store, cause));
        }
        None => {
            replica.close()?;
            directory.set_aside()?;
            Journal::create(&directory.journal(), new_raft_id(node))?;
            let journal = Journal::open(&directory.journal(), journal_options())?;
            journal.ok_or_else(|| damaged("the new Raft log is gone"))?
        }
    };
    replica.refill_reserve();
    let raft_id = journal.owner();
    let (log, syncing) = RaftLog::start(journal, replica.reserve.clone(), replica.ended.clone())?;
    Ok(Opened { raft_id, log, syncing, replica, is_store_damaged })
}

/// Fails if a node other than node 1 is started on an existing store that never belonged to a cluster. Only node 1 can
/// contribute a store, so this one would be replaced by a snapshot.
fn check_is_not_foreign_store(directory: &Directory, node: u32) -> Result<()> {
    let is_former_member =
        || Store::open_read_only(&directory.store).map(|it| it.topics().iter().any(|it| it == CLUSTER_TOPIC));
    if node != 1 && !fs::exists(&directory.own())? && directory.has_log()? && !is_former_member()? {
        let cause = format!("node {node} would replace this store with the cluster's; only node 1 can bring one along");
        return Err(in_file(ErrorKind::InvalidInput, &directory.store, cause));
    }
    Ok(())
}

fn journal_options() -> commitlog::Options {
    commitlog::Options::new().segment_bytes(JOURNAL_SEGMENT_BYTES).recorded_segment_bytes(Some(JOURNAL_SEGMENT_BYTES))
}

/// Opens the Raft log, and checks that it is consistent with the store, which is open if the node has joined. Returns
/// `None` for a node that has no Raft log yet.
fn open_matching_journal(replica: &Replica) -> Result<Option<Journal>> {
    let (directory, applied) = (&replica.directory, replica.mark().and_then(|mark| mark.applied));
    let journal = match (Journal::open(&directory.journal(), journal_options()), applied) {
        (Err(cause), Some(applied)) if cause.kind() == ErrorKind::Damaged => {
            let journal = open_past_damage(replica, applied)?;
            replica.note_loss(cause.to_string());
            journal
        }
        (journal, _) => journal?,
    };
    let purged = journal.as_ref().map(last_purged).transpose()?.flatten();
    let has_entries = journal.as_ref().is_some_and(|journal| purged.is_some() || !journal.indexes().is_empty());
    let problem = match (directory.is_joined()?, &journal) {
        (false, _) if !has_entries => return Ok(journal),
        (false, _) => "the store is not the one that the Raft log was applied to",
        (true, None) => "the Raft log is gone",
        (true, Some(_)) if applied.next_index() >= purged.next_index() => return Ok(journal),
        (true, Some(_)) => "the store has lost writes that the Raft log no longer has",
    };
    Err(in_file(ErrorKind::Damaged, &directory.store, problem))
}

/// Opens a Raft log whose damage is confined to entries that the store has applied, and purges those entries.
fn open_past_damage(replica: &Replica, applied: LogId) -> Result<Option<Journal>> {
    let mut journal = Journal::open_needing(&replica.directory.journal(), journal_options(), Some(applied.index + 1))?;
    if let Some(journal) = &mut journal
        && last_purged(journal)? < Some(applied)
    {
        replica.sync()?;
        journal.purge_to(applied.index, &encode(&applied))?;
        journal.syncer().sync()?;
    }
    Ok(journal)
}

fn last_purged(journal: &Journal) -> Result<Option<LogId>> {
    journal.purged().map(decode).transpose()
}
