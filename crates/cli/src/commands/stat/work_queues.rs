//! Counts the jobs of a store's work queues, and sets their internal topics and positions apart from the user's.

use mqsilo::{JOBS_PREFIX, Stats, Store, is_system_topic};
use mqsilo_workqueue::{Counts, StoredQueue};
use serde::Serialize;
use serde_json::json;

use crate::output::report;

const DEAD_PREFIX: &str = "%DLQ%";

pub struct WorkQueues {
    /// The groups of all work queues.
    groups: Vec<String>,
    /// The group, the topic and the counts of each work queue that is shown.
    shown: Vec<(String, String, Counts)>,
}

impl WorkQueues {
    /// Counts the jobs of the work queues whose group and topic `is_shown` accepts. Removes from `stats` the positions
    /// with which work queues keep track of their jobs, because a job that is not due yet would look like lag there.
    ///
    /// A work queue that cannot be read gets a warning, so that the other statistics stay available.
    pub fn take_from(stats: &mut Stats, store: &Store, is_shown: impl Fn(&str, &str) -> bool) -> Self {
        let all = if stats.groups_error.is_some() { Ok(Vec::new()) } else { StoredQueue::all(store) };
        let all = all.inspect_err(|error| report::warning(format_args!("cannot list the work queues: {error}")));
        let mut this = Self { groups: Vec::new(), shown: Vec::new() };
        for queue in all.unwrap_or_default() {
            let (group, topic) = (queue.group().to_owned(), queue.topic().to_owned());
            match is_shown(&group, &topic).then(|| queue.counts()) {
                Some(Ok(counts)) => this.shown.push((group.clone(), topic, counts)),
                Some(Err(error)) => report::warning(format_args!("cannot count the jobs of `{group}`: {error}")),
                None => {}
            }
            this.groups.push(group);
        }
        stats.groups.retain(|it| this.owner_of(&it.group).is_none() && this.owner_of(&it.topic) != Some(&it.group));
        this
    }

    /// Returns the work queue to which an internal topic or group belongs.
    fn owner_of(&self, name: &str) -> Option<&String> {
        let group = name.strip_prefix(JOBS_PREFIX).or(name.strip_prefix(DEAD_PREFIX))?;
        self.groups.iter().find(|known| *known == group)
    }

    /// Returns true for a broker's own topic, and for a work queue's records and dead letters.
    pub fn is_system_topic(&self, topic: &str) -> bool {
        is_system_topic(topic) || self.owner_of(topic).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.shown.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, &Counts)> {
        self.shown.iter().map(|(group, topic, counts)| (group.as_str(), topic.as_str(), counts))
    }
}

impl Serialize for WorkQueues {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter().map(|(group, topic, counts)| {
            let Counts { ready, leased, scheduled, dead, oldest_ready_age, .. } = counts;
            json!({
                "group": group, "topic": topic, "ready": ready, "leased": leased, "scheduled": scheduled, "dead": dead,
                "oldest_ready_seconds": oldest_ready_age.map(|age| age.as_millis() as f64 / 1000.0),
            })
        }))
    }
}
