# Has the Prometheus Operator scrape xdplb's static pods. They need `xdplb install --metrics-address 0.0.0.0:7462`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: xdplb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: xdplb
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: xdplb
  # The alerts expect job="xdplb".
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      # A pod that has crashed must stay a target, or nothing would alert.
      filterRunning: false
