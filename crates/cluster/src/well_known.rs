//! The names, ports and paths that several parts of Hookway must agree on.
//!
//! All of them are released: they are stored in clusters and on hosts, so none may change. A name that only one file
//! uses is defined in that file.

// Names that Kubernetes and other projects define.

/// The label by which an EndpointSlice names its Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// The label by which an EndpointSlice names the controller that writes it.
pub const SLICE_MANAGED_BY_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
/// The label that the API server puts on every namespace, with the namespace's name as its value.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// The label by which any object names the tool that manages it. Hookway's value is [`MANAGER`].
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
/// The namespace of the control plane's own objects.
pub const SYSTEM_NAMESPACE: &str = "kube-system";
/// The key of the Service through which pods reach the API server.
pub const KUBERNETES_SERVICE: &str = "default/kubernetes";
/// The label selector for the Leases that API servers keep in [`SYSTEM_NAMESPACE`].
pub const API_SERVER_LEASE_SELECTOR: &str = "apiserver.kubernetes.io/identity=kube-apiserver";
/// The ConfigMap in [`SYSTEM_NAMESPACE`] in which the API server publishes its client CAs and front proxy settings.
pub const AUTHENTICATION_CONFIG_MAP: &str = "extension-apiserver-authentication";
/// Leases, as RBAC names them.
pub const LEASES_RESOURCE: &str = "leases.coordination.k8s.io";
/// MutatingWebhookConfigurations, as RBAC names them.
pub const MUTATING_WEBHOOKS_RESOURCE: &str = "mutatingwebhookconfigurations.admissionregistration.k8s.io";
/// The port on which a kubelet listens, unless its Node says otherwise.
pub const KUBELET_PORT: u16 = 10250;
/// The prefix of the annotations that ask cert-manager to keep an object's `caBundle` up to date.
pub const CERT_MANAGER_INJECT_PREFIX: &str = "cert-manager.io/inject-";

// Hookway's own objects.

/// The namespace of Hookway's own objects, unless `--namespace` gives another.
pub const DEFAULT_NAMESPACE: &str = "hookway-system";
/// Hookway's name as a field manager, as a reporter of Events, and in [`MANAGED_BY_LABEL`].
pub const MANAGER: &str = "hookway";
/// The name of the injector's MutatingWebhookConfiguration.
pub const INJECTOR_REGISTRATION: &str = "hookway-injector";
/// The annotation on [`INJECTOR_REGISTRATION`] that says which kind of installation created it.
///
/// Its value is [`INSTALLED_BY_HOST`] or [`INSTALLED_BY_CHART`]. Neither kind takes over the other's registration.
pub const INSTALLED_BY_ANNOTATION: &str = "hookway.dev/installed-by";
/// The value of [`INSTALLED_BY_ANNOTATION`] for an installation on the control plane's hosts.
pub const INSTALLED_BY_HOST: &str = "host";
/// The value of [`INSTALLED_BY_ANNOTATION`] for an installation by the Helm chart.
pub const INSTALLED_BY_CHART: &str = "chart";

// Membership Leases.

/// The label that says which role a membership Lease is for.
pub const ROLE_LABEL: &str = "hookway.dev/role";
/// The value of [`ROLE_LABEL`] for a gateway.
pub const GATEWAY_ROLE: &str = "gateway";
/// The value of [`ROLE_LABEL`] for an injector.
pub const INJECTOR_ROLE: &str = "injector";
/// The value of [`ROLE_LABEL`] for a replica of the relay.
pub const RELAY_ROLE: &str = "relay";
/// The annotation that gives the address at which the Lease's gateway or relay can be dialled.
pub const ADDRESS_ANNOTATION: &str = "hookway.dev/address";
/// The annotation that gives the TLS server name by which agents should ask for the Lease's gateway, if it has its own.
pub const SERVER_NAME_ANNOTATION: &str = "hookway.dev/server-name";
/// The annotation that gives the version of the process that holds the Lease. The first release does not write it.
pub const VERSION_ANNOTATION: &str = "hookway.dev/version";
/// The annotation that gives the fingerprint of the sidecar definitions that the Lease's injector has loaded.
pub const DEFINITIONS_ANNOTATION: &str = "hookway.dev/definitions";

// What users put on their own objects.

/// The annotation by which a Service asks for the relay with `true`, or opts out of it with `false`.
pub const RELAY_ANNOTATION: &str = "hookway.dev/relay";
/// The annotation by which a pod or a namespace lists the sidecars that it wants.
pub const INJECT_ANNOTATION: &str = "hookway.dev/inject";

// What the relay's controller adds to users' objects.

/// The annotation in which the relay records the ports that it has changed in a webhook configuration, a CRD or an
/// APIService. Its value is a JSON object that maps `namespace/name:port` to the original port.
pub const RELAY_RECORD_ANNOTATION: &str = "hookway.dev/relayed";
/// The value of [`SLICE_MANAGED_BY_LABEL`] on the relay's EndpointSlices.
pub const RELAY_SLICE_MANAGER: &str = "relay.hookway.dev";
/// The prefix of the name of a port that the relay has added to a Service. The original port's number follows it.
pub const RELAY_PORT_PREFIX: &str = "hookway-relay-";

// Ports and paths on a host.

/// The admin server's port, unless `--admin-listen` gives another.
pub const DEFAULT_ADMIN_PORT: u16 = 15020;
/// The port of the admin server in the agent's unit and in the chart's DaemonSet.
pub const AGENT_ADMIN_PORT: u16 = 15021;
/// The port on which a gateway accepts tunnels, unless `--tunnel-listen` gives another.
pub const DEFAULT_TUNNEL_PORT: u16 = 15443;
/// The directory in which a process that runs as root keeps its state, unless `--state-dir` gives another.
pub const DEFAULT_STATE_DIR: &str = "/var/lib/hookway";
/// The directory that holds [`DEFAULT_EGRESS_SOCKET`]. An API server in a pod mounts it.
pub const RUNTIME_DIR: &str = "/run/hookway";
/// The Unix socket of the egress listener, unless a flag gives another.
pub const DEFAULT_EGRESS_SOCKET: &str = "/run/hookway/egress.sock";

/// The name of the port that the relay adds to a Service in order to stand in for the port `original`.
pub fn relay_port_name(original: u16) -> String {
    format!("{RELAY_PORT_PREFIX}{original}")
}

/// The original port's number, if `name` is one that [`relay_port_name`] gives.
pub fn parse_relay_port_name(name: &str) -> Option<u16> {
    name.strip_prefix(RELAY_PORT_PREFIX)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_prefix_and_a_number_make_a_relay_port_name() {
        assert_eq!(parse_relay_port_name(&relay_port_name(443)), Some(443));
        for name in ["https", "hookway-relay-", "hookway-relay-https", "my-hookway-relay-443"] {
            assert_eq!(parse_relay_port_name(name), None, "{name}");
        }
    }
}
