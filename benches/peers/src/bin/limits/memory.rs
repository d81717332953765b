//! The experiments whose limit is the processor's wait for memory.

use std::hint::{black_box, select_unpredictable};
use std::io;
use std::path::Path;
use std::sync::Mutex;

use memmap2::{Advice, MmapMut};

use crate::{RECORD_BYTES, allocated_file, map, rate};

/// Copies each record to a log, and adds it to a chained hash table of an index file's size. With a `lookups` of 1, the
/// key's chain is searched first, as for a dedup id.
pub fn dedup(dir: &Path, lookups: usize, operations: usize) -> io::Result<f64> {
    const SLOTS: usize = 5_000_000;
    let (mut log, mut slots) = (touched_log(dir, operations)?, huge_pages(4 * SLOTS)?);
    let mut entries = huge_pages(20 * (operations + 1))?;
    let (slots, entries) = (slots.as_chunks_mut::<4>().0, entries.as_chunks_mut::<4>().0.as_chunks_mut::<5>().0);
    Ok(rate(operations, |number| {
        let hash = random(number) as u32;
        let slot = &mut slots[hash as usize % SLOTS];
        prefetch(slot);
        let mut at = if lookups > 0 { u32::from_ne_bytes(*slot) as usize } else { 0 };
        while at > 0 && entries[at][0] != hash.to_ne_bytes() {
            at = u32::from_ne_bytes(entries[at][4]) as usize;
        }
        black_box(at);
        write_record(&mut log, number);
        (entries[number + 1][0], entries[number + 1][4]) = (hash.to_ne_bytes(), *slot);
        *slot = (number as u32 + 1).to_ne_bytes();
    }))
}

/// Copies each record to a log, and pushes an entry onto a random one of `queues` buffers, each behind its own lock.
pub fn queues(dir: &Path, queues: usize, operations: usize) -> io::Result<f64> {
    const BUFFERED_ENTRIES: usize = 512;
    let mut log = touched_log(dir, operations)?;
    let buffers = Vec::from_iter((0..queues).map(|_| Box::new(Mutex::new(vec![[1u8; 20]; BUFFERED_ENTRIES]))));
    Ok(rate(operations, |number| {
        write_record(&mut log, number);
        let mut buffer = buffers[random(number) as usize % queues].lock().expect("there is only one thread");
        if buffer.len() == BUFFERED_ENTRIES {
            buffer.clear();
        }
        buffer.push([number as u8; 20]);
    }))
}

/// Computes the CRC of every record in a cached log, for one of 16 queues after another. With more `tags` than one,
/// there is a pass for each tag, which skips the records of the others.
pub fn read(dir: &Path, tags: usize, operations: usize) -> io::Result<f64> {
    const QUEUES: usize = 16;
    const PREFETCH_ENTRIES: usize = 6;
    let log = touched_log(dir, operations)?;
    let records = log.as_chunks::<RECORD_BYTES>().0;
    let mut entries = Vec::from_iter((0..operations).map(|number| (number, (random(number) >> 32) as usize % tags)));
    entries.sort_by_key(|&(number, _)| random(number) as usize % QUEUES);
    let hasher = crc32fast::Hasher::new();
    let passes = rate(tags, |wanted| {
        for window in entries.windows(PREFETCH_ENTRIES) {
            let ((number, tag), (ahead, its_tag)) = (window[0], window[PREFETCH_ENTRIES - 1]);
            prefetch(&records[select_unpredictable(its_tag == wanted, ahead, 0)]);
            if tag == wanted {
                let mut hasher = hasher.clone();
                hasher.update(&records[number]);
                black_box(hasher.finalize());
            }
        }
    });
    Ok(passes / tags as f64 * operations as f64)
}

/// Reads one random block in each of `files` mapped files, which have the size of a filter for 200,000 keys.
pub fn filters(dir: &Path, files: usize, operations: usize) -> io::Result<f64> {
    const BLOCKS: usize = 12_500;
    let mut maps = Vec::new();
    for number in 0..files {
        let mut filter = map(&allocated_file(&dir.join(number.to_string()), 32 * BLOCKS)?, Advice::Random)?;
        filter.fill(1);
        maps.push(filter);
    }
    Ok(rate(operations, |number| {
        let block = 32 * (random(number) as usize % BLOCKS);
        maps.iter().for_each(|filter| prefetch(&filter[block..=block]));
        black_box(maps.iter().fold(0, |all, filter| all ^ filter[block]));
    }))
}

/// Returns a mapped log whose pages exist already, so that no page fault is timed.
fn touched_log(dir: &Path, records: usize) -> io::Result<MmapMut> {
    let mut log = map(&allocated_file(&dir.join("log"), records * RECORD_BYTES)?, Advice::HugePage)?;
    log.fill(1);
    Ok(log)
}

fn huge_pages(bytes: usize) -> io::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(bytes)?;
    _ = memory.advise(Advice::HugePage);
    memory.fill(0);
    Ok(memory)
}

/// Writes a record and its CRC, which stands for the work that the processor can overlap with a prefetch.
fn write_record(log: &mut [u8], number: usize) {
    let mut record = [number as u8; RECORD_BYTES];
    let crc = crc32fast::hash(&record[4..]);
    record[..4].copy_from_slice(&crc.to_be_bytes());
    log[number * RECORD_BYTES..][..RECORD_BYTES].copy_from_slice(&record);
}

/// Returns the same well-mixed number for the same `seed`.
fn random(seed: usize) -> u64 {
    let mix = |value: u64| {
        let product = u128::from(value) * 0x9E37_79B9_7F4A_7C15;
        (product >> 64) as u64 ^ product as u64
    };
    mix(mix(seed as u64 + 1))
}

fn prefetch(bytes: &[u8]) {
    for _line in bytes.iter().step_by(64).chain(bytes.last()) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has this instruction, which changes nothing and never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch(std::ptr::from_ref(_line).cast(), std::arch::x86_64::_MM_HINT_T0);
        }
    }
}
