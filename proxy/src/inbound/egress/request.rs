//! The CONNECT request, and the reply that refuses one.

use bytes::Bytes;
use hookway_base::text::printable_ascii;

use crate::io::destination::Destination;

#[derive(Debug, PartialEq)]
pub(crate) struct Connect {
    pub(crate) destination: Destination,
    /// What the client sent after its request, without waiting for the reply.
    pub(crate) early: Bytes,
}

/// The status and reason for a request that cannot be read.
#[derive(Debug, PartialEq)]
pub(crate) struct Rejection(pub(crate) u16, pub(crate) &'static str);

impl Rejection {
    pub(crate) const TOO_SLOW: Self = Self(408, "the request did not arrive in time");
    const TOO_LARGE: Self = Self(431, "the request is too large");
}

/// `None` if more bytes are needed. The Host header is ignored: the API server always sends 127.0.0.1.
pub(crate) fn parse(received: &[u8]) -> Result<Option<Connect>, Rejection> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(&received[..received.len().min(MAX_BYTES)]) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if received.len() < MAX_BYTES => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(Rejection::TOO_LARGE),
        Err(_) => return Err(Rejection(400, "expected an HTTP/1.1 CONNECT; use proxyProtocol: HTTPConnect")),
    };
    if request.method != Some("CONNECT") {
        return Err(Rejection(405, "only CONNECT is served here"));
    }
    let destination = request.path.and_then(|target| target.parse().ok());
    let destination = destination.ok_or(Rejection(400, "the target of a CONNECT must be host:port"))?;
    Ok(Some(Connect { destination, early: Bytes::copy_from_slice(&received[length..]) }))
}

/// The reason goes in the status line, because that is the only part that the API server shows.
pub(crate) fn refusal(status: u16, reason: &str) -> String {
    let reason = printable_ascii(reason, MAX_REASON);
    format!("HTTP/1.1 {status} hookway: {reason}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
}

const MAX_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const MAX_REASON: usize = 500;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_api_servers_request_is_read_however_it_is_split() {
        let request = b"CONNECT [fd00::1]:443 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n";
        assert!((0..request.len()).all(|length| parse(&request[..length]) == Ok(None)));
        let expected = Connect { destination: "[fd00::1]:443".parse().unwrap(), early: Bytes::from_static(b"hi") };
        assert_eq!(parse(&[request.as_slice(), b"hi"].concat()), Ok(Some(expected)));
    }

    #[test]
    fn other_requests_are_rejected() {
        let status = |request: &str| parse(request.as_bytes()).unwrap_err().0;
        assert_eq!(status("GET / HTTP/1.1\r\n\r\n"), 405);
        assert_eq!(status("PRI * HTTP/2.0\r\n\r\n"), 400);
        assert_eq!(status("CONNECT hook HTTP/1.1\r\n\r\n"), 400);
        assert_eq!(status(&format!("CONNECT a:1 HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(MAX_BYTES))), 431);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_reason_breaks_out_of_the_status_line(reason in "(\r\n|[\\x00-\\xff\u{2028}]|X: y){0,300}") {
            let reply = refusal(503, &reason);
            let mut headers = [httparse::EMPTY_HEADER; 4];
            let mut parsed = httparse::Response::new(&mut headers);
            prop_assert_eq!(parsed.parse(reply.as_bytes()), Ok(httparse::Status::Complete(reply.len())));
            prop_assert_eq!(parsed.headers.len(), 2);
            prop_assert!(parsed.reason.unwrap().starts_with("hookway: "));
        }
    }
}
