//! Among many groups or queues a commit writes only what it changes, and a broker still finds every position.

use std::fs;
use std::path::PathBuf;

#[cfg(feature = "check")]
use mqsilo::Repair;
use mqsilo::{Message, ResetTo, Store};

use crate::files;
use crate::orders::{self, TOPIC};
use crate::scratch::{Scratch, eventually, idle};

const GROUPS: usize = 100;

fn brokers_file(scratch: &Scratch) -> PathBuf {
    scratch.path().join("config/consumerOffset.json")
}

fn journal(scratch: &Scratch) -> PathBuf {
    scratch.path().join("mqsilo/positions")
}

/// No thread empties the journal while a test looks at it.
fn open(scratch: &Scratch) -> Store {
    idle().background_threads(false).open(scratch.path()).unwrap()
}

fn commit(store: &Store, group: usize, next: u64) {
    store.group(&format!("g{group}")).unwrap().commit_offset(TOPIC, 0, next.into()).unwrap();
}

fn positions(store: &Store) -> [Option<u64>; 4] {
    [0, 1, 2, 3].map(|group| Some(store.group(&format!("g{group}")).unwrap().position(TOPIC, 0)?.get()))
}

/// What a broker would load, which knows nothing of the journal.
fn positions_for_broker(scratch: &Scratch) -> [Option<u64>; 4] {
    let text = fs::read_to_string(brokers_file(scratch)).unwrap();
    [0, 1, 2, 3].map(|group| text.split_once(&format!("\"{TOPIC}@g{group}\":{{0:"))?.1.split_once('}')?.0.parse().ok())
}

const IN_FILE: [Option<u64>; 4] = [Some(1); 4];
const COMMITTED: [Option<u64>; 4] = [Some(2), Some(5), Some(3), Some(7)];

/// Has [`IN_FILE`] in the broker's file, and the way to [`COMMITTED`] in the journal.
fn with_journal(scratch: &Scratch) -> Store {
    let store = open(scratch);
    orders::append(&store, 0..200);
    (0..GROUPS).for_each(|group| commit(&store, group, 1));
    store.close().unwrap();
    let store = open(scratch);
    commit(&store, GROUPS, 1);
    commit(&store, 0, 2);
    commit(&store, 1, 5);
    commit(&store, 2, 3);
    commit(&store, 3, 7);
    assert_eq!(positions_for_broker(scratch), IN_FILE);
    store
}

#[test]
#[cfg(feature = "check")]
fn a_brokers_file_is_right_after_a_close_a_recovery_or_a_repair() {
    for ending in ["close", "recovery", "repair"] {
        let scratch = Scratch::new();
        let store = with_journal(&scratch);
        assert_eq!(positions(&Store::open_read_only(scratch.path()).unwrap()), COMMITTED);
        scratch.end(store, ending != "close");
        let _open = (ending == "recovery").then(|| scratch.open());
        if ending == "repair" {
            fs::write(scratch.path().join("index/stray"), "").unwrap();
            Repair::plan(scratch.path(), |_| {}).unwrap().apply(|_| {}).unwrap();
        }
        assert_eq!(positions_for_broker(&scratch), COMMITTED, "after a {ending}");
        assert!(!journal(&scratch).exists(), "after a {ending}");
    }
}

#[test]
fn what_would_make_a_broker_skip_messages_is_in_its_file_at_once() {
    let scratch = Scratch::new();
    let store = with_journal(&scratch);
    commit(&store, 0, 0);
    assert_eq!(positions_for_broker(&scratch), [Some(0), Some(5), Some(3), Some(7)]);
    store.group("g1").unwrap().remove().unwrap();
    assert_eq!(positions_for_broker(&scratch), [Some(0), None, Some(3), Some(7)]);
    store.delete_topic(TOPIC).unwrap();
    assert_eq!(positions_for_broker(&scratch), [None; 4]);
}

#[test]
fn an_open_store_brings_a_brokers_file_up_to_date_by_itself() {
    let scratch = Scratch::new();
    scratch.crash(with_journal(&scratch));
    let store = scratch.open();
    commit(&store, 0, 9);
    eventually(|| positions_for_broker(&scratch)[0] == Some(9));
}

#[test]
fn the_journal_of_a_file_below_8_kib_never_outgrows_8_kib() {
    let scratch = Scratch::new();
    let store = with_journal(&scratch);
    orders::append(&store, 200..400);
    let len = |path: PathBuf| path.metadata().map_or(0, |file| file.len());
    for round in 3..400 {
        commit(&store, 0, round);
        assert!(len(journal(&scratch)) <= 8 << 10 && len(brokers_file(&scratch)) <= 8 << 10);
        assert_eq!(positions(&Store::open_read_only(scratch.path()).unwrap())[0], Some(round));
    }
}

#[test]
fn the_journal_of_a_larger_file_grows_to_that_files_size_and_no_further() {
    let scratch = Scratch::new();
    let store = with_journal(&scratch);
    orders::append(&store, 200..400);
    (0..50)
        .for_each(|group| store.group(&format!("{group:0>250}")).unwrap().commit_offset(TOPIC, 0, 1.into()).unwrap());
    store.close().unwrap();
    let store = open(&scratch);
    let mut longest = 0;
    for round in 3..400 {
        commit(&store, 0, round);
        commit(&store, GROUPS, round);
        let lines = fs::read_to_string(journal(&scratch)).unwrap_or_default().trim_end_matches('\0').len() as u64;
        assert!(lines <= files::size(&brokers_file(&scratch)));
        longest = longest.max(lines);
    }
    assert!(longest > 12 << 10, "{longest}");
}

#[test]
#[cfg(feature = "check")]
fn a_position_that_a_broker_has_moved_since_stays_and_the_other_commits_are_kept() {
    let scratch = Scratch::new();
    scratch.crash(with_journal(&scratch));
    let warnings = mqsilo::Verification::of(scratch.path(), |_| {}).unwrap().warnings;
    assert!(warnings.iter().any(|warning| warning.contains("a broker does not see these commits")));
    let text = fs::read_to_string(brokers_file(&scratch)).unwrap();
    fs::write(brokers_file(&scratch), text.replace("@g1\":{0:1}", "@g1\":{0:9}")).unwrap();
    assert_eq!(positions(&scratch.open()), [Some(2), Some(9), Some(3), Some(7)]);
    assert!(!journal(&scratch).exists());
}

#[test]
fn a_damaged_line_is_named_and_costs_only_its_own_commit_and_a_torn_one_is_no_damage() {
    let scratch = Scratch::new();
    scratch.crash(with_journal(&scratch));
    let text = fs::read_to_string(journal(&scratch)).unwrap();
    let lines = text.trim_end_matches('\0');
    let without_middle = [&lines[..lines.len() - 9], "\0\0\0", &text[lines.len() - 6..]].concat();
    for torn in [&lines[..lines.len() - 3], &without_middle] {
        fs::write(journal(&scratch), torn).unwrap();
        let store = Store::open_read_only(scratch.path()).unwrap();
        assert_eq!((positions(&store), store.recovery().warnings.len()), ([Some(2), Some(5), Some(3), Some(1)], 0));
    }

    files::write_at(&journal(&scratch), 0, text.replace(",5]", ",9]").as_bytes());
    let store = scratch.open();
    assert_eq!(positions(&store), [Some(2), Some(1), Some(3), Some(7)]);
    assert!(store.recovery().warnings[0].contains("positions: line 2 is damaged"), "{:?}", store.recovery());
}

#[test]
fn a_small_file_gets_a_journal_only_once_commits_are_frequent() {
    let scratch = Scratch::new();
    let store = open(&scratch);
    orders::append(&store, 0..30);
    for next in 1..=20 {
        commit(&store, 0, next);
        assert_eq!((positions_for_broker(&scratch)[0], journal(&scratch).exists()), (Some(next.min(8)), next > 8));
    }
    scratch.crash(store);
    assert_eq!(positions(&open(&scratch))[0], Some(20));
    assert_eq!(positions_for_broker(&scratch)[0], Some(20));
}

#[test]
fn a_commit_that_finds_the_disk_full_is_saved_by_the_next() {
    let scratch = Scratch::new();
    let store = with_journal(&scratch);
    scratch.disk.set_full(true);
    store.group("g0").unwrap().commit_offset(TOPIC, 0, 9.into()).unwrap_err();
    scratch.disk.set_full(false);
    commit(&store, 1, 8);
    scratch.crash(store);
    assert_eq!(positions(&scratch.open()), [Some(9), Some(8), Some(3), Some(7)]);
}

/// A commit takes only the queues that have moved, so it must know when anything else has changed the group.
#[test]
fn a_commit_among_many_queues_takes_the_group_just_as_far_as_its_reader() {
    const QUEUES: u32 = 40;
    let scratch = Scratch::new();
    let store = scratch.open();
    let mut random = fastrand::Rng::with_seed(7);
    let append = |queue, tag| _ = store.append(Message::new(TOPIC, b"").queue(queue).tag(tag)).unwrap();
    (0..QUEUES).for_each(|queue| append(queue, "wanted"));
    let groups = ["first", "second"].map(|name| store.group(name).unwrap());
    let new_readers = || [0, 1].map(|_| store.read_topic(TOPIC).tags("wanted".parse().unwrap()));
    let mut readers = new_readers();
    readers.iter_mut().for_each(|reader| drop(reader.next()));
    for round in 0..3000 {
        let group = &groups[usize::from(random.u8(..8) == 0)];
        let reader = &mut readers[usize::from(random.u8(..8) == 0)];
        match random.u8(..32) {
            0 => {
                group.reset(TOPIC, None, ResetTo::Start).unwrap();
                readers = new_readers();
            }
            1 => drop(reader.by_ref().take(random.usize(..200)).count()),
            2..18 => append(random.u32(..QUEUES), if random.bool() { "wanted" } else { "other" }),
            18..24 => drop(reader.next()),
            _ => {
                let before = Vec::from_iter((0..QUEUES).map(|id| group.position(TOPIC, id)));
                group.commit_later(reader).unwrap();
                let fresh = store.group(&format!("fresh-{round}")).unwrap();
                fresh.commit_later(reader).unwrap();
                let expected = |id| fresh.position(TOPIC, id).max(before[id as usize]);
                assert!((0..QUEUES).all(|id| group.position(TOPIC, id) == expected(id)), "round {round}");
                fresh.remove().unwrap();
            }
        }
    }
}
