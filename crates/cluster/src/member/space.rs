//! Decides whether the cluster has room for a write: on its disks, and in its disk budget.

use mqsilo::{Demand, Error, ErrorKind, Result, Retention, Store};

use super::shared::Shared;
use crate::Settings;
use crate::state::reserve::Room;

/// The eighths of a budget that the store's log may take before old messages are dropped, before producers are refused,
/// and before consumers are refused. The queues, the index, the Raft log and the reserve need the rest.
const PRUNED_ABOVE: u64 = 4;
const PRODUCERS_UP_TO: u64 = 5;
const CONSUMERS_UP_TO: u64 = 6;

/// The room that the cluster has at one moment.
pub(super) struct Space {
    own: Room,
    /// The room that a majority of the voters has. The cluster goes on without a minority whose disks are full.
    of_majority: Room,
    /// The budget and the size of the log, if writes are refused when the budget is used up.
    budget: Option<(u64, u64)>,
}

impl Space {
    pub(super) fn now(shared: &Shared) -> Self {
        let (own, settings) = (shared.replica.reserve.room(), shared.replica.settings());
        let (voters, peers) = (shared.voters(), shared.recent_peers());
        let reports = peers.iter().map(|peer| &peer.report).filter(|report| voters.contains(&report.node));
        let mut rooms =
            Vec::from_iter(reports.map(|it| it.room).chain(voters.contains(&shared.file.node).then_some(own)));
        rooms.sort_unstable();
        // Without a majority, a write fails for that reason.
        let of_majority = rooms.len().checked_sub(voters.len() / 2 + 1).map_or(Room::Plenty, |place| rooms[place]);
        let budget = settings.disk_budget.filter(|_| !settings.drop_oldest);
        Self { own, of_majority, budget: budget.map(|bytes| (bytes, shared.replica.log_bytes())) }
    }

    /// Fails unless there is room for a write with this demand, after `ahead` bytes that are in flight.
    pub(super) fn admit(&self, demand: Demand, ahead: u64) -> Result<()> {
        let (needed, eighths) = match demand {
            Demand::Nothing => return Ok(()),
            Demand::Consumer => (Room::Low, CONSUMERS_UP_TO),
            Demand::Producer => (Room::Plenty, PRODUCERS_UP_TO),
        };
        if let Some((budget, _)) = self.budget.filter(|(budget, used)| used + ahead >= budget / 8 * eighths) {
            let cause = format!("the cluster's disk budget of {budget} bytes is used up, so appends are refused");
            return Err(Error::new(ErrorKind::OverBudget, cause));
        }
        let whose = match (self.own >= needed, self.of_majority >= needed) {
            (true, true) => return Ok(()),
            (false, _) => "this node's disk is",
            (true, false) => "the disks of other nodes are",
        };
        Err(Error::new(ErrorKind::DiskFull, format_args!("{whose} full, so appends are refused")))
    }
}

/// Returns the retention that makes room in the budget, if the log has grown enough to need that.
pub(super) fn retention_for_budget(settings: &Settings, store: &Store) -> Result<Option<Retention>> {
    let Some(kept) = settings.disk_budget.map(|budget| budget / 8 * PRUNED_ABOVE) else { return Ok(None) };
    let retention = Retention::new().keep_bytes(kept).drop_unread(true);
    if store.log_bytes(store.log_range())? <= kept {
        return Ok(None);
    } else if settings.drop_oldest {
        return Ok(Some(retention));
    }
    let wanted = store.prune_plan(&retention)?.log_start;
    Ok(Some(Retention::new().drop_before(wanted.min(store.first_segment_without_group()?.unwrap_or(wanted)))))
}
