//! What counts as a failed attempt, and what a failure does to other jobs.

use std::time::Duration;

use mqsilo::Message;
use mqsilo_workqueue::{NewJob, Options};

use crate::rig::{DAY, HOUR, Rig, SECOND, TOPIC};

#[test]
fn a_dropped_lease_an_expired_one_and_a_crash_all_back_off() {
    let mut rig = Rig::new(Options::new().backoff(HOUR, HOUR));
    rig.add("");
    let mut errors = Vec::new();
    let mut lease = rig.take().unwrap();
    for way in 0..3 {
        match way {
            0 => drop(lease),
            1 => rig.clock.advance(60 * SECOND),
            _ => rig.crash(),
        }
        assert_eq!(rig.counts(), [0, 0, 1, 0]);
        rig.clock.advance(HOUR / 2 - SECOND);
        assert!(rig.take().is_none());
        rig.clock.advance(HOUR);
        lease = rig.take().unwrap();
        errors.push(lease.last_error().unwrap().into_owned());
    }
    assert_eq!(errors, ["the lease was dropped", "the lease ran out", "the process ended during the lease"]);
}

#[test]
fn putting_a_job_off_and_handing_it_back_use_no_attempt() {
    let mut rig = Rig::new(Options::new().max_attempts(1));
    rig.add("");
    rig.take().unwrap().retry_after(HOUR).unwrap();
    rig.clock.advance(HOUR);
    rig.take().unwrap().hand_back().unwrap();
    for is_dropped in [true, false] {
        let lease = rig.take().unwrap();
        assert!(!rig.queue.shutdown(Duration::ZERO));
        let _kept = (!is_dropped).then_some(lease);
        rig.crash();
    }
    let job = rig.take().unwrap();
    assert_eq!((job.attempt(), job.last_error()), (1, None));
}

#[test]
fn a_job_that_kills_the_process_dies_alone_even_if_the_same_jobs_always_run_beside_it() {
    for max_attempts in [1, 4] {
        let mut rig = Rig::new(Options::new().max_attempts(max_attempts));
        ["a", "poison", "b"].into_iter().for_each(|body| rig.add(body));
        let mut done = 0;
        while rig.counts()[..3] != [0; 3] {
            let leases = Vec::from_iter(std::iter::from_fn(|| rig.take()));
            if leases.iter().any(|job| job.body() == b"poison") {
                rig.crash();
            } else {
                done += leases.iter().map(|job| job.ack().unwrap()).count();
            }
            rig.clock.advance(DAY);
        }
        let dead = Vec::from_iter(rig.queue.dead_letters().map(|job| job.unwrap().body().to_vec()));
        assert_eq!((done, dead), (2, vec![b"poison".to_vec()]));
    }
}

#[test]
fn a_job_that_must_run_alone_holds_the_others_up_for_a_limited_time() {
    let mut rig = Rig::new(Options::new().lease_time(HOUR));
    ["a", "b"].into_iter().for_each(|body| rig.add(body));
    for _ in 0..3 {
        let _leases = [rig.take().unwrap(), rig.take().unwrap()];
        rig.crash();
        rig.clock.advance(DAY);
    }
    let first = rig.take().unwrap();
    first.extend(DAY).unwrap();
    for _ in 0..2 {
        assert!(rig.take().is_none());
        rig.clock.advance(HOUR);
    }
    assert!(rig.take().is_some());
}

#[test]
fn a_backoff_that_began_under_a_wrong_clock_ends_after_the_clock_is_corrected() {
    for (in_memory, has_crash) in [(0, false), (10, false), (10, true)] {
        let mut rig = Rig::new(Options::new().max_in_memory(in_memory));
        let now = rig.clock.wall();
        rig.clock.set_wall(rig.after(365 * DAY));
        rig.add("retried");
        rig.take().unwrap().retry("busy").unwrap();
        rig.queue.add(NewJob::new(Message::new(TOPIC, "due")).after(Duration::ZERO)).unwrap();
        rig.queue.schedule(Message::new(TOPIC, "dated"), rig.after(SECOND)).unwrap();
        rig.clock.set_wall(now);
        if has_crash {
            rig.crash();
        }
        assert_eq!(rig.drain(), ["due"]);
        rig.clock.advance(SECOND);
        assert_eq!(rig.drain(), ["retried"]);
    }
}

#[test]
fn deleting_any_of_the_queues_topics_discards_only_the_jobs_in_it() {
    for (topic, left) in [
        (TOPIC, "dead retried scheduled"),
        ("%JOBS%workers", "dead unread"),
        ("%DLQ%workers", "retried scheduled unread"),
    ] {
        let mut rig = Rig::new(Options::new().lease_time(2 * DAY));
        ["dead", "retried", "leased", "unread"].into_iter().for_each(|body| rig.add(body));
        rig.take().unwrap().reject("no").unwrap();
        rig.take().unwrap().retry("busy").unwrap();
        let leased = rig.take().unwrap();
        rig.queue.schedule(Message::new(TOPIC, "scheduled"), rig.after(DAY)).unwrap();
        assert!(rig.store.delete_topic(topic).unwrap());

        leased.reject("no").unwrap();
        rig.add("new");
        (0..200).for_each(|_| _ = rig.store.append(Message::new("other", &[7; 1000])).unwrap());
        rig.queue.tick().unwrap();
        rig.store.prune(&mqsilo::Retention::new().keep_bytes(0)).unwrap();
        rig.crash();
        rig.queue.redrive().unwrap();
        rig.clock.advance(DAY);
        let (mut ran, mut expected) = (rig.drain(), Vec::from_iter(left.split(' ').chain(["leased", "new"])));
        ran.sort();
        expected.sort_unstable();
        assert_eq!(ran, expected, "{topic}");
    }
}

#[test]
fn a_message_that_a_program_appends_to_the_journal_fails_no_call() {
    let mut rig = Rig::new(Options::new());
    let append_junk = || rig.store.append(Message::new("%JOBS%workers", "junk")).unwrap();
    rig.add("appended");
    append_junk();
    let lease = rig.queue.take_timeout(Duration::ZERO).unwrap().unwrap();
    append_junk();
    lease.ack_with(rig.store.transaction()).unwrap();
    append_junk();
    rig.queue.tick().unwrap();
    append_junk();
    rig.queue.add(Message::new(TOPIC, "added")).unwrap();
    rig.crash();
    assert_eq!(rig.drain(), ["added"]);
}
