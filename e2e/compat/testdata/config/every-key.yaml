keyFile: /etc/kubernetes/xdplb.key
interface: bond0
attach: generic
priority: 150
role: member
peers: [10.0.0.11, cp2.example.com]
probeInterval: 5ms
goneAfter: 1500ms
metricsAddress: 0.0.0.0:9462
vips:
  - address: 10.0.0.10
    interface: eth1
    forwarding: direct
    announce: false
    services:
      - name: api
        port: 443
        targetPort: 6443
        check:
          type: https
          path: /readyz?exclude=etcd
          port: 6444
          interval: 1s
          timeout: 2s
          caFile: /etc/kubernetes/pki/ca.crt
          certFile: /etc/xdplb/check.crt
          keyFile: /etc/xdplb/check.key
  - address: fd00::10/128
    forwarding: nat
    onConflict: claim
    services:
      - port: 8132
        backends: ["fd00::21", konnectivity.example.com]
        check: {type: https, tokenFile: /etc/xdplb/token}
      - {port: 80, check: {type: http, path: /healthz}}
  - address: 10.0.0.20
    forwarding: none
    onConflict: wait
    services:
      - {port: 22, check: {type: tcp}}
      - {port: 2379, check: {type: none}}
