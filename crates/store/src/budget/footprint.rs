//! Computes how much of a disk budget a store's files take, and how much more a write needs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use consumequeue::ENTRY_LEN;
use segment::SegmentDir;
use segment::fs::{self, DirEntry};
use smallvec::SmallVec;

use crate::Result;
use crate::dir::state_file::Sizes;
use crate::dir::{Paths, SAVED_REPAIR_PREFIX, sync_dirs};
use crate::jobs::is_essential_queue;
use crate::write::appending::{Appending, NewUnit};

const BLOCK_BYTES: u64 = 4096;
/// An allowance for a store's small files, and for the file system's metadata blocks for the large files.
const SPARE_BYTES: u64 = 128 << 10;
/// The factor by which the size of the metadata files (such as those of queue ends and group positions) is multiplied
/// when it is charged to the disk budget. Such a file needs extra space because its new version is written beside the
/// old one, and may be larger or have a journal.
const METADATA_COPIES: u64 = 3;
/// The deepest directory level below the store that is measured. The limit ends a walk through a cycle of symlinks.
const MAX_DEPTH: u32 = 8;
/// The number of new queues for which disk space is reserved, so that a consumer can still append the results of its
/// work to new queues when the store is otherwise full. See [`Footprint::kept_for_transactions`].
const KEPT_QUEUES: u64 = 4;

/// The maximum disk space, in bytes, that one more file of each kind takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub(crate) segment: u64,
    queue_file: u64,
    /// Includes the index file's filter, a separate file that lets a lookup skip an index file that lacks the key.
    index_file: u64,
    filter: u64,
}

impl Footprint {
    /// The space that a queue takes apart from its queue files: two directories, and its rows in the metadata files.
    pub(crate) const QUEUE: u64 = 3 * BLOCK_BYTES;

    /// Returns the footprint for these file sizes. If a size limit makes the log move on to a new segment before the
    /// last one is full, `sizes.segment_bytes` must be the number of bytes that a segment then holds, and not its file
    /// length.
    #[inline]
    pub(crate) fn of(sizes: Sizes) -> Self {
        let filter = in_blocks(sizes.index.filter_bytes());
        Self {
            segment: in_blocks(sizes.segment_bytes),
            queue_file: in_blocks(u64::from(sizes.queue_file_entries) * ENTRY_LEN as u64),
            index_file: in_blocks(sizes.index.file_bytes()) + filter,
            filter,
        }
    }

    /// Returns the space that is kept free for files that are created ahead of their use or in the background.
    fn reserve(self) -> u64 {
        self.segment + self.index_file + 2 * self.queue_file + SPARE_BYTES
    }

    /// Returns the smallest budget in which a store can keep running indefinitely. It allows for two files of each
    /// kind, because a new file is created before the old one is removed, and for one more segment that is reserved for
    /// transactions that advance a consumer group's position.
    pub(crate) fn least_budget(self) -> u64 {
        self.reserve() + 2 * (self.segment + self.index_file + self.queue_file) + self.segment + SPARE_BYTES
    }

    /// Returns the number of bytes of `budget` that are reserved for consumers' transactions, which append the results
    /// of processing some messages and advance the consumer's group past those messages. Other appends must leave these
    /// bytes free, so that consumers can still advance when the store is full.
    ///
    /// The reserve is one segment. As far as the budget has room to spare, it also covers one index file and
    /// `KEPT_QUEUES` new queues, because a consumer's first transaction may need all of these at once.
    fn kept_for_transactions(self, budget: u64) -> u64 {
        let others = self.index_file + KEPT_QUEUES * (Self::QUEUE + self.queue_file);
        self.segment + others.min(budget.saturating_sub(self.least_budget()) / 4)
    }

    /// Returns the number of bytes of `budget` that a work queue's routine records must leave free. Those records can
    /// wait in memory, and would otherwise take the room for the copies that move its last jobs out of an old segment.
    /// As far as the budget allows, this covers every file that one such copy can need.
    pub(crate) fn kept_for_copies(self, budget: u64) -> u64 {
        let spare = budget.saturating_sub(self.least_budget()) / 2 + self.segment;
        let wanted = self.segment + self.index_file + Self::QUEUE + 2 * self.queue_file;
        wanted.min(spare.saturating_sub(self.kept_for_transactions(budget)))
    }

    /// Returns the number of bytes of `budget` that plain appends must leave free.
    pub(crate) fn kept_from_appends(self, budget: u64, has_work_queue: bool) -> u64 {
        self.kept_for_transactions(budget) + if has_work_queue { self.kept_for_copies(budget) } else { 0 }
    }

    /// Returns the maximum number of queues that the budget allows. A queue never removes its last file, so all queues
    /// together may take only half of what the budget has beyond the [minimum](Self::least_budget).
    pub(crate) fn most_queues(self, budget: u64) -> u64 {
        budget.saturating_sub(self.least_budget()) / 2 / (Self::QUEUE + 2 * self.queue_file)
    }

    /// Returns the number of bytes that the store's directory is charged against the disk budget, apart from the log's
    /// segments. This is the most that the directory can occupy as long as no append needs a new file, so it includes
    /// the space that existing files can still grow into.
    pub(crate) fn measure(self, paths: &Paths) -> Result<u64> {
        let log_dirs = paths.all_log_dirs();
        let is_segment = |path: &Path| {
            SegmentDir::base_of(path).is_some() && log_dirs.iter().any(|dir| Some(&**dir) == path.parent())
        };
        // Count a file's length and not its allocated blocks, because later writes can fill its holes.
        let at_full_length = |file: &DirEntry| if is_segment(&file.path) { 0 } else { file.len };
        let mut bytes = self.reserve() + self.filter * fs::list(&paths.index())?.len() as u64;
        bytes += size_of_tree(&paths.root, &[&paths.own(), &paths.config()], &at_full_length, MAX_DEPTH)?;
        bytes += Self::saved_bytes(paths)? + size_of_tree(&paths.repair(), &[], &|file| file.allocated, MAX_DEPTH)?;
        let not_records: [&Path; 4] = [&paths.staging(), &paths.filters(), &paths.saved(), &paths.repair()];
        let records = size_of_tree(&paths.own(), &not_records, &at_full_length, MAX_DEPTH)?
            + size_of_tree(&paths.config(), &[], &at_full_length, MAX_DEPTH)?;
        Ok(bytes + METADATA_COPIES * records)
    }

    /// Returns the disk space of the `saved` directory, which holds copies of the data that recovery and repairs have
    /// cut off or replaced. These bytes are included in the result of [`measure`](Self::measure).
    pub(crate) fn saved_bytes(paths: &Paths) -> Result<u64> {
        size_of_tree(&paths.saved(), &[], &|file| file.allocated, MAX_DEPTH)
    }

    /// Returns how much the [measure](Self::measure) decreases if these queue files and index files are removed.
    pub(crate) fn freed_by(self, paths: &Paths, files: &[PathBuf]) -> Result<u64> {
        let index = paths.index();
        let freed = |path: &PathBuf| {
            let filter = if path.starts_with(&index) { self.filter } else { 0 };
            Ok(fs::metadata(path)?.map_or(0, |file| in_blocks(file.len()) + filter))
        };
        files.iter().map(freed).sum()
    }
}

/// Returns the size of `dir` and everything up to `depth` levels below it, except the paths in `left_out`. `size_of`
/// gives the size of each file, which is then rounded up to whole blocks.
fn size_of_tree(dir: &Path, left_out: &[&Path], size_of: &dyn Fn(&DirEntry) -> u64, depth: u32) -> Result<u64> {
    let mut bytes = fs::metadata(dir)?.map_or(0, |dir| in_blocks(dir.len()));
    for entry in fs::list(dir)?.iter().filter(|entry| !left_out.contains(&&*entry.path)) {
        let is_entered = entry.is_dir && depth > 0 && !entry.path.ends_with("lost+found");
        bytes += if is_entered {
            size_of_tree(&entry.path, left_out, size_of, depth - 1)?
        } else {
            in_blocks(size_of(entry))
        };
    }
    Ok(bytes)
}

/// Returns false for a queue that is exempt from the limit on queues, because jobs that are already stored could
/// otherwise never end.
pub(super) fn counts_as_queue(topic: &str, queue_id: u32) -> bool {
    !is_essential_queue(topic, queue_id)
}

pub(crate) fn in_blocks(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

/// An amount of the disk budget, either free or needed by a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub(crate) bytes: u64,
    /// A number of new queues. The budget limits the number of queues separately from the bytes.
    pub(crate) queues: u64,
}

/// The share of the disk budget that a write needs, and the consumer groups for which the write is made.
#[derive(Clone, Debug, Default)]
pub(crate) struct Need {
    pub(crate) room: Room,
    /// The consumer groups whose positions the write advances, or on whose behalf it is made. The set is filled only
    /// under the policy `WhenFull::Refuse`. That policy deletes only messages that have been read, so disk space is
    /// then freed only when a group advances.
    pub(crate) groups: BTreeSet<String>,
}

impl Room {
    /// Returns the room that appending these units takes. A new file is charged immediately with all the space that it
    /// can grow to.
    #[inline(always)]
    pub(super) fn needed_for(units: &[NewUnit<'_>], appending: &Appending, sizes: Sizes) -> Self {
        let (dispatcher, appender) = (appending.dispatcher(), appending.appender());
        let footprint = Footprint::of(sizes);
        let index_files = dispatcher.index().files_needed(NewUnit::total_keys(units)) as u64;
        let mut room = Self { bytes: index_files * footprint.index_file, queues: 0 };
        let size = NewUnit::total_size(units);
        if size > 0 && appender.needs_segment(size) {
            let space = appender.space_for_segment(size);
            // If this append alone takes more than a segment may hold (`fill_bytes`), a new segment is started after
            // it, so charge for that too. Otherwise the overfull segment would stay the last one, and could never be
            // dropped.
            let following = if space > appender.fill_bytes() { appender.fill_bytes() } else { 0 };
            room.bytes += in_blocks(space) + in_blocks(following);
        }
        let file_entries = u64::from(sizes.queue_file_entries);
        let mut add_entries = |(topic, id): (&str, u32), count: usize| {
            let end = dispatcher.queue_end(topic, id).get();
            let beyond_last_file = (count as u64).saturating_sub(end.next_multiple_of(file_entries) - end);
            if beyond_last_file > 0 {
                room.queues += u64::from(end == 0 && counts_as_queue(topic, id));
                room.bytes += u64::from(end == 0) * Footprint::QUEUE;
                room.bytes += beyond_last_file.div_ceil(file_entries) * footprint.queue_file;
            }
        };
        let queued = units.iter().map(NewUnit::route).filter(|route| route.is_queued());
        let queued = queued.map(|route| (route.topic(), route.queue_id()));
        if units.len() == 1 {
            queued.for_each(|queue| add_entries(queue, 1));
        } else {
            let mut queues: SmallVec<[_; 8]> = queued.collect();
            queues.sort_unstable();
            queues.chunk_by(PartialEq::eq).for_each(|entries| add_entries(entries[0], entries.len()));
        }
        room
    }

    /// Returns the room that is left after subtracting `needed`, or `None` if `needed` does not fit.
    pub(crate) fn less(self, needed: Self) -> Option<Self> {
        Some(Self { bytes: self.bytes.checked_sub(needed.bytes)?, queues: self.queues.checked_sub(needed.queues)? })
    }
}

/// Returns the directories of the queues and index that repairs have replaced and saved. They hold no messages, so a
/// disk budget may remove them.
pub(crate) fn saved_derived_dirs(paths: &Paths) -> Result<Vec<PathBuf>> {
    let mut dirs = Vec::new();
    for repair in fs::list(&paths.saved())? {
        if repair.is_dir && repair.name().is_some_and(|name| name.starts_with(SAVED_REPAIR_PREFIX)) {
            let saved = Paths::new(&repair.path);
            for dir in [saved.queues(), saved.index()] {
                dirs.extend(fs::is_dir(&dir)?.then_some(dir));
            }
        }
    }
    Ok(dirs)
}

/// Durably removes the [old queue and index directories](saved_derived_dirs) that repairs have kept as a backup.
pub(crate) fn discard_saved_derived_dirs(paths: &Paths) -> Result<()> {
    let dirs = saved_derived_dirs(paths)?;
    dirs.iter().try_for_each(|dir| fs::remove_dir_all(dir))?;
    sync_dirs(dirs.iter().filter_map(|dir| dir.parent().map(Path::to_owned)))
}
