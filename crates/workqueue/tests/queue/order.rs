//! The order in which jobs run: by key, by due time and by priority.

use std::time::Duration;

use fastrand::Rng;
use mqsilo::Message;
use mqsilo_workqueue::{NewJob, Options, Priority};

use crate::rig::{DAY, Rig, TOPIC};

const PRIORITIES: [Priority; 3] = [Priority::High, Priority::Normal, Priority::Low];

#[test]
fn jobs_of_one_key_run_by_due_time_and_then_as_they_were_added_wherever_they_wait() {
    for seed in 0..6 {
        let rng = &mut Rng::with_seed(seed);
        let mut rig = Rig::new(Options::new().ordered_by_key(true).max_in_memory([0, 20, 1000][seed as usize % 3]));
        let dues = [3000, 3001, 3009].map(|millis| rig.after(Duration::from_millis(millis)));
        let (mut expected, mut ran) = (Vec::new(), Vec::new());
        for number in 0..200 {
            let (due, body) = (dues[rng.usize(..3)], number.to_string());
            let job = NewJob::new(Message::new(TOPIC, &body).key("k")).at(due).priority(PRIORITIES[rng.usize(..3)]);
            rig.queue.add(job).unwrap();
            expected.push((due, number));
            rig.clock.advance(Duration::from_millis(rng.u64(..15)));
        }
        // Some runs let the wheel fall far behind, and the others keep it up to date.
        while ran.len() < expected.len() {
            rig.clock.advance(if seed < 3 { DAY } else { Duration::from_millis(rng.u64(..40)) });
            let taken = std::iter::from_fn(|| rig.queue.take_timeout(Duration::ZERO).unwrap()).take(90);
            let count = ran.len();
            ran.extend(
                taken.map(|job| job.ack().map(|()| str::from_utf8(job.body()).unwrap().parse::<u32>()).unwrap()),
            );
            if ran.len() > count {
                rig.crash();
            }
        }
        expected.sort();
        assert!(ran.into_iter().map(Result::unwrap).eq(expected.into_iter().map(|(_, number)| number)), "{seed}");
    }
}

#[test]
fn a_job_with_a_priority_waits_for_the_appended_jobs_of_its_key() {
    let rig = Rig::new(Options::new().ordered_by_key(true));
    let messages = [("other", "x"), ("first", "k")].map(|(body, key)| Message::new(TOPIC, body).key(key));
    rig.store.append_batch(&messages).unwrap();
    for (body, key) in [("second", "k"), ("urgent", "y")] {
        rig.queue.add(NewJob::new(Message::new(TOPIC, body).key(key)).priority(Priority::High)).unwrap();
    }
    assert_eq!(rig.drain(), ["urgent", "other", "first", "second"]);
}

#[test]
fn any_number_of_jobs_can_wait_for_one_key_while_other_keys_run() {
    let rig = Rig::on(mqsilo::Options::new().segment_bytes(64 << 20), Options::new().ordered_by_key(true));
    rig.store.append_batch(&vec![Message::new(TOPIC, "").key("busy"); 100_100]).unwrap();
    rig.store.append(Message::new(TOPIC, "other").key("idle")).unwrap();
    let [_busy, other] = [(); 2].map(|()| rig.queue.take_timeout(Duration::ZERO).unwrap().unwrap());
    assert_eq!(other.body(), b"other");
}

#[test]
fn a_higher_priority_goes_first_and_starves_no_lower_one() {
    for in_memory in [0, 1000] {
        let mut rig = Rig::new(Options::new().max_in_memory(in_memory));
        for priority in PRIORITIES.into_iter().rev().flat_map(|priority| [priority; 100]) {
            rig.queue.add(NewJob::new(Message::new(TOPIC, priority.name())).priority(priority)).unwrap();
        }
        rig.crash();
        let ran = rig.drain();
        let turns = |name| Vec::from_iter((0..70).filter(|&turn| ran[turn] == name));
        assert_eq!((turns("normal"), turns("low")), (vec![8, 17, 26, 35, 44, 53, 62], vec![32, 65]));
    }
}

#[test]
fn a_job_that_succeeds_at_once_has_its_body_written_once() {
    let rig = Rig::new(Options::new().ordered_by_key(true));
    rig.store.append_batch(&["first", "waits"].map(|body| Message::new(TOPIC, body).key("k"))).unwrap();
    rig.queue.schedule(Message::new(TOPIC, "later"), rig.after(DAY)).unwrap();
    let first = rig.take().unwrap();
    assert!(rig.take().is_none());
    first.ack().unwrap();
    rig.clock.advance(DAY);
    assert_eq!(rig.drain(), ["waits", "later"]);
    assert_eq!(rig.store.scan(None).filter(|message| !message.as_ref().unwrap().body().is_empty()).count(), 3);
}
