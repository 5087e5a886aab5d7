//! Asking a host's Hookway for names.

use std::io::{self, Read, Write};
use std::net::UdpSocket;
use std::time::Duration;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::Name;

use crate::host::Host;

pub const SERVER: &str = "127.0.0.153:53";

/// The code and the answers, such as `NoError 10.96.0.50`, or why there was no reply.
pub fn over_udp(host: &Host, name: &str, record_type: &str) -> String {
    summary(host.on(|| {
        let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0")?, vec![0; 4096]);
        socket.connect(SERVER)?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        socket.send(&query(name, record_type))?;
        let length = socket.recv(&mut reply)?;
        Ok(reply[..length].to_vec())
    }))
}

/// Sends all the queries on one connection before it reads any reply.
pub fn over_tcp(host: &Host, questions: &[(&str, &str)]) -> Vec<String> {
    let mut stream = host.connect(SERVER).unwrap();
    for (name, record_type) in questions {
        let query = query(name, record_type);
        stream.write_all(&[&u16::try_from(query.len()).unwrap().to_be_bytes(), query.as_slice()].concat()).unwrap();
    }
    let mut read_reply = || {
        let mut length = [0; 2];
        stream.read_exact(&mut length)?;
        let mut reply = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut reply).map(|()| reply)
    };
    questions.iter().map(|_| summary(read_reply())).collect()
}

fn query(name: &str, record_type: &str) -> Vec<u8> {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), record_type.parse().unwrap()));
    message.to_vec().unwrap()
}

fn summary(reply: io::Result<Vec<u8>>) -> String {
    let reply = match reply {
        Ok(bytes) => Message::from_vec(&bytes).unwrap(),
        Err(error) => return error.to_string(),
    };
    let answers: String = reply.answers.iter().map(|record| format!(" {}", record.data)).collect();
    format!("{:?}{answers}", reply.metadata.response_code)
}
