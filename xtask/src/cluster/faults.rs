//! The faults that are injected into a cluster. Each starts when all nodes are voters, and ends when they are again.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use fastrand::Rng;
use mqsilo_benches::member::{Call, Reply};
use rustix::process::{Signal, kill_process};

use super::damage;
use super::done_if;
use super::machine::{Machine, address_of};
use super::nodes::{Nodes, wait_for};
use super::proxy::Network;
use crate::{tree, workspace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillAll,
    /// Kills and restarts each node in turn, while the previous one is still starting or catching up.
    KillInTurn,
    Pause,
    CutOffLeader,
    /// Separates two groups of nodes. Sometimes one node still reaches both, or only one group's calls are blocked.
    Partition,
    /// Adds a node and removes another, and sometimes kills the leader during the change.
    Replace,
    Wipe,
    CutFile,
    FlipBit,
    /// Damages a different message on every node.
    DamageAll,
    /// Restores a follower from a copy of its directory that is a little older.
    OldCopy,
    /// Leaves some or all nodes no room on their disks.
    FullDisk,
    WrongClock,
    /// Makes every sync take 700 ms, and requires an election.
    SlowSyncs,
    /// Makes every name lookup take over a second, and restarts all nodes.
    SlowLookups,
    /// Lets the leader of five nodes reach only one follower, while another is down, and requires an election.
    OneFollower,
    HandOver,
}

impl Fault {
    pub const ALL: [Self; 18] = [
        Self::Kill,
        Self::KillAll,
        Self::KillInTurn,
        Self::Pause,
        Self::CutOffLeader,
        Self::Partition,
        Self::Replace,
        Self::Wipe,
        Self::CutFile,
        Self::FlipBit,
        Self::DamageAll,
        Self::OldCopy,
        Self::FullDisk,
        Self::WrongClock,
        Self::SlowSyncs,
        Self::SlowLookups,
        Self::OneFollower,
        Self::HandOver,
    ];
}

pub struct Nemesis<'a> {
    pub nodes: &'a Nodes,
    pub network: &'a Network,
    pub rng: Rng,
}

impl Nemesis<'_> {
    pub fn cause(&mut self, fault: Fault) -> Result<()> {
        let nodes = self.nodes;
        self.pause(300);
        let (leader, mut all) = (nodes.leader()?, nodes.numbers());
        self.rng.shuffle(&mut all);
        if matches!(fault, Fault::CutOffLeader | Fault::OneFollower | Fault::OldCopy) || self.rng.bool() {
            all.sort_by_key(|&node| node != leader);
        }
        let (few, rest) = all.split_at(self.rng.usize(1..=all.len() / 2));
        nodes.note((fault, few, "the leader is", leader))?;
        match fault {
            Fault::Kill => self.restart(few, 1500)?,
            Fault::KillAll => self.restart(&all, 100)?,
            Fault::KillInTurn => all.iter().try_for_each(|&node| self.restart(&[node], 150))?,
            Fault::Pause => {
                self.signal(few, Signal::STOP)?;
                self.pause(2000);
                self.signal(few, Signal::CONT)?;
            }
            Fault::CutOffLeader => self.partition(&[(few, rest), (rest, few)], 1200),
            Fault::Partition => {
                let rest = &rest[self.rng.usize(..2)..];
                let (sides, which) = ([(few, rest), (rest, few)], [0..2, 0..2, 0..1, 1..2]);
                let which = self.rng.choice(which).unwrap_or_default();
                self.partition(&sides[which], 0);
            }
            Fault::Replace => {
                let network = self.network;
                self.change_members(|| nodes.add(|listen| network.proxy_for(listen)))?;
                self.change_members(|| nodes.remove(few[0]))?;
            }
            Fault::Wipe | Fault::CutFile | Fault::FlipBit => {
                few.iter().for_each(|&node| nodes.kill(node));
                for &node in few {
                    match fault {
                        Fault::Wipe => fs::remove_dir_all(nodes.data(node))?,
                        Fault::CutFile => nodes.note(damage::cut(&nodes.data(node), &mut self.rng)?)?,
                        _ => nodes.note(damage::flip(&nodes.data(node), &mut self.rng)?)?,
                    }
                    nodes.start(node)?;
                }
                // Often interrupt the healing, by restarting the damaged nodes, a healthy node or all nodes.
                self.pause(700);
                let victims = [&[][..], &[], few, &rest[..1], &all];
                let victims = self.rng.choice(victims).unwrap_or_default();
                self.restart(victims, 100)?;
            }
            Fault::DamageAll => {
                self.signal(&all, Signal::KILL)?;
                all.iter().for_each(|&node| nodes.kill(node));
                for (place, &node) in all.iter().enumerate() {
                    nodes.note(damage::flip_in_message(&nodes.data(node), place, all.len(), &mut self.rng)?)?;
                }
                all.iter().try_for_each(|&node| nodes.start(node))?;
            }
            Fault::OldCopy => self.restore_old_copy(rest[0])?,
            Fault::FullDisk => {
                let victims = if self.rng.bool() { few } else { &all };
                for &node in victims {
                    let sizes =
                        tree::files(&nodes.data(node)).unwrap_or_default().into_iter().flat_map(|it| it.metadata());
                    let disk_bytes = 512 * sizes.map(|file| file.blocks()).sum::<u64>().max(1) as i64;
                    nodes.set_machine(node, Machine { disk_bytes, ..Machine::default() })?;
                }
                self.wait_for_problem(victims[0], "full")?;
                wait_for("a full node prunes", || Ok(done_if(nodes.call(victims[0], Call::Chore(0)) == Reply::Done)))?;
                self.pause(2000);
                if self.rng.bool() {
                    self.restart(victims, 100)?;
                    self.pause(1500);
                }
            }
            Fault::WrongClock => {
                let clock_seconds = self.rng.choice([-1_000_000_000, -3600, 60, 3_000_000]).unwrap_or_default();
                few.iter()
                    .try_for_each(|&node| nodes.set_machine(node, Machine { clock_seconds, ..Machine::default() }))?;
                self.wait_for_problem(few[0], "clock")?;
                self.pause(1000);
            }
            Fault::SlowSyncs => {
                all.iter().try_for_each(|&node| {
                    nodes.set_machine(node, Machine { sync_millis: 700, ..Machine::default() })
                })?;
                nodes.kill(leader);
                nodes.leader().context("with slow syncs")?;
                nodes.set_machine(leader, Machine::default()).and_then(|()| nodes.start(leader))?;
            }
            Fault::SlowLookups => {
                all.iter().try_for_each(|&node| {
                    nodes.set_machine(node, Machine { lookup_millis: 1500, ..Machine::default() })
                })?;
                self.restart(&all, 100)?;
                nodes.wait_until_healthy().context("with slow lookups")?;
            }
            Fault::OneFollower => {
                let (down, apart) = if all.len() < 5 { (&[][..], &all[1..]) } else { all[2..].split_at(1) };
                down.iter().for_each(|&node| nodes.kill(node));
                self.cut(&[(&[leader], apart), (apart, &[leader])]);
                wait_for("the others write", || Ok(done_if(nodes.call(apart[0], Call::Chore(80)) == Reply::Done)))?;
                self.network.cut(HashSet::new());
                down.iter().try_for_each(|&node| nodes.start(node))?;
            }
            Fault::HandOver => drop(nodes.administer("hand-over", [rest[0].to_string()])?),
        }
        nodes.numbers().into_iter().try_for_each(|node| nodes.set_machine(node, Machine::default()))?;
        nodes.wait_until_healthy()
    }

    fn wait_for_problem(&self, node: u32, word: &str) -> Result<()> {
        let is_reported = |reply| matches!(reply, Reply::State { problems, .. } if problems.concat().contains(word));
        wait_for("the fault is reported", || Ok(done_if(is_reported(self.nodes.call(node, Call::State)))))
    }

    fn restore_old_copy(&mut self, node: u32) -> Result<()> {
        let (nodes, copy) = (self.nodes, self.nodes.scratch("old-copy"));
        nodes.kill(node);
        workspace::run(Command::new("cp").arg("-a").args([nodes.data(node), copy.clone()]))?;
        nodes.start(node).and_then(|()| nodes.wait_until_healthy())?;
        self.pause(500);
        nodes.kill(node);
        fs::remove_dir_all(nodes.data(node)).and_then(|()| fs::rename(copy, nodes.data(node)))?;
        nodes.start(node)?;
        // The node looks healthy until the leader has told it, so wait for something that it cannot do as an old copy.
        wait_for("it writes", || Ok(done_if(nodes.call(node, Call::Chore(80)) == Reply::Done)))
    }

    fn pause(&mut self, up_to_millis: u64) {
        thread::sleep(Duration::from_millis(self.rng.u64(..up_to_millis)));
    }

    fn restart(&mut self, victims: &[u32], up_to_millis: u64) -> Result<()> {
        // Signal all victims first, so that they stop together and not one by one as each is waited for.
        self.signal(victims, Signal::KILL)?;
        victims.iter().for_each(|&node| self.nodes.kill(node));
        self.pause(up_to_millis);
        victims.iter().try_for_each(|&node| self.nodes.start(node))
    }

    fn signal(&self, victims: &[u32], signal: Signal) -> Result<()> {
        Ok(victims.iter().filter_map(|&node| self.nodes.process(node)).try_for_each(|it| kill_process(it, signal))?)
    }

    /// Partitions the network for a random time of at least `least_millis`. Each of `sides` is a group of callers, and
    /// the group that they cannot reach.
    fn partition(&mut self, sides: &[(&[u32], &[u32])], least_millis: u64) {
        self.cut(sides);
        thread::sleep(Duration::from_millis(least_millis));
        self.pause(2000 - least_millis / 2);
        self.network.cut(HashSet::new());
    }

    fn cut(&self, sides: &[(&[u32], &[u32])]) {
        let pairs = sides.iter().flat_map(|(from, to)| from.iter().flat_map(|a| to.iter().map(move |b| (*a, *b))));
        let cuts = pairs.filter_map(|(from, to)| Some((address_of(from).into(), self.nodes.listens_at(to)?)));
        self.network.cut(cuts.collect());
    }

    fn change_members(&mut self, change: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let leader = self.nodes.leader()?;
        thread::scope(|scope| {
            let changing = scope.spawn(change);
            self.pause(80);
            if self.rng.u8(..3) == 0 {
                self.nodes.kill(leader);
                self.nodes.start(leader).or_else(|it| self.nodes.listens_at(leader).map_or(Ok(()), |_| Err(it)))?;
            }
            changing.join().ok().context("the change has panicked")?
        })?;
        self.nodes.wait_until_healthy()
    }
}
