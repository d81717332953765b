//! Carries out changes to jobs, for this instance's callers and for the instances on standby.

use std::time::{Duration, Instant};

use event_listener::Listener;

use crate::lanes::REQUESTS;
use crate::ledger::{Served, act_on_all};
use crate::request::{Answer, Request};
use crate::shared::{Shared, TICK};
use crate::state::State;
use crate::{Result, standby};

/// The shortest pause after a failure, however many requests arrive.
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// Carries out `request`, through the active instance if that is another one. Returns how many jobs it has changed.
pub(crate) fn submit(shared: &Shared, request: &Request) -> Result<u64> {
    let mut count = 0;
    // If nothing was written, another instance may have taken over unnoticed, and have jobs that this one lacks.
    let confirm = || shared.run(|state, _| state.ledger.confirm_term(&shared.store));
    match carry_out(shared, request, &mut count).and_then(|()| if count == 0 { confirm() } else { Ok(()) }) {
        Err(error) if error.is_standby() => Ok(count + standby::ask(shared, request)?),
        outcome => outcome.map(|()| count),
    }
}

/// Adds the number of changed jobs to `count`, even if a later one fails.
fn carry_out(shared: &Shared, request: &Request, count: &mut u64) -> Result<()> {
    let store = &shared.store;
    let (action, filter) = match request {
        Request::Act(action, filter) => (*action, filter),
        Request::StopRecurring(name) => {
            *count += u64::from(shared.run(|state, now| state.stop_recurring(name, now))?);
            return Ok(());
        }
    };
    let jobs = shared.run(|state, now| state.ledger.select(store.clone(), filter.clone(), now.wall))?;
    let act = |jobs| shared.run(|state, now| state.ledger.act(store, action, jobs, filter, now.wall));
    let acted = act_on_all(jobs, |jobs| act(jobs).inspect(|changed| *count += changed));
    shared.announce_ends();
    if acted? > 0 { shared.record_all() } else { Ok(()) }
}

/// Serves all the requests that instances on standby have stored. `unsent` is the answer to a request that was carried
/// out, for as long as it could not be stored.
pub(crate) fn serve(shared: &Shared, unsent: &mut Option<Answer>) -> Result<()> {
    while !shared.is_dropped() {
        if let Some(answer) = *unsent {
            shared.run(|state, _| state.ledger.reply(&shared.store, answer))?;
            *unsent = None;
        }
        match shared.run(|state, now| state.ledger.serve(&shared.store, now.wall))? {
            Served::All => break,
            Served::Some => {}
            Served::UpTo(offset, request) => {
                let mut count = 0;
                shared.inspect(|state| state.set_serving(true));
                let outcome = carry_out(shared, &request, &mut count);
                shared.inspect(|state| state.set_serving(false));
                *unsent = Some(outcome.map(|()| (offset, count))?);
            }
        }
    }
    Ok(())
}

/// Serves the requests if this instance is active, and otherwise considers taking over.
fn serve_or_watch(shared: &Shared, unsent: &mut Option<Answer>) -> Result<()> {
    let was_standby = shared.inspect(|state| state.is_standby());
    if was_standby {
        shared.inspect(State::consider_taking_over)?;
    }
    serve(shared, unsent)?;
    // An instance that has been shut down takes over only to serve requests.
    if was_standby { shared.run(|state, _| if state.is_shut_down { state.vacate() } else { Ok(()) }) } else { Ok(()) }
}

/// The body of the thread that each instance has in a store that several instances write.
pub(crate) fn keep_serving(shared: &Shared) {
    let (mut reader, mut unsent) = (shared.inspect(|state| state.ledger.lanes.read(&shared.store, REQUESTS, 0)), None);
    loop {
        let (woken, _arrival) = (shared.requests.0.listen(), shared.requests.on(reader.arrival()));
        if shared.is_dropped() || shared.check_open().is_err() {
            return;
        }
        match serve_or_watch(shared, &mut unsent) {
            Err(error) if error.is_standby() => unsent = None,
            Err(cause) => {
                tracing::warn!(%cause, "the work queue could not serve the other instances, and will try again");
                std::thread::sleep(RETRY_AFTER);
            }
            Ok(()) => {}
        }
        woken.wait_deadline(Instant::now() + TICK);
    }
}
