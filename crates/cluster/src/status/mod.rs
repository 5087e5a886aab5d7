//! The document that the admin server serves at `/status`.
//!
//! The roles fill in these types, and `hookway status`, the doctor and the installer read them, so a renamed field
//! cannot go unnoticed on either side. The JSON keys are released, and may only be added to.
//!
//! The reader may be of another release than the server. A missing key therefore takes its default, and an unknown one
//! is ignored. Times are RFC 3339 text, because a certificate can expire later than a `Timestamp` can hold.

mod codes;
mod proxy;
mod replicas;
mod shield;
mod status_line;
mod writes;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use self::codes::{CallRoute, DialFailure, FailureCode, PathKind, RefusalCode};
pub use self::proxy::{
    AgentStatus, ConnectedAgent, GatewayConnection, LimitStatus, ProxyStatus, RecentRefusal, WebhookFailure,
    WebhookStatus,
};
pub use self::replicas::{EjectionReason, EjectionStatus, PodStatus, ReplyStatus};
pub use self::shield::ShieldStatus;
pub use self::status_line::STATUS_LINE_MARKER;
pub use self::writes::RefusedWrite;
pub(crate) use self::writes::record_call;
use crate::suspension::Suspension;

/// The state of one Hookway process. A part is `None` if the process has no role that uses it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    /// The name of the host or pod.
    pub host: Option<String>,
    /// The values of `--role`. Hookway always has one, so if this is empty, some other program answered.
    pub roles: Vec<String>,
    pub ready: bool,
    /// What keeps the process from being ready, in the lines that `/readyz` gives.
    pub missing: Vec<String>,
    /// The writes to the cluster that are failing. They do not affect `ready`.
    pub refused_writes: Vec<RefusedWrite>,
    /// The cluster's suspended webhooks. It is `None` unless the process is a gateway that has read them.
    pub suspensions: Option<Vec<Suspension>>,
    /// Whether capture is on. The first release does not send this key.
    pub captures: Option<bool>,
    /// The address or socket path of each listener, by the listener's name.
    pub listeners: BTreeMap<String, String>,
    /// How long any watch of this process has been out of touch with the API server, or 0 while all are working.
    ///
    /// `cluster` has the same figure, but a process that is only an injector or an agent has watches and no `cluster`.
    /// The first release does not send this key.
    pub data_age_seconds: u64,
    pub cluster: Option<ClusterStatus>,
    /// The certificates of the tunnel, the injector and DNS over TLS.
    pub certificates: Option<CertificateStatus>,
    /// The certificates of the egress listener, which has a CA of its own.
    pub egress_certificates: Option<CertificateStatus>,
    pub proxy: Option<ProxyStatus>,
    pub agent: Option<AgentStatus>,
    pub injector: Option<InjectorStatus>,
    /// Every gateway of the cluster that has a Lease. It is `None` until the Leases have been read.
    pub gateways: Option<Vec<GatewayMember>>,
    /// Every injector of the cluster whose Lease is current. It is `None` until the Leases have been read.
    pub injectors: Option<Vec<InjectorMember>>,
}

impl Status {
    /// The address on which this process answers DNS over UDP and TCP, if it does.
    pub fn dns_address(&self) -> Option<SocketAddr> {
        self.listeners.get("dns")?.parse().ok()
    }
}

/// The size and the age of the process's snapshot of the cluster.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    /// How long the watches have been out of touch with the API server. It is 0 while they are working.
    pub data_age_seconds: u64,
    pub services: usize,
    pub endpoint_slices: usize,
    pub nodes: usize,
}

/// The public details of a CA, and of the certificate that it issued to this process.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateStatus {
    /// The fingerprint of the root that signs.
    pub ca: String,
    pub ca_expires: String,
    pub leaf_expires: String,
    /// The fingerprints of the trusted roots. There are two during a rotation.
    pub trusts: Vec<String>,
    /// The phase of the CA's rotation. It is `None` if the operator supplies the certificates.
    pub rotation: Option<String>,
}

/// The sidecar definitions that this process's injector has loaded.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct InjectorStatus {
    /// The names of the definitions. A team's own definition appears as `namespace/name`.
    pub definitions: Vec<String>,
    /// What is wrong with the files and ConfigMaps that could not be loaded.
    pub problems: Vec<String>,
    /// A hash of the definitions, by which hosts can tell whether they would inject the same sidecars.
    pub fingerprint: Option<String>,
}

/// A gateway of the cluster, as its Lease describes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewayMember {
    pub host: String,
    /// The address that agents dial.
    pub address: Option<String>,
    /// Whether the Lease has not yet expired.
    pub live: bool,
    pub renewed_seconds_ago: u64,
}

/// An injector of the cluster, as its Lease describes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct InjectorMember {
    pub host: String,
    /// The hash of its definitions.
    pub fingerprint: Option<String>,
    /// Whether its definitions differ from this process's. It is `None` if either has no fingerprint.
    pub differs: Option<bool>,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Asserts that `current` has every key of `released`, with the same value.
    fn assert_holds(current: &Value, released: &Value, path: &str) {
        match (current, released) {
            (Value::Object(current), Value::Object(released)) => {
                for (key, value) in released {
                    let found = current.get(key).unwrap_or_else(|| panic!("{path}.{key} is lost"));
                    assert_holds(found, value, &format!("{path}.{key}"));
                }
            }
            (Value::Array(current), Value::Array(released)) if current.len() == released.len() => {
                for (found, value) in current.iter().zip(released) {
                    assert_holds(found, value, &format!("{path}[]"));
                }
            }
            _ => assert_eq!(current, released, "{path}"),
        }
    }

    #[test]
    fn what_the_released_binary_served_is_read_and_written_whole() {
        for process in ["agent", "ca-dir", "gateway"] {
            let text = std::fs::read_to_string(format!("../../e2e/fixtures/b101926/{process}/status.json")).unwrap();
            let released: Value = serde_json::from_str(&text).unwrap();
            let status = Status::deserialize(&released).unwrap();
            assert_holds(&serde_json::to_value(status).unwrap(), &released, process);
        }
    }

    #[test]
    fn keys_and_codes_of_a_later_release_do_not_make_the_rest_unreadable() {
        let later = json!({
            "ready": true,
            "weather": "fine",
            "proxy": {
                "refusals": [{"code": "a-new-code", "dialFailures": ["a-new-failure"]}],
                "webhooks": [{"path": "a-new-path", "lastError": {"code": "a-new-code"}}],
            },
        });
        let status = Status::deserialize(&later).unwrap();
        assert!(status.ready);
        let proxy = status.proxy.unwrap();
        assert_eq!(proxy.refusals[0].code, RefusalCode::Unknown);
        assert_eq!(proxy.refusals[0].dial_failures, [DialFailure::Other]);
        assert_eq!(proxy.webhooks[0].path, Some(PathKind::Unknown));
    }
}
