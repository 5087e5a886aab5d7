//! Failed calls to the API server: a kind for code to match on, and a message that tells the operator what to do.

use hookway_base::text::root_cause;
use kube::core::Status;

/// A failed call to the API server. Its message names the verb and the resource as an RBAC rule would.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot {verb} {resource}: {cause}")]
pub struct ApiError {
    kind: ApiErrorKind,
    verb: &'static str,
    resource: String,
    cause: String,
}

/// Why a call to the API server failed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ApiErrorKind {
    /// The API server rejected the credentials (401).
    Unauthorized,
    /// RBAC does not allow the call (403).
    Forbidden,
    /// Something other than RBAC, such as an admission webhook or a quota, denied the call (403).
    Denied,
    /// The object, its namespace or its resource does not exist (404).
    NotFound,
    /// The object already exists, or another writer has changed it since it was read (409).
    Conflict,
    /// A list or a watch cannot resume from its resource version. Either the version is too old (410), or it is in
    /// the future because etcd has been restored (504).
    Expired,
    /// The API server is shedding load (429).
    TooManyRequests,
    /// The API server, or a load balancer in front of it, failed or timed out while handling the call (408 or 5xx).
    ServerError,
    /// The API server answered with any other error, as it does for an invalid object.
    Rejected,
    /// No whole response arrived: the connection or its TLS handshake failed, it broke, or the deadline passed.
    Unanswered,
    /// The objects that were returned could not be decoded.
    Unreadable,
}

impl ApiError {
    /// The words that the message of every [`ApiErrorKind::Forbidden`] error contains.
    ///
    /// They are for a reader that has only the text, as in another process's `/readyz`. Otherwise, use [`Self::kind`].
    pub const GRANT: &str = "grant the verb";

    /// Classifies kube's `error` from a call that tried to `verb` the `resource`.
    pub fn new(verb: &'static str, resource: &str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::unanswered(verb, resource, &root_cause(error));
        };
        let kind = ApiErrorKind::of_status(status);
        let cause = match kind {
            ApiErrorKind::Unauthorized => {
                "the API server rejected Hookway's credentials; check --kubeconfig, and restart if it was renewed"
                    .into()
            }
            ApiErrorKind::Forbidden => {
                let grant = Self::GRANT;
                format!("{}; {grant} {verb} on {resource}, as deploy/rbac.yaml and the chart do", status.message)
            }
            _ => status.message.trim().into(),
        };
        Self { kind, verb, resource: resource.into(), cause }
    }

    /// An error for objects of `resource` that could not be decoded.
    pub fn unreadable(resource: &str, problem: &str) -> Self {
        Self { kind: ApiErrorKind::Unreadable, verb: "read", resource: resource.into(), cause: problem.into() }
    }

    pub fn kind(&self) -> ApiErrorKind {
        self.kind
    }

    /// The verb of the call, such as `list`.
    pub fn verb(&self) -> &'static str {
        self.verb
    }

    /// The resource of the call, such as `leases.coordination.k8s.io`.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// A key by which to throttle this error in the log. The message would not do, because the API server puts details
    /// in it that differ at each attempt, such as the source port of its call to a webhook.
    pub fn throttle_key(&self) -> String {
        format!("{} {} {:?}", self.verb, self.resource, self.kind)
    }

    pub fn is_not_found(&self) -> bool {
        self.kind == ApiErrorKind::NotFound
    }

    /// Whether RBAC refused the call. A denial by a webhook has the same status code, but does not count.
    pub fn is_forbidden(&self) -> bool {
        self.kind == ApiErrorKind::Forbidden
    }

    /// Whether another writer created or changed the object first.
    pub fn is_conflict(&self) -> bool {
        self.kind == ApiErrorKind::Conflict
    }

    /// Whether the same request may succeed if it is sent again later.
    pub(super) fn is_transient(&self) -> bool {
        use ApiErrorKind::*;
        matches!(self.kind, TooManyRequests | ServerError | Unanswered | Unreadable)
    }

    /// An error for a call that got no response, or only a part of one.
    pub(super) fn unanswered(verb: &'static str, resource: &str, reason: &str) -> Self {
        let cause = format!("no answer from the API server: {reason}");
        Self { kind: ApiErrorKind::Unanswered, verb, resource: resource.into(), cause }
    }

    /// Adds to the message a command that the operator can run instead.
    pub(super) fn suggesting_command(self, command: &str) -> Self {
        Self { cause: format!("{}, or run `{command}`", self.cause), ..self }
    }
}

impl ApiErrorKind {
    /// Classifies an error response. In two cases, only the API server's message tells two causes apart.
    fn of_status(status: &Status) -> Self {
        match status.code {
            401 => Self::Unauthorized,
            // The authorizer's message has the form `User "u" cannot list resource "r"`.
            403 if status.message.contains(" cannot ") => Self::Forbidden,
            403 => Self::Denied,
            404 => Self::NotFound,
            409 => Self::Conflict,
            410 => Self::Expired,
            504 if status.message.contains("Too large resource version") => Self::Expired,
            429 => Self::TooManyRequests,
            408 | 500.. => Self::ServerError,
            _ => Self::Rejected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ApiErrorKind::*;
    use super::*;

    fn error_response(code: u16, message: &str) -> ApiError {
        let status = Status { code, message: message.into(), ..Status::default() };
        ApiError::new("list", "services", &kube::Error::Api(status.boxed()))
    }

    #[test]
    fn repeats_of_a_failure_share_a_throttle_key_although_their_messages_differ() {
        let key = |verb, port: u16| ApiError::unanswered(verb, "leases", &format!("reset at :{port}")).throttle_key();
        assert_eq!(key("update", 40001), key("update", 40002));
        assert_ne!(key("update", 40001), key("delete", 40001));
    }

    #[test]
    fn an_error_response_is_classified_by_its_status() {
        for (code, message, kind) in [
            (401, "Unauthorized", Unauthorized),
            (403, r#"User "u" cannot list resource "services""#, Forbidden),
            (403, r#"admission webhook "w" denied the request"#, Denied),
            (404, "", NotFound),
            (409, "", Conflict),
            (410, "", Expired),
            (422, "", Rejected),
            (429, "", TooManyRequests),
            (504, "Timeout: Too large resource version: 9, current: 2", Expired),
            (504, "Timeout", ServerError),
        ] {
            assert_eq!(error_response(code, message).kind(), kind, "{code} {message}");
        }
    }

    #[test]
    fn a_denial_that_quotes_our_advice_is_not_taken_for_rbac() {
        assert!(!error_response(403, "denied the request: grant the verb first").is_forbidden());
    }

    #[test]
    fn a_refusal_by_rbac_says_what_to_grant() {
        assert_eq!(
            error_response(403, "User cannot list").to_string(),
            "cannot list services: User cannot list; grant the verb list on services, as deploy/rbac.yaml and the \
             chart do"
        );
    }

    #[test]
    fn a_failed_connection_is_unanswered_and_worth_retrying() {
        let refused = std::io::Error::from(std::io::ErrorKind::ConnectionRefused);
        let error = ApiError::new("get", "pods", &kube::Error::Service(refused.into()));
        assert_eq!(error.kind(), Unanswered);
        assert!(error.is_transient());
    }
}
