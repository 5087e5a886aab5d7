//! Steady writes to an API server, at a rate that kubectl cannot reach.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::host::Host;
use crate::http::exchange;
use crate::lab::Lab;
use crate::wait::{eventually, holds};

/// Clients that each keep creating a ConfigMap as a dry run, until this is dropped.
pub struct Writers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

/// What one client writes.
#[derive(Clone, Copy)]
pub struct Write {
    /// The value of the label `hook`, by which a webhook selects the ConfigMap.
    pub hook: &'static str,
    /// The size of the ConfigMap's data. Go's client sends a request of more than 4 KiB in several writes, and retries
    /// it in fewer cases.
    pub bytes: usize,
    /// The time between two writes.
    pub pause: Duration,
}

/// How many writes were made, and the cause of each one that failed.
#[derive(Clone, Default)]
pub struct WriteResults {
    pub writes: usize,
    pub failures: Vec<String>,
    pub log: Vec<WriteRecord>,
}

/// When one write was made, and how it went.
#[derive(Clone, Copy)]
pub struct WriteRecord {
    pub began: Instant,
    pub duration: Duration,
    pub is_ok: bool,
}

/// The log is left out, because it would bury the failures.
impl fmt::Debug for WriteResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "of {} writes, these failed: {:?}", self.writes, self.failures)
    }
}

struct Shared {
    host: Host,
    tls: Arc<ClientConfig>,
    results: Mutex<WriteResults>,
    /// How many writes each client has finished.
    progress: Mutex<Vec<usize>>,
    is_stopped: AtomicBool,
}

impl Writers {
    /// Starts a client for each of `writes`, to the API server on `host`.
    pub fn start(lab: &Lab, host: &Host, writes: &[Write]) -> Self {
        let shared = Arc::new(Shared {
            host: host.clone(),
            tls: lab.pki.issue("writer", Some("system:masters"), &[]).client_config(&lab.pki.ca_file),
            results: Mutex::default(),
            progress: Mutex::new(vec![0; writes.len()]),
            is_stopped: AtomicBool::new(false),
        });
        let start = |(index, write): (usize, Write)| {
            let shared = shared.clone();
            thread::spawn(move || shared.keep_writing(index, write))
        };
        Self { threads: writes.iter().copied().enumerate().map(start).collect(), shared }
    }

    /// Waits until each client has finished `count` further writes, whether or not they worked.
    #[track_caller]
    pub fn wait_for(&self, count: usize) {
        let progress = || self.shared.progress.lock().unwrap().clone();
        let before = progress();
        let has_advanced = |now: &Vec<usize>| now.iter().zip(&before).all(|(now, before)| *now >= before + count);
        eventually("further writes", || holds(progress(), has_advanced));
    }

    /// Waits for the writes that are in flight, and returns the results since the last call.
    #[track_caller]
    pub fn take(&self) -> WriteResults {
        self.wait_for(2);
        std::mem::take(&mut self.shared.results.lock().unwrap())
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn keep_writing(&self, index: usize, write: Write) {
        let metadata = json!({"name": "written", "labels": {"hook": write.hook}});
        let body = json!({"metadata": metadata, "data": {"padding": "x".repeat(write.bytes)}}).to_string();
        let mut connection = self.connect().unwrap();
        while !self.is_stopped.load(Ordering::Relaxed) {
            let began = Instant::now();
            let reply = exchange(&mut connection, "POST /api/v1/namespaces/demo/configmaps?dryRun=All", &body).unwrap();
            let record = WriteRecord { began, duration: began.elapsed(), is_ok: reply.status == 201 };
            let mut results = self.results.lock().unwrap();
            results.log.push(record);
            results.writes += 1;
            if !record.is_ok {
                let status: Value = serde_json::from_str(&reply.body).unwrap();
                let cause = status["message"].as_str().unwrap().rsplit("\": ").next().unwrap();
                results.failures.push(format!("{} of {} bytes: {cause}", write.hook, write.bytes));
            }
            drop(results);
            self.progress.lock().unwrap()[index] += 1;
            thread::sleep(write.pause);
        }
    }

    fn connect(&self) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let socket = self.host.connect(&format!("{}:443", self.host.ip))?;
        socket.set_nodelay(true)?;
        let server = std::net::IpAddr::from(self.host.ip).into();
        Ok(StreamOwned::new(ClientConnection::new(self.tls.clone(), server).map_err(io::Error::other)?, socket))
    }
}
