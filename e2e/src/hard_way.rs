//! A cluster of the kind that "Kubernetes the Hard Way" builds, as of its edition for Kubernetes 1.32.
//!
//! These traits of it matter to Hookway:
//!
//! - Certificates come from openssl, with RSA keys of 4096 bits. The API server's has no address of any host.
//! - Hosts find each other through `/etc/hosts`, where a host's own name resolves to 127.0.1.1.
//! - Kubeconfigs embed their certificates. The administrator's names 127.0.0.1, and a kubelet's names the server.
//! - The API server has no front proxy and no `--service-cluster-ip-range`. Services are therefore in 10.0.0.0/24, and
//!   the certificate lacks the ClusterIP of `kubernetes`. In the lab, that range is also the hosts' own network.

use crate::host::Host;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::machine::Machine;
use crate::openssl::CertificateSpec;
use crate::pki::Identity;
use crate::wait::eventually;

/// The certificates that the guide's reader makes on the jumpbox, from which the cluster's machines are set up.
pub struct HardWay<'a> {
    lab: &'a Lab,
    ca: Identity,
    api_server: Identity,
    service_accounts: Identity,
    /// The certificate of `node-1`, which its kubelet uses both as a client and as a server.
    pub kubelet: Identity,
}

impl<'a> HardWay<'a> {
    /// Makes the certificates, starts etcd, and leaves `admin.kubeconfig` in the machines' working directory.
    pub fn new(lab: &'a Lab) -> Self {
        let ca = rsa("/CN=CA", "basicConstraints=CA:TRUE\nkeyUsage=keyCertSign,cRLSign", "-sha512", None);
        let issue = |subject: &str, usages: &str, netscape_type: &str, more: &str| {
            let extensions = format!(
                "basicConstraints=CA:FALSE\nkeyUsage=critical,digitalSignature,keyEncipherment\n\
                 extendedKeyUsage={usages}\nnsCertType={netscape_type}\nnsComment=Made for a test\n{more}"
            );
            rsa(subject, &extensions, "-sha256", Some(&ca))
        };
        let both = "serverAuth,clientAuth";
        let admin = issue("/CN=admin/O=system:masters", "clientAuth", "client", "");
        let kubelet =
            issue("/CN=system:node:node-1/O=system:nodes", both, "client", "subjectAltName=DNS:node-1,IP:127.0.0.1");
        let api_server = issue("/CN=kubernetes", both, "client,server", API_SERVER_NAMES);
        let service_accounts = issue("/CN=service-accounts", "clientAuth", "client", "");
        lab.restart_etcd();
        let cluster = Self { lab, ca, api_server, service_accounts, kubelet };
        cluster.write_kubeconfig("home/admin.kubeconfig", "127.0.0.1", &admin);
        cluster
    }

    /// Boots a control-plane machine and starts its API server. The guide has only number 0, which is called `server`.
    pub fn start_server(&self, number: u8) -> Machine {
        let name = if number == 0 { "server".into() } else { format!("server-{number}") };
        let machine = self.boot(Host::new(&name, 10 + number));
        let pairs =
            [("ca", &self.ca), ("kube-api-server", &self.api_server), ("service-accounts", &self.service_accounts)];
        for (name, Identity { certificate_file, key_file }) in pairs {
            machine.sh(&format!("install -D {certificate_file} {DIR}/{name}.crt; cp {key_file} {DIR}/{name}.key"));
        }
        let flags = [
            "--allow-privileged=true".into(),
            "--authorization-mode=Node,RBAC".into(),
            "--bind-address=0.0.0.0".into(),
            "--enable-admission-plugins=NodeRestriction".into(),
            "--etcd-servers=http://10.0.0.1:2379".into(),
            "--runtime-config='api/all=true'".into(),
            format!("--service-account-issuer=https://{SERVER}:6443"),
            format!("--service-account-key-file={DIR}/service-accounts.crt"),
            format!("--service-account-signing-key-file={DIR}/service-accounts.key"),
            format!("--client-ca-file={DIR}/ca.crt"),
            format!("--tls-cert-file={DIR}/kube-api-server.crt"),
            format!("--tls-private-key-file={DIR}/kube-api-server.key"),
            format!("--kubelet-certificate-authority={DIR}/ca.crt"),
            format!("--kubelet-client-certificate={DIR}/kube-api-server.crt"),
            format!("--kubelet-client-key={DIR}/kube-api-server.key"),
            format!("--encryption-provider-config={}", self.lab.write("encryption.json", ENCRYPTION)),
        ];
        let program = machine.sh("command -v kube-apiserver");
        let command = format!("{program} \\\n  {}", flags.join(" \\\n  "));
        let unit =
            self.lab.write("unit", format!("[Service]\nExecStart={command}\nRestart=on-failure\nTimeoutStopSec=1\n"));
        machine.sh(&format!(
            "cp {unit} /etc/systemd/system/kube-apiserver.service
             systemctl daemon-reload; systemctl start kube-apiserver"
        ));
        machine
    }

    /// Waits for the API server on `server`, and returns kubectl with the administrator's kubeconfig there.
    pub fn kubectl(&self, server: &Machine) -> Kubectl {
        let kubectl = Kubectl::new(&server.host, self.lab.path("home/admin.kubeconfig"));
        eventually("the API server", || kubectl.run("get --raw /readyz"));
        kubectl
    }

    /// Boots `node-1` with its kubelet's kubeconfig. It accepts no connection from a control-plane host.
    pub fn start_worker(&self) -> Machine {
        let worker = self.boot(self.lab.worker(1));
        worker.host.refuse_inbound();
        let kubeconfig = self.write_kubeconfig("node-1.kubeconfig", SERVER, &self.kubelet);
        worker.sh(&format!("install -D -m 600 {kubeconfig} /var/lib/kubelet/kubeconfig"));
        worker
    }

    fn boot(&self, host: Host) -> Machine {
        let machine = Machine::boot(self.lab, host);
        machine.sh(&format!(
            "printf '%s\\n' '127.0.1.1 {0}.kubernetes.local {0}' '10.0.0.10 {SERVER} server' \
               '10.0.0.21 node-1.kubernetes.local node-1' >> /etc/hosts",
            machine.host.name
        ));
        machine
    }

    fn write_kubeconfig(&self, name: &str, server: &str, user: &Identity) -> String {
        let path = self.lab.write(name, "");
        let Identity { certificate_file, key_file } = user;
        let script = format!(
            "export KUBECONFIG={path}
             kubectl config set-cluster own --embed-certs --server https://{server}:6443 --certificate-authority {}
             kubectl config set-credentials own --embed-certs --client-certificate {certificate_file} \
               --client-key {key_file}
             kubectl config set-context default --cluster own --user own
             kubectl config use-context default",
            self.ca.certificate_file
        );
        crate::output(std::process::Command::new("sh").args(["-ec", &script])).unwrap();
        path
    }
}

fn rsa(subject: &str, extensions: &str, digest: &str, ca: Option<&Identity>) -> Identity {
    let subject = format!("{subject}/C=NZ/ST=Otago/L=Dunedin");
    let spec = CertificateSpec { key: "-newkey rsa:4096", flags: digest, ..CertificateSpec::new(&subject, extensions) };
    ca.map_or_else(|| spec.self_signed(), |ca| spec.signed_by(ca))
}

const SERVER: &str = "server.kubernetes.local";
const DIR: &str = "/var/lib/kubernetes";
const API_SERVER_NAMES: &str = "subjectAltName=DNS:server.kubernetes.local,DNS:kubernetes,DNS:kubernetes.default,\
                                DNS:kubernetes.default.svc,IP:127.0.0.1,IP:10.32.0.1";
/// Secrets are encrypted in etcd, and that includes Hookway's CA.
const ENCRYPTION: &str = r#"{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
    "resources": [{"resources": ["secrets"],
        "providers": [{"aescbc": {"keys": [{"name": "lab", "secret": "b25seSBmb3IgdGhlIGxhYg=="}]}}]}]}"#;
