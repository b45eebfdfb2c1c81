// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// A sample of the clients whose handshakes come to this node, from which the agent learns whom its
// stack may be failing to answer. Only a SYN and the ACK that completes it come here.
#pragma once

#include "parse.h"

enum { SIGHTING_BITS = 7 };

// CPUs race for an entry. What is lost or torn costs the agent no more than a needless test.
struct sighting {
	__u64 client[2]; // A struct address.
	__u32 service_key;
	__u32 syns; // since its last completed handshake
	__u32 completions;
	__u32 reserved;
};

// Only a completed handshake makes a client known, so a flood of SYNs displaces nothing but strangers.
struct sighting_table {
	struct sighting known[1 << SIGHTING_BITS];
	struct sighting strangers[1 << SIGHTING_BITS];
};

MAP(BPF_MAP_TYPE_ARRAY, struct sighting_table, 1) sightings SEC(".maps");

static __always_inline bool is_same_client(const struct sighting *a, const struct sighting *b)
{
	return a->client[0] == b->client[0] && a->client[1] == b->client[1] && a->service_key == b->service_key;
}

// It is a global function, which the verifier checks once instead of at each call.
__noinline int record_sighting(__u64 client_head, __u64 client_tail, __u32 service_key, __u32 completed)
{
	struct sighting_table *table = element(&sightings, 0);
	const struct sighting fresh = {.client = {client_head, client_tail}, .service_key = service_key};
	const __u64 hash = ((client_head + service_key) * HASH_FOLD ^ client_tail) * HASH_FOLD;
	const __u32 index = hash >> (64 - SIGHTING_BITS);

	if (!table)
		return 0;

	struct sighting *known = &table->known[index];
	struct sighting *entry = completed || is_same_client(known, &fresh) ? known : &table->strangers[index];
	if (!is_same_client(entry, &fresh))
		*entry = fresh;
	if (!completed) {
		entry->syns++;
		return 0;
	}

	entry->syns = 0;
	entry->completions++;
	if (is_same_client(&table->strangers[index], &fresh))
		table->strangers[index].service_key = 0;
	return 0;
}

static __always_inline void note_client(const struct flow *flow, const struct service *service, bool completed)
{
	const struct address client = address_from(flow->client, flow->family);

	record_sighting(client.word[0] | (__u64)client.word[1] << 32, client.word[2] | (__u64)client.word[3] << 32,
			service->key, completed);
}

// The agent tests its own node's stack with segments that never were on the wire. They are not walked or counted.
static __always_inline bool is_self_test(const struct packet *packet, const struct flow *flow)
{
	return flow->client_port == bpf_htons(SELF_TEST_PORT) &&
	       mac_equal(&packet->ethernet->source, &own_link(packet)->mac);
}
