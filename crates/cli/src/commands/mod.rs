//! The subcommands. Each has a module with its arguments and its `run` method.

mod append;
mod backup;
mod bench;
#[cfg_attr(not(feature = "cluster"), path = "no_cluster.rs")]
mod cluster;
mod completions;
mod delete_topic;
mod diff;
mod dump;
mod export_topics;
mod get;
mod inspect;
mod jobs;
mod pending;
mod prune;
mod query;
mod read;
mod redrive;
mod repair;
mod reset_group;
mod restore;
mod send;
mod stat;
mod trace;
mod verify;

use crate::output::Output;
use crate::status::Status;

#[derive(clap::Subcommand)]
pub enum Command {
    Append(append::Append),
    Read(read::Read),
    Query(query::Query),
    Get(get::Get),
    Trace(trace::Trace),
    Pending(pending::Pending),
    Dump(dump::Dump),
    Stat(stat::Stat),
    Inspect(inspect::Inspect),
    Verify(verify::Verify),
    Repair(repair::Repair),
    Backup(backup::Backup),
    Restore(restore::Restore),
    Diff(diff::Diff),
    Send(send::Send),
    Cluster(cluster::Cluster),
    Prune(prune::Prune),
    ResetGroup(reset_group::ResetGroup),
    Jobs(jobs::Jobs),
    Redrive(redrive::Redrive),
    DeleteTopic(delete_topic::DeleteTopic),
    ExportTopics(export_topics::ExportTopics),
    Bench(bench::Bench),
    Completions(completions::Completions),
}

impl Command {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        match self {
            Command::Append(command) => command.run(out),
            Command::Read(command) => command.run(out),
            Command::Query(command) => command.run(out),
            Command::Get(command) => command.run(out),
            Command::Trace(command) => command.run(out),
            Command::Pending(command) => command.run(out),
            Command::Dump(command) => command.run(out),
            Command::Stat(command) => command.run(out),
            Command::Inspect(command) => command.run(out),
            Command::Verify(command) => command.run(out),
            Command::Repair(command) => command.run(out),
            Command::Backup(command) => command.run(out),
            Command::Restore(command) => command.run(out),
            Command::Diff(command) => command.run(out),
            Command::Send(command) => command.run(out),
            Command::Cluster(command) => command.run(out),
            Command::Prune(command) => command.run(out),
            Command::ResetGroup(command) => command.run(out),
            Command::Jobs(command) => command.run(out),
            Command::Redrive(command) => command.run(out),
            Command::DeleteTopic(command) => command.run(out),
            Command::ExportTopics(command) => command.run(out),
            Command::Bench(command) => command.run(out),
            Command::Completions(command) => Ok(command.run(out)),
        }
    }
}
