// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Which member a marked packet came from.
#pragma once

#include "packet.h"

// What comes out of the tunnel has a source MAC that no NIC has: all zero, but that a miss ends in its sender's node.
static __always_inline struct mac mac_standing_for(__u32 node)
{
	return (struct mac){{0, 0, bpf_htons(node)}};
}

// The functions that take a VIP are global, so that the verifier checks each once. It is never null.

// Returns the last station that matches, or zero. So a tail goes on past it even where two are alike.
__noinline int station_with_mac(const struct vip *vip, __u32 head, __u16 tail)
{
	const struct mac wanted = {{head, head >> 16, tail}};

	for (__u32 node = MAX_NODES - 1; vip && node; node--)
		if (mac_equal(&wanted, &vip->stations[node].mac))
			return node;
	return 0;
}

// Returns the node whose miss has that source MAC, or zero. It is most likely the expected one.
__noinline int node_with_mac(const struct vip *vip, __u32 head, __u16 tail, __u32 expected)
{
	const struct mac source = {{head, head >> 16, tail}};

	if (!vip || !head)
		return bpf_ntohs(tail) % MAX_NODES;
	if (mac_equal(&source, &vip->stations[expected % MAX_NODES].mac))
		return expected;

	const __u32 node = (__u32)station_with_mac(vip, head, tail) % MAX_NODES;
	return vip->stations[node].tunnel_mtu ? 0 : node; // Its MAC may be a router's.
}

// The same for a miss that was wrapped at an address.
__noinline int node_with_address(const struct vip *vip, const struct address *address, __u32 expected)
{
	if (!vip || !address)
		return 0;
	if (address_is(&vip->stations[expected % MAX_NODES].address, address->word, IPV6))
		return expected;
	for (__u32 node = MAX_NODES - 1; node; node--)
		if (address_is(&vip->stations[node].address, address->word, IPV6))
			return node;
	return 0;
}

// Counts a frame with a mark for its TTL, unless a member sent it.
__noinline int count_if_from_client(const struct vip *vip, __u32 sender_head, __u16 sender_tail)
{
	if (sender_head && !station_with_mac(vip, sender_head, sender_tail))
		count(REASON_RESERVED_TTL);
	return 0;
}

static __always_inline __u32 sender_of(const struct packet *packet, const struct vip *vip, __u32 expected)
{
	const struct mac *source = &packet->ethernet->source;

	return node_with_mac(vip, *(const __u32 *)source, source->word[2], expected);
}

// For a marked packet that this node turns away. A member's path probes come before it is known.
static __always_inline void note_reserved_ttl(const struct packet *packet, const struct datagram *datagram,
					      const struct vip *vip)
{
	const struct mac *sender = &packet->ethernet->source;

	if (!is_from_prober(datagram))
		count_if_from_client(vip, *(const __u32 *)sender, sender->word[2]);
}
