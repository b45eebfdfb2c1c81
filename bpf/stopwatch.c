// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// For benchmarks only. BPF_PROG_TEST_RUN repeats a program on the frame as its last run left it, so
// this wrapper restores the headers, picks a flow, and only then calls the program that is timed.

#include "base.h"

#include <linux/pkt_cls.h>

enum {
	LEAST_RESTORED_WORDS = 5, // An IPv6 header, or IPv4 and TCP.
	RESTORED_WORDS = 11,	  // In a frame that has them: up to a wrapped segment's acknowledgement.
};

struct stream {
	__u64 words[RESTORED_WORDS];
	__u64 varied[RESTORED_WORDS]; // The bits that differ from one flow to the next.
	__u64 stride;		      // From one flow to the next.
	struct ethernet ethernet;
	__u16 length;
};

struct stream stream;
__u64 runs;

__u8 awaited_ttl;
__u64 arrivals;

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
	__uint(max_entries, 1);
} timed SEC(".maps"), timed_tc SEC(".maps");

char dual_license[] SEC("license") = "Dual BSD/GPL";

static __always_inline void restore(__u64 *words, __u64 flow, const int from, const int to)
{
#pragma unroll
	for (int i = from; i < to; i++)
		words[i] = stream.words[i] ^ (flow & stream.varied[i]);
}

SEC("xdp")
int wrapper(struct xdp_md *context)
{
	long length = (long)context->data_end - (long)context->data;

	barrier_var(length); // Older verifiers refuse the 32-bit pointer arithmetic that clang would choose.
	// Undoes encapsulation. It is called even with nothing to undo, so every program has the same wrapper.
	if (bpf_xdp_adjust_head(context, length - stream.length))
		return XDP_ABORTED;

	struct ethernet *ethernet = (void *)(long)context->data;
	__u64 *words = (void *)(ethernet + 1);
	__u64 flow = ++runs * stream.stride;

	if ((void *)(words + LEAST_RESTORED_WORDS) > (void *)(long)context->data_end)
		return XDP_ABORTED;

	*ethernet = stream.ethernet;
	restore(words, flow, 0, LEAST_RESTORED_WORDS);
	if ((void *)(words + RESTORED_WORDS) <= (void *)(long)context->data_end)
		restore(words, flow, LEAST_RESTORED_WORDS, RESTORED_WORDS);

	bpf_tail_call(context, &timed, 0);
	return XDP_ABORTED;
}

SEC("xdp")
int empty(struct xdp_md *context __attribute__((unused)))
{
	return XDP_PASS;
}

// It restores nothing, so it is for a program that leaves the frame as it is.
SEC("tc")
int wrapper_tc(struct __sk_buff *skb)
{
	runs++;
	bpf_tail_call(skb, &timed_tc, 0);
	return TC_ACT_SHOT;
}

SEC("tc")
int empty_tc(struct __sk_buff *skb __attribute__((unused)))
{
	return TC_ACT_UNSPEC;
}

SEC("xdp")
int transmit(struct xdp_md *context __attribute__((unused)))
{
	return XDP_TX;
}

// Ends the way of live frames, and counts those whose TTL shows that they took the intended one.
SEC("xdp")
int sink(struct xdp_md *context)
{
	const struct ethernet *ethernet = (void *)(long)context->data;
	const struct iphdr *ip = (void *)(ethernet + 1);

	if ((void *)(ip + 1) <= (void *)(long)context->data_end && ethernet->protocol == bpf_htons(ETH_P_IP) &&
	    ip->protocol == IPPROTO_TCP && ip->ttl == awaited_ttl)
		arrivals++;
	return XDP_DROP;
}
