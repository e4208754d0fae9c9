# For `promtool test rules`. A sample is a minute.
rule_files: [../../../config/monitoring/alerts.yaml]
tests:
  - name: a change of leader is no outage, and standbys alone are
    interval: 1m
    input_series:
      - {series: 'byoh_leader{job="m", pod="a"}', values: 1x9 0x30}
      - {series: 'byoh_leader{job="m", pod="b"}', values: 0x11 1x8 0x20}
      - {series: 'byoh_machines{job="m", pod="a"}', values: 0x9 stale}
      - {series: 'byoh_machines{job="m", pod="b"}', values: _x12 0x8 stale}
      - {series: 'byoh_machines{job="other"}', values: 0x40}
    alert_rule_test:
      - {alertname: ByohNotReconciling, eval_time: 11m}
      - {alertname: ByohNotReconciling, eval_time: 25m}
      - alertname: ByohNotReconciling
        eval_time: 26m
        exp_alerts:
          - exp_labels: {job: m, severity: critical}
            exp_annotations: &idle
              summary: No manager is reconciling, so no host is enrolled, claimed or released.

  - name: no manager at all
    interval: 1m
    alert_rule_test:
      - alertname: ByohNotReconciling
        eval_time: 5m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *idle}]

  - name: errors that go on, and not a burst of them or conflicts
    interval: 1m
    input_series:
      - {series: 'byoh_reconciles_total{kind="ByoHost", result="error", pod="a"}', values: 0+6x30}
      - {series: 'byoh_reconciles_total{kind="ByoMachine", result="error", pod="a"}', values: 0+100x5 500x25}
      - {series: 'byoh_reconciles_total{kind="ByoMachine", result="stale", pod="a"}', values: 0+100x30}
    alert_rule_test:
      - alertname: ByohReconcileErrors
        eval_time: 17m
        exp_alerts:
          - exp_labels: {kind: ByoHost, severity: warning}
            exp_annotations: {summary: The manager keeps failing to reconcile a ByoHost.}

  - name: offline hosts, through a gap between leaders and an overlap, and not those under repair
    interval: 1m
    input_series:
      - {series: 'byoh_hosts{phase="Provisioned", offline="true", cordoned="false", pod="a"}', values: 2x7 stale _x6 2x1 stale}
      - {series: 'byoh_hosts{phase="Provisioned", offline="true", cordoned="false", pod="b"}', values: _x10 2x9 0x5}
      - {series: 'byoh_hosts{phase="Provisioned", offline="false", cordoned="false", pod="b"}', values: 90x30}
      - {series: 'byoh_hosts{phase="Available", offline="true", cordoned="true", pod="b"}', values: 4x30}
      - {series: 'byoh_hosts{phase="Pending", offline="true", cordoned="false", pod="b"}', values: 8x30}
      - {series: 'byoh_hosts{phase="Quarantined", offline="true", cordoned="false", pod="b"}', values: 1x30}
      - {series: 'byoh_hosts{phase="Failed", offline="false", cordoned="false", pod="b"}', values: 1x5 0x25}
    alert_rule_test:
      - {alertname: ByohHostsOffline, eval_time: 14m}
      - alertname: ByohHostsOffline
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Hosts that send no heartbeat: 2."}
      - {alertname: ByohHostsOffline, eval_time: 20m}
      - alertname: ByohHostsNeedAttention
        eval_time: 15m
        exp_alerts:
          - exp_labels: {phase: Quarantined, severity: warning}
            exp_annotations: {summary: "Hosts that are Quarantined: 1."}

  - name: machines that wait, and not those of a long rollout or a paused cluster
    interval: 1m
    input_series:
      - {series: 'byoh_machines_waiting{reason="BYOHostsUnavailable"}', values: 3x50}
      - {series: 'byoh_machines_waiting{reason="Installing"}', values: 5x50}
      - {series: 'byoh_machines_longest_wait_seconds{reason="BYOHostsUnavailable"}', values: 0+60x50}
      - {series: 'byoh_machines_longest_wait_seconds{reason="Installing"}', values: 200x50}
      - {series: 'byoh_machines_longest_wait_seconds{reason="Paused"}', values: 0+60x50}
      - {series: 'byoh_machines_longest_wait_seconds{reason="WaitingForNode"}', values: 0+60x50}
    alert_rule_test:
      - alertname: ByohMachinesWaitForHosts
        eval_time: 15m
        exp_alerts:
          - exp_labels: {reason: BYOHostsUnavailable, severity: warning}
            exp_annotations: {summary: "Machines that no host fits: 3."}
      - {alertname: ByohMachinesStuck, eval_time: 45m}
      - alertname: ByohMachinesStuck
        eval_time: 46m
        exp_alerts:
          - exp_labels: {reason: WaitingForNode, severity: warning}
            exp_annotations: {summary: "A machine has not been Ready for 46m 0s, and gives WaitingForNode."}

  - name: a slow webhook, and not a quick or an idle one
    interval: 1m
    input_series:
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="byohost", le="1.0"}', values: 0+95x20}
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="byohost", le="2.5"}', values: 0+100x20}
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="byohost", le="+Inf"}', values: 0+100x20}
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="byohost-status", le="1.0"}', values: 0+999x20}
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="byohost-status", le="+Inf"}', values: 0+1000x20}
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="bootstrapkubeconfig", le="1.0"}', values: 0x20}
      - {series: 'byoh_webhook_duration_seconds_bucket{webhook="bootstrapkubeconfig", le="+Inf"}', values: 0x20}
    alert_rule_test:
      - alertname: ByohWebhookSlow
        eval_time: 17m
        exp_alerts:
          - exp_labels: {webhook: byohost, severity: warning}
            exp_annotations: {summary: The webhook byohost takes over a second for more than one request in a hundred.}

  - name: certificates that are not renewed, and not one that is merely short
    interval: 1m
    input_series:
      - {series: 'byoh_webhook_certificate_expiry_timestamp_seconds{instance="old"}', values: 518400x30}
      - {series: 'byoh_webhook_certificate_expiry_timestamp_seconds{instance="new"}', values: 691200x30}
      - {series: 'byoh_agent_certificate_renewal_timestamp_seconds{instance="late"}', values: 30x30}
      - {series: 'byoh_agent_certificate_expiry_timestamp_seconds{instance="late"}', values: 86400x30}
      - {series: 'byoh_agent_certificate_renewal_timestamp_seconds{instance="short"}', values: 400+60x30}
      - {series: 'byoh_agent_certificate_expiry_timestamp_seconds{instance="short"}', values: 600+60x30}
    alert_rule_test:
      - alertname: ByohWebhookCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: old, severity: critical}
            exp_annotations: {summary: The webhooks' certificate on old has less than a week left.}
      - alertname: ByohAgentCertificateNotRenewed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: late, severity: warning}
            exp_annotations:
              summary: The certificate of late is not renewed, and is good until 1970-01-02 00:00:00 +0000 UTC.

  - name: upkeep that is failing or overdue
    interval: 1m
    input_series:
      - {series: 'byoh_maintenances{phase="Failed"}', values: 1x20}
      - {series: 'byoh_maintenances{phase="Waiting"}', values: 3x20}
      - {series: 'byoh_hosts_etcd_snapshot_failing', values: 2x20}
      - {series: 'byoh_node_certificate_expiry_timestamp_seconds{job="soon"}', values: 2505600x20}
      - {series: 'byoh_node_certificate_expiry_timestamp_seconds{job="later"}', values: 2678400x20}
    alert_rule_test:
      - alertname: ByohMaintenanceFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {phase: Failed, severity: warning}
            exp_annotations: {summary: "ByoMaintenances that have stopped at a failure: 1."}
      - alertname: ByohEtcdSnapshotsFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Hosts that cannot save their snapshots of etcd: 2."}
      - alertname: ByohNodeCertificatesExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: soon, severity: critical}
            exp_annotations: {summary: The certificates of a control plane have less than 30 days left.}

  - name: an agent that stays cut off
    interval: 1m
    input_series:
      - {series: 'byoh_agent_connected{instance="cut"}', values: 0x20}
      - {series: 'byoh_agent_connected{instance="back"}', values: 0x10 1x10}
    alert_rule_test:
      - alertname: ByohAgentDisconnected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: cut, severity: warning}
            exp_annotations: {summary: "The agent on cut runs, and the management cluster does not take its heartbeat."}
