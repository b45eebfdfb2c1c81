// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Fast paths for a client's packet that goes on to another node, and for TCP that is not for a service.
// The walk would give them the same verdicts, but here no rare case takes a register.
#pragma once

#include "hints.h"
#include "lane.h"
#include "steps.h"

static __always_inline enum verdict to_first_choice_over(const struct packet *packet, enum family family)
{
	struct datagram datagram;
	struct flow flow;

	if (!parse_plain(packet, family, TCP, &datagram, &flow) || !has_clients_ttl(&datagram))
		return UNDECIDED;

	const struct lane *lane = lane_of(packet, &flow);
	if (!lane) // A reply probe has the same port at both ends.
		return packet->table->translating || flow.port == flow.client_port ? UNDECIDED : PASS;
	if (!is_in_lane(packet, lane))
		return UNDECIDED;

	__u64 hash = hash_of(&flow);
	barrier_var(hash); // Hashing now frees the registers that the lookups would spill.
	if (may_have_hint(hash))
		return UNDECIDED;

	const struct row_set *set = find_row_set(&lane->row_set);
	if (!set)
		return UNDECIDED;

	const __u32 node = node_at(set->rows[slot_in(hash)], 0);
	flow.syn = is_syn(flow.tcp); // Read again, which is cheaper than a spill.
	const enum lane_way way = flow.syn ? lane->nodes[node].ready : lane->nodes[node].live;
	return way == LANE_CLOSED ? UNDECIDED : send_by_lane(packet, &datagram, &flow, lane, node, way, 0);
}

static __always_inline enum verdict to_first_choice(const struct packet *packet)
{
	const struct tcphdr *nearest_tcp = (void *)(packet->ethernet + 1) + sizeof(struct iphdr);

	return HOLDS(packet, nearest_tcp) ? BY_FAMILY(to_first_choice_over, packet, UNDECIDED) : UNDECIDED;
}

// A hint to a tail, or one that no longer fits the row, is for the walk.
static __always_inline enum verdict by_hint(const struct packet *packet, const struct datagram *datagram,
					    const struct flow *flow, const struct lane *lane)
{
	__u64 hash = hash_of(flow);
	barrier_var(hash);

	const __u32 hint = hint_for(hash), node = hint % MAX_NODES, step = hint >> 8;

	if (!node || step >= TAIL)
		return UNDECIDED;

	const struct row_set *set = find_row_set(&lane->row_set);
	const enum lane_way way = lane->nodes[node].live;
	if (!set || way == LANE_CLOSED || node_at(set->rows[slot_in(hash)], step) != node)
		return UNDECIDED;
	return counted(send_by_lane(packet, datagram, flow, lane, node, way, step), REASON_HINTED);
}

// A UDP lane is open only while no flow is sought, and then a walk starts with its second pass.
static __always_inline enum verdict to_first_taker(const struct packet *packet, const struct datagram *datagram,
						   const struct flow *flow, const struct lane *lane)
{
	__u64 hash = hash_of(flow);
	barrier_var(hash);

	const struct row_set *set = find_row_set(&lane->row_set);

	if (!set || may_have_hint(salted(hash, service_of(packet->table, lane)->hint_salt)))
		return UNDECIDED;

	const __u32 node = node_at(set->rows[slot_in(hash)], 0);
	if (lane->nodes[node].ready != LANE_BARE)
		return UNDECIDED;
	return send_by_lane(packet, datagram, flow, lane, node, LANE_BARE, MARK_SECOND_PASS);
}
