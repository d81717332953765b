use std::path::PathBuf;

use anyhow::bail;
use serde_json::json;

use crate::help::help;
use crate::output::Output;
use crate::status::Status;
use crate::{costs, names, open};

/// Delete a topic: its queues, and its groups' positions
#[derive(clap::Args)]
#[command(after_help = help!("delete_topic"))]
pub struct DeleteTopic {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The topic to delete
    #[arg(short, long)]
    topic: String,
}

impl DeleteTopic {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let topic = &self.topic;
        let store = open::existing(&self.store)?;
        let unknown = if store.delete_topic(topic)? { None } else { names::unknown_topic(&store, topic) };
        store.close()?;
        if let Some(unknown) = unknown {
            bail!(unknown);
        }
        costs::warn_of_deleting(topic);
        if out.wants_json() {
            out.json_line(&json!({ "topic": topic }))?;
        } else {
            out.line(format_args!("deleted topic {topic}"));
        }
        Ok(Status::Done)
    }
}
