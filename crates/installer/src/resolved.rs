//! Making systemd-resolved ask Hookway for the cluster's names.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;

use crate::machine::Machine;
use crate::systemd::systemctl;

/// Routes the cluster's names to `dns`, and exempts them from DNSSEC. Returns whether anything changed.
pub(crate) async fn use_hookway(machine: &mut Machine, dns: IpAddr, domain: &str) -> Result<bool> {
    let was_restart_due = machine.mark_restart_due(UNIT)?;
    let mut changed = machine.write(TRUST_ANCHORS, negative_trust_anchors(machine, domain), 0o644)?;
    changed |= machine.write(DROP_IN, format!("[Resolve]\nDNS={dns}\nDomains=~svc ~{domain}\n"), 0o644)?;
    if changed || was_restart_due {
        restart(machine).await?;
    }
    machine.clear_restart_due(UNIT)?;
    Ok(changed)
}

/// Undoes [`use_hookway`], if an install has called it.
pub(crate) async fn restore(machine: &mut Machine) -> Result<()> {
    let mut changed = machine.restore(DROP_IN)?;
    changed |= machine.restore(TRUST_ANCHORS)?;
    if changed && let Err(error) = restart(machine).await {
        machine.say(format_args!("warning: {UNIT} asks Hookway until it is restarted: {error}"));
    }
    Ok(())
}

/// Whether any configuration file, other than Hookway's drop-in, has a `DNS=` setting.
pub(crate) fn has_global_servers(machine: &Machine) -> bool {
    let mut files = other_files(machine, "systemd/resolved.conf.d", "conf");
    files.push(machine.locate("/etc/systemd/resolved.conf"));
    any_line(&files, |line| line.split_once('=').is_some_and(|(key, value)| key.trim() == "DNS" && !value.is_empty()))
}

/// The text of Hookway's file of negative trust anchors. No chain of trust leads from the root zone to the cluster's
/// names, so without these, even `DNSSEC=allow-downgrade` rejects Hookway's answers.
fn negative_trust_anchors(machine: &Machine, domain: &str) -> String {
    let mut text = format!("# The cluster's names are not signed.\nsvc\n{domain}\n");
    let others = other_files(machine, "dnssec-trust-anchors.d", "negative");
    if !any_line(&others, |line| !line.is_empty() && !line.starts_with(['#', ';'])) {
        text += "\n# The built-in list of systemd-resolved, which it drops once any file has an entry.\n";
        text.extend(BUILT_IN_ANCHORS.split_whitespace().map(|zone| format!("{zone}\n")));
        text.extend((16..=31).map(|octet| format!("{octet}.172.in-addr.arpa\n")));
    }
    text
}

/// The files with `extension` in `dir`, under each of systemd's configuration directories, except Hookway's own.
fn other_files(machine: &Machine, dir: &str, extension: &str) -> Vec<PathBuf> {
    let own = [DROP_IN, TRUST_ANCHORS].map(|path| machine.locate(path));
    let dirs = ["/etc", "/run", "/usr/local/lib", "/usr/lib"].map(|base| machine.locate(format!("{base}/{dir}")));
    let paths = dirs.iter().filter_map(|dir| dir.read_dir().ok()).flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension) && !own.contains(path)).collect()
}

/// Whether `is_match` holds for any line of `files`, without the white space around it.
fn any_line(files: &[PathBuf], is_match: impl Fn(&str) -> bool) -> bool {
    let mut contents = files.iter().filter_map(|path| std::fs::read(path).ok());
    contents.any(|content| String::from_utf8_lossy(&content).split(['\r', '\n']).map(str::trim).any(&is_match))
}

async fn restart(machine: &Machine) -> Result<()> {
    if !machine.has_alternate_root() && machine.announce_step(format_args!("restart {UNIT}")) {
        systemctl(&["try-restart", UNIT]).await?;
    }
    Ok(())
}

const UNIT: &str = "systemd-resolved";
const DROP_IN: &str = "/etc/systemd/resolved.conf.d/hookway.conf";
const TRUST_ANCHORS: &str = "/etc/dnssec-trust-anchors.d/hookway.negative";
/// The private zones that systemd-resolved does not validate by default, apart from those of 172.16.0.0/12.
const BUILT_IN_ANCHORS: &str = "alt corp home internal intranet lan local private test \
    home.arpa ipv4only.arpa resolver.arpa \
    10.in-addr.arpa 168.192.in-addr.arpa 170.0.0.192.in-addr.arpa 171.0.0.192.in-addr.arpa d.f.ip6.arpa";

#[cfg(test)]
mod tests {
    use super::*;

    /// What `read` makes of a host that has one file.
    fn with_file<T>(path: &str, content: &str, read: impl Fn(&Machine) -> T) -> T {
        let root = tempfile::tempdir().unwrap();
        let mut machine = Machine::open(Some(root.path()), false).unwrap();
        machine.write(path, content, 0o644).unwrap();
        read(&machine)
    }

    #[test]
    fn the_built_in_anchors_are_repeated_only_where_they_were_in_force() {
        for (path, content, is_repeated) in [
            ("/usr/lib/dnssec-trust-anchors.d/site.negative", "# ours\r\nsite.example\r\n", false),
            ("/etc/dnssec-trust-anchors.d/site.negative", "# none\n\n; yet\n", true),
            ("/etc/dnssec-trust-anchors.d/site.negative.bak", "site.example", true),
            (TRUST_ANCHORS, "svc", true),
        ] {
            let text = with_file(path, content, |machine| negative_trust_anchors(machine, "k8s.example"));
            assert!(text.contains("\nsvc\nk8s.example\n"), "{text}");
            assert_eq!(text.contains("\ncorp\n"), is_repeated, "{path}");
        }
    }

    #[test]
    fn only_a_setting_that_resolved_reads_is_a_global_server() {
        for (path, content, expected) in [
            ("/run/systemd/resolved.conf.d/site.conf", "[Resolve]\r\n DNS = 10.0.0.2\r\n", true),
            ("/etc/systemd/resolved.conf.d/site.conf.bak", "[Resolve]\nDNS=10.0.0.2\n", false),
            ("/etc/systemd/resolved.conf", "[Resolve]\n#DNS=10.0.0.2\nDNS= \nFallbackDNS=10.0.0.2\n", false),
            (DROP_IN, "[Resolve]\nDNS=127.0.0.153\n", false),
        ] {
            assert_eq!(with_file(path, content, has_global_servers), expected, "{path}");
        }
    }
}
