//! The HELP text of every metric.

use metrics::describe_gauge;

/// The exporter keeps descriptions by name alone, so this serves for counters and histograms too.
pub(super) fn describe() {
    for &(name, help) in HELP {
        describe_gauge!(name, help);
    }
}

const HELP: &[(&str, &str)] = &[
    ("hookway_build_info", "Always 1."),
    ("hookway_ready", "1 when every chosen role can do its job, as /readyz."),
    ("hookway_cluster_data_age_seconds", "How long changes may have been missed; 0 while all are followed."),
    ("hookway_tasks", "Tasks that are alive in this process."),
    ("hookway_log_dropped_lines_total", "Log lines dropped because standard error was not being read."),
    ("hookway_relay_leader", "1 on the relay that runs the controller."),
    ("hookway_relay_services", "Services that are relayed, as the controller last saw."),
    ("hookway_relay_obstacles", "Reasons for which Services are not relayed as asked; each is an Event."),
    ("hookway_relay_refusals_total", "Connections to the relay that named no relayed Service, or came from elsewhere."),
    ("hookway_gateways", "Gateways with a live Lease."),
    ("hookway_certificate_start_timestamp_seconds", "When one of Hookway's own certificates became valid."),
    ("hookway_certificate_expiry_timestamp_seconds", "When one of Hookway's own certificates expires."),
    ("hookway_webhook_up", "1 if the last check connected and was shown a certificate."),
    ("hookway_webhook_certificate_start_timestamp_seconds", "When the certificate last shown became valid."),
    ("hookway_webhook_certificate_expiry_timestamp_seconds", "When the certificate last shown expires."),
    ("hookway_webhooks_over_limit", "Called Service ports that are too many to check or list."),
    ("hookway_dns_replies_total", "DNS replies sent."),
    ("hookway_dns_forwards_total", "Queries for names outside the cluster."),
    ("hookway_proxy_connections_total", "Connections made or refused."),
    ("hookway_proxy_paths_total", "Connections made, by their path."),
    ("hookway_proxy_dial_duration_seconds", "Time from a request to its backend's answer, for connections made."),
    ("hookway_proxy_bytes_total", "Bytes sent to backends and received from them."),
    ("hookway_proxy_open_connections", "Connections being carried."),
    ("hookway_proxy_evicted_connections_total", "Connections ended because their pod had left its Service."),
    ("hookway_proxy_limit_refusals_total", "Connections refused because their target had its share of a limit."),
    ("hookway_capture_targets", "Address and port pairs in the nftables sets."),
    ("hookway_capture_repairs_total", "Times that the nftables table was found changed."),
    ("hookway_tunnel_nodes", "Nodes with a tunnel to this gateway."),
    ("hookway_tunnel_nodes_without_agent", "Nodes with no tunnel to this gateway."),
    ("hookway_tunnel_refusals_total", "Enrolments and tunnels refused."),
    ("hookway_tunnel_stalled_bytes", "Bytes held for readers that have stopped."),
    ("hookway_tunnel_stalled_resets_total", "Streams reset to keep stalled bytes under --tunnel-buffer."),
    ("hookway_agent_gateways", "Gateways that this agent has a tunnel to."),
    ("hookway_agent_known_gateways", "Gateways that this agent dials."),
    ("hookway_agent_connections_total", "Dials that this agent finished for gateways."),
    ("hookway_agent_bytes_total", "Bytes that this agent sent to backends and received from them."),
    ("hookway_agent_open_connections", "Connections that this agent is carrying."),
    ("hookway_injector_definitions", "Sidecar definitions in use."),
    ("hookway_injector_definition_problems", "Definitions that are broken or doubled."),
    ("hookway_injector_differing_hosts", "Live hosts whose definitions differ from this one's."),
    ("hookway_injector_reviews_total", "Admission reviews answered."),
    ("hookway_injector_review_duration_seconds", "Time to read and answer a review."),
    ("process_start_time_seconds", "When the process started."),
    ("process_resident_memory_bytes", "Resident memory."),
    ("process_open_fds", "Open file descriptors."),
    ("process_max_fds", "The limit on open file descriptors."),
    // Only in place of tumblr's injector.
    ("injections", "Reviews, as tumblr's injector counts them."),
    ("http_in_flight_requests", "Requests being served."),
    ("http_api_requests_total", "Requests served."),
    ("http_request_duration_seconds", "Time to serve a request."),
    ("http_response_size_bytes", "Sizes of replies."),
];
