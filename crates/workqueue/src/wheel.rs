//! The arithmetic of a timing wheel on disk, in which jobs wait for their due time once too many wait in memory.
//!
//! Each lane of the wheel holds every job for the same fixed duration. The job at the front of a lane is therefore
//! always the next to leave, and no job has to be kept in memory. A job goes to the lane for the leading hexadecimal
//! digit of its remaining time in ticks, and the last few milliseconds have lanes of their own.
//!
//! A job's stay in a lane is counted from the time at which it should have left the previous one, even if the wheel is
//! late. Jobs therefore leave the wheel exactly in the order of their due times, and then of their numbers.

use std::ops::Range;

use mqsilo::Timestamp;

use crate::lanes::LaneId;
use crate::stamp::Stamp;

const TICK_MILLIS: u64 = 8;
const RADIX: u32 = 16;
/// The queue ids of the lanes for whole ticks. Twelve digits reach past the latest possible due time.
const TICK_LANES: Range<u32> = 5..5 + 12 * (RADIX - 1);
/// The queue ids of the lanes for stays of 1 to 7 milliseconds.
const MILLI_LANES: Range<u32> = 200..207;
/// A range that includes all lanes of the wheel, and no other lane.
pub(crate) const LANES: Range<LaneId> = LaneId::Jobs(TICK_LANES.start)..LaneId::Jobs(MILLI_LANES.end);

/// Returns the lane in which a job waits from `since` on, or `None` if the job is due by then.
pub(crate) fn lane_for(due: Timestamp, since: Timestamp) -> Option<LaneId> {
    let millis = Some(due.as_millis().abs_diff(since.as_millis())).filter(|_| due > since)?;
    let ticks = millis / TICK_MILLIS;
    let Some(place) = ticks.checked_ilog(RADIX.into()) else {
        return Some(LaneId::Jobs(MILLI_LANES.start + millis as u32 - 1));
    };
    let digit = (ticks / u64::from(RADIX).pow(place)) as u32;
    Some(LaneId::Jobs((TICK_LANES.start + place * (RADIX - 1) + digit - 1).min(TICK_LANES.end - 1)))
}

/// Returns the time at which a job leaves `lane`. If the clock has jumped back to before the job entered the lane,
/// returns `now`, because the job would otherwise block those that entered after the jump.
pub(crate) fn leaves_at(lane: LaneId, stamp: &Stamp, now: Timestamp) -> Timestamp {
    let stay = match lane {
        _ if stamp.since > now => return now,
        LaneId::Jobs(id) if MILLI_LANES.contains(&id) => u64::from(id - MILLI_LANES.start + 1),
        LaneId::Jobs(id) if TICK_LANES.contains(&id) => {
            let (place, digit) = ((id - TICK_LANES.start) / (RADIX - 1), (id - TICK_LANES.start) % (RADIX - 1) + 1);
            u64::from(RADIX).pow(place) * u64::from(digit) * TICK_MILLIS
        }
        _ => 0,
    };
    Timestamp::from_millis(stamp.since.as_millis().saturating_add_unsigned(stay))
}
