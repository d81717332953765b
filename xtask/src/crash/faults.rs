//! Fails each I/O call of a workload in turn.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mqsilo::ErrorKind;

use super::life::{Life, State};
use super::recorder::Fault;
use super::start;
use super::step::{Record, Step};
use super::workers::{catch_panic, run_all, scratch};

const WORKLOAD_STEPS: usize = 30;
const STEPS_AFTER_A_FAULT: usize = 4;

/// Strikes one call in `thinning`, or only the one given, with each kind of fault.
pub fn run(seeds: impl Iterator<Item = u64>, thinning: usize, only: Option<usize>) -> Result<String> {
    let (mut calls, reported, scratch) = (0, AtomicUsize::new(0), scratch()?);
    for seed in seeds {
        let again = |at| format!("`cargo xtask crash faults --seed {seed} --at {at}` runs this failure again");
        let (state, count) = prepare(seed, &scratch.path().join("disk")).context(again(0))?;
        let struck = only.map_or(0..count, |call| call..call + 1).step_by(thinning);
        calls += struck.len();
        run_all(struck, |call, root| {
            for fault in [Fault::Eio(call), Fault::Enospc(call), Fault::FullDisk(call)] {
                let errors = catch_panic(|| strike(root, &state, seed, fault));
                let errors = errors.with_context(|| format!("with {fault:?}")).with_context(|| again(call))?;
                reported.fetch_add(errors, Ordering::Relaxed);
            }
            Ok(())
        })?;
    }
    let reported = reported.into_inner();
    ensure!(reported > 0 || only.is_some(), "no fault was ever reported");
    Ok(format!("{calls} I/O calls, each met with EIO, ENOSPC and a disk that stays full; {reported} errors reported"))
}

/// The state to start from, and how many calls the workload makes. Odd seeds start after a power cut.
fn prepare(seed: u64, root: &Path) -> Result<(State, usize)> {
    let rng = &mut Rng::with_seed(seed);
    let mut state = if rng.bool() { start::empty(rng) } else { start::with_large_positions(rng) };
    if seed % 2 == 1 {
        let mut life = Life::start(root, state)?;
        (0..WORKLOAD_STEPS).try_for_each(|_| life.take(&life.random_step(rng)))?;
        life.take(&Step::Open)?;
        (0..STEPS_AFTER_A_FAULT).try_for_each(|_| life.take(&Step::Append(Record::random(rng))))?;
        state = life.now().after_power_cut(rng);
    }
    let (mut life, rng) = (Life::start(root, state.clone())?, &mut Rng::with_seed(!seed));
    (0..WORKLOAD_STEPS).try_for_each(|_| life.take(&life.random_step(rng)))?;
    let calls = life.recorder.lock().calls;
    Ok((state, calls))
}

/// Runs the workload into the fault and a little further, then cuts the power. Returns how many errors were reported.
fn strike(root: &Path, state: &State, seed: u64, fault: Fault) -> Result<usize> {
    let (mut life, rng) = (Life::start(root, state.clone())?, &mut Rng::with_seed(!seed));
    life.recorder.lock().fault = Some(fault);
    let (mut errors, mut struck_at) = (0, None);
    for number in 0..WORKLOAD_STEPS + STEPS_AFTER_A_FAULT {
        let (step, moments) = (life.random_step(rng), life.moments.len());
        let outcome = attempt(&mut life, &step)?;
        if let Some(kind) = outcome {
            errors += 1;
            match fault {
                Fault::FullDisk(call) => outlast_full_disk(&mut life, kind, step, call % 2 == 0, rng)?,
                Fault::Eio(_) | Fault::Enospc(_) => carry_on(&mut life, step, rng)?,
            }
        }
        let has_struck = life.recorder.lock().failed_calls > 0;
        if has_struck && number >= struck_at.get_or_insert((number, moments)).0 + STEPS_AFTER_A_FAULT {
            break;
        }
    }
    let Some((_, first_moment)) = struck_at else { return Ok(0) };
    let (any, last) = (life.moments[rng.usize(first_moment..life.moments.len())].clone(), life.now());
    drop(life);
    for state in [any.after_power_cut(rng), last.after_losing_all_unsynced()] {
        Life::start(root, state).and_then(|mut life| life.take(&Step::Open)).context("after a power cut")?;
    }
    Ok(errors)
}

/// Takes a step that may meet the fault, and returns the kind of error if it did.
fn attempt(life: &mut Life, step: &Step) -> Result<Option<ErrorKind>> {
    let before = life.model().clone();
    let Err(error) = life.take(step) else { return Ok(None) };
    let kind = match error.downcast_ref::<mqsilo::Error>().map(mqsilo::Error::kind) {
        Some(kind @ (ErrorKind::Io | ErrorKind::DiskFull)) if life.recorder.lock().failed_calls > 0 => kind,
        _ => return Err(error),
    };
    // A refused append leaves no trace. One whose sync failed is in the log, with no promise.
    if step.only_appends() || (!step.records().is_empty() && kind != ErrorKind::Io) {
        *life.model() = before;
    }
    let in_doubt = life.model().clone();
    if life.is_open() {
        life.take(&Step::Read).with_context(|| format!("after: {error:#}"))?;
    }
    if step.records().is_empty() {
        *life.model() = in_doubt;
    }
    Ok(Some(kind))
}

/// Tries again as a user would: at once, and if that fails too, after reopening.
fn carry_on(life: &mut Life, failed: Step, rng: &mut Rng) -> Result<()> {
    if !life.is_open() || attempt(life, &again(&failed, rng))?.is_some() {
        life.take(&Step::Open).and_then(|()| life.take(&again(&failed, rng))).context("after reopening")?;
    }
    Ok(())
}

fn outlast_full_disk(life: &mut Life, kind: ErrorKind, failed: Step, reopen: bool, rng: &mut Rng) -> Result<()> {
    ensure!(kind == ErrorKind::DiskFull, "a full disk is reported as {kind:?} in the step {failed}");
    // With no message there is nothing to read or prune, and perhaps no store.
    if life.model().queue_ends().len() > 0 {
        if reopen || !life.is_open() {
            life.take(&Step::Open).context("on a full disk")?;
        }
        life.take(&Step::Prune { keep_bytes: 0 }).and_then(|()| life.take(&Step::Read)).context("on a full disk")?;
    }
    life.recorder.lock().fault = None;
    if !life.is_open() {
        life.take(&Step::Open)?;
    }
    life.take(&Step::AppendDurable(Record::random(rng))).context("after room was made")?;
    life.take(&again(&failed, rng)).context("after room was made")
}

/// The same step, but with a message that can be told from the first.
fn again(step: &Step, rng: &mut Rng) -> Step {
    if step.records().is_empty() { step.clone() } else { Step::AppendDurable(Record::random(rng)) }
}
