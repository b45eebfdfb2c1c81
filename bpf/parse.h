// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// IP headers, and the TCP flow that a datagram to a VIP belongs to.
#pragma once

#include "packet.h"

enum {
	IPV4_WITHOUT_OPTIONS = 0x45, // The header's first byte.
	IPV4_DONT_FRAGMENT = 0x4000,
	IPV4_MORE_FRAGMENTS = 0x2000,
	IPV4_FRAGMENT_OFFSET = 0x1fff,
	IPV6_FRAGMENT_OFFSET = 0xfff8,
	MAX_EXTENSION_HEADERS = 4,
	FRESH_TTL = 64,

	ICMP4_UNREACHABLE = 3,
	ICMP4_TIME_EXCEEDED = 11,
	ICMP4_PARAMETER_PROBLEM = 12,
	ICMP6_FIRST_INFORMATIONAL = 128,

	PROTOCOL_UNKNOWN = IPPROTO_NONE,
};

struct extension_header {
	__u8 next;
	__u8 length; // In 8 bytes, beyond the first 8.
	__be16 fragment_offset;
	__u32 rest;
};

struct icmp {
	__u8 type;
	__u8 code;
	__u16 checksum;
	__u32 rest;
};

struct ports {
	__be16 source;
	__be16 destination;
};

// A connection as its client addresses it. In a reply under NAT, the backend takes the client's place.
struct flow {
	enum family family;
	enum transport transport;
	const __be32 *client;
	const __be32 *vip;
	__be16 client_port;
	__be16 port;
	bool syn;
	// An ICMP error about the flow has neither.
	struct tcphdr *tcp;
	bool udp;
};

static __always_inline bool is_error(const struct flow *flow)
{
	return !flow->tcp && !flow->udp;
}

static __always_inline __u64 hash_of(const struct flow *flow)
{
	return flow_hash(fold_address(flow->client, flow->family), flow->client_port,
			 fold_address(flow->vip, flow->family), flow->port);
}

static __always_inline void count_sent(const struct packet *packet, const struct flow *flow, __u32 node)
{
	struct backend_counters *counters = element(&backends, node);

	if (!counters)
		return;
	counters->packets++;
	counters->bytes += packet->length;
	counters->syns += flow->syn;
}

enum parsed { PARSED, PARSED_SHORT, PARSED_OTHER };

static __always_inline enum parsed parse_ipv4(const struct packet *packet, struct iphdr *ip, struct datagram *datagram)
{
	if (!HOLDS(packet, ip))
		return PARSED_SHORT;
	if (ip->version != 4 || ip->ihl < sizeof(*ip) / 4)
		return PARSED_OTHER;

	*datagram = (struct datagram){
		.family = IPV4,
		.header = ip,
		.source = &ip->saddr,
		.destination = &ip->daddr,
		.ttl = ip->ttl,
		.protocol = ip->frag_off & bpf_htons(IPV4_FRAGMENT_OFFSET) ? PROTOCOL_UNKNOWN : ip->protocol,
		.fragment = ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS),
		.payload = (void *)ip + ip->ihl * 4,
	};
	return PARSED;
}

static __always_inline enum parsed parse_ipv6(const struct packet *packet, struct ipv6hdr *ip,
					      struct datagram *datagram)
{
	if (!HOLDS(packet, ip))
		return PARSED_SHORT;
	// No interface has an address in ::/32, where the tables keep IPv4 addresses and absent ones.
	if (ip->version != 6 || !ip->daddr.in6_u.u6_addr32[0])
		return PARSED_OTHER;

	*datagram = (struct datagram){
		.family = IPV6,
		.header = ip,
		.source = ip->saddr.in6_u.u6_addr32,
		.destination = ip->daddr.in6_u.u6_addr32,
		.ttl = ip->hop_limit,
		.protocol = ip->nexthdr,
		.payload = ip + 1,
	};
	return PARSED;
}

static __always_inline enum parsed parse_ip(const struct packet *packet, void *header, enum family family,
					    struct datagram *datagram)
{
	return family == IPV4 ? parse_ipv4(packet, header, datagram) : parse_ipv6(packet, header, datagram);
}

static __always_inline __u8 protocol_in(const void *header, enum family family)
{
	return family == IPV4 ? ((const struct iphdr *)header)->protocol : ((const struct ipv6hdr *)header)->nexthdr;
}

static __always_inline enum parsed skip_extension_headers(const struct packet *packet, struct datagram *datagram)
{
#pragma unroll
	for (int i = 0; i < MAX_EXTENSION_HEADERS; i++) {
		__u8 protocol = datagram->protocol;
		const struct extension_header *header = datagram->payload;

		if (protocol != IPPROTO_HOPOPTS && protocol != IPPROTO_ROUTING && protocol != IPPROTO_DSTOPTS &&
		    protocol != IPPROTO_FRAGMENT)
			break;
		if (!HOLDS(packet, header))
			return PARSED_SHORT;

		if (protocol == IPPROTO_FRAGMENT) {
			if (header->fragment_offset & bpf_htons(IPV6_FRAGMENT_OFFSET))
				return PARSED_OTHER;
			datagram->fragment = true;
			datagram->payload += sizeof(*header);
		} else {
			datagram->payload += (header->length + 1) * 8;
		}
		datagram->protocol = header->next;
	}
	return PARSED;
}

static __always_inline bool is_syn(const struct tcphdr *tcp)
{
	return (tcp_flag_word(tcp) & (TCP_FLAG_SYN | TCP_FLAG_ACK | TCP_FLAG_RST)) == TCP_FLAG_SYN;
}

static __always_inline enum parsed parse_segment(const struct packet *packet, const struct datagram *datagram,
						 struct flow *flow)
{
	struct tcphdr *tcp = datagram->payload;

	if (!HOLDS(packet, tcp))
		return PARSED_SHORT;

	*flow = (struct flow){
		.family = datagram->family,
		.client = datagram->source,
		.vip = datagram->destination,
		.client_port = tcp->source,
		.port = tcp->dest,
		.syn = is_syn(tcp),
		.tcp = tcp,
	};
	return PARSED;
}

// The ports are as the header has them.
static __always_inline struct flow udp_flow_of(const struct datagram *datagram, __u32 ports)
{
	return (struct flow){
		.family = datagram->family,
		.transport = UDP,
		.client = datagram->source,
		.vip = datagram->destination,
		.client_port = ports,
		.port = ports >> 16,
		.udp = true,
	};
}

static __always_inline bool is_icmp_error(__u8 type, enum family family)
{
	if (family == IPV6)
		return type < ICMP6_FIRST_INFORMATIONAL;
	return type == ICMP4_UNREACHABLE || type == ICMP4_TIME_EXCEEDED || type == ICMP4_PARAMETER_PROBLEM;
}

// An error quotes a packet that was sent from the local address, so source and destination trade places.
static __always_inline enum parsed parse_icmp_error(const struct packet *packet, const struct datagram *datagram,
						    const struct address *local, enum transport transport,
						    struct flow *flow)
{
	const enum family family = datagram->family;
	struct icmp *icmp = datagram->payload;
	struct datagram quoted;

	if (!HOLDS(packet, icmp))
		return PARSED_SHORT;
	if (!is_icmp_error(icmp->type, family))
		return PARSED_OTHER;

	enum parsed parsed = parse_ip(packet, icmp + 1, family, &quoted);
	if (parsed != PARSED)
		return parsed;
	// A large UDP reply leaves in fragments, and only an error about the first has the ports.
	if (transport == UDP && quoted.protocol == IPPROTO_FRAGMENT && family == IPV6) {
		const struct extension_header *header = quoted.payload;

		if (!HOLDS(packet, header))
			return PARSED_SHORT;
		quoted.protocol =
			header->fragment_offset & bpf_htons(IPV6_FRAGMENT_OFFSET) ? PROTOCOL_UNKNOWN : header->next;
		quoted.payload += sizeof(*header);
	}
	if (quoted.protocol != (transport == TCP ? IPPROTO_TCP : IPPROTO_UDP) ||
	    !address_is(local, quoted.source, family))
		return PARSED_OTHER;

	const struct ports *ports = quoted.payload;
	if (!HOLDS(packet, ports))
		return PARSED_SHORT;

	*flow = (struct flow){
		.family = family,
		.transport = transport,
		.client = quoted.destination,
		.vip = datagram->destination,
		.client_port = ports->destination,
		.port = ports->source,
	};
	return PARSED;
}

static __always_inline enum parsed parse_flow(const struct packet *packet, struct datagram *datagram,
					      const struct address *local, struct flow *flow)
{
	const enum family family = datagram->family;

	if (family == IPV6 && datagram->protocol != IPPROTO_TCP) {
		enum parsed parsed = skip_extension_headers(packet, datagram);
		if (parsed != PARSED)
			return parsed;
	}
	if (datagram->protocol == IPPROTO_TCP)
		return parse_segment(packet, datagram, flow);
	if (datagram->protocol == icmp_of(family) && !datagram->fragment)
		return parse_icmp_error(packet, datagram, local, TCP, flow);
	return PARSED_OTHER;
}

static __always_inline enum verdict unparsed(enum parsed parsed)
{
	return parsed == PARSED_SHORT ? SHORT : PASS;
}
