//! The metrics of tumblr's injector, under its names, for the dashboards of those who move over.

use std::time::Instant;

use hookway_base::net::http::Response;
use hyper::Method;
use hyper::body::Body;
use metrics::{Gauge, counter, gauge, histogram};

use crate::decision::{Outcome, Skip};
use crate::patch::editor::PatchText;

/// The buckets of each histogram.
pub const TUMBLR_BUCKETS: [(&str, &[f64]); 2] =
    [(DURATION, &[0.001, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0]), (SIZE, &[100.0, 200.0, 500.0, 900.0, 1500.0, 5000.0])];

/// One request, counted as in flight until it is dropped.
pub struct TumblrMetrics {
    handler: &'static str,
    method: &'static str,
    started: Instant,
    in_flight: Gauge,
}

impl TumblrMetrics {
    /// `None` for a path that tumblr's injector does not serve.
    pub fn begin(path: &str, method: &Method) -> Option<Self> {
        let handler =
            ["mutate", "health", "metrics"].into_iter().find(|handler| path.strip_prefix('/') == Some(handler))?;
        let method = ["get", "head", "post"].into_iter().find(|known| method.as_str().eq_ignore_ascii_case(known));
        let in_flight = gauge!("http_in_flight_requests");
        in_flight.increment(1);
        Some(Self { handler, method: method.unwrap_or("unknown"), started: Instant::now(), in_flight })
    }

    pub fn end(self, response: &Response) {
        counter!("http_api_requests_total", "code" => response.status().as_str().to_owned(), "method" => self.method)
            .increment(1);
        histogram!(DURATION, "handler" => self.handler, "method" => self.method).record(self.started.elapsed());
        histogram!(SIZE).record(response.body().size_hint().lower() as f64);
    }

    /// `None` is a review that could not be read.
    pub(crate) fn count(outcome: Option<&Outcome<PatchText>>) {
        let (status, reason, requested) = match outcome {
            None => ("error", "unmarshal_error", None),
            Some(Outcome::Denied(_)) => ("error", "patching_error", None),
            Some(Outcome::Injected { names, .. }) => ("success", "all_groovy", names.first().cloned()),
            Some(Outcome::Skipped(skip)) => ("skipped", reason(skip), None),
        };
        counter!("injections", "status" => status, "reason" => reason, "requested" => requested.unwrap_or_default())
            .increment(1);
    }
}

impl Drop for TumblrMetrics {
    fn drop(&mut self) {
        self.in_flight.decrement(1);
    }
}

fn reason(skip: &Skip) -> &'static str {
    match skip {
        Skip::ExcludedNamespace => "ignored_namespace",
        Skip::AlreadyInjected => "already_injected",
        Skip::NotAsked | Skip::OptedOut | Skip::NoDefault => "no_annotation",
        Skip::Missing(_) => "missing_config",
        Skip::StaticPod | Skip::HostNetwork => "unknown_error",
    }
}

const DURATION: &str = "http_request_duration_seconds";
const SIZE: &str = "http_response_size_bytes";
