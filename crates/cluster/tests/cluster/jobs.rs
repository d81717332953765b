//! The work queue on the leader.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use mqsilo::{ErrorKind, Message};
use mqsilo_workqueue::{Options, WorkQueue};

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

#[test]
fn the_lead_comes_to_the_only_node_that_asks_for_it() {
    let rig = Rig::new(3);
    let mut lead = Box::pin(rig.nodes[&rig.follower()].lead_async());
    let store = eventually("it leads", || match lead.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(store) => Some(store.unwrap()),
        Poll::Pending => None,
    });
    store.append(Message::new("t", "")).unwrap();
}
