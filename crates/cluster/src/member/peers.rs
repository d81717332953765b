//! Exchanges reports and checksums with every other node, and remembers what each has said.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mqsilo::{Clock, Result, Timestamp};
use openraft::LogIdOptionExt;
use tokio::time::{sleep, timeout};

use super::shared::{RETRY_AFTER, Shared};
use crate::net::link::Link;
use crate::net::wire::{Checksum, Report, Request};
use crate::state::lock;

/// A node without data cannot tell who is a member, and remembers this many nodes at most.
const MAX_UNVERIFIED_NODES: usize = 1024;

#[derive(Default)]
pub(crate) struct Peers(Mutex<BTreeMap<u32, Peer>>);

#[derive(Clone)]
pub(super) struct Peer {
    pub(super) report: Report,
    heard_at: Instant,
    /// The fingerprint of the node's public key.
    pub(super) key: Option<u64>,
    /// The node's wall clock, and this node's steady clock at that moment.
    clock: Option<(Timestamp, Duration)>,
    /// The highest position at which the node had this node's checksum.
    agrees_at: u64,
    /// The position and the node's checksum there, if that differed in the last comparison.
    pub(super) difference: Option<(u64, Checksum)>,
}

impl Peers {
    /// Returns the last that is known of a node, however long ago that was heard.
    pub(super) fn get(&self, node: u32) -> Option<Peer> {
        lock(&self.0).get(&node).cloned()
    }

    /// Returns the nodes that have been heard within this time.
    pub(super) fn heard_within(&self, time: Duration) -> Vec<Peer> {
        lock(&self.0).values().filter(|peer| peer.heard_at.elapsed() < time).cloned().collect()
    }

    /// Returns the time that a node's wall clock shows now, unless it has stepped since it was last read.
    pub(super) fn wall_of(&self, node: u32, clock: &Clock) -> Option<Timestamp> {
        let (wall, read_at) = lock(&self.0).get(&node)?.clock?;
        let passed = clock.steady().saturating_sub(read_at).as_millis().try_into().unwrap_or(i64::MAX);
        Some(Timestamp::from_millis(wall.as_millis().saturating_add(passed)))
    }

    fn update(&self, report: Report, change: impl FnOnce(&mut Peer)) {
        let (mut peers, heard_at) = (lock(&self.0), Instant::now());
        let new = || Peer { report: report.clone(), heard_at, key: None, clock: None, agrees_at: 0, difference: None };
        let peer = peers.entry(report.node).or_insert_with(new);
        (peer.report, peer.heard_at) = (report, heard_at);
        change(peer);
    }
}

/// Keeps in touch with every other node. Never returns.
pub(super) async fn run(shared: &Shared) {
    let (mut contacts, mut contacted) = (FuturesUnordered::new(), BTreeSet::from([shared.file.node]));
    let mut progress = shared.replica.agreement.progress.subscribe();
    loop {
        let nodes = shared.nodes().into_iter().filter(|(node, _)| contacted.insert(*node));
        contacts.extend(nodes.map(|(node, address)| keep_in_touch(shared, node, address)));
        let sync_times = shared.recent_peers().into_iter().map(|peer| peer.report.sync_time);
        shared.timing().set_sync_time(sync_times.fold(shared.log.sync_time(), Duration::max));
        // A sole voter has no answer to wait for.
        let is_alone = shared.voters().len() == 1;
        tally(shared);
        tokio::select! {
            Some(node) = contacts.next() => contacted.retain(|it| *it != node),
            _ = progress.changed(), if is_alone => {}
            () = sleep(shared.timing().election / 8) => {}
        }
    }
}

/// Exchanges reports with a node until that is no longer a member, and returns its number. It does so regularly, and at
/// once when a checksum must be confirmed or the disk fills up.
async fn keep_in_touch(shared: &Shared, node: u32, address: String) -> u32 {
    let (mut link, replica) = (Link::to_node(&shared.dialer, node, &address), &shared.replica);
    let (mut progress, mut room) = (replica.agreement.progress.subscribe(), replica.reserve.room.subscribe());
    while shared.nodes().contains_key(&node) {
        let agrees_at = exchange(shared, &mut link).await.unwrap_or_else(|cause| {
            tracing::debug!(%cause, "a node does not report");
            None
        });
        let Some(agrees_at) = agrees_at else {
            sleep(shared.timing().election / 8).await;
            continue;
        };
        tokio::select! {
            _ = progress.wait_for(|it| it.needed > it.confirmed.max(agrees_at)) => {}
            _ = room.changed() => {}
            () = sleep(shared.timing().election / 2) => {}
        }
        if replica.agreement.newest().is_some_and(|(position, _)| position == agrees_at) {
            // There is nothing new to compare, so do not ask again at once.
            sleep(RETRY_AFTER).await;
        }
    }
    lock(&shared.peers.0).remove(&node);
    node
}

/// Asks a node for its report, and compares checksums. Returns the position that was compared if they are the same.
async fn exchange(shared: &Shared, link: &mut Link) -> Result<Option<u64>> {
    let (agreement, within, started) = (&shared.replica.agreement, shared.timing().answer_within(), Instant::now());
    let own = agreement.newest();
    let request = Request::Exchange { report: shared.report(), entries: own.map(|(position, _)| position) };
    let (report, theirs): (Report, Option<Checksum>) = link.ask(&request, within).await?;
    let clock = (report.wall, shared.replica.clock().steady());
    let (compared, has_data) = (own.zip(theirs), report.founding.is_some());
    let agreed = compared.filter(|((_, own), theirs)| *own == theirs.value);
    note_report(shared, Report { node: link.node, ..report }, |peer| {
        peer.key = link.key();
        // If this process was paused, the answer may have waited here for long, and its time is stale.
        peer.clock = Some(clock).filter(|_| started.elapsed() <= within).or(peer.clock);
        peer.agrees_at = agreed.map_or(peer.agrees_at, |((position, _), _)| position);
        if compared.is_some() || !has_data {
            peer.difference = compared.filter(|_| agreed.is_none()).map(|((position, _), theirs)| (position, theirs));
        }
    });
    match compared {
        Some(((position, _), _)) if agreed.is_none() => agreement.require(position),
        // This lets a node that reaches only the leader learn of the majority.
        Some(((position, _), theirs)) if theirs.is_confirmed => confirm(shared, position),
        _ => {}
    }
    tally(shared);
    Ok(agreed.map(|((position, _), _)| position))
}

/// Remembers a member's report and the addresses in it, and lets `change` add to what is known of that member.
fn note_report(shared: &Shared, report: Report, change: impl FnOnce(&mut Peer)) {
    let (nodes, addresses) = (shared.nodes(), &shared.dialer.addresses);
    let is_member =
        nodes.contains_key(&report.node) || (shared.members().is_none() && nodes.len() < MAX_UNVERIFIED_NODES);
    if report.node != shared.file.node && is_member {
        report.address.iter().for_each(|address| addresses.announce(report.node, address));
        report.moved.iter().filter(|(it, _)| nodes.contains_key(it)).for_each(|(&it, to)| addresses.pass_on(it, to));
        shared.peers.update(report, change);
    }
}

/// Confirms the highest position at which a majority agrees with this node. Gives up the node's data if a majority
/// differs from it, and agrees on another checksum.
fn tally(shared: &Shared) {
    let (voters, peers) = (shared.voters(), lock(&shared.peers.0));
    let own = shared.replica.agreement.newest().filter(|_| voters.contains(&shared.file.node));
    let (others, majority) = (voters.iter().filter_map(|node| peers.get(node)), voters.len() / 2 + 1);
    let mut positions = Vec::from_iter(others.clone().map(|peer| peer.agrees_at).chain(own.map(|it| it.0)));
    let differences = Vec::from_iter(others.filter_map(|peer| peer.difference));
    drop(peers);
    positions.sort_unstable();
    if let Some(place) = positions.len().checked_sub(majority) {
        confirm(shared, positions[place]);
    }
    if let Some((position, _)) = differences.iter().find(|(_, it)| it.is_confirmed && differences.len() >= majority) {
        shared.abandon(format!("after {position} entries, its store's checksum differed from the majority's"));
    }
}

fn confirm(shared: &Shared, position: u64) {
    shared.replica.agreement.confirm(position);
    shared.proposals.confirm(position);
}

/// Returns true if a node has another checksum than this one, and no majority has sided with this one.
pub(super) fn is_disputed(shared: &Shared) -> bool {
    let confirmed = shared.replica.agreement.progress().confirmed;
    shared.recent_peers().iter().any(|peer| peer.difference.is_some_and(|(position, _)| position > confirmed))
}

/// Answers another node's [`Request::Exchange`].
pub(super) async fn answer(shared: &Shared, report: Report, position: Option<u64>) -> (Report, Option<Checksum>) {
    let (replica, agreement) = (&shared.replica, &shared.replica.agreement);
    let position = position.filter(|_| report.founding == replica.founding());
    note_report(shared, report, |_| {});
    let Some(position) = position else { return (shared.report(), None) };
    let mut held = replica.held.subscribe();
    let applied = held.wait_for(|held| held.as_ref().is_none_or(|it| it.mark.applied.next_index() >= position));
    // If this node lags, the other one gets no checksum and asks again.
    drop(timeout(shared.timing().election, applied).await);
    let is_confirmed = agreement.progress().confirmed >= position;
    (shared.report(), agreement.checksum_at(position).map(|value| Checksum { value, is_confirmed }))
}
