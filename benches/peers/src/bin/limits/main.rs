//! Small programs without mqsilo, each of which has only the work that limits one of mqsilo's rates.
//!
//! Usage: `limits NEW_DIR EXPERIMENT SIZE OPERATIONS`. Each experiment says what its size means.

mod disk;
mod memory;

use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use rustix::fs::{FallocateFlags, fallocate};

/// The size of a unit of the varied workload with a body of 128 bytes.
const RECORD_BYTES: usize = 284;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [dir, experiment, size, operations] = &arguments[..] else {
        return Err("usage: limits NEW_DIR EXPERIMENT SIZE OPERATIONS".into());
    };
    let run = match experiment.as_str() {
        "dedup" => memory::dedup,
        "queues" => memory::queues,
        "read" => memory::read,
        "filters" => memory::filters,
        "threads" => disk::threads,
        "budget" => disk::budget,
        other => return Err(format!("there is no experiment {other:?}").into()),
    };
    fs::create_dir_all(dir)?;
    println!(r#"{{"per_second":{}}}"#, run(Path::new(dir), size.parse()?, operations.parse()?)?);
    Ok(())
}

/// Returns how many times a second `operation` runs.
fn rate(operations: usize, operation: impl FnMut(usize)) -> f64 {
    let started = Instant::now();
    (0..operations).for_each(operation);
    operations as f64 / started.elapsed().as_secs_f64()
}

fn allocated_file(path: &Path, bytes: usize) -> io::Result<File> {
    let file = File::create_new(path)?;
    fallocate(&file, FallocateFlags::empty(), 0, bytes as u64)?;
    Ok(file)
}

fn map(file: &File, advice: Advice) -> io::Result<MmapMut> {
    // SAFETY: this program has just created the file, and nothing else changes or truncates it.
    let map = unsafe { MmapMut::map_mut(file) }?;
    // This is only a hint, which an older kernel may refuse.
    _ = map.advise(advice);
    Ok(map)
}
