//! Parses a CONNECT request, and formats the response that refuses one.

use bytes::Bytes;
use hookway_base::text::printable_ascii;
use hookway_cluster::status::STATUS_LINE_MARKER;

use crate::io::destination::Destination;

/// A complete CONNECT request.
#[derive(Debug, PartialEq)]
pub(crate) struct ConnectRequest {
    pub(crate) destination: Destination,
    /// The bytes that the client sent after its request, without waiting for the response.
    pub(crate) pipelined: Bytes,
}

/// Why a client's bytes are not a usable CONNECT request.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum InvalidRequest {
    #[error("expected an HTTP/1.1 CONNECT; use proxyProtocol: HTTPConnect")]
    NotHttp1,
    #[error("only CONNECT is served here")]
    NotConnect,
    #[error("the target of a CONNECT must be host:port")]
    BadDestination,
    #[error("the request is too large")]
    TooLarge,
    #[error("the request did not arrive in time")]
    TimedOut,
}

impl InvalidRequest {
    /// The HTTP status with which the request is refused.
    pub(super) fn http_status(&self) -> u16 {
        match self {
            Self::NotHttp1 | Self::BadDestination => 400,
            Self::NotConnect => 405,
            Self::TimedOut => 408,
            Self::TooLarge => 431,
        }
    }
}

/// Parses the bytes that have been received so far, and returns `None` if more are needed.
///
/// The Host header is ignored, because the API server always sends 127.0.0.1.
pub(crate) fn parse(received: &[u8]) -> Result<Option<ConnectRequest>, InvalidRequest> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(&received[..received.len().min(MAX_BYTES)]) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if received.len() < MAX_BYTES => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(InvalidRequest::TooLarge),
        Err(_) => return Err(InvalidRequest::NotHttp1),
    };
    if request.method != Some("CONNECT") {
        return Err(InvalidRequest::NotConnect);
    }
    let destination = request.path.and_then(|path| path.parse().ok()).ok_or(InvalidRequest::BadDestination)?;
    Ok(Some(ConnectRequest { destination, pipelined: Bytes::copy_from_slice(&received[length..]) }))
}

/// Returns the response that refuses a request. The reason goes in the status line, because that is the only part that
/// the API server shows to its user.
pub(crate) fn error_response(status: u16, reason: &str) -> String {
    let reason = printable_ascii(reason, MAX_REASON_LENGTH);
    format!("HTTP/1.1 {status}{STATUS_LINE_MARKER}{reason}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
}

const MAX_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const MAX_REASON_LENGTH: usize = 500;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_api_servers_request_is_read_however_it_is_split() {
        let request = b"CONNECT [fd00::1]:443 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n";
        assert!((0..request.len()).all(|length| parse(&request[..length]) == Ok(None)));
        let destination = "[fd00::1]:443".parse().unwrap();
        let expected = ConnectRequest { destination, pipelined: Bytes::from_static(b"hi") };
        assert_eq!(parse(&[request.as_slice(), b"hi"].concat()), Ok(Some(expected)));
    }

    #[test]
    fn other_requests_are_rejected() {
        let status = |request: &str| parse(request.as_bytes()).unwrap_err().http_status();
        assert_eq!(status("GET / HTTP/1.1\r\n\r\n"), 405);
        assert_eq!(status("PRI * HTTP/2.0\r\n\r\n"), 400);
        assert_eq!(status("CONNECT hook HTTP/1.1\r\n\r\n"), 400);
        assert_eq!(status(&format!("CONNECT a:1 HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(MAX_BYTES))), 431);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_reason_breaks_out_of_the_status_line(reason in "(\r\n|[\\x00-\\xff\u{2028}]|X: y){0,300}") {
            let reply = error_response(503, &reason);
            let mut headers = [httparse::EMPTY_HEADER; 4];
            let mut parsed = httparse::Response::new(&mut headers);
            prop_assert_eq!(parsed.parse(reply.as_bytes()), Ok(httparse::Status::Complete(reply.len())));
            prop_assert_eq!(parsed.headers.len(), 2);
            prop_assert!(parsed.reason.unwrap().starts_with("hookway: "));
        }
    }
}
