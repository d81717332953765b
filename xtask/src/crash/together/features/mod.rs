//! The features that a run can use. To add one, implement [`Feature`] in a new file and list it in [`pick`].

mod appends;
mod backups;
mod budget;
mod deletion;
mod groups;
mod ids;
pub mod jobs;
mod retention;
mod snapshots;
mod transactions;

use anyhow::Result;
use fastrand::Rng;
use mqsilo::{Options, Store};

use super::model::Entry;
use super::world::{Ending, World};

/// One way in which a program uses the store, together with the checks of what the store promises that program.
///
/// The simulated process can die in any call to the store, which then returns an error. A feature must therefore record
/// a call's possible effects before the call, and its confirmed effects afterwards.
pub trait Feature: std::fmt::Debug {
    /// Adds the feature's settings to `options`. Called each time before the store is opened.
    fn configure(&mut self, options: Options, _world: &mut World) -> Options {
        options
    }

    /// Performs a small piece of the feature's work, through [`World::call`] or [`World::write`].
    fn step(&mut self, world: &mut World) -> Result<()>;

    /// Checks the feature's invariants. Called after each step of any feature, and after each opening, read-only or
    /// not.
    fn check(&mut self, _world: &World, _store: &Store) -> Result<()> {
        Ok(())
    }

    /// Discards all state that belongs to the store's process, such as open readers. Called when that process ends.
    fn end_process(&mut self) {}

    /// Called between the end of one process and the start of the next. `store` is the remaining store, opened
    /// read-only.
    fn while_down(&mut self, _world: &mut World, _ending: Ending, _store: &Store) -> Result<()> {
        Ok(())
    }

    /// Returns true if this feature's limits justify deleting `message` from the log.
    fn allows_drop(&self, _world: &World, _message: &Entry) -> bool {
        false
    }

    /// Returns true if the store must keep `message` because this feature has not consumed it yet.
    fn needs(&self, _world: &World, _message: &Entry) -> bool {
        false
    }

    /// Consumes part of the feature's backlog after the faults have stopped. Returns true if it should be called again.
    fn drain(&mut self, _world: &mut World) -> Result<bool> {
        Ok(false)
    }

    /// Returns how many bytes must be appended after the faults have stopped, to show that the feature keeps up.
    fn turnover_bytes(&self) -> usize {
        0
    }

    /// Makes the feature's final checks, after every backlog has been drained.
    fn finish(&mut self, _world: &mut World) -> Result<()> {
        Ok(())
    }
}

pub fn pick(seed: u64, rng: &mut Rng) -> Vec<Box<dyn Feature>> {
    let optional: [Box<dyn Feature>; 8] = [
        Box::new(transactions::Transactions::default()),
        Box::new(groups::Groups::new(rng)),
        Box::new(budget::Budget::new(rng)),
        Box::new(ids::Ids::new(rng)),
        Box::new(retention::Retention::new(rng)),
        Box::new(deletion::Deletion),
        Box::new(snapshots::Snapshots),
        Box::new(backups::Backups::new(rng)),
    ];
    let mut features = Vec::from_iter(optional.into_iter().filter(|_| rng.u8(..5) < 3));
    // Add several appenders, so that the other features have enough messages to work on.
    for _ in 0..=features.len() / 2 {
        features.push(Box::new(appends::Appends));
    }
    // This choice takes nothing from `rng`, so that the seeds which tests name keep their runs.
    if matches!(seed % 10, 0 | 1 | 3 | 8) {
        // It comes first, because the other features' final checks expect that no job is left.
        features.insert(0, Box::new(jobs::Jobs::new(rng)));
    }
    features
}
