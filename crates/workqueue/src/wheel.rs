//! Where a job waits for its due time.
//!
//! Each lane of the wheel keeps every job for the same time, so its front is always the next to leave, and no job needs
//! memory. A job goes to the lane for the first hexadecimal digit of its remaining time, and is filed again on leaving.

use mqsilo::Timestamp;

use crate::job::{Job, JobState, Stamp};
use crate::lanes::{DUE, FIRST_OF_WHEEL};

/// A job can be this much late.
const TICK_MILLIS: u64 = 8;
const RADIX: u32 = 16;

/// The lane for a job that is due at `due`, with its stamp there.
pub(crate) fn file(attempts: u32, due: Timestamp, now: Timestamp) -> (u32, Stamp) {
    let stamp = |state| Stamp { state, attempts, due, since: now, subject: 0 };
    if due <= now {
        return (DUE, stamp(JobState::Ready));
    }
    let ticks = due.as_millis().abs_diff(now.as_millis()).div_ceil(TICK_MILLIS);
    let place = ticks.ilog(RADIX.into());
    let digit = (ticks / u64::from(RADIX).pow(place)) as u32;
    (FIRST_OF_WHEEL + place * (RADIX - 1) + digit - 1, stamp(JobState::Scheduled))
}

/// When a job leaves its lane. If the clock has stepped back to before it came, that is now, or it would hold up those
/// that came after the step.
pub(crate) fn leaves_at(lane: u32, job: &Job, now: Timestamp) -> Timestamp {
    let (place, digit) = ((lane - FIRST_OF_WHEEL) / (RADIX - 1), (lane - FIRST_OF_WHEEL) % (RADIX - 1) + 1);
    let stay = u64::from(RADIX).saturating_pow(place).saturating_mul(u64::from(digit) * TICK_MILLIS);
    let since = job.stamp.since;
    if since > now { now } else { Timestamp::from_millis(since.as_millis().saturating_add_unsigned(stay)) }
}
