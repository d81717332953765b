//! `next_ref` yields what `next` does, and lets go of a segment when it has caught up.

use mqsilo::{ErrorKind, PhysicalOffset, Result, Retention, Store, StoredMessage, WhenFull};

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

        for filter in ["*", "a || c"] {
            let reader = || store.read_topic(TOPIC).tags(filter.parse().unwrap());
            let (expected, mut reader) = (Vec::from_iter(reader().map(item)), reader());
            let next = || if random.u8(..8) == 0 { reader.next() } else { Some(reader.next_ref()?.cloned()) };
            assert!(expected.len() > 50);
            assert_eq!(Vec::from_iter(std::iter::from_fn(next).map(item)), expected, "seed {seed}");
        }
        let (expected, mut scan) = (Vec::from_iter(store.scan(None).map(item)), store.scan(None));
        let next = || if random.u8(..8) == 0 { scan.next() } else { Some(scan.next_ref()?.cloned()) };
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
    let mut reader = group.read_topic(TOPIC);
    let clones = Vec::from_iter((0..50).map(|_| reader.next_ref().unwrap().unwrap().clone()));
    group.commit(&reader).unwrap();
    assert_eq!(group.lag(TOPIC).unwrap(), 10);
    assert!(store.prune(&Retention::new().keep_bytes(0)).unwrap().log_start >= PhysicalOffset::new(SEGMENT_BYTES));
    assert!(clones.iter().map(orders::number).eq(0..50));
}

#[test]
fn a_reader_and_a_scan_that_have_caught_up_hold_no_segment_against_a_budget() {
    const BUDGET: u64 = 1 << 20;
    let scratch = Scratch::new();
    let options = mqsilo::Options::new().sync_interval(None).disk_budget(BUDGET, WhenFull::DropOldest);
    let store = options.open(scratch.path()).unwrap();
    let mut idlers = Vec::new();
    // Each round leaves two idle readers at another segment, and together those segments exceed the budget.
    for round in 0..40 {
        orders::append(&store, round * 200..(round + 1) * 200);
        let (mut reader, mut scan) = (store.read_topic(TOPIC), store.scan(None));
        while reader.next_ref().is_some() {}
        while scan.next_ref().is_some() {}
        idlers.push((reader, scan));
    }
    assert!(store.log_range().start.get() > BUDGET);
}
