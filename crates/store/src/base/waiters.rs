//! The signals on which readers and durable appends wait.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use foldhash::HashMap;

use super::error::Error;
use super::signal::Signal;

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    /// By the hash of a topic and a queue id. Two that share a hash only wake each other for nothing.
    arrivals: Mutex<HashMap<u64, Weak<Signal>>>,
    has_arrivals: AtomicBool,
    /// A sync has ended, well or badly.
    pub(crate) synced: Arc<Signal>,
    /// An append was refused for the disk budget, and would be again. `room` is notified when that ends.
    pub(crate) is_over_budget: AtomicBool,
    pub(crate) room: Arc<Signal>,
    ended: OnceLock<Error>,
}

impl Waiters {
    /// The signal that a message has become readable in this queue, or with `None` in any of the topic's.
    pub(crate) fn arrival(&self, topic: &str, queue_id: Option<u32>) -> Arc<Signal> {
        self.has_arrivals.store(true, Ordering::Relaxed);
        let mut arrivals = self.arrivals();
        let key = arrivals.hasher().hash_one((topic, queue_id));
        if let Some(signal) = arrivals.get(&key).and_then(Weak::upgrade) {
            return signal;
        }
        if arrivals.len() == arrivals.capacity() {
            arrivals.retain(|_, signal| signal.strong_count() > 0);
            // So that the next clearing is as many insertions away as it has entries to look at.
            let len = arrivals.len();
            arrivals.reserve(len);
        }
        let signal = Arc::default();
        arrivals.insert(key, Arc::downgrade(&signal));
        signal
    }

    /// Whether any reader has ever waited. Call it after making a message readable, and before [`Signal::is_awaited`].
    #[inline]
    pub(crate) fn may_await_arrivals(&self) -> bool {
        // Pairs with the fence of a signal's listener: either we see it, or it sees the message.
        fence(Ordering::SeqCst);
        self.has_arrivals.load(Ordering::Relaxed)
    }

    pub(crate) fn wake_all(&self) {
        let arrivals: Vec<_> = self.arrivals().values().filter_map(Weak::upgrade).collect();
        arrivals.iter().chain([&self.synced, &self.room]).for_each(|signal| signal.notify());
    }

    /// Wakes all waiters. Later waits return this error.
    pub(crate) fn end(&self, why: Error) {
        self.ended.get_or_init(|| why);
        self.wake_all();
    }

    pub(crate) fn ended(&self) -> Option<&Error> {
        self.ended.get()
    }

    fn arrivals(&self) -> MutexGuard<'_, HashMap<u64, Weak<Signal>>> {
        self.arrivals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_shared_while_it_is_held_and_forgotten_after() {
        let waiters = Waiters::default();
        let held = waiters.arrival("orders", Some(1));
        (2..10_000).for_each(|id| assert!(!Arc::ptr_eq(&held, &waiters.arrival("orders", Some(id)))));
        assert!(Arc::ptr_eq(&held, &waiters.arrival("orders", Some(1))));
        assert!(waiters.arrivals().len() < 20);
    }
}
