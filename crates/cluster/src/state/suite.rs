//! Runs openraft's own test suite against this crate's log storage and state machine.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::Options;
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::directory::Directory;
use super::machine::Machine;
use super::mark::Mark;
use super::proposals::Proposals;
use super::raft_log::RaftLog;
use super::startup;
use crate::types::Types;

struct Builder;

impl StoreBuilder<Types, RaftLog, Machine, TempDir> for Builder {
    async fn build(&self) -> Result<(TempDir, RaftLog, Machine), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let small = Options::new().segment_bytes(1 << 16).queue_file_entries(100).index_slots(4).index_entries(16);
        let directory = Directory { store: dir.path().to_owned() };
        let _lock = startup::lock(&directory, 1).unwrap();
        let opened = startup::open(&directory, 1, &small.for_member(1 << 16)).unwrap();
        opened.replica.found(Mark::default(), Default::default()).unwrap();
        let proposals = Arc::new(Proposals::new(1, Duration::ZERO, 0));
        Ok((dir, opened.log, Machine { replica: opened.replica.into(), proposals }))
    }
}

#[tokio::test]
async fn the_storage_passes_openrafts_suite() {
    Suite::test_all(Builder).await.unwrap();
}
