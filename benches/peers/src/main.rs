//! Benchmarks one of mqsilo's peers. Usage: `peers NAME`, followed by the arguments that `measure` takes.

#[cfg(feature = "apalis")]
mod apalis;
mod bare_write;
mod commitlog;
mod fjall;
mod okaywal;
mod raft_engine;
mod record;
mod sqlite;
mod sqlite_queue;

use anyhow::{Result, bail};
use mqsilo_benches::run;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    match arguments.first().and_then(|name| name.to_str()) {
        #[cfg(feature = "apalis")]
        Some("apalis") => run::<apalis::Apalis>(arguments),
        Some("bare-write") => run::<bare_write::BareWrite>(arguments),
        Some("commitlog") => run::<commitlog::Commitlog>(arguments),
        Some("fjall") => run::<fjall::Fjall>(arguments),
        Some("okaywal") => run::<okaywal::Okaywal>(arguments),
        Some("raft-engine") => run::<raft_engine::RaftEngine>(arguments),
        Some("SQLite") => run::<sqlite::Sqlite>(arguments),
        Some("SQLite queue") => run::<sqlite_queue::SqliteQueue>(arguments),
        _ => {
            bail!(
                "the first argument is apalis, bare-write, commitlog, fjall, okaywal, raft-engine, SQLite or \
                `SQLite queue`"
            )
        }
    }
}
