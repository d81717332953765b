mod credentials;
mod selectors;

use std::env;
use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use mqsilo::{PhysicalOffset, QueueOffset, Store, Timestamp};
use mqsilo_send::{Event, Item, Kind, Plan, Sender, Summary};
use serde::Serialize;

use crate::help::help;
use crate::interrupt::Interrupt;
use crate::open;
use crate::output::messages::{Printer, Style};
use crate::output::{Output, counted, escape, json_name, progress, report};
use crate::status::Status;
use crate::time::{self, LocalClock};
use selectors::Selectors;

/// The minimum interval between warnings about retries, because a busy broker rejects many requests in a row.
const WARN_EVERY: Duration = Duration::from_secs(10);

/// Send a store's messages to a running RocketMQ cluster
#[derive(clap::Args)]
#[command(after_help = help!("send", "time"))]
pub struct Send {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The cluster's name server as HOST:PORT, or several with ';' between them
    #[arg(long, value_name = "NAMESRV", required_unless_present = "dry_run")]
    to: Option<String>,
    /// List what would be sent, and contact no server
    #[arg(long)]
    dry_run: bool,
    /// Send at most this many messages a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// A file with the accessKey and secretKey of an ACL account, such as RocketMQ's tools.yml
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    /// Record what was sent in this file [default: one in ~/.local/state/mqsilo]
    #[arg(long, value_name = "FILE", requires = "to")]
    progress: Option<PathBuf>,
    /// Continue a queue after a refused message or the loss of its broker, which breaks its order
    #[arg(long)]
    keep_going: bool,
    /// Give up when the cluster has been busy or unreachable for this long
    #[arg(long, value_name = "AGE", value_parser = time::parse_duration, default_value = "1m")]
    retry_for: Duration,
    /// Wait this long to send messages that the cluster cannot schedule yet; leave later ones for another run
    #[arg(long, value_name = "AGE", value_parser = time::parse_duration, default_value = "1h")]
    wait: Duration,
    #[command(flatten)]
    selectors: Selectors,
}

#[derive(Serialize)]
struct Row {
    kind: Kind,
    topic: String,
    keys: Vec<String>,
    uniq_key: Option<String>,
    due_timestamp: Option<Timestamp>,
    source_topic: String,
    queue_id: u32,
    queue_offset: QueueOffset,
    physical_offset: PhysicalOffset,
    #[serde(skip_serializing_if = "Option::is_none")]
    refused: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    postponed_until: Option<Timestamp>,
}

impl Row {
    fn of(item: &Item) -> Row {
        let message = &item.message;
        Row {
            kind: item.kind,
            topic: item.topic(),
            keys: message.keys().map(Into::into).collect(),
            uniq_key: message.uniq_key().map(Into::into),
            due_timestamp: item.due,
            source_topic: message.topic().into(),
            queue_id: message.queue_id(),
            queue_offset: message.queue_offset(),
            physical_offset: message.physical_offset(),
            refused: None,
            postponed_until: None,
        }
    }

    fn describe(&self, clock: &LocalClock) -> String {
        let mut text = format!("{}  {}  offset={}", json_name(&self.kind), self.topic, self.physical_offset);
        text.extend(self.due_timestamp.map(|due| format!("  due={}", clock.show(due))));
        text.extend(self.keys.iter().map(|key| format!("  key={key}")));
        text.extend(self.uniq_key.iter().map(|id| format!("  id={id}")));
        text
    }
}

impl Send {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::read_only(&self.store)?;
        let sender = self.to.as_deref().map(|to| self.sender(to, &store)).transpose()?;
        let plan = Plan::new(&store, self.selectors.into_selection(&store)?)?;
        for topic in plan.topics_without_group() {
            report::note(format_args!("`{topic}` is left out, since no group has a position in it; -t sends it"));
        }
        let mut damage = Printer::new(Style::Line);
        damage.count_lost_end(&store);
        let status = match &sender {
            Some(sender) if !self.dry_run => send(sender, &plan, &mut damage, out)?,
            Some(sender) => list(sender.unsent(&plan)?, &mut damage, out)?,
            None => list(plan.items(), &mut damage, out)?,
        };
        let damage = damage.finish(&self.store);
        if let Some(cause) = plan.hidden() {
            report::error(format_args!("the broker may owe more than this: {cause}"));
        }
        Ok(match status {
            Status::Done if plan.hidden().is_some() => Status::Incomplete,
            Status::Done => damage,
            _ => status,
        })
    }

    fn sender(&self, to: &str, store: &Store) -> anyhow::Result<Sender> {
        let mut sender = match &self.progress {
            Some(file) => Sender::new(to, file)?,
            None => Sender::with_progress_in(to, &state_directory()?, store)?,
        };
        if let Some(credentials) = credentials::find(self.credentials.as_deref())? {
            sender = sender.credentials(credentials);
        }
        if let Some(rate) = self.rate {
            sender = sender.rate(rate);
        }
        Ok(sender.keep_going(self.keep_going).retry_for(self.retry_for).wait(self.wait))
    }
}

/// Returns the default directory for progress files, under `XDG_STATE_HOME` or `~/.local/state`. The current directory
/// is not used, because a run from another directory would find no progress file and send everything again.
fn state_directory() -> anyhow::Result<PathBuf> {
    let configured = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = configured.or_else(|| Some(env::home_dir()?.join(".local/state")));
    Ok(state.context("there is no home directory for the progress file; name one with --progress")?.join("mqsilo"))
}

fn list(
    items: impl Iterator<Item = mqsilo::Result<Item>>,
    damage: &mut Printer,
    out: &mut Output,
) -> anyhow::Result<Status> {
    let (clock, mut count) = (LocalClock::new(), 0);
    for item in items {
        count += u64::from(item.is_ok());
        match item {
            Ok(item) if out.wants_json() => out.json_line(&Row::of(&item))?,
            Ok(item) => out.line(escape::one_line(Row::of(&item).describe(&clock))),
            Err(error) => damage.skip(error)?,
        }
        if out.is_full() {
            out.flush()?;
        }
        if out.is_closed() {
            break;
        }
    }
    if !out.wants_json() {
        out.line(format_args!("would send {}", counted(count, "message")));
    }
    Ok(Status::Done)
}

fn send(sender: &Sender, plan: &Plan, damage: &mut Printer, out: &mut Output) -> anyhow::Result<Status> {
    let interrupt = Interrupt::catch()?;
    report::note(format_args!("progress is recorded in {}", sender.progress_file().display()));
    let (bar, clock) = (progress::messages("sending", plan.candidates()), LocalClock::new());
    let mut warned_at = None::<Instant>;
    let mut show = |event| -> anyhow::Result<()> {
        match event {
            Event::Progress { done } => bar.set_position(done),
            Event::Refused { item, reason } => {
                let row = Row::of(&item);
                report::error(format_args!("refused: {}: {reason}", row.describe(&clock)));
                json_row(out, &Row { refused: Some(reason), ..row })?;
            }
            Event::Postponed { item, until } => {
                let (row, time) = (Row::of(&item), clock.show(until));
                report::warning(format_args!("cannot be scheduled before {time}: {}", row.describe(&clock)));
                json_row(out, &Row { postponed_until: Some(until), ..row })?;
            }
            Event::Waiting { until } => report::note(format_args!(
                "waiting until {}, since the cluster cannot schedule some messages earlier",
                clock.show(until)
            )),
            Event::Retrying { reason } if warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) => {
                report::warning(format_args!("{reason}; trying again"));
                warned_at = Some(Instant::now());
            }
            Event::Unreadable(error) => damage.skip(error)?,
            _ => {}
        }
        Ok(())
    };
    let mut shown = Ok(());
    let summary = sender.send(plan, |event| {
        if let Err(error) = show(event) {
            shown = Err(error);
        }
        if shown.is_err() || interrupt.signal().is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    if let Err(mqsilo_send::Error::Unavailable(cause)) = &summary {
        bail!("{cause}; run the same command again to resume");
    }
    let summary = summary?;
    shown?;
    drop(bar);
    print_summary(&summary, out)?;
    Ok(match interrupt.signal() {
        Some(signal) => Status::CutShort(signal),
        None if summary.refused + summary.postponed > 0 => Status::Incomplete,
        None => Status::Done,
    })
}

fn json_row(out: &mut Output, row: &Row) -> anyhow::Result<()> {
    if out.wants_json() {
        out.json_line(row)?;
    }
    out.flush()
}

fn print_summary(summary: &Summary, out: &mut Output) -> anyhow::Result<()> {
    if out.wants_json() {
        return out.json_line(summary);
    }
    out.line(format_args!("sent {}", counted(summary.sent, "message")));
    let others = [
        (summary.already_sent, "already sent by an earlier run"),
        (summary.refused, "refused; the next run tries again"),
        (summary.blocked, "held back after a refused one, to keep the order; --keep-going goes on regardless"),
        (summary.postponed, "not scheduled yet; run again by the time shown, or give a longer --wait"),
        (summary.maybe_repeated, "sent again after getting no answer, and possibly stored twice"),
        (summary.unconfirmed, "stored by a master that could not confirm its disk flush or its replica"),
    ];
    for (count, fate) in others.into_iter().filter(|(count, _)| *count > 0) {
        out.line(format_args!("{} {fate}", counted(count, "message")));
    }
    Ok(())
}
