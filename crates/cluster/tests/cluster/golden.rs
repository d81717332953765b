//! The nodes that earlier releases wrote, kept in `fixtures/cluster`, still start, hold everything and go on.

#[allow(dead_code, reason = "only a part of it is needed to append one entry")]
#[path = "../../src/state/journal.rs"]
mod journal;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use mqsilo::{CLUSTER_TOPIC, ErrorKind, Message, Options, ResetTo, Retention, Store};
use mqsilo_cluster::{Admin, Config, Settings};

use self::journal::Journal;
use crate::rig::{Rig, bodies, eventually};

const NEWEST: &str = "format-2";
const NODES: [u32; 3] = [1, 2, 3];
const SEGMENT_BYTES: u64 = 8192;
const RAFT: &str = "mqsilo/cluster/raft";
const RAFT_SEGMENT: &str = "log/00000000000000000000";
/// The fixtures leave out the zeros at the segment's end.
const RAFT_SEGMENT_BYTES: u64 = 40 << 20;

fn releases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/cluster")
}

fn tiny(config: Config) -> Config {
    config.options(Options::new().segment_bytes(SEGMENT_BYTES).queue_file_entries(32).index_slots(8).index_entries(64))
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    let is_kept = |entry: &fs::DirEntry| entry.file_name() != "staging" && entry.file_name() != "reserve";
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap).filter(is_kept) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() { copy(&entry.path(), &target) } else { _ = fs::copy(entry.path(), target).unwrap() }
    }
}

/// Appends an order and bills it in a transaction that moves the group `billing`.
fn order_and_bill(store: &Store, number: u32) {
    let (body, key) = (format!("order {number}"), format!("order-{number}"));
    let order = Message::new("orders", &body).key(&key).tag("paid").property("currency", "EUR");
    let offset = store.append(order).unwrap().physical_offset();
    let billing = store.group("billing").unwrap();
    let mut reader = billing.read_topic("orders");
    assert_eq!(reader.next().unwrap().unwrap().physical_offset(), offset);
    let (invoice, id) = (format!("invoice {number}"), format!("invoice-{number}"));
    let billed = store.transaction().if_newest("orders", &key, offset).if_next_offset("invoices", 0, u64::from(number));
    billed.append(Message::new("invoices", &invoice).dedup_id(&id)).advance(&billing, &reader).commit().unwrap();
}

#[test]
#[ignore = "it adds this release's cluster to the fixtures"]
fn this_release_writes_its_cluster() {
    let target = releases().join(NEWEST);
    assert!(!target.exists(), "a release's nodes are never rewritten");
    let mut rig = Rig::tuned(3, tiny);
    let keep_store = |rig: &Rig, node: u32| {
        rig.store(node).sync().unwrap();
        copy(&rig.data(node), &target.join(format!("node-{node}/data")));
    };
    let store = rig.store(1);
    while store.log_range().end.get() < SEGMENT_BYTES {
        store.append(Message::new("expired", &[b'x'; 1500])).unwrap();
    }
    (0..2).for_each(|number| order_and_bill(&store, number));
    store.append(Message::new("deleted", "before").key("note")).unwrap();
    store.group("removed").unwrap().commit_offset("orders", 0, 1.into()).unwrap();
    rig.store(3).checkpoint().unwrap();
    keep_store(&rig, 3);

    // Node 3 has yet to apply these: every kind of change.
    assert_eq!(store.prune(&Retention::new().keep_bytes(0)).unwrap().log_start.get(), SEGMENT_BYTES);
    order_and_bill(&rig.store(2), 2);
    store.group("removed").unwrap().remove().unwrap();
    store.group("idle").unwrap().subscribe("invoices").unwrap();
    store.delete_topic("deleted").unwrap();
    rig.store(2).checkpoint().unwrap();
    store.append_batch(&["first", "second"].map(|body| Message::new("batch", body).queue(1))).unwrap();
    keep_store(&rig, 2);

    // Node 2 has yet to apply these too. The refused transaction and the repeat are in the Raft log, but store nothing.
    order_and_bill(&rig.store(3), 3);
    let refused = store.transaction().if_newest("orders", "order-0", None).append(Message::new("orders", "refused"));
    assert_eq!(refused.commit().unwrap_err().kind(), ErrorKind::Conflict);
    assert!(store.append(Message::new("invoices", "repeat").dedup_id("invoice-3")).unwrap().is_duplicate());
    let audit = store.group("audit").unwrap();
    audit.commit_offset("orders", 0, 3.into()).unwrap();
    audit.reset("orders", None, ResetTo::Offset(1.into())).unwrap();
    let leader = rig.leader();
    rig.nodes[&leader].lead().unwrap().append(Message::new("batch", "from the leader").queue(1)).unwrap();
    rig.assert_same_logs();

    // The leader stops last, so that no other node begins a term and all Raft logs end with the same entry.
    NODES.into_iter().filter(|&node| node != leader).chain([leader]).for_each(|node| rig.stop(node));
    copy(&rig.data(1), &target.join("node-1/data"));
    for node in NODES {
        let (from, to) = (rig.path().join(format!("node-{node}")), target.join(format!("node-{node}")));
        for name in ["node.json", "founded"].into_iter().filter(|name| from.join(name).exists()) {
            fs::copy(from.join(name), to.join(name)).unwrap();
        }
        let raft = to.join("data").join(RAFT);
        copy(&rig.data(node).join(RAFT), &raft);
        let mut segment = fs::read(raft.join(RAFT_SEGMENT)).unwrap();
        segment.truncate(segment.iter().rposition(|&byte| byte != 0).unwrap() + 1);
        fs::write(raft.join(RAFT_SEGMENT), segment).unwrap();
    }
}

/// Copies a release's nodes, and gives them new certificates and free ports.
///
/// The members' addresses are a part of the stored data. So each Raft log gets one more entry, with the same members at
/// their new addresses, as if the last leader had sent it just before the nodes stopped.
fn revive(release: &Path) -> Rig {
    let mut rig = Rig::planned(3, |setup| setup);
    rig.tune = tiny;
    let read_json = |path: &Path| serde_json::from_slice::<serde_json::Value>(&fs::read(path).unwrap()).unwrap();
    let (mut journals, mut members) = (Vec::new(), BTreeMap::new());
    for node in NODES {
        let dir = rig.path().join(format!("node-{node}"));
        let planned = read_json(&dir.join("node.json"));
        copy(&release.join(format!("node-{node}")), &dir);
        let mut stored = read_json(&dir.join("node.json"));
        (stored["listen"], stored["nodes"]) = (planned["listen"].clone(), planned["nodes"].clone());
        fs::write(dir.join("node.json"), stored.to_string()).unwrap();

        let raft = rig.data(node).join(RAFT);
        fs::File::options().write(true).open(raft.join(RAFT_SEGMENT)).unwrap().set_len(RAFT_SEGMENT_BYTES).unwrap();
        let journal = Journal::open(&raft, commitlog::Options::new().segment_bytes(RAFT_SEGMENT_BYTES));
        let journal = journal.unwrap().unwrap();
        members.insert(journal.owner(), planned["listen"].as_str().unwrap().to_owned());
        journals.push(journal);
    }
    let index = journals[0].indexes().end;
    let reign: (u64, u64) = postcard::from_bytes(journals[0].entry(index - 1).unwrap().body()).unwrap();
    let (membership_variant, voters) = (2u8, vec![Vec::from_iter(members.keys())]);
    let entry = postcard::to_stdvec(&(reign, index, membership_variant, voters, &members)).unwrap();
    for mut journal in journals {
        assert_eq!(journal.indexes().end, index);
        journal.append(index, &entry).and_then(|()| journal.syncer().sync()).unwrap();
    }
    rig
}

#[track_caller]
fn assert_whole(store: &Store, orders: u32) {
    let numbered = |noun: &str| Vec::from_iter((0..orders).map(|number| format!("{noun} {number}")));
    assert_eq!(store.log_range().start.get(), SEGMENT_BYTES);
    assert_eq!(store.topics(), [CLUSTER_TOPIC, "batch", "expired", "invoices", "orders"]);
    assert_eq!((bodies(store, "orders"), bodies(store, "invoices")), (numbered("order"), numbered("invoice")));
    assert_eq!(bodies(store, "batch"), ["first", "second", "from the leader"]);
    assert_eq!(bodies(store, "expired"), ["x".repeat(1500)]);
    assert_eq!(store.find("deleted", "note").count(), 0);
    for number in 0..orders {
        let [order, invoice] = [("orders", "order"), ("invoices", "invoice")].map(|(topic, noun)| {
            let found = store.find(topic, &format!("{noun}-{number}")).map(Result::unwrap);
            <[_; 1]>::try_from(Vec::from_iter(found)).unwrap().into_iter().next().unwrap()
        });
        assert_eq!([order.queue_offset().get(), invoice.queue_offset().get()], [u64::from(number); 2]);
        assert_eq!((order.tag().as_deref(), order.property("currency").as_deref()), (Some("paid"), Some("EUR")));
    }
    let stats = store.stats().unwrap();
    let groups = stats.groups.iter().map(|it| (&*it.group, &*it.topic, it.position.get()));
    let expected = [("idle", "invoices", 0), ("audit", "orders", 1), ("billing", "orders", u64::from(orders))];
    assert_eq!(Vec::from_iter(groups), expected);
}

#[test]
fn the_nodes_of_every_release_apply_their_raft_logs_and_go_on() {
    let releases = fs::read_dir(releases()).unwrap().map(|entry| entry.unwrap().path());
    let releases = Vec::from_iter(releases.filter(|path| path.is_dir()));
    assert!(!releases.is_empty());
    for release in releases {
        let mut rig = revive(&release);
        let invoices = NODES.map(|node| bodies(&Store::open_read_only(rig.data(node)).unwrap(), "invoices").len());
        assert_eq!(invoices, [4, 3, 2]);

        rig.start_all(3);
        for node in NODES {
            assert_whole(&rig.store(node), 4);
            assert_eq!(rig.nodes[&node].status().lost, None);
        }
        // Node 1 has the bytes that the release wrote, and the others have just derived theirs from the same entries.
        rig.assert_same_logs();

        order_and_bill(&rig.store(3), 4);
        let settings = Settings::default().with_retention(&Retention::new().keep_bytes(1 << 30));
        let admin = Admin::open(rig.path().join("node-1")).unwrap();
        admin.configure(settings).unwrap();
        NODES.into_iter().for_each(|node| rig.stop(node));
        rig.start_all(3);
        NODES.into_iter().for_each(|node| assert_whole(&rig.store(node), 5));
        assert_eq!(admin.settings().unwrap(), settings);
        eventually("the nodes agree", || admin.health().unwrap().is_healthy().then_some(()));
        assert!(rig.nodes.values().all(|node| node.status().lost.is_none()));
        rig.assert_same_logs();
    }
}
