//! A stored job can be taken and ended, whatever limit the store has reached.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use futures_executor::block_on;
use mqsilo::{Message, OwnedMessage, Retention, WhenFull};
use mqsilo_workqueue::{ErrorKind, Filter, Lease, NewJob, Options, Priority, Recurring};

use crate::rig::{DAY, PATIENCE, Rig, SEGMENT_BYTES, TOPIC, small_files};

fn budget() -> mqsilo::Options {
    mqsilo::Options::new().disk_budget(1 << 20, WhenFull::Refuse)
}

/// Appends jobs until the store refuses one, and returns their number.
fn fill(rig: &Rig, body: &[u8]) -> usize {
    std::iter::repeat_with(|| rig.store.append(Message::new(TOPIC, body))).take_while(Result::is_ok).count()
}

#[test]
fn a_backlog_that_fills_a_budget_is_worked_off_once_even_if_its_records_are_larger_than_its_jobs() {
    for body in [&[][..], &[7; 1000]] {
        let mut rig = Rig::on(budget(), Options::new());
        let added = fill(&rig, body);
        assert_eq!((rig.drain().len(), rig.counts()), (added, [0; 4]));
        rig.add("more");
        rig.crash();
        assert_eq!(rig.drain(), ["more"]);
    }
}

#[test]
fn jobs_that_fill_a_budget_can_be_scheduled_and_can_all_fail_before_they_succeed() {
    for in_memory in [10, 10_000] {
        let rig = Rig::on(budget(), Options::new().max_in_memory(in_memory));
        let job = NewJob::new(Message::new(TOPIC, &[7; 300])).after(DAY + Duration::from_millis(12_345));
        let added = std::iter::repeat_with(|| rig.queue.add(job.clone())).take_while(Result::is_ok).count();
        rig.clock.advance(2 * DAY);
        (0..added).for_each(|_| rig.queue.take_timeout(Duration::ZERO).unwrap().unwrap().retry("busy").unwrap());
        rig.clock.advance(DAY);
        assert_eq!((rig.drain().len(), rig.counts()), (added, [0; 4]));
        rig.add("more");
    }
}

/// Adds the jobs that `job` makes from their numbers until the store refuses one, with upkeep in between.
fn fill_by_adding(rig: &Rig, job: impl Fn(usize) -> NewJob<'static>) -> usize {
    (0..).take_while(|&number| rig.queue.tick().and_then(|()| rig.queue.add(job(number))).is_ok()).count()
}

fn large_job() -> NewJob<'static> {
    NewJob::new(Message::new(TOPIC, &[7; 2000]))
}

fn leases(rig: &Rig) -> impl Iterator<Item = Lease> {
    std::iter::from_fn(|| rig.queue.take_timeout(Duration::ZERO).unwrap())
}

#[test]
fn added_jobs_that_fill_a_budget_are_worked_off_with_results_in_whatever_order_they_run() {
    let kinds: [fn(usize) -> NewJob<'static>; 3] = [
        |_| large_job(),
        |_| large_job().after(DAY),
        |number| large_job().priority([Priority::Low, Priority::Normal, Priority::High][number % 3]),
    ];
    for (kind, job) in kinds.into_iter().enumerate() {
        let rig = Rig::on(budget().disk_budget(2 << 20, WhenFull::Refuse), Options::new());
        let consumer = rig.store.group("consumer").unwrap();
        consumer.subscribe("results").unwrap();
        let (added, mut results) = (fill_by_adding(&rig, job), consumer.read_topic("results"));
        rig.clock.advance(DAY);
        for lease in leases(&rig) {
            assert!(kind > 0 || lease.message().queue_offset().get() < added as u64, "a ready job was copied");
            let acknowledged = lease.ack_with(rig.store.transaction().append(Message::new("results", "done")));
            assert!(acknowledged.is_ok(), "{kind}: {acknowledged:?} with {:?} of {added}", rig.queue.counts());
            results.next().unwrap().unwrap();
            consumer.commit_later(&results).unwrap();
        }
        assert_eq!(rig.counts(), [0; 4]);
    }
}

#[test]
fn a_few_jobs_that_die_or_are_put_off_do_not_keep_a_budget_full() {
    for is_added in [false, true] {
        let mut rig = Rig::on(budget(), Options::new());
        let added = if is_added { fill_by_adding(&rig, |_| large_job()) } else { fill(&rig, &[7; 50]) };
        for (number, lease) in leases(&rig).enumerate() {
            match number % 50 {
                0 => lease.reject("no"),
                25 => lease.retry_after(DAY),
                _ => lease.ack(),
            }
            .unwrap();
        }
        assert!(rig.queue.shutdown(Duration::ZERO));
        rig.crash();
        assert_eq!(rig.counts(), [0, 0, (added as u64 + 24) / 50, added.div_ceil(50) as u64]);
        assert!(fill(&rig, &[7; 2000]) > 20);
    }
}

#[test]
fn older_records_of_each_kind_in_the_middle_of_a_backlog_do_not_keep_a_budget_full() {
    let mut rig = Rig::on(budget(), Options::new().max_in_memory(0));
    rig.add("dead");
    rig.take().unwrap().reject("no").unwrap();
    (0..600).for_each(|_| rig.add(""));
    rig.queue.recur(Recurring::every("daily", DAY, OwnedMessage::new(TOPIC, "")).unwrap()).unwrap();
    rig.queue.schedule(Message::new(TOPIC, "later"), rig.after(DAY)).unwrap();
    let cancelled = rig.store.append(Message::new(TOPIC, "")).unwrap().offset_msg_id().to_string();
    assert!(rig.queue.cancel(&cancelled).unwrap());
    let added = 600 + fill(&rig, b"");
    assert_eq!(rig.drain().len(), added);
    assert!(rig.queue.shutdown(Duration::ZERO));
    rig.crash();
    assert_eq!(rig.counts(), [0, 0, 1, 1]);
    assert!(fill(&rig, &[7; 2000]) > 20);
}

#[test]
fn a_shutdown_fails_for_as_long_as_changes_are_unrecorded() {
    let mut rig = Rig::new(Options::new());
    ["dies", "done"].into_iter().for_each(|body| rig.add(body));
    rig.store.sync().unwrap();
    rig.disk.is_full.store(true, SeqCst);
    rig.take().unwrap().reject("no").unwrap();
    rig.take().unwrap().ack().unwrap();
    assert!(!rig.queue.shutdown(Duration::ZERO));
    assert!(!block_on(rig.queue.shutdown_async()));
    rig.disk.is_full.store(false, SeqCst);
    assert!(rig.queue.shutdown(Duration::ZERO));
    rig.crash();
    assert_eq!(rig.counts(), [0, 0, 0, 1]);
}

#[test]
fn workers_acknowledge_durably_in_a_full_budget() {
    let rig = Rig::open(budget(), Options::new());
    let added = fill(&rig, b"");
    let work = |is_async: bool| {
        let jobs = std::iter::from_fn(|| rig.queue.take_timeout(Duration::ZERO).unwrap());
        jobs.map(|job| if is_async { block_on(job.ack_durable_async()) } else { job.ack_durable() }.unwrap()).count()
    };
    let done = thread::scope(|scope| [true, false, false].map(|it| scope.spawn(move || work(it))).map(|it| it.join()));
    assert_eq!(done.into_iter().map(Result::unwrap).sum::<usize>(), added);
    assert!(rig.store.wait_for_room(PATIENCE).unwrap());
}

#[test]
fn dead_letters_that_fill_a_budget_can_be_discarded() {
    let rig = Rig::on(budget(), Options::new());
    let added = fill(&rig, &[7; 1000]) as u64;
    (0..added).for_each(|_| rig.queue.take().unwrap().unwrap().reject("no").unwrap());
    assert_eq!(rig.counts(), [0, 0, 0, added]);
    assert_eq!((rig.queue.discard_all(&Filter::new()).unwrap(), rig.counts()), (added, [0; 4]));
    rig.add("more");
}

#[test]
fn waiting_and_dead_jobs_outlast_many_times_the_budget_in_either_mode() {
    for (when_full, in_memory) in [(WhenFull::Refuse, 0), (WhenFull::Refuse, 100), (WhenFull::DropOldest, 100)] {
        let rig = Rig::on(budget().disk_budget(1 << 20, when_full), Options::new().max_in_memory(in_memory));
        rig.add("dead");
        rig.take().unwrap().reject("no").unwrap();
        rig.queue.schedule(Message::new(TOPIC, "tomorrow"), rig.after(DAY)).unwrap();
        for _ in 0..1000 {
            rig.add(&"x".repeat(3000));
            rig.queue.take().unwrap().unwrap().ack().unwrap();
        }
        assert!(rig.store.log_range().start.get() > 2 << 20);
        rig.queue.redrive().unwrap();
        rig.clock.advance(DAY);
        assert_eq!(rig.drain(), ["dead", "tomorrow"]);
    }
}

#[test]
fn the_limit_on_queues_blocks_no_job() {
    let mut rig = Rig::on(budget(), Options::new().max_in_memory(0));
    let ids = ["fails", "dies", "cancelled"].map(|body| rig.store.append(Message::new(TOPIC, body)).unwrap());
    assert!((0..1000).any(|id| rig.store.append(Message::new("other", "").queue(id)).is_err()));
    assert!(rig.queue.cancel(&ids[2].offset_msg_id().to_string()).unwrap());
    rig.take().unwrap().retry("busy").unwrap();
    rig.take().unwrap().reject("no").unwrap();
    rig.queue.schedule(Message::new(TOPIC, "later"), rig.after(DAY)).unwrap();
    rig.crash();
    rig.clock.advance(DAY);
    assert_eq!((rig.drain(), rig.store.read_topic("%DLQ%workers").count()), (vec!["fails".into(), "later".into()], 1));
}

#[test]
fn a_job_over_a_lowered_limit_on_bodies_runs_and_dies_whole() {
    let mut rig = Rig::new(Options::new());
    rig.add(&"x".repeat(5000));
    rig.crash_into(|options| options.max_body_bytes(1000));
    rig.take().unwrap().reject("no").unwrap();
    assert_eq!(rig.store.read_topic("%DLQ%workers").next().unwrap().unwrap().body().len(), 5000);
    assert_eq!(rig.queue.add(Message::new(TOPIC, &[0; 1001])).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_backlog_on_a_full_disk_is_worked_off_and_pruned() {
    let mut rig = Rig::on(small_files(), Options::new());
    (0..300).for_each(|_| rig.add(&"x".repeat(1000)));
    ["fails", "dies"].into_iter().for_each(|body| rig.add(body));
    rig.queue.schedule(Message::new(TOPIC, "later"), rig.after(DAY)).unwrap();
    rig.store.sync().unwrap();
    rig.disk.is_full.store(true, SeqCst);
    (0..300).for_each(|_| rig.take().unwrap().ack().unwrap());
    let job = rig.take().unwrap();
    let results = rig.store.transaction().append(Message::new("results", ""));
    assert_eq!(job.ack_with(results).unwrap_err().kind(), ErrorKind::Store(mqsilo::ErrorKind::DiskFull));
    job.retry("busy").unwrap();
    rig.take().unwrap().reject("no").unwrap();
    assert_eq!(rig.counts(), [0, 0, 2, 1]);
    assert!(rig.store.prune(&Retention::new().keep_bytes(0)).unwrap().log_start.get() >= 4 * SEGMENT_BYTES);

    rig.disk.is_full.store(false, SeqCst);
    rig.queue.tick().unwrap();
    rig.crash();
    rig.clock.advance(DAY);
    assert_eq!((rig.drain(), rig.store.read_topic("%DLQ%workers").count()), (vec!["fails".into(), "later".into()], 1));
}

#[test]
fn the_first_jobs_can_die_or_be_put_off_without_keeping_a_disk_full() {
    let retained = small_files().retention(Retention::new().keep_bytes(2 * SEGMENT_BYTES));
    let mut rig = Rig::on(retained.background_threads(false), Options::new());
    rig.disk.capacity.set((rig.store.path().to_owned(), 3 << 19)).unwrap();
    let added = fill(&rig, &[7; 3000]);
    // These are all the jobs of the first two segments.
    for _ in 0..21 {
        rig.take().unwrap().reject("no").unwrap();
        rig.take().unwrap().retry_after(DAY).unwrap();
    }
    assert_eq!(rig.drain().len(), added - 42);
    for _ in 0..5 {
        rig.store.prune(&Retention::new().keep_bytes(0)).unwrap();
        rig.queue.tick().unwrap();
    }
    let added_again = fill(&rig, &[7; 3000]);
    assert!(added_again > added / 2, "{added_again} of {added}");
    assert_eq!((rig.drain().len(), rig.queue.shutdown(Duration::ZERO)), (added_again, true));
    rig.store.prune(&Retention::new().keep_bytes(0)).unwrap();
    rig.crash();
    assert_eq!(rig.counts(), [0, 0, 21, 21]);
}

#[test]
fn a_crash_on_a_full_disk_loses_no_job_that_was_taken_without_a_record() {
    let mut rig = Rig::new(Options::new());
    ["done", "fails", "leased"].into_iter().for_each(|body| rig.add(body));
    rig.store.sync().unwrap();
    rig.disk.is_full.store(true, SeqCst);
    rig.take().unwrap().ack().unwrap();
    rig.take().unwrap().retry("busy").unwrap();
    let _leased = rig.take().unwrap();
    rig.disk.is_full.store(false, SeqCst);
    rig.store.checkpoint().unwrap();
    rig.crash();
    assert_eq!(rig.drain(), ["fails", "leased"]);
}

#[test]
fn jobs_that_ended_on_a_full_disk_stay_ended_in_a_crash_once_there_is_room() {
    let mut rig = Rig::on(small_files().background_threads(false), Options::new());
    rig.queue.schedule(Message::new(TOPIC, "later"), rig.after(DAY)).unwrap();
    (0..6).for_each(|_| rig.add(""));
    for is_full in [false, true, false] {
        rig.store.sync().unwrap();
        rig.disk.is_full.store(is_full, SeqCst);
        rig.queue.tick().unwrap();
        (0..2).for_each(|_| rig.queue.take().unwrap().unwrap().ack().unwrap());
    }
    rig.crash();
    assert_eq!(rig.counts(), [0, 0, 1, 0]);
}
