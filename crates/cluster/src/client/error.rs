//! Saying clearly why a call failed.

use hookway_base::text::root_cause;

/// A failed call, worded with the verb and resource that RBAC would have to grant.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot {verb} {resource}: {cause}")]
pub struct ApiError {
    verb: &'static str,
    resource: String,
    cause: String,
    code: Option<u16>,
}

impl ApiError {
    /// In the text of each refusal by RBAC.
    pub const GRANT: &str = "grant the verb";

    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// RBAC refused it. A webhook's denial has the same code.
    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403) && self.cause.contains(Self::GRANT)
    }

    pub fn unreadable(resource: &str, problem: &str) -> Self {
        Self { verb: "read", resource: resource.into(), cause: problem.into(), code: None }
    }

    /// Another writer got there first.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409)
    }

    /// The same request may work later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.code, None | Some(408 | 429 | 500..)) && !self.is_expired()
    }

    pub(crate) fn is_too_many_requests(&self) -> bool {
        self.code == Some(429)
    }

    pub(crate) fn is_unreadable(&self) -> bool {
        self.verb == "read" && self.code.is_none()
    }

    /// The resource version that a watch or a list resumed from is too old, or from a history that has been undone.
    pub(crate) fn is_expired(&self) -> bool {
        self.code == Some(410) || (self.code == Some(504) && self.cause.contains("Too large resource version"))
    }

    pub(crate) fn new(verb: &'static str, resource: &str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::unanswered(verb, resource, &root_cause(error));
        };
        let cause = match status.code {
            401 => "the API server rejected Hookway's credentials; check --kubeconfig, and restart if it was renewed"
                .into(),
            403 if status.message.contains(" cannot ") => {
                format!(
                    "{}; {} {verb} on {resource}, as deploy/rbac.yaml and the chart do",
                    status.message,
                    Self::GRANT
                )
            }
            _ => status.message.trim().into(),
        };
        Self { verb, resource: resource.into(), cause, code: Some(status.code) }
    }

    pub(crate) fn unanswered(verb: &'static str, resource: &str, why: &str) -> Self {
        Self { verb, resource: resource.into(), cause: format!("no answer from the API server: {why}"), code: None }
    }

    pub(super) fn or_else_run(self, command: &str) -> Self {
        Self { cause: format!("{}, or run `{command}`", self.cause), ..self }
    }
}
