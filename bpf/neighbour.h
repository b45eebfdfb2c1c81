// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// ARP and neighbour discovery for the VIPs: the holder answers, and every node notes rival claims.
#pragma once

#include "parse.h"

enum {
	ARP_ETHERNET = 1,
	ARP_REQUEST = 1,
	ARP_REPLY = 2,

	NDP_HOP_LIMIT = 255,
	NDP_SOLICITATION = 135,
	NDP_ADVERTISEMENT = 136,
	NDP_SOLICITED = 0x40000000,
	NDP_OVERRIDE = 0x20000000,
	NDP_OPTION_TARGET_MAC = 2,
};

struct arp {
	__be16 hardware;
	__be16 protocol;
	__u8 hardware_size;
	__u8 protocol_size;
	__be16 operation;
	struct mac sender_mac;
	__be32 sender;
	struct mac target_mac;
	__be32 target;
} __attribute__((packed, aligned(2)));

struct ndp {
	struct icmp icmp;
	struct address target;
};

struct ndp_option {
	__u8 type;
	__u8 length; // In 8 bytes.
	struct mac mac;
};

// The MAC is written before a count, and a count before its flag. loader/rivals.go relies on both.
static __always_inline enum verdict note_rival(const struct packet *packet, __u32 vip_index, struct mac mac)
{
	struct rival *rival = element(&rivals, vip_index);
	struct rival_counts *counts = element(&rival_counts, vip_index);

	if (!rival || !counts || mac_equal(&mac, &own_link(packet)->mac))
		return PASS;

	rival->mac = mac;
	__sync_fetch_and_add(&counts->claims, 1);
	rival->seen = true;
	// With an agent, the decision is the agent's.
	if (!agent_present()) {
		__sync_fetch_and_add(&counts->yields, 1);
		rival->yielded = true;
	}
	return counted(PASS, REASON_RIVAL_CLAIM);
}

static __always_inline bool has_yielded(__u32 vip_index)
{
	const struct rival *rival = element(&rivals, vip_index);

	if (!rival || !rival->yielded)
		return false;

	const struct rival_counts *counts = element(&rival_counts, vip_index);
	const struct rival_acks *acks = element(&rival_acks, vip_index);

	return counts && acks && counts->yields >= acks->next_yield;
}

static __always_inline bool holds(const struct vip *vip, __u32 vip_index)
{
	return vip->holder && !has_yielded(vip_index);
}

static __always_inline bool is_asked(const struct packet *packet)
{
	return addressed_here(packet) || mac_is_multicast(&packet->ethernet->destination);
}

static __always_inline enum verdict handle_arp(const struct packet *packet)
{
	struct arp *arp = (void *)(packet->ethernet + 1);
	__u32 index;

	if (!HOLDS(packet, arp))
		return SHORT;
	if (arp->hardware != bpf_htons(ARP_ETHERNET) || arp->protocol != bpf_htons(ETH_P_IP) ||
	    arp->hardware_size != sizeof(struct mac) || arp->protocol_size != sizeof(__be32))
		return PASS;

	const __be32 sender = arp->sender, target = arp->target;
	if (find_vip(packet, &sender, IPV4, &index))
		return note_rival(packet, index, arp->sender_mac);

	const struct vip *vip = find_vip(packet, &target, IPV4, &index);
	if (!vip || arp->operation != bpf_htons(ARP_REQUEST) || !is_asked(packet))
		return PASS;
	if (!holds(vip, index) || mac_is_multicast(&arp->sender_mac))
		return counted(DROP, REASON_NEIGHBOUR_IGNORED);

	arp->operation = bpf_htons(ARP_REPLY);
	arp->target_mac = arp->sender_mac;
	arp->target = sender;
	arp->sender_mac = own_link(packet)->mac;
	arp->sender = target;
	return counted(transmit_to(packet, arp->target_mac), REASON_NEIGHBOUR_ANSWERED);
}

static __always_inline bool checks_for_duplicates(const struct ipv6hdr *ip)
{
	const struct address unspecified = {};

	return address_is(&unspecified, ip->saddr.in6_u.u6_addr32, IPV6);
}

static __always_inline bool is_solicited_node_group(const __be32 *raw)
{
	return raw[0] == bpf_htonl(0xff020000) && !raw[1] && raw[2] == bpf_htonl(1) && is_multicast(&raw[3]);
}

// What RFC 4861, 7.1, asks of the addresses and the fixed part.
static __always_inline bool is_valid_ndp(const struct ipv6hdr *ip, const struct ndp *ndp)
{
	const __be32 *destination = ip->daddr.in6_u.u6_addr32;

	if (ndp->icmp.code || bpf_ntohs(ip->payload_len) < sizeof(*ndp) || is_multicast(ip->saddr.in6_u.u6_addr32))
		return false;
	if (ndp->icmp.type == NDP_ADVERTISEMENT)
		return !(ndp->icmp.rest & bpf_htonl(NDP_SOLICITED) && is_multicast(destination));
	return !checks_for_duplicates(ip) || is_solicited_node_group(destination);
}

// Turns a solicitation into its answer in place (RFC 4861, 7.2.4). One without an option to overwrite
// is either unicast or a check for duplicates, and neither asker needs the MAC.
static __always_inline enum verdict advertise(const struct packet *packet, struct ipv6hdr *ip, struct ndp *ndp,
					      struct ndp_option *option)
{
	const struct address all_nodes = {{bpf_htonl(0xff020000), 0, 0, bpf_htonl(1)}};
	const struct mac all_nodes_mac = {{0x3333, 0, bpf_htons(1)}};
	const bool to_all = checks_for_duplicates(ip);
	struct address *addresses = (void *)&ip->saddr;
	__u32 length = sizeof(*ndp), flags = to_all ? 0 : bpf_htonl(NDP_SOLICITED), sum = 0;

	if (option) {
		*option = (struct ndp_option){NDP_OPTION_TARGET_MAC, 1, own_link(packet)->mac};
		length += sizeof(*option);
		flags |= bpf_htonl(NDP_OVERRIDE);
		sum = checksum_add(sum, option, sizeof(*option));
	}

	addresses[1] = to_all ? all_nodes : addresses[0];
	addresses[0] = ndp->target;
	ip->payload_len = bpf_htons(length);
	ndp->icmp = (struct icmp){.type = NDP_ADVERTISEMENT, .rest = flags};

	sum = checksum_add(sum + ip->payload_len + bpf_htons(IPPROTO_ICMPV6), addresses, 2 * sizeof(*addresses));
	ndp->icmp.checksum = ~checksum_fold(checksum_add(sum, ndp, sizeof(*ndp)));
	return counted(transmit_to(packet, to_all ? all_nodes_mac : packet->ethernet->source),
		       REASON_NEIGHBOUR_ANSWERED);
}

// A switch that answers for the holder may do so from a MAC of its own.
static __always_inline struct mac advertised_mac(const struct packet *packet, const struct ndp_option *option)
{
	if (option && option->type == NDP_OPTION_TARGET_MAC && option->length == 1)
		return option->mac;
	return packet->ethernet->source;
}

static __always_inline bool is_ndp(const struct packet *packet, const struct datagram *datagram)
{
	const struct icmp *icmp = datagram->payload;

	// A header that is not at hand may be one; handle_ndp then asks for more bytes.
	return datagram->family == IPV6 && datagram->protocol == IPPROTO_ICMPV6 && datagram->ttl == NDP_HOP_LIMIT &&
	       (!HOLDS(packet, icmp) || icmp->type == NDP_SOLICITATION || icmp->type == NDP_ADVERTISEMENT);
}

static __always_inline enum verdict handle_ndp(const struct packet *packet, const struct datagram *datagram)
{
	struct ipv6hdr *ip = datagram->header;
	struct ndp *ndp = datagram->payload;
	__u32 index;

	if (!HOLDS(packet, ndp))
		return SHORT;

	const struct vip *vip = find_vip(packet, ndp->target.word, IPV6, &index);
	if (!vip || is_mapped_ipv4(&ndp->target) || !is_valid_ndp(ip, ndp))
		return PASS;

	struct ndp_option *option = (void *)(ndp + 1);
	if (bpf_ntohs(ip->payload_len) < sizeof(*ndp) + sizeof(*option))
		option = NULL;
	else if (!HOLDS(packet, option))
		return SHORT;

	if (ndp->icmp.type == NDP_ADVERTISEMENT)
		return note_rival(packet, index, advertised_mac(packet, option));
	if (!is_asked(packet))
		return PASS;
	if (!holds(vip, index) || mac_is_multicast(&packet->ethernet->source))
		return counted(DROP, REASON_NEIGHBOUR_IGNORED);
	return advertise(packet, ip, ndp, option);
}
