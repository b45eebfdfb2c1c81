// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// A fast path for the two kinds of packet that make up nearly all traffic: TCP that is not for a service,
// and a client's segment whose first choice is another node. handle_frame would give them the same verdicts,
// but here the offsets are fixed, one lookup finds all that is needed, and no rare case takes a register.
#pragma once

#include "hints.h"
#include "parse.h"

// Finds a client's segment that is no fragment, and has no IP options or extension headers.
static __always_inline bool parse_plain(const struct packet *packet, enum family family, struct datagram *datagram,
					struct flow *flow)
{
	struct iphdr *ipv4 = (void *)(packet->ethernet + 1);
	struct ipv6hdr *ipv6 = (void *)ipv4;
	struct tcphdr *tcp = family == IPV4 ? (void *)(ipv4 + 1) : (void *)(ipv6 + 1);

	if (!HOLDS(packet, tcp))
		return false;
	if (family == IPV4 && (*(__u8 *)ipv4 != IPV4_WITHOUT_OPTIONS ||
			       ipv4->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)))
		return false;
	return parse_ip(packet, ipv4, family, datagram) == PARSED && datagram->protocol == IPPROTO_TCP &&
	       has_clients_ttl(datagram) && parse_segment(packet, datagram, flow) == PARSED;
}

static __always_inline bool is_mac_of(const struct mac *mac, const struct lane_node *node)
{
	return *(const __u32 *)mac == node->mac_head && mac->word[2] == node->mac_tail;
}

static __always_inline void put_mac_of(struct mac *mac, const struct lane_node *node)
{
	*(__u32 *)mac = node->mac_head;
	mac->word[2] = node->mac_tail;
}

static __always_inline enum verdict shortcut_ip(const struct packet *packet, enum family family)
{
	struct ethernet *ethernet = packet->ethernet;
	struct datagram datagram;
	struct flow flow;

	if (!parse_plain(packet, family, &datagram, &flow))
		return UNDECIDED;

	const struct lane *lane = find_lane(packet->table, flow.vip, flow.port, family);
	if (!lane) // A reply probe has the same port at both ends.
		return packet->table->translating || flow.port == flow.client_port ? UNDECIDED : PASS;
	if (lane->link != this_link || !is_mac_of(&ethernet->destination, &lane->self))
		return UNDECIDED;

	__u64 hash = hash_of(&flow);
	barrier_var(hash); // Hashing now frees the registers that the lookups would spill.
	if (may_have_hint(hash))
		return UNDECIDED;

	const struct row_set *set = find_row_set(&lane->row_set);
	if (!set)
		return UNDECIDED;

	const __u32 node = set->rows[slot_in(hash)] % MAX_NODES;
	const struct lane_node *choice = &lane->nodes[node];
	flow.syn = is_syn(flow.tcp); // Read again, which is cheaper than a spill.
	const enum lane_way way = flow.syn ? choice->ready : choice->live;
	if (way == LANE_CLOSED)
		return UNDECIDED;

	enum verdict verdict = TRANSMIT;
	if (way == LANE_BARE) {
		put_mac_of(&ethernet->destination, choice);
		put_mac_of(&ethernet->source, &lane->self);
	} else {
		verdict = wrap_for(lane->vip % MAX_VIPS, node);
	}
	set_ttl(&datagram, MARK_BASE);
	count_sent(packet, &flow, node);
	return verdict;
}

static __always_inline enum verdict shortcut(const struct packet *packet)
{
	const struct tcphdr *nearest_tcp = (void *)(packet->ethernet + 1) + sizeof(struct iphdr);

	if (!HOLDS(packet, nearest_tcp))
		return UNDECIDED;
	if (packet->ethernet->protocol == bpf_htons(ETH_P_IP))
		return shortcut_ip(packet, IPV4);
	if (packet->ethernet->protocol == bpf_htons(ETH_P_IPV6))
		return shortcut_ip(packet, IPV6);
	return UNDECIDED;
}
