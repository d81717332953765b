mod run;
mod settings;
mod status;

use std::path::{Path, PathBuf};
use std::time::Duration;

use mqsilo::{Pruned, Retention, Store};
use mqsilo_cluster::{Admin, Config, Setup};
use serde_json::json;

use crate::help::help;
use crate::output::{Output, escape};
use crate::status::Status;
use crate::time;

/// Keep one store on several machines
#[derive(clap::Args)]
#[command(after_help = help!("cluster"))]
pub struct Cluster {
    #[command(subcommand)]
    action: Action,
    /// How long a node waits for a majority [default: 5s], or the command for a node [default: 3s]
    #[arg(long, global = true, value_name = "TIME", value_parser = time::parse_duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a directory for each node, with its settings and certificate
    Init {
        /// A new or empty directory. It receives the key that signs node certificates, so keep it secret
        dir: PathBuf,
        /// Where each node is reached, as HOST:PORT
        #[arg(required = true, value_name = "ADDRESS")]
        addresses: Vec<String>,
        /// Start with this store, which is on the machine of node 1
        #[arg(long, value_name = "STORE")]
        first_store: Option<PathBuf>,
        /// Use plain connections, which are only for loopback
        #[arg(long)]
        no_tls: bool,
    },
    Run(run::Run),
    /// Check each member; the exit code is 1 unless a write would succeed and all members agree
    Status {
        /// The cluster's directory, or a node's
        dir: PathBuf,
    },
    Settings(settings::Change),
    /// Make another node the leader
    HandOver {
        /// The cluster's directory, or a node's
        dir: PathBuf,
        /// The node's number
        node: u32,
    },
    /// Add a node to a running cluster, and make its directory
    Add {
        /// The cluster's directory
        dir: PathBuf,
        /// Where the node is reached, as HOST:PORT
        address: String,
    },
    /// Take a node out of a running cluster
    Remove {
        /// The cluster's directory, or a node's
        dir: PathBuf,
        /// The node's number
        node: u32,
    },
    /// Turn the store of a stopped node into a standalone store
    Detach {
        /// The node's directory, or its store's
        dir: PathBuf,
    },
}

impl Cluster {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let admin = |dir: &Path| Admin::open(dir).map(|admin| self.timeout.into_iter().fold(admin, Admin::timeout));
        match self.action {
            Action::Init { dir, addresses, first_store, no_tls } => {
                let setup = first_store.into_iter().fold(Setup::new(&addresses).tls(!no_tls), Setup::first_store);
                setup
                    .write(dir)?
                    .iter()
                    .zip(&addresses)
                    .try_for_each(|(dir, address)| print_node(dir, address, out))?;
            }
            Action::Run(command) => command.run(self.timeout, out)?,
            Action::Settings(command) => command.run(&admin(&command.dir)?, out)?,
            Action::HandOver { dir, node } => {
                admin(&dir)?.hand_over(node)?;
                print_outcome(node, "leads", out)?;
            }
            Action::Status { dir } => return status::print(&admin(&dir)?.health()?, out),
            Action::Add { dir, address } => print_node(&admin(&dir)?.add(&address)?, &address, out)?,
            Action::Remove { dir, node } => {
                admin(&dir)?.remove(node)?;
                print_outcome(node, "is no member any more", out)?;
            }
            Action::Detach { dir } => return detach(dir, out),
        }
        Ok(Status::Done)
    }
}

/// Prunes the cluster of the node in `dir`, and reports the files that this drops from `store`, which is that node's.
pub fn prune(dir: &Path, store: &Store, retention: &Retention) -> anyhow::Result<Pruned> {
    let (mut pruned, admin) = (store.prune_plan(retention)?, Admin::open(dir)?);
    admin.prune(retention)?;
    // The check makes the node catch up. It may have dropped less than planned, since this machine's clock has no say.
    admin.health()?;
    pruned.files.retain(|file| !file.exists());
    pruned.bytes = if pruned.files.is_empty() { 0 } else { pruned.bytes };
    pruned.log_start = crate::open::without_queues(store.path())?.log_range().start;
    Ok(pruned)
}

fn print_outcome(node: u32, outcome: &str, out: &mut Output) -> anyhow::Result<()> {
    if out.wants_json() {
        return out.json_line(&json!({"node": node}));
    }
    out.line(format_args!("node {node} {outcome}"));
    Ok(())
}

fn print_node(dir: &Path, address: &str, out: &mut Output) -> anyhow::Result<()> {
    let (node, dir) = (Config::read(dir)?.node(), dir.to_string_lossy());
    if out.wants_json() {
        return out.json_line(&json!({"node": node, "address": address, "dir": dir}));
    }
    out.line(format_args!("node {node} at {address} runs from {}", escape::one_line(dir.as_bytes())));
    Ok(())
}

fn detach(dir: PathBuf, out: &mut Output) -> anyhow::Result<Status> {
    let store = if dir.join("node.json").exists() { Config::read(&dir)?.store_dir() } else { dir.clone() };
    anyhow::ensure!(dir.is_dir(), "{}: there is no such directory", dir.display());
    let (was_member, name) = (mqsilo_cluster::detach(&store)?, store.to_string_lossy());
    if out.wants_json() {
        out.json_line(&json!({"store": name, "was_member": was_member}))?;
    } else {
        let state = if was_member { "is an ordinary store again" } else { "is no member's store" };
        out.line(format_args!("{} {state}", escape::one_line(name.as_bytes())));
    }
    Ok(Status::Done)
}
