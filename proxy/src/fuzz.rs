//! The bodies of the fuzz targets. A test runs their seeds, which include every failure that fuzzing has found.

use std::sync::LazyLock;

use futures_util::FutureExt;
use hookway_certs::Authority;

use crate::inbound::egress::request;
use crate::inbound::sni::ClientHelloParser;
use crate::io::destination::Destination;
use crate::tunnel::protocol::{self, Echo, Enrolment, Probe};

/// Checks that the destination of a parsed CONNECT request can be printed and parsed again with the same port, and that
/// no reason for a refusal can end its status line early.
pub fn connect(bytes: &[u8]) {
    if let Ok(Some(request)) = request::parse(bytes) {
        assert!(bytes.ends_with(&request.pipelined));
        let reparsed = request.destination.to_string().parse::<Destination>();
        assert_eq!(reparsed.map(|destination| destination.port), Ok(request.destination.port));
    }
    assert_eq!(request::error_response(502, &String::from_utf8_lossy(bytes)).matches('\n').count(), 4);
}

/// Checks that the SNI does not depend on how a ClientHello is split into reads. The first byte is the size of a read.
pub fn client_hello(bytes: &[u8]) {
    let Some((size, bytes)) = bytes.split_first() else { return };
    let read = |size: usize| {
        let mut parser = ClientHelloParser::default();
        bytes.chunks(size).find_map(|part| parser.feed(part).transpose()).and_then(Result::ok)
    };
    assert_eq!(read(usize::from(*size) + 1), read(usize::MAX));
}

/// Checks that no message from a tunnel's peer causes a panic, and that no CSR in an enrolment does.
pub fn enrolment(bytes: &[u8]) {
    static AUTHORITY: LazyLock<Authority> = LazyLock::new(|| Authority::in_memory().expect("a key can be made"));
    let _ = protocol::read::<Probe>(&mut &*bytes).now_or_never();
    let _ = protocol::read::<Echo>(&mut &*bytes).now_or_never();
    if let Some(Ok(Enrolment { request, .. })) = protocol::read(&mut &*bytes).now_or_never() {
        let _ = AUTHORITY.issue_agent(&request, "spiffe://cluster.local/node/node-1", AUTHORITY.root.validity);
    }
}

#[test]
fn the_seeds_pass() {
    for (target, run) in [("connect", connect as fn(&[u8])), ("client_hello", client_hello), ("enrolment", enrolment)] {
        for seed in hookway_base::fuzz_seeds(target) {
            run(&seed);
        }
    }
}
