//! A device that buffers 400 MiB of readings in 100 MiB of disk, and uploads each of them once its link is up.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use mqsilo::{ErrorKind, Message, Options, Store, WhenFull};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BUDGET: u64 = 100 << 20;
const READING_BYTES: usize = 16 << 10;
const READINGS: u64 = 25_600;
const READINGS_PER_COMMIT: u64 = 64;

/// Tells `filled` whenever it has to wait.
fn record(store: &Store, filled: &mpsc::Sender<()>) -> Result<()> {
    let reading = vec![b'.'; READING_BYTES];
    for number in 0..READINGS {
        let key = number.to_string();
        while let Err(error) = store.append(Message::new("readings", &reading).key(&key)) {
            if error.kind() != ErrorKind::OverBudget {
                return Err(error.into());
            }
            filled.send(())?;
            store.wait_for_room(Duration::MAX)?;
        }
    }
    Ok(())
}

fn upload(store: &Store) -> Result<()> {
    let uploader = store.group("uploader")?;
    let mut readings = uploader.read_topic("readings");
    for number in 0..READINGS {
        let reading = readings.next_timeout(Duration::from_secs(60)).ok_or("no reading has come")??;
        // Here a device would send it.
        assert_eq!(reading.keys().next().as_deref(), Some(&*number.to_string()));
        if (number + 1) % READINGS_PER_COMMIT == 0 {
            uploader.commit(&readings)?;
        }
    }
    Ok(())
}

/// Files come and go meanwhile.
fn size_of(path: &Path) -> u64 {
    let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| size_of(&entry.path()));
    path.metadata().map_or(0, |file| file.len()) + inside.sum::<u64>()
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let store = &Options::new().disk_budget(BUDGET, WhenFull::Refuse).open(dir.path())?;
    store.group("uploader")?.subscribe("readings")?;

    let (filled, is_full) = mpsc::channel();
    let mut largest = 0;
    std::thread::scope(|scope| -> Result<()> {
        let recorder = scope.spawn(move || record(store, &filled));
        // The link is down until the buffer is full.
        is_full.recv()?;
        let uploader = scope.spawn(|| upload(store).inspect_err(|_| drop(store.shutdown())));
        while !uploader.is_finished() {
            largest = largest.max(size_of(dir.path()));
            std::thread::sleep(Duration::from_millis(1));
        }
        [uploader, recorder].into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })?;

    assert!((BUDGET * 3 / 4..=BUDGET).contains(&largest), "the directory reached {largest} bytes");
    println!("uploaded {READINGS} readings in order; the directory reached {} of 100 MiB", largest >> 20);
    Ok(store.shutdown()?)
}
