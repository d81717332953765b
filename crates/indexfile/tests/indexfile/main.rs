//! The crate through its public API, on real files.

mod damage;
mod filters;
mod frequent_keys;
mod geometry;
mod model;
mod putting;
mod rocketmq;

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use indexfile::{Geometry, Index, IndexWriter, Options, PhysicalOffset, Timestamp};
use tempfile::TempDir;

const SLOTS: u32 = 4;
/// A file holds one key less.
const ENTRIES: u32 = 11;
/// More hashes than slots, so that chains mix them.
const HASHES: u32 = 6;

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn with_keys(count: u64) -> Self {
        let fixture = Self::new();
        let mut writer = fixture.open();
        put(&mut writer, 0..count);
        writer.sync().unwrap();
        fixture
    }

    fn dir(&self) -> PathBuf {
        self.0.path().join("index")
    }

    fn defaults(&self) -> Options {
        Options::new(self.0.path().join("staging"))
    }

    fn options(&self) -> Options {
        self.defaults().slots(SLOTS).entries(ENTRIES)
    }

    fn open(&self) -> IndexWriter {
        self.options().open(self.dir()).unwrap()
    }

    fn read_only(&self) -> IndexWriter {
        self.options().read_only(true).open(self.dir()).unwrap()
    }

    fn files(&self) -> Vec<PathBuf> {
        files_in(&self.dir())
    }

    fn overwrite(&self, file: usize, position: u64, bytes: &[u8]) {
        std::fs::File::options().write(true).open(&self.files()[file]).unwrap().write_all_at(bytes, position).unwrap();
    }
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = std::fs::read_dir(dir).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    files
}

fn geometry() -> Geometry {
    Geometry::new(SLOTS, ENTRIES).unwrap()
}

fn position(number: u64) -> PhysicalOffset {
    PhysicalOffset::new(1000 + number * 100)
}

fn hash(number: u64) -> u32 {
    number as u32 % HASHES
}

fn time(number: u64) -> Timestamp {
    Timestamp::from_millis(10_000 + number as i64 * 1000)
}

fn put(writer: &mut IndexWriter, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| writer.put(hash(number), position(number), time(number)).unwrap());
}

fn find(index: &Index, hash: u32) -> Vec<PhysicalOffset> {
    index.lookup(hash, Timestamp::MIN..=Timestamp::MAX).map(Result::unwrap).collect()
}

#[track_caller]
fn assert_holds(writer: &IndexWriter, numbers: std::ops::Range<u64>) {
    for wanted in 0..HASHES {
        let expected: Vec<_> = numbers.clone().rev().filter(|&number| hash(number) == wanted).map(position).collect();
        assert_eq!(find(writer.index(), wanted), expected, "hash {wanted}");
    }
}
