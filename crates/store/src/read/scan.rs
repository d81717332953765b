//! Reads the commit log directly: one unit by its physical offset, or all units in order.

use std::sync::Arc;

use unit_codec::{CLAIM_LEN, Frame};

use crate::catalog::Catalog;
use crate::catalog::view::{SameLog, View};
use crate::units::is_bookkeeping;
use crate::{Error, ErrorKind, PhysicalOffset, Result, StoredMessage};

/// Iterates over the units in log order, including those that RocketMQ has flagged as prepared or rolled-back
/// transactional messages. It skips the units of deleted topics, and the store's internal units, which cover repaired
/// damage or record consumer groups' new positions.
///
/// A damaged range yields one [`Damaged`](ErrorKind::Damaged) error, and the scan continues after it.
#[derive(Debug)]
#[must_use = "a scan does nothing until it is asked for a message"]
pub struct Scan {
    units: commitlog::Scan,
    catalog: Arc<Catalog>,
    same_log: SameLog,
    /// True if another process has removed or replaced the log's directory, or the check for that has failed. This ends
    /// the scan.
    is_replaced: bool,
    /// The physical offset up to which `next` may return units without checking the log's directory again. Before this
    /// offset, the log is known to exist and not to have been replaced by another store's log.
    fast_path_end: u64,
}

/// Returns the message at `offset`. Returns `None` if no unit starts there, or the unit has expired, belongs to a
/// deleted topic, or is one that the store wrote for its own use. Unreadable bytes are a `Damaged` error only if they
/// look like the start of a unit, because `offset` may simply be wrong.
pub(crate) fn get(view: &View, offset: PhysicalOffset) -> Result<Option<StoredMessage>> {
    let mut cursor = view.log.cursor();
    let read = cursor.read(offset).map_err(Error::from);
    view.same_log().check()?;
    match read {
        Ok(message) => Ok(Some(message).filter(|message| is_shown(message, &view.catalog))),
        Err(error) if error.kind() == ErrorKind::Expired => Ok(None),
        Err(error) if error.kind() == ErrorKind::Damaged => {
            let head = cursor.bytes(offset, CLAIM_LEN)?;
            let is_unit =
                matches!(Frame::peek(&head), Frame::Unit { .. }) || unit_codec::claimed_offset(&head) == Some(offset);
            if is_unit { Err(error) } else { Ok(None) }
        }
        Err(error) => Err(error),
    }
}

#[inline(always)]
fn is_shown(unit: &StoredMessage, catalog: &Catalog) -> bool {
    !catalog.is_deleted(unit) && !is_bookkeeping(unit)
}

impl Scan {
    pub(crate) fn new(units: commitlog::Scan, catalog: Arc<Catalog>, same_log: SameLog) -> Self {
        Self { units, catalog, same_log, is_replaced: false, fast_path_end: 0 }
    }

    /// Returns the physical offset at which the scan continues.
    pub fn next_offset(&self) -> PhysicalOffset {
        self.units.next_offset()
    }

    /// Like [`next`](Iterator::next), but reuses `slot`, as [`Reader::next_into`](crate::Reader::next_into) does.
    #[inline]
    pub fn next_into<'s>(&mut self, slot: &'s mut Option<StoredMessage>) -> Option<Result<&'s StoredMessage>> {
        if self.units.intact_unit_over(self.fast_path_end, slot).is_some_and(|unit| is_shown(unit, &self.catalog)) {
            return slot.as_ref().map(Ok);
        }
        *slot = None;
        Some(self.next_in_general()?.map(|message| &*slot.insert(message)))
    }

    #[inline(never)]
    fn next_in_general(&mut self) -> Option<Result<StoredMessage>> {
        while !self.is_replaced {
            let read = self.units.next()?;
            let is_same = match &read {
                Ok(unit) => self.same_log.check_at(unit.physical_offset()),
                Err(_) => self.same_log.check(),
            };
            self.is_replaced = is_same.is_err();
            self.fast_path_end =
                if self.is_replaced { 0 } else { self.same_log.checked_end().min(self.units.log_end()).get() };
            match is_same.and(read.map_err(Error::from)) {
                Ok(unit) if !is_shown(&unit, &self.catalog) => {}
                other => return Some(other),
            }
        }
        None
    }
}

impl Iterator for Scan {
    type Item = Result<StoredMessage>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match self.units.intact_unit(self.fast_path_end) {
            Some(unit) if is_shown(&unit, &self.catalog) => Some(Ok(unit)),
            _ => self.next_in_general(),
        }
    }
}
