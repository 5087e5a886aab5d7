//! `hookway install` and `hookway uninstall`.

mod files;
mod guides;
mod hard_way;
mod kubeadm;
mod outage;
mod real_hosts;
mod resolved;
