//! The codec's limits and odd cases, as they reach the user of a store. The codec's own tests go into their details.

use std::net::SocketAddr;

use mqsilo::{ErrorKind, Message, Store};

use crate::files;
use crate::orders::TOPIC;
use crate::scratch::{Scratch, idle, offsets};

#[test]
fn properties_may_take_32767_bytes_and_no_more() {
    let scratch = Scratch::new();
    let store = idle().segment_bytes(1 << 16).open(scratch.path()).unwrap();
    // The name and two separators take 3 bytes, and the CRC 20.
    let value = "x".repeat(32_768 - 23);
    let refusal = store.append(Message::new(TOPIC, b"").property("a", &value)).unwrap_err();
    assert!(refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains("32767"), "{refusal}");
    store.append(Message::new(TOPIC, b"").property("a", &value[1..])).unwrap();
    scratch.crash(store);
    assert_eq!(scratch.open().read_topic(TOPIC).next().unwrap().unwrap().raw_properties().len(), 32_767);
}

#[test]
fn a_topic_that_is_no_directory_name_and_a_separator_in_a_property_are_refused() {
    let scratch = Scratch::new();
    let (store, long) = (scratch.open(), "t".repeat(128));
    let before = files::fingerprint(&scratch.path().join("consumequeue"));
    let topics = ["", ".", "..", "a/b", "../up", &long].map(|topic| Message::new(topic, b""));
    let properties = ["\x01", "\x02"].map(|separator| Message::new(TOPIC, b"").property("name", separator));
    for message in topics.into_iter().chain(properties) {
        assert_eq!(store.append(message).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    for topic in ["", ".", "..", "../commitlog"] {
        assert!(store.read_topic(topic).next().is_none() && !store.delete_topic(topic).unwrap());
    }
    store.close().unwrap();
    assert!(before == files::fingerprint(&scratch.path().join("consumequeue")));
}

#[test]
fn hosts_of_either_family_survive_recovery_with_every_later_field() {
    let hosts: [SocketAddr; 2] = ["192.0.2.7:10911", "[2001:db8::7]:10911"].map(|host| host.parse().unwrap());
    for (born_host, store_host) in hosts.into_iter().flat_map(|born| hosts.map(|store| (born, store))) {
        let scratch = Scratch::new();
        let store = idle().store_host(store_host).open(scratch.path()).unwrap();
        let receipt = store.append(Message::new(TOPIC, b"body").key("key").born_host(born_host)).unwrap();
        scratch.crash(store);

        let message = scratch.open().find(TOPIC, "key").next().unwrap().unwrap();
        assert_eq!((message.born_host(), message.store_host(), message.body()), (born_host, store_host, &b"body"[..]));
        assert_eq!(message.store_timestamp(), receipt.store_timestamp());
        assert_eq!(message.offset_msg_id(), receipt.offset_msg_id());
        assert_eq!(receipt.offset_msg_id().to_string().len(), if store_host.is_ipv4() { 32 } else { 56 });
    }
}

#[test]
fn keys_are_found_behind_a_pair_without_a_value_and_with_no_last_separator() {
    let scratch = Scratch::new();
    let store = idle().unit_crc(false).open(scratch.path()).unwrap();
    let receipt = store.append(Message::new(TOPIC, b"").raw_properties(b"empty\x01\x02KEYS\x01one  two")).unwrap();
    scratch.crash(store);
    let store = scratch.open();
    ["one", "two"].iter().for_each(|key| assert_eq!(offsets(store.find(TOPIC, key)), [receipt.physical_offset()]));
}

#[test]
fn a_body_crc_of_zero_from_another_writer_is_named_as_the_cause() {
    let scratch = Scratch::new();
    let store = idle().unit_crc(false).open(scratch.path()).unwrap();
    let receipts = store.append_batch(&[Message::new(TOPIC, b"one"), Message::new(TOPIC, b"two")]).unwrap();
    store.close().unwrap();
    scratch.patch_log(receipts[0].physical_offset(), 8, &[0; 4]);
    let error = Store::open_read_only(scratch.path()).unwrap().read_topic(TOPIC).next().unwrap().unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains("batch"), "{error}");
}

#[test]
fn the_limit_on_bodies_holds_for_an_append_to_a_work_queues_topic() {
    let scratch = Scratch::new();
    let store = mqsilo::Options::new().max_body_bytes(3).open(scratch.path()).unwrap();
    for topic in ["%DLQ%mine", "%JOBS%mine"] {
        assert_eq!(store.append(Message::new(topic, "four")).unwrap_err().kind(), mqsilo::ErrorKind::InvalidInput);
    }
}
