// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Makes and removes room behind the Ethernet header. No earlier pointer into the packet stays valid.
#pragma once

#include "parse.h"

// Has the packet's own pointers follow a change, and reports whether it still holds an Ethernet header.
static __always_inline bool reload(struct packet *packet)
{
	const struct __sk_buff *skb = packet->context;
	const struct xdp_md *xdp = packet->context;

	packet->ethernet = (void *)(long)(packet->is_skb ? READ_ONCE(skb->data) : READ_ONCE(xdp->data));
	packet->end = (void *)(long)(packet->is_skb ? READ_ONCE(skb->data_end) : READ_ONCE(xdp->data_end));
	return HOLDS(packet, packet->ethernet);
}

// BPF_F_ADJ_ROOM_DECAP_L4_UDP, which older headers lack.
enum { FORGET_UDP_TUNNEL = 1 << 10 };

// The flags change the kernel's notes on how to offload a tunnel. An older kernel can't forget those, and then takes
// no second set when the packet is wrapped again. The first still hold.
static __always_inline long adjust_room(struct __sk_buff *skb, int growth, __u64 flags)
{
	if (flags && !bpf_skb_adjust_room(skb, growth, BPF_ADJ_ROOM_MAC, flags | BPF_F_ADJ_ROOM_FIXED_GSO))
		return 0;
	return bpf_skb_adjust_room(skb, growth, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO);
}

// The flags are for tc. What follows the Ethernet header is then of the given family. Its MACs are lost.
static __always_inline bool resize_head(struct packet *packet, int growth, enum family family, __u64 flags)
{
	const long error = packet->is_skb ? adjust_room(packet->context, growth, flags)
					  : bpf_xdp_adjust_head(packet->context, -growth);

	if (error || !reload(packet))
		return false;
	packet->ethernet->protocol = ether_type(family);
	packet->length += growth;
	return true;
}

static __always_inline bool set_length(struct packet *packet, __u32 length)
{
	const long error = packet->is_skb ? bpf_skb_change_tail(packet->context, length, 0)
					  : bpf_xdp_adjust_tail(packet->context, length - packet->length);

	packet->length = length;
	return !error && reload(packet);
}

// A small UDP datagram or a last fragment is padded to these sizes. The receiver's stack cuts the padding off, as it
// does Ethernet's.
enum {
	LEAST_WRAPPED_IPV4 = sizeof(struct ipv6hdr),	  // tc can't unwrap to less than the outer header's size.
	LEAST_WRAPPED_IPV6 = sizeof(struct ipv6hdr) + 12, // The tunnel reads that far after the inner header.
};

// A driver need leave no room after a frame, so this moves it into the room before. As a global function, the verifier
// checks it once.
__noinline int pad_xdp(struct xdp_md *context, __u32 growth)
{
	enum { LONGEST = sizeof(struct ethernet) + LEAST_WRAPPED_IPV6 };

	if (growth > LONGEST || bpf_xdp_adjust_head(context, -growth))
		return false;

	__u8 *frame = (void *)(long)context->data, *end = (void *)(long)context->data_end;
	const __u8 *moved = frame + growth;
	__u32 i = 0;
	for (; i < LONGEST && moved + i + 1 <= end && frame + i + 1 <= end; i++)
		frame[i] = moved[i];
	for (; i < LONGEST && frame + i + 1 <= end; i++)
		frame[i] = 0;
	return true;
}

static __always_inline bool pad_for_tunnel(struct packet *packet)
{
	if (!HOLDS(packet, packet->ethernet))
		return false;

	const bool is_ipv4 = packet->ethernet->protocol == ether_type(IPV4);
	const __u32 least = sizeof(struct ethernet) + (is_ipv4 ? LEAST_WRAPPED_IPV4 : LEAST_WRAPPED_IPV6);
	if (packet->length >= least)
		return true;
	if (packet->is_skb)
		return set_length(packet, least);

	const bool padded = pad_xdp(packet->context, least - packet->length);
	packet->length = least;
	return padded && reload(packet);
}

// A tunnel may carry one family in the other, after which the kernel's own note of the type is wrong. Before
// Linux 6.3 the only way to change that note also adds or removes the difference between two IP headers.
static __always_inline bool mend_protocol(struct __sk_buff *skb)
{
	const int difference = sizeof(struct ipv6hdr) - sizeof(struct iphdr);
	__be16 type;

	if (bpf_skb_load_bytes(skb, offsetof(struct ethernet, protocol), &type, sizeof(type)))
		return false;
	if (type == skb->protocol)
		return true;
	if (type == ether_type(IPV4))
		return !adjust_room(skb, difference, 0) && !bpf_skb_change_proto(skb, type, 0);
	return !bpf_skb_change_proto(skb, type, 0) && !adjust_room(skb, -difference, 0);
}

// Writes a header without options. The caller fills in the addresses first.
static __always_inline void finish_ip_header(void *header, enum family family, __u8 protocol, __u8 ttl,
					     __u32 payload_size)
{
	struct iphdr *ipv4 = header;
	struct ipv6hdr *ipv6 = header;
	const __u32 size = family == IPV4 ? sizeof(*ipv4) + payload_size : payload_size;
	// Merged segments can outgrow the field. The kernel fills it in when it parts them.
	const __be16 length = bpf_htons(size > 0xffff ? 0 : size);

	if (family == IPV6) {
		*(__be32 *)ipv6 = bpf_htonl(IPV6 << 28);
		ipv6->payload_len = length;
		ipv6->nexthdr = protocol;
		ipv6->hop_limit = ttl;
		return;
	}

	const __u32 first = bpf_htons(IPV4_WITHOUT_OPTIONS << 8) | (__u32)length << 16;
	const __u32 second = bpf_htonl(IPV4_DONT_FRAGMENT), third = bpf_htons(ttl << 8 | protocol);
	const __u64 sum = (__u64)first + second + third + ipv4->saddr + ipv4->daddr;
	__u32 *word = header;

	word[0] = first;
	word[1] = second;
	word[2] = third | (__u32)(__u16)~checksum_fold((sum >> 16) + (sum & 0xffff)) << 16;
}

static __always_inline void put_address(__be32 *raw, const __be32 *value, enum family family)
{
#pragma unroll
	for (int i = 0; i < (family == IPV4 ? 1 : 4); i++)
		raw[i] = value[i];
}
