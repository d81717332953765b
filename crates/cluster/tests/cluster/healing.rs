//! Nodes that lag, or have lost data.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use mqsilo::{ErrorKind, Message, QueueOffset, ResetTo, Retention};
use mqsilo_cluster::Role;

use crate::rig::{Rig, bodies, copy, eventually};

const FIRST_SEGMENT: &str = "commitlog/00000000000000000000";
const RAFT_SEGMENT: &str = "mqsilo/cluster/raft/log/00000000000000000000";
/// Within the name of the property that holds the CRC of the Raft log's first record.
const FIRST_CRC_NAME: u64 = 100;

fn overwrite(path: &Path, at: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, at).unwrap();
}

/// Each election moves it further on.
fn first_body_in(segment: &Path) -> u64 {
    fs::read(segment).unwrap().windows(200).position(|bytes| bytes == [b'0'; 200]).unwrap() as u64
}

#[test]
fn a_node_that_has_lost_anything_heals_from_the_others() {
    let harms: [fn(&Path); 8] = [
        |data| fs::remove_dir_all(data).unwrap(),
        |data| overwrite(&data.join(FIRST_SEGMENT), first_body_in(&data.join(FIRST_SEGMENT)), b"\xff\xfe"),
        |data| fs::remove_file(data.join(FIRST_SEGMENT)).unwrap(),
        |data| overwrite(&data.join(RAFT_SEGMENT), FIRST_CRC_NAME, b"\xff\xfe"),
        |data| overwrite(&data.join(RAFT_SEGMENT), 84, b"\xff\xfe"),
        |data| overwrite(&data.join(RAFT_SEGMENT), 0, &vec![0; 1 << 20]),
        |data| fs::remove_dir_all(data.join("mqsilo/cluster/raft")).unwrap(),
        |data| {
            fs::remove_dir_all(data.join("config")).unwrap();
            fs::remove_file(data.join("mqsilo/positions-copy")).unwrap();
            let _ = fs::remove_file(data.join("mqsilo/positions"));
        },
    ];
    let mut rig = Rig::new(3);
    rig.append(1, 0..400);
    rig.store(1).group("g").unwrap().reset("t", None, ResetTo::End).unwrap();
    for (round, harm) in (0..).zip(harms) {
        let node = round % 3 + 1;
        rig.append(node, 0..1);
        rig.stop(node);
        harm(&rig.data(node));
        rig.start(node);
        assert_eq!(rig.nodes[&node].status().lost.is_some(), round > 0, "harm {round}");
        rig.assert_same_logs();
        assert_eq!(rig.store(node).group("g").unwrap().lag("t").unwrap(), u64::from(round) + 1);
    }
    assert!(rig.data(1).join("mqsilo/saved/replaced-1").join(FIRST_SEGMENT).is_file());
}

#[test]
fn a_wiped_node_makes_no_majority_with_one_that_lacks_a_write() {
    let mut rig = Rig::tuned(3, |config| config.timeout(Duration::from_secs(3)));
    rig.stop(3);
    let store = rig.store(1);
    eventually("a write is stored", || store.append(Message::new("t", "acknowledged").dedup_id("a")).ok());
    [2, 1].into_iter().for_each(|node| rig.stop(node));
    fs::remove_dir_all(rig.data(1)).unwrap();
    [1, 3].into_iter().for_each(|node| rig.start(node));
    assert!(rig.nodes[&3].barrier().is_err());
    assert_eq!(rig.nodes[&1].status().role, Role::Waiting);

    rig.start(2);
    assert!((1..=3).all(|node| bodies(&rig.store(node), "t") == ["acknowledged"]));
    rig.assert_same_logs();
}

#[test]
fn a_node_that_lags_past_the_raft_log_gets_a_snapshot() {
    let mut rig = Rig::tuned(3, |config| config.raft_log_bytes(10_000));
    let (lagging, leader) = (rig.follower(), rig.leader());
    rig.stop(lagging);
    let stray = rig.data(lagging).join("gone with the old store");
    fs::write(&stray, "").unwrap();
    let mut count = 0;
    eventually("the lagging node needs a snapshot", || {
        rig.append(leader, count..count + 500);
        count += 500;
        std::thread::sleep(Duration::from_secs(1));
        rig.start(lagging);
        rig.settle();
        rig.stop(lagging);
        (!stray.exists()).then_some(())
    });
    rig.start(lagging);
    rig.append(lagging, 0..1);
    assert_eq!(bodies(&rig.store(lagging), "t").len(), count as usize + 1);
    assert_eq!(rig.nodes[&lagging].status().lost, None);
    rig.assert_same_logs();
}

#[test]
fn a_node_that_stopped_as_it_installed_a_snapshot_is_not_sent_another() {
    let mut rig = Rig::tuned(3, |config| config.raft_log_bytes(2000));
    let (lagging, leader) = (rig.follower(), rig.leader());
    // If the leader trims its log only after the copy, a second snapshot is right.
    eventually("the store stays in its place", || {
        rig.stop(lagging);
        // Each is more than the Raft log keeps, even while that is grown, and the small one below is less than it ever does.
        (0..2).for_each(|_| _ = rig.store(leader).append(Message::new("t", &[0; 50_000])).unwrap());
        std::thread::sleep(Duration::from_secs(1));
        rig.store(leader).snapshot(rig.data(lagging).join("mqsilo/cluster/arrived")).unwrap();
        rig.append(leader, 0..1);
        rig.start(lagging);
        let store = rig.nodes[&lagging].store().unwrap();
        rig.settle();
        store.append(Message::new("t", "seen")).ok()
    });
    rig.assert_same_logs();
}

#[test]
fn nodes_that_start_before_their_disks_are_mounted_lose_nothing() {
    let mut rig = Rig::new(3);
    rig.append(1, 0..400);
    (1..=3).for_each(|node| rig.stop(node));
    for node in 1..=3 {
        let (log, away) = (rig.data(node).join("commitlog"), rig.path().join("away"));
        fs::rename(&log, &away).and_then(|()| fs::create_dir(&log)).unwrap();
        for _ in 0..2 {
            rig.start(node);
            assert!(rig.nodes[&node].status().lost.is_some());
            rig.stop(node);
        }
        fs::rename(away, log).unwrap();
    }
    rig.start_all(3);
    assert!((1..=3).all(|node| rig.nodes[&node].status().lost.is_none() && bodies(&rig.store(node), "t").len() == 400));
}

#[test]
fn the_first_node_never_founds_its_cluster_again() {
    let mut rig = Rig::tuned(1, |config| config.timeout(Duration::from_secs(4)));
    rig.stop(1);
    fs::remove_dir_all(rig.data(1)).and_then(|()| fs::remove_file(rig.path().join("node-1/founded"))).unwrap();
    rig.start(1);
    assert!(rig.nodes[&1].barrier().is_err());
}

#[test]
fn a_new_first_node_waits_for_one_that_has_started_without_its_log() {
    let mut rig = Rig::tuned(2, |config| config.timeout(Duration::from_secs(3)));
    let store = rig.store(1);
    eventually("a write is stored", || store.append(Message::new("t", "acknowledged").dedup_id("a")).ok());
    rig.settle();
    (1..=2).for_each(|node| rig.stop(node));
    fs::remove_dir_all(rig.data(1)).and_then(|()| fs::remove_file(rig.path().join("node-1/founded"))).unwrap();
    fs::rename(rig.data(2).join("commitlog"), rig.path().join("away")).unwrap();
    (1..=2).for_each(|node| rig.start(node));
    assert!(rig.nodes[&1].barrier().is_err());
    assert_eq!(rig.nodes[&1].status().log_end, None);
}

#[test]
fn a_store_that_a_snapshot_has_replaced_takes_no_write_and_passes_no_barrier() {
    let mut rig = Rig::tuned(3, |config| config.raft_log_bytes(10_000));
    let (lagging, leader) = (rig.follower(), rig.leader());
    let (group, old) = eventually("a store is replaced after it was given out", || {
        rig.stop(lagging);
        rig.append(leader, 0..500);
        std::thread::sleep(Duration::from_secs(1));
        rig.start(lagging);
        let group = rig.nodes[&lagging].store().unwrap().group("g").unwrap();
        let store = rig.nodes[&lagging].store().unwrap();
        rig.settle();
        (Some(store.log_range().end.get()) < rig.nodes[&lagging].status().log_end).then_some((group, store))
    });
    // The old store has never seen this topic, and must not answer that there is none.
    rig.store(leader).append(Message::new("later", "x")).unwrap();
    let next = QueueOffset::new(1);
    let refusals = [
        old.append(Message::new("later", "unseen")).err(),
        old.transaction().advance_to(&group, "later", 0, next).commit().err(),
        old.delete_topic("later").err(),
        old.prune(&Retention::new()).err(),
        old.checkpoint().err(),
        old.snapshot(rig.path().join("copy")).err(),
        group.subscribe("later").err(),
        group.reset("later", None, ResetTo::End).err(),
        group.commit_offset_later("later", 0, next).err(),
        group.commit(&rig.store(leader).read_topic("later")).err(),
        rig.nodes[&lagging].barrier().err(),
    ];
    assert_eq!(refusals.map(|it| Some(it?.kind())), [Some(ErrorKind::Closed); 11]);
    drop(old);
    assert_eq!(rig.nodes[&lagging].barrier().unwrap_err().kind(), ErrorKind::Closed, "the group still reads it");
    let new = rig.nodes[&lagging].store().unwrap();
    rig.nodes[&lagging].barrier().unwrap();
    assert_eq!(bodies(&new, "t"), bodies(&rig.store(leader), "t"));
}

#[test]
fn a_node_that_meets_damage_in_a_repeat_heals_and_stores_no_second_copy() {
    let rig = Rig::new(3);
    let (damaged, store) = (rig.follower(), rig.store(rig.leader()));
    let payment = Message::new("t", "42.00 EUR").dedup_id("p-1");
    let first = store.append(payment.clone()).unwrap();
    rig.settle();
    overwrite(&rig.data(damaged).join(FIRST_SEGMENT), first.physical_offset().get() + 90, b"x");
    assert!(store.append(payment).unwrap().is_duplicate());
    eventually("it notices", || rig.nodes[&damaged].status().lost);
    assert_eq!(bodies(&rig.store(damaged), "t"), ["42.00 EUR"]);
    rig.assert_same_logs();
}

/// Damages one message that is stored nowhere else on the node, and a different one on each node.
fn damage_a_message(rig: &Rig, node: u32) {
    let (path, body) = (rig.data(node).join(FIRST_SEGMENT), format!("{:0200}", 10 * node));
    let at = fs::read(&path).unwrap().windows(200).position(|bytes| bytes == body.as_bytes()).unwrap();
    overwrite(&path, at as u64, b"\xff");
}

#[test]
fn damage_in_different_places_on_all_nodes_costs_nothing() {
    let mut rig = Rig::tuned(3, |config| config.scrub_interval(Duration::from_millis(200)));
    rig.append(1, 0..400);
    let expected = bodies(&rig.store(1), "t");
    for are_running in [true, false] {
        rig.settle();
        if are_running {
            (1..=3).for_each(|node| rig.store(node).checkpoint().unwrap());
            (1..=3).for_each(|node| damage_a_message(&rig, node));
        } else {
            (1..=3).for_each(|node| rig.stop(node));
            (1..=3).for_each(|node| damage_a_message(&rig, node));
            (1..=3).for_each(|node| overwrite(&rig.data(node).join(RAFT_SEGMENT), 5000 * u64::from(node), b"\xff\xfe"));
            (1..=3).for_each(|node| rig.start(node));
        }
        (1..=3).for_each(|node| _ = eventually("it notices", || rig.nodes[&node].status().lost));
        assert!((1..=3).all(|node| bodies(&rig.store(node), "t") == expected));
        rig.assert_same_logs();
    }
    assert!((1..=3).all(|node| !rig.data(node).join("mqsilo/saved/replaced-1").exists()));
}

#[test]
fn a_node_that_decides_a_write_unlike_the_others_acknowledges_nothing_and_heals() {
    let rig = Rig::tuned(3, |config| config.scrub_interval(Duration::MAX));
    let (damaged, store) = (rig.follower(), rig.store(rig.leader()));
    store.append(Message::new("seats", "Ada").key("seat-1")).unwrap();
    let own = rig.store(damaged);
    own.checkpoint().unwrap();
    // This changes the hash of the index's first entry, which follows the header, 64 slots and an unused entry.
    let index = fs::read_dir(rig.data(damaged).join("index")).unwrap().next().unwrap().unwrap().path();
    let at = 40 + 64 * 4 + 20;
    overwrite(&index, at as u64, &[fs::read(&index).unwrap()[at] ^ 1]);
    assert_eq!(own.find("seats", "seat-1").count(), 0);

    let taken = own.transaction().if_newest("seats", "seat-1", None).append(Message::new("seats", "Bob")).commit();
    assert_eq!(taken.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    drop(own);
    assert_eq!(bodies(&rig.store(damaged), "seats"), ["Ada"]);
    assert!(rig.nodes[&damaged].status().lost.is_some());
    rig.assert_same_logs();
}

/// Returns the leader and the other two nodes, and a copy of the data of the first of those from before the last write.
/// That write has not reached the second, which is stopped.
fn with_an_old_copy(rig: &mut Rig) -> ([u32; 3], std::path::PathBuf) {
    let (leader, old) = (rig.leader(), rig.path().join("old"));
    let [copied, lagging] = [1, 2].map(|step| (leader + step - 1) % 3 + 1);
    rig.store(leader).append(Message::new("t", "first")).unwrap();
    rig.settle();
    rig.stop(copied);
    copy(&rig.data(copied), &old);
    rig.start(copied);
    rig.settle();
    rig.stop(lagging);
    rig.store(leader).append(Message::new("t", "second")).unwrap();
    ([leader, copied, lagging], old)
}

#[test]
fn the_leader_notices_an_old_copy_and_nothing_is_lost() {
    let mut rig = Rig::new(3);
    let ([leader, copied, lagging], old) = with_an_old_copy(&mut rig);
    let term = rig.nodes[&leader].status().term;
    rig.start(lagging);
    rig.settle();
    rig.stop(copied);
    fs::remove_dir_all(rig.data(copied)).and_then(|()| fs::rename(old, rig.data(copied))).unwrap();
    rig.start(copied);
    assert_eq!(bodies(&rig.store(copied), "t"), ["first", "second"]);
    // A leader that is elected in between takes the node for one that lags, which is just as safe.
    let status = rig.nodes[&copied].status();
    assert!(status.term != term || status.lost.unwrap().contains("old copy"));
    rig.assert_same_logs();
}

#[test]
fn a_node_whose_writes_an_old_copy_has_outvoted_keeps_them_aside_and_follows_the_majority() {
    let mut rig = Rig::new(3);
    let ([leader, copied, lagging], old) = with_an_old_copy(&mut rig);
    [copied, leader].into_iter().for_each(|node| rig.stop(node));
    fs::remove_dir_all(rig.data(copied)).and_then(|()| fs::rename(old, rig.data(copied))).unwrap();
    [copied, lagging].into_iter().for_each(|node| rig.start(node));
    rig.store(copied).append(Message::new("t", "later")).unwrap();
    rig.start(leader);
    assert_eq!(bodies(&rig.store(leader), "t"), ["first", "later"]);
    assert!(rig.nodes[&leader].status().lost.is_some());
    eventually("it writes again", || rig.store(leader).append(Message::new("again", "")).ok());
    let saved = mqsilo::Store::open_read_only(rig.data(leader).join("mqsilo/saved/replaced-1")).unwrap();
    assert_eq!(bodies(&saved, "t"), ["first", "second"]);
    rig.assert_same_logs();
}

#[test]
fn a_node_is_repaired_by_nodes_that_its_settings_do_not_list() {
    let mut rig = Rig::new(1);
    rig.append(1, 0..100);
    rig.admin().add(&crate::rig::free_address()).unwrap();
    rig.start(2);
    rig.settle();
    rig.stop(1);
    damage_a_message(&rig, 1);
    rig.start(1);
    assert_eq!(bodies(&rig.store(1), "t").len(), 100);
}
