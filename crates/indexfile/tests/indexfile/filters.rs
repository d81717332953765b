use super::*;

const KEYS: u64 = 35;
const FULL_FILES: usize = 3;

fn filter_dir(fixture: &Fixture) -> PathBuf {
    fixture.0.path().join("filters")
}

fn open(fixture: &Fixture) -> IndexWriter {
    fixture.options().filter_dir(filter_dir(fixture)).open(fixture.dir()).unwrap()
}

/// Looks up absent keys, and returns how many filters that calls for.
fn add_filters(writer: &IndexWriter) -> usize {
    (HASHES..HASHES + 20).for_each(|absent| assert_eq!(find(writer.index(), absent), []));
    std::iter::from_fn(|| writer.index().add_filter().unwrap().then_some(())).count()
}

#[test]
fn only_full_files_in_which_lookups_fail_get_a_filter_and_it_spares_the_next() {
    let fixture = Fixture::with_keys(KEYS);
    let writer = open(&fixture);
    assert!(!writer.index().add_filter().unwrap());
    assert_eq!(add_filters(&writer), FULL_FILES);
    assert_eq!(add_filters(&writer), 0);
    assert_holds(&writer, 0..KEYS);

    // An entry that appears behind the filter's back shows that the chain is no longer walked.
    let absent = hash(0) + 100 * SLOTS;
    fixture.overwrite(0, geometry().entry_position(1), &absent.to_be_bytes());
    assert_eq!(find(writer.index(), absent), []);
    assert_eq!(find(fixture.read_only().index(), absent), [position(0)]);
}

#[test]
fn no_damage_to_a_filter_hides_a_key_and_the_filter_is_built_again() {
    let fixture = Fixture::with_keys(KEYS);
    add_filters(&open(&fixture));
    let [path, other, ..] = &files_in(&filter_dir(&fixture))[..] else { panic!("there are no filters") };
    let sound = std::fs::read(path).unwrap();
    let flipped = (0..sound.len() * 8).map(|bit| {
        let mut bytes = sound.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    for damaged in flipped.chain([vec![0; sound.len()], sound[..8].to_vec(), std::fs::read(other).unwrap()]) {
        std::fs::write(path, damaged).unwrap();
        let writer = open(&fixture);
        for _ in 0..2 {
            add_filters(&writer);
            assert_holds(&writer, 0..KEYS);
        }
        assert_eq!(std::fs::read(path).unwrap(), sound);
    }
}

#[test]
fn a_filter_goes_with_its_file() {
    let fixture = Fixture::with_keys(KEYS);
    let writer = open(&fixture);
    add_filters(&writer);
    writer.index().remove_expired(position(10)).unwrap();
    assert_eq!(files_in(&filter_dir(&fixture)).len(), FULL_FILES - 1);

    drop(writer);
    std::fs::remove_file(&fixture.files()[0]).unwrap();
    open(&fixture);
    assert_eq!(files_in(&filter_dir(&fixture)).len(), FULL_FILES - 2);
}

#[test]
fn prefetching_names_the_newest_position_of_each_key_that_is_there() {
    let fixture = Fixture::with_keys(21);
    let mut writer = open(&fixture);
    put(&mut writer, 21..23);
    add_filters(&writer);
    let mut found = writer.index().prefetch(&[hash(22), 99, hash(20), hash(17)]);
    found.sort();
    assert_eq!(found, [17, 20, 22].map(position));
}
