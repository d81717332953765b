//! Several readers of one group, retries and resets: each message has its effect once, and no reset is undone.

use mqsilo::{Conflict, ErrorKind, Group, Message, Reader, ResetTo, Result, Retention, Store, Timestamp, Transaction};

use crate::orders::{self, TOPIC};
use crate::scratch::{Scratch, idle};

fn shop(scratch: &Scratch, orders: u32) -> (Store, Group) {
    let store = scratch.open();
    for number in 0..orders {
        store.append(Message::new("orders", &number.to_string()).tag("placed")).unwrap();
    }
    let billing = store.group("billing").unwrap();
    (store, billing)
}

fn after(count: usize, mut reader: Reader) -> Reader {
    assert_eq!(reader.by_ref().take(count).count(), count);
    reader
}

fn bill<'a>(store: &'a Store, billing: &Group, reader: &Reader) -> Transaction<'a> {
    store.transaction().append(Message::new("invoices", "")).advance(billing, reader)
}

/// Where the conflict says that the group is.
fn found<T: std::fmt::Debug>(outcome: Result<T>) -> u64 {
    match outcome.unwrap_err().conflict() {
        Some(Conflict::Position { found, .. }) => found.get(),
        other => panic!("{other:?}"),
    }
}

fn position(group: &Group) -> Option<u64> {
    group.position("orders", 0).map(|offset| offset.get())
}

#[test]
fn of_two_readers_that_overlap_only_the_first_commits() {
    for (first, second, is_from_group) in [(1, 1, true), (1, 3, true), (3, 1, true), (1, 1, false), (1, 3, false)] {
        let scratch = Scratch::new();
        let (store, billing) = shop(&scratch, 5);
        let new = || if is_from_group { billing.read_topic("orders") } else { store.read_topic("orders") };
        let (winner, loser) = (after(first, new()), after(second, new()));
        bill(&store, &billing, &winner).commit().unwrap();
        assert_eq!(found(bill(&store, &billing, &loser).commit()), first as u64);
        assert_eq!((store.read_topic("invoices").count(), position(&billing)), (1, Some(first as u64)));
        bill(&store, &billing, &after(1, winner)).commit().unwrap();
    }
}

#[test]
fn racing_readers_bill_each_order_once() {
    let scratch = Scratch::new();
    let store = scratch.open();
    for number in 0..300 {
        store.append(Message::new("orders", &number.to_string()).queue(number % 3)).unwrap();
    }
    let billing = store.group("billing").unwrap();
    let work = |batch: usize| {
        let mut reader = billing.read_topic("orders");
        while billing.lag("orders").unwrap() > 0 {
            let orders: Vec<_> = reader.by_ref().take(batch).map(Result::unwrap).collect();
            let invoices = orders.iter().map(|order| Message::new("invoices", order.body()));
            if let Err(error) = store.transaction().append_all(invoices).advance(&billing, &reader).commit() {
                assert_eq!(error.kind(), ErrorKind::Conflict);
                reader = billing.read_topic("orders");
            }
        }
    };
    std::thread::scope(|scope| (1..5).for_each(|batch| _ = scope.spawn(move || work(batch))));
    let bodies = |topic| Vec::from_iter(store.read_topic(topic).map(|message| message.unwrap().body().to_vec()));
    assert_eq!(bodies("invoices"), bodies("orders"));
}

#[test]
fn a_retry_of_a_commit_that_took_effect_is_a_conflict() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 5);
    let reader = after(1, billing.read_topic("orders"));
    let transaction = bill(&store, &billing, &reader);
    transaction.clone().commit().unwrap();
    assert_eq!(found(transaction.commit()), 1);

    // The caller gave up waiting, and so has not learnt that the commit was made.
    let reader = after(1, billing.read_topic("orders"));
    drop(bill(&store, &billing, &reader).commit_durable_async());
    assert_eq!(found(bill(&store, &billing, &reader).commit()), 2);
    assert_eq!(found(bill(&store, &billing, &after(1, reader)).commit()), 2);

    assert_eq!(store.read_topic("invoices").count(), 2);
}

#[test]
fn a_retry_of_a_commit_whose_sync_could_not_be_tried_is_a_conflict() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 1);
    let reader = after(1, billing.read_topic("orders"));
    scratch.disk.refuse_opening(Some(0));
    assert_eq!(bill(&store, &billing, &reader).commit_durable().unwrap_err().kind(), ErrorKind::Io);
    scratch.disk.refuse_opening(None);
    assert_eq!(found(bill(&store, &billing, &reader).commit()), 1);
}

#[test]
fn a_commit_that_was_refused_can_be_tried_again_and_commits_in_flight_build_on_each_other() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 5);
    let mut reader = after(1, billing.read_topic("orders"));
    bill(&store, &billing, &reader).if_next_offset("invoices", 0, 7).commit().unwrap_err();
    let mut in_flight = Vec::new();
    for _ in 0..4 {
        in_flight.push(bill(&store, &billing, &reader).commit_durable_async());
        reader = after(1, reader);
    }
    billing.commit(&reader).unwrap();
    assert_eq!((store.read_topic("invoices").count(), position(&billing)), (4, Some(5)));
}

#[test]
fn no_commit_moves_past_the_messages_of_a_refused_one_whose_future_is_still_held() {
    for earlier in [0, 1] {
        let scratch = Scratch::new();
        let (store, billing) = shop(&scratch, 3);
        let reader = after(earlier, billing.read_topic("orders"));
        let _accepted = (earlier > 0).then(|| bill(&store, &billing, &reader).commit_durable_async());
        let reader = after(1, reader);
        let _refused = bill(&store, &billing, &reader).append(Message::new("no topic", "")).commit_durable_async();
        assert_eq!(found(bill(&store, &billing, &after(1, reader)).commit()), earlier as u64);
    }
}

#[test]
fn a_reader_can_advance_after_its_plain_commit_could_not_be_saved() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 2);
    let reader = after(1, billing.read_topic("orders"));
    scratch.disk.refuse_opening(Some(0));
    assert_eq!(billing.commit(&reader).unwrap_err().kind(), ErrorKind::Io);
    scratch.disk.refuse_opening(None);
    bill(&store, &billing, &after(1, reader)).commit().unwrap();
    assert_eq!(position(&billing), Some(2));
}

#[test]
fn offsets_that_workers_keep_themselves_are_handled_once() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 5);
    let invoice = || store.transaction().append(Message::new("invoices", ""));
    assert_eq!(found(invoice().advance_over(&billing, "orders", 0, 2.into()..3.into()).commit()), 0);
    assert_eq!(found(invoice().advance_to(&billing, "orders", 0, 3).advance_to(&billing, "orders", 0, 1).commit()), 3);
    let backwards = invoice().advance_over(&billing, "orders", 0, 1.into()..0.into());
    assert_eq!(backwards.commit().unwrap_err().kind(), ErrorKind::InvalidInput);
    invoice().advance_to(&billing, "orders", 0, 1).commit().unwrap();
    assert_eq!(found(invoice().advance_to(&billing, "orders", 0, 1).commit()), 1);
    assert_eq!(found(invoice().advance_over(&billing, "orders", 0, 0.into()..3.into()).commit()), 1);
    assert_eq!(found(invoice().advance_over(&billing, "orders", 0, 2.into()..3.into()).commit()), 1);
    invoice().advance_over(&billing, "orders", 0, 1.into()..3.into()).commit().unwrap();
    assert_eq!((store.read_topic("invoices").count(), position(&billing)), (2, Some(3)));
}

#[test]
fn a_transaction_stores_nothing_once_the_topic_that_it_read_is_deleted() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 1);
    let [mut first, mut second] = [1, 1].map(|count| after(count, billing.read_topic("orders")));
    bill(&store, &billing, &first).commit().unwrap();
    store.delete_topic("orders").unwrap();
    assert_eq!(found(bill(&store, &billing, &second).commit()), 0);
    assert!(second.next().is_none() && first.next().is_none());
    assert_eq!(found(bill(&store, &billing, &second).commit()), 0);
    store.append(Message::new("orders", "")).unwrap();
    bill(&store, &billing, &after(1, first)).commit().unwrap();
}

#[test]
fn a_plain_commit_never_moves_the_group_back() {
    let scratch = Scratch::new();
    let (_store, billing) = shop(&scratch, 5);
    let [slow, fast] = [1, 3].map(|count| after(count, billing.read_topic("orders")));
    billing.commit(&fast).unwrap();
    billing.commit(&slow).unwrap();
    assert_eq!(position(&billing), Some(3));
    billing.commit_later(&after(3, slow)).unwrap();
    assert_eq!(position(&billing), Some(4));
}

#[test]
fn no_commit_of_an_open_reader_undoes_a_reset_or_a_removal() {
    let changes: [(fn(&Group), _); 4] = [
        (|group| group.reset("orders", None, ResetTo::Start).unwrap(), Some(0)),
        (|group| group.reset("orders", Some(0), ResetTo::Offset(3.into())).unwrap(), Some(3)),
        (|group| group.commit_offset("orders", 0, 1.into()).unwrap(), Some(1)),
        (|group| group.clone().remove().unwrap(), None),
    ];
    for (change, expected) in changes {
        let scratch = Scratch::new();
        let (store, billing) = shop(&scratch, 5);
        let reader = after(2, billing.read_topic("orders"));
        billing.commit(&reader).unwrap();
        let reader = after(2, reader);
        change(&billing);
        for outcome in [billing.commit(&reader), billing.commit_later(&reader)] {
            assert_eq!(found(outcome), expected.unwrap_or(0));
        }
        assert_eq!(found(bill(&store, &billing, &reader).commit()), expected.unwrap_or(0));
        assert_eq!(position(&billing), expected);
        billing.commit(&after(1, billing.read_topic("orders"))).unwrap();
        assert_eq!(position(&billing), Some(expected.unwrap_or(0) + 1));
    }
}

#[test]
fn a_reset_leaves_the_readers_of_other_queues_alone() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 5);
    store.append(Message::new("orders", "").queue(1)).unwrap();
    let reader = after(2, billing.read_queue("orders", 0));
    billing.reset("orders", Some(1), ResetTo::End).unwrap();
    billing.commit(&reader).unwrap();
    assert_eq!(position(&billing), Some(2));
}

#[test]
fn a_group_whose_filter_matches_nothing_does_not_hold_the_log() {
    let filters: [fn(Reader) -> Reader; 2] =
        [|reader| reader.tags("refunded".parse().unwrap()), |reader| reader.property("region", "north")];
    for filter in filters {
        let scratch = Scratch::new();
        let (store, billing) = shop(&scratch, 200);
        billing.subscribe("orders").unwrap();
        assert_eq!(filter(billing.read_topic("orders")).count(), 0);
        let pruned = store.prune(&Retention::new().keep_bytes(0)).unwrap();
        assert_eq!((pruned.held_by, store.stats().unwrap().segments), (None, 1));
    }
}

#[test]
fn a_filter_moves_no_group_past_a_message_that_someone_may_still_want() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 2);
    let refunds = || billing.read_topic("orders").tags("refunded".parse().unwrap());
    assert_eq!((refunds().count(), billing.topics().len()), (0, 0), "reading does not subscribe");

    billing.subscribe("orders").unwrap();
    let unfiltered = billing.read_topic("orders");
    assert_eq!((refunds().count(), position(&billing)), (0, None));
    let narrowed_later = after(1, unfiltered).tags("refunded".parse().unwrap());
    assert_eq!((narrowed_later.count(), position(&billing)), (0, None));

    store.append(Message::new("orders", "").tag("refunded")).unwrap();
    store.append(Message::new("orders", "").tag("placed")).unwrap();
    assert_eq!((refunds().count(), position(&billing)), (1, None), "the refund was not committed");
    let mut reader = after(1, refunds());
    bill(&store, &billing, &reader).commit().unwrap();
    assert_eq!((reader.next().is_none(), position(&billing)), (true, Some(4)));
    store.append(Message::new("orders", "").tag("refunded")).unwrap();
    bill(&store, &billing, &after(1, reader)).commit().unwrap();
}

#[test]
fn a_dedup_id_that_is_spelled_like_a_key_does_not_fail_a_condition_on_that_key() {
    let scratch = Scratch::new();
    let store = scratch.open();
    let with_id = store.append(Message::new("orders", "").dedup_id("17")).unwrap().physical_offset();
    let place =
        |expected| store.transaction().if_newest("orders", "17", expected).append(Message::new("orders", "").key("17"));
    store.transaction().if_newest("orders", "17", with_id).commit().unwrap();
    place(None).commit().unwrap();
    assert_eq!(place(Some(with_id)).commit().unwrap_err().kind(), ErrorKind::Conflict);
}

#[test]
fn a_removal_ends_the_commits_of_a_reader_that_has_made_none_yet() {
    let scratch = Scratch::new();
    let (_store, billing) = shop(&scratch, 2);
    billing.subscribe("orders").unwrap();
    let reader = after(1, billing.read_topic("orders"));
    billing.clone().remove().unwrap();
    assert_eq!((found(billing.commit(&reader)), billing.topics().len()), (0, 0));
}

#[test]
fn a_filter_moves_the_group_on_after_a_commit_by_offset_but_does_not_make_that_commit_its_readers() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 1);
    store.append(Message::new("orders", "").tag("other")).unwrap();
    let mut reader = after(1, billing.read_topic("orders").tags("placed".parse().unwrap()));
    billing.commit_offset("orders", 0, 1.into()).unwrap();
    assert_eq!((reader.next().is_none(), position(&billing)), (true, Some(2)));
    assert_eq!(found(bill(&store, &billing, &reader).commit()), 2);
}

#[test]
fn a_reader_with_until_yields_nothing_that_its_group_cannot_move_past() {
    let scratch = Scratch::new();
    let (store, billing) = shop(&scratch, 0);
    for millis in [1000, 9000, 2000] {
        store.append(Message::new("orders", "").stored_at(Timestamp::from_millis(millis))).unwrap();
    }
    let until = Timestamp::from_millis(5000);
    assert_eq!(billing.read_topic("orders").until(until).count(), 1);
    let reader = after(2, store.read_topic("orders").until(until));
    assert_eq!(bill(&store, &billing, &reader).commit().unwrap_err().kind(), ErrorKind::InvalidInput);
}

/// Returns a store with three orders in each of 50 queues, and a reader that has billed the first of each.
fn shop_of_many_queues(scratch: &Scratch) -> (Store, Group, Reader) {
    let store = idle().background_threads(false).open(scratch.path()).unwrap();
    for number in 0..150 {
        store.append(Message::new("orders", "").queue(number % 50)).unwrap();
    }
    let billing = store.group("billing").unwrap();
    let reader = after(50, billing.read_topic("orders"));
    bill(&store, &billing, &reader).commit().unwrap();
    (store, billing, reader)
}

#[test]
fn a_transaction_covers_what_its_reader_has_committed_without_one() {
    let scratch = Scratch::new();
    let (store, billing, reader) = shop_of_many_queues(&scratch);
    let reader = after(3, reader);
    billing.commit_later(&reader).unwrap();
    bill(&store, &billing, &after(1, reader)).commit().unwrap();
    scratch.crash(store);
    assert_eq!(scratch.open().group("billing").unwrap().lag("orders").unwrap(), 150 - 54);
}

#[test]
fn a_transaction_notices_a_reset_in_a_queue_that_its_reader_has_not_read_since_the_last() {
    let scratch = Scratch::new();
    let (store, billing, reader) = shop_of_many_queues(&scratch);
    billing.reset("orders", Some(30), ResetTo::Start).unwrap();
    assert_eq!(found(bill(&store, &billing, &after(1, reader)).commit()), 0);
}

#[test]
fn a_reader_of_many_queues_cannot_bill_what_a_reader_of_one_has_billed() {
    let scratch = Scratch::new();
    let (store, billing, mut reader) = shop_of_many_queues(&scratch);
    bill(&store, &billing, &after(1, billing.read_queue("orders", 30))).commit().unwrap();
    for _ in 0..30 {
        reader = after(1, reader);
        bill(&store, &billing, &reader).commit().unwrap();
    }
    // The conflict stays, also once the reader has gone on to other queues.
    for _ in 0..3 {
        reader = after(1, reader);
        assert_eq!(found(bill(&store, &billing, &reader).commit()), 2);
    }
}

#[test]
fn a_groups_advance_survives_a_kill_that_loses_the_state_file_after_the_clock_was_set_back() {
    let (scratch, clock) = (Scratch::new(), mqsilo::ManualClock::new(Timestamp::from_millis(1 << 41)));
    let options = mqsilo::Options::new().segment_bytes(256 << 10).sync_interval(None).background_threads(false);
    let store = options.clock(clock.clone()).open(scratch.path()).unwrap();
    orders::append(&store, 0..3);
    store.checkpoint().unwrap();
    clock.set_wall(Timestamp::from_millis(1 << 40));
    let group = store.group("billing").unwrap();
    let mut reader = group.read_topic(TOPIC);
    reader.next().unwrap().unwrap();
    store.transaction().advance(&group, &reader).commit().unwrap();
    // Enough for the queue to write out its buffer, several segments after the transaction.
    (0..17_000).for_each(|_| _ = store.append(Message::new(TOPIC, "")).unwrap());
    scratch.crash(store);
    std::fs::remove_file(scratch.path().join("mqsilo/state")).unwrap();

    let position = |store: Store| store.group("billing").unwrap().position(TOPIC, 0);
    assert_eq!(position(Store::open_read_only(scratch.path()).unwrap()), Some(1.into()));
    assert_eq!(position(Store::open(scratch.path()).unwrap()), Some(1.into()));
}
