//! The writes to the cluster that are being refused, for `/status`.
//!
//! A refused write does not make a process unready, because the webhook that refuses it may be reachable only through
//! that process. This record is how an operator sees it instead.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use hookway_base::lock;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::api::ApiError;

/// The latest write of one resource, which the API server refused or did not answer.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RefusedWrite {
    /// The verb, as RBAC names it.
    pub verb: String,
    /// The resource, such as `configmaps`.
    pub resource: String,
    /// The failure in words, for people.
    pub reason: String,
    pub at: String,
    /// Whether the write is that of `hookway install host`, which is therefore unfinished.
    pub by_installer: bool,
}

impl RefusedWrite {
    /// Describes a write that has just failed for the installer.
    pub fn of_installer(error: &ApiError) -> Self {
        Self { by_installer: true, ..Self::new(error) }
    }

    /// The file in which an unfinished install leaves its refused write as JSON, for the unit to report.
    pub fn installer_file(state_dir: &Path) -> PathBuf {
        state_dir.join("unfinished-install.json")
    }

    /// The refused write of an unfinished install, followed by those of this process.
    pub fn current(state_dir: &Path) -> Vec<Self> {
        let stored = std::fs::read(Self::installer_file(state_dir)).ok();
        let of_installer = stored.and_then(|json| serde_json::from_slice(&json).ok());
        of_installer.into_iter().chain(lock(&OF_THIS_PROCESS).recent()).collect()
    }

    fn new(error: &ApiError) -> Self {
        Self {
            verb: error.verb().into(),
            resource: error.resource().into(),
            reason: error.to_string(),
            at: format!("{:.0}", Timestamp::now()),
            by_installer: false,
        }
    }
}

/// Records the outcome of an API call of this process, if the call is a write.
pub(crate) fn record_call(verb: &str, resource: &str, error: Option<&ApiError>) {
    if matches!(verb, "create" | "update" | "patch" | "delete" | "deletecollection") {
        lock(&OF_THIS_PROCESS).record(resource, error);
    }
}

/// The latest refusal for each resource. Hookway writes a fixed set of resources, which bounds its size.
struct WriteLog(BTreeMap<String, (Instant, RefusedWrite)>);

impl WriteLog {
    fn record(&mut self, resource: &str, error: Option<&ApiError>) {
        // A conflict and a missing object are ordinary answers, which callers act on.
        match error.filter(|error| !error.is_conflict() && !error.is_not_found()) {
            Some(error) => self.0.insert(resource.into(), (Instant::now(), RefusedWrite::new(error))),
            None => self.0.remove(resource),
        };
    }

    fn recent(&self) -> Vec<RefusedWrite> {
        self.0.values().filter(|(at, _)| at.elapsed() < FORGET_AFTER).map(|(_, write)| write.clone()).collect()
    }
}

/// It is global because every role makes API calls of its own.
static OF_THIS_PROCESS: Mutex<WriteLog> = Mutex::new(WriteLog(BTreeMap::new()));

/// A write that is still needed fails again within this time. One that another host has made meanwhile never does.
const FORGET_AFTER: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use super::*;

    fn error(code: u16) -> ApiError {
        let status = kube::core::Status { code, message: "failed calling webhook".into(), ..Default::default() };
        ApiError::new("create", "configmaps", &kube::Error::Api(status.boxed()))
    }

    fn log_with_a_refusal() -> WriteLog {
        let mut log = WriteLog(BTreeMap::new());
        log.record("configmaps", Some(&error(500)));
        log
    }

    #[test]
    fn a_refusal_stays_until_a_write_of_that_resource_gets_through() {
        for outcome in [None, Some(error(404)), Some(error(409))] {
            let mut log = log_with_a_refusal();
            log.record("secrets", None);
            assert_eq!(log.recent()[0].reason, "cannot create configmaps: failed calling webhook");
            log.record("configmaps", outcome.as_ref());
            assert_eq!(log.recent(), []);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_is_not_tried_again_is_forgotten() {
        let log = log_with_a_refusal();
        tokio::time::advance(FORGET_AFTER).await;
        assert_eq!(log.recent(), []);
    }
}
