// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// A node's own clients never cross its ingress, so they are balanced when they call connect.
#pragma once

#include "feedback.h"
#include "lookup.h"
#include "priority.h"
#include "sockets.h"

static __always_inline bool serves_locally(struct bpf_sock_addr *context, enum family family, const struct table *table,
					   const struct service *service)
{
	if (!service->accepting)
		return false;
	// Where no listener is in sight, as from a pod, the health check has to do.
	if (service->redirected || bpf_get_netns_cookie(context) != table->netns_cookie)
		return true;
	return context->protocol == IPPROTO_UDP ? has_listener(context, family, UDP, service)
						: has_listener(context, family, TCP, service);
}

static __always_inline const struct endpoint *choose_peer(const struct table *table, const struct service *service)
{
	const struct heir *heir = element(&heirs, service_index(table, service->key));
	const struct lease *current = element(&lease, 0);

	if (heir && current && heir->service_key == service->key && heir->heard_at > current->expires_at)
		return &heir->endpoint;
	if (!service->peer_count)
		return NULL;

	__u32 index = bpf_get_prandom_u32() % service->peer_count;
	barrier_var(index); // Or the compiler drops the bound that the verifier needs.
	return &service->peers[index % MAX_PEERS];
}

static __always_inline const struct service *dialled_service(const struct bpf_sock_addr *context,
							     const struct table *table, enum family family,
							     const struct endpoint *endpoint)
{
	const __be32 *raw = address_raw(&endpoint->address, family);
	const __u32 vip = vip_index(table, raw, family);

	if (!address_is(&table->vips[vip].address, raw, family))
		return NULL;
	if (context->protocol == IPPROTO_TCP)
		return find_service(table, vip, endpoint->port, TCP);
	if (context->protocol == IPPROTO_UDP && context->sk->priority != PRIORITY_UNSTEERED)
		return find_service(table, vip, endpoint->port, UDP);
	return NULL;
}

// Returns NULL if a new client is to stay with this node's own backend.
static __always_inline const struct endpoint *choose_elsewhere(struct bpf_sock_addr *context, enum family family,
							       const struct table *table, const struct service *service)
{
	const struct endpoint *peer =
		serves_locally(context, family, table, service) ? NULL : choose_peer(table, service);

	if (peer)
		count(REASON_STEERED_TO_PEER);
	return peer;
}

// Changes the endpoint that a client dials to the one it should reach, and says whether it did.
static __always_inline bool redirect(struct bpf_sock_addr *context, enum family family, struct endpoint *endpoint)
{
	const struct table *table = current_table();
	const struct service *service = table ? dialled_service(context, table, family, endpoint) : NULL;

	if (!service)
		return false;

	const struct endpoint *actual = choose_elsewhere(context, family, table, service);
	if (!actual && !service->steered)
		return false;
	if (!actual)
		actual = &service->target;

	struct steering *steering = bpf_sk_storage_get(&steerings, context->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	if (steering)
		*steering = (struct steering){.dialled = *endpoint, .actual = *actual};
	*endpoint = *actual;
	return true;
}

// The reverse of redirect, for clients that check whom they are connected to.
static __always_inline bool restore(struct bpf_sock_addr *context, struct endpoint *endpoint)
{
	const struct steering *steering = bpf_sk_storage_get(&steerings, context->sk, NULL, 0);

	// A socket can be disconnected and dial somewhere else.
	if (!steering || !endpoint_equal(&steering->actual, endpoint))
		return false;
	*endpoint = steering->dialled;
	return true;
}

static __always_inline struct endpoint load_endpoint4(const struct bpf_sock_addr *context)
{
	const __be32 raw = context->user_ip4;

	return (struct endpoint){.address = address_from(&raw, IPV4), .port = READ_ONCE(context->user_port)};
}

static __always_inline struct endpoint load_endpoint6(const struct bpf_sock_addr *context)
{
	return (struct endpoint){
		.address = {{context->user_ip6[0], context->user_ip6[1], context->user_ip6[2], context->user_ip6[3]}},
		.port = READ_ONCE(context->user_port),
	};
}

static __always_inline void store_endpoint4(struct bpf_sock_addr *context, const struct endpoint *endpoint)
{
	context->user_ip4 = endpoint->address.word[3];
	context->user_port = endpoint->port;
}

static __always_inline void store_endpoint6(volatile struct bpf_sock_addr *context, const struct endpoint *endpoint)
{
	context->user_ip6[0] = endpoint->address.word[0];
	context->user_ip6[1] = endpoint->address.word[1];
	context->user_ip6[2] = endpoint->address.word[2];
	context->user_ip6[3] = endpoint->address.word[3];
	context->user_port = endpoint->port;
}
