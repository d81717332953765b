//! The operations that change a store, each applied to the model as well.

mod transactions;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use mqsilo::{ErrorKind, Message, Options, Reader, ResetTo, Retention, Store, Timestamp, WhenFull};

use super::expected::{Draft, Model, PREPARED, ROLLED_BACK};
use super::questions::{self, GROUPS, KEYS, QUEUES, TAGS, TOPICS, assert_same, pick, some_time};
use crate::files;
use crate::scratch::Scratch;

const MAX_BODY_BYTES: usize = 200;
const BUDGET: u64 = 1 << 20;
const WINDOW_MILLIS: i64 = 20_000;
/// Given times start well before any real clock's.
const FIRST_MILLIS: i64 = 1_600_000_000_000;

type Operation = fn(&mut Run);

/// Each operation with its name and its weight.
const OPERATIONS: [(&str, u32, Operation); 17] = [
    ("append", 40, Run::append),
    ("batch", 12, Run::append_batch),
    ("repeat", 8, Run::append_with_ids),
    ("transact", 16, Run::transact),
    ("subscribe", 1, Run::subscribe),
    ("refuse", 3, Run::refuse),
    ("ask", 20, Run::ask),
    ("tail", 5, Run::tail),
    ("consume", 5, Run::consume),
    ("reset", 2, Run::reset),
    ("leave", 1, Run::remove_group),
    ("prune", 4, Run::prune),
    ("delete", 1, Run::delete_topic),
    ("checkpoint", 2, |run| run.store().checkpoint().unwrap()),
    ("look", 1, Run::check_read_only),
    ("reopen", 1, Run::reopen),
    ("crash", 2, Run::crash),
];

#[derive(Clone, Copy)]
enum Clock {
    Real,
    Rising,
    /// Now and then a time lies before the last.
    Erratic,
}

pub struct Run {
    store: Option<Store>,
    /// Readers that stay open through appends, pruning and deletion, with how far they have come.
    tails: BTreeMap<&'static str, (Reader, u64)>,
    scratch: Scratch,
    options: Options,
    model: Model,
    rng: Rng,
    clock: Clock,
    millis: i64,
    has_budget: bool,
    has_unit_crc: bool,
}

impl Run {
    pub fn new(seed: u64) -> Self {
        let (mut rng, scratch) = (Rng::with_seed(seed), Scratch::new());
        let model = Model { segment_bytes: pick(&mut rng, &[2048, 3001, 4096]), ..Model::default() };
        let (has_unit_crc, has_budget) = (rng.u8(..4) > 0, rng.u8(..3) == 0);
        let clock = pick(&mut rng, &[Clock::Real, Clock::Rising, Clock::Rising, Clock::Erratic]);
        let mut options = Options::new().sync_interval(None).max_body_bytes(MAX_BODY_BYTES).unit_crc(has_unit_crc);
        options = options.background_threads(rng.bool());
        if !matches!(clock, Clock::Real) {
            options = options.dedup_window(Duration::from_millis(WINDOW_MILLIS as u64));
        }
        // With smaller files, those of one segment would not fit in the budget, and with larger ones it would never fill.
        let (queue_file_entries, index_entries) = if has_budget { (1..3, 5..8) } else { (1..30, 2..60) };
        if has_budget {
            options = options.disk_budget(BUDGET, WhenFull::DropOldest);
        }
        let sized = options.clone().segment_bytes(model.segment_bytes).queue_file_entries(rng.u32(queue_file_entries));
        let store = sized.index_slots(rng.u32(1..9)).index_entries(rng.u32(index_entries)).open(scratch.path());
        let (tails, millis) = (BTreeMap::new(), FIRST_MILLIS);
        Self {
            store: Some(store.unwrap()),
            tails,
            scratch,
            options,
            model,
            rng,
            clock,
            millis,
            has_budget,
            has_unit_crc,
        }
    }

    pub fn step(&mut self, history: &mut Vec<&'static str>) {
        let mut draw = self.rng.u32(..OPERATIONS.iter().map(|(_, weight, _)| weight).sum::<u32>());
        let is_drawn = |(_, weight, _): &(_, u32, _)| draw.checked_sub(*weight).map(|rest| draw = rest).is_none();
        let (name, _, operation) = OPERATIONS.into_iter().find(is_drawn).unwrap();
        history.push(name);
        operation(self);
    }

    pub fn check_everything(&self) {
        questions::ask_everything(self.store(), &self.model);
    }

    fn store(&self) -> &Store {
        self.store.as_ref().unwrap()
    }

    /// Comes after each write, which may have dropped segments before it looked at the store.
    fn follow_budget(&mut self) {
        if self.has_budget {
            self.model.expire(self.store().log_range().start.get());
            assert!(files::size(&self.scratch.path()) <= BUDGET);
        }
    }

    fn draft(&mut self) -> Draft {
        let rng = &mut self.rng;
        self.millis += match self.clock {
            Clock::Erratic if rng.u8(..12) == 0 => -rng.i64(0..9000),
            _ => pick(rng, &[0, 0, 1, 400, 1000, 2300]),
        };
        let topics = if rng.u8(..8) == 0 { &TOPICS[..] } else { &TOPICS[..2] };
        Draft {
            topic: pick(rng, topics),
            queue: pick(rng, &QUEUES),
            body: (0..rng.usize(..=MAX_BODY_BYTES)).map(|_| rng.u8(..)).collect(),
            keys: (0..rng.u8(..4)).map(|_| pick(rng, &KEYS)).collect(),
            uniq_key: rng.choice(KEYS).filter(|_| rng.u8(..5) == 0),
            is_idempotent: false,
            tag: rng.choice(TAGS).filter(|_| rng.u8(..4) > 0),
            sys_flag: if rng.u8(..15) == 0 { pick(rng, &[PREPARED, ROLLED_BACK]) } else { 0 },
            stored_at: (!matches!(self.clock, Clock::Real)).then_some(Timestamp::from_millis(self.millis)),
        }
    }

    fn append(&mut self) {
        let (draft, is_durable) = (self.draft(), self.rng.u8(..5) == 0);
        let append = if is_durable { Store::append_durable } else { Store::append };
        let receipt = append(self.store(), draft.message()).unwrap();
        self.follow_budget();
        self.model.add(vec![draft], &[receipt], 0);
    }

    fn append_batch(&mut self) {
        let drafts: Vec<_> = (0..self.rng.u8(..6)).map(|_| self.draft()).collect();
        let receipts = self.store().append_batch(&drafts.iter().map(Draft::message).collect::<Vec<_>>()).unwrap();
        self.follow_budget();
        self.model.add(drafts, &receipts, 0);
    }

    fn refuse(&mut self) {
        let (good, large) = (self.draft(), "x".repeat(self.model.segment_bytes as usize));
        let bad = match self.rng.u8(..4) {
            0 => Message::new(good.topic, &large[..=MAX_BODY_BYTES]),
            1 => good.message().property("longer-than-a-segment", &large),
            2 => good.message().key("two words"),
            _ => Message::new("../up", b""),
        };
        let refusal = match self.rng.u8(..3) {
            0 => self.store().append(bad).unwrap_err(),
            1 => self.store().append_batch(&[good.message(), bad]).unwrap_err(),
            _ => self.store().append_batch(&vec![good.message(); 50]).unwrap_err(),
        };
        assert_eq!(refusal.kind(), ErrorKind::InvalidInput, "{refusal}");
    }

    fn ask(&mut self) {
        questions::ask_at_random(self.store.as_ref().unwrap(), &self.model, &mut self.rng);
    }

    fn tail(&mut self) {
        let (topic, store) = (pick(&mut self.rng, &TOPICS), self.store.as_ref().unwrap());
        let (reader, reached) = self.tails.entry(topic).or_insert_with(|| (store.read_topic(topic), 0));
        let was_overtaken = *reached < self.model.log_start;
        let messages = reader.filter(|item| !(was_overtaken && is_expired(item)));
        assert_same(messages, self.model.queued(topic, None).filter(|record| record.offset.get() >= *reached));
        *reached = self.model.log_end;
    }

    fn consume(&mut self) {
        let (topic, name, count) = (pick(&mut self.rng, &TOPICS), pick(&mut self.rng, &GROUPS), self.rng.usize(1..30));
        let (group, model) = (self.store().group(name).unwrap(), &self.model);
        let mut reader = group.read_topic(topic);
        let items: Vec<_> = reader.by_ref().filter(|item| !is_expired(item)).take(count).collect();
        assert_same(items.into_iter(), model.unread(topic, name).take(count));
        group.commit(&reader).unwrap();

        let next_in = |queue| model.unread(topic, name).skip(count).find(|record| record.draft.queue == queue);
        let position = |queue| next_in(queue).map_or(model.end(topic, queue), |record| record.queue_offset);
        let positions: Vec<_> = model.queues_of(topic).map(|queue| ((topic, name, queue), position(queue))).collect();
        self.model.positions.extend(positions);
        self.model.subscriptions.insert((topic, name));
    }

    fn subscribe(&mut self) {
        let (topic, name) = (pick(&mut self.rng, &TOPICS), pick(&mut self.rng, &GROUPS));
        self.store().group(name).unwrap().subscribe(topic).unwrap();
        self.model.subscriptions.insert((topic, name));
    }

    fn reset(&mut self) {
        let (rng, model) = (&mut self.rng, &mut self.model);
        let (topic, name, queue) = (pick(rng, &TOPICS), pick(rng, &GROUPS), pick(rng, &QUEUES));
        let (time, offset) = (some_time(rng, model), rng.u64(..=model.end(topic, queue)));
        let to = pick(rng, &[ResetTo::Start, ResetTo::End, ResetTo::Time(time), ResetTo::Offset(offset.into())]);
        let only = Some(queue).filter(|_| matches!(to, ResetTo::Offset(_)) || rng.bool());
        let queues: Vec<_> = model.queues_of(topic).filter(|&queue| only.is_none_or(|only| only == queue)).collect();

        let outcome = self.store.as_ref().unwrap().group(name).unwrap().reset(topic, only, to);
        assert_eq!(outcome.err().map(|error| error.kind()), queues.is_empty().then_some(ErrorKind::NotFound));
        for queue in queues {
            let position = match to {
                ResetTo::Start => model.start(topic, queue),
                ResetTo::End => model.end(topic, queue),
                ResetTo::Time(time) => model.offset_at(topic, queue, time),
                _ => offset,
            };
            model.set_position(topic, name, queue, position);
        }
    }

    fn remove_group(&mut self) {
        let name = pick(&mut self.rng, &GROUPS);
        self.store().group(name).unwrap().remove().unwrap();
        self.model.positions.retain(|&(_, group, _), _| group != name);
        self.model.subscriptions.retain(|&(_, group)| group != name);
    }

    fn prune(&mut self) {
        let (rng, model) = (&mut self.rng, &self.model);
        let (drop_unread, time) = (rng.bool(), some_time(rng, model).to_system_time());
        let bytes = Some(rng.u64(..8 * model.segment_bytes)).filter(|_| rng.bool());
        // With the real clock the outcome would depend on the machine's speed, and a seed would not repeat a failure.
        let age = time.elapsed().ok().filter(|_| rng.bool() && !matches!(self.clock, Clock::Real));
        let retention = bytes.into_iter().fold(Retention::new().drop_unread(drop_unread), Retention::keep_bytes);
        let retention = age.into_iter().fold(retention, Retention::keep_for);

        let cutoff = || age.map(|age: Duration| Timestamp::from(SystemTime::now() - age));
        let (earliest, pruned, latest) = (cutoff(), self.store().prune(&retention).unwrap(), cutoff());
        let [least, most] = [earliest, latest].map(|cutoff| self.model.start_after(bytes, cutoff, drop_unread));
        assert!((least..=most).contains(&pruned.log_start.get()), "{least}..={most}: {retention:?} gave {pruned:?}");
        assert!(pruned.files.iter().all(|file| !file.exists()), "{pruned:?}");
        self.model.expire(pruned.log_start.get());
    }

    fn delete_topic(&mut self) {
        let topic = pick(&mut self.rng, &TOPICS);
        assert_eq!(self.store().delete_topic(topic).unwrap(), self.model.delete(topic));
    }

    fn check_read_only(&mut self) {
        let store = Store::open_read_only(self.scratch.path()).unwrap();
        questions::ask_everything(&store, &self.model);
        questions::ask_at_random(&store, &self.model, &mut self.rng);
    }

    fn reopen(&mut self) {
        self.check_everything();
        self.store.take().unwrap().close().unwrap();
        self.open(false);
    }

    fn crash(&mut self) {
        self.scratch.crash(self.store.take().unwrap());
        self.open(true);
    }

    fn open(&mut self, crashed: bool) {
        let before = files::fingerprint(&self.scratch.path());
        self.check_read_only();
        assert!(before == files::fingerprint(&self.scratch.path()), "opening read-only changed a file");

        self.tails.clear();
        let recovery = self.store.insert(self.options.open(self.scratch.path()).unwrap()).recovery();
        assert_eq!((recovery.crashed, recovery.cut_bytes), (crashed, 0));
        assert!(recovery.warnings.is_empty() && recovery.damaged.is_empty(), "{recovery:?}");
        assert!(crashed || recovery.replayed_units == 0, "{recovery:?}");
        self.follow_budget();
        self.check_everything();
    }
}

fn is_expired<T>(item: &mqsilo::Result<T>) -> bool {
    item.as_ref().is_err_and(|error| error.kind() == ErrorKind::Expired)
}
