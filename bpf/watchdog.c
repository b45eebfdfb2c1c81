// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Wakes a standby's agent when the holder's heartbeats stop. It is attached nowhere: the agent runs it to start
// a timer, which ends with the process. It is apart from the dataplane because some kernels refuse timers.

#include <linux/time.h>

#include "heartbeat.h"

char dual_license[] SEC("license") = "Dual BSD/GPL";

enum heard { HEARD_NOTHING, HEARD_STIRRED, HEARD_CALM };

// The agent puts one in place of a frame.
struct order {
	__u8 ethernet[16];
	__u64 instance;
	__u64 patience;	    // Nanoseconds.
	bool until_stirred; // The alarm is also for a heartbeat that is not calm.
	__u8 reserved[7];
};

struct watch {
	struct bpf_timer timer;
	__u64 patience;
	bool until_stirred;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, struct watch);
	__uint(max_entries, 1);
} watches SEC(".maps");

// The loader gives it a page.
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
} alarms SEC(".maps");

// Sets the timer for when the next heartbeat will be overdue, unless it is already.
static __always_inline enum heard await_heartbeat(struct watch *watch)
{
	const struct heartbeat *latest = latest_heartbeat();

	if (!latest)
		return HEARD_NOTHING;

	const __s64 left = latest->heard_at + watch->patience - bpf_ktime_get_ns();
	if (left <= 0 || bpf_timer_start(&watch->timer, left, 0))
		return HEARD_NOTHING;
	return latest->calm ? HEARD_CALM : HEARD_STIRRED;
}

static int expire(void *map __attribute__((unused)), __u32 *key __attribute__((unused)), struct watch *watch)
{
	enum heard heard = await_heartbeat(watch);

	if (heard == HEARD_NOTHING || (heard == HEARD_STIRRED && watch->until_stirred)) {
		watch->until_stirred = false;
		bpf_ringbuf_output(&alarms, &heard, sizeof(heard), BPF_RB_FORCE_WAKEUP);
	}
	return 0;
}

// Returns an enum heard.
SEC("tc")
int xdplb_watchdog(struct __sk_buff *skb)
{
	const struct order *order = (void *)(long)skb->data;
	const __u32 first = 0;
	struct watch *watch = bpf_map_lookup_elem(&watches, &first);
	struct heartbeat *latest = latest_heartbeat();

	if (!watch || !latest || (void *)(order + 1) > (void *)(long)skb->data_end)
		return HEARD_NOTHING;
	if (latest->instance != order->instance)
		*latest = (struct heartbeat){.instance = order->instance};

	watch->patience = order->patience;
	watch->until_stirred = order->until_stirred;
	bpf_timer_init(&watch->timer, &watches, CLOCK_MONOTONIC); // Only the first call has any effect.
	return bpf_timer_set_callback(&watch->timer, expire) ? HEARD_NOTHING : await_heartbeat(watch);
}

// Brings these types into the object's type information, from which Go gets its own.
const struct {
	enum heard heard;
	struct order order;
} *exported_types SEC(".data.types");
