//! The metrics of tumblr's injector, under their original names, so that its users' dashboards keep working.

use std::time::Instant;

use hookway_base::net::http::Response;
use hyper::Method;
use hyper::body::Body;
use metrics::{Gauge, counter, gauge, histogram};

use crate::decision::{Outcome, Skip};
use crate::patch::PatchText;

/// The name of each of tumblr's histograms, with the bounds of its buckets.
pub const TUMBLR_BUCKETS: [(&str, &[f64]); 2] = [
    (DURATION_METRIC, &[0.001, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0]),
    (RESPONSE_SIZE_METRIC, &[100.0, 200.0, 500.0, 900.0, 1500.0, 5000.0]),
];

/// The measurement of one HTTP request. The request counts as in flight until this is dropped.
pub struct TumblrMetrics {
    handler: &'static str,
    method: &'static str,
    started: Instant,
    in_flight: Gauge,
}

impl TumblrMetrics {
    /// Starts to measure a request. Returns `None` for a path that tumblr's injector does not serve.
    pub fn begin(path: &str, method: &Method) -> Option<Self> {
        let handler = match path {
            "/mutate" => "mutate",
            "/health" => "health",
            "/metrics" => "metrics",
            _ => return None,
        };
        let method = ["get", "head", "post"].into_iter().find(|known| method.as_str().eq_ignore_ascii_case(known));
        let in_flight = gauge!("http_in_flight_requests");
        in_flight.increment(1);
        Some(Self { handler, method: method.unwrap_or("unknown"), started: Instant::now(), in_flight })
    }

    /// Records the request's duration, and the status and the size of its `response`.
    pub fn end(self, response: &Response) {
        let code = response.status().as_str().to_owned();
        counter!("http_api_requests_total", "code" => code, "method" => self.method).increment(1);
        histogram!(DURATION_METRIC, "handler" => self.handler, "method" => self.method).record(self.started.elapsed());
        histogram!(RESPONSE_SIZE_METRIC).record(response.body().size_hint().lower() as f64);
    }

    /// Counts a review that was decided.
    pub(super) fn count_outcome(outcome: &Outcome<PatchText>) {
        match outcome {
            Outcome::Injected { names, .. } => {
                count_injection("success", "all_groovy", names.first().cloned().unwrap_or_default());
            }
            Outcome::Skipped(skip) => count_injection("skipped", skip_reason(skip), String::new()),
            Outcome::Denied(_) => count_injection("error", "patching_error", String::new()),
        }
    }

    /// Counts a review that could not be parsed.
    pub(super) fn count_unreadable_review() {
        count_injection("error", "unmarshal_error", String::new());
    }
}

impl Drop for TumblrMetrics {
    fn drop(&mut self) {
        self.in_flight.decrement(1);
    }
}

fn count_injection(status: &'static str, reason: &'static str, requested: String) {
    counter!("injections", "status" => status, "reason" => reason, "requested" => requested).increment(1);
}

fn skip_reason(skip: &Skip) -> &'static str {
    match skip {
        Skip::ExcludedNamespace => "ignored_namespace",
        Skip::AlreadyInjected => "already_injected",
        Skip::NotAsked | Skip::OptedOut | Skip::NoDefault => "no_annotation",
        Skip::Missing(_) => "missing_config",
        Skip::StaticPod | Skip::HostNetwork => "unknown_error",
    }
}

const DURATION_METRIC: &str = "http_request_duration_seconds";
const RESPONSE_SIZE_METRIC: &str = "http_response_size_bytes";
