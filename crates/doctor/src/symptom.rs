//! Recognising the cause of a failed call in an error message from the API server or from an egress proxy.
//!
//! These messages come from Go's libraries, Kubernetes and Konnectivity, which give no code to match on instead.

use crate::finding::Code;
use crate::problem::{Problem, ProxyCause};
use crate::refusal;

/// Makes the problem that `message` describes. If the message is not recognised, the problem has `default_code`.
pub(crate) fn problem_from_message(message: &str, default_code: Code, evidence: String) -> Problem {
    let code = classify(message);
    // If the call should not have gone to `HTTPS_PROXY`, it does not matter why a gateway refused to dial that proxy.
    if code != Some(Code::ProxyEnv)
        && let Some(problem) = refusal::problem_from_status_line(message, evidence.clone())
    {
        return problem;
    }
    // Konnectivity's is the only message in `SYMPTOMS` with this code.
    let proxy_cause = if code == Some(Code::AgentMissing) { Some(ProxyCause::NoKonnectivityAgent) } else { None };
    Problem { proxy_cause, ..Problem::new(code.unwrap_or(default_code), evidence) }
}

fn classify(message: &str) -> Option<Code> {
    let message = message.to_lowercase();
    let symptom = SYMPTOMS.iter().find(|(phrases, _)| phrases.iter().all(|phrase| message.contains(phrase)));
    symptom.map(|(_, code)| *code)
}

/// Each code with the phrases, in lower case, that must all be in the message. The first match wins.
const SYMPTOMS: &[(&[&str], Code)] = &[
    (&["proxyconnect"], Code::ProxyEnv),
    (&["address is not allowed"], Code::OutsideNodeNetwork),
    (&[": endpoints \"", "not found"], Code::NoEndpoints),
    (&["no agent available"], Code::AgentMissing),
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
];

#[cfg(test)]
mod tests {
    use hookway_cluster::status::RefusalCode;

    use super::*;

    const CALL: &str =
        r#"failed calling webhook "a": failed to call webhook: Post "https://a.b.svc:443/?timeout=10s": "#;

    #[test]
    fn the_cause_is_found_inside_the_api_servers_message() {
        let out_of_date = "tls: x509: certificate has expired or is not yet valid: current time";
        for (cause, code) in [
            ("context deadline exceeded", Some(Code::ConnectTimeout)),
            ("Address is not allowed", Some(Code::OutsideNodeNetwork)),
            ("proxyconnect tcp: dial tcp 10.0.0.9:3128: connect: connection refused", Some(Code::ProxyEnv)),
            ("dial tcp: lookup a.b.svc on 10.0.0.2:53: read udp: connection refused", Some(Code::HostDns)),
            (&format!("{out_of_date} 1 is before 2"), Some(Code::TlsNotYetValid)),
            (&format!("{out_of_date} 2 is after 1"), Some(Code::TlsExpired)),
            (r#"endpoints "a" not found"#, Some(Code::NoEndpoints)),
            ("something new", None),
        ] {
            assert_eq!(classify(&format!("{CALL}{cause}")), code, "{cause}");
        }
    }

    #[test]
    fn a_gateways_refusal_is_found_inside_the_api_servers_message() {
        let refusal = "proxy error from /run/hookway/egress.sock while dialing 10.96.0.50:443, \
                       code 503: 503 hookway: the cluster has not been read yet; see /readyz";
        let problem = problem_from_message(&format!("{CALL}{refusal}"), Code::BadReply, String::new());
        assert_eq!(problem.code, Code::ConnectRefused);
        assert_eq!(problem.proxy_cause, Some(ProxyCause::Hookway(RefusalCode::NotSynced)));

        let message = format!("{CALL}proxyconnect tcp: {refusal}");
        assert_eq!(problem_from_message(&message, Code::BadReply, String::new()).code, Code::ProxyEnv);
    }
}
