//! Damages one file of a stopped node. Each function returns a description of the damage, for the log.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fastrand::Rng;
use mqsilo::Store;
use mqsilo_benches::member::VALUES;

use crate::tree;

/// The folders from which a file is chosen. The commit log and the Raft log are listed twice, so that they are damaged
/// most often however many other files there are.
const FOLDERS: [&str; 8] =
    ["commitlog", "commitlog", "mqsilo/cluster/raft", "mqsilo/cluster/raft/log", "consumequeue", "index", "config", ""];

pub fn cut(data: &Path, rng: &mut Rng) -> Result<String> {
    let (path, at, _) = pick_byte(data, rng)?;
    let file = File::options().write(true).open(&path)?;
    let len = file.metadata()?.len();
    file.set_len(at)?;
    // A file system that loses writes can still keep the file's length, so sometimes extend it again with zeros.
    let keeps_len = rng.bool();
    file.set_len(if keeps_len { len } else { at })?;
    Ok(format!("{} is {} from byte {at}", path.display(), if keeps_len { "zero" } else { "cut" }))
}

pub fn flip(data: &Path, rng: &mut Rng) -> Result<String> {
    let (path, at, byte) = pick_byte(data, rng)?;
    File::options().write(true).open(&path)?.write_all_at(&[byte ^ 1 << rng.u8(..8)], at)?;
    Ok(format!("{} has a flipped bit in byte {at}", path.display()))
}

/// Flips a bit in one of the values that this node's log holds. Nodes with a different `place` among `count` never
/// choose the same value.
pub fn flip_in_message(data: &Path, place: usize, count: usize, rng: &mut Rng) -> Result<String> {
    let store = Store::open_read_only(data)?;
    let chosen = store.read_topic(VALUES).skip(place).step_by(count).take(rng.usize(1..50)).last();
    let Some(message) = chosen.transpose()? else { return Ok(format!("{} has no value", data.display())) };
    let (segment_bytes, within) = (store.stats()?.segment_bytes, rng.usize(..message.bytes().len()));
    let offset = message.physical_offset().get() + within as u64;
    let (path, at) = (data.join(format!("commitlog/{:020}", offset - offset % segment_bytes)), offset % segment_bytes);
    File::options().write(true).open(&path)?.write_all_at(&[message.bytes()[within] ^ 1 << rng.u8(..8)], at)?;
    Ok(format!("{} has a flipped bit in byte {at}", path.display()))
}

/// Chooses a random byte in the used part of a random file. Returns the file, the byte's position and its value.
fn pick_byte(data: &Path, rng: &mut Rng) -> Result<(PathBuf, u64, u8)> {
    loop {
        let mut files = tree::files(&data.join(rng.choice(FOLDERS).context("no folder")?))?;
        files.retain(|path| path.iter().skip(data.iter().count()).all(|part| part != "saved"));
        let Some(path) = rng.choice(files) else { continue };
        let bytes = fs::read(&path)?;
        if let Some(last) = bytes.iter().rposition(|&byte| byte != 0) {
            let at = if rng.u8(..4) == 0 { last.saturating_sub(rng.usize(..300)) } else { rng.usize(..=last) };
            return Ok((path, at as u64, bytes[at]));
        }
    }
}
