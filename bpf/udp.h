// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Puts the datagrams of UDP services on the walk.
//
// Nothing in a datagram says that its flow is new. So the first pass seeks a backend that has the flow, and the second
// settles for one that listens. The agent leaves the first out while every flow is where the second would bring it.
#pragma once

#include "parse_udp.h"
#include "too_big.h"
#include "walk.h"

static __always_inline enum verdict balance_udp_over(struct packet *packet, enum family family)
{
	struct datagram datagram;
	struct flow flow;
	__u32 index;

	enum parsed parsed = parse_ip(packet, packet->ethernet + 1, family, &datagram);
	if (parsed != PARSED)
		return UNDECIDED;

	const struct vip *vip = find_vip(packet, datagram.destination, family, &index);
	if (!vip || !addressed_here(packet))
		return UNDECIDED;
	parsed = parse_udp_flow(packet, &datagram, &vip->address, &flow);
	if (parsed != PARSED)
		return parsed == PARSED_SHORT ? SHORT : UNDECIDED;

	const struct service *service = find_service(packet->table, index, flow.port, UDP);
	if (!service)
		return UNDECIDED;
	if (is_self_test(packet, &flow))
		return DELIVER;
	if (is_try(&datagram))
		return answer_try(packet, &datagram, &flow, vip, service);
	if (!is_marked(&datagram) && outgrows_tunnels(packet, &datagram, vip->least_tunnel_mtu))
		return refuse_as_too_big(packet, family, vip->least_tunnel_mtu, FRESH_TTL);
	return set_out(packet, &datagram, &flow, vip, service);
}

// Leaves UNDECIDED whatever is not a UDP service's.
static __always_inline enum verdict balance_udp(struct packet *packet)
{
	return packet->table ? BY_FAMILY(balance_udp_over, packet, UNDECIDED) : UNDECIDED;
}
