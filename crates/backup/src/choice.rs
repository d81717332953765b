//! Chooses the points that are needed to restore a store to a given time, called the cutoff.
//!
//! The messages' timestamps determine how much of the log is needed, because the backup's clock may differ from the
//! store's. The points' own times only determine which group positions and small files are restored with the log.

use std::ops::Range;
use std::rc::Rc;

use mqsilo::{Cutoff, Side, Timestamp};

use crate::catalog::{Catalog, Found};
use crate::error::format_time;
use crate::format::Point;
use crate::{Error, ErrorKind, Repository, Result};

/// How far a point's time may be behind its newest message before the point counts as misdated. Some tolerance is
/// needed because a store holds its timestamps constant while its clock catches up after a small step back.
const CLOCK_TOLERANCE_MILLIS: i64 = 2000;

/// The points from which a store is restored to a given time, the cutoff.
pub(crate) struct Choice {
    /// The last point that was made before the cutoff, or `None` if the history has no such point.
    pub(crate) before: Option<Rc<Point>>,
    /// The first point whose log contains every message from before the cutoff.
    pub(crate) covering: Rc<Point>,
    /// The point after `covering`, set only if `covering` may have been made before the cutoff. The restore reads this
    /// point too: it records topic deletions and group resets that may have happened before the cutoff, and it can begin
    /// with messages that a wrong clock has dated in the future or the distant past.
    pub(crate) following: Option<Rc<Point>>,
    pub(crate) cutoff: Cutoff,
    /// Warnings for the user about data that the restored store may lack.
    pub(crate) warnings: Vec<String>,
}

struct Search<'a> {
    catalog: Catalog<'a>,
    series: Vec<Range<usize>>,
    cutoff: Cutoff,
}

pub(crate) fn choose(repository: &Repository, time: Timestamp) -> Result<Choice> {
    let catalog = Catalog::of_backup(repository)?;
    let oldest = catalog.first_readable(catalog.all())?.ok_or_else(|| catalog.all_damaged_error())?;
    let cutoff = Cutoff::new(time, repository.clock.wall(), earliest(&oldest.1));
    let search = Search { series: catalog.series()?, catalog, cutoff };

    let last = search.last_with_earlier_message()?.unwrap_or(oldest);
    let (index, last) = search.extend_over_uncertain_times(last)?;
    let mut warnings = Vec::from_iter(search.check_end(repository, index, &last)?);
    let history = search.catalog.index_of(last.history)..index + 1;
    let before = search.last_made_before(history.clone(), &last)?;
    if let Some((index, point)) = &before
        && let Some((_, next)) = search.catalog.first_readable(index + 1..history.end)?
        && next.number > point.number + 1
    {
        let (lost, used) = (point.number + 1, point.number);
        warnings.push(format!(
            "point {lost} is damaged or missing, so commits outside transactions and a broker's files are those of \
             point {used}"
        ));
    }
    if let Some((index, _)) = before
        && search.has_later_dates(history.start..index + 1)?
    {
        warnings.push(Cutoff::HAS_LATER_DATES.to_owned());
    }
    // Find the first point whose log is as long as that of `last`. By the time of `last`, retention may have dropped
    // more from the start of the log.
    let shorter =
        search.catalog.last_matching(history.clone(), |point| Ok(point.outline.log.end < last.outline.log.end))?;
    let from = shorter
        .iter()
        .chain(&before)
        .map(|(index, point)| index + usize::from(point.outline.log.end < last.outline.log.end))
        .max();
    let covering =
        search.catalog.first_readable(from.unwrap_or(history.start)..history.end)?.map_or(last, |(_, point)| point);
    let before = before.filter(|(_, point)| covering.outline.log.start <= point.outline.log.end);
    let may_be_earlier = |point: &Point| point.time < time || cutoff.side(point.time) == Side::Unknown;
    // The next point's log must reach back far enough to join what the restore takes from the earlier points.
    let joined_at = if before.is_some() { covering.outline.log.end } else { covering.outline.log.start };
    let is_before = before.as_ref().is_some_and(|(_, point)| point.number == covering.number);
    let following = if may_be_earlier(&covering) && (is_before || !search.is_after(covering.outline.latest)) {
        search.following(&covering, joined_at)?
    } else {
        None
    };
    Ok(Choice { before: before.map(|(_, point)| point), covering, following, cutoff, warnings })
}

/// Returns the earliest timestamp among the messages that the point added. Format 1 does not record it, so the point's
/// latest timestamp is used, which can be too late.
fn earliest(point: &Point) -> Timestamp {
    point.earliest().unwrap_or(point.outline.latest)
}

impl Search<'_> {
    fn is_after(&self, timestamp: Timestamp) -> bool {
        self.cutoff.side(timestamp) == Side::After
    }

    /// Returns the last point whose newly added messages include one from before the cutoff.
    fn last_with_earlier_message(&self) -> Result<Option<Found>> {
        for series in self.series.iter().rev() {
            let found = self.catalog.last_matching(series.clone(), |point| Ok(earliest(point) <= self.cutoff.time))?;
            // The earliest timestamp may come from a clock that was far behind, and then proves nothing about the other
            // messages. Accept the point only if its earliest or latest timestamp is reliably before the cutoff.
            let is_before = |timestamp| self.cutoff.side(timestamp) == Side::Before;
            if let Some(found) = found.filter(|(_, it)| is_before(earliest(it)) || is_before(it.outline.latest)) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Advances from `last` through the following points for as long as they might contain messages from before the
    /// cutoff, because their timestamps are implausible or not recorded. Returns the last such point.
    fn extend_over_uncertain_times(&self, mut last: Found) -> Result<Found> {
        while !self.is_after(last.1.outline.latest)
            && let Some((index, next)) = self.catalog.first_readable(last.0 + 1..self.catalog.listed.len())?
        {
            let is_like_next = |point: &Point| {
                let (own, nexts) = (earliest(point), earliest(&next));
                self.cutoff.side(own) == Side::Unknown && (own < self.cutoff.time) == (nexts < self.cutoff.time)
            };
            let is_same_store = next.outline.is_of_same_store(&last.1.outline) || next.history == last.1.history;
            let is_unaccounted = next.earliest().is_none() || next.number > last.1.number + 1;
            last = match self.catalog.last_matching(index..self.series_end(index), |point| Ok(is_like_next(point)))? {
                Some(doubtful) if is_same_store && is_like_next(&next) => doubtful,
                _ if is_unaccounted && next.history == last.1.history => (index, next),
                _ => break,
            };
        }
        Ok(last)
    }

    /// Returns the point to read after `covering`, whose log must start at or before `joined_at`. That is the next point,
    /// unless its time is implausible and it adds nothing to the log. Such points say nothing about the messages that
    /// come next, which the same wrong clock may have dated, so the first point after them is preferred.
    fn following(&self, covering: &Point, joined_at: u64) -> Result<Option<Rc<Point>>> {
        let count = self.catalog.listed.len();
        let after = |index: usize| -> Result<Option<Found>> {
            let next = self.catalog.first_readable(index + 1..count)?;
            Ok(next.filter(|(_, it)| it.history == covering.history && it.outline.log.start <= joined_at))
        };
        let is_idle =
            |it: &Point| it.outline.log.end == covering.outline.log.end && self.cutoff.side(it.time) == Side::Unknown;
        let mut next = after(self.catalog.index_of(covering.number))?;
        if let Some(&(index, _)) = next.as_ref().filter(|(_, it)| is_idle(it))
            && let Some((last_idle, _)) =
                self.catalog.last_matching(index..self.series_end(index), |it| Ok(is_idle(it)))?
        {
            next = after(last_idle)?.or(next);
        }
        Ok(next.map(|(_, point)| point))
    }

    /// Returns the end of the series that contains the point with this index.
    fn series_end(&self, index: usize) -> usize {
        self.series.iter().map(|series| series.end).find(|&end| end > index).unwrap_or(index)
    }

    /// Returns the last point in `history` that was made before the cutoff. `last` is the point that contains all of
    /// the log that the restore needs.
    fn last_made_before(&self, history: Range<usize>, last: &Point) -> Result<Option<Found>> {
        let is_before = |point: &Point| {
            let newest_message = self.cutoff.side(point.outline.latest);
            // If a message from before the cutoff was appended after this point, the point was made before the cutoff
            // too, whatever the backup's clock showed.
            let is_followed = newest_message == Side::Before
                && point.outline.log.end < last.outline.log.end
                // Also require a new timestamp, because sealing a segment lengthens the log without adding a message.
                && point.outline.latest != last.outline.latest
                && !self.is_after(earliest(last));
            // A point dated before its own newest message was made with a slow clock, so its real time could be any
            // time later.
            let is_misdated = newest_message == Side::Before
                && point.time.as_millis().saturating_add(CLOCK_TOLERANCE_MILLIS) < point.outline.latest.as_millis();
            is_followed || (newest_message != Side::After && !self.is_after(point.time) && !is_misdated)
        };
        for series in self.series.iter().rev() {
            let indexes = series.start.max(history.start)..series.end.min(history.end);
            if let Some(found) = self.catalog.last_matching(indexes, |point| Ok(is_before(point)))? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Returns true if any point in `indexes` has a newest message that is dated after the cutoff.
    fn has_later_dates(&self, indexes: Range<usize>) -> Result<bool> {
        for end in self.series.iter().map(|series| series.end).filter(|end| indexes.contains(end)).chain([indexes.end])
        {
            let last = self.catalog.first_readable((indexes.start..end).rev())?;
            if last.is_some_and(|(_, point)| point.outline.latest > self.cutoff.time) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns a warning if the backup may lack messages that were stored between the point `last` and the cutoff.
    /// Fails if the point after `last` is damaged, because it may hold such messages.
    fn check_end(&self, repository: &Repository, index: usize, last: &Point) -> Result<Option<String>> {
        if self.is_after(last.outline.latest) || self.is_after(last.time) {
            return Ok(None);
        }
        let (number, made) = (last.number, format_time(last.time));
        let next = self.catalog.first_readable(index + 1..self.catalog.listed.len())?;
        if next.as_ref().is_some_and(|(_, next)| next.history == last.history) {
            return Ok(None);
        }
        if let Some(&(damaged, _)) =
            self.catalog.listed.get(index + 1).filter(|_| next.as_ref().is_none_or(|it| it.0 > index + 1))
        {
            let cause = format!(
                "{}/{}: this object is damaged, and may hold messages from before that time; point {number} of {made} \
                 can be restored (--point {number})",
                repository.location,
                Point::name(damaged)
            );
            return Err(Error::new(ErrorKind::Damaged, cause));
        }
        Ok(Some(match next {
            None => {
                format!("point {number} of {made} is the newest, so the store lacks whatever was stored after that")
            }
            Some((_, next))
                if next.outline.is_of_same_store(&last.outline) && next.outline.log.start > last.outline.log.end =>
            {
                format!(
                    "point {number} of {made} is the last of its history; the offsets from {} to {} were dropped \
                     before they were sent, so the store lacks what they held",
                    last.outline.log.end, next.outline.log.start
                )
            }
            Some(_) => format!(
                "point {number} of {made} is the last of its history, so the store lacks whatever was stored after that"
            ),
        }))
    }
}
