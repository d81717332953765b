use consumequeue::{Entry, Error, PhysicalOffset};

use crate::{Fixture, entry, position};

#[test]
fn a_search_agrees_with_a_walk_whatever_the_gaps() {
    let blank = Entry::new(PhysicalOffset::ZERO, 0, 0);
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let queue = Fixture::new().open();
        let gaps = random.u8(..);
        let pick = |number| match random.u8(..) < gaps {
            true => [blank, Entry::PADDING, Entry::void(position(number))][random.usize(..3)],
            // Neighbours can be equal, like the times of messages.
            false => entry(number / 3),
        };
        let entries: Vec<_> = (0..seed % 40).map(pick).collect();
        entries.iter().for_each(|&entry| _ = queue.push(entry));

        let from = random.u64(..=seed % 40);
        let to = random.u64(from..50);
        let wanted = position(random.u64(..15));
        let judge = |entry: Entry| (entry.tag_code() % 5 != -1).then_some(entry.physical_offset() >= wanted);
        let is_reached =
            |&at: &u64| entries.get(at as usize).is_some_and(|&it| it.is_message() && judge(it) == Some(true));
        let found = queue.search(from.into()..to.into(), |entry| Ok::<_, Error>(judge(entry))).unwrap();
        assert_eq!(found.get(), (from..to).find(is_reached).unwrap_or(to), "seed {seed}");
    }
}

#[test]
fn a_search_finds_every_entry_across_blocks_files_and_the_buffer() {
    let dir = tempfile::tempdir().unwrap();
    let queue = consumequeue::Options::new(dir.path().join("staging"))
        .file_entries(700)
        .create(dir.path().join("queue"))
        .unwrap();
    (0..1500).for_each(|number| _ = queue.push(entry(number)));
    queue.write_out().unwrap();
    (1500..1900).for_each(|number| _ = queue.push(entry(number)));
    for number in 0..=1900 {
        assert_eq!(queue.min_offset(position(number)).unwrap().get(), number);
        assert_eq!(queue.expired_files(position(number)).unwrap().len() as u64, number / 700);
    }
}

#[test]
fn one_damaged_entry_neither_expires_its_file_nor_keeps_it() {
    for (damaged, offset) in (0..20).flat_map(|damaged| [(damaged, 0), (damaged, 1 << 60)]) {
        let dir = tempfile::tempdir().unwrap();
        let options = consumequeue::Options::new(dir.path().join("staging")).file_entries(10);
        let queue = options.create(dir.path().join("queue")).unwrap();
        let wrong = Entry::new(PhysicalOffset::new(offset), entry(0).size(), 0);
        (0..35).for_each(|number| _ = queue.push(if number == damaged { wrong } else { entry(number) }));
        queue.write_out().unwrap();
        for first_kept in [1, 8, 10, 15, 25] {
            assert_eq!(queue.expired_files(position(first_kept)).unwrap().len() as u64, first_kept / 10, "{damaged}");
        }
    }
}

#[test]
fn a_search_looks_at_few_entries() {
    let queue = Fixture::new().open();
    let mut looks = 0;
    (0..1023).for_each(|number| _ = queue.push(entry(number)));
    let found = queue.search(0.into()..1023.into(), |entry| {
        looks += 1;
        Ok::<_, Error>(Some(entry.physical_offset() >= position(700)))
    });
    assert_eq!((found.unwrap().get(), looks), (700, 10));
}
