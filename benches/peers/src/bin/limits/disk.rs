//! The experiments whose limit is waiting for the disk or for the scheduler.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;
use std::time::Instant;

use memmap2::Advice;

use crate::{RECORD_BYTES, allocated_file, map};

/// The best case of a group commit: each of `threads` threads writes a record and sleeps, and the last one syncs for
/// all of them.
pub fn threads(dir: &Path, threads: usize, operations: usize) -> io::Result<f64> {
    let file = allocated_file(&dir.join("log"), operations * RECORD_BYTES)?;
    let (rounds, written, synced) = (operations.div_ceil(threads), Mutex::new(0), Barrier::new(threads));
    let append = || {
        let mut count = written.lock().expect("no thread panics");
        file.write_all_at(&[1; RECORD_BYTES], (*count * RECORD_BYTES) as u64)?;
        *count += 1;
        if *count % threads == 0 { file.sync_data() } else { Ok(()) }
    };
    // Every thread must reach the barrier in every round, also after an error.
    let write = || (0..rounds).map(|_| (append(), synced.wait()).0).reduce(Result::and).unwrap_or(Ok(()));
    let started = Instant::now();
    thread::scope(|scope| {
        let writers = Vec::from_iter((0..threads).map(|_| scope.spawn(write)));
        writers.into_iter().try_for_each(|writer| writer.join().expect("no thread panics"))
    })?;
    Ok((rounds * threads) as f64 / started.elapsed().as_secs_f64())
}

/// A ring under a hard limit of 256 MiB: the writer deletes the oldest segment only when it needs the room. Beside each
/// segment it writes `small_files` files, which stand for queues, and at each checkpoint it waits for their syncs.
pub fn budget(dir: &Path, small_files: usize, operations: usize) -> io::Result<f64> {
    const SEGMENT_BYTES: usize = 8 << 20;
    const KEPT_SEGMENTS: usize = 24;
    const SEGMENTS_PER_CHECKPOINT: usize = 12;
    /// The queue entry and the index entry of each record in a segment.
    const DERIVED_BYTES: usize = SEGMENT_BYTES / RECORD_BYTES * 40;

    let timed_segments = (operations * RECORD_BYTES).div_ceil(SEGMENT_BYTES);
    let (to_sync, syncs) = mpsc::sync_channel::<File>(SEGMENTS_PER_CHECKPOINT);
    let syncer = thread::spawn(move || syncs.iter().try_for_each(|file| file.sync_data()));
    let (mut started, mut unsynced) = (Instant::now(), Vec::new());
    for number in 0..2 * KEPT_SEGMENTS + timed_segments {
        if number == 2 * KEPT_SEGMENTS {
            started = Instant::now();
        }
        if let Some(oldest) = number.checked_sub(KEPT_SEGMENTS) {
            fs::remove_dir_all(dir.join(oldest.to_string()))?;
        }
        let newest = dir.join(number.to_string());
        fs::create_dir(&newest)?;
        let segment = allocated_file(&newest.join("log"), SEGMENT_BYTES)?;
        map(&segment, Advice::HugePage)?.fill(1);
        to_sync.send(segment.try_clone()?).map_err(io::Error::other)?;
        unsynced.push(segment);
        for name in 0..small_files {
            let file = File::create_new(newest.join(name.to_string()))?;
            file.write_all_at(&vec![1; DERIVED_BYTES / small_files], 0)?;
            unsynced.push(file);
        }
        if number % SEGMENTS_PER_CHECKPOINT == 0 {
            unsynced.drain(..).try_for_each(|file| file.sync_data())?;
        }
    }
    drop(to_sync);
    syncer.join().expect("no thread panics")?;
    Ok((timed_segments * SEGMENT_BYTES / RECORD_BYTES) as f64 / started.elapsed().as_secs_f64())
}
