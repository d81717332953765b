//! Prints a human-readable summary of the messages that `prune` or `repair` discards.

use std::collections::{BTreeMap, BTreeSet};

use indicatif::HumanCount;
use mqsilo::{JOBS_PREFIX, LossKind, LossTotal, Losses};

use super::table::Align::{Left, Right};
use super::table::Table;
use super::{Output, counted, json_name, report};

const MAX_ROWS: usize = 100;
const MAX_KEYS_IN_ROW: usize = 10;
const MAX_KEY_CHARS: usize = 80;

/// Prints a table of the discarded messages, and a total that starts with `verb`, such as "gave up". With `--json`,
/// prints only the warnings, because the JSON output already has the list.
pub fn print(out: &mut Output, losses: &Losses, verb: &str) {
    for reason in &losses.incomplete {
        report::warning(format_args!("the list of what is given up is incomplete: {reason}"));
    }
    let work_queues = BTreeSet::from_iter(losses.totals.iter().filter_map(|it| it.topic.strip_prefix(JOBS_PREFIX)));
    work_queues.into_iter().for_each(warn_of_job_records);
    if out.wants_json() || losses.totals.is_empty() {
        return;
    }
    let mut table = Table::new([("KIND", Left), ("TOPIC", Left), ("GROUP", Left), ("MESSAGES", Right), ("KEYS", Left)]);
    for total in losses.totals.iter().take(MAX_ROWS) {
        let group = total.group.as_deref().unwrap_or("-");
        table.row([&json_name(&total.kind), &total.topic, &group, &HumanCount(total.count), &first_keys(total)]);
    }
    table.print(out);
    if losses.totals.len() > MAX_ROWS {
        out.line(format_args!("and {}; --json has all", counted((losses.totals.len() - MAX_ROWS) as u64, "more row")));
    }
    let mut by_kind = BTreeMap::<LossKind, u64>::new();
    for total in &losses.totals {
        let count = by_kind.entry(total.kind).or_default();
        *count = count.saturating_add(total.count);
    }
    let sums: Vec<_> = by_kind.into_iter().map(|(kind, count)| counted(count, noun(kind))).collect();
    let at_least = if losses.incomplete.is_empty() { "" } else { " at least" };
    out.line(format_args!("{verb}{at_least} {}", sums.join(", ")));
}

pub fn warn_of_job_records(group: &str) {
    report::warning(format_args!(
        "the work queue `{group}` loses records, so a job may run again, run although it was cancelled, or be lost; \
         check its jobs with `mqsilo jobs` before you start the workers"
    ));
}

fn first_keys(total: &LossTotal) -> String {
    let names = total.messages.iter().filter_map(|message| message.keys.first().or(message.uniq_key.as_ref()));
    let mut names: Vec<String> =
        names.take(MAX_KEYS_IN_ROW).map(|name| name.chars().take(MAX_KEY_CHARS).collect()).collect();
    if names.is_empty() {
        return "-".to_owned();
    }
    if total.count > names.len() as u64 {
        names.push(format!("and {} more", HumanCount(total.count - names.len() as u64)));
    }
    names.join(" ")
}

fn noun(kind: LossKind) -> &'static str {
    match kind {
        LossKind::Timer => "timer",
        LossKind::Delay => "delayed message",
        LossKind::Transaction => "open transaction",
        LossKind::Pop => "popped message",
        LossKind::Retry => "retry",
        LossKind::DeadLetter => "dead letter",
        LossKind::Unread => "unread message",
        _ => "stored message",
    }
}
