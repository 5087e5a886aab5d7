//! Runs etcd and kube-apiserver in the lab.

use std::process::Command;

use nix::sys::signal::Signal;
use rcgen::{KeyPair, PKCS_RSA_SHA256};

use crate::host::Host;
use crate::kubectl::Kubectl;
use crate::lab::{self, Lab, repository_file};
use crate::pki::{Identity, Pki};
use crate::process::Process;
use crate::wait::eventually;

/// The settings that decide how an API server dials webhooks.
#[derive(Clone, Copy, Default)]
pub struct ApiServerOptions {
    pub egress: Egress,
    /// Whether it dials a Service's endpoints rather than its ClusterIP (`--enable-aggregator-routing`).
    pub aggregator_routing: bool,
}

/// Where the API server sends its `cluster` traffic.
#[derive(Clone, Copy, Default)]
pub enum Egress {
    /// Straight to the destination, with no egress selector.
    #[default]
    Direct,
    /// To Hookway's egress socket.
    Socket,
    /// To port 8131 of its own host, with the certificates in the lab's directory `egress-client`.
    Listener,
}

/// A kube-apiserver. It listens on 0.0.0.0:443, the port that most webhook Services have too.
pub struct ApiServer {
    pub host: Host,
    /// kubectl with an administrator's credentials.
    pub kubectl: Kubectl,
    command: Command,
    process: Process,
}

impl Lab {
    /// Starts an API server and waits for it. All of a lab's API servers are one cluster.
    pub fn api_server(&self, host: &Host, options: ApiServerOptions) -> ApiServer {
        self.api_server_with(host, options, |command| command)
    }

    /// Starts an API server and waits for it. `adjust` can add flags or variables to its command.
    pub fn api_server_with(
        &self,
        host: &Host,
        options: ApiServerOptions,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> ApiServer {
        let is_first = !std::path::Path::new(&self.path("pki/tokens.key")).exists();
        if is_first {
            let tokens = KeyPair::generate_for(&PKCS_RSA_SHA256).unwrap();
            self.write("pki/tokens.key", tokens.serialize_pem());
            self.write("pki/tokens.pub", tokens.public_key_pem());
            self.restart_etcd();
        }
        let names = [&host.ip.to_string(), "10.96.0.1", "kubernetes.default.svc"];
        let serving = self.pki.issue("kube-apiserver", Some("system:masters"), &names);
        let mut command = host.command("kube-apiserver");
        command.args([
            format!("--etcd-servers={ETCD}"),
            format!("--advertise-address={}", host.ip),
            format!("--tls-cert-file={}", serving.certificate_file),
            format!("--tls-private-key-file={}", serving.key_file),
            format!("--kubelet-client-certificate={}", serving.certificate_file),
            format!("--kubelet-client-key={}", serving.key_file),
            format!("--client-ca-file={}", self.pki.ca_file),
            format!("--service-account-key-file={}", self.path("pki/tokens.pub")),
            format!("--service-account-signing-key-file={}", self.path("pki/tokens.key")),
            format!("--enable-aggregator-routing={}", options.aggregator_routing),
        ]);
        command.args([
            "--bind-address=0.0.0.0",
            "--secure-port=443",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
            "--authorization-mode=Node,RBAC",
        ]);
        let selector = match options.egress {
            Egress::Direct => None,
            Egress::Socket => Some(repository_file("deploy/egress-selector.yaml")),
            Egress::Listener => {
                let shipped = std::fs::read_to_string(repository_file("deploy/egress-selector-tcp.yaml")).unwrap();
                Some(self.write("egress.yaml", shipped.replace("/etc/kubernetes/hookway", &self.path("egress-client"))))
            }
        };
        command.args(selector.map(|path| format!("--egress-selector-config-file={path}")));
        let kubectl = Kubectl::new(host, self.kubeconfig(host, "admin", Some("system:masters")));
        let process = Process::spawn(&format!("kube-apiserver-{}", host.name), adjust(&mut command));
        let server = ApiServer { host: host.clone(), kubectl, command, process };
        server.wait_until_ready();
        if is_first {
            server.kubectl.apply(&crate::objects::namespace("demo"));
            server.kubectl.must(&format!("apply -f {}", repository_file("deploy/rbac.yaml")));
        }
        server
    }

    /// The flags by which an API server tells aggregated APIs who is calling.
    pub fn front_proxy_flags(&self) -> [String; 4] {
        let ca = Pki::new("front-proxy");
        let client = ca.issue("front-proxy-client", None, &[]);
        [
            format!("--requestheader-client-ca-file={}", ca.ca_file),
            format!("--proxy-client-cert-file={}", client.certificate_file),
            format!("--proxy-client-key-file={}", client.key_file),
            "--requestheader-username-headers=X-Remote-User".into(),
        ]
    }

    /// Writes a kubeconfig for `user` at the API server on `host`, and returns its path.
    pub fn kubeconfig(&self, host: &Host, user: &str, group: Option<&str>) -> String {
        self.kubeconfig_of(host, &self.pki.issue(user, group, &[]))
    }

    /// The kubeconfig that the kubelet of `node` has.
    pub fn kubelet_kubeconfig(&self, api: &ApiServer, node: &str) -> String {
        self.kubeconfig(&api.host, &format!("system:node:{node}"), Some("system:nodes"))
    }

    /// Writes a kubeconfig for `identity` at the API server on `host`, and returns its path.
    pub fn kubeconfig_of(&self, host: &Host, identity: &Identity) -> String {
        let config = serde_json::json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
            "clusters": [{"name": "lab", "cluster": {
                "server": format!("https://{}", host.ip),
                "certificate-authority": self.pki.ca_file,
            }}],
            "users": [{"name": "user", "user": {
                "client-certificate": identity.certificate_file,
                "client-key": identity.key_file,
            }}],
        });
        self.write(
            &format!(
                "{}.{}.kubeconfig",
                identity.key_file.trim_start_matches(lab::LAB_DIR).trim_start_matches('/'),
                host.name
            ),
            config.to_string(),
        )
    }

    /// Kills etcd if it is running, and starts it on the data that it had.
    pub fn restart_etcd(&self) {
        let mut running = self.etcd.lock().unwrap();
        *running = None;
        let mut etcd = Command::new("etcd");
        etcd.args(["--data-dir", &self.path("etcd"), "--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]);
        // With one member there is no election to wait for, and names need a resolver that the lab lacks.
        etcd.args(["--heartbeat-interval=20", "--election-timeout=100", "--listen-peer-urls=http://127.0.0.1:2380"]);
        *running = Some(Process::spawn("etcd", etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64")));
        eventually("etcd", || std::net::TcpStream::connect(ETCD.trim_start_matches("http://")));
    }
}

impl ApiServer {
    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Kills the API server and starts it again, without waiting for it to be ready.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&format!("kube-apiserver-{}", self.host.name), &mut self.command);
    }

    pub fn wait_until_ready(&self) {
        eventually("the API server to listen", || self.host.connect(&format!("{}:443", self.host.ip)));
        eventually("the API server to be ready", || self.kubectl.run("get --raw /readyz"));
    }
}

pub(crate) const ETCD: &str = "http://10.0.0.1:2379";
