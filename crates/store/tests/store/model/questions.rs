//! Puts the same questions to a store and to the model.

use fastrand::Rng;
use mqsilo::{ErrorKind, PhysicalOffset, QueueOffset, Result, Store, StoredMessage, Timestamp};

use super::expected::{Model, Record};
use crate::scratch::offsets;

/// `Aa` and `BB` have the same hash, so these topics, keys and tags collide.
pub const TOPICS: [&str; 3] = ["AaTopic", "BBTopic", "rare"];
pub const KEYS: [&str; 6] = ["Aa", "BB", "order-1", "order-2", "订单", "😀"];
pub const TAGS: [&str; 3] = ["Aa", "BB", "paid"];
pub const GROUPS: [&str; 2] = ["billing", "audit"];
pub const QUEUES: [u32; 3] = [0, 1, 13];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Mostly the time of a message, or one just beside it.
pub fn some_time(rng: &mut Rng, model: &Model) -> Timestamp {
    let near = rng.choice(&model.records).map_or(model.latest, |record| record.time);
    Timestamp::from_millis(near.as_millis() + pick(rng, &[-1500, -1, 0, 0, 0, 1, 700]))
}

#[track_caller]
pub fn assert_same<'a>(
    messages: impl Iterator<Item = Result<StoredMessage>>,
    records: impl Iterator<Item = &'a Record>,
) {
    let (messages, records): (Vec<_>, Vec<_>) = (messages.collect(), records.collect());
    assert_eq!(offsets(messages.iter().cloned()), records.iter().map(|record| record.offset).collect::<Vec<_>>());
    for (message, record) in messages.into_iter().flatten().zip(records) {
        let draft = &record.draft;
        assert_eq!((message.topic(), message.queue_id(), message.body()), (draft.topic, draft.queue, &*draft.body));
        assert_eq!((message.queue_offset().get(), message.store_timestamp()), (record.queue_offset, record.time));
    }
}

/// Asks one question of each kind.
pub fn ask_at_random(store: &Store, model: &Model, rng: &mut Rng) {
    let (topic, queue, key) = (pick(rng, &TOPICS), pick(rng, &QUEUES), pick(rng, &KEYS));
    let mut bound = |open| if rng.bool() { open } else { some_time(rng, model) };
    let (since, until) = (bound(Timestamp::MIN), bound(Timestamp::MAX));
    let is_in_time = |record: &&Record| (since..=until).contains(&record.time);

    let having_key = model.live().rev().filter(|record| record.draft.topic == topic && record.draft.has_key(key));
    let (having_key, find) =
        (Vec::from_iter(having_key.filter(is_in_time)), || store.find(topic, key).since(since).at(until));
    assert_same(find(), having_key.iter().copied());
    assert_same(find().oldest_first(), having_key.iter().copied().rev());
    let after = rng.choice(&model.records).map_or(PhysicalOffset::ZERO, |record| record.offset);
    assert_same(find().after(after), having_key.iter().copied().filter(|record| record.offset < after));
    assert_same(find().after(after).oldest_first(), having_key.iter().copied().rev().filter(|it| it.offset > after));

    let tags: Vec<_> = TAGS.into_iter().filter(|_| rng.u8(..3) == 0).collect();
    let has_tag = |record: &&Record| tags.is_empty() || record.draft.tag.is_some_and(|tag| tags.contains(&tag));
    for (reader, only) in [(store.read_topic(topic), None), (store.read_queue(topic, queue), Some(queue))] {
        let reader = reader.tags(tags.join(" || ").parse().unwrap()).since(since).until(until);
        assert_same(reader, model.queued(topic, only).filter(is_in_time).filter(has_tag));
    }

    let (from, start) = (rng.u64(..model.end(topic, queue) + 2), model.start(topic, queue));
    let mut reader = store.read(topic, queue, from);
    if from < start {
        let expired = reader.next().unwrap().unwrap_err();
        assert_eq!((expired.kind(), expired.queue_start()), (ErrorKind::Expired, Some(start.into())), "{expired}");
    }
    assert_same(reader, model.queued(topic, Some(queue)).filter(|record| record.queue_offset >= from));

    assert_eq!(store.offset_at(topic, queue, since).unwrap().get(), model.offset_at(topic, queue, since));

    let unit = rng.choice(&model.records).filter(|_| rng.bool()).map(|record| record.offset);
    let offset = unit.unwrap_or_else(|| PhysicalOffset::new(rng.u64(..model.log_end + 100)));
    assert_same(store.get(offset).transpose().into_iter(), model.live().filter(|record| record.offset == offset));
}

/// Compares all that the store holds.
pub fn ask_everything(store: &Store, model: &Model) {
    assert_eq!(store.log_range(), model.log_start.into()..model.log_end.into());
    assert_same(store.scan(None), model.live());

    let queues = store.queues().unwrap();
    let ranges =
        queues.iter().map(|queue| (&*queue.topic, queue.queue_id, queue.min_offset.get(), queue.max_offset.get()));
    let expected = model.ends.iter().map(|(&(topic, queue), &end)| (topic, queue, model.start(topic, queue), end));
    assert_eq!(ranges.collect::<Vec<_>>(), expected.collect::<Vec<_>>());

    let rows = store.stats().unwrap().groups;
    for topic in TOPICS {
        assert_eq!(store.topics().iter().any(|own| own == topic), model.queues_of(topic).next().is_some());
        assert_same(store.read_topic(topic), model.queued(topic, None));
        for key in KEYS {
            let having_key =
                model.live().rev().filter(|record| record.draft.topic == topic && record.draft.has_key(key));
            assert_same(store.find(topic, key), having_key);
        }
        for name in GROUPS {
            let group = store.group(name).unwrap();
            assert_eq!(group.lag(topic).unwrap(), model.unread(topic, name).count() as u64);
            let lag: u64 = rows.iter().filter(|row| row.topic == topic && row.group == name).map(|row| row.lag).sum();
            let is_subscribed = model.subscriptions.contains(&(topic, name));
            assert_eq!(lag, if is_subscribed { group.lag(topic).unwrap() } else { 0 }, "{name} in {topic}");
            for queue in QUEUES {
                let expected = model.positions.get(&(topic, name, queue)).copied().map(QueueOffset::new);
                assert_eq!(group.position(topic, queue), expected, "{name} in queue {queue} of {topic}");
            }
        }
    }
}
