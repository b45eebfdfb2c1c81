# A server on each master that answers with its node's name and its client's address, behind a hostPort and two NodePorts.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations: [{key: node-role.kubernetes.io/control-plane}]
      terminationGracePeriodSeconds: 0
      containers:
        - name: web
          image: {{.}}
          ports: [{containerPort: 8000, hostPort: 8080}]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          command: [busybox, sh, -ec]
          args:
            - |
              busybox mkdir -p /www/cgi-bin
              busybox cat >/www/cgi-bin/index.cgi <<END
              #!/usr/bin/busybox sh
              printf 'Content-Type: text/plain\r\n\r\n%s %s\n' $NODE \$REMOTE_ADDR
              END
              busybox chmod +x /www/cgi-bin/index.cgi
              exec busybox httpd -f -h /www -p 0.0.0.0:8000
---
apiVersion: v1
kind: Service
metadata: {name: web-local}
spec:
  type: NodePort
  externalTrafficPolicy: Local
  selector: {app: web}
  ports: [{port: 8000, nodePort: 30080}]
---
apiVersion: v1
kind: Service
metadata: {name: web-cluster}
spec:
  type: NodePort
  externalTrafficPolicy: Cluster
  selector: {app: web}
  ports: [{port: 8000, nodePort: 30081}]
