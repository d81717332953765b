//! The commands that answer an operator's questions, as whole processes on a cached store.

use anyhow::{Result, ensure};
use mqsilo_benches::{TOPIC, Work};
use serde_json::json;

use super::{FEW, MANY, SMALL};
use crate::bench::process::{self, HEAP, WALL};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};
use crate::bench::samples::Samples;

const STORES: [u64; 2] = [FEW, MANY];
/// Each store ends with this, so that a search has an answer and must reach the end for it.
const NEEDLE: &str = "parcel 7002 was refused";
/// The key of the first message, and of a delayed one at the end, so that a trace spans the store.
const DELAYED_KEY: &str = "order-0";
const TEXT: &str = "was refused";
/// It has no literal to skip to, so every byte of every body is looked at.
const PATTERN: &str = r"[0-9]{4}\s\w+";

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    let ending = rig.path("ending.jsonl");
    let delayed = json!({
        "topic": "SCHEDULE_TOPIC_XXXX", "queue_id": 17, "keys": [DELAYED_KEY], "body": "",
        "properties": {"DELAY": "18", "REAL_TOPIC": TOPIC, "REAL_QID": "0"},
    });
    std::fs::write(&ending, format!("{delayed}\n{}\n", json!({"topic": TOPIC, "body": NEEDLE})))?;
    for stored in STORES {
        rig.run_ours(&rig.request(Work::Load, stored, stored, SMALL.bytes))?;
        process::watch(rig.cli("append", &rig.path(stored))?.arg(&ending))?;
    }

    let counted = |stored| format!(r#""messages":{},"#, rig.scaled(stored) + 1);
    let found = |_| NEEDLE.to_owned();
    for (name, samples) in [
        ("`mqsilo stat --by topic`", ask(rig, "stat", &["--by", "topic"], counted)?),
        ("`mqsilo dump --grep`, a text", ask(rig, "dump", &["--grep", TEXT], found)?),
        ("`mqsilo dump --grep`, a pattern", ask(rig, "dump", &["--grep", PATTERN], found)?),
        ("`mqsilo read --grep`, a text", ask(rig, "read", &["-t", TOPIC, "--grep", TEXT], found)?),
    ] {
        let rate = samples.of(MANY, WALL).into_rate(rig.scaled(MANY));
        outcome.rows.extend([
            Row::new(format!("{name}, 10M messages"), Unit::PerSecond, rate),
            Row::new(format!("{name}, heap, 10M messages"), Unit::Bytes, samples.of(MANY, HEAP))
                .against(samples.of(FEW, HEAP).named("1M messages")),
        ]);
    }

    for (name, samples) in [
        ("`mqsilo read --last 10`", ask(rig, "read", &["-t", TOPIC, "--last", "10"], found)?),
        ("`mqsilo trace`", ask(rig, "trace", &[DELAYED_KEY], |_| "scheduled".to_owned())?),
        ("`mqsilo pending`", ask(rig, "pending", &[], |_| DELAYED_KEY.to_owned())?),
    ] {
        outcome.rows.push(
            Row::new(format!("{name}, 10M messages"), Unit::Seconds, samples.of(MANY, WALL))
                .against(samples.of(FEW, WALL).named("1M messages")),
        );
    }
    Ok(())
}

/// Times a command on both stores. Its JSON must hold the text that `answer` gives for a store of that size.
fn ask(rig: &Rig, command: &str, args: &[&str], answer: impl Fn(u64) -> String) -> Result<Samples<u64>> {
    rig.interleave(&STORES, |stored| {
        let (figures, printed) = process::watch(rig.cli(command, &rig.path(stored))?.args(args).arg("--json"))?;
        let (printed, answer) = (String::from_utf8_lossy(&printed), answer(stored));
        ensure!(printed.contains(&answer), "`{command}` did not print {answer}:\n{printed:.500}");
        Ok(figures)
    })
}
