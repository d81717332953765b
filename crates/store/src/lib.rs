//! An embedded, durable message store with queues and key lookup, in Apache RocketMQ's on-disk format.
//!
//! ```
//! use std::time::SystemTime;
//!
//! use mqsilo::{Message, Store};
//!
//! # let dir = tempfile::tempdir()?;
//! let store = Store::open(dir.path().join("data"))?;
//! let receipt = store.append(Message::new("orders", b"42.00 EUR").queue(3).key("order-17").tag("paid"))?;
//! store.sync()?;
//!
//! for message in store.read("orders", 3, receipt.queue_offset()) {
//!     println!("{:?}", message?.body());
//! }
//! let newest = store.find("orders", "order-17").at(SystemTime::now()).next().transpose()?;
//! assert_eq!(newest.map(|message| message.physical_offset()), Some(receipt.physical_offset()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! When [`Store::append`] returns, the message can be read by queue and by key, and it survives the process being
//! killed. When [`Store::sync`] or [`Store::append_durable`] returns, it survives a power cut too.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `rocketmq` | on | a broker's configuration file, timers, transactions and POP, with `trace` and `pending` |
//! | `check` | on | `verify`, `Repair`, `RawLog` and `Totals` |
//!
//! Without `rocketmq`, a store that a broker has used can be read but not written.
//!
//! The features `zlib`, `lz4` and `zstd` let [`Unit::plain_body`] decompress what RocketMQ's producers compressed.
//!
//! The [`reference`](mod@reference) pages have the detailed rules for recovery, time and disk budgets, and the files'
//! layouts.

// Some items in the core modules are used only by optional Cargo features, so dead code is allowed unless those
// features are on. A build with all features still reports it.
#![cfg_attr(not(all(feature = "backup", feature = "replica")), allow(dead_code))]

// The engine. `ARCHITECTURE.md` gives the order in which its modules may import one another.
mod ages;
mod budget;
mod catalog;
mod change;
mod clock;
mod compat;
mod dir;
mod error;
mod groups;
mod jobs;
mod open;
mod options;
mod read;
mod recover;
mod retention;
mod snapshot;
mod store;
mod sync;
mod syncer;
mod units;
mod upkeep;
mod write;

// The optional parts. Each adds its own methods to `Store`.
#[cfg(feature = "backup")]
mod backup;
#[cfg(feature = "check")]
mod check;
#[cfg(feature = "replica")]
mod replica;
#[cfg(feature = "rocketmq")]
mod rocketmq;

/// Detailed rules and file layouts. These modules hold only documentation.
#[cfg(doc)]
pub mod reference {
    #[doc = include_str!("reference/budget.md")]
    pub mod budget {}
    #[doc = include_str!("reference/files.md")]
    pub mod files {}
    #[doc = include_str!("reference/recovery.md")]
    pub mod recovery {}
    #[doc = include_str!("reference/time.md")]
    pub mod time {}
}

pub use change::Receipt;
pub use clock::{Clock, ManualClock};
pub use commitlog::Bytes;
pub use compat::is_system_group;
pub use error::{Conflict, Error, ErrorKind, Result};
pub use groups::{Group, ResetTo};
pub use options::{Options, WhenFull};
pub use read::Reader;
pub use read::find::{Find, FindMany};
pub use read::scan::Scan;
pub use read::stats::{GroupStats, IndexFileStats, QueueStats, Stats};
pub use read::tag_filter::TagFilter;
pub use recover::report::Recovery;
pub use retention::{LossKind, Pending, PendingKind, Pruned, Retention};
pub use store::lifecycle::Store;
pub use unit_codec::{
    Compression, DecodeError, DecodeErrorKind, DecompressError, DecompressErrorKind, Message, MessageId, OwnedMessage,
    ParseMessageIdError, PhysicalOffset, QueueOffset, Route, Timestamp, Unit,
};
pub use write::transaction::Transaction;
#[doc(hidden)]
pub use {jobs::JOBS_PREFIX, units::CLUSTER_TOPIC};

#[cfg(feature = "rocketmq")]
pub use rocketmq::{
    losses::{ListedMessage, LossTotal, Losses},
    lost_messages::LostMessages,
    system_topics::is_system_topic,
    trace::{Event, EventKind},
};
#[cfg(feature = "rocketmq")]
#[doc(hidden)]
pub use rocketmq::{position_move::move_positions_for_broker, system_topics::SystemTopic, topics::BrokerTopics};

#[cfg(feature = "check")]
pub use check::{
    raw_log::RawLog,
    repair::{Repair, Step, StepKind},
    totals::{Total, TotalKey, Totals},
    verify::report::{Fault, FaultKind, Progress, Verification},
};
#[cfg(feature = "check")]
pub use unit_codec::{Field, dissect};

#[cfg(feature = "backup")]
#[doc(hidden)]
pub use {
    backup::capture::Capture,
    backup::chronology::Chronology,
    backup::cutoff::{Cutoff, Side},
    backup::outline::{Files, Outline},
    backup::restoring::{RestoreTo, Restoring},
    check::repair::donor::{Donor, DonorError, DonorRecords},
    snapshot::new_store::Readers,
};

#[cfg(feature = "replica")]
#[doc(hidden)]
pub use replica::{
    Stamp,
    record::{AdminRecord, ChangeRecord, Demand, WriteRecord},
    relay::{Applied, Relay, Submitted},
};

#[cfg(all(feature = "replica", feature = "check"))]
#[doc(hidden)]
pub use replica::mend::PeerLog;

/// A message that was read from a store, and has passed its integrity checks. It keeps its bytes alive, and is cheap to
/// clone.
pub type StoredMessage = Unit<Bytes>;
