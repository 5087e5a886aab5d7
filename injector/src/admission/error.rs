//! The error for a request that gets no AdmissionReview in reply.

use hookway_base::net::http::{self, Response};
use hyper::StatusCode;

/// An HTTP error status with an explanation. The API server treats it as a failed call, and applies the
/// `failurePolicy`. A pod that is denied gets an ordinary reply instead.
pub(super) struct HttpError {
    status: StatusCode,
    message: String,
}

impl HttpError {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// The plain-text response that reports this error.
    pub(super) fn into_response(self) -> Response {
        http::text(self.status, self.message + "\n")
    }
}
