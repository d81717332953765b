use std::path::PathBuf;

use mqsilo::{Options, Verification};

use crate::help::help;
use crate::open;
use crate::output::{Output, counted, escape, progress, report};
use crate::status::Status;

/// Check every unit, queue entry and index chain against one another
#[derive(clap::Args)]
#[command(after_help = help!("verify"))]
pub struct Verify {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
}

impl Verify {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let options = open::configured(Options::new())?;
        let found = Verification::of_with(&self.store, &options, progress::through_log("verifying"))?;
        found.warnings.iter().for_each(report::warning);
        if out.wants_json() {
            out.json_line(&found)?;
        } else {
            print(&found, out);
        }
        if found.fault_count == 0 {
            return Ok(Status::Done);
        }
        out.flush()?;
        report::note(format_args!("`mqsilo repair {}` shows what can be done", self.store.display()));
        Ok(Status::DamageFound)
    }
}

fn print(found: &Verification, out: &mut Output) {
    found.faults.iter().for_each(|fault| out.line(escape::one_line(fault.to_string())));
    let faults = match (found.fault_count, found.faults.len() as u64) {
        (0, _) => "no faults".to_owned(),
        (all, listed) if all > listed => format!("{}, of which {listed} are listed", counted(all, "fault")),
        (all, _) => counted(all, "fault"),
    };
    out.line(format_args!(
        "{faults}; {}, {} and {} are sound",
        counted(found.units, "unit"),
        counted(found.checked_queue_entries, "queue entry"),
        counted(found.checked_index_entries, "index entry")
    ));
}
