// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What the agent tells the dataplane. These maps are pinned and outlive the agent, so the loader
// converts those of the last release. docs/development/wire.md says which changes to any map allow that.
#pragma once

#include "base.h"

enum limit {
	LAYOUT_VERSION = 2,

	MAX_LINKS = 16,
	MAX_VIPS = 16,
	MAX_SERVICES = 64,
	MAX_PEERS = 64,
	MAX_NODES = 128, // Node 0 is nobody, which makes a zeroed row an empty one.
	MAX_PROBES = 4096,
	MAX_FLOWS = 1 << 18,
	MAX_CONDEMNED = 1 << 16,
	// The live table and its successor may each give every service a row set of its own.
	MAX_ROW_SETS = 2 * MAX_SERVICES,

	SLOT_BITS = 14,
	ROW_LENGTH = 8,
	VIP_BUCKET_BITS = 6,
	SERVICE_BUCKET_BITS = 10,
};

// Which walks stop at a backend. A walk makes two passes over the row; see walk.h.
enum role {
	ROLE_READY = 1 << 0,	// SYN, first pass
	ROLE_FALLBACK = 1 << 1, // SYN, second pass
	ROLE_LIVE = 1 << 2,	// anything else, first pass
	ROLE_MAY_OWN = 1 << 3,	// anything else, second pass
	ROLE_NAT = 1 << 4,	// A SYN that stops here opens a flow, instead of being tried.
	ROLE_SOUGHT = 1 << 5,	// UDP, first pass
	ROLE_TAKER = 1 << 6,	// UDP, second pass
};

// An interface of this node that runs the dataplane.
struct link {
	struct address ipv4;
	struct address ipv6;
	__u32 ifindex;
	struct mac mac;
	__u16 reserved;
};

// A member, kept for the next agent and for people; the dataplane knows members only by index.
struct node {
	struct address id;
	__u64 instance;
};

// Where a member is, as seen from one VIP's segment. Unless its path is direct, the MAC may be a router's.
struct station {
	struct mac mac;
	__u16 tunnel_mtu; // The largest packet that the tunnel to it carries, or zero if tries go bare.
	struct address address;
};

struct vip {
	struct address address;
	__u8 link;
	bool holder;
	bool drop_other_ports; // For the agent's netfilter rules. No program reads it.
	__u8 reserved;
	__u16 least_reply_mtu;	  // Among the stations that are both_ways, or zero.
	__u16 least_tunnel_mtu;	  // Among all stations, or zero.
	struct station reply_via; // The holder, if it has a tunnel_mtu: this node's own replies would not get out.
	struct station stations[MAX_NODES];
	bool both_ways[MAX_NODES]; // That station's replies must come through the holder. For the next agent.
};

struct service {
	__u32 key; // See service_key.
	__u32 row_set;
	bool accepting;	  // This node's own backend is Ready.
	bool steered;	  // Its listener is not at the VIP and port that clients dial.
	bool patient;	  // An owner may be out of reach, so drop what nobody takes instead of resetting it.
	bool translating; // There may be NAT flows.
	bool redirected;  // The backend has no listener here: netfilter takes its connections elsewhere.
	bool local_first; // This node keeps what it can serve, wherever the row has it.
	bool overflows;	  // It has more backends than a row holds; see steps.h.
	bool passing;	  // SYNs may pass over a backend; see passes.h.
	// For UDP, a digest of the roles, which keeps a hint from outlasting them. A flow that went elsewhere while its
	// backend was out then goes back.
	__u16 hint_salt;
	__u16 reserved;
	__u8 roles[MAX_NODES];
	__u16 weights[MAX_NODES];    // What the rows were made from, or zero for the default. No program reads them.
	__be16 nat_ports[MAX_NODES]; // Where a backend under NAT listens, at its station's address.
	struct endpoint target;	     // This node's listener.
	__u32 peer_count;
	struct endpoint peers[MAX_PEERS]; // For this node's own clients, when its backend can't serve them.
	char name[64];
};

// How the first step of a walk reaches a node.
enum lane_way { LANE_CLOSED, LANE_BARE, LANE_WRAPPED };

// A node's MAC, split for two wide accesses, and its lane_way for each role that matters to a first step.
struct lane_node {
	__u32 mac_head;
	__u16 mac_tail;
	__u8 ready;
	__u8 live;
};

// A lane repeats in one place all that the shortcuts need of a service, its VIP and their link.
struct lane {
	// The VIP's address_prefix and fold_address, which together identify it.
	__u64 vip_prefix;
	__u64 vip_fold;
	__be16 port;
	__u8 link;
	__u8 vip;
	__u32 row_set;
	__u8 transport;
	__u8 service;
	bool in_place; // This node's own backend is neither steered nor redirected.
	__u8 reserved[5];
	// Only the MAC is set.
	struct lane_node self;
	// A closed entry sends the packet the long way: this node's, all of a translating or local_first service, and
	// the SYNs of a passing one. For UDP only `ready` counts, and all are closed while flows are sought or tunnels
	// are used.
	struct lane_node nodes[MAX_NODES];
};

// The source ports for NAT: count of them from first on, skipping the gap that the host's own use.
struct nat_ports {
	__u32 first;
	__u32 count;
	__u32 before_gap;
	__u32 gap;
};

// See tag.h. A key whose first word is zero is absent.
struct tunnel_key {
	__u64 mixing[2];
	__u32 pads[22];
};

struct table {
	// The agent picks seeds under which no two VIPs, no two services and no two lanes share a bucket.
	__u64 vip_seed;
	__u64 service_seed;
	__u64 lane_seed;
	__u64 netns_cookie;
	__u8 self;
	bool translating; // The flow table exists. It never goes back to false.
	bool tunnelling;  // Some station has had a tunnel. Nor does this.
	bool serves_udp;
	__u8 reserved[4];
	struct nat_ports nat_ports;
	struct tunnel_key tunnel_keys[2]; // The first is for sending, and both are accepted.
	__u8 vip_buckets[1 << VIP_BUCKET_BITS];
	__u8 service_buckets[1 << SERVICE_BUCKET_BITS];
	__u8 lane_buckets[1 << SERVICE_BUCKET_BITS];
	struct lane lanes[MAX_SERVICES];
	struct link links[MAX_LINKS];
	struct node nodes[MAX_NODES];
	struct vip vips[MAX_VIPS];
	struct service services[MAX_SERVICES];
	struct service unlisted; // All zero.
};

// A row is ROW_LENGTH node indexes of one byte each, the first choice in the lowest byte.
struct row_set {
	__u64 rows[1 << SLOT_BITS];
};

// Written once, when the maps are made. The version comes first in every layout.
struct identity {
	__u32 layout_version;
	__u32 reserved;
	__u64 instance;
};

// The agent's sign of life, renewed every probe interval.
struct lease {
	__u64 expires_at; // CLOCK_MONOTONIC
	__u64 revision;	  // of its latest report
	__u64 echo_token;
	__u32 connections; // open on this node, for others to show
	__u32 reserved;
};

// What one agent leaves for the next. No program reads it.
struct memo {
	bool drained;
	__u8 reserved[3];
	struct saved_sysctls {
		__u32 ifindex;
		__s32 arp_ignore;
		__s32 arp_announce;
	} sysctls[4 * MAX_LINKS];
};

#define MAP(kind, value_type, entries)        \
	struct {                              \
		__uint(type, kind);           \
		__type(key, __u32);           \
		__type(value, value_type);    \
		__uint(max_entries, entries); \
	}

// The agent writes the table that is not active and then flips the index, so a packet sees one
// whole table. The verifier inlines array lookups: none of this costs a helper call.
MAP(BPF_MAP_TYPE_ARRAY, struct table, 2) tables SEC(".maps");
MAP(BPF_MAP_TYPE_ARRAY, __u32, 1) active_table SEC(".maps");
MAP(BPF_MAP_TYPE_ARRAY, struct identity, 1) identity SEC(".maps");
MAP(BPF_MAP_TYPE_ARRAY, struct lease, 1) lease SEC(".maps");
MAP(BPF_MAP_TYPE_ARRAY, struct memo, 1) memo SEC(".maps");

// Services with the same backends share a row set, and sets take memory only once used.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__type(key, __u32);
	__uint(max_entries, MAX_ROW_SETS);
	__array(
		values, struct {
			__uint(type, BPF_MAP_TYPE_ARRAY);
			__uint(key_size, sizeof(__u32));
			__uint(value_size, sizeof(struct row_set));
			__uint(max_entries, 1);
		});
} row_sets SEC(".maps");

static __always_inline void *element(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

static __always_inline bool agent_present(void)
{
	const struct lease *current = element(&lease, 0);

	return current && bpf_ktime_get_ns() < current->expires_at;
}
