use std::path::PathBuf;

use mqsilo::Options;

use crate::help::help;
use crate::open::{self, FileSizes};
use crate::output::{Output, escape, losses, progress, report};
use crate::status::Status;

/// Plan the repair of a damaged store, or carry it out
#[derive(clap::Args)]
#[command(after_help = help!("repair", "given_up"))]
pub struct Repair {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// Take the writer's lock and make the changes
    #[arg(long)]
    apply: bool,
    /// Take lost messages, a longer tail and lost positions from this replica or backup
    #[arg(long, value_name = "OTHER", value_parser = crate::node_dir::store_parser())]
    from: Option<PathBuf>,
    #[command(flatten)]
    sizes: FileSizes,
}

impl Repair {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let options = self.sizes.added_to(open::configured(Options::new())?);
        let repair = if self.apply {
            mqsilo::Repair::prepare(&self.store, &options, progress::through_log("preparing"))
        } else {
            mqsilo::Repair::plan_with(&self.store, &options, progress::through_log("planning"))
        }?;
        let repair = self.from.iter().try_fold(repair, mqsilo_backup::repair_from)?;
        repair.verification().warnings.iter().for_each(report::warning);
        repair.check_is_allowed()?;
        for step in repair.steps() {
            if out.wants_json() {
                out.json_line(step)?;
            } else {
                out.line(escape::one_line(step.to_string()));
            }
        }
        losses::print(out, repair.given_up(), if self.apply { "giving up" } else { "would give up" });
        out.flush()?;
        if self.apply {
            repair.apply(progress::through_log("repairing"))?;
        }
        let (summary, status) = match (repair.steps(), self.apply) {
            ([], _) if repair.verification().fault_count > 0 => {
                repair.verification().faults.iter().for_each(|fault| report::warning(fault.to_string()));
                ("no step would mend these faults; the messages stay in the log".to_owned(), Status::Done)
            }
            ([], _) => ("there is nothing to repair".to_owned(), Status::Done),
            (_, false) => ("nothing was changed; --apply takes these steps".to_owned(), Status::DamageFound),
            (_, true) => (format!("repaired; what was replaced is in {}", repair.saved_dir().display()), Status::Done),
        };
        if out.wants_json() {
            report::note(summary);
        } else {
            out.line(escape::one_line(summary));
        }
        Ok(status)
    }
}
