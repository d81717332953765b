use std::iter;
use std::ops::Range;
use std::path::PathBuf;

use mqsilo::{ErrorKind, PhysicalOffset, Scan, StoredMessage, Timestamp};

use crate::filter::{Content, Scope};
use crate::help::help;
use crate::output::messages::{Printer, Style};
use crate::output::progress::LogProgress;
use crate::output::{Output, report};
use crate::status::Status;
use crate::time;
use crate::{names, open};

const SEGMENT_NAME_LEN: usize = 20;

/// Print every unit in log order, as JSON Lines
#[derive(clap::Args)]
#[command(after_help = help!("dump", "message", "time"))]
pub struct Dump {
    /// The store's directory, its commitlog directory, or one log file
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// Start with the first unit at or after this physical offset
    #[arg(long, value_name = "OFFSET")]
    from: Option<u64>,
    /// Only this topic; repeat it for more
    #[arg(short, long = "topic", value_name = "TOPIC")]
    topics: Vec<String>,
    /// Only messages stored at or after this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// Only messages stored at or before this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    until: Option<Timestamp>,
    #[command(flatten)]
    content: Content,
}

impl Dump {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        // Prefer opening the whole store, which knows which topics were deleted. If that fails, fall back to reading
        // the raw commit log.
        let open_error = match open::read_only(&self.store) {
            Ok(store) => {
                let (mut printer, unseen) = self.print(|from| store.scan(from), store.log_range(), out)?;
                // Report unknown topics only after the scan, because the log can contain a topic that has no queue.
                for topic in unseen {
                    names::note_unknown_topic(&store, topic);
                }
                printer.count_lost_end(&store);
                return Ok(printer.finish(&self.store));
            }
            Err(error) => error,
        };
        let log = open::raw_log(&self.store)?;
        if open_error.kind() != ErrorKind::NotFound {
            report::warning(format_args!("{open_error}; reading only the commit log, which includes deleted topics"));
        }
        let (printer, _) = self.print(|from| log.scan(from), log.range(), out)?;
        Ok(printer.finish_with(format_args!("`mqsilo inspect {} OFFSET` shows the bytes", self.store.display())))
    }

    /// Prints the messages from `scan` that match the filters. Returns the printer, which has counted any damage, and
    /// the requested topics that never appeared in the log.
    fn print(
        &self,
        scan: impl Fn(Option<PhysicalOffset>) -> Scan,
        log: Range<PhysicalOffset>,
        out: &mut Output,
    ) -> anyhow::Result<(Printer, Vec<&String>)> {
        let from = self.from.map(PhysicalOffset::new);
        let rest = from.unwrap_or(log.start).max(log.start)..log.end;
        // Show progress only if the output is a file. A program that reads a pipe, such as a pager, may be using the
        // terminal.
        let mut progress = out.is_file().then(|| LogProgress::new("dumping", rest));
        let scope = Scope { topics: &self.topics, since: self.since, until: self.until };
        let mut unseen: Vec<_> = self.topics.iter().collect();
        let wanted = units_from(scan, from).filter(|unit| {
            let Ok(message) = unit else { return true };
            if let Some(progress) = &mut progress {
                progress.reach(message.physical_offset());
            }
            unseen.retain(|topic| !message.has_topic(topic));
            scope.contains(message) && self.content.matches(message)
        });
        let mut printer = Printer::new(Style::Json).charset(self.content.charset);
        printer.print_all(out, wanted, u64::MAX)?;
        Ok((printer, unseen))
    }
}

/// Scans the log from the first unit at or after `from`. An offset in the middle of a unit looks like damage, so in
/// that case the scan restarts at the beginning of the segment and skips everything before `from`.
fn units_from(
    scan: impl Fn(Option<PhysicalOffset>) -> Scan,
    from: Option<PhysicalOffset>,
) -> impl Iterator<Item = mqsilo::Result<StoredMessage>> {
    let mut units = match scan(from).next() {
        Some(Err(error)) if error.kind() == ErrorKind::Damaged && error.offset() == from => scan(segment_start(&error)),
        _ => scan(from),
    };
    iter::from_fn(move || {
        loop {
            let unit = units.next()?;
            let is_wanted = match &unit {
                Ok(message) => Some(message.physical_offset()) >= from,
                Err(error) => error.kind() != ErrorKind::Damaged || Some(units.next_offset()) > from,
            };
            if is_wanted {
                return Some(unit);
            }
        }
    })
}

/// Returns the start offset of the segment in which `error` occurred, taken from the segment's file name. Returns
/// `None` if the file is not named like a segment, in which case that one file is the whole log.
fn segment_start(error: &mqsilo::Error) -> Option<PhysicalOffset> {
    let start = error.path()?.file_name()?.to_str().filter(|name| name.len() == SEGMENT_NAME_LEN)?.parse().ok()?;
    Some(PhysicalOffset::new(start))
}
