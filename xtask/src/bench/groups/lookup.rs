//! Lookups by key.

use anyhow::{Result, ensure};
use mqsilo_benches::{Request, Work};

use super::files;
use super::stocked::Stocked;
use super::{FEW, SMALL};
use crate::bench::chart::Panel;
use crate::bench::contender::Contender::{self, Mqsilo, Rocketmq4};
use crate::bench::contender::FJALL;
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::{RATE, Samples};

const KEYS: u64 = 20_000_000;
/// A fourth store of this size would push the others out of the cache, so only one release of RocketMQ takes part.
const CONTENDERS: [Contender; 3] = [Mqsilo, Rocketmq4, FJALL];
/// For each lookup in a store that counts as cached: one page in a thousand.
const MOST_DISK_BYTES: f64 = 4.0;
const HOT_LOOKUPS: u64 = 20_000;
/// A hundredth of the usual file.
const SMALL_FILE_KEYS: u64 = 200_000;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let request = rig.request(Work::Load, "store", KEYS, SMALL.bytes);
    let mut stores = Stocked::loaded(rig, &CONTENDERS, &request)?;
    // Loading the later stores has pushed the earlier ones out of the cache. `fjall` has a cache of its own.
    [Mqsilo, Rocketmq4].into_iter().try_for_each(|contender| files::load(&rig.path(contender)))?;
    for (work, name) in [(Work::Hit, "hit"), (Work::Miss, "miss")] {
        let samples = stores.read(&CONTENDERS, &request.with(work))?;
        for contender in [Mqsilo, FJALL] {
            let each = samples.of(contender, "read_bytes").over(&samples.of(contender, "operations")).highest();
            ensure!(each < MOST_DISK_BYTES, "{contender} read {each:.0} B from disk for each lookup; add memory");
        }
        let what = format!("{name}, {}M keys, {SMALL}", KEYS / 1_000_000);
        outcome.rows.extend(rows(&format!("lookup {what}"), &samples, &[Rocketmq4]));
        outcome.panels.push(Panel::new(format!("Lookup {what}"), &samples, &CONTENDERS));
    }

    let cases = [(Mqsilo, Work::ManyHits), (Rocketmq4, Work::Hit)];
    let samples = stores.read_each(&cases, |(contender, work)| (contender, request.with(work)))?;
    let [ours, theirs] = cases.map(|case| samples.of(case, RATE));
    let work = format!("lookup hit, 256 keys a call, {}M keys, {SMALL}", KEYS / 1_000_000);
    outcome.rows.push(Row::new(work, Unit::PerSecond, ours).against(theirs.named(Rocketmq4)));
    Ok(())
}

pub fn rows(work: &str, samples: &Samples<Contender>, rocketmq: &[Contender]) -> [Row; 2] {
    [rocketmq, &[FJALL]]
        .map(|peers| Row::new(work, Unit::PerSecond, samples.rate(Mqsilo)).against(samples.fastest(peers)))
}

/// In both stores the last file is nine tenths full.
pub fn measure_many_files(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let mut sessions = Vec::new();
    for files in [1, 100] {
        let load = Request {
            index_entries: Some(rig.scaled(SMALL_FILE_KEYS) as u32 + 1),
            index_slots: Some(rig.scaled(SMALL_FILE_KEYS / 4) as u32),
            lookups: rig.scaled(FEW),
            ..rig.request(Work::Load, files, files * SMALL_FILE_KEYS - SMALL_FILE_KEYS / 10, SMALL.bytes)
        };
        let mut session = rig.start(Mqsilo)?;
        session.ask(&load)?;
        session.ask(&load.with(Work::Miss))?;
        sessions.push((session, load.with(Work::Miss)));
    }
    let samples = rig.interleave(&[0, 1], |case| {
        let (session, request) = &mut sessions[case];
        session.ask(request)
    })?;
    let [one, hundred] = [0, 1].map(|case| samples.of(case, RATE).map(f64::recip));
    outcome.rows.push(Row::new("lookup miss, 100 index files", Unit::Seconds, hundred).against(one.named("1 file")));
    Ok(())
}

pub fn measure_hot_key(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let request = Request { lookups: rig.scaled(HOT_LOOKUPS), ..rig.request(Work::HotLoad, "store", FEW, SMALL.bytes) };
    let mut session = rig.start(Mqsilo)?;
    session.ask(&request)?;
    let cases = [Work::HotEarly, Work::HotNewest];
    let samples = rig.interleave(&cases, |work| session.ask(&request.with(work)))?;
    let [early, newest] = cases.map(|work| samples.of(work, RATE).map(f64::recip));
    let work = "lookup at an early time, 1M messages with one key";
    outcome.rows.push(Row::new(work, Unit::Seconds, early).against(newest.named("the newest")));
    Ok(())
}
