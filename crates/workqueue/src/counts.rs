//! The numbers of a queue's jobs, and their form as Prometheus gauges.

use std::time::Duration;

use crate::{Result, WorkQueue};

/// The number of jobs that a work queue has in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The number of jobs that are due, and are waiting for a worker or for their ordering key. A message that repeats
    /// the id of an open job counts too, until the queue reaches it in the topic and drops it.
    pub ready: u64,
    /// The number of jobs that are leased to workers.
    pub leased: u64,
    /// The number of jobs that are not yet due, including those waiting for a retry.
    pub scheduled: u64,
    /// The number of dead letters that can be redriven.
    pub dead: u64,
    /// How long the oldest ready job has been due, or `None` if no job is ready.
    pub oldest_ready_age: Option<Duration>,
}

impl Counts {
    /// Returns the name, the help text and the value of each gauge. The names lack the prefix `mqsilo_`.
    pub fn gauges(&self) -> [(&'static str, &'static str, f64); 5] {
        let age = self.oldest_ready_age.unwrap_or_default().as_millis() as f64 / 1000.0;
        [
            ("jobs_ready", "Jobs that are due and wait for a worker.", self.ready as f64),
            ("jobs_leased", "Jobs that workers hold.", self.leased as f64),
            ("jobs_scheduled", "Jobs that are not due yet.", self.scheduled as f64),
            ("jobs_dead", "Dead letters that can be retried.", self.dead as f64),
            ("jobs_oldest_ready_seconds", "How long the oldest ready job has been due.", age),
        ]
    }
}

/// Returns the [gauges](Counts::gauges) of some work queues in Prometheus's text format, with the labels `group` and
/// `topic`.
///
/// # Errors
/// Fails if the store cannot be read.
pub fn prometheus<'a>(queues: impl IntoIterator<Item = &'a WorkQueue>) -> Result<String> {
    let mut texts = Counts::default()
        .gauges()
        .map(|(name, help, _)| format!("# HELP mqsilo_{name} {help}\n# TYPE mqsilo_{name} gauge\n"));
    for queue in queues {
        // A group's name has no special characters, but a topic that a broker created can have any.
        let topic = queue.topic().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        for (text, (name, _, value)) in texts.iter_mut().zip(queue.counts()?.gauges()) {
            *text += &format!("mqsilo_{name}{{group=\"{}\",topic=\"{topic}\"}} {value}\n", queue.group());
        }
    }
    Ok(texts.concat())
}
