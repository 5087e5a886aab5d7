# For `promtool test rules`. The instance `bad` has every fault, and `good` has what only looks like one.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hookway_webhook_up{instance="bad"}', values: 0x30}
      - {series: 'hookway_webhook_up{instance="good"}', values: 1x28 0 0}
      - {series: 'hookway_suspended_webhooks{instance="bad"}', values: 0x27 1x2}
      - {series: 'hookway_suspended_webhooks{instance="good"}', values: 1x28 0 0}
      # Of 1,000 calls a minute, 50 and 5 take more than a second, and as many get no reply.
      - {series: 'hookway_webhook_reply_duration_seconds_bucket{instance="bad", le="1"}', values: 0+950x30}
      - {series: 'hookway_webhook_reply_duration_seconds_bucket{instance="bad", le="2.5"}', values: 0+1000x30}
      - {series: 'hookway_webhook_reply_duration_seconds_bucket{instance="bad", le="+Inf"}', values: 0+1000x30}
      - {series: 'hookway_webhook_reply_duration_seconds_bucket{instance="good", le="1"}', values: 0+995x30}
      - {series: 'hookway_webhook_reply_duration_seconds_bucket{instance="good", le="2.5"}', values: 0+1000x30}
      - {series: 'hookway_webhook_reply_duration_seconds_bucket{instance="good", le="+Inf"}', values: 0+1000x30}
      - {series: 'hookway_webhook_calls_total{instance="bad", result="answered"}', values: 0+1000x30}
      - {series: 'hookway_webhook_calls_total{instance="bad", result="abandoned"}', values: 0+50x30}
      - {series: 'hookway_webhook_calls_total{instance="good", result="answered"}', values: 0+1000x30}
      - {series: 'hookway_webhook_calls_total{instance="good", result="abandoned"}', values: 0+5x30}
      - {series: 'hookway_webhook_ejected_endpoints{instance="bad"}', values: 1x30}
      - {series: 'hookway_webhook_ejected_endpoints{instance="good"}', values: 0x25 1x4}
      # The clock starts at 0. These have 2 days left of 100, 1 of 1, and 40 of 1,000.
      - {series: 'hookway_webhook_certificate_start_timestamp_seconds{instance="bad"}', values: -8467200x30}
      - {series: 'hookway_webhook_certificate_expiry_timestamp_seconds{instance="bad"}', values: 172800x30}
      - {series: 'hookway_webhook_certificate_start_timestamp_seconds{instance="good"}', values: 0x30}
      - {series: 'hookway_webhook_certificate_expiry_timestamp_seconds{instance="good"}', values: 86400x30}
      - {series: 'hookway_certificate_start_timestamp_seconds{instance="bad"}', values: -8467200x30}
      - {series: 'hookway_certificate_expiry_timestamp_seconds{instance="bad"}', values: 172800x30}
      - {series: 'hookway_certificate_start_timestamp_seconds{instance="good"}', values: -82944000x30}
      - {series: 'hookway_certificate_expiry_timestamp_seconds{instance="good"}', values: 3456000x30}
      - {series: 'hookway_build_info{instance="bad", version="1"}', values: 1x5 stale}
      - {series: 'up{instance="bad"}', values: 1x5 0x24}
      - {series: 'up{instance="no-hookway"}', values: 0x30}
      - {series: 'hookway_ready{instance="bad"}', values: 0x30}
      - {series: 'hookway_ready{instance="good"}', values: 0 1x29}
      - {series: 'hookway_cluster_data_age_seconds{instance="bad"}', values: 0+60x30}
      - {series: 'hookway_cluster_data_age_seconds{instance="good"}', values: 0x28 60 120}
      - {series: 'hookway_proxy_connections_total{instance="bad", result="unreachable"}', values: 0+1x30}
      - {series: 'hookway_proxy_connections_total{instance="good", result="unreachable"}', values: 0x26 9x3}
      - {series: 'hookway_proxy_connections_total{instance="good", result="connected"}', values: 0+1x30}
      - {series: 'hookway_tunnel_nodes{instance="bad"}', values: 1x5 0x24}
      - {series: 'hookway_tunnel_nodes_without_agent{instance="bad"}', values: 3x5 4x24}
      - {series: 'hookway_tunnel_nodes{instance="good"}', values: 1x30}
      - {series: 'hookway_tunnel_nodes_without_agent{instance="good"}', values: 3x30}
      - {series: 'hookway_tunnel_nodes{instance="no-agents"}', values: 0x30}
      - {series: 'hookway_tunnel_nodes_without_agent{instance="no-agents"}', values: 3x5 4x24}
      - {series: 'hookway_agent_gateways{instance="bad"}', values: 2x30}
      - {series: 'hookway_agent_known_gateways{instance="bad"}', values: 3x30}
      - {series: 'hookway_agent_gateways{instance="good"}', values: 3x30}
      - {series: 'hookway_agent_known_gateways{instance="good"}', values: 3x30}
      - {series: 'hookway_injector_definition_problems{instance="bad"}', values: 1x30}
      - {series: 'hookway_injector_differing_hosts{instance="bad"}', values: 1x30}
      - {series: 'hookway_injector_differing_hosts{instance="good"}', values: 0x25 1x4}
    promql_expr_test:
      # Each of the 15 rules fires once, and only for `bad`.
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}) == 1)
        eval_time: 30m
        exp_samples: [{labels: '{instance="bad"}', value: 15}]
