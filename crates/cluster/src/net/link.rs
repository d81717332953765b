//! The client side of a connection to a node. It connects on first use, and reconnects after any failure.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::{select_ok, try_join};
use futures_util::{Stream, StreamExt};
use mqsilo::{Error, Result};
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::addresses::Addresses;
use super::timing::Timing;
use super::tls::{Credentials, SERVER_NAME, key_of_peer};
use super::wire::{
    Connection, Frame, Greeting, Identity, MAX_FRAME_BYTES, MAX_GREETING_BYTES, MAX_IN_FLIGHT, Reader, Refusal,
    Request, VERSION,
};
use crate::error::unavailable;
use crate::types::node_of;

/// The link speed that timeouts allow for. A request's timeout is extended by the time that its bytes take at this
/// speed.
const SLOWEST_BYTES_PER_SECOND: f64 = 1e6;

/// What is needed to connect to a cluster's nodes.
#[derive(Clone)]
pub(crate) struct Dialer {
    cluster: String,
    tls: Option<TlsConnector>,
    pub(crate) addresses: Arc<Addresses>,
    pub(crate) timing: Arc<Timing>,
    /// Tests whether the public key with this fingerprint belongs to a removed node.
    pub(crate) is_revoked: Arc<dyn Fn(u64) -> bool + Send + Sync>,
}

impl Dialer {
    pub(crate) fn new(
        cluster: &str,
        credentials: Option<&Credentials>,
        nodes: BTreeMap<u32, String>,
        election_timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            cluster: cluster.to_owned(),
            tls: credentials.map(Credentials::connector).transpose()?,
            addresses: Addresses::new(nodes).into(),
            timing: Timing::new(election_timeout).into(),
            is_revoked: Arc::new(|_| false),
        })
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").field("cluster", &self.cluster).finish_non_exhaustive()
    }
}

pub(crate) struct Link {
    pub(crate) dialer: Dialer,
    pub(crate) node: u32,
    address: String,
    raft: Option<(u64, u64)>,
    /// The open connection, if any. A request takes it out of this field while in flight, so a cancelled or failed
    /// request closes the connection instead of leaving a stale response on it.
    open: Option<Connection>,
}

impl Link {
    pub(crate) fn to_node(dialer: &Dialer, node: u32, address: &str) -> Self {
        Self { dialer: dialer.clone(), node, address: address.to_owned(), raft: None, open: None }
    }

    pub(crate) fn for_raft(dialer: &Dialer, raft_id: u64, founding: u64, address: &str) -> Self {
        Self { raft: Some((raft_id, founding)), ..Self::to_node(dialer, node_of(raft_id), address) }
    }

    /// Returns a link to the same node that will have its own connection.
    pub(crate) fn another(&self) -> Self {
        Self { raft: self.raft, ..Self::to_node(&self.dialer, self.node, &self.address) }
    }

    /// Returns the fingerprint of the node's public key, if a connection with TLS is open.
    pub(crate) fn key(&self) -> Option<u64> {
        self.open.as_ref()?.key
    }

    /// Opens a new connection, replacing any existing one, and returns the identity that the node reports.
    pub(crate) async fn identify(&mut self) -> Result<Identity> {
        self.open = None;
        let (connection, identity) = self.connect().await?;
        self.open = Some(connection);
        Ok(identity)
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&mut self, request: &Request, within: Duration) -> Result<T> {
        let frame = Frame::of(request);
        let mut connection = self.take_connection().await?;
        let exchange = async {
            connection.writer.send(&frame).await?;
            receive(&mut connection.reader).await
        };
        let answer = in_time(within + time_to_send(&frame), exchange).await.map_err(|cause| self.failure(cause))?;
        self.open = Some(connection);
        answer
    }

    /// Sends `requests` without waiting for earlier answers, and passes each answer to `on_answer` in order. A request
    /// comes with its timeout, which starts when the previous one has been answered. Stops at the first error.
    pub(crate) async fn pipeline<T: DeserializeOwned>(
        &mut self,
        requests: impl Stream<Item = Result<(Request, Duration)>>,
        mut on_answer: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let mut connection = self.take_connection().await?;
        let Connection { reader, writer, .. } = &mut connection;
        let (in_flight, mut timeouts) = mpsc::channel(MAX_IN_FLIGHT - 1);
        let this = &*self;
        let send_all = async move {
            let mut requests = pin!(requests);
            // Wait for room first, so that the next request can include all that has come up in the meantime.
            while let Ok(slot) = in_flight.reserve().await
                && let Some(next) = requests.next().await
            {
                let (request, within) = next?;
                let frame = Frame::of(&request);
                slot.send(within + time_to_send(&frame));
                writer.send(&frame).await.map_err(|cause| this.failure(cause))?;
            }
            Ok::<_, Error>(())
        };
        let receive_all = async {
            while let Some(within) = timeouts.recv().await {
                on_answer(in_time(within, receive(reader)).await.map_err(|cause| this.failure(cause))??)?;
            }
            Ok(())
        };
        try_join(send_all, receive_all).await?;
        self.open = Some(connection);
        Ok(())
    }

    async fn take_connection(&mut self) -> Result<Connection> {
        match self.open.take() {
            Some(connection) => Ok(connection),
            None => Ok(self.connect().await?.0),
        }
    }

    /// Tries all of the node's addresses at once, so that one that is out of date or unreachable delays nothing.
    async fn connect(&self) -> Result<(Connection, Identity)> {
        let attempts = self.dialer.addresses.of(self.node, &self.address).into_iter().map(|address| {
            Box::pin(async move {
                let resolved = self.dialer.addresses.resolve(&address).await?;
                if resolved.is_empty() {
                    return Err(io::Error::other("the name has no address"));
                }
                let greetings = select_ok(resolved.into_iter().map(|it| Box::pin(self.greet(it))));
                Ok(in_time(self.dialer.timing.answer_within(), greetings).await?.0)
            })
        });
        select_ok(attempts).await.map(|(first, _)| first).map_err(|cause| self.failure(cause))
    }

    async fn greet(&self, address: SocketAddr) -> io::Result<(Connection, Identity)> {
        let Dialer { cluster, tls, is_revoked, .. } = &self.dialer;
        if tls.is_none() && !address.ip().is_loopback() {
            return Err(io::Error::other("without TLS, only loopback addresses are allowed"));
        }
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut connection = match tls {
            Some(tls) => {
                let stream = tls.connect(ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?, stream).await?;
                Connection::new(key_of_peer(stream.get_ref().1), stream)
            }
            None => Connection::new(None, stream),
        };
        if connection.key.is_some_and(|key| is_revoked(key)) {
            return Err(io::Error::other("it has the certificate of a removed node"));
        }
        let greeting = Greeting { version: VERSION, cluster: cluster.clone(), node: self.node, raft: self.raft };
        connection.writer.send(&Frame::of(&greeting)).await?;
        let answer: std::result::Result<Identity, Refusal> = connection.reader.receive(MAX_GREETING_BYTES).await?;
        Ok((connection, answer.map_err(|refusal| io::Error::other(Error::from(refusal)))?))
    }

    fn failure(&self, cause: io::Error) -> Error {
        unavailable(format_args!("node {} at {}: {cause}", self.node, self.address))
    }
}

/// Reads one answer. The outer error means that the connection has failed, and the inner one is the node's refusal.
async fn receive<T: DeserializeOwned>(reader: &mut Reader) -> io::Result<Result<T>> {
    Ok(reader.receive::<std::result::Result<T, Refusal>>(MAX_FRAME_BYTES).await?.map_err(Error::from))
}

fn time_to_send(frame: &Frame) -> Duration {
    Duration::from_secs_f64(frame.len() as f64 / SLOWEST_BYTES_PER_SECOND)
}

async fn in_time<T>(within: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(within, work).await.unwrap_or_else(|_| Err(io::Error::other("it does not answer")))
}
