//! A repair that builds while it plans ends just as one that plans first.

use mqsilo::{ErrorKind, Options, Repair};

use crate::patient::{Files, PER_SEGMENT, Patient, TOPIC, append, files_in, tiny};

fn prepare(patient: &Patient) -> mqsilo::Result<Repair> {
    Repair::prepare(&patient.root, &tiny(), |_| {})
}

fn derived(patient: &Patient) -> ([Files; 2], Vec<Vec<u8>>) {
    let index = files_in(&patient.path("index")).into_values().collect();
    (["commitlog", "consumequeue"].map(|dir| files_in(&patient.path(dir))), index)
}

#[test]
fn it_takes_the_same_steps_to_the_same_files_whatever_else_it_finds_later() {
    for (lost, is_damaged) in [&["consumequeue"][..], &["index"], &["consumequeue/orders/1", "index"], &[]]
        .into_iter()
        .flat_map(|lost| [(lost, false), (lost, true)])
    {
        let (patient, receipts) = Patient::with_orders(40);
        lost.iter().for_each(|part| patient.remove(part));
        if is_damaged {
            patient.damage(receipts[30].physical_offset());
        }
        let files = patient.files();
        let steps = patient.repair();
        let expected = derived(&patient);

        patient.restore(&files);
        let repair = prepare(&patient).unwrap();
        assert_eq!(patient.path("mqsilo/repair").exists(), !lost.is_empty() && !is_damaged);
        let mut passes = 0;
        repair.apply(|progress| passes += usize::from(progress.done == 0)).unwrap();
        assert_eq!(passes, usize::from(is_damaged), "{lost:?}");
        assert_eq!(Vec::from_iter(repair.steps().iter().map(|step| step.kind)), steps, "{lost:?}");
        assert!(derived(&patient) == expected, "{lost:?}, {is_damaged}");
        assert_eq!(patient.plan().steps(), []);
    }
}

#[test]
fn the_first_fault_can_be_at_any_unit_and_after_one_without_its_body_crc() {
    const BODY_CRC_POSITION: u64 = 8;
    for (before, lacks_crc) in (1..2 * PER_SEGMENT + 2).flat_map(|before| [(before, false), (before, true)]) {
        let patient = Patient::new();
        let store = tiny().unit_crc(!lacks_crc).open(&patient.root).unwrap();
        append(&store, "early", 0..before);
        append(&store, TOPIC, before..20);
        store.close().unwrap();
        let whole = derived(&patient);
        patient.remove("consumequeue/orders");
        if lacks_crc {
            patient.overwrite(patient.segment(0), BODY_CRC_POSITION, &[0; 4]);
        }
        let repair = prepare(&patient).unwrap();
        assert_eq!(patient.path("mqsilo/repair").exists(), !lacks_crc, "{before}");
        repair.apply(|_| {}).unwrap();
        assert!(derived(&patient) == whole, "{before}, {lacks_crc}");
    }
}

#[test]
fn it_keeps_writers_out_and_leaves_nothing_if_it_is_dropped() {
    let (patient, _) = Patient::with_orders(40);
    patient.remove("consumequeue");
    let files = patient.files();
    let repair = prepare(&patient).unwrap();
    assert_eq!(tiny().open(&patient.root).unwrap_err().kind(), ErrorKind::Locked);
    drop(repair);
    assert!(patient.files() == files && !patient.path("mqsilo/repair").exists());
}

#[test]
fn it_can_be_stopped_at_any_call() {
    let (patient, _) = Patient::with_orders(20);
    let whole = derived(&patient);
    ["consumequeue", "index"].iter().for_each(|part| patient.remove(part));
    let files = patient.files();
    for call in 0.. {
        patient.restore(&files);
        patient.disk.fail(call..usize::MAX);
        let outcome = prepare(&patient).and_then(|repair| repair.apply(|_| {}));
        patient.disk.fail(0..0);
        patient.repair();
        assert!(derived(&patient) == whole, "call {call}");
        if outcome.is_ok() {
            return assert!(call > 100);
        }
    }
}

/// The log is large enough for a second thread to read ahead, which must stop at damage and start again after it.
#[test]
fn reading_ahead_finds_what_one_thread_finds() {
    let patient = Patient::new();
    let store =
        Options::new().segment_bytes(1 << 20).index_slots(100).index_entries(10_000).open(&patient.root).unwrap();
    let receipts = append(&store, TOPIC, 0..30_000);
    store.close().unwrap();
    for receipt in [&receipts[10_000], &receipts[10_001], &receipts[20_000], &receipts[29_999]] {
        let offset = receipt.physical_offset().get();
        patient.overwrite(format!("commitlog/{:020}", offset >> 20 << 20), offset % (1 << 20) + 90, b"!");
    }
    let alone = Repair::plan_with(&patient.root, &tiny(), |_| {}).unwrap();
    let together = Repair::plan(&patient.root, |_| {}).unwrap();
    assert_eq!(together.verification().units, 30_000 - 4);
    assert_eq!((&together.verification().faults, together.steps()), (&alone.verification().faults, alone.steps()));
}
