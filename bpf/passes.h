// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// New connections that pass over a backend, because it has more than its share of open ones.
#pragma once

#include "steps.h"

// How many more SYNs are to pass over each backend of a service. The agent sets them and the programs count them
// down, so old news can't send a whole burst one way.
struct passes {
	__u16 left[MAX_NODES];
};

MAP(BPF_MAP_TYPE_ARRAY, struct passes, MAX_SERVICES) passes SEC(".maps");

// Each slot's latest SYN: its digest, and in the lowest byte the steps that it passed over. If the same SYN went
// elsewhere the second time, two backends would answer it, and the wrong one might get the client's ACK.
MAP(BPF_MAP_TYPE_ARRAY, __u64, 1 << SLOT_BITS) passed_syns SEC(".maps");

static __always_inline steps_t use_passes(struct passes *granted, __u64 row, steps_t ready)
{
	steps_t passed = 0;

	for (int i = 0; i < ROW_LENGTH && without_first_step(ready); i++) {
		__u16 *left = &granted->left[node_at(row, first_step(ready))];
		const __u16 before = READ_ONCE(*left);

		if (!before)
			break;
		*left = before - 1;
		count(REASON_PASSED_OVER);
		passed |= ready & -ready;
		ready = without_first_step(ready);
	}
	return passed;
}

// Returns which of its steps a SYN leaves out. The row's last Ready backend never is passed over.
static __always_inline steps_t steps_passed_over(__u32 service_index, __u64 hash, __u32 sequence, __u64 row,
						 steps_t steps)
{
	struct passes *granted = element(&passes, service_index);
	__u64 *latest = element(&passed_syns, slot_in(hash));

	if (!granted || !latest)
		return 0;

	const __u64 digest = (hash ^ sequence) << ROW_LENGTH, remembered = READ_ONCE(*latest) ^ digest;
	const steps_t ready = steps & FIRST_PASS_STEPS;
	if (remembered <= FIRST_PASS_STEPS && ready & ~remembered)
		return remembered;

	// Without an agent nobody would take back those of a rebalancing.
	const steps_t passed = agent_present() ? use_passes(granted, row, ready) & FIRST_PASS_STEPS : 0;
	*latest = digest | passed;
	return passed;
}
