//! Simulates network partitions, with a proxy in front of each node that holds back traffic between separated nodes.
//!
//! Held bytes are delivered when the partition heals, as TCP would do. The proxy identifies the calling node by the
//! loopback address from which its [machine](super::machine) connects.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::loopback;

pub struct Network(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// The blocked connections, each as the address of the calling machine and the listening address of the node that
    /// it calls.
    cuts: Mutex<HashSet<(IpAddr, SocketAddr)>>,
    changed: Condvar,
    addresses: Mutex<Vec<SocketAddr>>,
    is_over: AtomicBool,
    /// How long bytes take in each direction.
    delay: Duration,
}

impl Network {
    pub fn with_round_trip(time: Duration) -> Self {
        Self(Arc::new(Shared { delay: time / 2, ..Shared::default() }))
    }

    /// Starts a proxy that forwards connections to `node`, and returns the proxy's address. That has a host name, so
    /// that the nodes have to look it up.
    pub fn proxy_for(&self, node: SocketAddr) -> Result<String> {
        let address = loopback::reserve()?;
        let (listener, shared) = (TcpListener::bind(address)?, self.0.clone());
        lock(&shared.addresses).push(address);
        thread::spawn(move || {
            for caller in listener.incoming().flatten().take_while(|_| !shared.is_over.load(Ordering::Relaxed)) {
                let Ok(called) = TcpStream::connect(node) else { continue };
                let streams = Arc::new([caller, called]);
                for from in [0, 1] {
                    let (shared, streams) = (shared.clone(), streams.clone());
                    thread::spawn(move || {
                        // Ignore errors: the node at either end is killed at times, and the other then sees the
                        // connection close.
                        let _ = shared.carry(&streams, from, node);
                        streams.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        Ok(format!("localhost:{}", address.port()))
    }

    /// Blocks exactly the connections in `cuts`, and unblocks all others.
    pub fn cut(&self, cuts: HashSet<(IpAddr, SocketAddr)>) {
        let mut held = lock(&self.0.cuts);
        *held = cuts;
        self.0.changed.notify_all();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
        self.cut(HashSet::new());
        lock(&self.0.addresses).iter().for_each(|address| _ = TcpStream::connect(address));
    }
}

impl Shared {
    fn carry(&self, streams: &[TcpStream; 2], from: usize, node: SocketAddr) -> Result<()> {
        let mut sink = &streams[1 - from];
        sink.set_nodelay(true)?;
        if self.delay.is_zero() {
            return self.read_all(streams, from, node, |bytes| Ok(sink.write_all(bytes)?));
        }
        // Another thread delivers the bytes, so that later ones are under way while earlier ones wait.
        let (under_way, arriving) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::scope(|scope| {
            scope.spawn(move || {
                arriving.into_iter().try_for_each(|(due, bytes)| {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    sink.write_all(&bytes)
                })
            });
            self.read_all(streams, from, node, move |bytes| {
                Ok(under_way.send((Instant::now() + self.delay, bytes.to_vec()))?)
            })
        })
    }

    fn read_all(
        &self,
        streams: &[TcpStream; 2],
        from: usize,
        node: SocketAddr,
        mut deliver: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut source = &streams[from];
        let (mut buffer, link) = (vec![0; 64 << 10], (streams[0].peer_addr()?.ip(), node));
        loop {
            let len = source.read(&mut buffer)?;
            anyhow::ensure!(len > 0, "the end");
            drop(self.changed.wait_while(lock(&self.cuts), |cuts| cuts.contains(&link)));
            deliver(&buffer[..len])?;
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
