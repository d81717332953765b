//! Operations that should cost the same however many topics, queues, groups or readers there are.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use futures_util::FutureExt;
use mqsilo::{Group, Message, Reader, Store};
use mqsilo_benches::{Figures, Request, TOPIC, Workload, rate};

const BODY: &[u8] = &[b'x'; 128];
const BESIDE_DELETIONS_PAUSE: Duration = Duration::from_micros(100);

fn topic(number: u32) -> String {
    format!("topic-{number}")
}

/// Runs `once` for each of the request's messages, and returns the mean of the times that it reports.
fn mean(request: &Request, mut once: impl FnMut(u32) -> Result<Duration>) -> Result<f64> {
    let mut random = Rng::with_seed(1);
    let times = (0..request.messages).map(|_| once(random.u32(..request.crowd)));
    Ok(times.sum::<Result<Duration>>()?.as_secs_f64() / request.messages as f64)
}

fn timed<T>(work: impl FnOnce() -> mqsilo::Result<T>) -> Result<Duration> {
    let started = Instant::now();
    work()?;
    Ok(started.elapsed())
}

pub fn load_topics(store: &Store, request: &Request) -> Result<Figures> {
    let started = Instant::now();
    (0..request.crowd).try_for_each(|number| store.append(Message::new(&topic(number), BODY)).map(drop))?;
    store.checkpoint()?;
    Ok(rate(request.crowd.into(), started))
}

pub fn checkpoint(store: &Store, request: &Request) -> Result<Figures> {
    let seconds = mean(request, |number| {
        store.append(Message::new(&topic(number), BODY))?;
        timed(|| store.checkpoint())
    })?;
    Ok([("checkpoint".to_owned(), seconds)].into())
}

/// Each topic is written again afterwards, so the crowd keeps its size.
pub fn delete_topic(store: &Store, request: &Request) -> Result<Figures> {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let beside = scope.spawn(|| {
            let mut times = Vec::new();
            while !is_over.load(Ordering::Relaxed) || times.is_empty() {
                times.push(timed(|| store.append(Message::new(TOPIC, BODY)))?);
                thread::sleep(BESIDE_DELETIONS_PAUSE);
            }
            times.sort_unstable();
            anyhow::Ok(times[times.len() * 99 / 100].as_secs_f64())
        });
        let seconds = mean(request, |number| {
            let name = topic(number);
            let started = Instant::now();
            ensure!(store.delete_topic(&name)?, "there is no topic {name}");
            let took = started.elapsed();
            Ok(store.append(Message::new(&name, BODY)).map(|_| took)?)
        });
        is_over.store(true, Ordering::Relaxed);
        let append = beside.join().map_err(|_| anyhow!("the writer panicked"))??;
        Ok([("delete".to_owned(), seconds?), ("append_p99".to_owned(), append)].into())
    })
}

pub fn commit_queues(store: &Store, request: &Request) -> Result<Figures> {
    let append = |queue| store.append(Message::new(TOPIC, BODY).queue(queue)).map(drop);
    (0..request.crowd).try_for_each(append)?;
    let group = store.group("readers")?;
    let mut reader = group.read_topic(TOPIC);
    ensure!(reader.by_ref().count() == request.crowd as usize, "not every queue was read");
    group.commit(&reader)?;

    let mut random = Rng::with_seed(2);
    (0..2 * request.messages).try_for_each(|_| append(random.u32(..request.crowd)))?;
    let figures = both_commits(store, request, |_, commit| read_and_commit(&group, &mut reader, commit))?;
    ensure!(group.lag(TOPIC)? == 0, "the commits are not all kept");
    Ok(figures)
}

pub fn commit_groups(store: &Store, request: &Request) -> Result<Figures> {
    (0..=2 * request.messages).try_for_each(|_| store.append(Message::new(TOPIC, BODY)).map(drop))?;
    let mut groups = Vec::new();
    for number in 0..request.crowd {
        let group = store.group(&format!("group-{number}"))?;
        let mut reader = group.read_topic(TOPIC);
        read_and_commit(&group, &mut reader, Group::commit_later)?;
        groups.push((group, reader));
    }
    both_commits(store, request, |number, commit| {
        let (group, reader) = &mut groups[number as usize];
        read_and_commit(group, reader, commit)
    })
}

type Commit = fn(&Group, &Reader) -> mqsilo::Result<()>;

fn read_and_commit(group: &Group, reader: &mut Reader, commit: Commit) -> Result<Duration> {
    reader.next().context("there is no message to commit")??;
    timed(|| commit(group, reader))
}

fn both_commits(
    store: &Store,
    request: &Request,
    mut once: impl FnMut(u32, Commit) -> Result<Duration>,
) -> Result<Figures> {
    store.checkpoint()?;
    let commit = mean(request, |number| once(number, Group::commit))?;
    let later = mean(request, |number| once(number, Group::commit_later))?;
    Ok([("commit".to_owned(), commit), ("commit_later".to_owned(), later)].into())
}

/// The readers wait on queues of the same topic.
pub fn append_while_awaited(store: &Store, request: &Request) -> Result<Figures> {
    let mut readers: Vec<_> = (0..request.crowd).map(|other| store.read_queue(TOPIC, request.queues + other)).collect();
    let mut waiting: Vec<_> = readers.iter_mut().map(|reader| Box::pin(reader.next_async())).collect();
    ensure!(waiting.iter_mut().all(|next| next.now_or_never().is_none()), "a reader does not wait");

    let mut workload = Workload::new(request.body_bytes, request.queues);
    let started = Instant::now();
    (0..request.messages).try_for_each(|number| store.append(workload.draft(number).message()).map(drop))?;
    Ok(rate(request.messages, started))
}
