//! Detects the effects of a node's directory having been restored from an old copy.
//!
//! Such a node has forgotten entries that it had acknowledged. If the leader is still there, it notices that. Otherwise
//! the node can form a majority with one that lags, and the former leader then holds committed entries that the cluster
//! has replaced. Raft assumes that neither can happen, so both cases are caught before they reach it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use mqsilo::Result;
use openraft::raft::AppendEntriesRequest;

use super::shared::Shared;
use crate::error::unavailable;
use crate::state::lock;
use crate::types::{LogId, Types, Vote};

/// The last entry that each follower has acknowledged to this node, by Raft id, with the vote under which it did so.
#[derive(Default)]
pub(super) struct Acknowledged(Mutex<BTreeMap<u64, (Vote, Option<LogId>)>>);

impl Acknowledged {
    pub(super) fn note(&self, raft_id: u64, vote: Vote, last: Option<LogId>) {
        let mut all = lock(&self.0);
        let known = all.entry(raft_id).or_insert((vote, last));
        if known.0 < vote || (known.0 == vote && known.1 < last) {
            *known = (vote, last);
        }
    }

    pub(super) fn by(&self, raft_id: u64, vote: Vote) -> Option<LogId> {
        lock(&self.0).get(&raft_id).filter(|known| known.0 == vote)?.1
    }
}

/// Fails, and gives up this node's data, if the current leader's log contradicts an entry that is committed here.
pub(super) fn check_continues(shared: &Shared, request: &AppendEntriesRequest<Types>) -> Result<()> {
    let Some((vote, Some(committed))) = shared.metrics(|it| (it.vote, it.local_committed.max(it.last_applied))) else {
        return Ok(());
    };
    // A deposed leader can have other entries, and Raft rejects its request.
    let is_current = request.vote >= vote && request.vote.leader_id >= committed.leader_id;
    let ids = request.prev_log_id.into_iter().chain(request.entries.iter().map(|entry| entry.log_id));
    for id in ids.filter(|id| is_current && id.leader_id != committed.leader_id) {
        let contradicts = match id.leader_id > committed.leader_id {
            true => id.index <= committed.index,
            false => {
                id.index >= committed.index
                    || shared.log.id_at(id.index).is_ok_and(|own| own.is_some_and(|it| it != id))
            }
        };
        if contradicts {
            let cause = format!(
                "it had applied entries that the majority has replaced, by index {}: another node was probably \
                 restored from an old copy, and writes that are only in this node's former store are lost",
                id.index
            );
            shared.abandon(cause.clone());
            return Err(unavailable(cause));
        }
    }
    Ok(())
}
