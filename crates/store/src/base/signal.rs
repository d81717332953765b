//! Wakes waiting threads and tasks. When there are none, it takes no lock.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener, Listener};

#[derive(Debug, Default)]
pub(crate) struct Signal {
    /// `Event::notify` takes a lock, which every append would pay for.
    is_awaited: AtomicBool,
    event: Event,
}

impl Signal {
    /// Call it after making the change that is waited for.
    #[inline]
    pub(crate) fn notify(&self) {
        // Pairs with the fence in `listen`: either we see the waiter, or it sees the change.
        fence(Ordering::SeqCst);
        if self.is_awaited() && self.is_awaited.swap(false, Ordering::AcqRel) {
            self.event.notify(usize::MAX);
        }
    }

    /// Only after a `SeqCst` fence does `false` mean that later listeners see what came before.
    #[inline]
    pub(crate) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Ordering::Relaxed)
    }

    pub(crate) fn listen(&self) -> EventListener {
        let listener = self.event.listen();
        self.is_awaited.swap(true, Ordering::AcqRel);
        fence(Ordering::SeqCst);
        listener
    }

    /// Resolves to the first answer that `check` gives. It is safe to cancel.
    pub(crate) async fn wait<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            let listener = self.listen();
            if let Some(answer) = check() {
                return answer;
            }
            listener.await;
        }
    }

    /// Blocks until `check` gives an answer, or for `timeout`.
    pub(crate) fn wait_for<T>(&self, timeout: Duration, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            let listener = self.listen();
            if let Some(answer) = check() {
                return Some(answer);
            }
            match deadline {
                Some(deadline) if Instant::now() >= deadline => return None,
                Some(deadline) => drop(listener.wait_deadline(deadline)),
                None => listener.wait(),
            }
        }
    }
}
