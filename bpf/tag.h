// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The tag by which a wrapped packet shows that a member sent it. It is built as UMAC is: the keyed hash NH brings
// the headers down to one word, and SipHash-1-3's rounds hide that word.
//
// It covers no length or sequence number. Under tc one header goes before many merged segments, and the kernel
// copies it when it parts them.
#pragma once

#include "parse.h"

// The first of the two pads that each pair of words takes.
enum pads { PADS_STAMP = 0, PADS_KIND = 2, PADS_PORTS = 4, PADS_INNER = 6, PADS_OUTER = 14 };

// The headers of a wrapped packet. The ports are whatever four bytes follow the fixed part of the inner one.
struct envelope {
	enum family outer_family, inner_family;
	void *outer;
	struct udphdr *udp;
	struct tunnel_header *tunnel;
	void *inner;
	const __u32 *ports;
};

static __always_inline __u32 tunnel_overhead(enum family outer)
{
	return ip_header_size(outer) + sizeof(struct udphdr) + sizeof(struct tunnel_header);
}

// The caller must check that the packet holds the ports.
static __always_inline struct envelope envelope_in(const struct packet *packet, enum family outer, enum family inner)
{
	void *start = packet->ethernet + 1;
	struct udphdr *udp = start + ip_header_size(outer);

	return (struct envelope){
		.outer_family = outer,
		.inner_family = inner,
		.outer = start,
		.udp = udp,
		.tunnel = (void *)(udp + 1),
		.inner = start + tunnel_overhead(outer),
		.ports = start + tunnel_overhead(outer) + ip_header_size(inner),
	};
}

// The destination follows it.
static __always_inline __be32 *source_in(void *header, enum family family)
{
	return header + (family == IPV4 ? offsetof(struct iphdr, saddr) : offsetof(struct ipv6hdr, saddr));
}

static __always_inline __u64 hash_pair(const struct tunnel_key *key, __u32 pad, __u32 first, __u32 second)
{
	return (__u64)(first + key->pads[pad]) * (second + key->pads[pad + 1]);
}

static __always_inline __u64 hash_addresses(const struct tunnel_key *key, enum pads pads, void *header,
					    enum family family)
{
	const __be32 *word = source_in(header, family);
	__u64 sum = 0;

#pragma unroll
	for (int i = 0; i < (family == IPV4 ? 2 : 8); i += 2)
		sum += hash_pair(key, pads + i, word[i], word[i + 1]);
	return sum;
}

static __always_inline __u64 hash_envelope(const struct tunnel_key *key, const struct envelope *envelope)
{
	const size_t ttl_and_protocol =
		envelope->inner_family == IPV4 ? offsetof(struct iphdr, ttl) : offsetof(struct ipv6hdr, nexthdr);
	const __u32 shape = *(const __u16 *)(envelope->inner + ttl_and_protocol) | envelope->inner_family << 16 |
			    envelope->outer_family << 24;
	const __u32 kind_and_serial =
		*(const __u32 *)((void *)envelope->tunnel + offsetof(struct control_header, kind));

	return hash_pair(key, PADS_STAMP, envelope->tunnel->sender, envelope->tunnel->epoch) +
	       hash_pair(key, PADS_KIND, kind_and_serial, shape) + hash_pair(key, PADS_PORTS, *envelope->ports, 0) +
	       hash_addresses(key, PADS_INNER, envelope->inner, envelope->inner_family) +
	       hash_addresses(key, PADS_OUTER, envelope->outer, envelope->outer_family);
}

static __always_inline __u64 rotate_left(__u64 word, int bits)
{
	return word << bits | word >> (64 - bits);
}

static __always_inline void sip_round(__u64 v[4])
{
	v[0] += v[1];
	v[2] += v[3];
	v[1] = rotate_left(v[1], 13) ^ v[0];
	v[3] = rotate_left(v[3], 16) ^ v[2];
	v[0] = rotate_left(v[0], 32) + v[3];
	v[2] += v[1];
	v[1] = rotate_left(v[1], 17) ^ v[2];
	v[3] = rotate_left(v[3], 21) ^ v[0];
	v[2] = rotate_left(v[2], 32);
}

static __always_inline __u64 hide_word(__u64 word, __u64 key0, __u64 key1)
{
	__u64 v[4] = {key0 ^ 0x736f6d6570736575ull, key1 ^ 0x646f72616e646f6dull, key0 ^ 0x6c7967656e657261ull,
		      key1 ^ 0x7465646279746573ull ^ word};

	sip_round(v);
	v[0] ^= word;
	v[2] ^= 0xff;
#pragma unroll
	for (int i = 0; i < 3; i++)
		sip_round(v);
	return v[0] ^ v[1] ^ v[2] ^ v[3];
}

static __always_inline __u64 tag_of(const struct tunnel_key *key, const struct envelope *envelope)
{
	return hide_word(hash_envelope(key, envelope), key->mixing[0], key->mixing[1]);
}

// As a global function, the verifier checks it once.
__noinline int hides_as(__u64 word, __u64 key0, __u64 key1, __u64 tag)
{
	return hide_word(word, key0, key1) == tag;
}

static __always_inline __u64 tag_in(const struct tunnel_header *tunnel)
{
	return tunnel->tag[0] | (__u64)tunnel->tag[1] << 32;
}

static __always_inline bool is_tagged_by(const struct tunnel_key *key, const struct envelope *envelope)
{
	return key->mixing[0] &&
	       hides_as(hash_envelope(key, envelope), key->mixing[0], key->mixing[1], tag_in(envelope->tunnel));
}
