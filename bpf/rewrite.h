// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Rewrites a packet's addresses and ports for NAT, and mends its checksums.
#pragma once

#include "flows.h"
#include "parse.h"

// A change is what a checksum's sum grows by: the new words and the complement of the old (RFC 1624).
static __always_inline __u32 replace_word(__be16 *word, __be16 value)
{
	const __u32 change = (__u16) ~*word + value;

	*word = value;
	return change;
}

static __always_inline __u32 replace_address(__be32 *raw, const struct address *address, enum family family)
{
	const __be32 *value = address_raw(address, family);
	__u64 change = 0;

#pragma unroll
	for (int i = 0; i < (family == IPV4 ? 1 : 4); i++) {
		change += (__u64)(__u32)~raw[i] + value[i];
		raw[i] = value[i];
	}
	return (change >> 32) + (change >> 16 & 0xffff) + (change & 0xffff);
}

static __always_inline void amend(__sum16 *checksum, __u32 change)
{
	*checksum = ~checksum_fold((__u16) ~*checksum + change);
}

// Returns the change to a pseudo-header. IPv4's own checksum makes up for it within the header.
static __always_inline __u32 readdress(void *header, enum family family, const struct address *source,
				       const struct address *destination)
{
	struct iphdr *ipv4 = header;
	struct ipv6hdr *ipv6 = header;

	if (family == IPV6)
		return replace_address(ipv6->saddr.in6_u.u6_addr32, source, IPV6) +
		       replace_address(ipv6->daddr.in6_u.u6_addr32, destination, IPV6);

	const __u32 change =
		replace_address(&ipv4->saddr, source, IPV4) + replace_address(&ipv4->daddr, destination, IPV4);
	amend(&ipv4->check, change);
	return change;
}

// Under tc the TCP checksum may be unfinished, which only the kernel knows. Its helper leaves no
// pointer into the packet valid, so this is the last thing done to one.
static __always_inline enum verdict rewrite_segment(const struct packet *packet, const struct datagram *datagram,
						    struct tcphdr *tcp, const struct flow_key *to)
{
	const __u32 addresses = readdress(datagram->header, datagram->family, &to->local, &to->remote);
	const __u32 ports = replace_word(&tcp->source, to->local_port) + replace_word(&tcp->dest, to->remote_port);

	if (!packet->is_skb) {
		amend(&tcp->check, addresses + ports);
		return TRANSMIT;
	}

	const __u32 offset = (void *)&tcp->check - (void *)packet->ethernet;
	if (bpf_l4_csum_replace(packet->context, offset, 0, addresses, BPF_F_PSEUDO_HDR) ||
	    bpf_l4_csum_replace(packet->context, offset, 0, ports, 0))
		return DROP;
	return TRANSMIT;
}

// The error goes on to the end that sent the quoted packet, which must recognise it as its own. The
// quoted TCP checksum is left wrong: it is often cut off, and covers bytes that are not there.
static __always_inline enum verdict rewrite_error(const struct packet *packet, const struct datagram *datagram,
						  const struct flow_key *to)
{
	const enum family family = datagram->family;
	struct icmp *icmp = datagram->payload;
	struct datagram quoted;

	// The flow came from these very headers, but the verifier wants them checked again.
	if (!HOLDS(packet, icmp) || parse_ip(packet, icmp + 1, family, &quoted) != PARSED)
		return DROP;

	struct ports *quoted_ports = quoted.payload;
	if (!HOLDS(packet, quoted_ports))
		return DROP;

	const __u32 addresses = readdress(datagram->header, family, &to->local, &to->remote) +
				readdress(quoted.header, family, &to->remote, &to->local);
	const __u32 ports = replace_word(&quoted_ports->source, to->remote_port) +
			    replace_word(&quoted_ports->destination, to->local_port);

	// ICMP for IPv4 has no pseudo-header, and the quoted header still sums to zero.
	amend(&icmp->checksum, family == IPV4 ? ports : ports + addresses);
	return TRANSMIT;
}
