//! A disk budget, which may be introduced or lowered when the store is reopened.

use anyhow::{Result, ensure};
use fastrand::Rng;
use mqsilo::{Options, ResetTo, Store, WhenFull};

use super::transactions::INVOICES;
use super::{Feature, retention};
use crate::crash::together::model::{Draft, Entry};
use crate::crash::together::world::{EVENTS, ORDERS, World};
use crate::tree;

const BUDGET_BYTES: u64 = 1 << 20;
/// A group that reads every topic. Under `WhenFull::Refuse`, a topic that no group reads is never deleted from.
pub const GROUP: &str = "uploader";

#[derive(Debug)]
pub struct Budget {
    when_full: WhenFull,
    /// The budget for each coming opening. The last is the lowest, and applies to all later openings.
    budgets: Vec<Option<u64>>,
    current: Option<u64>,
    /// True once the store has accepted an append under the current budget. It must stay within the budget from then
    /// on.
    is_within: bool,
    /// How many messages the model had at the last check.
    known_messages: usize,
}

impl Budget {
    pub fn new(rng: &mut Rng) -> Self {
        let first = [None, Some(4 * BUDGET_BYTES), Some(BUDGET_BYTES), Some(BUDGET_BYTES)][rng.usize(..4)];
        let when_full = if rng.bool() { WhenFull::Refuse } else { WhenFull::DropOldest };
        Self { when_full, budgets: vec![first, Some(BUDGET_BYTES)], current: None, is_within: false, known_messages: 0 }
    }

    fn upload(&self, world: &mut World) -> Result<()> {
        let store = world.store()?;
        let group = store.group(GROUP)?;
        for topic in [ORDERS, EVENTS, INVOICES].into_iter().filter(|topic| store.topics().iter().any(|it| it == topic))
        {
            drop(world.call("upload", |_| group.reset(topic, None, ResetTo::End))?);
        }
        Ok(())
    }
}

impl Feature for Budget {
    fn configure(&mut self, options: Options, world: &mut World) -> Options {
        world.has_budget = true;
        self.current = if self.budgets.len() > 1 { self.budgets.remove(0) } else { self.budgets[0] };
        // Omit the budget for a new store with large files, because creating a store refuses sizes that exceed its
        // budget.
        self.current.take_if(|_| world.has_large_files() && world.model.entries.is_empty());
        (self.is_within, self.known_messages) = (false, world.model.entries.len());
        let Some(bytes) = self.current else { return options };
        world.drops_unread |= self.when_full == WhenFull::DropOldest;
        world.may_be_over_budget = self.when_full == WhenFull::Refuse;
        options.disk_budget(bytes, self.when_full)
    }

    fn step(&mut self, world: &mut World) -> Result<()> {
        if world.rng.u8(..16) == 0 {
            return self.upload(world);
        }
        // Append large batches, so that the budget is reached while faults are still being injected.
        let drafts = Vec::from_iter((0..4).map(|_| Draft { body_bytes: 7000, ..world.draft() }));
        world.write("a batch", &drafts, |store, messages| store.append_batch(&messages)).map(drop)
    }

    fn check(&mut self, world: &World, _: &Store) -> Result<()> {
        // Only an append or batch shows that the store is within its budget. A transaction is accepted even above the
        // budget, so that a group can work off its backlog.
        self.is_within |= !world.must_reopen
            && ["append", "a batch"].contains(&world.last_call)
            && world.model.entries.len() > self.known_messages;
        self.known_messages = world.model.entries.len();
        if let Some(bytes) = self.current.filter(|_| self.is_within) {
            let used = tree::allocated_bytes(&world.dir())?;
            ensure!(used <= bytes, "the store takes {used} bytes under a budget of {bytes}");
        }
        Ok(())
    }

    fn end_process(&mut self) {
        self.is_within = false;
        self.known_messages = usize::MAX;
    }

    fn allows_drop(&self, world: &World, _: &Entry) -> bool {
        self.current.is_some() && !retention::is_pruning(world)
    }

    fn drain(&mut self, world: &mut World) -> Result<bool> {
        self.upload(world).map(|()| false)
    }

    fn turnover_bytes(&self) -> usize {
        BUDGET_BYTES as usize
    }
}
