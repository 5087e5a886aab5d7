//! Reads the SNI from the ClientHello at the start of a TLS connection, without answering it.

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

/// The start of a TLS connection.
pub(super) struct ReceivedHello {
    /// The SNI, in lower case. It is empty if the client sent none.
    pub(super) server_name: String,
    /// Every byte that has been read from the client, which the upstream must be sent first.
    pub(super) bytes: Vec<u8>,
}

/// Reads from `stream` until it has a whole ClientHello. An error is the reason to close the connection.
pub(super) async fn read(stream: &mut TcpStream) -> Result<ReceivedHello, &'static str> {
    let mut parser = ClientHelloParser::default();
    let mut buffer = [0; 2048];
    loop {
        let Ok(length @ 1..) = stream.read(&mut buffer).await else { return Err("it left before its ClientHello") };
        if let Some(server_name) = parser.feed(&buffer[..length])? {
            return Ok(ReceivedHello { server_name, bytes: parser.received });
        }
    }
}

/// An incremental parser of a ClientHello, which may be split in any way into reads and TLS records.
#[derive(Default)]
pub(crate) struct ClientHelloParser {
    acceptor: Acceptor,
    received: Vec<u8>,
}

impl ClientHelloParser {
    /// Takes the connection's next bytes. Once the ClientHello is whole, this returns its SNI in lower case, or an
    /// empty string if it has none. It must not be called again after that, or after an error.
    pub(crate) fn feed(&mut self, mut bytes: &[u8]) -> Result<Option<String>, &'static str> {
        self.received.extend_from_slice(bytes);
        while !bytes.is_empty() {
            self.acceptor.read_tls(&mut bytes).map_err(|_| NOT_TLS)?;
            if let Some(accepted) = self.acceptor.accept().map_err(|_| NOT_TLS)? {
                return Ok(Some(accepted.client_hello().server_name().unwrap_or_default().to_lowercase()));
            }
        }
        if self.received.len() > MAX_BYTES { Err("its ClientHello is too large") } else { Ok(None) }
    }
}

const NOT_TLS: &str = "it did not begin with a TLS ClientHello";
const MAX_BYTES: usize = 16 << 10;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Returns a ClientHello message for `name`, without the header of its TLS record.
    fn client_hello(name: &'static str) -> Vec<u8> {
        let config = hookway_certs::unverified_client(None).unwrap();
        let mut bytes = Vec::new();
        rustls::ClientConnection::new(config, name.try_into().unwrap()).unwrap().write_tls(&mut bytes).unwrap();
        bytes.split_off(5)
    }

    /// Wraps a handshake message in TLS records of at most `size` bytes each.
    fn in_records(message: &[u8], size: usize) -> Vec<u8> {
        let mut records = Vec::new();
        for fragment in message.chunks(size) {
            // The content type "handshake", and the record version.
            records.extend([22, 3, 1]);
            records.extend((fragment.len() as u16).to_be_bytes());
            records.extend(fragment);
        }
        records
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(8),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_sni_is_found_however_the_client_hello_is_split(record_size in 1..300usize, read_size in 1..300usize) {
            let sent = in_records(&client_hello("Hook.demo.svc"), record_size);
            let mut parser = ClientHelloParser::default();
            let name = sent.chunks(read_size).find_map(|part| parser.feed(part).unwrap());
            prop_assert_eq!(name.as_deref(), Some("hook.demo.svc"));
            prop_assert_eq!(parser.received, sent);
        }
    }

    #[test]
    fn anything_but_a_client_hello_is_refused_and_the_sni_may_be_missing() {
        let parse = |bytes: &[u8]| ClientHelloParser::default().feed(bytes);
        assert_eq!(parse(b"GET / HTTP/1.1\r\n\r\n"), Err(NOT_TLS));
        assert_eq!(parse(&in_records(&client_hello("10.0.0.1"), 999)), Ok(Some(String::new())));
        let endless = in_records(&[&[1, 0, 0xff, 0xff][..], &[0; MAX_BYTES]].concat(), 999);
        assert_eq!(parse(&endless), Err("its ClientHello is too large"));
    }
}
