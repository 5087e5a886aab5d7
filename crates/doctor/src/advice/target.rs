//! Making the commands in a fix act on the cluster that was examined, and not on the shell's default one.

use std::os::unix::fs::MetadataExt;

use hookway_base::host;
use hookway_base::text::shell_word;
use hookway_cluster::api::Connection;
use hookway_cluster::well_known::DEFAULT_NAMESPACE;

use crate::fixes::INSTALL_HOST;
use crate::inventory::Inventory;

/// How a command reaches the cluster in the way that the doctor did.
#[derive(Default)]
pub(super) struct CommandTarget {
    /// `--kubeconfig` and `--context`, each after a space, as far as they are not kubectl's defaults.
    flags: String,
    /// Hookway's `--namespace` after a space, unless it is the default.
    namespace_flag: String,
    /// `sudo` and a space, if the doctor ran under it with a kubeconfig that is not that of the user who will paste.
    sudo: String,
    is_control_plane_host: bool,
}

impl CommandTarget {
    pub(super) fn of(connection: &Connection, namespace: &str, inventory: &Inventory) -> Self {
        let mut target = Self::default();
        if let Some(path) = connection.kubeconfig() {
            let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
            target.flags += &format!(" --kubeconfig {}", shell_word(&path.to_string_lossy()));
        }
        if let Some(context) = connection.context() {
            target.flags += &format!(" --context {}", shell_word(context));
        }
        if namespace != DEFAULT_NAMESPACE {
            target.namespace_flag = format!(" --namespace {}", shell_word(namespace));
        }
        let owner = connection.kubeconfig().and_then(|path| path.metadata().ok()).map(|file| file.uid());
        let sudo_user = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse::<u32>().ok());
        if sudo_user.is_some_and(|uid| uid != 0 && Some(uid) != owner) {
            // sudo drops the variable, and kubectl would then act on root's default cluster.
            target.sudo = match std::env::var("KUBECONFIG") {
                Ok(paths) if connection.kubeconfig().is_none() => format!("sudo KUBECONFIG={} ", shell_word(&paths)),
                _ => "sudo ".into(),
            };
        }
        let own_addresses = host::addresses().unwrap_or_default();
        target.is_control_plane_host = inventory.api_server_hosts().contains_key(&host::name())
            || inventory.api_server_addresses().any(|address| own_addresses.contains(&address));
        target
    }

    /// Adapts one line of a fix. A command that is commented out, as an alternative, is adapted too.
    pub(super) fn apply_to(&self, line: &str) -> String {
        let command = line.trim_start_matches(['#', ' ']);
        let comment = &line[..line.len() - command.len()];
        let Self { flags, namespace_flag, sudo, .. } = self;
        if let Some(arguments) = command.strip_prefix("kubectl ") {
            let kubectl = format!("{sudo}kubectl{flags} ");
            format!("{comment}{kubectl}{}", arguments.replace("\"$(kubectl ", &format!("\"$({kubectl}")))
        } else if CLUSTER_COMMANDS.iter().any(|start| command.starts_with(start)) {
            format!("{comment}{sudo}{command}{flags}{namespace_flag}")
        } else if command.starts_with(INSTALL_HOST) && self.is_control_plane_host {
            format!("{line}{flags}{namespace_flag}")
        } else if command.starts_with("sudo hookway install ") {
            // This is for another machine or for an agent, and either has a kubeconfig of its own.
            format!("{line}{namespace_flag}")
        } else {
            line.into()
        }
    }
}

/// Hookway's commands that work on the cluster from the machine that the doctor ran on.
const CLUSTER_COMMANDS: [&str; 4] =
    ["hookway suspend ", "hookway resume ", "hookway status --cluster", "hookway doctor"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commands_that_reach_the_cluster_from_here_get_the_flags() {
        let target = CommandTarget { flags: " --context a".into(), sudo: "sudo ".into(), ..CommandTarget::default() };
        for (line, expected) in [
            ("kubectl get pods", "sudo kubectl --context a get pods"),
            (
                r#"kubectl patch "$(kubectl get)""#,
                r#"sudo kubectl --context a patch "$(sudo kubectl --context a get)""#,
            ),
            ("#   hookway suspend b", "#   sudo hookway suspend b --context a"),
            ("hookway status", "hookway status"),
            ("sudo hookway install host", "sudo hookway install host"),
            ("sudo hookway install agent", "sudo hookway install agent"),
        ] {
            assert_eq!(target.apply_to(line), expected);
        }
    }

    #[test]
    fn on_a_control_plane_host_the_install_gets_the_flags() {
        let target = CommandTarget { flags: " --context a".into(), is_control_plane_host: true, ..Default::default() };
        assert_eq!(target.apply_to(INSTALL_HOST), "sudo hookway install host --context a");
    }
}
