//! The state that a work queue's handles, leases and upkeep thread share, and the events on which they wait.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener, Listener};
use mqsilo::Store;

use crate::claim::Claim;
use crate::locking::lock;
use crate::offload::Tasks;
use crate::options::Now;
use crate::state::{State, Step};
use crate::{Error, ErrorKind, Options, Result};

/// The longest sleep of the upkeep thread. It bounds how long a jump of the clock goes unnoticed, and is also how often
/// the thread releases old records to retention.
const TICK: Duration = Duration::from_millis(250);
/// Those who wait for a job are spread over this many events, so that the end of a job wakes few of them.
const END_EVENTS: usize = 61;

#[derive(Debug)]
pub(crate) struct Shared {
    /// Marks this queue as open in the process. It is the first field so that it is dropped before the store, whose
    /// address it uses as a key.
    _claim: Claim,
    pub(crate) store: Arc<Store>,
    guarded: Mutex<Guarded>,
    /// Notified when a job may be available. One worker is woken, and that worker wakes the next.
    pub(crate) work: Arc<WorkSignal>,
    /// Notified when a lease may have ended during a shutdown, or while the store has no room for records.
    pub(crate) lease_ended: Event,
    job_ended: [Event; END_EVENTS],
    tasks: Tasks,
    /// True if a write, and so also taking the lock, can take too long for a future to do it itself.
    can_wait: bool,
}

struct Guarded {
    state: State,
    /// A future that wakes a worker when a message is appended to the topic. It is stored here because dropping it
    /// would cancel the wake-up.
    arrival: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// The time at which the upkeep thread will next wake up. `None` if there is no such thread or it must exit.
    next_upkeep: Option<Instant>,
}

impl std::fmt::Debug for Guarded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.state.fmt(f)
    }
}

#[derive(Debug, Default)]
pub(crate) struct WorkSignal(pub(crate) Event);

impl Wake for WorkSignal {
    fn wake(self: Arc<Self>) {
        self.0.notify(1);
    }
}

impl Shared {
    pub(crate) fn open(store: &Arc<Store>, topic: &str, group: &str, options: &Options) -> Result<Self> {
        options.check()?;
        let _claim = Claim::take(store, group)?;
        let next_upkeep = (!options.is_manual).then(Instant::now);
        let guarded =
            Mutex::new(Guarded { state: State::open(store, topic, group, options)?, arrival: None, next_upkeep });
        Ok(Self {
            _claim,
            store: store.clone(),
            guarded,
            work: Arc::default(),
            lease_ended: Event::new(),
            job_ended: std::array::from_fn(|_| Event::new()),
            tasks: Tasks::new(!options.is_manual),
            can_wait: store.writes_can_wait(),
        })
    }

    /// Runs an operation on the state under the lock, and then wakes any worker, shutdown or upkeep that it may affect.
    pub(crate) fn run<T>(&self, operation: impl FnOnce(&mut State, Now) -> Result<T>) -> Result<T> {
        let mut guarded = lock(&self.guarded);
        let outcome = guarded.state.run(operation);
        self.wake_others(guarded);
        outcome
    }

    /// Calls `look` with the state under the lock. It must not change any job.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut State) -> T) -> T {
        look(&mut lock(&self.guarded).state)
    }

    /// Starts `work` for a future. It runs at once if it cannot take long, and otherwise on the upkeep thread.
    pub(crate) fn start<T: Send + 'static, W: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static>(
        self: &Arc<Self>,
        work: W,
    ) -> impl Future<Output = Result<T>> + Send + use<T, W> {
        let started = if self.can_wait { Err(self.offload(work)) } else { Ok(work(self)) };
        async move {
            match started {
                Ok(outcome) => outcome,
                Err(offloaded) => offloaded.await,
            }
        }
    }

    /// Starts `work` on the upkeep thread.
    pub(crate) fn offload<T: Send + 'static, W: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static>(
        self: &Arc<Self>,
        work: W,
    ) -> impl Future<Output = Result<T>> + Send + use<T, W> {
        let shared = self.clone();
        self.tasks.start(move || work(&shared))
    }

    /// Does one step of the search for a job. If `will_wait` is true, also arranges for the next message in the topic
    /// to notify [`work`](Self::work), so that the caller can wait on that if there is no job.
    pub(crate) fn take(&self, will_wait: bool) -> Result<Step> {
        let mut guarded = lock(&self.guarded);
        let Guarded { state, arrival, .. } = &mut *guarded;
        if state.is_shut_down {
            return Err(Error::new(ErrorKind::ShutDown, "the work queue has been shut down"));
        }
        if will_wait {
            // Drop the old future before creating the new one. Dropped afterwards, it would forward a notification that
            // it had already received to the new one, causing a spurious wake-up.
            *arrival = None;
            let mut next = Box::pin(state.ledger.lanes.arrival());
            if next.as_mut().poll(&mut Context::from_waker(&Waker::from(self.work.clone()))).is_ready() {
                self.work.0.notify(1);
            }
            *arrival = Some(next);
        }
        let step = state.run(State::take).and_then(|step| match step {
            Step::Idle => self.check_open().map(|()| step),
            step => Ok(step),
        });
        match step {
            Ok(Step::Idle) => self.wake_upkeep_if_needed(guarded),
            _ => self.wake_others(guarded),
        }
        step
    }

    /// Fails if the store is closed. `wait_for_room` with a zero timeout is used only as a check, because it fails on a
    /// closed store and needs no reader.
    pub(crate) fn check_open(&self) -> Result<()> {
        Ok(self.store.wait_for_room(Duration::ZERO).map(drop)?)
    }

    fn wake_others(&self, guarded: MutexGuard<'_, Guarded>) {
        let is_end_awaited = guarded.state.is_shut_down || guarded.state.ledger.shortage().is_some();
        self.wake_upkeep_if_needed(guarded);
        self.work.0.notify(1);
        if is_end_awaited {
            self.lease_ended.notify(usize::MAX);
        }
    }

    fn wake_upkeep_if_needed(&self, mut guarded: MutexGuard<'_, Guarded>) {
        let wanted = Some(guarded.state.next_change()).filter(|&wait| wait < TICK).map(|wait| Instant::now() + wait);
        if wanted.is_some() && wanted < guarded.next_upkeep {
            guarded.next_upkeep = wanted;
            drop(guarded);
            self.tasks.wake_up.notify(1);
        }
    }

    /// Returns the event that is notified when the job with this number may have ended.
    pub(crate) fn end_of(&self, number: u64) -> &Event {
        &self.job_ended[(number % END_EVENTS as u64) as usize]
    }

    /// Wakes everyone who waits for a job or a lease to end.
    pub(crate) fn announce_ends(&self) {
        for event in self.job_ended.iter().chain([&self.lease_ended]) {
            event.notify(usize::MAX);
        }
    }

    /// Stops leasing jobs. Returns a listener that is notified when a lease may have ended, or `None` if no leases
    /// remain.
    pub(crate) fn begin_shutdown(&self) -> Option<EventListener> {
        let mut guarded = lock(&self.guarded);
        guarded.state.is_shut_down = true;
        self.work.0.notify(usize::MAX);
        (guarded.state.leased() > 0).then(|| self.lease_ended.listen())
    }

    pub(crate) fn run_upkeep(&self) {
        let mut release_at = Instant::now();
        loop {
            let woken = self.tasks.wake_up.listen();
            self.tasks.run();
            let mut guarded = lock(&self.guarded);
            let Some(mut next_upkeep) = guarded.next_upkeep else { break };
            let is_due = Instant::now() >= next_upkeep;
            if is_due {
                let wait = upkeep_once(&mut guarded.state, &mut release_at);
                next_upkeep = *guarded.next_upkeep.insert(Instant::now() + wait);
            }
            drop(guarded);
            if is_due {
                // Wake one more worker, in case the one that was last woken is a future that is no longer polled.
                self.work.0.notify_additional(1);
                self.announce_ends();
            }
            woken.wait_deadline(next_upkeep);
        }
        self.tasks.close();
    }

    pub(crate) fn end_upkeep(&self) {
        lock(&self.guarded).next_upkeep = None;
        self.tasks.wake_up.notify(1);
    }
}

/// Does one round of upkeep, and returns how long to sleep. `release_at` is when old records are next released.
fn upkeep_once(state: &mut State, release_at: &mut Instant) -> Duration {
    let mut outcome = state.run(State::upkeep);
    if Instant::now() >= *release_at {
        let released = state.run(State::release);
        if !matches!(released, Ok(true)) {
            *release_at = Instant::now() + TICK;
        }
        outcome = released.and_then(|has_more| Ok(has_more | outcome?));
    }
    match outcome {
        // More upkeep is pending. Pause briefly anyway, so that workers can take the lock.
        Ok(true) => Duration::from_micros(200),
        Ok(false) => state.next_change().min(TICK),
        Err(cause) => {
            if cause.kind() != ErrorKind::Store(mqsilo::ErrorKind::Closed) {
                tracing::warn!(%cause, "the work queue's upkeep failed, and is tried again");
            }
            TICK
        }
    }
}

/// Waits for `listener`, and returns false if `deadline` has already passed.
pub(crate) fn wait(listener: EventListener, deadline: Option<Instant>) -> bool {
    match deadline {
        Some(deadline) if Instant::now() >= deadline => return false,
        Some(deadline) => _ = listener.wait_deadline(deadline),
        None => listener.wait(),
    }
    true
}
