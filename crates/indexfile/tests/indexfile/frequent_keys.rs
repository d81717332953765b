use super::*;

const KEYS: u64 = 12_000;
const HOT: u32 = 1;
/// The records before this one have their times in any order.
const ORDERED_FROM: u64 = 500;

/// The frequent key has a long pause, in which only the scan or only the chain gets on quickly.
fn hash_of(number: u64) -> u32 {
    if number.is_multiple_of(3) || (2_000..7_000).contains(&number) { 2 + number as u32 % 7 } else { HOT }
}

fn time_of(number: u64) -> Timestamp {
    Timestamp::from_millis(if number < ORDERED_FROM { number * 7919 % 5_000 } else { 5_000 + number / 2 * 3 } as i64)
}

fn number_at(offset: PhysicalOffset) -> u64 {
    (offset.get() - position(0).get()) / 100
}

fn options(fixture: &Fixture) -> Options {
    fixture.options().entries(KEYS as u32 + 2)
}

fn put_keys(writer: &mut IndexWriter, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| writer.put(hash_of(number), position(number), time_of(number)).unwrap());
}

/// The three newest records up to `at`, and how many records were read to find them.
fn newest(index: &Index, at: Timestamp) -> (Vec<u64>, u32) {
    let reads = std::cell::Cell::new(0);
    let read = |offset| {
        reads.set(reads.get() + 1);
        time_of(number_at(offset))
    };
    let mut lookup = index.lookup(HOT, Timestamp::MIN..=at);
    let candidates = std::iter::from_fn(|| lookup.next_ordered(position(ORDERED_FROM), |offset| Some(read(offset))));
    let found = candidates.map(Result::unwrap).filter(|&offset| read(offset) <= at).map(number_at).take(3).collect();
    (found, reads.get())
}

#[track_caller]
fn assert_answers(index: &Index, most_reads: u32) {
    for millis in (-1..24_000).step_by(97) {
        let at = Timestamp::from_millis(millis);
        let expected: Vec<_> = (0..KEYS).rev().filter(|&it| hash_of(it) == HOT && time_of(it) <= at).take(3).collect();
        let (found, reads) = newest(index, at);
        assert_eq!(found, expected, "at {millis}");
        assert!(reads <= most_reads || at < time_of(ORDERED_FROM + 10), "{reads} records were read at {millis}");
    }
}

#[test]
fn an_early_time_is_found_by_a_search_wherever_the_entries_are_kept() {
    for (stored, is_read_only) in [(0, false), (9_000, false), (KEYS, false), (0, true), (9_000, true), (KEYS, true)] {
        let fixture = Fixture::new();
        let mut writer = options(&fixture).open(fixture.dir()).unwrap();
        put_keys(&mut writer, 0..stored);
        writer.sync().unwrap();
        drop(writer);
        let mut writer = options(&fixture).read_only(is_read_only).open(fixture.dir()).unwrap();
        put_keys(&mut writer, stored..KEYS);
        assert_answers(writer.index(), 40);
    }
}

#[test]
fn other_keys_entries_with_damaged_times_hide_nothing() {
    let fixture = Fixture::new();
    let mut writer = options(&fixture).open(fixture.dir()).unwrap();
    put_keys(&mut writer, 0..KEYS);
    for number in (0..KEYS).filter(|&number| hash_of(number) != HOT) {
        let seconds_position = writer.index().geometry().entry_position(number as u32 + 1) + 12;
        fixture.overwrite(0, seconds_position, &[1]);
    }
    assert_answers(writer.index(), u32::MAX);
}
