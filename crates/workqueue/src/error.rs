//! The error of every operation on a work queue.

use std::fmt;

/// A result whose error is this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for a program to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, an option, a time or a message is not allowed. Nothing has changed.
    InvalidInput,
    /// The lease ran out or has been ended, so the job may be with another worker. Nothing has changed.
    LeaseEnded,
    /// This process has the group's work queue open already.
    InUse,
    /// The queue has been shut down.
    ShutDown,
    /// The store failed in this way. No job is lost.
    Store(mqsilo::ErrorKind),
}

/// A failure.
#[derive(Clone, Debug)]
pub struct Error(Cause);

#[derive(Clone, Debug)]
enum Cause {
    Own(ErrorKind, String),
    Store(mqsilo::Error),
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Cause::Own(kind, message.into()))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Cause::Own(kind, _) => *kind,
            Cause::Store(error) if error.kind() == mqsilo::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            Cause::Store(error) => ErrorKind::Store(error.kind()),
        }
    }

    /// The store's own error, if the failure was its.
    pub fn store_error(&self) -> Option<&mqsilo::Error> {
        match &self.0 {
            Cause::Own(..) => None,
            Cause::Store(error) => Some(error),
        }
    }
}

impl From<mqsilo::Error> for Error {
    fn from(error: mqsilo::Error) -> Self {
        Self(Cause::Store(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Own(_, message) => f.write_str(message),
            Cause::Store(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}
