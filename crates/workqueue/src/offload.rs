//! Runs the work of a future on another thread, where it can wait for the store without blocking the executor.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::thread;

use event_listener::Event;

use crate::locking::lock;
use crate::{Error, Result};

type Task = Box<dyn FnOnce() + Send>;

/// The tasks that wait for the queue's upkeep thread.
#[derive(Default)]
pub(crate) struct Tasks {
    /// `None` if there is no such thread. Each task then gets a thread of its own.
    waiting: Mutex<Option<Vec<Task>>>,
    /// Notified when the upkeep thread has a task, must wake up earlier than it had planned, or must exit.
    pub(crate) wake_up: Event,
}

impl std::fmt::Debug for Tasks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tasks").finish_non_exhaustive()
    }
}

impl Tasks {
    pub(crate) fn new(has_thread: bool) -> Self {
        Self { waiting: Mutex::new(has_thread.then(Vec::new)), wake_up: Event::new() }
    }

    /// Starts `work`, and returns a future of its result. The work goes ahead even if the future is dropped.
    pub(crate) fn start<T: Send + 'static, W: FnOnce() -> Result<T> + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<T>> + Send + use<T, W> {
        let slot = Arc::new((Mutex::new(None), Event::new()));
        let filled = slot.clone();
        let started = self.push(Box::new(move || {
            let outcome = work();
            *lock(&filled.0) = Some(outcome);
            filled.1.notify(1);
        }));
        async move {
            started?;
            loop {
                let listener = slot.1.listen();
                if let Some(outcome) = lock(&slot.0).take() {
                    return outcome;
                }
                listener.await;
            }
        }
    }

    fn push(&self, task: Task) -> Result<()> {
        if let Some(waiting) = &mut *lock(&self.waiting) {
            waiting.push(task);
            self.wake_up.notify(1);
            return Ok(());
        }
        thread::Builder::new().name("mqsilo-jobs".into()).spawn(task).map(drop).map_err(Error::cannot_spawn)
    }

    /// Runs the tasks that are waiting.
    pub(crate) fn run(&self) {
        let tasks = lock(&self.waiting).as_mut().map(std::mem::take);
        tasks.into_iter().flatten().for_each(|task| task());
    }

    /// Runs tasks until none is left, including those that they start, and then stops accepting any.
    pub(crate) fn close(&self) {
        loop {
            self.run();
            let mut waiting = lock(&self.waiting);
            if waiting.as_ref().is_none_or(Vec::is_empty) {
                *waiting = None;
                return;
            }
        }
    }
}

/// Lets the executor run its other tasks once.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
