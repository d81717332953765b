//! The job queue `apalis` on SQLite, driven through the queries that its own workers run.
//!
//! This leaves out its workers' polling, which would only add delays, and their optional second lock on each job.

use anyhow::{Context, Result, ensure};
use apalis_core::task::builder::TaskBuilder;
use apalis_core::task::status::Status;
use apalis_core::worker::context::WorkerContext;
use apalis_sqlite::queries::{AckPayload, ack_tasks, fetch_next, push_tasks, register_worker};
use apalis_sqlite::{Config, SqliteConnectOptions, SqliteConnection, SqlitePoolOptions, SqliteStorage};
use mqsilo_benches::{Draft, Request, Subject, TOPIC};
use sqlx::sqlite::SqliteSynchronous;
use tokio::runtime::Runtime;
use tokio::sync::Mutex;

pub struct Apalis {
    /// Two connections to the database: the first never syncs, and the second always does. As in mqsilo, leases are not
    /// synced. SQLite allows one writer at a time, so the threads share one lock.
    connections: Mutex<[SqliteConnection; 2]>,
    config: Config,
    worker: WorkerContext,
    runtime: Runtime,
}

async fn connect(request: &Request, synchronous: SqliteSynchronous) -> Result<SqliteConnection> {
    let options = SqliteConnectOptions::new().filename(request.dir.join("jobs.db")).create_if_missing(true);
    let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await?;
    SqliteStorage::setup(&pool).await?;
    let mut connection = pool.acquire().await?.detach();
    // `setup` turns syncing off.
    if synchronous == SqliteSynchronous::Full {
        sqlx::query("PRAGMA synchronous = FULL").execute(&mut connection).await?;
    }
    Ok(connection)
}

impl Subject for Apalis {
    const HAS_KEYS: bool = false;

    fn open(request: &Request) -> Result<Self> {
        std::fs::create_dir_all(&request.dir)?;
        let (runtime, config) = (Runtime::new()?, Config::default().queue(TOPIC).batch_size(1));
        let worker = WorkerContext::new(&format!("worker-{}", std::process::id()));
        let connections = runtime.block_on(async {
            let mut unsynced = connect(request, SqliteSynchronous::Off).await?;
            register_worker(&mut unsynced, &config, &worker, "SqliteStorage").await?;
            anyhow::Ok([unsynced, connect(request, SqliteSynchronous::Full).await?])
        })?;
        Ok(Self { connections: Mutex::new(connections), config, worker, runtime })
    }

    fn run_job(&self, draft: Draft, is_durable: bool) -> Result<usize> {
        let (chosen, connections) = (usize::from(is_durable), &self.connections);
        self.runtime.block_on(async {
            let new = TaskBuilder::new(draft.body.to_vec()).build();
            push_tasks(&mut connections.lock().await[chosen], TOPIC, &[new]).await?;
            let job = fetch_next(&mut connections.lock().await[0], &self.config, &self.worker).await?.pop();
            let job = job.context("no job is ready")?;
            let task_id = job.task_id().context("the job has no id")?.clone();
            let done = AckPayload { task_id, attempt: 1, status: Status::Done, result: Ok(serde_json::Value::Null) };
            let acknowledged = ack_tasks(&mut connections.lock().await[chosen], &[&done], self.worker.name()).await?;
            ensure!(acknowledged == 1, "the job was not acknowledged");
            Ok(job.args.len())
        })
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }
}
