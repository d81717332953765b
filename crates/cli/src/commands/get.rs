use std::path::PathBuf;

use anyhow::ensure;
use mqsilo::{MessageId, PhysicalOffset, Store, StoredMessage};

use crate::help::help;
use crate::output::messages::{Printer, Style, StyleArgs};
use crate::output::{Output, report};
use crate::status::Status;
use crate::{names, open};

/// Print the message at a physical offset, or with an id
#[derive(clap::Args)]
#[command(after_help = help!("get", "message"))]
pub struct Get {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// A physical offset, an offset message id or, with -t, a UNIQ_KEY
    id: String,
    /// The message's topic
    #[arg(short, long)]
    topic: Option<String>,
    #[command(flatten)]
    style: StyleArgs,
}

/// A parsed command-line id that gives the message's physical offset, either directly or inside an offset message id.
enum Location {
    Offset(PhysicalOffset),
    Id(MessageId),
}

impl Get {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        // Try an offset message id first, because one that has only decimal digits could also parse as an offset.
        let location = self.id.parse().map(Location::Id).ok().or(self
            .id
            .parse::<u64>()
            .ok()
            .map(|at| Location::Offset(at.into())));
        ensure!(
            location.is_some() || self.topic.is_some(),
            "`{}` is neither a physical offset nor an offset message id; for a UNIQ_KEY, add -t TOPIC",
            self.id
        );
        let store = open::without_queues(&self.store)?;
        let mut printer = Printer::new(self.style.or(Style::Fields, out));

        // If a topic is given, look the id up as a UNIQ_KEY first. A UNIQ_KEY can look like an offset message id, but
        // only a real UNIQ_KEY is in the index.
        if let Some(topic) = &self.topic {
            let has_id = |message: &StoredMessage| message.uniq_key().is_some_and(|id| id == self.id);
            printer.print_all(
                out,
                store.find(topic, &self.id).filter(|found| found.as_ref().map_or(true, has_id)),
                1,
            )?;
        }
        if let Some(location) = location.as_ref().filter(|_| printer.printed() == 0) {
            printer.print_all(out, self.message_at(&store, location).transpose(), 1)?;
        }
        match (printer.printed(), printer.finish(&self.store)) {
            (0, Status::Done) => {
                report::note(self.why_not_found(&store, location));
                if let Some(topic) = &self.topic {
                    names::note_unknown_topic(&open::read_only_quietly(&self.store)?, topic);
                }
                Ok(Status::NothingFound)
            }
            (_, status) => Ok(status),
        }
    }

    fn message_at(&self, store: &Store, location: &Location) -> mqsilo::Result<Option<StoredMessage>> {
        let message = match location {
            Location::Offset(offset) => store.get(*offset)?,
            // Compare the whole id, so that an id from another broker does not match the message at the same offset in
            // this store.
            Location::Id(id) => store.get(id.physical_offset())?.filter(|message| message.offset_msg_id() == *id),
        };
        Ok(message.filter(|message| self.topic.as_ref().is_none_or(|topic| topic == message.topic())))
    }

    fn why_not_found(&self, store: &Store, location: Option<Location>) -> String {
        let log = store.log_range();
        match (&self.topic, location) {
            (None, Some(Location::Offset(at))) => {
                format!("no message starts at offset {at}; the log runs from {} to {}", log.start, log.end)
            }
            (None, Some(Location::Id(id))) => format!(
                "no message here was stored by {} at offset {}; if the id is a UNIQ_KEY, add -t TOPIC",
                id.store_host(),
                id.physical_offset()
            ),
            (topic, _) => format!("topic `{}` has no message with id {}", topic.as_deref().unwrap_or(""), self.id),
        }
    }
}
