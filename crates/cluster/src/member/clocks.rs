//! Derives the cluster's time from the clocks of its voters, so that a minority of wrong clocks has no effect.

use std::sync::atomic::Ordering;

use mqsilo::{Result, Timestamp};

use super::shared::Shared;
use crate::error::unavailable;
use crate::state::mark::Mark;

/// A node whose clock is this close to the majority's time uses its own clock, which is the more precise reading.
const SAME_WITHIN_MILLIS: u64 = 1000;
/// A clock that is further than this from the majority's time is reported.
const WRONG_BEYOND_MILLIS: u64 = 5000;

/// The range in which the true time lies, if most of the voters' clocks are right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bounds {
    /// A majority of the clocks shows this time or a later one. Retention goes by it.
    pub(super) earliest: Timestamp,
    /// A majority of the clocks shows this time or an earlier one.
    latest: Timestamp,
}

impl Bounds {
    /// Returns the bounds that follow from the `readings` of some of the `voters`, unless they are too few.
    fn of(mut readings: Vec<Timestamp>, voters: usize) -> Option<Self> {
        let majority = voters / 2 + 1;
        readings.sort_unstable();
        Some(Self { earliest: readings[readings.len().checked_sub(majority)?], latest: readings[majority - 1] })
    }

    /// Picks the time for a write. If too few clocks are known to outvote a wrong one, it is the one that is nearer to
    /// a `recent` time that is known to be right. Without that it is the later one, because an early date would let
    /// retention delete the write.
    fn choose(self, recent: impl FnOnce() -> Option<Timestamp>) -> Timestamp {
        if self.is_narrow() {
            return self.earliest;
        }
        let nearer = |recent| std::cmp::min_by_key(self.earliest, self.latest, |&time| distance(time, recent));
        recent().map_or(self.latest, nearer)
    }

    fn is_narrow(self) -> bool {
        distance(self.earliest, self.latest) <= SAME_WITHIN_MILLIS
    }

    pub(super) fn now(shared: &Shared) -> Result<Self> {
        let (voters, clock) = (shared.voters(), shared.replica.clock());
        let read =
            |&node: &u32| if node == shared.file.node { Some(clock.wall()) } else { shared.peers.wall_of(node, clock) };
        Self::of(voters.iter().filter_map(read).collect(), voters.len())
            .ok_or_else(|| unavailable("the clocks of a majority are not known yet"))
    }
}

/// Waits until a majority's clocks agree for the first time. Before that, the last write may be from long ago. Never
/// returns.
pub(super) async fn note_agreement(shared: &Shared) {
    while !Bounds::now(shared).is_ok_and(Bounds::is_narrow) {
        tokio::time::sleep(shared.timing().election / 4).await;
    }
    shared.have_clocks_agreed.store(true, Ordering::Relaxed);
    std::future::pending().await
}

/// Returns the store timestamp for a new write.
pub(super) fn timestamp(shared: &Shared) -> Result<Timestamp> {
    let (bounds, own) = (Bounds::now(shared)?, shared.replica.clock().wall());
    let agreed = bounds.choose(|| {
        let store = shared.replica.store().filter(|_| shared.have_clocks_agreed.load(Ordering::Relaxed))?;
        Some(Mark::last_message_in(&store).ok()??.store_timestamp())
    });
    Ok(if distance(own, agreed) <= SAME_WITHIN_MILLIS { own } else { agreed })
}

/// Describes how this node's clock disagrees with the others, if it does.
pub(super) fn problem(shared: &Shared) -> Option<String> {
    let (Bounds { earliest, latest }, own) = (Bounds::now(shared).ok()?, shared.replica.clock().wall());
    let other = std::cmp::max_by_key(earliest, latest, |&time| distance(time, own));
    let (seconds, side) = (distance(own, other) / 1000, if own > other { "ahead of" } else { "behind" });
    let whose = if distance(earliest, latest) > WRONG_BEYOND_MILLIS { "another node's" } else { "the majority's" };
    (distance(own, other) > WRONG_BEYOND_MILLIS).then(|| format!("its clock is {seconds} seconds {side} {whose}"))
}

fn distance(first: Timestamp, second: Timestamp) -> u64 {
    first.as_millis().abs_diff(second.as_millis())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minority_of_clocks_cannot_move_the_earliest_time_forward() {
        let bounds = |readings: &[i64], voters| {
            let bounds = Bounds::of(readings.iter().copied().map(Timestamp::from_millis).collect(), voters)?;
            Some([bounds.earliest, bounds.latest].map(Timestamp::as_millis))
        };
        assert_eq!(bounds(&[900, 5, 6], 3), Some([6, 6]));
        assert_eq!(bounds(&[900, 5], 3), Some([5, 900]));
        assert_eq!(bounds(&[900, 900, 5], 5), Some([5, 900]));
        assert_eq!(bounds(&[900], 3), None);
    }

    #[test]
    fn a_clock_that_is_behind_dates_a_write_only_if_it_continues_a_time_that_was_right() {
        let [earliest, latest] = [5_000, 900_000].map(Timestamp::from_millis);
        let chosen = [None, Some(earliest), Some(latest)].map(|recent| Bounds { earliest, latest }.choose(|| recent));
        assert_eq!(chosen, [latest, earliest, latest]);
    }
}
