//! Groups that have no position yet, and readers that retention overtakes before they have begun.

use mqsilo::{ErrorKind, Message, Reader, Retention, Store};

use crate::scratch::Scratch;

fn fill(store: &Store) {
    (0..100).for_each(|number| _ = store.append(Message::new("t", &[1; 100]).queue(number % 2)).unwrap());
}

fn nothing() -> Retention {
    Retention::new().keep_bytes(0)
}

fn expiries(reader: Reader) -> usize {
    reader.filter_map(Result::err).inspect(|error| assert_eq!(error.kind(), ErrorKind::Expired)).count()
}

#[test]
fn a_commit_or_a_subscription_before_the_first_message_holds_retention_back() {
    for is_committed in [false, true] {
        let scratch = Scratch::new();
        let store = scratch.open();
        let group = store.group("g").unwrap();
        if is_committed { group.commit(&group.read_topic("t")) } else { group.subscribe("t") }.unwrap();
        scratch.crash(store);

        let store = scratch.open();
        fill(&store);
        assert_eq!(store.prune(&nothing()).unwrap().held_by.as_deref(), Some("g"));
        let rows = store.stats().unwrap().groups;
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| (row.queue_id, row.position.get(), row.lag))),
            [(0, 0, 50), (1, 0, 50)]
        );
        assert_eq!(store.group("g").unwrap().read_topic("t").map(Result::unwrap).count(), 100);
    }
}

#[test]
fn a_name_that_no_topic_can_have_is_refused() {
    let scratch = Scratch::new();
    assert_eq!(scratch.open().group("g").unwrap().subscribe("a@b").unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn whoever_was_there_before_the_messages_expired_learns_of_it() {
    for queue_file_entries in [1, 7, 1000] {
        let scratch = Scratch::new();
        let store = crate::scratch::idle().queue_file_entries(queue_file_entries).open(scratch.path()).unwrap();
        store.group("early").unwrap().subscribe("t").unwrap();
        let mut before_the_topic = store.read_topic("t");
        assert!(before_the_topic.next().is_none());
        fill(&store);
        let unasked = store.read_queue("t", 1);
        store.prune(&nothing().drop_unread(true)).unwrap();
        assert_eq!([before_the_topic, unasked, store.read_topic("t")].map(expiries), [2, 1, 0]);

        store.group("late").unwrap().subscribe("t").unwrap();
        scratch.crash(store);
        let store = scratch.open();
        assert_eq!(["early", "late"].map(|name| expiries(store.group(name).unwrap().read_topic("t"))), [2, 0]);
    }
}
