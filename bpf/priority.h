// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Socket and packet priorities that stand for something else. Only a privileged process can set one this high.
#pragma once

// The priority says nothing else about a packet that is received, while every bit of its mark has an owner.
enum priority {
	PRIORITY_STEERED = 0x74610000,	 // See steer.h.
	PRIORITY_FORWARDED = 0x74630000, // The dataplane itself sends it out.
	PRIORITY_UNSTEERED = 0x74640000, // A UDP socket of the agent's, which means the VIP itself.
};
