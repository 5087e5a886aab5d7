//! Reading the server's name from the start of a TLS connection.

use rustls::server::Acceptor;

/// Takes a connection's first bytes, however they are split into reads and records.
#[derive(Default)]
pub(crate) struct Hello {
    acceptor: Acceptor,
    received: Vec<u8>,
}

impl Hello {
    /// The name, once the ClientHello is whole; empty if it has none. After a name or an error, call it no more.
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

    /// Everything that was fed, for the backend.
    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.received
    }
}

const NOT_TLS: &str = "it did not begin with a TLS ClientHello";
const MAX_BYTES: usize = 16 << 10;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Without its record's header.
    fn client_hello(name: &'static str) -> Vec<u8> {
        let config = hookway_certs::unverified_client(None).unwrap();
        let mut bytes = Vec::new();
        rustls::ClientConnection::new(config, name.try_into().unwrap()).unwrap().write_tls(&mut bytes).unwrap();
        bytes.split_off(5)
    }

    fn in_records(message: &[u8], size: usize) -> Vec<u8> {
        message
            .chunks(size)
            .flat_map(|part| [&[22, 3, 1], &(part.len() as u16).to_be_bytes()[..], part].concat())
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_name_is_found_however_the_hello_is_split(record in 1..300usize, read in 1..300usize) {
            let (sent, mut hello) = (in_records(&client_hello("Hook.demo.svc"), record), Hello::default());
            let name = sent.chunks(read).find_map(|part| hello.feed(part).unwrap());
            prop_assert_eq!((name.as_deref(), hello.into_bytes()), (Some("hook.demo.svc"), sent));
        }
    }

    #[test]
    fn what_is_no_hello_is_refused_and_a_name_may_be_missing() {
        assert_eq!(Hello::default().feed(b"GET / HTTP/1.1\r\n\r\n"), Err(NOT_TLS));
        assert_eq!(Hello::default().feed(&in_records(&client_hello("10.0.0.1"), 999)), Ok(Some(String::new())));
        let endless = in_records(&[&[1, 0, 0xff, 0xff][..], &[0; MAX_BYTES]].concat(), 999);
        assert_eq!(Hello::default().feed(&endless), Err("its ClientHello is too large"));
    }
}
