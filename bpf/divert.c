// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Gives the agent's relay the new connections to some services. It runs in the stack's search for a
// listener, so it sees what netfilter has turned to a VIP, which no other hook does. It is not
// pinned: without the agent there is no relay.

#include "walked.h"

enum { MAX_DIVERSIONS = 64 }; // One for each service.

char dual_license[] SEC("license") = "Dual BSD/GPL";

struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(key_size, sizeof(struct endpoint));
	__uint(value_size, sizeof(__u64));
	__uint(max_entries, MAX_DIVERSIONS);
} diversions SEC(".maps");

// The context can be read only a word at a time, at fixed offsets.
#define LOAD_IPV6(field)                                                                                   \
	{                                                                                                  \
		{                                                                                          \
			READ_ONCE(field[0]), READ_ONCE(field[1]), READ_ONCE(field[2]), READ_ONCE(field[3]) \
		}                                                                                          \
	}

static __always_inline void divert(struct bpf_sk_lookup *lookup, const __be32 *client, const __be32 *vip,
				   enum family family)
{
	const struct endpoint service = {.address = address_from(vip, family), .port = bpf_htons(lookup->local_port)};

	if (was_walked(syn_digest(client, family, lookup->remote_port, service.port)))
		return;

	struct bpf_sock *relay = bpf_map_lookup_elem(&diversions, &service);
	if (relay) {
		bpf_sk_assign(lookup, relay, 0);
		bpf_sk_release(relay);
	}
}

SEC("sk_lookup")
int xdplb_divert(struct bpf_sk_lookup *lookup)
{
	// A search without a remote port is the dataplane's, for the backend's own listener.
	if (lookup->protocol != IPPROTO_TCP || !lookup->remote_port)
		return SK_PASS;

	if (lookup->local_ip4) {
		const __be32 client = lookup->remote_ip4, vip = lookup->local_ip4;

		divert(lookup, &client, &vip, IPV4);
	} else {
		const struct address client = LOAD_IPV6(lookup->remote_ip6), vip = LOAD_IPV6(lookup->local_ip6);

		divert(lookup, client.word, vip.word, IPV6);
	}
	return SK_PASS;
}
