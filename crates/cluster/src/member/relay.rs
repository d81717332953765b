//! Forwards the writes made through a store handle to the cluster.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use mqsilo::{
    AdminRecord, Applied, CLUSTER_TOPIC, ChangeRecord, Demand, Error, ErrorKind, Relay, Result, Store, Submitted,
    Timestamp,
};
use tokio::sync::oneshot;

use super::clocks::Bounds;
use super::shared::{RETRY_AFTER, Shared};
use super::space::Space;
use crate::error::{invalid, replaced, stopped, unavailable};
use crate::types::{Leadership, MAX_CALL_BYTES, encode};

/// The relay behind a node's store handle, which turns each write into a call for the cluster.
pub(crate) struct ToCluster {
    /// The node's shared state. The reference is weak so that a store handle does not keep a stopped node's files open.
    shared: Weak<Shared>,
    /// The local store that the handle reads. It is used to detect that a snapshot has replaced that store.
    store: Weak<Store>,
    /// Set only for a handle from `Node::lead`. It makes writes fail once this node's term as leader is over, because
    /// the handle's user relies on being the only writer.
    fence: Option<Fence>,
}

struct Fence {
    leadership: Leadership,
    /// Set once the node has been seen not to lead, or a write has had an unknown outcome. Further writes are then
    /// refused, because the caller's in-memory state may no longer match the store.
    is_over: Arc<OnceLock<()>>,
}

impl ToCluster {
    pub(crate) fn new(shared: &Arc<Shared>, store: &Arc<Store>, leadership: Option<Leadership>) -> Self {
        Self {
            shared: Arc::downgrade(shared),
            store: Arc::downgrade(store),
            fence: leadership.map(|leadership| Fence { leadership, is_over: Arc::default() }),
        }
    }

    fn start(&self, change: &ChangeRecord<'_>, key: Option<String>) -> Result<oneshot::Receiver<Result<Applied>>> {
        self.ended().map_or(Ok(()), Err)?;
        if matches!(change, ChangeRecord::Admin(AdminRecord::DeleteTopic(CLUSTER_TOPIC))) {
            return Err(invalid(format_args!("the topic {CLUSTER_TOPIC} is the cluster's own")));
        }
        let bytes = encode(&(self.fence.as_ref().map(|fence| fence.leadership), change));
        if bytes.len() > MAX_CALL_BYTES {
            return Err(invalid(format_args!(
                "{} bytes are over the limit of {MAX_CALL_BYTES} for one write",
                bytes.len()
            )));
        }
        let is_over = self.fence.as_ref().map(|fence| fence.is_over.clone());
        let (reply, answer) = oneshot::channel();
        let reply = move |outcome: Result<Applied>| {
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown)
                && let Some(flag) = &is_over
            {
                let _ = flag.set(());
            }
            let _ = reply.send(outcome);
        };
        self.shared.upgrade().ok_or_else(stopped)?.proposals.add(bytes, change.demand(), key, Box::new(reply));
        Ok(answer)
    }
}

impl Relay for ToCluster {
    fn submit(&self, change: &ChangeRecord<'_>) -> Submitted {
        let answer = self.start(change, None);
        let failed = |_| Error::new(ErrorKind::OutcomeUnknown, "the node has failed");
        // A work queue blocks on this future, also inside a task of tokio's. See `wait`.
        Box::pin(tokio::task::unconstrained(async move { answer?.await.map_err(failed)? }))
    }

    fn submit_later(&self, change: &ChangeRecord<'_>, key: String) -> Result<()> {
        let refusal = self.start(change, Some(key))?.try_recv().ok().and_then(Result::err);
        refusal.map_or(Ok(()), Err)
    }

    fn call(&self, change: &ChangeRecord<'_>) -> Result<Applied> {
        wait(self.submit(change))
    }

    fn is_leading(&self) -> bool {
        self.fence.is_some()
    }

    fn ended(&self) -> Option<Error> {
        let closed = || Error::new(ErrorKind::Closed, "the node has closed this store; ask it for its store again");
        let Some(shared) = self.shared.upgrade() else { return Some(closed()) };
        let is_over = |fence: &&Fence| {
            if shared.own_leadership() != Some(fence.leadership) {
                let _ = fence.is_over.set(());
            }
            fence.is_over.get().is_some()
        };
        let over = |_| Error::new(ErrorKind::Closed, "this node no longer leads, or has lost track of a write");
        let ended = shared.ended().or_else(|| self.fence.as_ref().filter(is_over).map(over));
        ended.or_else(|| (!shared.replica.holds(&self.store)).then(replaced))
    }

    fn time(&self) -> Result<Timestamp> {
        let started = Instant::now();
        loop {
            self.ended().map_or(Ok(()), Err)?;
            let shared = self.shared.upgrade().ok_or_else(stopped)?;
            match Bounds::now(&shared) {
                Err(_) if started.elapsed() < shared.timeout => std::thread::sleep(RETRY_AFTER),
                bounds => return bounds.map(|bounds| bounds.earliest),
            }
        }
    }

    fn is_over_budget(&self) -> bool {
        let refusal = self.shared.upgrade().and_then(|shared| Space::now(&shared).admit(Demand::Producer, 0).err());
        refusal.is_some_and(|refusal| refusal.kind() == ErrorKind::OverBudget)
    }
}

/// Returns a handle to the node's store for the node's own changes, such as pruning.
pub(super) fn relayed_store(shared: &Arc<Shared>) -> Result<Store> {
    let store = shared.replica.store().ok_or_else(|| unavailable("there is no store"))?;
    Ok(store.relayed(Arc::new(ToCluster::new(shared, &store, None))))
}

/// Blocks the calling thread until `answer` resolves. Tokio's cooperative scheduling is disabled for the future: inside
/// a task that has used up its budget, a channel would otherwise stay pending forever.
pub(crate) fn wait<T>(answer: impl Future<Output = T>) -> T {
    pollster::block_on(tokio::task::unconstrained(answer))
}

// Unwind safety holds because every lock that the relay uses ignores poisoning.
impl RefUnwindSafe for ToCluster {}

impl fmt::Debug for ToCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToCluster").finish_non_exhaustive()
    }
}
