mod gaps;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use mqsilo::{Group, Options, Reader, Store, StoredMessage, TagFilter, Timestamp};

use self::gaps::Gaps;
use crate::filter::Content;
use crate::help::help;
use crate::interrupt::{CHECK_EVERY, Interrupt};
use crate::output::messages::{Printer, Style, StyleArgs};
use crate::output::{Output, report};
use crate::status::Status;
use crate::time;
use crate::{costs, names, open};

/// How often the group's position is committed while reading. After a kill or a closed pipe, the group reads about this
/// much of its output again.
const COMMIT_EVERY: Duration = Duration::from_secs(1);

/// Print a topic's messages in log order, or one queue's
#[derive(clap::Args)]
#[command(after_help = help!("read", "message", "time"))]
pub struct Read {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The topic to read
    #[arg(short, long)]
    topic: String,
    /// Read only this queue
    #[arg(short, long, value_name = "ID")]
    queue: Option<u32>,
    /// Start at this queue offset
    #[arg(short, long, value_name = "N", requires = "queue", conflicts_with = "group")]
    offset: Option<u64>,
    /// Only messages stored at or after this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// Only messages stored at or before this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    until: Option<Timestamp>,
    /// Only messages with one of these tags, as in 'A || B'
    #[arg(long, value_name = "TAGS")]
    tag: Option<TagFilter>,
    #[command(flatten)]
    content: Content,
    /// Start at the last N of the messages that would be printed
    #[arg(long, value_name = "N", conflicts_with = "group")]
    last: Option<usize>,
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    max: Option<u64>,
    /// Keep waiting for new messages
    #[arg(short, long)]
    follow: bool,
    /// Resume from this consumer group's position and commit what was printed; takes the writer's lock
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    #[command(flatten)]
    style: StyleArgs,
}

impl Read {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let interrupt = Interrupt::catch()?;
        let store = match (&self.group, self.follow) {
            (Some(_), _) => open::existing(&self.store)?,
            (None, follow) => open::with(Options::new().only_topics([&self.topic]).follow(follow), &self.store)?,
        };
        let group = self.group.as_deref().map(|name| store.group(name)).transpose()?;
        if let Some(group) = &group {
            self.note_group(&store, group)?;
        }
        // With `--follow`, warn about an unknown topic or queue now, because the command may never reach its end.
        if self.follow {
            self.note_wrong_name(&store)?;
        }
        let gaps = Gaps::new(&self, &store, group.as_ref())?;
        let mut reader = self.reader(&store, group.as_ref());
        if let Some(count) = self.last {
            // After a signal, treat every message as a match, so that a long backward search ends quickly.
            let counts = |message: &StoredMessage| self.content.matches(message) || interrupt.signal().is_some();
            reader = reader.newest_where(count, counts)?;
        }
        let mut printer = Printer::new(self.style.or(Style::Line, out)).charset(self.content.charset);

        let status = self.print(&mut reader, group.as_ref(), gaps, &mut printer, out, &interrupt)?;
        out.flush()?;
        if let Some(group) = group.filter(|_| !out.is_closed()) {
            group.commit(&reader)?;
        }
        if printer.printed() == 0 && !self.follow {
            self.note_wrong_name(&store)?;
        }
        printer.count_lost_end(&store);
        store.close()?;
        let damage = printer.finish(&self.store);
        Ok(if status == Status::Done { damage } else { status })
    }

    fn reader(&self, store: &Store, group: Option<&Group>) -> Reader {
        let mut reader = match (group, self.queue, self.offset) {
            (Some(group), Some(queue), _) => group.read_queue(&self.topic, queue),
            (Some(group), None, _) => group.read_topic(&self.topic),
            (None, Some(queue), Some(offset)) => store.read(&self.topic, queue, offset),
            (None, Some(queue), None) => store.read_queue(&self.topic, queue),
            (None, None, _) => store.read_topic(&self.topic),
        };
        reader = self.tag.clone().into_iter().fold(reader, Reader::tags);
        reader = self.since.into_iter().fold(reader, Reader::since);
        self.until.into_iter().fold(reader, Reader::until)
    }

    fn print(
        &self,
        reader: &mut Reader,
        group: Option<&Group>,
        mut gaps: Gaps,
        printer: &mut Printer,
        out: &mut Output,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Status> {
        let mut committed_at = Instant::now();
        let mut caught_up = false;
        while !out.is_closed() && self.max.is_none_or(|max| printer.printed() < max) {
            if let Some(signal) = interrupt.signal() {
                return Ok(if self.follow { Status::Done } else { Status::CutShort(signal) });
            }
            // Read the clock before waiting, so that the wait still picks up every message stored up to `--until`.
            let past_until = caught_up && self.until.is_some_and(|until| time::now() > until);
            let next = if caught_up { reader.next_timeout(CHECK_EVERY) } else { reader.next() };
            caught_up = next.is_none();
            if let Ok(message) = next.as_ref().map(Result::as_ref).transpose() {
                gaps.pass(message.map(StoredMessage::physical_offset));
            }
            match next {
                Some(Ok(message)) if self.content.matches(&message) => printer.print(out, &message),
                Some(Ok(_)) => {}
                Some(Err(error)) => printer.skip(error)?,
                None if !self.follow || past_until => break,
                None => out.check_closed(),
            }
            if caught_up || out.is_full() {
                out.flush()?;
                // Commit only right after a flush, when every message that the reader has returned has been written
                // out.
                if let Some(group) = group.filter(|_| !out.is_closed() && committed_at.elapsed() >= COMMIT_EVERY) {
                    group.commit_later(reader)?;
                    committed_at = Instant::now();
                }
            }
        }
        Ok(Status::Done)
    }

    fn note_group(&self, store: &Store, group: &Group) -> mqsilo::Result<()> {
        costs::warn_of_moving(group.name(), [self.topic.as_str()]);
        // Skip the check for a mistyped group if the group has a position here, because `stats` visits every queue.
        if group.position(&self.topic, self.queue.unwrap_or(0)).is_none() {
            names::note_new_group(&store.stats()?.groups, group.name());
        }
        Ok(())
    }

    fn note_wrong_name(&self, store: &Store) -> mqsilo::Result<()> {
        let topic = &self.topic;
        if !store.topics().contains(topic) {
            names::note_unknown_topic(&open::read_only_quietly(&self.store)?, topic);
        } else if let Some(id) = self.queue
            && !store.queues()?.iter().any(|queue| queue.topic == *topic && queue.queue_id == id)
        {
            let path = self.store.display();
            report::note(format_args!("topic `{topic}` has no queue {id}; `mqsilo stat {path}` lists them"));
        }
        Ok(())
    }
}
