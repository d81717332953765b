use std::collections::BTreeMap;
use std::path::PathBuf;

use mqsilo::{PendingKind, PhysicalOffset, Store, Timestamp};
use mqsilo_workqueue::{OpenJob, open_jobs};
use serde::Serialize;

use crate::help::help;
use crate::output::table::Align::{Left, Right};
use crate::output::table::Table;
use crate::output::{Output, json_name, report};
use crate::status::Status;
use crate::{open, time::LocalClock};

const MAX_JOBS: usize = 100_000;

/// List what a broker or a work queue still has to deliver or resolve
#[derive(clap::Args)]
#[command(after_help = help!("pending"))]
pub struct Pending {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
}

#[derive(Serialize)]
struct Row {
    kind: String,
    topic: String,
    keys: Vec<String>,
    uniq_key: Option<String>,
    due_timestamp: Option<Timestamp>,
    group: Option<String>,
    physical_offset: PhysicalOffset,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempts: Option<u32>,
}

impl From<mqsilo::Pending> for Row {
    fn from(message: mqsilo::Pending) -> Row {
        let mqsilo::Pending { kind, topic, keys, uniq_key, due_timestamp, group, physical_offset, .. } = message;
        Row { kind: json_name(&kind), topic, keys, uniq_key, due_timestamp, group, physical_offset, attempts: None }
    }
}

impl From<OpenJob> for Row {
    fn from(OpenJob { group, topic, id, keys, state, attempts, due, physical_offset, .. }: OpenJob) -> Row {
        Row {
            kind: format!("job_{}", state.name()),
            topic,
            keys,
            uniq_key: Some(id),
            due_timestamp: Some(due),
            group: Some(group),
            physical_offset,
            attempts: Some(attempts),
        }
    }
}

impl Pending {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::read_only(&self.store)?;
        let (owed, hidden) = store.visible_pending()?;
        let mut pending = Vec::from_iter(owed.into_iter().map(Row::from));
        pending.extend(soonest_jobs(&store)?.into_iter().map(Row::from));
        pending.sort_by_key(|message| message.due_timestamp);
        if pending.is_empty() {
            if hidden.is_none() {
                report::note("nothing is pending");
            }
        } else if out.wants_json() {
            pending.iter().try_for_each(|message| out.json_line(message))?;
        } else {
            let clock = LocalClock::new();
            let mut table =
                Table::new([("KIND", Left), ("DUE", Left), ("TOPIC", Left), ("OFFSET", Right), ("KEYS", Left)]);
            for message in &pending {
                let due = message.due_timestamp.map_or_else(|| "-".to_owned(), |due| clock.show(due));
                table.row([&message.kind, &due, &message.topic, &message.physical_offset, &message.keys.join(" ")]);
            }
            table.print(out);
        }
        out.flush()?;
        match hidden {
            Some(error) if error.kind() == mqsilo::ErrorKind::Damaged => {
                report::warning(error);
                Ok(Status::DamageFound)
            }
            Some(error) => Err(error.into()),
            None => Ok(Status::Done),
        }
    }
}

/// Returns up to [`MAX_JOBS`] unfinished jobs with the earliest due times, and prints a note if there are more. The
/// limit exists because a work queue can hold far more jobs than fit in memory.
fn soonest_jobs(store: &Store) -> anyhow::Result<Vec<OpenJob>> {
    let (mut soonest, mut left_out) = (BTreeMap::new(), 0u64);
    for job in open_jobs(store) {
        let job = job?;
        soonest.insert((job.due, job.physical_offset), job);
        if soonest.len() > MAX_JOBS {
            soonest.pop_last();
            left_out += 1;
        }
    }
    if left_out > 0 {
        report::note(format_args!("{left_out} more jobs are due later, and are not listed"));
    }
    Ok(soonest.into_values().collect())
}

/// Describes a pending message as a noun phrase, for use inside a longer message to the user.
pub fn describe(message: &mqsilo::Pending) -> String {
    let kind = match message.kind {
        PendingKind::Timer => "a timer",
        PendingKind::Delay => "a delayed message",
        PendingKind::Transaction => "an open transaction",
        PendingKind::Pop => "a popped message",
        _ => "a message",
    };
    let key =
        message.keys.first().or(message.uniq_key.as_ref()).map(|key| format!(" with key `{key}`")).unwrap_or_default();
    format!("{kind} for topic `{}`{key}, at offset {}", message.topic, message.physical_offset)
}
