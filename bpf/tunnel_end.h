// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Where the latest wrapped packet on this CPU came from, and so where its miss goes. On the stack, the verifier
// would check the whole walk once for a packet that was wrapped and once for one that was not.
#pragma once

#include "tables.h"

struct tunnel_end {
	struct address address;
	struct mac mac; // A router's, which need not be the one that this node sends to.
	__u16 reserved;
};

MAP(BPF_MAP_TYPE_PERCPU_ARRAY, struct tunnel_end, 1) tunnel_ends SEC(".maps");
