// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Takes a packet out of the tunnel, if a member sent it and it is for a VIP's service. Any holder of the key is a
// member, so a dataplane without an agent still serves those that came later.
#pragma once

#include "parse_udp.h"
#include "replays.h"
#include "resize.h"
#include "tag.h"
#include "too_big.h"
#include "tunnel_end.h"
#include "walk.h"

// The kind of a wrapped packet for this node, or zero for any other packet. Under tc a driver may leave these headers
// outside the linear part, which handle_udp and steer_ip then find SHORT.
static __always_inline enum control wrapped_kind_over(const struct packet *packet, enum family outer)
{
	const struct envelope envelope = envelope_in(packet, outer, outer);
	const struct control_header *header = &envelope.tunnel->header;
	struct datagram datagram;

	if (!HOLDS(packet, header) || parse_ip(packet, envelope.outer, outer, &datagram) != PARSED)
		return 0;
	if (datagram.protocol != IPPROTO_UDP || datagram.fragment ||
	    (outer == IPV4 && *(__u8 *)envelope.outer != IPV4_WITHOUT_OPTIONS))
		return 0;
	if (envelope.udp->dest != bpf_htons(CONTROL_PORT) || header->magic != bpf_htonl(CONTROL_MAGIC) ||
	    !addressed_here(packet) || !address_is(own_address(packet, outer), datagram.destination, outer))
		return 0;
	return header->kind == CONTROL_WRAPPED_STEP || header->kind == CONTROL_WRAPPED_REPLY ? header->kind : 0;
}

static __always_inline enum control wrapped_kind(const struct packet *packet)
{
	return packet->table ? BY_FAMILY(wrapped_kind_over, packet, 0) : 0;
}

static __always_inline enum verdict malformed(void)
{
	return counted(DROP, REASON_DROP_TUNNEL_MALFORMED);
}

// Checks the tag, notes the sender and takes the outer headers off. What is left is UNDECIDED.
static __always_inline enum verdict open_as(struct packet *packet, enum family outer, enum family inner)
{
	const struct envelope envelope = envelope_in(packet, outer, inner);
	const struct tunnel_key *keys = packet->table->tunnel_keys;
	struct tunnel_end *end = element(&tunnel_ends, 0);
	// They tell apart the segments that were wrapped as one.
	const __u32 *numbers = envelope.ports + 1;

	if (!end || !HOLDS(packet, numbers + 1) || mac_is_multicast(&packet->ethernet->source))
		return malformed();
	if (!is_tagged_by(&keys[0], &envelope) && !is_tagged_by(&keys[1], &envelope))
		return counted(DROP, REASON_DROP_TUNNEL_FORGED);

	const struct iphdr *ipv4 = envelope.inner;
	const struct ipv6hdr *ipv6 = envelope.inner;
	const __u32 size = inner == IPV4 ? bpf_ntohs(ipv4->tot_len) : sizeof(*ipv6) + bpf_ntohs(ipv6->payload_len);
	if (sizeof(struct ethernet) + tunnel_overhead(outer) + size > packet->length)
		return malformed();

	// Nothing need tell apart the datagrams that were wrapped as one, and UDP has to bear duplicates anyway.
	const __u64 digest = protocol_in(envelope.inner, inner) == IPPROTO_UDP
				     ? 0
				     : tag_in(envelope.tunnel) ^ numbers[0] ^ (__u64)numbers[1] << 32;
	if (is_replay(envelope.tunnel->sender, envelope.tunnel->epoch, digest))
		return counted(DROP, REASON_DROP_TUNNEL_REPLAYED);

	end->address = address_from(source_in(envelope.outer, outer), outer);
	put_mac(&end->mac, &packet->ethernet->source);
	if (!resize_head(packet, -tunnel_overhead(outer), inner, FORGET_UDP_TUNNEL))
		return malformed();
	put_mac(&packet->ethernet->destination, &own_link(packet)->mac);
	put_mac(&packet->ethernet->source, &(const struct mac){}); // No neighbour sent it.
	return UNDECIDED;
}

static __always_inline enum verdict open_over(struct packet *packet, enum family outer)
{
	const __u8 *version = envelope_in(packet, outer, outer).inner;

	if (!HOLDS(packet, version))
		return malformed();
	return *version >> 4 == IPV4 ? open_as(packet, outer, IPV4) : open_as(packet, outer, IPV6);
}

// It is for a packet that has a wrapped_kind.
static __always_inline enum verdict open_envelope(struct packet *packet)
{
	if (!packet->table || !HOLDS(packet, packet->ethernet))
		return DROP;
	return packet->ethernet->protocol == bpf_htons(ETH_P_IP) ? open_over(packet, IPV4) : open_over(packet, IPV6);
}

// Members behind one router share a MAC, so this tells the walk which of them a miss came from.
static __always_inline enum verdict admit_miss(const struct packet *packet, const struct datagram *datagram,
					       const struct flow *flow, const struct vip *vip,
					       const struct service *service)
{
	const __u32 expected = node_at(row_of(service, hash_of(flow)), datagram->ttl & MARK_STEP);
	const struct tunnel_end *end = element(&tunnel_ends, 0);
	const __u32 sender = end ? node_with_address(vip, &end->address, expected) : 0;

	if (!sender)
		return counted(DROP, REASON_DROP_STALE_MISS);
	packet->ethernet->source = mac_standing_for(sender);
	return UNDECIDED;
}

static __always_inline enum verdict admit_step(const struct packet *packet, struct datagram *datagram,
					       enum transport transport)
{
	struct flow flow;
	__u32 index;

	const struct vip *vip = find_vip(packet, datagram->destination, datagram->family, &index);
	if (!vip || !is_marked(datagram))
		return FOREIGN;
	if (transport == TCP ? parse_flow(packet, datagram, &vip->address, &flow) != PARSED || datagram->fragment
			     : parse_udp_flow(packet, datagram, &vip->address, &flow) != PARSED)
		return FOREIGN;
	count(REASON_UNWRAPPED);

	const struct service *service = find_service(packet->table, index, flow.port, transport);
	if (datagram->ttl & MARK_MISS) {
		if (transport == TCP && is_from_prober(datagram))
			return UNDECIDED;
		return service ? admit_miss(packet, datagram, &flow, vip, service)
			       : counted(DROP, REASON_DROP_STALE_MISS);
	}
	// A later fragment may have overtaken its first, without which it reaches no socket.
	const bool overtook = transport == UDP && !flow.port && serves_udp(packet->table);
	// The sender may know of a service that this node does not. No other listener may get its packets.
	return service || overtook ? UNDECIDED : counted(send_back(packet, datagram), REASON_MISS_NO_SOCKET);
}

// A reply probe is TCP, also where a VIP has only UDP services.
static __always_inline bool is_tcp_reply(const struct packet *packet, const struct datagram *datagram, __u32 vip)
{
	const struct tcphdr *tcp = datagram->payload;

	if (datagram->protocol != IPPROTO_TCP || !HOLDS(packet, tcp))
		return false;
	return find_service(packet->table, vip, tcp->source, TCP) ||
	       (tcp->source == tcp->dest && find_service(packet->table, vip, tcp->source, UDP));
}

static __always_inline enum verdict admit_reply(const struct packet *packet, const struct datagram *datagram,
						enum transport transport)
{
	const enum family family = datagram->family;
	__u32 index;

	if (!find_vip(packet, datagram->source, family, &index) || is_vip(packet, datagram->destination, family))
		return FOREIGN;
	if (transport == TCP ? is_tcp_reply(packet, datagram, index)
			     : parse_udp_reply(packet, *datagram, index) == PARSED)
		return counted(ROUTE, REASON_UNWRAPPED);
	return FOREIGN;
}

static __always_inline enum verdict admit_ip(const struct packet *packet, enum control kind, enum family family,
					     enum transport transport)
{
	struct datagram datagram;

	if (parse_ip(packet, packet->ethernet + 1, family, &datagram) != PARSED)
		return FOREIGN;
	return kind == CONTROL_WRAPPED_STEP ? admit_step(packet, &datagram, transport)
					    : admit_reply(packet, &datagram, transport);
}

// Judges what open_envelope has left. A step that is UNDECIDED goes on as a bare one would. What is FOREIGN to
// both transports is malformed.
static __always_inline enum verdict admit(const struct packet *packet, enum control kind, enum transport transport)
{
	if (!packet->table || !HOLDS(packet, packet->ethernet))
		return DROP;
	if (packet->ethernet->protocol == bpf_htons(ETH_P_IP))
		return admit_ip(packet, kind, IPV4, transport);
	return admit_ip(packet, kind, IPV6, transport);
}
