// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Asking the kernel's own socket table, which is the only flow table that direct return needs.
#pragma once

#include "tables.h"

// Returns the size that the tuple has in that family.
static __always_inline __u32 fill_tuple(struct bpf_sock_tuple *tuple, enum family family, const __be32 *remote,
					__be16 remote_port, const __be32 *local, __be16 local_port)
{
	if (family == IPV4) {
		tuple->ipv4.saddr = remote[0];
		tuple->ipv4.daddr = local[0];
		tuple->ipv4.sport = remote_port;
		tuple->ipv4.dport = local_port;
		return sizeof(tuple->ipv4);
	}

	__builtin_memcpy(tuple->ipv6.saddr, remote, sizeof(tuple->ipv6.saddr));
	__builtin_memcpy(tuple->ipv6.daddr, local, sizeof(tuple->ipv6.daddr));
	tuple->ipv6.sport = remote_port;
	tuple->ipv6.dport = local_port;
	return sizeof(tuple->ipv6);
}

static __always_inline struct bpf_sock *find_socket(void *context, enum family family, const __be32 *remote,
						    __be16 remote_port, const __be32 *local, __be16 local_port)
{
	struct bpf_sock_tuple tuple;
	const __u32 size = fill_tuple(&tuple, family, remote, remote_port, local, local_port);

	return bpf_skc_lookup_tcp(context, &tuple, size, BPF_F_CURRENT_NETNS, 0);
}

// No connection has remote port 0, so only a listener can match, and never the relay's.
static __always_inline struct bpf_sock *find_listener(void *context, enum family family, const struct service *service)
{
	const __be32 *target = address_raw(&service->target.address, family);

	return find_socket(context, family, target, 0, target, service->target.port);
}

static __always_inline struct bpf_sock *find_udp_listener(void *context, enum family family,
							  const struct service *service)
{
	const __be32 *target = address_raw(&service->target.address, family);
	struct bpf_sock_tuple tuple;
	const __u32 size = fill_tuple(&tuple, family, target, 0, target, service->target.port);

	return bpf_sk_lookup_udp(context, &tuple, size, BPF_F_CURRENT_NETNS, 0);
}

static __always_inline bool has_listener(void *context, enum family family, enum transport transport,
					 const struct service *service)
{
	struct bpf_sock *listener = transport == TCP ? find_listener(context, family, service)
						     : find_udp_listener(context, family, service);

	if (!listener)
		return false;
	bpf_sk_release(listener);
	return true;
}
