//! An API server's own counts of its webhook calls.
//!
//! They are the only sign of a call that failed under `failurePolicy: Ignore`, or whose error was not the one that the
//! API server returned. They count from its start, so it is their change across a test that shows how things are now.

use std::collections::BTreeMap;
use std::time::Duration;

use hookway_cluster::callers::CallKind;

use crate::probe::result::History;
use crate::webhook::Webhook;

/// The webhook metrics of one API server, at one moment or over a period.
#[derive(Default)]
pub(super) struct Metrics {
    /// Tells the API server's process from others behind a load balancer.
    start_time: String,
    series: BTreeMap<Callee, BTreeMap<Counter, f64>>,
}

/// What the metrics know a webhook by. Admission webhooks in different configurations can share a name.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Callee {
    Mutating(String),
    Validating(String),
    /// The conversion webhook of the CRD with this name.
    Conversion(String),
}

/// The calls to one [`Callee`].
#[derive(Debug, Default, PartialEq)]
pub(super) struct Counts {
    pub(super) calls: u64,
    /// The calls that got a valid reply, which may be a denial.
    pub(super) answered: u64,
    /// The calls that failed under the failure policy that was asked for.
    pub(super) failed: u64,
    /// The HTTP statuses that the API server recorded for failed calls. It makes one up where it got no reply.
    pub(super) statuses: Vec<u16>,
    pub(super) total_time: Duration,
}

impl Callee {
    /// What the metrics know `webhook` by. They do not count the calls to an aggregated API.
    pub(super) fn of(webhook: &Webhook) -> Option<Self> {
        match &webhook.call.kind {
            CallKind::Admission(admission) if webhook.is_mutating() => Some(Self::Mutating(admission.name.clone())),
            CallKind::Admission(admission) => Some(Self::Validating(admission.name.clone())),
            CallKind::Conversion { .. } => Some(Self::Conversion(webhook.object_name.clone())),
            CallKind::Aggregation { .. } => None,
        }
    }
}

impl Metrics {
    /// Reads the text of `/metrics`.
    pub(super) fn parse(text: &str) -> Self {
        let mut metrics = Self::default();
        for line in text.lines() {
            if let Some(start_time) = line.strip_prefix("process_start_time_seconds ") {
                metrics.start_time = start_time.into();
            } else if let Some((callee, counters, value)) = parse_line(line) {
                let series = metrics.series.entry(callee).or_default();
                for counter in counters {
                    *series.entry(counter).or_default() += value;
                }
            }
        }
        metrics
    }

    /// What was counted after `earlier`. It is `None` if the two are from different processes.
    pub(super) fn since(mut self, earlier: &Self) -> Option<Self> {
        for (callee, series) in &mut self.series {
            for (counter, value) in series {
                *value -= earlier.series.get(callee).and_then(|series| series.get(counter)).unwrap_or(&0.0);
            }
        }
        (self.start_time == earlier.start_time).then_some(self)
    }

    /// The counts for `callee`. Of the failures, those of webhooks with the other failure policy are left out.
    pub(super) fn counts(&self, callee: &Callee, fails_closed: bool) -> Counts {
        let Some(series) = self.series.get(callee) else { return Counts::default() };
        let value = |counter| series.get(&counter).copied().unwrap_or_default();
        let statuses = series.iter().filter_map(|(counter, value)| match counter {
            Counter::Status { status, was_rejected } if *was_rejected == fails_closed && *value > 0.0 => Some(*status),
            _ => None,
        });
        Counts {
            calls: value(Counter::Calls) as u64,
            answered: value(Counter::Answered) as u64,
            failed: value(if fails_closed { Counter::FailedClosed } else { Counter::FailedOpen }) as u64,
            statuses: statuses.collect(),
            total_time: Duration::try_from_secs_f64(value(Counter::Seconds)).unwrap_or_default(),
        }
    }

    /// All the calls to `callee`, which has this failure policy and this timeout.
    pub(super) fn history(&self, callee: &Callee, fails_closed: bool, timeout: Duration) -> History {
        let Counts { calls, failed, .. } = self.counts(callee, fails_closed);
        let mut buckets = self.series.get(callee).into_iter().flatten().filter_map(|(counter, count)| match counter {
            Counter::Within { bound, was_rejected } if *was_rejected == fails_closed => Some((*bound, *count)),
            _ => None,
        });
        // The buckets are far apart. Calls beyond a bound that is far below the timeout may have been merely slow.
        let near_timeout = buckets.clone().rfind(|(bound, _)| (timeout / 2..=timeout).contains(bound));
        let has_long_calls =
            near_timeout.zip(buckets.next_back()).is_some_and(|((_, shorter), (_, all))| shorter < all);
        History { calls, failed, has_timed_out: failed > 0 && has_long_calls }
    }
}

impl Counts {
    /// The mean time of a call, if there was one.
    pub(super) fn mean_time(&self) -> Option<Duration> {
        self.total_time.checked_div(self.calls.try_into().ok()?)
    }
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Counter {
    Calls,
    /// A bucket of the histogram. A call that failed open does not count as rejected.
    Within {
        bound: Duration,
        was_rejected: bool,
    },
    Seconds,
    Answered,
    FailedOpen,
    FailedClosed,
    Status {
        status: u16,
        was_rejected: bool,
    },
}

/// Reads one sample, and returns the counters that its value adds to. The labels that matter hold no commas or quotes.
fn parse_line(line: &str) -> Option<(Callee, Vec<Counter>, f64)> {
    let (name, rest) = line.strip_prefix("apiserver_")?.split_once('{')?;
    let (labels, value) = rest.rsplit_once("} ")?;
    let label =
        |key: &str| labels.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix("=\"")?.strip_suffix('"'));
    let value = value.parse().ok()?;
    let bucket = |was_rejected| {
        let bound = Duration::try_from_secs_f64(label("le")?.parse().ok()?).unwrap_or(Duration::MAX);
        Some(Counter::Within { bound, was_rejected })
    };
    if let Some(part) = name.strip_prefix("crd_conversion_webhook_duration_seconds_") {
        let counters = match (part, label("succeeded")?) {
            ("sum", _) => vec![Counter::Seconds],
            ("bucket", succeeded) => vec![bucket(succeeded != "true")?],
            ("count", "true") => vec![Counter::Calls, Counter::Answered],
            ("count", _) => vec![Counter::Calls, Counter::FailedClosed],
            _ => return None,
        };
        return Some((Callee::Conversion(label("crd_name")?.into()), counters, value));
    }
    let status = |key, was_rejected| Some(Counter::Status { status: label(key)?.parse().ok()?, was_rejected });
    let counters = match name.strip_prefix("admission_webhook_")? {
        "admission_duration_seconds_count" => vec![Counter::Calls],
        "admission_duration_seconds_sum" => vec![Counter::Seconds],
        "admission_duration_seconds_bucket" => vec![bucket(label("rejected")? == "true")?],
        "fail_open_count" => vec![Counter::FailedOpen],
        "request_total" if label("code")? == "200" => vec![Counter::Answered],
        "request_total" if label("rejected")? == "false" => vec![status("code", false)?],
        "rejection_count" => match label("error_type")? {
            "no_error" => vec![Counter::Answered],
            "calling_webhook_error" => vec![Counter::FailedClosed, status("rejection_code", true)?],
            _ => return None,
        },
        _ => return None,
    };
    let name = label("name")?.into();
    let callee = if label("type")? == "admit" { Callee::Mutating(name) } else { Callee::Validating(name) };
    Some((callee, counters, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_failing_open(times: u32, start_time: &str) -> Metrics {
        Metrics::parse(&format!(
            r#"process_start_time_seconds {start_time}
apiserver_admission_webhook_fail_open_count{{name="a.test",type="admit"}} {times}
apiserver_admission_webhook_request_total{{code="404",name="a.test",rejected="false",type="admit"}} {times}
"#
        ))
    }

    fn counts(metrics: Option<Metrics>, fails_closed: bool) -> Counts {
        metrics.unwrap().counts(&Callee::Mutating("a.test".into()), fails_closed)
    }

    #[test]
    fn only_failures_within_the_period_count() {
        let earlier = after_failing_open(7, "1");
        assert_eq!(counts(after_failing_open(7, "1").since(&earlier), false), Counts::default());
        let expected = Counts { failed: 2, statuses: vec![404], ..Counts::default() };
        assert_eq!(counts(after_failing_open(9, "1").since(&earlier), false), expected);
    }

    #[test]
    fn a_failure_is_not_counted_against_a_namesake_with_the_other_policy() {
        assert_eq!(counts(Some(after_failing_open(7, "1")), true), Counts::default());
    }

    #[test]
    fn a_call_counts_as_timed_out_only_beyond_a_bucket_that_is_near_the_timeout() {
        let bucket = |(bound, count)| {
            let labels = format!(r#"name="a.test",rejected="false",type="admit",le="{bound}""#);
            format!("apiserver_admission_webhook_admission_duration_seconds_bucket{{{labels}}} {count}\n")
        };
        let one_took_11_s = [("2.5", 4), ("10", 4), ("25", 5), ("+Inf", 5)].map(bucket).concat();
        let has_timed_out = |text: &str, seconds| {
            let callee = Callee::Mutating("a.test".into());
            Metrics::parse(text).history(&callee, false, Duration::from_secs(seconds)).has_timed_out
        };
        assert!(!has_timed_out(&one_took_11_s, 10));
        let one_failed = one_took_11_s + r#"apiserver_admission_webhook_fail_open_count{name="a.test",type="admit"} 1"#;
        assert_eq!([9, 10, 24, 30].map(|seconds| has_timed_out(&one_failed, seconds)), [false, true, false, false]);
    }

    #[test]
    fn the_counts_of_two_processes_are_not_compared() {
        assert!(after_failing_open(9, "2").since(&after_failing_open(7, "1")).is_none());
    }
}
