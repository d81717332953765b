//! A store's files as the kernel sees them: their blocks on disk and their pages in the cache.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{Advice, fadvise};

const STAT_BLOCK_BYTES: u64 = 512;

/// What the tree takes on disk, directories included.
pub fn disk_bytes(dir: &Path) -> Result<u64> {
    tree(dir)?.iter().map(|path| Ok(path.metadata()?.blocks() * STAT_BLOCK_BYTES)).sum()
}

/// Drops the tree's pages from the cache. They must be synced, and mapped by no process.
pub fn evict(dir: &Path) -> Result<()> {
    tree(dir)?.iter().try_for_each(|path| Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?))
}

/// Brings the tree's pages into the cache.
pub fn load(dir: &Path) -> Result<()> {
    for path in tree(dir)?.iter().filter(|path| path.is_file()) {
        std::io::copy(&mut File::open(path)?, &mut std::io::sink())?;
    }
    Ok(())
}

fn tree(root: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = vec![root.to_owned()];
    if root.is_dir() {
        for entry in fs::read_dir(root)? {
            paths.append(&mut tree(&entry?.path())?);
        }
    }
    Ok(paths)
}
