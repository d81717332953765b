//! Creates a store from a backup's log, metadata ([`Outline`]) and small files. A repair then derives everything else.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use commitlog::CommitLog;
use indexfile::Geometry;
use segment::fs::{self, Unsynced};
use segment::{DataFile, SegmentDir, tree};

use super::capture::in_config;
use super::cutoff::Cutoff;
use super::databases;
use super::outline::{Files, Outline, ROOT_FILES, TOPICS_FILE};
use super::state::{self, BackupState};
use crate::check::repair::deliveries;
use crate::dir::json::{self, DELAY_POSITIONS, TOPICS};
use crate::dir::state_file::{Sizes, State};
use crate::dir::{Paths, is_safe_topic, segment_files};
use crate::rocketmq::delay_file::DelayFile;
use crate::rocketmq::features::ROCKSDB_INDEX_SETTING;
use crate::rocketmq::system_topics::is_system_topic;
use crate::rocketmq::timer::files::{TimerCheck, TimerFiles};
use crate::rocketmq::topics::BrokerTopics;
use crate::snapshot::new_store::{NewStore, Origin};
use crate::{Error, ErrorKind, Options, PhysicalOffset, Progress, Repair, Result, StepKind, Timestamp};

/// A restore from a backup that has begun, and through which the caller writes the backed-up commit log into the target
/// directory. If this value is dropped before the restore finishes, the directory cannot be opened as a store until
/// another restore into it has finished. That later restore can reuse the log bytes already written.
#[derive(Debug)]
pub struct Restoring {
    new: NewStore,
    log: Range<u64>,
    segment_bytes: u64,
    /// True if an earlier attempt has left segments behind. Their contents are arbitrary, and cannot be assumed to be
    /// zeros.
    is_resumed: bool,
}

/// Selects where, within the log that was written, the restored store ends.
#[derive(Debug)]
pub enum RestoreTo<'a> {
    /// At the end of the log as the backup recorded it in its [`Outline`].
    Outline,
    /// At a time before that backup was taken.
    Earlier(Cutoff),
    /// At a time between the backup being restored and a later backup. The [`Files`] are the later backup's metadata
    /// files, such as the consumer groups' positions.
    Later(Cutoff, &'a Files),
}

impl Restoring {
    /// Reserves `dir` for restoring the store that `outline` describes.
    ///
    /// # Errors
    /// Fails if `dir` is neither new, empty nor an unfinished restore, or if it cannot be written.
    pub fn begin(dir: &Path, outline: &Outline) -> Result<Self> {
        let new = NewStore::begin(dir, Origin::Restore, outline.readers)?;
        Ok(Self { new, log: 0..0, segment_bytes: outline.segment_bytes, is_resumed: false })
    }

    /// Returns true if `dir` contains a complete store with its log, as opposed to one that is still being created.
    ///
    /// # Errors
    /// Fails if `dir` cannot be read.
    pub fn is_finished_in(dir: &Path) -> Result<bool> {
        let paths = Paths::new(dir);
        if !paths.is_store()? || paths.is_unfinished()? {
            return Ok(false);
        }
        // A new store has no segment before its first message.
        let is_new = || State::peek(&paths).is_some_and(|state| state.queues_end.get() == 0);
        Ok(!segment_files(paths.log())?.is_empty() || is_new())
    }

    /// Returns true if a restore into `dir` has begun and has not finished.
    ///
    /// # Errors
    /// Fails if `dir` cannot be read.
    pub fn is_unfinished_in(dir: &Path) -> Result<bool> {
        Paths::new(dir).is_unfinished()
    }

    /// Creates the segment files for the offset range `log`. The range starts where the backup's log starts, and may
    /// extend beyond its end for a restore to a later time. Matching segments from an earlier attempt are kept.
    ///
    /// # Errors
    /// Fails if the disk is full or an I/O error occurs.
    pub fn make_segments(&mut self, log: Range<u64>) -> Result<()> {
        self.log = log;
        let wanted: BTreeSet<_> = self.bases().map(|base| self.segment(base)).collect();
        for left in fs::list(&self.new.paths.log())? {
            if wanted.contains(&left.path) && left.len == self.segment_bytes {
                self.is_resumed = true;
            } else {
                tree::remove(&left.path)?;
            }
        }
        log_options(self.segment_bytes).inspect(self.new.paths.log())?;
        for path in wanted {
            if !fs::exists(&path)? {
                DataFile::create(&path)?.set_len(self.segment_bytes)?;
            }
        }
        if self.is_resumed { self.cut(self.log.end) } else { Ok(()) }
    }

    /// Returns the `len` bytes that an earlier attempt left at `offset`, or `None` if this restore does not resume one.
    /// The bytes must lie within one segment.
    ///
    /// # Errors
    /// Fails if an I/O error occurs.
    pub fn left_at(&self, offset: u64, len: usize) -> Result<Option<Vec<u8>>> {
        if !self.is_resumed {
            return Ok(None);
        }
        let mut bytes = vec![0; len];
        self.open(offset)?.read_at(&mut bytes, offset % self.segment_bytes)?;
        Ok(Some(bytes))
    }

    /// Writes `bytes` to the log at `offset`. They must lie within one segment. Unless the restore resumes an earlier
    /// attempt, trailing zeros are not written, so that they remain a hole in the file.
    ///
    /// # Errors
    /// Fails if the disk is full or an I/O error occurs.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let len = bytes.iter().rposition(|&byte| byte != 0 || self.is_resumed).map_or(0, |last| last + 1);
        Ok(self.open(offset)?.write_at(&bytes[..len], offset % self.segment_bytes)?)
    }

    /// Zeroes the log from `offset` to the end of its segment, by turning that range into a hole in the file.
    ///
    /// # Errors
    /// Fails if an I/O error occurs.
    pub fn clear_from(&self, offset: u64) -> Result<()> {
        let file = self.open(offset)?;
        Ok(file.set_len(offset % self.segment_bytes).and_then(|()| file.set_len(self.segment_bytes))?)
    }

    /// Completes the restore: truncates the log as `to` requires, writes the backup's metadata files (`files`), and
    /// rebuilds the queues and the index from the log. Returns the range of log offsets that the store holds, and
    /// warnings for the operator.
    ///
    /// # Errors
    /// Fails if `outline` or one of `files` is invalid, if the backup has no message as old as the requested time, or
    /// if the disk is full or an I/O error occurs.
    pub fn finish(
        self,
        outline: &Outline,
        files: &Files,
        to: RestoreTo<'_>,
        mut progress: impl FnMut(Progress),
    ) -> Result<(Range<u64>, Vec<String>)> {
        let paths = &self.new.paths;
        let log = log_options(self.segment_bytes).inspect(paths.log())?;
        if matches!(to, RestoreTo::Earlier(_))
            && let Err(refusal) = databases::check_can_go_back(files)
        {
            self.new.abandon();
            return Err(refusal);
        }
        write_files(paths, files)?;
        let mut moment = BackupState::of(files, &log)?;
        let [start, taken, written] = [self.log.start, outline.log.end, self.log.end].map(PhysicalOffset::new);
        let (end, has_later_dates) = match to {
            RestoreTo::Outline => (taken, false),
            RestoreTo::Earlier(cutoff) => cutoff.end_in(&log, start..taken)?,
            RestoreTo::Later(cutoff, _) => cutoff.end_in(&log, taken..written)?,
        };
        let mut warnings = Vec::from_iter(has_later_dates.then(|| Cutoff::HAS_LATER_DATES.to_owned()));
        match to {
            RestoreTo::Later(cutoff, later) => {
                warnings.extend(moment.go_forward(&log, taken..end, cutoff.time, later)?)
            }
            RestoreTo::Earlier(_) if end == start => {
                self.new.abandon();
                return Err(Error::new(ErrorKind::NotFound, "the backup has no message that is as old as that"));
            }
            RestoreTo::Earlier(cutoff) => warnings.extend(moment.go_back(&log, end..taken, cutoff.time)?),
            RestoreTo::Outline => {}
        }
        if end < taken {
            // The list of lost messages may name offsets that the restored store will reuse for other messages.
            fs::remove_file(&paths.lost_messages())?;
        }
        if end < written {
            self.cut(end.get())?;
        }
        let log = log_options(self.segment_bytes).inspect(paths.log())?;
        fit_deliveries(paths, &log, &to)?;
        record(paths, outline, files, moment, &log, start..end)?;
        let repair = self.derive(outline, &mut progress)?;
        let lost =
            repair.steps().iter().filter(|step| matches!(step.kind, StepKind::CoverDamage | StepKind::MendConfig));
        warnings.extend(lost.map(|step| {
            format!("the store was damaged when it was backed up, so the restore had to {}", step.message)
        }));
        drop(repair);
        // The repair's `saved` directory holds only data that this restore wrote, so it is not worth keeping.
        fs::remove_dir_all(&paths.saved())?;
        self.new.finish().map(|()| (start.get()..end.get(), warnings))
    }

    /// Runs a repair to derive the queues and the index. Another thread syncs the log while the repair is being
    /// prepared.
    fn derive(&self, outline: &Outline, progress: &mut dyn FnMut(Progress)) -> Result<Repair> {
        let paths = &self.new.paths;
        let mut unsynced = Unsynced::default();
        self.bases().for_each(|base| unsynced.add_file(self.segment(base)));
        [paths.log(), paths.root.clone()].into_iter().for_each(|dir| unsynced.add_dir(dir));
        let broker = &outline.broker;
        let mut options = Options {
            delay_levels: broker
                .delay_millis
                .as_ref()
                .map(|all| all.iter().copied().map(Duration::from_millis).collect()),
            timer_log_bytes: broker.timer_log_bytes,
            timer_precision_millis: broker.timer_precision_millis,
            indexes_tags: broker.indexes_tags,
            ..Options::new()
        };
        if broker.has_timers_on_wheel {
            options.broker_paths.settings.insert(ROCKSDB_INDEX_SETTING, true);
        }
        std::thread::scope(|scope| {
            let syncing = scope.spawn(move || unsynced.sync());
            let repair = Repair::prepare(&paths.root, &options, &mut *progress)?;
            syncing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            repair.apply_anyway(progress).map(|()| repair)
        })
    }

    /// Truncates the log at `end`, by zeroing the rest of that segment and deleting the later segments.
    fn cut(&self, end: u64) -> Result<()> {
        for base in self.bases().filter(|base| base + self.segment_bytes > end) {
            if base >= end && base > self.log.start {
                fs::remove_file(&self.segment(base))?;
            } else {
                self.clear_from(end)?;
            }
        }
        Ok(())
    }

    fn open(&self, offset: u64) -> Result<DataFile> {
        Ok(DataFile::open_writable(&self.segment(offset - offset % self.segment_bytes))?)
    }

    /// Returns the start offset of each segment. An empty log that starts after offset 0 still gets one segment,
    /// because only the file's name records where the log starts.
    fn bases(&self) -> impl Iterator<Item = u64> {
        let Range { start, end } = self.log;
        (start..end.max(start + start.min(1))).step_by(self.segment_bytes as usize)
    }

    fn segment(&self, base: u64) -> PathBuf {
        SegmentDir::new(self.new.paths.log(), "").file_path(base)
    }
}

fn log_options(segment_bytes: u64) -> commitlog::Options {
    commitlog::Options::new().segment_bytes(segment_bytes)
}

fn write_files(paths: &Paths, files: &Files) -> Result<()> {
    for (name, bytes) in files.iter().filter(|(name, _)| *name != TOPICS_FILE) {
        let is_config = name.strip_prefix(&in_config("")).is_some_and(is_safe_topic);
        if !(is_config || ROOT_FILES.contains(&name.as_str()) || databases::is_database_file(name, files)) {
            return Err(Error::new(
                ErrorKind::Damaged,
                format!("the backup names the file {name:?}, which no store has"),
            ));
        }
        write(paths, name, bytes)?;
    }
    Ok(())
}

fn write(paths: &Paths, name: &str, bytes: &[u8]) -> Result<()> {
    let path = paths.root.join(name);
    fs::create_dir_durably(&paths.config())?;
    fs::create_dir_durably(path.parent().unwrap_or(&paths.root))?;
    Ok(fs::replace(&path, &paths.staging(), bytes)?)
}

/// Rewrites a broker's records of which timers and delayed messages it has delivered, so that they match the restored
/// log. A delivery stores a copy of the message in the log. The broker must repeat the deliveries that are no longer in
/// the log, and need not repeat those that are.
fn fit_deliveries(paths: &Paths, log: &CommitLog, to: &RestoreTo<'_>) -> Result<()> {
    if matches!(to, RestoreTo::Outline) {
        return Ok(());
    }
    let timers = TimerFiles::of(paths);
    if let Some(check) = timers.read_check()? {
        let delivered_to = match to {
            RestoreTo::Earlier(cutoff) => {
                check.delivered_to.min(Timestamp::from_millis(cutoff.time.as_millis() / 1000 * 1000))
            }
            _ => check.delivered_to.max(deliveries::of_timers(log)?.unwrap_or_default()),
        };
        fs::replace(&timers.check, &paths.staging(), &timers.check_bytes(TimerCheck { delivered_to, ..check })?)?;
    }
    if let Ok(Some(mut delivered)) = json::load::<DelayFile>(&paths.config(), DELAY_POSITIONS)?.content {
        delivered.table.retain(|_, _| matches!(to, RestoreTo::Later(..)));
        for (level, offset) in deliveries::of_delays(log)? {
            let known = delivered.table.entry(level).or_default();
            *known = offset.max(*known);
        }
        write(paths, &in_config(DELAY_POSITIONS), delivered.to_text().as_bytes())?;
    }
    Ok(())
}

/// Writes the groups' positions and the state file, so that the directory looks like a cleanly closed store that has
/// lost its queues and its index. Also adds any new queues to a broker's `topics.json`.
fn record(
    paths: &Paths,
    outline: &Outline,
    files: &Files,
    moment: BackupState,
    log: &CommitLog,
    range: Range<PhysicalOffset>,
) -> Result<()> {
    let BackupState { topics, positions, new_queues } = moment;
    let name = state::positions_name(files);
    if files.contains_key(&name) || !positions.table.is_empty() {
        write(paths, &name, positions.to_text().as_bytes())?;
    }
    let unserved: Vec<_> = new_queues.iter().filter(|(topic, _)| !is_system_topic(topic)).collect();
    if let Some(mut served) = BrokerTopics::read(&paths.config()).unwrap_or(None).filter(|_| !unserved.is_empty()) {
        unserved.into_iter().for_each(|(topic, id)| served.serve(topic, id.saturating_add(1)));
        write(paths, &in_config(TOPICS), &served.next_version())?;
    }
    let index = Geometry::new(outline.index_slots, outline.index_entries).ok_or_else(|| {
        Error::new(ErrorKind::Damaged, "the backup gives the index files a size that they cannot have")
    })?;
    // If the log does not end where the outline does, the repair finds the newest timestamp in the log.
    let latest = if range.end.get() == outline.log.end { outline.latest } else { Timestamp::default() };
    let sizes = Sizes { segment_bytes: outline.segment_bytes, queue_file_entries: outline.queue_file_entries, index };
    State { deleted: topics.deleted, topics: topics.queues, ..State::new(log, sizes, range, latest)? }.write(paths)
}
