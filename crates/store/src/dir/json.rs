//! Parses the JSON files in `config`, and falls back on their `.bak` files in the same way as a broker.

use std::path::{Path, PathBuf};

use segment::fs;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{LMQ_POSITIONS, POSITIONS};
use crate::{Error, ErrorKind, Result};

/// The size limit of a JSON file. It is enough for about a million topics or positions.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

pub(crate) const TOPICS: &str = "topics.json";
pub(crate) const GROUPS: &str = "subscriptionGroup.json";
pub(crate) const FILTERS: &str = "consumerFilter.json";
pub(crate) const DELAY_POSITIONS: &str = "delayOffset.json";

/// The databases in `config` in which a broker can keep its topics, its groups and their positions.
pub(crate) const TABLE_DATABASES: [&str; 5] =
    ["config/topics", "config/subscriptionGroups", "config/consumerOffsets", "config/metadata", "config/rdb"];

/// The result of loading a JSON file or its `.bak` file, as a broker would.
#[derive(Debug)]
pub(crate) struct Loaded<T> {
    /// `Ok(None)` if neither file exists. An error if a file exists but neither can be parsed, or if the broker keeps
    /// the table in RocksDB.
    pub(crate) content: Result<Option<T>>,
    /// The path of the `.bak` file, if the content came from that file.
    pub(crate) backup: Option<PathBuf>,
    /// The damage that was found, if any. A main file that is missing or empty beside a valid `.bak` file does not
    /// count as damaged, because a broker leaves that state while it saves the file.
    pub(crate) damage: Option<Error>,
}

/// Loads the file `name` from the directory `config`. Fails only if a file cannot be read. Parse errors are reported in
/// the returned [`Loaded`].
pub(crate) fn load<T: DeserializeOwned>(config: &Path, name: &str) -> Result<Loaded<T>> {
    let path = config.join(name);
    if let Some(database) = database_of(config, name)? {
        let cause = format!(
            "the broker keeps this table in RocksDB (configManagerVersion or storeType), in {}, which mqsilo cannot read",
            database.display()
        );
        return Ok(Loaded {
            content: Err(Error::in_file(ErrorKind::Unsupported, &path, cause)),
            backup: None,
            damage: None,
        });
    }
    let (damage, is_empty) = match fs::read(&path, MAX_FILE_BYTES)? {
        Some(bytes) => match parse(&path, &bytes) {
            Ok(content) => return Ok(Loaded { content: Ok(Some(content)), backup: None, damage: None }),
            Err(damage) => (Some(damage), bytes.is_empty()),
        },
        None => (None, true),
    };
    let backup = backup_of(&path);
    Ok(match fs::read(&backup, MAX_FILE_BYTES)?.map(|bytes| parse(&backup, &bytes)).transpose() {
        Ok(Some(content)) => {
            Loaded { content: Ok(Some(content)), backup: Some(backup), damage: damage.filter(|_| !is_empty) }
        }
        other => {
            let damage = damage.or(other.err());
            Loaded { content: damage.clone().map_or(Ok(None), Err), backup: None, damage }
        }
    })
}

pub(crate) fn is_positions(name: &str) -> bool {
    [POSITIONS, LMQ_POSITIONS].contains(&name)
}

pub(crate) fn backup_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".bak");
    name.into()
}

/// Returns the RocksDB database that holds the table of the JSON file `name`, if there is one. A broker uses a database
/// with `configManagerVersion=v2` or a RocksDB store type, and the JSON file is then at best an old copy.
fn database_of(config: &Path, name: &str) -> Result<Option<PathBuf>> {
    let [topics, groups, positions, shared @ ..] = TABLE_DATABASES;
    let own = match name {
        TOPICS => topics,
        POSITIONS | LMQ_POSITIONS => positions,
        GROUPS => groups,
        _ => return Ok(None),
    };
    for dir in [own].iter().chain(&shared).map(|dir| config.with_file_name(dir)) {
        if fs::is_dir(&dir)? && fs::is_file(&dir.join("CURRENT"))? {
            return Ok(Some(dir));
        }
    }
    Ok(None)
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(&to_strict_json(bytes)).map_err(|cause| {
        let damaged = |problem: &str| Error::in_file(ErrorKind::Damaged, path, problem);
        if bytes.trim_ascii().is_empty() {
            damaged("this file is empty")
        } else if bytes.iter().all(|&byte| byte == 0) {
            damaged("this file holds only zeros")
        } else {
            damaged(&format!("this is not what a broker writes here: {cause}")).with_source(cause)
        }
    })
}

/// Converts a broker's JSON to standard JSON. A broker writes numeric keys without quotes, and accepts a comma after
/// the last member of an object.
fn to_strict_json(mut rest: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(rest.len());
    while let Some(&first) = rest.first() {
        let is_bare = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-._".contains(byte);
        let len =
            if first == b'"' { string_len(rest) } else { rest.iter().take_while(|&byte| is_bare(byte)).count().max(1) };
        let (token, after) = rest.split_at(len);
        let next = || after.trim_ascii_start().first().copied();
        if is_bare(&first) && next() == Some(b':') {
            json.extend([b"\"", token, b"\""].concat());
        } else if first != b',' || next() != Some(b'}') {
            json.extend(token);
        }
        rest = after;
    }
    json
}

/// Returns the length of the string literal at the start of `text`, including both quotes. If the closing quote is
/// missing, returns the length of `text`.
fn string_len(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        at += if byte == b'\\' { 2 } else { 1 };
        if byte == b'"' {
            break;
        }
    }
    at.min(text.len())
}

/// Encodes `value` as one line: a CRC-32 in hex, a space, and the JSON that the CRC covers.
pub(crate) fn encode_line(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value).map_err(|cause| Error::wrap(ErrorKind::InvalidInput, cause))?;
    Ok(format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())))
}

/// Decodes a line that [`encode_line`] wrote. Returns `None` if the line is torn or damaged.
pub(crate) fn decode_line<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let (crc, json) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    serde_json::from_str(json).ok().filter(|_| u32::from_str_radix(crc, 16) == Ok(crc32fast::hash(json.as_bytes())))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const BROKER: &str = "{\n\t\"note\":[\"1:,}\\\"\"],\n\t\"offsetTable\":{\n\t\t\"t@g\":{0:21,-1 :23,\n\t\t}\n\t}\n}";

    fn parsed(text: &str) -> Result<Value> {
        parse(Path::new("file"), text.as_bytes())
    }

    #[test]
    fn bare_keys_are_read_and_strings_are_left_alone() {
        assert_eq!(parsed(BROKER).unwrap(), json!({"note": ["1:,}\""], "offsetTable": {"t@g": {"0": 21, "-1": 23}}}));
    }

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        let saved = format!("\u{feff}{}\r\n\r\n", BROKER.replace('\n', "\r\n"));
        assert_eq!(parsed(&saved).unwrap(), parsed(BROKER).unwrap());
    }

    #[test]
    fn a_file_cut_short_anywhere_is_refused() {
        (0..BROKER.len()).for_each(|len| assert!(parsed(&BROKER[..len]).is_err(), "{len}"));
    }

    #[test]
    fn an_error_names_the_line() {
        assert!(parsed("{\n\"offsetTable\":{\n\"t@g\":{0:x}}}").unwrap_err().to_string().contains("line 3"));
    }
}
