//! The client side of the Kubernetes API: the connection, single calls, watches and Events.
//!
//! kube provides the typed calls. What lies under them is done here, because kube differs from kubectl in how it reads
//! a kubeconfig, presents credentials, verifies a server and chooses a proxy.

pub mod api;
mod connection;
mod connector;
mod credentials;
mod error;
pub(crate) mod events;
mod exec_plugin;
mod key_material;
mod kubeconfig;
pub mod proxy_env;
mod proxy_tunnel;
pub(crate) mod reflector;
mod renewal;
mod throttling;
mod tls;
mod transport;
pub(crate) mod watch;
