use std::collections::BTreeSet;
use std::path::PathBuf;

use mqsilo::{Event, EventKind, JOBS_PREFIX, Store};
use mqsilo_workqueue::Job;
use serde_json::json;

use crate::help::help;
use crate::output::table::Align::{Left, Right};
use crate::output::table::Table;
use crate::output::{Output, counted, json_name, report};
use crate::status::Status;
use crate::{open, time::LocalClock};

/// Show a message's whole life: timers, transactions, retries, leases, and which groups have passed it
#[derive(clap::Args)]
#[command(after_help = help!("trace"))]
pub struct Trace {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// One of a message's keys, its UNIQ_KEY, or an offset message id
    #[arg(value_name = "KEY|ID")]
    key: String,
}

impl Trace {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::read_only(&self.store)?;
        let events = with_records_of_jobs(&store, store.trace(&self.key)?)?;
        let events = events.into_iter().map(|event| Step::new(event, &store));
        let mut events = events.collect::<mqsilo::Result<Vec<_>>>()?;
        events.dedup_by(|later, earlier| later.is_copy_of(earlier));
        if events.is_empty() {
            report::note(format_args!("no topic has a message with key or id `{}`", self.key));
            note_unnamed_losses(&store)?;
            return Ok(Status::NothingFound);
        }
        let is_all_lost = events.iter().all(|step| step.event.event == EventKind::Lost);
        let status = if is_all_lost { Status::NothingFound } else { Status::Done };
        if out.wants_json() {
            events.iter().try_for_each(|step| step.print_json(out))?;
            return Ok(status);
        }
        let clock = LocalClock::new();
        let mut table = Table::new([
            ("TIME", Left),
            ("EVENT", Left),
            ("TOPIC", Left),
            ("QUEUE", Right),
            ("OFFSET", Right),
            ("DETAILS", Left),
        ]);
        let has_several = events.iter().any(|step| step.event.uniq_key != events[0].event.uniq_key);
        for step @ Step { event, .. } in &events {
            let time = clock.show(event.store_timestamp);
            let details = details(step, has_several, &clock);
            table.row([&time, &step.name(), &event.topic, &event.queue_id, &event.queue_offset, &details]);
        }
        table.print(out);
        Ok(status)
    }
}

/// Adds the events of the records that work queues have written about the traced messages. Most of those records have
/// only the job's id, and so are not found by a key.
fn with_records_of_jobs(store: &Store, mut events: Vec<Event>) -> mqsilo::Result<Vec<Event>> {
    if !store.topics().iter().any(|topic| topic.starts_with(JOBS_PREFIX)) {
        return Ok(events);
    }
    let (mut ids, mut known) = (BTreeSet::new(), BTreeSet::new());
    for event in events.iter().filter(|event| event.event != EventKind::Lost) {
        let message = store.get(event.physical_offset)?;
        ids.extend(event.uniq_key.clone().or(message.map(|message| message.offset_msg_id().to_string())));
        known.insert(event.physical_offset);
    }
    for id in ids {
        let is_record = |event: &Event| event.topic.starts_with(JOBS_PREFIX) && event.uniq_key.as_ref() == Some(&id);
        events.extend(store.trace(&id)?.into_iter().filter(|it| is_record(it) && known.insert(it.physical_offset)));
    }
    events.sort_by_key(|event| event.physical_offset);
    Ok(events)
}

fn note_unnamed_losses(store: &Store) -> mqsilo::Result<()> {
    let unnamed = store.lost_messages()?.into_iter().filter(|lost| lost.keys.is_empty() && lost.uniq_key.is_none());
    let count = unnamed.fold(0, |count: u64, lost| count.saturating_add(lost.count));
    if count > 0 {
        let messages = counted(count, "message");
        report::note(format_args!("it may have been lost in a repair, which gave up {messages} with no readable key"));
    }
    Ok(())
}

struct Step {
    event: Event,
    /// The job in the event's message, if that message is a record that a work queue wrote.
    job: Option<Job>,
}

impl Step {
    fn new(mut event: Event, store: &Store) -> mqsilo::Result<Step> {
        let unit = if event.event == EventKind::Lost { None } else { store.get(event.physical_offset)? };
        let job = unit.and_then(Job::of_record);
        if let Some(job) = &job {
            event.due_timestamp = Some(job.due()).filter(|&due| due > event.store_timestamp);
            // Clear the lists of groups. A work queue's positions in its internal topic say nothing about the job's
            // progress.
            (event.passed_by, event.awaited_by) = Default::default();
        }
        for groups in [&mut event.passed_by, &mut event.awaited_by] {
            groups.retain(|group| !group.starts_with(JOBS_PREFIX));
        }
        Ok(Step { event, job })
    }

    fn name(&self) -> String {
        match self.job.as_ref().filter(|_| self.event.event != EventKind::DeadLetter) {
            Some(job) => format!("job_{}", job.state().name()),
            None => json_name(&self.event.event),
        }
    }

    /// Returns true if this step is only another copy of the job in `earlier`, with the same state. A work queue copies
    /// a waiting job from time to time, and the trace hides those copies.
    fn is_copy_of(&self, earlier: &Step) -> bool {
        let (Some(job), Some(other)) = (&self.job, &earlier.job) else { return false };
        (job.id(), job.state(), job.attempt(), job.due()) == (other.id(), other.state(), other.attempt(), other.due())
    }

    fn print_json(&self, out: &mut Output) -> anyhow::Result<()> {
        let Some(job) = &self.job else { return out.json_line(&self.event) };
        let mut line = serde_json::to_value(&self.event)?;
        line["event"] = json!(self.name());
        line["attempts"] = json!(job.attempt());
        line["last_error"] = json!(job.last_error());
        out.json_line(&line)
    }
}

fn details(Step { event, job }: &Step, with_id: bool, clock: &LocalClock) -> String {
    let groups = |what: &str, groups: &[String]| (!groups.is_empty()).then(|| format!("{what} {}", groups.join(", ")));
    let parts = [
        event.uniq_key.as_ref().filter(|_| with_id).map(|id| format!("id {id}")),
        (event.event == EventKind::Lost).then(|| "lost in a repair".to_owned()),
        event.real_topic.as_ref().map(|topic| format!("for {topic}")),
        event.due_timestamp.map(|due| format!("due {}", clock.show(due))),
        job.as_ref().filter(|job| job.attempt() > 0).map(|job| format!("attempt {}", job.attempt())),
        job.as_ref().and_then(Job::last_error).map(|error| format!("last error: {error}")),
        groups("passed by", &event.passed_by),
        groups("not yet by", &event.awaited_by),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
