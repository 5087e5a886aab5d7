//! The loads that are put on a dialer to the pod. Times are in microseconds.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::pod::{self, ECHO, FLOOD};

/// A TCP address must be dialled from a thread on the right host.
pub(crate) enum Dialer {
    Tcp(String),
    /// A socket that takes CONNECT, and the target to ask for.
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
                let (mut stream, mut reply) = (UnixStream::connect(path)?, [0; 512]);
                stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes())?;
                let length = stream.read(&mut reply)?;
                match String::from_utf8_lossy(&reply[..length]) {
                    reply if reply.starts_with("HTTP/1.1 200") => Ok(stream.into()),
                    refusal => Err(std::io::Error::other(refusal)),
                }
            }
        }
    }

    /// A connection that has carried one round trip.
    pub(crate) fn call(&self) -> std::io::Result<Socket> {
        self.try_open().and_then(|stream| round_trip(&stream).map(|()| stream))
    }

    pub(crate) fn round_trips(&self) -> Vec<f64> {
        let stream = self.call().unwrap();
        times(usize::MAX, || round_trip(&stream).unwrap())
    }

    /// The count keeps closed connections from using up the ports.
    pub(crate) fn new_calls(&self) -> Vec<f64> {
        times(200, || self.call().unwrap())
    }

    /// Megabytes a second, from the pod.
    pub(crate) fn bulk(&self, connections: usize) -> f64 {
        self.beside_bulk(connections, |received| {
            let (before, start) = (received.load(Relaxed), Instant::now());
            sleep(ROUND * 2);
            (received.load(Relaxed) - before) as f64 / micros(start)
        })
    }

    pub(crate) fn beside_bulk<T>(&self, connections: usize, work: impl FnOnce(&AtomicUsize) -> T) -> T {
        let (received, is_done) = (&AtomicUsize::new(0), &AtomicBool::new(false));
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

    /// Connections on which the pod sends for as long as it can.
    pub(crate) fn floods(&self, count: usize) -> Vec<Socket> {
        let streams = Vec::from_iter((0..count).map(|_| self.call().unwrap()));
        streams.iter().for_each(|mut stream| stream.write_all(&[FLOOD]).unwrap());
        streams
    }
}

/// Repeats `work` for one round, or `most` times. Dropping its result is not timed.
pub(crate) fn times<T>(most: usize, mut work: impl FnMut() -> T) -> Vec<f64> {
    let round = Instant::now();
    let timed = |_| {
        let (start, _result) = (Instant::now(), work());
        micros(start)
    };
    (0..most).take_while(|_| round.elapsed() < ROUND).map(timed).collect()
}

pub(crate) fn micros(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e6
}

fn round_trip(mut stream: &Socket) -> std::io::Result<()> {
    let mut reply = [0; 1024];
    stream.write_all(&[ECHO; 1024])?;
    stream.read_exact(&mut reply)?;
    assert!(reply == [ECHO; 1024]);
    Ok(())
}

const ROUND: Duration = Duration::from_millis(120);
