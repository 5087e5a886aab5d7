//! Hookway's nftables table. Its text is built from addresses and numbers alone, so nobody's words can enter it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::plan::Change;
use super::{CaptureError, CaptureOptions, self_test};

pub(super) struct Table<'a> {
    pub(super) targets: &'a BTreeSet<SocketAddr>,
    /// The addresses that have no route but ours.
    pub(super) unrouted: &'a BTreeSet<IpAddr>,
    /// `None` is everyone.
    pub(super) uids: Option<&'a BTreeSet<u32>>,
    /// After this long, the kernel drops the targets by itself.
    pub(super) lifetime: Option<Duration>,
}

impl Table<'_> {
    /// Replaces the table in one transaction, so no connection slips past between the old rules and the new.
    pub(super) async fn install(&self, options: &CaptureOptions) -> Result<(), CaptureError> {
        run(&["-f", "-"], &self.script(options)).await.map(drop)
    }

    /// Whether `listing` can be this table's. Something may have flushed part of it since it was installed.
    pub(super) fn is_whole_in(&self, listing: &str) -> bool {
        // Each target has a dot between its address and port. So have each family's set type and redirects.
        let others = 2 * (1 + self.senders().len());
        listing.matches(" . ").count() >= self.targets.len() + others && listing.contains("reject")
    }

    pub(super) fn captures_own_user(&self) -> bool {
        self.uids.is_none_or(|uids| uids.contains(&nix::unistd::geteuid().as_raw()))
    }

    /// The matches for whose connections are redirected.
    fn senders(&self) -> Vec<String> {
        let mut senders = vec![self.uids.map(|uids| format!("meta skuid {{ {} }} ", joined(uids))).unwrap_or_default()];
        if !self.captures_own_user() {
            senders.push(format!("meta priority {:x}:{:x} ", self_test::PRIORITY >> 16, self_test::PRIORITY & 0xffff));
        }
        senders
    }

    fn script(&self, CaptureOptions { port, mark, .. }: &CaptureOptions) -> String {
        let timeout = self.lifetime.map(|time| format!("timeout {}s; ", time.as_secs())).unwrap_or_default();
        let (mut sets, mut redirects, mut rejects) = (String::new(), String::new(), String::new());
        for (version, family, loopback) in [(4, "ip", "127.0.0.1"), (6, "ip6", "::1")] {
            let elements = |list: Option<String>| list.map(|list| format!("elements = {list};")).unwrap_or_default();
            let targets = elements(list_of(self.targets, version));
            let unrouted = elements(list_of(self.unrouted, version));
            // A set that nft 1.1.3 declares by `type` crashes older ones, such as that in kube-proxy's image.
            let _ = writeln!(sets, "set targets{version} {{ typeof {family} daddr . tcp dport; {timeout}{targets} }}");
            let _ = writeln!(sets, "set unrouted{version} {{ typeof {family} daddr; {unrouted} }}");
            // Only a SYN: a connection older than connection tracking would otherwise be redirected in mid-stream.
            let is_dial = format!("tcp flags & (syn | ack) == syn {family} daddr . tcp dport @targets{version}");
            for sender in self.senders() {
                let _ = writeln!(redirects, "{sender}{is_dial} redirect to :{port}");
            }
            // Our routes lead to this host. What was not redirected must fail, not reach a local listener.
            for verdict in ["meta l4proto tcp reject with tcp reset", "reject"] {
                let _ = writeln!(rejects, "{family} saddr {loopback} {family} daddr @unrouted{version} {verdict}");
            }
        }
        // kube-proxy's NAT chains have priority -100.
        format!(
            "{DELETE}table inet hookway {{\n{sets}\
             chain capture {{ type nat hook output priority -150;\nmeta mark & {mark} == {mark} return\n{redirects}}}\n\
             chain unrouted {{ type filter hook output priority 0;\n{rejects}}}\n}}\n"
        )
    }
}

/// Changes the sets of the installed table, in one transaction.
pub(super) async fn update(targets: &Change<SocketAddr>, unrouted: &Change<IpAddr>) -> Result<(), CaptureError> {
    let mut script = String::new();
    for version in [4, 6] {
        let commands = [
            ("delete", "targets", list_of(&targets.removed, version)),
            ("delete", "unrouted", list_of(&unrouted.removed, version)),
            ("add", "targets", list_of(&targets.added, version)),
            ("add", "unrouted", list_of(&unrouted.added, version)),
        ];
        for (verb, set, elements) in commands {
            if let Some(elements) = elements {
                let _ = writeln!(script, "{verb} element inet hookway {set}{version} {elements}");
            }
        }
    }
    run(&["-f", "-"], &script).await.map(drop)
}

/// Tries the rules without installing them.
pub(super) async fn check(options: &CaptureOptions) -> Result<(), CaptureError> {
    let uids = options.users.initial_uids();
    let table = Table { targets: &BTreeSet::new(), unrouted: &BTreeSet::new(), uids: uids.as_ref(), lifetime: None };
    run(&["--check", "-f", "-"], &table.script(options)).await.map(drop)
}

/// The table as the kernel has it, if it has. With many targets this is slow.
pub(super) async fn list() -> Option<String> {
    run(&["--numeric", "list", "table", "inet", "hookway"], "").await.ok()
}

/// What there is of the table.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Installed {
    Nothing,
    /// A table whose redirects have been flushed.
    Remains,
    RedirectTo(u16),
}

pub(super) async fn installed() -> Installed {
    let Ok(listing) = run(&["--numeric", "--terse", "list", "table", "inet", "hookway"], "").await else {
        return Installed::Nothing;
    };
    let port = listing.split_once("redirect to :").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    port.map_or(Installed::Remains, Installed::RedirectTo)
}

pub(super) async fn remove() -> Result<(), CaptureError> {
    run(&["-f", "-"], DELETE).await.map(drop)
}

/// Returns the `nft` program that capture runs in a process whose `PATH` is `search_path`, or `None` if there is none.
pub fn find_nft(search_path: &OsStr) -> Option<PathBuf> {
    // An ordinary user's PATH often lacks the sbin directories.
    let dirs = env::split_paths(search_path).chain([PathBuf::from("/usr/sbin")]);
    dirs.map(|dir| dir.join("nft")).find(|program| program.is_file() && access(program, AccessFlags::X_OK).is_ok())
}

async fn run(arguments: &[&str], input: &str) -> Result<String, CaptureError> {
    let spawn = |program| {
        let mut command = Command::new(program);
        command.args(arguments).env("LC_ALL", "C").kill_on_drop(true).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => CaptureError::NftMissing,
        _ => CaptureError::Nft(format!("it could not be run: {error}")),
    };
    let search_path = env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    let mut child = spawn(find_nft(&search_path).ok_or(CaptureError::NftMissing)?).map_err(failed)?;
    let stdin = child.stdin.take();
    let feeding = async move {
        if let Some(mut stdin) = stdin {
            // If nft stops reading, its own message says why.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let running = tokio::time::timeout(TIMEOUT, async { tokio::join!(feeding, child.wait_with_output()).1 });
    let output = running.await.map_err(|_| CaptureError::Nft("it did not finish in time".into()))?.map_err(failed)?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    Err(explain(output.status, &String::from_utf8_lossy(&output.stderr)))
}

fn explain(status: ExitStatus, message: &str) -> CaptureError {
    let first_line = message.lines().next().unwrap_or("it gave no reason");
    CaptureError::Nft(match status.signal().map(Signal::try_from) {
        Some(Ok(signal @ (Signal::SIGSEGV | Signal::SIGABRT | Signal::SIGBUS | Signal::SIGILL))) => format!(
            "it crashed with {signal}; an nft can crash on rules that a newer one wrote, so upgrade \
             the nftables package"
        ),
        Some(signal) => format!("it was killed by {}", signal.map_or("a signal", Signal::as_str)),
        None if message.contains("Operation not permitted") => return CaptureError::Unprivileged,
        None => format!("{first_line}; capture needs nft 0.9.4 or later, and a kernel with nftables NAT"),
    })
}

/// Something that is kept in one of the table's sets.
trait Element {
    fn ip(&self) -> IpAddr;

    fn text(&self) -> String;
}

impl Element for SocketAddr {
    fn ip(&self) -> IpAddr {
        self.ip()
    }

    fn text(&self) -> String {
        format!("{} . {}", self.ip(), self.port())
    }
}

impl Element for IpAddr {
    fn ip(&self) -> IpAddr {
        *self
    }

    fn text(&self) -> String {
        self.to_string()
    }
}

/// The elements of one IP version, in braces. nft has no way to write an empty list.
fn list_of<'a, T: Element + 'a>(elements: impl IntoIterator<Item = &'a T>, version: u8) -> Option<String> {
    let of_version = elements.into_iter().filter(|element| element.ip().is_ipv4() == (version == 4));
    let list = joined(of_version.map(Element::text));
    (!list.is_empty()).then(|| format!("{{ {list} }}"))
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Declaring the table first lets the deletion succeed whether or not it existed.
const DELETE: &str = "table inet hookway\ndelete table inet hookway\n";
/// The directories that are searched if `PATH` is not set, as by `execvp`.
const DEFAULT_PATH: &str = "/usr/local/bin:/bin:/usr/bin";
const TIMEOUT: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::inbound::capture::{CaptureScope, CaptureUsers};

    #[test]
    fn the_first_executable_nft_in_the_search_path_is_found() {
        let root = tempfile::tempdir().unwrap();
        let dir_with_nft = |name: &str, mode: u32| {
            let dir = root.path().join(name);
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join("nft"), "").unwrap();
            fs::set_permissions(dir.join("nft"), Permissions::from_mode(mode)).unwrap();
            dir
        };
        let not_executable = dir_with_nft("not-executable", 0o644);
        let local = dir_with_nft("local", 0o755);
        let later = dir_with_nft("later", 0o755);
        let search_path = env::join_paths([&root.path().join("missing"), &not_executable, &local, &later]).unwrap();
        assert_eq!(find_nft(&search_path), Some(local.join("nft")));
        assert!(find_nft(not_executable.as_os_str()).is_none_or(|found| found.as_os_str() == "/usr/sbin/nft"));
    }

    #[test]
    fn a_crash_of_nft_is_not_blamed_on_the_kernel() {
        let crash = explain(ExitStatus::from_raw(Signal::SIGSEGV as i32), "").to_string();
        assert!(crash.starts_with("nft failed: it crashed with SIGSEGV") && !crash.contains("kernel"), "{crash}");
        let kill = explain(ExitStatus::from_raw(Signal::SIGKILL as i32), "").to_string();
        assert_eq!(kill, "nft failed: it was killed by SIGKILL");
    }

    #[test]
    fn a_table_with_a_flushed_set_or_chain_is_not_whole() {
        let options = CaptureOptions {
            scope: CaptureScope::All,
            users: CaptureUsers::RootAndApiServer,
            port: 615,
            mark: "0x40".parse().unwrap(),
            api_server: None,
            outlive_restart: false,
        };
        let targets = ["10.96.0.50:443".parse().unwrap()].into();
        let table = Table { targets: &targets, unrouted: &BTreeSet::new(), uids: None, lifetime: None };
        let whole = table.script(&options);
        assert!(table.is_whole_in(&whole));
        for flushed in ["elements", "redirect", "reject"] {
            let rest = String::from_iter(whole.lines().filter(|line| !line.contains(flushed)));
            assert!(!table.is_whole_in(&rest), "{flushed}");
        }
    }
}
