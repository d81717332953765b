//! A ledger that is killed 200 times, and neither loses money nor books a transfer twice.
//!
//! The program starts itself as the bank, in which two tellers book transfers while a projection lists them. After each
//! kill the tellers send again whatever was not acknowledged.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use mqsilo::{ErrorKind, Message, Options, PhysicalOffset, Store};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const KILLS: u64 = 200;
const ACCOUNTS: [&str; 4] = ["cash", "rent", "sales", "wages"];
const TELLERS: usize = 2;

fn open(dir: &str) -> mqsilo::Result<Store> {
    Options::new().segment_bytes(1 << 20).index_slots(10_000).index_entries(40_000).open(dir)
}

/// An account's balance is the body of its newest entry.
fn balance(store: &Store, account: &str) -> Result<(i64, Option<PhysicalOffset>)> {
    let Some(entry) = store.find("entries", account).next().transpose()? else { return Ok((0, None)) };
    Ok((str::from_utf8(entry.body())?.parse()?, Some(entry.physical_offset())))
}

fn transfer(store: &Store, id: &str, from: &str, to: &str, amount: i64) -> Result<()> {
    loop {
        let ((from_balance, from_entry), (to_balance, to_entry)) = (balance(store, from)?, balance(store, to)?);
        let (debit, credit) = ((from_balance - amount).to_string(), (to_balance + amount).to_string());
        let outcome = store
            .transaction()
            .if_newest("entries", from, from_entry)
            .if_newest("entries", to, to_entry)
            .append(Message::new("entries", &debit).key(from).tag("debit").dedup_id(id))
            .append(Message::new("entries", &credit).key(to).tag("credit"))
            .commit_durable();
        match outcome {
            Err(error) if error.kind() == ErrorKind::Conflict => {} // The other teller came first.
            other => return Ok(other.map(drop)?),
        }
    }
}

fn tell(store: &Store, teller: usize, first: usize) -> Result<()> {
    for number in first.. {
        let from = (teller + number) % ACCOUNTS.len();
        let to = (from + 1 + number % 3) % ACCOUNTS.len();
        transfer(store, &format!("{teller}-{number}"), ACCOUNTS[from], ACCOUNTS[to], number as i64 % 90 + 1)?;
        println!("{teller}-{number}");
    }
    Ok(())
}

/// Lists each transfer in the topic `transfers`, until none has come for `patience`.
fn project(store: &Store, patience: Duration) -> Result<()> {
    let group = store.group("projection")?;
    let mut debits = group.read_topic("entries").tags("debit".parse()?);
    while let Some(debit) = debits.next_timeout(patience).transpose()? {
        let id = debit.uniq_key().ok_or("a debit has no id")?;
        store.transaction().append(Message::new("transfers", id.as_bytes())).advance(&group, &debits).commit()?;
    }
    Ok(())
}

fn run_bank(dir: &str, firsts: &[String]) -> Result<()> {
    let store = &open(dir)?;
    std::thread::scope(|scope| {
        for (teller, first) in firsts.iter().enumerate() {
            let first = first.parse().expect("a number");
            scope.spawn(move || tell(store, teller, first).inspect_err(|error| exit_with(error)));
        }
        project(store, Duration::MAX).inspect_err(|error| exit_with(error))
    })
}

fn exit_with(error: &dyn std::fmt::Display) {
    eprintln!("error: {error}");
    std::process::exit(1);
}

/// Runs the bank for a moment, and counts each teller's acknowledged transfers.
fn run_and_kill(dir: &str, acknowledged: &mut [usize; TELLERS], moment: Duration) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut bank = command.arg(dir).args(acknowledged.map(|count| count.to_string())).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(bank.stdout.take().ok_or("the bank has no output")?);
    output.fill_buf()?;
    std::thread::sleep(moment);
    bank.kill()?;
    assert_eq!(bank.wait()?.code(), None, "the bank ended by itself");
    for line in output.lines() {
        acknowledged[line?.split('-').next().unwrap_or_default().parse::<usize>()?] += 1;
    }
    Ok(())
}

fn main() -> Result<()> {
    if let [dir, firsts @ ..] = &Vec::from_iter(std::env::args().skip(1))[..] {
        return run_bank(dir, firsts);
    }
    let root = tempfile::tempdir()?;
    let dir = root.path().to_str().ok_or("the temporary directory's name is not UTF-8")?;
    let mut acknowledged = [0; TELLERS];
    for kill in 0..KILLS {
        run_and_kill(dir, &mut acknowledged, Duration::from_micros(kill * 37))?;
    }

    let store = open(dir)?;
    project(&store, Duration::ZERO)?;
    let balances = ACCOUNTS.iter().map(|account| Ok(balance(&store, account)?.0)).collect::<Result<Vec<_>>>()?;
    assert_eq!(balances.iter().sum::<i64>(), 0);
    let mut listed = BTreeSet::new();
    for line in store.read_topic("transfers") {
        assert!(listed.insert(String::from_utf8(line?.body().to_vec())?), "a transfer is listed twice");
    }
    assert_eq!(store.read_topic("entries").count(), 2 * listed.len());
    for (teller, count) in acknowledged.into_iter().enumerate() {
        assert!((0..count).all(|number| listed.contains(&format!("{teller}-{number}"))), "a transfer is lost");
    }
    println!("after {KILLS} kills, each of {} transfers is listed once, and {balances:?} sum to 0", listed.len());
    Ok(store.close()?)
}
