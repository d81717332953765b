//! What appends may still add to the directory, under a disk budget. A file counts in full from its first byte on.

use foldhash::HashMap;
use unit_codec::FILLER_LEN;

use super::batch::Batch;
use crate::PhysicalOffset;
use crate::derive::dispatch::Dispatcher;
use crate::disk::footprint::Footprint;
use crate::disk::state_file::Sizes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub(crate) bytes: u64,
    /// How many more queues there may be.
    pub(crate) queues: u64,
}

impl Room {
    /// What appending `batch` would take.
    pub(crate) fn needed_for(
        batch: &Batch<'_>,
        dispatcher: &Dispatcher,
        log_end: PhysicalOffset,
        sizes: Sizes,
    ) -> Self {
        let footprint = Footprint::of(sizes);
        let used = log_end.get() % sizes.segment_bytes;
        let rolls = batch.size > 0 && (used == 0 || used + (batch.size + FILLER_LEN) as u64 > sizes.segment_bytes);
        let index_files = dispatcher.index().files_needed(batch.hashes.len()) as u64;
        let mut room =
            Self { bytes: u64::from(rolls) * footprint.segment + index_files * footprint.index_file, queues: 0 };

        let mut entries = HashMap::<_, u64>::default();
        for unit in batch.units.iter().filter(|unit| unit.route.is_queued()) {
            *entries.entry((unit.route.topic(), unit.route.queue_id())).or_default() += 1;
        }
        let files_for = |entries: u64| entries.div_ceil(sizes.queue_file_entries.into());
        for ((topic, id), count) in entries {
            let end = dispatcher.catalog().queue(topic, id).map_or(0, |queue| queue.max_offset().get());
            room.queues += u64::from(end == 0);
            room.bytes += (files_for(end + count) - files_for(end)) * footprint.queue_file;
        }
        room.bytes += room.queues * Footprint::QUEUE;
        room
    }

    /// `None` if `needed` does not fit.
    pub(crate) fn less(self, needed: Self) -> Option<Self> {
        Some(Self { bytes: self.bytes.checked_sub(needed.bytes)?, queues: self.queues.checked_sub(needed.queues)? })
    }
}
