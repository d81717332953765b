//! Runs a broker on a store that has a work queue, and checks what consumers get and that the queue works afterwards.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use mqsilo::{ManualClock, Message, Store, Timestamp};
use mqsilo_workqueue::{Options, WorkQueue};
use serde::de::IgnoredAny;

use super::client::Client;
use super::command::OurStore;
use super::contents;
use super::lab::Lab;
use super::servers::{Broker, NameServer, Role};
use super::settings::Sizes;

const TOPIC: &str = "emails";
const GROUP: &str = "mailer";
const DUE: Timestamp = Timestamp::from_millis(60_000);

pub fn under_a_broker(lab: &Lab) -> Result<()> {
    let (ours, clock) = (OurStore::new(lab, "store", Sizes::Small), ManualClock::default());
    ours.append(&lab.traffic().take(100))?;
    let open = || -> Result<(Arc<Store>, WorkQueue)> {
        let store = Arc::new(Store::open(ours.path())?);
        Ok((store.clone(), Options::new().manual_clock(&clock).open(&store, TOPIC, GROUP)?))
    };
    let take = |queue: &WorkQueue| queue.take_timeout(Duration::ZERO)?.context("no job is ready");
    let (store, queue) = open()?;
    store.append_batch(
        &["done", "failing", "dead", "leased", "unread"].map(|body| Message::new(TOPIC, body).key(body)),
    )?;
    queue.schedule(Message::new(TOPIC, "scheduled"), DUE)?;
    take(&queue)?.ack()?;
    take(&queue)?.retry("busy")?;
    take(&queue)?.reject("no such address")?;
    let leased = take(&queue)?;
    queue.shutdown(Duration::ZERO);
    store.shutdown()?;
    drop((leased, queue, store));
    ours.run::<IgnoredAny>("export-topics", &["--force"])?;

    let name_server = NameServer::start(lab)?;
    let broker = Broker::start(lab, &ours, &name_server, Role::Master)?;
    let client = Client::start(lab, &name_server)?;
    for (group, topic, body) in [(GROUP, TOPIC, "unread"), ("operator", "%DLQ%mailer", "dead")] {
        let bodies = Vec::from_iter(client.consume(group, topic, 1)?.into_iter().map(|unit| unit.draft.body_base64));
        contents::check_same(&format!("what a consumer gets of {topic}"), &bodies, &[BASE64_STANDARD.encode(body)])?;
    }
    drop(client);
    broker.stop()?;
    name_server.check_sockets()?;

    ours.verify()?;
    ours.run::<IgnoredAny>("redrive", &["--group", GROUP])?;
    clock.set_wall(std::time::SystemTime::now());
    let (_store, queue) = open()?;
    queue.tick()?;
    let mut left = Vec::new();
    while let Some(job) = queue.take_timeout(Duration::ZERO)? {
        left.push(String::from_utf8(job.body().to_vec())?);
        job.ack()?;
    }
    left.sort();
    ensure!(left == ["dead", "failing", "leased", "scheduled"], "after the broker, the queue has {left:?}");
    Ok(())
}
