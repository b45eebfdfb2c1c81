// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What nodes of different versions must agree on: the flow hash, the marks, and the datagrams on
// CONTROL_PORT. docs/development/wire.md describes them.
#pragma once

#include "tables.h"

#define HASH_FOLD 0x9e3779b97f4a7c15ull
#define HASH_MIX_1 0xbf58476d1ce4e5b9ull
#define HASH_MIX_2 0x94d049bb133111ebull

// Words are hashed as a little-endian machine loads them from the packet.
static __always_inline __u64 address_prefix(const __be32 *raw, enum family family)
{
	return family == IPV4 ? 0 : raw[0] | (__u64)raw[1] << 32;
}

// No two addresses with the same prefix fold alike.
static __always_inline __u64 fold_address(const __be32 *raw, enum family family)
{
	if (family == IPV4)
		return raw[0];

	__u64 prefix = address_prefix(raw, family) * HASH_FOLD;
	return (prefix ^ prefix >> 32) + (raw[2] | (__u64)raw[3] << 32);
}

static __always_inline __u64 flow_hash(__u64 client, __be16 client_port, __u64 vip, __be16 port)
{
	__u64 hash = (client ^ (__u64)client_port << 32 ^ (__u64)port << 48) + vip * HASH_FOLD;

	hash *= HASH_MIX_1;
	hash ^= hash >> 32;
	return hash * HASH_MIX_2;
}

static __always_inline __u32 slot_in(__u64 hash)
{
	return hash >> (64 - SLOT_BITS);
}

// A mark is a TTL or hop limit from 160 to 191: too high for a client that starts at 64 or 128,
// too low for one that starts at 255.
enum mark {
	MARK_MASK = 0xe0,
	MARK_BASE = 0xa0,
	MARK_MISS = 0x10,	 // Otherwise a try.
	MARK_SECOND_PASS = 0x08, // With the position in the row, this makes the step of the walk.
	MARK_STEP = 0x0f,

	// A member that has lost its dataplane routes a try back to the holder, with a lower TTL. Taken for
	// a client's packet, it would start the same walk for ever.
	LOWEST_ROUTED_MARK = MARK_BASE - 8,
	// The miss that ends a walk. The agent's netfilter rules know by it what the stack is meant to reset.
	HIGHEST_MARK = MARK_BASE | MARK_MISS | MARK_STEP,
};

// 192.0.0.8, the dummy address of RFC 7600, and 100::1, in the discard prefix of RFC 6666.
#define PATH_PROBER_IPV4 ((struct address){{0, 0, bpf_htonl(0xffff), bpf_htonl(0xc0000008)}})
#define PATH_PROBER_IPV6 ((struct address){{bpf_htonl(0x01000000), 0, 0, bpf_htonl(1)}})

enum control {
	CONTROL_PORT = 7461,
	SELF_TEST_PORT = 599,
	CONTROL_MAGIC = 0x786c6201, // "xlb" and the format's version

	CONTROL_ECHO_REQUEST = 1,
	CONTROL_ECHO_REPLY = 2,
	CONTROL_BEACON = 3,
	CONTROL_WRAPPED_STEP = 6, // A try or a miss. Its mark is the inner packet's TTL, which no router sees.
	CONTROL_WRAPPED_REPLY = 7,
};

struct control_header {
	__be32 magic;
	__u8 kind;
} __attribute__((packed));

// The sender chooses probe, token and sent_at. The answering dataplane fills in the rest.
// In a heartbeat the sender gives its own instance, and agent_present says whether it is calm.
struct echo {
	struct control_header header;
	__u8 agent_present;
	__u16 balance; // Keeps the UDP checksum right.
	__be32 probe;
	__be32 connections;
	__be64 token;
	__be64 sent_at;
	__be64 instance;
	__be64 revision;
} __attribute__((packed));

// An epoch is so many ticks: from 0.5 to 5 s, by the kernel's build. Any other clock would cost a call.
enum { EPOCH_BITS = 9 };

// An IP packet follows.
struct tunnel_header {
	struct control_header header;
	__u8 reserved;
	// These three tell one packet from another, and so a replay from both.
	__u16 serial;
	__u32 sender; // The low half of its instance.
	__u32 epoch;  // By its own clock.
	__u32 tag[2];
};

// The sender's VIPs follow, which only agents read.
struct beacon {
	struct control_header header;
	__u8 reserved[3];
	// One service for which the sender is Ready, if port is not zero.
	__be16 port;
	__be16 target_port;
	struct address vip;
};
