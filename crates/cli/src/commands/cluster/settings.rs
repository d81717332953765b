use std::path::PathBuf;
use std::time::Duration;

use indicatif::HumanBytes;
use mqsilo::{Retention, WhenFull};
use mqsilo_cluster::{Admin, Settings};

use crate::output::Output;
use crate::retention::Limits;
use crate::{size, time};

/// Show or change the retention, the dedup window and the disk budget of a running cluster
#[derive(clap::Args)]
pub struct Change {
    /// The cluster's directory, or a node's
    pub dir: PathBuf,
    #[command(flatten)]
    limits: Limits,
    /// Remove the retention
    #[arg(long, conflicts_with = "limit")]
    keep_all: bool,
    /// For how long a dedup id counts, such as 24h
    #[arg(long, value_name = "TIME", value_parser = time::parse_duration)]
    dedup_window: Option<Duration>,
    /// The disk space that each node may use, such as 100GiB
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    disk_budget: Option<u64>,
    /// Keep the budget by dropping the oldest messages, and not by refusing appends
    #[arg(long, requires = "disk_budget")]
    drop_oldest: bool,
    /// Remove the disk budget
    #[arg(long, conflicts_with = "disk_budget")]
    no_disk_budget: bool,
}

impl Change {
    pub fn run(&self, admin: &Admin, out: &mut Output) -> anyhow::Result<()> {
        let (old, retention) = (admin.settings()?, self.limits.retention());
        let mut new = self.dedup_window.into_iter().fold(old, Settings::with_dedup_window);
        if self.keep_all || retention != Retention::new() {
            new = new.with_retention(&retention);
        }
        if self.no_disk_budget || self.disk_budget.is_some() {
            let when_full = if self.drop_oldest { WhenFull::DropOldest } else { WhenFull::Refuse };
            new = new.with_disk_budget(self.disk_budget.map(|bytes| (bytes, when_full)));
        }
        if new != old {
            admin.configure(new)?;
        }
        if out.wants_json() {
            return out.json_line(&new);
        }
        let age = |millis: Option<u64>| millis.map(|it| time::show_age(Duration::from_millis(it)));
        let size = |bytes: Option<u64>| bytes.map(|it| HumanBytes(it).to_string());
        for (name, value) in [
            ("keep for", age(new.keep_for_millis)),
            ("keep bytes", size(new.keep_bytes)),
            ("drop unread", new.drop_unread.then(|| "yes".to_owned())),
            ("dedup window", age(new.dedup_window_millis)),
            ("disk budget", size(new.disk_budget)),
            ("drop oldest", new.drop_oldest.then(|| "yes".to_owned())),
        ] {
            out.line(format_args!("{name:14}{}", value.as_deref().unwrap_or("-")));
        }
        Ok(())
    }
}
