//! Finds the socket addresses at which a node may be reached, and opens a node's own listening socket.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{io, thread};

use mqsilo::Result;
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::error::{failed, invalid};
use crate::state::lock;

/// A name is looked up again when it is needed and its last lookup began longer ago than this.
const LOOK_UP_AFTER: Duration = Duration::from_secs(1);
const LOOKUP_WITHIN: Duration = Duration::from_secs(60);

type Lookup = std::result::Result<Vec<SocketAddr>, String>;

#[derive(Debug)]
pub(crate) struct Addresses {
    configured: BTreeMap<u32, String>,
    /// The addresses that the nodes themselves have reported.
    announced: Mutex<BTreeMap<u32, String>>,
    /// The addresses that other nodes have passed on. They connect two nodes that have both moved.
    passed_on: Mutex<BTreeMap<u32, String>>,
    names: Mutex<BTreeMap<String, Name>>,
}

#[derive(Debug, Default)]
struct Name {
    asked_at: Option<Instant>,
    /// The last lookup's result, unless that failed and an earlier one had succeeded. A running lookup holds a clone.
    found: watch::Sender<Option<Lookup>>,
}

impl Addresses {
    pub(crate) fn new(configured: BTreeMap<u32, String>) -> Self {
        Self { configured, announced: Mutex::default(), passed_on: Mutex::default(), names: Mutex::default() }
    }

    pub(crate) fn announce(&self, node: u32, address: &str) {
        lock(&self.announced).insert(node, address.to_owned());
    }

    /// Returns every node that is configured or has announced itself.
    pub(crate) fn known(&self) -> BTreeMap<u32, String> {
        self.configured.clone().into_iter().chain(lock(&self.announced).clone()).collect()
    }

    pub(crate) fn pass_on(&self, node: u32, address: &str) {
        lock(&self.passed_on).insert(node, address.to_owned());
    }

    /// Returns the announced addresses that differ from the `recorded` ones.
    pub(crate) fn moved_from(&self, recorded: &BTreeMap<u32, String>) -> BTreeMap<u32, String> {
        let mut moved = lock(&self.announced).clone();
        moved.retain(|node, address| recorded.get(node).is_some_and(|it| it != address));
        moved
    }

    /// Returns `recorded` and every other known address of the node. Any of them may be out of date.
    pub(super) fn of(&self, node: u32, recorded: &str) -> BTreeSet<String> {
        let heard = [&self.announced, &self.passed_on].map(|addresses| lock(addresses).get(&node).cloned());
        [Some(recorded.to_owned()), self.configured.get(&node).cloned()].into_iter().chain(heard).flatten().collect()
    }

    /// Resolves `HOST:PORT`. Only the first lookup of a name is awaited. Later ones run in the background, so a name
    /// service that is slow or down delays no election.
    pub(super) async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        if let Ok(literal) = address.parse() {
            return Ok(vec![literal]);
        }
        let mut found = self.look_up(address)?;
        let found = timeout(LOOKUP_WITHIN, found.wait_for(Option::is_some)).await?.map_err(io::Error::other)?;
        found.clone().unwrap_or(Ok(Vec::new())).map_err(io::Error::other)
    }

    fn look_up(&self, address: &str) -> io::Result<watch::Receiver<Option<Lookup>>> {
        let mut names = lock(&self.names);
        let name = names.entry(address.to_owned()).or_default();
        if name.found.sender_count() == 1 && name.asked_at.is_none_or(|at| at.elapsed() > LOOK_UP_AFTER) {
            let (found, address) = (name.found.clone(), address.to_owned());
            // A lookup cannot be cancelled, so it gets a thread of its own, for which a shutdown does not wait.
            thread::Builder::new().name("mqsilo-lookup".to_owned()).spawn(move || {
                let result = address.to_socket_addrs().map(Vec::from_iter).map_err(|cause| cause.to_string());
                if result.is_ok() || !matches!(*found.borrow(), Some(Ok(_))) {
                    found.send_replace(Some(result));
                }
            })?;
            name.asked_at = Some(Instant::now());
        }
        Ok(name.found.subscribe())
    }
}

/// Listens on `address`. The host `[::]` stands for all interfaces with both IPv4 and IPv6.
pub(crate) fn listen(address: &str, has_tls: bool) -> Result<TcpListener> {
    let cannot = |cause: io::Error| failed(format_args!("cannot listen on {address}: {cause}"));
    let addresses = Vec::from_iter(address.to_socket_addrs().map_err(cannot)?);
    if !has_tls && !addresses.iter().all(|address| address.ip().is_loopback()) {
        return Err(invalid(format_args!("without TLS a node listens only on loopback, and not on {address}")));
    }
    let listener = match addresses[..] {
        [any] if any.is_ipv6() && any.ip().is_unspecified() => listen_on_both_families(any),
        _ => TcpListener::bind(&addresses[..]),
    };
    listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener)).map_err(cannot)
}

fn listen_on_both_families(address: SocketAddr) -> io::Result<TcpListener> {
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        // The machine has no IPv6.
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()));
    };
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024).map(|()| socket.into())
}
