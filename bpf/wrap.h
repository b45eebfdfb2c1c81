// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Puts a packet in the tunnel: UDP between two members' own addresses, for where a bare frame would not get through.
#pragma once

#include "too_big.h"
#include "tunnel_end.h"

enum {
	// The source port is a hash of the flow, so that routers and NICs spread the tunnel as they would its flows.
	FIRST_TUNNEL_PORT = 0xc000,
	TUNNEL_PORT_BITS = 14,
};

struct wrapping {
	const struct address *to;
	const struct mac *via;
	enum control kind;
};

static __always_inline __be16 tunnel_port(const struct envelope *envelope)
{
	const __u64 source = fold_address(source_in(envelope->inner, envelope->inner_family), envelope->inner_family);

	return bpf_htons(FIRST_TUNNEL_PORT |
			 (source ^ (__u64)*envelope->ports << 32) * HASH_FOLD >> (64 - TUNNEL_PORT_BITS));
}

static __always_inline enum verdict wrap_as(struct packet *packet, struct wrapping how, enum family outer,
					    enum family inner)
{
	const __u64 offloads = BPF_F_ADJ_ROOM_ENCAP_L4_UDP |
			       (outer == IPV4 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV6);
	const struct identity *self = element(&identity, 0);
	__u64 *wrapped = element(&reasons, REASON_WRAPPED);

	if (!self || !wrapped)
		return DROP;

	const __u32 sender = self->instance, serial = ++*wrapped;
	const __u32 epoch = bpf_jiffies64() >> EPOCH_BITS;
	if (!resize_head(packet, tunnel_overhead(outer), outer, offloads))
		return counted(DROP, REASON_DROP_UNWRAPPABLE);

	const struct envelope envelope = envelope_in(packet, outer, inner);
	if (!HOLDS(packet, envelope.ports))
		return counted(DROP, REASON_DROP_UNWRAPPABLE);

	put_mac(&packet->ethernet->destination, how.via);
	put_mac(&packet->ethernet->source, &own_link(packet)->mac);

	const __u32 size = packet->length - sizeof(struct ethernet) - ip_header_size(outer);
	__be32 *addresses = source_in(envelope.outer, outer);
	put_address(addresses, address_raw(own_address(packet, outer), outer), outer);
	put_address(addresses + (outer == IPV4 ? 1 : 4), address_raw(how.to, outer), outer);
	finish_ip_header(envelope.outer, outer, IPPROTO_UDP, FRESH_TTL, size);

	// It has no checksum, as RFC 6935 allows. The tag guards these headers, and TCP's own the rest.
	__u32 *word = (void *)envelope.udp;
	word[0] = tunnel_port(&envelope) | (__u32)bpf_htons(CONTROL_PORT) << 16;
	word[1] = bpf_htons(size);

	word = (void *)envelope.tunnel;
	word[0] = bpf_htonl(CONTROL_MAGIC);
	word[1] = how.kind | serial << 16;
	envelope.tunnel->sender = sender;
	envelope.tunnel->epoch = epoch;

	barrier(); // Reading the headers again is cheaper than keeping them on the stack.
	const __u64 tag = tag_of(&packet->table->tunnel_keys[0], &envelope);
	envelope.tunnel->tag[0] = tag;
	envelope.tunnel->tag[1] = tag >> 32;
	return TRANSMIT;
}

static __always_inline enum verdict wrap_ip(struct packet *packet, struct wrapping how, enum family inner)
{
	return is_mapped_ipv4(how.to) ? wrap_as(packet, how, IPV4, inner) : wrap_as(packet, how, IPV6, inner);
}

// Sends a packet to a station, or tells its sender that it does not fit: then the verdict is ROUTE.
static __always_inline enum verdict send_wrapped(struct packet *packet, const struct station *station,
						 struct wrapping how, enum family inner)
{
	// The error about a reply is for this node itself. As a try, it is not walked.
	const __u8 error_ttl = how.kind == CONTROL_WRAPPED_REPLY ? MARK_BASE : FRESH_TTL;

	// A miss goes back as it came, so it has no station.
	if (station && size_on_wire(packet, inner) > station->tunnel_mtu)
		return refuse_as_too_big(packet, inner, station->tunnel_mtu, error_ttl);
	return wrap_ip(packet, how, inner);
}

// The caller has turned the SENT_BACK of a try that came bare into TRANSMIT.
static __always_inline bool needs_wrapping(enum verdict verdict)
{
	return verdict >= SENT_BACK;
}

static __always_inline enum verdict wrap_step(struct packet *packet, enum verdict verdict)
{
	struct wrapping how = {.kind = CONTROL_WRAPPED_STEP};
	const struct station *station = NULL;

	if (!packet->table || !HOLDS(packet, packet->ethernet))
		return DROP;

	if (verdict == SENT_BACK) {
		const struct tunnel_end *end = element(&tunnel_ends, 0);

		if (!end)
			return DROP;
		how.to = &end->address;
		how.via = &end->mac;
	} else {
		station = station_in(packet->table, verdict);
		how.to = &station->address;
		how.via = &station->mac;
		if (!station->tunnel_mtu)
			return transmit_to(packet, station->mac); // The table has changed since the walk read it.
	}
	if (packet->ethernet->protocol == bpf_htons(ETH_P_IP))
		return send_wrapped(packet, station, how, IPV4);
	return send_wrapped(packet, station, how, IPV6);
}
