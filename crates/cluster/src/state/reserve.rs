//! Keeps a node working on a full disk, by holding some space back in a file.
//!
//! Pruning is itself a write to the Raft log, so a node needs room to make room. When a write finds the disk full, the
//! node frees half of the reserve and refuses producers, and the next time frees the rest and refuses consumers too. A
//! write that still finds no room waits for it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mqsilo::{Error, ErrorKind, Result};
use segment::{DataFile, fs};
use serde::{Deserialize, Serialize};
use tokio::sync::{SetOnce, watch};

use crate::state::lock;

pub(super) const RETRY_FULL_AFTER: Duration = Duration::from_millis(100);

/// How much of its reserve a node has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Room {
    None,
    Low,
    Plenty,
}

#[derive(Debug)]
pub(crate) struct Reserve {
    path: PathBuf,
    /// Held while the file's length is changed.
    resizing: Mutex<()>,
    pub(crate) room: watch::Sender<Room>,
    ended: Arc<SetOnce<Error>>,
}

impl Reserve {
    pub(super) fn new(path: PathBuf, ended: Arc<SetOnce<Error>>) -> Self {
        Self { path, resizing: Mutex::default(), room: watch::Sender::new(Room::None), ended }
    }

    pub(crate) fn room(&self) -> Room {
        *self.room.borrow()
    }

    /// Grows the reserve to `bytes` if the disk has room for that, and otherwise to half of that.
    pub(crate) fn refill(&self, bytes: u64) -> Result<()> {
        let _resizing = lock(&self.resizing);
        let len = fs::metadata(&self.path)?.map(|file| file.len());
        if self.room() == Room::Plenty && len.is_some_and(|len| (bytes / 2..=bytes).contains(&len)) {
            return Ok(());
        }
        let file = if len.is_some() { DataFile::open_writable(&self.path) } else { DataFile::create(&self.path) }?;
        for (room, wanted) in [(Room::Plenty, bytes), (Room::Low, bytes / 2)] {
            if room == Room::Low && self.room() != Room::None {
                break;
            }
            // Ask for more than is kept, so that the next write does not find the disk full again at once.
            let asked = wanted + bytes / 4;
            match file.set_len(asked.max(len.unwrap_or(0))).and_then(|()| file.allocate(asked)).map_err(Error::from) {
                Ok(()) => return Ok(file.set_len(wanted).map(|()| _ = self.room.send_replace(room))?),
                Err(cause) if cause.kind() == ErrorKind::DiskFull => file.set_len(len.unwrap_or(0))?,
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Runs `write` until it does not fail for lack of disk space, or the node stops. It must leave no trace if it
    /// fails.
    pub(super) fn insist<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match write() {
                Err(cause) if self.should_retry(&cause) => {
                    if !self.release() {
                        std::thread::sleep(RETRY_FULL_AFTER);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn should_retry(&self, cause: &Error) -> bool {
        cause.kind() == ErrorKind::DiskFull && !self.ended.initialized()
    }

    /// Frees the next part of the reserve, after a write has found the disk full. Returns false if nothing was left.
    pub(super) fn release(&self) -> bool {
        let _resizing = lock(&self.resizing);
        let room = if self.room() == Room::Plenty { Room::Low } else { Room::None };
        if self.room.send_if_modified(|current| std::mem::replace(current, room) != room) {
            tracing::warn!("the disk is full, so this node refuses appends");
        }
        let shrink = |file: DataFile| {
            let len = file.size()?;
            file.set_len(if room == Room::Low { len / 2 } else { 0 }).map(|()| len > 0)
        };
        DataFile::open_writable(&self.path).and_then(shrink).unwrap_or(false)
    }
}
