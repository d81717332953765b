//! Queries a running cluster and changes its members and settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mqsilo::{ErrorKind, Result, Retention};
use segment::fs;

use crate::config::{FOUNDED_FILE, NODE_FILE, write_founded_marker};
use crate::error::{failed, unavailable};
use crate::net::link::{Dialer, Link};
use crate::net::timing::Timing;
use crate::net::tls::Credentials;
use crate::net::wire::{Order, Request, Verdict};
use crate::setup::{ClusterFile, node_dir};
use crate::{Answer, Config, Health, Role, Settings};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// How many timeouts a change may take in all, including elections and retries.
const TIMEOUTS_FOR_A_CHANGE: u32 = 5;
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// An operator's client for a running cluster. Its methods block, so async code must call them on a thread that may
/// block.
#[derive(Debug)]
pub struct Admin {
    dir: PathBuf,
    dialer: Dialer,
    /// The node addresses from the configuration, by node number. They are contacted first to discover the current
    /// members.
    known: BTreeMap<u32, String>,
    timeout: Duration,
}

impl Admin {
    /// Creates a client from the cluster's directory. A node's directory also works, for every method except
    /// [`add`](Self::add).
    ///
    /// # Errors
    /// Fails if `dir` is neither kind of directory, or if its files are invalid.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        let (cluster, credentials, known) = if fs::is_file(&dir.join(NODE_FILE))? {
            let file = Config::read(&dir)?.file;
            (file.cluster, file.tls.then(|| Credentials::read(&dir)).transpose()?, file.nodes)
        } else {
            let file = ClusterFile::read(&dir)?;
            (file.cluster.clone(), file.credentials(&dir)?, file.nodes)
        };
        let dialer = Dialer::new(&cluster, credentials.as_ref(), known.clone(), DEFAULT_TIMEOUT / 3)?;
        Ok(Self { dir, dialer, known, timeout: DEFAULT_TIMEOUT })
    }

    /// Sets how long a node may take to pass a health check: 3 seconds by default. A change may take five times as
    /// long.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self.dialer.timing = Timing::new(self.timeout / 3).into();
        self
    }

    /// Asks each member for its status, and returns the answers sorted by node number.
    ///
    /// # Errors
    /// Fails if the operating system lacks the resources to make the requests. A node that does not respond is reported
    /// in the result, not as an error.
    pub fn status(&self) -> Result<Vec<Answer>> {
        block_on(async { Ok(survey(&self.dialer, self.known.clone(), None).await) })
    }

    /// Has each member test that it reaches a leader with a majority, that its store has the majority's checksum, that
    /// its clock agrees with theirs, and that its disk works and has room. Nothing is added to the store.
    ///
    /// # Errors
    /// As for [`status`](Self::status).
    pub fn health(&self) -> Result<Health> {
        block_on(async { Ok(Health { answers: survey(&self.dialer, self.known.clone(), Some(self.timeout)).await }) })
    }

    /// Returns the cluster's settings.
    ///
    /// # Errors
    /// Fails if no leader responds in time.
    pub fn settings(&self) -> Result<Settings> {
        let deadline = Instant::now() + TIMEOUTS_FOR_A_CHANGE * self.timeout;
        let leader = block_on(async { Ok(self.find_leader(deadline).await) })?;
        leader.and_then(|leader| leader.status.ok()?.settings).ok_or_else(|| unavailable("no leader has answered"))
    }

    /// Replaces the cluster's settings. They stay until they are replaced again, here or by new
    /// [options](Config::options) on a majority of the nodes.
    ///
    /// # Errors
    /// Fails if the disk budget is less than eight segments, or if no leader responds in time.
    pub fn configure(&self, settings: Settings) -> Result<()> {
        self.order(Order::Configure(settings))
    }

    /// [Prunes](mqsilo::Store::prune) the store on all nodes once. This works while the cluster is full.
    ///
    /// # Errors
    /// Fails if no leader responds in time.
    pub fn prune(&self, retention: &Retention) -> Result<()> {
        self.order(Order::Prune {
            limits: Settings::default().with_retention(retention),
            drop_before: retention.limits().3,
        })
    }

    /// Makes `node` the leader. It hands the lead on if another node's application waits in
    /// [`lead`](crate::Node::lead) and its own does not.
    ///
    /// # Errors
    /// Fails if the node is not a voter that answers and has caught up, or if no leader responds in time.
    pub fn hand_over(&self, node: u32) -> Result<()> {
        self.order(Order::HandOver(node))
    }

    /// Adds a node at `address` to the cluster, and returns the directory created for it. Copy that directory to the
    /// node's machine and start the node. It becomes a voter once it has caught up.
    ///
    /// # Errors
    /// Fails if the address is invalid or belongs to a member, or if no leader responds in time. If the
    /// outcome is [unknown](ErrorKind::OutcomeUnknown), check the [`status`](Self::status).
    pub fn add(&self, address: &str) -> Result<PathBuf> {
        let mut file = ClusterFile::read(&self.dir)?;
        let node = file.add(address)?;
        // Save the cluster file first, so that the node's number is never assigned again even if a later step fails.
        file.write(&self.dir)?;
        let dir = file.write_node(&self.dir, node, None)?;
        match self.order(Order::Add { node, address: address.to_owned(), key: self.key_of(node) }) {
            Err(error) if error.kind() != ErrorKind::OutcomeUnknown => {
                fs::remove_dir_all(&dir).map_err(Into::into).and(Err(error))
            }
            other => {
                // Mark node 1's directory here as founded. If node 1 is set up again from this copy, it would not know
                // to ask the new node, and might found a second cluster.
                let first = node_dir(&self.dir, 1);
                if first.is_dir() {
                    write_founded_marker(&first.join(FOUNDED_FILE));
                }
                other.map(|()| dir)
            }
        }
    }

    /// Removes a node from the cluster, whether or not it is running. The members then refuse its certificate.
    ///
    /// # Errors
    /// Fails if the node is not a member, if too few nodes would answer without it, or if no leader responds in time.
    pub fn remove(&self, node: u32) -> Result<()> {
        self.order(Order::Remove { node, key: self.key_of(node) })
    }

    /// Returns the fingerprint of a node's public key, if the node's directory is still in the cluster's.
    fn key_of(&self, node: u32) -> Option<u64> {
        Credentials::read(&node_dir(&self.dir, node)).ok()?.key()
    }

    async fn find_leader(&self, deadline: Instant) -> Option<Answer> {
        let term_as_leader = |it: &Answer| Some(it.status.as_ref().ok().filter(|it| it.role == Role::Leader)?.term);
        while Instant::now() < deadline {
            let answers = survey(&self.dialer, self.known.clone(), None).await;
            match answers.into_iter().filter(|it| term_as_leader(it).is_some()).max_by_key(term_as_leader) {
                None => tokio::time::sleep(RETRY_AFTER).await,
                leader => return leader,
            }
        }
        None
    }

    fn order(&self, order: Order) -> Result<()> {
        let mut deadline = Instant::now() + TIMEOUTS_FOR_A_CHANGE * self.timeout;
        // The error of the last attempt that may have made the change, and the last reason for declining it.
        let (mut uncertain, mut obstacle) = (None, None);
        block_on(async {
            while let Some(Answer { node, address, .. }) = self.find_leader(deadline).await {
                let request = Request::Administer { order: order.clone(), is_repeat: uncertain.is_some() };
                match Link::to_node(&self.dialer, node, &address).ask(&request, 2 * self.timeout).await {
                    Ok(Verdict::Done) => return Ok(()),
                    Ok(Verdict::NotNow(cause)) => {
                        // A new leader has yet to hear from the other nodes, so the obstacle may soon pass.
                        if obstacle.replace(cause).is_none() && uncertain.is_none() {
                            deadline = deadline.min(Instant::now() + 2 * self.timeout);
                        }
                    }
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        let cause = format!("{error}; the change may or may not take effect");
                        uncertain = Some(mqsilo::Error::new(ErrorKind::OutcomeUnknown, cause));
                    }
                    Err(error) => return Err(error),
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
            let cause = obstacle.as_deref().unwrap_or("no leader has answered");
            Err(uncertain.unwrap_or_else(|| unavailable(format_args!("{cause}; nothing has changed"))))
        })
    }
}

/// Asks the `known` nodes for their status, and then any members that they name and that have not answered. With
/// `check_within`, each first tests its health. Returns one answer for each member, sorted by node number.
pub(crate) async fn survey(
    dialer: &Dialer,
    known: BTreeMap<u32, String>,
    check_within: Option<Duration>,
) -> Vec<Answer> {
    let within = dialer.timing.answer_within() + check_within.unwrap_or_default();
    let ask = |(node, address): (u32, String)| async move {
        let status = Link::to_node(dialer, node, &address).ask(&Request::Status { check_within }, within).await;
        Answer { node, address, status }
    };
    let mut answers = join_all(known.into_iter().map(ask)).await;
    let statuses = answers.iter().filter_map(|answer| answer.status.as_ref().ok()).filter(|it| !it.members.is_empty());
    if let Some(newest) = statuses.max_by_key(|it| (it.term, it.role == Role::Leader, it.applied_index)) {
        let mut members: BTreeMap<_, _> = newest.members.iter().map(|it| (it.node, it.address.clone())).collect();
        answers.retain(|answer| {
            let is_final = members.get(&answer.node).is_some_and(|it| answer.status.is_ok() || *it == answer.address);
            is_final && members.remove(&answer.node).is_some()
        });
        answers.extend(join_all(members.into_iter().map(ask)).await);
    }
    answers.sort_by_key(|answer| answer.node);
    answers
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?.block_on(work)
}
