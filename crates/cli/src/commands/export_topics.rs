mod hazards;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::bail;
use mqsilo::{BrokerTopics, Options, is_system_topic};
use serde_json::json;

use self::hazards::{Finding, Version};
use crate::help::help;
use crate::open;
use crate::output::table::Align::{Left, Right};
use crate::output::table::Table;
use crate::output::{Output, report};
use crate::status::Status;

/// Write RocketMQ's config/topics.json, so that a broker serves the store's topics
#[derive(clap::Args)]
#[command(after_help = help!("export_topics"))]
pub struct ExportTopics {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// Check only for this version of the broker and its clients [default: both]
    #[arg(long, value_name = "VERSION")]
    rocketmq: Option<Version>,
    /// Warn instead of refusing if a broker or its clients would mishandle the store
    #[arg(long)]
    force: bool,
}

impl ExportTopics {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        self.check_hazards()?;
        // Open the store for writing to take its lock. That keeps out a broker, which would overwrite `topics.json`
        // with its in-memory state.
        let store = open::existing(&self.store)?;
        let mut needed = BTreeMap::new();
        for queue in store.queues()? {
            // Skip system topics. A broker creates those itself, and an entry in the file would override its settings.
            if !is_system_topic(&queue.topic) {
                let queues = needed.entry(queue.topic).or_insert(0);
                *queues = queue.queue_id.saturating_add(1).max(*queues);
            }
        }
        let config = self.store.join("config");
        let mut file = BrokerTopics::read(&config)?.unwrap_or_default();
        let mut changes = Vec::new();
        for (topic, &queues) in &needed {
            changes.push((
                topic,
                match file.read_queues(topic) {
                    None => "added",
                    Some(served) if served < queues => "widened",
                    Some(_) => "kept",
                },
            ));
            file.serve(topic, queues);
        }
        if changes.iter().any(|&(_, change)| change != "kept") {
            file.write(&config)?;
        }
        store.close()?;
        if let Some(file) = mqsilo::move_positions_for_broker(&self.store, &open::configured(Options::new())?)? {
            report::note(format_args!(
                "moved the groups' positions to {}, where this broker reads them",
                file.display()
            ));
        }

        let mut table = Table::new([("TOPIC", Left), ("QUEUES", Right), ("ENTRY", Left)]);
        for (topic, change) in changes {
            let queues = file.read_queues(topic).unwrap_or_default();
            if out.wants_json() {
                out.json_line(&json!({ "topic": topic, "queues": queues, "entry": change }))?;
            }
            table.row([topic, &queues, &change]);
        }
        if !out.wants_json() {
            table.print(out);
        }
        Ok(Status::Done)
    }

    /// Fails if the store contains anything that a broker or its clients would mishandle, or only warns with `--force`.
    /// The store is opened read-only, so that a refusal changes nothing.
    fn check_hazards(&self) -> anyhow::Result<()> {
        let findings = hazards::find(&open::read_only_quietly(&self.store)?, self.rocketmq)?;
        if self.force || findings.is_empty() {
            findings.iter().for_each(report::warning);
            return Ok(());
        }
        findings.iter().for_each(report::error);
        let is_5_5_safe = findings.iter().all(Finding::is_only_in_4_9);
        let hint = if is_5_5_safe { "give --rocketmq 5.5 if no broker or client is older, or " } else { "give " };
        bail!("nothing was exported; {hint}--force to export all the same")
    }
}
