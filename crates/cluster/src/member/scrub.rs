//! Checks a node's files in the background, so that damage is repaired while the other nodes still have intact copies.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mqsilo::{Error, ErrorKind, Result, Verification};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::peers::is_disputed;
use super::shared::{Shared, blocking};
use crate::error::{damaged, failed};

/// A check pauses for this many times as long as it has just worked, to leave the disk to the application.
const PAUSE_FACTOR: u32 = 4;
/// The pause between two checks is at least this many times as long as a check.
const REST_FACTOR: u32 = 20;
const MAX_REST: Duration = Duration::from_secs(7 * 24 * 3600);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Checks the files again and again, and returns the first damage that it finds.
pub(super) async fn run(shared: &Arc<Shared>, interval: Duration) -> Error {
    let (mut rest, mut was_disputed) = (interval, false);
    loop {
        let rested_from = Instant::now();
        while rested_from.elapsed() < rest {
            sleep(LOOK_EVERY.min(rest)).await;
            // If two nodes differ and no majority decides between them, the one with damage must find out soon.
            if !std::mem::replace(&mut was_disputed, is_disputed(shared)) && was_disputed {
                break;
            }
        }
        let started = Instant::now();
        // Damage stays, whereas a check that overlaps the installation of a snapshot can see faults that are none.
        if check(shared).await.is_err() {
            match check(shared).await {
                Err(cause) if cause.kind() == ErrorKind::Damaged => return cause,
                Err(cause) => tracing::warn!(%cause, "the node's files were not checked"),
                Ok(()) => {}
            }
        }
        rest = interval.max((started.elapsed() * REST_FACTOR).min(MAX_REST));
    }
}

async fn check(shared: &Arc<Shared>) -> Result<()> {
    let (log, ended) = (shared.log.clone(), shared.replica.ended.clone());
    blocking(move || log.indexes().take_while(|_| !ended.initialized()).try_for_each(|it| log.id_at(it).map(drop)))
        .await?;

    let replica = &shared.replica;
    let Some(store) = replica.store().as_ref().map(Arc::downgrade) else { return Ok(()) };
    let (path, options, (done, verified)) =
        (replica.directory.store.clone(), replica.options.clone(), oneshot::channel());
    // A verification cannot be cancelled, so it gets a thread of its own, for which a shutdown does not wait.
    let verify = move || {
        let mut resumed = Instant::now();
        let found = Verification::of_with(path, &options, |_| {
            if !done.is_closed() {
                thread::sleep((resumed.elapsed() * PAUSE_FACTOR).min(LOOK_EVERY));
            }
            resumed = Instant::now();
        });
        drop(done.send(found));
    };
    thread::Builder::new().name("mqsilo-scrub".to_owned()).spawn(verify).map_err(failed)?;
    let found = verified.await.map_err(failed)?;
    if !replica.holds(&store) {
        return Ok(());
    }
    found?.faults.first().map_or(Ok(()), |fault| Err(damaged(fault)))
}
