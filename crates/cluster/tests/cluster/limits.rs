//! The cluster's settings, its clocks and its disk budget.

use std::time::{Duration, SystemTime};

use mqsilo::{ErrorKind, ManualClock, Message, ResetTo, Retention, Timestamp, WhenFull};
use mqsilo_cluster::Settings;

use crate::rig::{PATIENCE, Rig, bodies, eventually, small};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[test]
fn one_nodes_options_change_nothing_and_an_operators_settings_outlast_a_restart() {
    let mut rig = Rig::planned(3, |setup| setup);
    let hasty = || small().retention(Retention::new().keep_bytes(1)).dedup_window(Duration::ZERO);
    rig.start_with(1, hasty());
    (2..=3).for_each(|node| rig.start(node));
    rig.append(1, 0..400);
    let repeat = || rig.store(1).append(Message::new("ids", "").dedup_id("a")).unwrap().is_duplicate();
    assert!(!repeat());
    // The leader applies retention every second.
    std::thread::sleep(Duration::from_millis(1500));
    assert!(repeat());
    assert_eq!(bodies(&rig.store(2), "t").len(), 400);
    let status = rig.nodes[&1].status();
    assert_eq!((status.settings, status.warnings.len()), (Some(Settings::default()), 2));

    let tiny_budget = Settings::default().with_disk_budget(Some((1, WhenFull::Refuse)));
    assert_eq!(rig.admin().configure(tiny_budget).unwrap_err().kind(), ErrorKind::InvalidInput);
    let settings = Settings::default().with_retention(&Retention::new().keep_bytes(1));
    rig.admin().configure(settings).unwrap();
    (1..=3).for_each(|node| rig.stop(node));
    rig.start_all(3);
    assert_eq!(rig.admin().settings().unwrap(), settings);
    eventually("it prunes", || (rig.store(2).log_range().start.get() > 0).then_some(()));
}

#[test]
fn a_wrong_clock_dates_and_drops_nothing_and_is_reported() {
    for wrong in [SystemTime::now() + 30 * DAY, SystemTime::UNIX_EPOCH] {
        let mut rig = Rig::planned(3, |setup| setup);
        let options = || small().retention(Retention::new().keep_for(7 * DAY));
        rig.start_with(1, options().clock(ManualClock::new(wrong)));
        (2..=3).for_each(|node| rig.start_with(node, options()));
        rig.settle();
        rig.admin().hand_over(1).unwrap();
        rig.append(1, 0..400);
        for node in [1, 2] {
            assert_eq!(rig.store(node).prune(&Retention::new().keep_for(DAY)).unwrap().log_start.get(), 0);
        }
        let plausible = Timestamp::from(SystemTime::now() - DAY)..Timestamp::from(SystemTime::now() + DAY);
        assert!(rig.store(2).scan(None).all(|message| plausible.contains(&message.unwrap().store_timestamp())));
        rig.await_problem("node 1: its clock");
        assert_eq!(rig.nodes[&2].status().settings.unwrap().keep_for_millis, Some(7 * DAY.as_millis() as u64));
    }
}

#[test]
fn a_cluster_at_its_budget_refuses_producers_until_a_group_has_made_room() {
    const BUDGET: u64 = 1 << 20;
    let rig = Rig::tuned(3, |config| config.options(small().disk_budget(BUDGET, WhenFull::Refuse)));
    let (store, filler) = (rig.store(rig.follower()), Message::new("t", &[7; 10_000]));
    let refusal = (0..200).find_map(|_| store.append(filler.clone()).err()).unwrap();
    assert_eq!(refusal.kind(), ErrorKind::OverBudget);
    assert!(store.log_range().start.get() == 0 && store.log_range().end.get() < BUDGET);
    assert!(!store.wait_for_room(Duration::from_millis(300)).unwrap());
    rig.await_problem("budget");

    let group = store.group("g").unwrap();
    store.transaction().append(Message::new("t", "result")).advance_to(&group, "t", 0, 1_u64).commit().unwrap();
    group.reset("t", None, ResetTo::End).unwrap();
    assert!(store.wait_for_room(PATIENCE).unwrap());
    store.append(filler.clone()).unwrap();

    rig.admin().configure(Settings::default().with_disk_budget(Some((BUDGET, WhenFull::DropOldest)))).unwrap();
    let store = rig.store(1);
    (0..120).for_each(|_| _ = store.append(filler.clone()).unwrap());
    eventually("it drops the oldest", || (store.log_bytes(store.log_range()).unwrap() <= BUDGET / 2).then_some(()));
    rig.assert_same_logs();
}
