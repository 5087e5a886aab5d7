//! The API server's EgressSelectorConfiguration.

use std::path::PathBuf;

use hookway_base::files::FileError;
use hookway_base::yaml;
use serde_json::Value;

use super::ApiServer;

/// How one kind of traffic leaves the API server. Paths are as this process finds them.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum EgressTransport {
    #[default]
    Direct,
    Socket {
        /// As the configuration spells it.
        name: String,
        path: PathBuf,
    },
    Listener {
        host: String,
        port: u16,
        ca: PathBuf,
        certificate: PathBuf,
        key: PathBuf,
    },
    /// In a way that the doctor cannot follow, for this reason.
    Unknown(String),
}

#[derive(Default)]
pub(crate) struct EgressSelections {
    /// For Services.
    pub(crate) cluster: EgressTransport,
    /// For webhooks that are given by URL.
    pub(crate) control_plane: EgressTransport,
}

impl EgressSelections {
    pub(crate) fn of(server: &ApiServer) -> Self {
        let Some(path) = server.flag("egress-selector-config-file").map(|path| server.file(path)) else {
            return Self::default();
        };
        let documents = yaml::read_text(&path)
            .and_then(|text| yaml::documents::<Value>(&text).map_err(|problem| FileError::new(&path, problem)))
            .map(|documents| Vec::from_iter(documents.into_iter().map(with_small_keys)));
        let selection = |names: &[&str]| match &documents {
            Err(error) => EgressTransport::Unknown(format!("its egress configuration cannot be read ({error})")),
            Ok(documents) => {
                let mut all = documents.iter().filter_map(|document| document["egressselections"].as_array()).flatten();
                let found =
                    all.find(|one| names.contains(&one["name"].as_str().unwrap_or_default().to_lowercase().as_str()));
                found.map_or(EgressTransport::Direct, |found| EgressTransport::of(&found["connection"], server))
            }
        };
        Self { cluster: selection(&["cluster"]), control_plane: selection(&["controlplane", "master"]) }
    }
}

impl EgressTransport {
    fn of(connection: &Value, server: &ApiServer) -> Self {
        let (uds, tcp) = (&connection["transport"]["uds"], &connection["transport"]["tcp"]);
        let file = |name: &str| server.file(tcp["tlsconfig"][name].as_str().unwrap_or_default());
        let url = tcp["url"].as_str().and_then(|url| url.parse::<hyper::Uri>().ok());
        match (connection["proxyprotocol"].as_str().unwrap_or_default(), uds["udsname"].as_str(), url) {
            ("Direct", ..) => Self::Direct,
            ("HTTPConnect", Some(name), _) => Self::Socket { name: name.into(), path: server.file(name) },
            ("HTTPConnect", None, Some(url)) => Self::Listener {
                host: url.host().unwrap_or_default().trim_matches(['[', ']']).into(),
                port: url.port_u16().unwrap_or(443),
                ca: file("cabundle"),
                certificate: file("clientcert"),
                key: file("clientkey"),
            },
            (protocol, ..) => Self::Unknown(format!("it dials through a {protocol} egress proxy")),
        }
    }

    pub(crate) fn is_hookways(&self) -> bool {
        matches!(self, Self::Socket { name, .. } if name.contains("hookway"))
    }

    /// `None` if there is no proxy to name.
    pub(crate) fn place(&self) -> Option<String> {
        match self {
            Self::Socket { name, .. } => Some(format!("the egress socket {name}")),
            Self::Listener { host, port, .. } => Some(format!("the egress proxy at {host}:{port}")),
            Self::Direct | Self::Unknown(_) => None,
        }
    }
}

/// Some distributions write the keys with capitals, which an API server that is not strict about them takes.
fn with_small_keys(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.into_iter().map(|(key, inner)| (key.to_lowercase(), with_small_keys(inner))).collect()
        }
        Value::Array(items) => items.into_iter().map(with_small_keys).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_in_any_case() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{"EgressSelections": [{"Name": "cluster", "Connection": {"ProxyProtocol": "HTTPConnect",
            "Transport": {"TCP": {"URL": "https://127.0.0.1:9345"}, "UDS": null}}}]}"#;
        std::fs::write(&file, text).unwrap();
        let flag = format!("--egress-selector-config-file={}", file.path().display());
        let server = ApiServer { arguments: vec![flag], ..ApiServer::default() };
        assert_eq!(EgressSelections::of(&server).cluster.place().unwrap(), "the egress proxy at 127.0.0.1:9345");
    }
}
