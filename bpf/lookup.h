// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// From a packet's addresses and ports to its VIP, service and row, in constant time.
#pragma once

#include "wire.h"

static __always_inline const struct table *current_table(void)
{
	const __u32 *active = element(&active_table, 0);

	return active ? bpf_map_lookup_elem(&tables, active) : NULL;
}

static __always_inline bool is_translating(const struct table *table)
{
	return table && table->translating;
}

static __always_inline bool is_tunnelling(const struct table *table)
{
	return table && table->tunnelling;
}

static __always_inline bool serves_udp(const struct table *table)
{
	return table && table->serves_udp;
}

// An index that is in range whether or not the bucket was in use; callers compare what they find.
static __always_inline __u32 vip_index(const struct table *table, const __be32 *raw, enum family family)
{
	return table->vip_buckets[fold_address(raw, family) * table->vip_seed >> (64 - VIP_BUCKET_BITS)] % MAX_VIPS;
}

static __always_inline __u32 service_key(__u32 vip, __be16 port, enum transport transport)
{
	return transport << 25 | 1 << 24 | vip << 16 | port; // Never zero, which is the key of an unused entry.
}

static __always_inline __u32 vip_of(const struct service *service)
{
	return (service->key >> 16) % MAX_VIPS;
}

static __always_inline __u32 service_index(const struct table *table, __u32 key)
{
	return table->service_buckets[key * table->service_seed >> (64 - SERVICE_BUCKET_BITS)] % MAX_SERVICES;
}

static __always_inline const struct service *find_service(const struct table *table, __u32 vip, __be16 port,
							  enum transport transport)
{
	__u32 key = service_key(vip, port, transport);
	const struct service *service = &table->services[service_index(table, key)];

	return service->key == key ? service : NULL;
}

// Finds a service by its VIP's address, where find_service needs the VIP to have been found.
static __always_inline const struct lane *find_lane(const struct table *table, const __be32 *vip, __be16 port,
						    enum family family, enum transport transport)
{
	const __u64 fold = fold_address(vip, family);
	const __u32 key = transport << 16 | port;
	const __u32 bucket = (fold * HASH_FOLD + key) * table->lane_seed >> (64 - SERVICE_BUCKET_BITS);
	const struct lane *lane = &table->lanes[table->lane_buckets[bucket] % MAX_SERVICES];

	if (lane->vip_fold != fold || lane->port != port || lane->transport != transport ||
	    lane->vip_prefix != address_prefix(vip, family))
		return NULL;
	return lane;
}

static __always_inline const struct service *service_of(const struct table *table, const struct lane *lane)
{
	return &table->services[lane->service % MAX_SERVICES];
}

static __always_inline const struct row_set *find_row_set(const __u32 *index)
{
	void *map = bpf_map_lookup_elem(&row_sets, index);

	return map ? element(map, 0) : NULL;
}
