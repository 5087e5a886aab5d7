//! The metrics of the calls to each webhook. They are sampled, so that the series of a deleted webhook disappear.

use hookway_proxy::WebhookFigures;
use metrics::{counter, gauge};
use metrics_exporter_prometheus::formatting::{sanitize_label_value, write_help_line, write_type_line};

/// Records the counters and the gauges in the current recorder.
pub(super) fn sample(figures: &[WebhookFigures]) {
    for WebhookFigures { webhook, replies, ejected, is_failing_fast, .. } in figures {
        gauge!("hookway_webhook_ejected_endpoints", "webhook" => webhook.clone()).set(*ejected as f64);
        gauge!("hookway_webhook_failing_fast", "webhook" => webhook.clone()).set(u8::from(*is_failing_fast));
        let Some(replies) = replies else { continue };
        for (result, count) in [("answered", replies.answered), ("abandoned", replies.abandoned)] {
            counter!("hookway_webhook_calls_total", "webhook" => webhook.clone(), "result" => result).absolute(count);
        }
    }
}

/// The histogram of reply times, in Prometheus's text format. A recorder takes only single samples, and not buckets.
pub(super) fn render_reply_times(figures: &[WebhookFigures]) -> String {
    let mut text = String::new();
    for figures in figures {
        let Some(replies) = &figures.replies else { continue };
        if text.is_empty() {
            write_help_line(&mut text, NAME, None, None, "Time from a request to the end of the webhook's reply.");
            write_type_line(&mut text, NAME, None, None, "histogram");
        }
        let label = format!("webhook=\"{}\"", sanitize_label_value(&figures.webhook));
        for (bound, count) in &replies.buckets {
            text += &format!("{NAME}_bucket{{{label},le=\"{bound}\"}} {count}\n");
        }
        text += &format!("{NAME}_bucket{{{label},le=\"+Inf\"}} {}\n", replies.answered);
        text += &format!("{NAME}_sum{{{label}}} {}\n", replies.total_seconds);
        text += &format!("{NAME}_count{{{label}}} {}\n", replies.answered);
    }
    text
}

const NAME: &str = "hookway_webhook_reply_duration_seconds";
