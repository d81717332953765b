//! Joining and leaving.

use mqsilo::{ErrorKind, Message, Store};
use mqsilo_cluster::{Node, detach};

use crate::rig::{Rig, bodies, eventually, free_address, small};

#[test]
fn an_existing_store_founds_a_cluster_and_can_leave_it_again() {
    let dir = tempfile::tempdir().unwrap();
    let store = small().open(dir.path()).unwrap();
    store.append(Message::new("t", "before").key("k")).unwrap();
    store.group("g").unwrap().subscribe("t").unwrap();
    let mut rig = Rig::planned(3, |setup| setup.first_store(dir.path()));
    assert_eq!(Node::start(rig.config(1)).unwrap_err().kind(), ErrorKind::Locked);
    store.close().unwrap();

    rig.start_all(3);
    rig.store(2).append(Message::new("t", "within")).unwrap();
    assert_eq!(rig.store(3).find("t", "k").count(), 1);
    assert_eq!(rig.store(3).group("g").unwrap().lag("t").unwrap(), 2);
    rig.assert_same_logs();
    assert_eq!(bodies(&Store::open_read_only(rig.data(3)).unwrap(), "t"), ["before", "within"]);
    assert_eq!(detach(dir.path()).unwrap_err().kind(), ErrorKind::Locked);

    rig.stop(1);
    let refusal = Store::open(dir.path()).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Locked && refusal.to_string().contains("cluster detach"));
    assert_eq!([detach(dir.path()).unwrap(), detach(dir.path()).unwrap()], [true, false]);
    let store = Store::open(dir.path()).unwrap();
    store.append(Message::new("t", "after")).unwrap();
    assert_eq!(bodies(&store, "t"), ["before", "within", "after"]);
}

#[test]
fn another_nodes_store_is_never_replaced_unasked() {
    let rig = Rig::planned(2, |setup| setup);
    small().open(rig.data(2)).unwrap().append(Message::new("t", "precious")).unwrap();
    assert!(Node::start(rig.config(2)).unwrap_err().to_string().contains("only node 1"));
    assert_eq!(bodies(&Store::open(rig.data(2)).unwrap(), "t"), ["precious"]);
}

#[test]
fn every_node_is_replaced_while_the_cluster_runs() {
    let mut rig = Rig::new(3);
    for old in 1..=3 {
        rig.append(old, 0..100);
        assert!(rig.admin().add(&free_address()).unwrap().ends_with(format!("node-{}", old + 3)));
        rig.start(old + 3);
        rig.settle();
        rig.admin().remove(old).unwrap();
        rig.stop(old);
    }
    assert_eq!(bodies(&rig.store(6), "t").len(), 300);
    rig.assert_same_logs();
    let members = eventually("all members answer", || {
        Some(rig.admin().status().unwrap()).filter(|members| members.iter().all(|it| it.status.is_ok()))
    });
    assert_eq!(Vec::from_iter(members.iter().map(|it| it.node)), [4, 5, 6]);
    assert_eq!(rig.admin().remove(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(rig.admin().add(&members[0].address).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(!rig.path().join("node-7").exists());
}

#[test]
fn one_node_grows_to_two_and_the_last_cannot_be_removed() {
    let mut rig = Rig::new(1);
    rig.append(1, 0..5);
    assert_eq!(rig.admin().remove(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    // The operator's copy of node 1 is not the one that runs.
    let note = rig.path().join("node-1/founded");
    std::fs::remove_file(&note).unwrap();
    rig.admin().add(&free_address()).unwrap();
    assert!(note.exists());
    rig.append(1, 5..10);
    rig.start(2);
    eventually("it votes", || rig.nodes[&1].status().members.iter().all(|it| it.is_voter).then_some(()));
    assert_eq!(bodies(&rig.store(2), "t").len(), 10);
    rig.assert_same_logs();
}

#[test]
fn a_node_is_added_even_if_the_founding_cannot_be_noted() {
    let rig = Rig::new(1);
    let note = rig.path().join("node-1/founded");
    std::fs::remove_file(&note).and_then(|()| std::fs::create_dir(&note)).unwrap();
    assert!(rig.admin().add(&free_address()).unwrap().join("node.json").is_file());
}

#[test]
fn a_first_store_that_is_not_there_founds_no_empty_cluster() {
    let dir = tempfile::tempdir().unwrap();
    let mut rig = Rig::planned(1, |setup| setup.first_store(dir.path().join("unmounted")));
    assert_eq!(Node::start(rig.config(1)).unwrap_err().kind(), ErrorKind::NotFound);
    small().open(rig.data(1)).unwrap().append(Message::new("t", "before")).unwrap();
    rig.start_all(1);
    assert_eq!(bodies(&rig.store(1), "t"), ["before"]);
}

#[test]
fn a_store_with_its_log_elsewhere_is_refused_and_stays_an_ordinary_one() {
    let rig = Rig::planned(1, |setup| setup);
    small().open(rig.data(1)).unwrap().append(Message::new("t", "precious")).unwrap();
    let (log, elsewhere) = (rig.data(1).join("commitlog"), rig.path().join("elsewhere"));
    std::fs::rename(&log, &elsewhere).and_then(|()| std::os::unix::fs::symlink(elsewhere, log)).unwrap();
    assert!(Node::start(rig.config(1)).unwrap_err().to_string().contains("commitlog: this is a link or a mount"));
    assert_eq!(bodies(&Store::open(rig.data(1)).unwrap(), "t"), ["precious"]);
}

#[test]
fn all_nodes_move_to_new_addresses_by_their_own_settings() {
    let mut rig = Rig::new(3);
    rig.append(1, 0..5);
    (1..=3).for_each(|node| rig.stop(node));
    // Only node 1 is told of all the new addresses. The others know just their own.
    let moved = [(); 3].map(|()| free_address());
    for node in 1..=3 {
        let path = rig.path().join(format!("node-{node}/node.json"));
        let mut file: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        file["listen"] = moved[node - 1].clone().into();
        for other in (1..=3).filter(|&other| node == 1 || other == node) {
            file["nodes"][other.to_string()] = moved[other - 1].clone().into();
        }
        std::fs::write(path, file.to_string()).unwrap();
    }
    rig.start_all(3);
    rig.append(3, 5..10);
    let recorded = || rig.nodes[&2].status().members.into_iter().map(|member| member.address);
    eventually("the addresses are recorded", || recorded().eq(moved.clone()).then_some(()));
    eventually("it is healthy", || rig.nodes[&2].health().unwrap().is_healthy().then_some(()));
}

#[test]
fn the_lead_is_handed_over_and_a_removal_that_costs_the_majority_is_plainly_refused() {
    let mut rig = Rig::new(3);
    let successor = rig.follower();
    eventually("it leads", || rig.admin().hand_over(successor).ok().filter(|()| rig.leader() == successor));
    assert_eq!(rig.admin().hand_over(9).unwrap_err().kind(), ErrorKind::InvalidInput);

    rig.await_health();
    let down = rig.follower();
    rig.stop(down);
    rig.await_problem(&format!("node {down} at"));
    // The leader takes a node for silent after less than an election timeout.
    std::thread::sleep(std::time::Duration::from_millis(600));
    let remove = || rig.admin().timeout(std::time::Duration::from_secs(1)).remove(rig.follower()).unwrap_err();
    let refusal =
        eventually("it answers in time", || Some(remove()).filter(|it| it.kind() != ErrorKind::OutcomeUnknown));
    assert!(refusal.kind() == ErrorKind::Unavailable && refusal.to_string().contains("nothing has changed"));
}

#[test]
fn a_removed_nodes_certificate_stops_working() {
    let mut rig = Rig::new(3);
    let answers = |rig: &Rig| mqsilo_cluster::Admin::open(rig.path().join("node-3")).unwrap().status().unwrap();
    eventually("all answer", || answers(&rig).iter().all(|answer| answer.status.is_ok()).then_some(()));
    rig.admin().remove(3).unwrap();
    rig.stop(3);
    rig.append(1, 0..1);
    (1..=2).for_each(|node| _ = rig.store(node));
    (1..=2).for_each(|node| rig.stop(node));
    rig.start_all(2);
    eventually("both answer in time", || {
        let refusals = answers(&rig).into_iter().take(2).map(|answer| answer.status.unwrap_err().to_string());
        (refusals.filter(|refusal| refusal.contains("removed")).count() == 2).then_some(())
    });
}

#[test]
fn the_node_that_brought_the_store_rejoins_with_nothing_but_its_settings() {
    let dir = tempfile::tempdir().unwrap();
    small().open(dir.path().join("first")).unwrap().append(Message::new("t", "before")).unwrap();
    let mut rig = Rig::planned(3, |setup| setup.first_store(dir.path().join("first")));
    rig.start_all(3);
    rig.stop(1);
    std::fs::remove_dir_all(rig.data(1))
        .and_then(|()| std::fs::remove_file(rig.path().join("node-1/founded")))
        .unwrap();
    rig.start(1);
    assert_eq!(bodies(&rig.store(1), "t"), ["before"]);
}

#[test]
fn a_leader_without_a_majority_does_not_call_itself_the_leader() {
    let mut rig = Rig::new(2);
    let leader = rig.leader();
    rig.stop(3 - leader);
    eventually("it gives up", || rig.nodes[&leader].status().leader.is_none().then_some(()));
    assert_ne!(rig.nodes[&leader].status().role, mqsilo_cluster::Role::Leader);
    rig.await_problem("not in touch with a leader");
}

#[test]
fn a_detached_store_that_has_dropped_its_former_clusters_records_founds_another() {
    let mut former = Rig::new(2);
    former.stop(2);
    detach(former.data(2)).unwrap();
    let store = Store::open(former.data(2)).unwrap();
    (0..3).for_each(|_| _ = store.append(Message::new("t", &[b'x'; 40_000])).unwrap());
    store.prune(&mqsilo::Retention::new().keep_bytes(0)).unwrap();
    store.close().unwrap();
    let mut rig = Rig::planned(2, |setup| setup.first_store(former.data(2)));
    rig.start_all(2);
    assert_eq!(bodies(&rig.store(2), "t").len(), 1);
}
