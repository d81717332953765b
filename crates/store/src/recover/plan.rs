//! How much of the queues and the index can be kept.

use std::sync::Arc;

use indexfile::FileState;

use super::report::Recovery;
use crate::derive::catalog::Catalog;
use crate::derive::queue_states::queue_states;
use crate::derive::walk::KnownEnd;
use crate::disk::inventory::{Condition, Inventory};
use crate::disk::state_file::{self, FormerEnd, Sizes, State};
use crate::{Options, PhysicalOffset, Result, Timestamp};

pub(super) struct Plan {
    pub(super) sizes: Sizes,
    /// Our own record of the last checkpoint still holds.
    pub(super) is_own: bool,
    pub(super) catalog: Arc<Catalog>,
    /// The units before this were given their queue entries, though some may have lost them since.
    pub(super) dispatched_end: PhysicalOffset,
    /// The entries for the units from these two on are derived again.
    pub(super) queues_from: PhysicalOffset,
    pub(super) index_from: PhysicalOffset,
    pub(super) index_files: Vec<FileState>,
    pub(super) known_end: Option<KnownEnd>,
    pub(super) former_ends: Vec<FormerEnd>,
    pub(super) latest: Timestamp,
    pub(super) report: Recovery,
}

impl Plan {
    /// A plan that keeps nothing.
    pub(super) fn new(inventory: &Inventory, options: &Options, sizes: Sizes, warnings: Vec<String>) -> Self {
        let state = inventory.state.as_ref();
        let start = inventory.log.start();
        Self {
            sizes,
            is_own: false,
            catalog: Arc::new(Catalog::with_deletions_of(state).limited_to(options.only_topics.clone())),
            dispatched_end: start,
            queues_from: start,
            index_from: start,
            index_files: Vec::new(),
            known_end: None,
            former_ends: inventory.recorded_ends(),
            latest: state.map(|state| state.latest).unwrap_or_default(),
            report: Recovery { crashed: inventory.condition == Condition::Crashed, warnings, ..Recovery::default() },
        }
    }

    /// How far our own record says that the log is on the disk.
    pub(super) fn recorded_end(&self) -> Option<PhysicalOffset> {
        self.known_end.filter(|end| matches!(end, KnownEnd::Recorded(..))).map(KnownEnd::offset)
    }

    /// The checkpoint that this plan starts from.
    pub(super) fn state(&self, inventory: &Inventory) -> Result<State> {
        let log = &inventory.log;
        let mut topics = queue_states(&self.catalog);
        // Until the replay is over, this record is all that knows of a queue whose files and messages are both gone.
        for (topic, id, former) in self.former_ends.iter().filter(|(.., former)| former.last < log.start()) {
            topics.entry(topic.clone()).or_default().entry(*id).or_insert(*former);
        }
        let allowed = inventory.state.as_ref().filter(|_| self.is_own).map(|saved| saved.checkpoint_time);
        Ok(State {
            sizes: self.sizes,
            log_start: log.start(),
            queues_end: self.queues_from,
            index_end: self.index_from,
            rewound_from: inventory.state.as_ref().map(State::settled_end).filter(|&end| end > self.queues_from),
            fingerprint: state_file::fingerprint(log, self.queues_from)?,
            ordered_from: self.catalog.ordered_from.get(),
            latest: self.latest,
            checkpoint_time: allowed.unwrap_or(inventory.flushed.log),
            deleted: self.catalog.deletions(),
            topics,
            index_files: self.index_files.clone(),
        })
    }
}
