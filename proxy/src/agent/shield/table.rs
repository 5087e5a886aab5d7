//! One of the shield's nftables tables, written over netlink, because the agent's image has no `nft`.

use std::io;
use std::sync::Arc;

use hookway_base::text::describe_io_error;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute,
    SetFlags, SetMessage, TableAttribute, TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::sys::{Socket, protocols};
use tokio::task::spawn_blocking;

use super::rules::{self, ARMED_SET, Family, GUARD_CHAIN, Rule};
use crate::tunnel::shield::SHIELD_TIMEOUT;

/// A table that this process owns. Nothing else can change it, not even `nft flush ruleset`, and the kernel deletes it
/// when this value is dropped or the process dies.
pub(super) struct Table {
    socket: Arc<Socket>,
    family: Family,
    name: String,
    /// The `SO_PRIORITY` of the connections that test this table. Like the name it is random, because two agents
    /// overlap on a node while one replaces the other.
    pub(super) test_priority: u32,
    drops: Vec<Rule>,
}

/// Why the kernel did not take a table or its rules.
#[derive(Debug, thiserror::Error)]
pub(super) enum TableError {
    #[error("the agent lacks CAP_NET_ADMIN, which the chart gives it with agent.shield=true")]
    Unprivileged,
    #[error(
        "the kernel refused the rules ({}); the shield needs Linux 5.12 or later, with nftables for inet and bridge",
        describe_io_error(.0)
    )]
    Refused(io::Error),
}

impl Table {
    /// Creates a table that guards nothing yet.
    pub(super) async fn create(family: Family) -> Result<Self, TableError> {
        let mut socket = Socket::new(protocols::NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(5, 0)).map_err(io::Error::from)?;
        // A transaction is one datagram. Without the privilege for this, the transaction is refused anyway.
        let _ = setsockopt(&socket, sockopt::SndBufForce, &MAX_TRANSACTION_BYTES);
        let test_priority = TEST_PRIORITIES | fastrand::u32(..1 << 24);
        let name = format!("hookway-shield-{test_priority:x}");
        let table = Self { socket: Arc::new(socket), family, name, test_priority, drops: Vec::new() };

        let attributes = vec![TableAttribute::Name(table.name.clone()), TableAttribute::Flags(TableFlags::Owner)];
        let mut changes = vec![NfTablesMessage::NewTable(TableMessage { attributes }), table.new_armed_set()];
        changes.push(table.new_chain(GUARD_CHAIN, Vec::new()));
        for chain in rules::base_chains(family, test_priority) {
            let hook = vec![Hook::Number(HookNumber::Inet(chain.hook)), Hook::Priority(0)];
            let attached = vec![ChainAttribute::Hook(hook), ChainAttribute::Type("filter".into())];
            changes.push(table.new_chain(chain.name, attached));
            changes.extend(chain.rules.into_iter().map(|rule| table.new_rule(chain.name, rule)));
        }
        table.commit(changes).await?;
        Ok(table)
    }

    /// Replaces the rules that drop connections in one transaction, unless they are the same.
    pub(super) async fn set_drops(&mut self, drops: Vec<Rule>) -> Result<(), TableError> {
        if drops == self.drops {
            return Ok(());
        }
        let attributes = vec![RuleAttribute::Table(self.name.clone()), RuleAttribute::Chain(GUARD_CHAIN.into())];
        let mut changes = vec![NfTablesMessage::DeleteRule(RuleMessage { attributes })];
        let rules = [rules::renewal(self.test_priority)].into_iter().chain(drops.iter().cloned());
        changes.extend(rules.map(|rule| self.new_rule(GUARD_CHAIN, rule)));
        self.commit(changes).await?;
        self.drops = drops;
        Ok(())
    }

    fn new_armed_set(&self) -> NfTablesMessage {
        let attributes = vec![
            SetAttribute::Table(self.name.clone()),
            SetAttribute::Name(ARMED_SET.into()),
            SetAttribute::Id(1),
            SetAttribute::Flags(SetFlags::Timeout | SetFlags::Eval),
            SetAttribute::KeyType(NFT_TYPE_INET_PROTO),
            SetAttribute::KeyLen(1),
            SetAttribute::Timeout(SHIELD_TIMEOUT.as_millis() as u64),
        ];
        NfTablesMessage::NewSet(SetMessage { attributes })
    }

    fn new_chain(&self, name: &str, mut attributes: Vec<ChainAttribute>) -> NfTablesMessage {
        attributes.extend([ChainAttribute::Table(self.name.clone()), ChainAttribute::Name(name.into())]);
        NfTablesMessage::NewChain(ChainMessage { attributes })
    }

    fn new_rule(&self, chain: &str, rule: Rule) -> NfTablesMessage {
        let attributes = vec![
            RuleAttribute::Table(self.name.clone()),
            RuleAttribute::Chain(chain.into()),
            RuleAttribute::Expressions(rule.into_iter().map(Into::into).collect()),
        ];
        NfTablesMessage::NewRule(RuleMessage { attributes })
    }

    /// Makes all of `changes` or none. It waits on a thread of its own, since the kernel takes one at a time.
    async fn commit(&self, changes: Vec<NfTablesMessage>) -> io::Result<()> {
        let transaction = encode_transaction(self.family, changes);
        let socket = self.socket.clone();
        let committing = spawn_blocking(move || {
            socket.send(&transaction, 0)?;
            // Errors come before the acknowledgement of the last change, so the first reply tells.
            let (reply, _) = socket.recv_from_full()?;
            match NetlinkMessage::<NetfilterMessage>::deserialize(&reply).map_err(io::Error::other)?.payload {
                NetlinkPayload::Error(reply) if reply.code.is_none() => Ok(()),
                NetlinkPayload::Error(reply) => Err(reply.to_io()),
                _ => Err(io::Error::other("an unexpected reply")),
            }
        });
        committing.await?
    }
}

impl From<io::Error> for TableError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::PermissionDenied { Self::Unprivileged } else { Self::Refused(error) }
    }
}

/// Encodes a batch of `changes`, of which only the last asks for an acknowledgement.
fn encode_transaction(family: Family, changes: Vec<NfTablesMessage>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut append = |message: NetfilterMessage, flags: u16| {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let start = bytes.len();
        bytes.resize(start + message.buffer_len(), 0);
        message.serialize(&mut bytes[start..]);
    };
    let batch = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
    let family = if family == Family::Inet { NetfilterProtoFamily::Inet } else { NetfilterProtoFamily::Bridge };
    append(NetfilterMessage::new(batch.clone(), ControlMessage::BatchBegin), 0);
    let count = changes.len();
    for (index, change) in changes.into_iter().enumerate() {
        let action = if matches!(change, NfTablesMessage::DeleteRule(_)) { 0 } else { NLM_F_CREATE | NLM_F_APPEND };
        let acknowledge = if index + 1 == count { NLM_F_ACK } else { 0 };
        append(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), change), action | acknowledge);
    }
    append(NetfilterMessage::new(batch, ControlMessage::BatchEnd), 0);
    bytes
}

/// The top byte of every test priority. It differs from that of capture's self-test.
const TEST_PRIORITIES: u32 = 0x7300_0000;
/// The number by which `nft` knows the type `inet_proto`. The kernel only stores it.
const NFT_TYPE_INET_PROTO: u32 = 12;
const MAX_TRANSACTION_BYTES: usize = 1 << 20;
