//! Writing the NetworkPolicy that does the shield's job where its rules do not work.
//!
//! Kubernetes always lets a node reach its own pods, so a policy that admits nobody to a port still admits the agent.

use std::collections::BTreeSet;

use serde_json::json;

use super::targets::ShieldedService;

/// A policy that closes the guarded ports of the Service's pods, as YAML. It is `None` if there is no selector.
///
/// A policy can only allow, so this one lists every other port.
pub(super) fn for_service(shielded: &ShieldedService<'_>) -> Option<String> {
    if shielded.selector.is_empty() {
        return None;
    }
    let key = &shielded.service.key;
    // JSON is YAML too, and keeps the names and labels text.
    let metadata = json!({"namespace": key.namespace(), "name": format!("{}-shield", key.name())});
    let selector = json!({"matchLabels": shielded.selector});
    let closed = shielded.targets.iter().map(|target| target.address.port()).collect();
    let open = ranges_without(&closed).into_iter();
    let tcp: String =
        open.map(|(first, last)| format!("    - {{protocol: TCP, port: {first}, endPort: {last}}}\n")).collect();
    Some(format!(
        "apiVersion: networking.k8s.io/v1\n\
         kind: NetworkPolicy\n\
         metadata: {metadata}\n\
         spec:\n  \
           podSelector: {selector}\n  \
           policyTypes: [Ingress]\n  \
           ingress:\n  \
           - ports:\n\
         {tcp}    - {{protocol: UDP}}\n    - {{protocol: SCTP}}\n"
    ))
}

/// The first and the last port of each range that is left when the `closed` ports are taken out.
fn ranges_without(closed: &BTreeSet<u16>) -> Vec<(u32, u32)> {
    let mut ranges = Vec::new();
    let mut first = 1;
    for end in closed.iter().map(|port| u32::from(*port)).chain([1 << 16]) {
        if first < end {
            ranges.push((first, end - 1));
        }
        first = end + 1;
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_port_but_the_closed_ones_stays_open() {
        assert_eq!(ranges_without(&[9443].into()), [(1, 9442), (9444, 65535)]);
        assert_eq!(ranges_without(&[1, 80, 81, 83, 65535].into()), [(2, 79), (82, 82), (84, 65534)]);
    }
}
