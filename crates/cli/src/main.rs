//! The `mqsilo` command, which parses arguments, calls the `mqsilo` libraries, and prints JSON or tables.

mod body;
mod commands;
mod costs;
mod filter;
mod help;
mod input;
mod interrupt;
mod names;
mod node_dir;
mod open;
mod output;
mod retention;
mod size;
mod status;
mod time;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;
use crate::output::{Output, report};
use crate::status::Status;

/// Append to, read, check and repair a message store in Apache RocketMQ's format
#[derive(Parser)]
#[command(name = "mqsilo", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON Lines instead of human-readable text
    #[arg(long, global = true, display_order = 900)]
    json: bool,
    /// Take the log's paths, the file sizes and the delay levels from a broker's configuration
    #[arg(long, global = true, value_name = "FILE", display_order = 901)]
    broker_conf: Option<PathBuf>,
}

const AFTER_HELP: &str = "\
Examples:
  mqsilo append data orders.jsonl
  mqsilo read data -t orders
  mqsilo query data -t orders -k order-17

Run `mqsilo COMMAND --help` for a command's details and JSON keys.

Exit codes:
  0             success
  1             nothing was found, damage or a difference was found, or work is left to do
  2             the command could not do its job, for example because of bad input or an I/O error
  128 + signal  a signal stopped append, read or send before it had finished";

fn main() -> ExitCode {
    let status = run(Cli::parse()).unwrap_or_else(|error| {
        report::failure(&error);
        Status::Failed
    });
    status.into()
}

fn run(cli: Cli) -> anyhow::Result<Status> {
    if let Some(path) = cli.broker_conf {
        open::use_broker_conf(path);
    }
    let mut out = Output::stdout(cli.json)?;
    let outcome = cli.command.run(&mut out);
    // Flush before checking the outcome, because output that was produced before a failure is still valid.
    let flushed = out.flush();
    let status = outcome?;
    flushed.map(|()| status)
}
