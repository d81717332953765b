//! Picks a new store's file sizes to fit its limit on size, and says when a store's files cannot.

use consumequeue::ENTRY_LEN;
use indexfile::Geometry;
use segment::SegmentDir;

use super::footprint::Footprint;
use super::paths::Paths;
use super::state_file::Sizes;
use crate::{Error, ErrorKind, Options, Result};

const MIN_BUDGET: u64 = 1 << 20;
/// From these limits on, the default sizes do. A broker needs those unless it is told others.
const DEFAULTS_FIT_BUDGET: u64 = 8 << 30;
const DEFAULTS_FIT_KEEP_BYTES: u64 = 2 << 30;
/// How many files of each kind would fill the limit.
const SEGMENTS: u64 = 32;
const FEWEST_SEGMENTS_IN_A_BUDGET: u64 = 16;
const INDEX_FILES: u64 = 32;
const QUEUE_FILES: u64 = 4096;
/// A message takes at most this much beside its body.
const HEADER_ROOM: u64 = 64 << 10;
/// Its entry, and a quarter of a slot.
const INDEX_BYTES_PER_KEY: u64 = 21;
const MIN_INDEX_ENTRIES: u64 = 1500;
/// One block of the disk.
const MIN_QUEUE_FILE_ENTRIES: u64 = 200;

/// `options`, with smaller files in place of the default ones if the store is new and its limit calls for that.
pub(crate) fn fitted(paths: &Paths, options: &Options) -> Result<Options> {
    let mut options = options.clone();
    let budget = options.budget.map(|budget| budget.bytes);
    if let Some(bytes) = budget.filter(|&bytes| bytes < MIN_BUDGET) {
        let cause = format!("a disk budget needs at least {MIN_BUDGET} bytes, not {bytes}");
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    let small_keep = options.retention.keep_bytes.filter(|&bytes| bytes < DEFAULTS_FIT_KEEP_BYTES);
    let limit = budget.filter(|&bytes| bytes < DEFAULTS_FIT_BUDGET).into_iter().chain(small_keep).min();
    if (budget.is_none() && limit.is_none()) || !SegmentDir::new(paths.log(), "").list()?.files.is_empty() {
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

fn shrink(options: &mut Options, limit: u64, budget: Option<u64>) {
    if !options.chosen.segment {
        let for_largest_message = options.max_body_bytes.min(commitlog::MAX_UNIT_BYTES) as u64 + HEADER_ROOM;
        let most = budget.map_or(u64::MAX, |bytes| bytes / FEWEST_SEGMENTS_IN_A_BUDGET);
        options.segment_bytes = (limit / SEGMENTS).max(for_largest_message).min(most).next_multiple_of(HEADER_ROOM);
    }
    if !options.chosen.index_file {
        options.index_entries = (limit / INDEX_FILES / INDEX_BYTES_PER_KEY).max(MIN_INDEX_ENTRIES) as u32;
        options.index_slots = options.index_entries / 4;
    }
    if !options.chosen.queue_file {
        options.queue_file_entries = (limit / QUEUE_FILES / ENTRY_LEN as u64).max(MIN_QUEUE_FILE_ENTRIES) as u32;
    }
}

/// The limits that a store with these sizes cannot keep to.
pub(crate) fn warnings(paths: &Paths, sizes: Sizes, options: &Options) -> Vec<String> {
    let segment_bytes = sizes.segment_bytes;
    let unmet_keep = options.retention.keep_bytes.filter(|&bytes| bytes < segment_bytes).map(|bytes| {
        format!("retention cannot keep the log to {bytes} bytes, since it drops whole segments of {segment_bytes}")
    });
    let unmet = unmet_keep.into_iter().chain(unmet_budget(sizes, options));
    unmet.map(|cause| format!("{}: {cause}", paths.root.display())).collect()
}

fn unmet_budget(sizes: Sizes, options: &Options) -> Option<String> {
    let least = Footprint::of(sizes).least_budget();
    let bytes = options.budget?.bytes;
    (bytes < least).then(|| {
        format!("files of these sizes need a disk budget of {least} bytes, so one of {bytes} makes appends fail")
    })
}
