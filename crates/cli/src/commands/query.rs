use std::path::PathBuf;

use mqsilo::{Find, Timestamp};

use crate::help::help;
use crate::output::messages::{Printer, Style, StyleArgs};
use crate::output::{Output, report};
use crate::status::Status;
use crate::time;
use crate::{names, open};

/// Print the newest message with a key, or more of them, newest first
#[derive(clap::Args)]
#[command(after_help = help!("query", "message", "time"))]
pub struct Query {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The topic to search
    #[arg(short, long)]
    topic: String,
    /// One of a message's keys, or its UNIQ_KEY
    #[arg(short, long)]
    key: String,
    /// Only messages stored at or before this time
    #[arg(long, alias = "until", value_name = "TIME", value_parser = time::parse)]
    at: Option<Timestamp>,
    /// Only messages stored at or after this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// Print up to this many messages
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    max: u64,
    /// Print every message that matches
    #[arg(long, conflicts_with = "max")]
    all: bool,
    #[command(flatten)]
    style: StyleArgs,
}

impl Query {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::without_queues(&self.store)?;
        let mut found = store.find(&self.topic, &self.key);
        found = self.at.into_iter().fold(found, Find::at);
        found = self.since.into_iter().fold(found, Find::since);

        let mut printer = Printer::new(self.style.or(Style::Line, out));
        printer.print_all(out, found, if self.all { u64::MAX } else { self.max })?;
        match (printer.printed(), printer.finish(&self.store)) {
            (0, Status::Done) => {
                let when = if self.at.or(self.since).is_some() { " in that time" } else { "" };
                report::note(format_args!("topic `{}` has no message with key `{}`{when}", self.topic, self.key));
                let store = open::read_only_quietly(&self.store)?;
                names::note_unknown_topic(&store, &self.topic);
                if let Some(event) = store.trace(&self.key)?.iter().find(|event| event.topic != self.topic) {
                    let command = format!("mqsilo trace {} {}", self.store.display(), self.key);
                    report::note(format_args!("topic `{}` has one; `{command}` shows its life", event.topic));
                }
                Ok(Status::NothingFound)
            }
            (_, status) => Ok(status),
        }
    }
}
