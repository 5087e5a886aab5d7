//! Small proxies on a host's loopback. Each leads to a fixed address whatever it is asked for, so a client that names
//! an unreachable server can succeed only by using it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_e2e::Host;

/// Starts the proxies, on the ports that the cases name. Port 8001 must serve the API over plain HTTP.
pub(super) fn start(host: &Host) {
    serve(host, 1080, |client, _| socks(client, false));
    serve(host, 1081, |client, _| socks(client, true));
    serve(host, 3128, |client, _| http(client, false));
    serve(host, 3129, |client, _| http(client, true));
    serve(host, 8429, throttle);
}

/// Handles each connection in a thread. `handle` also gets the number of earlier connections.
fn serve(host: &Host, port: u16, handle: fn(TcpStream, usize) -> io::Result<()>) {
    let listener = host.listen(&format!("127.0.0.1:{port}"));
    let accept = move || {
        for (number, client) in listener.incoming().flatten().enumerate() {
            thread::spawn(move || handle(client, number));
        }
    };
    host.on(|| drop(thread::spawn(accept)));
}

fn socks(mut client: TcpStream, needs_password: bool) -> io::Result<()> {
    let method = if needs_password { 2 } else { 0 };
    if !receive(&mut client)?.get(2..).is_some_and(|offered| offered.contains(&method)) {
        return client.write_all(b"\x05\xff");
    }
    client.write_all(&[5, method])?;
    if needs_password {
        if receive(&mut client)? != b"\x01\x02me\x03p@s" {
            return client.write_all(b"\x01\x01");
        }
        client.write_all(b"\x01\x00")?;
    }
    receive(&mut client)?;
    client.write_all(b"\x05\x00\x00\x01\0\0\0\0\0\0")?;
    splice(client, TLS_API, b"")
}

/// Like Squid, this refuses a tunnel to the port of plain HTTP.
fn http(mut client: TcpStream, needs_password: bool) -> io::Result<()> {
    let request = receive(&mut client)?;
    let text = String::from_utf8_lossy(&request);
    if needs_password && !text.contains(&format!("Basic {}", BASE64_STANDARD.encode("me:p@s"))) {
        client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
    } else if text.contains(" http://") {
        splice(client, PLAIN_API, &request)
    } else if text.starts_with("CONNECT ") && !text.contains(":80 ") {
        client.write_all(b"HTTP/1.0 200 Connection established\r\n\r\n")?;
        splice(client, TLS_API, b"")
    } else {
        client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n")
    }
}

/// Answers every other connection with a 429.
fn throttle(mut client: TcpStream, number: usize) -> io::Result<()> {
    if number % 2 == 1 {
        return splice(client, PLAIN_API, b"");
    }
    receive(&mut client)?;
    client.write_all(b"HTTP/1.1 429 Busy\r\nRetry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
}

/// Reads one message. On loopback, a short one arrives whole.
fn receive(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut buffer = [0; 4096];
    let length = client.read(&mut buffer)?;
    Ok(buffer[..length].to_vec())
}

fn splice(client: TcpStream, address: &str, first: &[u8]) -> io::Result<()> {
    let mut server = TcpStream::connect(address)?;
    server.write_all(first)?;
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Both)
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(&server, &client));
        copy(&client, &server)
    })
}

const TLS_API: &str = "10.0.0.11:443";
const PLAIN_API: &str = "127.0.0.1:8001";
