//! Copies a store while its writer keeps running.
//!
//! Only the log and the checkpoint's state files are captured at one consistent moment. The queues and the index are
//! copied afterwards, so the copy looks like a store that has crashed, and recovering it makes them match the log. That
//! recovery also derives any files that retention or the deletion of a topic removed before they were copied.

pub(crate) mod new_store;

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use commitlog::{CommitLog, Cursor};
use segment::fs::{self, Unsynced};
use segment::{Bytes, DataFile, tree};

use self::new_store::{NewStore, Origin, Readers};
use crate::dir::{Paths, queue_table};
use crate::upkeep::UpkeepLock;
use crate::upkeep::checkpoint::WritableParts;
use crate::{Error, ErrorKind, Options, PhysicalOffset, Result};

const BLOCK_BYTES: u64 = 1 << 20;

/// A range of one segment that has yet to be copied. This value keeps the segment mapped, so the range stays readable
/// even if retention removes the file.
struct HeldSegment {
    range: Range<PhysicalOffset>,
    cursor: Cursor,
    /// Keeps the segment mapped. The cursor alone would release the mapping.
    _mapping: Bytes,
}

/// Creates a snapshot of the store in `dir`, which must be new or empty. `recover` is called with the path of the copy,
/// and must open and close it so that it is recovered before it is moved into place.
pub(crate) fn take(
    parts: &WritableParts,
    upkeep: &UpkeepLock,
    has_budget: bool,
    dir: &Path,
    recover: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let WritableParts { paths: from, view, .. } = parts;
    from.check_is_outside(dir)?;
    let new = NewStore::begin(dir, Origin::Snapshot, Readers::of(from)?)?;
    let to = &new.paths;
    let mut unsynced = Unsynced::default();

    let mut locked = upkeep.lock()?;
    locked.apply_pending_cleanup()?;
    let checkpointed = view.log.end();
    locked.checkpoint()?;
    let (positions, end) = parts.positions.snapshot_with_log_end();
    for path in
        queue_table::files(from)?.into_iter().chain([from.state(), from.clock(), from.checkpoint(), from.config()])
    {
        copy(&path, from, to, &mut unsynced)?;
    }
    let held = link_or_hold(&view.log, checkpointed, end, from, to, &mut unsynced)?;
    // The segments in `held` stay mapped until they are copied, so pruning them meanwhile would free no disk space, and
    // an append that needs room in the disk budget would be refused. If there is a budget, keep holding the lock that
    // pruning needs until the segments are copied, so that such an append waits for the lock instead.
    let locked = Some(locked).filter(|_| has_budget);

    for segment in held {
        segment.copy(&view.log, to, &mut unsynced)?;
    }
    drop(locked);
    let done = [from.log(), from.own(), from.config(), from.checkpoint(), from.lock()];
    let rest = fs::list(&from.root)?.into_iter().map(|entry| entry.path).chain([from.filters()]);
    let other_logs = from.other_log_dirs();
    for path in rest.filter(|path| !done.contains(path) && !other_logs.contains(path) && !path.ends_with("lost+found"))
    {
        copy(&path, from, to, &mut unsynced)?;
    }
    if let Some(positions) = positions.filter(|file| !file.table.is_empty() || to.positions().exists()) {
        unsynced.create_dir_all(&to.config())?;
        fs::replace(&to.positions(), &to.staging(), positions.to_text().as_bytes())?;
    }
    unsynced.sync()?;
    recover(&to.root)?;
    new.finish()
}

/// Returns the options with which a new snapshot is opened once, to run recovery on it. They keep the settings of
/// `options` that affect how queue and index entries are rebuilt from the log, but not settings such as retention and
/// the disk budget, which drop or limit data.
pub(crate) fn recovery_options(options: &Options) -> Options {
    let Options { delay_levels, is_index_enabled, clock, .. } = options.clone();
    Options { delay_levels, is_index_enabled, clock, is_new_snapshot: true, ..Options::new() }
        .create(false)
        .background_threads(false)
}

/// Hard-links into the copy the segments that can no longer change, and returns the other segments up to `end`, which
/// the caller must copy.
fn link_or_hold(
    log: &CommitLog,
    checkpointed: PhysicalOffset,
    end: PhysicalOffset,
    from: &Paths,
    to: &Paths,
    unsynced: &mut Unsynced,
) -> Result<Vec<HeldSegment>> {
    let device = |path: &Path| fs::metadata(path).map(|found| found.map(|found| found.dev()));
    let own_device = device(&from.own())?;
    let mut held = Vec::new();
    unsynced.add_dir(to.log());
    for segment in log.segments().into_iter().filter(|segment| segment.start < end || segment.start == log.start()) {
        let path = log.path_of(segment.start);
        // A hard-linked segment shares its bytes with the snapshot, so it must never change. A repair normally renames
        // a patched copy over a segment, which leaves the linked bytes alone. But it overwrites the segment in place if
        // that is on a different disk from the store's `mqsilo` directory, so such segments are not linked.
        let is_sealed = segment.end < checkpointed && !path.is_symlink() && device(&path)? == own_device;
        // If linking fails, fall back to copying. Some file systems have no hard links, and others limit their number.
        if !(is_sealed && tree::try_link(&path, &segment_path(log, segment.start, to)).unwrap_or(false)) {
            let mut cursor = log.cursor();
            let _mapping = cursor.bytes(segment.start, 1)?;
            // Under a size limit, a segment may be only partly filled, and the rest of its file is a hole. Copy only up
            // to the last nonzero byte, so that the rest takes no disk space in the copy either.
            let sealed = if segment.end <= end { DataFile::open(&path)? } else { None };
            let used = sealed.map(|file| file.nonzero_end(0)).transpose()?;
            let used_end = used.map_or(end, |used| PhysicalOffset::new(segment.start.get() + used));
            held.push(HeldSegment { range: segment.start..used_end.min(segment.end), cursor, _mapping });
        }
    }
    // An empty log has no segment to copy. Create an empty one, because only a segment's file name records the offset
    // at which the log starts.
    if log.segments().is_empty() && end.get() > 0 {
        let file = DataFile::create(&segment_path(log, end, to))?;
        unsynced.add_file(file.path().to_owned());
        file.set_len(log.segment_bytes())?;
    }
    Ok(held)
}

fn segment_path(log: &CommitLog, start: PhysicalOffset, to: &Paths) -> PathBuf {
    to.log().join(log.path_of(start).file_name().unwrap_or_default())
}

impl HeldSegment {
    fn copy(mut self, log: &CommitLog, to: &Paths, unsynced: &mut Unsynced) -> Result<()> {
        let Range { start, end } = self.range;
        let file = DataFile::create(&segment_path(log, start, to))?;
        unsynced.add_file(file.path().to_owned());
        file.set_len(log.segment_bytes())?;
        for at in (start.get()..end.get()).step_by(BLOCK_BYTES as usize) {
            let bytes = self.cursor.bytes(at.into(), BLOCK_BYTES.min(end.get() - at) as usize)?;
            file.write_at(&bytes, at - start.get())?;
        }
        Ok(())
    }
}

/// Copies a file or a directory to the same relative path in the new store, following symlinks. Files that no longer
/// exist are skipped.
fn copy(path: &Path, from: &Paths, to: &Paths, unsynced: &mut Unsynced) -> Result<()> {
    let inner = path
        .strip_prefix(&from.root)
        .map_err(|cause| Error::in_file(ErrorKind::InvalidInput, path, &cause).with_source(cause))?;
    Ok(tree::copy_unsynced(path, &to.root.join(inner), tree::CopyMode::FilesOnly, unsynced)?)
}
