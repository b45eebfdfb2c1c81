// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Whether a segment acknowledges what this node has sent, or what another backend has on the same ports.
//
// A repeated SYN may go to a second backend, as when loss makes the first Suspect. Both then await the client's ACK,
// and the stack of the one that the client has not heard would answer it with a reset. And a socket whose client has
// moved on unnoticed would swallow the next connection from that port.
#pragma once

#include "parse.h"

// Where this kernel keeps the backend's sequence numbers. The loader leaves zero what it can't find or may not read.
const volatile struct sequence_offsets {
	__u16 first_sent;   // In struct tcp_request_sock.
	__u16 next_sent;    // In struct tcp_sock.
	__u16 next_tracked; // In struct nf_conn.
} sequence_offsets;

enum {
	// Linux opens no wider window unless it is tuned to.
	USUAL_IN_FLIGHT = 1 << 25,
	// A socket counts a segment once it is out, and the ACK may be quicker.
	UNCOUNTED = 1 << 20,
};

// bpf_skc_to_tcp_request_sock would not do. It wants TCP's own struct proto, and a request has its listener's. Under
// MPTCP, as Go's listeners are, that is a copy.
static __always_inline __u32 kernel_word(const void *object, __u32 offset)
{
	union {
		const char *address;
		__u32 word;
	} copy = {object};

	// The verifier allows no arithmetic on a socket's pointer, only on a copy of it.
	bpf_probe_read_kernel(&copy, sizeof(copy.address), &copy);
	bpf_probe_read_kernel(&copy, sizeof(copy.word), copy.address + offset);
	return copy.word;
}

// Inlined, the functions that read would need more stack than older kernels allow.

// The test of the kernel's tcp_check_req.
static __noinline bool is_foreign_to_request(const struct bpf_sock *request, const struct tcphdr *tcp)
{
	return sequence_offsets.first_sent && tcp && tcp->ack &&
	       kernel_word(request, sequence_offsets.first_sent) + 1 != bpf_ntohl(tcp->ack_seq);
}

// Conntrack knows only how far the backend has got, which may be beyond what the client has seen.
static __noinline __u32 in_flight_by_entry(const void *entry, const struct tcphdr *tcp)
{
	if (!sequence_offsets.next_tracked || !tcp || !tcp->ack)
		return 0;

	// It lies in a union, where the verifier may take a plain load for one of another member.
	__u32 sent;
	bpf_probe_read_kernel(&sent, sizeof(sent), entry + sequence_offsets.next_tracked);
	return sent - bpf_ntohl(tcp->ack_seq);
}

// This is a guess, and so may put a backend last but not rule it out.
static __always_inline bool seems_foreign(__u32 in_flight)
{
	return in_flight + UNCOUNTED > USUAL_IN_FLIGHT + UNCOUNTED;
}

// The segment must have an ACK.
static __always_inline bool ack_seems_foreign(struct bpf_sock *socket, const struct tcphdr *tcp)
{
	const void *full = sequence_offsets.next_sent ? bpf_skc_to_tcp_sock(socket) : NULL;

	return full && seems_foreign(*(const __u32 *)(full + sequence_offsets.next_sent) - bpf_ntohl(tcp->ack_seq));
}

static __noinline bool seems_foreign_to_socket(struct bpf_sock *socket, const struct tcphdr *tcp)
{
	return tcp && tcp->ack && ack_seems_foreign(socket, tcp);
}
