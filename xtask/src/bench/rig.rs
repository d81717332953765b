//! The setup that all benchmark groups share: the programs, a directory for stores, the scale and the number of rounds.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mqsilo_benches::{Figures, Request, Work};
use rustix::fs::{FlockOperation, flock, syncfs};

use super::contender::{Contender, Session};
use super::process;
use super::samples::Samples;
use crate::java::{self, Driver};
use crate::workspace;

/// The Cargo arguments that select `measure`, the program that benchmarks mqsilo.
pub const MEASURE: [&str; 4] = ["--package", "mqsilo-benches", "--bin", "measure"];
const JVM_OPTIONS: [&str; 3] = ["-Xms2g", "-Xmx2g", "-XX:+AlwaysPreTouch"];
/// JVM options for Chronicle Queue. They turn off its analytics, two checks meant for development, and a logging
/// notice.
const CHRONICLE_OPTIONS: [&str; 4] = [
    "-Dchronicle.analytics.disable=true",
    "-Ddisable.single.threaded.check=true",
    "-Djvm.resource.tracing=false",
    "-Dslf4j.internal.verbosity=ERROR",
];

/// The benchmark environment. It builds each program on first use, and deletes every store when it is dropped.
pub struct Rig {
    rounds: u32,
    scale: f64,
    stores: PathBuf,
    _lock: File,
    measure: OnceCell<PathBuf>,
    cli: OnceCell<PathBuf>,
    bare_loop: OnceCell<PathBuf>,
    ring: OnceCell<PathBuf>,
    limits: OnceCell<PathBuf>,
    peers: OnceCell<PathBuf>,
    rocketmq_4: OnceCell<Driver>,
    rocketmq_5: OnceCell<Driver>,
    chronicle: OnceCell<Driver>,
}

impl Rig {
    pub fn new(rounds: u32, scale: f64) -> Result<Self> {
        // Always use the same directory, so that this run deletes the gigabytes that an interrupted run has left.
        let home = workspace::target_dir().join("bench");
        fs::create_dir_all(home.join("stores"))?;
        let lock = File::create(home.join("lock"))?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).context("another `cargo xtask bench` is running")?;
        let rig = Self {
            rounds,
            scale,
            stores: home.join("stores"),
            _lock: lock,
            measure: OnceCell::new(),
            cli: OnceCell::new(),
            bare_loop: OnceCell::new(),
            ring: OnceCell::new(),
            limits: OnceCell::new(),
            peers: OnceCell::new(),
            rocketmq_4: OnceCell::new(),
            rocketmq_5: OnceCell::new(),
            chronicle: OnceCell::new(),
        };
        rig.clear()?;
        Ok(rig)
    }

    pub fn scaled(&self, full: u64) -> u64 {
        (full as f64 * self.scale).ceil() as u64
    }

    pub fn path(&self, name: impl ToString) -> PathBuf {
        self.stores.join(name.to_string())
    }

    /// Returns a request for the store called `name`, with the number of `messages` multiplied by the scale.
    pub fn request(&self, work: Work, name: impl ToString, messages: u64, body_bytes: usize) -> Request {
        Request { messages: self.scaled(messages), body_bytes, ..Request::new(work, &self.path(name)) }
    }

    /// Measures each case once in every round. Each round starts with a different case, so that a drift in the
    /// machine's speed affects all cases equally.
    pub fn interleave<C: Copy + PartialEq>(
        &self,
        cases: &[C],
        mut measure: impl FnMut(C) -> Result<Figures>,
    ) -> Result<Samples<C>> {
        let mut samples = Samples::default();
        for round in 0..self.rounds as usize {
            for &case in cases.iter().cycle().skip(round).take(cases.len()) {
                self.quiesce()?;
                samples.add(case, measure(case)?);
            }
        }
        Ok(samples)
    }

    /// Syncs the file system, so that write-back from one measurement does not slow down the next.
    pub fn quiesce(&self) -> Result<()> {
        Ok(syncfs(File::open(&self.stores)?)?)
    }

    /// Deletes every store.
    pub fn clear(&self) -> Result<()> {
        fs::remove_dir_all(&self.stores)?;
        Ok(fs::create_dir(&self.stores)?)
    }

    pub fn start(&self, contender: Contender) -> Result<Session> {
        let rocketmq = |driver: &OnceCell<Driver>, release| {
            let driver = once(driver, || Driver::build(&["bench-rocketmq", "bench"], release))?;
            driver.command(&self.path("java-home"), &JVM_OPTIONS, "RocketMq")
        };
        let command = match contender {
            Contender::Mqsilo => Command::new(self.measure()?),
            Contender::Rocketmq4 => rocketmq(&self.rocketmq_4, java::ROCKETMQ_4)?,
            Contender::Rocketmq5 => rocketmq(&self.rocketmq_5, java::ROCKETMQ_5)?,
            Contender::Chronicle | Contender::SyncedChronicle => {
                let driver = once(&self.chronicle, || Driver::build_for_chronicle(&["bench-chronicle", "bench"]))?;
                let syncs = format!("-Dbench.syncs={}", contender == Contender::SyncedChronicle);
                let options = [&JVM_OPTIONS[..], &CHRONICLE_OPTIONS, &[&syncs]].concat();
                driver.command(&self.path("java-home"), &options, "Chronicle")?
            }
            Contender::Peer(name) => {
                let mut command =
                    Command::new(once(&self.peers, || build_outside("peers", &["--features", "apalis"]))?);
                command.arg(name);
                command
            }
        };
        Session::start(contender, command)
    }

    /// Runs one request in a new process of `measure`, which opens mqsilo's store first and closes it afterwards.
    pub fn run_ours(&self, request: &Request) -> Result<Figures> {
        self.run(Command::new(self.measure()?), request)
    }

    /// Runs one request with `command`, which must start some build of `measure`, either directly or under a profiler.
    pub fn run(&self, mut command: Command, request: &Request) -> Result<Figures> {
        let input = self.path("request.json");
        fs::write(&input, serde_json::to_vec(request)?)?;
        let (mut figures, output) = process::watch(command.stdin(File::open(input)?))?;
        figures.append(&mut serde_json::from_slice(&output)?);
        Ok(figures)
    }

    pub fn run_bare_loop(&self, request: &Request) -> Result<Figures> {
        let program = once(&self.bare_loop, || build_outside("bare-loop", &["--no-default-features"]))?;
        let sizes = [request.messages.to_string(), request.body_bytes.to_string()];
        let (figures, _) = process::watch(Command::new(program).arg(&request.dir).args(sizes))?;
        ensure!(request.dir.join("commitlog").is_dir(), "{} wrote no log", program.display());
        Ok(figures)
    }

    /// Runs the yardstick for the steady state, which writes records of this size through a retention limit.
    pub fn run_ring(&self, record_bytes: usize, timed_bytes: u64) -> Result<Figures> {
        let program = once(&self.ring, || build_outside("ring", &["--no-default-features"]))?;
        let sizes = [record_bytes.to_string(), timed_bytes.to_string()];
        let (_, output) = process::watch(Command::new(program).arg(self.path("ring")).args(sizes))?;
        Ok(serde_json::from_slice(&output)?)
    }

    /// Runs one of the small programs that show a limit without mqsilo.
    pub fn run_limits(&self, experiment: &str, size: u64, operations: u64) -> Result<Figures> {
        let program = once(&self.limits, || build_outside("limits", &["--no-default-features"]))?;
        let arguments = [experiment.to_owned(), size.to_string(), operations.to_string()];
        let (_, output) = process::watch(Command::new(program).arg(self.path("limits")).args(arguments))?;
        Ok(serde_json::from_slice(&output)?)
    }

    /// Returns the command `mqsilo <subcommand> <store>`.
    pub fn cli(&self, subcommand: &str, store: &Path) -> Result<Command> {
        let mut command = Command::new(self.mqsilo()?);
        command.arg(subcommand).arg(store);
        Ok(command)
    }

    pub fn mqsilo(&self) -> Result<&Path> {
        Ok(once(&self.cli, workspace::build_cli)?)
    }

    pub fn measure(&self) -> Result<&Path> {
        let build = || {
            workspace::run(release_build().args(MEASURE))?;
            Ok(workspace::target_dir().join("release/measure"))
        };
        Ok(once(&self.measure, build)?)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.stores) {
            eprintln!("warning: cannot remove {}: {error}", self.stores.display());
        }
    }
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

pub fn release_build() -> Command {
    let mut cargo = workspace::cargo();
    cargo.args(["build", "--release", "--quiet", "--locked"]);
    cargo
}

/// Builds a program of the `benches/peers` package, which is outside the workspace, and returns its path.
fn build_outside(program: &str, options: &[&str]) -> Result<PathBuf> {
    let target = workspace::target_dir().join("peers");
    let mut cargo = release_build();
    cargo.args(["--manifest-path", "benches/peers/Cargo.toml", "--bin", program]).args(options);
    workspace::run(cargo.arg("--target-dir").arg(&target))?;
    Ok(target.join("release").join(program))
}
