//! Finding a pod's network interface, and whatever could take packets to it past nftables.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use futures_util::TryStreamExt;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage, LinkXdp, XdpAttached};
use rtnetlink::packet_route::tc::{TcAttribute, TcHandle};
use rtnetlink::{Error, Handle};

/// The node's network interfaces and those of its pods, at one moment.
#[derive(Default)]
pub(super) struct NodeNetwork {
    links: BTreeMap<u32, Link>,
    /// The addresses in each network namespace that a veth leads to, but for those of its loopback interface.
    addresses: BTreeMap<i32, Vec<Address>>,
}

/// How a pod is attached to this node.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct PodLink {
    /// The index of the node's end of the pod's veth pair. The kernel gives a later interface another index.
    pub(super) veth: u32,
    /// The index of the bridge that the veth is a port of. Without one, the node routes to the veth itself.
    pub(super) bridge: Option<u32>,
    /// Every address by which the pod can be routed to. A Service may list only one of them.
    pub(super) addresses: BTreeSet<IpAddr>,
}

/// Why rules on this node cannot be relied on to guard a pod.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum LinkProblem {
    #[error("no pod behind a veth interface has that address")]
    NotFound,
    #[error("the interface {0} uses eBPF, which can take packets past nftables")]
    Ebpf(String),
    #[error("the pod's interface belongs to {0}, which is not a Linux bridge")]
    OtherSwitch(String),
    #[error("the pod has a second network interface, which the rules would not cover")]
    SecondInterface,
}

#[derive(Default)]
struct Link {
    name: String,
    kind: Option<InfoKind>,
    /// The bridge or other switch that it is a port of.
    controller: Option<u32>,
    /// For a veth, the network namespace of its other end, and that end's index there.
    peer_namespace: Option<i32>,
    peer_index: Option<u32>,
    /// Whether an XDP program or a BPF filter of tc is attached.
    has_program: bool,
}

struct Address {
    interface: u32,
    ip: IpAddr,
    is_link_local: bool,
}

impl NodeNetwork {
    /// Asks the kernel. Reading the pods' addresses needs CAP_NET_ADMIN.
    pub(super) async fn read() -> io::Result<Self> {
        let (connection, kernel, _) = rtnetlink::new_connection_with_strict_check()?;
        tokio::select! {
            result = Self::read_from(&kernel) => result.map_err(io::Error::other),
            () = connection => Err(io::Error::other("the netlink socket closed")),
        }
    }

    /// Finds the pod that has `ip`.
    pub(super) fn locate(&self, ip: IpAddr) -> Result<PodLink, LinkProblem> {
        if let Some(link) = self.links.values().find(|link| link.uses_ebpf()) {
            return Err(LinkProblem::Ebpf(link.name.clone()));
        }
        let leads_to_ip = |(index, link): (&u32, &Link)| {
            let addresses = self.addresses.get(&link.pod_namespace()?)?;
            let found = addresses.iter().find(|found| found.ip == ip && Some(found.interface) == link.peer_index)?;
            Some((*index, link.controller, found.interface, addresses))
        };
        let (veth, controller, interface, addresses) =
            self.links.iter().find_map(leads_to_ip).ok_or(LinkProblem::NotFound)?;
        if addresses.iter().any(|address| address.interface != interface) {
            return Err(LinkProblem::SecondInterface);
        }
        if let Some(switch) = controller.and_then(|index| self.links.get(&index))
            && switch.kind != Some(InfoKind::Bridge)
        {
            return Err(LinkProblem::OtherSwitch(switch.name.clone()));
        }
        let routable = addresses.iter().filter(|address| !address.is_link_local);
        Ok(PodLink { veth, bridge: controller, addresses: routable.map(|address| address.ip).collect() })
    }

    async fn read_from(kernel: &Handle) -> Result<Self, Error> {
        let messages: Vec<_> = kernel.link().get().execute().try_collect().await?;
        let mut links: BTreeMap<_, _> = messages.into_iter().map(|link| (link.header.index, Link::of(link))).collect();
        for index in links_with_bpf_filters(kernel).await? {
            links.entry(index).or_default().has_program = true;
        }
        let mut addresses = BTreeMap::new();
        for namespace in links.values().filter_map(Link::pod_namespace).collect::<BTreeSet<_>>() {
            let mut request = kernel.address().get();
            request.message_mut().attributes.push(AddressAttribute::TargetNetNsId(namespace));
            // A namespace can go at any moment. Its pod is then not found.
            let found: Vec<_> = request.execute().try_collect().await.unwrap_or_default();
            addresses.insert(namespace, found.iter().filter_map(Address::of).collect());
        }
        Ok(Self { links, addresses })
    }
}

impl PodLink {
    /// Whether the veth is still there. It is deleted before the pod's address is free for another.
    pub(super) fn exists(&self) -> bool {
        nix::net::if_::if_indextoname(self.veth).is_ok_and(|name| !name.is_empty())
    }
}

impl Link {
    fn of(message: LinkMessage) -> Self {
        let mut link = Self::default();
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::LinkNetNsId(namespace) => link.peer_namespace = Some(namespace),
                LinkAttribute::Link(index) => link.peer_index = Some(index),
                LinkAttribute::Xdp(parts) => {
                    let is_attached = |part: &_| matches!(part, LinkXdp::Attached(how) if *how != XdpAttached::None);
                    link.has_program = parts.iter().any(is_attached);
                }
                LinkAttribute::LinkInfo(parts) => {
                    link.kind = parts.into_iter().find_map(|part| match part {
                        LinkInfo::Kind(kind) => Some(kind),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        link
    }

    fn pod_namespace(&self) -> Option<i32> {
        self.peer_namespace.filter(|_| self.kind == Some(InfoKind::Veth))
    }

    /// Netlink does not list the programs that are attached by tcx, so the CNIs that use it are known by their
    /// interfaces' names.
    fn uses_ebpf(&self) -> bool {
        self.has_program || self.kind == Some(InfoKind::Netkit) || EBPF_INTERFACES.contains(&self.name.as_str())
    }
}

impl Address {
    fn of(message: &AddressMessage) -> Option<Self> {
        let find = |is_local: bool| {
            message.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Local(ip) if is_local => Some(*ip),
                AddressAttribute::Address(ip) if !is_local => Some(*ip),
                _ => None,
            })
        };
        // Where there are both, `Address` is the other end of a point-to-point link.
        let ip = find(true).or_else(|| find(false)).filter(|ip| !ip.is_loopback())?;
        let is_link_local = ip.is_ipv6() && message.header.scope == AddressScope::Link;
        Some(Self { interface: message.header.index, ip, is_link_local })
    }
}

/// Lists the interfaces that have a BPF filter at tc's ingress or egress.
async fn links_with_bpf_filters(kernel: &Handle) -> Result<Vec<u32>, Error> {
    let qdiscs: Vec<_> = kernel.qdisc().get().execute().try_collect().await?;
    let mut found = Vec::new();
    for qdisc in qdiscs.iter().filter(|qdisc| qdisc.header.parent == TcHandle::INGRESS) {
        let index = qdisc.header.index;
        for request in [kernel.traffic_filter(index).get().ingress(), kernel.traffic_filter(index).get().egress()] {
            let filters: Vec<_> = request.execute().try_collect().await?;
            if filters.iter().any(|filter| filter.attributes.contains(&TcAttribute::Kind("bpf".into()))) {
                found.push(index.cast_unsigned());
            }
        }
    }
    Ok(found)
}

/// Interfaces that Cilium, and Calico in its eBPF mode, create on every node.
const EBPF_INTERFACES: [&str; 2] = ["cilium_host", "bpfin.cali"];

#[cfg(test)]
mod tests {
    use super::*;

    const POD: [u8; 4] = [10, 244, 1, 7];

    /// A node with one pod, whose veth 5 is a port of the switch 3.
    fn node(switch: InfoKind) -> NodeNetwork {
        let switch = Link { name: "switch".into(), kind: Some(switch), ..Link::default() };
        let veth = Link {
            kind: Some(InfoKind::Veth),
            controller: Some(3),
            peer_namespace: Some(1),
            peer_index: Some(2),
            ..Link::default()
        };
        let address = Address { interface: 2, ip: POD.into(), is_link_local: false };
        NodeNetwork { links: [(3, switch), (5, veth)].into(), addresses: [(1, vec![address])].into() }
    }

    #[test]
    fn a_port_of_open_vswitch_cannot_be_guarded() {
        assert_eq!(node(InfoKind::Bridge).locate(POD.into()).unwrap().bridge, Some(3));
        let switch = InfoKind::Other("openvswitch".into());
        assert_eq!(node(switch).locate(POD.into()), Err(LinkProblem::OtherSwitch("switch".into())));
    }

    #[test]
    fn a_pod_with_a_second_interface_cannot_be_guarded() {
        let mut node = node(InfoKind::Bridge);
        let second = Address { interface: 3, ip: [192, 168, 0, 9].into(), is_link_local: false };
        node.addresses.get_mut(&1).unwrap().push(second);
        assert_eq!(node.locate(POD.into()), Err(LinkProblem::SecondInterface));
    }

    #[test]
    fn cilium_is_recognised_although_no_program_is_listed() {
        let mut node = node(InfoKind::Bridge);
        node.links.insert(9, Link { name: "cilium_host".into(), ..Link::default() });
        assert_eq!(node.locate(POD.into()), Err(LinkProblem::Ebpf("cilium_host".into())));
    }
}
