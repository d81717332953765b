//! Dropping old files.

use std::time::{Duration, SystemTime};

use mqsilo::{ErrorKind, Retention, Store, Timestamp};

use crate::files;
use crate::orders::{self, ANY, PER_SEGMENT, TOPIC, assert_holds, numbers, sift};
use crate::scratch::{SEGMENT_BYTES, Scratch, eventually, tiny};

const HOUR: Duration = Duration::from_secs(3600);

fn nothing() -> Retention {
    Retention::new().keep_bytes(0)
}

#[test]
fn log_queue_and_index_files_go_together_and_the_last_segment_stays() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..40);
    store.checkpoint().unwrap();
    let planned = Store::open_read_only(scratch.path()).unwrap().prune_plan(&nothing()).unwrap();
    assert_eq!(store.prune(&nothing()).unwrap().files, planned.files);
    let count = |dir| files::list(&scratch.path().join(dir)).len();
    assert_eq!(["commitlog", "consumequeue/orders/0", "index"].map(count), [1, 1, 2]);
    assert!(store.prune(&nothing().keep_for(Duration::ZERO)).unwrap().files.is_empty());
    orders::append(&store, 40..45);
    assert_holds(&store, 2 * PER_SEGMENT..45);
}

#[test]
fn messages_and_readers_outlive_the_file_that_they_read() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..60);
    let (mut reader, mut find, mut scan) = (store.read_topic(TOPIC), store.find(TOPIC, ANY), store.scan(None));
    let held = [reader.next(), find.next(), scan.next()];
    store.prune(&nothing()).unwrap();

    assert_eq!(numbers(held.into_iter().flatten()), [0, 59, 0]);
    assert!(numbers(find).starts_with(&Vec::from_iter((3 * PER_SEGMENT..59).rev())));
    for (read, errors) in [sift(reader), sift(scan.take(100))] {
        assert_eq!(errors, [ErrorKind::Expired]);
        assert!(read.is_sorted() && read.ends_with(&Vec::from_iter(3 * PER_SEGMENT..60)), "{read:?}");
    }
}

#[test]
fn age_goes_by_store_timestamps_and_not_by_file_times() {
    let scratch = Scratch::new();
    let store = scratch.open();
    let long_ago = Timestamp::from(SystemTime::now() - 2 * HOUR).as_millis();
    for number in 0..2 * PER_SEGMENT - 1 {
        orders::append_at(&store, long_ago, number);
    }
    orders::append(&store, 2 * PER_SEGMENT - 1..60);
    scratch.crash(store);

    let store = scratch.open();
    assert_eq!(store.prune(&Retention::new().keep_for(3 * HOUR)).unwrap().log_start.get(), 0);
    assert_eq!(store.prune(&Retention::new().keep_for(HOUR)).unwrap().log_start.get(), SEGMENT_BYTES);
}

#[test]
fn what_a_group_has_not_read_stays_unless_the_user_says_otherwise() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..60);
    let group = store.group("billing").unwrap();
    group.commit_offset(TOPIC, 0, 20.into()).unwrap();

    let pruned = store.prune(&nothing()).unwrap();
    assert_eq!((pruned.log_start.get(), pruned.held_by.as_deref()), (SEGMENT_BYTES, Some("billing")));
    assert_eq!(numbers(group.read_topic(TOPIC)), Vec::from_iter(20..60));

    assert_eq!(store.prune(&nothing().drop_unread(true)).unwrap().held_by, None);
    assert_eq!(sift(group.read_topic(TOPIC)), (Vec::from_iter(3 * PER_SEGMENT..60), vec![ErrorKind::Expired]));
}

#[test]
fn retention_runs_in_the_background() {
    let scratch = Scratch::new();
    let store = tiny().retention(nothing()).open(scratch.path()).unwrap();
    orders::append(&store, 0..40);
    eventually(|| store.log_range().start.get() == 2 * SEGMENT_BYTES);
    assert_holds(&store, 2 * PER_SEGMENT..40);
}

/// Without background threads, retention is as far behind as it can be.
#[test]
fn appends_cannot_outrun_a_limit_on_size_and_do_not_stop_for_a_group_that_holds_it_back() {
    const MIB: u64 = 1 << 20;
    let scratch = Scratch::new();
    let options = crate::scratch::idle().segment_bytes(8 * MIB).retention(Retention::new().keep_bytes(16 * MIB));
    let store = options.background_threads(false).open(scratch.path()).unwrap();
    let body = vec![1; 2 * MIB as usize];
    let most_after = |appends: u32| {
        let size_after_one = |_| {
            store.append(mqsilo::Message::new(TOPIC, &body)).unwrap();
            store.log_range().end.get() - store.log_range().start.get()
        };
        (0..appends).map(size_after_one).max().unwrap() / MIB
    };
    assert!((16 + 4..=16 + 8 + 8).contains(&most_after(115)));
    store.group("slow").unwrap().reset(TOPIC, None, mqsilo::ResetTo::Start).unwrap();
    assert!(most_after(115) > 16 + 8 + 8);
}
