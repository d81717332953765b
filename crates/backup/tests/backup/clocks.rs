//! A wall clock that is wrong for the store, for its backup or for a restore.

use std::time::Duration;

use mqsilo::{ManualClock, Message, Timestamp};
use mqsilo_backup::{At, Backup, Repository, Sent};

use crate::rig::{Rig, tiny};

const DAY: i64 = 86_400_000;
const START: i64 = 1_800_000_000_000;
const DAYS: i64 = 6;
/// In days. The last puts the clock back to 1970.
const ERRORS: [i64; 5] = [365, 3, -3, -365, -START / DAY];

fn at(day: i64, hour: i64) -> Timestamp {
    Timestamp::from_millis(START + day * DAY + hour * DAY / 24)
}

fn repository(rig: &Rig, now: Timestamp) -> Repository {
    rig.repository.clone().clock(ManualClock::new(now))
}

/// Stores one message, and has a group read all.
fn append(rig: &Rig, now: Timestamp) {
    let store = tiny().clock(ManualClock::new(now)).open(rig.path("store")).unwrap();
    let offset = store.append(Message::new("orders", "")).unwrap().queue_offset().get();
    store.group("billing").unwrap().commit_offset("orders", 0, (offset + 1).into()).unwrap();
}

fn backup(rig: &Rig, now: Timestamp) -> Backup {
    Backup::new(rig.path("store"), &repository(rig, now))
}

fn keep_days(rig: &Rig, now: Timestamp, days: u64) -> Sent {
    backup(rig, now).keep_for(Duration::from_millis(days * DAY as u64)).run(|_| {}).unwrap()
}

/// Returns the number of messages, the group's position and the warnings.
fn restore(rig: &Rig, now: Timestamp, time: Timestamp) -> (i64, i64, Vec<String>) {
    let dir = rig.path("new");
    std::fs::remove_dir_all(&dir).ok();
    let warnings = repository(rig, now).restore(&dir, At::Time(time), |_| {}).unwrap().warnings;
    let store = mqsilo::Store::open_read_only(&dir).unwrap();
    let count = store.read_topic("orders").count() as i64;
    (count, count - store.group("billing").unwrap().read_topic("orders").count() as i64, warnings)
}

#[test]
fn no_wrong_clock_on_any_day_makes_a_restore_stale() {
    for (error, wrong_day) in ERRORS.into_iter().flat_map(|error| (1..DAYS).map(move |day| (error, day))) {
        for (store_error, backup_error) in [(0, error), (error, error), (error, 0)] {
            let rig = Rig::new();
            for day in 0..DAYS {
                let is_wrong = i64::from(day == wrong_day);
                append(&rig, at(day + is_wrong * store_error, 0));
                backup(&rig, at(day + is_wrong * backup_error, 1)).run(|_| {}).unwrap();
            }
            for day in 0..DAYS {
                let case =
                    format!("errors of {store_error} and {backup_error} on day {wrong_day}, restored to day {day}");
                let (count, position, warnings) = restore(&rig, at(DAYS - 1, 3), at(day, 2));
                // Nothing shows that a message is dated too late if that time has come and no earlier date follows it.
                let is_undetectable = day == wrong_day && store_error > 0 && day + store_error < DAYS;
                assert!(count > day - i64::from(is_undetectable), "{case}: {count} messages");
                // Only the message that was dated wrongly, or those before it, can come in addition.
                let most = if store_error == 0 { day } else { day.max(wrong_day) } + 1;
                assert!(count <= most, "{case}: {count} messages, {warnings:?}");
                assert!(count <= day + 2 || !warnings.is_empty(), "{case}: {count} messages, and no warning");
                // Nothing shows whether a last point with a slow clock was made before the time, so its commit is left out.
                let is_undated = wrong_day == DAYS - 1 && store_error == 0 && backup_error < 0;
                assert!(
                    day < DAYS - 1 || position == DAYS - i64::from(is_undated),
                    "{case}: the group is at {position}"
                );
            }
        }
    }
}

#[test]
fn a_clock_that_was_reset_for_a_day_does_not_undo_a_restore_to_before_a_mistake() {
    let rig = Rig::new();
    for day in [0, 1, 2, -365, 4] {
        append(&rig, at(day, 0));
        backup(&rig, at(day, 1)).run(|_| {}).unwrap();
    }
    assert_eq!(restore(&rig, at(5, 0), at(1, 2)), (2, 2, vec![]));
}

#[test]
fn a_wrong_clock_between_two_points_or_before_the_only_one_hides_no_later_message() {
    for has_early_point in [false, true] {
        let rig = Rig::new();
        append(&rig, at(0, 0));
        has_early_point.then(|| backup(&rig, at(0, 1)).run(|_| {}).unwrap());
        [9, 2, 3, 10].into_iter().for_each(|day| append(&rig, at(day, 0)));
        backup(&rig, at(10, 1)).run(|_| {}).unwrap();
        let (count, _, warnings) = restore(&rig, at(11, 0), at(2, 5));
        assert!(count == 3 && warnings[0].contains("a clock was wrong"), "{count}: {warnings:?}");
    }
}

#[test]
fn a_message_that_follows_a_point_and_is_dated_in_the_future_like_it_is_restored() {
    let rig = Rig::new();
    append(&rig, at(0, 0));
    backup(&rig, at(365, 1)).run(|_| {}).unwrap();
    [366, 3].into_iter().for_each(|day| append(&rig, at(day, 0)));
    backup(&rig, at(3, 1)).run(|_| {}).unwrap();
    let (count, _, warnings) = restore(&rig, at(4, 0), at(2, 0));
    assert!(count == 2 && warnings[0].contains("a clock was wrong"), "{count}: {warnings:?}");
}

#[test]
fn a_date_far_in_the_past_does_not_hide_the_other_messages_of_its_point() {
    for days in [&[-365, 2][..], &[-START / DAY, 2, 9]] {
        let rig = Rig::new();
        [0, 6].into_iter().for_each(|day| append(&rig, at(day, 0)));
        backup(&rig, at(6, 1)).run(|_| {}).unwrap();
        days.iter().for_each(|&day| append(&rig, at(day, 0)));
        backup(&rig, at(9, 1)).run(|_| {}).unwrap();
        assert_eq!(restore(&rig, at(10, 0), at(3, 0)).0, 4, "{days:?}");
    }
}

#[test]
fn the_wrong_clock_of_a_restore_changes_nothing() {
    let rig = Rig::new();
    for day in 0..DAYS {
        append(&rig, at(day, 0));
        backup(&rig, at(day, 1)).run(|_| {}).unwrap();
    }
    for now in [at(-365, 0), at(365, 0)] {
        assert_eq!(restore(&rig, now, at(2, 2)), (3, 3, vec![]));
        assert_eq!(restore(&rig, now, now).0, DAYS);
    }
}

#[test]
fn a_restore_says_that_it_lacks_what_came_after_the_newest_point() {
    let rig = Rig::new();
    append(&rig, at(0, 0));
    backup(&rig, at(0, 1)).run(|_| {}).unwrap();
    assert!(restore(&rig, at(3, 0), at(2, 0)).2[0].contains("point 1 of"));
}

#[test]
fn a_wrong_clock_neither_stops_expiry_nor_removes_a_young_point() {
    for error in [365, -365, -START / DAY] {
        let rig = Rig::new();
        for day in 0..14 {
            append(&rig, at(day, 0));
            keep_days(&rig, at(day + if day == 3 { error } else { 0 }, 1), 5);
            let oldest = rig.repository.histories().unwrap()[0].first_point as i64 - 1;
            assert!(oldest <= (day - 5).max(0), "an error of {error}: day {oldest} is the oldest on day {day}");
            assert!(oldest >= day - 6, "an error of {error}: day {oldest} is left on day {day}");
        }
    }
}

#[test]
fn after_a_real_pause_of_a_year_the_second_run_lets_points_expire() {
    let rig = Rig::new();
    for day in 0..3 {
        append(&rig, at(day, 0));
        keep_days(&rig, at(day, 1), 7);
    }
    assert_eq!([1, 2].map(|hour| keep_days(&rig, at(400, hour), 7).expired_points), [0, 2]);
}

#[test]
fn a_jump_of_the_clock_in_a_running_backup_removes_no_young_point() {
    let rig = Rig::new();
    let clock = ManualClock::new(at(0, 1));
    let week = Duration::from_millis(7 * DAY as u64);
    let mut backup = Backup::new(rig.path("store"), &rig.repository.clone().clock(clock.clone())).keep_for(week);
    let mut run = || {
        append(&rig, clock.wall());
        backup.run(|_| {}).unwrap().expired_points
    };
    assert_eq!([run(), run()], [0, 0]);
    clock.set_wall(at(30, 0));
    assert_eq!(run(), 0);
    clock.advance(week);
    assert_eq!(run(), 2);
}

#[test]
fn a_point_from_a_slow_clock_gives_an_earlier_time_none_of_its_commits() {
    let rig = Rig::new();
    let store = tiny().clock(ManualClock::new(at(5, 0))).open(rig.path("store")).unwrap();
    (0..3).for_each(|_| _ = store.append(Message::new("orders", "")).unwrap());
    drop(store);
    for (position, shown_day) in [(1, 5), (2, 0), (3, 10)] {
        let store = tiny().clock(ManualClock::new(at(shown_day.max(5), 0))).open(rig.path("store")).unwrap();
        store.group("billing").unwrap().commit_offset("orders", 0, position.into()).unwrap();
        drop(store);
        backup(&rig, at(shown_day, 1)).run(|_| {}).unwrap();
    }
    let (messages, position, _) = restore(&rig, at(10, 2), at(7, 0));
    assert_eq!((messages, position), (3, 1));
}

#[test]
fn one_run_with_a_clock_that_is_a_month_ahead_removes_no_young_point() {
    let rig = Rig::new();
    for day in 0..DAYS {
        append(&rig, at(day, 0));
        backup(&rig, at(day, 1)).run(|_| {}).unwrap();
    }
    let sent = keep_days(&rig, at(36, 0), 3);
    assert_eq!((sent.expired_points, sent.warnings.len()), (2, 1), "{sent:?}");
}

#[test]
fn a_restore_finds_the_messages_after_a_gap_although_those_before_it_are_dated_later() {
    let rig = Rig::new();
    append(&rig, at(0, 0));
    append(&rig, at(365, 0));
    backup(&rig, at(0, 1)).run(|_| {}).unwrap();
    let store = tiny().clock(ManualClock::new(at(1, 0))).open(rig.path("store")).unwrap();
    crate::rig::fill(&store, "filler", 200);
    store.prune(&mqsilo::Retention::new().keep_bytes(0)).unwrap();
    drop(store);
    (2..5).for_each(|day| append(&rig, at(day, 0)));
    assert!(backup(&rig, at(4, 1)).run(|_| {}).unwrap().new_history.is_some());

    assert_eq!(restore(&rig, at(5, 0), at(2, 2)).0, 1);
    assert_eq!(restore(&rig, at(5, 0), at(3, 2)).0, 2);
}
