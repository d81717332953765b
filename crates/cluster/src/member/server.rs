//! Accepts connections, and handles requests from other nodes and from operators.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use mqsilo::Result;
use openraft::raft::{AppendEntriesRequest, StreamAppendResult};
use openraft::{LogIdOptionExt, Snapshot};
use segment::fs;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::receiver::Receiver;
use super::shared::{RETRY_AFTER, Shared, blocking};
use super::{history, mending, orders, peers};
use crate::error::{invalid, unavailable};
use crate::net::tls::key_of_peer;
use crate::net::wire::{
    Connection, Frame, Greeting, Identity, MAX_FRAME_BYTES, MAX_GREETING_BYTES, MAX_IN_FLIGHT, Request, SnapshotStep,
    VERSION,
};
use crate::state::lock;
use crate::state::machine::Origin;
use crate::types::{Types, Vote};

/// The maximum number of connections that have not finished their handshake. Beyond it the oldest is closed, so that
/// idle unauthenticated connections cannot lock members out.
const MAX_HANDSHAKES: usize = 128;
/// How long a connection may be idle before it is closed, because the peer may have vanished without closing it.
const IDLE_FOR: Duration = Duration::from_secs(60);
/// A follower rejects new entries while more than this many committed bytes are not yet applied to its store. This
/// bounds memory use, because Raft loads all committed entries into memory to apply them.
const MAX_UNAPPLIED_BYTES: u64 = 64 << 20;

/// Accepts connections and serves each on its own task. Never returns.
pub(super) async fn run(shared: &Arc<Shared>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    let mut handshakes = VecDeque::<oneshot::Sender<()>>::new();
    loop {
        match listener.accept().await {
            Ok((stream, caller)) => {
                handshakes.retain(|handshake| !handshake.is_closed());
                handshakes.drain(..handshakes.len().saturating_sub(MAX_HANDSHAKES));
                let (handshake, evicted) = oneshot::channel();
                handshakes.push_back(handshake);
                let served = serve(shared.clone(), stream, tls.clone(), evicted);
                tokio::spawn(async move {
                    served.await.map_err(|cause| tracing::debug!(%caller, %cause, "a connection ended"))
                });
            }
            Err(cause) => {
                tracing::warn!(%cause, "a connection was not accepted");
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

async fn serve(
    shared: Arc<Shared>,
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    evicted: oneshot::Receiver<()>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let greeted = async {
        let mut connection = match tls {
            Some(tls) => {
                let stream = tls.accept(stream).await?;
                Connection::new(key_of_peer(stream.get_ref().1), stream)
            }
            None => Connection::new(None, stream),
        };
        connection.reader.receive::<Greeting>(MAX_GREETING_BYTES).await.map(|greeting| (connection, greeting))
    };
    let (Connection { reader, mut writer, key }, greeting) = tokio::select! {
        greeted = timeout(shared.timing().sync_within(), greeted) => greeted??,
        _ = evicted => return Err(io::Error::other("too many newer connections have come")),
    };
    let identity = check_key(&shared, key).and_then(|()| check_greeting(&shared, &greeting));
    writer.send(&Frame::answer(identity.clone())).await?;
    identity.map_err(io::Error::other)?;

    let session = &Session { shared, key, is_for_raft: greeting.raft.is_some(), snapshot: Mutex::default() };
    let requests = stream::try_unfold((reader, IDLE_FOR), |(mut reader, idle_for)| async move {
        let request: Request = timeout(idle_for, reader.receive(MAX_FRAME_BYTES)).await??;
        // A sender that is lost during a snapshot transfer blocks all other transfers until its connection is closed.
        let is_in_transfer = matches!(request, Request::Snapshot(_));
        let idle_for = if is_in_transfer { 3 * session.shared.timing().sync_within() } else { IDLE_FOR };
        Ok::<_, io::Error>(Some((request, (reader, idle_for))))
    });
    // Each request is begun as soon as it arrives, so that consecutive appends and proposals can share a sync.
    let answers = requests.boxed().map(|request| async move {
        Ok::<_, io::Error>(session.answer(request?).await.unwrap_or_else(|cause| Frame::answer(Err::<(), _>(cause))))
    });
    let mut answers = answers.buffered(MAX_IN_FLIGHT).boxed();
    while let Some(answer) = answers.next().await {
        timeout(IDLE_FOR, writer.send(&answer?)).await??;
    }
    Ok(())
}

fn check_key(shared: &Shared, key: Option<u64>) -> Result<()> {
    let is_revoked = key.is_some_and(|key| (shared.dialer.is_revoked)(key));
    if is_revoked {
        Err(invalid("this certificate belongs to a node that was removed from the cluster"))
    } else {
        Ok(())
    }
}

fn check_greeting(shared: &Shared, greeting: &Greeting) -> Result<Identity> {
    let identity = Identity {
        raft_id: shared.raft_id,
        founding: shared.replica.founding(),
        has_lost_data: lock(&shared.replica.lost).is_some(),
        is_ready: shared.raft.initialized(),
    };
    let node = shared.file.node;
    if greeting.version != VERSION {
        return Err(invalid(format_args!("it speaks version {VERSION} of the protocol, not {}", greeting.version)));
    } else if greeting.cluster != shared.file.cluster {
        return Err(invalid("it belongs to another cluster"));
    } else if greeting.node != node {
        return Err(invalid(format_args!("node {node} has that address")));
    }
    let Some((raft_id, founding)) = greeting.raft else { return Ok(identity) };
    shared.has_heard_of_cluster.notify_one();
    if raft_id != identity.raft_id {
        return Err(unavailable("it has lost its data since"));
    } else if identity.founding.is_some_and(|own| own != founding) {
        return Err(invalid("it has the data of another founding of this cluster"));
    }
    Ok(identity)
}

struct Session {
    shared: Arc<Shared>,
    /// The fingerprint of the peer's public key.
    key: Option<u64>,
    /// True if the peer's greeting named this node's current Raft id, which is required for Raft's own requests.
    is_for_raft: bool,
    snapshot: Mutex<Option<Receiver>>,
}

impl Session {
    async fn answer(&self, request: Request) -> Result<Frame> {
        let shared = &self.shared;
        check_key(shared, self.key)?;
        Ok(match request {
            Request::Status { check_within: None } => Frame::answer(Ok(shared.status())),
            Request::Status { check_within: Some(within) } => Frame::answer(Ok(shared.checked_status(within).await)),
            Request::Exchange { report, entries } => Frame::answer(Ok(peers::answer(shared, report, entries).await)),
            Request::ReadLog { base, position, len } => {
                Frame::answer(mending::read_log(shared, base, position, len).await)
            }
            Request::ReadIndex => Frame::answer(in_time(shared.read_index()).await),
            Request::Administer { order, is_repeat } => {
                Frame::answer(orders::carry_out(shared, order, is_repeat).await)
            }
            Request::Propose(proposal) => {
                // Validate the calls before they enter the Raft log, where an undecodable entry would stop every node.
                proposal.calls()?;
                Frame::answer(in_time(shared.lead(proposal)).await)
            }
            _ if !self.is_for_raft => return Err(invalid("this request must name a Raft id")),
            Request::Append(request) => Frame::answer(append(shared, request).await),
            Request::Reverted => {
                shared
                    .abandon("it lacked entries that it had acknowledged, so its directory is an old copy".to_owned());
                Frame::answer(Ok(()))
            }
            Request::Vote(request) => Frame::answer(shared.raft()?.vote(request).await.map_err(unavailable)),
            Request::PreVote(request) => Frame::answer(shared.raft()?.pre_vote(request).await.map_err(unavailable)),
            Request::TakeOver(it) => {
                Frame::answer(shared.raft()?.handle_transfer_leader(it).await.map_err(unavailable))
            }
            Request::Snapshot(step) => self.take_snapshot_step(step).await?,
        })
    }

    /// Handles one step of an incoming snapshot transfer. An error drops the receiver, which ends the attempt.
    async fn take_snapshot_step(&self, step: SnapshotStep) -> Result<Frame> {
        let mut slot = self.snapshot.lock().await;
        let mut receiver = match (slot.take(), &step) {
            (Some(receiver), _) => receiver,
            (None, SnapshotStep::File { .. }) => {
                let turn = self.shared.receiving_snapshot.clone().try_lock_owned();
                let turn = turn.map_err(|_| unavailable("it is receiving another snapshot"))?;
                Receiver::new(self.shared.replica.directory.incoming(), turn)
            }
            _ => return Err(unavailable("no snapshot has been begun")),
        };
        if let SnapshotStep::Install(vote) = step {
            return install(&self.shared, receiver, vote).await;
        }
        let (answer, receiver) = blocking(move || {
            let answer = match step {
                SnapshotStep::File { name, len, used } => Frame::answer(Ok(receiver.begin_file(name, len, used)?)),
                SnapshotStep::Hashes { from, count } => Frame::answer(Ok(receiver.hashes(from, count)?)),
                SnapshotStep::Block { number, hash, bytes } => {
                    Frame::answer(Ok(receiver.write_block(number, hash, &bytes)?))
                }
                SnapshotStep::Install(_) => Frame::answer(Ok(())),
            };
            Ok((answer, receiver))
        })
        .await?;
        *slot = Some(receiver);
        Ok(answer)
    }
}

async fn install(shared: &Shared, mut receiver: Receiver, vote: Vote) -> Result<Frame> {
    let replica = shared.replica.clone();
    let (meta, receiver) =
        blocking(move || Ok((receiver.finish().and_then(|()| replica.incoming_meta())?, receiver))).await?;
    let answer = shared.raft()?.install_full_snapshot(vote, Snapshot { meta, snapshot: Origin::Incoming }).await;
    // Delete the received files in case Raft ignored the snapshot as unnecessary. If the sender is no longer the
    // leader, keep them, so that the next transfer can reuse their blocks.
    if answer.as_ref().is_ok_and(|answer| answer.vote == vote) {
        let incoming = shared.replica.directory.incoming();
        blocking(move || Ok(fs::remove_dir_all(&incoming).map(|()| drop(receiver))?)).await?;
    }
    Ok(Frame::answer(answer.map_err(unavailable)))
}

async fn append(shared: &Shared, request: AppendEntriesRequest<Types>) -> Result<StreamAppendResult<Types>> {
    let raft = shared.raft()?;
    history::check_continues(shared, &request)?;
    let unapplied = shared.metrics(|it| it.last_applied.next_index()..it.local_committed.next_index());
    let backlog = unapplied.map_or(0, |indexes| shared.log.bytes_of(indexes));
    if backlog > MAX_UNAPPLIED_BYTES && !request.entries.is_empty() {
        return Err(unavailable("its store lags behind its Raft log"));
    }
    Ok(raft.append_entries(request).await.map_err(unavailable)?.map_err(Into::into))
}

/// Runs `work` with a timeout. Without one, a leader that is cut off from the majority would hold the request for as
/// long as the partition lasts.
async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(IDLE_FOR, work).await.map_err(|_| unavailable("no majority has answered"))?
}
