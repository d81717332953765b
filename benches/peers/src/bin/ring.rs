//! The yardstick for the steady state: how fast can this disk take a synced log that is at its retention limit?
//!
//! One thread copies records into mapped segment files, one syncs them, and one creates the next file and deletes the
//! oldest. There are no checksums, queues or index. Usage: `ring NEW_DIR RECORD_BYTES TIMED_BYTES`.

use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use rustix::fs::{FallocateFlags, fallocate};

const SEGMENT_BYTES: usize = 64 << 20;
const KEPT_SEGMENTS: usize = 4;
const UNTIMED_SEGMENTS: usize = 2 * KEPT_SEGMENTS;
/// The writer asks for a sync each time it has written this much, and waits if the previous sync is still running.
const SYNC_BYTES: usize = 32 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [dir, record_bytes, timed_bytes] = &arguments[..] else {
        return Err("usage: ring NEW_DIR RECORD_BYTES TIMED_BYTES".into());
    };
    let (dir, record) = (Path::new(dir), vec![b'x'; record_bytes.parse()?]);
    let timed_segments = timed_bytes.parse::<usize>()?.div_ceil(SEGMENT_BYTES);
    fs::create_dir_all(dir)?;

    let (prepared, segments) = mpsc::sync_channel(0);
    let (to_sync, syncs) = mpsc::sync_channel(0);
    let started = thread::scope(|scope| {
        let preparer = scope.spawn(move || prepare(dir, UNTIMED_SEGMENTS + timed_segments, &prepared));
        let syncer = scope.spawn(move || syncs.iter().try_for_each(|file: File| file.sync_data()));
        let started = write(segments, &record, to_sync);
        [preparer, syncer].into_iter().try_for_each(|thread| thread.join().expect("a thread has panicked"))?;
        started
    })?;
    let rate = (timed_segments * SEGMENT_BYTES) as f64 / started.elapsed().as_secs_f64();
    println!(r#"{{"bytes_per_second":{rate}}}"#);
    Ok(())
}

/// Creates and maps each segment while the writer fills the previous one, and deletes those beyond the limit.
fn prepare(dir: &Path, count: usize, prepared: &SyncSender<(File, MmapMut)>) -> io::Result<()> {
    for number in 0..count {
        if let Some(oldest) = number.checked_sub(KEPT_SEGMENTS + 1) {
            fs::remove_file(dir.join(oldest.to_string()))?;
        }
        let file = File::create_new(dir.join(number.to_string()))?;
        fallocate(&file, FallocateFlags::empty(), 0, SEGMENT_BYTES as u64)?;
        // SAFETY: this program has just created the file, and nothing else changes or truncates it.
        let map = unsafe { MmapMut::map_mut(&file) }?;
        // Both are only hints, which an older kernel may refuse.
        _ = (map.advise(Advice::HugePage), map.advise(Advice::PopulateRead));
        prepared.send((file, map)).map_err(io::Error::other)?;
    }
    Ok(())
}

/// Fills every segment with copies of `record`, and returns the time at which the first timed segment was begun.
fn write(segments: Receiver<(File, MmapMut)>, record: &[u8], to_sync: SyncSender<File>) -> io::Result<Instant> {
    let mut started = Instant::now();
    for (number, (file, mut map)) in segments.into_iter().enumerate() {
        if number == UNTIMED_SEGMENTS {
            started = Instant::now();
        }
        for part in map.chunks_mut(SYNC_BYTES) {
            part.chunks_exact_mut(record.len()).for_each(|place| place.copy_from_slice(record));
            to_sync.send(file.try_clone()?).map_err(io::Error::other)?;
        }
    }
    Ok(started)
}
