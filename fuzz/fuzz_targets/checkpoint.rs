//! Any bytes as RocketMQ's `checkpoint`, `config/consumerOffset.json`, or our `state` or `positions`, by how they start.

#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use mqsilo::Store;
use tempfile::TempDir;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/rocketmq/5.3.3-expired/store");
/// More than the fixture holds, so a reader that reaches it would never end.
const MAX_STEPS: usize = 10_000;

/// The fixture, as a crash would leave it.
static CRASHED: LazyLock<TempDir> = LazyLock::new(|| {
    let store = tempfile::tempdir().unwrap();
    copy(Path::new(FIXTURE), store.path());
    fs::create_dir(store.path().join("mqsilo")).unwrap();
    fs::write(store.path().join("abort"), "").unwrap();
    store
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (name, content) = match bytes {
        [b'm', content @ .., _, _, _, _] => ("mqsilo/state", with_crc([b"m", content].concat())),
        [b'{', ..] => ("config/consumerOffset.json", bytes.to_vec()),
        [b' ', ..] => {
            ("mqsilo/positions", [format!("{:08x} ", crc32fast::hash(bytes)).as_bytes(), bytes, b"\n"].concat())
        }
        _ => ("checkpoint", bytes.to_vec()),
    };
    let path = CRASHED.path().join(name);
    let original = fs::read(&path);
    fs::write(&path, content).unwrap();
    if let Ok(store) = Store::open_read_only(CRASHED.path()) {
        read_some(&store);
    }
    original.map_or_else(|_| fs::remove_file(&path), |original| fs::write(&path, original)).unwrap();
});

fn with_crc(mut content: Vec<u8>) -> Vec<u8> {
    content.extend(crc32fast::hash(&content).to_be_bytes());
    content
}

fn read_some(store: &Store) {
    let Ok(stats) = store.stats() else { return };
    assert!(stats.queues.iter().all(|queue| queue.min_offset <= queue.max_offset));
    for position in stats.groups.iter().take(2) {
        if let Ok(group) = store.group(&position.group) {
            let _ = group.lag(&position.topic);
            assert!(group.read_queue(&position.topic, position.queue_id).take(MAX_STEPS).count() < MAX_STEPS);
        }
    }
    assert!(store.find("Shipments", "Aa").take(MAX_STEPS).count() < MAX_STEPS);
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let to = to.join(entry.file_name());
        if entry.path().is_dir() { copy(&entry.path(), &to) } else { fs::copy(entry.path(), to).map(drop).unwrap() }
    }
}
