//! The result of a decision.

use std::fmt;

use hookway_cluster::well_known::INJECT_ANNOTATION;
use serde_json::Value;

/// What the injector does with one pod. `Patch` is the form of the JSON patch, by default a list of operations.
#[derive(Debug)]
pub struct Decision<Patch = Vec<Value>> {
    pub outcome: Outcome<Patch>,
    /// Admission warnings, which the API server shows to whoever is creating the pod.
    pub warnings: Vec<String>,
}

/// Whether a pod is changed, admitted unchanged, or denied.
#[derive(Debug, PartialEq)]
pub enum Outcome<Patch = Vec<Value>> {
    /// The pod is admitted with its sidecars.
    Injected {
        /// The definitions that were applied, each as `name:version`.
        names: Vec<String>,
        /// The RFC 6902 patch.
        operations: Patch,
        /// The pod after the patch.
        pod: Value,
    },
    /// The pod is admitted unchanged.
    Skipped(Skip),
    /// The pod is denied for the given reason, because it must not run without the sidecars that it asked for.
    Denied(String),
}

/// The reason why a pod is admitted unchanged. It displays as a clause that can follow "because".
#[derive(Debug, PartialEq)]
pub enum Skip {
    /// Neither the pod nor its namespace asks for a sidecar.
    NotAsked,
    /// The pod or its namespace has `hookway.dev/inject: "false"`.
    OptedOut,
    /// The pod is in one of the [`Policy::excluded_namespaces`](crate::Policy::excluded_namespaces).
    ExcludedNamespace,
    /// The pod already has every sidecar that it asks for.
    AlreadyInjected,
    /// The pod is the mirror of a static pod. The kubelet runs that from a file, so a change would have no effect.
    StaticPod,
    /// The pod uses the host's network, and none of its sidecars allows that.
    HostNetwork,
    /// The namespace is labelled for injection, but names no definition.
    NoDefault,
    /// The pod asks by tumblr's annotation for this definition, which does not exist. tumblr's injector admits such a
    /// pod, so Hookway does too.
    Missing(String),
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAsked => write!(f, "it has no {INJECT_ANNOTATION} annotation, and its namespace has no default"),
            Self::OptedOut => write!(f, "{INJECT_ANNOTATION} is \"false\""),
            Self::ExcludedNamespace => f.write_str("pods in this namespace are never injected"),
            Self::AlreadyInjected => f.write_str("it already has what it asks for"),
            Self::StaticPod => f.write_str("it only mirrors a static pod"),
            Self::HostNetwork => f.write_str("it uses hostNetwork"),
            Self::NoDefault => {
                write!(f, "the namespace is labelled for injection, but has no {INJECT_ANNOTATION} annotation")
            }
            Self::Missing(name) => write!(f, "there is no definition {name:?}"),
        }
    }
}
