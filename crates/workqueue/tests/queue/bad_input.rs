//! What is refused, and that nothing is lost by it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mqsilo::{Message, Timestamp};
use mqsilo_workqueue::{ErrorKind, Options, WorkQueue, redrive};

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
fn a_job_whose_properties_cannot_be_copied_holds_up_no_other() {
    let rig = Rig::new(Options::new());
    rig.store.append(Message::new(TOPIC, "large").key("k").property("p", &"v".repeat(32_700))).unwrap();
    rig.add("next");
    assert_eq!(rig.take().unwrap().body(), b"next");
    let letter = rig.queue.dead_letters().next().unwrap().unwrap();
    assert!(letter.body() == b"large" && letter.last_error().unwrap().ends_with("at offset 0"));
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
fn a_job_that_nearly_fills_a_segment_holds_up_no_other() {
    let rig = Rig::new(Options::new().max_attempts(1));
    let [too_large, largest] = [200, 2530].map(|left| "x".repeat(SEGMENT_BYTES as usize - left));
    let refused = rig.queue.schedule(Message::new(TOPIC, &too_large), rig.after(DAY));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    rig.add(&too_large);
    rig.add(&largest);
    rig.take().unwrap().retry("e".repeat(2000)).unwrap();
    let letters = Vec::from_iter(rig.queue.dead_letters().map(Result::unwrap));
    assert_eq!(Vec::from_iter(letters.iter().map(|letter| letter.body().len())), [0, largest.len()]);
    assert!(letters[0].last_error().unwrap().ends_with("all of it is at offset 0"));
}

#[test]
fn a_full_disk_loses_no_job() {
    let rig = Rig::new(Options::new());
    rig.add("first");
    rig.add("second");
    rig.queue.schedule(Message::new(TOPIC, "third"), rig.after(DAY)).unwrap();
    let first = rig.take().unwrap();
    rig.store.sync().unwrap();
    rig.disk.is_full.store(true, SeqCst);
    let full = ErrorKind::Store(mqsilo::ErrorKind::DiskFull);
    assert_eq!([first.ack().err(), rig.queue.take().err()].map(|error| error.unwrap().kind()), [full; 2]);
    rig.clock.advance(DAY);
    assert_eq!(rig.queue.tick().unwrap_err().kind(), full);
    rig.disk.is_full.store(false, SeqCst);
    let drained = std::iter::from_fn(|| rig.take().map(|job| job.ack().map(|()| job.body().to_vec()).unwrap()));
    assert_eq!(drained.collect::<Vec<_>>().join(&b' '), b"first third second");
}

#[test]
fn a_lease_that_has_run_out_says_so_before_any_upkeep() {
    let rig = Rig::new(Options::new().lease_time(DAY));
    rig.add("");
    let job = rig.take().unwrap();
    rig.clock.advance(DAY);
    assert_eq!([job.ack(), job.extend(DAY)].map(|it| it.unwrap_err().kind()), [ErrorKind::LeaseEnded; 2]);
    assert_eq!(rig.take().unwrap().attempt(), 2);
}
