//! Tracks this node's write calls from when they are made until the local store has applied them.
//!
//! A few proposals are in flight at a time, and the calls that arrive meanwhile form the next one. A call that is still
//! waiting can be withdrawn when it times out. A call that has been sent cannot, so on a timeout its caller is told
//! that the outcome is unknown.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use mqsilo::{Applied, Demand, Error, Result, Timestamp};
use tokio::sync::Notify;

use crate::error::{outcome_lost_in_snapshot, unavailable, unknown};
use crate::state::lock;
use crate::state::mark::Mark;
use crate::types::{BATCH_BYTES, CONTROL, PIPELINED, Proposal, Ticket, random};

const MAX_SENT: usize = 4;
const MAX_WAITING_BYTES: usize = 64 << 20;
/// The estimated memory that a waiting call uses in addition to its encoded bytes.
const CALL_OVERHEAD: usize = 200;
/// How many of the newest waiting calls are searched for one with the same key, which a new call then replaces.
const REPLACE_AMONG: usize = 256;

/// A callback that receives the result of a call. It must not block.
pub(crate) type Reply = Box<dyn FnOnce(Result<Applied>) + Send>;

pub(crate) struct Proposals {
    node: u32,
    timeout: Duration,
    state: Mutex<State>,
    /// Notified when there may be a new proposal to send.
    pub(crate) changed: Notify,
}

#[derive(Default)]
struct State {
    /// The number of this node's last applied proposal, combined with the id of the current process. The next
    /// proposal's ticket is derived from it.
    last: Ticket,
    waiting: VecDeque<Call>,
    waiting_bytes: usize,
    /// The proposals in flight, whose numbers follow that of `last`.
    sent: VecDeque<(Proposal, Vec<Call>)>,
    /// How many of `sent` have been sent to the present leader.
    transmitted: usize,
    /// The calls that have been applied, but are only answered once a majority has [confirmed](super::agreement) the
    /// given position.
    unconfirmed: VecDeque<(u64, Vec<Call>, Vec<Result<Applied>>)>,
    confirmed: u64,
    ended: Option<Error>,
}

struct Call {
    bytes: Vec<u8>,
    demand: Demand,
    /// An optional key for coalescing. While this call is waiting, a later call with the same key replaces it.
    key: Option<String>,
    /// The time at which the call times out, or `None` if the timeout is too long to represent.
    deadline: Option<Instant>,
    /// The callback for the call's result, or `None` once it has been invoked.
    reply: Option<Reply>,
}

impl Call {
    fn answer(&mut self, outcome: impl FnOnce() -> Result<Applied>) {
        if let Some(reply) = self.reply.take() {
            reply(outcome());
        }
    }

    fn is_late(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    fn size(&self) -> usize {
        self.bytes.len() + CALL_OVERHEAD
    }
}

impl State {
    /// Returns true if the waiting calls should form a proposal now.
    fn is_due(&self) -> bool {
        let calls_in_flight: usize = self.sent.iter().map(|(_, calls)| calls.len()).sum();
        // If a call in flight has timed out, further ones would only get an unknown outcome too.
        let is_stalled = self.sent.front().and_then(|(_, calls)| calls.first()).is_some_and(|it| it.reply.is_none());
        // Each proposal costs every node a sync, so one that joins others must be worth that.
        let is_worthwhile = 2 * self.waiting.len() >= calls_in_flight.max(1);
        is_worthwhile && !is_stalled && self.sent.len() < MAX_SENT && self.bytes_in_flight() < BATCH_BYTES
    }

    fn bytes_in_flight(&self) -> usize {
        self.sent.iter().map(|(proposal, calls)| proposal.calls.len() + calls.len() * CALL_OVERHEAD).sum()
    }
}

impl Proposals {
    pub(crate) fn new(node: u32, timeout: Duration, last_number: u64) -> Self {
        let state = State { last: Ticket { number: last_number, process: random() }, ..State::default() };
        Self { node, timeout, state: state.into(), changed: Notify::new() }
    }

    /// Queues a call for the next proposal. `bytes` is an encoded [`Call`](crate::types::Call), and `reply` receives
    /// its result. The call fails at once if the node is stopping or too many bytes are waiting.
    pub(crate) fn add(&self, bytes: Vec<u8>, demand: Demand, key: Option<String>, reply: Reply) {
        let mut call =
            Call { bytes, demand, key, deadline: Instant::now().checked_add(self.timeout), reply: Some(reply) };
        let mut state = self.state();
        if call.key.is_some() {
            let outdated =
                state.waiting.iter().enumerate().rev().take(REPLACE_AMONG).find(|(_, it)| it.key == call.key);
            let outdated = outdated.map(|(place, _)| place).and_then(|place| state.waiting.remove(place));
            state.waiting_bytes -= outdated.map_or(0, |it| it.size());
        }
        let is_full = state.waiting_bytes + call.size() > MAX_WAITING_BYTES;
        let too_busy =
            || unavailable(format_args!("{MAX_WAITING_BYTES} bytes of writes wait already; nothing was stored"));
        if let Some(refusal) = state.ended.clone().or_else(|| is_full.then(too_busy)) {
            drop(state);
            return call.answer(|| Err(refusal));
        }
        state.waiting_bytes += call.size();
        state.waiting.push_back(call);
        if state.is_due() {
            self.changed.notify_one();
        }
    }

    /// Makes [`next`](Self::next) start again with the oldest proposal in flight.
    pub(crate) fn rewind(&self) {
        self.state().transmitted = 0;
    }

    /// Returns the next proposal to send, and forms it from the waiting calls if necessary.
    ///
    /// `admit` decides whether there is room for a call, given its demand and the bytes in flight before it. A call is
    /// refused here and not when it is applied, because it would otherwise take room in the Raft log.
    pub(crate) fn next(&self, admit: impl Fn(Demand, u64) -> Result<()>) -> Option<Proposal> {
        let (mut guard, mut refused) = (self.state(), Vec::new());
        let state = &mut *guard;
        if state.transmitted == state.sent.len() && state.is_due() {
            let mut bytes = Vec::with_capacity(state.waiting_bytes.min(BATCH_BYTES));
            bytes.extend((!state.sent.is_empty()).then_some(PIPELINED));
            let (mut calls, mut ahead) = (Vec::with_capacity(state.waiting.len()), state.bytes_in_flight());
            while bytes.len() < BATCH_BYTES
                && let Some(call) = state.waiting.pop_front()
            {
                state.waiting_bytes -= call.size();
                if let Err(refusal) = admit(call.demand, ahead as u64) {
                    refused.push((call, refusal));
                    continue;
                }
                ahead += call.size();
                bytes.extend_from_slice(&call.bytes);
                calls.push(call);
            }
            let ticket = Ticket { number: state.last.number + 1 + state.sent.len() as u64, ..state.last };
            let (time, calls_bytes) = (Timestamp::default(), bytes.into());
            let proposal = Proposal { node: self.node, ticket, time, dedup_window_millis: 0, calls: calls_bytes };
            state.sent.extend((!calls.is_empty()).then_some((proposal, calls)));
        }
        let next = state.sent.get(state.transmitted).map(|(proposal, _)| proposal.clone());
        state.transmitted += usize::from(next.is_some());
        drop(guard);
        refused.into_iter().for_each(|(mut call, refusal)| call.answer(|| Err(refusal)));
        next
    }

    /// Returns true if no change to the store awaits its outcome. The next leader repeats this one's own control calls.
    pub(crate) fn are_all_answered(&self) -> bool {
        let state = self.state();
        let sent = state.sent.iter().map(|(_, calls)| calls).chain(state.unconfirmed.iter().map(|(_, calls, _)| calls));
        sent.flatten().chain(&state.waiting).all(|call| call.reply.is_none() || call.bytes.first() == Some(&CONTROL))
    }

    /// Returns true if this node has applied proposals of its own that `mark` does not include.
    pub(super) fn is_ahead_of(&self, mark: &Mark) -> bool {
        self.state().last.number > mark.ticket_of(self.node).number
    }

    /// Records that the proposals of `node` have been applied up to `ticket`, and answers this process's calls in them.
    ///
    /// `applied` has the outcomes of that proposal, and the position that must be confirmed before they are passed on.
    /// It is `None` if this node only learned of the proposals from a snapshot, and the outcomes are then unknown.
    pub(super) fn note_applied(&self, node: u32, ticket: Ticket, applied: Option<(Vec<Result<Applied>>, u64)>) {
        let mut guard = self.state();
        let state = &mut *guard;
        if node != self.node || ticket.number <= state.last.number {
            return;
        }
        state.last.number = ticket.number;
        if ticket.process == state.last.process {
            let count = state.sent.iter().take_while(|(sent, _)| sent.ticket.number <= ticket.number).count();
            let calls = state.sent.drain(..count).map(|(_, calls)| calls).reduce(|mut all, more| {
                all.extend(more);
                all
            });
            let (outcomes, needed) = applied.unwrap_or_default();
            state.unconfirmed.push_back((needed, calls.unwrap_or_default(), outcomes));
            state.transmitted = state.transmitted.saturating_sub(count);
        } else {
            // An earlier process on this node has used the number, so no proposal in flight can take effect. Their
            // calls wait again, and get a new process id so that a late copy of an old proposal stays without effect.
            let calls = state.sent.drain(..).flat_map(|(_, calls)| calls);
            for call in calls.rev().filter(|call| call.reply.is_some()) {
                state.waiting_bytes += call.size();
                state.waiting.push_front(call);
            }
            (state.last.process, state.transmitted) = (random(), 0);
        }
        if state.is_due() {
            self.changed.notify_one();
        }
        drop(guard);
        self.confirm(0);
    }

    /// Records that a majority has this node's checksum at `position`, and answers the calls that have waited for that.
    pub(crate) fn confirm(&self, position: u64) {
        let mut state = self.state();
        state.confirmed = state.confirmed.max(position);
        let count = state.unconfirmed.iter().take_while(|(needed, ..)| *needed <= state.confirmed).count();
        let ready = Vec::from_iter(state.unconfirmed.drain(..count));
        drop(state);
        for (_, calls, outcomes) in ready {
            let mut outcomes = outcomes.into_iter();
            for mut call in calls {
                let outcome = outcomes.next();
                call.answer(|| outcome.unwrap_or_else(|| Err(outcome_lost_in_snapshot())));
            }
        }
    }

    /// Fails the calls whose timeout has passed.
    pub(crate) fn expire(&self) {
        let (now, timeout) = (Instant::now(), self.timeout);
        let cause = || format!("no majority has answered within {timeout:?}");
        self.give_up(|call| call.is_late(now), || unavailable(format_args!("{}; nothing was stored", cause())), cause);
    }

    pub(crate) fn refuse_more(&self, why: &Error) {
        self.state().ended.get_or_insert_with(|| why.clone());
    }

    /// Fails all outstanding calls because of `why`, and refuses all future calls.
    pub(crate) fn end(&self, why: &Error) {
        self.refuse_more(why);
        self.give_up(|_| true, || why.clone(), || why.to_string());
    }

    fn give_up(&self, is_over: impl Fn(&Call) -> bool, if_waiting: impl Fn() -> Error, if_sent: impl Fn() -> String) {
        let mut state = self.state();
        let State { sent, unconfirmed, .. } = &mut *state;
        let sent = sent.iter_mut().map(|(_, calls)| calls).chain(unconfirmed.iter_mut().map(|(_, calls, _)| calls));
        let sent: Vec<_> = sent.flatten().filter(|call| is_over(call)).filter_map(|call| call.reply.take()).collect();
        unconfirmed.retain(|(_, calls, _)| calls.iter().any(|call| call.reply.is_some()));
        let count = state.waiting.iter().take_while(|call| is_over(call)).count();
        let waiting: Vec<_> = state.waiting.drain(..count).collect();
        state.waiting_bytes -= waiting.iter().map(Call::size).sum::<usize>();
        drop(state);
        sent.into_iter().for_each(|reply| reply(Err(unknown(&if_sent()))));
        waiting.into_iter().for_each(|mut call| call.answer(|| Err(if_waiting())));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn propose(proposals: &Proposals, byte: u8) -> (Proposal, mpsc::Receiver<Result<Applied>>) {
        let (reply, answer) = mpsc::channel();
        proposals.add(vec![byte], Demand::Producer, None, Box::new(move |outcome| drop(reply.send(outcome))));
        (proposals.next(|_, _| Ok(())).unwrap(), answer)
    }

    #[test]
    fn proposals_that_an_earlier_process_has_overtaken_take_effect_once_and_in_order() {
        let proposals = Proposals::new(1, Duration::MAX, 0);
        let [(first, _), (second, _)] = [10, 11].map(|byte| propose(&proposals, byte));
        assert!(second.follows(first.ticket));
        let earlier = Ticket { number: 1, process: !first.ticket.process };
        assert!(!second.follows(earlier));

        proposals.note_applied(1, earlier, Some((Vec::new(), 0)));
        let again = proposals.next(|_, _| Ok(())).unwrap();
        assert!(again.follows(earlier) && again.calls[..] == [10, 11]);
        assert!(!Proposal { ticket: Ticket { number: 3, ..second.ticket }, ..second }.follows(again.ticket));
    }

    #[test]
    fn an_outcome_is_held_back_until_its_position_is_confirmed() {
        let proposals = Proposals::new(1, Duration::MAX, 0);
        let (proposal, answer) = propose(&proposals, 10);
        proposals.note_applied(1, proposal.ticket, Some((vec![Ok(Applied::default())], 7)));
        proposals.confirm(6);
        assert!(answer.try_recv().is_err() && !proposals.are_all_answered());
        proposals.confirm(7);
        answer.try_recv().unwrap().unwrap();
    }
}
