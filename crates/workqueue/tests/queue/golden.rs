//! The work queues that earlier releases wrote, kept in `fixtures/workqueue`, still hold every job in its state.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mqsilo::{ManualClock, Message, OwnedMessage, Store, Timestamp};
use mqsilo_workqueue::{JobState, Lease, Options, Recurring, WorkQueue, open_jobs};

use crate::rig::{DAY, GROUP, HOUR, SECOND, TOPIC, copy};

const NEWEST: &str = "format-2";
const START_MILLIS: i64 = 1_700_000_000_000;
/// How long the queue had run when it was stored.
const AGE: Duration = Duration::from_secs(10);

fn releases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/workqueue")
}

fn at(since_start: Duration) -> Timestamp {
    Timestamp::from_millis(START_MILLIS + since_start.as_millis() as i64)
}

fn open_queue(store: &Arc<Store>, since_start: Duration) -> (WorkQueue, ManualClock) {
    let clock = ManualClock::default();
    clock.set_wall(at(since_start));
    let options = Options::new().ordered_by_key(true).max_in_memory(1).manual_clock(&clock);
    (options.open(store, TOPIC, GROUP).unwrap(), clock)
}

fn take(queue: &WorkQueue) -> Option<Lease> {
    queue.tick().unwrap();
    queue.take_timeout(Duration::ZERO).unwrap()
}

/// A job's name is both its body and its id.
fn job(name: &str) -> Message<'_> {
    Message::new(TOPIC, name).dedup_id(name).tag("mail").property("language", "en")
}

fn weekly() -> Recurring {
    Recurring::every("weekly", 7 * DAY, OwnedMessage::new(TOPIC, "")).unwrap()
}

#[test]
#[ignore = "it adds this release's work queue to the fixtures"]
fn this_release_writes_its_work_queue() {
    let (dir, target) = (tempfile::tempdir().unwrap(), releases().join(NEWEST));
    assert!(!target.exists(), "a release's work queues are never rewritten");
    let small =
        mqsilo::Options::new().segment_bytes(16 << 10).queue_file_entries(32).index_slots(16).index_entries(128);
    let store = Arc::new(small.open(dir.path()).unwrap());
    let (queue, clock) = open_queue(&store, Duration::ZERO);
    queue.recur(weekly()).unwrap();
    let add = |message: Message<'_>| _ = store.append(message.stored_at(clock.wall())).unwrap();
    let lease = |message: Message<'_>| {
        add(message);
        take(&queue).unwrap()
    };
    lease(job("acknowledged")).ack().unwrap();
    lease(job("with-result")).ack_with(store.transaction().append(Message::new("results", "sent"))).unwrap();
    lease(job("redriven")).reject("the server was down").unwrap();
    assert_eq!(queue.redrive().unwrap(), 1);
    take(&queue).unwrap().ack().unwrap();
    lease(job("dead")).reject("no such address").unwrap();
    for (name, wait) in [("dropped", SECOND), ("due", 2 * SECOND), ("cancelled", DAY), ("scheduled", 30 * DAY)] {
        queue.schedule(job(name), at(wait)).unwrap();
    }
    assert!(queue.cancel("dropped").unwrap() && queue.cancel("cancelled").unwrap());
    // From here on the records lie after the last checkpoint.
    store.checkpoint().unwrap();
    lease(job("retried")).retry_with_delay("busy", HOUR).unwrap();
    lease(job("holds-key").key("bob")).retry_with_delay("busy", 2 * HOUR).unwrap();
    let _held = lease(job("leased").key("alice"));
    add(job("waiting").key("alice"));
    assert!(take(&queue).is_none());
    clock.advance(AGE);
    add(job("unread"));
    queue.tick().unwrap();
    store.sync().unwrap();
    fs::create_dir_all(&target).unwrap();
    copy(dir.path(), &target.join("crashed"));
    store.shutdown().unwrap();
    copy(dir.path(), &target.join("closed"));
}

/// Runs every job that is ready, and returns their names and attempts.
fn drain(queue: &WorkQueue) -> Vec<String> {
    let run = |lease: Lease| {
        let message = lease.message();
        assert_eq!(lease.body(), lease.id().as_bytes());
        assert_eq!((message.tag().as_deref(), message.property("language").as_deref()), (Some("mail"), Some("en")));
        lease.ack().unwrap();
        format!("{} {}", lease.id(), lease.attempt())
    };
    std::iter::from_fn(|| take(queue)).map(run).collect()
}

fn assert_holds_every_job(dir: &Path) {
    let store = Store::open_read_only(dir).unwrap();
    assert_eq!(store.verify(|_| {}).unwrap().faults, []);
    let mut open = Vec::from_iter(open_jobs(&store).map(Result::unwrap));
    open.sort_by(|a, b| a.id.cmp(&b.id));
    assert!(open.iter().all(|job| (&*job.topic, &*job.group) == (TOPIC, GROUP)));
    assert_eq!(
        Vec::from_iter(open.iter().map(|job| (&*job.id, job.state, job.attempts, job.due, job.keys.concat()))),
        [
            ("due", JobState::Ready, 0, at(2 * SECOND), String::new()),
            ("holds-key", JobState::Waiting, 1, at(2 * HOUR), "bob".into()),
            ("leased", JobState::Leased, 1, at(Duration::ZERO), "alice".into()),
            ("retried", JobState::Scheduled, 1, at(HOUR), String::new()),
            ("scheduled", JobState::Scheduled, 0, at(30 * DAY), String::new()),
            ("waiting", JobState::Waiting, 0, at(Duration::ZERO), "alice".into()),
        ]
    );
    assert_eq!(Vec::from_iter(store.read_topic("results").map(|it| it.unwrap().body().to_vec())), [b"sent"]);
}

fn assert_runs_every_open_job_once(dir: &Path, has_recurring_job: bool) {
    let store = Arc::new(Store::open(dir).unwrap());
    let (queue, clock) = open_queue(&store, AGE);
    // The job that was leased backs off.
    clock.advance(SECOND);
    queue.tick().unwrap();
    let counts = queue.counts().unwrap();
    assert_eq!([counts.ready, counts.leased, counts.scheduled, counts.dead], [4, 0, 3, 1]);
    let dead = queue.dead_letters().map(Result::unwrap).map(|job| format!("{}: {:?}", job.id(), job.last_error()));
    assert_eq!(Vec::from_iter(dead), [r#"dead: Some("no such address")"#]);

    let mut ready = drain(&queue);
    assert!(ready.iter().position(|it| it == "leased 2") < ready.iter().position(|it| it == "waiting 1"));
    ready.sort();
    assert_eq!(ready, ["due 1", "leased 2", "unread 1", "waiting 1"]);
    let mut now = AGE + SECOND;
    for (due, job) in [(HOUR, "retried 2"), (2 * HOUR, "holds-key 2"), (30 * DAY, "scheduled 1")] {
        clock.advance(due - SECOND - now);
        assert_eq!(drain(&queue), [""; 0]);
        clock.advance(2 * SECOND);
        assert_eq!(drain(&queue), [job]);
        now = due + SECOND;
    }
    assert_eq!(queue.redrive().unwrap(), 1);
    assert_eq!(drain(&queue), ["dead 1"]);
    assert_eq!(open_jobs(&store).count(), 0);

    queue.recur(weekly()).unwrap();
    assert_eq!(take(&queue).map(|job| job.due()), has_recurring_job.then(|| at(28 * DAY)));
}

#[test]
fn the_work_queues_of_every_release_hold_every_job_and_run_each_open_one_once() {
    let releases = fs::read_dir(releases()).unwrap().map(|entry| entry.unwrap().path());
    let releases = Vec::from_iter(releases.filter(|path| path.is_dir()));
    assert!(!releases.is_empty());
    for stored in releases.iter().flat_map(|release| ["closed", "crashed"].map(|name| release.join(name))) {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().join("store");
        copy(&stored, &dir);
        assert_holds_every_job(&dir);
        assert_runs_every_open_job_once(&dir, !stored.with_file_name("").ends_with("format-1"));
    }
}
