//! `next_into` yields what `next` does, and lets go of a segment when it has caught up.

use mqsilo::{ErrorKind, PhysicalOffset, Result, Retention, Store, StoredMessage};

use crate::orders::{self, TOPIC};
use crate::scratch::{SEGMENT_BYTES, Scratch};

type Item = std::result::Result<Vec<u8>, ErrorKind>;

/// Copies the message's whole container, which must hold nothing but the message.
fn item(read: Result<StoredMessage>) -> Item {
    let mut copy = Vec::new();
    read.map(|message| message.map_bytes(|bytes| copy.extend_from_slice(&bytes))).map_err(|error| error.kind())?;
    Ok(copy)
}

#[test]
fn lent_messages_are_those_that_the_iterator_yields_with_filters_deletions_and_damage() {
    for seed in 0..12 {
        let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(seed));
        let store = scratch.open();
        let mut receipts = Vec::new();
        for number in 0..150 {
            let (queue, tag) = (random.u32(..1 + seed as u32 % 4), ["a", "b", "c"][random.usize(..3)]);
            let topic = if random.u8(..5) == 0 { "gone" } else { TOPIC };
            receipts.push(orders::try_append(&store, number, |it| it.to_topic(topic).queue(queue).tag(tag)).unwrap());
        }
        store.delete_topic("gone").unwrap();
        store.close().unwrap();
        for _ in 0..4 {
            scratch.patch_log(receipts[random.usize(..140)].physical_offset(), 100, b"damage");
        }
        let store = if seed % 3 == 0 { Store::open_read_only(scratch.path()).unwrap() } else { scratch.open() };

        let mut slot = None;
        for filter in ["*", "a || c"] {
            let reader = || store.read_topic(TOPIC).tags(filter.parse().unwrap());
            let (expected, mut reader) = (Vec::from_iter(reader().map(item)), reader());
            let next = || if random.u8(..8) == 0 { reader.next() } else { Some(reader.next_into(&mut slot)?.cloned()) };
            assert!(expected.len() > 50);
            assert_eq!(Vec::from_iter(std::iter::from_fn(next).map(item)), expected, "seed {seed}");
        }
        let (expected, mut scan) = (Vec::from_iter(store.scan(None).map(item)), store.scan(None));
        let next = || if random.u8(..8) == 0 { scan.next() } else { Some(scan.next_into(&mut slot)?.cloned()) };
        assert!(expected.contains(&Err(ErrorKind::Damaged)));
        assert_eq!(Vec::from_iter(std::iter::from_fn(next).map(item)), expected, "seed {seed}");
    }
}

#[test]
fn a_group_commits_the_lent_messages_and_a_clone_outlives_its_segment() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..60);
    let group = store.group("billing").unwrap();
    let (mut reader, mut slot) = (group.read_topic(TOPIC), None);
    let clones = Vec::from_iter((0..50).map(|_| reader.next_into(&mut slot).unwrap().unwrap().clone()));
    group.commit(&reader).unwrap();
    assert_eq!(group.lag(TOPIC).unwrap(), 10);
    assert!(store.prune(&Retention::new().keep_bytes(0)).unwrap().log_start >= PhysicalOffset::new(SEGMENT_BYTES));
    assert!(clones.iter().map(orders::number).eq(0..50));
}

#[test]
fn a_slot_is_empty_once_its_reader_or_scan_has_caught_up() {
    let scratch = Scratch::new();
    let store = scratch.open();
    orders::append(&store, 0..5);
    let (mut reader, mut scan, mut slot) = (store.read_topic(TOPIC), store.scan(None), None);
    while reader.next_into(&mut slot).is_some() {}
    assert!(slot.is_none());
    while scan.next_into(&mut slot).is_some() {}
    assert!(slot.is_none());
}

#[test]
fn a_commit_passes_no_skipped_message_that_is_newer_than_the_last_yielded_one() {
    let scratch = Scratch::new();
    let store = Store::open(scratch.path()).unwrap();
    for number in 0..12 {
        let tag = if [2, 4, 6, 8].contains(&number) { "b" } else { "a" };
        orders::try_append(&store, number, |it| it.queue(number as u32 % 2).tag(tag)).unwrap();
    }
    let group = store.group("billing").unwrap();
    let (mut reader, mut slot) = (group.read_topic(TOPIC).tags("a".parse().unwrap()), None);
    assert_eq!([(); 2].map(|()| orders::number(reader.next_into(&mut slot).unwrap().unwrap())), [0, 1]);
    group.commit(&reader).unwrap();
    assert_eq!(group.lag(TOPIC).unwrap(), 10);
}
