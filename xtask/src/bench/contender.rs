//! The stores that are benchmarked, and the process that serves requests for one of them.

use std::fmt;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use mqsilo_benches::{Figures, Request};

use crate::java::{ROCKETMQ_4, ROCKETMQ_5};
use crate::workspace::KillOnDrop;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    Mqsilo,
    Rocketmq4,
    Rocketmq5,
    Chronicle,
    /// Chronicle Queue with a thread that syncs its files every 500 ms, as mqsilo does by default.
    SyncedChronicle,
    /// A Rust store, under the name by which the program in `benches/peers` selects it.
    Peer(&'static str),
}

pub const BARE_WRITE: Contender = Contender::Peer("bare-write");
pub const COMMITLOG: Contender = Contender::Peer("commitlog");
pub const FJALL: Contender = Contender::Peer("fjall");
pub const OKAYWAL: Contender = Contender::Peer("okaywal");
pub const RAFT_ENGINE: Contender = Contender::Peer("raft-engine");
pub const SQLITE: Contender = Contender::Peer("SQLite");
pub const SQLITE_QUEUE: Contender = Contender::Peer("SQLite queue");

impl Contender {
    pub fn is_java(self) -> bool {
        matches!(self, Self::Rocketmq4 | Self::Rocketmq5 | Self::Chronicle | Self::SyncedChronicle)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mqsilo => f.write_str("mqsilo"),
            Self::Rocketmq4 => write!(f, "RocketMQ {}", ROCKETMQ_4.version),
            Self::Rocketmq5 => write!(f, "RocketMQ {}", ROCKETMQ_5.version),
            Self::Chronicle => f.write_str("Chronicle Queue"),
            Self::SyncedChronicle => f.write_str("Chronicle Queue, synced"),
            Self::Peer(name) => f.write_str(name),
        }
    }
}

/// A process that keeps one store open and answers measurement requests. Dropping the value kills the process.
pub struct Session {
    contender: Contender,
    _process: KillOnDrop,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Session {
    pub fn start(contender: Contender, mut command: Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = KillOnDrop::spawn(&mut command)?;
        let requests = process.0.stdin.take().context("no pipe")?;
        let answers = BufReader::new(process.0.stdout.take().context("no pipe")?);
        Ok(Self { contender, _process: process, requests, answers })
    }

    pub fn ask(&mut self, request: &Request) -> Result<Figures> {
        let mut exchange = || {
            writeln!(self.requests, "{}", serde_json::to_string(request)?)?;
            let mut answer = String::new();
            ensure!(self.answers.read_line(&mut answer)? > 0, "the process ended");
            serde_json::from_str(&answer).with_context(|| format!("it answers {answer:?}"))
        };
        exchange().with_context(|| format!("{} fails at {:?}", self.contender, request.work))
    }
}
