// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The segments that this CPU has just found to belong to a connection here, so that the rest of a burst needs no
// lookup.
//
// Addresses and ports alone would not do: the connection may have ended, and its client have used them again with
// another backend. That one chooses its own sequence numbers, so a segment must also acknowledge the very same byte.
// TCP asks no more of a reset. A segment of the ended connection gets its answer from the stack that had it.
#pragma once

#include "parse.h"

enum { CONFIRMED_BITS = 8 };

struct confirmation {
	__u64 hash;
	__be32 acknowledged;
	__u32 tick;
	bool translated; // It was found in conntrack.
};

MAP(BPF_MAP_TYPE_PERCPU_ARRAY, struct confirmation, 1 << CONFIRMED_BITS) confirmed SEC(".maps");

static __always_inline struct confirmation *confirmation_for(__u64 hash)
{
	return element(&confirmed, hash >> (64 - CONFIRMED_BITS));
}

// Whether a segment is past its connection's opening, and so has an acknowledgement to be known by.
static __always_inline bool is_confirmable(const struct tcphdr *tcp)
{
	return (tcp_flag_word(tcp) & (TCP_FLAG_SYN | TCP_FLAG_ACK)) == TCP_FLAG_ACK;
}

// Whether its connection has been established here, however long ago.
static __always_inline bool was_confirmed(const struct confirmation *entry, __u64 hash, const struct tcphdr *tcp)
{
	return entry->hash == hash && entry->acknowledged == tcp->ack_seq;
}

// A retransmission comes in a later tick. So if the connection has ended, it is walked to the reset that a firewall
// lets by.
static __always_inline bool is_fresh(const struct confirmation *entry)
{
	return entry->tick == (__u32)bpf_jiffies64();
}

static __always_inline void confirm(struct confirmation *entry, __u64 hash, const struct tcphdr *tcp, bool translated)
{
	*entry = (struct confirmation){hash, tcp->ack_seq, bpf_jiffies64(), translated};
}
