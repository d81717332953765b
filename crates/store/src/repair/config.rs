//! Mends the files in a broker's `config` directory.

use commitlog::CommitLog;
use segment::fs;

use super::deliveries;
use super::saved::Saved;
use crate::Result;
use crate::broker::advances::Advances;
use crate::broker::config::{self, DELAY_POSITIONS, MAX_FILE_BYTES, POSITIONS, TOPICS};
use crate::broker::offset_file::{DelayFile, OffsetFile};
use crate::broker::position_journal::{self, StoredJournal};
use crate::broker::refusals::compacted_on_disk;
use crate::broker::stored_positions::StoredPositions;
use crate::broker::system_topics::{DELAY_TOPIC, is_system_topic};
use crate::broker::topics::BrokerTopics;
use crate::disk::paths::Paths;
use crate::verify::broker::{DamagedFile, QueueEnds};

pub(super) fn describe(file: &DamagedFile) -> String {
    match (&file.backup, file.name) {
        (Some(_), _) => "put its backup in its place; what changed after that was written is lost".to_owned(),
        (None, TOPICS) => format!("write this again from the queues; these cannot be recovered: {}", file.holds),
        (None, DELAY_POSITIONS) => format!("write this again from the log; this cannot be recovered: {}", file.holds),
        (None, _) => format!("move this away, and its backup; this cannot be recovered: {}", file.holds),
    }
}

pub(super) fn mend(paths: &Paths, file: &DamagedFile, log: &CommitLog, ends: &QueueEnds, saved: &Saved) -> Result<()> {
    let path = paths.config().join(file.name);
    if let Some(backup) = &file.backup {
        return replace(paths, file.name, &fs::read(backup, MAX_FILE_BYTES)?.unwrap_or_default(), saved);
    }
    saved.take(&config::backup_of(&path))?;
    if file.name == DELAY_POSITIONS {
        let mut delivered = DelayFile::default();
        delivered.table = deliveries::of_delays(log)?;
        return replace(paths, DELAY_POSITIONS, delivered.to_text().as_bytes(), saved);
    } else if file.name != TOPICS {
        return saved.take(&path);
    }
    let mut topics = BrokerTopics::default();
    // A broker sets up its own topics.
    for (topic, id) in ends.keys().filter(|(topic, _)| !is_system_topic(topic)) {
        topics.serve(topic, id.saturating_add(1));
    }
    compacted_on_disk(paths)?.iter().for_each(|topic| topics.compact(topic));
    replace(paths, TOPICS, &topics.next_version(), saved)
}

/// Comes after the log is synced, and before a checkpoint says that recovery need not look for these moves.
pub(super) fn keep_advances(paths: &Paths, advances: &Advances, saved: &Saved) -> Result<()> {
    if let Ok(mut file) = StoredPositions::read(paths)?.file
        && advances.apply_to(&mut file)
    {
        replace(paths, POSITIONS, file.to_text().as_bytes(), saved)?;
    }
    Ok(())
}

/// Moves each position that lies past its queue's end back to it, and leaves them all in the file that a broker reads.
pub(super) fn fit_positions(paths: &Paths, ends: &QueueEnds, saved: &Saved) -> Result<()> {
    let fit = |topic: &str, id: i32, offset: &mut i64| {
        let end = ends.get(&(topic.to_owned(), id.cast_unsigned())).map(|&end| end as i64).filter(|end| end < offset);
        end.map(|end| *offset = end).is_some()
    };
    let journal = StoredJournal::read(paths)?;
    if let Ok(Some(mut file)) = config::load::<OffsetFile>(&paths.config(), POSITIONS)?.content {
        let mut is_changed = journal.is_some();
        journal.iter().filter_map(|journal| journal.apply_to(&mut file, paths)).for_each(|it| tracing::warn!("{it}"));
        for (key, offsets) in &mut file.table {
            let topic = key.split('@').next().unwrap_or_default();
            offsets.iter_mut().for_each(|(&id, offset)| is_changed |= fit(topic, id, offset));
        }
        if is_changed {
            replace(paths, POSITIONS, file.to_text().as_bytes(), saved)?;
        }
        if journal.is_some() {
            saved.copy(&paths.position_journal(), std::iter::once(0..u64::MAX))?;
            position_journal::remove(paths)?;
        }
    }
    if let Ok(Some(mut file)) = config::load::<DelayFile>(&paths.config(), DELAY_POSITIONS)?.content {
        let mut is_changed = false;
        file.table
            .iter_mut()
            .for_each(|(level, offset)| is_changed |= fit(DELAY_TOPIC, level.saturating_sub(1), offset));
        if is_changed {
            replace(paths, DELAY_POSITIONS, file.to_text().as_bytes(), saved)?;
        }
    }
    Ok(())
}

pub(super) fn replace(paths: &Paths, name: &str, bytes: &[u8], saved: &Saved) -> Result<()> {
    let path = paths.config().join(name);
    saved.copy(&path, std::iter::once(0..u64::MAX))?;
    fs::create_dir_durably(&paths.config())?;
    Ok(fs::replace(&path, &paths.staging(), bytes)?)
}
