//! Repairs a node's store with bytes from the logs of other nodes.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::check::repair::donor::{Donor, DonorError, DonorRecords};
use crate::{Error, ErrorKind, Options, Repair, Result};

/// The log of another node. Its bytes may be damaged too, so the repair validates every unit that it takes.
pub trait PeerLog: fmt::Debug + Send {
    /// Fills `buffer` from `position` on in the segment that starts at the offset `base`. Bytes that the node lacks
    /// are zeros.
    ///
    /// # Errors
    /// The node does not answer.
    fn read(&mut self, base: u64, position: u64, buffer: &mut [u8]) -> Result<()>;
}

#[derive(Debug)]
struct PeerDonor {
    log: Box<dyn PeerLog>,
    /// The offsets that this node's damaged commit log covered. The repair copies nothing after them, because Raft must
    /// apply those writes, which can also move groups or delete topics.
    range: Range<u64>,
    segment_bytes: u64,
}

#[doc(hidden)]
impl Options {
    /// Repairs the closed store at `path`, and returns the directory in which the replaced files were saved. Fails
    /// without changing anything if a damaged part of the log is intact on none of `peers`.
    pub fn mend_member(&self, path: &Path, peers: Vec<Box<dyn PeerLog>>) -> Result<PathBuf> {
        let plan = Repair::plan_with(path, self, |_| {})?;
        let (range, segment_bytes) = plan.former_log();
        let donor = |log| Box::new(PeerDonor { log, range: range.clone(), segment_bytes }) as Box<dyn Donor>;
        let plan = plan.with_donors(peers.into_iter().map(donor).collect())?;
        if plan.is_lossy() {
            return Err(Error::in_file(ErrorKind::Damaged, path, "no node that answers has the damaged part intact"));
        }
        plan.apply(|_| {}).map(|()| plan.saved_dir().to_owned())
    }
}

impl Donor for PeerDonor {
    fn name(&self) -> String {
        "another node".to_owned()
    }

    fn store_id(&self) -> &str {
        ""
    }

    fn segment_bytes(&self) -> u64 {
        self.segment_bytes
    }

    fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    fn read(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> std::result::Result<(), DonorError> {
        while !buffer.is_empty() {
            let position = offset % self.segment_bytes;
            let part;
            (part, buffer) = buffer.split_at_mut((self.segment_bytes - position).min(buffer.len() as u64) as usize);
            self.log.read(offset - position, position, part)?;
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Offers no positions and no deletions, because the other node's belong to a later point of the log.
    fn records(&mut self) -> std::result::Result<DonorRecords, DonorError> {
        Ok(DonorRecords { deleted: Default::default(), positions: None })
    }
}
