//! Keeps some disk space back for the writes that free a full disk, in a store that has a work queue and no budget.
//!
//! Retention cannot drop a segment until the work queue has copied its unfinished jobs out of it, and the copies need
//! space. So the store holds a file of allocated blocks, and deletes it when such a write finds the disk full. All other
//! writes are then refused until the file can be created again.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use segment::{DataFile, fs};

use crate::Result;
use crate::change::{Urgency, Write};
use crate::sync::IgnorePoison;
use crate::upkeep::checkpoint::WritableParts;
use crate::write::appending::Appending;

/// The size of the reserve in segments, within the limits below. Every job in a segment can fail, copies are larger
/// than their jobs, and they can reach into a further segment.
const SEGMENTS: u64 = 3;
const MIN_BYTES: u64 = 256 << 10;
const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub(crate) struct DiskReserve {
    parts: Arc<WritableParts>,
    /// Once the log ends at this offset or later, the reserve must be [filled](Self::fill).
    due_at: AtomicU64,
    /// The file that holds the space. It is in the staging directory, which opening empties and no copy includes.
    file: Mutex<Option<PathBuf>>,
}

impl DiskReserve {
    pub(crate) fn new(parts: Arc<WritableParts>) -> Self {
        Self { parts, due_at: AtomicU64::new(0), file: Mutex::default() }
    }

    /// Returns true if the reserve must be [filled](Self::fill) before `write` may take any space.
    #[inline(always)]
    pub(crate) fn is_due(&self, write: &Write<'_>, appending: &Appending) -> bool {
        appending.appender().log().end().get() >= self.due_at.load(Ordering::Relaxed) && !may_spend(write)
    }

    /// Creates the file if the store needs a reserve. Fails if the disk has no room for it.
    #[cold]
    pub(crate) fn fill(&self) -> Result<()> {
        let WritableParts { paths, view, positions, writer, .. } = &*self.parts;
        // Keep other writes out, because an allocation that fails takes all free space for a moment.
        let appending = writer.lock()?;
        let mut file = self.file.lock().ignore_poison();
        let segment_bytes = view.log.segment_bytes();
        let second_segment = view.log.start().get().saturating_add(segment_bytes);
        let due_at = if file.is_some() || !positions.has_work_queue() {
            u64::MAX
        } else if view.log.end().get() <= second_segment {
            // The last segment is never dropped, so no write could free any space yet.
            second_segment.saturating_add(1)
        } else {
            let bytes = appending.appender().fill_bytes().saturating_mul(SEGMENTS).clamp(MIN_BYTES, MAX_BYTES);
            *file = Some(DataFile::stage_allocated(&paths.staging(), bytes)?.path().to_owned());
            u64::MAX
        };
        self.due_at.store(due_at, Ordering::Relaxed);
        Ok(())
    }

    /// Makes the next write check again whether the store needs a reserve.
    pub(crate) fn reconsider(&self) {
        let _file = self.file.lock();
        self.due_at.store(0, Ordering::Relaxed);
    }

    /// Gives the space to a write that has found the disk full. Returns false if the write may not have it, or there is
    /// none.
    #[cold]
    pub(crate) fn spend_on(&self, write: &Write<'_>) -> Result<bool> {
        if may_spend(write) { self.release() } else { Ok(false) }
    }

    /// Deletes the file. Returns false if there is none.
    pub(crate) fn release(&self) -> Result<bool> {
        let mut file = self.file.lock().ignore_poison();
        let Some(path) = file.as_ref() else { return Ok(false) };
        self.due_at.store(0, Ordering::Relaxed);
        fs::remove_file(path)?;
        *file = None;
        Ok(true)
    }
}

/// A cluster's node must store every write that the cluster has agreed on, so it keeps nothing back from those.
fn may_spend(write: &Write<'_>) -> bool {
    write.urgency() == Urgency::FreesRoom || write.replication.is_some()
}
