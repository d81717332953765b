//! `pending`, `trace` and `redrive` on a store with a work queue.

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
    queue.take().unwrap().unwrap().retry_after(Duration::from_millis(300)).unwrap();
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
    let life = ["stored", "job_leased", "job_scheduled", "job_ready", "job_leased", "dead_letter"];
    let steps = scratch.run("trace s bounced --json").exits(0).json();
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step["event"].clone())), life);
    assert_eq!((&steps[5]["attempts"], &steps[5]["last_error"]), (&2.into(), &"no such\naddress".into()));
    assert_eq!(
        scratch.run(&format!("trace s {} --json", steps[5]["uniq_key"].as_str().unwrap())).column("event"),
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
