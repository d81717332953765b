//! Builds a store inside an empty directory, for a snapshot or a restore. The directory cannot be opened as a store
//! until the store is complete.
//!
//! The directory may be a mount point, so files are moved into it and the directory itself is never replaced. The new
//! store's permissions admit no more readers than those of its source.

use std::fs::{Metadata, Permissions};
use std::io::ErrorKind::{PermissionDenied, Unsupported};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use segment::{Lock, Ownership, fs, tree};
use serde::{Deserialize, Serialize};

use crate::dir::{Paths, is_safe_topic, sync_dirs};
use crate::{Error, ErrorKind, Result};

/// The name of the file that lists the files and directories being moved from the work directory into the new store's
/// destination. After an interruption, the next attempt uses the list to tell them from a user's files.
const MOVING: &str = "moving";
const MAX_MOVING_BYTES: u64 = 1 << 20;

const READ: u32 = 0o4;
const ENTER: u32 = 0o1;

/// Where a new store's contents come from, which determines what a failure leaves behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The store is a snapshot of an open store. If building it fails, the destination directory is left empty.
    Snapshot,
    /// The store is restored from a backup. If that fails, the log files written so far are kept for the next attempt,
    /// but the destination directory cannot be opened as a store.
    Restore,
}

/// A store that is being built in a work directory inside its destination.
#[derive(Debug)]
pub(crate) struct NewStore {
    /// The paths of the destination, into which `finish` moves the store.
    place: Paths,
    /// The paths of the store in the work directory, where the caller builds it.
    pub(crate) paths: Paths,
    is_kept_on_drop: bool,
    _lock: Lock,
    /// Gives new files the owner of the destination directory, which may have been prepared for a broker's user.
    _ownership: Option<Ownership>,
}

impl NewStore {
    /// Locks `dir` and prepares the work directory in it. `dir` must be new, or empty apart from what an interrupted
    /// attempt has left.
    pub(crate) fn begin(dir: &Path, origin: Origin, readers: Readers) -> Result<Self> {
        let place = Paths::new(dir);
        let work = place.unfinished();
        let not_empty = || Error::in_file(ErrorKind::InvalidInput, dir, "this must be a new or empty directory");
        if fs::is_file(&place.root)? {
            return Err(not_empty());
        }
        let moved = moved_before(&place)?;
        let is_allowed = |entry: &fs::DirEntry| {
            entry.path == work
                || entry.name().is_some_and(|name| name == "lost+found" || moved.iter().any(|it| it == name))
        };
        if !fs::list(&place.root)?.iter().all(is_allowed) {
            return Err(not_empty());
        }
        place.check_is_not_nested()?;
        let ownership = make_work_dir(&place, readers)?;
        let lock = Lock::try_acquire(&work.join("lock"))?
            .ok_or_else(|| Error::in_file(ErrorKind::Locked, dir, "another process is making a store here"))?;
        for name in moved_before(&place)? {
            tree::remove(&place.root.join(name))?;
        }
        // Snapshots and restores use different work directories. The segments that an interrupted snapshot leaves are
        // hard links to those of a live store, so a restore must never reuse them and write to them.
        let paths = Paths::new(&work.join(if origin == Origin::Restore { "restore" } else { "store" }));
        for entry in [fs::list(&work)?, fs::list(&paths.root)?].into_iter().flatten() {
            let is_reused = origin == Origin::Restore && paths.log().starts_with(&entry.path);
            if !is_reused && entry.path != work.join("lock") {
                tree::remove(&entry.path)?;
            }
        }
        fs::create_dir_durably(&paths.log())?;
        Ok(Self { place, paths, is_kept_on_drop: origin == Origin::Restore, _lock: lock, _ownership: ownership })
    }

    /// Moves the store into its destination. The store must be closed and durable. The log is moved last, because the
    /// destination can be opened as soon as it has a log.
    pub(crate) fn finish(mut self) -> Result<()> {
        let entries = fs::list(&self.paths.root)?;
        let (log, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.path == self.paths.log());
        let names: Vec<_> = others.iter().filter_map(fs::DirEntry::name).collect();
        let work = self.place.unfinished();
        fs::replace(&work.join(MOVING), &work, names.join("\n").as_bytes())?;
        self.is_kept_on_drop = true;
        for entries in [others, log] {
            for entry in entries {
                fs::rename(&entry.path, &self.place.root.join(entry.path.file_name().unwrap_or_default()))?;
            }
            sync_dirs([self.place.root.clone()])?;
        }
        self.abandon();
        Ok(())
    }

    /// Removes the work directory, with everything that has not been moved into place.
    pub(crate) fn abandon(mut self) {
        self.is_kept_on_drop = false;
    }
}

impl Drop for NewStore {
    fn drop(&mut self) {
        if !self.is_kept_on_drop {
            // The error can be ignored, because the next attempt clears the work directory.
            let _ = tree::remove(&self.place.unfinished());
        }
    }
}

/// Returns the names of the files and directories that an interrupted snapshot or restore may already have moved from
/// its work directory into the destination, `place`.
fn moved_before(place: &Paths) -> Result<Vec<String>> {
    let listed = place.is_unfinished()?.then(|| fs::read(&place.unfinished().join(MOVING), MAX_MOVING_BYTES));
    let listed = listed.transpose()?.flatten().unwrap_or_default();
    Ok(String::from_utf8_lossy(&listed).lines().filter(|name| is_safe_topic(name)).map(str::to_owned).collect())
}

/// Creates the directory inside the destination, `place`, in which the store is built, and limits access to both to
/// `readers`. Returns a guard that, while it lives, gives new files the owner and mode of that work directory. The
/// destination's are not used, because this process may not be allowed to restrict the destination's mode.
fn make_work_dir(place: &Paths, readers: Readers) -> Result<Option<Ownership>> {
    let like =
        |model: &Path| Ok::<_, Error>(Ownership::begin(vec![place.root.clone()], fs::metadata(model)?.as_slice()));
    let work = place.unfinished();
    let _like_the_place = like(&place.root)?;
    fs::create_dir_durably(&work)?;
    readers.restrict(&place.root)?;
    readers.restrict(&work)?;
    like(&work)
}

/// The widest class of users who can read a store's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Readers {
    /// Only the user who owns the files. This is also used for a backup that does not record who could read its store.
    #[default]
    Owner,
    /// The members of the group with this id.
    Group(u32),
    /// Every user of the machine.
    Everyone,
}

impl Readers {
    /// Returns the users who can read the store at `paths`. The permissions of its ancestor directories count too,
    /// because a store in a private home directory is private.
    pub(crate) fn of(paths: &Paths) -> Result<Self> {
        let segment = paths.last_segment()?.map(|path| (path, READ));
        let mut needed: Vec<(Metadata, u32)> = Vec::new();
        for (path, bits) in segment.into_iter().chain([paths.log(), paths.root.clone()].map(|dir| (dir, READ | ENTER)))
        {
            needed.extend(fs::metadata(&path)?.map(|found| (found, bits)));
        }
        for dir in fs::canonicalize(&paths.root)?.ancestors().skip(1) {
            needed.extend(fs::metadata(dir)?.map(|found| (found, ENTER)));
        }
        let allow = |group: Option<u32>| {
            needed.iter().all(|(found, bits)| {
                let granted = if group == Some(found.gid()) { found.mode() >> 3 } else { found.mode() };
                granted & bits == *bits
            })
        };
        let group = needed.first().map(|(found, _)| found.gid()).filter(|&group| allow(Some(group)));
        Ok(if allow(None) { Self::Everyone } else { group.map_or(Self::Owner, Self::Group) })
    }

    /// Removes the permission bits of `dir` that give access to anyone but the users that `self` stands for. Returns
    /// false if the current user is not allowed to change the mode, or if the file system does not support that.
    ///
    /// # Errors
    /// Fails if reading or setting the mode of `dir` causes any other I/O error.
    pub fn restrict(self, dir: &Path) -> Result<bool> {
        let excess = |found: &Metadata| match self {
            Self::Everyone => 0,
            Self::Group(group) if group == found.gid() => found.mode() & 0o007,
            _ => found.mode() & 0o077,
        };
        let Some(found) = fs::metadata(dir)?.filter(|found| excess(found) != 0) else { return Ok(true) };
        match std::fs::set_permissions(dir, Permissions::from_mode(found.mode() & !excess(&found))) {
            Err(cause) if matches!(cause.kind(), PermissionDenied | Unsupported) => Ok(false),
            Err(cause) => {
                Err(Error::in_file(ErrorKind::Io, dir, format!("cannot set the mode: {cause}")).with_source(cause))
            }
            // Check the result, because some file systems report success but ignore the new mode.
            Ok(()) => Ok(fs::metadata(dir)?.is_none_or(|found| excess(&found) == 0)),
        }
    }
}
