//! Reading the API server's EgressSelectorConfiguration, which can send its calls through a proxy.

use std::path::{Path, PathBuf};

use hookway_base::files::{FileError, read_text};
use hookway_base::yaml;
use serde_json::Value;

use super::settings::ApiServer;

/// The transport for each kind of traffic that a webhook call can be.
#[derive(Default)]
pub(crate) struct EgressSelections {
    /// The transport for calls to Services.
    pub(crate) cluster: EgressTransport,
    /// The transport for calls to webhooks that are configured by URL.
    pub(crate) control_plane: EgressTransport,
}

/// How one kind of traffic leaves the API server. Its paths are those at which this process finds the files.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum EgressTransport {
    /// The API server dials the destination itself.
    #[default]
    Direct,
    /// It sends an HTTP CONNECT to a Unix socket.
    Socket {
        /// The socket's path as the configuration spells it.
        name: String,
        path: PathBuf,
    },
    /// It sends an HTTP CONNECT over TCP, with mutual TLS.
    Listener {
        host: String,
        port: u16,
        /// The name that the proxy's certificate must have. It is `tlsServerName`, or else the host.
        server_name: String,
        ca: PathBuf,
        certificate: PathBuf,
        key: PathBuf,
    },
    /// The doctor cannot dial as the API server does, for the given reason.
    Unsupported(String),
}

impl EgressSelections {
    /// Reads the file that `--egress-selector-config-file` names. Without that flag, all traffic is direct.
    pub(crate) fn read(server: &ApiServer) -> Self {
        let Some(path) = server.flag("egress-selector-config-file") else { return Self::default() };
        let documents = match read_documents(&server.host_path(path)) {
            Ok(documents) => documents,
            Err(error) => return Self::unsupported(format!("its egress configuration cannot be read ({error})")),
        };
        let transport_for = |names: &[&str]| {
            let selections = documents.iter().filter_map(|document| document["egressselections"].as_array());
            for selection in selections.flatten() {
                let name = selection["name"].as_str().unwrap_or_default().to_lowercase();
                if names.contains(&name.as_str()) {
                    return EgressTransport::parse(&selection["connection"], server);
                }
            }
            EgressTransport::Direct
        };
        // `master` is the former name of `controlplane`.
        Self { cluster: transport_for(&["cluster"]), control_plane: transport_for(&["controlplane", "master"]) }
    }

    pub(crate) fn unsupported(reason: String) -> Self {
        let transport = EgressTransport::Unsupported(reason);
        Self { cluster: transport.clone(), control_plane: transport }
    }
}

impl EgressTransport {
    /// Whether this is a Unix socket whose path suggests that Hookway serves it.
    pub(crate) fn is_hookways_socket(&self) -> bool {
        matches!(self, Self::Socket { name, .. } if name.contains("hookway"))
    }

    /// Names the egress proxy for a message. It is `None` if there is no proxy that the doctor can dial.
    pub(crate) fn proxy_name(&self) -> Option<String> {
        match self {
            Self::Socket { name, .. } => Some(format!("the egress socket {name}")),
            Self::Listener { host, port, .. } => Some(format!("the egress proxy at {host}:{port}")),
            Self::Direct | Self::Unsupported(_) => None,
        }
    }

    fn parse(connection: &Value, server: &ApiServer) -> Self {
        let protocol = connection["proxyprotocol"].as_str().unwrap_or_default();
        let socket_name = connection["transport"]["uds"]["udsname"].as_str();
        let tcp = &connection["transport"]["tcp"];
        let url = tcp["url"].as_str().and_then(|url| url.parse::<hyper::Uri>().ok());
        let tls_file = |key: &str| server.host_path(tcp["tlsconfig"][key].as_str().unwrap_or_default());
        let server_name = tcp["tlsconfig"]["tlsservername"].as_str().filter(|name| !name.is_empty());
        match (protocol, socket_name, url) {
            ("Direct", ..) => Self::Direct,
            ("HTTPConnect", Some(name), _) => Self::Socket { name: name.into(), path: server.host_path(name) },
            ("HTTPConnect", None, Some(url)) => Self::Listener {
                host: host_of(&url).into(),
                server_name: server_name.unwrap_or(host_of(&url)).into(),
                port: url.port_u16().unwrap_or(443),
                ca: tls_file("cabundle"),
                certificate: tls_file("clientcert"),
                key: tls_file("clientkey"),
            },
            _ => Self::Unsupported(format!("it dials through a {protocol} egress proxy")),
        }
    }
}

fn host_of(url: &hyper::Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn read_documents(path: &Path) -> Result<Vec<Value>, FileError> {
    let documents = yaml::parse(&read_text(path)?).map_err(|error| FileError::new(path, error.to_string()))?;
    Ok(documents.into_iter().map(with_lowercase_keys).collect())
}

/// Some distributions capitalise the keys, and an API server that does not decode the file strictly accepts that.
fn with_lowercase_keys(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.into_iter().map(|(key, inner)| (key.to_lowercase(), with_lowercase_keys(inner))).collect()
        }
        Value::Array(items) => items.into_iter().map(with_lowercase_keys).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_are_read_in_any_case() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{"EgressSelections": [{"Name": "cluster", "Connection": {"ProxyProtocol": "HTTPConnect",
            "Transport": {"TCP": {"URL": "https://127.0.0.1:9345"}, "UDS": null}}}]}"#;
        std::fs::write(&file, text).unwrap();
        let server = ApiServer::for_test(&format!("--egress-selector-config-file={}", file.path().display()), &[]);
        assert_eq!(EgressSelections::read(&server).cluster.proxy_name().unwrap(), "the egress proxy at 127.0.0.1:9345");
    }

    #[test]
    fn the_proxys_certificate_must_have_the_tls_server_name_or_else_the_host() {
        for (tls_config, expected) in [(json!({"tlsServerName": "proxy.test"}), "proxy.test"), (json!({}), "fd00::1")] {
            let tcp = json!({"url": "https://[fd00::1]:8131", "tlsConfig": tls_config});
            let connection = with_lowercase_keys(json!({"proxyProtocol": "HTTPConnect", "transport": {"tcp": tcp}}));
            let transport = EgressTransport::parse(&connection, &ApiServer::default());
            assert!(matches!(transport, EgressTransport::Listener { server_name, .. } if server_name == expected));
        }
    }
}
