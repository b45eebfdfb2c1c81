# The rules of alerts.yaml, for the Prometheus Operator. "go test ./manifests -update" writes this file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: xdplb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: xdplb
spec:
  groups:
    - name: xdplb
      rules:
        - alert: XdplbDown
          expr: xdplb_condition{condition="down"} == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} can't serve a VIP. Run `xdplb status` there."

        # A service that no node has ever seen with a backend is not an outage. XdplbWarnings tells of it.
        - alert: XdplbNoReadyBackend
          expr: |
            max by (cluster, vip, port) (xdplb_backend_state{state="Ready"}) == 0
            unless min by (cluster, vip, port) (xdplb_service_awaited) == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "No backend of {{ $labels.vip }} port {{ $labels.port }} is Ready. `xdplb status` gives each one's reason."

        - alert: XdplbSeveralHolders
          expr: sum by (cluster, vip) (xdplb_holder) > 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value }} nodes hold {{ $labels.vip }}. Look for a partition, a firewall or differing keys."

        - alert: XdplbNotAnnounced
          expr: max by (cluster, vip) (xdplb_announcing) == 0 unless max by (cluster, vip) (xdplb_holder) == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "No node announces {{ $labels.vip }}. Run `xdplb status` on a master."

        - alert: XdplbUnrouted
          expr: min by (cluster, vip) (xdplb_unrouted) == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "The routers ignore the announcements of {{ $labels.vip }}. Check their filters."

        - alert: XdplbBGPSessionDown
          expr: xdplb_bgp_session_up == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} has no session with its BGP neighbour {{ $labels.neighbor }}. `xdplb status` there says why."

        - alert: XdplbBGPSessionFlapping
          expr: increase(xdplb_bgp_session_drops_total[15m]) > 3
          labels: {severity: warning}
          annotations:
            summary: "The session of {{ $labels.instance }} with {{ $labels.neighbor }} keeps ending. Look for packet loss, or slow BFD down."

        - alert: XdplbBFDDown
          expr: xdplb_bfd_session_up == 0 and xdplb_bgp_session_up == 1
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.neighbor }} does not follow {{ $labels.instance }} by BFD, and would be slow to notice its death."

        - alert: XdplbNotifyFailing
          expr: xdplb_notify_failing == 1
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "The notify hook of {{ $labels.vip }} fails on {{ $labels.instance }}. `xdplb status` there says why."

        - alert: XdplbAgentDown
          expr: up{job="xdplb"} == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.instance }} does not answer. Run `xdplb status` there."

        - alert: XdplbNotScraped
          expr: absent(up{job="xdplb"})
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Prometheus has no target in the job xdplb."

        - alert: XdplbMemberSilent
          expr: min by (cluster, vip, member) (xdplb_member_live) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Member {{ $labels.member }} of {{ $labels.vip }} does not answer echoes. Check its power and its network."

        # A member that has not been Ready all day may be meant not to be: workers have no apiserver.
        - alert: XdplbBackendNotReady
          expr: |
            max by (cluster, vip, port, backend) (xdplb_backend_state{state="Ready"}) == 0
            and max by (cluster, vip, port, backend) (max_over_time(xdplb_backend_state{state="Ready"}[1d])) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Backend {{ $labels.backend }} of {{ $labels.vip }} port {{ $labels.port }} is not Ready. `xdplb status` says why."

        - alert: XdplbBackendUnreachable
          expr: max by (cluster, vip, port, backend, cause) (xdplb_backend_unreachable) == 1
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "Clients can't reach backend {{ $labels.backend }} of {{ $labels.vip }} port {{ $labels.port }} (likely cause: {{ $labels.cause }}). Run `xdplb doctor` there."

        # A rolling restart of three masters stays below this.
        - alert: XdplbHolderFlapping
          expr: max by (cluster, vip) (increase(xdplb_failovers_total[15m])) > 6
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.vip }} keeps changing holder. The agents' logs give each cause."

        # A failover resets connections once. This is for losses that go on.
        - alert: XdplbLosingPackets
          expr: rate(xdplb_dataplane_drops_total[5m]) > 1 or rate(xdplb_dataplane_resets_total[5m]) > 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} keeps losing packets ({{ $labels.reason }}). See `xdplb maps dump counters`."

        - alert: XdplbNATTableFilling
          expr: sum without (state) (xdplb_nat_flows) / xdplb_nat_flows_limit > 0.8
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The NAT table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full. See `xdplb maps dump flows`."

        - alert: XdplbUnevenLoad
          expr: max by (vip, port) (xdplb_skewed) == 1
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "The connections to port {{ $labels.port }} of {{ $labels.vip }} are spread unevenly. See `xdplb rebalance --dry-run`."

        - alert: XdplbConfigRefused
          expr: xdplb_config_valid == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} refused its changed config, and may not start with it. Run `xdplb config check` there."

        - alert: XdplbWarnings
          expr: xdplb_warnings > 0
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "`xdplb status` on {{ $labels.instance }} has warnings, each with its remedy."
