// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The try and miss walk. The node that a client's packet reaches tries the backends of its row in
// order, by its own table alone; a backend takes the packet or sends it back as a miss.
//
// A walk has up to two passes, and so 16 steps. The first looks for a Ready listener or a live
// connection. The second settles for less: any listener, a closed connection, a Suspect node. The
// step travels in the mark and only grows, so no packet can loop.
#pragma once

#include "condemned.h"
#include "nat.h"
#include "ownership.h"
#include "sightings.h"
#include "walked.h"

// One bit for each step of a walk, the first step lowest.
typedef __u32 steps_t;

enum { FIRST_PASS_STEPS = (1 << ROW_LENGTH) - 1 };

static __always_inline __u64 row_of(const struct service *service, const struct flow *flow)
{
	const struct row_set *set = find_row_set(&service->row_set);

	return set ? set->rows[slot_of(flow)] : 0;
}

static __always_inline enum role first_role(bool syn)
{
	return syn ? ROLE_READY : ROLE_LIVE;
}

static __always_inline __u32 node_at(__u64 row, __u32 step)
{
	return (row >> step % ROW_LENGTH * 8) % MAX_NODES;
}

static __always_inline __u32 first_step(steps_t steps)
{
	return __builtin_popcount((steps & -steps) - 1);
}

static __always_inline steps_t without_first_step(steps_t steps)
{
	return steps & (steps - 1);
}

// The steps whose backends have the role that this kind of packet asks for. It has no branches,
// which would multiply the verifier's work by the length of the row.
static __always_inline steps_t eligible_steps(const struct service *service, __u64 row, bool syn)
{
	const __u32 shift = __builtin_ctz(first_role(syn));
	steps_t steps = 0;

	_Static_assert(ROLE_FALLBACK == ROLE_READY << 1 && ROLE_MAY_OWN == ROLE_LIVE << 1, "roles come in pairs");
#pragma unroll
	for (__u32 position = 0; position < ROW_LENGTH; position++) {
		__u32 roles = service->roles[node_at(row, position)] >> shift;

		steps |= (roles & 1) << position | (roles & 2) << (position + ROW_LENGTH - 1);
	}
	return steps;
}

static __always_inline bool suffices(enum stake stake, __u32 step)
{
	return stake >= (step & MARK_SECOND_PASS ? STAKE_WEAK : STAKE_STRONG);
}

// Keeps a SYN from the relay. A steered service needs that as its last resort.
static __always_inline void keep_for_backend(const struct flow *flow, const struct service *service)
{
	if (flow->syn && !service->steered)
		note_walked(syn_digest(flow->client, flow->family, flow->client_port, flow->port));
}

static __always_inline enum verdict take(const struct flow *flow, const struct service *service, enum stake stake)
{
	if (flow->syn || (stake == STAKE_HANDSHAKE && flow->tcp && !flow->tcp->rst))
		note_client(flow, service, !flow->syn);
	keep_for_backend(flow, service);
	return counted(DELIVER, flow->syn ? REASON_ACCEPTED : REASON_DELIVERED);
}

static __always_inline enum verdict send_try(const struct packet *packet, const struct datagram *datagram,
					     const struct flow *flow, const struct vip *vip,
					     const struct service *service, __u32 node, __u32 step)
{
	count_sent(packet, flow, node);
	set_ttl(datagram, MARK_BASE | step);
	if (vip->stations[node].tunnel_mtu)
		return wrap_for(vip_of(service), node);
	return transmit_to(packet, vip->stations[node].mac);
}

// Counts a frame with a mark for its TTL, unless a member sent it. It is a global function, which the
// verifier checks once instead of at each call.
__noinline int count_if_from_client(__u32 vip_index, __u32 sender_head, __u16 sender_tail)
{
	const struct table *table = current_table();
	const struct mac sender = {{sender_head, sender_head >> 16, sender_tail}};

	if (!table)
		return 0;
	// Node 0 has no MAC, nor has what came out of the tunnel.
	for (__u32 node = 0; node < MAX_NODES; node++)
		if (mac_equal(&sender, &table->vips[vip_index % MAX_VIPS].stations[node].mac))
			return 0;
	count(REASON_RESERVED_TTL);
	return 0;
}

// For a marked packet that this node turns away. A member's path probes come before it is known.
static __always_inline void note_reserved_ttl(const struct packet *packet, const struct datagram *datagram,
					      __u32 vip_index)
{
	const struct mac *sender = &packet->ethernet->source;

	if (!is_from_prober(datagram))
		count_if_from_client(vip_index, *(const __u32 *)sender, sender->word[2]);
}

static __always_inline enum verdict drop_marked(const struct packet *packet, const struct datagram *datagram,
						__u32 vip_index, enum reason reason)
{
	note_reserved_ttl(packet, datagram, vip_index);
	return counted(DROP, reason);
}

static __always_inline enum verdict send_back(const struct packet *packet, const struct datagram *datagram)
{
	set_ttl(datagram, datagram->ttl | MARK_MISS);
	transmit_to(packet, packet->ethernet->source);
	return SENT_BACK;
}

static __always_inline enum verdict answer_try(const struct packet *packet, const struct datagram *datagram,
					       const struct flow *flow, const struct service *service, __u32 vip_index)
{
	enum stake stake = stake_in(packet, datagram, flow, service);

	if (suffices(stake, datagram->ttl & MARK_STEP))
		return take(flow, service, stake);
	if (mac_is_multicast(&packet->ethernet->source))
		return counted(DROP, REASON_DROP_BAD_SENDER);

	count(miss_reason(flow, stake));
	note_reserved_ttl(packet, datagram, vip_index);
	return send_back(packet, datagram);
}

static __always_inline enum verdict leave_to_reset(const struct datagram *datagram)
{
	set_ttl(datagram, HIGHEST_MARK);
	return counted(PASS, REASON_RESET);
}

// Nobody took the packet. This node's own stack refuses or resets it, unless it is worth waiting.
// A SYN has no owner to wait for, only a Suspect backend that might have taken it.
static __always_inline enum verdict give_up(const struct datagram *datagram, const struct flow *flow,
					    const struct service *service, __u64 row)
{
	const steps_t owners = eligible_steps(service, row, false);
	const bool has_suspect = owners >> ROW_LENGTH & ~owners;

	if (service->patient && (!flow->syn || has_suspect))
		return counted(DROP, REASON_DROP_SUSPECT);
	if (!flow->tcp)
		return counted(DROP, REASON_DROP_STRAY_ICMP);
	keep_for_backend(flow, service);
	if (flow->syn)
		return counted(PASS, REASON_REFUSED);
	return leave_to_reset(datagram);
}

// Goes on with the given steps. Those at this node itself need no trip over the wire.
static __always_inline enum verdict walk(const struct packet *packet, const struct datagram *datagram,
					 const struct flow *flow, const struct vip *vip, const struct service *service,
					 __u64 row, steps_t steps)
{
	const __u32 self = packet->table->self;
	const bool own_turn = !steps || node_at(row, first_step(steps)) == self;

	if (own_turn || (service->local_first && !is_marked(datagram))) {
		enum stake stake = stake_in(packet, datagram, flow, service);
		// Past the end of the row any stake will do: this node may listen before its agent knows.
		const __u32 step = steps ? first_step(steps) : MARK_SECOND_PASS;
		bool mine = suffices(stake, own_turn ? step : 0);

		if (!mine && own_turn) {
			steps = without_first_step(steps);
			if (!steps || node_at(row, first_step(steps)) == self) {
				mine = stake != STAKE_NONE;
				steps = without_first_step(steps);
			}
		}
		if (mine) {
			count_sent(packet, flow, self);
			return take(flow, service, stake);
		}
	}
	// Every live backend has disowned it. A Suspect one would never send it back, nor would one
	// whose TIME_WAIT is a relic of the same ports.
	if (!(steps & FIRST_PASS_STEPS) && is_condemned(flow))
		return leave_to_reset(datagram);
	if (!steps)
		return give_up(datagram, flow, service, row);

	const __u32 step = first_step(steps), node = node_at(row, step);
	if (!flow->syn || !(service->roles[node] & ROLE_NAT))
		return send_try(packet, datagram, flow, vip, service, node, step);
	if (is_marked(datagram))
		return counted(DROP, REASON_DROP_NAT_AFTER_MISS);
	// NAT resets the TTL, so replies that were addressed to a VIP could circle between two nodes' flows.
	if (is_vip(packet, flow->client, flow->family))
		return counted(DROP, REASON_DROP_BAD_SENDER);
	return open_translation(packet, flow, vip, service, node);
}

// A miss counts only from the node that the row has at its step. Any other is forged, or crossed a
// change of rows, after which going on could skip the owner.
static __always_inline bool accept_miss(const struct packet *packet, const struct vip *vip, __u32 node)
{
	if (!node || !mac_equal(&packet->ethernet->source, &vip->stations[node].mac))
		return false;

	struct backend_counters *counters = element(&backends, node);
	if (counters)
		counters->misses++;
	return true;
}

static __always_inline enum verdict balance(const struct packet *packet, const struct datagram *datagram,
					    const struct flow *flow, const struct vip *vip, __u32 vip_index)
{
	const struct service *service = find_service(packet->table, vip_index, flow->port);
	const bool marked = is_marked(datagram);

	// The sender may know of a service that this node has yet to hear of, or has just dropped.
	if (marked && !(datagram->ttl & MARK_MISS) && !datagram->fragment)
		return answer_try(packet, datagram, flow, service ?: &packet->table->unlisted, vip_index);
	if (!service)
		return marked ? counted(DROP, REASON_DROP_STALE_MISS) : PASS;
	// Later fragments have no ports and stay here, where the whole segment would draw a reset.
	if (datagram->fragment)
		return is_connection(socket_state(packet, flow)) ? PASS : counted(DROP, REASON_DROP_FRAGMENT);
	if (!marked && !has_clients_ttl(datagram))
		return drop_marked(packet, datagram, vip_index, REASON_DROP_BAD_SENDER);

	__u64 row = row_of(service, flow);
	steps_t remaining = ~0u;

	if (marked) {
		__u32 step = datagram->ttl & MARK_STEP;

		if (!accept_miss(packet, vip, node_at(row, step)))
			return drop_marked(packet, datagram, vip_index, REASON_DROP_STALE_MISS);
		remaining = ~1u << step;
	}
	return walk(packet, datagram, flow, vip, service, row, eligible_steps(service, row, flow->syn) & remaining);
}
