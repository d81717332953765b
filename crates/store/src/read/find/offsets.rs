//! The offsets that may hold a key, in either order.

use std::ops::Range;

use indexfile::{Lookup, Result};

use crate::PhysicalOffset;
use crate::state::view::View;

/// How many offsets are held at a time.
const STAGE_LEN: usize = 4096;

#[inline]
pub(super) fn next_older(lookup: &mut Lookup, view: &View) -> Option<Result<PhysicalOffset>> {
    let time_of = |offset| view.log.read(offset).ok().map(|unit| unit.store_timestamp());
    lookup.next_ordered(view.catalog.ordered_from.get(), time_of)
}

/// A chain leads only from new to old. So it is walked once to cut it into stages, and each stage is walked again when
/// its turn comes.
#[derive(Debug, Default)]
pub(super) struct OldestFirst {
    /// Each with the offset that starts it, and the lookup as it was after that. The oldest is last.
    stages: Vec<(PhysicalOffset, Lookup)>,
    /// Of the current stage. The oldest is last.
    offsets: Vec<PhysicalOffset>,
    /// How many offsets the last stage has.
    len: usize,
    is_cut: bool,
}

impl OldestFirst {
    pub(super) fn next(
        &mut self,
        lookup: &mut Lookup,
        view: &View,
        wanted: &Range<PhysicalOffset>,
    ) -> Option<Result<PhysicalOffset>> {
        if !self.is_cut
            && let Err(error) = self.cut(lookup, view, wanted)
        {
            return Some(Err(error));
        }
        if self.offsets.is_empty() {
            let (first, mut lookup) = self.stages.pop()?;
            let len = std::mem::replace(&mut self.len, STAGE_LEN);
            self.offsets.push(first);
            while self.offsets.len() < len {
                match next_older(&mut lookup, view) {
                    Some(Ok(offset)) => self.offsets.push(offset),
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
            }
        }
        self.offsets.pop().map(Ok)
    }

    /// After an error it can go on.
    fn cut(&mut self, lookup: &mut Lookup, view: &View, wanted: &Range<PhysicalOffset>) -> Result<()> {
        while let Some(offset) = next_older(lookup, view).transpose()? {
            // A damaged entry can point anywhere.
            if offset < wanted.start && view.log.read(offset).is_ok() {
                break;
            }
            if self.stages.is_empty() || self.len == STAGE_LEN {
                self.stages.push((offset, lookup.fork()));
                self.len = 0;
            }
            self.len += 1;
        }
        self.is_cut = true;
        Ok(())
    }
}
