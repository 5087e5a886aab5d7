//! The client of the proxy benchmarks. Times are in microseconds.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use hookway_e2e::Process;
use socket2::Socket;

use crate::pod::{self, ECHO, FLOOD};
use crate::usage::cpu_micros;

/// How the client connects to the pod.
pub(crate) enum Dialer {
    /// By a TCP address, which must be dialled from a thread in the right host's network namespace.
    Tcp(String),
    /// By the path of a Unix socket that takes CONNECT, and the target to ask it for.
    Egress(String, &'static str),
}

impl Dialer {
    pub(crate) fn try_open(&self) -> std::io::Result<Socket> {
        match self {
            Self::Tcp(address) => {
                let stream = TcpStream::connect(address)?;
                stream.set_nodelay(true).map(|()| stream.into())
            }
            Self::Egress(path, target) => {
                let mut stream = UnixStream::connect(path)?;
                let mut reply = [0; 512];
                stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes())?;
                let length = stream.read(&mut reply)?;
                match String::from_utf8_lossy(&reply[..length]) {
                    reply if reply.starts_with("HTTP/1.1 200") => Ok(stream.into()),
                    refusal => Err(std::io::Error::other(refusal)),
                }
            }
        }
    }

    /// Opens a connection, and makes one round trip on it.
    pub(crate) fn call(&self) -> std::io::Result<Socket> {
        self.try_open().and_then(|stream| round_trip(&stream).map(|()| stream))
    }

    /// Times round trips on one open connection.
    pub(crate) fn round_trips(&self) -> Vec<f64> {
        let stream = self.call().unwrap();
        times(usize::MAX, || round_trip(&stream).unwrap())
    }

    /// Times new connections with one round trip each. Their number is limited, so that closed ones do not use up the
    /// ports.
    pub(crate) fn new_calls(&self) -> Vec<f64> {
        times(200, || self.call().unwrap())
    }

    /// Measures the download rate from the pod in megabytes a second, and the CPU seconds of `proxies` for a gigabyte.
    pub(crate) fn bulk(&self, connections: usize, proxies: &[&Process]) -> [f64; 2] {
        self.beside_bulk(connections, |received| {
            let totals = || (received.load(Relaxed) as f64, proxies.iter().map(|one| cpu_micros(one)).sum::<f64>());
            let (before, start) = (totals(), Instant::now());
            sleep(ROUND * 2);
            let (after, elapsed) = (totals(), micros(start));
            let bytes = after.0 - before.0;
            [bytes / elapsed, (after.1 - before.1) * 1e3 / bytes]
        })
    }

    /// Runs `work` while `connections` downloads are in progress. `work` is given the count of bytes received.
    pub(crate) fn beside_bulk<T>(&self, connections: usize, work: impl FnOnce(&AtomicUsize) -> T) -> T {
        let received = &AtomicUsize::new(0);
        let is_done = &AtomicBool::new(false);
        let result = scope(|threads| {
            for mut stream in self.floods(connections) {
                threads.spawn(move || {
                    let mut buffer = vec![0; 256 << 10];
                    while !is_done.load(Relaxed) {
                        let length = stream.read(&mut buffer).unwrap();
                        assert!(length > 0 && buffer[length - 1] == FLOOD);
                        received.fetch_add(length, Relaxed);
                    }
                });
            }
            sleep(Duration::from_millis(50));
            let result = work(received);
            is_done.store(true, Relaxed);
            result
        });
        pod::wait_for_floods_to_end();
        result
    }

    /// Opens connections on which the pod sends without end.
    pub(crate) fn floods(&self, count: usize) -> Vec<Socket> {
        let streams: Vec<_> = (0..count).map(|_| self.call().unwrap()).collect();
        for mut stream in &streams {
            stream.write_all(&[FLOOD]).unwrap();
        }
        streams
    }
}

/// Times `work` repeatedly, for one round or at most `most` times. Dropping its result is not timed.
pub(crate) fn times<T>(most: usize, mut work: impl FnMut() -> T) -> Vec<f64> {
    let round = Instant::now();
    let timed = |_| {
        let start = Instant::now();
        let _result = work();
        micros(start)
    };
    (0..most).take_while(|_| round.elapsed() < ROUND).map(timed).collect()
}

pub(crate) fn micros(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e6
}

pub(crate) fn round_trip(mut stream: &Socket) -> std::io::Result<()> {
    let mut reply = [0; 1024];
    stream.write_all(&[ECHO; 1024])?;
    stream.read_exact(&mut reply)?;
    assert!(reply == [ECHO; 1024]);
    Ok(())
}

const ROUND: Duration = Duration::from_millis(120);
