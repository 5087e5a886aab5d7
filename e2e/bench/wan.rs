//! Measures the tunnel on a link with a round trip of 100 ms, under CUBIC, which most distributions use.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::sync_channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use hookway_e2e::{Host, Lab, eventually, output};

use crate::client::{Dialer, micros, round_trip};
use crate::row::Target::{self, AtLeast, AtMost};
use crate::row::{Row, median};
use crate::run::Run;
use crate::{pod, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let _link = LongLink::insert(&host, &worker);
    let _pod = pod::start(&worker);
    let _tunnel = proxy::gateway_and_agent(lab, run, &host, &worker, &proxy::manifests(lab, &worker));
    let [calls, transfers, plain] = [proxy::WEBHOOK, proxy::SERVICE, pod::ADDRESS].map(|to| Dialer::Tcp(to.into()));
    host.on(|| {
        eventually("a connection to the pod", || calls.call());
        if run.wants("connect") {
            let times = run.rounds(&[&calls, &plain], |dialer| median(&dialer.new_calls()) / 1e3);
            let row = Row::new("At 100 ms, a call on a new connection", "ms", &times[0], Target::None);
            run.record(row.beside("plain TCP", &times[1]));
        }
        if run.wants("bulk") {
            let rates = run.rounds(&[&transfers, &plain], |dialer| steady_rate(dialer));
            run.record(
                Row::new("At 100 ms, one download", "MB/s", &rates[0], AtLeast(0.8)).beside("plain TCP", &rates[1]),
            );
        }
        if run.wants("beside-bulk") {
            host.drop_incoming("iifname eth0 numgen random mod 100 < 1");
            let times = run.rounds(&[2, 0], |count| transfers.beside_bulk(*count, |_| call_time(&calls)));
            let row = Row::new("At 100 ms and 1% loss, a call beside two downloads", "ms", &times[0], AtMost(1.5));
            run.record(row.beside("itself unloaded", &times[1]));
        }
    });
}

/// The download rate in megabytes a second, once slow start is over.
fn steady_rate(dialer: &Dialer) -> f64 {
    dialer.beside_bulk(1, |received| {
        sleep(Duration::from_secs(2));
        let (before, start) = (received.load(Relaxed), Instant::now());
        sleep(Duration::from_secs(2));
        (received.load(Relaxed) - before) as f64 / micros(start)
    })
}

/// The median time of calls on a pooled connection, in milliseconds. None may take as long as a webhook's usual timeout.
fn call_time(dialer: &Dialer) -> f64 {
    let stream = dialer.call().unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let time = |_| {
        let start = Instant::now();
        round_trip(&stream).expect("a call failed");
        micros(start) / 1e3
    };
    median(&(0..21).map(time).collect::<Vec<_>>())
}

/// A delay of each frame between a worker and the rest of the lab, which loses none. Not every kernel has netem.
///
/// A `vde_plug` at each end turns the frames of a tap device into a stream of bytes, and back.
struct LongLink([Child; 2]);

impl LongLink {
    fn insert(host: &Host, worker: &Host) -> Self {
        let script = format!(
            "ip link add far up type bridge; ip link set {} master far
             ip tuntap add far-tap mode tap; ip link set far-tap txqueuelen 30000 master far up
             ip tuntap add near-tap mode tap; ip link set near-tap txqueuelen 30000 master lab up",
            worker.name
        );
        output(Command::new("sh").args(["-ec", &script])).unwrap();
        for (from, to) in [(host, worker), (worker, host)] {
            from.sh(&format!("ip route add {} dev eth0 congctl cubic", to.ip));
        }
        let [mut near, mut far] = ["tap://near-tap", "tap://far-tap"]
            .map(|tap| Command::new("vde_plug").arg(tap).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        copy_with_delay(near.stdout.take().unwrap(), far.stdin.take().unwrap());
        copy_with_delay(far.stdout.take().unwrap(), near.stdin.take().unwrap());
        Self([near, far])
    }
}

fn copy_with_delay(mut from: ChildStdout, mut to: ChildStdin) {
    let (sender, receiver) = sync_channel(50_000);
    spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + ONE_WAY_DELAY, buffer[..length].to_vec()));
        }
    });
    spawn(move || {
        receiver.into_iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        })
    });
}

impl Drop for LongLink {
    fn drop(&mut self) {
        for program in &mut self.0 {
            let _ = program.kill().and_then(|()| program.wait());
        }
    }
}

const ONE_WAY_DELAY: Duration = Duration::from_millis(50);
