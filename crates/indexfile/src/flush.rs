//! Writes an index file's new entries, slots and header to disk, in an order that is safe to interrupt.

use std::sync::atomic::Ordering;

use segment::{DataFile, Words, fs};

use crate::file::IndexFile;
use crate::format::{COUNT_POSITION, HEADER_WORDS};
use crate::{Entry, Geometry, Header, Result, StoredFile};

/// The number of slots per block, one page. Only blocks with a changed slot are written. The first block also contains
/// the header, and so has fewer slots.
const BLOCK_SLOTS: u32 = 1024;
const HEADER_SLOTS: u32 = HEADER_WORDS as u32;
/// The maximum number of adjacent blocks that are combined into one write.
const MAX_RUN_BLOCKS: usize = 64;
/// With fewer new entries than this, a flush splits the huge page that they lie in. A burst of keys or the system's
/// read-ahead leaves huge pages behind, and each flush of a slow writer would write all 2 MiB of one.
const FEW_ENTRIES: u32 = 10_000;

pub(crate) fn flush(file: &IndexFile, geometry: Geometry, header: &Header) -> Result<()> {
    let synced = file.synced_count.load(Ordering::Relaxed);
    let count = header.index_count;
    let Some(words) = file.mapped.as_deref().filter(|_| count > synced) else { return Ok(()) };
    let stored = StoredFile { file: DataFile::open_writable(&file.path)?, geometry };

    let added = geometry.entry_word(synced)..geometry.entry_word(count);
    words.write_back(added.clone())?;
    words.sync(added.clone())?;
    if count - synced < FEW_ENTRIES {
        words.split_huge_page(added.end - 1);
    }
    // The write order matters if the process is killed and RocketMQ recovers the file. RocketMQ treats a hash slot that
    // points beyond the header's entry count as empty, which loses its keys, so write the count before the slots. It
    // reindexes only the records after the header's end offset, so write the rest of the header last, once the slots
    // lead to all records up to that offset.
    let early = Header { index_count: count, ..if synced == 1 { first_header(header) } else { stored.header()? } };
    let early_from = if synced == 1 { 0 } else { COUNT_POSITION };
    stored.file.write_at(&early.to_bytes()[early_from..], early_from as u64)?;
    write_changed_slots(file, &stored, words, synced..count)?;
    stored.file.write_at(&header.to_bytes(), 0)?;
    words.sync(0..geometry.entry_word(0))?;

    if let Some(dir) = file.path.parent().filter(|_| synced == 1) {
        fs::sync_dir(dir)?;
    }
    file.synced_count.store(count, Ordering::Relaxed);
    Ok(())
}

fn first_header(header: &Header) -> Header {
    Header { end_timestamp: header.begin_timestamp, end_physical_offset: header.begin_physical_offset, ..*header }
}

fn write_changed_slots(
    file: &IndexFile,
    stored: &StoredFile,
    words: &Words,
    added: std::ops::Range<u32>,
) -> Result<()> {
    let geometry = stored.geometry;
    let entry = |number: u32| Entry::load(words.as_slice(), geometry.entry_word(number));
    let blocks = (HEADER_SLOTS + geometry.slots()).div_ceil(BLOCK_SLOTS) as usize;
    let mut changed = vec![false; blocks];
    let mut unchanged = blocks;
    for entry in added.clone().filter_map(entry) {
        let block = (HEADER_SLOTS + geometry.slot_of(entry.hash)) / BLOCK_SLOTS;
        unchanged -= usize::from(!std::mem::replace(&mut changed[block as usize], true));
        if unchanged == 0 {
            break;
        }
    }
    // Fills `heads` with the values to write for the hash slots `first..end`. A checkpoint flushes millions of slots,
    // so for speed the work is split into simple loops that each cover the whole range.
    let load_heads = |first: usize, end: usize, heads: &mut Vec<u32>| {
        heads.clear();
        let recent_heads = file.recent_slots().get(first..end).unwrap_or_default();
        heads.extend(recent_heads.iter().map(|word| word.load(Ordering::Acquire)));
        heads.resize(end - first, 0);
        // A slot may point to an entry that the writer has added since this flush began, which is not durable yet.
        // Follow the `previous` fields back to the slot's newest entry that is, and write that number instead.
        if heads.iter().fold(0, |newest, &head| head.max(newest)) >= added.end {
            for head in heads.iter_mut() {
                while *head >= added.end {
                    *head = entry(*head).map_or(0, |entry| if entry.previous < *head { entry.previous } else { 0 });
                }
            }
        }
        let stored_heads = file.mapped_slots().get(first..).unwrap_or_default();
        for (head, word) in heads.iter_mut().zip(stored_heads).filter(|(head, _)| **head == 0) {
            *head = u32::from_be(word.load(Ordering::Acquire));
        }
    };
    let mut first = 0;
    let mut blocks_done = 0;
    let mut values = Vec::new();
    for run in changed.chunk_by(bool::eq).flat_map(|run| run.chunks(MAX_RUN_BLOCKS)) {
        blocks_done += run.len() as u32;
        let end = (blocks_done * BLOCK_SLOTS - HEADER_SLOTS).min(geometry.slots());
        if run[0] {
            load_heads(first as usize, end as usize, &mut values);
            stored.write_slots(first, &values)?;
        }
        first = end;
    }
    Ok(())
}
