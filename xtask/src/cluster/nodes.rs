//! A cluster of `member` processes, which is created and reconfigured with the `mqsilo cluster` command.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt::Debug;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mqsilo_benches::member::{Call, Reply};
use rustix::process::Pid;

use super::machine::{self, Machine};
use crate::loopback;
use crate::workspace::{self, KillOnDrop};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Nodes {
    mqsilo: PathBuf,
    dir: PathBuf,
    flags: Vec<String>,
    members: Mutex<BTreeMap<u32, Member>>,
}

struct Member {
    listen: SocketAddr,
    service: SocketAddr,
    process: Option<KillOnDrop>,
}

impl Member {
    fn new() -> Result<Self> {
        Ok(Self { listen: loopback::reserve()?, service: loopback::reserve()?, process: None })
    }
}

impl Nodes {
    /// Creates and starts a cluster of `size` nodes. `reached_at` maps a node's listening address to the address that
    /// the other nodes connect to, which allows a proxy in between.
    pub fn create<Address: ToString>(
        mqsilo: &Path,
        dir: &Path,
        size: usize,
        member_flags: &[&str],
        init_flags: &[&OsStr],
        reached_at: impl Fn(SocketAddr) -> Result<Address>,
    ) -> Result<Self> {
        let members = (1..).take(size).map(|node| Ok((node, Member::new()?))).collect::<Result<BTreeMap<_, _>>>()?;
        let addresses =
            members.values().map(|it| Ok(reached_at(it.listen)?.to_string())).collect::<Result<Vec<_>>>()?;
        let flags = member_flags.iter().map(ToString::to_string).collect();
        let nodes = Self { mqsilo: mqsilo.to_owned(), dir: dir.to_owned(), flags, members: members.into() };
        nodes.administer("init", addresses.iter().map(OsStr::new).chain(init_flags.iter().copied()))?;
        nodes.numbers().into_iter().try_for_each(|node| nodes.start(node))?;
        nodes.wait_until_healthy().map(|()| nodes)
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.members().keys().copied().collect()
    }

    pub fn data(&self, node: u32) -> PathBuf {
        self.dir.join(format!("cluster/node-{node}/data"))
    }

    pub fn process(&self, node: u32) -> Option<Pid> {
        Some(Pid::from_child(&self.members().get(&node)?.process.as_ref()?.0))
    }

    pub fn listens_at(&self, node: u32) -> Option<SocketAddr> {
        Some(self.members().get(&node)?.listen)
    }

    /// Appends a line to the log file that all nodes share.
    pub fn note(&self, what: impl Debug) -> Result<()> {
        Ok(workspace::log_file(&self.dir.join("nodes.log"))?.write_all(format!("{what:?}\n").as_bytes())?)
    }

    pub fn start(&self, node: u32) -> Result<()> {
        let mut members = self.members();
        let member = members.get_mut(&node).context("no such node")?;
        let mut command = Command::new(self.mqsilo.with_file_name("member"));
        command.arg(self.dir.join(format!("cluster/node-{node}"))).args(&self.flags);
        command.args([member.listen, member.service].map(|address| address.to_string()));
        machine::host(&self.dir, node, &self.data(node), &mut command)?;
        member.process = Some(KillOnDrop::spawn(command.stderr(workspace::log_file(&self.dir.join("nodes.log"))?))?);
        Ok(())
    }

    pub fn set_machine(&self, node: u32, machine: Machine) -> Result<()> {
        machine.set(&self.dir, node)
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn kill(&self, node: u32) {
        let process = self.members().get_mut(&node).and_then(|member| member.process.take());
        drop(process);
    }

    pub fn add(&self, reached_at: impl Fn(SocketAddr) -> Result<String>) -> Result<()> {
        let member = Member::new()?;
        let added = self.administer("add", [reached_at(member.listen)?])?;
        let node = serde_json::from_str::<serde_json::Value>(&added)?["node"].as_u64().context("no number")? as u32;
        self.members().insert(node, member);
        self.start(node)
    }

    pub fn remove(&self, node: u32) -> Result<()> {
        self.administer("remove", [node.to_string()])?;
        self.members().remove(&node);
        Ok(())
    }

    pub fn connect(&self, node: u32) -> Option<Connection> {
        let service = self.members().get(&node)?.service;
        let stream = TcpStream::connect(service).ok()?;
        stream.set_read_timeout(Some(TIMEOUT)).ok()?;
        Some(Connection(BufReader::new(stream)))
    }

    pub fn call(&self, node: u32, call: Call) -> Reply {
        self.connect(node).and_then(|mut connection| connection.call(call)).unwrap_or(Reply::Unknown)
    }

    pub fn leader(&self) -> Result<u32> {
        let leads = |&node: &u32| matches!(self.call(node, Call::State), Reply::State { leads: true, .. });
        wait_for("a node leads", || Ok(self.numbers().into_iter().find(leads).map_or(Continue("none does"), Break)))
    }

    /// Waits until every node is running, is a voter and has no problem. Fails if a node's process has exited on its
    /// own.
    pub fn wait_until_healthy(&self) -> Result<()> {
        wait_for("all nodes vote", || {
            for (node, member) in self.members().iter_mut() {
                let ended = member.process.as_mut().context("it was not started again")?.0.try_wait()?;
                ended.map_or(Ok(()), |status| bail!("node {node} has ended with {status}"))?;
            }
            let states = self.states();
            let is_healthy = |state: &Reply| matches!(state, Reply::State { voters, .. } if *voters == states.len());
            Ok(if states.values().all(is_healthy) { Break(()) } else { Continue(states) })
        })
    }

    /// Waits until the logs of all nodes end at the same offset, and returns that offset.
    pub fn settle(&self) -> Result<u64> {
        self.wait_until_healthy()?;
        wait_for("the logs are equally long", || {
            let end_of = |state| if let Reply::State { log_end, .. } = state { log_end } else { None };
            let ends: BTreeSet<_> = self.states().into_values().map(end_of).collect();
            Ok(ends.first().copied().flatten().filter(|_| ends.len() == 1).map_or(Continue(ends), Break))
        })
    }

    fn states(&self) -> BTreeMap<u32, Reply> {
        self.numbers().into_iter().map(|node| (node, self.call(node, Call::State))).collect()
    }

    pub fn administer(&self, action: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
        let mut command = Command::new(&self.mqsilo);
        workspace::output_of(command.args(["cluster", action, "--json"]).arg(self.dir.join("cluster")).args(args))
    }

    fn members(&self) -> MutexGuard<'_, BTreeMap<u32, Member>> {
        self.members.lock().expect("no holder panics")
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Sends a request and waits for its reply. Returns `None` if the connection fails or times out.
    pub fn call(&mut self, call: Call) -> Option<Reply> {
        self.0.get_mut().write_all((serde_json::to_string(&call).ok()? + "\n").as_bytes()).ok()?;
        let mut line = String::new();
        self.0.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }
}

/// Polls `look` until it returns `Break`. After a timeout, fails with `what` and the last value in `Continue`.
pub fn wait_for<T, Found: Debug>(what: &str, mut look: impl FnMut() -> Result<ControlFlow<T, Found>>) -> Result<T> {
    let started = Instant::now();
    loop {
        match look()? {
            Break(outcome) => return Ok(outcome),
            Continue(found) => ensure!(started.elapsed() < TIMEOUT, "it never happens that {what}: {found:?}"),
        }
        thread::sleep(Duration::from_millis(20));
    }
}
