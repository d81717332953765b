//! The state that a work queue's handles, leases and upkeep thread share, and the events on which they wait.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener, Listener};
use mqsilo::Store;

use crate::claim::Claim;
use crate::joined::{Joined, Recording};
use crate::locking::lock;
use crate::offload::Tasks;
use crate::options::Now;
use crate::state::{State, Step};
use crate::{Error, ErrorKind, Options, Result};

/// The longest sleep of the upkeep thread. It bounds how long a jump of the clock goes unnoticed, and is also how often
/// the thread releases old records to retention.
pub(crate) const TICK: Duration = Duration::from_millis(250);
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
    /// In a store that several instances write, the number of threads that are about to [join](Self::join) a batch.
    joining: Option<AtomicUsize>,
    /// Notified when a request may have been stored, or the thread that serves requests must exit.
    pub(crate) requests: Arc<WorkSignal>,
    is_dropped: AtomicBool,
}

pub(crate) type Arrival = Pin<Box<dyn Future<Output = ()> + Send>>;

struct Guarded {
    state: State,
    /// A future that wakes a worker when a message is appended to the topic. It is stored here because dropping it
    /// would cancel the wake-up.
    arrival: Option<Arrival>,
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

impl WorkSignal {
    /// Has `arrival` notify this signal when it resolves, for as long as the result is kept.
    pub(crate) fn on(self: &Arc<Self>, arrival: impl Future<Output = ()> + Send + 'static) -> Arrival {
        let mut arrival = Box::pin(arrival);
        if arrival.as_mut().poll(&mut Context::from_waker(&Waker::from(self.clone()))).is_ready() {
            self.0.notify(1);
        }
        arrival
    }
}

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
            joining: store.is_shared().then(AtomicUsize::default),
            requests: Arc::default(),
            is_dropped: AtomicBool::new(false),
        })
    }

    /// Runs an operation on the state under the lock, and then wakes any worker, shutdown or upkeep that it may affect.
    pub(crate) fn run<T>(&self, operation: impl FnOnce(&mut State, Now) -> Result<T>) -> Result<T> {
        let mut guarded = lock(&self.guarded);
        let outcome = guarded.state.run(operation);
        self.wake_others(guarded);
        outcome
    }

    /// Like [`run`](Self::run), for [an operation that changes no job](State::look).
    pub(crate) fn look<T>(&self, max_age: Duration, look: impl FnMut(&mut State, Now) -> Result<T>) -> Result<T> {
        let mut guarded = lock(&self.guarded);
        let outcome = guarded.state.look(max_age, look);
        self.wake_others(guarded);
        outcome
    }

    /// Like [`run`](Self::run). In a cluster, if other threads are waiting for the lock, the last of them records the
    /// changes of all in one write.
    pub(crate) fn join<T>(&self, operation: impl FnOnce(&mut State, Now) -> Result<T>) -> Joined<T> {
        let mut guarded = self.lock_to_join();
        let outcome = guarded.state.step(operation);
        let recording = self.record_or_postpone(&mut guarded.state);
        self.wake_others(guarded);
        Joined { outcome, recording }
    }

    /// Takes the lock. The caller must then [record or postpone](Self::record_or_postpone) the batch.
    fn lock_to_join(&self) -> MutexGuard<'_, Guarded> {
        self.lock_to_join_after(|| {})
    }

    /// Like [`lock_to_join`](Self::lock_to_join), but others already leave their changes to this thread while it does
    /// `work`. So `work` must not wait for a batch to be recorded, which would deadlock.
    fn lock_to_join_after(&self, work: impl FnOnce()) -> MutexGuard<'_, Guarded> {
        self.joining.iter().for_each(|count| _ = count.fetch_add(1, Ordering::SeqCst));
        work();
        let guarded = lock(&self.guarded);
        self.joining.iter().for_each(|count| _ = count.fetch_sub(1, Ordering::SeqCst));
        guarded
    }

    fn record_or_postpone(&self, state: &mut State) -> Recording {
        let has_successor = self.joining.as_ref().is_some_and(|count| count.load(Ordering::SeqCst) > 0);
        let postponed = has_successor.then(|| state.postpone()).flatten();
        postponed.map_or_else(|| Recording::Done(state.record()), Recording::Postponed)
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
    pub(crate) fn take(&self, will_wait: bool) -> Joined<Step> {
        let mut guarded = self.lock_to_join();
        let Guarded { state, arrival, .. } = &mut *guarded;
        let is_searching = !state.is_shut_down && !state.is_standby();
        let outcome = if state.is_shut_down {
            Err(Error::new(ErrorKind::ShutDown, "the work queue has been shut down"))
        } else if state.is_standby() {
            state.note_demand();
            Ok(Step::Idle)
        } else {
            if will_wait {
                // Drop the old future before creating the new one. Dropped afterwards, it would forward a notification
                // that it had already received to the new one, causing a spurious wake-up.
                *arrival = None;
                *arrival = Some(self.work.on(state.ledger.lanes.arrival()));
            }
            state.step(State::take)
        };
        let outcome = outcome.and_then(|step| match step {
            Step::Idle => self.check_open().map(|()| step),
            step => Ok(step),
        });
        // Without a step, the ledger can be stale, and still have changes whose callers were told that they had failed.
        let has_changes = is_searching || state.has_postponed();
        let recording = if has_changes { self.record_or_postpone(state) } else { Recording::Done(Ok(true)) };
        match outcome {
            Ok(Step::Leased(..) | Step::Unfinished) => self.wake_others(guarded),
            Err(ref error) if !(error.is_standby() || error.is_outage()) => self.wake_others(guarded),
            _ => self.wake_upkeep_if_needed(guarded),
        }
        Joined { outcome, recording }
    }

    /// Makes all changes so far survive the end of the process.
    pub(crate) fn record_all(&self) -> Result<()> {
        self.run(|state, now| state.record_all(now).map(|()| state.ledger.position_saver()))?()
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
            // The tasks share one write, which this thread makes after the last of them.
            let mut guarded = self.lock_to_join_after(|| self.tasks.run());
            if guarded.state.has_postponed() {
                drop(guarded.state.record());
            }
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

    pub(crate) fn end_threads(&self) {
        self.is_dropped.store(true, Ordering::SeqCst);
        lock(&self.guarded).next_upkeep = None;
        self.tasks.wake_up.notify(1);
        self.requests.0.notify(1);
    }

    /// Returns true once the last handle of the queue has been dropped.
    pub(crate) fn is_dropped(&self) -> bool {
        self.is_dropped.load(Ordering::SeqCst)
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
            if cause.kind() != ErrorKind::Store(mqsilo::ErrorKind::Closed) && !cause.is_standby() {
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
