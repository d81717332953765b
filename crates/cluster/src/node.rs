//! The public interface through which an application runs a cluster node.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mqsilo::{ChangeRecord, Error, Relay, Result, Store, WriteRecord};

use crate::admin::{DEFAULT_TIMEOUT, survey};
use crate::error::{failed, is_curable, stopped, unavailable};
use crate::member::proposer;
use crate::member::relay::{ToCluster, wait};
use crate::member::shared::Shared;
use crate::member::supervisor::{self, Life, Phase};
use crate::state::lock;
use crate::{Config, Health, Status};

const LOOK_FOR_LEAD_EVERY: Duration = Duration::from_millis(20);
/// The longest time that a shutdown waits for outstanding writes. A separate limit is needed because the write timeout
/// can be configured to be unlimited.
const DRAIN_WITHIN: Duration = Duration::from_secs(60);

/// One member of a cluster. Share it between threads by reference or in an `Arc`.
///
/// Dropping a node [shuts it down](Self::shutdown). An error during that shutdown is only logged.
pub struct Node {
    /// The node's thread, or `None` once the node has been shut down.
    thread: Mutex<Option<JoinHandle<Result<()>>>>,
    life: Arc<Life>,
    handles: Arc<Handles>,
}

/// What a call does if it finds the node healing, with its files closed.
#[derive(Clone, Copy, PartialEq)]
enum WhileHealing {
    Wait,
    Fail,
}

/// The store handles that `Node::store` and `Node::lead` last returned. They are returned again while valid, because a
/// work queue detects a second open by the identity of its store handle.
#[derive(Default)]
struct Handles {
    plain: Mutex<CachedHandle>,
    leading: tokio::sync::Mutex<CachedHandle>,
}

#[derive(Default)]
struct CachedHandle {
    store: Weak<Store>,
    /// The handle's relay. It can outlive the handle, because the handle's readers and groups also hold it.
    relay: Weak<ToCluster>,
}

impl CachedHandle {
    /// Returns the reason why the handle no longer accepts writes. Returns `None` if it still does, or if neither the
    /// handle nor any of its readers or groups is in use.
    fn ended(&self) -> Option<Error> {
        self.relay.upgrade()?.ended()
    }

    fn open_relay(&self) -> Option<Arc<ToCluster>> {
        self.relay.upgrade().filter(|relay| relay.ended().is_none())
    }

    fn open_store(&self) -> Option<Arc<Store>> {
        self.open_relay().and(self.store.upgrade())
    }

    fn renew(&mut self, local: &Store, relay: Arc<ToCluster>) -> Arc<Store> {
        self.relay = Arc::downgrade(&relay);
        let store = Arc::new(local.relayed(relay));
        self.store = Arc::downgrade(&store);
        store
    }
}

impl Node {
    /// Checks the node's files and starts the node, which then connects to the other nodes by itself.
    ///
    /// The check reads the whole store. If the files are damaged, the node repairs or replaces them with data from the
    /// other nodes. A new cluster starts working once all of its nodes have been started.
    ///
    /// # Errors
    /// Fails if the settings or certificates are invalid, the address or the store is in use, the store spans file
    /// systems, or the disk fails. If the cluster's first store is missing, a sole node fails here, and one of several
    /// [fails](Self::failure) once it has found the others empty.
    pub fn start(config: Config) -> Result<Self> {
        let (life, thread) = supervisor::start(config)?;
        Ok(Self { thread: Mutex::new(Some(thread)), life, handles: Arc::default() })
    }

    /// Returns the node's store. A new node blocks, without a timeout, until it has received the cluster's data.
    ///
    /// Reads are local, and see this node's own writes. Each write returns once a majority has synced it, so
    /// [`sync`](Store::sync) has nothing to do.
    ///
    /// If the node has to heal, or needs a snapshot, the returned store is closed. Its writes, its waiting readers
    /// and the [`barrier`](Self::barrier) then fail with [`Closed`](mqsilo::ErrorKind::Closed), and other reads see
    /// nothing new. Call this method again to get the new store.
    ///
    /// Conditions and dedup ids are decided in the order of the Raft log, and timestamps follow the majority's clocks.
    /// Reads never show a write that could be undone, so `durable_only` is not needed; it would wait for this node's
    /// own sync. A `commit_later` is sent at once, and can be lost while there is no majority. Deleting a topic also
    /// ends its subscriptions if it has no message. Each transaction ends with a message in the topic `MQSILO_CLUSTER`,
    /// which scans show.
    ///
    /// # Errors
    /// Fails if the node has stopped.
    pub fn store(&self) -> Result<Arc<Store>> {
        wait(self.store_async())
    }

    /// The async version of [`store`](Self::store), which works on any executor.
    ///
    /// # Errors
    /// Fails if the node has stopped.
    pub fn store_async(&self) -> impl Future<Output = Result<Arc<Store>>> + Send + use<> {
        self.run(WhileHealing::Wait, |shared, handles| async move {
            let local = local_store(&shared).await?;
            let mut plain = lock(&handles.plain);
            // Reuse the relay if it is still alive. All handles, readers and groups of this store then share one relay,
            // from which the barrier can detect whether any of them is still in use.
            let relay = plain.open_relay().unwrap_or_else(|| ToCluster::new(&shared, &local, None).into());
            Ok(plain.open_store().unwrap_or_else(|| plain.renew(&local, relay)))
        })
    }

    /// Waits until this node's store has every write that any node had acknowledged before the call. Reads that follow
    /// are then linearizable.
    ///
    /// # Errors
    /// Fails with [`Unavailable`](mqsilo::ErrorKind::Unavailable) after the [timeout](Config::timeout), or while the
    /// node heals. Fails with [`Closed`](mqsilo::ErrorKind::Closed) if the node has stopped, or has closed the store
    /// that [`store`](Self::store) last returned while that store or one of its readers or groups is still in use.
    pub fn barrier(&self) -> Result<()> {
        wait(self.barrier_async())
    }

    /// The async version of [`barrier`](Self::barrier), which works on any executor.
    ///
    /// # Errors
    /// Fails in the same cases as [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.run(WhileHealing::Fail, |shared, handles| async move {
            proposer::barrier(&shared).await?;
            lock(&handles.plain).ended().map_or(Ok(()), Err)
        })
    }

    /// Waits until this node is the leader, and returns a store handle for work that only one node may do, such as
    /// running a work queue. A leader whose own application neither waits here nor holds such a handle, such as
    /// `mqsilo cluster run`, hands the lead to a node that does.
    ///
    /// The store has everything that earlier leaders wrote. Once the node loses leadership, or a write has an unknown
    /// outcome, all writes through the handle fail with [`Closed`](mqsilo::ErrorKind::Closed). A write that was in
    /// flight is never stored under another leader.
    ///
    /// # Errors
    /// Fails if the node has stopped.
    pub fn lead(&self) -> Result<Arc<Store>> {
        wait(self.lead_async())
    }

    /// The async version of [`lead`](Self::lead), which works on any executor.
    ///
    /// # Errors
    /// Fails if the node has stopped.
    pub fn lead_async(&self) -> impl Future<Output = Result<Arc<Store>>> + Send + use<> {
        self.run(WhileHealing::Wait, |shared, handles| async move {
            let _waiting = shared.lead_waiters.clone();
            let mut leading = handles.leading.lock().await;
            if let Some(store) = leading.open_store() {
                return Ok(store);
            }
            loop {
                if let Some(leadership) = shared.own_leadership() {
                    let local = local_store(&shared).await?;
                    let relay = Arc::new(ToCluster::new(&shared, &local, Some(leadership)));
                    // Commit an empty write. Once it is applied, so is every earlier write of this node and of all
                    // earlier leaders.
                    if relay.submit(&ChangeRecord::Write(WriteRecord::default())).await.is_ok() {
                        *lock(&shared.lead_relay) = Arc::downgrade(&relay);
                        return Ok(leading.renew(&local, relay));
                    }
                }
                tokio::time::sleep(LOOK_FOR_LEAD_EVERY).await;
            }
        })
    }

    /// Returns this node's current view of the cluster, without contacting other nodes.
    pub fn status(&self) -> Status {
        loop {
            let phase = self.life.phase.borrow().clone();
            match phase {
                Phase::Healing(status) | Phase::Ended(status, _) => return status,
                // The state is gone only if the phase has changed in the meantime.
                Phase::Running(shared, _) => {
                    if let Some(shared) = shared.upgrade() {
                        return shared.status();
                    }
                }
            }
        }
    }

    /// Checks the health of the whole cluster, as [`Admin::health`](crate::Admin::health) does.
    ///
    /// # Errors
    /// Fails if this node has stopped or is healing.
    pub fn health(&self) -> Result<Health> {
        wait(self.health_async())
    }

    /// The async version of [`health`](Self::health), which works on any executor.
    ///
    /// # Errors
    /// Fails if this node has stopped or is healing.
    pub fn health_async(&self) -> impl Future<Output = Result<Health>> + Send + use<> {
        self.run(WhileHealing::Fail, |shared, _| async move {
            Ok(Health { answers: survey(&shared.dialer, shared.nodes(), Some(DEFAULT_TIMEOUT)).await })
        })
    }

    /// Returns the reason why the node has stopped, or `None` if it is running. A node stops by itself only if its disk
    /// fails. It outlasts damage and a full disk, which its [`status`](Self::status) reports.
    pub fn failure(&self) -> Option<Error> {
        match &*self.life.phase.borrow() {
            Phase::Ended(_, cause) => Some(cause.clone()),
            _ => None,
        }
    }

    /// Stops the node: transfers leadership if this node is the leader, and closes the store.
    ///
    /// New writes are refused. Writes in flight, such as a `commit_later`, are first given their
    /// [timeout](Config::timeout) to finish, but at most one minute.
    ///
    /// # Errors
    /// Fails if the node had already stopped by itself, for any reason, or if the store cannot be closed. A second call
    /// returns `Ok`.
    pub fn shutdown(&self) -> Result<()> {
        let mut slot = lock(&self.thread);
        let Some(thread) = slot.take() else { return Ok(()) };
        // The node's thread checks this flag after it has published a new phase, so one side always sees the other.
        self.life.is_stopping.store(true, Ordering::SeqCst);
        let phase = self.life.phase.borrow().clone();
        if let Phase::Running(shared, _) = phase
            && let Some(shared) = shared.upgrade()
        {
            shared.proposals.refuse_more(&stopped());
            let deadline = Instant::now() + DRAIN_WITHIN;
            while !shared.proposals.are_all_answered() && shared.ended().is_none() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(1));
            }
            shared.end(stopped());
        }
        thread.thread().unpark();
        thread.join().unwrap_or_else(|_| Err(failed("the node's thread has panicked")))
    }

    /// Returns a future that runs `work` on the node's thread. Dropping the future cancels the work.
    fn run<T, W, F>(&self, healing: WhileHealing, work: W) -> impl Future<Output = Result<T>> + Send + use<T, W, F>
    where
        T: Send + 'static,
        W: Fn(Arc<Shared>, Arc<Handles>) -> F + Copy + Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let (mut phases, handles) = (self.life.phase.subscribe(), self.handles.clone());
        async move {
            loop {
                let phase = phases.borrow_and_update().clone();
                match phase {
                    Phase::Ended(_, cause) => return Err(cause),
                    Phase::Healing(_) if healing == WhileHealing::Fail => {
                        return Err(unavailable("this node is healing"));
                    }
                    Phase::Healing(_) => {}
                    Phase::Running(shared, runtime) => {
                        let ((mut reply, answer), handles) = (tokio::sync::oneshot::channel(), handles.clone());
                        runtime.spawn(async move {
                            let shared = shared.upgrade()?;
                            let working = shared.unless_ended(work(shared.clone(), handles));
                            tokio::select! {
                                outcome = working => reply.send(outcome).ok(),
                                () = reply.closed() => None,
                            }
                        });
                        if let Ok(outcome) = answer.await
                            && !outcome.as_ref().is_err_and(is_curable)
                        {
                            return outcome;
                        }
                    }
                }
                if phases.changed().await.is_err() {
                    return Err(stopped());
                }
            }
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shutdown().unwrap_or_else(|cause| tracing::error!(%cause, "the node has not stopped cleanly"));
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.status()).finish()
    }
}

async fn local_store(shared: &Shared) -> Result<Arc<Store>> {
    let mut held = shared.replica.held.subscribe();
    let held = held.wait_for(Option::is_some).await.map_err(|_| stopped())?;
    held.as_ref().map(|held| held.store.clone()).ok_or_else(stopped)
}
