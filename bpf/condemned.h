// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The connections of members that are Gone. A node in doubt drops what no live backend takes, since the
// owner may be out of reach. The owner of these is known, so there is nobody to wait for.
#pragma once

#include "nat.h"

// How far a connection may have come since its owner listed it. One that has come further is not recognised.
enum { POSITION_WINDOW = 1 << 16 };

// Its ports alone do not identify a connection: the client may have reused them with another backend.
// That one has chosen its own sequence numbers, which is how TCP itself tells the two apart.
struct condemnation {
	__u64 expires_at; // CLOCK_MONOTONIC
	// The first byte from each end that the other had not acknowledged.
	__u32 client_sequence;
	__u32 backend_sequence;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct flow_key);
	__type(value, struct condemnation);
	__uint(max_entries, MAX_CONDEMNED);
} condemned SEC(".maps");

static __always_inline bool continues(const struct tcphdr *tcp, const struct condemnation *listed)
{
	const __u32 acknowledged = bpf_ntohl(tcp->ack_seq) - listed->backend_sequence;
	// A keepalive or a retransmission lies before the listed byte.
	const __u32 sent = bpf_ntohl(tcp->seq) - listed->client_sequence + POSITION_WINDOW;

	return acknowledged < POSITION_WINDOW && sent < 2 * POSITION_WINDOW;
}

static __always_inline bool is_condemned(const struct flow *flow)
{
	if (!flow->tcp || !flow->tcp->ack)
		return false;

	const struct flow_key key = key_of(flow);
	const struct condemnation *listed = bpf_map_lookup_elem(&condemned, &key);
	return listed && continues(flow->tcp, listed) && bpf_ktime_get_ns() < listed->expires_at;
}
