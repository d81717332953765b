//! Decides which existing objects a new point can reuse, and what must be uploaded.

use std::collections::{BTreeSet, HashSet};

use mqsilo::{Capture, Timestamp};

use crate::continuity;
use crate::format::{Body, Contents, Piece};
use crate::inventory::Inventory;
use crate::newest::Newest;
use crate::workers::MIN_WINDOW_BYTES;
use crate::{Error, ErrorKind, Repository, Result};

/// Format 1 added a piece with every run, however small. If such a backup has this many pieces more than four times the
/// necessary number, its log is uploaded again in large pieces.
const MAX_EXCESS_PIECES: u64 = 256;

pub(crate) struct Plan {
    /// The reason why the new point must start a new history, or `None` if it continues the previous point.
    pub(crate) new_history: Option<String>,
    /// The pieces that the new point shares with the previous one, with their stored sizes. `None` if the list of
    /// pieces must be rebuilt from the start of the log.
    pub(crate) kept: Option<Vec<(Piece, u64)>>,
    /// The pieces in `kept` whose objects have disappeared from the repository, and must be uploaded again.
    pub(crate) lost: HashSet<Piece>,
    /// Pieces already in the repository that the new point can reuse if they still match the store's log.
    pub(crate) reusable_pieces: Vec<ReusablePiece>,
    /// The objects found in the repository, or `None` if it was not listed for this attempt.
    pub(crate) inventory: Option<Inventory>,
}

/// A piece that is already in the repository, so that a new point may not have to upload it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReusablePiece {
    pub(crate) piece: Piece,
    pub(crate) stored: u64,
    /// True if no readable point refers to the piece, so its object must be downloaded and verified before it is
    /// reused.
    pub(crate) needs_verifying: bool,
}

impl Plan {
    /// Plans the next point by comparing the store with the newest point. If `should_list` is true, or a new history
    /// begins, the repository is listed to find objects that have disappeared.
    pub(crate) fn make(
        repository: &Repository,
        capture: &Capture,
        newest: &Newest,
        should_list: bool,
        is_new_history_wanted: bool,
    ) -> Result<Self> {
        let log = capture.outline.log.clone();
        let contents = newest.contents.as_ref().filter(|_| !is_new_history_wanted);
        let mut new_history = match (&newest.point, contents) {
            (Some(point), Some(contents)) => {
                continuity::find_discontinuity(&point.outline, contents, capture, !newest.is_checked)?
            }
            _ if is_new_history_wanted => (newest.number > 0).then(|| "it was asked for".to_owned()),
            _ => newest.damage.clone(),
        };
        let folders = BTreeSet::from_iter(newest.stack.layers().iter().map(|(layer, _)| layer.folder()));
        let inventory = (should_list || new_history.is_some())
            .then(|| repository.inventory_of(log.clone(), folders))
            .transpose()?;

        let earlier = contents.iter().flat_map(|it| &it.pieces).filter(|(piece, _)| piece.start >= log.start);
        let is_lost =
            |(piece, size): &(Piece, u64)| inventory.as_ref().is_some_and(|it| it.pieces.get(piece) != Some(size));
        let (lost, present): (Vec<_>, Vec<_>) = earlier.clone().copied().partition(is_lost);
        if new_history.is_none() {
            new_history = continuity::first_change(lost.iter().map(|&(piece, _)| piece), capture)?;
        }
        if let Some(reason) = new_history.as_ref().filter(|_| !is_new_history_wanted) {
            check_is_same_store(repository, capture, newest, reason)?;
        }

        let is_fragmented = contents.is_some_and(|contents| is_fragmented(newest, contents, capture));
        let kept = contents.filter(|_| new_history.is_none() && !is_fragmented).map(|_| earlier.copied().collect());
        let mut reusable_pieces = Vec::new();
        if kept.is_none() && !is_fragmented {
            reusable_pieces.extend(present.into_iter().map(|(piece, stored)| ReusablePiece {
                piece,
                stored,
                needs_verifying: false,
            }));
        }
        let listed = inventory.iter().flat_map(|inventory| &inventory.pieces);
        let has_lost_points = listed.clone().any(|(piece, _)| piece.point > newest.number + 1);
        for (&piece, &stored) in listed {
            // A piece with the new point's number was uploaded by an interrupted attempt at this same point, and can be
            // trusted unless later points have been lost.
            let needs_verifying = has_lost_points || piece.point != newest.number + 1;
            if !needs_verifying || (contents.is_none() && !is_new_history_wanted) {
                reusable_pieces.push(ReusablePiece { piece, stored, needs_verifying });
            }
        }
        let lost = lost.into_iter().map(|(piece, _)| piece).filter(|_| kept.is_some()).collect();
        Ok(Self { new_history, kept, lost, reusable_pieces, inventory })
    }

    /// Returns the earliest timestamp among the messages that the new point adds, for the field `earliest` of
    /// [`Body::Layered`]. Falls back to `time`, at which the point is made.
    pub(crate) fn earliest(&self, capture: &Capture, newest: &Newest, time: Timestamp) -> Result<Timestamp> {
        let new = &capture.outline;
        let found = match &newest.point {
            None => capture.first_after(new.log.start, Timestamp::MIN)?.map(|first| first.min(new.latest)),
            Some(last) if self.new_history.is_none() => {
                let unchanged = last.earliest().unwrap_or(last.outline.latest);
                Some(capture.earliest_from(last.outline.log.end)?.unwrap_or(unchanged))
            }
            // A different store has replaced the old one. Use the point's own time, so that a restore to any earlier
            // time still returns the old store.
            Some(last) if !last.outline.is_of_same_store(new) => None,
            // Retention has dropped all that the last point held, so every message is new.
            Some(last) if new.log.start >= last.outline.log.end => capture.earliest_from(new.log.start)?,
            // The log was truncated or rewritten, so the new messages can start before its old end.
            Some(last) => capture.first_after(last.outline.synced_end.min(new.log.end), last.outline.latest)?,
        };
        Ok(found.unwrap_or(time))
    }
}

fn check_is_same_store(repository: &Repository, capture: &Capture, newest: &Newest, reason: &str) -> Result<()> {
    // Also treat an empty log as another store. If a lost store is replaced by an empty one, its points must not cause
    // the good backups to expire.
    let is_other = newest.point.as_ref().is_some_and(|last| {
        !last.outline.is_of_same_store(&capture.outline) || (capture.outline.log.end == 0 && last.outline.log.end > 0)
    });
    if !is_other {
        return Ok(());
    }
    let cause = format!(
        "{}: these seem to be the backups of another store than {}, since {reason}. Name another place, or ask for a \
         new history (--new-history)",
        repository.location,
        mqsilo::Donor::name(capture)
    );
    Err(Error::new(ErrorKind::OtherStore, cause))
}

/// Returns true if the newest point has format 1 and splits the log into far more pieces than necessary.
fn is_fragmented(newest: &Newest, contents: &Contents, capture: &Capture) -> bool {
    let bytes: u64 = contents.pieces.iter().map(|(piece, _)| piece.content_len()).sum();
    let needed = bytes / capture.outline.segment_bytes.min(MIN_WINDOW_BYTES);
    newest.point.as_ref().is_some_and(|point| matches!(point.body, Body::Chained { .. }))
        && contents.pieces.len() as u64 > 4 * needed + MAX_EXCESS_PIECES
}
