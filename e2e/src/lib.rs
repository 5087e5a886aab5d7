//! The lab: a real etcd and kube-apiserver, on hosts that are Linux namespaces.
//!
//! [`test`] runs a closure inside new network, mount and PID namespaces with no link to the machine's network. All of
//! its files are in memory and all of its processes die with it, so nothing is left behind, even after a crash.
//!
//! In the light tier a "pod" is a server on a worker. The [`full`] tier has real ones, and needs root.
//!
//! ```text
//!                 the lab's bridge: 10.0.0.1, a default gateway that drops everything
//!        ┌───────────────┴───────────────┐
//!   cp-0 10.0.0.10                  node-1 10.0.0.21
//!   kube-apiserver, hookway         pods 10.244.1.0/24 and fd00:244:1::/64
//! ```

#![allow(clippy::unwrap_used, reason = "in a test library, a panic is how a failure is reported")]

pub mod dns;
pub mod full;
pub mod objects;

mod api_client;
mod api_proxy;
mod cgroup;
mod control_plane;
mod guide;
mod hard_way;
mod hookway;
mod host;
mod http;
mod kubeadm;
mod kubectl;
mod lab;
mod load;
mod machine;
mod openssl;
mod package;
mod pki;
mod process;
mod programs;
mod replica;
mod resolved;
mod sandbox;
mod wait;
mod webhook;
mod writers;

pub use api_client::ApiClient;
pub use api_proxy::{ApiProxy, Requests};
pub use cgroup::MemoryLimit;
pub use control_plane::{ApiServer, ApiServerOptions, Egress};
pub use guide::guide_block;
pub use hard_way::HardWay;
pub use hookway::{Hookway, Inbound};
pub use host::Host;
pub use http::{Reply, exchange};
pub use kubeadm::KubeadmCluster;
pub use kubectl::Kubectl;
pub use lab::{Lab, repository_file};
pub use load::under_load;
pub use machine::Machine;
pub use openssl::CertificateSpec;
pub use package::build_deb;
pub use pki::{Identity, Pki};
pub use process::{Process, output};
pub use programs::faketime_library;
pub use replica::{Behaviour, Replica, ReplicaFault};
pub use sandbox::{full_test, program, setting, test};
pub use wait::{eventually, holds, within};
pub use webhook::{Quirk, Webhook};
pub use writers::{Write, WriteRecord, WriteResults, Writers};
