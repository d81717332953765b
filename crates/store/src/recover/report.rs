//! What recovery tells the user.

use std::ops::Range;
use std::path::PathBuf;

use serde::Serialize;

use crate::PhysicalOffset;

/// What opening a store found and did. A read-only store did it in memory, and cut nothing.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Recovery {
    /// Whether the last writer ended without closing the store.
    pub crashed: bool,
    /// From where the log was read, to add what queues and index lacked.
    pub replayed_from: PhysicalOffset,
    /// How many units that was.
    pub replayed_units: u64,
    /// The stretches in that part of the log that hold no intact unit, though one follows. They are left as they are.
    pub damaged: Vec<Range<PhysicalOffset>>,
    /// How many intact units were dropped, since the crash had torn their transaction or batch. Their bytes are in
    /// [`saved`](Self::saved), or stay in the log as a part of [`damaged`](Self::damaged).
    pub undone_units: u64,
    /// Whether the log ends before the point that the store's other files say it once reached.
    pub has_lost_end: bool,
    /// How many bytes were cleared after the last intact unit.
    pub cut_bytes: u64,
    /// The files that now hold those bytes.
    #[serde(serialize_with = "crate::disk::paths::serialize_all_lossily")]
    pub saved: Vec<PathBuf>,
    /// What a person should know, such as files that were ignored.
    pub warnings: Vec<String>,
}

impl Recovery {
    pub(crate) fn log(&self) {
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let Self { crashed, replayed_units, undone_units, cut_bytes, ref damaged, .. } = *self;
        if crashed || replayed_units > 0 {
            let damaged = damaged.len();
            tracing::info!(crashed, replayed_units, undone_units, cut_bytes, damaged, "recovered the store");
        }
    }
}
