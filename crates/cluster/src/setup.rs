//! Creates a cluster's directory, which holds the certificate authority's key and a directory for each node.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use mqsilo::{ErrorKind, Result};
use segment::fs;
use serde::{Deserialize, Serialize};

use crate::config::{self, NEW_CLUSTER_FILE, NODE_FILE, NodeFile};
use crate::error::{in_file, invalid};
use crate::net::tls::{Authority, Credentials};
use crate::types::random;

const CLUSTER_FILE: &str = "cluster.json";
const AUTHORITY_KEY: &str = "ca.key";
const MAX_NODES: usize = 32;

/// A builder that creates the configuration files and certificates for a new cluster.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// let nodes = mqsilo_cluster::Setup::new(["10.0.0.1:7400", "10.0.0.2:7400", "10.0.0.3:7400"]).write(dir.path())?;
/// assert!(nodes[2].ends_with("node-3"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Setup {
    addresses: Vec<String>,
    first_store: Option<PathBuf>,
    tls: bool,
}

/// The contents of `cluster.json`, which lists every node that has ever been given a directory. Removed nodes stay
/// listed, so that no number is used twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ClusterFile {
    pub(crate) cluster: String,
    pub(crate) tls: bool,
    pub(crate) nodes: BTreeMap<u32, String>,
}

impl Setup {
    /// Starts the setup of a cluster whose nodes reach one another at `addresses`, each given as `HOST:PORT`. The nodes
    /// are numbered from 1 in that order.
    pub fn new(addresses: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { addresses: addresses.into_iter().map(Into::into).collect(), first_store: None, tls: true }
    }

    /// Makes node 1 use the existing store in `dir` on its machine. The cluster then starts with that store's data.
    pub fn first_store(self, dir: impl Into<PathBuf>) -> Self {
        Self { first_store: Some(dir.into()), ..self }
    }

    /// Sets whether the nodes use mutual TLS. It is on by default, and can only be turned off if all addresses are
    /// loopback addresses.
    pub fn tls(self, on: bool) -> Self {
        Self { tls: on, ..self }
    }

    /// Writes the cluster's files into `dir`, which must be new or empty, and returns the nodes' directories inside it.
    /// Copy each of those to its machine. Keep the rest of `dir` secret, because it can admit more nodes to the
    /// cluster.
    ///
    /// # Errors
    /// Fails if there are not 1 to 32 distinct addresses, an address is invalid, or `dir` is not empty or cannot be
    /// written.
    pub fn write(&self, dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let dir = dir.as_ref();
        if !(1..=MAX_NODES).contains(&self.addresses.len()) {
            return Err(invalid(format_args!("a cluster has 1 to {MAX_NODES} nodes")));
        }
        let mut file = ClusterFile { cluster: format!("{:016x}", random()), tls: self.tls, nodes: BTreeMap::new() };
        for address in &self.addresses {
            if file.nodes.values().any(|earlier| earlier == address) {
                return Err(invalid(format_args!("two nodes have the address {address}")));
            }
            file.add(address)?;
        }
        if fs::is_file(dir)? || !fs::list(dir)?.is_empty() {
            return Err(in_file(ErrorKind::InvalidInput, dir, "this must be a new or empty directory"));
        }
        let first_store = self.first_store.as_deref().map(std::path::absolute).transpose().map_err(invalid)?;
        fs::create_dir_durably(dir)?;
        if self.tls {
            write_secret(&dir.join(AUTHORITY_KEY), Authority::new_key()?.as_bytes())?;
        }
        let write = |&node: &u32| file.write_node(dir, node, first_store.clone().filter(|_| node == 1));
        let dirs = file.nodes.keys().map(write).collect::<Result<_>>()?;
        if self.addresses.len() == 1 {
            let path = node_dir(dir, 1).join(NEW_CLUSTER_FILE);
            path.parent().map_or(Ok(()), fs::create_dir_durably)?;
            fs::replace(&path, dir, b"")?;
        }
        file.write(dir).map(|()| dirs)
    }
}

impl ClusterFile {
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        config::read_json(&dir.join(CLUSTER_FILE), "name the directory that `mqsilo cluster init` has made")
    }

    pub(crate) fn write(&self, dir: &Path) -> Result<()> {
        write_json(&dir.join(CLUSTER_FILE), self)
    }

    /// Validates `address`, adds a node with that address to the list, and returns the new node's number.
    pub(crate) fn add(&mut self, address: &str) -> Result<u32> {
        check_address(address, self.tls)?;
        let node = self.nodes.keys().last().map_or(Some(1), |last| last.checked_add(1));
        let node = node.ok_or_else(|| invalid("no number is left for a node"))?;
        self.nodes.insert(node, address.to_owned());
        Ok(node)
    }

    /// Issues a new certificate and key from the authority in `dir`, or returns `None` if the cluster does not use TLS.
    pub(crate) fn credentials(&self, dir: &Path) -> Result<Option<Credentials>> {
        let key = || config::read(&dir.join(AUTHORITY_KEY), "only that key can admit someone to the cluster");
        self.tls.then(|| Authority::with_key(&self.cluster, &key()?)?.issue()).transpose()
    }

    pub(crate) fn write_node(&self, dir: &Path, node: u32, store: Option<PathBuf>) -> Result<PathBuf> {
        let node_dir = node_dir(dir, node);
        fs::create_dir_durably(&node_dir)?;
        for (name, text) in self.credentials(dir)?.iter().flat_map(Credentials::files) {
            write_secret(&node_dir.join(name), text)?;
        }
        let address = &self.nodes[&node];
        // If the address is a host name, listen on all interfaces with IPv4 and IPv6, because the name may resolve
        // differently on the node's own machine than on the others.
        let listen = match address.rsplit_once(':') {
            Some((_, port)) if address.parse::<SocketAddr>().is_err() && !address.starts_with("localhost:") => {
                format!("[::]:{port}")
            }
            _ => address.clone(),
        };
        let Self { cluster, tls, nodes } = self.clone();
        let (brings_store, store) = (store.is_some(), store.unwrap_or_else(|| "data".into()));
        let file = NodeFile { cluster, node, listen, store, brings_store, tls, nodes };
        write_json(&node_dir.join(NODE_FILE), &file).map(|()| node_dir)
    }
}

/// Fails unless other nodes could reach a node at `address`.
pub(crate) fn check_address(address: &str, has_tls: bool) -> Result<()> {
    let is_port = |port: &str| port.parse::<u16>().is_ok_and(|port| port > 0);
    let is_name =
        |host: &str| !host.is_empty() && host.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
    let literal = address.parse::<SocketAddr>().ok().filter(|it| it.port() > 0 && !it.ip().is_unspecified());
    let is_named = address.parse::<SocketAddr>().is_err()
        && address.len() <= usize::from(u8::MAX)
        && address.split_once(':').is_some_and(|(host, port)| is_name(host) && is_port(port));
    if literal.is_none() && !is_named {
        return Err(invalid(format_args!("{address:?} is not HOST:PORT, where the other nodes can reach a node")));
    } else if !has_tls && !literal.is_some_and(|it| it.ip().is_loopback()) {
        return Err(invalid(format_args!("{address} is no loopback address, so the cluster needs TLS")));
    }
    Ok(())
}

pub(crate) fn node_dir(cluster_dir: &Path, node: u32) -> PathBuf {
    cluster_dir.join(format!("node-{node}"))
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| in_file(ErrorKind::InvalidInput, path, cause))?;
    Ok(fs::replace(path, path.parent().unwrap_or(path), format!("{text}\n").as_bytes())?)
}

/// Writes and syncs a file that is created with mode 0600, so that there is no moment at which other users can read it.
fn write_secret(path: &Path, bytes: &[u8]) -> Result<()> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    let written = file.and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.map_err(|cause| in_file(ErrorKind::Io, path, cause))
}
