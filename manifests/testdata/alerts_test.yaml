# For `promtool test rules`. Samples are a minute apart. Each alert is seen quiet, and then firing.
rule_files: [../alerts.yaml]
tests:
  - name: down for a minute, but not while starting
    interval: 1m
    input_series:
      - {series: 'xdplb_condition{instance="cp1", condition="down"}', values: 1 0 0 1 1}
      - {series: 'xdplb_condition{instance="cp2", condition="serving"}', values: 1x4}
    alert_rule_test:
      - {alertname: XdplbDown, eval_time: 3m}
      - alertname: XdplbDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: cp1, condition: down}
            exp_annotations: {summary: "cp1 can't serve a VIP. Run `xdplb status` there."}

  - name: the last Ready backend goes
    interval: 1m
    input_series:
      - {series: 'xdplb_backend_state{instance="cp1", vip="10.0.0.10", port="6443", backend="10.0.0.11", state="Ready"}', values: 0x5}
      - {series: 'xdplb_backend_state{instance="cp1", vip="10.0.0.10", port="6443", backend="10.0.0.12", state="Ready"}', values: 1 1 1 0 0}
    alert_rule_test:
      - {alertname: XdplbNoReadyBackend, eval_time: 3m}
      - alertname: XdplbNoReadyBackend
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, vip: 10.0.0.10, port: "6443"}
            exp_annotations: {summary: "No backend of 10.0.0.10 port 6443 is Ready. `xdplb status` gives each one's reason."}

  - name: a new service awaits its backends, and another has lost them, as one node remembers
    interval: 1m
    input_series:
      - {series: 'xdplb_backend_state{instance="cp1", vip="10.0.0.10", port="80", backend="10.0.0.11", state="Ready"}', values: 0x5}
      - {series: 'xdplb_service_awaited{instance="cp1", vip="10.0.0.10", port="80"}', values: 1x5}
      - {series: 'xdplb_service_awaited{instance="cp2", vip="10.0.0.10", port="80"}', values: 1x5}
      - {series: 'xdplb_backend_state{instance="cp1", vip="10.0.0.10", port="443", backend="10.0.0.11", state="Ready"}', values: 0x5}
      - {series: 'xdplb_service_awaited{instance="cp1", vip="10.0.0.10", port="443"}', values: 1x5}
      - {series: 'xdplb_service_awaited{instance="cp2", vip="10.0.0.10", port="443"}', values: 0x5}
    alert_rule_test:
      - alertname: XdplbNoReadyBackend
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, vip: 10.0.0.10, port: "443"}
            exp_annotations: {summary: "No backend of 10.0.0.10 port 443 is Ready. `xdplb status` gives each one's reason."}

  - name: two holders, but not in a handover or in two clusters
    interval: 1m
    input_series:
      - {series: 'xdplb_holder{cluster="a", instance="cp1", vip="10.0.0.10"}', values: 1x4}
      - {series: 'xdplb_holder{cluster="a", instance="cp2", vip="10.0.0.10"}', values: 1 0 0 1 1}
      - {series: 'xdplb_holder{cluster="b", instance="cp9", vip="10.0.0.10"}', values: 1x4}
    alert_rule_test:
      - {alertname: XdplbSeveralHolders, eval_time: 3m}
      - alertname: XdplbSeveralHolders
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, vip: 10.0.0.10}
            exp_annotations: {summary: "2 nodes hold 10.0.0.10. Look for a partition, a firewall or differing keys."}

  - name: the last node stops announcing, and a hook keeps failing
    interval: 1m
    input_series:
      - {series: 'xdplb_announcing{instance="cp1", vip="10.9.0.10"}', values: 0x4}
      - {series: 'xdplb_announcing{instance="cp2", vip="10.9.0.10"}', values: 1 1 1 0 0}
      - {series: 'xdplb_notify_failing{instance="cp1", vip="10.9.0.10"}', values: 1 0 0 1 1}
    alert_rule_test:
      - {alertname: XdplbNotAnnounced, eval_time: 3m}
      - {alertname: XdplbNotifyFailing, eval_time: 3m}
      - alertname: XdplbNotAnnounced
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, vip: 10.9.0.10}
            exp_annotations: {summary: "No node announces 10.9.0.10. Run `xdplb status` on a master."}
      - alertname: XdplbNotifyFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1, vip: 10.9.0.10}
            exp_annotations: {summary: "The notify hook of 10.9.0.10 fails on cp1. `xdplb status` there says why."}

  - name: one session is down, one flaps and lacks BFD, and no router takes the route
    interval: 1m
    input_series:
      - {series: 'xdplb_bgp_session_up{instance="cp1", neighbor="gateway"}', values: 1 0x5}
      - {series: 'xdplb_bfd_session_up{instance="cp1", neighbor="gateway"}', values: 1 0x5}
      - {series: 'xdplb_bgp_session_up{instance="cp2", neighbor="gateway"}', values: 1x6}
      - {series: 'xdplb_bfd_session_up{instance="cp2", neighbor="gateway"}', values: 1 0x5}
      - {series: 'xdplb_bgp_session_drops_total{instance="cp2", neighbor="gateway"}', values: 0 0 0 5 5}
      - {series: 'xdplb_unrouted{instance="cp1", vip="10.9.0.10"}', values: 1x6}
      - {series: 'xdplb_unrouted{instance="cp2", vip="10.9.0.10"}', values: 0 0 1x4}
    alert_rule_test:
      - {alertname: XdplbBGPSessionDown, eval_time: 2m}
      - {alertname: XdplbBGPSessionFlapping, eval_time: 2m}
      - {alertname: XdplbBFDDown, eval_time: 2m}
      - {alertname: XdplbUnrouted, eval_time: 2m}
      - alertname: XdplbBGPSessionDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1, neighbor: gateway}
            exp_annotations: {summary: "cp1 has no session with its BGP neighbour gateway. `xdplb status` there says why."}
      - alertname: XdplbBGPSessionFlapping
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp2, neighbor: gateway}
            exp_annotations: {summary: "The session of cp2 with gateway keeps ending. Look for packet loss, or slow BFD down."}
      - alertname: XdplbBFDDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp2, neighbor: gateway}
            exp_annotations: {summary: "gateway does not follow cp2 by BFD, and would be slow to notice its death."}
      - alertname: XdplbUnrouted
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, vip: 10.9.0.10}
            exp_annotations: {summary: "The routers ignore the announcements of 10.9.0.10. Check their filters."}

  - name: an agent stays away for longer than a restart
    interval: 1m
    input_series:
      - {series: 'up{job="xdplb", instance="cp1"}', values: 1 0x9}
      - {series: 'up{job="other", instance="cp1"}', values: 0x9}
    alert_rule_test:
      - {alertname: XdplbAgentDown, eval_time: 5m}
      - alertname: XdplbAgentDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: xdplb, instance: cp1}
            exp_annotations: {summary: "The agent on cp1 does not answer. Run `xdplb status` there."}

  - name: the job loses its targets
    interval: 1m
    input_series:
      - {series: 'up{job="xdplb", instance="cp1"}', values: 1x10 stale}
    alert_rule_test:
      - {alertname: XdplbNotScraped, eval_time: 20m}
      - alertname: XdplbNotScraped
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: xdplb}
            exp_annotations: {summary: "Prometheus has no target in the job xdplb."}

  - name: a silent member is one alert, however many miss it
    interval: 1m
    input_series:
      - {series: 'xdplb_member_live{instance="cp1", vip="10.0.0.10", member="10.0.0.13"}', values: 1 0x9}
      - {series: 'xdplb_member_live{instance="cp2", vip="10.0.0.10", member="10.0.0.13"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: XdplbMemberSilent, eval_time: 5m}
      - alertname: XdplbMemberSilent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, vip: 10.0.0.10, member: 10.0.0.13}
            exp_annotations: {summary: "Member 10.0.0.13 of 10.0.0.10 does not answer echoes. Check its power and its network."}

  - name: a master stops being Ready, and a worker never was
    interval: 1m
    input_series:
      - {series: 'xdplb_backend_state{instance="cp1", vip="10.0.0.10", port="6443", backend="10.0.0.11", state="Ready"}', values: 1 0x20}
      - {series: 'xdplb_backend_state{instance="cp1", vip="10.0.0.10", port="6443", backend="10.0.0.21", state="Ready"}', values: 0x20}
    alert_rule_test:
      - {alertname: XdplbBackendNotReady, eval_time: 15m}
      - alertname: XdplbBackendNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, vip: 10.0.0.10, port: "6443", backend: 10.0.0.11}
            exp_annotations: {summary: "Backend 10.0.0.11 of 10.0.0.10 port 6443 is not Ready. `xdplb status` says why."}

  - name: a firewalled master is one alert, however many know of it
    interval: 1m
    input_series:
      - {series: 'xdplb_backend_unreachable{instance="cp1", vip="10.0.0.10", port="6443", backend="10.0.0.12", cause="firewall"}', values: 0 1x4}
      - {series: 'xdplb_backend_unreachable{instance="cp2", vip="10.0.0.10", port="6443", backend="10.0.0.12", cause="firewall"}', values: 0 1x4}
      - {series: 'xdplb_backend_unreachable{instance="cp2", vip="10.0.0.10", port="6443", backend="10.0.0.12", cause="no-route"}', values: 0x5}
    alert_rule_test:
      - {alertname: XdplbBackendUnreachable, eval_time: 2m}
      - alertname: XdplbBackendUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, vip: 10.0.0.10, port: "6443", backend: 10.0.0.12, cause: firewall}
            exp_annotations: {summary: "Clients can't reach backend 10.0.0.12 of 10.0.0.10 port 6443 (likely cause: firewall). Run `xdplb doctor` there."}

  - name: a rolling restart, and then flapping
    interval: 1m
    input_series:
      - {series: 'xdplb_failovers_total{instance="cp1", vip="10.0.0.10"}', values: 0x15 1 2 0 1 2x15 3+1x10}
    alert_rule_test:
      - {alertname: XdplbHolderFlapping, eval_time: 22m}
      - alertname: XdplbHolderFlapping
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, vip: 10.0.0.10}
            exp_annotations: {summary: "10.0.0.10 keeps changing holder. The agents' logs give each cause."}

  - name: drops go on, and resets come once
    interval: 1m
    input_series:
      - {series: 'xdplb_dataplane_drops_total{instance="cp1", reason="drop_nat_full"}', values: 0+600x20}
      - {series: 'xdplb_dataplane_resets_total{instance="cp1", reason="reset"}', values: 0 5000x20}
    alert_rule_test:
      - {alertname: XdplbLosingPackets, eval_time: 10m}
      - alertname: XdplbLosingPackets
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1, reason: drop_nat_full}
            exp_annotations: {summary: "cp1 keeps losing packets (drop_nat_full). See `xdplb maps dump counters`."}

  - name: resets go on
    interval: 1m
    input_series:
      - {series: 'xdplb_dataplane_resets_total{instance="cp1", reason="refused"}', values: 0+600x20}
    alert_rule_test:
      - {alertname: XdplbLosingPackets, eval_time: 10m}
      - alertname: XdplbLosingPackets
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1, reason: refused}
            exp_annotations: {summary: "cp1 keeps losing packets (refused). See `xdplb maps dump counters`."}

  - name: closed flows take room too
    interval: 1m
    input_series:
      - {series: 'xdplb_nat_flows{instance="cp1", state="open"}', values: 50x20}
      - {series: 'xdplb_nat_flows{instance="cp1", state="closed"}', values: 20x9 40x9}
      - {series: 'xdplb_nat_flows_limit{instance="cp1"}', values: 100x20}
    alert_rule_test:
      - {alertname: XdplbNATTableFilling, eval_time: 14m}
      - alertname: XdplbNATTableFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1}
            exp_annotations: {summary: "The NAT table on cp1 is 90% full. See `xdplb maps dump flows`."}

  - name: the connections stay uneven
    interval: 1m
    input_series:
      - {series: 'xdplb_skewed{instance="cp1",vip="10.0.0.10",port="6443"}', values: 0 1x40}
      - {series: 'xdplb_skewed{instance="cp2",vip="10.0.0.10",port="6443"}', values: 0 1x40}
    alert_rule_test:
      - {alertname: XdplbUnevenLoad, eval_time: 30m}
      - alertname: XdplbUnevenLoad
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, vip: 10.0.0.10, port: "6443"}
            exp_annotations: {summary: "The connections to port 6443 of 10.0.0.10 are spread unevenly. See `xdplb rebalance --dry-run`."}

  - name: a bad config is left on disk
    interval: 1m
    input_series:
      - {series: 'xdplb_config_valid{instance="cp1"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: XdplbConfigRefused, eval_time: 5m}
      - alertname: XdplbConfigRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cp1}
            exp_annotations: {summary: "cp1 refused its changed config, and may not start with it. Run `xdplb config check` there."}

  - name: a warning lasts
    interval: 1m
    input_series:
      - {series: 'xdplb_warnings{instance="cp1"}', values: 0 1x40}
    alert_rule_test:
      - {alertname: XdplbWarnings, eval_time: 30m}
      - alertname: XdplbWarnings
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: cp1}
            exp_annotations: {summary: "`xdplb status` on cp1 has warnings, each with its remedy."}
