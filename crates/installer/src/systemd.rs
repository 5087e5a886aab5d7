//! Hookway's systemd units, and the binary that they run.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hookway_base::http;
use hookway_base::text::shell_word;
use serde_json::Value;
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

use crate::journal::Undo;
use crate::machine::Machine;

pub(crate) struct Unit {
    pub(crate) name: &'static str,
    pub(crate) state_dir: &'static str,
    unit: &'static str,
    admin_port: u16,
}

pub(crate) const HOST: Unit = Unit {
    name: "hookway",
    state_dir: "/var/lib/hookway",
    unit: include_str!("../../../deploy/hookway.service"),
    admin_port: 15020,
};
pub(crate) const AGENT: Unit = Unit {
    name: "hookway-agent",
    state_dir: "/var/lib/hookway-agent",
    unit: include_str!("../../../deploy/hookway-agent.service"),
    admin_port: 15021,
};

impl Unit {
    /// Puts the binary and the unit in place, enabled. Returns whether a restart is needed.
    pub(crate) fn install(&self, machine: &mut Machine) -> Result<bool> {
        ensure!(
            !machine.is_live() || Path::new("/run/systemd/system").exists(),
            "systemd is not running here; use --root DIR to get the files, and run them under your own supervisor"
        );
        machine.journal.services.insert(self.name.into());
        let was_cut_short = machine.expect_restart(self.name)?;
        let binary = std::fs::read("/proc/self/exe").context("cannot read this program's own file")?;
        // One that the operator put there is theirs to remove, and an older one is of no use to keep.
        let undo = (!machine.locate(BINARY).exists()).then_some(Undo::Remove);
        let is_new = machine.write_with(Path::new(BINARY), &binary, 0o755, undo)?;
        let unit = format!("{UNITS}/{}.service", self.name);
        let is_changed = machine.write_over_edits(&unit, self.unit)?;
        machine.link(Path::new(&format!("{UNITS}/multi-user.target.wants/{}.service", self.name)), &unit)?;
        machine.create_dir(self.state_dir, 0o700, Undo::RemoveState)?;
        machine.save().map(|()| was_cut_short || is_new || is_changed)
    }

    /// Gives the unit one variable, by a drop-in of its own, or takes it away. Returns whether that is a change.
    pub(crate) fn set_variable(&self, machine: &mut Machine, name: &str, value: Option<&str>) -> Result<bool> {
        let line = value.map(|value| format!("Environment={}", quoted(&format!("{name}={value}"))));
        self.set_drop_in(machine, name, line)
    }

    pub(crate) fn has_variable(&self, machine: &Machine, name: &str) -> bool {
        machine.locate(self.drop_in(name)).exists()
    }

    /// Lets it write to one more folder, or to none. Returns whether that is a change.
    pub(crate) fn set_writable(&self, machine: &mut Machine, folder: Option<&str>) -> Result<bool> {
        self.set_drop_in(machine, "writable", folder.map(|folder| format!("ReadWritePaths={}", quoted(folder))))
    }

    fn set_drop_in(&self, machine: &mut Machine, name: &str, line: Option<String>) -> Result<bool> {
        match line {
            Some(line) => machine.write_over_edits(&self.drop_in(name), &format!("[Service]\n{line}\n")),
            None => machine.restore(self.drop_in(name), false),
        }
    }

    fn drop_in(&self, name: &str) -> String {
        format!("{UNITS}/{}.service.d/{}.conf", self.name, name.to_lowercase().replace('_', "-"))
    }

    /// Starts it. If it is running, and `is_changed` or on an older binary, restarts it.
    pub(crate) async fn run(&self, machine: &mut Machine, is_changed: bool) -> Result<()> {
        if machine.has_own_root() {
            return machine.note_current(self.name);
        }
        let process = systemctl(&["show", "--property=MainPID", "--value", self.name]).await.unwrap_or_default();
        let is_current =
            std::fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|running| running == Path::new(BINARY));
        if (is_changed || !is_current)
            && machine.announce_step(format_args!("{} {}", if process == "0" { "start" } else { "restart" }, self.name))
        {
            systemctl(&["daemon-reload"]).await?;
            systemctl(&["restart", self.name])
                .await
                .with_context(|| format!("{0} did not start; see `journalctl -u {0}`", self.name))?;
        }
        machine.note_current(self.name)
    }

    pub(crate) async fn stop(&self, machine: &Machine) -> Result<()> {
        if !machine.has_own_root() && machine.announce_step(format_args!("stop {}", self.name)) {
            let is_loaded = systemctl(&["show", "--property=LoadState", "--value", self.name]).await? != "not-found";
            if is_loaded {
                systemctl(&["stop", self.name]).await?;
            }
        }
        Ok(())
    }

    /// Waits a while for it to be ready, and says what is missing if it is not.
    pub(crate) async fn report(&self, machine: &Machine) {
        if !machine.is_live() {
            return;
        }
        let deadline = Instant::now() + READY_TIMEOUT;
        let verdict = loop {
            let status = http::get_json(([127, 0, 0, 1], self.admin_port).into(), "/status").await;
            match status {
                Ok(status) if status["ready"] == true => break "is ready".into(),
                _ if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
                Ok(status) => {
                    let missing = status["missing"].as_array().into_iter().flatten().filter_map(Value::as_str);
                    break format!(
                        "is running, and keeps trying, but is not ready:{}",
                        String::from_iter(missing.map(|line| format!("\n  {line}")))
                    );
                }
                Err(problem) => {
                    break format!(
                        "was started, but its admin server at port {} is silent: {problem}",
                        self.admin_port
                    );
                }
            }
        };
        machine.say(format_args!("{} {verdict}", self.name));
    }
}

/// Whether the units' sandbox keeps them from seeing `path`.
pub(crate) fn is_hidden(path: &Path) -> bool {
    ["/root", "/home", "/run/user", "/tmp", "/var/tmp"].iter().any(|hidden| path.starts_with(hidden))
}

/// The units run as root without the capability that overrides permissions, so the installer can read more than they can.
pub(crate) fn check_readable(path: &Path) -> Result<()> {
    let real = path.canonicalize().unwrap_or(path.into());
    let is_closed = |place: &&Path| {
        place.metadata().is_ok_and(|found| !lets_root_in(found.uid(), found.gid(), found.mode(), found.is_dir()))
    };
    match path.ancestors().chain(real.ancestors()).find(is_closed) {
        Some(closed) => {
            let closed = shell_word(&closed.to_string_lossy());
            bail!("Hookway's unit cannot read {closed}, which another user owns; run: sudo chown root {closed}")
        }
        None => Ok(()),
    }
}

fn lets_root_in(owner: u32, group: u32, mode: u32, is_folder: bool) -> bool {
    let rights = if group == 0 { mode >> 3 } else { mode };
    owner == 0 || rights & (if is_folder { 1 } else { 4 }) != 0
}

/// Returns what it printed.
pub(crate) async fn systemctl(arguments: &[&str]) -> Result<String> {
    let running = timeout(SYSTEMCTL_TIMEOUT, Command::new("systemctl").args(arguments).kill_on_drop(true).output());
    let command = format!("systemctl {}", arguments.join(" "));
    match running.await {
        Ok(Ok(output)) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).trim().into()),
        Ok(Ok(output)) => bail!("{command} failed: {}", String::from_utf8_lossy(&output.stderr).trim()),
        Ok(Err(error)) => bail!("cannot run {command}: {error}"),
        Err(_) => bail!("{command} did not finish in time"),
    }
}

/// One word of a unit file.
fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '%' => "%%".into(),
        '"' | '\\' => format!("\\{c}"),
        c if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        c => c.to_string(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

const BINARY: &str = "/usr/local/bin/hookway";
const UNITS: &str = "/etc/systemd/system";
const READY_TIMEOUT: Duration = Duration::from_secs(15);
const SYSTEMCTL_TIMEOUT: Duration = Duration::from_secs(120);

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_stays_one_value_in_a_unit() {
        assert_eq!(super::quoted("A=/a b/%h\"\nExecStart=x"), r#""A=/a b/%%h\"\x0aExecStart=x""#);
    }
}
