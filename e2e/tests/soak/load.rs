//! The calls that are made throughout the soak test, and their results.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hookway_e2e::{Host, dns, eventually, holds};

use super::cluster::{Cluster, SERVICES};
use crate::support::{CREATE, containers, payload, serve};

#[derive(Default)]
pub(super) struct Load {
    calls: Mutex<Vec<Call>>,
    is_stopped: AtomicBool,
}

struct Call {
    /// The index of the host that made the call, and of its entry in [`PROBES`].
    probe: (usize, usize),
    started: Instant,
    ended: Instant,
    failure: Option<String>,
}

type Probe = fn(&Cluster<'_>, usize) -> Result<(), String>;

/// The kinds of call, each with the pause after it in milliseconds. Those that run kubectl cost the most.
const PROBES: [(&str, u64, Probe); 5] = [
    ("webhook", 700, |cluster, host| expect(cluster.apis[host].run(&format!("{CREATE} --request-timeout 8s")), "hook")),
    ("injection", 900, |cluster, host| expect(containers(&cluster.apis[host], Some("logger")), "app logger")),
    ("DNS", 50, |cluster, host| {
        expect(Ok(dns::over_udp(&cluster.hosts[host].host, "alpha.demo.svc.", "A")), "NoError 10.32.0.51")
    }),
    ("transfer to alpha", 150, |cluster, host| {
        transfer(&cluster.hosts[host].host, 1).map_err(|error| error.to_string())
    }),
    ("transfer to beta", 150, |cluster, host| {
        transfer(&cluster.hosts[host].host, 2).map_err(|error| error.to_string())
    }),
];

/// Transfers that ended cleanly and were wrong, as either end saw them.
static VIOLATIONS: Mutex<Vec<String>> = Mutex::new(Vec::new());

impl Load {
    /// Keeps every probe going on every host while `work` runs. Also returns how many calls were made.
    pub(super) fn run<T>(cluster: &Cluster<'_>, work: impl FnOnce(&Self) -> T) -> (usize, T) {
        let load = &Self::default();
        let result = thread::scope(|scope| {
            for probe in (0..3).flat_map(|host| (0..PROBES.len()).map(move |kind| (host, kind))) {
                let (name, pause, call) = PROBES[probe.1];
                scope.spawn(move || {
                    while !load.is_stopped.load(Ordering::Relaxed) {
                        let started = Instant::now();
                        let failure =
                            call(cluster, probe.0).err().map(|error| format!("{name} on cp-{}: {error}", probe.0));
                        load.calls.lock().unwrap().push(Call { probe, started, ended: Instant::now(), failure });
                        thread::sleep(Duration::from_millis(pause));
                    }
                });
            }
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(load)));
            load.is_stopped.store(true, Ordering::Relaxed);
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        (load.calls.lock().unwrap().len(), result)
    }

    /// Waits until every probe has worked twice since `healed` and since the last failure. Returns how long after
    /// `healed` the last of them began to work for good.
    pub(super) fn wait_until_calls_succeed(&self, healed: Instant) -> Duration {
        eventually("every call to work", || {
            let calls = self.calls.lock().unwrap();
            let failed = || calls.iter().filter(|call| call.failure.is_some());
            let quiet_since = failed().map(|call| call.ended).chain([healed]).max().unwrap();
            let recovery = |probe| {
                let own = || calls.iter().filter(move |call| call.probe == probe);
                let broken_until =
                    failed().filter(|call| call.probe == probe).map(|call| call.ended).chain([healed]).max()?;
                own().filter(|call| call.started > quiet_since).nth(1)?;
                Some(own().find(|call| call.ended > broken_until)?.ended - healed)
            };
            let all: Option<Vec<_>> =
                (0..3).flat_map(|host| (0..PROBES.len()).map(move |kind| (host, kind))).map(recovery).collect();
            all.and_then(|all| all.into_iter().max())
                .ok_or_else(|| failed().next_back().and_then(|call| call.failure.clone()))
        })
    }

    pub(super) fn failures_since(&self, start: Instant) -> Vec<String> {
        self.calls
            .lock()
            .unwrap()
            .iter()
            .filter(|call| call.ended > start)
            .filter_map(|call| call.failure.clone())
            .collect()
    }

    pub(super) fn violations(&self) -> Vec<String> {
        VIOLATIONS.lock().unwrap().clone()
    }
}

/// A pod that answers a whole upload with its Service's name and the same bytes, slowly enough for faults to meet it.
pub(super) fn serve_transfers(worker: &Host, ip: &str, service: &'static str) {
    serve(worker, &format!("{ip}:9443"), move |mut stream| {
        // A failure of its own must not look like an end either.
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        stream.set_read_timeout(Some(TRANSFER_TIMEOUT * 4))?;
        let mut upload = Vec::new();
        stream.read_to_end(&mut upload)?;
        // A dial that loses a race is closed before its first byte.
        if !upload.is_empty() {
            check(&format!("{service}'s pod"), &upload, &payload(LENGTH));
        }
        for part in [service.as_bytes()].into_iter().chain(upload.chunks(LENGTH / 8)) {
            stream.write_all(part)?;
            thread::sleep(Duration::from_millis(15));
        }
        socket2::SockRef::from(&stream).set_linger(None)
    });
}

fn transfer(host: &Host, service: usize) -> io::Result<()> {
    let (name, cluster_ip, _) = SERVICES[service];
    let upload = payload(LENGTH);
    let mut download = Vec::new();
    let mut stream = host.connect(&format!("{cluster_ip}:443"))?;
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    stream.set_read_timeout(Some(TRANSFER_TIMEOUT)).and(stream.set_write_timeout(Some(TRANSFER_TIMEOUT)))?;
    stream.write_all(&upload)?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut download)?;
    check(&format!("{}, calling {name},", host.name), &download, &[name.as_bytes(), &upload].concat());
    Ok(())
}

fn check(who: &str, received: &[u8], expected: &[u8]) {
    if received != expected {
        let right = received.iter().zip(expected).take_while(|(one, other)| one == other).count();
        VIOLATIONS.lock().unwrap().push(format!(
            "{who} got a clean end after {} of {} bytes, the first {right} of them right",
            received.len(),
            expected.len()
        ));
    }
}

fn expect(result: Result<String, String>, wanted: &str) -> Result<(), String> {
    holds(result?, |answer| answer == wanted).map(drop)
}

const LENGTH: usize = 96 << 10;
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(8);
