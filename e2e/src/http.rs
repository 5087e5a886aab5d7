//! Just enough blocking HTTP/1.1 for the lab's clients and webhooks.

use std::io::{self, Read, Write};

/// An HTTP response.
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

/// Encodes a request or response with a JSON body. `start` is its first line and any further headers.
pub(crate) fn message(start: &str, body: &str) -> String {
    format!("{start}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// Reads one request or response, and returns its first line and its body. The head is read a byte at a time, so that
/// nothing after the message is consumed.
pub(crate) fn read_message(stream: &mut impl Read) -> io::Result<(String, String)> {
    let head = read_until(stream, "\r\n\r\n")?;
    let length = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    if head.to_lowercase().contains("transfer-encoding: chunked") {
        body = read_chunks(stream)?;
    }
    Ok((head.lines().next().unwrap_or_default().into(), String::from_utf8_lossy(&body).into()))
}

fn read_chunks(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let length = u64::from_str_radix(read_until(stream, "\r\n")?.trim_end(), 16).map_err(io::Error::other)?;
        stream.take(length).read_to_end(&mut body)?;
        read_until(stream, "\r\n")?;
        if length == 0 {
            return Ok(body);
        }
    }
}

fn read_until(stream: &mut impl Read, end: &str) -> io::Result<String> {
    let mut text = Vec::new();
    while !text.ends_with(end.as_bytes()) {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        text.extend(byte);
    }
    Ok(String::from_utf8_lossy(&text).into())
}
