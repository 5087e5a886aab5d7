//! A DNS client for tests, and a mock upstream resolver.

use std::io::{self, Read, Write};
use std::net::{IpAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

pub use hickory_proto::op::Message;
use hickory_proto::op::{Query, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{Name, RData, Record, RecordType};

use crate::host::Host;

/// The address on which Hookway answers DNS by default.
pub const SERVER: &str = "127.0.0.153:53";

/// Queries the host's Hookway over UDP, and returns the reply's [`summary`].
pub fn over_udp(host: &Host, name: &str, record_type: &str) -> String {
    summary(ask(host, SERVER, &query(name, record_type)))
}

/// Sends several queries to the host's Hookway on one TCP connection, and returns each reply's [`summary`].
pub fn over_tcp(host: &Host, questions: &[(&str, &str)]) -> Vec<String> {
    pipelined(host.connect(SERVER).unwrap(), questions).collect()
}

/// Sends one UDP query to `server`. The socket is connected, so a reply from another address is ignored.
pub fn ask(host: &Host, server: &str, query: &[u8]) -> io::Result<Message> {
    host.on(|| {
        let socket = UdpSocket::bind(if server.starts_with('[') { "[::]:0" } else { "0.0.0.0:0" })?;
        let mut reply = vec![0; 4096];
        socket.connect(server)?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        socket.send(query)?;
        let length = socket.recv(&mut reply)?;
        Ok(Message::from_vec(&reply[..length]).unwrap())
    })
}

/// Sends all the queries at once, and yields each reply's [`summary`] as it arrives.
pub fn pipelined<S: Read + Write>(mut stream: S, questions: &[(&str, &str)]) -> impl Iterator<Item = String> + use<S> {
    stream
        .write_all(&questions.iter().flat_map(|(name, wanted)| framed(&query(name, wanted))).collect::<Vec<_>>())
        .unwrap();
    (0..questions.len()).map(move |_| summary(read_framed(&mut stream)))
}

/// Encodes a recursive query.
pub fn query(name: &str, record_type: &str) -> Vec<u8> {
    let mut message = Message::query();
    message
        .add_query(Query::query(Name::from_ascii(name).unwrap(), record_type.parse().unwrap()))
        .metadata
        .recursion_desired = true;
    message.to_vec().unwrap()
}

/// Describes a reply by its code and its answers, such as `NoError 10.96.0.50`, or says why there was none. CNAMEs come
/// first, and the other answers are sorted.
pub fn summary(reply: io::Result<Message>) -> String {
    let reply = match reply {
        Ok(reply) => reply,
        Err(error) => return error.to_string(),
    };
    let text = |record: &Record| match &record.data {
        // Priorities, weights and an SOA's timers are each server's own choice.
        RData::SRV(srv) => format!(" {}:{}", srv.target, srv.port),
        RData::SOA(soa) => format!(" {}", soa.mname),
        other => format!(" {other}"),
    };
    let mut answers: Vec<_> =
        reply.answers.iter().map(|record| (record.record_type() != RecordType::CNAME, text(record))).collect();
    answers.sort();
    format!("{:?}{}", reply.metadata.response_code, answers.into_iter().map(|(_, text)| text).collect::<String>())
}

/// A mock resolver on UDP and TCP port 53.
///
/// A name's first label chooses the reply: `missing` gets NXDOMAIN, `big` an answer that is too big for UDP, `brief` a
/// TTL of one second, and `broken` SERVFAIL. Any other name gets the resolver's own address, with a TTL of a minute.
pub struct Upstream {
    asked: Arc<Mutex<Vec<ReceivedQuery>>>,
}

struct ReceivedQuery {
    name: String,
    /// The client's UDP port, or 0 over TCP.
    port: u16,
    id: u16,
}

impl Upstream {
    pub fn start(host: &Host, ip: &str) -> Self {
        let socket = host.on(|| UdpSocket::bind((ip, 53))).unwrap();
        let listener = host.listen(&format!("{ip}:53"));
        let asked = Arc::<Mutex<Vec<_>>>::default();
        let ip = ip.parse().unwrap();
        let log = asked.clone();
        let respond = move |query: Message, port: u16| {
            let name = query.queries[0].name.to_string();
            log.lock().unwrap().push(ReceivedQuery { name, port, id: query.metadata.id });
            resolve(query, ip, port == 0).to_vec().unwrap()
        };
        let over_tcp = respond.clone();
        thread::spawn(move || {
            let mut query = [0; 4096];
            while let Ok((length, client)) = socket.recv_from(&mut query) {
                let _ = socket.send_to(&respond(Message::from_vec(&query[..length]).unwrap(), client.port()), client);
            }
        });
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let _ = read_framed(&mut stream).and_then(|query| stream.write_all(&framed(&over_tcp(query, 0))));
            }
        });
        Self { asked }
    }

    /// The port and ID of each query whose name contains `text`.
    pub fn queries_for(&self, text: &str) -> Vec<(u16, u16)> {
        self.asked
            .lock()
            .unwrap()
            .iter()
            .filter(|query| query.name.contains(text))
            .map(|query| (query.port, query.id))
            .collect()
    }
}

fn resolve(query: Message, own: IpAddr, is_tcp: bool) -> Message {
    let Query { name, query_type, .. } = query.queries[0].clone();
    let mut reply = query.into_response();
    let text = name.to_string();
    let record = |ttl, ip: IpAddr| Record::from_rdata(name.clone(), ttl, ip.into());
    let label = if text.ends_with(".arpa.") { "missing" } else { text.split('.').next().unwrap() };
    reply.metadata.recursion_available = true;
    match label {
        "broken" => reply.metadata.response_code = ResponseCode::ServFail,
        "missing" => reply.metadata.response_code = ResponseCode::NXDomain,
        _ if query_type != RecordType::A => {}
        "big" if is_tcp => reply.answers.extend((0..200).map(|last| record(60, [192, 0, 2, last].into()))),
        "big" => reply.metadata.truncation = true,
        _ => reply.answers.push(record(if label == "brief" { 1 } else { 60 }, own)),
    }
    if reply.answers.is_empty() {
        reply.add_authority(Record::from_rdata(
            Name::root(),
            60,
            RData::SOA(SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, 60)),
        ));
    }
    reply
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

fn read_framed(stream: &mut impl Read) -> io::Result<Message> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| Message::from_vec(&message).unwrap())
}
