//! The work queue, on the leader and on every node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use mqsilo::{ErrorKind, Message, OwnedMessage, Store};
use mqsilo_workqueue::{Filter, JobState, NewJob, Options, Priority, Recurring, StoredQueue, WorkQueue};

use crate::rig::{PATIENCE, Rig, bodies, eventually};

fn queue_on_leader(rig: &Rig) -> (u32, Arc<mqsilo::Store>, WorkQueue) {
    let mut leads: Vec<_> = rig.nodes.iter().map(|(&number, node)| (number, Box::pin(node.lead_async()))).collect();
    let (node, store) = eventually("a node leads", || {
        leads.iter_mut().find_map(|(node, lead)| match lead.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(store) => Some((*node, store.unwrap())),
            Poll::Pending => None,
        })
    });
    let queue = Options::new().lease_time(Duration::from_secs(5)).open(&store, "jobs", "workers").unwrap();
    (node, store, queue)
}

#[test]
fn every_job_has_its_result_once_across_a_failover() {
    let mut rig = Rig::new(3);
    let producer = rig.store(rig.follower());
    (0..10).for_each(|job| _ = producer.append(Message::new("jobs", &job.to_string())).unwrap());
    let finish = |store: &mqsilo::Store, queue: &WorkQueue| {
        let job = queue.take_timeout(PATIENCE).unwrap().unwrap();
        job.ack_with(store.transaction().append(Message::new("results", job.body()))).unwrap();
    };
    let (first, store, queue) = queue_on_leader(&rig);
    queue.schedule(Message::new("jobs", "later"), SystemTime::now() + Duration::from_secs(1)).unwrap();
    (0..4).for_each(|_| finish(&store, &queue));
    let held = queue.take_timeout(PATIENCE).unwrap().unwrap();
    rig.stop(first);
    assert!(held.ack().is_err());
    assert_eq!(store.append(Message::new("results", "")).unwrap_err().kind(), ErrorKind::Closed);

    let (_, store, queue) = queue_on_leader(&rig);
    (0..7).for_each(|_| finish(&store, &queue));
    assert!(queue.take_timeout(Duration::from_millis(100)).unwrap().is_none());
    rig.start(first);
    let results = bodies(&rig.store(first), "results");
    assert_eq!((results.len(), BTreeSet::from_iter(&results).len()), (11, 11));
    rig.assert_same_logs();
}

#[test]
fn a_leader_that_was_replaced_can_write_no_more_through_its_handle() {
    let rig = Rig::new(3);
    let (first, store, queue) = queue_on_leader(&rig);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| queue.take());
        rig.admin().remove(first).unwrap();
        assert!(waiting.join().unwrap().is_err());
    });
    assert_eq!(store.append(Message::new("results", "")).unwrap_err().kind(), ErrorKind::Closed);
}

const HOUR: Duration = Duration::from_secs(3600);

/// An instance of the queue on each node. That of node 1 is opened first, and so is active.
fn queue_on_each_node(rig: &Rig, options: &Options) -> BTreeMap<u32, (Arc<Store>, WorkQueue)> {
    let open = |&node: &u32| {
        let store = rig.store(node);
        let queue = options.open(&store, "jobs", "workers").unwrap();
        assert_eq!(queue.is_active(), node == 1);
        (node, (store, queue))
    };
    rig.nodes.keys().map(open).collect()
}

fn quick() -> Options {
    Options::new().takeover_after(Duration::from_secs(1)).backoff(Duration::ZERO, Duration::ZERO)
}

#[test]
fn an_instance_on_standby_adds_changes_and_reads_jobs() {
    for in_memory in [0, 100] {
        let rig = Rig::new(3);
        let queues = queue_on_each_node(&rig, &Options::new().takeover_after(PATIENCE).max_in_memory(in_memory));
        let (active, (store, standby)) = (&queues[&1].1, &queues[&2]);
        let job = |id| NewJob::new(Message::new("jobs", id).dedup_id(id).tag(id)).after(HOUR);
        assert!(!active.add(job("a")).unwrap().is_repeat);
        let order = store.transaction().append(Message::new("orders", "order"));
        let jobs = [job("a"), job("b"), job("b"), job("c").priority(Priority::Low), Message::new("jobs", "now").into()];
        let added = standby.add_with(order, &jobs).unwrap();
        assert_eq!(Vec::from_iter(added.jobs.iter().map(|job| job.is_repeat)), [true, false, true, false, false]);
        assert_eq!((added.receipts.len(), bodies(store, "orders")), (1, vec!["order".to_owned()]));

        let counts = standby.counts().unwrap();
        assert_eq!((counts.ready, counts.scheduled, standby.jobs(&Filter::new()).count()), (1, 3, 4));
        assert_eq!([(); 2].map(|()| standby.cancel("a").unwrap()), [true, false]);
        assert_eq!(standby.job("a").unwrap().unwrap().state(), JobState::Cancelled);
        assert_eq!(standby.retry_all(&Filter::new().tag("b").priority(Priority::Low)).unwrap(), 0);
        assert_eq!(standby.retry_all(&Filter::new().state(JobState::Scheduled).tag("b")).unwrap(), 1);
        assert!(standby.take_timeout(Duration::ZERO).unwrap().is_none());

        for (id, body) in [(&*added.jobs[4].id, "now"), ("b", "b")] {
            let lease = active.take_timeout(PATIENCE).unwrap().unwrap();
            assert_eq!((&*lease.id(), lease.body()), (id, body.as_bytes()));
            lease.ack().unwrap();
            assert_eq!(standby.wait(id, PATIENCE).unwrap().unwrap().state(), JobState::Acknowledged);
        }
        let left = StoredQueue::new(store, "workers").unwrap().jobs(&Filter::new()).unwrap();
        assert_eq!(Vec::from_iter(left.map(|job| job.unwrap().id().into_owned())), ["c"]);
        assert!(!standby.is_active());
    }
}

#[test]
fn another_instance_takes_over_when_the_active_one_fails() {
    let mut rig = Rig::new(3);
    let queues = queue_on_each_node(&rig, &quick());
    queues[&3].1.add(Message::new("jobs", "held")).unwrap();
    let held = queues[&1].1.take_timeout(PATIENCE).unwrap().unwrap();
    rig.stop(1);
    queues[&3].1.add(Message::new("jobs", "new").dedup_id("new")).unwrap();
    let (store, queue) = &queues[&2];
    for _ in 0..2 {
        let job = queue.take_timeout(PATIENCE).unwrap().unwrap();
        job.ack_with(store.transaction().append(Message::new("results", job.body()))).unwrap();
    }
    assert!(held.ack().is_err());
    assert_eq!(BTreeSet::from_iter(bodies(store, "results")), BTreeSet::from(["held".into(), "new".into()]));
}

#[test]
fn an_instance_that_was_replaced_stores_no_result_and_carries_on_as_a_standby() {
    let rig = Rig::new(3);
    let queues = queue_on_each_node(&rig, &quick().takeover_after(PATIENCE));
    let (store, old) = &queues[&1];
    ["a", "b"].into_iter().for_each(|body| _ = old.add(Message::new("jobs", body)).unwrap());
    let leases = [(); 2].map(|()| old.take_timeout(PATIENCE).unwrap().unwrap());
    let (_, _, new) = queue_on_leader(&rig);
    let refused =
        [leases[0].ack_with(store.transaction().append(Message::new("results", ""))).map(drop), leases[1].ack()];
    assert_eq!(refused.map(|it| it.unwrap_err().kind()), [mqsilo_workqueue::ErrorKind::LeaseEnded; 2]);
    old.add(Message::new("jobs", "c")).unwrap();
    assert!(!old.is_active() && bodies(store, "results").is_empty());
    let run = |job: mqsilo_workqueue::Lease| job.ack().map(|()| job.body().to_vec()).unwrap();
    let done = BTreeSet::from([(); 3].map(|()| run(new.take_timeout(PATIENCE).unwrap().unwrap())));
    assert_eq!(done, BTreeSet::from([b"a", b"b", b"c"].map(Vec::from)));
}

#[test]
fn jobs_run_although_the_active_instance_has_no_worker_and_an_idle_queue_writes_nothing() {
    let rig = Rig::new(3);
    let queues = queue_on_each_node(&rig, &quick());
    let (store, queue) = &queues[&2];
    for (_, queue) in queues.values() {
        queue.recur(Recurring::every("hourly", HOUR, OwnedMessage::new("jobs", "")).unwrap()).unwrap();
    }
    queues[&1].1.add(Message::new("jobs", "")).unwrap();
    queue.take_timeout(PATIENCE).unwrap().unwrap().ack().unwrap();
    eventually("the log rests while a worker waits on standby", || {
        let end = store.log_range().end;
        assert!(queues[&3].1.take_timeout(Duration::from_secs(2)).unwrap().is_none());
        (store.log_range().end == end).then_some(())
    });
    assert!(queues[&3].1.stop_recurring("hourly").unwrap());
}

#[test]
fn a_shutdown_hands_the_queue_over_without_waiting_for_silence() {
    let rig = Rig::new(3);
    let queues = queue_on_each_node(&rig, &Options::new().takeover_after(HOUR));
    queues[&1].1.add(Message::new("jobs", "")).unwrap();
    assert!(queues[&1].1.shutdown(PATIENCE));
    queues[&2].1.take_timeout(PATIENCE).unwrap().unwrap().ack().unwrap();
}

#[test]
fn workers_share_their_writes_and_each_result_is_stored_once() {
    const JOBS: usize = 300;
    let rig = Rig::new(3);
    let queues = queue_on_each_node(&rig, &quick().takeover_after(PATIENCE));
    let (store, queue) = &queues[&1];
    let names = Vec::from_iter((0..JOBS).map(|number| number.to_string()));
    let messages = Vec::from_iter(names.iter().map(|name| Message::new("jobs", name)));
    messages.chunks(50).for_each(|batch| drop(store.append_batch(batch).unwrap()));
    let work = |way: usize| {
        while let Some(job) = queue.take_timeout(Duration::ZERO).unwrap() {
            let result = || store.transaction().append(Message::new("results", job.body()));
            let conflict = job.ack_with(result().if_next_offset("jobs", 0, 0)).unwrap_err();
            assert_eq!(conflict.kind(), mqsilo_workqueue::ErrorKind::Store(ErrorKind::Conflict));
            if job.attempt() == 1 && way == 0 { job.retry("once") } else { job.ack_with(result()).map(drop) }.unwrap();
        }
    };
    std::thread::scope(|scope| (0..16).for_each(|worker| drop(scope.spawn(move || work(worker % 4)))));
    let results = bodies(store, "results");
    assert_eq!((results.len(), BTreeSet::from_iter(results)), (JOBS, BTreeSet::from_iter(names)));
    let leases = store.read("%JOBS%workers", 0, 0).map(Result::unwrap);
    let leases = leases.filter(|record| record.property("MQSILO_JOB").is_some_and(|it| it.starts_with("leased")));
    let writes = BTreeSet::from_iter(leases.map(|record| record.span().unwrap().start));
    assert!(writes.len() < JOBS, "{} writes", writes.len());
}

#[test]
fn futures_share_their_writes_too() {
    let rig = Rig::new(1);
    let (store, queue) = &queue_on_each_node(&rig, &quick())[&1];
    store.append_batch(&vec![Message::new("jobs", ""); 40]).unwrap();
    let mut takes = Vec::from_iter((0..40).map(|_| Box::pin(queue.take_async())));
    let mut context = Context::from_waker(Waker::noop());
    let mut acks = Vec::new();
    eventually("all jobs are taken", || {
        takes.retain_mut(|take| {
            take.as_mut()
                .poll(&mut context)
                .map(|job| acks.push(job.unwrap().unwrap().ack_durable_async()))
                .is_pending()
        });
        takes.is_empty().then_some(())
    });
    acks.into_iter().for_each(|ack| pollster::block_on(ack).unwrap());
    assert_eq!(queue.counts().unwrap(), mqsilo_workqueue::Counts::default());
    assert!(store.read_topic(mqsilo::CLUSTER_TOPIC).count() < 40);
}

#[test]
fn without_a_majority_no_instance_answers_from_old_knowledge_and_no_second_one_becomes_active() {
    let mut rig = Rig::new(3);
    (1..=2).for_each(|node| {
        rig.stop(node);
        let config = rig.config(node).timeout(Duration::from_millis(300));
        rig.nodes.insert(node, mqsilo_cluster::Node::start(config).unwrap());
    });
    let open = |node| eventually("a queue opens", || quick().open(&rig.store(node), "jobs", "workers").ok());
    let (active, standby) = (open(1), open(2));
    eventually("a job is stored", || rig.store(2).append(Message::new("jobs", "").dedup_id("id")).ok());
    rig.store(1);
    rig.stop(3);
    rig.stop(1);
    assert!(active.cancel("unknown").is_err());
    assert!(standby.take_timeout(Duration::from_secs(2)).unwrap().is_none());
    assert_eq!((standby.is_active(), standby.counts().unwrap().ready), (false, 1));
}

#[test]
fn the_lead_comes_to_the_only_node_that_asks_for_it() {
    let rig = Rig::new(3);
    let node = &rig.nodes[&rig.follower()];
    eventually("it writes as the leader", || {
        let mut lead = Box::pin(node.lead_async());
        let store = eventually("it leads", || match lead.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(store) => Some(store.unwrap()),
            Poll::Pending => None,
        });
        store.append(Message::new("t", "")).ok()
    });
}
