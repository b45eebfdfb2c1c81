// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The SYNs whose walk has just ended at this node. The relay must leave those to the backend, and
// where the stack looks for a listener the packet itself is out of reach.
#pragma once

#include "base.h"

// An entry has to last only until the stack has the packet, so a later one may overwrite it.
enum { WALKED_BITS = 12 };

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, __u64);
	__uint(max_entries, 1 << WALKED_BITS);
} walked_syns SEC(".maps");

static __always_inline __u64 syn_digest(const __be32 *client, enum family family, __be16 client_port, __be16 port)
{
	const __u64 multiplier = 0x9e3779b97f4a7c15ull;
	__u64 digest = ((__u32)client_port << 16 | port) * multiplier;

#pragma unroll
	for (int i = 0; i < (family == IPV4 ? 1 : 4); i++)
		digest = (digest ^ client[i]) * multiplier;
	return digest;
}

static __always_inline __u64 *walked_entry(__u64 digest)
{
	const __u32 index = digest >> (64 - WALKED_BITS);

	return bpf_map_lookup_elem(&walked_syns, &index);
}

static __always_inline void note_walked(__u64 digest)
{
	__u64 *entry = walked_entry(digest);

	if (entry)
		*entry = digest;
}

static __always_inline bool was_walked(__u64 digest)
{
	const __u64 *entry = walked_entry(digest);

	return entry && *entry == digest;
}
