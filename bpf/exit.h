// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Finds the interface by which the host would send a packet. On a node with several it may not be the VIP's.
#pragma once

#include "base.h"

enum { AF_INET = 2, AF_INET6 = 10 };

// Where the kernel can't say, as with forwarding off, it is the one that the packet came by.
static __noinline __u32 exit_for(struct __sk_buff *skb)
{
	struct bpf_fib_lookup route = {.ifindex = skb->ifindex};
	const __u32 start = sizeof(struct ethernet);

	if (skb->protocol == ether_type(IPV4)) {
		route.family = AF_INET;
		bpf_skb_load_bytes(skb, start + offsetof(struct iphdr, saddr), &route.ipv4_src, sizeof(route.ipv4_src));
		bpf_skb_load_bytes(skb, start + offsetof(struct iphdr, daddr), &route.ipv4_dst, sizeof(route.ipv4_dst));
	} else {
		route.family = AF_INET6;
		bpf_skb_load_bytes(skb, start + offsetof(struct ipv6hdr, saddr), route.ipv6_src,
				   sizeof(route.ipv6_src));
		bpf_skb_load_bytes(skb, start + offsetof(struct ipv6hdr, daddr), route.ipv6_dst,
				   sizeof(route.ipv6_dst));
	}
	bpf_fib_lookup(skb, &route, sizeof(route), 0);
	return route.ifindex;
}
