//! `jobs`, `stat`, `pending`, `trace` and `redrive` on a store with a work queue.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mqsilo::{Message, Store};
use mqsilo_workqueue::WorkQueue;

use crate::scratch::{Scratch, TINY};

/// The job `bounced` has failed twice and is dead, `reminder` is due tomorrow, and `cancelled` no longer is.
fn with_jobs() -> Scratch {
    let scratch = Scratch::new();
    scratch.feed(&format!("append s {TINY} --lines -t emails -k bounced"), "hello\n").exits(0);
    let store = Arc::new(Store::open(scratch.path("s")).unwrap());
    let queue = WorkQueue::open(&store, "emails", "mailer").unwrap();
    queue.take().unwrap().unwrap().retry_with_delay("busy", Duration::from_millis(20)).unwrap();
    queue.take().unwrap().unwrap().reject("no such\naddress").unwrap();
    let tomorrow = SystemTime::now() + Duration::from_secs(86_400);
    let [_, id] =
        ["reminder", "cancelled"].map(|key| queue.schedule(Message::new("emails", "").key(key), tomorrow).unwrap());
    assert!(queue.cancel(&id).unwrap());
    scratch
}

#[test]
fn trace_shows_each_step_of_a_job_once() {
    let scratch = with_jobs();
    let life = ["stored", "job_leased", "job_scheduled", "job_leased", "dead_letter"];
    let steps = scratch.run("trace s bounced --json").exits(0).json();
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step["event"].clone())), life);
    assert_eq!((&steps[4]["attempts"], &steps[4]["last_error"]), (&2.into(), &"no such\naddress".into()));
    assert_eq!(
        scratch.run(&format!("trace s {} --json", steps[4]["uniq_key"].as_str().unwrap())).column("event"),
        life
    );
    assert_eq!(scratch.run("trace s bounced").stdout.lines().count(), 1 + life.len());
    assert_eq!(scratch.run("trace s cancelled --json").column("event"), ["job_scheduled", "job_cancelled"]);
}

#[test]
fn pending_lists_the_open_jobs_and_redrive_adds_the_dead_ones() {
    let scratch = with_jobs();
    let pending = scratch.run("pending s --json").exits(0).json();
    assert_eq!(["kind", "topic", "group"].map(|key| pending[0][key].clone()), ["job_scheduled", "emails", "mailer"]);
    scratch.run("redrive s --group other").exits(2).says("the group other has no work queue");
    assert_eq!(scratch.run("redrive s --group mailer").exits(0).stdout, "sent back 1 dead letter\n");
    assert_eq!(scratch.run("redrive s --group mailer --json").exits(0).column("jobs"), [0]);
    assert_eq!(scratch.run("pending s --json").column("kind"), ["job_ready", "job_scheduled"]);
    scratch.run("verify s").exits(0);
}

#[test]
fn jobs_lists_and_changes_the_jobs_that_its_flags_select() {
    let scratch = with_jobs();
    scratch.feed("append s --lines -t emails -k unread", "één\n").exits(0);
    let states = |flags: &str| scratch.run(&format!("jobs s {flags} --json")).column("state");
    assert_eq!(states(""), ["scheduled", "ready", "dead"]);
    assert_eq!(states("--state ready --state dead -n 1"), ["ready"]);
    assert_eq!(scratch.run("jobs s -k unread --json").column("body"), ["één"]);
    let dead = scratch.run("jobs s --error such --json").exits(0).json().remove(0);
    assert_eq!((&dead["attempts"], &dead["last_error"]), (&2.into(), &"no such\naddress".into()));
    assert!(scratch.run("jobs s --state dead").exits(0).stdout.contains(r"no such\naddress"));
    scratch.run("jobs s -k nobody").exits(1).says("no job matches");
    scratch.run("jobs s --group other").exits(2).says("the group other has no work queue");
    scratch.run("jobs s --group mailer --discard").exits(2).says("--all");

    let id = dead["id"].as_str().unwrap();
    assert_eq!(scratch.run(&format!("jobs s --group mailer --id {id} --retry")).exits(0).stdout, "retried 1 job\n");
    assert_eq!(scratch.run("jobs s --group mailer --state ready --cancel --json").exits(0).column("jobs"), [2]);
    assert_eq!([states(&format!("--id {id}")), states("")], [["cancelled"], ["scheduled"]]);
    assert_eq!(scratch.run("jobs s --group mailer --all --discard").exits(0).stdout, "discarded 1 job\n");
    scratch.run("jobs s --group mailer --all --discard").exits(1);
    scratch.run("verify s").exits(0);
}

#[test]
fn stat_counts_the_jobs_and_shows_no_lag_for_a_reminder() {
    let scratch = with_jobs();
    let stats = scratch.run("stat s --json").exits(0).json().remove(0);
    let expected = serde_json::json!([{
        "group": "mailer", "topic": "emails", "ready": 0, "leased": 0, "scheduled": 1, "dead": 1,
        "oldest_ready_seconds": null,
    }]);
    assert_eq!(stats["work_queues"], expected);
    assert_eq!(stats["system_topics"], serde_json::json!(["%DLQ%mailer", "%JOBS%mailer"]));
    assert_eq!(Vec::from_iter(stats["groups"].as_array().unwrap().iter().map(|it| it["lag"].clone())), [0]);
    assert!(scratch.run("stat s --group mailer").stdout.contains("WORK QUEUE"));
    let metrics = scratch.run("stat s --prometheus").exits(0).stdout;
    let is_gauge = |line: &&str| line.starts_with("mqsilo_jobs_scheduled{");
    assert!(metrics.lines().find(is_gauge).unwrap().ends_with(r#",group="mailer",topic="emails"} 1"#), "{metrics}");
}

#[test]
fn a_job_whose_newest_record_is_damaged_is_kept_and_the_operator_is_told() {
    let scratch = Scratch::new();
    scratch.feed(&format!("append s {TINY} --lines -t emails -k first"), "hello\n").exits(0);
    let store = Arc::new(Store::open(scratch.path("s")).unwrap());
    let queue = WorkQueue::open(&store, "emails", "mailer").unwrap();
    queue.take().unwrap().unwrap().retry("the error's text").unwrap();
    drop((queue, store));
    let log = scratch.path("s/commitlog/00000000000000000000");
    let mut bytes = std::fs::read(&log).unwrap();
    let at = bytes.windows(16).position(|it| it == b"the error's text").unwrap();
    bytes[at] = b'T';
    std::fs::write(&log, bytes).unwrap();

    let keys = || scratch.run("jobs s --json").exits(0).says("`mailer` loses records").column("keys");
    assert_eq!(keys(), [serde_json::json!(["first"])]);
    let repair = scratch.run("repair s --apply").exits(0).says("`mailer` loses records");
    assert!(repair.stdout.contains("giving up 1 unread message\n"), "{}", repair.stdout);
    assert_eq!(keys(), [serde_json::json!(["first"])]);
}
