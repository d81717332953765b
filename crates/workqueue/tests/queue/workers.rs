//! Real threads and tasks, under the real clock.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, SystemTime};

use futures_executor::block_on;
use mqsilo::Message;
use mqsilo_workqueue::{ErrorKind, Options};

use crate::rig::{DAY, PATIENCE, Rig, TOPIC};

#[test]
fn threads_and_tasks_share_the_jobs_and_end_at_a_shutdown() {
    const JOBS: u64 = 2000;
    let rig = Rig::in_real_time(Options::new().max_in_flight(3));
    let (queue, sum) = (&rig.queue, &AtomicU64::new(0));
    thread::scope(|scope| {
        for worker in 0..6 {
            scope.spawn(move || {
                while let Some(job) = if worker % 2 == 0 { queue.take() } else { block_on(queue.take_async()) }.unwrap()
                {
                    sum.fetch_add(str::from_utf8(job.body()).unwrap().parse().unwrap(), SeqCst);
                    job.ack().unwrap();
                }
            });
        }
        for number in 1..=JOBS {
            rig.add(&number.to_string());
            // The workers then run dry, and have to be woken.
            while number % 50 == 0 && sum.load(SeqCst) < number * (number + 1) / 2 {
                thread::yield_now();
            }
        }
        assert!(queue.shutdown(PATIENCE));
    });
    assert_eq!(sum.load(SeqCst), JOBS * (JOBS + 1) / 2);
}

#[test]
fn a_waiting_worker_gets_a_job_when_it_is_due_and_again_when_its_lease_has_run_out() {
    let time = Duration::from_millis(30);
    let rig = Rig::in_real_time(Options::new().lease_time(time).backoff(time, time));
    let due = SystemTime::now() + Duration::from_millis(150);
    rig.queue.schedule(Message::new(TOPIC, "later"), due).unwrap();
    let first = rig.queue.take_timeout(PATIENCE).unwrap().unwrap();
    assert!(SystemTime::now() >= due);
    let second = rig.queue.take_timeout(PATIENCE).unwrap().unwrap();
    assert_eq!((second.attempt(), second.last_error().as_deref()), (2, Some("the lease ran out")));
    assert_eq!(first.ack().unwrap_err().kind(), ErrorKind::LeaseEnded);
}

#[test]
fn a_shutdown_waits_for_the_leases_and_hands_out_no_more() {
    let rig = Rig::in_real_time(Options::new());
    ["a", "b"].into_iter().for_each(|body| rig.add(body));
    let job = rig.queue.take().unwrap().unwrap();
    assert!(!rig.queue.shutdown(Duration::from_millis(10)));
    assert_eq!(rig.queue.take_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::ShutDown);
    thread::scope(|scope| {
        scope.spawn(|| block_on(job.ack_durable_async()).unwrap());
        block_on(rig.queue.shutdown_async());
    });
    assert_eq!(rig.counts(), [1, 0, 0, 0]);
}

#[test]
fn closing_the_store_wakes_every_worker() {
    let rig = Rig::in_real_time(Options::new());
    thread::scope(|scope| {
        let workers = [(); 3].map(|()| scope.spawn(|| rig.queue.take().unwrap_err().kind()));
        thread::sleep(Duration::from_millis(20));
        rig.store.shutdown().unwrap();
        assert_eq!(workers.map(|it| it.join().unwrap()), [ErrorKind::Store(mqsilo::ErrorKind::Closed); 3]);
    });
}

#[test]
fn a_job_that_kills_the_process_ends_as_a_dead_letter_with_all_that_it_had() {
    let mut rig = Rig::new(Options::new().max_attempts(2));
    rig.store.append(Message::new(TOPIC, "poison").key("k1").key("k2").tag("t").property("p", "v")).unwrap();
    for attempt in 1..=2 {
        let job = rig.take().unwrap();
        assert_eq!(job.attempt(), attempt);
        rig.crash();
        assert!(rig.take().is_none());
        rig.clock.advance(DAY);
    }
    assert!(rig.take().is_none());
    let letter = rig.store.read_topic("%DLQ%workers").next().unwrap().unwrap();
    assert_eq!((letter.body(), Vec::from_iter(letter.keys())), (&b"poison"[..], vec!["k1".into(), "k2".into()]));
    let properties = ["TAGS", "p", "RETRY_TOPIC", "MQSILO_ERROR"].map(|name| letter.property(name).unwrap());
    assert_eq!(properties, ["t", "v", TOPIC, "the process ended during the lease"]);
}

#[test]
fn retries_of_different_jobs_spread_over_the_second_half_of_the_backoff() {
    let rig = Rig::new(Options::new().backoff(Duration::from_secs(100), Duration::from_secs(100)));
    (0..40).for_each(|_| rig.add(""));
    (0..40).for_each(|_| rig.take().unwrap().retry("busy").unwrap());
    let ready_after = |seconds| {
        rig.clock.advance(Duration::from_secs(seconds));
        rig.counts()[0]
    };
    assert!(matches!([49, 26, 26].map(ready_after), [0, 8..=32, 40]));
    assert!(rig.queue.counts().unwrap().oldest_ready_age > Some(Duration::from_secs(30)));
}

#[test]
fn results_and_the_acknowledgement_stand_or_fall_together() {
    let rig = Rig::new(Options::new());
    (0..2).for_each(|_| rig.add(""));
    let results = || rig.store.transaction().append(Message::new("results", "").dedup_id("same"));
    let job = rig.take().unwrap();
    let conflict = job.ack_with(results().if_next_offset("results", 0, 1)).unwrap_err();
    assert_eq!((conflict.kind(), rig.counts()), (ErrorKind::Store(mqsilo::ErrorKind::Conflict), [1, 1, 0, 0]));
    assert!(!job.ack_with(results()).unwrap()[0].is_duplicate());
    assert_eq!(
        job.ack_with(rig.store.transaction().append(Message::new("results", ""))).unwrap_err().kind(),
        ErrorKind::LeaseEnded
    );
    assert!(rig.take().unwrap().ack_with(results()).unwrap()[0].is_duplicate());
    assert_eq!((rig.store.read_topic("results").count(), rig.counts()), (1, [0; 4]));
}

#[test]
fn a_worker_rests_again_after_a_job() {
    let rig = Rig::new(Options::new());
    let poll =
        |future: std::pin::Pin<&mut dyn Future<Output = _>>| future.poll(&mut Context::from_waker(Waker::noop()));
    let mut first = Box::pin(rig.queue.take_async());
    assert!(poll(first.as_mut()).is_pending());
    rig.add("");
    block_on(first).unwrap().unwrap().ack().unwrap();
    // One that spins never returns from its poll.
    let (rested, has_rested) = std::sync::mpsc::channel();
    let queue = rig.queue.clone();
    thread::spawn(move || rested.send(poll(Box::pin(queue.take_async()).as_mut()).is_pending()));
    assert_eq!(has_rested.recv_timeout(PATIENCE), Ok(true));
}

#[test]
fn futures_stay_pending_while_a_write_waits_and_a_dropped_one_uses_no_attempt() {
    let rig = Rig::open(mqsilo::Options::new().disk_budget(8 << 20, mqsilo::WhenFull::Refuse), Options::new());
    ["first", "second"].into_iter().for_each(|body| rig.add(body));
    let first = rig.queue.take().unwrap().unwrap();
    rig.store.sync().unwrap();
    let stall = rig.disk.stall.write().unwrap();
    let context = &mut Context::from_waker(Waker::noop());
    // If any of these wrote on this thread, the test would never end.
    let mut acked = Box::pin(first.ack_durable_async());
    assert!(acked.as_mut().poll(context).is_pending());
    assert!(Box::pin(rig.queue.take_async()).as_mut().poll(context).is_pending());
    assert!(Box::pin(rig.queue.wait_async("any")).as_mut().poll(context).is_pending());
    drop(stall);
    block_on(acked).unwrap();
    let second = block_on(rig.queue.take_async()).unwrap().unwrap();
    assert_eq!((second.body(), second.attempt()), (&b"second"[..], 1));
}

#[test]
fn a_worker_with_a_backlog_lets_other_tasks_run() {
    let rig = Rig::new(Options::new());
    (0..100).for_each(|_| rig.add(""));
    let worker = async {
        while let Some(job) = rig.queue.take_async().await.unwrap() {
            job.ack().unwrap();
        }
    };
    assert!(Box::pin(worker).as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    assert!(rig.counts()[0] > 0);
}
