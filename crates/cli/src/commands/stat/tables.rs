//! Prints a store's statistics as human-readable tables.

use indicatif::{HumanBytes, HumanCount};
use mqsilo::{GroupStats, IndexFileStats, QueueStats, Stats, is_system_group};

use super::work_queues::WorkQueues;
use crate::output::table::Align::{Left, Right};
use crate::output::table::Table;
use crate::output::{Output, counted};
use crate::time::{self, LocalClock};

/// Prints the tables of queues, groups and work queues, with the system topics and groups last. If `whole` is true,
/// also prints the summary of the store and its index files.
pub fn print(stats: &Stats, jobs: &WorkQueues, log_bytes: u64, whole: bool, out: &mut Output) {
    let (system_queues, user_queues): (Vec<_>, _) =
        stats.queues.iter().partition(|queue| jobs.is_system_topic(&queue.topic));
    let (system_groups, user_groups): (Vec<_>, _) =
        stats.groups.iter().partition(|group| is_system_group(&group.group));
    if whole {
        summary(stats, log_bytes).print(out);
    }
    queues("TOPIC", &user_queues).print_section(out);
    if whole {
        index_files(&stats.index_files).print_section(out);
    }
    groups("GROUP", user_groups).print_section(out);
    work_queues(jobs).print_section(out);
    queues("SYSTEM TOPIC", &system_queues).print_section(out);
    groups("SYSTEM GROUP", system_groups).print_section(out);
}

fn summary(stats: &Stats, log_bytes: u64) -> Table<2> {
    let start = stats.log_start.get();
    let end = stats.log_end.get();
    let segments = counted(stats.segments as u64, "segment");
    let slots = HumanCount(stats.index_slots.into());
    let entries = HumanCount(stats.index_entries.into());
    let mut table = Table::pairs();
    table.row([&"commit log", &format_args!("offsets {start} to {end}: {} in {segments}", HumanBytes(log_bytes))]);
    table.row([&"segment", &HumanBytes(stats.segment_bytes)]);
    table.row([&"queue file", &counted(stats.queue_file_entries.into(), "entry")]);
    table.row([&"index file", &format_args!("{slots} slots, {entries} entries")]);
    table
}

fn queues(title: &str, queues: &[&QueueStats]) -> Table<5> {
    let mut table = Table::new([
        (title, Left),
        ("QUEUE", Right),
        ("MIN OFFSET", Right),
        ("MAX OFFSET", Right),
        ("MESSAGES", Right),
    ]);
    for queue in queues {
        let messages = HumanCount(queue.max_offset.get().saturating_sub(queue.min_offset.get()));
        table.row([&queue.topic, &queue.queue_id, &queue.min_offset, &queue.max_offset, &messages]);
    }
    table
}

fn work_queues(jobs: &WorkQueues) -> Table<7> {
    let mut table = Table::new([
        ("WORK QUEUE", Left),
        ("TOPIC", Left),
        ("READY", Right),
        ("LEASED", Right),
        ("SCHEDULED", Right),
        ("DEAD", Right),
        ("AGE", Right),
    ]);
    for (group, topic, counts) in jobs.iter() {
        let [ready, leased, scheduled, dead] =
            [counts.ready, counts.leased, counts.scheduled, counts.dead].map(HumanCount);
        let age = counts.oldest_ready_age.map_or("-".to_owned(), time::show_age);
        table.row([&group, &topic, &ready, &leased, &scheduled, &dead, &age]);
    }
    table
}

fn index_files(files: &[IndexFileStats]) -> Table<4> {
    let clock = LocalClock::new();
    let mut table = Table::new([("INDEX FILE", Left), ("INDEX COUNT", Right), ("BEGIN", Left), ("END", Left)]);
    for file in files {
        let count = HumanCount(file.index_count.into());
        table.row([&file.name, &count, &clock.show(file.begin_timestamp), &clock.show(file.end_timestamp)]);
    }
    table
}

pub fn groups<'a>(title: &str, groups: impl IntoIterator<Item = &'a GroupStats>) -> Table<6> {
    let now = time::now();
    let mut table = Table::new([
        (title, Left),
        ("TOPIC", Left),
        ("QUEUE", Right),
        ("POSITION", Right),
        ("LAG", Right),
        ("AGE", Right),
    ]);
    for group in groups {
        let age = group.oldest_unread_timestamp.map_or("-".to_owned(), |then| time::show_age(time::age(then, now)));
        table.row([&group.group, &group.topic, &group.queue_id, &group.position, &HumanCount(group.lag), &age]);
    }
    table
}
