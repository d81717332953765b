//! The whole record of the last checkpoint. Among many queues the state file has only those that changed lately, and a
//! table has the rest, so that a checkpoint need not write them all, nor an opening read them.

use std::collections::BTreeSet;

use super::paths::Paths;
use super::queue_table::{self, QueueStates, QueueTable, TopicStates};
use super::state_file::{Older, State, StateFile};
use crate::{ErrorKind, Result};

/// The state file takes this many queues, or one for each 2 KiB of a small segment, so that it stays the smaller file.
const MAX_RECENT_QUEUES: u64 = 1024;
const SEGMENT_BYTES_PER_QUEUE: u64 = 2048;
/// How often a writer may replace the table between our reading the state file and opening that.
const MAX_RACES: u32 = 16;

/// The recorded range of every queue, read on demand.
#[derive(Debug)]
pub(crate) struct RecordedQueues {
    recent: TopicStates,
    older: Older,
    table: QueueTable,
}

impl RecordedQueues {
    fn open(paths: &Paths, recent: &TopicStates, older: &Older) -> Result<Self> {
        Ok(Self { table: QueueTable::open(paths, older.table)?, recent: recent.clone(), older: older.clone() })
    }

    pub(crate) fn of(&self, topics: &BTreeSet<String>) -> Result<TopicStates> {
        let mut selected = TopicStates::new();
        for topic in topics {
            let is_dropped = self.older.dropped.contains(topic);
            let mut queues = if is_dropped { QueueStates::new() } else { self.table.queues_of(topic)? };
            queues.extend(self.recent.get(topic).into_iter().flatten());
            selected.extend((!queues.is_empty()).then(|| (topic.clone(), queues)));
        }
        Ok(selected)
    }

    pub(crate) fn all(&self) -> Result<TopicStates> {
        let mut topics = self.table.all()?;
        self.older.dropped.iter().for_each(|topic| _ = topics.remove(topic));
        self.recent.iter().for_each(|(topic, queues)| topics.entry(topic.clone()).or_default().extend(queues));
        Ok(topics)
    }
}

/// The state file, and all queues if it has only some. Either can be [`ErrorKind::Damaged`] by itself.
pub(crate) fn read(paths: &Paths) -> Result<Option<(State, Result<Option<RecordedQueues>>)>> {
    let mut races = 0;
    loop {
        let Some(StateFile { state, older }) = StateFile::read(paths)? else { return Ok(None) };
        let queues = older.as_ref().map(|older| RecordedQueues::open(paths, &state.topics, older)).transpose();
        if queues.is_ok() || races == MAX_RACES || StateFile::read(paths)?.is_some_and(|now| now.older == older) {
            return Ok(Some((state, queues)));
        }
        races += 1;
    }
}

impl State {
    /// Durably records a state that has all the queues.
    pub(crate) fn write(&self, paths: &Paths) -> Result<()> {
        write(StateFile { state: self.clone(), older: None }, paths).map(drop)
    }
}

/// Durably records `file`, with a new table if it has grown too large. Returns what the state file then holds.
///
/// [`ErrorKind::Damaged`] means that the old table is, and that nothing was written.
pub(crate) fn write(mut file: StateFile, paths: &Paths) -> Result<StateFile> {
    segment::fs::create_dir_durably(&paths.own())?;
    let old_table = file.older.as_ref().map(|older| older.table);
    if is_too_large(&file) {
        if let Some(older) = &file.older {
            file.state.topics = RecordedQueues::open(paths, &file.state.topics, older)?.all()?;
            file.older = None;
        }
        if is_too_large(&file)
            && let Some(table) = queue_table::write(paths, &file.state.topics)?
        {
            file.state.topics.clear();
            file.older = Some(Older { table, dropped: Default::default() });
        }
    }
    file.write(paths)?;
    let table = file.older.as_ref().map(|older| older.table);
    if old_table.is_none() || old_table != table {
        queue_table::remove_all_but(paths, table)?;
    }
    Ok(file)
}

fn is_too_large(StateFile { state, older }: &StateFile) -> bool {
    let (dropped, pages) = older.as_ref().map_or((0, 0), |older| (older.dropped.len(), older.table.pages));
    let rows = dropped + state.topics.values().map(QueueStates::len).sum::<usize>();
    let limit = (state.sizes.segment_bytes / SEGMENT_BYTES_PER_QUEUE).clamp(2, MAX_RECENT_QUEUES);
    // A changed queue's share in the cost of a new table is at most one page.
    rows as u64 > limit.max(pages)
}

/// Keeps damage as a value, and fails on any other error.
pub(crate) fn unless_damaged<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
        other => Ok(other),
    }
}
