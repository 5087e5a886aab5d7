//! The machines that the cases share.

use std::process::Command;

use hookway_e2e::dns::Upstream;
use hookway_e2e::{ApiClient, Host, Lab, Machine, Webhook, eventually, objects};
use serde_json::json;

use super::case::Vantage;
use super::fixture::{self, Fixture};
use crate::doctor::parse_document;

/// Control-plane machines with a real systemd, one worker for all pods, and a laptop. At first no API server has a
/// route to Services or to pods.
pub(super) struct Cluster<'a> {
    lab: &'a Lab,
    /// The control-plane machines. The doctor's kubeconfigs name the first.
    pub(super) hosts: Vec<Machine>,
    /// A client of the API server on each of those.
    pub(super) apis: Vec<ApiClient>,
    pub(super) worker: Host,
    laptop: Host,
    /// The server of the webhooks that are called by URL.
    _outside: Host,
    api_server_flags: Vec<String>,
    read_only_kubeconfig: String,
}

impl<'a> Cluster<'a> {
    /// Starts a cluster whose one API server has `flags`.
    pub(super) fn start(lab: &'a Lab, flags: &[&str]) -> Self {
        let mut api_server_flags = lab.front_proxy_flags().to_vec();
        api_server_flags.push("--service-cluster-ip-range=10.96.0.0/16".into());
        api_server_flags.push(format!("--admission-control-config-file={}", admission_configuration(lab)));
        api_server_flags.extend(flags.iter().map(ToString::to_string));

        let worker = lab.worker(1);
        // This is the nameserver of every machine. It knows no name that starts with `missing`.
        Upstream::start(&worker, &worker.ip.to_string());
        let outside = lab.bare_worker(8);
        for (name, host, port) in [("kubelet", &worker, 10250), ("outside", &outside, 8443)] {
            let identity = lab.pki.issue(name, None, &[&host.ip.to_string(), RESOLVED_BY_HOST_ONLY]);
            Webhook::start(name, host.listen(&format!("{}:{port}", host.ip)), &identity);
        }
        let mut cluster = Self {
            lab,
            hosts: Vec::new(),
            apis: Vec::new(),
            worker,
            laptop: lab.bare_worker(9),
            _outside: outside,
            api_server_flags,
            read_only_kubeconfig: String::new(),
        };
        cluster.add_host();
        cluster.read_only_kubeconfig = cluster.hosts[0].kubeconfig(lab, "reader", "readers");
        cluster.create_common_objects();
        // The fixes for a caBundle ask for the issuing CA in this file.
        lab.write("home/ca.crt", lab.pki.pems().0);
        cluster
    }

    /// Boots another control-plane machine, and waits for its API server.
    pub(super) fn add_host(&mut self) {
        let lab = self.lab;
        let machine = boot(lab, lab.control_plane_host(self.hosts.len() as u8));
        // Like a static pod, the API server keeps an /etc/hosts of its own.
        machine.sh(&format!(
            "cp /etc/hosts /etc/hosts.pod; echo {OUTSIDE_IP} {RESOLVED_BY_HOST_ONLY} >> /etc/hosts
             cd /etc/systemd/system; mkdir kube-apiserver.service.d
             printf '[Service]\\nBindReadOnlyPaths=/etc/hosts.pod:/etc/hosts\\n' > kube-apiserver.service.d/pod.conf"
        ));
        let flags: Vec<_> = self.api_server_flags.iter().map(String::as_str).collect();
        let kubectl = machine.start_api_server(lab, &flags);
        machine.sh(&format!("install -D {} {ADMIN_KUBECONFIG}", kubectl.kubeconfig));
        lab.write(&format!("{}.kubeconfig", machine.host.name), std::fs::read(&kubectl.kubeconfig).unwrap());
        let api = ApiClient::new(lab, (machine.host.ip, 6443).into());
        eventually("the API server", || api.get("/readyz"));
        self.hosts.push(machine);
        self.apis.push(api);
    }

    /// Boots systemd on the worker, with the kubelet's kubeconfig, so that an agent can be installed there.
    pub(super) fn boot_worker(&self) -> Machine {
        let machine = boot(self.lab, self.worker.clone());
        let kubeconfig = self.hosts[0].kubeconfig(self.lab, "system:node:node-1", "system:nodes");
        machine.sh(&format!("install -D -m 600 {kubeconfig} /var/lib/kubelet/kubeconfig"));
        machine
    }

    /// Does on `host` what kube-proxy would: sends each ClusterIP to a random ready pod, or rejects it if there is none.
    pub(super) fn write_kube_proxy_rules(&self, host: &Host, fixtures: &[Fixture]) {
        let mut translations = String::new();
        for fixture in fixtures {
            let cluster_ip = fixture.setup.service["spec"]["clusterIP"].as_str().filter(|ip| *ip != "None");
            let pods: Vec<_> = (0..).zip(fixture.ready_addresses()).map(|(key, ip)| format!("{key}: {ip}")).collect();
            if let Some(ip) = cluster_ip.filter(|_| !pods.is_empty()) {
                let choice = format!("numgen random mod {} map {{ {} }}", pods.len(), pods.join(", "));
                translations += &format!("ip daddr {ip} tcp dport 443 dnat to {choice} : 9443\n");
            }
        }
        let rules = format!(
            "table ip kube-proxy; delete table ip kube-proxy
             table ip kube-proxy {{
                chain services {{ type nat hook output priority -100; {translations} }}
                chain unserved {{ type filter hook output priority 0; ip daddr 10.96.0.0/16 reject; }}
             }}"
        );
        host.sh(&format!("nft -f {}", self.lab.write("kube-proxy.nft", rules)));
    }

    /// A command that runs `script` as an operator at `vantage` would, with `hookway` and kubectl at hand.
    pub(super) fn shell(&self, vantage: Vantage, script: &str) -> Command {
        let kubeconfig = match vantage {
            Vantage::Host => return self.shell_on(&self.hosts[0], script),
            Vantage::Elsewhere => self.lab.path("cp-0.kubeconfig"),
            Vantage::ReadOnly => self.read_only_kubeconfig.clone(),
        };
        let mut command = self.laptop.command("sh");
        let script = format!("cd {}; PATH=$PWD:$PATH\n{script}", self.hosts[0].dir);
        command.env("KUBECONFIG", kubeconfig).args(["-ec", &script]);
        command
    }

    /// A command that runs `script` as root on `machine`. Only a control-plane machine has an administrator's kubeconfig.
    pub(super) fn shell_on(&self, machine: &Machine, script: &str) -> Command {
        machine.command(&format!(
            "PATH=$PATH:$PWD; [ ! -e {ADMIN_KUBECONFIG} ] || export KUBECONFIG={ADMIN_KUBECONFIG}\n{script}"
        ))
    }

    fn create_common_objects(&self) {
        let api = &self.apis[0];
        for line in objects::namespace("demo").lines().filter(|line| line.starts_with('{')) {
            api.create(&parse_document(line));
        }
        // A controller manager would have made this, and a dry run of a pod needs it.
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
        eventually("the namespace default", || api.run("POST /api/v1/namespaces/default/serviceaccounts", &account));

        let mut node = fixture::node("node-1", &json!({"type": "InternalIP", "address": self.worker.ip}));
        node["spec"] = json!({"podCIDR": "10.244.1.0/24"});
        api.create(&node);

        let version = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": "readers"});
        let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]});
        api.create(&json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": [rule]}));
        api.create(&json!({
            "apiVersion": version,
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", "name": "readers"},
            "subjects": [{"kind": "Group", "name": "readers"}],
        }));
    }
}

/// Boots a machine on which a Hookway will check its webhooks often, and stop at once.
///
/// It ejects no replica, since that would change the outcome of a case between the real call and the doctor's.
fn boot(lab: &Lab, host: Host) -> Machine {
    let machine = Machine::boot(lab, host);
    let drop_in =
        "[Service]\nEnvironment=HOOKWAY_DRAIN_TIMEOUT=100ms HOOKWAY_WEBHOOK_CHECK_INTERVAL=8s HOOKWAY_EJECTION=off\n";
    machine.sh(&format!("cp {} /etc/systemd/system/service.d/", lab.write("quick.conf", drop_in)));
    machine
}

/// Writes the file that gives the API server a client certificate for one webhook, and returns its path.
fn admission_configuration(lab: &Lab) -> String {
    let client = lab.pki.issue("kube-apiserver", None, &[]);
    let user = json!({"client-certificate": client.certificate_file, "client-key": client.key_file});
    let users = json!([{"name": format!("{HAS_CLIENT_CERTIFICATE}.demo.svc"), "user": user}]);
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "users": users});
    let version = "apiserver.config.k8s.io/v1";
    let plugin = json!({"name": "ValidatingAdmissionWebhook", "configuration": {
        "apiVersion": version,
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": lab.write("webhooks.kubeconfig", kubeconfig.to_string()),
    }});
    let configuration = json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": [plugin]});
    lab.write("admission.json", configuration.to_string())
}

/// The address of a healthy webhook outside the cluster, which listens on port 8443.
pub(super) const OUTSIDE_IP: &str = "10.0.0.28";
/// A name of that webhook which the control-plane hosts can resolve, and their API servers cannot.
pub(super) const RESOLVED_BY_HOST_ONLY: &str = "missing.corp.test";
/// The one Service to which the API server shows a client certificate.
pub(super) const HAS_CLIENT_CERTIFICATE: &str = "gets-client-certificate";
const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
