//! Makes the plan for a recovery, without changing anything.

use indexfile::Survey;

use super::plan::Plan;
use super::{foreign, loss, own};
use crate::disk::inventory::Inventory;
use crate::{Options, Result};

pub(super) fn plan(inventory: &Inventory, options: &Options, rebuild_queues: bool) -> Result<(Plan, Survey)> {
    let mut warnings = loss::warnings(inventory);
    let survey = survey(inventory, options, &mut warnings)?;
    let mut plan = Plan::new(inventory, options, inventory.sizes(survey.geometry()), warnings);
    match inventory.current_state() {
        Some(state) if own::still_holds(state, inventory)? => own::plan(&mut plan, state, inventory, &survey)?,
        _ => foreign::plan(&mut plan, inventory, &survey, options.is_writable())?,
    }
    plan.catalog.drop_unadmitted();
    plan.former_ends.retain(|(topic, ..)| plan.catalog.admits(topic));
    let start = inventory.log.start();
    plan.queues_from = if rebuild_queues { start } else { plan.queues_from.max(start) };
    plan.index_from = plan.index_from.max(start);
    plan.index_files = survey.rewind(std::mem::take(&mut plan.index_files), plan.index_from)?;
    for (.., queue) in plan.catalog.queues() {
        if queue.last_physical_offset().is_some_and(|last| last >= plan.queues_from) {
            queue.rewind(plan.queues_from)?;
        }
    }
    plan.report.replayed_from = plan.queues_from.min(plan.index_from);
    Ok((plan, survey))
}

fn survey(inventory: &Inventory, options: &Options, warnings: &mut Vec<String>) -> Result<Survey> {
    let index_options = inventory.index_options(options);
    match index_options.survey(inventory.paths.index()) {
        // A reader changes nothing, so it can do without the files, and index the log in memory.
        Err(cause) if cause.kind() == indexfile::ErrorKind::Unsupported && !options.is_writable() => {
            warnings.push(format!("{cause}; until then, the whole log is read on each opening"));
            Ok(index_options.survey(inventory.paths.staging().join("no-index"))?)
        }
        other => Ok(other?),
    }
}
