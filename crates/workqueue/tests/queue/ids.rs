//! An id names one job, and transactions follow the store's rule for repeated ids.

use mqsilo::{Message, Store, Transaction};
use mqsilo_workqueue::{ErrorKind, Filter, JobState, NewJob, Options, StoredQueue};

use crate::rig::{DAY, GROUP, Rig, TOPIC};

fn job(body: &str) -> Message<'_> {
    Message::new(TOPIC, body).dedup_id("id")
}

#[test]
fn an_id_names_one_job_for_as_long_as_it_is_open_however_it_is_added() {
    for way in 0..8 {
        let rig = Rig::new(Options::new().max_in_memory(way & 1));
        for (body, is_appended) in [("first", way & 2 == 0), ("second", way & 4 == 0)] {
            if is_appended {
                rig.store.append(job(body)).unwrap();
            } else {
                assert_eq!(rig.queue.add(NewJob::new(job(body)).after(3 * DAY)).unwrap().is_repeat, body == "second");
            }
            rig.clock.advance(2 * DAY);
        }
        assert_eq!(rig.queue.job("id").unwrap().unwrap().body(), b"first");
        assert_eq!(rig.drain(), ["first"], "{way}");
    }
}

#[test]
fn a_cancelled_job_never_runs_under_a_repeat_of_its_id() {
    let mut rig = Rig::new(Options::new());
    rig.queue.schedule(job("first"), rig.after(30 * DAY)).unwrap();
    rig.clock.advance(2 * DAY);
    rig.queue.schedule(job("second"), rig.after(DAY)).unwrap();
    rig.store.append(job("third")).unwrap();
    assert_eq!([(); 2].map(|()| rig.queue.cancel("id").unwrap()), [true, false]);
    rig.crash();
    rig.clock.advance(40 * DAY);
    assert_eq!(rig.drain(), [""; 0]);
}

#[test]
fn the_id_of_a_job_that_has_run_or_died_is_free_after_the_dedup_window() {
    for dies in [false, true] {
        let rig = Rig::new(Options::new());
        rig.queue.add(job("first")).unwrap();
        let lease = rig.take().unwrap();
        if dies { lease.reject("no") } else { lease.ack() }.unwrap();
        assert!(rig.queue.add(job("second")).unwrap().is_repeat);
        rig.clock.advance(2 * DAY);
        assert!(!rig.queue.add(job("third")).unwrap().is_repeat);
        assert_eq!((rig.queue.redrive().unwrap(), rig.drain()), (0, vec!["third".into()]));
        assert_eq!(rig.queue.redrive().unwrap(), u64::from(dies));
    }
}

#[test]
fn cancelling_frees_an_id_at_once_and_running_after_the_dedup_window() {
    let cases = [false, true].into_iter().flat_map(|it| ["cancel", "ack", "reject"].map(|ending| (it, ending)));
    for (is_first_appended, ending) in cases {
        for (is_appended, is_late) in [(false, false), (true, false), (false, true), (true, true)] {
            let rig = Rig::new(Options::new());
            let submit = |is_appended, body| match is_appended {
                true => _ = rig.store.append(job(body)).unwrap(),
                false => _ = rig.queue.add(job(body)).unwrap(),
            };
            submit(is_first_appended, "first");
            match ending {
                "cancel" => assert!(rig.queue.cancel("id").unwrap()),
                "ack" => rig.take().unwrap().ack().unwrap(),
                _ => rig.take().unwrap().reject("no").unwrap(),
            }
            rig.clock.advance(2 * DAY * u32::from(is_late));
            submit(is_appended, "second");
            // The time of the append decides, however long the message then waits.
            rig.clock.advance(2 * DAY);
            // The store itself drops a second append of an id within the window.
            let is_free = ending == "cancel" && !(is_first_appended && is_appended);
            assert_eq!(rig.drain().len(), usize::from(is_free || is_late), "{ending} {is_appended} {is_late}");
        }
    }
}

#[test]
fn a_repeat_of_an_open_job_does_not_run_however_that_job_ends() {
    for (way, ending) in (0..4).flat_map(|way| ["discard", "reject", "reject and discard"].map(|it| (way, it))) {
        let mut rig = Rig::new(Options::new().max_in_memory(way & 1));
        if way & 2 == 0 {
            rig.queue.add(job("first")).unwrap();
        } else {
            rig.store.append(job("first")).unwrap();
        }
        rig.clock.advance(2 * DAY);
        let lease = ending.starts_with("reject").then(|| rig.take().unwrap());
        assert!(!rig.store.append(job("repeat")).unwrap().is_duplicate());
        lease.into_iter().for_each(|lease| lease.reject("no").unwrap());
        rig.clock.advance(2 * DAY);
        if ending.ends_with("discard") {
            assert_eq!(rig.queue.discard_all(&Filter::new()).unwrap(), 1);
        }
        rig.crash();
        assert_eq!(rig.drain(), [""; 0], "{way} {ending}");
    }
}

#[test]
fn discarding_an_old_dead_letter_leaves_a_newer_job_with_its_id() {
    let rig = Rig::new(Options::new());
    rig.queue.add(job("first")).unwrap();
    rig.take().unwrap().reject("no").unwrap();
    rig.clock.advance(2 * DAY);
    rig.store.append(job("second")).unwrap();
    assert_eq!(rig.queue.discard_all(&Filter::new().state(JobState::Dead)).unwrap(), 1);
    assert_eq!(rig.drain(), ["second"]);
}

#[test]
fn a_repeat_that_waits_in_the_topic_is_neither_listed_nor_changed() {
    for is_first_appended in [false, true] {
        let rig = Rig::new(Options::new());
        if is_first_appended {
            rig.store.append(job("first")).unwrap();
        } else {
            rig.queue.schedule(job("first"), rig.after(9 * DAY)).unwrap();
        }
        rig.clock.advance(2 * DAY);
        rig.store.append(job("second")).unwrap();
        let (all, stored) = (Filter::new(), StoredQueue::new(&rig.store, GROUP).unwrap());
        let listed = rig.queue.jobs(&all).chain(stored.jobs(&all).unwrap());
        assert_eq!(Vec::from_iter(listed.map(|job| job.unwrap().body().to_vec())), [b"first"; 2]);
        let ready = Filter::new().state(JobState::Ready);
        assert_eq!(rig.queue.cancel_all(&ready).unwrap(), u64::from(is_first_appended));
        assert_eq!(rig.drain(), [""; 0]);
    }
}

fn effects(store: &Store) -> Transaction<'_> {
    store.transaction().append(Message::new("mail", "").dedup_id("welcome")).append(Message::new("invoices", ""))
}

#[test]
fn a_transaction_is_a_repeat_whether_a_lease_the_queue_or_the_store_commits_it() {
    for (first, second) in (0..3).flat_map(|first| (0..3).map(move |second| (first, second))) {
        let rig = Rig::new(Options::new());
        let commit = |way| match way {
            0 => effects(&rig.store).commit().unwrap(),
            1 => {
                rig.queue.add(NewJob::new(Message::new(TOPIC, "")).priority(mqsilo_workqueue::Priority::High)).unwrap();
                rig.take().unwrap().ack_with(effects(&rig.store)).unwrap()
            }
            _ => rig.queue.add_with(effects(&rig.store), &[Message::new(TOPIC, "follow-up").into()]).unwrap().receipts,
        };
        let repeats = [first, second].map(|way| Vec::from_iter(commit(way).iter().map(|it| it.is_duplicate())));
        assert_eq!(repeats, [[false; 2], [true; 2]]);
        assert_eq!((rig.store.read_topic("invoices").count(), rig.counts()), (1, [u64::from(first == 2), 0, 0, 0]));
    }
}

#[test]
fn jobs_are_added_with_their_transaction_or_not_at_all_and_a_repeated_job_leaves_the_rest() {
    let rig = Rig::new(Options::new());
    let order = || rig.store.transaction().append(Message::new("orders", ""));
    let jobs = [job("named").into(), job("twice").into(), Message::new(TOPIC, "plain").into()];
    let refused = rig.queue.add_with(order().if_next_offset("orders", 0, 1), &jobs).unwrap_err();
    assert_eq!((refused.kind(), rig.counts()), (ErrorKind::Store(mqsilo::ErrorKind::Conflict), [0; 4]));
    let added = rig.queue.add_with(order(), &jobs).unwrap();
    assert_eq!(Vec::from_iter(added.jobs.iter().map(|it| it.is_repeat)), [false, true, false]);
    assert_eq!(rig.queue.job(&added.jobs[2].id).unwrap().unwrap().body(), b"plain");

    let next =
        rig.take().unwrap().ack_and_add(order(), &[jobs[1].clone(), Message::new(TOPIC, "next").into()]).unwrap();
    assert_eq!((next.receipts.len(), next.jobs[0].is_repeat, rig.store.read_topic("orders").count()), (1, true, 2));
    assert_eq!(rig.queue.job("id").unwrap().unwrap().state(), JobState::Acknowledged);
    assert_eq!(rig.drain(), ["plain", "next"]);
}
