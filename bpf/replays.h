// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Recognises a wrapped packet that has come before. No clocks are compared: an old one is known by its sender's
// later packets, or by an epoch that never ends, and a recent one by its digest. Whatever these tables lose, they
// never condemn a new packet.
#pragma once

#include "wire.h"

enum {
	SENDER_BITS = 10,
	RECENT_BITS = 14,
	// A packet may be overtaken by one that was sent in a later epoch.
	EPOCHS_OF_DISORDER = 1,
	// In this kernel's ticks, which may be ten times quicker than the sender's.
	LONGEST_EPOCH = 32 << EPOCH_BITS,
};

struct sender {
	__u64 latest;	// The sender in the upper half and its epoch in the lower, so no race can mix two.
	__u64 began_at; // That epoch, in ticks.
};

MAP(BPF_MAP_TYPE_ARRAY, struct sender, 1 << SENDER_BITS) tunnel_senders SEC(".maps");
MAP(BPF_MAP_TYPE_ARRAY, __u64, 1 << RECENT_BITS) tunnel_recent SEC(".maps");

// It is for authentic packets only, and notes this one. One whose digest is zero is judged by its epoch alone. As a
// global function, the verifier checks it once.
__noinline int is_replay(__u32 sender, __u32 epoch, __u64 digest)
{
	struct sender *known = element(&tunnel_senders, sender * HASH_FOLD >> (64 - SENDER_BITS));
	__u64 *recent = element(&tunnel_recent, digest * HASH_FOLD >> (64 - RECENT_BITS));

	if (!known || !recent || (digest && *recent == digest))
		return true;

	const __u64 latest = READ_ONCE(known->latest), stamp = (__u64)sender << 32 | epoch, now = bpf_jiffies64();
	if (latest >> 32 != sender || stamp > latest) {
		known->began_at = now;
		barrier();
		known->latest = stamp;
	} else if (stamp + EPOCHS_OF_DISORDER < latest || READ_ONCE(known->began_at) + LONGEST_EPOCH < now) {
		return true;
	}
	*recent = digest;
	return false;
}
