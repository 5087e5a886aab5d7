//! Routes for captured addresses that have none, because `connect()` fails before nftables sees a packet.
//!
//! They are in a table of their own, consulted after all others and only for captured users. So a real route always
//! wins, and every other address stays as unreachable as it was.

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

use super::CaptureError;
use super::plan::Change;
use crate::io::dial::Mark;

/// Whether `ip` has no route but ours. Ours are hidden from a marked socket, and connecting a UDP one sends nothing.
pub(super) fn is_unrouted(ip: IpAddr, mark: Mark) -> bool {
    let address = SocketAddr::new(ip, 9);
    Socket::new(Domain::for_address(address), Type::DGRAM, None)
        .is_ok_and(|socket| socket.set_mark(mark.bits()).is_ok() && socket.connect(&address.into()).is_err())
}

/// Makes our routes cover exactly `addresses`, for `uids` (`None` is everyone).
///
/// Given the `change` that led to them, it makes only that. Otherwise it compares them with every route of ours.
pub(super) async fn set(
    addresses: &BTreeSet<IpAddr>,
    change: Option<&Change<IpAddr>>,
    uids: Option<&BTreeSet<u32>>,
    mark: u32,
) -> Result<(), CaptureError> {
    let (connection, kernel, _) =
        rtnetlink::new_connection_with_strict_check().map_err(|error| CaptureError::Routes(error.to_string()))?;
    let ranges: Vec<_> = match uids {
        Some(uids) => uids.iter().map(|uid| Some(RuleUidRange { start: *uid, end: *uid })).collect(),
        None => vec![None],
    };
    let changing = async {
        if let Some(change) = change {
            change_routes(&kernel, change).await?;
        }
        for (version, family) in [(IpVersion::V4, AddressFamily::Inet), (IpVersion::V6, AddressFamily::Inet6)] {
            let is_of_family = |ip: &IpAddr| ip.is_ipv4() == (version == IpVersion::V4);
            // IPv4 addresses sort first.
            let has_any = addresses.first().into_iter().chain(addresses.last()).any(is_of_family);
            let ranges = if has_any { ranges.as_slice() } else { &[] };
            if change.is_none() {
                set_routes(&kernel, family, addresses.iter().copied().filter(is_of_family).collect()).await?;
            }
            set_rules(&kernel, version, family, ranges.to_vec(), mark).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = changing => result.map_err(|error: Error| CaptureError::Routes(error.to_string())),
        () = connection => Err(CaptureError::Routes("the netlink socket closed".into())),
    }
}

pub(super) async fn remove() -> Result<(), CaptureError> {
    set(&BTreeSet::new(), None, None, 0).await
}

/// The address that `route` is for, if it is one of ours.
pub(super) fn own(route: &RouteMessage) -> Option<IpAddr> {
    if !route.attributes.contains(&RouteAttribute::Table(TABLE)) || route.header.protocol != PROTOCOL {
        return None;
    }
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::V4(*ip)),
        RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::V6(*ip)),
        _ => None,
    })
}

async fn change_routes(kernel: &Handle, change: &Change<IpAddr>) -> Result<(), Error> {
    for ip in &change.removed {
        kernel.route().del(local_route(*ip)).execute().await?;
    }
    for ip in &change.added {
        kernel.route().add(local_route(*ip)).replace().execute().await?;
    }
    Ok(())
}

async fn set_routes(kernel: &Handle, family: AddressFamily, mut missing: BTreeSet<IpAddr>) -> Result<(), Error> {
    let mut ours = RouteMessage::default();
    ours.header.address_family = family;
    ours.attributes.push(RouteAttribute::Table(TABLE));
    for route in or_none(kernel.route().get(ours).execute().try_collect().await)? {
        if own(&route).is_some_and(|ip| !missing.remove(&ip)) {
            kernel.route().del(route).execute().await?;
        }
    }
    for ip in missing {
        kernel.route().add(local_route(ip)).replace().execute().await?;
    }
    Ok(())
}

async fn set_rules(
    kernel: &Handle,
    version: IpVersion,
    family: AddressFamily,
    mut missing: Vec<Option<RuleUidRange>>,
    mark: u32,
) -> Result<(), Error> {
    for rule in or_none(kernel.rule().get(version).execute().try_collect().await)? {
        let has = |attribute| rule.attributes.contains(&attribute);
        if rule.header.family != family || !has(RuleAttribute::Table(TABLE)) || !has(RuleAttribute::Protocol(PROTOCOL))
        {
            continue;
        }
        let users = rule.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::UidRange(range) => Some(*range),
            _ => None,
        });
        match missing.iter().position(|range| *range == users && has(RuleAttribute::FwMask(mark))) {
            Some(index) => drop(missing.remove(index)),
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
        rule.attributes
            .extend(range.map(RuleAttribute::UidRange).into_iter().chain([RuleAttribute::Protocol(PROTOCOL)]));
        request.execute().await?;
    }
    Ok(())
}

/// Of type `local`, because IPv6 turns any other route through loopback into a rejection.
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
    (route.header.kind, route.header.scope, route.header.protocol) = (RouteType::Local, RouteScope::Host, PROTOCOL);
    route.attributes.push(RouteAttribute::Oif(LOOPBACK_INDEX));
    route
}

/// The kernel reports a table that was never used, or a family that is turned off, as an error.
fn or_none<T>(listed: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    use nix::libc::{EAFNOSUPPORT, ENOENT, EOPNOTSUPP};
    match listed {
        Err(Error::NetlinkError(error)) if matches!(-error.raw_code(), ENOENT | EAFNOSUPPORT | EOPNOTSUPP) => {
            Ok(Vec::new())
        }
        listed => listed,
    }
}

const TABLE: u32 = 61500;
/// After the kernel's own last rule, which is 32767.
const PRIORITY: u32 = 61500;
/// Tags our routes and rules, so that nobody else's are removed.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(161);
const LOOPBACK_INDEX: u32 = 1;
