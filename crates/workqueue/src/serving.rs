//! Carries out changes to jobs, for this instance's callers and for the instances on standby.

use std::time::{Duration, Instant};

use event_listener::Listener;

use crate::lanes::REQUESTS;
use crate::ledger::{Served, act_on_all};
use crate::request::Request;
use crate::shared::{Shared, TICK};
use crate::{ErrorKind, Result, standby};

/// The shortest pause after a failure, however many requests arrive.
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// Carries out `request`, through the active instance if that is another one. Returns how many jobs it has changed.
pub(crate) fn submit(shared: &Shared, request: &Request) -> Result<u64> {
    let mut count = 0;
    match carry_out(shared, request, &mut count) {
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

/// Serves all the requests that instances on standby have stored.
pub(crate) fn serve(shared: &Shared) -> Result<()> {
    loop {
        match shared.run(|state, now| state.ledger.serve(&shared.store, now.wall))? {
            Served::All => return Ok(()),
            Served::Some => {}
            Served::UpTo(offset, request) => {
                let mut count = 0;
                carry_out(shared, &request, &mut count)?;
                shared.run(|state, _| state.ledger.reply(&shared.store, (offset, count)))?;
            }
        }
    }
}

/// Serves the requests if this instance is active, and otherwise considers taking over.
pub(crate) fn serve_or_watch(shared: &Shared) -> Result<()> {
    let watched = shared.inspect(|state| if state.is_standby() { state.consider_taking_over() } else { Ok(()) });
    let outcome = watched.and_then(|()| serve(shared));
    outcome.or_else(|error| if error.is_standby() { Ok(()) } else { Err(error) })
}

/// The body of the thread that each instance has in a store that several instances write.
pub(crate) fn keep_serving(shared: &Shared) {
    let mut reader = shared.inspect(|state| state.ledger.lanes.read(&shared.store, REQUESTS, 0));
    loop {
        let (woken, _arrival) = (shared.requests.0.listen(), shared.requests.on(reader.arrival()));
        if !shared.has_upkeep() {
            return;
        }
        if let Err(cause) = serve_or_watch(shared).and_then(|()| shared.check_open()) {
            if cause.kind() == ErrorKind::Store(mqsilo::ErrorKind::Closed) {
                return;
            }
            tracing::warn!(%cause, "the work queue could not serve the other instances, and will try again");
            std::thread::sleep(RETRY_AFTER);
        }
        woken.wait_deadline(Instant::now() + TICK);
    }
}
