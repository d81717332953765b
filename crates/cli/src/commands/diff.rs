use std::path::PathBuf;

use mqsilo_backup::{Excess, Side};

use crate::help::help;
use crate::open;
use crate::output::{Output, counted, escape, progress};
use crate::status::Status;

/// Compare the messages of two stores, in the part of the log that both hold
#[derive(clap::Args)]
#[command(after_help = help!("diff"))]
pub struct Diff {
    /// The first store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    a: PathBuf,
    /// The second store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    b: PathBuf,
    /// Exit with 1 also if one log starts earlier or ends later than the other
    #[arg(long)]
    same_length: bool,
}

impl Diff {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        // Reject S3 URLs without quoting them in the error, because a URL may contain a password.
        if [&self.a, &self.b].iter().any(|path| path.starts_with("s3:")) {
            anyhow::bail!("`diff` compares two stores; restore the backup first");
        }
        let (a, b) = (open::without_queues(&self.a)?, open::without_queues(&self.b)?);
        let found = mqsilo_backup::diff(&a, &b, progress::of_backup("comparing"))?;
        let same = counted(found.messages, "message");
        let is_same_length = found.longer_at_start.is_none() && found.longer_at_end.is_none();
        match &found.difference {
            _ if out.wants_json() => out.json_line(&found)?,
            None => {
                let verdict = if is_same_length { "they agree on" } else { "one log is longer; both have the same" };
                out.line(format_args!("{verdict} {same}, from offset {} to {}", found.log_start, found.log_end))
            }
            Some(first) => {
                let field = first.field.as_ref().map_or_else(String::new, |field| format!(", in the {field}"));
                out.line(format_args!("they differ at offset {}{field}, after {same}", first.offset));
                for (path, content) in [(&self.a, &first.a), (&self.b, &first.b)] {
                    out.line(escape::one_line(format!("{}: {content}", path.display())));
                }
            }
        }
        for (place, excess) in [("start", &found.longer_at_start), ("end", &found.longer_at_end)] {
            if let Some(Excess { side, log_start, log_end, .. }) = excess.as_ref().filter(|_| !out.wants_json()) {
                let path = if *side == Side::A { &self.a } else { &self.b }.display();
                let line =
                    format!("{path} is longer at the {place}: only it has the offsets from {log_start} to {log_end}");
                out.line(escape::one_line(line));
            }
        }
        let is_same = found.difference.is_none() && (is_same_length || !self.same_length);
        Ok(if is_same { Status::Done } else { Status::DamageFound })
    }
}
