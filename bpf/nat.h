// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Full NAT, for backends that direct return can't reach. The walk opens a flow when a SYN's row
// leads to such a backend; from then on the flow alone decides where its packets go.
#pragma once

#include "rewrite.h"

// A SYN may carry data, which its answer then acknowledges.
enum { MAX_SYN_SIZE = 1 << 16 };

static __always_inline struct flow_key key_of(const struct flow *flow)
{
	return (struct flow_key){
		.remote = address_from(flow->client, flow->family),
		.local = address_from(flow->vip, flow->family),
		.remote_port = flow->client_port,
		.local_port = flow->port,
	};
}

static __always_inline enum verdict open_translation(const struct packet *packet, const struct flow *flow,
						     const struct vip *vip, const struct service *service, __u32 node)
{
	if (!flow->tcp || mac_is_multicast(&packet->ethernet->source))
		return counted(DROP, REASON_DROP_BAD_SENDER);

	struct opening *opening = element(&openings, 0);
	if (!opening)
		return DROP;

	struct flow_entry *entry = &opening->entry;
	__builtin_memset(entry, 0, sizeof(*entry));
	entry->twin.remote = vip->stations[node].address;
	entry->twin.remote_port = service->nat_ports[node];
	entry->twin.local = *own_address(packet, flow->family);
	entry->first_sequence = flow->tcp->seq;
	entry->next_hop = vip->stations[node].mac;
	entry->previous_hop = packet->ethernet->source;
	entry->from_client = true;
	entry->node = node;
	opening->key = key_of(flow);
	opening->ports = packet->table->nat_ports;
	return choose_port() && open_flow() ? counted(OPENED, REASON_NAT_OPENED) : counted(DROP, REASON_DROP_NAT_FULL);
}

// Any other segment clears a reset, so that a forged one, which the ends ignore, closes nothing.
static __always_inline void track_client(struct flow_entry *client, const struct tcphdr *tcp)
{
	client->reset = tcp->rst;
	if (tcp->fin)
		client->client_closed = true;
	if (tcp->ack && client->answered && !client->established)
		client->established = ESTABLISHED;
	prolong(client);
}

// Replies go back to where the client's packets come from, which changes when a router fails over.
static __always_inline void follow_client(const struct packet *packet, void *table, struct flow_entry *client)
{
	const struct mac *sender = &packet->ethernet->source;

	if (mac_equal(sender, &client->previous_hop) || mac_is_multicast(sender))
		return;

	struct flow_entry *backend = bpf_map_lookup_elem(table, &client->twin);
	client->previous_hop = *sender;
	if (backend)
		backend->next_hop = *sender;
}

static __always_inline bool in_table(const struct vip *vip, const struct flow_entry *client)
{
	return vip && address_is(&vip->stations[client->node % MAX_NODES].address, client->twin.remote.word, IPV6);
}

static __always_inline enum verdict from_client(const struct packet *packet, const struct datagram *datagram,
						const struct flow *flow, const struct vip *vip, void *table,
						struct flow_entry *client)
{
	const __u32 node = client->node % MAX_NODES;

	// The agent keeps the way to a backend current for as long as the backend is in the table.
	if (vip && in_table(vip, client))
		client->next_hop = vip->stations[node].mac;
	if (flow->tcp) {
		track_client(client, flow->tcp);
		// A try comes from a holder that has taken over the VIP, not from the client's side.
		if (!is_marked(datagram))
			follow_client(packet, table, client);
	}
	count_sent(packet, flow, node);
	return TRANSMIT;
}

static __always_inline bool answers_syn(const struct tcphdr *tcp, const struct flow_entry *backend)
{
	return tcp->ack && bpf_ntohl(tcp->ack_seq) - bpf_ntohl(backend->first_sequence) - 1 < MAX_SYN_SIZE;
}

// It is never zero.
static __always_inline __u16 answer_tag(__be32 sequence)
{
	return bpf_ntohl(sequence) >> 16 | 1;
}

// How far a flow's numbers may lie from its answer before any doubling, in bits beyond a tag's 64 KiB.
enum range {
	HANDSHAKE_RANGE = 2,
	SENT_RANGE = 4, // No one segment can cross it.
	ACKNOWLEDGED_RANGE = SENT_RANGE + 2,
};

static __always_inline bool is_beyond(const struct flow_entry *entry, __be32 sequence, enum range range)
{
	return (__u16)(answer_tag(sequence) - entry->answer) >> (entry->doublings + range);
}

// Another holder may have a connection with the same ports. It took a repeated SYN, or one after this flow had ended.
static __always_inline bool is_foreign_to_flow(const struct tcphdr *tcp, const struct flow_entry *client)
{
	if (!tcp || !tcp->ack || tcp->rst)
		return false;
	if (!client->answered)
		return true;
	return client->answer && client->established != ESTABLISHED_UNCOUNTED &&
	       is_beyond(client, tcp->ack_seq, client->established ? ACKNOWLEDGED_RANGE : HANDSHAKE_RANGE);
}

// A different answer on an established flow is a forgery, or begins a connection that has reused it. Nothing says
// which.
static __always_inline void note_answer(const struct tcphdr *tcp, struct flow_entry *client, struct flow_entry *backend)
{
	const __u16 tag = answer_tag(tcp->seq);

	backend->answer = client->answer = client->established && client->answer != tag ? 0 : tag;
	backend->answered = client->answered = true;
}

static __always_inline bool is_bare_ack(const struct datagram *datagram, const struct tcphdr *tcp)
{
	const struct iphdr *ipv4 = datagram->header;
	const struct ipv6hdr *ipv6 = datagram->header;
	const __u32 size =
		datagram->family == IPV4 ? bpf_ntohs(ipv4->tot_len) : sizeof(*ipv6) + bpf_ntohs(ipv6->payload_len);

	return tcp->ack && !tcp->syn && !tcp->fin && !tcp->rst &&
	       size == (void *)tcp - datagram->header + tcp->doff * 4;
}

static __always_inline enum verdict from_backend(const struct datagram *datagram, const struct flow *flow, void *table,
						 struct flow_entry *backend)
{
	const struct tcphdr *tcp = flow->tcp;

	if (tcp &&
	    (!backend->answered || tcp->syn || tcp->fin || tcp->rst || is_beyond(backend, tcp->seq, SENT_RANGE))) {
		struct flow_entry *client = bpf_map_lookup_elem(table, &backend->twin);
		if (!client)
			return PASS;

		// Netfilter masquerades pods to any port, so the host may have a connection with these ports
		// after all, or open one once this flow has closed. Its packets answer no SYN of this flow,
		// and stay its own.
		if (tcp->syn && is_closed(client))
			backend->answered = false;
		if (tcp->syn)
			backend->inherited = false;
		// A TIME_WAIT refuses a SYN with a bare ACK. The client resets that, and Linux then repeats its
		// SYN at once instead of a second later. An earlier client's data must not reach it.
		if (!backend->answered && !answers_syn(tcp, backend) &&
		    !(backend->inherited && is_bare_ack(datagram, tcp)))
			return PASS;

		if (tcp->syn)
			note_answer(tcp, client, backend);
		else if (backend->answered && is_beyond(backend, tcp->seq, SENT_RANGE))
			client->doublings = ++backend->doublings;
		if (tcp->fin)
			client->backend_closed = true;
		if (tcp->rst)
			client->reset = true;
		// Repeated answers to a flood's SYNs must not keep its ports taken.
		if (!tcp->syn)
			prolong(client);
	}
	return counted(TRANSMIT, REASON_NAT_RETURNED);
}

static __always_inline enum verdict translate_ip(const struct packet *packet, enum family family, bool just_opened)
{
	void *table = element(&flows, 0);
	struct datagram datagram;
	struct flow flow;
	__u32 index;

	enum parsed parsed = parse_ip(packet, packet->ethernet + 1, family, &datagram);
	if (parsed != PARSED || !table || !addressed_here(packet))
		return parsed == PARSED_SHORT ? SHORT : UNDECIDED;

	const struct vip *vip = find_vip(packet, datagram.destination, family, &index);
	const struct address *local = vip ? &vip->address : own_address(packet, family);
	if (!address_is(local, datagram.destination, family))
		return UNDECIDED;

	parsed = parse_flow(packet, &datagram, local, &flow);
	if (parsed != PARSED || datagram.fragment)
		return parsed == PARSED_SHORT ? SHORT : UNDECIDED;

	const struct flow_key key = key_of(&flow);
	struct flow_entry *entry = bpf_map_lookup_elem(table, &key);
	if (!entry || entry->superseded || (entry->from_client && is_foreign_to_flow(flow.tcp, entry)))
		return UNDECIDED;
	// The walk chooses the backend anew, and needs the closed flow if it is the same one.
	if (flow.syn && entry->from_client && is_closed(entry)) {
		entry->superseded = true;
		return UNDECIDED;
	}
	// A repeated SYN starts afresh too: its backend may have died, or its port have been taken. So does
	// one that meets a flow left open to a backend that has since left the table.
	if (flow.syn && entry->from_client && !just_opened && (!entry->answered || !in_table(vip, entry))) {
		delete_flow(table, &key, entry);
		return UNDECIDED;
	}

	enum verdict verdict = entry->from_client ? from_client(packet, &datagram, &flow, vip, table, entry)
						  : from_backend(&datagram, &flow, table, entry);
	if (verdict != TRANSMIT)
		return verdict;

	transmit_to(packet, entry->next_hop);
	set_ttl(&datagram, FRESH_TTL);
	return flow.tcp ? rewrite_segment(packet, &datagram, flow.tcp, &entry->twin)
			: rewrite_error(packet, &datagram, &entry->twin);
}

// Translates a packet of a flow in the table, and leaves any other UNDECIDED.
static __always_inline enum verdict translate_frame(const struct packet *packet, bool just_opened)
{
	return packet->table ? BY_FAMILY(translate_ip, packet, UNDECIDED, just_opened) : UNDECIDED;
}
