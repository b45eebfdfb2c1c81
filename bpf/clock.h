// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// CLOCK_MONOTONIC for every packet. Reading it takes a call, and the kernel's tick count does not.
#pragma once

#include "tables.h"

struct reading {
	__u64 tick;
	__u64 nanoseconds;
};

MAP(BPF_MAP_TYPE_PERCPU_ARRAY, struct reading, 1) clock_readings SEC(".maps");

// It may be a tick behind. The kernel's coarse clock would not do: after a sleep that catches up later than the count.
static __always_inline __u64 coarse_now(void)
{
	struct reading *latest = element(&clock_readings, 0);
	const __u64 tick = bpf_jiffies64();

	if (!latest)
		return 0;
	if (latest->tick != tick)
		*latest = (struct reading){tick, bpf_ktime_get_ns()};
	return latest->nanoseconds;
}
