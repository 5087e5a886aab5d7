//! `hookway install agent`: setting up the agent on a worker.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hookway_base::text::one_line;
use hookway_certs::{Identity, TrustBundle};
use hookway_cluster::api::Connection;
use hookway_cluster::status::Status;
use hookway_cluster::well_known::DEFAULT_NAMESPACE;

use crate::distributions::{KUBELET_KUBECONFIGS, find_kubelet_kubeconfig};
use crate::machine::Machine;
use crate::readiness::{READY_TIMEOUT, UnitState, connected_gateways};
use crate::settings::SettingsParser;
use crate::systemd::AGENT_UNIT;
use crate::{readiness, sandbox};

/// The choices for an install or an upgrade of the agent.
pub struct AgentInstall {
    /// The kubelet's kubeconfig. `None` keeps that of an earlier install, or else looks in the usual places.
    pub kubeconfig: Option<PathBuf>,
    /// The namespace of Hookway's objects. `None` keeps that of an earlier install, or else takes the default.
    pub namespace: Option<String>,
    /// The addresses of gateways and the roots that verify them, for use until the agent finds gateways in the cluster.
    pub first_gateways: Option<(Vec<String>, TrustBundle)>,
}

/// The further choices for [`AgentInstall::run`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct AgentOptions {
    /// How long to wait for a tunnel before the install fails. With `None` it succeeds without one, because agents may
    /// be installed before any gateway.
    pub wait: Option<Duration>,
    /// The context to use in the kubeconfig. `None` is its current context, or on an upgrade keeps the earlier choice.
    pub context: Option<String>,
}

impl AgentInstall {
    /// Installs and starts the agent's unit, and reports whether it gets a tunnel.
    pub async fn run(self, machine: &mut Machine, parser: &dyn SettingsParser, options: &AgentOptions) -> Result<()> {
        let kubeconfig = self.new_kubeconfig(machine)?;
        let context = options.context.as_deref();
        match &kubeconfig {
            Some(kubeconfig) => ensure_usable(kubeconfig, context, machine).await?,
            None => ensure!(context.is_none(), "to change an installed agent's --context, give its --kubeconfig too"),
        }

        let mut files_changed = AGENT_UNIT.install(machine)?;
        if let Some(kubeconfig) = kubeconfig {
            let path = kubeconfig.to_string_lossy();
            files_changed |= AGENT_UNIT.set_variable(machine, KUBECONFIG_VARIABLE, Some(&path))?;
            files_changed |= AGENT_UNIT.set_variable(machine, "HOOKWAY_CONTEXT", context)?;
        }
        if let Some(namespace) = self.namespace.as_deref() {
            let value = if namespace == DEFAULT_NAMESPACE { None } else { Some(namespace) };
            files_changed |= AGENT_UNIT.set_variable(machine, "HOOKWAY_NAMESPACE", value)?;
        }
        if let Some((gateways, roots)) = self.first_gateways {
            // These go into the agent's state file, which a running agent would overwrite.
            AGENT_UNIT.stop(machine).await?;
            if machine.announce_step(format_args!("tell the agent of {}", gateways.join(", "))) {
                hookway_proxy::introduce_gateways(&machine.locate(AGENT_UNIT.state_dir), gateways, roots)?;
            }
        }
        AGENT_UNIT.ensure_running(machine, files_changed).await?;
        if machine.is_live() {
            report_tunnel(machine, parser, options.wait).await?;
        }
        Ok(())
    }

    /// The kubeconfig to give to the unit, or `None` if the unit keeps the one from an earlier install.
    fn new_kubeconfig(&self, machine: &Machine) -> Result<Option<PathBuf>> {
        if let Some(given) = &self.kubeconfig {
            return Ok(Some(std::path::absolute(given)?));
        }
        if AGENT_UNIT.has_variable(machine, KUBECONFIG_VARIABLE) {
            return Ok(None);
        }
        match find_kubelet_kubeconfig(machine) {
            Some(path) => Ok(Some(path.into())),
            None => bail!("there is no {}; give the kubelet's own with --kubeconfig", KUBELET_KUBECONFIGS.join(" or ")),
        }
    }
}

/// Waits for the agent's first tunnel, and says in one line how that ended. Without one, it fails if `wait` was given.
async fn report_tunnel(machine: &Machine, parser: &dyn SettingsParser, wait: Option<Duration>) -> Result<()> {
    let name = AGENT_UNIT.name;
    let has_tunnel = |status: &Status| status.ready && !connected_gateways(status).is_empty();
    let problem = match readiness::wait_until(&AGENT_UNIT, parser, wait.unwrap_or(READY_TIMEOUT), has_tunnel).await {
        UnitState::Answered(status) if has_tunnel(&status) => {
            machine.say(format_args!("{name} is ready, with a tunnel to {}", connected_gateways(&status).join(", ")));
            return Ok(());
        }
        UnitState::Answered(status) => {
            format!("{name} has no tunnel yet, and keeps trying: {}", why_no_tunnel(&status))
        }
        state @ UnitState::NotRunning => format!("there is no tunnel yet: {name} {state}"),
        state => format!("no tunnel could be confirmed: {name} {state}"),
    };
    ensure!(wait.is_none(), problem);
    machine.say(one_line(&problem));
    Ok(())
}

/// The agent's own account of what it lacks, and the remedy.
fn why_no_tunnel(status: &Status) -> String {
    let cause = status.missing.join("; ");
    let remedy = if status.agent.as_ref().is_some_and(|agent| !agent.gateways.is_empty()) {
        "Check that this worker reaches the gateway, and run `hookway status` on its host"
    } else {
        "Run `hookway install host` on the control-plane hosts"
    };
    format!("{cause}. {remedy}. If `hookway install host` is waiting there, run the command that it has printed")
}

/// Fails unless the unit can read `kubeconfig`, and it holds the client certificate of a kubelet.
async fn ensure_usable(kubeconfig: &Path, context: Option<&str>, machine: &Machine) -> Result<()> {
    ensure!(
        machine.has_alternate_root() || !sandbox::is_hidden(kubeconfig),
        "the agent's unit cannot read {}; give the file that the kubelet itself uses, such as {}",
        kubeconfig.display(),
        KUBELET_KUBECONFIGS[0]
    );
    let under_root = machine.locate(kubeconfig);
    let path = if under_root.exists() { &under_root } else { kubeconfig };
    let connection = match Connection::open_context(Some(path), context).await {
        // Under `--root`, the files that the kubeconfig names are not where it says, so it cannot be checked.
        Err(_) if machine.has_alternate_root() && under_root.exists() => return Ok(()),
        result => result?,
    };
    if !machine.has_alternate_root() {
        sandbox::ensure_readable(kubeconfig)?;
        let user = &connection.config.auth_info;
        for file in [&user.client_certificate, &user.client_key].into_iter().flatten() {
            sandbox::ensure_readable(Path::new(file))?;
        }
    }
    let identity =
        connection.client_certificate().and_then(|(certificate, key)| Identity::from_pem(&certificate, &key).ok());
    ensure!(
        identity.is_some_and(|identity| identity.subject.kubelet().is_some()),
        "{} holds no kubelet's client certificate, by which an agent proves its node; \
         give the kubelet's own with --kubeconfig",
        kubeconfig.display()
    );
    Ok(())
}

const KUBECONFIG_VARIABLE: &str = "HOOKWAY_KUBECONFIG";
