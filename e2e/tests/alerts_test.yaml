# For `promtool test rules`. The instance `bad` has every fault, and `good` has what only looks like one.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hookway_webhook_up{instance="bad"}', values: 0x30}
      - {series: 'hookway_webhook_up{instance="good"}', values: 1x28 0 0}
      - {series: 'hookway_suspended_webhooks{instance="bad"}', values: 0x27 1x2}
      - {series: 'hookway_suspended_webhooks{instance="good"}', values: 1x28 0 0}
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
      # Each of the 12 rules fires once, and only for `bad`.
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}) == 1)
        eval_time: 30m
        exp_samples: [{labels: '{instance="bad"}', value: 12}]
