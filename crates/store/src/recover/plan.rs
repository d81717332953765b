//! Plans a recovery: how much of the queues and the index can be kept, and from where the log must be replayed.
//!
//! The plan starts from the last checkpoint in mqsilo's state file if that record is still valid. Otherwise it is
//! derived from the queue and index files.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use commitlog::CommitLog;
use consumequeue::{ENTRY_LEN, Entry, Queue};
use foldhash::HashMap;
use indexfile::{FileState, Survey};
use segment::fs;

use super::report::{self, Recovery};
use super::walk::KnownEnd;
use crate::catalog::{Catalog, queue_states};
use crate::compat::{Broker, DeletedTopics};
use crate::dir::inventory::{Inventory, WriterStatus};
use crate::dir::queue_table::QueueState;
use crate::dir::segment_files;
use crate::dir::state_file::{FormerEnd, Sizes, State};
use crate::units::{end_of, intact_at, intact_in, last_entry};
use crate::{Options, PhysicalOffset, QueueOffset, Result, StoredMessage, Timestamp};

/// The number of log bytes that one search for missing entries reads. A read-only store searches this much before
/// `Plan::queues_from` for units without a queue entry. Every store searches this much of each gap between index files
/// for units without index entries. Reading this much takes a few milliseconds.
const WINDOW_BYTES: u64 = 8 << 20;
/// If the index lacks the keys of some old messages, recovery moves the start of indexing back to them by at most this
/// many bytes of log. A read-only store holds the resulting index entries in memory, so keys that are missing further
/// back are left to a repair.
const MAX_REINDEXED_BYTES: u64 = 1 << 30;

/// What a recovery keeps of the queues and the index, and where its replay starts.
pub(crate) struct Plan {
    pub(crate) sizes: Sizes,
    /// True if the state file's record of the last checkpoint is still valid, and the plan starts from it.
    pub(crate) is_own: bool,
    pub(crate) catalog: Arc<Catalog>,
    /// Every unit before this log offset was given a queue entry at some time, although the queue files may have lost
    /// some of those entries since.
    pub(crate) dispatched_end: PhysicalOffset,
    /// The log offset from which recovery reads units to rebuild their queue entries. `index_from` is the same for
    /// index entries.
    pub(crate) queues_from: PhysicalOffset,
    pub(crate) index_from: PhysicalOffset,
    pub(crate) index_files: Vec<FileState>,
    pub(crate) known_end: Option<KnownEnd>,
    /// The topic, id and range of offsets that each queue had before this recovery, according to the state file or the
    /// queue's own files.
    pub(crate) former_ends: Vec<FormerEnd>,
    pub(crate) latest: Timestamp,
    pub(crate) report: Recovery,
}

impl Plan {
    /// Returns a plan that keeps no queue or index entries, and so replays the whole log.
    pub(crate) fn new(inventory: &Inventory, options: &Options, sizes: Sizes, warnings: Vec<String>) -> Self {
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
            report: Recovery {
                crashed: inventory.writer_status == WriterStatus::Crashed,
                warnings,
                ..Recovery::default()
            },
        }
    }

    /// Returns the offset up to which the state file says that the log is durable, if the plan starts from that file.
    pub(crate) fn recorded_end(&self) -> Option<PhysicalOffset> {
        self.known_end.filter(|end| matches!(end, KnownEnd::Recorded(..))).map(KnownEnd::offset)
    }

    /// Returns the checkpoint to save in the state file for this plan. It lists the queue entries and index files that
    /// the plan keeps, and says that they cover the log up to `queues_from` and `index_from`.
    pub(crate) fn state(&self, inventory: &Inventory) -> Result<State> {
        let log = &inventory.log;
        let mut topics = queue_states(&self.catalog);
        // Keep the ends of queues whose messages have all expired. If such a queue's files are gone too, only the state
        // file shows at which offset its numbering must continue.
        for (topic, id, former) in self.former_ends.iter().filter(|(.., former)| former.last < log.start()) {
            topics.entry(topic.clone()).or_default().entry(*id).or_insert(*former);
        }
        let allowed = inventory.state.as_ref().filter(|_| self.is_own).map(|saved| saved.checkpoint_time);
        Ok(State {
            index_end: self.index_from,
            rewound_from: inventory.state.as_ref().map(State::settled_end).filter(|&end| end > self.queues_from),
            ordered_from: self.catalog.ordered_from(),
            checkpoint_time: allowed.unwrap_or(inventory.flushed.log),
            deleted: self.catalog.deletions(),
            topics,
            index_files: self.index_files.clone(),
            ..State::new(log, self.sizes, log.start()..self.queues_from, self.latest)?
        })
    }
}

/// Plans a recovery, and drops the queue entries that point at or after the planned start of the replay. Returns the
/// plan and the list of the index files that were found on disk. With `rebuild_queues`, the queues are derived from the
/// start of the log.
pub(crate) fn plan(
    inventory: &Inventory,
    options: &Options,
    broker: &dyn Broker,
    rebuild_queues: bool,
) -> Result<(Plan, Survey)> {
    let mut warnings = report::warnings(inventory);
    let survey = survey(inventory, options, &mut warnings)?;
    let mut plan = Plan::new(inventory, options, inventory.sizes(survey.geometry()), warnings);
    match usable_state(inventory)? {
        Some(state) => plan_from_record(&mut plan, state, inventory, &survey)?,
        None => plan_from_files(&mut plan, inventory, &survey, broker, options.is_writable())?,
    }
    plan.catalog.drop_unadmitted();
    plan.former_ends.retain(|(topic, ..)| plan.catalog.admits(topic));
    let start = inventory.log.start();
    plan.queues_from = if rebuild_queues { start } else { plan.queues_from.max(start) };
    plan.index_from = plan.index_from.max(start);
    plan.index_files = survey.rewind(std::mem::take(&mut plan.index_files), plan.index_from)?;
    if options.is_writable() {
        drop_damaged_index_files(&mut plan, &survey, start)?;
    }
    for (.., queue) in plan.catalog.queues() {
        if queue.last_physical_offset().is_some_and(|last| last >= plan.queues_from) {
            queue.rewind(plan.queues_from)?;
        }
    }
    plan.report.replayed_from = plan.queues_from.min(plan.index_from);
    Ok((plan, survey))
}

/// Removes the first damaged index file and all later ones from the plan, so that recovery rebuilds them from the log.
///
/// This is not called for a read-only store. Such a store could rebuild the files only in memory, and its key lookups
/// detect the damage anyway.
fn drop_damaged_index_files(plan: &mut Plan, survey: &Survey, log_start: PhysicalOffset) -> Result<()> {
    // Dropping files makes an older file the last one. That file can receive new keys, so it must be checked too.
    while let Some(position) = survey.first_damaged(&plan.index_files)? {
        let damaged = &plan.index_files[position];
        let name = damaged.file_name();
        plan.report
            .warnings
            .push(format!("the index file {name} has lost slots or entries, and is derived from the log"));
        plan.index_from = plan.index_from.min(damaged.header.begin_physical_offset).max(log_start);
        plan.index_files.truncate(position);
        plan.index_files = survey.rewind(std::mem::take(&mut plan.index_files), plan.index_from)?;
    }
    Ok(())
}

fn survey(inventory: &Inventory, options: &Options, warnings: &mut Vec<String>) -> Result<Survey> {
    let index_options = inventory.index_options(options);
    match index_options.survey(inventory.paths.index()) {
        // A read-only store changes no files, so it can ignore an unsupported index and index the log in memory.
        Err(cause) if cause.kind() == indexfile::ErrorKind::Unsupported && !options.is_writable() => {
            warnings.push(format!("{cause:#}; until then, the whole log is read on each opening"));
            Ok(index_options.survey(inventory.paths.staging().join("no-index"))?)
        }
        other => Ok(other?),
    }
}

/// Returns the last checkpoint as recorded in mqsilo's state file, if recovery can start from it. That requires the
/// recorded data to be undamaged, that RocketMQ has not written the store since, and that the log bytes just before the
/// checkpoint's offset still exist unchanged.
pub(crate) fn usable_state(inventory: &Inventory) -> Result<Option<&State>> {
    let log = &inventory.log;
    match inventory.current_state() {
        Some(state) if (log.start()..=log.end()).contains(&state.queues_end) && state.matches(log)? => Ok(Some(state)),
        _ => Ok(None),
    }
}

/// Plans from the state file's record of the last checkpoint, and checks that the files still match that record.
fn plan_from_record(plan: &mut Plan, state: &State, inventory: &Inventory, survey: &Survey) -> Result<()> {
    plan.is_own = true;
    // Find the log offset up to which units have ever been given queue entries. `state.queues_end` can be lower than
    // that: while a repair replaces the queue files, it lowers `queues_end` so that no entry is trusted. The state file
    // then still has the log offset that each queue's last entry pointed at, so take the highest of those.
    plan.dispatched_end = plan.former_ends.iter().map(|(.., former)| former.last).fold(state.queues_end, Ord::max);
    plan.known_end = Some(KnownEnd::Recorded(state.queues_end, state.latest));
    plan.catalog.mark_unordered_before(state.ordered_from);
    plan_recorded_queues(plan, state, inventory)?;
    plan_recorded_index(plan, state, survey, inventory)
}

/// Opens each queue with the end offset that the checkpoint `state` records for it. If no queue has lost entries,
/// recovery needs to derive queue entries only from the checkpoint's log offset on. Otherwise it derives them from the
/// start of the log.
fn plan_recorded_queues(plan: &mut Plan, state: &State, inventory: &Inventory) -> Result<()> {
    let options = inventory.queue_options();
    let start = inventory.log.start();
    let (mut are_whole, mut has_lost_files) = (true, false);
    for (topic, id, recorded) in plan.former_ends.iter().filter(|(topic, ..)| plan.catalog.admits(topic)) {
        let queue = options.open_at(inventory.paths.queue(topic, *id), recorded.end)?;
        let is_whole = recorded.last < start
            || match QueueState::of(&queue).filter(|stored| (stored.end, stored.last) == (recorded.end, recorded.last))
            {
                Some(stored) if stored.first <= recorded.first => true,
                // The queue now starts later than the state file says. That is normal if retention removed old queue
                // files along with old segments, and a crash came before the state file was updated. Entries are lost
                // only if the log still has messages of this queue from before its first entry.
                Some(_) if start > state.log_start => !lacks_first_messages(plan, inventory, (topic, *id), &queue)?,
                _ => false,
            };
        are_whole &= is_whole;
        has_lost_files =
            has_lost_files || !(is_whole || report::was_removed_concurrently(inventory, topic, *id, &queue)?);
        plan.catalog.add(topic, *id, Arc::new(queue));
    }
    for (topic, id) in &inventory.queue_dirs {
        if plan.catalog.queue(topic, *id).is_none() {
            let begun_since = options.open_at(inventory.paths.queue(topic, *id), QueueOffset::ZERO)?;
            plan.catalog.add(topic, *id, Arc::new(begun_since));
        }
    }
    if are_whole {
        plan.queues_from = state.queues_end;
    } else if has_lost_files {
        let dir = inventory.paths.queues();
        plan.report
            .warnings
            .push(format!("{}: files or entries are missing, and are derived from the log", dir.display()));
    }
    Ok(())
}

/// Returns true if the log has a message of this queue before the one that the queue's first entry points at.
fn lacks_first_messages(plan: &Plan, inventory: &Inventory, (topic, id): (&str, u32), queue: &Queue) -> Result<bool> {
    let log = &inventory.log;
    let first = queue.get(queue.first_offset())?.map_or(log.end(), |entry| entry.physical_offset());
    let is_own = |unit: &StoredMessage| {
        unit.queue_id() == id && unit.has_topic(topic) && unit.route().is_queued() && !plan.catalog.is_deleted(unit)
    };
    Ok(intact_in(log, log.start()..first).find(|unit| unit.as_ref().map_or(true, is_own)).transpose()?.is_some())
}

/// Adds the index files that the checkpoint `state` lists to the plan, oldest first. Stops at the first file that is
/// missing or damaged, and plans to index the log again from that file's first unit. If all units of such a file have
/// already expired from the log, the file is just skipped.
fn plan_recorded_index(plan: &mut Plan, state: &State, survey: &Survey, inventory: &Inventory) -> Result<()> {
    plan.index_from = state.index_end;
    for recorded in &state.index_files {
        let is_there = survey.files().iter().any(|stored| {
            stored.name == recorded.name
                && stored.header.begin_physical_offset == recorded.header.begin_physical_offset
                && stored.header.index_count >= recorded.header.index_count
        });
        if is_there && survey.geometry() == state.sizes.index {
            plan.index_files.push(recorded.clone());
        } else if recorded.header.end_physical_offset >= inventory.log.start() {
            plan.index_from = recorded.header.begin_physical_offset;
            let name = recorded.file_name();
            let warning = format!("the index file {name} is missing or damaged, and is derived from the log");
            plan.report.warnings.extend((!report::has_pruned_since(inventory)?).then_some(warning));
            break;
        }
    }
    Ok(())
}

/// Plans for a store without a usable record of mqsilo's last checkpoint, such as one that RocketMQ wrote last. Only
/// the queue and index files themselves then show how much of the log they cover.
fn plan_from_files(
    plan: &mut Plan,
    inventory: &Inventory,
    survey: &Survey,
    broker: &dyn Broker,
    is_writer: bool,
) -> Result<()> {
    let log = &inventory.log;
    let last = open_queues(plan, inventory)?;
    if inventory.writer_status == WriterStatus::Live {
        // Another process is appending, so open all queues a second time. While the call above was opening the later
        // queues, an earlier one may have received entries for units before `last`. Recovery derives entries only from
        // `last` on, so those would otherwise be missed.
        open_queues(plan, inventory)?;
    }
    if let Some(offset) = last {
        plan.queues_from = match intact_at(log, offset)? {
            _ if inventory.writer_status == WriterStatus::Crashed => {
                segment_of(log, offset)?.min(flushed_segment(inventory)?)
            }
            Some(_) => offset,
            None => segment_of(log, offset)?,
        };
    }
    plan.dispatched_end = plan.queues_from;
    for (topic, id, queue) in plan.catalog.queues() {
        let dir = inventory.paths.queue(&topic, id);
        if lacks_a_file(inventory, &queue, &dir)? {
            let cause = "a file is missing or cut short, so the queues are derived from the log";
            let is_lost = !report::was_removed_concurrently(inventory, &topic, id, &queue)?;
            plan.report.warnings.extend(is_lost.then(|| format!("{}: {cause}", dir.display())));
            plan.queues_from = log.start();
        }
    }
    // On a full disk, a running mqsilo writer can delete segments beyond its last checkpoint, which makes that
    // checkpoint unusable. Unlike a broker, mqsilo does not write queue entries to their files in log order. So even if
    // one queue has an entry for the unit at `last`, other queues may lack entries for earlier units. Derive the
    // entries from the whole log instead.
    let is_past_checkpoint = inventory.current_state().is_some_and(|state| state.queues_end < log.start());
    if inventory.writer_status == WriterStatus::Live && is_past_checkpoint {
        plan.queues_from = log.start();
    }
    // If it was mqsilo that crashed, a transaction anywhere in the log may have moved a group whose position was never
    // saved. Only mqsilo's own checkpoint could have ruled that out.
    let has_lost_state = inventory.state.is_none() || inventory.state_damage.is_some();
    if inventory.writer_status == WriterStatus::Crashed
        && (inventory.current_state().is_some() || (has_lost_state && fs::exists(&inventory.paths.own())?))
    {
        plan.queues_from = log.start();
    }
    // Skip the search for missing queue entries if another process, such as a broker, is writing the store. Entries
    // that it adds during the search could be mistaken for missing ones.
    if inventory.writer_status != WriterStatus::Live {
        find_missing_queue_entries(plan, inventory, broker, is_writer)?;
    }
    plan.catalog.mark_unordered_before(plan.queues_from);
    plan_stored_index(plan, inventory, survey)?;
    find_missing_index_entries(plan, inventory)
}

/// Returns true if a file of `queue` is truncated, or if the queue has lost older files whose messages the log may
/// still hold. A queue opens as its newest contiguous run of files, so a missing file hides all files before it.
fn lacks_a_file(inventory: &Inventory, queue: &Queue, dir: &Path) -> Result<bool> {
    let first = queue.first_offset().get();
    let start = inventory.log.start();
    let whole = u64::from(inventory.queue_file_entries) * ENTRY_LEN as u64;
    let files = segment_files(dir)?;
    let (older, newer): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| file.base / (ENTRY_LEN as u64) < first);
    if newer.iter().any(|file| file.len < whole) {
        return Ok(true);
    }
    // Missing old files are no loss if retention has also removed the segments that they pointed into.
    let has_lost_front = !older.is_empty() || (first > 0 && start.get() == 0);
    Ok(has_lost_front
        && queue.get(queue.first_offset())?.is_none_or(|it| it.is_message() && it.physical_offset() >= start))
}

/// Opens all queues from their files and adds them to the plan. Returns the highest physical offset that the last entry
/// of any queue points at.
fn open_queues(plan: &mut Plan, inventory: &Inventory) -> Result<Option<PhysicalOffset>> {
    let log = &inventory.log;
    let open = |(topic, id): &(String, u32)| inventory.queue_options().open(inventory.paths.queue(topic, *id));
    let queues: Vec<_> = inventory.queue_dirs.iter().map(open).collect::<consumequeue::Result<_>>()?;
    plan.known_end = KnownEnd::of_queues(&queues, log)?;
    let mut furthest = None;
    for ((topic, id), queue) in inventory.queue_dirs.iter().zip(queues) {
        if queue.last_physical_offset().is_some_and(|last| last >= log.end()) {
            queue.rewind(log.end())?;
        }
        if queue.last_physical_offset().is_some_and(|last| last < plan.catalog.deleted_before(topic)) {
            queue.restart_at(QueueOffset::ZERO);
        }
        plan.former_ends.extend(QueueState::of(&queue).map(|state| (topic.clone(), *id, state)));
        furthest = furthest.max(last_entry(&queue)?.filter(Entry::is_message).map(|last| last.physical_offset()));
        plan.catalog.add(topic, *id, Arc::new(queue));
    }
    Ok(furthest)
}

/// Decides which index files to keep, and where indexing resumes, from the index files alone.
fn plan_stored_index(plan: &mut Plan, inventory: &Inventory, survey: &Survey) -> Result<()> {
    let mut files = survey.files().to_vec();
    for path in survey.unusable() {
        plan.report
            .warnings
            .push(format!("{}: this index file is damaged; the index is derived from the log", path.display()));
        files.clear();
    }
    if inventory.writer_status == WriterStatus::Crashed {
        // RocketMQ syncs an index file only once it is full. A power cut can have lost any part of a file that was not
        // synced, so keep only the files that are known to have been.
        let is_synced = |header: &indexfile::Header| {
            header.index_count == survey.geometry().entries() && header.end_timestamp <= inventory.flushed.index
        };
        files.pop();
        files.truncate(files.iter().take_while(|file| is_synced(&file.header)).count());
    }
    if let Some(last) = files.last().map(|file| file.header.end_physical_offset) {
        plan.index_from = match intact_at(&inventory.log, last)? {
            // Index this unit again: some of its keys may be in a file that was dropped, or may not be written yet.
            Some(_) if inventory.writer_status != WriterStatus::Closed => last,
            Some(unit) => end_of(&unit),
            None => segment_of(&inventory.log, last)?,
        };
        if inventory.writer_status == WriterStatus::Crashed {
            plan.index_from = plan.index_from.min(plan.queues_from);
        }
    }
    plan.index_files = files;
    Ok(())
}

/// Returns the start of the last segment whose first unit is flushed, along with its queue entry, according to
/// RocketMQ's `checkpoint` file. Returns the start of the log if there is no such segment.
fn flushed_segment(inventory: &Inventory) -> Result<PhysicalOffset> {
    let flushed = inventory.flushed.surely_synced();
    for segment in inventory.log.segments().into_iter().rev() {
        if intact_at(&inventory.log, segment.start)?.is_some_and(|first| first.store_timestamp() <= flushed) {
            return Ok(segment.start);
        }
    }
    Ok(inventory.log.start())
}

/// Returns the start of the last segment that begins at or before `offset`. Segments at the end of the log that begin
/// with zeros, and so have not been written yet, are not considered.
fn segment_of(log: &CommitLog, offset: PhysicalOffset) -> Result<PhysicalOffset> {
    let start = log.segments().into_iter().map(|segment| segment.start).rfind(|&start| start <= offset);
    Ok(start.unwrap_or(log.start()).min(log.last_used_segment()?))
}

/// Searches the log before `plan.queues_from` for a unit that lies after the one that its queue's last entry points at,
/// and so lacks an entry. If there is one, the plan is changed to rebuild the queues from the start of the log.
///
/// A writable store searches from the start of the log, because a queue that lacks its last entries would give their
/// queue offsets to new messages. A read-only store searches only the [`WINDOW_BYTES`] before `plan.queues_from`.
pub(crate) fn find_missing_queue_entries(
    plan: &mut Plan,
    inventory: &Inventory,
    broker: &dyn Broker,
    is_writer: bool,
) -> Result<()> {
    let log = &inventory.log;
    let window = if is_writer { u64::MAX } else { WINDOW_BYTES };
    let start = log.start().max(plan.queues_from.get().saturating_sub(window).into());
    let mut lasts: HashMap<String, HashMap<u32, PhysicalOffset>> = HashMap::default();
    for (topic, id, queue) in plan.catalog.queues() {
        lasts.entry(topic.to_string()).or_default().extend(queue.last_physical_offset().map(|last| (id, last)));
    }
    let mut deletions = broker.deleted_topics(inventory, plan.dispatched_end);
    for unit in intact_in(log, start..plan.queues_from) {
        let unit = unit?;
        let last = lasts.get(unit.topic()).and_then(|lasts| lasts.get(&unit.queue_id()));
        if last < Some(&unit.physical_offset())
            && unit.route().is_queued()
            && !plan.catalog.is_deleted(&unit)
            && !deletions.covers(&unit)?
        {
            let dir = inventory.paths.queue(unit.topic(), unit.queue_id());
            plan.report
                .warnings
                .push(format!("{}: entries are missing, so the queues are derived from the log", dir.display()));
            plan.queues_from = log.start();
            break;
        }
    }
    Ok(())
}

/// Searches the log before and between the planned index files for keys that no file covers. If there are any, this
/// adds a warning, and has the replay index them unless they are more than [`MAX_REINDEXED_BYTES`] back.
pub(crate) fn find_missing_index_entries(plan: &mut Plan, inventory: &Inventory) -> Result<()> {
    let mut from = inventory.log.start();
    let mut last_indexed = from;
    for header in plan.index_files.iter().map(|file| file.header) {
        let to = header.begin_physical_offset.min(from.get().saturating_add(WINDOW_BYTES).into());
        if let Some(unindexed) = first_with_keys(plan, &inventory.log, from..to)? {
            let remedy = if plan.index_from.get().saturating_sub(unindexed.get()) <= MAX_REINDEXED_BYTES {
                // Resume indexing at the last unit that the index files before the gap cover, not after it. That unit's
                // keys may have been split between the last of those files and a following file that is now lost.
                plan.index_from = plan.index_from.min(last_indexed);
                "so they are derived from the log"
            } else {
                "and lookups miss them until the store is repaired"
            };
            let dir = inventory.paths.index();
            let to = header.begin_physical_offset;
            let cause = format!("the keys from offset {unindexed} to {to} are missing, {remedy}");
            plan.report.warnings.push(format!("{}: {cause}", dir.display()));
            break;
        }
        last_indexed = last_indexed.max(header.end_physical_offset);
        from = from.max(header.end_physical_offset.get().saturating_add(1).into());
    }
    Ok(())
}

/// Returns the offset of the first intact unit in `range` that has keys and has not been deleted.
fn first_with_keys(plan: &Plan, log: &CommitLog, range: Range<PhysicalOffset>) -> Result<Option<PhysicalOffset>> {
    let lacks_entries = |unit: &StoredMessage| unit.route().key_count() > 0 && !plan.catalog.is_deleted(unit);
    let found = intact_in(log, range).find(|unit| unit.as_ref().map_or(true, lacks_entries));
    Ok(found.transpose()?.map(|unit| unit.physical_offset()))
}
