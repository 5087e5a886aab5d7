//! Adds routes for captured addresses that have none. Without a route, `connect()` fails before nftables sees a packet.
//!
//! The routes are in a routing table of their own, which a policy rule consults after all others, and only for the
//! captured users. So a real route always wins, and every other address stays as unreachable as it was.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use futures_util::TryStreamExt;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleUidRange};
use rtnetlink::{Error, Handle, IpVersion, RouteMessageBuilder};
use socket2::{Domain, Socket, Type};

use super::error::CaptureError;
use super::plan::SetDiff;
use crate::io::dial::Mark;

/// Whether `ip` has no route except Hookway's own.
///
/// It finds out by connecting a UDP socket, which sends nothing. The socket has `mark`, which hides our routes from it.
pub(super) fn is_unrouted(ip: IpAddr, mark: Mark) -> bool {
    let address = SocketAddr::new(ip, DISCARD_PORT);
    let Ok(socket) = Socket::new(Domain::for_address(address), Type::DGRAM, None) else { return false };
    socket.set_mark(mark.bits()).is_ok() && socket.connect(&address.into()).is_err()
}

/// Makes our routes cover exactly `addresses`, for the users in `uids`, or for every user if that is `None`.
///
/// With the `diff` that led to `addresses`, only those routes are changed. Without it, all of ours are listed and
/// compared.
pub(super) async fn reconcile(
    addresses: &BTreeSet<IpAddr>,
    diff: Option<&SetDiff<IpAddr>>,
    uids: Option<&BTreeSet<u32>>,
    mark: u32,
) -> Result<(), CaptureError> {
    let (connection, kernel, _) = rtnetlink::new_connection_with_strict_check().map_err(CaptureError::routes)?;
    // Each user needs a policy rule. One rule with no UID range serves every user.
    let uid_ranges: Vec<_> = match uids {
        Some(uids) => uids.iter().map(|uid| Some(RuleUidRange { start: *uid, end: *uid })).collect(),
        None => vec![None],
    };
    let requests = async {
        if let Some(diff) = diff {
            apply_diff(&kernel, diff).await?;
        }
        for (version, family) in [(IpVersion::V4, AddressFamily::Inet), (IpVersion::V6, AddressFamily::Inet6)] {
            let is_of_family = |ip: &IpAddr| ip.is_ipv4() == (version == IpVersion::V4);
            if diff.is_none() {
                reconcile_routes(&kernel, family, addresses.iter().copied().filter(is_of_family).collect()).await?;
            }
            // IPv4 addresses sort before IPv6 ones, so the first and the last show which families there are.
            let has_routes = addresses.first().into_iter().chain(addresses.last()).any(is_of_family);
            let wanted_rules = if has_routes { uid_ranges.clone() } else { Vec::new() };
            reconcile_policy_rules(&kernel, version, family, wanted_rules, mark).await?;
        }
        Ok::<_, Error>(())
    };
    tokio::select! {
        result = requests => result.map_err(CaptureError::routes),
        () = connection => Err(CaptureError::routes("the netlink socket closed")),
    }
}

/// Removes all of our routes and policy rules.
pub(super) async fn remove() -> Result<(), CaptureError> {
    reconcile(&BTreeSet::new(), None, None, 0).await
}

/// Returns the address that `route` leads to, if the route is one of ours.
pub(super) fn own_route_address(route: &RouteMessage) -> Option<IpAddr> {
    if !route.attributes.contains(&RouteAttribute::Table(TABLE)) || route.header.protocol != PROTOCOL {
        return None;
    }
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::V4(*ip)),
        RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::V6(*ip)),
        _ => None,
    })
}

async fn apply_diff(kernel: &Handle, diff: &SetDiff<IpAddr>) -> Result<(), Error> {
    for ip in &diff.removed {
        kernel.route().del(local_route(*ip)).execute().await?;
    }
    for ip in &diff.added {
        kernel.route().add(local_route(*ip)).replace().execute().await?;
    }
    Ok(())
}

/// Deletes our routes of one family that are not in `missing`, and adds those of `missing` that do not exist yet.
async fn reconcile_routes(kernel: &Handle, family: AddressFamily, mut missing: BTreeSet<IpAddr>) -> Result<(), Error> {
    let mut ours = RouteMessage::default();
    ours.header.address_family = family;
    ours.attributes.push(RouteAttribute::Table(TABLE));
    for route in or_empty(kernel.route().get(ours).execute().try_collect().await)? {
        let Some(ip) = own_route_address(&route) else { continue };
        let is_wanted = missing.remove(&ip);
        if !is_wanted {
            kernel.route().del(route).execute().await?;
        }
    }
    for ip in missing {
        kernel.route().add(local_route(ip)).replace().execute().await?;
    }
    Ok(())
}

/// Makes our policy rules of one family match `missing`, which has the UID range of each wanted rule. The rules send
/// packets without `mark` to our routing table.
async fn reconcile_policy_rules(
    kernel: &Handle,
    version: IpVersion,
    family: AddressFamily,
    mut missing: Vec<Option<RuleUidRange>>,
    mark: u32,
) -> Result<(), Error> {
    for rule in or_empty(kernel.rule().get(version).execute().try_collect().await)? {
        let has = |attribute| rule.attributes.contains(&attribute);
        let is_ours = has(RuleAttribute::Table(TABLE)) && has(RuleAttribute::Protocol(PROTOCOL));
        if rule.header.family != family || !is_ours {
            continue;
        }
        let uid_range = rule.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::UidRange(range) => Some(*range),
            _ => None,
        });
        match missing.iter().position(|range| *range == uid_range && has(RuleAttribute::FwMask(mark))) {
            Some(index) => _ = missing.remove(index),
            None => kernel.rule().del(rule).execute().await?,
        }
    }
    for range in missing {
        // `iif lo` means traffic that starts on this host, not traffic that it forwards.
        let mut request =
            kernel.rule().add().priority(PRIORITY).input_interface("lo").action(RuleAction::ToTable).table_id(TABLE);
        let rule = request.message_mut();
        rule.header.family = family;
        rule.attributes.extend([RuleAttribute::FwMark(0), RuleAttribute::FwMask(mark)]);
        rule.attributes.extend(range.map(RuleAttribute::UidRange));
        rule.attributes.push(RuleAttribute::Protocol(PROTOCOL));
        request.execute().await?;
    }
    Ok(())
}

/// Returns a route for `ip` through loopback. Its type is `local`, because IPv6 turns any other route through loopback
/// into a rejection.
fn local_route(ip: IpAddr) -> RouteMessage {
    let mut route = match ip {
        IpAddr::V4(ip) => RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(ip, 32)
            .pref_source(Ipv4Addr::LOCALHOST)
            .table_id(TABLE)
            .build(),
        IpAddr::V6(ip) => RouteMessageBuilder::<Ipv6Addr>::new()
            .destination_prefix(ip, 128)
            .pref_source(Ipv6Addr::LOCALHOST)
            .table_id(TABLE)
            .build(),
    };
    route.header.kind = RouteType::Local;
    route.header.scope = RouteScope::Host;
    route.header.protocol = PROTOCOL;
    route.attributes.push(RouteAttribute::Oif(LOOPBACK_INDEX));
    route
}

/// Treats a routing table that was never used, or a family that is turned off, as empty. The kernel reports both as
/// errors.
fn or_empty<T>(listed: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    use nix::libc::{EAFNOSUPPORT, ENOENT, EOPNOTSUPP};
    match listed {
        Err(Error::NetlinkError(error)) if matches!(-error.raw_code(), ENOENT | EAFNOSUPPORT | EOPNOTSUPP) => {
            Ok(Vec::new())
        }
        listed => listed,
    }
}

/// The ID of our routing table.
const TABLE: u32 = 61500;
/// The priority of our policy rules. It comes after the kernel's own last rule, which has 32767.
const PRIORITY: u32 = 61500;
/// The protocol number that tags our routes and rules, so that nobody else's are removed.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(161);
/// The interface index of `lo`, in every network namespace.
const LOOPBACK_INDEX: u32 = 1;
const DISCARD_PORT: u16 = 9;
