//! Lookups by key are exact, whatever the hashes, the clock and the index files are like.

use std::fs;

use mqsilo::{ErrorKind, Message, Store, Timestamp};

use crate::files;
use crate::orders::{self, ANY, TOPIC, assert_holds, numbers};
use crate::scratch::{Scratch, idle, offsets};

const HEADER_BYTES: u64 = 40;
const SLOTS: u64 = 4;

#[test]
fn a_default_index_takes_little_space_for_a_few_keys() {
    let scratch = Scratch::new();
    for numbers in [0..1, 1..50, 50..100] {
        orders::append(&Store::open(scratch.path()).unwrap(), numbers);
    }
    assert_holds(&Store::open(scratch.path()).unwrap(), 0..100);
    // On these file systems even reading a hole can need space, so all slots are allocated.
    let kind = std::process::Command::new("stat").args(["-f", "-c", "%T"]).arg(scratch.path()).output().unwrap();
    let needs_all = matches!(kind.stdout.trim_ascii(), b"tmpfs" | b"overlayfs");
    if cfg!(target_os = "linux") {
        assert_eq!(files::allocated(&files::list(&scratch.path().join("index"))[0]) > 3_000_000, needs_all);
    }
}

#[test]
fn keys_and_topics_with_equal_hashes_return_only_their_own_messages() {
    let scratch = Scratch::new();
    let store = scratch.open();
    let pairs = [("AaTopic", "Aa"), ("AaTopic", "BB"), ("BBTopic", "Aa"), ("BBTopic", "BB")];
    let receipts = pairs.map(|(topic, key)| store.append(Message::new(topic, b"").key(key)).unwrap());
    for ((topic, key), receipt) in pairs.into_iter().zip(receipts) {
        assert_eq!(unit_codec::key_hash(topic, key), unit_codec::key_hash("AaTopic", "Aa"));
        assert_eq!(offsets(store.find(topic, key)), [receipt.physical_offset()]);
    }
}

#[test]
fn all_of_500_messages_with_one_key_come_newest_first() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..500);
    assert_eq!(numbers(store.find(TOPIC, ANY)), Vec::from_iter((0..500).rev()));
}

#[test]
fn many_keys_in_one_call_get_what_each_would_get_alone() {
    let scratch = Scratch::new();
    let store = scratch.open();
    for number in 0..300 {
        let key = format!("key-{}", number % 100);
        store.append(Message::new(TOPIC, b"").key(&key).stored_at(Timestamp::from_millis(number * 300))).unwrap();
    }
    let keys = || (0..150).map(|number| format!("key-{}", number * 7 % 130));
    for at in [Timestamp::MAX, Timestamp::from_millis(45_100), Timestamp::from_millis(9_000), Timestamp::MIN] {
        let alone = keys().map(|key| offsets(store.find(TOPIC, &key).at(at)).first().copied());
        let together = store.find_many(TOPIC, keys()).at(at).map(|found| found.unwrap().map(|it| it.physical_offset()));
        assert_eq!(Vec::from_iter(together), Vec::from_iter(alone), "at {at:?}");
    }
    assert!(store.find_many(TOPIC, [""; 0]).next().is_none());
}

#[test]
fn times_within_one_second_are_told_apart() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append_at(&store, 10_100, 0);
    orders::append_at(&store, 10_900, 1);
    let at = |millis| numbers(store.find(TOPIC, ANY).at(Timestamp::from_millis(millis)));
    assert_eq!([at(10_099), at(10_100), at(10_500), at(10_899), at(10_900)], [&[][..], &[0], &[0], &[0], &[1, 0]]);
    assert_eq!(numbers(store.find(TOPIC, ANY).since(Timestamp::from_millis(10_101))), [1]);
}

#[test]
fn times_further_apart_than_an_index_entry_can_say_are_found() {
    let scratch = Scratch::new();
    let store = scratch.open();
    let times = [1_600_000_000_000, 253_402_300_799_999, 0, i64::MIN, -1, 1 << 47];
    for (number, millis) in (0..).zip(times) {
        orders::append_at(&store, millis, number);
    }
    let check = |store: &Store| {
        for (number, time) in (0..).zip(times.map(Timestamp::from_millis)) {
            assert_eq!(numbers(store.find(TOPIC, ANY).since(time).at(time)), [number]);
        }
    };
    check(&store);
    store.close().unwrap();
    check(&scratch.open());
}

#[test]
fn a_message_that_names_a_key_twice_is_returned_once() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::try_append(&store, 0, |order| order.key(ANY).property("UNIQ_KEY", ANY)).unwrap();
    assert_holds(&store, [0]);
}

#[test]
fn a_message_whose_keys_straddle_index_files_is_returned_once_by_each() {
    let scratch = Scratch::new();
    let (store, keys) = (scratch.open(), Vec::from_iter((0..40).map(|count| orders::key(count % 20))));
    let receipt = store.append(keys.iter().fold(Message::new(TOPIC, b""), |message, key| message.key(key))).unwrap();
    assert_eq!(store.stats().unwrap().index_files.len(), 3);
    keys.iter().for_each(|key| assert_eq!(offsets(store.find(TOPIC, key)), [receipt.physical_offset()]));
}

#[test]
fn the_first_key_creates_the_first_index_file() {
    let scratch = Scratch::new();
    let (store, index) = (scratch.open(), scratch.path().join("index"));
    store.append(Message::new(TOPIC, b"no key")).unwrap();
    store.checkpoint().unwrap();
    assert_eq!(files::list(&index).len(), 0);
    orders::append(&store, 0..1);
    assert_eq!(files::list(&index).len(), 1);
}

/// The index files' names sort in the order of their first messages.
fn assert_names_sort_by_age(scratch: &Scratch) {
    let begin_offsets = files::list(&scratch.path().join("index")).into_iter().map(|path| files::read_at(&path, 16, 8));
    let begin_offsets = Vec::from_iter(begin_offsets);
    assert!(begin_offsets.len() > 2 && begin_offsets.is_sorted());
}

#[test]
fn index_files_that_are_created_in_quick_succession_sort_by_age() {
    let scratch = Scratch::new();
    let store = idle().index_entries(2).open(scratch.path()).unwrap();
    orders::append(&store, 0..30);
    assert_holds(&store, 0..30);
    store.close().unwrap();
    assert_names_sort_by_age(&scratch);
}

#[test]
#[cfg(feature = "rocketmq")]
fn index_files_sort_by_age_after_the_clock_or_the_zone_steps_back() {
    let scratch = Scratch::new();
    orders::append(&scratch.open(), 0..5);
    let index = scratch.path().join("index");
    fs::rename(&files::list(&index)[0], index.join("29991231235959999")).unwrap();
    fs::remove_dir_all(scratch.path().join("mqsilo")).unwrap();

    let store = scratch.open();
    orders::append(&store, 5..30);
    assert_holds(&store, 0..30);
    store.close().unwrap();
    assert_eq!(files::list(&index)[0], index.join("29991231235959999"));
    assert_names_sort_by_age(&scratch);
}

/// Seven orders, of which the last checkpoint covers the keys of three, and then `bytes` at `position` in the index.
fn assert_no_key_is_lost_to(position: u64, bytes: &[u8]) {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..3);
    store.checkpoint().unwrap();
    orders::append(&store, 3..7);
    scratch.crash(store);
    files::write_at(&files::list(&scratch.path().join("index"))[0], position, bytes);

    assert_holds(&Store::open_read_only(scratch.path()).unwrap(), 0..7);
    let store = scratch.open();
    orders::append(&store, 7..10);
    assert_holds(&store, 0..10);
}

#[test]
fn slots_that_point_past_the_index_count_lose_no_key() {
    assert_no_key_is_lost_to(HEADER_BYTES, [15u32.to_be_bytes(); SLOTS as usize].as_flattened());
    assert_no_key_is_lost_to(HEADER_BYTES, [i32::MAX.to_be_bytes(); SLOTS as usize].as_flattened());
}

#[test]
fn a_chain_that_loops_loses_no_key() {
    for entry in 7..15u32 {
        assert_no_key_is_lost_to(HEADER_BYTES + 4 * SLOTS + 20 * u64::from(entry) + 16, &entry.to_be_bytes());
    }
}

#[test]
fn a_chain_that_loops_in_a_cleanly_closed_file_loses_no_key() {
    for entry in 1..15u32 {
        let scratch = Scratch::new();
        orders::append(&scratch.open(), 0..7);
        let link = HEADER_BYTES + 4 * SLOTS + 20 * u64::from(entry) + 16;
        files::write_at(&files::list(&scratch.path().join("index"))[0], link, &14u32.to_be_bytes());
        assert_holds(&scratch.open(), 0..7);
    }
}

#[test]
fn a_key_with_a_space_is_refused() {
    let scratch = Scratch::new();
    let refusal = scratch.open().append(Message::new(TOPIC, b"").key("order 17")).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    assert!(refusal.to_string().contains("space"), "{refusal}");
}

#[test]
fn each_of_a_messages_keys_finds_it_however_many_it_has() {
    let scratch = Scratch::new();
    let store = scratch.open();
    for count in 0..8 {
        let keys = Vec::from_iter((0..count).map(|number| format!("{count}-{number}")));
        let message = keys.iter().fold(Message::new("orders", b""), |message, key| message.key(key));
        store.append(message.clone()).unwrap();
        store.append_batch(&[message.clone(), Message::new("orders", b""), message]).unwrap();
        keys.iter().for_each(|key| assert_eq!(store.find("orders", key).flatten().count(), 3, "{key}"));
    }
}

#[test]
fn oldest_first_goes_through_several_stages_and_files_while_more_is_appended() {
    let scratch = Scratch::new();
    let store = crate::scratch::idle().segment_bytes(1 << 20).queue_file_entries(50_000).index_entries(7000);
    let store = store.open(scratch.path()).unwrap();
    let append = |_| store.append(mqsilo::Message::new("t", "").key("k").key("other")).unwrap().physical_offset();
    let all = Vec::from_iter((0..2 * 4096 + 1).map(append));
    let found = store.find("t", "k").oldest_first().inspect(|_| _ = append(0));
    assert_eq!(crate::scratch::offsets(found), all);
    let read_only = mqsilo::Store::open_read_only(scratch.path()).unwrap();
    let resumed = read_only.find("t", "k").after(all[99]).oldest_first().durable_only(true);
    assert_eq!(crate::scratch::offsets(resumed.take(all.len() - 100)), all[100..]);
}
