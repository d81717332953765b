//! The cluster-wide retention, dedup window and disk budget, which are stored in the Raft log. Also decides when the
//! values in the nodes' local `Options` replace the stored ones.

use std::time::Duration;

use mqsilo::{Options, Result, Retention, WhenFull};
use serde::{Deserialize, Serialize};

use crate::error::invalid;

/// A log is dropped a segment at a time, so a budget must hold several.
const SEGMENTS_IN_A_BUDGET: u64 = 8;

/// The limits that apply to all nodes of a cluster. By default there are none.
///
/// Change them with [`Admin::configure`](crate::Admin::configure), or through the nodes'
/// [options](crate::Config::options).
// The Raft log encodes these fields by position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// The value of [`Retention::keep_for`], in milliseconds.
    pub keep_for_millis: Option<u64>,
    /// The value of [`Retention::keep_bytes`].
    pub keep_bytes: Option<u64>,
    /// The value of [`Retention::drop_unread`].
    pub drop_unread: bool,
    /// The [dedup window](Options::dedup_window) in milliseconds. While it is `None`, the longest window in any node's
    /// options applies.
    pub dedup_window_millis: Option<u64>,
    /// The [disk budget](Options::disk_budget) of each node, in bytes. Appends are refused once the messages take five
    /// eighths of it, because the queues, the index and the Raft log need the rest.
    pub disk_budget: Option<u64>,
    /// True if the budget is kept by [dropping the oldest messages](WhenFull::DropOldest) instead.
    pub drop_oldest: bool,
}

impl Settings {
    /// Replaces the retention.
    #[must_use]
    pub fn with_retention(self, retention: &Retention) -> Self {
        let (keep_for, keep_bytes, drop_unread, _) = retention.limits();
        Self { keep_for_millis: keep_for.map(millis), keep_bytes, drop_unread, ..self }
    }

    /// Replaces the dedup window.
    #[must_use]
    pub fn with_dedup_window(self, window: Duration) -> Self {
        Self { dedup_window_millis: Some(millis(window)), ..self }
    }

    /// Replaces the disk budget, or with `None` removes it.
    #[must_use]
    pub fn with_disk_budget(self, budget: Option<(u64, WhenFull)>) -> Self {
        let drop_oldest = matches!(budget, Some((_, WhenFull::DropOldest)));
        Self { disk_budget: budget.map(|(bytes, _)| bytes), drop_oldest, ..self }
    }

    /// Returns the settings that a node with these options asks for. It asks for nothing where it has the default.
    pub(crate) fn asked_for_by(options: &Options) -> Self {
        let (retention, window, budget) = options.limits();
        let asked = Self::default().with_retention(retention).with_disk_budget(budget);
        if millis(window) == default_window_millis() { asked } else { asked.with_dedup_window(window) }
    }

    pub(crate) fn retention(&self) -> Retention {
        let retention = self.keep_bytes.into_iter().fold(Retention::new(), Retention::keep_bytes);
        let ages = self.keep_for_millis.into_iter().map(Duration::from_millis);
        ages.fold(retention, Retention::keep_for).drop_unread(self.drop_unread)
    }

    /// Returns the dedup window that applies while the nodes ask for `asked`.
    pub(crate) fn dedup_window_millis(&self, asked: impl IntoIterator<Item = Self>) -> u64 {
        let windows = asked.into_iter().map(|it| it.dedup_window_millis.unwrap_or_else(default_window_millis));
        self.dedup_window_millis.or_else(|| windows.max()).unwrap_or_else(default_window_millis)
    }

    /// Fails if a store with segments of this size cannot stay within the budget.
    pub(crate) fn check(&self, segment_bytes: u64) -> Result<()> {
        let least = segment_bytes.saturating_mul(SEGMENTS_IN_A_BUDGET);
        match self.disk_budget.filter(|&bytes| bytes < least) {
            Some(bytes) => Err(invalid(format_args!(
                "segments of {segment_bytes} bytes need a disk budget of at least {least} bytes, not {bytes}"
            ))),
            None => Ok(()),
        }
    }

    /// Returns the settings and the adopted options after taking over what the voters ask for. `asked` has one element
    /// for each voter.
    ///
    /// A setting is adopted if a majority asks for the same value and no voter asks for another, so one node's options
    /// never delete anything. Each value is adopted only once, so that it does not undo an operator's later change.
    pub(crate) fn adopt(self, adopted: Self, asked: &[Self]) -> (Self, Self) {
        let (mut settings, mut adopted) = (self.parts(), adopted.parts());
        for place in 0..settings.len() {
            let wishes = Vec::from_iter(asked.iter().map(|it| it.parts()[place]).filter(|it| *it != Self::default()));
            if 2 * wishes.len() > asked.len() && wishes.iter().all(|it| *it == wishes[0]) && wishes[0] != adopted[place]
            {
                (settings[place], adopted[place]) = (wishes[0], wishes[0]);
            }
        }
        (Self::of_parts(settings), Self::of_parts(adopted))
    }

    /// Returns the names of the settings for which `asked` has another value than these.
    pub(crate) fn overridden(&self, asked: &Self) -> impl Iterator<Item = &'static str> + use<> {
        let parts = asked.parts().into_iter().zip(self.parts()).zip(["retention", "dedup window", "disk budget"]);
        parts.filter(|((asked, own), _)| *asked != Self::default() && asked != own).map(|(_, name)| name)
    }

    /// Splits the settings into the retention, the dedup window and the budget, which are adopted independently.
    fn parts(&self) -> [Self; 3] {
        let Self { keep_for_millis, keep_bytes, drop_unread, dedup_window_millis, disk_budget, drop_oldest } = *self;
        [
            Self { keep_for_millis, keep_bytes, drop_unread, ..Self::default() },
            Self { dedup_window_millis, ..Self::default() },
            Self { disk_budget, drop_oldest, ..Self::default() },
        ]
    }

    fn of_parts(
        [retention, Self { dedup_window_millis, .. }, Self { disk_budget, drop_oldest, .. }]: [Self; 3],
    ) -> Self {
        Self { dedup_window_millis, disk_budget, drop_oldest, ..retention }
    }
}

fn default_window_millis() -> u64 {
    millis(Options::new().limits().1)
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unopposed_majority_changes_a_setting_and_only_once() {
        let none = Settings::default();
        let [short, long] = [1, 1000].map(|bytes| none.with_retention(&Retention::new().keep_bytes(bytes)));
        assert_eq!(none.adopt(none, &[short, none, none]).0, none);
        assert_eq!(long.adopt(long, &[short, short, long]).0, long);
        assert_eq!(long.adopt(long, &[none, none, none]).0, long);
        assert_eq!(long.adopt(long, &[short, short, none]), (short, short));
        assert_eq!(long.adopt(short, &[short, short, short]).0, long);
        let window = Duration::from_secs(1);
        assert_eq!(none.with_dedup_window(window).adopt(none, &[short]).0, short.with_dedup_window(window));
    }
}
