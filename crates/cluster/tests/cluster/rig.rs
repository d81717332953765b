//! A cluster with small files.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use mqsilo::{Message, Options, Store};
use mqsilo_cluster::{Admin, Config, Node, Role, Setup};
use tempfile::TempDir;

pub const SEGMENT_BYTES: u64 = 64 << 10;
/// Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn small() -> Options {
    Options::new().segment_bytes(SEGMENT_BYTES).queue_file_entries(500).index_slots(64).index_entries(1024)
}

/// Its port is below those that the system gives out, so it stays free while its node is down.
pub fn free_address() -> String {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || 20_000 + (std::process::id() * 200 + TRIED.fetch_add(1, Ordering::Relaxed)) % 12_000;
    std::iter::repeat_with(|| format!("127.0.0.1:{}", next())).find(|it| TcpListener::bind(it).is_ok()).unwrap()
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "it never happens that {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

pub fn bodies(store: &Store, topic: &str) -> Vec<String> {
    store.read_topic(topic).map(|it| String::from_utf8(it.unwrap().body().to_vec()).unwrap()).collect()
}

pub fn copy(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

pub struct Rig {
    pub nodes: BTreeMap<u32, Node>,
    pub tune: fn(Config) -> Config,
    dir: TempDir,
}

impl Rig {
    pub fn new(count: u32) -> Self {
        Self::tuned(count, |config| config)
    }

    pub fn tuned(count: u32, tune: fn(Config) -> Config) -> Self {
        let mut rig = Self::planned(count, |setup| setup);
        rig.tune = tune;
        rig.start_all(count);
        rig
    }

    /// No node runs yet.
    pub fn planned(count: u32, plan: impl FnOnce(Setup) -> Setup) -> Self {
        let dir = tempfile::tempdir().unwrap();
        plan(Setup::new((0..count).map(|_| free_address()))).write(dir.path()).unwrap();
        Self { nodes: BTreeMap::new(), tune: |config| config, dir }
    }

    pub fn start_all(&mut self, count: u32) {
        (1..=count).for_each(|node| self.start(node));
        self.settle();
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn admin(&self) -> Admin {
        Admin::open(self.path()).unwrap()
    }

    pub fn config(&self, node: u32) -> Config {
        let config = Config::read(self.path().join(format!("node-{node}"))).unwrap();
        (self.tune)(config.options(small()).timeout(PATIENCE))
    }

    pub fn data(&self, node: u32) -> PathBuf {
        self.config(node).store_dir()
    }

    pub fn start(&mut self, node: u32) {
        self.nodes.insert(node, Node::start(self.config(node)).unwrap());
    }

    pub fn start_with(&mut self, node: u32, options: Options) {
        self.nodes.insert(node, Node::start(self.config(node).options(options)).unwrap());
    }

    /// Waits until a health check reports no problem.
    pub fn await_health(&self) {
        eventually("the cluster is healthy", || self.admin().health().unwrap().is_healthy().then_some(()));
    }

    /// Waits until a health check reports a problem that contains `text`.
    pub fn await_problem(&self, text: &str) {
        let problems = || self.admin().timeout(Duration::from_secs(1)).health().unwrap().problems();
        eventually(text, || problems().iter().any(|problem| problem.contains(text)).then_some(()));
    }

    pub fn stop(&mut self, node: u32) {
        self.nodes.remove(&node).unwrap().shutdown().unwrap();
    }

    /// It has all that has been acknowledged.
    pub fn store(&self, node: u32) -> Arc<Store> {
        eventually("a barrier passes", || self.nodes[&node].barrier().ok());
        self.nodes[&node].store().unwrap()
    }

    pub fn append(&self, node: u32, numbers: std::ops::Range<u32>) {
        let bodies: Vec<_> = numbers.map(|number| format!("{number:0200}")).collect();
        let messages: Vec<_> = bodies.iter().map(|body| Message::new("t", body).key(&body[195..])).collect();
        let store = self.store(node);
        messages.chunks(20).for_each(|batch| drop(store.append_batch(batch).unwrap()));
    }

    pub fn leader(&self) -> u32 {
        eventually("a node leads", || self.nodes.values().map(Node::status).find(|it| it.role == Role::Leader)).node
    }

    pub fn follower(&self) -> u32 {
        let leader = self.leader();
        *self.nodes.keys().find(|&&node| node != leader).unwrap()
    }

    /// Waits until every running node votes, and all have come equally far.
    pub fn settle(&self) {
        eventually("all nodes agree", || {
            let all: Vec<_> = self.nodes.values().map(Node::status).collect();
            let agrees = |it: &mqsilo_cluster::Status| {
                it.role != Role::Waiting && it.leader.is_some() && it.applied_index == all[0].applied_index
            };
            all.iter().all(agrees).then_some(())
        });
    }

    /// Checks that the running nodes' stores are sound, and that their logs have the same bytes.
    #[track_caller]
    pub fn assert_same_logs(&self) {
        let logs = eventually("the logs are at rest", || {
            self.settle();
            let ends = || self.nodes.values().map(|node| node.status().log_end).collect::<Vec<_>>();
            let before = ends();
            let logs: Vec<_> = self.nodes.keys().map(|&node| self.log_of(node)).collect();
            (ends() == before && before.iter().all(|end| *end == before[0])).then_some(logs)
        });
        assert!(!logs[0].is_empty() && logs.iter().all(|log| *log == logs[0]), "the logs differ");
        for node in self.nodes.values() {
            assert_eq!(node.store().unwrap().verify(|_| {}).unwrap().faults, []);
        }
    }

    fn log_of(&self, node: u32) -> Vec<Option<Vec<u8>>> {
        let stats = self.nodes[&node].store().unwrap().stats().unwrap();
        let starts = (stats.log_start.get()..stats.log_end.get()).step_by(stats.segment_bytes as usize);
        starts.map(|start| fs::read(self.data(node).join(format!("commitlog/{start:020}"))).ok()).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if thread::panicking() {
            self.nodes.values().for_each(|node| eprintln!("{:?}, failure: {:?}", node.status(), node.failure()));
        }
    }
}
