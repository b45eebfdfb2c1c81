#!/usr/bin/env bash
# usage: fetch.sh DIRECTORY [KUBERNETES_VERSION]
#
# Unpacks what the Kubernetes test runs into DIRECTORY, and installs nothing on this machine:
#   node/  a node's root filesystem: systemd, containerd, CNI plugins, kubeadm, kubelet, keepalived and HAProxy
#   base/  the layer that all images share
#   bin/   the programs that go on top of it
#   crds/  the Prometheus Operator's schemas
set -euo pipefail

readonly kubernetes_version=${2:-1.34.3}

for tool in apt-get dpkg-deb micromamba; do
	command -v "$tool" >/dev/null || {
		echo "fetch.sh: $tool is missing. The Kubernetes test needs Debian 12 or later, and micromamba." >&2
		exit 1
	}
done

mkdir -p "$1"
readonly cache=$(realpath "$1")
readonly scratch=$cache/scratch
rm -rf "$scratch" "$cache"/{node,base,bin,crds}
mkdir -p "$scratch" "$cache/bin"

# unpack ROOT PACKAGE... makes ROOT of Debian packages and all that they depend on.
unpack() {
	local root=$1 debs dir deb name
	shift
	debs=$(mktemp -d "$scratch/debs.XXXX")
	mkdir "$debs/partial"
	apt-get install -qq --download-only --no-install-recommends -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" \
		-o Dir::State::status=/dev/null -o Dir::Cache="$debs" -o Dir::Cache::archives="$debs" "$@" >/dev/null
	for dir in bin sbin lib lib64; do
		mkdir -p "$root/usr/$dir"
		ln -s "usr/$dir" "$root/$dir"
	done
	for deb in "$debs"/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$root" --keep-directory-symlink \
			--exclude=./usr/share/{doc,man,locale} --exclude='./usr/lib/*/gconv'
	done
	for name in ip{,6}tables{,-save,-restore}; do # the work of a maintainer script
		ln -s xtables-nft-multi "$root/usr/sbin/$name"
	done
}

unpack "$cache/base" busybox curl iptables nftables
unpack "$cache/node" base-files base-passwd bash coreutils dash diffutils dpkg grep libc-bin mount sysvinit-utils util-linux \
	systemd iproute2 iptables nftables curl containerd runc containernetworking-plugins etcd-server keepalived haproxy
cp "$cache/node/usr/share/base-passwd/passwd.master" "$cache/node/etc/passwd"
cp "$cache/node/usr/share/base-passwd/group.master" "$cache/node/etc/group"
# A node shares this machine's kernel, so nothing may start there but what testdata/node asks for.
rm -rf "$cache"/node/usr/lib/systemd/{system/*.wants,system-generators}
mv "$cache/node/usr/bin/etcd" "$cache/bin/"

micromamba create -q -y -p "$scratch/conda" -c conda-forge \
	kubernetes-{server,node,client}="$kubernetes_version"
cp "$scratch"/conda/bin/{kubeadm,kubelet,kubectl} "$cache/node/usr/bin/"
cp "$scratch"/conda/bin/kube-{apiserver,controller-manager,scheduler,proxy} "$cache/bin/"

readonly operator=github.com/prometheus-operator/prometheus-operator@v0.94.2
(cd / && go mod download "$operator")
install -D -m 644 -t "$cache/crds" "$(go env GOMODCACHE)/$operator"/example/prometheus-operator-crd/*_{podmonitors,prometheusrules}.yaml

rm -rf "$scratch"
echo "v$kubernetes_version" >"$cache/version"
