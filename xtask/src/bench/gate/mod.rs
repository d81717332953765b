//! `cargo xtask bench --gate`: performance checks that do not depend on how fast or how busy the machine is.

mod base;
mod check;
mod count;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use mqsilo_benches::{Figures, Request, Work};

use super::page_cache;
use super::process::WALL;
use super::rig::Rig;
use check::{Check, Cost, Counted};
use count::Totals;

const BODY_BYTES: usize = 128;
/// The number of operations by which two runs differ. Subtracting their counts cancels the cost of startup and
/// shutdown.
const STEP: u64 = 100_000;
const HOT_STEP: u64 = 1_000;
/// The step for the varied workload, which is a multiple of its batch size.
const CALLS_STEP: u64 = 32_000;
/// The number of operations for measuring disk traffic. It is small, so that few find a page that an earlier one
/// cached.
const DISK_OPERATIONS: u64 = 100;

const BARE_LOOP_MESSAGES: u64 = 1_000_000;
const BARE_LOOP_TRIES: usize = 7;
/// The minimum append rate, as a fraction of the bare loop's. It is far below the usual ratio, and only catches gross
/// regressions that counts miss, such as waiting or page faults.
const MIN_SHARE_OF_BARE_LOOP: f64 = 0.4;

pub fn run(rig: &Rig, base: Option<&str>) -> Result<()> {
    for tool in ["valgrind", "strace", "git", "tar"] {
        let runs = Command::new(tool).arg("--version").output().is_ok_and(|output| output.status.success());
        ensure!(runs, "the gate needs {tool} (Debian: {tool})");
    }
    let revision = base.map_or_else(base::named, |revision| Ok(revision.to_owned()))?;
    let theirs = costs(rig, &base::build(&revision)?)?;
    let ours = costs(rig, rig.measure()?)?;

    let checks = Vec::from_iter(ours.into_iter().zip(theirs).map(|(cost, base)| Check { cost, base: base.count }));
    checks.iter().for_each(|check| println!("{check}"));
    let failures = checks.iter().filter(|check| !check.passes()).count();
    ensure!(failures == 0, "{failures} counts differ from {revision}; if that is meant, move gate-base in Cargo.toml");
    keep_up_with_bare_loop(rig)
}

/// Counts the costs of every gated operation for `program`, which is a build of `measure`.
fn costs(rig: &Rig, program: &Path) -> Result<Vec<Cost>> {
    rig.clear()?;
    let run = |request: &Request| rig.run(Command::new(program), request);
    // Disable timed syncs, which would make the counts depend on how long a run takes.
    let request = |work, store: &str, messages, lookups| Request {
        lookups,
        no_timed_syncs: true,
        ..rig.request(work, store, messages, BODY_BYTES)
    };
    let short = request(Work::Load, "short", STEP, STEP);
    let long = request(Work::Load, "long", 2 * STEP, 2 * STEP);
    let hot = |work, lookups| request(work, "hot", STEP, lookups);
    let varied = |steps: u64| request(Work::Varied, &format!("varied-{steps}"), steps * CALLS_STEP, 0);
    for load in [&short, &long, &hot(Work::HotLoad, 0), &varied(1), &varied(2)] {
        run(load)?;
    }
    let fewer_lookups = Request { lookups: STEP, ..long.clone() };
    let append = |messages| request(Work::Append, "new", messages, 0);

    let new_varied = |name, vary: fn(Request) -> Request| {
        let [fewer, more] = [1, 2].map(|steps| vary(request(Work::Varied, "new", steps * CALLS_STEP, 0)));
        (name, CALLS_STEP, fewer, more)
    };
    let consuming = |name, work| (name, CALLS_STEP, varied(1).with(work), varied(2).with(work));

    let mut costs = Vec::new();
    for (work, step, fewer, more) in [
        ("append", STEP, append(STEP), append(2 * STEP)),
        ("read", STEP, short.with(Work::Read), long.with(Work::Read)),
        ("lookup hit", STEP, fewer_lookups.with(Work::Hit), long.with(Work::Hit)),
        ("lookup miss", STEP, fewer_lookups.with(Work::Miss), long.with(Work::Miss)),
        ("hot key", HOT_STEP, hot(Work::HotEarly, HOT_STEP), hot(Work::HotEarly, 2 * HOT_STEP)),
        new_varied("batch", |plain| Request { batch: 64, ..plain }),
        new_varied("dedup id", |plain| Request { dedup_ids: true, ..plain }),
        new_varied("budget", |plain| Request { limit_bytes: Some(16 << 30), budget: true, ..plain }),
        consuming("read_topic", Work::ReadTopic),
        consuming("commit_later", Work::CommitLater),
        consuming("transaction", Work::Advance),
    ] {
        let fewer = count::totals(rig, program, &fewer)?;
        let more = count::totals(rig, program, &more)?;
        let cost = |counted, total: fn(&Totals) -> u64| Cost {
            work,
            counted,
            count: total(&more).saturating_sub(total(&fewer)) as f64 / step as f64,
        };
        costs.extend([
            cost(Counted::Instructions, |totals| totals.instructions),
            cost(Counted::Allocations, |totals| totals.allocations),
            cost(Counted::SystemCalls, |totals| totals.system_calls),
        ]);
    }
    for (work, counted, figure, request) in [
        ("cold lookup", Counted::BytesRead, "read_bytes", Request { lookups: DISK_OPERATIONS, ..long.with(Work::Hit) }),
        (
            "trickle",
            Counted::BytesDirtied,
            "write_bytes",
            Request { messages: DISK_OPERATIONS, ..long.with(Work::Trickle) },
        ),
    ] {
        page_cache::evict(&request.dir)?;
        let count = run(&request)?.get(figure).map_or(0.0, |bytes| bytes / DISK_OPERATIONS as f64);
        ensure!(
            count > 0.0,
            "Linux counts no {figure} under {}, as for a file system in memory",
            request.dir.display()
        );
        costs.push(Cost { work, counted, count });
    }
    Ok(costs)
}

/// Checks the append rate against the bare loop's. Noise can only slow a run down, so the best run of each is compared.
fn keep_up_with_bare_loop(rig: &Rig) -> Result<()> {
    let request = rig.request(Work::Append, "store", BARE_LOOP_MESSAGES, BODY_BYTES);
    let seconds = |run: fn(&Rig, &Request) -> Result<Figures>| -> Result<f64> {
        rig.clear()?;
        rig.quiesce()?;
        Ok(run(rig, &request)?[WALL])
    };
    let (mut ours, mut bare) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..BARE_LOOP_TRIES {
        ours = ours.min(seconds(Rig::run_ours)?);
        bare = bare.min(seconds(Rig::run_bare_loop)?);
    }
    let share = bare / ours;
    println!("{:<12} {share:.2} times the bare loop's rate, at least {MIN_SHARE_OF_BARE_LOOP} allowed", "append");
    ensure!(share >= MIN_SHARE_OF_BARE_LOOP, "appends have fallen far behind the bare loop");
    Ok(())
}
