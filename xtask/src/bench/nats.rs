//! A JetStream cluster of three NATS servers on loopback with one replicated stream, and a publisher connected to its
//! leader.
//!
//! The publisher implements the protocol itself and writes in batches, so that it leaves the processor to the servers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::ControlFlow::{Break, Continue};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::cluster::nodes::wait_for;
use crate::loopback;
use crate::workspace::{self, KillOnDrop};

const VERSION: &str = "2.15.0";

pub struct JetStream {
    client: Client,
    _servers: Vec<KillOnDrop>,
}

impl JetStream {
    pub fn start(dir: &Path, is_synced: bool) -> Result<Self> {
        let reserve = || (0..3).map(|_| loopback::reserve()).collect::<Result<Vec<_>>>();
        let (program, clients, peers) = (install()?, reserve()?, reserve()?);
        let mut servers = Vec::new();
        for (number, (client, peer)) in clients.iter().zip(&peers).enumerate() {
            let mut jetstream = json!({"store_dir": dir.join(format!("nats-{number}"))});
            if is_synced {
                jetstream["sync_interval"] = "always".into();
            }
            let routes = Vec::from_iter(peers.iter().map(|peer| format!("nats-route://{peer}")));
            let cluster = json!({"name": "bench", "listen": peer, "routes": routes});
            let settings = json!({"server_name": number.to_string(), "listen": client, "jetstream": jetstream, "cluster": cluster});
            let file = dir.join(format!("nats-{number}.conf"));
            std::fs::write(&file, serde_json::to_string_pretty(&settings)?)?;
            let log = workspace::log_file(&file.with_extension("log"))?;
            servers.push(KillOnDrop::spawn(Command::new(&program).arg("-c").arg(file).stderr(log))?);
        }
        let leader =
            wait_for("the stream has a leader", || Ok(create_stream(clients[0]).map_or_else(Continue, Break)))?;
        Ok(Self { client: Client::connect(clients[leader], Duration::from_secs(10))?, _servers: servers })
    }

    /// Publishes for `time`, keeping up to `in_flight` messages unacknowledged. Returns the acknowledged messages a
    /// second.
    pub fn flood(&mut self, in_flight: usize, body_bytes: usize, time: Duration) -> Result<f64> {
        let message = publication("orders", &"x".repeat(body_bytes));
        let (started, mut sent, mut acknowledged) = (Instant::now(), 0, 0);
        while started.elapsed() < time || acknowledged < sent {
            if started.elapsed() < time && self.client.0.buffer().is_empty() {
                self.client.send(&message.repeat(in_flight - (sent - acknowledged)))?;
                sent = acknowledged + in_flight;
            }
            let answer = self.client.receive()?;
            ensure!(answer.starts_with(r#"{"stream":"#), "JetStream answers {answer:?}");
            acknowledged += 1;
        }
        Ok(sent as f64 / started.elapsed().as_secs_f64())
    }
}

fn install() -> Result<PathBuf> {
    let dir = workspace::target_dir().join(format!("nats-{VERSION}"));
    if !dir.join("nats-server").exists() {
        let module = format!("github.com/nats-io/nats-server/v2@v{VERSION}");
        workspace::run(Command::new("go").args(["install", &module]).env("GOBIN", &dir))?;
    }
    Ok(dir.join("nats-server"))
}

/// Creates the replicated stream, and returns the index of the server that leads it.
fn create_stream(server: SocketAddr) -> Result<usize> {
    let mut client = Client::connect(server, Duration::from_secs(2))?;
    let stream = json!({"name": "orders", "subjects": ["orders"], "storage": "file", "num_replicas": 3});
    client.send(&publication("$JS.API.STREAM.CREATE.orders", &stream.to_string()))?;
    let answer: Value = serde_json::from_str(&client.receive()?)?;
    Ok(answer["cluster"]["leader"].as_str().with_context(|| answer.to_string())?.parse()?)
}

fn publication(subject: &str, body: &str) -> String {
    format!("PUB {subject} inbox {}\r\n{body}\r\n", body.len())
}

struct Client(BufReader<TcpStream>);

impl Client {
    fn connect(server: SocketAddr, patience: Duration) -> Result<Self> {
        let stream = TcpStream::connect(server)?;
        stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(Some(patience)))?;
        let mut client = Self(BufReader::with_capacity(1 << 20, stream));
        client.send("CONNECT {\"verbose\":false}\r\nSUB inbox 1\r\n").map(|()| client)
    }

    fn send(&mut self, text: &str) -> Result<()> {
        Ok(self.0.get_mut().write_all(text.as_bytes())?)
    }

    /// Returns the body of the next message, and answers any pings that arrive before it.
    fn receive(&mut self) -> Result<String> {
        loop {
            let mut line = String::new();
            self.0.read_line(&mut line)?;
            let mut words = line.split_whitespace();
            match (words.next(), words.next_back()) {
                (Some("MSG"), Some(len)) => {
                    let mut body = vec![0; len.parse::<usize>()? + "\r\n".len()];
                    self.0.read_exact(&mut body)?;
                    return Ok(String::from_utf8(body)?);
                }
                (Some("PING"), _) => self.send("PONG\r\n")?,
                (Some("INFO"), _) => {}
                _ => bail!("the server says {line:?}"),
            }
        }
    }
}
