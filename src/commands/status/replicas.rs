//! The lines of `hookway status` about one webhook's reply times and its replicas.

use hookway_cluster::status::{PodStatus, ReplyStatus, WebhookStatus};

use super::text::format_seconds;

/// Describes the recent calls, the slowest pod, and what is out of service. It is empty if there is nothing to say.
pub(super) fn lines(webhook: &WebhookStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if webhook.failing_fast {
        lines.push("FAILING FAST: no endpoint answers its checks, so every connection is refused at once".into());
    }
    lines.extend(webhook.replies.iter().filter(|replies| replies.answered + replies.abandoned > 0).map(calls_line));
    let timed = webhook.pods.iter().filter_map(|pod| Some((pod.replies.median_seconds?, pod)));
    if let Some((_, pod)) = timed.max_by(|a, b| a.0.total_cmp(&b.0)) {
        lines.extend(reply_times(&pod.replies).map(|times| format!("slowest pod: {}; {times}", pod_name(pod))));
    }
    for pod in &webhook.pods {
        let Some(ejection) = &pod.ejection else { continue };
        let trial = if ejection.on_trial { ", now on trial" } else { "" };
        let age = format_seconds(ejection.seconds_ago);
        lines.push(format!("EJECTED {age} ago{trial}: {}: {}", pod_name(pod), ejection.detail));
    }
    lines
}

fn calls_line(replies: &ReplyStatus) -> String {
    let times = reply_times(replies).unwrap_or_else(|| "no recent reply".into());
    let ReplyStatus { calls_per_second, answered, abandoned, .. } = replies;
    format!("{calls_per_second:.2} calls/s; {times}; in all {answered} answered, {abandoned} abandoned")
}

fn reply_times(replies: &ReplyStatus) -> Option<String> {
    Some(format!("median {}, p99 {}", format_time(replies.median_seconds?), format_time(replies.p99_seconds?)))
}

fn format_time(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", seconds * 1000.0) } else { format!("{seconds:.2} s") }
}

fn pod_name(pod: &PodStatus) -> String {
    pod.name.as_ref().map_or_else(|| pod.address.clone(), |name| format!("{name} at {}", pod.address))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn lines_of(webhook: Value) -> Vec<String> {
        lines(&serde_json::from_value(webhook).unwrap())
    }

    #[test]
    fn a_webhook_that_has_had_no_call_gets_no_line() {
        assert_eq!(lines_of(json!({"replies": {}, "pods": [{"name": "a"}]})), [""; 0]);
    }

    #[test]
    fn the_rate_the_quantiles_the_slowest_pod_and_an_ejection_are_shown() {
        let webhook = json!({
            "replies": {"answered": 90, "abandoned": 2, "callsPerSecond": 1.5, "medianSeconds": 0.004, "p99Seconds": 2.5},
            "pods": [
                {"name": "a", "address": "10.244.1.7:9443", "replies": {"medianSeconds": 0.003, "p99Seconds": 2.6}},
                {"name": "b", "address": "10.244.1.8:9443", "replies": {"medianSeconds": 0.08, "p99Seconds": 0.1}},
                {"address": "10.244.1.9:9443", "ejection": {"detail": "it hangs", "secondsAgo": 40, "onTrial": true}},
            ],
        });
        let expected = [
            "1.50 calls/s; median 4.0 ms, p99 2.50 s; in all 90 answered, 2 abandoned",
            "slowest pod: b at 10.244.1.8:9443; median 80.0 ms, p99 100.0 ms",
            "EJECTED 40 s ago, now on trial: 10.244.1.9:9443: it hangs",
        ];
        assert_eq!(lines_of(webhook), expected);
    }
}
