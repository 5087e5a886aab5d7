//! What the relay's controller adds to other people's Services. Hookway's own routing and DNS leave it out.

/// On a Service, with the value `true`.
pub const ANNOTATION: &str = "hookway.dev/relay";
/// On an object that calls Services: the original of each port that was changed, by `namespace/name:port`, as JSON.
pub const RECORD: &str = "hookway.dev/relayed";
/// The label and its value on the controller's EndpointSlices.
pub const MANAGED_BY: (&str, &str) = ("endpointslice.kubernetes.io/managed-by", "relay.hookway.dev");
/// With the number of the port that it stands for, the name of an added port.
pub const PORT_PREFIX: &str = "hookway-relay-";

/// The port that an added port of this name stands for.
pub fn original_port(name: &str) -> Option<u16> {
    name.strip_prefix(PORT_PREFIX)?.parse().ok()
}

/// `json` with those marks changed, for a snapshot that should show what the API server dials.
pub fn unmarked(json: &str) -> String {
    json.replace(PORT_PREFIX, "relayed-").replace(MANAGED_BY.1, "relay")
}
