use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::HumanBytes;
use mqsilo::Options;
use mqsilo_backup::{Repository, Sent};

use crate::help::help;
use crate::interrupt::Interrupt;
use crate::output::{Output, counted, progress, report};
use crate::status::Status;
use crate::{open, size, time};

/// Back up a store incrementally to a directory or to S3
#[derive(clap::Args)]
#[command(after_help = help!("backup"))]
pub struct Backup {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// A directory, or s3://BUCKET/PREFIX
    dest: PathBuf,
    /// Keep backing up until Ctrl-C, and then back up one last time
    #[arg(long, short)]
    follow: bool,
    /// How often to back up
    #[arg(long, requires = "follow", default_value = "1s", value_name = "TIME", value_parser = interval)]
    interval: Duration,
    /// Remove the points that are not needed to restore a time within this age, such as 7d
    #[arg(long, value_name = "AGE", value_parser = time::parse_duration)]
    keep_for: Option<Duration>,
    /// Remove the oldest points until DEST holds no more than this, such as 500GiB
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    keep_bytes: Option<u64>,
    /// Send everything again, even if DEST holds the backups of another store
    #[arg(long)]
    new_history: bool,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(time::parse_duration(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "it must be more than 0".to_owned())
}

impl Backup {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let mut backup = mqsilo_backup::Backup::new(&self.store, &Repository::open(&self.dest)?)
            .options(open::configured(Options::new())?)
            .new_history(self.new_history);
        backup = self.keep_for.into_iter().fold(backup, mqsilo_backup::Backup::keep_for);
        backup = self.keep_bytes.into_iter().fold(backup, mqsilo_backup::Backup::keep_bytes);
        let mut warned = HashSet::new();
        if !self.follow {
            return print(&backup.run(progress::of_backup("sending"))?, &mut warned, out).map(|()| Status::Done);
        }
        let interrupt = Interrupt::catch()?;
        let report = |outcome: mqsilo_backup::Result<Sent>| match outcome {
            Ok(sent) if !sent.is_new && sent.expired_points == 0 => warn(&sent, &mut warned),
            // A failure to print is only a warning, because it must not stop the backup.
            Ok(sent) => print(&sent, &mut warned, out).and_then(|()| out.flush()).unwrap_or_else(report::warning),
            Err(cause) => report::warning(format_args!("{cause}; trying again")),
        };
        backup.follow(self.interval, || interrupt.signal().is_some(), report, progress::of_backup("sending"))?;
        Ok(Status::Done)
    }
}

/// Prints a run's warnings, except those that the previous run also had, which `warned` remembers. Also warns if the
/// run started a new history.
fn warn(sent: &Sent, warned: &mut HashSet<String>) {
    sent.warnings.iter().filter(|warning| !warned.contains(*warning)).for_each(report::warning);
    *warned = sent.warnings.iter().cloned().collect();
    if let Some(reason) = &sent.new_history {
        report::warning(format_args!("point {} begins a new history: {reason}", sent.point));
    }
}

fn print(sent: &Sent, warned: &mut HashSet<String>, out: &mut Output) -> anyhow::Result<()> {
    warn(sent, warned);
    if out.wants_json() {
        return out.json_line(sent);
    }
    let done = if sent.is_new { format!("sent {}", HumanBytes(sent.sent_bytes)) } else { "nothing is new".to_owned() };
    let expired = match sent.expired_points {
        0 => String::new(),
        count => format!("; {} expired", counted(count, "old point")),
    };
    out.line(format_args!(
        "{done}; point {} has the log from offset {} to {}{expired}",
        sent.point, sent.log_start, sent.log_end
    ));
    Ok(())
}
