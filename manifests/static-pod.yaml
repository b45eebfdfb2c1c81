# The xdplb static pod, for /etc/kubernetes/manifests/xdplb.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: xdplb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: xdplb
spec:
  hostNetwork: true
  dnsPolicy: Default # the cluster's DNS depends on the VIP
  priorityClassName: system-node-critical
  priority: 2000001000 # the class's value: no admission controller fills it in for a static pod
  terminationGracePeriodSeconds: 10
  containers:
    - name: xdplb
      image: "registry.example.com/xdplb:v1.0.0"
      imagePullPolicy: IfNotPresent
      args:
        - run
        - "--vip=10.0.0.10"
      env:
        # The agent answers probes here, wherever the config moves the metrics.
        - {name: XDPLB_PROBE_ADDRESS, value: "127.0.0.1:7462"}
      ports:
        - {name: metrics, containerPort: 7462}
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        requests:
          cpu: 50m
          memory: 32Mi
      # The agent listens only once its interface is up. Restarts meanwhile would earn it minutes of back-off.
      startupProbe:
        httpGet: {host: "127.0.0.1", port: 7462, path: /livez}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 1800
      # /livez depends on no apiserver or peer, so only a stuck agent is restarted.
      livenessProbe:
        httpGet: {host: "127.0.0.1", port: 7462, path: /livez}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {host: "127.0.0.1", port: 7462, path: /readyz}
        periodSeconds: 2
        timeoutSeconds: 10
      volumeMounts:
        - {name: files-0, mountPath: "/etc/xdplb", readOnly: true}
        # The lock and the admin socket, shared with xdplb on the host.
        - {name: run, mountPath: /run/xdplb}
        # What must outlast a reboot.
        - {name: state, mountPath: /var/lib/xdplb}
        # Where the agent has to mount bpffs, that must reach the host, or the pins would end with the pod.
        - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
        # To steer the connections of the host and all its pods, and to close those to a dead master.
        - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
        - {name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer}
  volumes:
    - {name: files-0, hostPath: {path: "/etc/xdplb", type: DirectoryOrCreate}}
    - {name: run, hostPath: {path: /run/xdplb, type: DirectoryOrCreate}}
    - {name: state, hostPath: {path: /var/lib/xdplb, type: DirectoryOrCreate}}
    - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
    - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
    - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
