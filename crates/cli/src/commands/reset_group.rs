use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::ArgGroup;
use mqsilo::ResetTo;

use super::stat;
use crate::help::help;
use crate::output::Output;
use crate::status::Status;
use crate::time;
use crate::{costs, names, open};

/// Move a consumer group's position in a topic, or remove the group
#[derive(clap::Args)]
#[command(group(ArgGroup::new("target").required(true)))]
#[command(after_help = help!("reset_group", "time"))]
pub struct ResetGroup {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The consumer group
    #[arg(long, value_name = "NAME")]
    group: String,
    /// The topic in which to move the group
    #[arg(short, long, required_unless_present = "remove")]
    topic: Option<String>,
    /// Move only in this queue
    #[arg(short, long, value_name = "ID")]
    queue: Option<u32>,
    /// Move to `start`, `end`, or the first message stored at or after a TIME
    #[arg(long, group = "target", value_name = "start|end|TIME", value_parser = parse_target)]
    to: Option<ResetTo>,
    /// Move to this queue offset
    #[arg(short, long, group = "target", value_name = "N", requires = "queue")]
    offset: Option<u64>,
    /// Forget the group in every topic, so that it no longer holds back `prune`
    #[arg(long, group = "target", conflicts_with_all = ["topic", "queue"])]
    remove: bool,
}

fn parse_target(text: &str) -> Result<ResetTo, String> {
    match text {
        "start" => Ok(ResetTo::Start),
        "end" => Ok(ResetTo::End),
        time => time::parse(time).map(ResetTo::Time).map_err(|expected| format!("{expected}, or start or end")),
    }
}

impl ResetGroup {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::existing(&self.store)?;
        let group = store.group(&self.group)?;
        let before = store.stats()?;
        match (&self.topic, self.to.or(self.offset.map(|offset| ResetTo::Offset(offset.into())))) {
            (Some(topic), Some(to)) => {
                if let Some(unknown) = names::unknown_topic(&store, topic) {
                    bail!(unknown);
                }
                if let Some(id) = self.queue {
                    let has_queue = before.queues.iter().any(|queue| queue.topic == *topic && queue.queue_id == id);
                    ensure!(
                        has_queue,
                        "topic `{topic}` has no queue {id}; `mqsilo stat {}` lists them",
                        self.store.display()
                    );
                }
                group.reset(topic, self.queue, to)?;
                names::note_new_group(&before.groups, &self.group);
                costs::warn_of_moving(&self.group, [topic.as_str()]);
            }
            _ => {
                if let Some(unknown) = names::unknown_group(&before.groups, &self.group) {
                    bail!(unknown);
                }
                group.clone().remove()?;
                let known = before.groups.iter().filter(|known| known.group == self.group);
                costs::warn_of_moving(&self.group, known.map(|known| known.topic.as_str()));
            }
        }
        let mut positions = store.stats()?.groups;
        positions.retain(|row| row.group == self.group && Some(&row.topic) == self.topic.as_ref());
        positions.retain(|row| group.position(&row.topic, row.queue_id).is_some());
        store.close()?;

        if out.wants_json() {
            positions.iter().try_for_each(|position| out.json_line(position))?;
        } else if self.remove {
            out.line(format_args!("removed group {}", self.group));
        } else {
            stat::tables::groups("GROUP", &positions).print(out);
        }
        Ok(Status::Done)
    }
}
