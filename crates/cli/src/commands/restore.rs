use std::path::PathBuf;

use clap::ArgGroup;
use mqsilo::Timestamp;
use mqsilo_backup::{At, ErrorKind, Repository};

use crate::help::help;
use crate::output::table::{Align, Table};
use crate::output::{Output, counted, escape, progress, report};
use crate::status::Status;
use crate::time::{self, LocalClock};

/// Make a store from a backup, or list or check the backup
#[derive(clap::Args)]
#[command(group(ArgGroup::new("action").required(true)))]
#[command(after_help = help!("restore", "time"))]
pub struct Restore {
    /// A backup's directory, or s3://BUCKET/PREFIX
    source: PathBuf,
    /// A new or empty directory
    #[arg(group = "action", value_parser = crate::node_dir::store_parser())]
    new_store: Option<PathBuf>,
    /// Leave out what was stored after this time
    #[arg(long, conflicts_with_all = ["list", "check"], value_name = "TIME", value_parser = time::parse)]
    at: Option<Timestamp>,
    /// Restore this point, and not the newest
    #[arg(long, conflicts_with_all = ["list", "check", "at"], value_name = "N")]
    point: Option<u64>,
    /// For a start script: do nothing if NEW_STORE holds a store already, or if there is no backup
    #[arg(long, conflicts_with_all = ["list", "check", "at", "point"])]
    if_needed: bool,
    /// Only list the histories, with their points and times
    #[arg(long, group = "action")]
    list: bool,
    /// Only read every object and compare it with its checksum; the exit code is 1 if one is damaged or missing
    #[arg(long, group = "action")]
    check: bool,
}

impl Restore {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let repository = Repository::open(&self.source)?;
        match self.act(&repository, out) {
            Err(error) if is_not_found(&error) && !self.if_needed && matches!(repository.has_backup(), Ok(false)) => {
                report::failure(&error);
                Ok(Status::NothingFound)
            }
            other => other,
        }
    }

    fn act(&self, repository: &Repository, out: &mut Output) -> anyhow::Result<Status> {
        let Some(dir) = &self.new_store else {
            return if self.list { list(repository, out) } else { check(repository, out) };
        };
        let at = self.at.map(At::Time).or(self.point.map(At::Point)).unwrap_or(At::Newest);
        let progress = progress::of_backup("restoring");
        let restored = match self.if_needed {
            true => repository.restore_if_needed(dir, progress)?,
            false => Some(repository.restore(dir, at, progress)?),
        };
        let Some(restored) = restored else {
            let has_store = mqsilo::Restoring::is_finished_in(dir)?;
            let cause = if has_store { "the store is there already" } else { "there is no backup" };
            report::note(format_args!("nothing was restored: {cause}"));
            return Ok(Status::Done);
        };
        restored.warnings.iter().for_each(report::warning);
        if out.wants_json() {
            out.json_line(&restored)?;
        } else {
            let made = LocalClock::new().show(restored.time);
            out.line(format_args!(
                "restored the log from offset {} to {}, starting from point {} of {made}",
                restored.log_start, restored.log_end, restored.point
            ));
        }
        Ok(Status::Done)
    }
}

fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref::<mqsilo_backup::Error>().is_some_and(|error| error.kind() == ErrorKind::NotFound)
}

fn list(repository: &Repository, out: &mut Output) -> anyhow::Result<Status> {
    let histories = repository.histories()?;
    if out.wants_json() {
        return histories.iter().try_for_each(|history| out.json_line(history)).map(|()| Status::Done);
    }
    let clock = LocalClock::new();
    let mut table = Table::new(["POINTS", "OLDEST", "NEWEST", "LOG"].map(|title| (title, Align::Left)));
    for it in histories {
        let points = format!("{} to {}", it.first_point, it.last_point);
        let log = format!("{} to {}", it.log_start, it.log_end);
        table.row([&points, &clock.show(it.first_time), &clock.show(it.last_time), &log]);
    }
    table.print(out);
    Ok(Status::Done)
}

fn check(repository: &Repository, out: &mut Output) -> anyhow::Result<Status> {
    let found = repository.check(progress::of_backup("checking"))?;
    found.warnings.iter().for_each(report::warning);
    if out.wants_json() {
        out.json_line(&found)?;
    } else {
        found.faults.iter().for_each(|fault| out.line(escape::one_line(fault)));
        let faults =
            if found.faults.is_empty() { "no faults".to_owned() } else { counted(found.faults.len() as u64, "fault") };
        out.line(format_args!(
            "{faults} in {} and {}",
            counted(found.points, "point"),
            counted(found.objects, "other object")
        ));
    }
    if found.faults.is_empty() {
        return Ok(Status::Done);
    }
    report::note("`mqsilo backup --new-history` sends all that the store still has again");
    Ok(Status::DamageFound)
}
