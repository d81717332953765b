//! The error type of this crate.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

/// A result whose error is this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// The category of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, an option, a time or a message is invalid. Nothing was changed.
    InvalidInput,
    /// The lease has expired or was already ended, so another worker may have the job. Nothing was changed.
    LeaseEnded,
    /// The group's work queue is already open in this process.
    InUse,
    /// The queue has been shut down.
    ShutDown,
    /// The underlying store failed with an error of this kind. No job is lost.
    Store(mqsilo::ErrorKind),
}

/// An error from an operation on a work queue.
#[derive(Clone, Debug)]
pub struct Error(Cause);

#[derive(Clone, Debug)]
enum Cause {
    Own(ErrorKind, String),
    Store(mqsilo::Error),
    /// Another instance of the queue is active. Only the methods of a lease return this to users.
    Standby,
    /// A thread could not be started.
    Spawn(Arc<io::Error>),
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Cause::Own(kind, message.into()))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn lease_ended() -> Self {
        Self::new(ErrorKind::LeaseEnded, "the lease ran out or was ended, so the job may run again")
    }

    pub(crate) fn standby() -> Self {
        Self(Cause::Standby)
    }

    pub(crate) fn is_standby(&self) -> bool {
        matches!(self.0, Cause::Standby)
    }

    /// Returns true if a cluster has not answered, which it may do when the write is tried again.
    pub(crate) fn is_outage(&self) -> bool {
        use mqsilo::ErrorKind::{OutcomeUnknown, Unavailable};
        self.store_error().is_some_and(|error| matches!(error.kind(), Unavailable | OutcomeUnknown))
    }

    /// Returns true if the store refused one of the queue's own writes for lack of room. A budget that is too small for
    /// a write, or that allows no further queue, is reported as invalid input.
    pub(crate) fn is_lack_of_room(&self) -> bool {
        use mqsilo::ErrorKind::{DiskFull, InvalidInput, OverBudget};
        self.store_error().is_some_and(|error| matches!(error.kind(), DiskFull | OverBudget | InvalidInput))
    }

    pub(crate) fn cannot_spawn(cause: io::Error) -> Self {
        Self(Cause::Spawn(cause.into()))
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Cause::Own(kind, _) => *kind,
            Cause::Store(error) if error.kind() == mqsilo::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            Cause::Store(error) => ErrorKind::Store(error.kind()),
            Cause::Standby => ErrorKind::LeaseEnded,
            Cause::Spawn(_) => ErrorKind::Store(mqsilo::ErrorKind::Io),
        }
    }

    /// Returns the underlying store error, or `None` if the failure did not come from the store.
    pub fn store_error(&self) -> Option<&mqsilo::Error> {
        match &self.0 {
            Cause::Own(..) | Cause::Standby | Cause::Spawn(_) => None,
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
            Cause::Standby => f.write_str("another instance of the work queue has taken over, and runs the job again"),
            Cause::Spawn(error) => write!(f, "cannot start a thread: {error}"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0 {
            Cause::Own(..) | Cause::Standby => None,
            Cause::Store(error) => Some(error),
            Cause::Spawn(error) => Some(&**error),
        }
    }
}

// The error is never modified through a shared reference, so a panic cannot leave it inconsistent. The compiler cannot
// infer that for an `io::Error`.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}
