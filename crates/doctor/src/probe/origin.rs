//! Deciding whether the doctor can dial from this host as the API server does.

use std::net::IpAddr;
use std::path::Path;

use hookway_base::host;
use nix::unistd::geteuid;

use super::connect::UserIds;
use crate::api_server::ApiServer;
use crate::api_server::distributions::is_k3s_server;
use crate::api_server::egress::{EgressSelections, EgressTransport};
use crate::dial_plan::{DialPlan, DialSettings};
use crate::inventory::Inventory;
use crate::source::ObjectSource;

/// Where the doctor's probes start from, compared with the API server's calls.
pub(crate) struct ProbeOrigin {
    /// The API server's settings, if they were given or found on this host.
    pub(crate) api_server: Option<ApiServer>,
    /// Whether a dial from this host stands for the API server's. That is so on its host, and for objects from files.
    pub(crate) is_local: bool,
    /// Whether settings were given in place of those that were found, to try a change before it is made.
    pub(super) tries_other_settings: bool,
    pub(crate) dial_settings: DialSettings,
    /// Sentences for the report that say how the webhooks are tested.
    pub(crate) notes: Vec<String>,
    /// The API server's user and group, if the doctor runs as another user.
    pub(super) user: Option<UserIds>,
}

impl ProbeOrigin {
    /// Looks at this host. `given` is the API server from `--apiserver-manifest`, which overrides any that is found.
    pub(crate) fn detect(given: Option<ApiServer>, source: &ObjectSource, inventory: &Inventory) -> Self {
        let host_name = host::name();
        let host_addresses = host::addresses().unwrap_or_default();
        let is_own_address = |ip: IpAddr| ip.is_loopback() || host_addresses.contains(&ip);

        let is_control_plane_host = inventory.api_server_addresses().any(is_own_address)
            || inventory.api_server_hosts().contains_key(&host_name);
        let kubeconfig_host = source.connection().and_then(|connection| connection.config.cluster_url.host());
        let kubeconfig_points_here = kubeconfig_host
            .is_none_or(|host| host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(is_own_address));
        // A local port can be forwarded anywhere, so it counts only if an API server is found on this host too.
        let found =
            if is_control_plane_host || kubeconfig_points_here { ApiServer::find(Path::new("/")) } else { None };
        let is_local = found.is_some() || source.connection().is_none() || (given.is_some() && is_control_plane_host);
        let tries_other_settings = given.is_some() && found.is_some();
        let api_server = given.or(found);

        let note = match &api_server {
            Some(server) if is_local => {
                format!("Dialling from {host_name} as its API server does ({}, user {}).", server.origin, server.uid)
            }
            None if is_local => format!("Dialling from {host_name}, where no API server was found."),
            _ if is_control_plane_host && is_k3s_server(Path::new("/")) => {
                format!("k3s on {host_name} hides its API server's flags, so testing through it, with dry runs.")
            }
            _ if is_control_plane_host => format!(
                "The settings of the API server on {host_name} cannot be read (see --apiserver-manifest), \
                 so testing through it, with dry runs."
            ),
            _ => format!("{host_name} is not a control-plane host, so testing through the API server, with dry runs."),
        };
        let version = inventory.server_version.as_ref();
        let dial_settings = api_server.as_ref().map(|server| DialSettings::read(server, version)).unwrap_or_default();
        let mut origin =
            Self { api_server, is_local, tries_other_settings, dial_settings, notes: vec![note], user: None };
        if is_local {
            origin.prepare_local_dials();
        }
        origin
    }

    /// Whether the doctor can make the dials of `plan` itself.
    pub(super) fn can_dial(&self, plan: &DialPlan) -> bool {
        self.is_local && !plan.dials.iter().any(|dial| matches!(dial.egress, EgressTransport::Unsupported(_)))
    }

    /// Chooses the user to dial as, and adds a note if some dials cannot be made from here after all.
    fn prepare_local_dials(&mut self) {
        let Some(server) = &self.api_server else { return };
        if server.uid != geteuid().as_raw() {
            self.user = Some(UserIds { uid: server.uid, gid: server.gid });
        }
        if self.user.is_some() && !geteuid().is_root() {
            let unreadable = if server.is_environment_unreadable {
                ", and cannot read its variables, such as HTTPS_PROXY"
            } else {
                ""
            };
            self.notes.push(format!(
                "Without sudo, the doctor cannot dial as that user{unreadable}. So testing through the API server."
            ));
            self.dial_settings.egress = EgressSelections::unsupported("the doctor is not run as root".into());
        } else if let EgressTransport::Unsupported(reason) = &self.dial_settings.egress.cluster {
            self.notes.push(format!("Services are tested through the API server, since {reason}."));
        }
    }
}
