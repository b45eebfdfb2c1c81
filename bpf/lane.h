// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What the shortcuts share. They take only plain packets, whose offsets are fixed, and one lookup finds their lane.
#pragma once

#include "parse.h"

// Finds a segment or a datagram that is no fragment, and has no IP options or extension headers.
static __always_inline bool parse_plain(const struct packet *packet, enum family family, enum transport transport,
					struct datagram *datagram, struct flow *flow)
{
	struct iphdr *ipv4 = (void *)(packet->ethernet + 1);
	struct tcphdr *tcp = (void *)ipv4 + ip_header_size(family);
	const struct udphdr *udp = (void *)tcp;

	if (transport == TCP ? !HOLDS(packet, tcp) : !HOLDS(packet, udp))
		return false;
	if (family == IPV4 && (*(__u8 *)ipv4 != IPV4_WITHOUT_OPTIONS ||
			       ipv4->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)))
		return false;
	if (parse_ip(packet, ipv4, family, datagram) != PARSED)
		return false;
	if (transport == TCP)
		return datagram->protocol == IPPROTO_TCP && parse_segment(packet, datagram, flow) == PARSED;

	*flow = udp_flow_of(datagram, *(const __u32 *)udp);
	return datagram->protocol == IPPROTO_UDP;
}

static __always_inline const struct lane *lane_of(const struct packet *packet, const struct flow *flow)
{
	return find_lane(packet->table, flow->vip, flow->port, flow->family, flow->transport);
}

static __always_inline bool is_in_lane(const struct packet *packet, const struct lane *lane)
{
	const struct mac *mac = &packet->ethernet->destination;

	return lane->link == this_link && *(const __u32 *)mac == lane->self.mac_head &&
	       mac->word[2] == lane->self.mac_tail;
}

static __always_inline void put_mac_of(struct mac *mac, const struct lane_node *node)
{
	*(__u32 *)mac = node->mac_head;
	mac->word[2] = node->mac_tail;
}

// As send_try does it. The way is not closed.
static __always_inline enum verdict send_by_lane(const struct packet *packet, const struct datagram *datagram,
						 const struct flow *flow, const struct lane *lane, __u32 node,
						 enum lane_way way, __u32 step)
{
	enum verdict verdict = TRANSMIT;

	if (way == LANE_BARE) {
		put_mac_of(&packet->ethernet->destination, &lane->nodes[node]);
		put_mac_of(&packet->ethernet->source, &lane->self);
	} else {
		verdict = wrap_for(lane->vip % MAX_VIPS, node);
	}
	set_ttl(datagram, MARK_BASE | step);
	count_sent(packet, flow, node);
	return verdict;
}
