//! The shield's nftables rules, as the expressions that the kernel takes. They hold only numbers and addresses.
//!
//! There are two tables, because a bridge forwards between its ports without the IP hooks unless
//! `bridge-nf-call-iptables` is on. In the syntax of `nft`, with `SYN` for `tcp flags & (syn | ack) == syn`:
//!
//! ```text
//! table inet {
//!     chain postrouting { SYN meta priority TEST goto guard; SYN meta skuid >= 0 accept; SYN goto guard }
//!     chain guard { RENEW; oif VETH ARMED_PORT drop; oif BRIDGE ip daddr POD ARMED_PORT drop }
//! }
//! table bridge {
//!     chain forward { SYN goto guard }
//!     chain output { SYN meta priority TEST goto guard }
//!     chain guard { RENEW; oif VETH ARMED_PORT drop }
//! }
//! ```
//!
//! - Only a packet that a process of this node has sent has a socket, and so an `skuid`. Its source address would prove
//!   nothing, since masquerading gives the node's address to pods' packets. The hook is postrouting and not forward,
//!   which IPVS skips.
//! - `ARMED_PORT` is `tcp dport PORT meta l4proto @armed`, and `RENEW` is `meta priority TEST update @armed { meta
//!   l4proto }`. The set's one element has a timeout, so the rules match only while the self-test's packets keep
//!   coming. Renewing it by transactions would make every other reader of the ruleset, such as kube-proxy, start over.
//! - A SYN is dropped and not rejected, so that a connection that meets a rule about to be lifted succeeds when the
//!   SYN is sent again. No other packet is dropped, so no open connection breaks.

use std::net::IpAddr;

use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, InetHookNumber, Lookup, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};
use nix::libc;
use rtnetlink::packet_core::DefaultNla;

use super::network::PodLink;

/// The family of one of the shield's two tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Family {
    Inet,
    Bridge,
}

/// One rule, as its expressions in order.
pub(super) type Rule = Vec<Expressions>;

/// A chain that is attached to a hook. Its rules never change.
pub(super) struct BaseChain {
    pub(super) name: &'static str,
    /// The bridge family numbers its hooks as the inet family does.
    pub(super) hook: InetHookNumber,
    pub(super) rules: Vec<Rule>,
}

/// The chain that gets every SYN which this node has not sent, and those of the self-test.
pub(super) const GUARD_CHAIN: &str = "guard";
/// The set whose one element keeps the rules in force.
pub(super) const ARMED_SET: &str = "armed";

/// The base chains of a table whose test connections have the `SO_PRIORITY` of `test_priority`.
pub(super) fn base_chains(family: Family, test_priority: u32) -> Vec<BaseChain> {
    let to_guard = || verdict(vec![VerdictAttribute::Code(Verdict::Goto), VerdictAttribute::Chain(GUARD_CHAIN.into())]);
    let tests = [is_syn(), meta_is(MetaKey::Priority, &test_priority.to_ne_bytes()), to_guard()].concat();
    let others = [is_syn(), to_guard()].concat();
    match family {
        Family::Inet => {
            let has_socket = vec![load_meta(MetaKey::SocketUserId), compare(Operator::GreatherThanEqual, &[0; 4])];
            let own = [is_syn(), has_socket, final_verdict(libc::NF_ACCEPT)].concat();
            vec![BaseChain { name: "postrouting", hook: InetHookNumber::PostRouting, rules: vec![tests, own, others] }]
        }
        Family::Bridge => vec![
            BaseChain { name: "forward", hook: InetHookNumber::Forward, rules: vec![others] },
            BaseChain { name: "output", hook: InetHookNumber::LocalOut, rules: vec![tests] },
        ],
    }
}

/// The first rule of [`GUARD_CHAIN`], by which each test connection renews [`ARMED_SET`].
pub(super) fn renewal(test_priority: u32) -> Rule {
    let attributes = vec![
        DefaultNla::new(NFTA_DYNSET_SET_NAME, format!("{ARMED_SET}\0").into_bytes()),
        DefaultNla::new(NFTA_DYNSET_OP, libc::NFT_DYNSET_OP_UPDATE.to_be_bytes().into()),
        DefaultNla::new(NFTA_DYNSET_SREG_KEY, u32::from(REGISTER).to_be_bytes().into()),
    ];
    let update = vec![load_meta(MetaKey::L4Proto), Expressions::Other { expression_type: "dynset".into(), attributes }];
    [meta_is(MetaKey::Priority, &test_priority.to_ne_bytes()), update].concat()
}

/// The rules of [`GUARD_CHAIN`] for one port of a pod.
///
/// They name the pod's veth wherever the hook knows it. That covers every address of the pod, and no later pod.
pub(super) fn drops(family: Family, pod: &PodLink, port: u16) -> Vec<Rule> {
    let leaves_by = |interface: u32| meta_is(MetaKey::Oif, &interface.to_ne_bytes());
    let destinations = match (family, pod.bridge) {
        (Family::Inet, None) | (Family::Bridge, Some(_)) => vec![leaves_by(pod.veth)],
        (Family::Inet, Some(bridge)) => {
            pod.addresses.iter().map(|ip| [leaves_by(bridge), is_to(*ip)].concat()).collect()
        }
        (Family::Bridge, None) => Vec::new(),
    };
    let drop_if_armed = vec![
        load_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_DESTINATION_PORT_OFFSET, 2),
        compare(Operator::Equal, &port.to_be_bytes()),
        load_meta(MetaKey::L4Proto),
        Expressions::Lookup(vec![Lookup::Set(ARMED_SET.into()), Lookup::SourceRegister(REGISTER)]),
    ];
    let rest = [is_tcp(), drop_if_armed, final_verdict(libc::NF_DROP)].concat();
    destinations.into_iter().map(|destination| [destination, rest.clone()].concat()).collect()
}

fn is_tcp() -> Rule {
    meta_is(MetaKey::L4Proto, &[libc::IPPROTO_TCP as u8])
}

fn is_syn() -> Rule {
    let mask = Expressions::Bitwise(vec![
        Bitwise::SourceRegister(REGISTER),
        Bitwise::DestinationRegister(REGISTER),
        Bitwise::Length(1),
        Bitwise::Mask(DataAttribute::Value(vec![SYN | ACK])),
        Bitwise::Xor(DataAttribute::Value(vec![0])),
    ]);
    let flags = load_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS_OFFSET, 1);
    [is_tcp(), vec![flags, mask, compare(Operator::Equal, &[SYN])]].concat()
}

fn is_to(ip: IpAddr) -> Rule {
    let (protocol, offset, octets) = match ip {
        IpAddr::V4(ip) => (libc::NFPROTO_IPV4, IPV4_DESTINATION_OFFSET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::NFPROTO_IPV6, IPV6_DESTINATION_OFFSET, ip.octets().to_vec()),
    };
    let address = load_payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, octets.len() as u32);
    [meta_is(MetaKey::Nfproto, &[protocol as u8]), vec![address, compare(Operator::Equal, &octets)]].concat()
}

fn meta_is(key: MetaKey, value: &[u8]) -> Rule {
    vec![load_meta(key), compare(Operator::Equal, value)]
}

fn load_meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(REGISTER)])
}

fn load_payload(header: i32, offset: u32, length: u32) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(REGISTER),
        Payload::Base(header.cast_unsigned()),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

fn compare(operator: Operator, value: &[u8]) -> Expressions {
    let value = Cmp::Data(DataAttribute::Value(value.into()));
    Expressions::Cmp(vec![Cmp::SourceRegister(REGISTER), Cmp::Op(operator), value])
}

fn final_verdict(code: i32) -> Rule {
    verdict(vec![VerdictAttribute::Code(Verdict::Other(code.cast_unsigned()))])
}

fn verdict(attributes: Vec<VerdictAttribute>) -> Rule {
    let data = Immediate::Data(DataAttribute::Verdict(attributes));
    vec![Expressions::Immediate(vec![Immediate::DestinationRegister(Register::Verdict), data])]
}

/// The register through which each value passes from its load to its comparison.
const REGISTER: Register = Register::Reg1;
const IPV4_DESTINATION_OFFSET: u32 = 16;
const IPV6_DESTINATION_OFFSET: u32 = 24;
const TCP_DESTINATION_PORT_OFFSET: u32 = 2;
const TCP_FLAGS_OFFSET: u32 = 13;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
// From linux/netfilter/nf_tables.h.
const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_OP: u16 = 3;
const NFTA_DYNSET_SREG_KEY: u16 = 4;
