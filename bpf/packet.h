// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// A received frame, the same under XDP and tc.
#pragma once

#include "feedback.h"
#include "lookup.h"

enum verdict {
	PASS,
	DROP,
	TRANSMIT,	// Back out of the interface that it came from.
	DELIVER,	// PASS, to a service's socket.
	SHORT,		// The headers run past the bytes at hand. Nothing was changed or counted.
	UNDECIDED,	// For the next stage to decide. The packet is unchanged.
	FOREIGN,	// The tunnel does not carry this for that transport. The packet is unchanged.
	OPENED,		// A SYN has a new NAT flow, and is yet to be translated.
	ROUTE,		// By the host's routes and neighbours. Only tc can do that.
	SENT_BACK,	// TRANSMIT a miss, wrapped if its try was.
	WRAP = 1 << 11, // TRANSMIT a try through the tunnel. See wrap_for.
};

// A verdict that names the station at the tunnel's other end.
static __always_inline enum verdict wrap_for(__u32 vip_index, __u32 node)
{
	_Static_assert(MAX_VIPS * MAX_NODES == WRAP, "the two indexes fill the bits below WRAP");
	return WRAP | vip_index * MAX_NODES | node;
}

static __always_inline const struct station *station_in(const struct table *table, enum verdict wrap)
{
	return &table->vips[wrap / MAX_NODES % MAX_VIPS].stations[wrap % MAX_NODES];
}

// The loader makes a copy of the programs for each interface. The context's ifindex would not do:
// under native XDP on a bond it names the port.
const volatile __u8 this_link;
// Set for the pair of programs that serve generic XDP.
const volatile bool under_generic_xdp;

// Generic XDP may be given merged segments or an unfinished checksum and can't tell, so with NAT or a tunnel
// it leaves all to tc.
static __always_inline bool left_to_tc(const struct table *table)
{
	return under_generic_xdp && (is_translating(table) || is_tunnelling(table));
}

struct packet {
	void *context;
	struct ethernet *ethernet;
	void *end;
	__u32 length;
	const struct table *table;
	bool is_skb; // A compile-time constant.
};

// The IP header and what it leads to.
struct datagram {
	enum family family;
	void *header;
	__be32 *source;
	__be32 *destination;
	__u8 ttl;
	__u8 protocol;
	bool fragment;
	void *payload;
};

// Whether the struct at pointer lies within the packet.
#define HOLDS(packet, pointer) ((void *)((pointer) + 1) <= (packet)->end)

// Calls a function that is written for either family with the frame's, or else has the value that is given.
#define BY_FAMILY(function, packet, otherwise, ...)                                                      \
	(!HOLDS(packet, (packet)->ethernet)			 ? (otherwise)                           \
	 : (packet)->ethernet->protocol == bpf_htons(ETH_P_IP)	 ? function(packet, IPV4, ##__VA_ARGS__) \
	 : (packet)->ethernet->protocol == bpf_htons(ETH_P_IPV6) ? function(packet, IPV6, ##__VA_ARGS__) \
								 : (otherwise))

static __always_inline const struct link *own_link(const struct packet *packet)
{
	return &packet->table->links[this_link % MAX_LINKS];
}

static __always_inline const struct address *own_address(const struct packet *packet, enum family family)
{
	return family == IPV4 ? &own_link(packet)->ipv4 : &own_link(packet)->ipv6;
}

// A switch floods frames for a dead node's MAC to everybody, and only the addressee may act on them.
static __always_inline bool addressed_here(const struct packet *packet)
{
	return mac_equal(&packet->ethernet->destination, &own_link(packet)->mac);
}

// The VIP with that address on this interface, or NULL.
static __always_inline const struct vip *find_vip(const struct packet *packet, const __be32 *raw, enum family family,
						  __u32 *index)
{
	*index = vip_index(packet->table, raw, family);

	const struct vip *vip = &packet->table->vips[*index];
	return address_is(&vip->address, raw, family) && vip->link == this_link ? vip : NULL;
}

// On any interface.
static __always_inline bool is_vip(const struct packet *packet, const __be32 *raw, enum family family)
{
	return address_is(&packet->table->vips[vip_index(packet->table, raw, family)].address, raw, family);
}

static __always_inline enum verdict transmit_to(const struct packet *packet, struct mac destination)
{
	packet->ethernet->destination = destination;
	packet->ethernet->source = own_link(packet)->mac;
	return TRANSMIT;
}

static __always_inline enum verdict counted(enum verdict verdict, enum reason reason)
{
	count(reason);
	return verdict;
}

static __always_inline bool is_marked(const struct datagram *datagram)
{
	return (datagram->ttl & MARK_MASK) == MARK_BASE;
}

static __always_inline bool is_try(const struct datagram *datagram)
{
	return is_marked(datagram) && !(datagram->ttl & MARK_MISS);
}

static __always_inline bool is_from_prober(const struct datagram *datagram)
{
	const struct address prober = datagram->family == IPV4 ? PATH_PROBER_IPV4 : PATH_PROBER_IPV6;

	return address_is(&prober, datagram->source, datagram->family);
}

// Whether the TTL is neither a mark nor what routing has left of one.
static __always_inline bool has_clients_ttl(const struct datagram *datagram)
{
	return (__u32)(datagram->ttl - LOWEST_ROUTED_MARK) > HIGHEST_MARK - LOWEST_ROUTED_MARK;
}

static __always_inline void swap_addresses(const struct datagram *datagram)
{
#pragma unroll
	for (int i = 0; i < (datagram->family == IPV4 ? 1 : 4); i++) {
		__be32 word = datagram->source[i];

		datagram->source[i] = datagram->destination[i];
		datagram->destination[i] = word;
	}
}

static __always_inline void set_ttl(const struct datagram *datagram, __u8 ttl)
{
	if (datagram->family == IPV6) {
		((struct ipv6hdr *)datagram->header)->hop_limit = ttl;
		return;
	}

	// RFC 1624, equation 3. The TTL is the high byte of its word.
	struct iphdr *ip = datagram->header;
	ip->check = ~checksum_fold((__u16)~ip->check + (__u16)~bpf_htons(ip->ttl << 8) + bpf_htons(ttl << 8));
	ip->ttl = ttl;
}
