//! Telling a gateway how the API server on its host makes its calls.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use hookway_base::host;
use hookway_cluster::callers::{ApiServerDialling, Egress};
use hookway_cluster::proxy_env::ProxyEnv;

use super::egress::{EgressSelections, EgressTransport};
use super::settings::ApiServer;

impl ApiServer {
    /// How this API server dials, as seen by a gateway that has this egress `socket` and this egress `listener`.
    pub fn dialling(mut self, socket: Option<&Path>, listener: Option<SocketAddr>) -> ApiServerDialling {
        // A gateway lacks the capability to look into the process, so the manifest or the unit has to stand in.
        if self.is_environment_unreadable
            && let Some(defined) = self.definition.as_deref().and_then(|path| Self::from_file(path).ok())
        {
            self.variables = defined.variables;
            self.mounts = defined.mounts;
        }
        let selections = EgressSelections::read(&self);
        ApiServerDialling {
            uid: self.uid,
            dials_endpoints: self.dials_endpoints(),
            is_in_pod: self.is_static_pod(),
            services: classify(&selections.cluster, socket, listener),
            urls: classify(&selections.control_plane, socket, listener),
            proxy_env: ProxyEnv::read("HTTPS_PROXY", |name| self.variable(name).map(Into::into)),
        }
    }
}

fn classify(transport: &EgressTransport, socket: Option<&Path>, listener: Option<SocketAddr>) -> Egress {
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    match transport {
        EgressTransport::Direct => Egress::Direct,
        EgressTransport::Socket { name, path } => match identity(path) {
            Ok(theirs) if socket.and_then(|ours| identity(ours).ok()) == Some(theirs) => Egress::Gateway,
            // A gateway in a pod does not see the host's files, so another proxy's socket may only seem to be missing.
            Err(error) if error.kind() == io::ErrorKind::NotFound && transport.is_hookways_socket() => {
                Egress::MissingSocket(name.clone())
            }
            _ => Egress::Other,
        },
        EgressTransport::Listener { host, port, .. } => {
            let ip = if host == "localhost" { "127.0.0.1" } else { host };
            let is_ours =
                ip.parse().is_ok_and(|ip| host::is_served_by(listener.as_slice(), SocketAddr::new(ip, *port)));
            if is_ours { Egress::Gateway } else { Egress::Other }
        }
        EgressTransport::Unsupported(_) => Egress::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_is_the_gateways_only_if_it_is_the_same_file() {
        let dir = tempfile::tempdir().unwrap();
        let [ours, link, other, missing] = ["ours", "link", "other", "hookway.sock"].map(|name| dir.path().join(name));
        fs::write(&ours, "").unwrap();
        fs::write(&other, "").unwrap();
        std::os::unix::fs::symlink(&ours, &link).unwrap();
        let egress = |path: &Path| {
            classify(
                &EgressTransport::Socket { name: path.display().to_string(), path: path.into() },
                Some(&ours),
                None,
            )
        };
        assert_eq!(egress(&link), Egress::Gateway);
        assert_eq!(egress(&other), Egress::Other);
        assert_eq!(egress(&missing), Egress::MissingSocket(missing.display().to_string()));
    }
}
