//! Prints a store's statistics in Prometheus's text format.

use std::fmt::Display;
use std::path::Path;

use mqsilo::{GroupStats, QueueStats, Stats, Total, TotalKey, is_system_group, is_system_topic};
use mqsilo_workqueue::Counts;

use super::work_queues::WorkQueues;
use crate::output::Output;
use crate::time;

pub struct Metrics<'a> {
    out: &'a mut Output,
    /// The label `store`, which is added to every sample. It keeps the series of different stores distinct, because the
    /// textfile collector rejects a series that appears in two files.
    store: String,
}

impl<'a> Metrics<'a> {
    pub fn new(store: &Path, out: &'a mut Output) -> Self {
        Metrics { out, store: label("store", store.display()) }
    }

    /// Prints the metrics for queues, groups and work queues. If `whole` is true, also prints the metrics for the
    /// commit log as a whole.
    pub fn stats(&mut self, stats: &Stats, jobs: &WorkQueues, whole: bool) {
        if whole {
            let (start, end) = (stats.log_start.get(), stats.log_end.get());
            for (name, help, value) in [
                ("log_start_offset", "Where the oldest segment starts.", start),
                ("log_end_offset", "The position after the last message.", end),
                ("log_bytes", "Bytes in the commit log.", end - start),
                ("log_segments", "Segments that hold messages.", stats.segments as u64),
            ] {
                self.gauge(name, help, [(String::new(), value)]);
            }
        }

        let queues =
            |value: fn(&QueueStats) -> u64| stats.queues.iter().map(move |it| (queue_labels(it, jobs), value(it)));
        self.gauge("queue_min_offset", "The offset of the oldest message.", queues(|queue| queue.min_offset.get()));
        self.gauge("queue_max_offset", "The offset of the next message.", queues(|queue| queue.max_offset.get()));

        let groups = |value: fn(&GroupStats) -> u64| stats.groups.iter().map(move |it| (group_labels(it), value(it)));
        self.gauge("group_position", "The offset that the group reads next.", groups(|group| group.position.get()));
        self.gauge("group_lag_messages", "Messages that the group has not read.", groups(|group| group.lag));
        let now = time::now();
        // Omit the sample if a group lags but the age of its oldest unread message is unknown. A zero would look like
        // no lag.
        let ages = stats.groups.iter().filter_map(|group| {
            let then = group.oldest_unread_timestamp.or((group.lag == 0).then_some(now))?;
            Some((group_labels(group), time::age(then, now).as_millis() as f64 / 1000.0))
        });
        self.gauge("group_lag_seconds", "The age of the oldest message that the group has not read.", ages);

        if !jobs.is_empty() {
            for (index, (name, help, _)) in Counts::default().gauges().into_iter().enumerate() {
                let sample = |(group, topic, counts): (_, _, &Counts)| {
                    (label("group", group) + &label("topic", topic), counts.gauges()[index].2)
                };
                self.gauge(name, help, jobs.iter().map(sample));
            }
        }
    }

    pub fn totals(&mut self, by: &str, rows: &[Total]) {
        let samples = |value: fn(&Total) -> u64| rows.iter().map(move |row| (total_labels(&row.key), value(row)));
        self.gauge(&format!("{by}_messages"), "Messages in the commit log.", samples(|row| row.messages));
        self.gauge(&format!("{by}_bytes"), "Bytes in the commit log.", samples(|row| row.bytes));
    }

    /// Prints a gauge with its help text and samples. Each sample is a string of labels, which must be empty or start
    /// with a comma, and a value.
    fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, impl Display)>) {
        self.out.line(format_args!("# HELP mqsilo_{name} {help}\n# TYPE mqsilo_{name} gauge"));
        for (labels, value) in samples {
            self.out.line(format_args!("mqsilo_{name}{{{}{labels}}} {value}", &self.store[1..]));
        }
    }
}

fn queue_labels(queue: &QueueStats, jobs: &WorkQueues) -> String {
    label("topic", &queue.topic)
        + &label("queue", queue.queue_id)
        + &label("system", jobs.is_system_topic(&queue.topic))
}

fn group_labels(group: &GroupStats) -> String {
    let system = label("system", is_system_group(&group.group));
    label("group", &group.group) + &label("topic", &group.topic) + &label("queue", group.queue_id) + &system
}

fn total_labels(key: &TotalKey) -> String {
    match key {
        TotalKey::Topic(topic) => label("topic", topic) + &label("system", is_system_topic(topic)),
        TotalKey::Producer(address) => label("producer", address),
        TotalKey::Hour(start) => label("hour", start.as_millis() / 1000),
        _ => String::new(),
    }
}

fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!(",{name}=\"{value}\"")
}
