//! Gets the next file ready on another thread, so that the writer does not stall when one fills up.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

use segment::{DataFile, Words, fs};

use crate::{Geometry, Result};

const PAGE_WORDS: usize = 1024;

#[derive(Debug)]
pub(crate) struct NextFile {
    staging: PathBuf,
    ready: Mutex<Ready>,
}

#[derive(Debug, Default)]
struct Ready {
    /// The staged file, and the memory for its slots.
    staged: Option<(DataFile, Words)>,
    /// The name of the last file to be taken.
    taken: u64,
}

impl NextFile {
    pub(crate) fn new(staging: PathBuf) -> Self {
        Self { staging, ready: Mutex::default() }
    }

    pub(crate) fn staging(&self) -> &Path {
        &self.staging
    }

    /// Stages the file that follows `name` unless there is one, with its slots and its first `entries` in memory.
    pub(crate) fn prefault(&self, name: u64, geometry: Geometry, entries: u32) -> Result<()> {
        let mut ready = self.ready();
        if ready.staged.is_none() && ready.taken <= name {
            let (file, slots) = ready.staged.insert(self.stage(geometry)?);
            slots.as_slice().iter().step_by(PAGE_WORDS).for_each(|slot| slot.store(0, Ordering::Relaxed));
            Words::map(file)?.prefault(0..geometry.entry_word(entries))?;
        }
        Ok(())
    }

    /// The file that is ready, or else a new one. It is still to be renamed to `name`.
    pub(crate) fn take(&self, name: u64, geometry: Geometry) -> Result<(DataFile, Words)> {
        let mut ready = self.ready();
        ready.taken = name;
        ready.staged.take().map_or_else(|| self.stage(geometry), Ok)
    }

    /// A failure is ignored, since a leftover staged file is harmless.
    pub(crate) fn discard(&self) {
        self.ready().staged.take().inspect(|(file, _)| drop(fs::remove_file(file.path())));
    }

    fn stage(&self, geometry: Geometry) -> Result<(DataFile, Words)> {
        let slots = Words::zeroed(geometry.slots() as usize)?;
        Ok((DataFile::stage(&self.staging, geometry.file_bytes())?, slots))
    }

    fn ready(&self) -> MutexGuard<'_, Ready> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
