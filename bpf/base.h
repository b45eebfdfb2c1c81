// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Kernel headers, addresses and checksums.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define READ_ONCE(x) (*(const volatile typeof(x) *)&(x))

// A compile-time constant wherever it can be, so each family gets its own straight-line code.
enum family { IPV4 = 4, IPV6 = 6 };

// The same.
enum transport { TCP, UDP };

// An IPv6 address, or an IPv4 address in its ::ffff:a.b.c.d form.
struct address {
	__be32 word[4];
};

struct endpoint {
	struct address address;
	__be16 port;
	__u16 reserved;
};

struct mac {
	__u16 word[3];
};

struct ethernet {
	struct mac destination;
	struct mac source;
	__be16 protocol;
};

// A "raw" address points into a packet: one word for IPv4, four for IPv6.
static __always_inline bool address_is(const struct address *address, const __be32 *raw, enum family family)
{
	if (family == IPV4)
		return address->word[3] == raw[0] && address->word[2] == bpf_htonl(0xffff) &&
		       !(address->word[0] | address->word[1]);
	return !((address->word[0] ^ raw[0]) | (address->word[1] ^ raw[1]) | (address->word[2] ^ raw[2]) |
		 (address->word[3] ^ raw[3]));
}

static __always_inline bool endpoint_equal(const struct endpoint *a, const struct endpoint *b)
{
	return a->port == b->port && address_is(&a->address, b->address.word, IPV6);
}

static __always_inline struct address address_from(const __be32 *raw, enum family family)
{
	if (family == IPV4)
		return (struct address){{0, 0, bpf_htonl(0xffff), raw[0]}};
	return (struct address){{raw[0], raw[1], raw[2], raw[3]}};
}

static __always_inline const __be32 *address_raw(const struct address *address, enum family family)
{
	return family == IPV4 ? &address->word[3] : address->word;
}

static __always_inline bool is_mapped_ipv4(const struct address *address)
{
	return address_is(address, &address->word[3], IPV4);
}

static __always_inline __u32 ip_header_size(enum family family)
{
	return family == IPV4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
}

static __always_inline __u8 icmp_of(enum family family)
{
	return family == IPV4 ? IPPROTO_ICMP : IPPROTO_ICMPV6;
}

static __always_inline __be16 ether_type(enum family family)
{
	return bpf_htons(family == IPV4 ? ETH_P_IP : ETH_P_IPV6);
}

static __always_inline bool is_link_local(const __be32 *raw_ipv6)
{
	return (raw_ipv6[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}

static __always_inline bool is_multicast(const __be32 *raw_ipv6)
{
	return (raw_ipv6[0] & bpf_htonl(0xff000000)) == bpf_htonl(0xff000000);
}

static __always_inline bool mac_equal(const struct mac *a, const struct mac *b)
{
	return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]));
}

// Two accesses, where an assignment would make three.
static __always_inline void put_mac(struct mac *to, const struct mac *from)
{
	*(__u32 *)to = *(const __u32 *)from;
	to->word[2] = from->word[2];
}

static __always_inline bool mac_is_multicast(const struct mac *mac)
{
	return mac->word[0] & bpf_htons(0x0100);
}

// The ones' complement sum of a short run of memory, not yet folded.
static __always_inline __u32 checksum_add(__u32 sum, const void *memory, const size_t size)
{
	const __u16 __attribute__((may_alias)) *word = memory;

#pragma unroll
	for (size_t i = 0; i < size / 2; i++)
		sum += word[i];
	return sum;
}

static __always_inline __u16 checksum_fold(__u32 sum)
{
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}
