// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Datagrams on CONTROL_PORT. Both ends of an echo are here, so that neither a slow agent nor a host
// firewall can make a live node look dead.
#pragma once

#include "bfd.h"
#include "heartbeat.h"
#include "parse.h"

// Every change leaves the checksum as it is, because under tc it may or may not be finished yet.
static __always_inline enum verdict answer_echo(const struct packet *packet, const struct datagram *datagram,
						struct udphdr *udp, struct echo *echo)
{
	const struct identity *self = element(&identity, 0);
	const struct lease *current = element(&lease, 0);

	if (!self || !current || mac_is_multicast(&packet->ethernet->source))
		return counted(DROP, REASON_ECHO_REJECTED);

	if (echo->instance)
		note_heartbeat(bpf_be64_to_cpu(echo->instance), echo->agent_present);

	const __u16 sum_before = checksum_fold(checksum_add(0, echo, sizeof(*echo)));
	echo->header.kind = CONTROL_ECHO_REPLY;
	echo->agent_present = agent_present();
	echo->instance = bpf_cpu_to_be64(self->instance);
	echo->revision = bpf_cpu_to_be64(current->revision);
	echo->connections = bpf_htonl(current->connections);
	echo->balance = 0;
	echo->balance = checksum_fold(sum_before + (__u16)~checksum_fold(checksum_add(0, echo, sizeof(*echo))));

	udp->dest = udp->source;
	udp->source = bpf_htons(CONTROL_PORT);
	swap_addresses(datagram);
	return counted(transmit_to(packet, packet->ethernet->source), REASON_ECHO_ANSWERED);
}

// Only a reply to this agent's latest probe is news: a replayed one changes nothing.
static __always_inline enum verdict record_echo_reply(const struct echo *echo)
{
	const struct lease *current = element(&lease, 0);
	struct echo_reply *reply = element(&echo_replies, bpf_ntohl(echo->probe));
	const __u64 sent_at = bpf_be64_to_cpu(echo->sent_at), now = bpf_ktime_get_ns();

	if (!current || !reply || bpf_be64_to_cpu(echo->token) != current->echo_token || sent_at <= reply->sent_at ||
	    sent_at > now)
		return counted(DROP, REASON_ECHO_REJECTED);

	reply->received_at = now;
	reply->instance = bpf_be64_to_cpu(echo->instance);
	reply->revision = bpf_be64_to_cpu(echo->revision);
	reply->connections = bpf_ntohl(echo->connections);
	reply->agent_present = echo->agent_present != 0;
	// Last, so that an agent that reads meanwhile does not take half a reply for a new one.
	asm volatile("" ::: "memory");
	reply->sent_at = sent_at;
	return DROP;
}

// A path probe is a try from an address that no client has, with an echo as its payload. It comes
// back as a miss only where both nodes may send frames that carry another's address.
static __always_inline bool is_returned_probe(const struct datagram *datagram)
{
	return is_marked(datagram) && datagram->ttl & MARK_MISS && is_from_prober(datagram);
}

static __always_inline enum verdict record_returned_probe(const struct packet *packet, const struct tcphdr *tcp)
{
	const struct echo *echo = (void *)(tcp + 1);

	return HOLDS(packet, echo) ? record_echo_reply(echo) : SHORT;
}

// A reply probe is a segment from a VIP, with an echo as its payload, that a member has sent out as it would a
// backend's reply. It comes to the service's port at the node that asked for it, which filters open to any source.
static __always_inline enum verdict record_reply_probe(const struct packet *packet, const struct datagram *datagram)
{
	const enum family family = datagram->family;
	const struct tcphdr *tcp = datagram->payload;

	if (datagram->protocol != IPPROTO_TCP || !addressed_here(packet) ||
	    !address_is(own_address(packet, family), datagram->destination, family) ||
	    !is_vip(packet, datagram->source, family))
		return PASS;
	if (!HOLDS(packet, tcp))
		return SHORT;
	return tcp->dest == tcp->source ? record_returned_probe(packet, tcp) : PASS;
}

// Without an agent the table ages, and may name only machines that no longer serve. Beacons then
// tell the connect hook where this node's own clients can go.
static __always_inline enum verdict note_heir(const struct packet *packet, const struct datagram *datagram,
					      const struct beacon *beacon)
{
	const enum family family = datagram->family;
	__u32 vip;

	if (!HOLDS(packet, beacon))
		return SHORT;
	// No router passes a broadcast on, so only a neighbour can name an heir.
	if (!mac_is_multicast(&packet->ethernet->destination) || !beacon->port ||
	    is_mapped_ipv4(&beacon->vip) != (family == IPV4) ||
	    !find_vip(packet, address_raw(&beacon->vip, family), family, &vip) || agent_present())
		return PASS;
	// A client could not dial it without naming the interface.
	if (family == IPV6 && is_link_local(datagram->source))
		return PASS;

	const __u32 key = service_key(vip, beacon->port, TCP), service = service_index(packet->table, key);
	struct heir *heir = element(&heirs, service);
	if (heir && packet->table->services[service].key == key)
		*heir = (struct heir){
			.heard_at = bpf_ktime_get_ns(),
			.endpoint = {.address = address_from(datagram->source, family), .port = beacon->target_port},
			.service_key = key,
		};
	return PASS;
}

// What follows a shorter datagram in its frame is padding.
static __always_inline bool carries(const struct udphdr *udp, size_t size)
{
	return bpf_ntohs(udp->len) >= sizeof(*udp) + size;
}

static __always_inline enum verdict handle_udp(const struct packet *packet, const struct datagram *datagram,
					       bool to_vip)
{
	struct udphdr *udp = datagram->payload;
	const struct control_header *header = (void *)(udp + 1);
	struct echo *echo = (void *)header;

	if (!HOLDS(packet, udp))
		return SHORT;
	if (is_bfd(udp) && !datagram->fragment)
		return answer_bfd(packet, datagram, udp);
	if (udp->dest != bpf_htons(CONTROL_PORT) || datagram->fragment)
		return PASS;
	if (!HOLDS(packet, header))
		return SHORT;
	if (header->magic != bpf_htonl(CONTROL_MAGIC))
		return PASS;
	if (header->kind == CONTROL_BEACON)
		return carries(udp, sizeof(struct beacon)) ? note_heir(packet, datagram, (void *)header) : PASS;

	const struct address *own = own_address(packet, datagram->family);
	if (!carries(udp, sizeof(*echo)) || !addressed_here(packet) ||
	    !(to_vip || address_is(own, datagram->destination, datagram->family)))
		return PASS;
	if (!HOLDS(packet, echo))
		return SHORT;
	if (header->kind == CONTROL_ECHO_REQUEST)
		return answer_echo(packet, datagram, udp, echo);
	return header->kind == CONTROL_ECHO_REPLY ? record_echo_reply(echo) : PASS;
}
