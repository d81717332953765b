//! Reads and writes the files that hold the groups' positions: `consumerOffset.json`, mqsilo's second copy of it, and a
//! journal of later commits. `reference/files.md` describes their formats.
//!
//! A broker does not read the journal. Backward moves and removals are therefore never journaled: a broker that missed
//! one would let the group skip messages.

use std::collections::BTreeMap;

use segment::{DataFile, fs};

use super::advances;
use super::file::{LOG_OFFSET, PositionFile, Subscription};
use crate::dir::json::{self, Loaded, MAX_FILE_BYTES};
use crate::dir::layout::Use;
use crate::dir::{Paths, sync_dirs};
use crate::{Error, ErrorKind, PhysicalOffset, QueueOffset, Result};

/// The journal grows by this many zeros at a time, which later lines overwrite. A sync then writes one block, and need
/// not record a new length of the file.
const JOURNAL_GROWTH_BYTES: u64 = 8 << 10;

/// The consumer groups' positions as loaded from `consumerOffset.json` and the journal of later commits, and what
/// loading found out about those files.
#[derive(Debug)]
pub(crate) struct StoredPositions {
    /// The positions, or an error if the stored file is unusable.
    pub(crate) file: Result<PositionFile>,
    pub(crate) has_journal: bool,
    /// True if some positions are recorded only in notes: the files in which a pruning preserves unsaved positions when
    /// the disk is too full to save them normally.
    pub(crate) has_notes: bool,
    /// True if the positions were loaded from `positions-copy`, mqsilo's copy of `consumerOffset.json`, instead of from
    /// the original.
    pub(crate) is_from_copy: bool,
    pub(crate) is_damaged: bool,
    /// The result of [`edit_warning`]. It is also included in `warnings`.
    pub(crate) edit_warning: Option<String>,
    pub(crate) warnings: Vec<String>,
}

impl StoredPositions {
    pub(crate) fn read(paths: &Paths) -> Result<Self> {
        let journal = StoredJournal::read(paths)?;
        let notes = advances::read_move_notes(paths)?;
        let loaded = load_positions(paths)?;
        let is_from_copy = loaded.backup == Some(paths.position_copy());
        let is_damaged = loaded.damage.is_some();
        let mut file = loaded.content.map(Option::unwrap_or_default);
        let mut warnings = Vec::from_iter(loaded.backup.filter(|_| !is_from_copy || is_damaged).map(|backup| {
            format!("{}: it is missing or damaged, so {} is used", paths.positions().display(), backup.display())
        }));
        let edit_warning = file.as_ref().map_or(Ok(None), |file| edit_warning(paths, file))?;
        warnings.extend(edit_warning.clone());
        match &mut file {
            Ok(file) => warnings.extend(journal.as_ref().and_then(|journal| journal.apply_to(file, paths))),
            Err(error) => warnings.push(unusable(error)),
        }
        let has_notes = file.as_mut().is_ok_and(|file| notes.apply_to(file));
        Ok(Self { file, has_journal: journal.is_some(), has_notes, is_from_copy, is_damaged, edit_warning, warnings })
    }

    /// Returns the log offset at the end of the newest transaction whose changes to group positions are included here.
    pub(crate) fn log_offset(&self) -> PhysicalOffset {
        self.file.as_ref().map(PositionFile::log_offset).unwrap_or_default()
    }
}

fn unusable(error: &Error) -> String {
    let until = if error.kind() == ErrorKind::Damaged { " until the store is repaired" } else { "" };
    format!("{error}; consumer groups cannot be used{until}")
}

/// Writes `text` first to `positions-copy`, mqsilo's copy of `consumerOffset.json`, and then to the original, so that
/// the copy is never the older of the two.
pub(crate) fn replace_both(paths: &Paths, text: &[u8]) -> Result<()> {
    fs::replace(&paths.position_copy(), &paths.staging(), &encode(paths, text)?)?;
    fs::create_dir_durably(&paths.config())?;
    fs::replace(&paths.positions(), &paths.staging(), text)?;
    note_groups(paths)
}

/// Updates `positions-copy`, mqsilo's copy of `consumerOffset.json`, after a broker, an operator or an earlier mqsilo
/// release has written the original. Does nothing if the original is missing or cannot be parsed.
pub(crate) fn refresh_copy(paths: &Paths) -> Result<()> {
    let path = paths.positions();
    let Some(text) = fs::read(&path, MAX_FILE_BYTES)? else { return Ok(()) };
    let copy = encode(paths, &text)?;
    if fs::read(&paths.position_copy(), MAX_FILE_BYTES)?.as_ref() != Some(&copy) {
        if json::parse::<PositionFile>(&path, &text).is_err() {
            return Ok(());
        }
        fs::replace(&paths.position_copy(), &paths.staging(), &copy)?;
    }
    note_groups(paths)
}

/// Creates the empty file `has-groups`, which shows that consumer group positions have been saved. Without it, a store
/// that has lost both `consumerOffset.json` and mqsilo's copy of it would look as if it never had a group.
fn note_groups(paths: &Paths) -> Result<()> {
    if !fs::exists(&paths.has_groups())? {
        DataFile::create(&paths.has_groups())?;
    }
    Ok(())
}

/// Loads the consumer groups' positions from `consumerOffset.json` as a broker would. If that file is lost or damaged,
/// falls back to `positions-copy`, mqsilo's copy of it. If an unfinished save explains why the file differs from the
/// copy, the copy is used and the result's `damage` field is `None`.
pub(crate) fn load_positions(paths: &Paths) -> Result<Loaded<PositionFile>> {
    if let Err(doubt) = paths.layout.check(Use::ReadPositions) {
        return Ok(Loaded { content: Err(doubt), backup: None, damage: None });
    }
    // Check the files in the opposite order to that in which a running writer changes them, so that a concurrent save
    // is not mistaken for damage.
    let had_groups = fs::exists(&paths.has_groups())?;
    let was_open = fs::exists(&paths.abort())?;
    let loaded = json::load::<PositionFile>(&paths.config(), paths.positions_name())?;
    let (path, copy) = (paths.positions(), paths.position_copy());
    let damage = |problem| Error::in_file(ErrorKind::Damaged, &path, problem);
    let stored = fs::read(&copy, MAX_FILE_BYTES)?.unwrap_or_default();
    let Some((backup_crc, text)) = decode(&stored) else {
        let lost = damage("the groups' positions are lost: this file is missing, and so is a sound second copy");
        // If mqsilo never saved positions, a missing `consumerOffset.json` is a loss only if a broker did.
        let is_lost = matches!(loaded.content, Ok(None)) && (had_groups || has_broker_saved_positions(paths)?);
        return Ok(if is_lost {
            Loaded { content: Err(lost.clone()), backup: None, damage: Some(lost) }
        } else {
            loaded
        });
    };
    let has_broker_saved = backup_crc != crc_of_backup(paths)?;
    let damage = match &loaded.content {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(loaded),
        Ok(Some(_)) if has_broker_saved => return Ok(loaded),
        Ok(Some(file)) if loaded.backup.is_none() => {
            if compare(paths, file, text)? != Difference::Names {
                return Ok(loaded);
            }
            let is_being_saved = was_open || fs::exists(&paths.abort())? || fs::exists(&paths.repair())?;
            (!is_being_saved).then(|| damage("this file differs from its second copy, though no broker has saved it"))
        }
        _ => loaded.damage.clone().or_else(|| had_groups.then(|| damage("this file is missing or empty"))),
    };
    Ok(match json::parse(&copy, text) {
        Ok(content) => Loaded { content: Ok(Some(content)), backup: Some(copy), damage },
        Err(_) => loaded,
    })
}

/// Returns true if a broker has run long enough to have saved `consumerOffset.json`. It has if it has saved
/// `delayOffset.json` a second time, which creates that file's backup. RocketMQ 4's storage engine also does that when a
/// program embeds it without a broker, so one of the broker's own files must exist too.
fn has_broker_saved_positions(paths: &Paths) -> Result<bool> {
    let config = paths.config();
    Ok(fs::exists(&json::backup_of(&config.join(json::DELAY_POSITIONS)))?
        && (fs::exists(&config.join(json::GROUPS))? || fs::exists(&config.join(json::FILTERS))?))
}

/// Returns a warning if `consumerOffset.json`, which [`load_positions`] has parsed into `file`, differs from mqsilo's
/// copy of it only in the digits of its offsets. The cause may be damage or an operator's edit. An edit must not be
/// undone, so the file is still used.
pub(crate) fn edit_warning(paths: &Paths, file: &PositionFile) -> Result<Option<String>> {
    if fs::exists(&paths.abort())? {
        return Ok(None);
    }
    let stored = fs::read(&paths.position_copy(), MAX_FILE_BYTES)?.unwrap_or_default();
    let Some((backup_crc, text)) = decode(&stored) else { return Ok(None) };
    let is_edited = backup_crc == crc_of_backup(paths)? && compare(paths, file, text)? == Difference::Offsets;
    let cause = "some positions have changed since mqsilo saved them; unless you have edited the file, it is damaged, \
             and its groups need a reset";
    Ok(is_edited.then(|| format!("{}: {cause}", paths.positions().display())))
}

/// How `consumerOffset.json` differs from `positions-copy`, the copy of it that mqsilo keeps.
#[derive(PartialEq, Eq)]
enum Difference {
    /// The file is identical to the copy, or so different that it must have been replaced on purpose.
    IdenticalOrReplaced,
    /// The file has the same length and the same `topic@group` keys as the copy, but other bytes differ.
    Offsets,
    /// The file has lost its `offsetTable`, or a changed byte has renamed a topic or a group.
    Names,
}

fn compare(paths: &Paths, file: &PositionFile, copy: &[u8]) -> Result<Difference> {
    const TABLE: &[u8] = b"offsetTable";
    let bytes = fs::read(&paths.positions(), MAX_FILE_BYTES)?.unwrap_or_default();
    Ok(if bytes == copy {
        Difference::IdenticalOrReplaced
    } else if !bytes.windows(TABLE.len()).any(|name| name == TABLE) {
        Difference::Names
    } else if bytes.len() != copy.len() {
        Difference::IdenticalOrReplaced
    } else if json::parse::<PositionFile>(&paths.position_copy(), copy)
        .is_ok_and(|copy| copy.table.keys().eq(file.table.keys()))
    {
        Difference::Offsets
    } else {
        Difference::Names
    })
}

/// Returns the contents of `positions-copy`, mqsilo's copy of `consumerOffset.json`. They are a CRC of all that
/// follows, then the current CRC of `consumerOffset.json.bak` (which only a broker writes), and then `text`, the JSON
/// itself.
fn encode(paths: &Paths, text: &[u8]) -> Result<Vec<u8>> {
    let covered = [format!("{:08x}\n", crc_of_backup(paths)?).as_bytes(), text].concat();
    Ok([format!("{:08x} ", crc32fast::hash(&covered)).as_bytes(), &covered].concat())
}

/// Parses `positions-copy`, mqsilo's copy of `consumerOffset.json`. Returns the CRC that `consumerOffset.json.bak` had
/// when the copy was written, and the JSON text. Returns `None` if the copy is truncated or fails its own CRC.
fn decode(stored: &[u8]) -> Option<(u32, &[u8])> {
    let hex = |field: &[u8; 9]| u32::from_str_radix(str::from_utf8(&field[..8]).ok()?, 16).ok();
    let (crc, covered) = stored.split_first_chunk()?;
    let (backup_crc, text) = covered.split_first_chunk()?;
    (hex(crc)? == crc32fast::hash(covered)).then_some((hex(backup_crc)?, text))
}

/// Returns the CRC of `consumerOffset.json.bak`. Only a broker writes that file, whenever it saves positions. mqsilo
/// stores this CRC in its own copy of the positions, so a different CRC later shows that a broker has saved since.
fn crc_of_backup(paths: &Paths) -> Result<u32> {
    Ok(crc32fast::hash(&fs::read(&json::backup_of(&paths.positions()), MAX_FILE_BYTES)?.unwrap_or_default()))
}

/// A position's old value, if it had one, and its new value.
type Step = (Option<QueueOffset>, QueueOffset);
/// One line of the journal of position changes, as it is serialized. It maps `topic@group` and a queue id to the
/// position's old and new value. The log offset at which the newest included transaction ends is stored in the same
/// shape, as a new value under the key [`LOG_OFFSET`].
type StoredSteps = BTreeMap<String, BTreeMap<i32, (Option<i64>, i64)>>;

/// The forward moves that groups have made since the positions were last saved.
#[derive(Debug, Default)]
pub(super) struct Steps {
    groups: BTreeMap<Subscription, BTreeMap<u32, Step>>,
    log_offset: Option<PhysicalOffset>,
}

impl Steps {
    pub(super) fn add(&mut self, subscription: &Subscription, queue_id: u32, (from, to): Step) {
        match self.groups.get_mut(subscription) {
            Some(queues) => queues.entry(queue_id).or_insert((from, to)).1 = to,
            None => _ = self.groups.insert(subscription.clone(), [(queue_id, (from, to))].into()),
        }
    }

    pub(super) fn set_log_offset(&mut self, offset: PhysicalOffset) {
        self.log_offset = Some(offset);
    }

    fn to_stored(&self) -> StoredSteps {
        let signed = |offset: QueueOffset| offset.get().cast_signed();
        let mut stored = StoredSteps::new();
        for (subscription, queues) in &self.groups {
            let steps = queues.iter().map(|(id, &(from, to))| (id.cast_signed(), (from.map(signed), signed(to))));
            stored.insert(subscription.as_stored().to_owned(), steps.collect());
        }
        stored.extend(self.log_offset.map(|it| (LOG_OFFSET.to_owned(), [(0, (None, it.get().cast_signed()))].into())));
        stored
    }
}

/// Applies one line of the journal of position changes to `file`. Each change has a position's old and new value. A
/// change is ignored if the position in `file` differs from the old value, because mqsilo or a broker must then have
/// saved that position after the change was journaled.
fn apply_steps(steps: StoredSteps, file: &mut PositionFile) {
    let valid = |offset: i64| u64::try_from(offset).ok().map(QueueOffset::new);
    for (key, queues) in steps {
        for (queue_id, (from, to)) in queues {
            if key == LOG_OFFSET {
                file.set_log_offset(file.log_offset().max(to.cast_unsigned().into()));
            } else if let (Some(subscription), Ok(id), Some(to)) =
                (Subscription::parse(&key), queue_id.try_into(), valid(to))
                && file.position(&subscription, id) == from.and_then(valid)
            {
                file.table.entry(subscription).or_default().insert(id, to);
            }
        }
    }
}

/// Appends to the journal that belongs to one version of `consumerOffset.json`.
#[derive(Debug)]
pub(crate) struct Journal {
    /// The size of `consumerOffset.json`.
    file_bytes: u64,
    /// The size of the journal's lines so far, without the zeros after them.
    bytes: u64,
    /// The journal's file, which stays open from the second line on.
    file: Option<DataFile>,
}

impl Journal {
    /// Returns an empty journal of position changes. `text` is what has just been written to `consumerOffset.json`.
    pub(crate) fn after(text: &str) -> Self {
        Self { file_bytes: text.len() as u64, bytes: 0, file: None }
    }

    /// Durably appends the position changes in `steps` to the journal. Returns `None` and appends nothing if the caller
    /// should rewrite `consumerOffset.json` instead, because the journal would outgrow both that file and 8 KiB.
    pub(super) fn add(mut self, steps: &Steps, paths: &Paths) -> Result<Option<Self>> {
        let mut line = json::encode_line(&steps.to_stored())?.into_bytes();
        let bytes = self.bytes + line.len() as u64;
        if bytes > self.file_bytes.max(JOURNAL_GROWTH_BYTES) {
            return Ok(None);
        }
        if bytes > self.bytes.next_multiple_of(JOURNAL_GROWTH_BYTES) {
            line.resize((bytes.next_multiple_of(JOURNAL_GROWTH_BYTES) - self.bytes) as usize, 0);
        }
        if self.bytes == 0 {
            fs::replace(&paths.position_journal(), &paths.staging(), &line)?;
        } else {
            let file = self.file.take().map_or_else(|| DataFile::open_writable(&paths.position_journal()), Ok)?;
            let file = self.file.insert(file);
            file.write_at(&line, self.bytes)?;
            file.sync()?;
        }
        Ok(Some(Self { bytes, ..self }))
    }

    /// Returns true if `consumerOffset.json` fits in one sector, so that rewriting it costs no more than starting a
    /// journal does.
    pub(super) fn is_for_small_file(&self) -> bool {
        self.file_bytes <= 512
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

/// The raw contents of the journal. Read the journal before `consumerOffset.json`: a writer replaces that file before
/// it removes the journal, so this order misses no change.
pub(crate) struct StoredJournal(Vec<u8>);

impl StoredJournal {
    pub(crate) fn read(paths: &Paths) -> Result<Option<Self>> {
        let read = || fs::read(&paths.position_journal(), MAX_FILE_BYTES);
        let bytes = read()?;
        // A writer in another process may have added lines while the file was read. Zeros before them would then look
        // like damage.
        let has_gap = bytes.iter().flatten().skip_while(|&&byte| byte != 0).any(|&byte| byte != 0);
        Ok(if has_gap { read()? } else { bytes }.map(Self))
    }

    /// Applies the journal to `file`. Returns a warning if a line is damaged, unless it is the last line, which a crash
    /// can tear.
    pub(crate) fn apply_to(&self, file: &mut PositionFile, paths: &Paths) -> Option<String> {
        let len = self.0.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let lines: Vec<_> = self.0[..len].split_inclusive(|&byte| byte == b'\n').collect();
        let mut damaged = None;
        for (number, line) in (1..).zip(&lines) {
            match json::decode_line(line) {
                Some(steps) => apply_steps(steps, file),
                None if number < lines.len() => _ = damaged.get_or_insert(number),
                None => {}
            }
        }
        let path = paths.position_journal();
        damaged.map(|number| {
            format!("{}: line {number} is damaged, so a group may be at an older position", path.display())
        })
    }
}

/// Removes the journal of position changes. Call this after `consumerOffset.json` has been rewritten with all
/// positions. The removal must be durable, because loading applies a journaled change whenever the saved position
/// equals the change's old value. If a group were later reset to that value, a journal that reappeared after a crash
/// would move the group forward again.
pub(crate) fn remove_journal(paths: &Paths) -> Result<()> {
    fs::remove_file(&paths.position_journal())?;
    sync_dirs([paths.own()])
}
