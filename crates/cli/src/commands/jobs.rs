use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use clap::ArgGroup;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mqsilo::{Store, Timestamp};
use mqsilo_workqueue::{Filter, Job, JobState, Priority, StoredQueue};
use serde_json::json;

use crate::help::help;
use crate::output::table::Align::{Left, Right};
use crate::output::table::Table;
use crate::output::{Output, counted, losses, report};
use crate::status::Status;
use crate::time::LocalClock;
use crate::{body, open, time};

const STATES: [JobState; 5] =
    [JobState::Scheduled, JobState::Ready, JobState::Waiting, JobState::Leased, JobState::Dead];
const PRIORITIES: [Priority; 3] = [Priority::High, Priority::Normal, Priority::Low];
/// The default number of rows of the table, which is held in memory.
const TABLE_ROWS: usize = 1000;

/// List a work queue's jobs, or retry, cancel or discard them
#[derive(clap::Args)]
#[command(group(ArgGroup::new("selection").multiple(true)))]
#[command(group(ArgGroup::new("action").requires("selection").requires("group").conflicts_with("limit")))]
#[command(after_help = help!("jobs", "time"))]
pub struct Jobs {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// Only the work queue of this group; --retry, --cancel and --discard require it
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Only the job with this id
    #[arg(long, group = "selection")]
    id: Option<String>,
    /// Only jobs in this state; repeat it for more
    #[arg(long = "state", group = "selection", value_name = "STATE", value_parser = one_of(&STATES, JobState::name))]
    states: Vec<JobState>,
    /// Only jobs with this key
    #[arg(short, long, group = "selection")]
    key: Option<String>,
    /// Only jobs with this tag
    #[arg(long, group = "selection")]
    tag: Option<String>,
    /// Only jobs whose last error contains this text
    #[arg(long, group = "selection", value_name = "TEXT")]
    error: Option<String>,
    /// Only jobs with this priority
    #[arg(long, group = "selection", value_parser = one_of(&PRIORITIES, Priority::name))]
    priority: Option<Priority>,
    /// Only jobs that are or were due before this time
    #[arg(long, group = "selection", value_name = "TIME", value_parser = time::parse)]
    due_before: Option<Timestamp>,
    /// Let an action apply to every job
    #[arg(long, group = "selection")]
    all: bool,
    /// List at most this many jobs [default: 1000, or all with --json]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Make the selected dead letters and scheduled jobs ready now
    #[arg(long, group = "action")]
    retry: bool,
    /// Cancel the selected jobs that are waiting to run
    #[arg(long, group = "action")]
    cancel: bool,
    /// Remove the selected jobs in any state, also dead letters
    #[arg(long, group = "action")]
    discard: bool,
}

/// Returns a parser that accepts the names of `values`.
fn one_of<T: Copy + Send + Sync>(
    values: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| values.iter().copied().find(|&value| name(value) == text).ok_or("it is unknown");
    PossibleValuesParser::new(values.iter().copied().map(name)).try_map(find)
}

impl Jobs {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let count = match &self.group {
            Some(group) if self.retry || self.cancel || self.discard => self.change(group, out)?,
            _ => self.list(&open::read_only(&self.store)?, out)?,
        };
        Ok(if count == 0 { Status::NothingFound } else { Status::Done })
    }

    fn filter(&self) -> Filter {
        let mut filter = self.states.iter().copied().fold(Filter::new(), Filter::state);
        filter = self.id.iter().fold(filter, Filter::id);
        filter = self.key.iter().fold(filter, Filter::key);
        filter = self.tag.iter().fold(filter, Filter::tag);
        filter = self.error.iter().fold(filter, Filter::error_contains);
        filter = self.priority.into_iter().fold(filter, Filter::priority);
        self.due_before.into_iter().fold(filter, Filter::due_before)
    }

    fn change(&self, group: &str, out: &mut Output) -> anyhow::Result<u64> {
        let store = open::existing(&self.store)?;
        let (queue, filter) = (StoredQueue::new(&store, group)?, self.filter());
        let (action, jobs) = match (self.retry, self.cancel) {
            (true, _) => ("retried", queue.retry_all(&filter)?),
            (_, true) => ("cancelled", queue.cancel_all(&filter)?),
            _ => ("discarded", queue.discard_all(&filter)?),
        };
        store.close()?;
        if out.wants_json() {
            out.json_line(&json!({ "group": group, "action": action, "jobs": jobs }))?;
        } else {
            out.line(format_args!("{action} {}", counted(jobs, "job")));
        }
        Ok(jobs)
    }

    fn list(&self, store: &Store, out: &mut Output) -> anyhow::Result<u64> {
        let queues = match &self.group {
            Some(group) => vec![StoredQueue::new(store, group)?],
            None => StoredQueue::all(store)?,
        };
        let limit = self.limit.unwrap_or(if out.wants_json() { usize::MAX } else { TABLE_ROWS });
        let (filter, clock, mut count) = (self.filter(), LocalClock::new(), 0);
        let mut table = Table::new([
            ("GROUP", Left),
            ("ID", Left),
            ("STATE", Left),
            ("ATTEMPTS", Right),
            ("DUE", Left),
            ("KEYS", Left),
            ("LAST ERROR", Left),
        ]);
        'queues: for queue in &queues {
            if queue.lost_records()? > 0 {
                losses::warn_of_job_records(queue.group());
            }
            // A filter selects no job that has ended, but its id still finds it.
            let ended = self.id.as_ref().map_or(Ok(None), |id| queue.job(id))?;
            let ended = ended.filter(|job| !STATES.contains(&job.state()) && filter.matches(job));
            for job in queue.jobs(&filter)?.chain(ended.map(Ok)) {
                let job = job?;
                if count == limit && self.limit.is_none() {
                    report::note(format_args!(
                        "only the first {limit} jobs are listed; give --limit or --json for more"
                    ));
                }
                if count == limit || out.is_closed() {
                    break 'queues;
                }
                count += 1;
                if out.wants_json() {
                    print_json(queue, &job, out)?;
                } else {
                    let keys = Vec::from_iter(job.message().keys()).join(" ");
                    let (due, error) = (clock.show(job.due()), job.last_error().unwrap_or_default());
                    table.row([&queue.group(), &job.id(), &job.state().name(), &job.attempt(), &due, &keys, &error]);
                }
            }
        }
        table.print_section(out);
        if count == 0 {
            report::note(if queues.is_empty() { "the store has no work queue" } else { "no job matches" });
        }
        Ok(count as u64)
    }
}

fn print_json(queue: &StoredQueue<'_>, job: &Job, out: &mut Output) -> anyhow::Result<()> {
    let message = job.message();
    let mut line = json!({
        "group": queue.group(), "topic": queue.topic(), "id": job.id(), "state": job.state().name(),
        "attempts": job.attempt(), "priority": job.priority().name(), "due_timestamp": job.due(),
        "last_error": job.last_error(), "keys": Vec::from_iter(message.keys()), "tag": message.tag(),
        "physical_offset": message.physical_offset(),
    });
    let body = body::plain(message, None).unwrap_or(message.body().into());
    match str::from_utf8(&body) {
        Ok(text) => line["body"] = text.into(),
        Err(_) => line["body_base64"] = BASE64.encode(&body).into(),
    }
    out.json_line(&line)?;
    if out.is_full() { out.flush() } else { Ok(()) }
}
