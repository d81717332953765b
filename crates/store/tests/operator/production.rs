//! Stores that a whole 5.5.0 broker wrote, with timers, delays, transactions, POP and its files in `config`.

use std::sync::atomic::Ordering::SeqCst;

use mqsilo::{
    ErrorKind, EventKind, FaultKind, Message, Options, PendingKind, Repair, Retention, StepKind, Store, StoredMessage,
    Verification,
};

use crate::patient::{Patient, files_in, fixtures};

const DAY_MILLIS: i64 = 86_400_000;
const TIMER_LOG: &str = "timerlog/00000000000000000000";

fn broker() -> Patient {
    Patient::from_fixture("../broker/5.5.0-broker")
}

fn with_own_levels() -> Patient {
    Patient::from_fixture("../broker/5.5.0-delay-levels")
}

fn configured(name: &str) -> Options {
    Options::new().broker_conf(fixtures().join("../broker").join(name).join("broker.conf")).unwrap()
}

fn reader(patient: &Patient) -> Store {
    Store::open_read_only(&patient.root).unwrap()
}

fn pending_keys(patient: &Patient) -> Vec<String> {
    reader(patient).pending().unwrap().into_iter().map(|message| message.keys.concat()).collect()
}

fn unit(patient: &Patient, key: &str) -> StoredMessage {
    reader(patient).scan(None).flatten().find(|unit| unit.keys().eq([key])).unwrap()
}

fn damage(patient: &Patient, key: &str) {
    damage_at(patient, unit(patient, key).physical_offset().get());
}

fn damage_at(patient: &Patient, offset: u64) {
    const SEGMENT_BYTES: u64 = 256 << 10;
    // The body CRC, since some bodies are empty.
    patient.overwrite(format!("commitlog/{:020}", offset - offset % SEGMENT_BYTES), offset % SEGMENT_BYTES + 9, b"!?");
}

fn kinds(patient: &Patient) -> Vec<FaultKind> {
    patient.verify().faults.iter().map(|fault| fault.kind).collect()
}

fn prune_all(patient: &Patient) -> mqsilo::Result<mqsilo::Pruned> {
    patient.open().prune(&Retention::new().keep_bytes(0))
}

const PENDING: [&str; 9] = [
    "s1-timer-late-0",
    "s1-timer-late-1",
    "s1-timer-late-2",
    "s1-timer-2d",
    "s1-delay-18",
    "pend-0",
    "pend-1",
    "pend-2",
    "s1-tx-unknown",
];

#[test]
fn what_a_broker_left_is_sound_and_needs_no_repair_even_after_a_kill() {
    for patient in [broker(), with_own_levels()] {
        assert_eq!((patient.verify().faults, patient.verify().warnings), (vec![], vec![]));
        patient.put("abort", b"");
        assert_eq!((patient.verify().faults, patient.plan().steps()), (vec![], &[][..]));
    }
}

#[test]
fn pending_lists_what_the_broker_owes_with_real_topics_and_due_times() {
    assert_eq!(pending_keys(&broker()), PENDING);
    let patient = with_own_levels();
    for message in reader(&patient).pending().unwrap() {
        let stored = reader(&patient).get(message.physical_offset).unwrap().unwrap().store_timestamp();
        let days = (message.due_timestamp.unwrap().as_millis() - stored.as_millis() + 2000) / DAY_MILLIS;
        assert_eq!((&*message.topic, days), ("Timers", if message.kind == PendingKind::Timer { 2 } else { 1 }));
    }
}

#[test]
fn a_popped_message_is_pending_until_its_checkpoint_is_dealt_with() {
    let patient = broker();
    let positions = std::fs::read_to_string(patient.path("config/consumerOffset.json")).unwrap();
    // As before the broker had revived the last checkpoints of two of its queues.
    patient.put(
        "config/consumerOffset.json",
        positions.replacen("0:6,", "0:3,", 1).replacen("2:9,", "2:0,", 1).as_bytes(),
    );
    let mut popped = reader(&patient).pending().unwrap();
    popped.retain(|message| message.kind == PendingKind::Pop);
    let rows =
        Vec::from_iter(popped.iter().map(|message| (&*message.topic, &*message.keys[0], message.group.as_deref())));
    assert_eq!(
        rows,
        [("PopT", "s1-pop-poison", Some("cg-pop")), ("%RETRY%cg-pop_PopT", "s1-pop-poison", Some("cg-pop"))]
    );

    // A damaged checkpoint could cover any message, so the list must not pass for complete.
    let store = reader(&patient);
    let revive = store.scan(None).flatten().filter(|unit| unit.topic().contains("REVIVE_LOG") && unit.queue_id() == 0);
    let offset = revive.last().unwrap().physical_offset();
    damage_at(&patient, offset.get());
    assert_eq!(reader(&patient).pending().unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_trace_follows_a_message_through_the_brokers_topics() {
    use EventKind::{Checked, Committed, DeadLetter, Prepared, Retry, RolledBack, Scheduled, Stored};
    let patient = broker();
    let store = reader(&patient);
    let events = |key: &str| Vec::from_iter(store.trace(key).unwrap().into_iter().map(|event| event.event));
    let poison = [Stored, Scheduled, Retry, Scheduled, Retry, DeadLetter];
    assert_eq!(events("s1-poison"), poison);
    assert_eq!(events(&unit(&patient, "s1-poison").offset_msg_id().to_string()), poison);
    assert_eq!(events(&unit(&patient, "s1-poison").uniq_key().unwrap()), poison);
    assert_eq!(events("s1-timer-soon-0"), [Scheduled, Stored]);
    assert_eq!(events("s1-tx-commit"), [Prepared, Committed, Stored]);
    assert_eq!(events("s1-tx-rollback"), [Prepared, RolledBack]);
    assert_eq!(events("s1-tx-unknown"), [&[Prepared][..], &[Checked; 13]].concat());
    assert_eq!(events("no-such-key"), []);
    let popped = store.trace("s1-pop-poison").unwrap();
    assert_eq!(
        (&popped[1].passed_by[..], &popped[2].awaited_by[..]),
        (&["cg-pop".to_owned()][..], &["cg-pop".to_owned()][..])
    );
}

#[test]
fn pruning_keeps_and_names_what_the_broker_owes() {
    let patient = with_own_levels();
    let before = pending_keys(&patient);
    assert_eq!(prune_all(&patient).unwrap().held_for.unwrap().keys, before[..1]);
    assert_eq!((pending_keys(&patient), kinds(&patient)), (before, vec![]));
    assert_ne!(patient.open().prune(&Retention::new().keep_bytes(0).drop_unread(true)).unwrap().bytes, 0);
}

#[test]
fn only_the_groups_of_a_brokers_users_hold_pruning_back() {
    for (key, holder) in [("Bulk@CID_RMQ_SYS_TRANS", None), ("Bulk@screens@broadcast", Some("screens@broadcast"))] {
        let patient = with_own_levels();
        let store = patient.open();
        ["SCHEDULE_TOPIC_XXXX", "rmq_sys_wheel_timer"]
            .iter()
            .for_each(|topic| assert!(store.delete_topic(topic).unwrap()));
        drop(store);
        patient.put("config/consumerOffset.json", format!(r#"{{"offsetTable":{{"{key}":{{0:1}}}}}}"#).as_bytes());
        assert_eq!(prune_all(&patient).unwrap().held_by.as_deref(), holder);
        patient.open().group("screens").unwrap().remove().unwrap();
        assert_eq!(prune_all(&patient).unwrap().held_by, None);
    }
}

#[test]
fn an_empty_file_of_positions_and_one_in_rocksdb_do_not_mean_that_there_are_no_groups() {
    for (file, kind) in
        [("consumerOffset.json", ErrorKind::Damaged), ("consumerOffsets/CURRENT", ErrorKind::Unsupported)]
    {
        let patient = with_own_levels();
        patient.remove("config/consumerOffset.json.bak");
        patient.put(format!("config/{file}"), b"");
        assert_eq!(prune_all(&patient).unwrap_err().kind(), kind);
    }
}

#[test]
fn missing_positions_are_lost_only_if_a_whole_broker_has_run() {
    let patient = Patient::from_fixture("4.9.8-basic");
    ["config/consumerOffset.json", "config/consumerOffset.json.bak"].into_iter().for_each(|file| patient.remove(file));
    patient.put("config/delayOffset.json.bak", &std::fs::read(patient.path("config/delayOffset.json")).unwrap());
    let group = || reader(&patient).group("billing").map(drop).map_err(|error| error.kind());
    assert_eq!((group(), patient.verify().fault_count), (Ok(()), 0));
    patient.put("config/consumerFilter.json", b"{}");
    assert_eq!(group(), Err(ErrorKind::Damaged));
}

#[test]
fn a_repair_keeps_sound_queues_and_tag_entries_and_names_what_is_lost() {
    let keys = |patient: &Patient| {
        reader(patient).stats().unwrap().index_files.iter().map(|file| file.index_count - 1).sum::<u32>()
    };
    for patient in [broker(), with_own_levels()] {
        let before = (
            files_in(&patient.path("consumequeue/SCHEDULE_TOPIC_XXXX")),
            files_in(&patient.path("timerlog")),
            keys(&patient) - 3,
        );
        damage(&patient, "fill-9");
        assert!(patient.plan().steps()[0].message.contains(r#""KEYS" = "fill-9""#));
        patient.repair();
        assert_eq!(
            (
                files_in(&patient.path("consumequeue/SCHEDULE_TOPIC_XXXX")),
                files_in(&patient.path("timerlog")),
                keys(&patient)
            ),
            before
        );
    }
}

#[test]
fn the_plan_names_the_messages_of_a_lost_segment_by_their_queue() {
    let patient = with_own_levels();
    patient.remove("commitlog/00000000000000262144");
    assert!(patient.plan().steps().iter().any(|step| step.message.contains("of queue 0 of Bulk")));
}

#[test]
fn recovery_from_a_kill_keeps_due_times_and_tag_entries() {
    for is_full in [false, true] {
        let patient = with_own_levels();
        let contents = |store: Store| (store.pending().unwrap(), store.verify(|_| {}).unwrap().checked_index_entries);
        let before = contents(reader(&patient));
        patient.put("abort", b"");
        patient.disk.is_full.store(is_full, SeqCst);
        let store = patient.open();
        patient.disk.is_full.store(false, SeqCst);
        store.checkpoint().unwrap();
        drop(store);
        assert_eq!(contents(reader(&patient)), before, "on a full disk: {is_full}");
    }
}

#[test]
fn a_due_time_that_is_lost_comes_from_the_brokers_levels_which_the_plan_names() {
    const QUEUE: &str = "consumequeue/SCHEDULE_TOPIC_XXXX/5/00000000000000000000";
    for (is_configured, source) in [(true, "level 6 is 1d (from the broker's"), (false, "level 6 is 1d (as its other")]
    {
        let patient = with_own_levels();
        let before = std::fs::read(patient.path(QUEUE)).unwrap();
        if is_configured {
            patient.remove(QUEUE)
        } else {
            patient.overwrite(QUEUE, 20, &[0; 20])
        }
        let options = if is_configured { configured("5.5.0-delay-levels") } else { Options::new() };
        let repair = Repair::plan_with(&patient.root, &options, |_| {}).unwrap();
        assert!(repair.steps()[0].message.contains(source), "{:?}", repair.steps());
        repair.apply(|_| {}).unwrap();
        assert_eq!(std::fs::read(patient.path(QUEUE)).unwrap(), before);
    }
}

#[test]
fn a_lost_timer_or_delay_costs_no_other_and_none_comes_twice() {
    for key in ["s1-timer-late-1", "pend-2", "s1-timer-soon-1", "s1-delay-1"] {
        let patient = broker();
        damage(&patient, key);
        assert_eq!(patient.repair().contains(&StepKind::RebuildTimers), PENDING.contains(&key));
        assert_eq!(pending_keys(&patient), Vec::from_iter(PENDING.into_iter().filter(|&other| other != key)));
        for entries in files_in(&patient.path("consumequeue/rmq_sys_wheel_timer")).values() {
            assert!(entries.chunks(20).zip(entries.chunks(20).skip(1)).all(|(a, b)| a != b || a == [0; 20]));
        }
    }
}

#[test]
fn a_timer_whose_queue_id_is_flipped_does_not_stay_on_the_wheel() {
    let patient = broker();
    patient.overwrite(
        "commitlog/00000000000000000000",
        unit(&patient, "s1-timer-2d").physical_offset().get() + 15,
        &[4],
    );
    assert!(patient.repair().contains(&StepKind::RebuildTimers));
}

/// Where each slot of the wheel is that leads to a record, with its tick.
fn used_slots(patient: &Patient) -> Vec<(u64, i64)> {
    let wheel = std::fs::read(patient.path("timerwheel")).unwrap();
    let ticks = wheel.chunks(32).map(|slot| i64::from_be_bytes(*slot.first_chunk().unwrap()));
    (0..).step_by(32).zip(ticks).filter(|&(_, tick)| tick > 0).collect()
}

fn add_timer(patient: &Patient, key: &str, due: i64, more: (&str, &str)) {
    let stored_at = unit(patient, "pend-0").store_timestamp();
    let due = due.to_string();
    let timer = Message::new("rmq_sys_wheel_timer", b"").key(key).property("REAL_TOPIC", "Orders");
    let timer = timer.property("TIMER_OUT_MS", &due).property(more.0, more.1).stored_at(stored_at);
    patient.open().append(timer).unwrap();
}

#[test]
fn pruning_keeps_the_timers_of_a_slot_that_the_wheel_has_lost() {
    let patient = broker();
    let first = reader(&patient).pending().unwrap().remove(0);
    let tick = first.due_timestamp.unwrap().as_millis() / 1000;
    let (position, _) = used_slots(&patient).into_iter().find(|slot| slot.1 == tick).unwrap();
    patient.overwrite("timerwheel", position, &[0; 32]);
    patient.put("config/consumerOffset.json", br#"{"offsetTable":{}}"#);
    let store = patient.open();
    for topic in ["rmq_sys_REVIVE_LOG_DefaultCluster", "RMQ_SYS_TRANS_HALF_TOPIC"] {
        store.delete_topic(topic).unwrap();
    }
    assert_eq!(store.prune(&Retention::new().keep_bytes(0)).unwrap().held_for, Some(first));
}

#[test]
fn pruning_does_not_guess_which_transactions_in_rocksdb_are_open() {
    let patient = with_own_levels();
    patient.open().append(Message::new("RMQ_SYS_ROCKSDB_TRANS_HALF_TOPIC", b"")).unwrap();
    assert_eq!(prune_all(&patient).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_cancellation_hits_only_the_timer_with_its_id_topic_and_due_time() {
    for (cancelled, left) in [("id", &["later"][..]), ("Orders+id", &["later"]), ("Other+id", &["sooner", "later"])] {
        let patient = broker();
        let due = unit(&patient, "pend-0").store_timestamp().as_millis() + DAY_MILLIS;
        add_timer(&patient, "sooner", due, ("UNIQ_KEY", "id"));
        add_timer(&patient, "cancel", due, ("TIMER_DEL_UNIQKEY", cancelled));
        add_timer(&patient, "later", due + 1000, ("UNIQ_KEY", "id"));
        assert_eq!(pending_keys(&patient)[PENDING.len()..], *left);
    }
}

#[test]
fn a_new_wheel_has_the_ticks_of_the_old_one_or_of_the_due_times() {
    let patient = broker();
    patient.overwrite(TIMER_LOG, 0, &[0; 4096]);
    for (position, tick) in used_slots(&patient) {
        patient.overwrite("timerwheel", position, &(tick * 10).to_be_bytes());
    }
    assert!(patient.plan().steps()[0].message.contains("ticks of 100 ms and"));

    let patient = broker();
    let second = unit(&patient, "pend-0").store_timestamp().as_millis() / 1000 * 1000;
    add_timer(&patient, "fine", second + DAY_MILLIS + 400, ("UNIQ_KEY", "id"));
    patient.cut("timerwheel", 0);
    assert!(patient.plan().steps()[0].message.contains("ticks of 200 ms (as the due times suggest"));
}

#[test]
fn the_delivery_of_a_message_that_was_sent_twice_does_not_pass_its_longer_delay() {
    for millis_between in [0, 7] {
        let patient = broker();
        let born = unit(&patient, "pend-0").store_timestamp().as_millis();
        let copy = |topic, queue, key, millis| {
            let message = Message::new(topic, b"").queue(queue).key(key).property("REAL_TOPIC", "Orders");
            let born = mqsilo::Timestamp::from_millis(born + millis);
            patient.open().append(message.property("UNIQ_KEY", "id").born_at(born).stored_at(born)).unwrap()
        };
        copy("SCHEDULE_TOPIC_XXXX", 17, "long", 0);
        copy("SCHEDULE_TOPIC_XXXX", 0, "short", millis_between);
        copy("Orders", 0, "short", millis_between);
        patient.put("config/delayOffset.json.bak", &[0; 9]);
        patient.put("config/delayOffset.json", &[0; 9]);
        patient.repair();
        assert_eq!(pending_keys(&patient), [&PENDING[..], &["long"]].concat());
    }
}

#[test]
fn a_timer_log_that_is_a_link_stays_one() {
    let patient = broker();
    std::fs::rename(patient.path("timerlog"), patient.path("../timerlog")).unwrap();
    std::os::unix::fs::symlink("../timerlog", patient.path("timerlog")).unwrap();
    patient.overwrite(TIMER_LOG, 0, &[0; 4096]);
    assert!(patient.repair().contains(&StepKind::RebuildTimers) && patient.path("timerlog").is_symlink());
}

#[test]
fn damaged_timer_files_are_a_fault_and_are_made_again() {
    let wrecks: [fn(&Patient); 8] = [
        |patient| patient.cut(TIMER_LOG, 1000),
        |patient| patient.cut(TIMER_LOG, 0),
        |patient| patient.overwrite(TIMER_LOG, 0, &[0; 4096]),
        |patient| patient.remove("timerlog"),
        |patient| patient.cut("timerwheel", 4096),
        |patient| [0, 38_707_200].into_iter().for_each(|len| patient.cut("timerwheel", len)),
        |patient| patient.overwrite("config/timercheck", 0, &[0; 4096]),
        |patient| patient.cut("config/timercheck", 10),
    ];
    for (number, wreck) in wrecks.into_iter().enumerate() {
        for options in [configured("5.5.0-broker"), Options::new()] {
            let patient = broker();
            wreck(&patient);
            assert_eq!(kinds(&patient), [FaultKind::TimerFile], "{number}");
            let repair = Repair::plan_with(&patient.root, &options, |_| {}).unwrap();
            repair.apply(|_| {}).unwrap();
            assert_eq!(Verification::of_with(&patient.root, &options, |_| {}).unwrap().faults, [], "{number}");
            assert_eq!(
                pending_keys(&patient).into_iter().filter(|key| !key.contains("pop")).collect::<Vec<_>>(),
                PENDING,
                "{number}"
            );
        }
    }
}

#[test]
fn without_timercheck_the_timers_that_fell_due_while_the_broker_was_down_are_still_delivered() {
    let patient = broker();
    let next_day = unit(&patient, "pend-0").store_timestamp().as_millis() + DAY_MILLIS;
    patient.open().append(Message::new("Orders", b"").stored_at(mqsilo::Timestamp::from_millis(next_day))).unwrap();
    patient.cut("config/timercheck", 0);
    assert_eq!(patient.repair(), [StepKind::RebuildTimers]);
    assert_eq!(Vec::from_iter(pending_keys(&patient).into_iter().filter(|key| !key.contains("pop"))), PENDING);
}

#[test]
fn each_damaged_file_in_config_is_a_fault_that_a_repair_mends_alone() {
    let names =
        files_in(&broker().path("config")).into_keys().filter_map(|name| name.into_os_string().into_string().ok());
    for name in names.filter(|name| !name.ends_with(".bak") && name != "timercheck") {
        for has_backup in [true, false] {
            let patient = broker();
            let path = format!("config/{name}");
            let whole = std::fs::read(patient.path(&path)).unwrap();
            patient.put(format!("{path}.bak"), if has_backup { &whole } else { &[0; 200] });
            patient.cut(&path, whole.len() as u64 / 2);
            assert_eq!(kinds(&patient), [FaultKind::ConfigFile], "{name}");
            assert_eq!(patient.plan().steps()[0].message.contains("cannot be recovered"), !has_backup);
            assert_eq!(patient.repair(), [StepKind::MendConfig]);
            assert_eq!(std::fs::read(patient.path(&path)).ok() == Some(whole), has_backup);
            if name == "delayOffset.json" {
                assert_eq!(pending_keys(&patient), PENDING);
            }
            assert_eq!(patient.open().append(Message::new("Compact", b"")).unwrap_err().kind(), ErrorKind::Unsupported);
        }
    }
}

#[test]
fn a_position_past_the_end_is_a_fault_and_is_moved_back() {
    let patient = broker();
    patient
        .put("config/consumerOffset.json", br#"{"offsetTable":{"Orders@billing":{0:6012,1:3},"Gone@billing":{0:7}}}"#);
    patient.put("config/delayOffset.json", br#"{"offsetTable":{1:3,2:9}}"#);
    assert_eq!(kinds(&patient), [FaultKind::PositionPastEnd; 3]);
    assert_eq!(patient.repair(), [StepKind::FitPositions; 2]);
    let text = |name: &str| std::fs::read_to_string(patient.path("config").join(name)).unwrap();
    assert!(text("consumerOffset.json").contains("{0:16,1:3}") && text("delayOffset.json").contains("{1:3,2:1}"));
    assert!(text("consumerOffset.json").contains(r#""Gone@billing":{0:0}"#));
}

#[test]
fn a_broker_with_its_index_turned_off_is_sound_and_a_repair_gives_it_none() {
    let patient = with_own_levels();
    patient.remove("index");
    patient.overwrite("checkpoint", 16, &[0; 8]);
    assert_eq!(kinds(&patient), []);
    damage(&patient, "fill-9");
    assert!(!patient.repair().contains(&StepKind::RebuildIndex));
    assert_eq!(reader(&patient).find("Bulk", "fill-10").count(), 1);

    let patient = broker();
    patient.remove(patient.index_files().pop().unwrap());
    patient.put("off.conf", b"messageIndexEnable=false");
    let options = Options::new().broker_conf(patient.path("off.conf")).unwrap();
    assert_eq!(Verification::of_with(&patient.root, &options, |_| {}).unwrap().faults, []);
    assert_eq!(kinds(&patient), [FaultKind::MissingIndexEntry]);
}

#[test]
fn appends_that_could_only_go_wrong_are_refused() {
    let patient = broker();
    let refusal = |topic| {
        patient
            .open()
            .append_batch(&[Message::new("Orders", b""), Message::new(topic, b"")])
            .err()
            .map(|error| error.to_string())
    };
    assert_eq!(refusal("Orders"), None);
    assert!(refusal("Compact").unwrap().contains("is compacted"));
    patient.put("epochFileCheckpoint", b"");
    assert!(refusal("Orders").unwrap().contains("replica set"));
}

#[test]
fn deleting_a_topic_takes_it_out_of_the_brokers_table() {
    let patient = broker();
    let is_named = |topic: &str| {
        std::fs::read_to_string(patient.path("config/topics.json")).unwrap().contains(&format!("\"{topic}\""))
    };
    assert!(patient.open().delete_topic("Zh").unwrap());
    assert_eq!([is_named("Zh"), is_named("Orders")], [false, true]);
    patient.put("config/topics/CURRENT", b"");
    assert_eq!(patient.open().delete_topic("Orders").unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn an_appended_delayed_message_is_due_by_the_brokers_levels() {
    for (options, level, delay) in
        [(Options::new(), 6, DAY_MILLIS), (configured("5.5.1-killed-rolled-timers"), 10, 3_600_000)]
    {
        let patient = with_own_levels();
        let store = options.open(&patient.root).unwrap();
        let name = level.to_string();
        let message = Message::new("SCHEDULE_TOPIC_XXXX", b"x").queue(level - 1).property("DELAY", &name);
        let mut receipts = vec![store.append(message.clone()).unwrap()];
        receipts.extend(store.append_batch(&[message.clone(), message]).unwrap());
        for (pending, receipt) in store.pending().unwrap().iter().rev().zip(receipts.iter().rev()) {
            assert_eq!(pending.due_timestamp.unwrap().as_millis() - receipt.store_timestamp().as_millis(), delay);
        }
    }
}

#[test]
fn a_repair_keeps_the_tag_entries_of_a_killed_broker_even_if_its_index_is_lost() {
    for is_index_lost in [false, true] {
        let patient = Patient::from_fixture("../broker/5.5.1-killed-rolled-timers");
        let header = std::fs::read(&patient.index_files()[0]).unwrap();
        let before = u32::from_be_bytes(header[36..40].try_into().unwrap());
        let offset = unit(&patient, "fill-5").physical_offset().get();
        let size = reader(&patient).stats().unwrap().segment_bytes;
        patient.overwrite(format!("commitlog/{:020}", offset - offset % size), offset % size + 9, b"!?");
        if is_index_lost {
            patient.remove("index");
        }
        // Otherwise a broker that had filled no index file passes for one that keeps no index.
        patient.put("../broker.conf", b"messageIndexEnable=true");
        let options = Options::new().broker_conf(patient.path("../broker.conf")).unwrap();
        Repair::plan_with(&patient.root, &options, |_| {}).unwrap().apply(|_| {}).unwrap();
        assert_eq!(reader(&patient).stats().unwrap().index_files[0].index_count, before - 3);
    }
}
