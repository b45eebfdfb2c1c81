// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Gives the agent's relay the new connections to some services. It runs in the stack's search for a
// listener, so it sees what netfilter has turned to a VIP, which no other hook does. Nothing here is
// pinned: without the agent there is no relay.

#include "base.h"

enum { MAX_DIVERSIONS = 64 }; // One for each service.

char dual_license[] SEC("license") = "Dual BSD/GPL";

struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(key_size, sizeof(struct endpoint));
	__uint(value_size, sizeof(__u64));
	__uint(max_entries, MAX_DIVERSIONS);
} diversions SEC(".maps");

SEC("sk_lookup")
int xdplb_divert(struct bpf_sk_lookup *lookup)
{
	struct endpoint service = {.port = bpf_htons(lookup->local_port)};

	// A search without a remote port is the dataplane's, for the backend's own listener.
	if (lookup->protocol != IPPROTO_TCP || !lookup->remote_port)
		return SK_PASS;

	const __be32 ipv4 = lookup->local_ip4;
	const __be32 ipv6[] = {lookup->local_ip6[0], lookup->local_ip6[1], lookup->local_ip6[2], lookup->local_ip6[3]};
	service.address = ipv4 ? address_from(&ipv4, IPV4) : address_from(ipv6, IPV6);

	struct bpf_sock *relay = bpf_map_lookup_elem(&diversions, &service);
	if (relay) {
		bpf_sk_assign(lookup, relay, 0);
		bpf_sk_release(relay);
	}
	return SK_PASS;
}
