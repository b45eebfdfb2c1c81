package loader

import (
	"errors"
	"fmt"

	"github.com/xdplb/xdplb/loader/table"
)

// A Reason names something that the dataplane did with a packet. bpf/feedback.h explains each.
type Reason string

// The reasons that the agent and the commands act on.
const (
	ReasonAccepted     Reason = "accepted"      // this node took a SYN
	ReasonDelivered    Reason = "delivered"     // this node took a later packet
	ReasonRefused      Reason = "refused"       // nobody took a SYN
	ReasonReset        Reason = "reset"         // nobody took a later packet
	ReasonHinted       Reason = "hinted"        // a later packet went first where its connection was last found
	ReasonPassedOver   Reason = "passed_over"   // a SYN left out a backend that has more than its share
	ReasonEchoAnswered Reason = "echo_answered" // this node transmitted a reply to an echo
)

var reasonNames = [...]Reason{
	bpfReasonREASON_ACCEPTED:            ReasonAccepted,
	bpfReasonREASON_DELIVERED:           ReasonDelivered,
	bpfReasonREASON_MISS_NO_SOCKET:      "miss_no_socket",
	bpfReasonREASON_MISS_NO_LISTENER:    "miss_no_listener",
	bpfReasonREASON_MISS_NOT_READY:      "miss_not_ready",
	bpfReasonREASON_MISS_TIME_WAIT:      "miss_time_wait",
	bpfReasonREASON_REFUSED:             ReasonRefused,
	bpfReasonREASON_RESET:               ReasonReset,
	bpfReasonREASON_DROP_SUSPECT:        "drop_suspect",
	bpfReasonREASON_DROP_STRAY_ICMP:     "drop_stray_icmp",
	bpfReasonREASON_DROP_STALE_MISS:     "drop_stale_miss",
	bpfReasonREASON_DROP_BAD_SENDER:     "drop_bad_sender",
	bpfReasonREASON_DROP_FRAGMENT:       "drop_fragment",
	bpfReasonREASON_NEIGHBOUR_ANSWERED:  "neighbour_answered",
	bpfReasonREASON_NEIGHBOUR_IGNORED:   "neighbour_ignored",
	bpfReasonREASON_RIVAL_CLAIM:         "rival_claim",
	bpfReasonREASON_ECHO_ANSWERED:       ReasonEchoAnswered,
	bpfReasonREASON_ECHO_REJECTED:       "echo_rejected",
	bpfReasonREASON_STEERED_TO_PEER:     "steered_to_peer",
	bpfReasonREASON_NAT_OPENED:          "nat_opened",
	bpfReasonREASON_NAT_RETURNED:        "nat_returned",
	bpfReasonREASON_DROP_NAT_FULL:       "drop_nat_full",
	bpfReasonREASON_DROP_NAT_AFTER_MISS: "drop_nat_after_miss",
	bpfReasonREASON_FOUND_IN_CONNTRACK:  "found_in_conntrack",
	bpfReasonREASON_RESERVED_TTL:        "reserved_ttl",

	bpfReasonREASON_WRAPPED:               "wrapped",
	bpfReasonREASON_UNWRAPPED:             "unwrapped",
	bpfReasonREASON_TOO_BIG:               "too_big",
	bpfReasonREASON_DROP_UNWRAPPABLE:      "drop_unwrappable",
	bpfReasonREASON_DROP_TUNNEL_FORGED:    "drop_tunnel_forged",
	bpfReasonREASON_DROP_TUNNEL_REPLAYED:  "drop_tunnel_replayed",
	bpfReasonREASON_DROP_TUNNEL_MALFORMED: "drop_tunnel_malformed",

	bpfReasonREASON_HINTED:      ReasonHinted,
	bpfReasonREASON_PASSED_OVER: ReasonPassedOver,
}

// Counters are the dataplane's totals over all CPUs, since its pins were made.
type Counters struct {
	Reasons  map[Reason]uint64                  `json:"reasons"`
	Backends map[table.MemberID]BackendCounters `json:"backends"`
}

// BackendCounters count what this node's walks sent to one backend, which may be itself.
type BackendCounters struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
	SYNs    uint64 `json:"syns"`
	Misses  uint64 `json:"misses"`
}

// Counters reads every counter.
func (d *Dataplane) Counters() (counters Counters, err error) {
	counters = Counters{Reasons: map[Reason]uint64{}, Backends: map[table.MemberID]BackendCounters{}}
	for reason, name := range reasonNames {
		if counters.Reasons[name], err = d.count(bpfReason(reason)); err != nil {
			return Counters{}, err
		}
	}
	for node, id := range d.live.Load().nodes {
		if !id.IsValid() {
			continue
		}
		var perCPU []bpfBackendCounters
		if err := d.maps.Backends.Lookup(uint32(node), &perCPU); err != nil {
			return Counters{}, fmt.Errorf("read counters: %w", err)
		}
		var sum BackendCounters
		for _, c := range perCPU {
			sum = BackendCounters{sum.Packets + c.Packets, sum.Bytes + c.Bytes, sum.SYNs + c.Syns, sum.Misses + c.Misses}
		}
		counters.Backends[id] = sum
	}
	return counters, nil
}

// Accepted returns how many SYNs this node has taken or translated.
func (d *Dataplane) Accepted() (uint64, error) {
	taken, takenErr := d.count(bpfReasonREASON_ACCEPTED)
	translated, translatedErr := d.count(bpfReasonREASON_NAT_OPENED)
	return taken + translated, errors.Join(takenErr, translatedErr)
}

func (d *Dataplane) count(reason bpfReason) (sum uint64, err error) {
	var perCPU []uint64
	if err := d.maps.Reasons.Lookup(uint32(reason), &perCPU); err != nil {
		return 0, fmt.Errorf("read counters: %w", err)
	}
	for _, count := range perCPU {
		sum += count
	}
	return sum, nil
}
