//! The HELP text of every metric.

use metrics::describe_gauge;

/// Gives every metric its HELP text in the current recorder. The exporter keeps descriptions by name alone, so
/// describing each as a gauge works for counters and histograms too.
pub(super) fn describe() {
    for &(name, help) in HELP {
        describe_gauge!(name, help);
    }
}

const HELP: &[(&str, &str)] = &[
    ("hookway_build_info", "Always 1. The label gives the version."),
    ("hookway_ready", "1 when every chosen role can do its job, which is when /readyz answers 200."),
    ("hookway_cluster_data_age_seconds", "How long changes may have been missed; 0 while every watch works."),
    ("hookway_tasks", "Tasks that are alive in this process."),
    ("hookway_log_dropped_lines_total", "Log lines dropped because standard error was not being read."),
    ("hookway_relay_leader", "1 on the replica of the relay that runs the controller."),
    ("hookway_relay_services", "Services that are relayed, as of the controller's last reconcile."),
    ("hookway_relay_obstacles", "Reasons for which Services are not relayed as asked; each is an Event."),
    ("hookway_relay_refusals_total", "Connections to the relay that were refused for their SNI or their source."),
    ("hookway_gateways", "Gateways with a live Lease."),
    ("hookway_certificate_start_timestamp_seconds", "When one of Hookway's own certificates became valid."),
    ("hookway_certificate_expiry_timestamp_seconds", "When one of Hookway's own certificates expires."),
    ("hookway_webhook_up", "1 if the API server can connect to the webhook and would trust its certificate."),
    ("hookway_webhook_certificate_start_timestamp_seconds", "When the webhook's certificate became valid."),
    ("hookway_webhook_certificate_expiry_timestamp_seconds", "When the webhook's certificate expires."),
    ("hookway_webhook_calls_total", "Calls to the webhook that were answered or abandoned."),
    ("hookway_webhook_ejected_endpoints", "Endpoints of the webhook that are ejected or on trial."),
    ("hookway_webhook_failing_fast", "1 while connections are refused at once, because every endpoint is dead."),
    ("hookway_webhooks_over_limit", "Called Service ports beyond the number that is checked and listed."),
    ("hookway_suspended_webhooks", "Admission webhooks that are suspended, and whose policies are not enforced."),
    ("hookway_shielded", "1 if every endpoint of a Service that asks for the shield is shown to be guarded."),
    ("hookway_dns_replies_total", "DNS replies sent."),
    ("hookway_dns_forwards_total", "Queries for names outside the cluster."),
    ("hookway_proxy_connections_total", "Connections made or refused."),
    ("hookway_proxy_paths_total", "Connections made, by their path."),
    ("hookway_proxy_dial_duration_seconds", "Time taken to connect to an endpoint, for connections made."),
    ("hookway_proxy_bytes_total", "Bytes sent to endpoints and received from them."),
    ("hookway_proxy_open_connections", "Connections being proxied."),
    ("hookway_proxy_evicted_connections_total", "Connections ended because their pod had left its Service."),
    ("hookway_proxy_moved_connections_total", "Connections ended to move them to another replica of a webhook."),
    ("hookway_proxy_limit_refusals_total", "Connections refused because their destination had used up its limit."),
    ("hookway_capture_targets", "Address and port pairs in the nftables sets."),
    ("hookway_capture_repairs_total", "Times that the nftables table was found changed."),
    ("hookway_tunnel_nodes", "Nodes with a tunnel to this gateway."),
    ("hookway_tunnel_nodes_without_agent", "Nodes with no tunnel to this gateway."),
    ("hookway_tunnel_refusals_total", "Enrolments, tunnels and dedicated connections refused."),
    ("hookway_tunnel_dedicated_connections", "Dedicated connections from agents, in use or spare."),
    ("hookway_tunnel_dedicated_fallbacks_total", "Transfers that shared a tunnel for lack of a dedicated connection."),
    ("hookway_tunnel_stalled_bytes", "Bytes buffered for readers that have stalled."),
    ("hookway_tunnel_stalled_resets_total", "Streams reset to keep stalled bytes under --tunnel-buffer."),
    ("hookway_agent_gateways", "Gateways that this agent has a tunnel to."),
    ("hookway_agent_known_gateways", "Gateways that this agent dials."),
    ("hookway_agent_connections_total", "Dials that this agent finished for gateways."),
    ("hookway_agent_bytes_total", "Bytes that this agent sent to endpoints and received from them."),
    ("hookway_agent_open_connections", "Connections that this agent is proxying."),
    ("hookway_injector_definitions", "Sidecar definitions in use."),
    ("hookway_injector_definition_problems", "Definitions that are invalid or defined twice."),
    ("hookway_injector_differing_hosts", "Live hosts whose definitions differ from this one's."),
    ("hookway_injector_reviews_total", "Admission reviews answered."),
    ("hookway_injector_injections_total", "Admission reviews that added a definition's sidecar."),
    ("hookway_injector_review_duration_seconds", "Time to read and answer a review."),
    ("process_start_time_seconds", "When the process started."),
    ("process_resident_memory_bytes", "Resident memory."),
    ("process_open_fds", "Open file descriptors."),
    ("process_max_fds", "The limit on open file descriptors."),
    // These exist only when Hookway stands in for tumblr's injector.
    ("injections", "Reviews, as tumblr's injector counts them."),
    ("http_in_flight_requests", "Requests being served."),
    ("http_api_requests_total", "Requests served."),
    ("http_request_duration_seconds", "Time to serve a request."),
    ("http_response_size_bytes", "Sizes of replies."),
];
