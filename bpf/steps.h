// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The order in which a walk tries a service's backends.
//
// It has two passes over the row, and so 16 steps. Where the backends overflow the row, its last position is the
// tail. That step is taken once for each of the rest, in the order of their indexes, so a pass reaches them all.
//
// A backend has one position, and only there does its miss count. A member that has lost its dataplane routes tries and
// misses back with lower marks, and a second position could have the walk go round.
#pragma once

#include "parse.h"

// One bit for each step of a walk, the first step lowest.
typedef __u32 steps_t;

enum { FIRST_PASS_STEPS = (1 << ROW_LENGTH) - 1, TAIL = ROW_LENGTH - 1 };

static __always_inline __u64 row_of(const struct service *service, __u64 hash)
{
	const __u32 index = service->row_set; // Older kernels take no key from a global function's argument.
	const struct row_set *set = find_row_set(&index);

	return set ? set->rows[slot_in(hash)] : 0;
}

// A kind of packet, as the bit of the role that its first pass asks for. Its second asks for the next.
enum walker {
	WALKER_SYN = __builtin_ctz(ROLE_READY),
	WALKER_SEGMENT = __builtin_ctz(ROLE_LIVE),
	WALKER_DATAGRAM = __builtin_ctz(ROLE_SOUGHT),
};

static __always_inline enum walker walker_of(const struct flow *flow)
{
	if (flow->transport == UDP)
		return WALKER_DATAGRAM;
	return flow->syn ? WALKER_SYN : WALKER_SEGMENT;
}

static __always_inline enum role first_role(enum walker walker)
{
	return 1 << walker;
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
static __always_inline steps_t eligible_steps(const struct service *service, __u64 row, enum walker walker)
{
	steps_t steps = 0;

	_Static_assert(ROLE_FALLBACK == ROLE_READY << 1 && ROLE_MAY_OWN == ROLE_LIVE << 1 &&
			       ROLE_TAKER == ROLE_SOUGHT << 1,
		       "roles come in pairs");
#pragma unroll
	for (__u32 position = 0; position < ROW_LENGTH; position++) {
		__u32 roles = service->roles[node_at(row, position)] >> walker;

		steps |= (roles & 1) << position | (roles & 2) << (position + ROW_LENGTH - 1);
	}
	return steps;
}

// Compares all positions at once: a byte that is zero borrows from the next.
static __always_inline __u64 positions_of(__u64 row, __u32 node)
{
	const __u64 lowest_bits = 0x0101010101010101, differences = row ^ node * lowest_bits;

	return (differences - lowest_bits) & ~differences & lowest_bits << 7;
}

static __always_inline bool is_tail(const struct service *service, __u32 step)
{
	return service->overflows && step % ROW_LENGTH == TAIL;
}

static __always_inline bool has_step(const struct service *service, __u64 row, __u32 node, __u32 step)
{
	return is_tail(service, step) ? !positions_of(row, node) : node_at(row, step) == node;
}

// Leaves out those of a tail.
static __always_inline steps_t row_steps(const struct service *service, steps_t steps)
{
	return service->overflows ? steps & ~(1 << TAIL | 1 << (ROW_LENGTH + TAIL)) : steps;
}

// Returns the first other node after the given one that has the role and is not in the row, or zero. It is global,
// so that the verifier checks it once.
__noinline int next_in_tail(const struct service *service, __u64 row, __u32 self, __u32 after, __u32 role)
{
	for (__u32 node = 1; service && node < MAX_NODES; node++) {
		// Few conditions, or the verifier would follow each of them through the whole loop.
		__u32 roles = service->roles[node] & role;

		roles &= (__s32)(after - node) >> 31 & (__s32) - (node ^ self) >> 31;
		if (roles && !positions_of(row, node))
			return node;
	}
	return 0;
}
