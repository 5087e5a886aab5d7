//! Installing, configuring, starting and stopping Hookway's systemd units.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hookway_cluster::well_known::DEFAULT_STATE_DIR;
use tokio::process::Command;
use tokio::time::timeout;

use crate::binary::Binary;
use crate::journal::Undo;
use crate::machine::Machine;

/// One of Hookway's systemd service units.
pub(crate) struct Unit {
    /// The unit's name, without `.service`.
    pub(crate) name: &'static str,
    pub(crate) state_dir: &'static str,
    /// The text of the unit file.
    text: &'static str,
}

/// The unit for a control-plane host.
pub(crate) const HOST_UNIT: Unit =
    Unit { name: "hookway", state_dir: DEFAULT_STATE_DIR, text: include_str!("../../../deploy/hookway.service") };

/// The unit for a worker.
pub(crate) const AGENT_UNIT: Unit = Unit {
    name: "hookway-agent",
    state_dir: "/var/lib/hookway-agent",
    text: include_str!("../../../deploy/hookway-agent.service"),
};

/// The variable for `--injector-registration`. An uninstall sets it to `off` before it deletes the registration, and an
/// install removes it, in case an uninstall was interrupted.
pub(crate) const REGISTRATION_VARIABLE: &str = "HOOKWAY_INJECTOR_REGISTRATION";

/// The `PATH` that systemd gives to a unit. systemd leaves out the last two where they are links into `/usr`.
pub(crate) const SYSTEMD_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

impl Unit {
    /// Installs the binary and the unit file, and enables the unit. Returns whether the unit needs a restart.
    pub(crate) fn install(&self, machine: &mut Machine) -> Result<bool> {
        ensure!(
            !machine.is_live() || Path::new("/run/systemd/system").exists(),
            "systemd is not running here; use --root DIR to get the files, and run them under your own supervisor"
        );
        machine.journal.services.insert(self.name.into());
        let was_restart_due = machine.mark_restart_due(self.name)?;

        let binary = Binary::running(machine);
        let binary_changed = binary.install(machine)?;

        let unit_file = self.file();
        let unit_changed = machine.write_managed(&unit_file, &binary.in_unit(self.text))?;
        let wanted_by = format!("{UNIT_DIR}/multi-user.target.wants/{}.service", self.name);
        machine.create_symlink(Path::new(&wanted_by), &unit_file)?;
        machine.create_dir(self.state_dir, 0o700, Undo::RemoveState)?;
        machine.save_journal()?;
        Ok(was_restart_due || binary_changed || unit_changed)
    }

    /// Sets an environment variable in a drop-in of its own, or removes that drop-in if `value` is `None`. Returns
    /// whether anything changed.
    pub(crate) fn set_variable(&self, machine: &mut Machine, name: &str, value: Option<&str>) -> Result<bool> {
        let line = value.map(|value| format!("Environment={}", quote(&format!("{name}={value}"))));
        self.set_drop_in(machine, name, line)
    }

    /// Whether [`Self::set_variable`] has set the variable, in this install or an earlier one.
    pub(crate) fn has_variable(&self, machine: &Machine, name: &str) -> bool {
        machine.locate(self.drop_in_path(name)).exists()
    }

    /// Lets the unit write to `dir` as well as to its own directories, or withdraws that if `dir` is `None`. Returns
    /// whether anything changed.
    pub(crate) fn set_writable_dir(&self, machine: &mut Machine, dir: Option<&str>) -> Result<bool> {
        self.set_drop_in(machine, "writable", dir.map(|dir| format!("ReadWritePaths={}", quote(dir))))
    }

    /// Starts the unit. If it is running already, it is restarted if `files_changed`, or if its binary was replaced.
    pub(crate) async fn ensure_running(&self, machine: &mut Machine, files_changed: bool) -> Result<()> {
        if machine.has_alternate_root() {
            return self.finish_start(machine);
        }
        let pid = self.main_pid().await.unwrap_or_default();
        // Once the binary has been replaced, the kernel adds " (deleted)" to this link.
        let exe = std::fs::read_link(format!("/proc/{pid}/exe"));
        let is_up_to_date = exe.is_ok_and(|exe| exe == Path::new(Binary::running(machine).path()));
        let verb = if pid == "0" { "start" } else { "restart" };
        if (files_changed || !is_up_to_date) && machine.announce_step(format_args!("{verb} {}", self.name)) {
            systemctl(&["daemon-reload"]).await?;
            let restarted = systemctl(&["restart", self.name]).await;
            restarted.with_context(|| format!("{0} did not start; see `journalctl -u {0}`", self.name))?;
        }
        self.finish_start(machine)
    }

    /// Stops the unit, if systemd knows it.
    pub(crate) async fn stop(&self, machine: &Machine) -> Result<()> {
        if !machine.has_alternate_root() && machine.announce_step(format_args!("stop {}", self.name)) {
            let load_state = systemctl(&["show", "--property=LoadState", "--value", self.name]).await?;
            if load_state != "not-found" {
                systemctl(&["stop", self.name]).await?;
            }
        }
        Ok(())
    }

    /// The id of the unit's process, as systemd prints it. It is "0" if the unit is not running.
    pub(crate) async fn main_pid(&self) -> Result<String> {
        systemctl(&["show", "--property=MainPID", "--value", self.name]).await
    }

    /// Clears up after the unit has started with its current files. Until then, systemd may need the former binary.
    fn finish_start(&self, machine: &mut Machine) -> Result<()> {
        let other = if self.name == HOST_UNIT.name { AGENT_UNIT } else { HOST_UNIT };
        let other_text = machine.read(other.file());
        Binary::running(machine).remove_unused_copy(machine, other_text.as_deref())?;
        machine.clear_restart_due(self.name)
    }

    fn file(&self) -> String {
        format!("{UNIT_DIR}/{}.service", self.name)
    }

    fn set_drop_in(&self, machine: &mut Machine, name: &str, line: Option<String>) -> Result<bool> {
        let path = self.drop_in_path(name);
        match line {
            Some(line) => machine.write_managed(&path, &format!("[Service]\n{line}\n")),
            None => machine.restore(path),
        }
    }

    fn drop_in_path(&self, name: &str) -> String {
        format!("{UNIT_DIR}/{}.service.d/{}.conf", self.name, name.to_lowercase().replace('_', "-"))
    }
}

/// Runs `systemctl`, and returns its standard output.
pub(crate) async fn systemctl(arguments: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(arguments).kill_on_drop(true).output();
    let command = format!("systemctl {}", arguments.join(" "));
    match timeout(SYSTEMCTL_TIMEOUT, output).await {
        Ok(Ok(output)) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).trim().into()),
        Ok(Ok(output)) => bail!("{command} failed: {}", String::from_utf8_lossy(&output.stderr).trim()),
        Ok(Err(error)) => bail!("cannot run {command}: {error}"),
        Err(_) => bail!("{command} did not finish in time"),
    }
}

/// Quotes `text` so that it is one word of a unit file, in which systemd expands no `%` specifier.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '%' => "%%".into(),
        '"' | '\\' => format!("\\{c}"),
        c if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        c => c.to_string(),
    };
    let escaped: String = text.chars().map(escape).collect();
    format!("\"{escaped}\"")
}

const UNIT_DIR: &str = "/etc/systemd/system";
const SYSTEMCTL_TIMEOUT: Duration = Duration::from_secs(120);

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_stays_one_value_in_a_unit() {
        assert_eq!(super::quote("A=/a b/%h\"\nExecStart=x"), r#""A=/a b/%%h\"\x0aExecStart=x""#);
    }
}
