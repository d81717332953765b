//! Messages and transactions that are sent again.

use mqsilo::{Conflict, ErrorKind, Message, Receipt};

use crate::scratch::Scratch;

fn place(receipt: &Receipt) -> impl PartialEq + std::fmt::Debug + use<> {
    (receipt.offset_msg_id(), receipt.queue_id(), receipt.queue_offset(), receipt.size(), receipt.store_timestamp())
}

#[test]
fn a_repeat_gets_the_first_receipt_after_a_crash_too() {
    let scratch = Scratch::new();
    let store = scratch.open();
    store.append(Message::new("t", "").key("an-id")).unwrap();
    let first = store.append(Message::new("t", "first").queue(3).dedup_id("an-id")).unwrap();
    scratch.crash(store);
    let store = scratch.open();
    let second = store.append(Message::new("t", "second").dedup_id("an-id")).unwrap();
    assert_eq!((first.is_duplicate(), second.is_duplicate(), place(&first)), (false, true, place(&second)));
    assert!(!store.append(Message::new("other", "").dedup_id("an-id")).unwrap().is_duplicate());
    assert_eq!(store.scan(None).count(), 3);
}

#[test]
fn a_durable_repeat_makes_the_first_durable() {
    let scratch = Scratch::new();
    let store = scratch.open();
    for (id, is_transacted) in [("a", false), ("b", true)] {
        let message = || Message::new("t", "").dedup_id(id);
        store.append(message()).unwrap();
        assert_eq!(store.find("t", id).durable_only(true).count(), 0);
        if is_transacted {
            store.transaction().append(message()).commit_durable().unwrap();
        } else {
            store.append_durable(message()).unwrap();
        }
        assert_eq!(store.find("t", id).durable_only(true).count(), 1);
    }
}

#[test]
fn one_id_makes_a_whole_transaction_a_repeat_unless_it_has_changed() {
    let scratch = Scratch::new();
    let store = scratch.open();
    let begin = || store.transaction().if_next_offset("t", 0, 0).append(Message::new("other", ""));
    let transaction = begin().append(Message::new("t", "").dedup_id("id"));
    let [first, second] = [(); 2].map(|()| transaction.clone().commit().unwrap());
    assert!(second.iter().all(Receipt::is_duplicate) && first.iter().map(place).eq(second.iter().map(place)));

    let error = transaction.append(Message::new("t", "one more")).commit().unwrap_err();
    assert!(matches!(error.conflict(), Some(Conflict::Repeat { found, .. }) if *found == first[1].physical_offset()));
    assert_eq!(store.scan(None).count(), 2);
}

#[test]
fn a_message_whose_first_is_damaged_is_stored_again() {
    let scratch = Scratch::new();
    let message = || Message::new("t", "body").dedup_id("id");
    let first = scratch.open().append(message()).unwrap();
    scratch.patch_log(first.physical_offset(), 88, b"x");
    let store = scratch.open();
    let error = store.transaction().if_newest("t", "id", None).commit().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert!(!store.append(message()).unwrap().is_duplicate());
}

#[test]
fn a_transaction_that_was_in_part_a_repeat_can_be_retried() {
    let scratch = Scratch::new();
    let store = scratch.open();
    let with_id = |id| Message::new("t", "").dedup_id(id);
    store.append(with_id("old")).unwrap();
    let messages = [with_id("old"), with_id("new"), with_id("new"), Message::new("t", "no id")];
    let [first, second] = [(); 2].map(|()| store.transaction().append_all(messages.clone()).commit().unwrap());
    assert!(second.iter().all(Receipt::is_duplicate) && first.iter().map(place).eq(second.iter().map(place)));
    assert_eq!(store.scan(None).count(), 3);
}
