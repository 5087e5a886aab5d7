//! Just enough blocking HTTP/1.1 for the lab's clients and webhooks.

use std::io::{self, Read, Write};

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

/// Sends one request, such as `GET /readyz`, and reads its reply.
pub fn exchange(mut stream: impl Read + Write, request: &str, body: &str) -> io::Result<Reply> {
    stream.write_all(message(&format!("{request} HTTP/1.1\r\nHost: lab"), body).as_bytes())?;
    let (first_line, body) = read_message(&mut stream)?;
    let status = first_line.split(' ').nth(1).and_then(|code| code.parse().ok()).ok_or(io::ErrorKind::InvalidData)?;
    Ok(Reply { status, body })
}

pub(crate) fn message(start: &str, body: &str) -> String {
    format!("{start}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// The first line and the body. It reads a byte at a time, so as to take nothing that follows.
pub(crate) fn read_message(stream: &mut impl Read) -> io::Result<(String, String)> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    let head = String::from_utf8_lossy(&head);
    let length = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    Ok((head.lines().next().unwrap_or_default().into(), String::from_utf8_lossy(&body).into()))
}
