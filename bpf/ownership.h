// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Whether a packet is this node's to take.
#pragma once

#include "conntrack.h"
#include "udp_flows.h"

enum stake {
	STAKE_NONE,
	STAKE_WEAK,	 // Enough in the second pass, when nobody had a better one.
	STAKE_STRONG,	 // Enough in the first.
	STAKE_HANDSHAKE, // The same, in a connection that awaits the last ACK of its handshake.
};

// The state of the socket that the stack would give the flow to, or BPF_TCP_CLOSE.
static __always_inline __u32 socket_state(const struct packet *packet, const struct flow *flow)
{
	struct bpf_sock *socket =
		find_socket(packet->context, flow->family, flow->client, flow->client_port, flow->vip, flow->port);

	if (!socket)
		return BPF_TCP_CLOSE;

	__u32 state = socket->state;
	bpf_sk_release(socket);
	return state;
}

static __always_inline bool is_connection(__u32 state)
{
	return state != BPF_TCP_CLOSE && state != BPF_TCP_LISTEN;
}

static __always_inline bool is_established(const struct packet *packet, const struct flow *flow)
{
	struct bpf_sock *socket =
		find_socket(packet->context, flow->family, flow->client, flow->client_port, flow->vip, flow->port);

	if (!socket)
		return false;

	const bool established = socket->state == BPF_TCP_ESTABLISHED && !ack_seems_foreign(socket, flow->tcp);
	bpf_sk_release(socket);
	return established;
}

// A handshake that was answered with a cookie has no socket until its last ACK is taken.
static __always_inline bool is_cookie_of(struct bpf_sock *listener, const struct datagram *datagram,
					 const struct flow *flow)
{
	return !bpf_tcp_check_syncookie(listener, datagram->header, ip_header_size(flow->family), flow->tcp,
					sizeof(*flow->tcp));
}

static __always_inline bool has_valid_cookie(const struct packet *packet, const struct datagram *datagram,
					     const struct flow *flow, const struct service *service)
{
	struct bpf_sock *listener = find_listener(packet->context, flow->family, service);

	if (!listener)
		return false;

	bool valid = is_cookie_of(listener, datagram, flow);
	bpf_sk_release(listener);
	return valid;
}

// Whether tc has to hand the service's connections to a listener that the stack would not find.
static __always_inline bool needs_steering(const struct service *service)
{
	return service->steered && !service->redirected;
}

// The search for a SYN's socket may end at the agent's relay, which has a port of its own. That stands in only for
// a redirected backend. The table can't say whether it is there, since the agent changes the two apart.
static __always_inline bool is_unwanted_relay(const struct bpf_sock *listener, const struct flow *flow,
					      const struct service *service)
{
	return listener->src_port != bpf_ntohs(flow->port) && !service->redirected;
}

// Like socket_state, but a valid cookie counts as a handshake, one that the segment does not answer as none, and what
// seems another connection's socket as a relic in TIME_WAIT. Unless the service needs steering, the listener that the
// lookup ends at sent the cookie, which spares a second lookup.
static __always_inline __u32 state_with_cookie(const struct packet *packet, const struct datagram *datagram,
					       const struct flow *flow, const struct service *service)
{
	struct bpf_sock *socket =
		find_socket(packet->context, flow->family, flow->client, flow->client_port, flow->vip, flow->port);

	if (!socket)
		return BPF_TCP_CLOSE;

	__u32 state = socket->state;
	if (is_connection(state) && seems_foreign_to_socket(socket, flow->tcp))
		state = BPF_TCP_TIME_WAIT;
	if (state == BPF_TCP_NEW_SYN_RECV && is_foreign_to_request(socket, flow->tcp))
		state = BPF_TCP_CLOSE;
	if (state == BPF_TCP_LISTEN && !needs_steering(service) && !flow->syn && flow->tcp &&
	    is_cookie_of(socket, datagram, flow))
		state = BPF_TCP_NEW_SYN_RECV;
	if (state == BPF_TCP_LISTEN && is_unwanted_relay(socket, flow, service))
		state = BPF_TCP_CLOSE;
	bpf_sk_release(socket);
	return state;
}

static __always_inline bool listens(const struct packet *packet, const struct flow *flow, const struct service *service,
				    __u32 state)
{
	if (service->redirected)
		return state != BPF_TCP_CLOSE;
	if (state == BPF_TCP_LISTEN && !service->steered)
		return true;
	return has_listener(packet->context, flow->family, TCP, service);
}

static __always_inline enum stake stake_in_syn(const struct packet *packet, const struct flow *flow,
					       const struct service *service, __u32 state)
{
	if (!listens(packet, flow, service, state))
		return STAKE_NONE;
	// The stack reopens a closed connection only if it can find the listener unaided. Otherwise
	// the client has to clear it with a reset first, and another backend is quicker.
	if (state == BPF_TCP_TIME_WAIT && needs_steering(service))
		return STAKE_WEAK;
	return service->accepting ? STAKE_STRONG : STAKE_WEAK;
}

// No listener is in sight for a redirected backend, so its check has to do.
static __always_inline enum stake stake_in_udp(const struct packet *packet, const struct flow *flow,
					       const struct service *service)
{
	if (!service->redirected && !has_listener(packet->context, flow->family, UDP, service))
		return STAKE_NONE;
	return has_udp_flow(hash_of(flow)) ? STAKE_STRONG : STAKE_WEAK;
}

static __always_inline enum stake stake_in(const struct packet *packet, const struct datagram *datagram,
					   const struct flow *flow, const struct service *service)
{
	if (flow->transport == UDP)
		return stake_in_udp(packet, flow, service);

	__u32 state = state_with_cookie(packet, datagram, flow, service);

	if (is_connection(state) && state != BPF_TCP_TIME_WAIT)
		return state == BPF_TCP_NEW_SYN_RECV ? STAKE_HANDSHAKE : STAKE_STRONG;
	if (flow->syn)
		return stake_in_syn(packet, flow, service, state);

	const enum translation translation = translation_of(packet, flow);
	if (translation >= TRANSLATED_OPEN) {
		count(REASON_FOUND_IN_CONNTRACK);
		return translation == TRANSLATED_HANDSHAKE ? STAKE_HANDSHAKE : STAKE_STRONG;
	}
	// This may be an orphaned FIN_WAIT2, which needs the client's FIN, or a relic whose port the
	// client has since reused with another backend.
	if (state == BPF_TCP_TIME_WAIT || translation == TRANSLATED_CLOSED)
		return STAKE_WEAK;
	if (flow->tcp && needs_steering(service) && has_valid_cookie(packet, datagram, flow, service))
		return STAKE_HANDSHAKE;
	return STAKE_NONE;
}

static __always_inline enum reason miss_reason(const struct flow *flow, enum stake stake)
{
	if (flow->transport == UDP)
		return stake == STAKE_NONE ? REASON_MISS_NO_LISTENER : REASON_MISS_NO_SOCKET;
	if (flow->syn)
		return stake == STAKE_NONE ? REASON_MISS_NO_LISTENER : REASON_MISS_NOT_READY;
	return stake == STAKE_NONE ? REASON_MISS_NO_SOCKET : REASON_MISS_TIME_WAIT;
}
