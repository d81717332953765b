//! Readers and groups that outlive the deletion of their topic.

use mqsilo::{Message, Retention, Store};

use crate::orders::{self, PER_SEGMENT, TOPIC, numbers, sift};
use crate::scratch::Scratch;

/// Pushes all that the log holds out of it.
fn prune_all(store: &Store) {
    let end = store.log_range().end;
    for _ in 0..2 {
        store.append(Message::new("filler", &[0; 3000])).unwrap();
    }
    assert!(store.prune(&Retention::new().keep_bytes(0).drop_unread(true)).unwrap().log_start >= end);
}

#[test]
fn a_reader_learns_of_a_deletion_that_follows_another_with_no_append_between() {
    let scratch = Scratch::new();
    let store = scratch.open();
    store.append(Message::new("other", b"")).unwrap();
    orders::append(&store, 0..3);
    let group = store.group("billing").unwrap();
    let mut reader = group.read_topic(TOPIC);
    store.delete_topic("other").unwrap();
    assert_eq!(numbers(&mut reader), [0, 1, 2]);
    store.delete_topic(TOPIC).unwrap();

    orders::append(&store, 10..15);
    assert_eq!(numbers(&mut reader), [10, 11, 12, 13, 14]);
    group.commit(&reader).unwrap();
    assert_eq!(group.position(TOPIC, 0), Some(5.into()));
}

#[test]
fn readers_tell_a_topic_from_its_successor_after_its_messages_were_pruned() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..3);
    let group = store.group("billing").unwrap();
    let mut caught_up = group.read_topic(TOPIC);
    assert_eq!(numbers(&mut caught_up), [0, 1, 2]);
    group.commit(&caught_up).unwrap();
    let unused = group.read_topic(TOPIC);
    store.delete_topic(TOPIC).unwrap();
    let later = group.read_topic(TOPIC);
    prune_all(&store);

    orders::append(&store, 10..15);
    group.commit(&caught_up).unwrap();
    assert_eq!(group.position(TOPIC, 0), None);
    for mut reader in [caught_up, unused, later] {
        group.commit_offset(TOPIC, 0, 0.into()).unwrap();
        assert_eq!(numbers(&mut reader), [10, 11, 12, 13, 14]);
        group.commit(&reader).unwrap();
        assert_eq!(group.position(TOPIC, 0), Some(5.into()));
    }
}

#[test]
fn a_scan_in_a_pruned_segment_does_not_bring_a_deleted_topic_back() {
    for is_used_again in [false, true] {
        let scratch = Scratch::new();
        let store = scratch.open();
        orders::append(&store, 0..PER_SEGMENT + 1);
        let mut scan = store.scan(None);
        assert_eq!(numbers(scan.next().into_iter()), [0]);
        store.delete_topic(TOPIC).unwrap();
        prune_all(&store);
        if is_used_again {
            orders::append(&store, 100..101);
        }
        let (read, _) = sift(scan.filter(|unit| !unit.as_ref().is_ok_and(|unit| unit.topic() != TOPIC)));
        assert!(read.iter().all(|&number| number == 100), "{read:?}");
    }
}

#[test]
fn a_topic_stays_deleted_when_the_state_file_is_lost() {
    for content in [None, Some("damaged")] {
        let scratch = Scratch::new();
        let store = scratch.open();
        orders::append(&store, 0..3);
        store.delete_topic(TOPIC).unwrap();
        orders::append(&store, 10..12);
        store.close().unwrap();
        let state = scratch.path().join("mqsilo/state");
        content.map_or_else(|| std::fs::remove_file(&state), |text| std::fs::write(&state, text)).unwrap();
        std::fs::remove_dir_all(scratch.path().join("consumequeue")).unwrap();
        let store = scratch.open();
        assert!(store.recovery().warnings.iter().any(|warning| warning.contains("mqsilo/state")));
        assert_eq!((numbers(store.scan(None)), numbers(store.read_topic(TOPIC))), (vec![10, 11], vec![10, 11]));
    }
}

#[test]
fn a_deletion_that_fails_after_it_is_recorded_takes_effect_at_once() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..3);
    let obstacle = scratch.path().join("mqsilo/deletions-copy");
    std::fs::create_dir_all(obstacle.join("taken")).unwrap();
    store.delete_topic(TOPIC).unwrap_err();
    assert_eq!(store.read_topic(TOPIC).count(), 0);

    std::fs::remove_dir_all(obstacle).unwrap();
    assert_eq!(orders::append(&store, 3..4)[0].queue_offset().get(), 0);
    scratch.crash(store);
    assert_eq!(numbers(scratch.open().read_topic(TOPIC)), [3]);
}

#[test]
fn the_removal_of_a_deleted_topics_queues_is_durable() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..3);
    store.checkpoint().unwrap();
    scratch.disk.take_synced();
    store.delete_topic(TOPIC).unwrap();
    assert!(scratch.disk.take_synced().contains(&scratch.path().join("consumequeue")));
}

#[test]
fn a_commit_in_a_recreated_topic_makes_its_first_message_durable() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..3);
    store.delete_topic(TOPIC).unwrap();
    orders::append(&store, 3..4);
    store.group("billing").unwrap().commit_offset(TOPIC, 0, 1.into()).unwrap();
    assert_eq!(numbers(store.read_topic(TOPIC).durable_only(true)), [3]);
}
