//! Checks restores. Restoring a point must give the store as it was then, and restoring to a time must give a prefix of
//! one history.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use mqsilo::{Store, Timestamp, Verification};
use mqsilo_backup::{At, ErrorKind, Restored};
use segment::seam::{self, Observer, Operation};

use super::{Backups, repository};
use crate::crash::together::features::{budget, groups, jobs, transactions};
use crate::crash::together::model::{Entry, Fate, Model, QUEUES, is_modelled, serial_of};
use crate::crash::together::reader::position;
use crate::crash::together::world::{EVENTS, HOUR, MINUTE, ORDERS, World};
use crate::crash::trace::trace;

const READERS: [(&str, &str); 5] = [
    (groups::GROUP, EVENTS),
    (transactions::GROUP, ORDERS),
    (budget::GROUP, EVENTS),
    (budget::GROUP, ORDERS),
    (budget::GROUP, transactions::INVOICES),
];

/// The expected contents of a backup point.
#[derive(Clone, Debug)]
pub struct Point {
    /// The true time at which the point was made, in milliseconds.
    pub made_at: i64,
    /// The time that the store's clock, which may be wrong, showed when the point was made.
    dated: i64,
    pub log: Range<u64>,
    model: Model,
    /// The end of each queue and each group's position in it, and each job's attempts, keyed by a descriptive name.
    offsets: BTreeMap<String, u64>,
}

impl Point {
    pub fn of(world: &World, store: &Store) -> Result<Self> {
        let log = store.log_range().start.get()..store.log_range().end.get();
        let mut model = world.model.clone();
        model.was_opened_on_full_disk = false;
        model.drop_before(log.start);
        Ok(Self { made_at: world.now, dated: world.clock().wall().as_millis(), log, model, offsets: offsets(store)? })
    }

    pub fn compare_with(&self, store: &Store) -> Result<()> {
        self.model.compare_with(store)?;
        let found = offsets(store)?;
        ensure!(found == self.offsets, "the restored store has {found:?}, and should have {:?}", self.offsets);
        Ok(())
    }
}

fn offsets(store: &Store) -> Result<BTreeMap<String, u64>> {
    let (mut offsets, mut firsts) = (BTreeMap::new(), BTreeMap::new());
    for queue in store.queues()?.into_iter().filter(|queue| queue.max_offset.get() > 0) {
        let name = format!("{}/{}", queue.topic, queue.queue_id);
        let is_lost =
            |error: &mqsilo::Error| matches!(error.kind(), mqsilo::ErrorKind::Damaged | mqsilo::ErrorKind::Expired);
        let mut reader = store.read_queue(&queue.topic, queue.queue_id);
        let first = reader.find(|read| !read.as_ref().is_err_and(is_lost)).transpose()?;
        firsts.insert(name.clone(), first.map_or(queue.max_offset, |message| message.queue_offset()).get());
        offsets.insert(name, queue.max_offset.get());
    }
    for group in store.stats()?.groups {
        // A rebuilt queue starts after any messages that were lost in a hole, so all earlier positions are equivalent.
        let name = format!("{}/{}", group.topic, group.queue_id);
        let position = group.position.get().max(firsts.get(&name).copied().unwrap_or(0));
        offsets.insert(format!("{} in {name}", group.group), position);
    }
    offsets.extend(jobs::stored(store)?.into_iter().map(|(id, attempts)| (format!("job {id}"), attempts.into())));
    Ok(offsets)
}

/// Records when each message was first seen to be deleted, or to be consumed by a group. A restore to an earlier time
/// must not show that event.
#[derive(Debug, Default)]
pub struct Events(BTreeMap<(u64, Event), EventTime>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Deleted,
    PassedBy(&'static str),
}

#[derive(Clone, Copy, Debug)]
struct EventTime {
    time: i64,
    /// The serial number of the newest message at that time. Unlike a timestamp, it orders events even if the clock is
    /// wrong.
    serial: u64,
}

impl Events {
    pub fn note(&mut self, world: &World, store: &Store) -> Result<()> {
        let entries = &world.model.entries;
        let now = EventTime { time: world.last_call_at, serial: entries.keys().next_back().copied().unwrap_or(0) };
        let (deleted, others): (Vec<_>, Vec<_>) = entries.values().partition(|it| it.fate == Fate::Deleted);
        for event in deleted.iter().map(|it| (it.draft.serial, Event::Deleted)).chain(passed(store, &others)?) {
            self.0.entry(event).or_insert(now);
        }
        Ok(())
    }
}

/// Returns an event for each of the `entries` and each group whose position in `store` is past it.
fn passed(store: &Store, entries: &[&Entry]) -> Result<Vec<(u64, Event)>> {
    let mut passed = Vec::new();
    for (name, topic) in READERS {
        let group = store.group(name)?;
        let positions = Vec::from_iter((0..QUEUES).map(|id| position(&group, topic, id)));
        let is_passed = |it: &&&Entry| it.draft.topic == topic && it.queue_offset < positions[it.draft.queue as usize];
        passed.extend(entries.iter().filter(is_passed).map(|it| (it.draft.serial, Event::PassedBy(name))));
    }
    Ok(passed)
}

impl Backups {
    pub(super) fn restore_some_point(&self, world: &mut World) -> Result<()> {
        let Some((&number, point)) = world.rng.choice(&self.points) else { return Ok(()) };
        match restore(world, At::Point(number))? {
            Ok((_, store)) => point.compare_with(&store).with_context(|| format!("point {number}")),
            Err(error) => self.check_needs_lost_object(world, &error),
        }
    }

    fn check_needs_lost_object(&self, world: &mut World, error: &mqsilo_backup::Error) -> Result<()> {
        let is_explained = error.kind() == ErrorKind::Damaged && self.is_about_lost_object(&error.to_string());
        ensure!(is_explained, "a restore fails: {error}");
        world.count("restores that lack an object");
        Ok(())
    }

    pub(super) fn restore_to_some_time(&self, world: &mut World) -> Result<()> {
        let Some(oldest) = self.points.values().next() else { return Ok(()) };
        // Every operation happens on a whole minute, so restoring to a half minute avoids ties.
        let time = world.rng.i64((oldest.made_at - 2 * HOUR) / MINUTE..world.now / MINUTE) * MINUTE + MINUTE / 2;
        let (restored, store) = match restore(world, At::Time(Timestamp::from_millis(time)))? {
            Ok(found) => found,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let has_older = oldest.model.stored().any(|it| it.stored_at.max(it.dated) < time);
                ensure!(!has_older, "there are messages from before {time}, but a restore says: {error}");
                return Ok(());
            }
            Err(error) => return self.check_needs_lost_object(world, &error),
        };
        world.count("restores to a time");
        let histories = repository(world)?.histories()?;
        let history = histories.iter().find(|it| it.last_point >= restored.point).context("it has no history")?;
        let last = &self.points[&history.last_point];
        self.check_is_prefix(world, time, &restored, &store, last)
            .and_then(|()| self.check_is_fresh(world, time, &restored, last))
            .with_context(|| format!("a restore to {time} gives {restored:?}"))
    }

    /// Checks that the restored store holds one history's messages up to some offset, and shows no later event.
    fn check_is_prefix(
        &self,
        world: &World,
        time: i64,
        restored: &Restored,
        store: &Store,
        last: &Point,
    ) -> Result<()> {
        let entries = last.model.entries.values().filter(|it| it.physical_offset >= restored.log_start);
        let (within, after): (Vec<_>, Vec<_>) = entries.partition(|it| it.physical_offset < restored.log_end);
        if let (Some(newest), Some(next)) = (within.last(), after.first()) {
            ensure!(newest.write != next.write, "it splits a transaction before {next:?}");
        }
        let is_exact = !world.has_clock_been_wrong();
        let extra = within.iter().find(|it| is_exact && it.stored_at > time);
        ensure!(extra.is_none(), "it has the later {extra:?}");

        let found =
            store.scan(None).filter(is_modelled).map(|read| serial_of(&read?)).collect::<Result<BTreeSet<_>>>()?;
        let (kept, absent): (Vec<_>, Vec<_>) = within.into_iter().partition(|it| found.contains(&it.draft.serial));
        let mut model = Model::default();
        model.entries.extend(kept.iter().map(|&it| (it.draft.serial, it.clone())));
        model.entries.values_mut().for_each(|entry| entry.fate = Fate::Stored);
        model.compare_with(store)?;
        jobs::stored(store)?;

        let has_happened = |event| {
            self.events.0.get(event).is_some_and(|at| {
                (at.time < time || !is_exact) && after.first().is_none_or(|next| at.serial < next.draft.serial)
            })
        };
        let shown = absent.iter().map(|it| (it.draft.serial, Event::Deleted)).chain(passed(store, &kept)?);
        let shown = Vec::from_iter(shown);
        let early = shown.iter().find(|event| !has_happened(event));
        ensure!(early.is_none(), "it shows {early:?}, which had not happened yet");
        let is_deleted =
            |it: &Entry| self.events.0.get(&(it.draft.serial, Event::Deleted)).is_some_and(|at| at.time < time);
        let revived = kept.iter().find(|it| is_exact && it.fate == Fate::Deleted && is_deleted(it));
        ensure!(revived.is_none() || warns(restored, "was deleted"), "it has the deleted {revived:?}");
        Ok(())
    }

    /// Checks that the restore includes everything that its history has from before `time`, and that it warns if the
    /// source store had more.
    fn check_is_fresh(&self, world: &World, time: i64, restored: &Restored, last: &Point) -> Result<()> {
        // A backup cannot detect that a timestamp is too late if that time has since come and no earlier timestamp
        // follows.
        let wall = world.clock().wall().as_millis();
        let is_misleading = |dated: i64| dated > time && (dated <= wall || time > wall);
        let earlier = Vec::from_iter(last.model.entries.values().filter(|it| it.stored_at < time));
        let is_sure = |it: &&Entry| it.dated < time && it.stored_at - it.dated < 24 * HOUR;
        let sure = earlier.iter().rposition(is_sure).map_or(0, |place| place + 1);
        let due = sure + earlier[sure..].iter().take_while(|it| !is_misleading(it.dated)).count();
        let missing = earlier[..due].iter().find(|it| it.physical_offset >= restored.log_end);
        ensure!(missing.is_none(), "it lacks {missing:?}");

        let is_misled =
            due < earlier.len() || self.points.values().any(|it| it.made_at < time && is_misleading(it.dated));
        let is_unsent = |it: &&Entry| it.stored_at < time && !last.model.entries.contains_key(&it.draft.serial);
        let unsent = world.model.entries.values().find(is_unsent);
        ensure!(unsent.is_none() || is_misled || warns(restored, "lacks"), "it does not say that it lacks {unsent:?}");
        Ok(())
    }
}

fn warns(restored: &Restored, words: &str) -> bool {
    restored.warnings.iter().any(|warning| warning.contains(words))
}

/// Restores the backup to `at` and verifies the result, sometimes after a first attempt that is interrupted. The inner
/// error is the restore's own, and the outer one is a failed check.
pub fn restore(world: &mut World, at: At) -> Result<mqsilo_backup::Result<(Restored, Store)>> {
    let (dir, repository) = (world.path_on_other_disk("restored"), repository(world)?);
    segment::fs::remove_dir_all(&dir)?;
    let mut finished = None;
    if world.rng.u8(..5) == 0 {
        // An interrupted attempt to restore a different point leaves files that the next attempt must not trust.
        let (changes, other) = (world.rng.i64(0..150), if world.rng.bool() { at } else { At::Newest });
        let watch = seam::watch(&dir, Arc::new(FailAfter(AtomicI64::new(changes))));
        let outcome = repository.restore(&dir, other, |_| {});
        drop(watch);
        trace(format_args!("a restore to {other:?} that is cut off after {changes} changes: {outcome:?}"));
        if let Ok(store) = world.options().read_only(true).open(&dir) {
            // The store opens, so the attempt got past its last rename, and must equal an uninterrupted restore.
            finished = (other == at).then(|| anyhow::Ok((store.log_range(), offsets(&store)?))).transpose()?;
            fs::remove_dir_all(&dir)?;
        } else if fs::read_dir(&dir).is_ok_and(|mut entries| entries.next().is_some()) {
            ensure!(world.options().open(&dir).is_err(), "a restore that was cut off opens for writing");
            world.count("interrupted restores");
        }
    }
    let outcome = repository.restore(&dir, at, |_| {});
    trace(format_args!("a restore to {at:?}: {outcome:?}"));
    let restored = match outcome {
        Ok(restored) => restored,
        Err(error) if finished.is_some() => bail!("a store has opened whose restore fails: {error}"),
        Err(error) => return Ok(Err(error)),
    };
    let faults = Verification::of(&dir, |_| {})?.faults;
    ensure!(faults.is_empty(), "in a restored store, verify finds {faults:?}");
    let store = world.options().read_only(true).open(&dir)?;
    if let Some(finished) = finished {
        ensure!(
            finished == (store.log_range(), offsets(&store)?),
            "a restore that was cut off opens with {finished:?}"
        );
    }
    world.count("restores");
    Ok(Ok((restored, store)))
}

/// An observer that allows this many more changes to the disk and fails all later ones, as if the process had died.
struct FailAfter(AtomicI64);

impl Observer for FailAfter {
    fn before(&self, operation: &Operation<'_>, _: &Path) -> io::Result<()> {
        let is_change = !matches!(operation, Operation::Open | Operation::Read | Operation::List);
        if is_change && self.0.fetch_sub(1, Ordering::Relaxed) <= 0 { Err(io::Error::other("cut off")) } else { Ok(()) }
    }

    fn after(&self, _: &Operation<'_>, _: &Path) {}

    fn sync(&self, _: &Operation<'_>, _: &Path, _: &'static Location<'static>) -> io::Result<()> {
        Ok(())
    }
}
