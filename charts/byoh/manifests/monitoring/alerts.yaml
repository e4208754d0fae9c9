# Prometheus rules. docs/how-to/monitoring.md has the remedy for each alert.
groups:
  - name: byoh-manager
    rules:
      # Only the leader serves these. Without its name, and with the gap bridged by last_over_time below, a change of
      # leader neither ends an alert nor starts its time over.
      - record: byoh:hosts:max
        expr: max without (instance, pod) (byoh_hosts)
      - record: byoh:machines_waiting:max
        expr: max without (instance, pod) (byoh_machines_waiting)
      - record: byoh:machines_longest_wait_seconds:max
        expr: max without (instance, pod) (byoh_machines_longest_wait_seconds)
      - record: byoh:maintenances:max
        expr: max without (instance, pod) (byoh_maintenances)
      - record: byoh:hosts_etcd_snapshot_failing:max
        expr: max without (instance, pod) (byoh_hosts_etcd_snapshot_failing)
      - record: byoh:node_certificate_expiry_timestamp_seconds:min
        expr: min without (instance, pod) (byoh_node_certificate_expiry_timestamp_seconds)

      - alert: ByohNotReconciling
        # The second half is for one of several installations.
        expr: |
          absent(byoh_machines)
          or (max without (instance, pod) (byoh_leader) unless max without (instance, pod) (byoh_machines))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No manager is reconciling, so no host is enrolled, claimed or released.

      - alert: ByohReconcileErrors
        expr: sum without (instance, pod, result) (rate(byoh_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The manager keeps failing to reconcile a {{ $labels.kind }}.

      - alert: ByohHostsOffline
        # A Pending or Quarantined host is expected to be silent.
        expr: |
          sum without (phase, offline, cordoned) (
            last_over_time(byoh:hosts:max{offline="true", cordoned="false", phase!~"Pending|Quarantined"}[5m])
          ) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Hosts that send no heartbeat: {{ $value }}."

      - alert: ByohHostsNeedAttention
        expr: |
          sum without (offline, cordoned) (last_over_time(byoh:hosts:max{phase=~"Failed|Quarantined|Orphaned"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Hosts that are {{ $labels.phase }}: {{ $value }}."

      - alert: ByohMachinesWaitForHosts
        expr: last_over_time(byoh:machines_waiting:max{reason="BYOHostsUnavailable"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Machines that no host fits: {{ $value }}."

      - alert: ByohMachinesStuck
        # By the oldest machine, since in a long rollout some machine is always on its way.
        expr: last_over_time(byoh:machines_longest_wait_seconds:max{reason!~"BYOHostsUnavailable|Paused"}[5m]) > 1800
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A machine has not been Ready for {{ $value | humanizeDuration }}, and gives {{ $labels.reason }}.

      - alert: ByohMaintenanceFailed
        expr: last_over_time(byoh:maintenances:max{phase="Failed"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "ByoMaintenances that have stopped at a failure: {{ $value }}."

      - alert: ByohEtcdSnapshotsFailing
        expr: last_over_time(byoh:hosts_etcd_snapshot_failing:max[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Hosts that cannot save their snapshots of etcd: {{ $value }}."

      - alert: ByohNodeCertificatesExpiring
        expr: last_over_time(byoh:node_certificate_expiry_timestamp_seconds:min[5m]) - time() < 30 * 86400
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: The certificates of a control plane have less than 30 days left.

      - alert: ByohWebhookSlow
        expr: histogram_quantile(0.99, sum without (instance, pod) (rate(byoh_webhook_duration_seconds_bucket[5m]))) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The webhook {{ $labels.webhook }} takes over a second for more than one request in a hundred.

      - alert: ByohWebhookCertificateExpiring
        expr: byoh_webhook_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: The webhooks' certificate on {{ $labels.instance }} has less than a week left.

  - name: byoh-agent
    rules:
      - alert: ByohAgentDisconnected
        expr: byoh_agent_connected == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.instance }} runs, and the management cluster does not take its heartbeat.

      - alert: ByohAgentCertificateNotRenewed
        # By the agent's own date, since a certificate may last from ten minutes to a year.
        expr: byoh_agent_certificate_expiry_timestamp_seconds and byoh_agent_certificate_renewal_timestamp_seconds < time()
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The certificate of {{ $labels.instance }} is not renewed, and is good until {{ $value | humanizeTimestamp }}.
