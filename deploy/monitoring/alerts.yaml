# Prometheus alert rules for Hookway. docs/reference/monitoring.md describes them.
groups:
  - name: hookway
    rules:
      - alert: HookwayWebhookUnreachable
        expr: hookway_webhook_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the webhook {{ $labels.webhook }}. Run `hookway status` there."
      - alert: HookwayWebhookSuspended
        expr: hookway_suspended_webhooks > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A suspended webhook's policy is not enforced. `hookway status` on {{ $labels.instance }} names it."
      # The API server's own objective for a write is a second, at the 99th percentile.
      - alert: HookwayWebhookSlow
        expr: histogram_quantile(0.99, rate(hookway_webhook_reply_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The webhook {{ $labels.webhook }} is slow. `hookway status` on {{ $labels.instance }} names its slowest pod."
      - alert: HookwayWebhookNotAnswering
        expr: |
          sum without (result) (rate(hookway_webhook_calls_total{result="abandoned"}[5m]))
          > 0.01 * sum without (result) (rate(hookway_webhook_calls_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 1% of the calls to the webhook {{ $labels.webhook }} get no reply."
      - alert: HookwayEndpointEjected
        expr: hookway_webhook_ejected_endpoints > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} avoids a pod of the webhook {{ $labels.webhook }}. The Service's Events say why."
      # A certificate is normally renewed before the last quarter of its life, so a short-lived one raises no alarm.
      - alert: HookwayWebhookCertificateExpiring
        expr: |
          (
            hookway_webhook_certificate_expiry_timestamp_seconds - time() < 14 * 86400
          ) < (
            hookway_webhook_certificate_expiry_timestamp_seconds - hookway_webhook_certificate_start_timestamp_seconds
          ) / 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of the webhook {{ $labels.webhook }} is about to expire, or has. Renew it."
      - alert: HookwayCertificateExpiring
        expr: |
          (
            hookway_certificate_expiry_timestamp_seconds - time() < 30 * 86400
          ) < (
            hookway_certificate_expiry_timestamp_seconds - hookway_certificate_start_timestamp_seconds
          ) / 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} is about to expire, or has."
      # This needs no job name: it covers each target that was a Hookway within the last day.
      - alert: HookwayDown
        expr: up == 0 and on (job, instance) max_over_time(hookway_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: HookwayNotReady
        expr: hookway_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."
      - alert: HookwayDataStale
        expr: hookway_cluster_data_age_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot watch the cluster, and serves old data."
      - alert: HookwayRefusingConnections
        expr: sum without (entrance) (rate(hookway_proxy_connections_total{result!="connected"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing connections ({{ $labels.result }})."
      # Nodes that never run an agent, and clusters with no agents, raise no alarm.
      - alert: HookwayAgentMissing
        expr: |
          hookway_tunnel_nodes_without_agent > min_over_time(hookway_tunnel_nodes_without_agent[1d])
          and max_over_time(hookway_tunnel_nodes[1d]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "More nodes than usual have no tunnel to {{ $labels.instance }}. `hookway status` there names them."
      - alert: HookwayAgentLacksGateway
        expr: hookway_agent_gateways < hookway_agent_known_gateways
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent {{ $labels.instance }} has no tunnel to one of the gateways."
      - alert: HookwaySidecarDefinitionBroken
        expr: hookway_injector_definition_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a sidecar definition that is broken or doubled."
      - alert: HookwaySidecarDefinitionsDiffer
        expr: hookway_injector_differing_hosts > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has other sidecar definitions than another host."
