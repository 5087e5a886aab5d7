//! Measures what timing a webhook's calls adds to a round trip through the tunnel.

use std::io::{Read, Write};
use std::net::TcpStream;

use hookway_e2e::{Lab, Pki, eventually, holds};
use rustls::ClientConnection;

use crate::affinity::pin_each_host;
use crate::client::times;
use crate::row::Target::AtMost;
use crate::row::{Row, median};
use crate::run::Run;
use crate::{pod, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let _pod = pod::start(&worker);
    let [gateway, _agent] = proxy::gateway_and_agent(lab, run, &host, &worker, &proxy::manifests(lab, &worker));
    let rounds = host.on(|| {
        // Both connections go to the same webhook, and the gateway does not time HTTP/2.
        let streams = ["http/1.1", "h2"].map(|protocol| eventually("the pod", || open(lab, protocol)));
        let mut request = [0; 1024];
        request[..RECORD_HEADER.len()].copy_from_slice(&RECORD_HEADER);
        // The cost is far less than the machine's drift, so the two take turns at every round trip.
        let time = |stream: &TcpStream| times(1, || echo(stream, &request).unwrap())[0];
        let round = |(): &()| (0..ROUND_TRIPS).map(|_| streams.each_ref().map(time)).collect::<Vec<_>>();
        pin_each_host([&host, &worker], || run.rounds(&[()], round).concat())
    });
    let timed = || gateway.metric("hookway_webhook_calls_total", &["answered"]) as usize;
    eventually("every call to be timed", || holds(timed(), |timed| *timed == (rounds.len() + 1) * ROUND_TRIPS));
    let [with, without] = [0, 1].map(|side| {
        rounds.iter().map(|pairs| median(&pairs.iter().map(|pair| pair[side]).collect::<Vec<_>>())).collect::<Vec<_>>()
    });
    let row = Row::new("Call, 1 KiB round trip, timed", "µs", &with, AtMost(1.03));
    run.record(row.beside("not timed", &without));
}

/// Opens a connection that looks to the gateway like one to a webhook, although the pod only echoes.
fn open(lab: &Lab, protocol: &str) -> std::io::Result<TcpStream> {
    let mut config = (*Pki::client_trusting(&lab.pki.ca_file)).clone();
    config.alpn_protocols = vec![protocol.into()];
    let mut hello = Vec::new();
    ClientConnection::new(config.into(), "hook.demo.svc".try_into().unwrap()).unwrap().write_tls(&mut hello)?;
    let stream = TcpStream::connect(proxy::WEBHOOK)?;
    stream.set_nodelay(true)?;
    echo(&stream, &hello).map(|()| stream)
}

fn echo(mut stream: &TcpStream, message: &[u8]) -> std::io::Result<()> {
    stream.write_all(message)?;
    stream.read_exact(&mut vec![0; message.len()])
}

/// The header of a TLS record of application data that takes 1 KiB in all.
const RECORD_HEADER: [u8; 5] = [23, 3, 3, 3, 251];
const ROUND_TRIPS: usize = 1000;
