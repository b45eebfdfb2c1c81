// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The dataplane's entry points. Each adapts one kernel hook to the code in the headers.

#include "connect.h"
#include "ingress.h"
#include "shortcut.h"
#include "steer.h"

#include <linux/pkt_cls.h>

enum {
	SOCKET_CALL_PROCEED = 1,
	MAX_HEADERS_SIZE = 512,
	VLAN_ID = 0x0fff,
};

char dual_license[] SEC("license") = "Dual BSD/GPL";

// Set for the pair of programs that serve generic XDP.
const volatile bool under_generic_xdp;
// Set for an XDP program that takes frames of several buffers.
const volatile bool with_frags;

// Generic XDP may be given an unfinished checksum and can't tell, so with NAT it leaves all to tc.
static __always_inline bool left_to_tc(const struct table *table)
{
	return is_translating(table) && under_generic_xdp;
}

static __always_inline struct packet packet_from_xdp(struct xdp_md *context)
{
	// First, while a call has no registers to spill.
	const __u32 length = with_frags ? bpf_xdp_get_buff_len(context) : context->data_end - context->data;

	return (struct packet){
		.context = context,
		.ethernet = (void *)(long)context->data,
		.end = (void *)(long)context->data_end,
		.length = length,
		.table = current_table(),
	};
}

static __noinline enum verdict handle_xdp(struct xdp_md *context)
{
	const struct packet packet = packet_from_xdp(context);

	return handle_frame(&packet);
}

static __noinline enum verdict translate_xdp(struct xdp_md *context, bool just_opened)
{
	const struct packet packet = packet_from_xdp(context);

	return translate_frame(&packet, just_opened);
}

static __always_inline enum verdict decide_xdp(struct xdp_md *context)
{
	const struct packet packet = packet_from_xdp(context);

	if (!packet.table || left_to_tc(packet.table))
		return PASS;

	enum verdict verdict = shortcut(&packet);
	// Finding the table again costs the other packets less than keeping it would cost the shortcut.
	if (verdict == UNDECIDED && is_translating(current_table()))
		verdict = translate_xdp(context, false);
	if (verdict == UNDECIDED)
		verdict = handle_xdp(context);
	return verdict == OPENED ? translate_xdp(context, true) : verdict;
}

SEC("xdp")
int xdplb_xdp(struct xdp_md *context)
{
	switch (decide_xdp(context)) {
	case TRANSMIT:
		return XDP_TX;
	case DROP:
		return XDP_DROP;
	default:
		return XDP_PASS;
	}
}

static __always_inline struct packet packet_from_skb(struct __sk_buff *skb)
{
	return (struct packet){
		.context = skb,
		.ethernet = (void *)(long)skb->data,
		.end = (void *)(long)skb->data_end,
		.length = skb->len,
		.is_skb = true,
		.table = current_table(),
	};
}

static __noinline enum verdict handle_skb(struct __sk_buff *skb)
{
	const struct packet packet = packet_from_skb(skb);

	return handle_frame(&packet);
}

static __noinline enum verdict translate_skb(struct __sk_buff *skb, bool just_opened)
{
	const struct packet packet = packet_from_skb(skb);

	return translate_frame(&packet, just_opened);
}

static __noinline enum verdict steer_skb(struct __sk_buff *skb)
{
	const struct packet packet = packet_from_skb(skb);

	return steer_frame(&packet);
}

// Some drivers leave headers outside the linear part. Pulling copies, so it waits for a SHORT.
static __always_inline bool pull_headers(struct __sk_buff *skb)
{
	return !bpf_skb_pull_data(skb, skb->len < MAX_HEADERS_SIZE ? skb->len : MAX_HEADERS_SIZE);
}

static __always_inline enum verdict decide_skb(struct __sk_buff *skb)
{
	const struct packet packet = packet_from_skb(skb);

	if (!packet.table)
		return PASS;

	enum verdict verdict = shortcut(&packet);
	if (verdict == UNDECIDED && is_translating(current_table()))
		verdict = translate_skb(skb, false);
	return verdict == UNDECIDED ? handle_skb(skb) : verdict;
}

// A tagged frame belongs to the VLAN's own interface. One for VLAN 0 has only a priority, and the
// stack takes it as untagged.
static __always_inline bool is_for_vlan(const struct __sk_buff *skb)
{
	return skb->vlan_present && skb->vlan_tci & VLAN_ID;
}

// Without its priority tag, behind which the receiver's XDP would not look.
static __always_inline int transmit_skb(struct __sk_buff *skb)
{
	if (skb->vlan_present)
		bpf_skb_vlan_pop(skb);
	return bpf_redirect(skb->ifindex, 0);
}

// Under tc, passing a frame means TC_ACT_UNSPEC, so that other programs still see it.
static __always_inline int serve_skb(struct __sk_buff *skb)
{
	enum verdict verdict = decide_skb(skb);

	if (verdict == SHORT && pull_headers(skb))
		verdict = decide_skb(skb);
	if (verdict == OPENED)
		verdict = translate_skb(skb, true);

	if (verdict == TRANSMIT)
		return transmit_skb(skb);
	if (verdict == DROP)
		return TC_ACT_SHOT;
	if (verdict == DELIVER)
		steer_skb(skb);
	return TC_ACT_UNSPEC;
}

SEC("tc")
int xdplb_tc(struct __sk_buff *skb)
{
	return is_for_vlan(skb) ? TC_ACT_UNSPEC : serve_skb(skb);
}

// Runs in place of xdplb_tc while xdplb_xdp is attached.
SEC("tc")
int xdplb_steer(struct __sk_buff *skb)
{
	if (is_for_vlan(skb))
		return TC_ACT_UNSPEC;
	if (under_generic_xdp && left_to_tc(current_table()))
		return serve_skb(skb);
	if (steer_skb(skb) == SHORT && pull_headers(skb))
		steer_skb(skb);
	return TC_ACT_UNSPEC;
}

SEC("cgroup/connect4")
int xdplb_connect4(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint4(context);

	if (redirect(context, IPV4, &endpoint))
		store_endpoint4(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

SEC("cgroup/connect6")
int xdplb_connect6(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint6(context);

	if (is_mapped_ipv4(&endpoint.address) ? redirect(context, IPV4, &endpoint) : redirect(context, IPV6, &endpoint))
		store_endpoint6(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

SEC("cgroup/getpeername4")
int xdplb_peer4(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint4(context);

	if (restore(context, &endpoint))
		store_endpoint4(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

SEC("cgroup/getpeername6")
int xdplb_peer6(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint6(context);

	if (restore(context, &endpoint))
		store_endpoint6(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

// Brings these types into the object's type information, from which Go gets its own.
const struct {
	enum limit limit;
	enum role role;
	enum reason reason;
	enum control control;
	enum priority priority;
	struct flow_key flow_key;
	struct flow_entry flow_entry;
} *exported_enums SEC(".data.enums");
