//! What a work queue keeps of the log.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::{Message, Retention, WhenFull};
use mqsilo_workqueue::Options;

use crate::rig::{DAY, PATIENCE, Rig, SEGMENT_BYTES, TOPIC};

const KEPT: u64 = 4 * SEGMENT_BYTES;

/// Runs many times the limit through the queue. Returns the log's largest size.
fn churn(rig: &Rig) -> u64 {
    let round = |_| {
        for _ in 0..40 {
            rig.add(&"x".repeat(500));
            rig.take().unwrap().ack().unwrap();
        }
        rig.store.prune(&Retention::new().keep_bytes(KEPT)).unwrap();
        rig.store.log_range().end.get() - rig.store.log_range().start.get()
    };
    (0..40).map(round).max().unwrap()
}

#[test]
fn a_few_old_jobs_of_each_kind_stay_and_do_not_hold_the_log_back() {
    [0, 100].into_iter().for_each(keep_old_jobs_with_this_many_in_memory);
}

fn keep_old_jobs_with_this_many_in_memory(jobs: usize) {
    let mut rig = Rig::new(Options::new().ordered_by_key(true).lease_time(2 * DAY).max_in_memory(jobs));
    rig.queue.schedule(Message::new(TOPIC, "tomorrow"), rig.after(DAY)).unwrap();
    let cancelled = rig.queue.schedule(Message::new(TOPIC, "never"), rig.after(DAY)).unwrap();
    assert!(rig.queue.cancel(&cancelled).unwrap());
    rig.add("dead");
    rig.take().unwrap().reject("no").unwrap();
    rig.store.append_batch(&["leased", "waiting"].map(|body| Message::new(TOPIC, body).key("k"))).unwrap();
    let _leased = rig.take().unwrap();

    assert!(churn(&rig) <= KEPT + 2 * SEGMENT_BYTES);
    assert!(rig.store.log_range().start.get() > 5 * KEPT);
    rig.crash();
    assert_eq!(rig.queue.redrive().unwrap(), 1);
    rig.clock.advance(DAY);
    let drained = std::iter::from_fn(|| rig.take().map(|job| job.ack().map(|()| job.body().to_vec()).unwrap()));
    assert_eq!(drained.collect::<Vec<_>>().join(&b' '), b"dead leased waiting tomorrow");
}

#[test]
fn more_open_jobs_than_the_limit_all_stay_and_are_not_copied_for_ever() {
    let rig = Rig::new(Options::new().max_in_memory(500));
    let body = "x".repeat(1000);
    (0..1000).for_each(|_| drop(rig.queue.schedule(Message::new(TOPIC, &body), rig.after(DAY)).unwrap()));
    let written = rig.store.log_range().end.get();
    for _ in 0..20 {
        let pruned = rig.store.prune(&Retention::new().keep_bytes(KEPT)).unwrap();
        assert_eq!(pruned.held_by.as_deref(), Some("workers"));
        rig.queue.tick().unwrap();
    }
    assert!(rig.store.log_range().end.get() < 2 * written, "{:?} after {written}", rig.store.log_range());
    rig.clock.advance(DAY);
    assert_eq!(std::iter::from_fn(|| rig.take().map(|job| job.ack().unwrap())).count(), 1000);
}

#[test]
fn dead_letters_stay_for_the_time_that_is_set() {
    let rig = Rig::new(Options::new().keep_dead_for(DAY));
    rig.add("dead");
    rig.take().unwrap().reject("no").unwrap();
    rig.clock.advance(DAY / 2);
    churn(&rig);
    assert_eq!(rig.queue.dead_letters().next().unwrap().unwrap().last_error().as_deref(), Some("no"));
    rig.clock.advance(DAY / 2);
    assert_eq!(rig.counts(), [0; 4]);
    churn(&rig);
    assert_eq!(rig.store.read_topic("%DLQ%workers").count(), 0);
}

#[test]
fn a_long_lease_does_not_make_the_next_opening_read_the_whole_journal() {
    let rig = Rig::new(Options::new());
    rig.add("slow");
    let _slow = rig.take().unwrap();
    for _ in 0..10_100 {
        rig.add("");
        rig.queue.take().unwrap().unwrap().ack().unwrap();
    }
    rig.queue.tick().unwrap();
    // Of more than 20,000 records, the next opening reads those since the slow job was noted again.
    assert!(rig.store.group("workers").unwrap().lag("%JOBS%workers").unwrap() < 1000);
}

#[test]
fn a_backlog_that_is_over_a_new_disk_budget_can_be_worked_off() {
    let dir = tempfile::tempdir().unwrap();
    let added = 300;
    let job = Message::new(TOPIC, &[1; 10_000]);
    mqsilo::Store::open(dir.path()).unwrap().append_batch(&vec![job.clone(); added]).unwrap();
    let store = Arc::new(mqsilo::Options::new().disk_budget(2 << 20, WhenFull::Refuse).open(dir.path()).unwrap());
    let queue = Options::new().open(&store, TOPIC, "workers").unwrap();
    let add = || store.append(job.clone());
    for _ in 0..added {
        queue.take_timeout(PATIENCE).unwrap().unwrap().ack().unwrap();
    }
    assert!(queue.take_timeout(Duration::ZERO).unwrap().is_none());
    assert!(store.wait_for_room(PATIENCE).unwrap());
    queue.tick().unwrap();
    add().unwrap();
    assert!(store.log_bytes(store.log_range()).unwrap() < 2 << 20);
}
