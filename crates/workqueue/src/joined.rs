//! The outcome of an operation that has joined a batch, which another thread may record.

use std::sync::{Arc, OnceLock};

use event_listener::{Event, Listener};

use crate::Result;

/// The result of a queue operation, such as a lease, whose records another thread may not have written to the store yet.
#[must_use]
pub(crate) struct Joined<T> {
    pub(crate) outcome: Result<T>,
    pub(crate) recording: Recording,
}

/// Whether the store had room for the changes. Without room, they stay in memory.
pub(crate) enum Recording {
    Done(Result<bool>),
    Postponed(Arc<Promise<bool>>),
}

impl<T> Joined<T> {
    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Joined<U> {
        Joined { outcome: self.outcome.map(convert), recording: self.recording }
    }

    /// Returns the operation's result, and that of [recording](Recording) its changes.
    pub(crate) fn wait(self) -> Result<(T, Result<bool>)> {
        let value = self.outcome?;
        match self.recording {
            Recording::Done(recorded) => Ok((value, recorded)),
            Recording::Postponed(promise) => Ok((value, promise.wait())),
        }
    }

    pub(crate) async fn wait_async(self) -> Result<(T, Result<bool>)> {
        let value = self.outcome?;
        match self.recording {
            Recording::Done(recorded) => Ok((value, recorded)),
            Recording::Postponed(promise) => Ok((value, promise.wait_async().await)),
        }
    }
}

/// A result that another thread provides.
#[derive(Debug)]
pub(crate) struct Promise<T>(OnceLock<Result<T>>, Event);

impl<T: Clone> Promise<T> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(OnceLock::new(), Event::new()))
    }

    pub(crate) fn fulfil(&self, outcome: Result<T>) {
        self.0.get_or_init(|| outcome);
        self.1.notify(usize::MAX);
    }

    pub(crate) fn wait(&self) -> Result<T> {
        loop {
            let listener = self.1.listen();
            match self.0.get() {
                Some(outcome) => return outcome.clone(),
                None => listener.wait(),
            }
        }
    }

    pub(crate) async fn wait_async(&self) -> Result<T> {
        loop {
            let listener = self.1.listen();
            match self.0.get() {
                Some(outcome) => return outcome.clone(),
                None => listener.await,
            }
        }
    }
}
