//! `cargo xtask cluster`: runs real node processes on loopback under load and faults, and checks all their replies.

mod clients;
mod damage;
mod faults;
mod history;
mod machine;
pub mod nodes;
pub mod proxy;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use mqsilo::Store;
use mqsilo_benches::member::{Call, JOB_EVERY, RESULTS, Reply, VALUES};

use self::faults::{Fault, Nemesis};
use self::history::History;
use self::nodes::{Nodes, wait_for};
use self::proxy::Network;
use crate::workspace::{self, KillOnDrop};

const CLIENTS: u64 = 8;
const TRIES: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// How many faults to inject, half in clusters of three nodes and half in clusters of five
    #[arg(long, default_value_t = 520)]
    faults: usize,
    /// The seed for the first cluster's faults and calls
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let mqsilo = workspace::build_cli()?;
    let (mut done, mut answers) = (BTreeMap::<Fault, usize>::new(), BTreeMap::new());
    let per_cluster = args.faults.div_ceil(2).clamp(1, 2 * Fault::ALL.len());
    for seed in (args.seed..).take(args.faults.div_ceil(per_cluster)) {
        let size = if seed % 2 == 1 { 3 } else { 5 };
        // Each cluster continues where the last left off, so that a short run has every kind of fault too.
        let earlier = (seed - args.seed) as usize * per_cluster;
        let mut faults = Vec::from_iter(Fault::ALL.into_iter().cycle().skip(earlier).take(per_cluster));
        Rng::with_seed(seed).shuffle(&mut faults);
        in_scratch(seed, |dir| {
            let history = run_cluster(&mqsilo, dir, size, &["--small", "--jobs"], &faults, seed)?;
            history.check_values().and_then(|()| history.check_linearizable())?;
            history.count(&mut answers);
            Ok(())
        })?;
        faults.iter().for_each(|&fault| *done.entry(fault).or_default() += 1);
        println!("seed {seed}: {size} nodes have come through {per_cluster} faults");
    }
    println!("{} faults: {done:?}\nanswers: {answers:?}", done.values().sum::<usize>());

    check_early_acknowledgements_fail(&mqsilo, args.seed)
}

/// Tests the checks themselves: both must fail for nodes that acknowledge appends too early. Whether such an
/// acknowledgement turns out to be wrong depends on timing, so this tries several seeds.
fn check_early_acknowledgements_fail(mqsilo: &Path, seed: u64) -> Result<()> {
    for seed in (seed..).take(TRIES) {
        let findings = in_scratch(seed, |dir| {
            let history = run_cluster(mqsilo, dir, 3, &["--small", "--ack-early"], &[Fault::CutOffLeader], seed)?;
            Ok((history.check_values(), history.unlinearizable_queue()?))
        })?;
        if let (Err(cause), Some(queue)) = findings {
            println!("with early acknowledgements {cause}, and the history of queue {queue} is not linearizable");
            return Ok(());
        }
    }
    bail!("early acknowledgements have passed a check {TRIES} times")
}

fn in_scratch<T>(seed: u64, trial: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let dir = workspace::scratch()?;
    trial(dir.path()).with_context(|| format!("seed {seed}; stores and logs are in {}", dir.keep().display()))
}

/// Creates a cluster, injects `faults` under load, and checks that all nodes end with equal stores. Returns the history
/// of the clients' calls.
fn run_cluster(mqsilo: &Path, dir: &Path, size: usize, flags: &[&str], faults: &[Fault], seed: u64) -> Result<History> {
    let network = Network::with_round_trip(Duration::ZERO);
    machine::build_library(dir)?;
    let nodes = Nodes::create(mqsilo, dir, size, flags, &[], |listen| network.proxy_for(listen))?;
    wait_for("the filler is stored", || Ok(done_if(nodes.call(1, Call::Fill) == Reply::Done)))?;
    let (is_over, mut backup) = (AtomicBool::new(false), FollowingBackup { mqsilo, nodes: &nodes, running: None });
    let events = thread::scope(|scope| {
        let (nodes, is_over) = (&nodes, &is_over);
        let client = |number| scope.spawn(move || clients::run(nodes, number, seed, is_over));
        let clients: Vec<_> = (0..CLIENTS).map(client).collect();
        let mut nemesis = Nemesis { nodes, network: &network, rng: Rng::with_seed(seed) };
        let outcome = faults.iter().try_for_each(|&fault| {
            backup.resume()?;
            nemesis.cause(fault).with_context(|| format!("{fault:?}"))
        });
        is_over.store(true, Ordering::Relaxed);
        let events = clients.into_iter().flat_map(|client| client.join().expect("a client does not panic")).collect();
        outcome.map(|()| events)
    })?;

    // Write through each node. Proposals are applied in order, so this also resolves the node's earlier ones.
    for node in nodes.numbers() {
        wait_for("every node writes", || Ok(done_if(nodes.call(node, Call::Chore(80)) == Reply::Done)))?;
    }
    if flags.contains(&"--jobs") {
        wait_for_results(&nodes)?;
    }
    let end = nodes.settle()?;
    nodes.numbers().into_iter().for_each(|node| nodes.kill(node));
    backup.check()?;
    // Damage is found by verification, and no fault above makes a node apply an entry unlike the others.
    let said = fs::read_to_string(nodes.scratch("nodes.log"))?;
    ensure!(!said.contains("checksum differed") && !said.contains("has replaced"), "a node has diverged");
    let stores = nodes.numbers().into_iter().map(|node| Store::open_read_only(nodes.data(node)));
    let stores = stores.collect::<Result<Vec<_>, _>>()?;
    for store in &stores {
        let (faults, name) = (store.verify(|_| {})?.faults, store.path().display());
        ensure!(faults.is_empty(), "{name} has faults: {faults:?}");
        ensure!(log_before(store, end)? == log_before(&stores[0], end)?, "{name} has another log than the first node");
        ensure!(groups_of(store)? == groups_of(&stores[0])?, "{name} has other groups than the first node");
    }
    History::new(events, &stores[0])
}

fn values_in(store: &Store, topic: &str) -> Result<Vec<u64>> {
    let values = store.read_topic(topic).map(|message| Ok(str::from_utf8(message?.body())?.parse()?));
    let mut values = values.collect::<Result<Vec<u64>>>()?;
    values.sort_unstable();
    Ok(values)
}

/// Waits until the outboxes and the work queue have stored exactly one result for each value that is to get one.
fn wait_for_results(nodes: &Nodes) -> Result<()> {
    wait_for("each job has one result", || {
        thread::sleep(Duration::from_millis(200));
        let store = Store::open_read_only(nodes.data(nodes.numbers()[0]))?;
        let (mut jobs, results) = (values_in(&store, VALUES)?, values_in(&store, RESULTS)?);
        jobs.retain(|value| value.is_multiple_of(JOB_EVERY));
        ensure!(results.windows(2).all(|pair| pair[0] != pair[1]), "a job has two results");
        let counts = format!("{} results for {} jobs", results.len(), jobs.len());
        Ok(if results == jobs { ControlFlow::Break(()) } else { ControlFlow::Continue(counts) })
    })
}

/// A backup that follows the store of the first node.
struct FollowingBackup<'a> {
    mqsilo: &'a Path,
    nodes: &'a Nodes,
    running: Option<(u32, KillOnDrop)>,
}

impl FollowingBackup<'_> {
    /// Starts the backup, unless it is running. It ends when a fault takes its store away.
    fn resume(&mut self) -> Result<()> {
        let first = self.nodes.numbers()[0];
        if !self.running.as_mut().is_some_and(|(node, it)| *node == first && matches!(it.0.try_wait(), Ok(None))) {
            self.running = None;
            let log = workspace::log_file(&self.nodes.scratch("backup.log"))?;
            let process = KillOnDrop::spawn(self.backup().arg("--follow").stdout(Stdio::null()).stderr(log))?;
            self.running = Some((first, process));
        }
        Ok(())
    }

    fn backup(&self) -> Command {
        let mut command = Command::new(self.mqsilo);
        command.arg("backup").args([self.nodes.data(self.nodes.numbers()[0]), self.nodes.scratch("backups")]);
        command
    }

    /// Continues the backup once more, and checks that it restores every value.
    fn check(mut self) -> Result<()> {
        self.running = None;
        workspace::output_of(&mut self.backup())?;
        let [backups, restored] = ["backups", "restored"].map(|name| self.nodes.scratch(name));
        workspace::output_of(Command::new(self.mqsilo).arg("restore").args([&backups, &restored]))?;
        let values = |dir| values_in(&Store::open_read_only(dir)?, VALUES);
        ensure!(values(restored)? == values(self.nodes.data(self.nodes.numbers()[0]))?, "the backup has other values");
        Ok(())
    }
}

fn done_if(is_done: bool) -> ControlFlow<(), &'static str> {
    if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue("the call fails") }
}

fn log_before(store: &Store, end: u64) -> Result<(u64, Vec<u8>)> {
    let (start, mut bytes) = (store.log_range().start.get(), Vec::new());
    while start + (bytes.len() as u64) < end {
        bytes.extend(fs::read(store.path().join(format!("commitlog/{:020}", start + bytes.len() as u64)))?);
    }
    bytes.truncate((end - start) as usize);
    Ok((start, bytes))
}

fn groups_of(store: &Store) -> Result<String> {
    Ok(serde_json::to_string(&store.stats()?.groups)?)
}
