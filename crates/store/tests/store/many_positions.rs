//! Among many groups or queues a commit writes only what it changes, and a broker still finds every position.

use std::fs;
use std::path::PathBuf;

use mqsilo::{Message, Repair, ResetTo, Store};

use crate::files;
use crate::orders::{self, TOPIC};
use crate::scratch::Scratch;

const GROUPS: usize = 100;

fn brokers_file(scratch: &Scratch) -> PathBuf {
    scratch.path().join("config/consumerOffset.json")
}

fn journal(scratch: &Scratch) -> PathBuf {
    scratch.path().join("mqsilo/positions")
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
const COMMITTED: [Option<u64>; 4] = [Some(2), Some(5), None, Some(7)];

/// Has [`IN_FILE`] in the broker's file, and the way to [`COMMITTED`] in the journal.
fn with_journal(scratch: &Scratch) -> Store {
    let store = scratch.open();
    orders::append(&store, 0..10);
    (0..GROUPS).for_each(|group| commit(&store, group, 1));
    store.close().unwrap();
    let store = scratch.open();
    commit(&store, GROUPS, 1);
    commit(&store, 0, 2);
    commit(&store, 1, 5);
    store.group("g2").unwrap().remove().unwrap();
    commit(&store, 3, 7);
    assert_eq!(positions_for_broker(scratch), IN_FILE);
    store
}

#[test]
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
fn the_journal_never_outgrows_the_file() {
    let scratch = Scratch::new();
    let store = with_journal(&scratch);
    let len = |path: PathBuf| path.metadata().map_or(0, |file| file.len());
    for round in 0..200 {
        commit(&store, 0, round % 10);
        assert!(len(journal(&scratch)) <= len(brokers_file(&scratch)));
        assert_eq!(positions(&Store::open_read_only(scratch.path()).unwrap())[0], Some(round % 10));
    }
}

#[test]
fn what_a_broker_has_saved_since_wins_over_the_journal() {
    let scratch = Scratch::new();
    scratch.crash(with_journal(&scratch));
    let text = fs::read_to_string(brokers_file(&scratch)).unwrap();
    fs::write(brokers_file(&scratch), text.replace("@g1\":{0:1}", "@g1\":{0:9}")).unwrap();
    assert_eq!(positions(&scratch.open()), [Some(1), Some(9), Some(1), Some(1)]);
    assert!(!journal(&scratch).exists());
}

#[test]
fn a_damaged_line_is_named_and_costs_only_its_own_commit_and_a_torn_one_is_no_damage() {
    let scratch = Scratch::new();
    scratch.crash(with_journal(&scratch));
    let text = fs::read_to_string(journal(&scratch)).unwrap();
    fs::write(journal(&scratch), &text[..text.len() - 3]).unwrap();
    let store = Store::open_read_only(scratch.path()).unwrap();
    assert_eq!((positions(&store), store.recovery().warnings.len()), ([Some(2), Some(5), None, Some(1)], 0));

    files::write_at(&journal(&scratch), 0, text.replace(":5}", ":9}").as_bytes());
    let store = scratch.open();
    assert_eq!(positions(&store), [Some(2), Some(1), None, Some(7)]);
    assert!(store.recovery().warnings[0].contains("positions: line 2 is damaged"), "{:?}", store.recovery());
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
    assert_eq!(positions(&scratch.open()), [Some(9), Some(8), None, Some(7)]);
}

/// A commit takes only the queues that have moved, so it must know when anything else has changed the group.
#[test]
fn a_commit_among_many_queues_leaves_the_group_just_where_its_reader_is() {
    const QUEUES: u32 = 40;
    let scratch = Scratch::new();
    let store = scratch.open();
    let mut random = fastrand::Rng::with_seed(7);
    let append = |queue, tag| _ = store.append(Message::new(TOPIC, b"").queue(queue).tag(tag)).unwrap();
    (0..QUEUES).for_each(|queue| append(queue, "wanted"));
    let groups = ["first", "second"].map(|name| store.group(name).unwrap());
    let mut readers = [0, 1].map(|_| store.read_topic(TOPIC).tags("wanted".parse().unwrap()));
    readers.iter_mut().for_each(|reader| drop(reader.next()));
    for round in 0..3000 {
        let group = &groups[usize::from(random.u8(..8) == 0)];
        let reader = &mut readers[usize::from(random.u8(..8) == 0)];
        match random.u8(..32) {
            0 => group.reset(TOPIC, None, ResetTo::Start).unwrap(),
            1 => drop(reader.by_ref().take(random.usize(..200)).count()),
            2..18 => append(random.u32(..QUEUES), if random.bool() { "wanted" } else { "other" }),
            18..24 => drop(reader.next()),
            _ => {
                group.commit_later(reader).unwrap();
                let fresh = store.group(&format!("fresh-{round}")).unwrap();
                fresh.commit_later(reader).unwrap();
                assert!((0..QUEUES).all(|id| group.position(TOPIC, id) == fresh.position(TOPIC, id)), "round {round}");
                fresh.remove().unwrap();
            }
        }
    }
}
