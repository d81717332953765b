//! Implements openraft's state machine interface for the node's replica.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot};

use super::proposals::Proposals;
use super::raft_log::fail;
use super::replica::Replica;
use crate::error::damaged;
use crate::types::{LogId, Membership, Types};

#[derive(Clone)]
pub(crate) struct Machine {
    pub(crate) replica: Arc<Replica>,
    pub(crate) proposals: Arc<Proposals>,
}

/// The location of a snapshot's files.
pub(crate) enum Origin {
    /// The snapshot is this replica's live store. Its files are only copied when they are needed, so they can be newer
    /// than the snapshot's metadata says.
    Store(Arc<Replica>),
    /// The snapshot was received from the leader, and is in the directory `incoming`.
    Incoming,
}

impl Machine {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> mqsilo::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        tokio::task::spawn_blocking(move || work(&this)).await?.map_err(|cause| fail(&self.replica.ended, cause))
    }

    fn snapshot(&self, meta: SnapshotMetaOf<Types>) -> SnapshotOf<Types, Origin> {
        Snapshot { meta, snapshot: Origin::Store(self.replica.clone()) }
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Origin;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Origin>> {
        self.blocking(|this| this.replica.sync()).await.map(|meta| self.snapshot(meta))
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Origin;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Membership)> {
        let mark = self.replica.mark().unwrap_or_default();
        Ok((mark.applied, (*mark.membership).clone()))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (entries, responders): (Vec<_>, Vec<_>) = entries.try_collect().await?;
        self.blocking(move |Self { replica, proposals }| {
            replica.apply(&entries, |entry, outcomes| {
                if let EntryPayload::Normal(proposal) = &entry.payload {
                    let needed = replica.agreement.progress().needed;
                    proposals.note_applied(proposal.node, proposal.ticket, Some((outcomes, needed)));
                }
            })
        })
        .await?;
        responders.into_iter().flatten().for_each(|responder| responder.send(()));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, origin: Origin) -> io::Result<()> {
        self.blocking(|Self { replica, proposals }| {
            if let Origin::Store(other) = origin {
                other.copy_to(&replica.directory.incoming())?;
            }
            replica.install()?;
            let mark = replica.mark().unwrap_or_default();
            if proposals.is_ahead_of(&mark) {
                // The next proposal would never follow the last one that the cluster knows. Reopening starts from that.
                let _ = replica.ended.set(damaged("it had applied writes that the majority does not have"));
            }
            mark.tickets.into_iter().for_each(|(node, ticket)| proposals.note_applied(node, ticket, None));
            Ok(())
        })
        .await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Origin>>> {
        Ok(self.replica.synced().map(|meta| self.snapshot(meta)))
    }
}
