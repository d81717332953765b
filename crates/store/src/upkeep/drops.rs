//! Decides when a checkpoint records that segments have been dropped.

use std::time::{Duration, Instant};

/// Drops of segments that follow one another within this time may share a checkpoint.
const RAPID_DROPS_WITHIN: Duration = Duration::from_millis(250);

/// When a checkpoint must record that segments have been dropped. Recovery copes without that record, as it must after
/// a crash during the drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recording {
    AtOnce,
    /// Rapid drops may be left to the upkeep thread. A checkpoint for each would halve the rate of appends.
    ByNextTick,
}

/// Tracks the latest drop of segments, and whether a checkpoint has recorded it.
#[derive(Debug, Default)]
pub(super) struct Drops {
    /// True if the upkeep thread runs, so that recording a drop can be left to it.
    can_defer: bool,
    last: Option<Instant>,
    is_unrecorded: bool,
}

impl Drops {
    pub(super) fn allow_deferring(&mut self) {
        self.can_defer = true;
    }

    /// Notes that segments have been removed. Returns true if the checkpoint for that may be left to the upkeep thread.
    pub(super) fn note_removal(&mut self, recording: Recording) -> bool {
        self.is_unrecorded = true;
        let is_rapid = self.last.is_some_and(|time| time.elapsed() < RAPID_DROPS_WITHIN);
        recording == Recording::ByNextTick && is_rapid && self.can_defer
    }

    /// Notes that a drop is over, including any checkpoint that it had to take.
    pub(super) fn note_finished(&mut self) {
        self.last = Some(Instant::now());
    }

    pub(super) fn note_recorded(&mut self) {
        self.is_unrecorded = false;
    }

    pub(super) fn is_unrecorded(&self) -> bool {
        self.is_unrecorded
    }

    pub(super) fn has_finished_since(&self, time: Instant) -> bool {
        self.last.is_some_and(|last| last > time)
    }
}
