//! Chooses file sizes that fit a disk budget or a retention limit, and gives an existing store smaller files.
//!
//! An existing store cannot change its segment size, so segments that are too large are sealed early: the log moves on
//! to the next segment before the file is full, and the rest of the file takes no disk space. Queue and index files are
//! replaced while the store is closed. The index is removed, and the next recovery derives it from the log. The queues
//! are copied instead, because the log alone does not always determine each message's queue offset.

use std::path::{Path, PathBuf};

use consumequeue::{ENTRY_LEN, Queue};
use indexfile::Geometry;
use segment::fs::{self, Unsynced};
use segment::tree;

use super::footprint::Footprint;
use crate::catalog::Catalog;
use crate::dir::inventory::{queue_options, read_current_state};
use crate::dir::state_file::{Sizes, State};
use crate::dir::{Paths, segment_files, sync_dirs};
use crate::error::unless_disk_full;
use crate::{Error, ErrorKind, Options, PhysicalOffset, QueueOffset, Result};

const MIN_BUDGET: u64 = 1 << 20;
/// A new store gets the default file sizes unless its disk budget is below `DEFAULTS_FIT_BUDGET`, or its retention
/// limit `keep_bytes` is below `DEFAULTS_FIT_KEEP_BYTES`. The defaults are preferred because a RocketMQ broker must be
/// configured to open a store with any other sizes.
const DEFAULTS_FIT_BUDGET: u64 = 8 << 30;
const DEFAULTS_FIT_KEEP_BYTES: u64 = 2 << 30;
/// With a small disk budget or retention limit, each kind of file gets a fraction of that limit: a segment
/// 1/`SEGMENTS`, an index file 1/`INDEX_FILES`, and a queue file 1/`QUEUE_FILES`. A segment is made larger if the
/// largest allowed message needs that, but only up to about 1/`FEWEST_SEGMENTS_IN_A_BUDGET` of a disk budget.
const SEGMENTS: u64 = 32;
const FEWEST_SEGMENTS_IN_A_BUDGET: u64 = 16;
const INDEX_FILES: u64 = 32;
const QUEUE_FILES: u64 = 512;
/// Under a disk budget a queue file gets this smaller fraction. Each is charged at its full size, so larger files would
/// allow fewer queues. The price is that a fast writer creates, syncs and deletes more of them.
const QUEUE_FILES_IN_A_BUDGET: u64 = 4096;
/// The maximum space that a message takes in addition to its body.
const HEADER_ROOM: u64 = 64 << 10;
/// The index space for one key: a 20-byte entry and a quarter of a 4-byte slot.
const INDEX_BYTES_PER_KEY: u64 = 21;
const MIN_INDEX_ENTRIES: u64 = 1500;
/// A queue file with this many entries takes one disk block.
const MIN_QUEUE_FILE_ENTRIES: u64 = 200;
/// An existing store keeps its file sizes only if the budget then allows at least this many queues. This minimum does
/// not apply if the user has set a size explicitly.
const FEWEST_QUEUES: u64 = 16;
/// If the retention limit `keep_bytes` is less than two segments, the writer fills each segment only partly: with
/// `keep_bytes` divided by this number, but with at least `MIN_FILL_BYTES`.
const SEALED_SEGMENTS: u64 = 8;
const MIN_FILL_BYTES: u64 = 64 << 10;

/// The prefix of the directory name of a complete copy of the queues. The number of entries per file follows it.
const COMPLETE_PREFIX: &str = "queues-";
const COPIED_AT_ONCE: usize = 1 << 16;

/// Returns a copy of `options`. If the store is new and its budget or `keep_bytes` is small, the default file sizes are
/// replaced with smaller ones. Fails if the budget is below the minimum, or too small for a new store's files.
pub(crate) fn fitted(paths: &Paths, options: &Options) -> Result<Options> {
    let mut options = options.clone();
    let budget = options.budget.map(|budget| budget.bytes);
    if let Some(bytes) = budget.filter(|&bytes| bytes < MIN_BUDGET) {
        let cause = format!("a disk budget needs at least {MIN_BUDGET} bytes, not {bytes}");
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    let small_keep = options.retention.keep_bytes.filter(|&bytes| bytes < DEFAULTS_FIT_KEEP_BYTES);
    let limit = budget.filter(|&bytes| bytes < DEFAULTS_FIT_BUDGET).into_iter().chain(small_keep).min();
    if (budget.is_none() && limit.is_none()) || !segment_files(paths.log())?.is_empty() {
        return Ok(options);
    }
    if let Some(limit) = limit {
        shrink(&mut options, limit, budget);
    }
    let Options { segment_bytes, queue_file_entries, .. } = options;
    let index = Geometry::new(options.index_slots, options.index_entries);
    match index.and_then(|index| unmet_budget(Sizes { segment_bytes, queue_file_entries, index }, &options)) {
        Some(cause) => Err(Error::in_file(ErrorKind::InvalidInput, &paths.root, cause)),
        None => Ok(options),
    }
}

/// Replaces each file size that the user has not set explicitly with a fraction of `limit`, which is the disk budget or
/// the retention limit in bytes.
fn shrink(options: &mut Options, limit: u64, budget: Option<u64>) {
    if !options.chosen.segment {
        options.segment_bytes = segment_bytes_for(limit, budget, options);
    }
    if !options.chosen.index_file {
        (options.index_slots, options.index_entries) = index_slots_and_entries_for(limit);
    }
    if !options.chosen.queue_file {
        options.queue_file_entries = queue_file_entries_for(limit, budget);
    }
}

fn segment_bytes_for(limit: u64, budget: Option<u64>, options: &Options) -> u64 {
    let for_largest_message = options.max_body_bytes.min(commitlog::MAX_UNIT_BYTES) as u64 + HEADER_ROOM;
    let most = budget.map_or(u64::MAX, |bytes| bytes / FEWEST_SEGMENTS_IN_A_BUDGET);
    (limit / SEGMENTS).max(for_largest_message).min(most).next_multiple_of(HEADER_ROOM)
}

fn index_slots_and_entries_for(limit: u64) -> (u32, u32) {
    let most = Geometry::DEFAULT.entries().into();
    let entries = (limit / INDEX_FILES / INDEX_BYTES_PER_KEY).clamp(MIN_INDEX_ENTRIES, most) as u32;
    (entries / 4, entries)
}

fn queue_file_entries_for(limit: u64, budget: Option<u64>) -> u32 {
    let bytes = (limit / QUEUE_FILES).min(budget.map_or(u64::MAX, |bytes| bytes / QUEUE_FILES_IN_A_BUDGET));
    let most = consumequeue::Options::DEFAULT_FILE_ENTRIES.into();
    (bytes / ENTRY_LEN as u64).clamp(MIN_QUEUE_FILE_ENTRIES, most) as u32
}

/// Returns how many bytes the writer may put in a segment before it starts the next one. A small disk budget or
/// retention limit calls for small segments, but an existing store cannot change its segment size, because every
/// physical offset depends on it. Such a store fills each segment only partly instead.
pub(crate) fn fill_bytes_for(sizes: Sizes, catalog: &Catalog, options: &Options) -> u64 {
    fill_bytes(sizes, if options.budget.is_some() { used_queues(catalog) } else { 0 }, options)
}

fn used_queues(catalog: &Catalog) -> u64 {
    catalog.queues().iter().filter(|(.., queue)| queue.max_offset().get() > 0).count() as u64
}

fn fill_bytes(sizes: Sizes, queues: u64, options: &Options) -> u64 {
    let size = sizes.segment_bytes;
    let for_budget = options.budget.map(|budget| budget.bytes).filter(|&bytes| {
        let is_large = size > bytes / (DEFAULTS_FIT_BUDGET / commitlog::Options::DEFAULT_SEGMENT_BYTES);
        (is_large && !options.chosen.segment) || !allows_for(sizes, queues, bytes, options)
    });
    let for_budget = for_budget.map(|bytes| segment_bytes_for(bytes, Some(bytes), options));
    let for_retention = options.retention.keep_bytes.filter(|&bytes| bytes < 2 * size);
    let for_retention = for_retention.map(|bytes| (bytes / SEALED_SEGMENTS).max(MIN_FILL_BYTES));
    for_budget.into_iter().chain(for_retention).fold(size, u64::min)
}

/// Returns smaller queue and index file sizes if the store cannot stay within its budget with the current ones, and
/// `None` otherwise. Sizes change only when necessary, because a broker must be reconfigured for new sizes.
pub(crate) fn smaller_sizes(sizes: Sizes, catalog: &Catalog, options: &Options) -> Option<Sizes> {
    let budget = options.budget?.bytes;
    let queues = used_queues(catalog);
    let mut filled = Sizes { segment_bytes: fill_bytes(sizes, queues, options), ..sizes };
    let leaves_room_for_log = Footprint::of(filled).least_budget() <= budget / 2;
    if allows_for(sizes, queues, budget, options)
        || (leaves_room_for_log && allows_for(filled, queues, budget, options))
    {
        return None;
    }
    let (slots, entries) = index_slots_and_entries_for(budget);
    filled.index =
        Geometry::new(slots, entries).filter(|it| it.file_bytes() < sizes.index.file_bytes()).unwrap_or(sizes.index);
    filled.queue_file_entries = queue_file_entries_for(budget, Some(budget)).min(sizes.queue_file_entries);
    let least_entries = MIN_QUEUE_FILE_ENTRIES as u32;
    while filled.queue_file_entries > least_entries && Footprint::of(filled).most_queues(budget) < 2 * queues {
        filled.queue_file_entries = (filled.queue_file_entries / 2).max(least_entries);
    }
    Some(Sizes { segment_bytes: sizes.segment_bytes, ..filled }).filter(|&smaller| smaller != sizes)
}

/// Returns true if, with these file sizes, the disk budget of `budget` bytes has room for `queues` queues, and for at
/// least `FEWEST_QUEUES`. If the user has set a file size explicitly, that minimum is one queue instead.
fn allows_for(sizes: Sizes, queues: u64, budget: u64, options: &Options) -> bool {
    let is_chosen = options.chosen.segment || options.chosen.queue_file || options.chosen.index_file;
    Footprint::of(sizes).most_queues(budget) >= queues.max(if is_chosen { 1 } else { FEWEST_QUEUES })
}

/// Returns an error message if the budget is too small for files of these sizes.
fn unmet_budget(sizes: Sizes, options: &Options) -> Option<String> {
    let least = Footprint::of(sizes).least_budget();
    let bytes = options.budget?.bytes;
    (bytes < least).then(|| {
        format!("files of these sizes need a disk budget of {least} bytes, so one of {bytes} makes appends fail")
    })
}

/// Changes the store's queue and index files to `sizes`. The caller must hold the store's lock, and must have just
/// closed the store. After a failure or a crash, [`resume_resize`] must run before the store is recovered.
pub(crate) fn resize(paths: &Paths, sizes: Sizes) -> Result<()> {
    let Some(mut state) = read_current_state(paths)? else { return Ok(()) };
    // Remove the index first, because that frees disk space for the copy of the queues.
    if state.sizes.index != sizes.index {
        remove_index(paths, &mut state, sizes.index)?;
    }
    if state.sizes.queue_file_entries != sizes.queue_file_entries {
        let copy = copy_queues(paths, &state, sizes.queue_file_entries)?;
        install_queues(paths, state, &copy, sizes.queue_file_entries)?;
    }
    abandon_resize(paths)
}

/// Finishes an interrupted resize: installs the copy of the queues if it is complete, and removes it otherwise. If the
/// disk is too full to install the copy, recovery derives the missing queue entries from the log.
pub(crate) fn resume_resize(paths: &Paths) -> Result<()> {
    if !fs::exists(&paths.resizing())? {
        return Ok(());
    }
    // A killed process may have renamed the copy without syncing the directory. Make the rename durable before relying
    // on it.
    sync_dirs([paths.resizing()])?;
    for entry in fs::list(&paths.resizing())? {
        if let Some(entries) = entry.name().and_then(|name| name.strip_prefix(COMPLETE_PREFIX)?.parse().ok())
            && let Some(state) = read_current_state(paths)?
        {
            unless_disk_full(install_queues(paths, state, &entry.path, entries))?;
        }
    }
    abandon_resize(paths)
}

/// Durably removes any copy of the queues that a resize has left. Once the queues themselves change, the copy is stale
/// and must never be installed.
pub(crate) fn abandon_resize(paths: &Paths) -> Result<()> {
    if fs::exists(&paths.resizing())? {
        fs::remove_dir_all(&paths.resizing())?;
        sync_dirs([paths.own()])?;
    }
    Ok(())
}

/// Removes all index files, and records the new `geometry` with an empty index. The files must be removed first,
/// because recovery takes the geometry from any index file that remains.
fn remove_index(paths: &Paths, state: &mut State, geometry: Geometry) -> Result<()> {
    for file in state.index_files.drain(..) {
        fs::free_file(&paths.index().join(file.file_name()))?;
    }
    fs::remove_dir_all(&paths.filters())?;
    sync_dirs([paths.index()])?;
    state.sizes.index = geometry;
    state.index_end = state.log_start;
    state.write(paths)?;
    paths.notify_readers()
}

/// Durably copies all queues into files that hold `entries` entries each, and returns the directory of the copy.
fn copy_queues(paths: &Paths, state: &State, entries: u32) -> Result<PathBuf> {
    let partial = paths.resizing().join("partial");
    let mut unsynced = Unsynced::default();
    unsynced.create_dir_all(&partial)?;
    for (topic, queues) in &state.topics {
        for (&id, recorded) in queues {
            let from =
                queue_options(paths, state.sizes.queue_file_entries).open_at(paths.queue(topic, id), recorded.end)?;
            let to = queue_options(paths, entries).create(queue_dir(&partial, topic, id))?;
            copy_queue(&from, &to, state.log_start, entries)?;
            to.take_unsynced(&mut unsynced);
        }
    }
    unsynced.sync()?;
    let complete = paths.resizing().join(format!("{COMPLETE_PREFIX}{entries}"));
    fs::rename(&partial, &complete)?;
    sync_dirs([paths.resizing()])?;
    Ok(complete)
}

/// Copies the entries of `from` into `to`, whose files hold `entries` entries each. Files that would hold only expired
/// entries are skipped, except the last file, which records where the queue ends.
fn copy_queue(from: &Queue, to: &Queue, log_start: PhysicalOffset, entries: u32) -> Result<()> {
    let Some(last) = from.max_offset().get().checked_sub(1) else { return Ok(()) };
    // If the log has never been pruned, copy from offset 0. No entry has expired then, and a queue that lacks its first
    // file would be treated as damaged.
    let oldest = if log_start == PhysicalOffset::ZERO { 0 } else { from.min_offset(log_start)?.get().min(last) };
    to.restart_at(QueueOffset::new(oldest - oldest % u64::from(entries)).max(from.first_offset()));
    let mut batch = Vec::new();
    loop {
        from.read(to.max_offset(), COPIED_AT_ONCE, &mut batch)?;
        if batch.is_empty() {
            return Ok(());
        }
        to.push_all(batch.drain(..));
        to.write_out()?;
    }
}

/// Replaces the store's queues with the complete `copy`. After an interruption at any point, this can be run again. The
/// new file size is recorded while no queue files are in place, so no file ever contradicts the recorded size.
fn install_queues(paths: &Paths, mut state: State, copy: &Path, entries: u32) -> Result<()> {
    for (topic, queues) in &mut state.topics {
        for (&id, recorded) in queues {
            let queue = queue_options(paths, entries).open_at(queue_dir(copy, topic, id), recorded.end)?;
            if queue.max_offset() == recorded.end {
                recorded.first = queue.first_offset();
            }
        }
    }
    state.sizes.queue_file_entries = entries;

    let place = paths.queues();
    let [moved, installed] = ["moved", "installed"].map(|name| paths.resizing().join(name));
    fs::remove_dir_all(&moved)?;
    fs::remove_dir_all(&installed)?;
    // If the queue directory is a symlink or a mount point, it must stay in place, so empty and refill it.
    if fs::exists(&place)? && (place.is_symlink() || !tree::try_rename(&place, &moved)?) {
        paths.notify_readers()?;
        tree::empty(&place)?;
    }
    sync_dirs([place.clone(), paths.root.clone()])?;
    fs::remove_dir_all(&moved)?;
    state.write(paths)?;
    if fs::exists(&place)? {
        tree::copy(copy, &place)?;
    } else {
        // Use a rename so that all queues appear atomically. Rename a second copy and not `copy` itself, because a
        // power failure can lose a directory that is being renamed.
        tree::copy(copy, &moved)?;
        fs::rename(&moved, &place)?;
        sync_dirs([paths.root.clone()])?;
    }
    paths.notify_readers()?;
    // Rename the copy before any of its files are removed. Otherwise, after a crash, `resume_resize` would install a
    // partly removed copy as if it were complete.
    fs::rename(copy, &installed)?;
    sync_dirs([paths.resizing()])
}

fn queue_dir(queues: &Path, topic: &str, id: u32) -> PathBuf {
    queues.join(topic).join(id.to_string())
}
