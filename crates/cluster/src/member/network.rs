//! Implements openraft's network interface on top of this crate's connections.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt, future, stream};
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::history::Acknowledged;
use super::sender::Sender;
use super::trim::Trim;
use crate::error::unavailable;
use crate::net::link::{Dialer, Link};
use crate::net::wire::Request;
use crate::state::machine::Origin;
use crate::types::{Types, Vote};

type Answer<T> = Result<T, RPCError<Types>>;

#[derive(Clone)]
pub(super) struct Network {
    dialer: Dialer,
    sender: Arc<Sender>,
    trim: Arc<Trim>,
    acknowledged: Arc<Acknowledged>,
}

pub(super) struct Peer {
    raft_id: u64,
    link: Link,
    network: Network,
}

impl Network {
    pub(super) fn new(dialer: Dialer, sender: Arc<Sender>, trim: Arc<Trim>) -> Self {
        Self { dialer, sender, trim, acknowledged: Arc::default() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, raft_id: u64, node: &BasicNode) -> Peer {
        // This wait is brief, because Raft only learns of other nodes once this node has the cluster's data.
        let founding = self.sender.founding().await;
        Peer { raft_id, link: Link::for_raft(&self.dialer, raft_id, founding, &node.addr), network: self.clone() }
    }
}

impl Peer {
    async fn ask<T: DeserializeOwned>(&mut self, request: Request, within: Duration) -> Answer<T> {
        Ok(self.link.ask(&request, within).await.map_err(|cause| Unreachable::new(&cause))?)
    }

    /// Sends `requests` without waiting for earlier answers, and passes each answer to `report`.
    async fn replicate(
        &mut self,
        requests: impl Stream<Item = AppendEntriesRequest<Types>>,
        mut report: impl FnMut(AppendResult<Types>),
    ) -> mqsilo::Result<()> {
        let (raft_id, Network { dialer, trim, acknowledged, .. }) = (self.raft_id, &self.network);
        // The leader's vote, and the last entry that the node had acknowledged before the first request.
        let before = OnceLock::new();
        let (mut has_sent_entries, mut has_reverted) = (false, false);
        let requests = requests.map(|request| {
            before.get_or_init(|| (request.vote, acknowledged.by(raft_id, request.vote)));
            let last = request.entries.last().map(|entry| entry.log_id);
            if last.is_some() && !trim.may_send(last) {
                return Err(unavailable("it lags too far"));
            }
            has_sent_entries |= last.is_some();
            let within = if has_sent_entries { dialer.timing.sync_within() } else { dialer.timing.answer_within() };
            Ok((Request::Append(request), within))
        });
        let mut has_answered = false;
        let on_answer = |answer: StreamAppendResult<Types>| {
            let &(vote, had) = before.get().ok_or_else(|| unavailable("it answers unasked"))?;
            match answer {
                Ok(last) if last > had => {
                    acknowledged.note(raft_id, vote, last);
                    trim.note_progress(last);
                }
                Err(StreamAppendError::Conflict(lacked)) if !has_answered && Some(lacked) <= had => {
                    has_reverted = true;
                    return Err(unavailable("it has lost entries that it had acknowledged"));
                }
                _ => {}
            }
            has_answered = true;
            report(answer.map_err(Into::into));
            Ok(())
        };
        let outcome = self.link.pipeline(requests, on_answer).await;
        if has_reverted {
            self.link.ask::<()>(&Request::Reverted, dialer.timing.answer_within()).await?;
        }
        outcome
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Origin;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Answer<AppendResult<Types>> {
        let answer = self.stream_append(stream::iter([request]), option).await?.next().await;
        answer.unwrap_or_else(|| Err(Unreachable::new(&unavailable("it does not answer")).into()))
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Answer<BoxStream<'s, Answer<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        // The channel holds few answers, because whoever polls the replication also takes them out.
        let (sender, mut answers) = mpsc::unbounded_channel();
        let replication = async move {
            if let Err(cause) = self.replicate(requests, |answer| drop(sender.send(Ok(answer)))).await {
                drop(sender.send(Err(Unreachable::new(&cause).into())));
            }
        };
        let replication = replication.into_stream().filter_map(|()| future::ready(None));
        let answers = stream::select(replication, stream::poll_fn(move |context| answers.poll_recv(context)));
        Box::pin(future::ready(Ok(answers.boxed())))
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Answer<VoteResponse<Types>> {
        self.ask(Request::Vote(request), self.network.dialer.timing.sync_within()).await
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Answer<VoteResponse<Types>> {
        self.ask(Request::PreVote(request), self.network.dialer.timing.answer_within()).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        self.ask(Request::TakeOver(request), self.network.dialer.timing.answer_within()).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Origin>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let last = snapshot.meta.last_log_id;
        let sending = self.network.sender.send(self.link.another(), vote, last);
        let answer = tokio::select! {
            sent = sending => sent.map_err(|it| Unreachable::new(&it))?,
            closed = cancel => return Err(closed.into()),
        };
        if answer.vote == vote {
            self.network.acknowledged.note(self.raft_id, vote, last);
        }
        Ok(answer)
    }
}
