//! `hookway install agent`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hookway_certs::{Pair, Trust};
use hookway_cluster::api::Connection;

use crate::DEFAULT_NAMESPACE;
use crate::machine::Machine;
use crate::systemd::{AGENT, check_readable, is_hidden};

pub struct Agent {
    /// The kubelet's. `None` is that of an earlier install, or else the first of the usual ones.
    pub kubeconfig: Option<PathBuf>,
    /// `None` is that of an earlier install, or else the default.
    pub namespace: Option<String>,
    /// Gateways and their roots, for until the cluster can name them.
    pub first_gateways: Option<(Vec<String>, Trust)>,
}

impl Agent {
    pub async fn install(self, machine: &mut Machine) -> Result<()> {
        let is_settled = self.kubeconfig.is_none() && AGENT.has_variable(machine, KUBECONFIG_VARIABLE);
        let kubeconfig = if is_settled { None } else { Some(self.choose_kubeconfig(machine).await?) };

        let mut is_changed = AGENT.install(machine)?;
        if let Some(kubeconfig) = kubeconfig {
            is_changed |= AGENT.set_variable(machine, KUBECONFIG_VARIABLE, Some(&kubeconfig.to_string_lossy()))?;
        }
        if let Some(namespace) = self.namespace.as_deref() {
            let unusual = Some(namespace).filter(|name| *name != DEFAULT_NAMESPACE);
            is_changed |= AGENT.set_variable(machine, "HOOKWAY_NAMESPACE", unusual)?;
        }
        if let Some((gateways, roots)) = self.first_gateways {
            // A running agent would write its own memory over this.
            AGENT.stop(machine).await?;
            if machine.announce_step(format_args!("tell the agent of {}", gateways.join(", "))) {
                hookway_proxy::introduce_gateways(&machine.locate(AGENT.state_dir), gateways, roots)?;
            }
        }
        AGENT.run(machine, is_changed).await?;
        AGENT.report(machine).await;
        Ok(())
    }

    async fn choose_kubeconfig(&self, machine: &Machine) -> Result<PathBuf> {
        let usual = KUBECONFIGS.iter().map(PathBuf::from).find(|path| machine.locate(path).exists());
        let kubeconfig = self.kubeconfig.as_ref().map(std::path::absolute).transpose()?.or(usual);
        let kubeconfig = kubeconfig.with_context(|| {
            format!("there is no {}; give the kubelet's own with --kubeconfig", KUBECONFIGS.join(" or "))
        })?;
        check(&kubeconfig, machine).await.map(|()| kubeconfig)
    }
}

async fn check(kubeconfig: &Path, machine: &Machine) -> Result<()> {
    let shown = kubeconfig.display();
    ensure!(
        machine.has_own_root() || !is_hidden(kubeconfig),
        "the agent's unit cannot read {shown}; give the file that the kubelet itself uses, such as {}",
        KUBECONFIGS[0]
    );
    // Under another root, the files that it names are not where it says.
    let connection = match Connection::open(Some(
        &Some(machine.locate(kubeconfig)).filter(|path| path.exists()).unwrap_or(kubeconfig.into()),
    ))
    .await
    {
        Err(_) if machine.has_own_root() && machine.locate(kubeconfig).exists() => return Ok(()),
        result => result?,
    };
    if !machine.has_own_root() {
        let user = &connection.config.auth_info;
        let named = [&user.client_certificate, &user.client_key].into_iter().flatten().map(Path::new);
        [kubeconfig].into_iter().chain(named).try_for_each(check_readable)?;
    }
    match connection.client_certificate().and_then(|(certificate, key)| Pair::from_pem(&certificate, &key).ok()) {
        Some(pair) if pair.subject.kubelet().is_some() => Ok(()),
        _ => bail!(
            "{shown} holds no kubelet's client certificate, by which an agent proves its node; give the kubelet's own with --kubeconfig"
        ),
    }
}

const KUBECONFIG_VARIABLE: &str = "HOOKWAY_KUBECONFIG";
/// kubeadm's, and the hard way's.
const KUBECONFIGS: [&str; 2] = ["/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"];
