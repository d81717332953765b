//! Sends emails in the background on tokio, with retries, an urgent email, a reminder for tomorrow, a nightly digest
//! and a clean shutdown. `cargo test --example email_sender` runs a test that moves the clock.

use std::sync::Arc;
use std::time::Duration;

use mqsilo::{Message, OwnedMessage, Store};
use mqsilo_workqueue::{ErrorKind, Filter, JobState, NewJob, Options, Priority, Recurring, Result, WorkQueue};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn open_queue(store: &Arc<Store>) -> Result<WorkQueue> {
    let options = Options::new().backoff(Duration::from_millis(20), Duration::from_secs(600)).keep_dead_for(30 * DAY);
    let queue = options.open(store, "emails", "mailer")?;
    let mut digest = OwnedMessage::new("emails", "Yesterday's sales");
    digest.keys.push("owner@shop.example".into());
    queue.recur(Recurring::cron("digest", "0 3 * * *", "UTC", digest)?.priority(Priority::Low))?;
    Ok(queue)
}

/// Stores a new customer together with two emails, and returns the id of the first.
fn sign_up(store: &Store, queue: &WorkQueue, address: &str) -> Result<String> {
    let email = |text| NewJob::new(Message::new("emails", text).key(address));
    let emails = [email("Confirm your address").priority(Priority::High), email("Your basket is waiting").after(DAY)];
    let customer = store.transaction().append(Message::new("customers", address));
    Ok(queue.add_with(customer, &emails)?.jobs.remove(0).id)
}

async fn worker(queue: WorkQueue) -> Result<()> {
    while let Some(job) = queue.take_async().await? {
        let to = job.message().keys().next().unwrap_or_default();
        let ended = match send(&to, job.body(), job.attempt()).await {
            Ok(()) => job.ack_durable_async().await,
            Err(SendError::NoSuchAddress) => job.reject("there is no such address"),
            Err(SendError::ServerBusy) => job.retry("the server is busy"),
        };
        match ended {
            // The lease expired, so another worker may have the job by now. Report that and continue.
            Err(error) if error.kind() == ErrorKind::LeaseEnded => eprintln!("{to}: {error}"),
            other => other?,
        }
    }
    Ok(())
}

enum SendError {
    NoSuchAddress,
    ServerBusy,
}

/// Simulates a mail server, which rejects invalid addresses and is busy for some others on the first two attempts.
async fn send(to: &str, text: &[u8], attempt: u32) -> std::result::Result<(), SendError> {
    tokio::time::sleep(Duration::from_millis(5)).await;
    match to {
        _ if !to.contains('@') => return Err(SendError::NoSuchAddress),
        _ if to.ends_with("busy.example") && attempt < 3 => return Err(SendError::ServerBusy),
        _ => println!("to {to}, at attempt {attempt}: {}", String::from_utf8_lossy(text)),
    }
    Ok(())
}

#[tokio::main]
async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let store = Arc::new(Store::open(dir.path())?);
    let queue = open_queue(&store)?;
    let workers = Vec::from_iter((0..4).map(|_| tokio::spawn(worker(queue.clone()))));

    // A real service would serve requests until Ctrl-C. This example signs up three customers.
    for address in ["new@shop.example", "new@busy.example", "a-typo"] {
        let confirmation = sign_up(&store, &queue, address)?;
        if let Some(job) = queue.wait_async(&confirmation).await?.filter(|job| job.state() == JobState::Dead) {
            println!("gave up on {address}: {}", job.last_error().unwrap_or_default());
            queue.cancel_all(&Filter::new().key(address))?;
        }
    }
    if !queue.shutdown_async().await {
        eprintln!("the store is full, so some emails may be sent again");
    }
    for worker in workers {
        worker.await??;
    }

    let counts = queue.counts()?;
    assert_eq!((counts.scheduled, counts.dead), (2, 1));
    print!("{}", mqsilo_workqueue::prometheus([&queue])?);
    Ok(store.shutdown()?)
}

#[test]
fn the_digest_and_the_reminder_are_sent_when_their_time_comes() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let clock = mqsilo::ManualClock::new(std::time::UNIX_EPOCH + 20_000 * DAY);
    let store = Arc::new(mqsilo::Options::new().clock(clock.clone()).open(dir.path())?);
    let queue = open_queue(&store)?;
    sign_up(&store, &queue, "new@shop.example")?;

    let hour = DAY / 24;
    for (wait, text) in
        [(hour, "Confirm your address"), (2 * hour, "Yesterday's sales"), (21 * hour, "Your basket is waiting")]
    {
        clock.advance(wait);
        let job = queue.take_timeout(Duration::ZERO)?.expect("an email is due");
        assert_eq!(job.body(), text.as_bytes());
        job.ack()?;
        assert!(queue.take_timeout(Duration::ZERO)?.is_none());
    }
    Ok(())
}
