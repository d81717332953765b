//! Notices that the log holds less than the other files say it did.

use segment::SegmentDir;

use crate::disk::inventory::{Condition, Inventory};
use crate::{Error, ErrorKind, PhysicalOffset, Result};

/// What shows without reading the log.
pub(super) fn warnings(inventory: &Inventory) -> Vec<String> {
    let log = &inventory.log;
    let mut warnings = inventory.paths.layout.warnings();
    let damage = inventory.state_damage.iter();
    let risk = if inventory.state.is_none() { "; deleted topics may come back" } else { "" };
    warnings.extend(damage.map(|damage| format!("{damage}, and is ignored{risk}")));
    warnings.extend(log.strays().map(|path| format!("{}: this is not a segment, and is ignored", path.display())));
    for pair in inventory.segments.windows(2).filter(|pair| pair[0].end < pair[1].start) {
        let path = log.path_of(pair[0].end);
        warnings.push(format!(
            "{}: the log is missing from offset {} to {}",
            path.display(),
            pair[0].end,
            pair[1].start
        ));
    }
    warnings
}

/// A writer would fit queues, index, positions and deletions to an empty log, and they would not come back with it.
pub(super) fn lost_log(inventory: &Inventory) -> Result<Option<Error>> {
    let cause = "the log has no segment, though the store has held messages. Mount or restore it before writing; if it \
                 is lost for good, move the store's directory aside and start a new store";
    let is_lost = inventory.segments.is_empty() && had_log(inventory)?;
    Ok(is_lost.then(|| Error::in_file(ErrorKind::Damaged, &inventory.paths.log(), cause)))
}

fn had_log(inventory: &Inventory) -> Result<bool> {
    if inventory.state.as_ref().is_some_and(|state| state.queues_end.get() > 0) {
        return Ok(true);
    }
    // Before the first checkpoint, a power cut can keep a queue's file and lose the first segment.
    if inventory.condition != Condition::Closed && inventory.current_state().is_some() {
        return Ok(false);
    }
    for (topic, id) in &inventory.queue_dirs {
        if !SegmentDir::new(inventory.paths.queue(topic, *id), "").list()?.files.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `former_end` is how far the queues say that a log reached which now ends at `end`.
pub(super) fn lost_end_warning(
    inventory: &Inventory,
    end: PhysicalOffset,
    former_end: Option<PhysicalOffset>,
) -> Option<String> {
    let recorded = inventory.state.as_ref().map(|state| state.queues_end);
    let former = former_end.max(recorded).filter(|&former| end < former && !inventory.segments.is_empty())?;
    Some(format!(
        "{}: the log ends at offset {end}, though the other files say that it reached at least {former}; the messages \
         after that are lost, and their offsets are used again",
        inventory.log.path_of(end).display()
    ))
}
