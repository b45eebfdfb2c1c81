package loader

import (
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// A Probe numbers a series of echoes, from 0 up to MaxProbes.
type Probe uint32

// MaxProbes is how many series of echoes the dataplane keeps apart.
const MaxProbes = Probe(bpfLimitMAX_PROBES)

// An EchoReply is what another node's dataplane last said of itself.
type EchoReply struct {
	SentAt       KernelTime // of the request; zero if none was ever answered
	RoundTrip    time.Duration
	Instance     table.Instance
	Revision     uint64
	AgentPresent bool
	Connections  uint32
}

// EchoReply returns the latest reply to a probe.
func (d *Dataplane) EchoReply(probe Probe) (EchoReply, error) {
	var raw bpfEchoReply
	err := accessEntry(unix.BPF_MAP_LOOKUP_ELEM, d.maps.EchoReplies, uint32(probe), &raw)
	return EchoReply{
		SentAt:       KernelTime(raw.SentAt),
		RoundTrip:    time.Duration(raw.ReceivedAt - raw.SentAt),
		Instance:     table.Instance(raw.Instance),
		Revision:     raw.Revision,
		AgentPresent: raw.AgentPresent != 0,
		Connections:  raw.Connections,
	}, err
}

// A Rival is another machine that claimed a VIP.
type Rival struct {
	MAC table.MAC `json:"mac"`
	// Yielded means that no agent was present, so the dataplane stopped answering for the VIP.
	Yielded bool `json:"yielded"`
}

// Rivals returns the claims that have not been acknowledged, by VIP.
func (d *Dataplane) Rivals() (map[netip.Addr]Rival, error) {
	rivals := map[netip.Addr]Rival{}
	for i, vip := range d.live.Load().vips {
		if !vip.IsValid() {
			continue
		}
		var raw bpfRival
		if err := accessEntry(unix.BPF_MAP_LOOKUP_ELEM, d.maps.Rivals, uint32(i), &raw); err != nil {
			return nil, fmt.Errorf("read rival claims: %w", err)
		}
		if raw.Seen != 0 {
			rivals[vip] = Rival{MAC: raw.Mac.decode(), Yielded: raw.Yielded != 0}
		}
	}
	return rivals, nil
}

// Acknowledge forgets the claim to a VIP. A dataplane that had yielded follows its table again.
func (d *Dataplane) Acknowledge(vip netip.Addr) error {
	index := d.live.Load().vips.index(vip)
	if index < 0 {
		return nil
	}
	return d.maps.Rivals.Put(uint32(index), &bpfRival{})
}
