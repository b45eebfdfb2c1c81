// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Hands a new connection to a listener on another port or address. The packet is not changed, so
// the accepted socket has the VIP and port that the client dialled. Only tc can do this.
//
// Since Linux 6.7 any NAT rule makes netfilter undo that. The agent then adds a DNAT rule for the
// packets that bear PRIORITY_STEERED. UDP always takes such a rule, which also gives the replies their source.
#pragma once

#include "ownership.h"
#include "parse_udp.h"
#include "priority.h"
#include "too_big.h"

static __always_inline bool hides_control_header(const struct packet *packet, const struct datagram *datagram)
{
	const struct udphdr *udp = datagram->payload;
	const struct control_header *header = (void *)(udp + 1);

	if (datagram->protocol != IPPROTO_UDP || HOLDS(packet, header))
		return false;
	return !HOLDS(packet, udp) || udp->dest == bpf_htons(CONTROL_PORT);
}

static __always_inline enum verdict steer_ip(const struct packet *packet, enum family family)
{
	struct datagram datagram;
	struct flow flow;
	__u32 index;

	enum parsed parsed = parse_ip(packet, packet->ethernet + 1, family, &datagram);
	if (parsed != PARSED)
		return unparsed(parsed);

	const struct vip *vip = find_vip(packet, datagram.destination, family, &index);
	if (!vip && hides_control_header(packet, &datagram))
		return SHORT; // It may be a wrapped reply.
	if (!vip)
		return is_own_error(packet, &datagram) ? ROUTE : PASS;
	if (!addressed_here(packet))
		return PASS;

	parsed = parse_flow(packet, &datagram, &vip->address, &flow);
	if (parsed != PARSED)
		return unparsed(parsed);

	const struct service *service = find_service(packet->table, index, flow.port, TCP);
	if (!service || !needs_steering(service) || !flow.tcp || datagram.fragment)
		return PASS;

	struct __sk_buff *skb = packet->context;
	if (flow.syn)
		skb->priority = PRIORITY_STEERED;
	// The stack finds existing connections itself. That includes TIME_WAIT, beside which a
	// listener could not complete a handshake.
	if (is_connection(socket_state(packet, &flow)) || (!flow.syn && translation_of(packet, &flow) != UNTRANSLATED))
		return PASS;

	struct bpf_sock *listener = find_listener(packet->context, family, service);
	if (listener) {
		bpf_sk_assign(skb, listener, 0);
		bpf_sk_release(listener);
	}
	return PASS;
}

static __always_inline enum verdict steer_udp_over(const struct packet *packet, enum family family)
{
	struct __sk_buff *skb = packet->context;
	struct datagram datagram;
	struct flow flow;
	__u32 index;

	if (parse_ip(packet, packet->ethernet + 1, family, &datagram) != PARSED)
		return PASS;

	const struct vip *vip = find_vip(packet, datagram.destination, family, &index);
	if (!vip || !addressed_here(packet))
		return PASS;

	const enum parsed parsed = parse_udp_flow(packet, &datagram, &vip->address, &flow);
	if (parsed != PARSED)
		return unparsed(parsed);

	const struct service *service = find_service(packet->table, index, flow.port, UDP);
	if (service && needs_steering(service))
		skb->priority = PRIORITY_STEERED;
	return PASS;
}

static __always_inline enum verdict steer_udp(const struct packet *packet)
{
	return serves_udp(packet->table) ? BY_FAMILY(steer_udp_over, packet, PASS) : PASS;
}

static __always_inline enum verdict steer_frame(const struct packet *packet)
{
	if (!packet->table)
		return PASS;
	return HOLDS(packet, packet->ethernet) ? BY_FAMILY(steer_ip, packet, PASS) : SHORT;
}
