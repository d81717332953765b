//! Tests of the `harm` sweep itself.

use fastrand::Rng;
use serde_json::Value;

use super::case::Case;
use super::finding::Kind;
use super::subject::{self, Subject};
use super::{sweep, trial};
use crate::crash::workers::scratch;
use crate::workspace;

#[test]
fn the_parser_reads_the_units_that_rocketmq_reads() {
    let listed =
        std::fs::read_to_string(workspace::root().join("fixtures/rocketmq/5.3.3-mixed/messages.jsonl")).unwrap();
    let units = Subject::make("5.3.3-mixed").unwrap().log.units;
    assert_eq!(units.len(), listed.lines().count());
    for (unit, line) in units.iter().zip(listed.lines()) {
        let theirs: Value = serde_json::from_str(line).unwrap();
        assert_eq!(theirs["physical_offset"], unit.offset);
        assert_eq!(theirs["size"], unit.bytes.len());
        assert_eq!(theirs["topic"], unit.topic);
        assert_eq!(theirs["queue_id"], unit.queue_id);
        assert!(unit.queue_offset.is_none_or(|offset| theirs["queue_offset"] == offset));
    }
}

#[test]
fn the_sweep_has_20_000_cases_that_can_be_run_by_name() {
    let cases_of = |name: &String| sweep::cases(&Subject::make(name).unwrap(), &mut Rng::with_seed(0));
    let cases: Vec<_> = subject::names().unwrap().iter().flat_map(cases_of).collect();
    assert!(cases.len() >= 20_000);
    cases.iter().for_each(|case| assert_eq!(*case, case.to_string().parse().unwrap()));
}

#[test]
fn a_misnamed_unit_needs_only_one_repair() {
    for name in [
        "5.3.3-expired,flip:74550.0+remove:consumequeue,repair-open-append",
        "5.3.3-crashed,flip:2538.1+cut:consumequeue/Shipments/0/0@1000,repair-open-append",
        "5.3.3-mixed,flip:71822.4+flip:71834.2,repair-append-open",
        "own-aged-nocrc-closed,flip:12930.0+cut:consumequeue/orders/1/0@319,repair-append-open",
        "own-new-nocrc-closed,flip:888.1+cut:consumequeue/orders/0/320@160,repair-open-append",
    ] {
        let case: Case = name.parse().unwrap();
        let outcome = trial::run(&case, &Subject::make(&case.subject).unwrap(), scratch().unwrap().path()).unwrap();
        assert!(outcome.findings.is_empty(), "{name}: {:?}", outcome.findings);
    }
}

#[test]
fn a_message_that_the_store_does_not_give_fails_a_case() {
    let case: Case = "own-new-crc-closed,none,repair-append".parse().unwrap();
    let mut subject = Subject::make(&case.subject).unwrap();
    subject.log.units.last_mut().unwrap().queue_offset = Some(1_000);
    let outcome = trial::run(&case, &subject, scratch().unwrap().path()).unwrap();
    let kinds: Vec<_> = outcome.findings.iter().map(|finding| finding.kind).collect();
    assert_eq!(kinds, [Kind::OffsetReused, Kind::NotRestored, Kind::FalseAllClear]);
}
