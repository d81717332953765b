//! Units whose CRC does not match, and which may be damaged or may carry a broker's copy of another unit's CRC.

use std::net::SocketAddr;

use mqsilo::{ErrorKind, FaultKind, Message, Options, PhysicalOffset, QueueOffset, StepKind, Store, Timestamp};
use unit_codec::{Encoder, Placement};

use crate::patient::{Patient, TOPIC, tiny};

const SEGMENT_BYTES: usize = 4096;
const TRAILER_LEN: usize = 20;

fn host(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn payment() -> Message<'static> {
    let message = Message::new(TOPIC, "paid").property("amount", "1000");
    message.born_host(host("192.0.2.9:50123")).store_host(host("192.0.2.7:10911"))
}

/// How a unit without seals ends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    NoCrc,
    TrueCrc,
    /// A copy of the CRC that the unit would have with one bit of its flag changed. A flip leaves the same bytes.
    OneBitOff,
    CopyAfterNuls,
    /// A true CRC, after which two bytes of the amount were changed. A copy can have the same bytes.
    ChangedAmount,
}

use Ending::{ChangedAmount, CopyAfterNuls, NoCrc, OneBitOff, TrueCrc};

/// A store with only a log, and the offsets of its units.
fn log_of(message: &Message<'_>, endings: &[Ending]) -> (Patient, Vec<PhysicalOffset>) {
    let (mut log, mut offsets) = (Vec::new(), Vec::new());
    for (number, &ending) in (0..).zip(endings) {
        let message = if ending == CopyAfterNuls { message.clone().property("raw", "a\0\0b") } else { message.clone() };
        let prepared = Encoder::new().unit_crc(ending != NoCrc).prepare(&message).unwrap().without_seals();
        let (mut unit, offset) = (vec![0; prepared.size()], PhysicalOffset::new(log.len() as u64));
        prepared.write(&mut unit, Placement::new(offset, QueueOffset::new(number), Timestamp::from_millis(1)));
        let digits_at = unit.len() - 11;
        match ending {
            NoCrc | TrueCrc => {}
            OneBitOff => unit[19] ^= 1,
            CopyAfterNuls => unit[digits_at..][..10].copy_from_slice(b"4321987650"),
            ChangedAmount => change_amount(&mut unit),
        }
        offsets.push(offset);
        log.extend(unit);
    }
    log.resize(SEGMENT_BYTES, 0);
    let patient = Patient::new();
    patient.put(patient.segment(0), &log);
    (patient, offsets)
}

fn change_amount(bytes: &mut [u8]) {
    let at = bytes.windows(4).position(|it| it == b"1000").unwrap();
    bytes[at..at + 2].copy_from_slice(b"97");
}

#[derive(Debug, PartialEq)]
enum Fate {
    Served,
    /// It is reported and cannot be read, but stays in the log.
    Left,
    Covered,
}

/// What becomes of the unit at `offset`. Every other unit must stay readable.
fn fate(patient: &Patient, offsets: &[PhysicalOffset], offset: PhysicalOffset) -> Fate {
    let readable = |store: &Store| {
        let intact = store.read_topic(TOPIC).filter(|it| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::Damaged));
        Vec::from_iter(intact.map(|message| message.unwrap().physical_offset()))
    };
    let log = || std::fs::read(patient.segment(0)).unwrap();
    let (before, read_only) = (log(), readable(&Store::open_read_only(&patient.root).unwrap()));
    let is_reported =
        patient.verify().faults.iter().any(|it| it.kind == FaultKind::DamagedLog && it.offset == Some(offset));
    patient.plan().apply(|_| {}).unwrap();
    assert_eq!(patient.plan().steps(), []);
    assert_eq!(readable(&patient.open()), read_only);
    let is_served = read_only.contains(&offset);
    assert_eq!(read_only, Vec::from_iter(offsets.iter().copied().filter(|&it| it != offset || is_served)));
    match (is_served, is_reported, log() == before, patient.verify().fault_count) {
        (true, false, true, 0) => Fate::Served,
        (false, true, true, 1) => Fate::Left,
        (false, true, false, 0) => Fate::Covered,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_mismatch_is_covered_only_if_its_neighbours_show_that_the_broker_appended_crcs() {
    let cases: [(&[Ending], Fate); 14] = [
        (&[NoCrc, OneBitOff, NoCrc], Fate::Served),
        (&[NoCrc, OneBitOff], Fate::Served),
        (&[NoCrc, CopyAfterNuls, NoCrc], Fate::Served),
        (&[CopyAfterNuls], Fate::Served),
        (&[TrueCrc, ChangedAmount], Fate::Served),
        (&[TrueCrc, ChangedAmount, NoCrc], Fate::Served),
        (&[OneBitOff], Fate::Left),
        (&[NoCrc, OneBitOff, TrueCrc], Fate::Left),
        (&[TrueCrc, OneBitOff, NoCrc], Fate::Left),
        (&[TrueCrc, CopyAfterNuls], Fate::Left),
        (&[TrueCrc, ChangedAmount, TrueCrc], Fate::Left),
        (&[TrueCrc, OneBitOff, TrueCrc], Fate::Covered),
        (&[OneBitOff, TrueCrc], Fate::Covered),
        (&[TrueCrc, CopyAfterNuls, TrueCrc], Fate::Covered),
    ];
    for (endings, expected) in cases {
        let (patient, offsets) = log_of(&payment(), endings);
        let suspect = endings.iter().position(|ending| ![NoCrc, TrueCrc].contains(ending)).unwrap();
        assert_eq!(fate(&patient, &offsets, offsets[suspect]), expected, "{endings:?}");
    }
}

#[test]
fn a_unit_that_may_be_intact_is_not_covered_because_its_queue_was_copied() {
    let (patient, _) = log_of(&payment(), &[OneBitOff]);
    let log = std::fs::read(patient.segment(0)).unwrap();
    let mut queue = [&[0; 8], &log[..4]].concat();
    queue.resize(160, 0);
    for id in [0, 1] {
        patient.put(format!("consumequeue/{TOPIC}/{id}/{:020}", 0), &queue);
    }
    patient.plan().apply(|_| {}).unwrap();
    assert!(std::fs::read(patient.segment(0)).unwrap() == log);
}

#[test]
fn a_unit_that_may_be_intact_is_not_cut_off_after_a_crash() {
    let (patient, offsets) = log_of(&payment(), &[TrueCrc, CopyAfterNuls]);
    patient.put("abort", b"");
    let store = patient.open();
    assert_eq!(store.recovery().cut_bytes, 0);
    let next = store.append(Message::new(TOPIC, "next")).unwrap();
    assert_eq!((next.queue_offset().get(), next.physical_offset() > offsets[1]), (2, true));
}

#[test]
fn a_unit_without_seals_whose_born_host_is_no_clients_is_not_served() {
    let store_host = host("192.0.2.7:10911");
    for born_host in [store_host, host("127.0.0.1:0")] {
        let message = payment().born_host(born_host);
        let (patient, offsets) = log_of(&message, &[ChangedAmount]);
        assert_eq!(fate(&patient, &offsets, offsets[0]), Fate::Left);
        let (patient, offsets) = log_of(&message, &[ChangedAmount, TrueCrc]);
        assert_eq!(fate(&patient, &offsets, offsets[0]), Fate::Covered);
    }
}

fn own_store(options: Options, message: &Message<'_>, count: usize) -> (Patient, Vec<PhysicalOffset>) {
    let patient = Patient::new();
    let store = options.open(&patient.root).unwrap();
    let offsets = (0..count).map(|_| store.append(message.clone()).unwrap().physical_offset()).collect();
    store.close().unwrap();
    (patient, offsets)
}

#[test]
fn a_changed_amount_in_what_we_wrote_is_damage_whatever_the_store_host() {
    let plain = Message::new(TOPIC, "paid").property("amount", "1000");
    for (options, message) in [(tiny(), payment()), (tiny().store_host(host("[2001:db8::7]:10911")), plain)] {
        let (patient, _) = own_store(options, &message, 1);
        let mut log = std::fs::read(patient.segment(0)).unwrap();
        change_amount(&mut log);
        patient.put(patient.segment(0), &log);
        let read = Store::open_read_only(&patient.root).unwrap().read_topic(TOPIC).next().unwrap();
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Damaged);
        assert!(patient.repair().contains(&StepKind::CoverDamage));
    }
}

#[test]
fn noise_that_wipes_out_a_crc_and_the_property_before_it_is_damage() {
    for noise in [&[0xE9; TRAILER_LEN + 3][..], &[0; 12]] {
        let (patient, offsets) = own_store(tiny(), &Message::new(TOPIC, "paid").property("amount", "1000"), 3);
        patient.overwrite(patient.segment(0), offsets[2].get() - TRAILER_LEN as u64 - 3, noise);
        assert_eq!(fate(&patient, &offsets, offsets[1]), Fate::Covered);
    }
}
