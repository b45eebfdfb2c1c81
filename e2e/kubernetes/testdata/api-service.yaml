# What the kubernetes Service is where its endpoint has been set to the VIP. The real one keeps the masters' addresses,
# so that one cluster has both kinds.
apiVersion: v1
kind: Service
metadata: {name: api-by-vip}
spec:
  clusterIP: 10.96.0.2
  ports: [{name: https, port: 443}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: api-by-vip
  labels: {kubernetes.io/service-name: api-by-vip}
addressType: IPv4
endpoints: [{addresses: [{{.Addr}}]}]
ports: [{name: https, port: {{.Port}}}]
