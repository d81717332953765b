//! The changes to the groups' positions since `consumerOffset.json` was written, so that a commit need not write them
//! all. `docs/format.md` gives its layout.

use std::collections::{BTreeSet, HashMap};

use foldhash::fast::FixedState;
use segment::{DataFile, fs};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::broker::config::MAX_FILE_BYTES;
use crate::broker::offset_file::{OffsetFile, Offsets};
use crate::disk::paths::Paths;

/// A file that fits one sector is as quick to write as a line.
const MIN_BASE_BYTES: u64 = 512;

/// By `topic@group`. The removals come first.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct Changes {
    removed: BTreeSet<String>,
    moved: HashMap<String, Offsets, FixedState>,
}

impl Changes {
    pub(crate) fn note_removal(&mut self, key: String) {
        self.moved.remove(&key);
        self.removed.insert(key);
    }

    pub(crate) fn note_move(&mut self, key: &str, queue_id: i32, offset: i64) {
        match self.moved.get_mut(key) {
            Some(offsets) => _ = offsets.insert(queue_id, offset),
            None => _ = self.moved.insert(key.to_owned(), [(queue_id, offset)].into()),
        }
    }

    fn apply_to(self, file: &mut OffsetFile) {
        self.removed.iter().for_each(|key| _ = file.table.remove(key));
        self.moved.into_iter().for_each(|(key, offsets)| file.table.entry(key).or_default().extend(offsets));
    }
}

/// Adds to the journal of one version of the file.
#[derive(Debug)]
pub(crate) struct Journal {
    base_crc: u32,
    base_bytes: u64,
    bytes: u64,
}

impl Journal {
    /// For the file that was just written as `text`, and has no journal yet.
    pub(crate) fn after(text: &str) -> Self {
        Self { base_crc: crc32fast::hash(text.as_bytes()), base_bytes: text.len() as u64, bytes: 0 }
    }

    /// Durably adds `changes`. Returns `None` and adds nothing once writing the whole file costs no more.
    pub(crate) fn add(self, changes: &Changes, paths: &Paths) -> Result<Option<Self>> {
        let Ok(json) = serde_json::to_string(&(self.base_crc, changes)) else { return Ok(None) };
        let line = format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes()));
        let bytes = self.bytes + line.len() as u64;
        if self.base_bytes <= MIN_BASE_BYTES || bytes > self.base_bytes {
            return Ok(None);
        }
        if self.bytes == 0 {
            fs::replace(&paths.position_journal(), &paths.staging(), line.as_bytes())?;
        } else {
            let file = DataFile::open_writable(&paths.position_journal())?;
            file.write_at(line.as_bytes(), self.bytes)?;
            file.sync()?;
        }
        Ok(Some(Self { bytes, ..self }))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

/// A journal as it was read. Read it before the file: a writer replaces the file first, so no change is missed then.
pub(crate) struct StoredJournal(Vec<u8>);

impl StoredJournal {
    pub(crate) fn read(paths: &Paths) -> Result<Option<Self>> {
        Ok(fs::read(&paths.position_journal(), MAX_FILE_BYTES)?.map(Self))
    }

    /// Lines for another version of the file are left out: whoever wrote this one, we or a broker, came later. Returns a
    /// warning if a line is damaged, other than the last, which a crash can tear.
    pub(crate) fn apply_to(&self, file: &mut OffsetFile, paths: &Paths) -> Option<String> {
        let base_crc = crc32fast::hash(file.to_text().as_bytes());
        let lines: Vec<_> = self.0.split_inclusive(|&byte| byte == b'\n').collect();
        let mut damaged = None;
        for (number, line) in (1..).zip(&lines) {
            match parse(line) {
                Some((crc, changes)) if crc == base_crc => changes.apply_to(file),
                None if number < lines.len() => _ = damaged.get_or_insert(number),
                _ => {}
            }
        }
        let path = paths.position_journal();
        damaged.map(|number| {
            format!("{}: line {number} is damaged, so a group may be at an older position", path.display())
        })
    }
}

fn parse(line: &[u8]) -> Option<(u32, Changes)> {
    let (crc, json) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    serde_json::from_str(json).ok().filter(|_| u32::from_str_radix(crc, 16) == Ok(crc32fast::hash(json.as_bytes())))
}

/// Comes after the file is written. It is durable, since the file can get its old content again.
pub(crate) fn remove(paths: &Paths) -> Result<()> {
    fs::remove_file(&paths.position_journal())?;
    let mut unsynced = fs::Unsynced::default();
    unsynced.add_dir(paths.own());
    Ok(unsynced.sync()?)
}
