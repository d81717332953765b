mod atomic;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use mqsilo::{Options, Receipt, Store};
use signal_hook::consts::SIGPIPE;
use unit_codec::Encoder;

use self::atomic::AtomicBatch;
use crate::costs::CopiedTopics;
use crate::help::help;
use crate::input::{Defaults, Format, Lines, Next, Record, Records};
use crate::interrupt::{CHECK_EVERY, Interrupt};
use crate::open::FileSizes;
use crate::output::{Output, counted, json, progress, report};
use crate::status::Status;
use crate::{size, time};

pub(super) const DEFAULT_MAX_BODY_BYTES: usize = 4 << 20;
/// The highest value allowed for `--max-body-bytes`. No store accepts a larger message.
const HIGHEST_MAX_BODY_BYTES: usize = 128 << 20;
const MAX_SHORT_TOPIC_BYTES: usize = 127;
/// How many times longer than the body limit an input line may be. A JSON escape takes up to six bytes for one byte,
/// and a line has other fields besides the body.
const LINE_BYTES_PER_BODY_BYTE: usize = 8;
/// With `--sync` and continuous input, the store is synced each time this many bytes of receipts are buffered, which is
/// a few thousand messages.
const RECEIPT_BYTES_PER_SYNC: usize = 1 << 20;

/// Append messages from JSON Lines, creating the store if needed
#[derive(clap::Args)]
#[command(after_help = help!("append"))]
pub struct Append {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The input [default: standard input]
    file: Option<PathBuf>,
    /// Take each line as a body, not as JSON
    #[arg(long, requires = "topic")]
    lines: bool,
    /// Sync whenever the input pauses, and print a receipt (--json) only once its message is durable
    #[arg(long)]
    sync: bool,
    /// Store all of the input or none, even after a crash; the stored size may be up to 64MiB
    #[arg(long)]
    atomic: bool,
    /// For how long a dedup_id is remembered, so that a line which repeats it is skipped [default: 24h]
    #[arg(long, value_name = "AGE", value_parser = time::parse_duration)]
    dedup_window: Option<Duration>,
    #[command(flatten)]
    defaults: Defaults,
    /// Allow topics over 127 bytes, which RocketMQ 4.9 cannot read
    #[arg(long)]
    long_topics: bool,
    /// Largest body to accept; a line may be 8 times as long [default: 4MiB, or 128MiB with --keep-times]
    #[arg(long, value_name = "SIZE", value_parser = size::at_most::<HIGHEST_MAX_BODY_BYTES>)]
    max_body_bytes: Option<usize>,
    /// Leave out the whole-unit CRC, which takes 20 bytes of each unit's properties
    #[arg(long)]
    no_unit_crc: bool,
    #[command(flatten)]
    sizes: FileSizes,
}

impl Append {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let (name, file) = self.open_input()?;
        let interrupt = Interrupt::catch()?;
        let usual_limit = if self.defaults.keep_times { HIGHEST_MAX_BODY_BYTES } else { DEFAULT_MAX_BODY_BYTES };
        let max_body_bytes = self.max_body_bytes.unwrap_or(usual_limit);
        let options = Options::new()
            .max_body_bytes(max_body_bytes)
            .unit_crc(!self.no_unit_crc)
            .long_topics(self.allows_long_topics());
        let options = self.dedup_window.into_iter().fold(options, Options::dedup_window);
        let encoder = Encoder::new().max_body_bytes(max_body_bytes).unit_crc(!self.no_unit_crc).long_topics(true);
        let store = self.sizes.open_or_create(options, &self.store)?;

        let bar = progress_over(&file, out);
        let max_line_bytes = max_body_bytes.max(DEFAULT_MAX_BODY_BYTES) * LINE_BYTES_PER_BODY_BYTE;
        let lines = Lines::read(file, max_line_bytes).context("cannot start a thread to read the input")?;
        let records = Records::new(if self.lines { Format::Bodies } else { Format::Json }, max_line_bytes);
        let copied = CopiedTopics::default();
        let batch = self.atomic.then(|| AtomicBatch::new(encoder));
        let mut appender =
            Appender { args: &self, store: &store, out, scratch: Vec::new(), batch, copied, stored: 0, duplicates: 0 };
        let outcome = appender.append_all(&lines, records, &interrupt, &bar).context(name);
        let mut stored = counted(appender.stored, "message");
        if appender.duplicates > 0 {
            stored += &format!(" and skipped {}", counted(appender.duplicates, "duplicate"));
        }

        if let Err(error) = store.close() {
            self.withhold_receipts(out);
            if let Err(earlier) = &outcome {
                report::failure(earlier);
            }
            return Err(error).context(format!("the {stored} appended may not be durable"));
        }
        drop(bar);
        match outcome {
            Err(error) => {
                report::failure(&error);
                if self.atomic {
                    report::note(format_args!("stored {stored}"));
                } else {
                    report::note(format_args!("stored {stored} before that, and none after it"));
                }
                return Ok(Status::Failed);
            }
            Ok(Status::CutShort(SIGPIPE)) => {}
            Ok(Status::CutShort(_)) => report::note(format_args!("stored {stored}, then stopped with input left")),
            Ok(_) if out.wants_json() => {}
            Ok(_) => out.line(format_args!("stored {stored}")),
        }
        outcome
    }

    fn allows_long_topics(&self) -> bool {
        self.long_topics || self.defaults.keep_times
    }

    /// Opens the input file or standard input, and returns it with a name for error messages. Call this before opening
    /// the store, so that a mistyped file name does not create a store.
    fn open_input(&self) -> anyhow::Result<(String, File)> {
        let (name, file) = match self.file.as_deref().filter(|&path| path != Path::new("-")) {
            Some(path) => (path.display().to_string(), File::open(path)),
            None => ("standard input".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        };
        let file = file.with_context(|| format!("cannot open {name}"))?;
        let is_directory = file.metadata().is_ok_and(|metadata| metadata.is_dir());
        ensure!(!is_directory, "{name} is a directory; give the store first, then the file to append");
        Ok((name, file))
    }

    /// Discards the buffered receipts after a failed sync or close. With `--sync` or `--atomic`, a printed receipt
    /// promises that the message is durable.
    fn withhold_receipts(&self, out: &mut Output) {
        if self.sync || self.atomic {
            out.pending().clear();
        }
    }
}

/// Creates a progress bar for reading `file`. The bar is hidden if the input is typed at a terminal, or if JSON
/// receipts are printed to one.
fn progress_over(file: &File, out: &Output) -> ProgressBar {
    if file.is_terminal() || (out.wants_json() && out.is_terminal()) {
        return ProgressBar::hidden();
    }
    progress::bytes("appending", file.metadata().ok().filter(|metadata| metadata.is_file()).map(|file| file.len()))
}

struct Appender<'a> {
    args: &'a Append,
    store: &'a Store,
    out: &'a mut Output,
    scratch: Vec<u8>,
    /// The records buffered so far with `--atomic`, or `None` without that flag.
    batch: Option<AtomicBatch>,
    copied: CopiedTopics,
    stored: u64,
    duplicates: u64,
}

impl Appender<'_> {
    fn append_all(
        &mut self,
        lines: &Lines,
        mut records: Records,
        interrupt: &Interrupt,
        bar: &ProgressBar,
    ) -> anyhow::Result<Status> {
        loop {
            match (lines.next(CHECK_EVERY), interrupt.signal()) {
                // A signal arrived, but all input so far is stored, so report success. Ctrl-C is the normal way to end
                // `tail -f log | mqsilo append`.
                (Next::Idle | Next::End, Some(_)) if records.finish().is_ok() && self.batch.is_none() => {
                    return Ok(Status::Done);
                }
                (_, Some(signal)) => return Ok(Status::CutShort(signal)),
                (Next::Block(_), None) if self.out.is_closed() => return Ok(Status::CutShort(SIGPIPE)),
                (Next::Block(block), None) => {
                    records.feed(block, |record| self.append(record))?;
                    bar.set_position(lines.bytes_read());
                    if lines.is_idle() || self.has_many_receipts() {
                        self.acknowledge()?;
                    }
                }
                (Next::Idle, None) => {}
                (Next::End, None) => {
                    records.finish()?;
                    return self.store_batch().map(|()| Status::Done);
                }
                (Next::Failed(cause), None) => return Err(records.error_at_line(cause).into()),
            }
        }
    }

    fn append(&mut self, record: &Record) -> anyhow::Result<()> {
        let defaults = &self.args.defaults;
        let topic = record.topic(defaults)?;
        ensure!(
            topic.len() <= MAX_SHORT_TOPIC_BYTES || self.args.allows_long_topics(),
            "the topic has {} bytes, over the limit of {MAX_SHORT_TOPIC_BYTES}; --long-topics raises that, but \
             RocketMQ 4.9 cannot read such a store",
            topic.len()
        );
        let message = record.message(defaults, &mut self.scratch)?;
        if let Some(batch) = &mut self.batch {
            return batch.add(record, &message);
        }
        let receipt = self.store.append(message)?;
        self.note(topic, &receipt);
        Ok(())
    }

    fn store_batch(&mut self) -> anyhow::Result<()> {
        let Some(batch) = self.batch.take() else { return Ok(()) };
        batch.store(self.store, &self.args.defaults)?.iter().for_each(|(topic, receipt)| self.note(topic, receipt));
        Ok(())
    }

    fn note(&mut self, topic: &str, receipt: &Receipt) {
        *if receipt.is_duplicate() { &mut self.duplicates } else { &mut self.stored } += 1;
        self.copied.warn_once(topic);
        if self.out.wants_json() {
            json::receipt(self.out.pending(), topic, receipt);
        }
    }

    fn has_many_receipts(&mut self) -> bool {
        if self.args.sync { self.out.pending().len() >= RECEIPT_BYTES_PER_SYNC } else { self.out.is_full() }
    }

    fn acknowledge(&mut self) -> anyhow::Result<()> {
        if self.args.sync {
            self.store.sync().inspect_err(|_| self.args.withhold_receipts(self.out))?;
        }
        self.out.flush()
    }
}
