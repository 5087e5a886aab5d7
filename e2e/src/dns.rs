//! Asking for names, and an upstream to forward them to.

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

pub const SERVER: &str = "127.0.0.153:53";

/// Asks the host's Hookway. The code and the answers, such as `NoError 10.96.0.50`, or why there was no reply.
pub fn over_udp(host: &Host, name: &str, record_type: &str) -> String {
    summary(ask(host, SERVER, &query(name, record_type)))
}

/// The same for several questions, on one connection.
pub fn over_tcp(host: &Host, questions: &[(&str, &str)]) -> Vec<String> {
    pipelined(host.connect(SERVER).unwrap(), questions).collect()
}

/// The socket is connected, so a reply from another address is not heard.
pub fn ask(host: &Host, server: &str, query: &[u8]) -> io::Result<Message> {
    host.on(|| {
        let (socket, mut reply) =
            (UdpSocket::bind(if server.starts_with('[') { "[::]:0" } else { "0.0.0.0:0" })?, vec![0; 4096]);
        socket.connect(server)?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        socket.send(query)?;
        let length = socket.recv(&mut reply)?;
        Ok(Message::from_vec(&reply[..length]).unwrap())
    })
}

/// Sends every query at once, and then gives the replies as they come.
pub fn pipelined<S: Read + Write>(mut stream: S, questions: &[(&str, &str)]) -> impl Iterator<Item = String> + use<S> {
    stream
        .write_all(&questions.iter().flat_map(|(name, wanted)| framed(&query(name, wanted))).collect::<Vec<_>>())
        .unwrap();
    (0..questions.len()).map(move |_| summary(read_framed(&mut stream)))
}

pub fn query(name: &str, record_type: &str) -> Vec<u8> {
    let mut message = Message::query();
    message
        .add_query(Query::query(Name::from_ascii(name).unwrap(), record_type.parse().unwrap()))
        .metadata
        .recursion_desired = true;
    message.to_vec().unwrap()
}

/// The answers are sorted, but for CNAMEs, which come first.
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
    format!("{:?}{}", reply.metadata.response_code, String::from_iter(answers.into_iter().map(|(_, text)| text)))
}

/// A resolver on UDP and TCP port 53. By its first label, a name is `missing`, `big` (too big for UDP), `brief` (for
/// one second) or `broken`. Any other has the resolver's own address, for a minute.
pub struct Upstream {
    /// Each name that it was asked, with the port and ID that it came with. The port is 0 over TCP.
    asked: Arc<Mutex<Vec<(String, u16, u16)>>>,
}

impl Upstream {
    pub fn start(host: &Host, ip: &str) -> Self {
        let (socket, listener) = (host.on(|| UdpSocket::bind((ip, 53))).unwrap(), host.listen(&format!("{ip}:53")));
        let (asked, ip) = (Arc::<Mutex<Vec<_>>>::default(), ip.parse().unwrap());
        let log = asked.clone();
        let respond = move |query: Message, port: u16| {
            log.lock().unwrap().push((query.queries[0].name.to_string(), port, query.metadata.id));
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
            .filter(|(name, ..)| name.contains(text))
            .map(|(_, port, id)| (*port, *id))
            .collect()
    }
}

fn resolve(query: Message, own: IpAddr, is_tcp: bool) -> Message {
    let (Query { name, query_type, .. }, mut reply) = (query.queries[0].clone(), query.into_response());
    let (text, record) = (name.to_string(), |ttl, ip: IpAddr| Record::from_rdata(name.clone(), ttl, ip.into()));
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
