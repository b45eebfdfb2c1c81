package loader

import (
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
