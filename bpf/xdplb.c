// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The dataplane's entry points. Each adapts one kernel hook to the code in the headers.

#include "connect.h"
#include "hook_tc.h"
#include "hook_xdp.h"
#include "sendmsg.h"

enum { SOCKET_CALL_PROCEED = 1 };

char dual_license[] SEC("license") = "Dual BSD/GPL";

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

// Under tc, passing a frame means TC_ACT_UNSPEC, so that other programs still see it.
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
	if (under_generic_xdp && (left_to_tc(current_table()) || wrapped_kind_of(skb)))
		return serve_skb(skb);
	return follow_xdp(skb);
}

SEC("tc")
int xdplb_egress(struct __sk_buff *skb)
{
	// A reply that has come out of the tunnel could go round for ever if it were wrapped again.
	return is_for_vlan(skb) || skb->priority == PRIORITY_FORWARDED ? TC_ACT_UNSPEC : send_reply(skb);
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

SEC("cgroup/sendmsg4")
int xdplb_send4(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint4(context);

	if (redirect_datagram(context, IPV4, &endpoint))
		store_endpoint4(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

// The kernel gives an IPv6 socket's datagrams for IPv4 to the other program.
SEC("cgroup/sendmsg6")
int xdplb_send6(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint6(context);

	if (redirect_datagram(context, IPV6, &endpoint))
		store_endpoint6(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

SEC("cgroup/recvmsg4")
int xdplb_receive4(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint4(context);

	if (restore_datagram(context, &endpoint))
		store_endpoint4(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

SEC("cgroup/recvmsg6")
int xdplb_receive6(struct bpf_sock_addr *context)
{
	struct endpoint endpoint = load_endpoint6(context);

	if (restore_datagram(context, &endpoint))
		store_endpoint6(context, &endpoint);
	return SOCKET_CALL_PROCEED;
}

// Brings these types into the object's type information, from which Go gets its own.
const struct {
	enum limit limit;
	enum bfd_limit bfd_limit;
	enum bfd_state bfd_state;
	enum udp_limit udp_limit;
	enum udp_flow_state udp_flow_state;
	enum role role;
	enum reason reason;
	enum control control;
	enum priority priority;
	enum lane_way lane_way;
	enum transport transport;
	struct flow_key flow_key;
	struct flow_entry flow_entry;
} *exported_enums SEC(".data.enums");
