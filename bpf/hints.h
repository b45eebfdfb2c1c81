// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Where a connection that is not on its first choice was last tried, so that its next packet can go straight there.
//
// A hint is never the truth. One that is lost, stale, half written or another flow's costs a walk and nothing else.
#pragma once

#include "wire.h"

enum { HINTS_PER_SLOT = 4 };

// That of a hint to this node itself, which knows that it has the connection.
enum { CERTAIN_DEPTH = 0xff };

struct hints {
	__u16 tags[HINTS_PER_SLOT];
	__u8 nodes[HINTS_PER_SLOT];  // Zero where there is no hint.
	__u8 depths[HINTS_PER_SLOT]; // How far into the walk that node came.
};

MAP(BPF_MAP_TYPE_ARRAY, struct hints, 1 << SLOT_BITS) hints SEC(".maps");

// The bits below those of the slot.
static __always_inline __u16 hint_tag(__u64 hash)
{
	return hash >> (64 - SLOT_BITS - 16);
}

// Changes a flow's tag, and not its slot.
static __always_inline __u64 salted(__u64 hash, __u16 salt)
{
	return hash ^ (__u64)salt << (64 - SLOT_BITS - 16);
}

// Compares all four tags at once: a lane that is zero borrows from the next.
static __always_inline bool may_have_hint(__u64 hash)
{
	const __u64 lowest_bits = 0x0001000100010001, *tags = element(&hints, slot_in(hash));

	if (!tags)
		return false;

	const __u64 differences = *tags ^ hint_tag(hash) * lowest_bits;
	return (differences - lowest_bits) & ~differences & lowest_bits << 15;
}

// Returns HINTS_PER_SLOT if no place has the tag.
static __always_inline __u32 place_with(const struct hints *slot, __u16 tag)
{
	__u32 place = 0;

	while (place < HINTS_PER_SLOT && slot->tags[place] != tag)
		place++;
	return place;
}

// Returns a flow's node with the depth in the next byte, or zero.
static __always_inline __u32 hint_for(__u64 hash)
{
	const struct hints *slot = element(&hints, slot_in(hash));
	const __u32 place = slot ? place_with(slot, hint_tag(hash)) : HINTS_PER_SLOT;

	return place < HINTS_PER_SLOT ? slot->nodes[place] | slot->depths[place] << 8 : 0;
}

// The functions below are global, so that the verifier checks each once.

__noinline int find_hint(__u64 hash)
{
	return hint_for(hash);
}

// Several packets of a flow may be on the walk at once. One that lags behind must not undo what the first has found,
// so a hint only ever moves deeper, until its node turns a packet away.
__noinline int note_hint(__u64 hash, __u32 node, __u32 depth)
{
	struct hints *slot = element(&hints, slot_in(hash));

	if (!slot)
		return 0;

	__u32 place = place_with(slot, hint_tag(hash));
	if (place < HINTS_PER_SLOT && slot->depths[place] >= depth)
		return 0;
	if (place == HINTS_PER_SLOT)
		place = place_with(slot, 0);
	// Nothing says which flows have ended. By chance, those that go on come to rest in different places.
	if (place == HINTS_PER_SLOT)
		place = bpf_get_prandom_u32();

	barrier_var(place); // Or the compiler drops the bound that the verifier needs.
	place %= HINTS_PER_SLOT;
	slot->tags[place] = hint_tag(hash);
	slot->nodes[place] = node;
	slot->depths[place] = depth;
	return 0;
}

// A hint that has since moved on to another node stays.
__noinline int drop_hint(__u64 hash, __u32 node)
{
	struct hints *slot = element(&hints, slot_in(hash));
	const __u32 place = slot ? place_with(slot, hint_tag(hash)) : HINTS_PER_SLOT;

	if (place < HINTS_PER_SLOT && slot->nodes[place] == node) {
		slot->tags[place] = 0;
		slot->nodes[place] = 0;
		slot->depths[place] = 0;
	}
	return 0;
}
