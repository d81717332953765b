//! The operator's commands, as whole processes on a cached store.

use std::fs;

use anyhow::Result;
use mqsilo_benches::{Figures, Keys, TOPIC, Work};
use serde_json::Value;

use super::{FEW, MANY, SMALL};
use crate::bench::process::{self, HEAP, WALL};
use crate::bench::results::Outcome;
use crate::bench::rig::Rig;
use crate::bench::row::{Row, Unit};

const STORES: [u64; 2] = [FEW, MANY];
/// One run of a few milliseconds is too short to time alone.
const KEYS_PER_ROUND: u64 = 10;

pub fn measure(rig: &Rig, outcome: &mut Outcome) -> Result<()> {
    for stored in STORES {
        rig.run_ours(&rig.request(Work::Load, stored, stored, SMALL.bytes))?;
    }
    let lookups = rig.interleave(&STORES, |stored| query_and_get(rig, stored))?;
    outcome.rows.extend(["query", "get"].map(|name| {
        Row::new(format!("`mqsilo {name}`, 10M messages"), Unit::Seconds, lookups.of(MANY, name))
            .against(lookups.of(FEW, name).named("1M messages"))
    }));

    let rebuilds = rig.interleave(&STORES, |stored| {
        let store = rig.path(stored);
        for derived in ["consumequeue", "index"] {
            fs::remove_dir_all(store.join(derived))?;
        }
        Ok(process::watch(rig.cli("repair", &store)?.arg("--apply"))?.0)
    })?;
    // Coming second, this also shows that the rebuilt stores are whole.
    let verifies =
        rig.interleave(&STORES, |stored| Ok(process::watch(&mut rig.cli("verify", &rig.path(stored))?)?.0))?;
    for (name, samples) in [("`mqsilo verify`", verifies), ("full rebuild", rebuilds)] {
        let rate = samples.of(MANY, WALL).into_rate(rig.scaled(MANY));
        outcome.rows.extend([
            Row::new(format!("{name}, 10M messages"), Unit::PerSecond, rate),
            Row::new(format!("{name}, heap, 10M messages"), Unit::Bytes, samples.of(MANY, HEAP))
                .against(samples.of(FEW, HEAP).named("1M messages")),
        ]);
    }
    Ok(())
}

/// The mean seconds of each, over keys spread through the store.
fn query_and_get(rig: &Rig, stored: u64) -> Result<Figures> {
    let (store, mut keys) = (rig.path(stored), Keys::default());
    let (mut query, mut get) = (0.0, 0.0);
    for step in 0..KEYS_PER_ROUND {
        let key = keys.of(step * rig.scaled(stored) / KEYS_PER_ROUND);
        let (figures, found) = process::watch(rig.cli("query", &store)?.args(["-t", TOPIC, "-k", key, "--json"]))?;
        query += figures[WALL];
        let offset = serde_json::from_slice::<Value>(&found)?["physical_offset"].to_string();
        get += process::watch(rig.cli("get", &store)?.args([&offset, "--json"]))?.0[WALL];
    }
    Ok([("query", query), ("get", get)].map(|(name, sum)| (name.to_owned(), sum / KEYS_PER_ROUND as f64)).into())
}
