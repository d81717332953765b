//! The main function of a node's thread. It runs the node, and opens the node's files again whenever it has to heal.

use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mqsilo::{Error, ErrorKind, Result};
use tokio::runtime::{self, Handle, Runtime};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::run;
use super::shared::Shared;
use crate::error::{failed, is_curable, stopped};
use crate::net::addresses::listen;
use crate::net::link::Dialer;
use crate::net::tls::Credentials;
use crate::state::directory::Directory;
use crate::state::{lock, startup};
use crate::types::MAX_CALL_BYTES;
use crate::{Config, Settings, Status};

/// The pause before the files are opened again doubles between these limits, while the node keeps failing.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// What a node's thread shares with the [`Node`](crate::Node).
pub(crate) struct Life {
    pub(crate) phase: watch::Sender<Phase>,
    pub(crate) is_stopping: AtomicBool,
}

#[derive(Clone)]
pub(crate) enum Phase {
    Running(Weak<Shared>, Handle),
    /// The node's files are closed, and will be opened again.
    Healing(Status),
    Ended(Status, Error),
}

pub(super) struct Supervisor {
    pub(super) config: Config,
    pub(super) listener: TcpListener,
    pub(super) tls: Option<TlsAcceptor>,
    directory: Directory,
    dialer: Dialer,
    key: Option<u64>,
    _lock: segment::Lock,
}

/// The node from one opening of its files until they are closed.
struct Incarnation {
    shared: Arc<Shared>,
    runtime: Runtime,
    syncing: JoinHandle<()>,
}

/// Opens the node's files and starts its thread, whose result is that of [`Node::shutdown`](crate::Node::shutdown).
pub(crate) fn start(config: Config) -> Result<(Arc<Life>, JoinHandle<Result<()>>)> {
    let directory = Directory { store: std::path::absolute(config.store_dir()).map_err(crate::error::invalid)? };
    let Config { dir, file, election_timeout, .. } = &config;
    run::raft_config(*election_timeout)?;
    super::founding::check_first_store(&config, &directory)?;
    let credentials = file.tls.then(|| Credentials::read(dir)).transpose()?;
    let supervisor = Supervisor {
        listener: listen(&file.listen, file.tls)?,
        tls: credentials.as_ref().map(Credentials::acceptor).transpose()?,
        dialer: Dialer::new(&file.cluster, credentials.as_ref(), file.nodes.clone(), *election_timeout)?,
        key: credentials.as_ref().and_then(Credentials::key),
        _lock: startup::lock(&directory, file.node)?,
        directory,
        config,
    };
    let first = supervisor.open()?;
    if let Some(store) = first.shared.replica.store()
        && let Err(cause) = first.shared.asked.check(store.segment_bytes())
    {
        return first.close().and(Err(cause));
    }
    let life = Arc::new(Life { phase: watch::Sender::new(first.phase()), is_stopping: AtomicBool::new(false) });
    let own = life.clone();
    let thread = thread::Builder::new().name("mqsilo-node".to_owned()).spawn(move || supervisor.run(&own, first));
    Ok((life, thread.map_err(failed)?))
}

impl Supervisor {
    fn open(&self) -> Result<Incarnation> {
        let runtime = runtime::Builder::new_current_thread().enable_all().thread_name("mqsilo-apply").build();
        let (runtime, options) = (runtime.map_err(failed)?, &self.config.options);
        let opened = startup::open(&self.directory, self.config.file.node, &options.for_member(MAX_CALL_BYTES))?;
        let (shared, syncing) =
            Shared::new(&self.config, Settings::asked_for_by(options), &self.dialer, self.key, opened);
        Ok(Incarnation { shared: shared.into(), runtime, syncing })
    }

    fn run(self, life: &Life, mut current: Incarnation) -> Result<()> {
        let mut pause = FIRST_PAUSE;
        loop {
            let (started, shared) = (Instant::now(), &current.shared);
            if life.is_stopping.load(Ordering::SeqCst) {
                shared.end(stopped());
            }
            if catch_unwind(AssertUnwindSafe(|| current.runtime.block_on(run::run(shared, &self)))).is_err() {
                shared.end(failed("the node's thread has panicked"));
                shared.proposals.end(&stopped());
            }
            let cause = shared.replica.ended.get().cloned().unwrap_or_else(stopped);
            let (mut status, is_abandoned) = (shared.status(), shared.is_abandoned.load(Ordering::SeqCst));
            if !is_curable(&cause) {
                life.phase.send_replace(Phase::Ended(status, cause.clone()));
                let closed = current.close();
                return if cause.kind() == ErrorKind::Closed { closed } else { Err(cause) };
            }
            tracing::error!(%cause, "the node closes its files to heal");
            // After a repair, the reason for it says more than the reason for opening the files again.
            if cause.kind() == ErrorKind::Damaged && shared.raft.initialized() {
                status.lost = Some(cause.to_string());
            }
            (status.applied_index, status.log_end, status.leader) = (None, None, None);
            life.phase.send_replace(Phase::Healing(status.clone()));
            // A damaged store may fail to close. Opening it again shows what state it is in.
            drop(current.close());
            if started.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            }
            let abandoned =
                if is_abandoned { self.directory.spending_reserve(|| self.directory.abandon()) } else { Ok(()) };
            current = match abandoned.and_then(|()| self.reopen(life, &mut pause)) {
                Ok(next) => next,
                Err(cause) => {
                    life.phase.send_replace(Phase::Ended(status, cause.clone()));
                    return if cause.kind() == ErrorKind::Closed { Ok(()) } else { Err(cause) };
                }
            };
            let mut lost = lock(&current.shared.replica.lost);
            *lost = lost.take().or(status.lost);
            drop(lost);
            life.phase.send_replace(current.phase());
        }
    }

    /// Opens the files after a pause, and waits for room if the disk is too full for that.
    fn reopen(&self, life: &Life, pause: &mut Duration) -> Result<Incarnation> {
        loop {
            thread::park_timeout(std::mem::replace(pause, LONGEST_PAUSE.min(2 * *pause)));
            if life.is_stopping.load(Ordering::SeqCst) {
                return Err(stopped());
            }
            match self.open() {
                Err(cause) if cause.kind() == ErrorKind::DiskFull => tracing::warn!(%cause, "the node waits for room"),
                outcome => return outcome,
            }
        }
    }
}

impl Incarnation {
    fn phase(&self) -> Phase {
        Phase::Running(Arc::downgrade(&self.shared), self.runtime.handle().clone())
    }

    fn close(self) -> Result<()> {
        let Self { shared, runtime, syncing } = self;
        drop(runtime);
        // Failing to restate the vote only matters if the Raft log is damaged too.
        let restated = shared.log.restate();
        let closed = shared.replica.close();
        if restated.is_ok() {
            drop(super::relay::wait(shared.log.sync()));
        }
        drop(shared);
        // This thread ends once no other thread can still use the Raft log.
        let _ = syncing.join();
        closed
    }
}
