//! A wall clock that is wrong for a while, and what that does to timestamps, dedup ids and retention.

use std::time::Duration;

use mqsilo::{ManualClock, Message, Retention, Store, Timestamp};

use crate::scratch::{Scratch, eventually, idle};

const HOUR: i64 = 3_600_000;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;
const START: i64 = 1_800_000_000_000;
const ERRORS: [i64; 6] = [YEAR, 3 * DAY, HOUR, -HOUR, -3 * DAY, -START];

struct Rig {
    scratch: Scratch,
    clock: ManualClock,
    true_time: i64,
}

impl Rig {
    fn new() -> Self {
        Self { scratch: Scratch::new(), clock: ManualClock::new(at(START)), true_time: START }
    }

    fn open(&self) -> Store {
        idle().clock(self.clock.clone()).background_threads(false).open(self.scratch.path()).unwrap()
    }

    fn reopen(&self, store: Store, crashes: bool) -> Store {
        self.scratch.end(store, crashes);
        self.open()
    }

    fn pass(&mut self, millis: i64) {
        self.true_time += millis;
        self.clock.advance(Duration::from_millis(millis as u64));
    }

    fn set_error(&mut self, error: i64) {
        self.clock.set_wall(at(self.true_time + error));
    }
}

fn at(millis: i64) -> Timestamp {
    Timestamp::from_millis(millis)
}

fn is_repeat(store: &Store, id: &str) -> bool {
    store.append(Message::new("ids", "").dedup_id(id)).unwrap().is_duplicate()
}

/// Two of these never share a segment.
fn append_large(store: &Store, name: &str) {
    store.append(Message::new("large", &[b'.'; 3000]).key(name)).unwrap();
}

/// The large messages that are left once those older than a day have been dropped.
fn kept(store: &Store) -> Vec<String> {
    store.prune(&Retention::new().keep_for(Duration::from_millis(DAY as u64))).unwrap();
    store.read_topic("large").map(|message| message.unwrap().keys().next().unwrap().to_string()).collect()
}

#[test]
fn once_the_clock_is_right_again_so_are_timestamps_ids_and_retention() {
    for (error, restart) in ERRORS.into_iter().flat_map(|error| [None, Some(false), Some(true)].map(|it| (error, it))) {
        let case = format!("an error of {error} ms, and a restart that crashes: {restart:?}");
        let mut rig = Rig::new();
        let mut store = rig.open();
        append_large(&store, "before");
        rig.set_error(error);
        append_large(&store, "during");
        assert!(!is_repeat(&store, "during"));
        rig.pass(60_000);
        rig.set_error(0);
        if let Some(crashes) = restart {
            store = rig.reopen(store, crashes);
        }
        let receipt = store.append(Message::new("ids", "").dedup_id("after")).unwrap();
        assert_eq!(receipt.store_timestamp(), at(rig.true_time), "{case}");

        rig.pass(DAY - 2 * HOUR);
        append_large(&store, "later");
        assert!(is_repeat(&store, "during") && is_repeat(&store, "after"), "{case}");
        assert_eq!(kept(&store), ["before", "during", "later"], "{case}");
        rig.pass(4 * HOUR);
        assert!(!is_repeat(&store, "during") && !is_repeat(&store, "after"), "{case}");
        assert_eq!(kept(&store), ["later"], "{case}");
    }
}

#[test]
fn a_jump_forward_drops_no_fresh_message_and_forgets_no_id_even_after_a_restart() {
    for crashes in [false, true] {
        let mut rig = Rig::new();
        let store = rig.open();
        assert!(!is_repeat(&store, "id"));
        ["a", "b", "c"].iter().for_each(|name| append_large(&store, name));
        rig.set_error(YEAR);
        assert_eq!(kept(&store), ["a", "b", "c"]);
        let store = rig.reopen(store, crashes);
        assert!(is_repeat(&store, "id"));
        assert_eq!(kept(&store), ["a", "b", "c"]);
        let first = store.read_topic("large").next().unwrap().unwrap();
        rig.pass(HOUR);
        assert_eq!(store.age_of(&first).unwrap(), Duration::from_secs(3600));
        rig.pass(DAY);
        assert_eq!(kept(&store), ["c"]);
    }
}

#[test]
fn a_run_under_a_wrong_clock_leaves_the_messages_before_and_during_it_fresh() {
    for error in ERRORS {
        let mut rig = Rig::new();
        for (name, error) in [("before", 0), ("during", error), ("after", 0)] {
            rig.pass(60_000);
            rig.set_error(error);
            let store = rig.open();
            append_large(&store, name);
            assert!(!is_repeat(&store, name));
        }
        let store = rig.open();
        assert!(["before", "during", "after"].iter().all(|id| is_repeat(&store, id)), "{error}");
        rig.set_error(2 * YEAR);
        assert_eq!(kept(&store), ["before", "during", "after"], "{error}");
        rig.set_error(0);
        rig.pass(DAY + 2 * HOUR);
        assert_eq!(kept(&store), ["after"], "{error}");
    }
}

#[test]
fn the_time_in_which_a_store_is_closed_counts() {
    let mut rig = Rig::new();
    let store = rig.open();
    ["a", "b"].iter().for_each(|name| append_large(&store, name));
    assert!(!is_repeat(&store, "id"));
    store.close().unwrap();
    rig.pass(DAY + HOUR);
    let store = rig.open();
    assert!(!is_repeat(&store, "id"));
    assert_eq!(kept(&store), ["b"]);
    assert!(!rig.scratch.path().join("mqsilo/clock").exists());
}

#[test]
fn a_message_that_is_dated_in_the_future_is_as_old_as_the_one_after_it() {
    let mut rig = Rig::new();
    let store = rig.open();
    store.append(Message::new("ids", "").dedup_id("id").stored_at(at(START + YEAR))).unwrap();
    ["a", "b"].iter().for_each(|name| append_large(&store, name));
    assert!(is_repeat(&store, "id"));
    assert_eq!(kept(&store), ["a", "b"]);
    rig.pass(DAY + HOUR);
    assert!(!is_repeat(&store, "id"));
    assert_eq!(kept(&store), ["b"]);
}

#[test]
fn messages_that_are_dated_in_the_future_make_no_time_pass_between_openings() {
    let rig = Rig::new();
    let mut store = rig.open();
    for round in 0..4 {
        let dated = Message::new("ids", "").stored_at(at(START + YEAR));
        assert_eq!(store.append(dated.clone().dedup_id("first")).unwrap().is_duplicate(), round > 0);
        store.append(dated).unwrap();
        store = rig.reopen(store, round % 2 == 0);
    }
}

#[test]
fn searches_by_time_are_right_across_a_step_back() {
    let mut rig = Rig::new();
    let store = rig.open();
    let mut times = Vec::new();
    for error in [0, 0, HOUR, HOUR, 0, 0, -1000, 0] {
        rig.pass(500);
        rig.set_error(error);
        times.push(store.append(Message::new("t", "").key("k")).unwrap().store_timestamp());
    }
    assert_eq!(times[6], times[5], "a small step back is waited out");
    let store = rig.reopen(store, true);
    for &time in &times {
        let newest = store.find("t", "k").at(time).next().unwrap().unwrap().queue_offset().get();
        assert_eq!(Some(newest as usize), times.iter().rposition(|&it| it <= time));
        assert_eq!(store.read_topic("t").since(time).count(), times.iter().filter(|&&it| it >= time).count());
    }
}

#[test]
fn a_snapshot_knows_the_ages_that_its_store_does() {
    let mut rig = Rig::new();
    rig.set_error(-START);
    let store = rig.open();
    ["a", "b"].iter().for_each(|name| append_large(&store, name));
    rig.set_error(0);
    let copy = rig.scratch.path().with_file_name("copy");
    store.snapshot(&copy).unwrap();
    assert_eq!(kept(&idle().clock(rig.clock.clone()).open(copy).unwrap()), ["a", "b"]);
}

#[test]
fn a_message_that_a_wrong_clock_has_dated_does_not_hold_up_a_group_that_reads_until_now() {
    let mut rig = Rig::new();
    let store = rig.open();
    for error in [0, YEAR, 0] {
        rig.set_error(error);
        append_large(&store, "any");
    }
    assert_eq!(store.group("g").unwrap().read_topic("large").until(at(START)).count(), 3);
    assert_eq!(store.group("g").unwrap().read_topic("large").until(at(START)).newest(9).unwrap().count(), 3);
    assert_eq!(store.read_topic("large").until(at(START)).count(), 2);
}

#[test]
fn an_idle_store_records_a_step_and_the_time_that_passes_after_it() {
    let mut rig = Rig::new();
    let store = idle().clock(rig.clock.clone()).open(rig.scratch.path()).unwrap();
    append_large(&store, "a");
    rig.set_error(30 * DAY);
    eventually(|| rig.scratch.path().join("mqsilo/clock").exists());
    store.checkpoint().unwrap();
    rig.set_error(0);
    store.checkpoint().unwrap();
    rig.pass(31 * DAY);
    let store = rig.reopen(store, false);
    let message = store.read_topic("large").next().unwrap().unwrap();
    assert_eq!(store.age_of(&message).unwrap(), Duration::from_millis(31 * DAY as u64));
}

#[test]
fn a_message_in_the_future_that_nothing_follows_ages_from_the_opening() {
    let mut rig = Rig::new();
    let store = rig.open();
    store.append(Message::new("ids", "").dedup_id("id").stored_at(at(START + YEAR))).unwrap();
    let store = rig.reopen(store, false);
    rig.pass(DAY + HOUR);
    assert!(!is_repeat(&store, "id"));
}

#[test]
fn a_correction_that_was_never_saved_drops_no_fresh_message_when_the_clock_fails_again() {
    let mut rig = Rig::new();
    let store = rig.open();
    append_large(&store, "before");
    rig.set_error(-START);
    append_large(&store, "during");
    let record = rig.scratch.path().join("mqsilo/clock");
    let saved = std::fs::read(&record).unwrap();
    rig.pass(HOUR);
    rig.set_error(0);
    append_large(&store, "after");
    rig.scratch.end(store, true);
    std::fs::write(record, saved).unwrap();
    rig.set_error(-START);
    assert_eq!(kept(&rig.open()), ["before", "during", "after"]);
}

#[test]
fn an_unsaved_jump_after_a_saved_one_ages_no_message() {
    let mut rig = Rig::new();
    let store = rig.open();
    append_large(&store, "first");
    assert!(!is_repeat(&store, "first"));
    rig.set_error(-HOUR);
    append_large(&store, "second");
    let saved = std::fs::read(rig.scratch.path().join("mqsilo/clock")).unwrap();
    rig.set_error(YEAR);
    append_large(&store, "third");
    rig.scratch.crash(store);
    // A full disk has kept the second jump from being saved.
    std::fs::write(rig.scratch.path().join("mqsilo/clock"), saved).unwrap();
    rig.pass(HOUR);
    rig.set_error(0);

    let store = rig.open();
    assert!(is_repeat(&store, "first"));
    assert_eq!(kept(&store), ["first", "second", "third"]);
}
