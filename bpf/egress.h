// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What a tunnel asks of this node's replies. The program is attached only where there is one.
#pragma once

#include "parse_udp.h"
#include "wrap.h"

enum { TCP_OPTION_MSS = 0x0204 }; // Its kind and length.

struct mss_option {
	__be16 kind_and_length;
	__be16 mss;
};

// Has the client send segments that fit the narrowest tunnel, since any node may come to forward them.
// Linux puts this option first.
static __always_inline void lower_mss(struct packet *packet, enum family family, struct tcphdr *tcp, __u16 mtu)
{
	struct mss_option *option = (void *)(tcp + 1);
	const __u16 fitting = mtu - ip_header_size(family) - sizeof(*tcp);

	if (!HOLDS(packet, option) || tcp->doff <= sizeof(*tcp) / 4 ||
	    option->kind_and_length != bpf_htons(TCP_OPTION_MSS) || bpf_ntohs(option->mss) <= fitting)
		return;

	const __be16 offered = option->mss;
	option->mss = bpf_htons(fitting);
	bpf_l4_csum_replace(packet->context, (void *)&tcp->check - (void *)packet->ethernet, offered,
			    bpf_htons(fitting), sizeof(offered));
}

static __always_inline enum parsed fit_tcp_reply(struct packet *packet, const struct datagram *datagram,
						 const struct vip *vip, __u32 index)
{
	struct tcphdr *tcp = datagram->payload;

	if (!HOLDS(packet, tcp))
		return PARSED_SHORT;
	if (!find_service(packet->table, index, tcp->source, TCP))
		return PARSED_OTHER;
	if (tcp->syn && vip->least_tunnel_mtu)
		lower_mss(packet, datagram->family, tcp, vip->least_tunnel_mtu);
	return PARSED;
}

static __always_inline enum verdict reply_ip(struct packet *packet, enum family family)
{
	struct datagram datagram;
	__u32 index;

	enum parsed parsed = parse_ip(packet, packet->ethernet + 1, family, &datagram);
	if (parsed != PARSED)
		return unparsed(parsed);

	const struct vip *vip = find_vip(packet, datagram.source, family, &index);
	if (!vip)
		return PASS;
	if (datagram.protocol == IPPROTO_TCP) {
		parsed = fit_tcp_reply(packet, &datagram, vip, index);
	} else {
		parsed = parse_udp_reply(packet, datagram, index);
		if (parsed == PARSED && outgrows_tunnels(packet, &datagram, vip->least_reply_mtu))
			return refuse_as_too_big(packet, family, vip->least_reply_mtu, MARK_BASE);
	}
	if (parsed != PARSED)
		return unparsed(parsed);
	if (!vip->reply_via.tunnel_mtu || !reload(packet) || !pad_for_tunnel(packet))
		return PASS;

	const struct station *holder = &vip->reply_via;
	const struct wrapping how = {.to = &holder->address, .via = &holder->mac, .kind = CONTROL_WRAPPED_REPLY};
	return send_wrapped(packet, holder, how, family);
}

// ROUTE says that the reply did not fit, and has become an error for this node's own stack.
static __always_inline enum verdict reply_frame(struct packet *packet)
{
	if (!packet->table)
		return PASS;
	return HOLDS(packet, packet->ethernet) ? BY_FAMILY(reply_ip, packet, PASS) : SHORT;
}
