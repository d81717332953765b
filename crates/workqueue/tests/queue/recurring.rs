//! Recurring jobs.

use std::time::Duration;

use mqsilo::{Message, OwnedMessage, Retention, Timestamp};
use mqsilo_workqueue::{ErrorKind, Filter, Missed, Options, Recurring};

use crate::rig::{DAY, HOUR, Rig, SECOND, TOPIC};

fn hourly() -> Recurring {
    Recurring::every("hourly", HOUR, OwnedMessage::new(TOPIC, "")).unwrap()
}

fn cron(expression: &str, zone: &str) -> mqsilo_workqueue::Result<Recurring> {
    Recurring::cron("cron", expression, zone, OwnedMessage::new(TOPIC, ""))
}

/// Runs the ready jobs, and returns their due times in minutes after `start`.
fn run(rig: &Rig, start: Timestamp) -> Vec<i64> {
    let minutes = |due: Timestamp| (due.as_millis() - start.as_millis()) / 60_000;
    std::iter::from_fn(|| rig.take()).map(|job| job.ack().map(|()| minutes(job.due())).unwrap()).collect()
}

#[test]
fn each_occurrence_runs_once_across_restarts_and_the_missed_ones_as_chosen() {
    for (missed, expected) in [(Missed::Skip, &[][..]), (Missed::RunLatest, &[240]), (Missed::RunAll, &[120, 180, 240])]
    {
        let mut rig = Rig::new(Options::new());
        let start = rig.clock.wall();
        let mut restart_after = |time| {
            rig.crash();
            rig.clock.advance(time);
            rig.queue.recur(hourly().missed(missed)).unwrap();
            let at_start = run(&rig, start);
            rig.clock.advance(HOUR / 2);
            [at_start, run(&rig, start)]
        };
        assert_eq!(restart_after(Duration::ZERO), [[0; 0], []]);
        assert_eq!(restart_after(Duration::ZERO), [&[][..], &[60]]);
        assert_eq!(restart_after(Duration::ZERO), [[0; 0], []]);
        assert_eq!(restart_after(3 * HOUR), [expected, &[300]]);
    }
}

#[test]
fn a_cron_job_follows_its_time_zone_and_runs_once_when_daylight_saving_skips_or_repeats_its_time() {
    // Noon UTC, two days before Berlin's clocks go forward and back in 2024.
    for (noon, expected) in [(1_711_713_600, [810, 2220, 3630]), (1_729_857_600, [750, 2190, 3690])] {
        let rig = Rig::new(Options::new());
        let start = Timestamp::from_millis(noon * 1000);
        rig.clock.set_wall(start);
        rig.queue.recur(cron("30 2 * * *", "Europe/Berlin").unwrap()).unwrap();
        let ran = (0..3 * 48).flat_map(|_| {
            rig.clock.advance(HOUR / 2 + Duration::from_millis(1));
            run(&rig, start)
        });
        assert_eq!(Vec::from_iter(ran), expected);
    }
}

#[test]
fn a_step_back_repeats_no_occurrence_and_a_corrected_clock_stops_none() {
    let rig = Rig::new(Options::new());
    let start = rig.clock.wall();
    let run_at = |time: Duration| {
        rig.clock.set_wall(Timestamp::from_millis(start.as_millis() + time.as_millis() as i64));
        run(&rig, start)
    };
    rig.queue.recur(hourly()).unwrap();
    assert_eq!([HOUR, SECOND, HOUR, 2 * HOUR].map(run_at), [&[60][..], &[], &[], &[120]]);
    assert_eq!([365 * DAY, 3 * HOUR, 4 * HOUR].map(run_at), [&[525_600][..], &[], &[240]]);
}

#[test]
fn the_last_occurrence_outlasts_retention_until_the_job_is_stopped() {
    let mut rig = Rig::new(Options::new());
    let start = rig.clock.wall();
    rig.queue.recur(hourly()).unwrap();
    for _ in 0..3 {
        (0..200).for_each(|_| _ = rig.store.append(Message::new("other", &[7; 1000])).unwrap());
        rig.store.prune(&Retention::new().keep_bytes(0)).unwrap();
        rig.queue.tick().unwrap();
    }
    assert!(rig.store.log_range().start.get() > 0);
    rig.crash();
    rig.clock.advance(HOUR);
    rig.queue.recur(hourly()).unwrap();
    assert_eq!([(); 2].map(|()| rig.queue.stop_recurring("hourly").unwrap()), [true, false]);
    rig.clock.advance(DAY);
    rig.crash();
    rig.queue.recur(hourly()).unwrap();
    assert_eq!(run(&rig, start), [60]);
}

#[test]
fn a_definition_that_cannot_work_is_refused_with_its_cause() {
    let rig = Rig::new(Options::new());
    let every = |name, interval, topic| Recurring::every(name, interval, OwnedMessage::new(topic, ""));
    for (job, cause) in [
        (cron("61 * * * *", "UTC"), "61 * * * *"),
        (cron("é", "UTC"), "is invalid"),
        (cron("0 0 30 2 *", "UTC"), "no future occurrence"),
        (cron("0 0 * * *", "Europe/Atlantis"), "Europe/Atlantis"),
        (every("two words", HOUR, TOPIC), "two words"),
        (every("fast", Duration::ZERO, TOPIC), "less than a millisecond"),
        (every("slow", Duration::MAX, TOPIC), "no future occurrence"),
        (every("astray", HOUR, "other"), "other"),
    ] {
        let error = job.and_then(|job| rig.queue.recur(job)).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_start_with_a_clock_that_is_far_behind_repeats_nothing_and_loses_no_missed_occurrence() {
    let start = 1_700_000_000_000;
    for wrong in [&[10_000][..], &[start - 5 * 86_400_000], &[10_000, 20_000, start - 3 * 86_400_000]] {
        let mut rig = Rig::new(Options::new());
        let daily = || cron("0 0 * * *", "UTC").unwrap().missed(Missed::RunAll);
        let start = rig.clock.wall();
        rig.queue.recur(daily()).unwrap();
        rig.clock.advance(3 * DAY);
        assert_eq!(run(&rig, start).len(), 3);
        let later = rig.after(2 * DAY);
        for &millis in wrong {
            rig.clock.set_wall(Timestamp::from_millis(millis));
            rig.crash();
            rig.queue.recur(daily()).unwrap();
            assert!(rig.take().is_none());
        }
        rig.clock.set_wall(later);
        rig.queue.recur(daily()).unwrap();
        let jobs = rig.queue.jobs(&Filter::new()).map(|job| job.unwrap().id().into_owned());
        assert_eq!(Vec::from_iter(jobs), ["cron@1700265600000", "cron@1700352000000"]);
    }
}

#[test]
fn a_clock_that_stays_behind_reruns_no_occurrence_and_one_that_was_never_set_misses_none() {
    let rig = Rig::new(Options::new());
    rig.clock.set_wall(Timestamp::from_millis(10_000));
    rig.queue.recur(cron("0 0 * * *", "UTC").unwrap().missed(Missed::RunAll)).unwrap();
    let start = Timestamp::from_millis(1_700_006_400_000);
    let run_days = |count| {
        rig.clock.set_wall(start);
        assert!(rig.take().is_none());
        let days = (0..count).flat_map(|_| {
            rig.clock.advance(DAY);
            run(&rig, start)
        });
        Vec::from_iter(days.map(|minutes| minutes / 1440))
    };
    assert_eq!([4, 5].map(run_days), [&[1, 2, 3, 4][..], &[5]]);
}

#[test]
fn a_changed_schedule_has_missed_nothing() {
    for (changed, expected) in [
        (cron("0 * * * *", "UTC").unwrap(), 46),
        (Recurring::every("cron", HOUR, OwnedMessage::new(TOPIC, "")).unwrap(), 60),
    ] {
        let mut rig = Rig::new(Options::new());
        rig.queue.recur(cron("0 22 * * *", "UTC").unwrap()).unwrap();
        rig.clock.advance(15 * HOUR);
        rig.crash();
        let start = rig.clock.wall();
        rig.queue.recur(changed.missed(Missed::RunAll)).unwrap();
        rig.clock.advance(HOUR);
        assert_eq!(run(&rig, start), [expected]);
    }
}
