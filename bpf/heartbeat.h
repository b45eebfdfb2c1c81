// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// A heartbeat is an echo request that names its sender's instance, as a holder's do. A calm one also says that
// every member answered the last round as before. watchdog.c follows them for a standby's agent.
#pragma once

#include "base.h"

struct heartbeat {
	__u64 instance; // The watchdog chooses whose count.
	__u64 heard_at;
	__u8 calm;
	__u8 reserved[7];
};

// The latest.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, struct heartbeat);
	__uint(max_entries, 1);
} heartbeat SEC(".maps");

static __always_inline struct heartbeat *latest_heartbeat(void)
{
	const __u32 first = 0;

	return bpf_map_lookup_elem(&heartbeat, &first);
}

static __always_inline void note_heartbeat(__u64 instance, bool calm)
{
	struct heartbeat *latest = latest_heartbeat();

	if (latest && latest->instance == instance) {
		latest->calm = calm;
		latest->heard_at = bpf_ktime_get_ns();
	}
}
