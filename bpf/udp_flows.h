// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The UDP flows that this node has taken. A UDP server has one socket for them all, so the kernel can't say.
//
// An entry matters only once the flow's row has changed. Until then the hash alone brings a flow here, so a flood
// that crowds it out costs nothing.
#pragma once

#include "clock.h"
#include "wire.h"

enum udp_limit {
	UDP_FLOWS_PER_SLOT = 6,
	UDP_TICK_BITS = 24, // A tick is so many nanoseconds: 17 ms.
	// A flow ends after this many seconds without a datagram. RFC 4787 asks as much of a NAT.
	UDP_FLOW_LIFETIME = 120,
};

// Another CPU may have read the clock later than this one, by as long as a hypervisor holds a CPU up.
#define UDP_TICKS_AHEAD 64
#define UDP_FLOW_TICKS ((__u32)(UDP_FLOW_LIFETIME * 1000000000ull >> UDP_TICK_BITS) + UDP_TICKS_AHEAD)

enum udp_flow_state {
	UDP_FLOW_NONE,
	UDP_FLOW_NEW,	    // It has had one datagram, as a DNS query or a flood's.
	UDP_FLOW_LASTING,   // It has had more.
	UDP_FLOW_DISPLACED, // The same, and a new flow with its ports would go elsewhere.
};

// One cache line. CPUs race for it, and what is lost or torn is put right by the flow's next datagram.
struct udp_flows {
	__u32 tags[UDP_FLOWS_PER_SLOT];	   // The low half of the hash.
	__u32 seen_at[UDP_FLOWS_PER_SLOT]; // in ticks of CLOCK_MONOTONIC
	__u8 services[UDP_FLOWS_PER_SLOT];
	__u8 states[UDP_FLOWS_PER_SLOT];
	__u8 reserved[4];
};

MAP(BPF_MAP_TYPE_ARRAY, struct udp_flows, 1 << SLOT_BITS) udp_flows SEC(".maps");

static __always_inline __u32 udp_ticks(void)
{
	return coarse_now() >> UDP_TICK_BITS;
}

static __always_inline __u32 age_in(const struct udp_flows *slot, __u32 place, __u32 now)
{
	return now + UDP_TICKS_AHEAD - slot->seen_at[place];
}

// Returns UDP_FLOWS_PER_SLOT if the flow has no place, or has ended.
static __always_inline __u32 place_of_flow(const struct udp_flows *slot, __u32 tag, __u32 now)
{
	for (__u32 place = 0; place < UDP_FLOWS_PER_SLOT; place++)
		if (slot->tags[place] == tag && slot->states[place] && age_in(slot, place, now) <= UDP_FLOW_TICKS)
			return place;
	return UDP_FLOWS_PER_SLOT;
}

// Returns where to note a later datagram of a flow that is UDP_FLOW_LASTING, or NULL for any other.
static __always_inline __u32 *lasting_udp_flow(__u64 hash, __u32 service_index, __u32 now)
{
	struct udp_flows *slot = element(&udp_flows, slot_in(hash));
	__u32 place = slot ? place_of_flow(slot, hash, now) : UDP_FLOWS_PER_SLOT;

	barrier_var(place); // Or the compiler drops the bound that the verifier needs.
	if (!slot || place >= UDP_FLOWS_PER_SLOT)
		return NULL;
	return slot->states[place] == UDP_FLOW_LASTING && slot->services[place] == service_index ? &slot->seen_at[place]
												 : NULL;
}

// The functions below are global, so that the verifier checks each once.

// Any flow that has ended, or has had one datagram, makes way before a lasting one does.
__noinline int place_to_reuse(const struct udp_flows *slot, __u32 now)
{
	__u32 best = 0;
	__u64 best_age = 0;

	for (__u32 place = 0; slot && place < UDP_FLOWS_PER_SLOT; place++) {
		__u64 age = age_in(slot, place, now);

		if (slot->states[place] == UDP_FLOW_NONE)
			return place;
		if (slot->states[place] == UDP_FLOW_NEW)
			age += UDP_FLOW_TICKS;
		else if (age > UDP_FLOW_TICKS)
			return place;
		if (age > best_age) {
			best = place;
			best_age = age;
		}
	}
	return best;
}

__noinline int has_udp_flow(__u64 hash)
{
	const struct udp_flows *slot = element(&udp_flows, slot_in(hash));

	return slot && place_of_flow(slot, hash, udp_ticks()) < UDP_FLOWS_PER_SLOT;
}

__noinline int note_udp_flow(__u64 hash, __u32 service_index, enum udp_flow_state state)
{
	struct udp_flows *slot = element(&udp_flows, slot_in(hash));
	const __u32 now = udp_ticks();

	if (!slot)
		return 0;

	__u32 place = place_of_flow(slot, hash, now);
	if (place == UDP_FLOWS_PER_SLOT)
		place = place_to_reuse(slot, now);
	barrier_var(place); // Or the compiler drops the bound that the verifier needs.
	if (place >= UDP_FLOWS_PER_SLOT)
		return 0;
	slot->tags[place] = hash;
	slot->seen_at[place] = now;
	slot->services[place] = service_index;
	slot->states[place] = state;
	return 0;
}
