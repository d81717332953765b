//! Constructors for this crate's errors, which all use the store's error type.

use std::fmt::Display;
use std::path::Path;

use mqsilo::{Error, ErrorKind};

pub(crate) fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

pub(crate) fn damaged(cause: impl Display) -> Error {
    Error::new(ErrorKind::Damaged, cause)
}

pub(crate) fn unavailable(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}

pub(crate) fn failed(cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, cause)
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the node has stopped")
}

pub(crate) fn in_file(kind: ErrorKind, path: &Path, cause: impl Display) -> Error {
    Error::new(kind, format_args!("{}: {cause}", path.display()))
}

pub(crate) fn unknown(cause: &str) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, format_args!("{cause}; the write may or may not be stored"))
}

pub(crate) fn outcome_lost_in_snapshot() -> Error {
    unknown("this node has caught up from a snapshot")
}

pub(crate) fn replaced() -> Error {
    Error::new(ErrorKind::Closed, "a snapshot has taken this store's place; ask the node for its store again")
}

/// Returns true if a node that has stopped because of `cause` opens its files again by itself.
pub(crate) fn is_curable(cause: &Error) -> bool {
    matches!(cause.kind(), ErrorKind::Damaged | ErrorKind::DiskFull)
}

/// Returns the error for the users of a store whose node has stopped because of `cause`.
pub(crate) fn for_callers(cause: &Error) -> Error {
    if !is_curable(cause) {
        return cause.clone();
    }
    Error::new(ErrorKind::Closed, format_args!("the node is healing; ask it for its store again ({cause})"))
}
