//! What is refused, and that nothing is lost by it.

use std::time::Duration;

use mqsilo::{Message, Timestamp};
use mqsilo_workqueue::{ErrorKind, Lease, Options, WorkQueue, redrive};

use crate::rig::{DAY, GROUP, Rig, SEGMENT_BYTES, TOPIC};

#[test]
fn an_impossible_time_or_another_stores_transaction_leaves_the_lease_as_it_was() {
    let (rig, other) = (Rig::new(Options::new()), Rig::new(Options::new()));
    rig.add("");
    let job = rig.take().unwrap();
    let errors = [
        job.retry_after(Duration::MAX).err(),
        job.ack_with(other.store.transaction()).err(),
        rig.queue.schedule(Message::new(TOPIC, ""), Timestamp::from_millis(1_700_000_000_000_000)).err(),
        rig.queue.schedule(Message::new(TOPIC, ""), Timestamp::from_millis(-1)).err(),
        rig.queue.schedule(Message::new("other", ""), rig.after(DAY)).err(),
        rig.queue.schedule(Message::new(TOPIC, "").key("two words"), rig.after(DAY)).err(),
        rig.queue.schedule(Message::new(TOPIC, "").sys_flag(0xC), rig.after(DAY)).err(),
    ];
    assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::InvalidInput; 7]);
    assert_eq!((rig.counts(), other.store.scan(None).count()), ([0, 1, 0, 0], 0));
    job.extend(Duration::MAX).unwrap();
    assert!(!rig.queue.cancel("no such job").unwrap());
    job.reject("\u{1}\u{2}\0é".repeat(1000)).unwrap();
    assert_eq!(rig.queue.dead_letters().next().unwrap().unwrap().last_error().unwrap(), "   é".repeat(200));
}

#[test]
fn options_and_names_that_cannot_work_are_refused() {
    let rig = Rig::new(Options::new());
    let options = [
        Options::new().max_attempts(0),
        Options::new().max_in_flight(0),
        Options::new().lease_time(Duration::ZERO),
        Options::new().backoff(DAY, Duration::ZERO),
        Options::new().backoff(DAY, Duration::MAX),
    ];
    assert_eq!(options.map(|it| it.open(&rig.store, "t", "g").unwrap_err().kind()), [ErrorKind::InvalidInput; 5]);
    rig.store.group("reader").unwrap().subscribe("other").unwrap();
    for (topic, group) in [("t", "reader"), ("t", "a b"), ("a b", "g"), ("t", &"g".repeat(122)), ("%DLQ%g", "g")] {
        assert_eq!(WorkQueue::open(&rig.store, topic, group).unwrap_err().kind(), ErrorKind::InvalidInput, "{group}");
    }
    assert_eq!(WorkQueue::open(&rig.store, TOPIC, GROUP).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(
        [GROUP, "reader"].map(|it| redrive(&rig.store, it).unwrap_err().kind()),
        [ErrorKind::InUse, ErrorKind::InvalidInput]
    );
}

#[test]
fn a_repeat_of_a_scheduled_job_adds_nothing() {
    let rig = Rig::new(Options::new());
    let schedule = || rig.queue.schedule(Message::new(TOPIC, "").dedup_id("reminder-17"), rig.after(DAY)).unwrap();
    assert_eq!([schedule(), schedule()], ["reminder-17"; 2]);
    assert_eq!(rig.counts(), [0, 0, 1, 0]);
}

#[test]
fn a_cancelled_job_can_be_scheduled_again_under_its_id() {
    let rig = Rig::new(Options::new());
    let schedule = |body, due| rig.queue.schedule(Message::new(TOPIC, body).dedup_id("id"), rig.after(due)).unwrap();
    assert!(rig.queue.cancel(&schedule("first", DAY)).unwrap());
    assert_eq!([schedule("moved", Duration::ZERO), schedule("repeat", Duration::ZERO)], ["id"; 2]);
    let job = rig.take().unwrap();
    assert_eq!((job.body(), rig.counts()), (&b"moved"[..], [0, 1, 0, 0]));
}

#[test]
fn a_job_that_is_too_large_to_copy_can_fail_die_and_run_again_whole() {
    let mut rig = Rig::new(Options::new().max_attempts(2).max_in_memory(0));
    let [too_large, largest] = [200, 2530].map(|left| "x".repeat(SEGMENT_BYTES as usize - left));
    let refused = rig.queue.schedule(Message::new(TOPIC, &too_large), rig.after(DAY));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    rig.add(&too_large);
    rig.add(&largest);
    rig.store.append(Message::new(TOPIC, "").key("k").property("p", &"v".repeat(32_700))).unwrap();
    for _ in 0..2 {
        (0..3).for_each(|_| rig.take().unwrap().retry("e".repeat(2000)).unwrap());
        rig.clock.advance(DAY);
        rig.crash();
    }
    assert_eq!((rig.counts(), rig.queue.redrive().unwrap()), ([0, 0, 0, 3], 3));
    let size = |job: Lease| job.body().len() + job.message().property("p").map_or(0, |value| value.len());
    assert_eq!([(); 3].map(|()| size(rig.take().unwrap())), [too_large.len(), largest.len(), 32_700]);
}

#[test]
fn a_lease_that_has_run_out_says_so_before_any_upkeep() {
    let rig = Rig::new(Options::new().lease_time(DAY));
    rig.add("");
    let job = rig.take().unwrap();
    rig.clock.advance(DAY);
    assert_eq!([job.ack(), job.extend(DAY)].map(|it| it.unwrap_err().kind()), [ErrorKind::LeaseEnded; 2]);
    assert!(rig.take().is_none());
    rig.clock.advance(Duration::from_secs(1));
    assert_eq!(rig.take().unwrap().attempt(), 2);
}
