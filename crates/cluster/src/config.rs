//! A node's settings, and the file `node.json` that stores them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mqsilo::{ErrorKind, Options, Result};
use segment::fs;
use serde::{Deserialize, Serialize};

use crate::error::in_file;

pub(crate) const NODE_FILE: &str = "node.json";
/// The name of a marker file in node 1's directory. It is created once the cluster has been founded, so that node 1
/// never founds it again.
pub(crate) const FOUNDED_FILE: &str = "founded";
/// A file that is created with node 1's directory, and deleted when the cluster is founded. It lies where the node's
/// data will be, so that it does not return with the settings when a disk is replaced.
pub(crate) const NEW_CLUSTER_FILE: &str = "data/new-cluster";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The contents of a node's configuration file, `node.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NodeFile {
    /// The cluster's random id, which is the same on all nodes.
    pub(crate) cluster: String,
    pub(crate) node: u32,
    pub(crate) listen: String,
    /// The path of the node's store, either absolute or relative to the node's directory.
    pub(crate) store: PathBuf,
    /// True if the cluster starts with the existing data in `store`, which must therefore exist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) brings_store: bool,
    pub(crate) tls: bool,
    /// The address of each node by number. The node announces its own address to the others, and tries theirs beside
    /// those that the cluster has recorded.
    pub(crate) nodes: BTreeMap<u32, String>,
}

/// The configuration with which a node is started.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) dir: PathBuf,
    pub(crate) file: NodeFile,
    pub(crate) options: Options,
    pub(crate) timeout: Duration,
    pub(crate) election_timeout: Duration,
    pub(crate) scrub_interval: Duration,
    pub(crate) raft_log_bytes: u64,
}

impl Config {
    /// Reads the configuration from a node's directory, which `mqsilo cluster init` or [`Setup`](crate::Setup) has
    /// created.
    ///
    /// # Errors
    /// Fails if `node.json` is missing or invalid.
    pub fn read(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        let file = read_json(&dir.join(NODE_FILE), "name a node's directory, as `mqsilo cluster init` makes them")?;
        Ok(Self {
            dir,
            file,
            options: Options::new(),
            timeout: Duration::from_secs(5),
            election_timeout: Duration::from_millis(600),
            scrub_interval: Duration::from_secs(5),
            raft_log_bytes: 256 << 20,
        })
    }

    /// Takes the retention, the dedup window, the disk budget, the clock and the file sizes from `options`.
    ///
    /// The first three are requests. Each becomes one of the cluster's [`Settings`](crate::Settings) when a majority of
    /// the voters asks for the same new value, and no voter asks for another. The file sizes are used only by the first
    /// node of a new cluster. All other options keep their defaults, so that each node writes the same bytes.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Sets how long a write or a barrier waits for a majority. The default is 5 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets for how long a node trusts a silent leader: 600 milliseconds by default, and from 40 milliseconds to an
    /// hour. Writes resume about twice that time after a leader has failed.
    ///
    /// The timeouts of requests between nodes follow from it. Give every node the same value, of at least five round
    /// trips. Slow disks need no higher value, because the nodes measure their syncs and wait longer by themselves.
    pub fn election_timeout(self, election_timeout: Duration) -> Self {
        Self { election_timeout, ..self }
    }

    /// Sets the shortest pause between two background checks of the node's files. The default is 5 seconds. A node with
    /// a large store pauses for longer, so that the checks take about one percent of its time.
    pub fn scrub_interval(self, scrub_interval: Duration) -> Self {
        Self { scrub_interval, ..self }
    }

    /// Sets how much of the Raft log is kept for nodes that lag. The default is 256 MiB. A node that lags further needs
    /// a snapshot.
    pub fn raft_log_bytes(self, bytes: u64) -> Self {
        Self { raft_log_bytes: bytes, ..self }
    }

    /// Sets the address to listen on, overriding `listen` in `node.json`.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.file.listen = address.into();
        self
    }

    /// Returns the node's number.
    pub fn node(&self) -> u32 {
        self.file.node
    }

    /// Returns the directory of the node's store.
    pub fn store_dir(&self) -> PathBuf {
        self.dir.join(&self.file.store)
    }
}

/// Creates the marker file that records that the cluster has been founded. A failure is only logged, because the
/// directory may be read-only. Node 1 must then learn from the other nodes that the cluster exists.
pub(crate) fn write_founded_marker(note: &Path) {
    fs::replace(note, note.parent().unwrap_or(note), b"").unwrap_or_else(|cause| {
        tracing::warn!(cause = format!("{cause:#}"), "it cannot be noted that the cluster has been founded")
    });
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path, if_missing: &str) -> Result<T> {
    let bytes = read(path, if_missing)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(bytes).map_err(|cause| in_file(ErrorKind::InvalidInput, path, cause))
}

pub(crate) fn read(path: &Path, if_missing: &str) -> Result<Vec<u8>> {
    let missing = || in_file(ErrorKind::NotFound, path, format_args!("there is no such file; {if_missing}"));
    if fs::is_file(path)? { fs::read(path, MAX_FILE_BYTES)?.ok_or_else(missing) } else { Err(missing()) }
}
