//! Every flag of the server, and the values that are derived from them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Parser, ValueEnum};
use hookway_cluster::ClusterDomain;
use hookway_cluster::api::Connection;
use hookway_cluster::well_known::{DEFAULT_NAMESPACE, DEFAULT_STATE_DIR, KUBELET_PORT};
use hookway_dns::{LocalNames, Rewrite, Upstream};
use hookway_injector::{ConfigMapScope, Policy, Teams};
use hookway_proxy::{CaptureScope, CaptureUsers, MAX_STREAMS, Mark, RouteMode};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use super::values::{
    self, CaptureChoice, CaptureUid, GatewayAddress, Interval, ListenAddress, LogFormat, OrOff, OwnPod, Role,
    RouteChoice,
};

/// The operator's settings. Each field is a flag, and its doc comment is the flag's text in `--help`.
#[derive(Debug, Parser)]
#[command(args_override_self = true)]
pub(crate) struct Settings {
    /// The roles to run, comma-separated or repeated. `all` means dns, proxy and injector
    #[arg(long, value_name = "ROLE", value_delimiter = ',', default_value = "all")]
    role: Vec<Role>,

    /// Read settings from this YAML file, whose keys are the names of these flags
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,

    /// The address of the read-only admin server, which has /healthz, /readyz, /metrics and /status
    #[arg(long, global = true, value_name = "ADDR", default_value = "127.0.0.1:15020")]
    pub(crate) admin_listen: OrOff<ListenAddress>,

    /// Also run the admin server on this Unix socket, for `hookway probe`. If --admin-listen is in use, Hookway then
    /// starts anyway, and listens there once it is free
    #[arg(long, value_name = "PATH")]
    pub(crate) admin_socket: Option<PathBuf>,

    /// The directory for what is kept between runs [default: /var/lib/hookway, or the XDG state directory when not
    /// root]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// How long open connections may take to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = values::duration)]
    pub(crate) drain_timeout: Duration,

    /// The format of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,

    /// The least severe level to log: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub(crate) log_level: LevelFilter,

    /// Whether to log one line for each proxied connection, whatever --log-level is: on or off
    #[arg(long, value_name = "SWITCH", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) access_log: bool,

    /// The kubeconfig for the cluster [default: KUBECONFIG, then the pod's ServiceAccount, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Cluster")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// The context of the kubeconfig to use [default: its current-context]
    #[arg(long, global = true, value_name = "NAME", help_heading = "Cluster", conflicts_with = "manifests")]
    pub(crate) context: Option<String>,

    /// Run without a cluster: read objects from this YAML or JSON file or directory, and follow its changes. It may be
    /// repeated
    #[arg(long, global = true, value_name = "PATH", help_heading = "Cluster", conflicts_with = "kubeconfig")]
    pub(crate) manifests: Vec<PathBuf>,

    /// The namespace of Hookway's own objects
    #[arg(long, global = true, value_name = "NAME", help_heading = "Cluster", default_value = DEFAULT_NAMESPACE)]
    #[arg(value_parser = values::dns_label)]
    pub(crate) namespace: String,

    /// The pod, in --namespace, that this process runs in. The process's Leases are then deleted with that pod
    #[arg(long, value_name = "NAME/UID", help_heading = "Cluster")]
    pub(crate) own_pod: Option<OwnPod>,

    /// The cluster's DNS domain
    #[arg(long, global = true, value_name = "DOMAIN", help_heading = "Cluster", default_value = "cluster.local")]
    pub(crate) cluster_domain: ClusterDomain,

    /// How often to list all objects again, in case a watch has missed a change
    #[arg(long, value_name = "TIME", help_heading = "Cluster", default_value = "10m", value_parser = values::interval)]
    pub(crate) relist_interval: Duration,

    /// Keep the CA in this directory, as ca.crt and ca.key, which are created if they are absent [default: keep it in a
    /// Secret]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Certificates")]
    pub(crate) ca_dir: Option<PathBuf>,

    /// The roots by which an agent verifies gateways [default: found through the API], or the roots that issued
    /// --tls-cert-file
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    pub(crate) ca_file: Option<PathBuf>,

    /// Use this certificate in place of those that the CA issues. It is reloaded when it changes
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    pub(crate) tls_cert_file: Option<PathBuf>,

    /// The private key of --tls-cert-file
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    pub(crate) tls_key_file: Option<PathBuf>,

    /// How long the certificates that the CA issues are valid. Each is renewed halfway through that time
    #[arg(long, value_name = "TIME", help_heading = "Certificates", default_value = "24h")]
    #[arg(value_parser = values::cert_lifetime)]
    pub(crate) cert_lifetime: Duration,

    /// The address for DNS over UDP and TCP [default: 127.0.0.153:53, or port 1053 without the privilege for port 53]
    #[arg(long, value_name = "ADDR", help_heading = "DNS")]
    pub(crate) dns_listen: Option<OrOff<ListenAddress>>,

    /// The address for DNS over TLS, which is usually on port 853
    #[arg(long, value_name = "ADDR", help_heading = "DNS", default_value = "off")]
    pub(crate) dns_tls_listen: OrOff<ListenAddress>,

    /// A further name or address to put in the certificate of --dns-tls-listen. It may be repeated
    #[arg(long, value_name = "HOST", help_heading = "DNS", value_delimiter = ',')]
    pub(crate) dns_tls_name: Vec<String>,

    /// A nameserver for names outside the cluster, or for one zone of them. For TLS, write tls://[NAME@] before the
    /// address. It may be repeated, or be off [default: those in /etc/resolv.conf]
    #[arg(long, value_name = "[ZONE=]IP[:PORT]", help_heading = "DNS", value_delimiter = ',')]
    pub(crate) dns_upstream: Vec<OrOff<Upstream>>,

    /// The root certificates of the upstreams over TLS, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", help_heading = "DNS")]
    pub(crate) dns_upstream_ca: Option<PathBuf>,

    /// A file of static names, in the format of /etc/hosts. Changes to it apply at once
    #[arg(long, value_name = "FILE", help_heading = "DNS")]
    pub(crate) dns_hosts: Option<PathBuf>,

    /// Answer for a name with a Service's records, as app.example=web.shop.svc or *.example=*.shop.svc. It may be
    /// repeated
    #[arg(long, value_name = "FROM=TO", help_heading = "DNS", value_delimiter = ',')]
    dns_rewrite: Vec<Rewrite>,

    /// Whether to log one line for each query, whatever --log-level is: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "DNS", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) dns_query_log: bool,

    /// The clients that may look up names outside the cluster. It may be repeated [default: loopback, private ranges,
    /// and the cluster's pods and nodes]
    #[arg(long, value_name = "CIDR", help_heading = "DNS", value_delimiter = ',', value_parser = values::ip_range)]
    pub(crate) dns_allow: Vec<IpNet>,

    /// Whether a name such as 1-2-3-4.NAMESPACE.pod resolves to the address that it spells: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "DNS", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) dns_pod_records: bool,

    /// Which of this host's outgoing connections to redirect to Hookway with nftables
    #[arg(long, value_name = "WHAT", help_heading = "Proxy", default_value = "off")]
    capture: CaptureChoice,

    /// The users whose connections are captured, by name or id, or `any` [default: root and the API server's user]
    #[arg(long, value_name = "USER", help_heading = "Proxy", value_delimiter = ',')]
    capture_uid: Vec<CaptureUid>,

    /// The loopback port to which captured connections are redirected. It must be below 1024
    #[arg(long, value_name = "PORT", help_heading = "Proxy", default_value = "615")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..1024))]
    pub(crate) capture_port: u16,

    /// The packet mark that Hookway sets on its own connections, so that they are never captured
    #[arg(long, value_name = "BITS", help_heading = "Proxy", default_value = "0x40")]
    pub(crate) mark: Mark,

    /// The Unix socket on which the API server can send HTTP CONNECT requests [default: /run/hookway/egress.sock, or
    /// egress.sock in --state-dir without the privilege for that]
    #[arg(long, value_name = "PATH", help_heading = "Proxy")]
    pub(crate) egress_socket: Option<OrOff<PathBuf>>,

    /// The TCP address for HTTP CONNECT requests. A client needs a certificate from `hookway certs issue`
    #[arg(long, value_name = "ADDR", help_heading = "Proxy", default_value = "off")]
    pub(crate) egress_listen: OrOff<ListenAddress>,

    /// A further name or address to put in the certificate of --egress-listen. It may be repeated
    #[arg(long, value_name = "HOST", help_heading = "Proxy", value_delimiter = ',')]
    pub(crate) egress_name: Vec<String>,

    /// Run the relay on this address. It points the webhooks of Services annotated hookway.dev/relay here, and passes
    /// their TLS through by its server name
    #[arg(long, value_name = "ADDR", help_heading = "Proxy", default_value = "off")]
    pub(crate) relay_listen: OrOff<ListenAddress>,

    /// The source addresses that may connect to --relay-listen. It may be repeated [default: any]
    #[arg(long, value_name = "CIDR", help_heading = "Proxy", value_delimiter = ',', value_parser = values::ip_range)]
    pub(crate) relay_allow: Vec<IpNet>,

    /// Whether to relay every Service that the API server calls and that has a selector, even without the annotation:
    /// on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Proxy", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) relay_all: bool,

    /// Whether endpoints are dialled by agents or directly
    #[arg(long, value_name = "MODE", help_heading = "Proxy", default_value = "auto")]
    route: RouteChoice,

    /// The address to which agents connect [default: port 15443 on every address, or off with --route direct]
    #[arg(long, value_name = "ADDR", help_heading = "Proxy")]
    pub(crate) tunnel_listen: Option<OrOff<ListenAddress>>,

    /// The name or address that agents are told to dial. With NAME@ before it, they send that TLS server name, for an
    /// ingress that routes by SNI [default: this host's address]
    #[arg(long, value_name = "[NAME@]HOST[:PORT]", help_heading = "Proxy")]
    pub(crate) advertise: Option<GatewayAddress>,

    /// The CA that issues the kubelets' client certificates [default: the one that the API server publishes]
    #[arg(long, value_name = "FILE", help_heading = "Proxy")]
    pub(crate) client_ca_file: Option<PathBuf>,

    /// The ServiceAccount, in --namespace, whose pods may enrol as agents
    #[arg(long, value_name = "NAME", help_heading = "Proxy", default_value = "hookway-agent")]
    pub(crate) agent_service_account: String,

    /// How many MiB may be buffered for tunnel streams whose readers have stalled, before one of them is reset. Agents
    /// use this too
    #[arg(long, value_name = "MIB", help_heading = "Proxy", default_value = "64")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=512))]
    pub(crate) tunnel_buffer: u16,

    /// How long a half-closed connection may stay idle
    #[arg(long, value_name = "TIME", help_heading = "Proxy", default_value = "5m", value_parser = values::interval)]
    pub(crate) half_close_timeout: Duration,

    /// How often to dial each webhook, to check it and its certificate, or off
    #[arg(long, value_name = "TIME", help_heading = "Proxy", default_value = "1m")]
    pub(crate) webhook_check_interval: OrOff<Interval>,

    /// Whether to keep new connections from a webhook's replica that is worse than the others: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Proxy", default_value = "on", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) ejection: bool,

    /// Whether to move pooled connections off a webhook's terminating and ejected pods: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Proxy", default_value = "on", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) move_connections: bool,

    /// Whether to even out a webhook's pooled connections after a scale-up, at a small risk to calls: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Proxy", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) spread_connections: bool,

    /// A gateway for the agent to dial, written as in its --advertise. It may be repeated [default: every gateway,
    /// found through the API]
    #[arg(long, value_name = "[NAME@]HOST:PORT", help_heading = "Agent", value_delimiter = ',')]
    pub(crate) server: Vec<GatewayAddress>,

    /// Enrol with the token in this file, which must be bound to a pod and have the audience `hookway` [default: enrol
    /// with the certificate in --kubeconfig]
    #[arg(long, value_name = "FILE", help_heading = "Agent")]
    pub(crate) token_file: Option<PathBuf>,

    /// The node that this agent expects to run on. Its credential alone decides which node it is enrolled as
    #[arg(long, value_name = "NAME", help_heading = "Agent")]
    pub(crate) node_name: Option<String>,

    /// The kubelet's port, which is the only one that the agent may dial on loopback
    #[arg(long, value_name = "PORT", help_heading = "Agent", default_value_t = KUBELET_PORT)]
    pub(crate) kubelet_port: u16,

    /// How many connections each gateway may have open through this agent
    #[arg(long, value_name = "COUNT", help_heading = "Agent", default_value_t = MAX_STREAMS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_STREAMS)))]
    pub(crate) tunnel_streams: u32,

    /// The address at which the injector serves /mutate over HTTPS
    #[arg(long, value_name = "ADDR", help_heading = "Injector", default_value = "127.0.0.1:9443")]
    pub(crate) injector_listen: OrOff<ListenAddress>,

    /// The directory of sidecar definitions. Changes to it apply at once
    #[arg(long, global = true, value_name = "DIR", help_heading = "Injector")]
    pub(crate) sidecar_dir: Option<PathBuf>,

    /// A YAML file that templates see as `values`. Changes to it apply at once
    #[arg(long, global = true, value_name = "FILE", help_heading = "Injector")]
    pub(crate) sidecar_values: Option<PathBuf>,

    /// The namespace whose ConfigMaps define sidecars for every namespace [default: --namespace]
    #[arg(long, global = true, value_name = "NAME", help_heading = "Injector", value_parser = values::dns_label)]
    pub(crate) configmap_namespace: Option<String>,

    /// The label selector for ConfigMaps that hold definitions
    #[arg(long, global = true, value_name = "SELECTOR", help_heading = "Injector")]
    #[arg(default_value = "hookway.dev/sidecar=true")]
    pub(crate) configmap_labels: String,

    /// The namespaces whose ConfigMaps may define sidecars for their own pods, or * for all of them
    #[arg(long, global = true, value_name = "NAME", help_heading = "Injector", value_delimiter = ',')]
    #[arg(value_parser = values::namespace_or_all)]
    pub(crate) team_sidecars: Vec<String>,

    /// The prefix of the `request` and `status` annotations of tumblr's injector
    #[arg(long, global = true, value_name = "DOMAIN", help_heading = "Injector")]
    #[arg(default_value = "injector.tumblr.com", value_parser = values::annotation_prefix)]
    annotation_namespace: String,

    /// Serve only clients that have a certificate from this CA, such as the API server
    #[arg(long, value_name = "FILE", help_heading = "Injector")]
    pub(crate) injector_client_ca: Option<PathBuf>,

    /// When running in a pod, register the injector by port 443 of this Service in --namespace [default: register it by
    /// a loopback URL]
    #[arg(long, value_name = "NAME", help_heading = "Injector", value_parser = values::dns_label)]
    pub(crate) injector_service: Option<String>,

    /// With --injector-service, a ClusterRole that owns the registration, so that deleting it deletes the registration
    /// too
    #[arg(long, value_name = "NAME", help_heading = "Injector")]
    pub(crate) injector_owner: Option<String>,

    /// Behave as tumblr's injector does. This is set when its command line has been translated
    #[arg(long, hide = true)]
    pub(crate) as_tumblr: bool,

    /// The URL of an API server to use in place of the kubeconfig's. This is a flag of tumblr's injector
    #[arg(long, hide = true)]
    pub(crate) master_url: Option<String>,

    /// Whether to keep a MutatingWebhookConfiguration for the injector: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Injector", default_value = "on", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub(crate) injector_registration: bool,

    /// Whether `--namespace` was on the command line itself. This field is not a flag.
    #[arg(skip)]
    pub(crate) is_namespace_typed: bool,

    /// Whether `--admin-listen` was on the command line itself. This field is not a flag.
    #[arg(skip)]
    pub(crate) is_admin_listen_typed: bool,
}

impl Settings {
    /// Whether `role` was chosen, by its name or by `all`.
    pub(crate) fn runs(&self, role: Role) -> bool {
        self.role.contains(&role) || (role != Role::Agent && self.role.contains(&Role::All))
    }

    /// The names of the chosen roles, with `all` spelled out.
    pub(crate) fn role_names(&self) -> Vec<String> {
        let chosen = Role::value_variants().iter().filter(|role| **role != Role::All && self.runs(**role));
        chosen.filter_map(ValueEnum::to_possible_value).map(|value| value.get_name().into()).collect()
    }

    /// The value of `--state-dir`, or else its default for this user.
    pub(crate) fn state_dir(&self) -> PathBuf {
        if let Some(dir) = &self.state_dir {
            return dir.clone();
        }
        if nix::unistd::geteuid().is_root() {
            return DEFAULT_STATE_DIR.into();
        }
        let xdg_state_home = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        match xdg_state_home.or_else(|| Some(std::env::home_dir()?.join(".local/state"))) {
            Some(state_home) => state_home.join("hookway"),
            None => DEFAULT_STATE_DIR.into(),
        }
    }

    /// The upstreams that are given by address.
    pub(crate) fn dns_upstreams(&self) -> Vec<Upstream> {
        self.dns_upstream.iter().filter_map(OrOff::value).cloned().collect()
    }

    /// The rewrites, and the forwarded zones in the cluster domain. It fails if a DNS setting could have no effect.
    pub(crate) fn dns_local_names(&self) -> Result<LocalNames, String> {
        let upstreams = self.dns_upstreams();
        if self.dns_upstream_ca.is_some() && !upstreams.iter().any(Upstream::is_tls) {
            return Err("--dns-upstream-ca has no effect, because no --dns-upstream has tls://; add one".into());
        }
        LocalNames::new(&self.cluster_domain, &upstreams, &self.dns_rewrite)
    }

    /// The ConfigMaps from which definitions are read.
    pub(crate) fn config_map_scope(&self, api: &Connection) -> ConfigMapScope {
        // By default, tumblr's injector reads those in the namespace of its own pod.
        let default_namespace = if self.as_tumblr { &api.config.default_namespace } else { &self.namespace };
        let allows_all_teams = self.team_sidecars.iter().any(|namespace| namespace == "*");
        ConfigMapScope {
            namespace: self.configmap_namespace.as_ref().unwrap_or(default_namespace).clone(),
            selector: self.configmap_labels.clone(),
            teams: if allows_all_teams { Teams::All } else { Teams::Only(self.team_sidecars.clone()) },
        }
    }

    /// The rules that decide which pods are injected.
    pub(crate) fn injection_policy(&self) -> Policy {
        // Pods in Hookway's own namespace are left alone. tumblr's injector has always injected in its own namespace.
        let own_namespace = if self.as_tumblr { None } else { Some(self.namespace.as_str()) };
        Policy::new(own_namespace, &self.annotation_namespace)
    }

    /// The value of `--route`.
    pub(crate) fn route(&self) -> RouteMode {
        match self.route {
            RouteChoice::Auto => RouteMode::Auto,
            RouteChoice::Tunnel => RouteMode::Tunnel,
            RouteChoice::Direct => RouteMode::Direct,
        }
    }

    /// The value of `--capture`, or `None` if it is off.
    pub(crate) fn capture_scope(&self) -> Option<CaptureScope> {
        match self.capture {
            CaptureChoice::Off => None,
            CaptureChoice::Webhooks => Some(CaptureScope::Webhooks),
            CaptureChoice::All => Some(CaptureScope::All),
        }
    }

    /// The users that `--capture-uid` names.
    pub(crate) fn capture_users(&self) -> CaptureUsers {
        if self.capture_uid.is_empty() {
            return CaptureUsers::RootAndApiServer;
        }
        let mut uids = BTreeSet::new();
        for user in &self.capture_uid {
            match user {
                CaptureUid::Any => return CaptureUsers::Any,
                CaptureUid::User(uid) => uids.insert(*uid),
            };
        }
        CaptureUsers::Only(uids)
    }
}
