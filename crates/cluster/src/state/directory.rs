//! Manages a node's own files in `mqsilo/cluster` inside its store, and replaces the store with a received snapshot.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mqsilo::{ErrorKind, Result};
use segment::fs::{self, Unsynced};
use segment::{Lock, tree};

use crate::error::in_file;

const OWN: &str = "mqsilo";
/// The folders in `mqsilo/` that are kept in place when a snapshot replaces the store.
const KEPT_FOLDERS: [&str; 2] = ["cluster", "saved"];

#[derive(Clone, Debug)]
pub(crate) struct Directory {
    pub(crate) store: PathBuf,
}

impl Directory {
    /// Returns the directory for the node's own files. While that directory exists, only the node can write to the
    /// store.
    pub(super) fn own(&self) -> PathBuf {
        self.store.join(OWN).join("cluster")
    }

    pub(super) fn journal(&self) -> PathBuf {
        self.own().join("raft")
    }

    /// Returns the path of the marker file `joined`. Its presence means that the store holds the cluster's data, and is
    /// the store to which this node's Raft log has been applied.
    fn joined(&self) -> PathBuf {
        self.own().join("joined")
    }

    /// Returns the path to which the Raft log is moved when the node finds its data damaged. Each start tries that log
    /// again, until a snapshot has been installed.
    fn former_journal(&self) -> PathBuf {
        self.own().join("former")
    }

    /// Returns the directory for a snapshot that is being received. It is kept after an interrupted transfer, so that
    /// the next transfer can skip the blocks already there.
    pub(crate) fn incoming(&self) -> PathBuf {
        self.own().join("incoming")
    }

    pub(crate) fn outgoing(&self) -> PathBuf {
        self.own().join("outgoing")
    }

    pub(super) fn reserve(&self) -> PathBuf {
        self.own().join("reserve")
    }

    /// Runs `work` while the node is closed. If the disk is full, deletes the reserve file and runs `work` once more.
    pub(crate) fn spending_reserve<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        match work() {
            Err(cause) if cause.kind() == ErrorKind::DiskFull => {
                fs::remove_file(&self.reserve())?;
                work()
            }
            outcome => outcome,
        }
    }

    /// Returns the path of the segment of the store's log that starts at the offset `base`.
    pub(crate) fn segment(&self, base: u64) -> PathBuf {
        self.store.join(format!("commitlog/{base:020}"))
    }

    pub(super) fn lock(&self) -> Result<Lock> {
        let in_use =
            || in_file(ErrorKind::Locked, &self.store, "a node or another writer has this store open; stop that first");
        if Lock::is_held(&self.store.join("lock"))? {
            return Err(in_use());
        }
        fs::create_dir_durably(&self.own())?;
        Lock::try_acquire(&self.own().join("lock"))?.ok_or_else(in_use)
    }

    pub(crate) fn has_log(&self) -> Result<bool> {
        Ok(!fs::list(&self.store.join("commitlog"))?.is_empty())
    }

    /// Fails if the store's top-level directories include a symbolic link or a mount point. A snapshot is installed by
    /// renaming, which cannot move a mount point and would not follow a link.
    pub(super) fn check_is_on_one_file_system(&self) -> Result<()> {
        let Ok(root) = self.store.metadata() else { return Ok(()) };
        let is_apart = |found: std::fs::Metadata| found.is_symlink() || (found.is_dir() && found.dev() != root.dev());
        for folder in [self.store.clone(), self.store.join(OWN), self.own()] {
            if let Some(entry) = fs::list(&folder)?.iter().find(|it| it.path.symlink_metadata().is_ok_and(is_apart)) {
                let cause = "this is a link or a mount, and a node needs all of its store on one file system";
                return Err(in_file(ErrorKind::InvalidInput, &entry.path, cause));
            }
        }
        Ok(())
    }

    pub(super) fn is_joined(&self) -> Result<bool> {
        Ok(fs::exists(&self.joined())?)
    }

    pub(super) fn set_joined(&self, on: bool) -> Result<()> {
        if on != self.is_joined()? {
            if on { segment::DataFile::create(&self.joined()).map(drop) } else { fs::remove_file(&self.joined()) }?;
        }
        Ok(fs::sync_dir(&self.own())?)
    }

    /// Moves the Raft log aside and marks the store as not joined, after the node's data was found unusable. Nothing is
    /// deleted, because the cause may be temporary, such as a disk that was not mounted.
    pub(super) fn set_aside(&self) -> Result<()> {
        if self.is_joined()? && fs::exists(&self.journal())? {
            fs::rename(&self.journal(), &self.former_journal())?;
        }
        self.set_joined(false)
    }

    /// Gives up data that is intact but is not the cluster's, so that no later start returns to it. The Raft log moves
    /// to `saved` now, and the store follows when a snapshot replaces it.
    pub(crate) fn abandon(&self) -> Result<()> {
        self.set_joined(false)?;
        let saved = self.store.join(OWN).join("saved");
        fs::create_dir_durably(&saved)?;
        fs::rename(&self.journal(), &fs::next_numbered(&saved, "raft-", "", 1)?)?;
        Ok(fs::sync_dir(&saved).and_then(|()| fs::sync_dir(&self.own()))?)
    }

    pub(super) fn restore_former_journal(&self) -> Result<()> {
        if fs::exists(&self.former_journal())? {
            fs::remove_dir_all(&self.journal())?;
            self.set_joined(true)?;
            fs::rename(&self.former_journal(), &self.journal())?;
            fs::sync_dir(&self.own())?;
        }
        Ok(())
    }

    /// Replaces the store with the received snapshot. The store must be closed, and the snapshot must be complete and
    /// synced.
    pub(super) fn install_incoming(&self) -> Result<()> {
        fs::rename(&self.incoming(), &self.own().join("arrived"))?;
        fs::sync_dir(&self.own())?;
        self.finish_install()
    }

    /// Completes the installation of a snapshot, if one is in progress. The snapshot's directory is renamed at each
    /// step, so this function can resume after a crash.
    pub(super) fn finish_install(&self) -> Result<()> {
        let [arrived, placing, outdated] = ["arrived", "placing", "outdated"].map(|name| self.own().join(name));
        if fs::exists(&arrived)? {
            fs::remove_dir_all(&self.former_journal())?;
            // A joined store that merely lags holds nothing that the cluster lacks, so it can be deleted. Any other
            // store with a log might, so it is kept in `saved`.
            let old = if self.is_joined()? || !self.has_log()? { outdated.clone() } else { self.unused_saved()? };
            move_store(&self.store, &old)?;
            fs::rename(&arrived, &placing)?;
            fs::sync_dir(&self.own())?;
        }
        if fs::exists(&placing)? {
            move_store(&placing, &self.store)?;
            self.set_joined(true)?;
            fs::remove_dir_all(&placing)?;
            fs::sync_dir(&self.own())?;
        }
        Ok(fs::remove_dir_all(&outdated)?)
    }

    fn unused_saved(&self) -> Result<PathBuf> {
        let saved = self.store.join(OWN).join("saved");
        let number = |entry: &fs::DirEntry| entry.name()?.strip_prefix("replaced-")?.parse::<u32>().ok();
        let last = fs::list(&saved)?.iter().filter_map(number).max().unwrap_or(0);
        Ok(saved.join(format!("replaced-{}", u64::from(last) + 1)))
    }
}

fn move_store(from: &Path, to: &Path) -> Result<()> {
    let mut unsynced = Unsynced::default();
    unsynced.create_dir_all(&to.join(OWN))?;
    unsynced.sync()?;
    for (inner, staying) in [(OWN, KEPT_FOLDERS), ("", [OWN, "lost+found"])] {
        let (from, to) = (from.join(inner), to.join(inner));
        for entry in fs::list(&from)?.iter().filter(|entry| !entry.name().is_some_and(|name| staying.contains(&name))) {
            let place = to.join(entry.path.file_name().unwrap_or_default());
            tree::remove(&place)?;
            fs::rename(&entry.path, &place)?;
        }
        [from, to].into_iter().for_each(|dir| unsynced.add_dir(dir));
    }
    Ok(unsynced.sync()?)
}

/// Converts the store of a stopped node into an ordinary store, which accepts local writes and can found another
/// cluster. Returns false if the store did not belong to a node.
///
/// The store keeps what the node had applied, which may lack the cluster's newest writes. The cluster is not informed,
/// so also [remove](crate::Admin::remove) the node.
///
/// # Errors
/// Fails if the node is running or the disk fails.
pub fn detach(store: impl AsRef<Path>) -> Result<bool> {
    let directory = Directory { store: store.as_ref().to_owned() };
    if !fs::is_dir(&directory.own())? {
        return Ok(false);
    }
    let _lock = directory.lock()?;
    directory.finish_install()?;
    fs::remove_dir_all(&directory.former_journal())?;
    directory.set_joined(false)?;
    fs::remove_dir_all(&directory.own())?;
    fs::sync_dir(&directory.store.join(OWN))?;
    Ok(true)
}
