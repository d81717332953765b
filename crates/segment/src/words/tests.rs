use std::sync::atomic::Ordering::Relaxed;

use super::*;

#[test]
fn threads_share_words_that_start_as_zeros() {
    let words = Words::zeroed(3).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| words.as_slice()[2].fetch_add(21, Relaxed));
        }
    });
    assert!(words.as_slice().iter().map(|word| word.load(Relaxed)).eq([0, 0, 42]));
}

#[test]
fn no_words_at_all_are_an_empty_slice() {
    assert!(Words::zeroed(0).unwrap().as_slice().is_empty());
}

#[test]
fn a_count_whose_bytes_overflow_is_refused() {
    assert!(Words::zeroed(usize::MAX / WORD_BYTES + 2).is_err());
    assert!(Words::zeroed(3).unwrap().reserve(usize::MAX / WORD_BYTES + 2).is_err());
}

#[test]
#[cfg(all(target_os = "linux", not(miri)))]
fn a_hole_on_tmpfs_is_readable_only_once_it_has_space() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let words = Words::map(&DataFile::stage(dir.path(), 4 << 20).unwrap()).unwrap();
    assert!(!words.is_readable(1));
    words.reserve_only(600_000..600_001).unwrap();
    assert!(words.is_readable(600_001));
}
