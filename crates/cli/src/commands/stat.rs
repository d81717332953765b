mod prometheus;
pub(super) mod tables;
mod totals;
mod work_queues;

use std::collections::BTreeSet;
use std::path::PathBuf;

use mqsilo::{Stats, Store, Timestamp, is_system_group};
use serde::Serialize;

use self::prometheus::Metrics;
use self::totals::By;
use self::work_queues::WorkQueues;
use crate::filter::Scope;
use crate::help::help;
use crate::output::messages::{Printer, Style};
use crate::output::progress::LogProgress;
use crate::output::{Output, report};
use crate::status::Status;
use crate::time;
use crate::{names, open};

/// Show file sizes, queues, each group's lag and the numbers of jobs, or what fills the log
#[derive(clap::Args)]
#[command(after_help = help!("stat", "time"))]
pub struct Stat {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// Only this topic; repeat it for more
    #[arg(short, long = "topic", value_name = "TOPIC")]
    topics: Vec<String>,
    /// Only this consumer group, and the topics that it reads
    #[arg(long, value_name = "NAME", conflicts_with = "by")]
    group: Option<String>,
    /// Read the whole log, and add up messages and bytes
    #[arg(long, value_name = "WHAT")]
    by: Option<By>,
    /// With --by, only messages stored at or after this time
    #[arg(long, value_name = "TIME", value_parser = time::parse, requires = "by")]
    since: Option<Timestamp>,
    /// With --by, only messages stored at or before this time
    #[arg(long, value_name = "TIME", value_parser = time::parse, requires = "by")]
    until: Option<Timestamp>,
    /// Print metrics for Prometheus's textfile collector
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    stats: &'a Stats,
    system_topics: BTreeSet<&'a str>,
    system_groups: BTreeSet<&'a str>,
    #[serde(skip_serializing_if = "WorkQueues::is_empty")]
    work_queues: &'a WorkQueues,
}

impl Stat {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::read_only(&self.store)?;
        for topic in &self.topics {
            names::note_unknown_topic(&store, topic);
        }
        match self.by {
            Some(by) => self.print_totals(by, &store, out),
            None => self.print_stats(&store, out).map(|()| Status::Done),
        }
    }

    fn print_stats(&self, store: &Store, out: &mut Output) -> anyhow::Result<()> {
        let stats = store.stats()?;
        if let Some(error) = stats.groups_error.as_ref().filter(|_| self.group.is_some()) {
            anyhow::bail!("{error}");
        }
        let mut stats = self.narrowed(stats);
        let jobs = WorkQueues::take_from(&mut stats, store, |group, topic| {
            self.group.as_ref().is_none_or(|it| it == group)
                && (self.topics.is_empty() || self.topics.iter().any(|it| it == topic))
        });
        let whole = self.topics.is_empty() && self.group.is_none();
        if out.wants_json() {
            let topics = stats.queues.iter().map(|queue| queue.topic.as_str());
            let groups = stats.groups.iter().map(|position| position.group.as_str());
            let json = Json {
                stats: &stats,
                system_topics: topics.filter(|topic| jobs.is_system_topic(topic)).collect(),
                system_groups: groups.filter(|group| is_system_group(group)).collect(),
                work_queues: &jobs,
            };
            if stats.groups_error.is_none() {
                return out.json_line(&json);
            }
            // The groups could not be read, so print `null` for them. An empty list would claim that there are none.
            let mut json = serde_json::to_value(&json)?;
            json["groups"].take();
            out.json_line(&json)?;
        } else if self.prometheus {
            Metrics::new(store.path(), out).stats(&stats, &jobs, whole);
        } else {
            tables::print(&stats, &jobs, store.log_bytes(stats.log_start..stats.log_end)?, whole, out);
        }
        Ok(())
    }

    fn narrowed(&self, mut stats: Stats) -> Stats {
        if let Some(group) = &self.group {
            if let Some(unknown) = names::unknown_group(&stats.groups, group) {
                report::note(unknown);
            }
            stats.groups.retain(|position| position.group == *group);
            let read: BTreeSet<_> = stats.groups.iter().map(|position| &position.topic).collect();
            stats.queues.retain(|queue| read.contains(&queue.topic));
        }
        if !self.topics.is_empty() {
            stats.queues.retain(|queue| self.topics.contains(&queue.topic));
            stats.groups.retain(|position| self.topics.contains(&position.topic));
        }
        stats
    }

    fn print_totals(&self, by: By, store: &Store, out: &mut Output) -> anyhow::Result<Status> {
        let scope = Scope { topics: &self.topics, since: self.since, until: self.until };
        let mut totals = by.totals();
        // This printer prints no messages. It is only used to report and count damage.
        let mut printer = Printer::new(Style::Json);
        let mut progress = LogProgress::new("counting", store.log_range());
        for unit in store.scan(None) {
            match unit {
                Ok(message) => {
                    progress.reach(message.physical_offset());
                    if scope.contains(&message) {
                        totals.add(&message);
                    }
                }
                Err(error) => printer.skip(error)?,
            }
        }
        drop(progress);

        let rows = totals.into_rows();
        if out.wants_json() {
            totals::print_json(&rows, out)?;
        } else if self.prometheus {
            Metrics::new(store.path(), out).totals(by.name(), &rows);
        } else if rows.is_empty() {
            out.line("no messages");
        } else {
            totals::print_tables(by, &rows, out);
        }
        printer.count_lost_end(store);
        Ok(printer.finish(&self.store))
    }
}
