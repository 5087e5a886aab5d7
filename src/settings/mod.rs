//! What the operator chose.

mod layers;
mod tumblr;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Parser, ValueEnum};
use hookway_cluster::ClusterDomain;
use hookway_dns::Upstream;
use hookway_injector::Policy;
use hookway_installer::DEFAULT_NAMESPACE;
use hookway_proxy::{CaptureScope, CaptureUsers, MAX_STREAMS, Mark, RouteMode};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

pub(crate) use self::layers::load;
pub(crate) use self::values::namespace;
pub(crate) use self::values::{Address, HostPort, Listen, OwnPod, TUNNEL_PORT, duration};
use self::values::{CaptureUid, Interval};

/// Lets a Kubernetes API server reach its own cluster, and injects sidecars.
#[derive(Debug, Parser)]
#[command(name = "hookway", version, args_override_self = true, after_help = AFTER_HELP)]
pub(crate) struct Settings {
    #[command(subcommand)]
    pub(crate) command: Option<crate::commands::Command>,

    /// What to run; comma-separated or repeated. `all` is dns, proxy and injector
    #[arg(long, value_name = "ROLE", value_delimiter = ',', default_value = "all")]
    role: Vec<Role>,

    /// A YAML file whose keys are these flags
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Read-only /healthz, /readyz, /metrics and /status
    #[arg(long, global = true, value_name = "ADDR", default_value = "127.0.0.1:15020")]
    pub(crate) admin_listen: Listen<Address>,

    /// The same on a Unix socket, for `hookway probe`. With it, an --admin-listen that is in use is waited for
    #[arg(long, value_name = "PATH")]
    pub(crate) admin_socket: Option<PathBuf>,

    /// What is kept between runs [default: /var/lib/hookway, or the XDG state directory when not root]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// How long open connections get to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    pub(crate) drain_timeout: Duration,

    /// The form of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,

    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub(crate) log_level: LevelFilter,

    /// Whether to log one line for each proxied connection, at any --log-level: on or off
    #[arg(long, value_name = "SWITCH", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) access_log: bool,

    /// The cluster [default: KUBECONFIG, then the pod's ServiceAccount, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Cluster")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// No cluster: read objects from YAML or JSON files or folders, and follow changes; may be repeated
    #[arg(long, global = true, value_name = "PATH", help_heading = "Cluster", conflicts_with = "kubeconfig")]
    pub(crate) manifests: Vec<PathBuf>,

    /// Where Hookway's own objects live
    #[arg(long, global = true, value_name = "NAME", help_heading = "Cluster", default_value = DEFAULT_NAMESPACE)]
    #[arg(value_parser = namespace)]
    pub(crate) namespace: String,

    /// The pod, in --namespace, that this runs in. Its Leases are then deleted with it
    #[arg(long, value_name = "NAME/UID", help_heading = "Cluster")]
    pub(crate) own_pod: Option<OwnPod>,

    /// The cluster's DNS domain
    #[arg(long, global = true, value_name = "DOMAIN", help_heading = "Cluster", default_value = "cluster.local")]
    pub(crate) cluster_domain: ClusterDomain,

    /// How often everything is listed again, in case a watch missed something
    #[arg(long, value_name = "TIME", help_heading = "Cluster", default_value = "10m", value_parser = values::period)]
    pub(crate) relist_interval: Duration,

    /// Keep the CA in ca.crt and ca.key here, made if absent [default: a Secret]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Certificates")]
    pub(crate) ca_dir: Option<PathBuf>,

    /// The roots to trust: an agent's for gateways [default: found through the API], or those of --tls-cert-file
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    pub(crate) ca_file: Option<PathBuf>,

    /// Use this certificate in place of those from the CA; it is reloaded when it changes
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    pub(crate) tls_cert_file: Option<PathBuf>,

    /// The key of --tls-cert-file
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    pub(crate) tls_key_file: Option<PathBuf>,

    /// How long issued certificates last; each is renewed at half of it
    #[arg(long, value_name = "TIME", help_heading = "Certificates", default_value = "24h")]
    #[arg(value_parser = values::lifetime)]
    pub(crate) cert_lifetime: Duration,

    /// UDP and TCP [default: 127.0.0.153:53, or port 1053 without the privilege]
    #[arg(long, value_name = "ADDR", help_heading = "DNS")]
    pub(crate) dns_listen: Option<Listen<Address>>,

    /// DNS over TLS, usually on port 853
    #[arg(long, value_name = "ADDR", help_heading = "DNS", default_value = "off")]
    pub(crate) dns_tls_listen: Listen<Address>,

    /// A further name or address that clients call --dns-tls-listen by; may be repeated
    #[arg(long, value_name = "HOST", help_heading = "DNS", value_delimiter = ',')]
    pub(crate) dns_tls_name: Vec<String>,

    /// Where other names go, or one zone's; may be repeated, or off [default: from /etc/resolv.conf]
    #[arg(long, value_name = "[ZONE=]IP[:PORT]", help_heading = "DNS", value_delimiter = ',')]
    pub(crate) dns_upstream: Vec<Listen<Upstream>>,

    /// Clients that may have other names looked up; may be repeated [default: loopback and private ranges]
    #[arg(long, value_name = "CIDR", help_heading = "DNS", value_delimiter = ',', value_parser = values::range)]
    pub(crate) dns_allow: Vec<IpNet>,

    /// Whether 1-2-3-4.NAMESPACE.pod names resolve to the address that they spell: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "DNS", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) dns_pod_records: bool,

    /// Which of this host's connections to take over with nftables
    #[arg(long, value_name = "WHAT", help_heading = "Proxy", default_value = "off")]
    capture: CaptureMode,

    /// Whose connections are captured: user names, ids or `any` [default: root and the API server's user]
    #[arg(long, value_name = "USER", help_heading = "Proxy", value_delimiter = ',')]
    capture_uid: Vec<CaptureUid>,

    /// The loopback port, below 1024, that captured connections go to
    #[arg(long, value_name = "PORT", help_heading = "Proxy", default_value = "615")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..1024))]
    pub(crate) capture_port: u16,

    /// The packet mark on Hookway's own connections, which are never captured
    #[arg(long, value_name = "BITS", help_heading = "Proxy", default_value = "0x40")]
    pub(crate) mark: Mark,

    /// HTTP CONNECT for the API server [default: /run/hookway/egress.sock, or in --state-dir without the privilege]
    #[arg(long, value_name = "PATH", help_heading = "Proxy")]
    pub(crate) egress_socket: Option<Listen<PathBuf>>,

    /// HTTP CONNECT over TCP, for clients with a certificate from `hookway certs issue`
    #[arg(long, value_name = "ADDR", help_heading = "Proxy", default_value = "off")]
    pub(crate) egress_listen: Listen<Address>,

    /// A further name or address that clients call --egress-listen by; may be repeated
    #[arg(long, value_name = "HOST", help_heading = "Proxy", value_delimiter = ',')]
    pub(crate) egress_name: Vec<String>,

    /// Pass TLS through, by its server name, to Services annotated hookway.dev/relay, and point their callers here
    #[arg(long, value_name = "ADDR", help_heading = "Proxy", default_value = "off")]
    pub(crate) relay_listen: Listen<Address>,

    /// The sources that may use --relay-listen; may be repeated [default: any]
    #[arg(long, value_name = "CIDR", help_heading = "Proxy", value_delimiter = ',', value_parser = values::range)]
    pub(crate) relay_allow: Vec<IpNet>,

    /// Whether to relay every called Service that has a selector, annotated or not: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Proxy", default_value = "off", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) relay_all: bool,

    /// How targets are reached
    #[arg(long, value_name = "MODE", help_heading = "Proxy", default_value = "auto")]
    route: Route,

    /// Where agents connect [default: port 15443 on every address; off under --route direct]
    #[arg(long, value_name = "ADDR", help_heading = "Proxy")]
    pub(crate) tunnel_listen: Option<Listen<Address>>,

    /// What agents are told to dial [default: this host's address]
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Proxy")]
    pub(crate) advertise: Option<HostPort>,

    /// The CA of kubelets' client certificates [default: the one that the API server publishes]
    #[arg(long, value_name = "FILE", help_heading = "Proxy")]
    pub(crate) client_ca_file: Option<PathBuf>,

    /// The ServiceAccount, in --namespace, whose pods may enrol as agents
    #[arg(long, value_name = "NAME", help_heading = "Proxy", default_value = "hookway-agent")]
    pub(crate) agent_service_account: String,

    /// How many MiB may wait for stalled readers before one of them is reset; on agents too
    #[arg(long, value_name = "MIB", help_heading = "Proxy", default_value = "64")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=512))]
    pub(crate) tunnel_buffer: u16,

    /// How long a half-closed connection may stay silent
    #[arg(long, value_name = "TIME", help_heading = "Proxy", default_value = "5m", value_parser = values::period)]
    pub(crate) half_close_timeout: Duration,

    /// How often each webhook is dialled, to check it and its certificate; or off
    #[arg(long, value_name = "TIME", help_heading = "Proxy", default_value = "1m")]
    pub(crate) webhook_check_interval: Interval,

    /// A gateway to dial; may be repeated [default: every gateway, found through the API]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Agent", value_delimiter = ',')]
    pub(crate) server: Vec<HostPort>,

    /// Enrol with this pod-bound token, of the audience `hookway` [default: the certificate in --kubeconfig]
    #[arg(long, value_name = "FILE", help_heading = "Agent")]
    pub(crate) token_file: Option<PathBuf>,

    /// The node that this agent expects to be; its credential alone decides
    #[arg(long, value_name = "NAME", help_heading = "Agent")]
    pub(crate) node_name: Option<String>,

    /// The one port that the agent may dial on loopback
    #[arg(long, value_name = "PORT", help_heading = "Agent", default_value = "10250")]
    pub(crate) kubelet_port: u16,

    /// How many connections each gateway may have open through this agent
    #[arg(long, value_name = "COUNT", help_heading = "Agent", default_value_t = MAX_STREAMS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_STREAMS)))]
    pub(crate) tunnel_streams: u32,

    /// HTTPS, serving /mutate
    #[arg(long, value_name = "ADDR", help_heading = "Injector", default_value = "127.0.0.1:9443")]
    pub(crate) injector_listen: Listen<Address>,

    /// A folder of sidecar definitions; changes apply at once
    #[arg(long, global = true, value_name = "DIR", help_heading = "Injector")]
    pub(crate) sidecar_dir: Option<PathBuf>,

    /// A YAML file that templates see as `values`; changes apply at once
    #[arg(long, global = true, value_name = "FILE", help_heading = "Injector")]
    pub(crate) sidecar_values: Option<PathBuf>,

    /// Where ConfigMaps hold definitions for every namespace [default: --namespace]
    #[arg(long, value_name = "NAME", help_heading = "Injector", value_parser = namespace)]
    pub(crate) configmap_namespace: Option<String>,

    /// The label selector for ConfigMaps that hold definitions
    #[arg(long, value_name = "SELECTOR", help_heading = "Injector", default_value = "hookway.dev/sidecar=true")]
    pub(crate) configmap_labels: String,

    /// Namespaces whose ConfigMaps may define sidecars for their own pods, or *
    #[arg(long, value_name = "NAME", help_heading = "Injector", value_delimiter = ',', value_parser = values::team)]
    pub(crate) team_sidecars: Vec<String>,

    /// The prefix of tumblr's `request` and `status` annotations
    #[arg(
        long,
        global = true,
        value_name = "DOMAIN",
        help_heading = "Injector",
        default_value = "injector.tumblr.com"
    )]
    #[arg(value_parser = values::annotation_prefix)]
    annotation_namespace: String,

    /// Serve only clients with a certificate from this CA, such as the API server
    #[arg(long, value_name = "FILE", help_heading = "Injector")]
    pub(crate) injector_client_ca: Option<PathBuf>,

    /// In a pod: register by port 443 of this Service, in --namespace [default: by a loopback URL]
    #[arg(long, value_name = "NAME", help_heading = "Injector", value_parser = namespace)]
    pub(crate) injector_service: Option<String>,

    /// With --injector-service: a ClusterRole whose deletion removes the registration
    #[arg(long, value_name = "NAME", help_heading = "Injector")]
    pub(crate) injector_owner: Option<String>,

    /// Set when tumblr's command line has been translated
    #[arg(long, hide = true)]
    pub(crate) as_tumblr: bool,

    /// tumblr's flag for another API server than the kubeconfig's
    #[arg(long, hide = true)]
    pub(crate) master_url: Option<String>,

    /// Whether to keep a MutatingWebhookConfiguration for the injector: on or off
    #[arg(long, value_name = "SWITCH", help_heading = "Injector", default_value = "on", hide_possible_values = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub(crate) injector_registration: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Role {
    All,
    Dns,
    Proxy,
    Injector,
    Agent,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Route {
    /// By the agent on the target's node, else by another agent, else directly
    Auto,
    /// By agents only, so that nothing leaves this host outside mutual TLS
    Tunnel,
    /// Directly only
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum CaptureMode {
    /// Nothing
    #[value(alias = "false")]
    Off,
    /// The Services that the API server calls or that are annotated hookway.dev/capture, and their endpoints
    Webhooks,
    /// Every ClusterIP too
    All,
}

impl Settings {
    pub(crate) fn runs(&self, role: Role) -> bool {
        self.role.contains(&role) || (role != Role::Agent && self.role.contains(&Role::All))
    }

    pub(crate) fn role_names(&self) -> Vec<String> {
        let chosen = Role::value_variants().iter().filter(|role| **role != Role::All && self.runs(**role));
        chosen.filter_map(ValueEnum::to_possible_value).map(|value| value.get_name().into()).collect()
    }

    pub(crate) fn state_dir(&self) -> PathBuf {
        let of_user = || {
            let xdg = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
            let base = xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
            base.filter(|_| !nix::unistd::geteuid().is_root()).map(|base| base.join("hookway"))
        };
        self.state_dir.clone().or_else(of_user).unwrap_or_else(|| "/var/lib/hookway".into())
    }

    /// tumblr's injector has no namespace of ours, and has always injected in its own.
    pub(crate) fn injection_policy(&self) -> Policy {
        Policy::new(Some(self.namespace.as_str()).filter(|_| !self.as_tumblr), &self.annotation_namespace)
    }

    pub(crate) fn route(&self) -> RouteMode {
        match self.route {
            Route::Auto => RouteMode::Auto,
            Route::Tunnel => RouteMode::Tunnel,
            Route::Direct => RouteMode::Direct,
        }
    }

    pub(crate) fn capture_scope(&self) -> Option<CaptureScope> {
        match self.capture {
            CaptureMode::Off => None,
            CaptureMode::Webhooks => Some(CaptureScope::Webhooks),
            CaptureMode::All => Some(CaptureScope::All),
        }
    }

    pub(crate) fn capture_users(&self) -> CaptureUsers {
        if self.capture_uid.is_empty() {
            return CaptureUsers::RootAndApiServer;
        }
        self.capture_uid.iter().map(|user| user.0).collect::<Option<_>>().map_or(CaptureUsers::Any, CaptureUsers::Only)
    }
}

const AFTER_HELP: &str = "Any listener can be `off`. Each flag can also be a variable (--dns-listen is \
    HOOKWAY_DNS_LISTEN) or a key in --config (dns-listen). A flag beats a variable, which beats the file.";
