// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Sorts each received frame to the code for its kind.
#pragma once

#include "control.h"
#include "neighbour.h"
#include "walk.h"

static __always_inline enum verdict handle_ip(const struct packet *packet, enum family family)
{
	struct datagram datagram;
	struct flow flow;
	__u32 index;

	enum parsed parsed = parse_ip(packet, packet->ethernet + 1, family, &datagram);
	if (parsed != PARSED)
		return unparsed(parsed);

	const struct vip *vip = find_vip(packet, datagram.destination, family, &index);
	if (datagram.protocol == IPPROTO_UDP)
		return handle_udp(packet, &datagram, vip);
	if (is_ndp(packet, &datagram))
		return handle_ndp(packet, &datagram);
	if (!vip)
		return record_reply_probe(packet, &datagram);
	if (!addressed_here(packet))
		return PASS;

	parsed = parse_flow(packet, &datagram, &vip->address, &flow);
	if (parsed != PARSED)
		return unparsed(parsed);
	if (is_returned_probe(&datagram) && flow.tcp)
		return record_returned_probe(packet, flow.tcp);
	if (is_self_test(packet, &flow))
		return DELIVER;
	return balance(packet, &datagram, &flow, vip, index);
}

static __always_inline enum verdict handle_frame(const struct packet *packet)
{
	if (!packet->table)
		return PASS;
	if (!HOLDS(packet, packet->ethernet))
		return SHORT;
	if (packet->ethernet->protocol == bpf_htons(ETH_P_ARP))
		return handle_arp(packet);
	return BY_FAMILY(handle_ip, packet, PASS);
}
