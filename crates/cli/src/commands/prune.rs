use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use mqsilo::{ErrorKind, JOBS_PREFIX, LossKind, Losses, Pruned, Retention};
use serde_json::json;

use crate::help::help;
use crate::output::{Output, counted, escape, losses, report};
use crate::retention::Limits;
use crate::status::Status;
use crate::{node_dir, open};

/// Drop the oldest files of the log, the queues and the index
#[derive(clap::Args)]
#[command(mut_group("limit", |limit| limit.required(true)))]
#[command(after_help = help!("prune", "given_up"))]
pub struct Prune {
    /// The store's directory. With the directory of a cluster's node, the running cluster is pruned
    store: PathBuf,
    #[command(flatten)]
    limits: Limits,
    /// Only list the files, and the messages that --drop-unread would give up
    #[arg(long)]
    dry_run: bool,
}

impl Prune {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let (path, retention) = (node_dir::store_of(&self.store)?, self.limits.retention());
        let is_in_cluster = path != self.store && path.join("mqsilo/cluster").is_dir();
        if !self.dry_run {
            check_is_supported(&path, &retention)?;
        }
        let store = if self.dry_run || is_in_cluster { open::read_only(&path)? } else { open::existing(&path)? };
        let mut given_up = Losses::default();
        let retention = if self.limits.drops_unread() {
            let log_start = store.prune_plan(&retention)?.log_start;
            given_up = store.losses_before(log_start)?;
            // Segments age while the losses are listed, and none may go that is not on the list.
            Retention::new().drop_before(log_start).drop_unread(true)
        } else {
            retention
        };
        let pruned = if self.dry_run {
            store.prune_plan(&retention)?
        } else if is_in_cluster {
            super::cluster::prune(&self.store, &store, &retention)?
        } else {
            store.prune(&retention)?
        };

        let files: Vec<_> = pruned.files.iter().map(|file| file.to_string_lossy()).collect();
        if !out.wants_json() {
            files.iter().for_each(|file| out.line(escape::one_line(file.as_bytes())));
        }
        losses::print(out, &given_up, if self.dry_run { "would give up" } else { "gave up" });
        if out.wants_json() {
            let bytes = pruned.bytes;
            let log_start = pruned.log_start;
            let held_by = &pruned.held_by;
            out.json_line(&json!({
                "dry_run": self.dry_run, "files": files, "bytes": bytes, "log_start": log_start, "held_by": held_by,
                "held_for": pruned.held_for, "held_in": pruned.held_in, "held_kind": pruned.held_kind,
                "given_up": given_up,
            }))?;
        } else {
            let (drop, start) = if self.dry_run { ("would drop", "would start") } else { ("dropped", "starts") };
            let count = counted(files.len() as u64, "file");
            let size = HumanBytes(pruned.bytes);
            out.line(format_args!("{drop} {count} ({size}); the log {start} at offset {}", pruned.log_start));
        }
        out.flush()?;
        if let Some(hold) = describe_hold(&pruned) {
            report::note(format_args!("more could go, but {hold}"));
        }
        store.close()?;
        Ok(Status::Done)
    }
}

/// Describes what prevented more of the log from being pruned, and how the user can override it. Returns `None` if
/// nothing did.
fn describe_hold(pruned: &Pruned) -> Option<String> {
    if let Some(message) = &pruned.held_for {
        let message = super::pending::describe(message);
        return Some(format!(
            "the broker still owes {message}; `mqsilo pending` lists all, and --drop-unread overrides that"
        ));
    }
    let (group, topic) = pruned.held_by.as_ref().zip(pruned.held_in.as_ref())?;
    if topic.strip_prefix(JOBS_PREFIX) == Some(group) {
        return Some(format!(
            "the work queue `{group}` still needs it; `mqsilo jobs` lists its jobs, and --drop-unread overrides that"
        ));
    }
    Some(match pruned.held_kind? {
        LossKind::Retry => format!(
            "retries wait for group `{group}` in topic `{topic}`; they stay until the group has read them or \
             `mqsilo delete-topic` has deleted the topic, and --drop-unread overrides that"
        ),
        LossKind::DeadLetter => format!(
            "group `{group}` has dead letters in topic `{topic}`; they stay until some group has read them, as with \
             `mqsilo read --group`, or `mqsilo delete-topic` has deleted the topic, and --drop-unread overrides that"
        ),
        _ => format!("group `{group}` has not read it; --drop-unread overrides that"),
    })
}

/// Plans the pruning on a read-only store, and fails if the store does not support it. This check comes first because
/// opening for writing runs recovery, and a refused command must change nothing. Other errors are ignored, because
/// recovery may fix their cause.
fn check_is_supported(store: &Path, retention: &Retention) -> mqsilo::Result<()> {
    match open::read_only_quietly(store).and_then(|store| store.prune_plan(retention)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(error),
        _ => Ok(()),
    }
}
