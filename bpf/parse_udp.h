// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The UDP flow that a datagram to a VIP belongs to, also when it comes in fragments.
#pragma once

#include "parse.h"

enum piece { PIECE_WHOLE, PIECE_FIRST, PIECE_LATER };

struct fragmentation {
	enum piece piece;
	__u32 identification;
};

// Leaves the datagram's protocol and payload as those of the whole. A fragment header counts only as the first.
static __always_inline enum parsed skip_to_transport(const struct packet *packet, struct datagram *datagram,
						     struct fragmentation *found)
{
	const struct iphdr *ipv4 = datagram->header;
	const struct extension_header *header = datagram->payload;

	*found = (struct fragmentation){.piece = PIECE_WHOLE};
	if (datagram->family == IPV4) {
		datagram->protocol = ipv4->protocol;
		if (ipv4->frag_off & bpf_htons(IPV4_FRAGMENT_OFFSET))
			*found = (struct fragmentation){PIECE_LATER, ipv4->id};
		else if (datagram->fragment)
			*found = (struct fragmentation){PIECE_FIRST, ipv4->id};
		return PARSED;
	}
	if (datagram->protocol != IPPROTO_FRAGMENT) {
		const enum parsed parsed = skip_extension_headers(packet, datagram);

		return parsed == PARSED && datagram->fragment ? PARSED_OTHER : parsed;
	}
	if (!HOLDS(packet, header))
		return PARSED_SHORT;

	found->piece = header->fragment_offset & bpf_htons(IPV6_FRAGMENT_OFFSET) ? PIECE_LATER : PIECE_FIRST;
	found->identification = header->rest;
	datagram->protocol = header->next;
	datagram->payload += sizeof(*header);
	return PARSED;
}

// Only the first fragment has the ports. Every node that it passes notes them here, so that the others take the
// same walk. An entry has the ports in its low half, and has to last only for as long as the datagram's fragments.
enum { FRAGMENT_BITS = 12 };

MAP(BPF_MAP_TYPE_ARRAY, __u64, 1 << FRAGMENT_BITS) fragment_ports SEC(".maps");

// These two are global functions, which the verifier checks once.
__noinline int note_ports(__u64 digest, __u32 ports)
{
	__u64 *entry = element(&fragment_ports, digest >> (64 - FRAGMENT_BITS));

	if (entry)
		*entry = digest << 32 | ports;
	return 0;
}

__noinline int noted_ports(__u64 digest)
{
	const __u64 *entry = element(&fragment_ports, digest >> (64 - FRAGMENT_BITS));
	const __u64 noted = entry ? READ_ONCE(*entry) : 0;

	return noted >> 32 == (__u32)digest ? noted : 0;
}

static __always_inline __u64 fragment_digest(const struct datagram *datagram, __u32 identification)
{
	return flow_hash(fold_address(datagram->source, datagram->family), identification,
			 fold_address(datagram->destination, datagram->family), identification >> 16);
}

// A later fragment whose first has not come this way gets port 0, which is no service's.
static __always_inline enum parsed parse_udp_flow(const struct packet *packet, struct datagram *datagram,
						  const struct address *local, struct flow *flow)
{
	struct fragmentation fragmentation;
	const enum parsed parsed = skip_to_transport(packet, datagram, &fragmentation);

	if (parsed != PARSED)
		return parsed;
	if (datagram->protocol == icmp_of(datagram->family) && fragmentation.piece == PIECE_WHOLE)
		return parse_icmp_error(packet, datagram, local, UDP, flow);
	if (datagram->protocol != IPPROTO_UDP)
		return PARSED_OTHER;

	const struct udphdr *udp = datagram->payload;
	__u32 ports;
	if (fragmentation.piece == PIECE_LATER) {
		ports = noted_ports(fragment_digest(datagram, fragmentation.identification));
	} else {
		if (!HOLDS(packet, udp))
			return PARSED_SHORT;
		ports = *(const __u32 *)udp;
		if (fragmentation.piece == PIECE_FIRST)
			note_ports(fragment_digest(datagram, fragmentation.identification), ports);
	}

	*flow = udp_flow_of(datagram, ports);
	return PARSED;
}

// Whether a packet from a VIP is a UDP service's. A later fragment may be, and has no port to tell by.
static __always_inline enum parsed parse_udp_reply(const struct packet *packet, struct datagram datagram, __u32 vip)
{
	struct fragmentation fragmentation;
	const enum parsed parsed = skip_to_transport(packet, &datagram, &fragmentation);
	const struct udphdr *udp = datagram.payload;

	if (parsed != PARSED)
		return parsed;
	if (datagram.protocol != IPPROTO_UDP || !serves_udp(packet->table))
		return PARSED_OTHER;
	if (fragmentation.piece == PIECE_LATER)
		return PARSED;
	if (!HOLDS(packet, udp))
		return PARSED_SHORT;
	return find_service(packet->table, vip, udp->source, UDP) ? PARSED : PARSED_OTHER;
}
