# Nothing here is for xdplb but controlPlaneEndpoint. No node is told its own address.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
patches: {directory: /etc/kubeadm/patches}
skipPhases: [addon/coredns]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: {{.Endpoint}}
kubernetesVersion: {{.KubernetesVersion}}
imageRepository: localhost/kubernetes
networking: {podSubnet: 10.244.0.0/16}
etcd:
  local: {imageTag: 3.4.23-0}
apiServer:
  extraArgs:
    - {name: feature-gates, value: WatchList=false} # needs a newer etcd
    - {name: shutdown-watch-termination-grace-period, value: 1s} # or a restart takes half a minute
    - {name: goaway-chance, value: "{{.GoawayChance}}"}
    - {name: audit-policy-file, value: /etc/kubeadm/audit.yaml}
    - {name: audit-log-path, value: /var/log/audit/audit.log}
  extraVolumes:
    - {name: policy, hostPath: /etc/kubeadm, mountPath: /etc/kubeadm, readOnly: true}
    - {name: audit, hostPath: /var/log/audit, mountPath: /var/log/audit, pathType: DirectoryOrCreate}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# A lab host's cgroup has no controllers, and its memory and swap are the machine's.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: {{.ProxyMode}}
conntrack: {maxPerCore: 0, min: 0} # the table's size and its hash size are the machine's
