//! The nftables table `inet hookway`: its text, and the commands that install, update, read and remove it.
//!
//! The text is built from addresses and numbers alone, so no string from the cluster can inject a command into it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::error::CaptureError;
use super::options::CaptureOptions;
use super::plan::SetDiff;
use super::{nft, self_test};

/// The desired contents of the table.
pub(super) struct TableSpec<'a> {
    /// The destinations to redirect. They fill the sets `targets4` and `targets6`.
    pub(super) destinations: &'a BTreeSet<SocketAddr>,
    /// The addresses that have no route except Hookway's own. They fill the sets `unrouted4` and `unrouted6`.
    pub(super) unrouted: &'a BTreeSet<IpAddr>,
    /// The users whose connections are redirected. `None` means every user.
    pub(super) uids: Option<&'a BTreeSet<u32>>,
    /// The time after which the kernel removes the destinations by itself, if it should.
    pub(super) expires_after: Option<Duration>,
}

/// The state of the table in the kernel, whichever process installed it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InstalledTable {
    /// There is no table, or it cannot be listed.
    Absent,
    /// The table exists, but its redirect rules have been flushed.
    Flushed,
    RedirectsTo(u16),
}

impl TableSpec<'_> {
    /// Replaces the table in one transaction, so that no connection slips past between the old rules and the new.
    pub(super) async fn install(&self, options: &CaptureOptions) -> Result<(), CaptureError> {
        apply(&self.script(options)).await
    }

    /// Whether `listing`, from [`list`], still has as many elements and rules as this table. It is a cheap test for a
    /// set or a chain that something has flushed.
    pub(super) fn is_intact_in(&self, listing: &str) -> bool {
        // nft's concatenation, " . ", occurs once in each destination. For each of the two IP versions, it also occurs
        // in the set's type and in each redirect rule.
        let in_types_and_rules = 2 * (1 + self.sender_matches().len());
        listing.matches(" . ").count() >= self.destinations.len() + in_types_and_rules && listing.contains("reject")
    }

    /// Whether the connections of the user that runs this process are captured.
    pub(super) fn captures_own_user(&self) -> bool {
        self.uids.is_none_or(|uids| uids.contains(&nix::unistd::geteuid().as_raw()))
    }

    /// Returns the expressions that select whose connections are redirected, one for each redirect rule.
    fn sender_matches(&self) -> Vec<String> {
        let by_user = match self.uids {
            Some(uids) => format!("meta skuid {{ {} }} ", comma_separated(uids)),
            None => String::new(),
        };
        let mut matches = vec![by_user];
        if !self.captures_own_user() {
            // The self-test's connections must be redirected all the same.
            let priority = self_test::PACKET_PRIORITY;
            matches.push(format!("meta priority {:x}:{:x} ", priority >> 16, priority & 0xffff));
        }
        matches
    }

    /// Returns the script that replaces the table.
    fn script(&self, options: &CaptureOptions) -> String {
        let CaptureOptions { port, mark, .. } = options;
        let timeout = self.expires_after.map(|time| format!("timeout {}s; ", time.as_secs())).unwrap_or_default();
        let initializer = |list: Option<String>| list.map(|list| format!("elements = {list};")).unwrap_or_default();
        let mut sets = String::new();
        let mut redirects = String::new();
        let mut rejects = String::new();
        for (version, family, loopback) in [(4, "ip", "127.0.0.1"), (6, "ip6", "::1")] {
            let captured = initializer(element_list(self.destinations, version));
            let unrouted = initializer(element_list(self.unrouted, version));
            // The sets use `typeof`, because a set that nft 1.1.3 declares with `type` crashes older versions, such as
            // the one in kube-proxy's image.
            let _ = writeln!(sets, "set targets{version} {{ typeof {family} daddr . tcp dport; {timeout}{captured} }}");
            let _ = writeln!(sets, "set unrouted{version} {{ typeof {family} daddr; {unrouted} }}");
            // Only a SYN matches. A connection that is older than connection tracking on this host would otherwise be
            // redirected in mid-stream.
            let is_dial = format!("tcp flags & (syn | ack) == syn {family} daddr . tcp dport @targets{version}");
            for sender in self.sender_matches() {
                let _ = writeln!(redirects, "{sender}{is_dial} redirect to :{port}");
            }
            // Our routes lead to this host, so a packet that was not redirected must be rejected. It could otherwise
            // reach a local listener.
            for verdict in ["meta l4proto tcp reject with tcp reset", "reject"] {
                let _ = writeln!(rejects, "{family} saddr {loopback} {family} daddr @unrouted{version} {verdict}");
            }
        }
        // Priority -150 puts the redirect ahead of kube-proxy's NAT chains, which have -100.
        format!(
            "{DELETE_TABLE}table inet hookway {{\n\
             {sets}\
             chain capture {{ type nat hook output priority -150;\n\
             meta mark & {mark} == {mark} return\n\
             {redirects}}}\n\
             chain unrouted {{ type filter hook output priority 0;\n\
             {rejects}}}\n\
             }}\n"
        )
    }
}

/// Adds and removes elements of the installed table's sets, in one transaction.
pub(super) async fn update(destinations: &SetDiff<SocketAddr>, unrouted: &SetDiff<IpAddr>) -> Result<(), CaptureError> {
    let mut script = String::new();
    for version in [4, 6] {
        let mut add_command = |verb: &str, set: &str, elements: Option<String>| {
            if let Some(elements) = elements {
                let _ = writeln!(script, "{verb} element inet hookway {set}{version} {elements}");
            }
        };
        add_command("delete", "targets", element_list(&destinations.removed, version));
        add_command("delete", "unrouted", element_list(&unrouted.removed, version));
        add_command("add", "targets", element_list(&destinations.added, version));
        add_command("add", "unrouted", element_list(&unrouted.added, version));
    }
    apply(&script).await
}

/// Checks that nft and the kernel accept the rules, without installing them.
pub(super) async fn dry_run(options: &CaptureOptions) -> Result<(), CaptureError> {
    let uids = options.users.initial_uids();
    let empty = TableSpec {
        destinations: &BTreeSet::new(),
        unrouted: &BTreeSet::new(),
        uids: uids.as_ref(),
        expires_after: None,
    };
    nft::run(&["--check", "-f", "-"], &empty.script(options)).await.map(drop)
}

/// Returns the installed table in full, or `None` if there is none. This is slow if the table has many destinations.
pub(super) async fn list() -> Option<String> {
    nft::run(&["--numeric", "list", "table", "inet", "hookway"], "").await.ok()
}

/// Finds out whether a table is installed, and which port it redirects to. This does not list the sets' elements.
pub(super) async fn installed() -> InstalledTable {
    let Ok(listing) = nft::run(&["--numeric", "--terse", "list", "table", "inet", "hookway"], "").await else {
        return InstalledTable::Absent;
    };
    let port = listing.split_once("redirect to :").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    port.map_or(InstalledTable::Flushed, InstalledTable::RedirectsTo)
}

/// Removes the table, if there is one.
pub(super) async fn remove() -> Result<(), CaptureError> {
    apply(DELETE_TABLE).await
}

/// Runs `script` as one transaction.
async fn apply(script: &str) -> Result<(), CaptureError> {
    nft::run(&["-f", "-"], script).await.map(drop)
}

/// A value that is kept in one of the table's sets.
trait SetElement {
    fn is_ipv4(&self) -> bool;

    fn to_nft(&self) -> String;
}

impl SetElement for SocketAddr {
    fn is_ipv4(&self) -> bool {
        self.is_ipv4()
    }

    fn to_nft(&self) -> String {
        format!("{} . {}", self.ip(), self.port())
    }
}

impl SetElement for IpAddr {
    fn is_ipv4(&self) -> bool {
        self.is_ipv4()
    }

    fn to_nft(&self) -> String {
        self.to_string()
    }
}

/// Returns the elements of one IP version in braces, or `None` if there are none, since nft cannot spell an empty list.
fn element_list<'a, T: SetElement + 'a>(elements: impl IntoIterator<Item = &'a T>, version: u8) -> Option<String> {
    let of_version = elements.into_iter().filter(|element| element.is_ipv4() == (version == 4));
    let list = comma_separated(of_version.map(SetElement::to_nft));
    if list.is_empty() { None } else { Some(format!("{{ {list} }}")) }
}

fn comma_separated(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The script that deletes the table. It declares the table first, so that it also succeeds if there was none.
const DELETE_TABLE: &str = "table inet hookway\ndelete table inet hookway\n";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inbound::capture::{CaptureScope, CaptureUsers};

    #[test]
    fn a_table_with_a_flushed_set_or_chain_is_not_intact() {
        let options = CaptureOptions {
            scope: CaptureScope::All,
            users: CaptureUsers::RootAndApiServer,
            port: 615,
            mark: "0x40".parse().unwrap(),
            api_server: None,
            outlive_restart: false,
        };
        let destinations = &["10.96.0.50:443".parse().unwrap()].into();
        let table = TableSpec { destinations, unrouted: &BTreeSet::new(), uids: None, expires_after: None };
        let intact = table.script(&options);
        assert!(table.is_intact_in(&intact));
        for flushed in ["elements", "redirect", "reject"] {
            let rest: String = intact.lines().filter(|line| !line.contains(flushed)).collect();
            assert!(!table.is_intact_in(&rest), "{flushed}");
        }
    }
}
