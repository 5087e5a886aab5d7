//! The health of each Service port that the API server calls, as real connections and periodic checks show it.
//!
//! A health check dials the Service by the same paths as a real call, and reads the certificate that the pod presents.
//! It sends no request. So it tests Hookway's own path to the webhook, whereas the doctor imitates the API server.

mod certificate;
mod checker;
mod records;

pub(crate) use self::checker::CheckError;
pub(super) use self::checker::{HealthChecker, check};
pub use self::records::WebhookCheck;
pub(super) use self::records::WebhookRecords;
