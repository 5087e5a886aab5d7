//! End-to-end tests. Each runs the real binary in a lab of its own.

#![allow(clippy::unwrap_used, reason = "in a test, a panic is how a failure is reported")]

mod bundle;
mod capture;
mod certificates;
mod chart;
mod cluster;
mod command_line;
mod compat;
mod dns;
mod dns_conformance;
mod doctor;
mod egress;
mod enrolment;
mod full;
mod gateways;
mod inject_command;
mod injector;
mod install;
mod isolation;
mod kubeconfigs;
mod kubelet_certificates;
mod limits;
mod loaded;
mod memory;
mod monitoring;
mod moves;
mod own_ca;
mod packages;
mod relay;
mod release;
mod replicated;
mod restarts;
mod security;
mod sidecars;
mod soak;
mod stalls;
mod status;
mod status_truth;
mod steering;
mod streams;
mod support;
mod suspend;
mod tumblr;
mod watches;
mod webhooks;
