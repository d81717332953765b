//! Looking jobs up, waiting for them, and changing them.

use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use futures_executor::block_on;
use mqsilo::{Message, Store};
use mqsilo_workqueue::{
    ErrorKind, Filter, Job, JobState, Lease, NewJob, Options, Priority, StoredQueue, WorkQueue, prometheus,
};

use crate::rig::{DAY, GROUP, HOUR, PATIENCE, Rig, TOPIC};

/// Returns a queue with one job in each state, whose id and body name that state.
fn with_each_state(in_memory: usize) -> (Rig, Lease) {
    let rig = Rig::new(Options::new().max_in_memory(in_memory).backoff(DAY, DAY).lease_time(9 * DAY));
    for id in ["done", "dead", "retried", "leased", "first", "unread"] {
        rig.store.append(Message::new(TOPIC, id).dedup_id(id).key(&id[..1]).tag("appended")).unwrap();
    }
    let message = Message::new(TOPIC, "scheduled").dedup_id("scheduled");
    rig.queue.add(NewJob::new(message).after(2 * DAY).priority(Priority::Low)).unwrap();
    rig.take().unwrap().ack().unwrap();
    rig.take().unwrap().reject("no such address").unwrap();
    rig.take().unwrap().retry("the server is busy").unwrap();
    let lease = rig.take().unwrap();
    (rig, lease)
}

fn ids(jobs: impl Iterator<Item = mqsilo_workqueue::Result<Job>>) -> String {
    let mut ids = Vec::from_iter(jobs.map(|job| job.unwrap().id().into_owned()));
    ids.sort();
    ids.join(" ")
}

#[test]
fn a_job_is_found_by_its_id_in_every_state_also_by_another_process() {
    for (rig, _lease) in [0, 10].map(with_each_state) {
        let other = mqsilo::Options::new().read_only(true).clock(rig.clock.clone()).open(rig.store.path()).unwrap();
        let stored = StoredQueue::new(&other, GROUP).unwrap();
        for (id, state, attempts, error) in [
            ("done", JobState::Acknowledged, 1, None),
            ("dead", JobState::Dead, 1, Some("no such address")),
            ("retried", JobState::Scheduled, 1, Some("the server is busy")),
            ("leased", JobState::Leased, 1, None),
            ("unread", JobState::Ready, 0, None),
            ("scheduled", JobState::Scheduled, 0, None),
        ] {
            for job in [rig.queue.job(id), stored.job(id)].map(|job| job.unwrap().unwrap()) {
                let found = (job.body(), job.state(), job.attempt(), job.last_error());
                assert_eq!(found, (id.as_bytes(), state, attempts, error.map(Into::into)));
            }
        }
        assert!(rig.queue.job("u").unwrap().is_none());
        assert_eq!(stored.counts().unwrap(), rig.queue.counts().unwrap());
        // The stored queue has nobody to move the jobs that become due.
        rig.clock.advance(3 * DAY);
        let counts = stored.counts().unwrap();
        assert_eq!((counts.ready, counts.scheduled, counts.oldest_ready_age), (4, 0, Some(3 * DAY)));
    }
}

#[test]
fn a_filter_selects_by_each_of_its_conditions() {
    for (rig, _lease) in [0, 10].map(with_each_state) {
        for (filter, expected) in [
            (Filter::new(), "dead first leased retried scheduled unread"),
            (Filter::new().state(JobState::Dead).state(JobState::Ready), "dead first unread"),
            (Filter::new().id("unread"), "unread"),
            (Filter::new().id("unread").state(JobState::Dead), ""),
            (Filter::new().key("d"), "dead"),
            (Filter::new().tag("appended").state(JobState::Scheduled), "retried"),
            (Filter::new().error_contains("busy"), "retried"),
            (Filter::new().priority(Priority::Low), "scheduled"),
            (Filter::new().due_before(rig.after(DAY + HOUR)).state(JobState::Scheduled), "retried"),
        ] {
            assert_eq!(ids(rig.queue.jobs(&filter)), expected, "{filter:?}");
        }
    }
}

#[test]
fn each_action_changes_the_jobs_in_the_states_that_it_applies_to_and_outlasts_a_crash() {
    for (action, changed, left) in [(0, 3, "dead first leased retried scheduled unread"), (1, 4, "leased"), (2, 6, "")]
    {
        for (mut rig, lease) in [0, 10].map(with_each_state) {
            let all = Filter::new();
            let act = [WorkQueue::retry_all, WorkQueue::cancel_all, WorkQueue::discard_all][action];
            assert_eq!(act(&rig.queue, &all).unwrap(), changed);
            assert_eq!(
                lease.hand_back().err().map(|error| error.kind()),
                (action == 2).then_some(ErrorKind::LeaseEnded)
            );
            rig.crash();
            let mut ran = rig.drain();
            ran.sort();
            assert_eq!((ran.join(" "), rig.counts()), (left.into(), [0, 0, 0, u64::from(action == 1)]));
        }
    }
}

#[test]
fn cancelled_jobs_do_not_pile_up_behind_one_that_waits() {
    let rig = Rig::new(Options::new().max_in_memory(0));
    let ids = Vec::from_iter((0..50).map(|_| rig.queue.schedule(Message::new(TOPIC, ""), rig.after(DAY)).unwrap()));
    assert!(ids[1..].iter().all(|id| rig.queue.cancel(id).unwrap()));
    assert_eq!(rig.counts(), [0, 0, 1, 0]);
    assert_eq!(rig.store.group(GROUP).unwrap().lag("%JOBS%workers").unwrap(), 1);
}

#[test]
fn waiting_for_a_job_ends_with_the_job_or_with_the_timeout() {
    let rig = Rig::new(Options::new());
    let [done, dead, cancelled] = ["", "", ""].map(|body| rig.queue.add(Message::new(TOPIC, body)).unwrap().id);
    assert_eq!(rig.queue.wait(&done, Duration::ZERO).unwrap().unwrap().state(), JobState::Ready);
    assert!(rig.queue.wait("unknown", PATIENCE).unwrap().is_none());
    let mut waits = [&dead, &cancelled].map(|id| Box::pin(rig.queue.wait_async(id)));
    assert!(waits.iter_mut().all(|wait| wait.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.queue.wait(&done, PATIENCE).unwrap().unwrap().state());
        let [first, second] = [(); 2].map(|()| rig.take().unwrap());
        assert!(rig.queue.cancel(&cancelled).unwrap());
        first.ack().unwrap();
        second.reject("no").unwrap();
        assert_eq!(waiter.join().unwrap(), JobState::Acknowledged);
    });
    assert_eq!(waits.map(|wait| block_on(wait).unwrap().unwrap().state()), [JobState::Dead, JobState::Cancelled]);
}

#[test]
fn the_gauges_of_several_queues_share_their_headers() {
    let (rig, _lease) = with_each_state(10);
    let other = Options::new().manual_clock(&rig.clock).open(&rig.store, "idle", "other").unwrap();
    rig.clock.advance(Duration::from_millis(1500));
    let text = prometheus([&rig.queue, &other]).unwrap();
    let values = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit(' ').next().unwrap());
    assert_eq!(Vec::from_iter(values), ["2", "0", "1", "0", "2", "0", "1", "0", "1.5", "0"]);
    assert!(text.contains("# TYPE mqsilo_jobs_dead gauge\nmqsilo_jobs_dead{group=\"workers\",topic=\"jobs\"} 1\n"));
    assert_eq!(text.matches("# TYPE").count(), 5);
}

#[test]
fn removing_the_group_of_a_closed_queue_releases_all_that_it_held() {
    let dir = tempfile::tempdir().unwrap();
    let store = std::sync::Arc::new(Store::open(dir.path()).unwrap());
    Options::new().open(&store, TOPIC, GROUP).unwrap().add(Message::new(TOPIC, "")).unwrap();
    store.group(GROUP).unwrap().remove().unwrap();
    assert_eq!(store.stats().unwrap().groups, []);
}

#[test]
fn a_busy_queue_resumes_exactly_after_a_crash_and_runs_its_jobs_again_after_a_reset() {
    let mut rig = Rig::new(Options::new());
    // This job makes every opening read the journal from its start.
    rig.queue.schedule(Message::new(TOPIC, "later"), rig.after(DAY)).unwrap();
    ["a", "b", "c", "d"].into_iter().for_each(|body| rig.add(body));
    (0..3).for_each(|_| rig.queue.take().unwrap().unwrap().ack().unwrap());
    rig.crash();
    assert_eq!(rig.drain(), ["d"]);
    let group = rig.store.group(GROUP).unwrap();
    assert_eq!(group.lag(TOPIC).unwrap(), 0);
    group.reset(TOPIC, None, mqsilo::ResetTo::Offset(1.into())).unwrap();
    rig.crash();
    assert_eq!(rig.drain(), ["b", "c", "d"]);
}

#[test]
fn a_wait_follows_its_job_when_a_newer_one_takes_the_id() {
    for in_memory in [0, 10] {
        let rig = Rig::new(Options::new().max_in_memory(in_memory));
        let add = |body| rig.queue.schedule(Message::new(TOPIC, body).dedup_id("id"), rig.after(DAY)).unwrap();
        add("first");
        let mut wait = Box::pin(rig.queue.wait_async("id"));
        let mut poll = || wait.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll().is_pending());
        assert!(rig.queue.cancel("id").unwrap());
        add("second");
        let ended = poll().map(|job| job.unwrap().map(|job| (job.state(), job.body().to_vec())));
        assert_eq!(ended, Some((JobState::Cancelled, b"first".to_vec())).into());
    }
}

#[test]
fn counts_and_filters_agree_on_jobs_that_share_a_key() {
    let rig = Rig::new(Options::new().ordered_by_key(true));
    for id in ["retried", "behind"] {
        rig.queue.add(Message::new(TOPIC, "").dedup_id(id).key("k")).unwrap();
    }
    rig.take().unwrap().retry_with_delay("busy", HOUR).unwrap();
    assert!(rig.take().is_none());
    let listed = |state| ids(rig.queue.jobs(&Filter::new().state(state)));
    assert_eq!(rig.counts(), [1, 0, 1, 0]);
    assert_eq!([JobState::Ready, JobState::Waiting, JobState::Scheduled].map(listed), ["behind", "behind", "retried"]);
    rig.clock.advance(HOUR);
    assert_eq!(rig.counts(), [2, 0, 0, 0]);
    assert_eq!([JobState::Ready, JobState::Scheduled].map(listed), ["behind retried", ""]);
}

#[test]
fn a_filter_with_an_empty_value_is_refused() {
    let (rig, _lease) = with_each_state(10);
    let stored = StoredQueue::new(&rig.store, GROUP).unwrap();
    for filter in [Filter::new().error_contains(""), Filter::new().id(""), Filter::new().key(""), Filter::new().tag("")]
    {
        assert_eq!(rig.queue.discard_all(&filter).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(stored.jobs(&filter).err().map(|error| error.kind()), Some(ErrorKind::InvalidInput));
    }
    assert_eq!(rig.counts(), [2, 1, 2, 1]);
}

#[test]
fn an_expired_lease_shows_as_ended_without_any_upkeep() {
    let (rig, _lease) = with_each_state(10);
    rig.clock.advance(9 * DAY);
    assert_eq!(rig.queue.job("leased").unwrap().unwrap().state(), JobState::Scheduled);
    assert_eq!(rig.queue.counts().unwrap().leased, 0);
}
