//! What the operator chose.

mod layers;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Parser, ValueEnum};
use hookway_cluster::ClusterDomain;
use hookway_proxy::{CaptureScope, CaptureUsers, Mark};
use tracing::level_filters::LevelFilter;

pub(crate) use self::layers::load;
pub(crate) use self::values::{Address, Listen};
use self::values::{CaptureUid, duration, namespace};

/// Lets a Kubernetes API server reach its own cluster, and injects sidecars.
#[derive(Debug, Parser)]
#[command(name = "hookway", version, args_override_self = true, after_help = AFTER_HELP)]
pub(crate) struct Settings {
    /// What to run; comma-separated or repeated
    #[arg(long, value_name = "ROLE", value_delimiter = ',', default_value = "all")]
    role: Vec<Role>,

    /// A YAML file whose keys are these flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Read-only /healthz, /readyz, /metrics and /status
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15020")]
    pub(crate) admin_listen: Listen<Address>,

    /// What is kept between runs [default: /var/lib/hookway, or the XDG state directory when not root]
    #[arg(long, value_name = "DIR")]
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

    /// The cluster [default: KUBECONFIG, then the pod's ServiceAccount, then ~/.kube/config]
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// No cluster: read objects from YAML or JSON files or folders, and follow changes; may be repeated
    #[arg(long, value_name = "PATH", help_heading = "Cluster", conflicts_with = "kubeconfig")]
    pub(crate) manifests: Vec<PathBuf>,

    /// Where Hookway's own objects live
    #[arg(long, value_name = "NAME", help_heading = "Cluster", default_value = "hookway-system", value_parser = namespace)]
    pub(crate) namespace: String,

    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", help_heading = "Cluster", default_value = "cluster.local")]
    pub(crate) cluster_domain: ClusterDomain,

    /// How often everything is listed again, in case a watch missed something
    #[arg(long, value_name = "TIME", help_heading = "Cluster", default_value = "10m", value_parser = values::period)]
    pub(crate) relist_interval: Duration,

    /// Keep the CA in ca.crt and ca.key here, made if absent [default: a Secret]
    #[arg(long, value_name = "DIR", help_heading = "Cluster")]
    pub(crate) ca_dir: Option<PathBuf>,

    /// UDP and TCP [default: 127.0.0.153:53, or port 1053 without the privilege]
    #[arg(long, value_name = "ADDR", help_heading = "DNS")]
    pub(crate) dns_listen: Option<Listen<Address>>,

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

    /// How long a half-closed connection may stay silent
    #[arg(long, value_name = "TIME", help_heading = "Proxy", default_value = "5m", value_parser = values::period)]
    pub(crate) half_close_timeout: Duration,

    /// HTTPS, serving /mutate
    #[arg(long, value_name = "ADDR", help_heading = "Injector", default_value = "127.0.0.1:9443")]
    pub(crate) injector_listen: Listen<Address>,

    /// Sidecar definitions; changes apply at once
    #[arg(long, value_name = "DIR", help_heading = "Injector")]
    pub(crate) sidecar_dir: Option<PathBuf>,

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
        self.role.contains(&role) || self.role.contains(&Role::All)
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
