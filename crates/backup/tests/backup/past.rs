//! Restores to a time at which no backup recorded the groups and the deletions.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::{Message, Retention, Store, Timestamp};
use mqsilo_backup::At;
use mqsilo_workqueue::WorkQueue;

use crate::rig::{Rig, SEGMENT_BYTES, contents, fill, pause};

fn restore(rig: &Rig, time: Timestamp) -> (Store, String) {
    let dir = (0..).map(|n| rig.path(&format!("past-{n}"))).find(|dir| !dir.exists()).unwrap();
    let warnings = rig.repository.restore(&dir, At::Time(time), |_| {}).unwrap().warnings;
    (Store::open(dir).unwrap(), warnings.join("\n"))
}

fn position(store: &Store, group: &str) -> Option<u64> {
    store.group(group).unwrap().position("orders", 0).map(|offset| offset.get())
}

#[test]
fn a_group_that_committed_after_the_time_skips_nothing() {
    let rig = Rig::new();
    let store = rig.open("store");
    fill(&store, "orders", 20);
    let [plain, mixed, exact] = ["plain", "mixed", "exact"].map(|name| store.group(name).unwrap());
    let advance = |group, to: u64| store.transaction().advance_to(group, "orders", 0, to).commit().unwrap();
    plain.commit_offset("orders", 0, 2.into()).unwrap();
    advance(&mixed, 3);
    advance(&exact, 4);
    fill(&store, "orders", 1);
    let time = pause();
    [&plain, &mixed].iter().for_each(|group| group.commit_offset("orders", 0, 9.into()).unwrap());
    fill(&store, "orders", 1);
    advance(&exact, 9);
    rig.send();

    let (restored, warnings) = restore(&rig, time);
    assert_eq!(["plain", "mixed", "exact"].map(|group| position(&restored, group)), [Some(0), Some(3), Some(4)]);
    assert!(warnings.contains("plain was in orders at that time, so it is put back to offset 0 of queue 0"));
    assert!(warnings.contains("mixed was in orders at that time, so it is put back to offset 3 of queue 0"));
    assert!(!warnings.contains("exact"), "{warnings}");
}

#[test]
fn a_transaction_that_only_moves_a_group_after_the_time_does_not_count() {
    for has_early_point in [false, true] {
        let rig = Rig::new();
        let store = rig.open("store");
        let group = store.group("billing").unwrap();
        fill(&store, "orders", 20);
        has_early_point.then(|| rig.send());
        store.transaction().append(Message::new("invoices", "")).advance_to(&group, "orders", 0, 3).commit().unwrap();
        let time = pause();
        store.transaction().advance_to(&group, "orders", 0, 9).commit().unwrap();
        rig.send();
        let (restored, warnings) = restore(&rig, time);
        assert_eq!(position(&restored, "billing"), Some(3));
        assert!(warnings.contains("put back to offset 3 of queue 0"), "{warnings}");
    }
}

#[test]
fn a_group_that_was_reset_between_two_points_skips_nothing() {
    let rig = Rig::new();
    let store = rig.open("store");
    fill(&store, "orders", 20);
    store.group("billing").unwrap().commit_offset("orders", 0, 9.into()).unwrap();
    rig.send();
    store.group("billing").unwrap().remove().unwrap();
    store.group("billing").unwrap().commit_offset("orders", 0, 2.into()).unwrap();
    let time = pause();
    fill(&store, "orders", 1);
    rig.send();
    let (restored, warnings) = restore(&rig, time);
    assert_eq!(position(&restored, "billing"), Some(2));
    assert!(warnings.contains("billing was in orders"), "{warnings}");
}

#[test]
fn unconsumed_messages_that_expired_before_the_oldest_point_are_named() {
    let rig = Rig::new();
    let store = rig.open("store");
    fill(&store, "orders", 10);
    fill(&store, "other", 100);
    let [plain, exact] = ["plain", "exact"].map(|name| store.group(name).unwrap());
    store.transaction().advance_to(&exact, "orders", 0, 2).commit().unwrap();
    fill(&store, "other", 1);
    let time = pause();
    store.transaction().advance_to(&exact, "orders", 0, 5).advance_to(&exact, "orders", 1, 5).commit().unwrap();
    [0, 1].iter().for_each(|&id| plain.commit_offset("orders", id, 5.into()).unwrap());
    store.prune(&Retention::new().keep_bytes(2 * SEGMENT_BYTES)).unwrap();
    rig.send();
    let (_, warnings) = restore(&rig, time);
    assert!(warnings.contains("exact had not consumed the messages 2 to 4 of queue 0 of orders"), "{warnings}");
    assert!(warnings.contains("plain may not have consumed the messages before offset 5 of queue 0"), "{warnings}");
}

#[test]
fn jobs_that_were_open_before_the_oldest_point_are_open_again() {
    for is_topic_deleted in [false, true] {
        let rig = Rig::new();
        let store = Arc::new(mqsilo::Options::new().segment_bytes(1 << 16).open(rig.path("store")).unwrap());
        let queue = WorkQueue::open(&store, "emails", "mailer").unwrap();
        store.append_batch(&["done", "leased", "unread"].map(|body| Message::new("emails", body))).unwrap();
        queue.take().unwrap().unwrap().ack().unwrap();
        let leased = queue.take().unwrap().unwrap();
        let time = pause();
        leased.ack().unwrap();
        queue.take().unwrap().unwrap().ack().unwrap();
        drop(queue);
        assert!(!is_topic_deleted || store.delete_topic("emails").unwrap());
        rig.send();

        let queue = WorkQueue::open(&Arc::new(restore(&rig, time).0), "emails", "mailer").unwrap();
        let counts = queue.counts().unwrap();
        assert_eq!(counts.ready + counts.leased + counts.scheduled, 2, "{counts:?}");
    }
}

#[test]
fn a_topic_that_was_deleted_just_before_the_time_stays_deleted_and_a_doubt_is_named() {
    for (has_early_point, is_later_deletion) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::new();
        let store = rig.open("store");
        ["orders", "drafts", "later"].iter().for_each(|topic| _ = fill(&store, topic, 3));
        has_early_point.then(|| rig.send());
        store.delete_topic("drafts").unwrap();
        // The time of a deletion is known only to within a tick of the kernel's clock.
        std::thread::sleep(Duration::from_millis(30));
        let time = pause();
        fill(&store, "orders", 1);
        is_later_deletion.then(|| store.delete_topic("later").unwrap());
        rig.send();
        let (restored, warnings) = restore(&rig, time);
        assert_eq!(restored.topics().contains(&"drafts".to_owned()), is_later_deletion);
        assert_eq!(warnings.contains("the topic drafts was deleted"), is_later_deletion, "{warnings}");
        assert!(restored.topics().contains(&"later".to_owned()) && !warnings.contains("later"), "{warnings}");
    }
}

#[test]
fn no_queue_of_a_topics_earlier_life_comes_back() {
    for has_early_point in [false, true] {
        let rig = Rig::new();
        let store = rig.open("store");
        fill(&store, "drafts", 4);
        has_early_point.then(|| rig.send());
        store.delete_topic("drafts").unwrap();
        fill(&store, "drafts", 1);
        let (expected, time) = (contents(&store), pause());
        fill(&store, "drafts", 1);
        store.delete_topic("drafts").unwrap();
        rig.send();
        assert_eq!(contents(&restore(&rig, time).0), expected);
    }
}

#[test]
fn a_topic_that_was_deleted_after_the_time_comes_back_if_the_log_then_grew_without_a_message() {
    for has_early_point in [false, true] {
        let rig = Rig::new();
        let store = rig.open("store");
        ["orders", "drafts"].iter().for_each(|topic| _ = fill(&store, topic, 3));
        has_early_point.then(|| rig.send());
        let time = pause();
        store.delete_topic("drafts").unwrap();
        store.transaction().advance_to(&store.group("billing").unwrap(), "orders", 0, 1).commit().unwrap();
        fill(&store, "orders", 1);
        rig.send();
        let (restored, warnings) = restore(&rig, time);
        assert_eq!(restored.read_topic("drafts").count(), 3);
        assert!(warnings.contains("the topic drafts was deleted"), "{warnings}");
    }
}

#[test]
fn a_position_in_a_deleted_topic_skips_nothing_in_a_later_one_whose_deletion_hides_the_first() {
    let rig = Rig::new();
    let store = rig.open("store");
    let order = || _ = store.append(Message::new("orders", "")).unwrap();
    (0..2).for_each(|_| order());
    let invoice = store.transaction().append(Message::new("invoices", ""));
    invoice.advance_to(&store.group("billing").unwrap(), "orders", 0, 2).commit().unwrap();
    store.delete_topic("orders").unwrap();
    (0..3).for_each(|_| order());
    let time = pause();
    order();
    store.delete_topic("orders").unwrap();
    rig.send();

    let (restored, _) = restore(&rig, time);
    assert_eq!(restored.group("billing").unwrap().read_topic("orders").count(), 3);
}
