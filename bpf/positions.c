// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Reads the sequence numbers of this node's connections, which sock_diag does not tell. It is attached
// nowhere: the agent runs it on a buffer of queries in place of a frame.

#include "base.h"

enum batch {
	BATCH_OFFSET = 16, // The kernel takes what comes before for an Ethernet header.
	BATCH_SIZE = 64,
};

char dual_license[] SEC("license") = "Dual BSD/GPL";

struct query {
	struct endpoint client;
	struct endpoint service;
	// The answer, as in struct condemnation. It is left alone if there is no such connection.
	__u32 client_sequence;
	__u32 backend_sequence;
};

static __always_inline struct bpf_sock *find_connection(struct __sk_buff *skb, const struct query *query)
{
	struct bpf_sock_tuple tuple;

	if (is_mapped_ipv4(&query->service.address)) {
		tuple.ipv4.saddr = *address_raw(&query->client.address, IPV4);
		tuple.ipv4.daddr = *address_raw(&query->service.address, IPV4);
		tuple.ipv4.sport = query->client.port;
		tuple.ipv4.dport = query->service.port;
		return bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	}

	__builtin_memcpy(tuple.ipv6.saddr, &query->client.address, sizeof(tuple.ipv6.saddr));
	__builtin_memcpy(tuple.ipv6.daddr, &query->service.address, sizeof(tuple.ipv6.daddr));
	tuple.ipv6.sport = query->client.port;
	tuple.ipv6.dport = query->service.port;
	return bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
}

static __always_inline void answer(struct __sk_buff *skb, struct query *query)
{
	struct bpf_sock *socket = find_connection(skb, query);

	if (!socket)
		return;

	const struct bpf_tcp_sock *tcp = socket->state == BPF_TCP_LISTEN ? NULL : bpf_tcp_sock(socket);
	if (tcp) {
		query->client_sequence = tcp->rcv_nxt;
		query->backend_sequence = tcp->snd_una;
	}
	bpf_sk_release(socket);
}

SEC("tc")
int xdplb_positions(struct __sk_buff *skb)
{
	struct query *query = (void *)(long)skb->data + BATCH_OFFSET;
	const void *end = (void *)(long)skb->data_end;

	for (int i = 0; i < BATCH_SIZE && (void *)(query + 1) <= end; i++)
		answer(skb, query++);
	return 0;
}

// Brings these types into the object's type information, from which Go gets its own.
const struct {
	enum batch batch;
	struct query query;
} *exported_types SEC(".data.types");
