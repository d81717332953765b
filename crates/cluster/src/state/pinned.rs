//! Tests that pin the encoding of every record that a node stores to the bytes that release 2 wrote.
//!
//! `postcard` identifies fields and variants only by their position, and some of the types belong to openraft. A
//! reordering in either place would still compile, and would change the meaning of every stored Raft log. Never edit
//! the bytes here: a new variant goes at the end of its enum, and gets a new row.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use mqsilo::{AdminRecord, ChangeRecord, Conflict, Message, Options, Result, Stamp, Store, Timestamp, WriteRecord};
use openraft::{BasicNode, EntryPayload};
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use super::mark::{Charter, Mark};
use crate::Settings;
use crate::types::{ChangeCall, Control, Entry, Leadership, LogId, Membership, Proposal, Ticket, Vote, decode, encode};

/// Decodes a hex string. Spaces are ignored, and only separate the fields for readability.
fn bytes_of(hex: &str) -> Vec<u8> {
    let digits = hex.replace(' ', "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn hex_of(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Decodes `bytes`, and checks that the value is encoded as the same bytes again.
#[track_caller]
fn round_trip<'a, T: Deserialize<'a> + Serialize>(bytes: &'a [u8]) -> T {
    let value = decode(bytes).unwrap();
    assert_eq!(hex_of(&encode(&value)), hex_of(bytes));
    value
}

/// Checks both directions: `$value` is encoded as `$hex`, and `$hex` is decoded as `$value`.
macro_rules! assert_pinned {
    ($type:ty, $value:expr, $hex:expr) => {{
        let (value, bytes): ($type, _) = ($value, bytes_of($hex));
        assert_eq!(hex_of(&encode(&value)), hex_of(&bytes));
        assert_eq!(format!("{:?}", round_trip::<$type>(&bytes)), format!("{value:?}"));
    }};
}

fn log_id() -> LogId {
    LogId::new(Leadership { term: 2, node_id: 3 }, 4)
}

/// Returns a joint membership in the middle of a change from the voter 7 to the voters 7 and 8, with node 9 as a
/// learner.
fn joint_members() -> openraft::Membership<u64, BasicNode> {
    let nodes = [(7, "a:1"), (8, "b:2"), (9, "c:3")].map(|(id, address)| (id, BasicNode::new(address)));
    openraft::Membership::new(vec![[7].into(), [7, 8].into()], BTreeMap::from(nodes)).unwrap()
}

#[test]
fn every_kind_of_entry_keeps_its_bytes() {
    let entry = |payload| Entry { log_id: log_id(), payload };
    let proposal = Proposal {
        node: 5,
        ticket: Ticket { number: 6, process: 7 },
        time: Timestamp::from_millis(8),
        dedup_window_millis: 9,
        calls: vec![0xAA, 0xBB].into(),
    };
    assert_pinned!(Entry, entry(EntryPayload::Blank), "020304 00");
    assert_pinned!(Entry, entry(EntryPayload::Normal(proposal)), "020304 01 05 0607 10 09 02aabb");
    assert_pinned!(
        Entry,
        entry(EntryPayload::Membership(joint_members())),
        "020304 02 02 0107 020708 03 0703613a31 0803623a32 0903633a33"
    );
}

#[test]
fn votes_and_log_ids_keep_their_bytes() {
    assert_pinned!(Vote, Vote::new(8, 9), "08 09 00");
    assert_pinned!(Vote, Vote::new_committed(8, 9), "08 09 01");
    assert_pinned!(LogId, log_id(), "02 03 04");
}

#[test]
fn marks_keep_their_bytes() {
    let mark = Mark {
        founding: 10,
        applied: Some(log_id()),
        calls_done: 5,
        is_begun: false,
        digest: Some(6),
        tickets: [(1, Ticket { number: 2, process: 3 })].into(),
        membership: Membership::new(Some(LogId::new(Leadership { term: 1, node_id: 7 }, 2)), joint_members()).into(),
        ..Mark::default()
    };
    let full = "01 0a 01020304 05 00 0106 01010203 01010702 02 0107 020708 03 0703613a31 0803623a32 0903633a33";
    for (mark, hex) in [(mark, full), (Mark { is_begun: true, ..Mark::default() }, "01 00 00 00 01 00 00 00 00 00")] {
        assert_eq!(mark.to_bytes(), bytes_of(hex));
        assert_pinned!((u8, Mark), (1, mark), hex);
    }
}

#[test]
fn settings_keys_and_the_marks_that_hold_them_keep_their_bytes() {
    let settings = Settings {
        keep_for_millis: Some(1),
        keep_bytes: Some(2),
        drop_unread: true,
        dedup_window_millis: Some(3),
        disk_budget: Some(4),
        drop_oldest: false,
    };
    let (adopted, both) = (Settings::default(), "0101 0102 01 0103 0104 00 000000000000");
    assert_eq!(Control::Settings { settings, adopted }.to_call(), bytes_of(&format!("02 00 {both}")));
    assert_eq!(Control::Key { node: 5, key: 6 }.to_call(), bytes_of("02 01 05 06"));

    let charter = Some(Charter { settings, adopted, keys: [(5, 6)].into() }.into());
    let bytes = bytes_of(&format!("02 00 00 00 00 00 00 00 00 00 0000000000000007 {both} 010506"));
    assert_eq!(Mark { previous: 7, charter, ..Mark::default() }.to_bytes(), bytes);
    assert_eq!(Mark::from_bytes(&bytes).unwrap().to_bytes(), bytes);
}

#[test]
fn appends_and_batches_keep_their_bytes() {
    let full = Message::new("t", "b")
        .queue(3)
        .key("k")
        .key("l")
        .tag("g")
        .property("p", "v")
        .dedup_id("i")
        .raw_properties(b"r\x01s")
        .flag(1)
        .sys_flag(2)
        .reconsume_times(3)
        .prepared_transaction_offset(4)
        .born_at(Timestamp::from_millis(5))
        .stored_at(Timestamp::from_millis(6))
        .born_host("10.0.0.1:7".parse().unwrap())
        .store_host("[::2]:8".parse().unwrap());
    assert_pinned!(
        ChangeCall<'_>,
        (None, ChangeRecord::Append(full)),
        "00 00 0174 0162 03 02016b016c 0167 02 01700176 08554e49515f4b45590169 03720173 02040608 010a 010c \
         01000a00000107 01010000000000000000000000000000000208 00 01"
    );
    let batch = WriteRecord::batch(vec![Message::new("t", "a"), Message::new("u", "b").copied(true)]);
    assert_pinned!(
        ChangeCall<'_>,
        (Some(Leadership { term: 2, node_id: 3 }), ChangeRecord::Write(batch)),
        "010203 01 02 0174 0161 00 00 00 00 00 00000000 0000 0000 00 00 \
                      0175 0162 00 00 00 00 00 00000000 0000 0000 01 00 \
         00 00 00"
    );
}

#[test]
fn every_administrative_change_keeps_its_bytes() {
    for (admin, hex) in [
        (AdminRecord::Subscribe { group: "g", topic: "t" }, "00 02 00 0167 0174"),
        (AdminRecord::RemoveGroup("g"), "00 02 01 0167"),
        (AdminRecord::DeleteTopic("t"), "00 02 02 0174"),
        (AdminRecord::Prune { before: 300.into(), drop_unread: false }, "00 02 03 ac02 00"),
        (AdminRecord::Prune { before: 0.into(), drop_unread: true }, "00 02 03 00 01"),
    ] {
        assert_pinned!(ChangeCall<'_>, (None, ChangeRecord::Admin(admin)), hex);
    }
}

/// Creates a store whose topic `t` has three messages in queue 1. The first is at physical offset 0, and is the only
/// one with the key `k`.
fn store_in(dir: &tempfile::TempDir) -> Store {
    let options = Options::new().segment_bytes(1 << 16).queue_file_entries(8).index_slots(4).index_entries(16);
    let store = options.for_member(1 << 16).open(dir.path()).unwrap();
    let message = Message::new("t", "").queue(1);
    store.append_batch(&[message.clone().key("k"), message.clone(), message]).unwrap();
    store
}

/// Builds a transaction from hex-encoded conditions and group moves, and applies it to `store`. Those types are private
/// to the store crate, so the tests pin their encoding through its effect on a store.
fn apply_transaction(store: &Store, conditions: &str, moves: &str) -> Result<()> {
    let bytes = bytes_of(&format!("00 01 00 {conditions} {moves} 01"));
    let (None, ChangeRecord::Write(write)) = round_trip::<ChangeCall<'_>>(&bytes) else {
        panic!("the call is not a write")
    };
    store.apply(&write, &Stamp { time: None, dedup_window: Duration::ZERO, mark: b"" }).map(drop)
}

#[test]
fn every_condition_keeps_its_bytes_and_its_meaning() {
    let dir = tempfile::tempdir().unwrap();
    let store = store_in(&dir);
    let conflict = |condition: &str| {
        let outcome = apply_transaction(&store, &format!("01 {condition}"), "00");
        outcome.err().map(|error| error.conflict().unwrap().clone())
    };
    // The hex fields of an `if_newest` condition are the variant, the topic, the key and the expected offset.
    assert_eq!(conflict("00 0174 016b 0100"), None);
    assert_eq!(conflict("00 0174 016c 00"), None);
    assert!(matches!(conflict("00 0174 016b 0101"), Some(Conflict::Newest { .. })));
    assert!(matches!(conflict("00 0174 016b 00"), Some(Conflict::Newest { .. })));
    // The hex fields of an `if_next_offset` condition are the variant, the topic, the queue id and the expected offset.
    assert_eq!(conflict("01 0174 01 03"), None);
    assert!(matches!(conflict("01 0174 03 01"), Some(Conflict::NextOffset { .. })));
}

#[test]
fn moves_of_a_group_keep_their_bytes_and_their_meaning() {
    let dir = tempfile::tempdir().unwrap();
    let store = store_in(&dir);
    // The hex fields of a move are the group, the topic, the log offset at which the move was valid, pairs of queue id
    // and offset, and whether the position may move backwards.
    let position_after = |wanted: &str| {
        let outcome = apply_transaction(&store, "00", &format!("01 {wanted}"));
        (outcome.is_ok(), store.group("g").unwrap().position("t", 1).map(|position| position.get()))
    };
    assert_eq!(position_after("0167 0174 64 010102 00"), (true, Some(2)));
    assert_eq!(position_after("0167 0174 64 010101 00"), (false, Some(2)));
    assert_eq!(position_after("0167 0174 64 010101 01"), (true, Some(1)));

    store.delete_topic("t").unwrap();
    store.append(Message::new("t", "").queue(1)).unwrap();
    assert_eq!(position_after("0167 0174 64 010101 00"), (true, None));
    assert_eq!(position_after("0167 0174 ff7f 010101 00"), (true, Some(1)));
}

/// The expected bytes of a test journal in hex, one record per element: the truncation with which every journal begins,
/// three entries, a truncation from the third entry, a vote, a purge of the first entry, and the vote that the purge
/// writes again.
const JOURNAL: [&str; 8] = [
    "00000073daa320a700000000000000000000000200000000000000000000000000000000\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     00000000047261667400145f5f435243333223013530383035333534303202",
    "00000074daa320a7050f3d63000000000000000100000000000000010000000000000073\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     00000001e1047261667400145f5f435243333223013031343738393939373102",
    "00000074daa320a71c066cd90000000000000001000000000000000200000000000000e7\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     00000001e2047261667400145f5f435243333223013035333534353039303002",
    "00000074daa320a76b015c4f00000000000000010000000000000003000000000000015b\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     00000001e3047261667400145f5f435243333223013032313433393737343002",
    "00000073daa320a7000000000000000000000002000000000000000300000000000001cf\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     00000000047261667400145f5f435243333223013137353232363533373102",
    "00000074daa320a76b643b84000000000000000400000000000000000000000000000242\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     0000000176047261667400145f5f435243333223013933313636323530343102",
    "00000074daa320a702079eb10000000000000003000000000000000100000000000002b6\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     0000000170047261667400145f5f435243333223013135313439373537303102",
    "00000074daa320a76b643b8400000000000000040000000000000000000000000000032a\
     0000000000000000000000007f0000010000000000000000000000007f00000100000000000000000000000000000000\
     0000000176047261667400145f5f435243333223013535353231373836373002",
];
/// The expected bytes of the file `synced` in hex: the owner's Raft id, the start and end of the synced range, and a
/// CRC.
const SYNCED: &str = "0000000000000007 0000000000000000 000000000000039e bfc95beb";
const SEGMENT: &str = "log/00000000000000000000";
const SEGMENT_BYTES: usize = 4096;

#[test]
fn every_record_of_the_journal_keeps_its_bytes_and_its_meaning() {
    let open = |dir: &std::path::Path| {
        Journal::open(dir, commitlog::Options::new().segment_bytes(SEGMENT_BYTES as u64)).unwrap().unwrap()
    };
    let mut segment = bytes_of(&JOURNAL.concat());
    segment.resize(SEGMENT_BYTES, 0);

    let written = tempfile::tempdir().unwrap();
    Journal::create(written.path(), 7).unwrap();
    let mut journal = open(written.path());
    (1..=3).for_each(|index| journal.append(index, &[0xE0 + index as u8]).unwrap());
    journal.truncate_from(3).unwrap();
    journal.set_vote(b"v").unwrap();
    journal.purge_to(1, b"p").unwrap();
    journal.syncer().sync().unwrap();
    assert_eq!(hex_of(&fs::read(written.path().join(SEGMENT)).unwrap()), hex_of(&segment));
    assert_eq!(fs::read(written.path().join("synced")).unwrap(), bytes_of(SYNCED));

    let stored = tempfile::tempdir().unwrap();
    fs::create_dir(stored.path().join("log")).unwrap();
    fs::write(stored.path().join(SEGMENT), segment).unwrap();
    fs::write(stored.path().join("synced"), bytes_of(SYNCED)).unwrap();
    let journal = open(stored.path());
    assert_eq!((journal.owner(), journal.indexes()), (7, 2..3));
    assert_eq!((journal.vote(), journal.purged()), (Some(&b"v"[..]), Some(&b"p"[..])));
    assert_eq!(journal.entry(2).unwrap().body(), [0xE2]);
}
