//! Reading the cause out of an error that an API server or an egress proxy worded.

use crate::finding::Code;

pub(crate) fn classify(error: &str) -> Option<Code> {
    let error = error.to_lowercase();
    SYMPTOMS.iter().find(|(words, _)| words.iter().all(|word| error.contains(word))).map(|(_, code)| *code)
}

pub(crate) const NO_KONNECTIVITY_AGENT: &str = "no agent available";

/// Each cause with words that all appear in its error. The first match wins.
const SYMPTOMS: &[(&[&str], Code)] = &[
    (&["proxyconnect"], Code::ProxyEnv),
    (&["address is not allowed"], Code::OutsideNodeNetwork),
    (&[": endpoints \"", "not found"], Code::NoEndpoints),
    (&["needs an agent"], Code::AgentMissing),
    (&[NO_KONNECTIVITY_AGENT], Code::AgentMissing),
    (&["cannot route to service with clusterip"], Code::ServiceType),
    (&["unsupported service type"], Code::ServiceType),
    (&["unable to load root certificates"], Code::CaBundleEmpty),
    (&["x509:", "not yet valid", " is before "], Code::TlsNotYetValid),
    (&["x509:", "has expired"], Code::TlsExpired),
    (&["x509:", "unknown authority"], Code::TlsUnknownCa),
    (&["x509:", "valid for"], Code::TlsWrongName),
    (&["x509:", "common name"], Code::TlsWrongName),
    (&["x509:", "ip sans"], Code::TlsWrongName),
    (&["tls handshake timeout"], Code::MtuBlackHole),
    (&["tls:"], Code::TlsHandshake),
    (&["x509:"], Code::TlsHandshake),
    (&["http response to https client"], Code::TlsHandshake),
    (&["expected webhook response of"], Code::ReviewVersion),
    (&["expected response.uid"], Code::ReviewVersion),
    (&["invalid webhook response"], Code::BadReply),
    (&["could not find the requested resource"], Code::BadReply),
    (&["dial tcp", "lookup "], Code::HostDns),
    (&["network is unreachable"], Code::NoRoute),
    (&["no route to host"], Code::NoRoute),
    (&["connection refused"], Code::ConnectRefused),
    (&["connection reset"], Code::ConnectRefused),
    (&[": eof"], Code::ConnectRefused),
    (&["deadline exceeded"], Code::ConnectTimeout),
    (&["timeout exceeded"], Code::ConnectTimeout),
    (&["i/o timeout"], Code::ConnectTimeout),
    (&["timed out"], Code::ConnectTimeout),
    (&["no answer in"], Code::ConnectTimeout),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_found_behind_the_wrapping() {
        let call = r#"failed calling webhook "a": failed to call webhook: Post "https://a.b.svc:443/?timeout=10s": "#;
        for (cause, code) in [
            ("context deadline exceeded", Some(Code::ConnectTimeout)),
            ("Address is not allowed", Some(Code::OutsideNodeNetwork)),
            ("proxyconnect tcp: dial tcp 10.0.0.9:3128: connect: connection refused", Some(Code::ProxyEnv)),
            ("dial tcp: lookup a.b.svc on 10.0.0.2:53: read udp: connection refused", Some(Code::HostDns)),
            (
                "tls: x509: certificate has expired or is not yet valid: current time 1 is before 2",
                Some(Code::TlsNotYetValid),
            ),
            (
                "tls: x509: certificate has expired or is not yet valid: current time 2 is after 1",
                Some(Code::TlsExpired),
            ),
            (r#"endpoints "a" not found"#, Some(Code::NoEndpoints)),
            ("something new", None),
        ] {
            assert_eq!(classify(&format!("{call}{cause}")), code, "{cause}");
        }
    }
}
