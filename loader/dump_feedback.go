package loader

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A LeaseDump is a Lease without its token, which is a secret.
type LeaseDump struct {
	AgentPresent bool   `json:"agentPresent"`
	Revision     uint64 `json:"revision"`
	// ExpiresIn is negative once the lease has run out, and zero if there never was one.
	ExpiresIn time.Duration `json:"expiresInNanoseconds"`
	// Heartbeat is the latest from the holder's agent, if there has been one.
	Heartbeat HeartbeatDump `json:"heartbeat,omitzero"`
}

// A HeartbeatDump is an echo request that named its sender.
type HeartbeatDump struct {
	Instance table.Instance `json:"instance"`
	Age      time.Duration  `json:"ageNanoseconds"`
}

// An EchoDump is an EchoReply. Member is the one in the table with that instance, if any.
type EchoDump struct {
	Probe        Probe          `json:"probe"`
	Member       table.MemberID `json:"member,omitzero"`
	Instance     table.Instance `json:"instance"`
	Revision     uint64         `json:"revision"`
	AgentPresent bool           `json:"agentPresent"`
	RoundTrip    time.Duration  `json:"roundTripNanoseconds"`
	Age          time.Duration  `json:"ageNanoseconds"`
}

// A RivalDump is a Rival and the VIP that it claimed.
type RivalDump struct {
	VIP netip.Addr `json:"vip"`
	Rival
}

// An HeirDump is a backend that a beacon named while this node had no agent.
type HeirDump struct {
	VIP      netip.Addr     `json:"vip"`
	Port     uint16         `json:"port"`
	Endpoint netip.AddrPort `json:"endpoint"`
	Age      time.Duration  `json:"ageNanoseconds"`
	// InUse means that no agent has been here since, so it stands in for the service's peers.
	InUse bool `json:"inUse"`
}

// A MemoDump is a Memo.
type MemoDump struct {
	Drained bool          `json:"drained"`
	Sysctls []SysctlsDump `json:"sysctls"`
}

// A SysctlsDump is what cleanup restores on one interface.
type SysctlsDump struct {
	Interface Interface `json:"interface"`
	ARPSysctls
}

func (d *Dataplane) dumpLease() (*LeaseDump, error) {
	lease, err := d.Lease()
	dump := &LeaseDump{Revision: lease.Revision}
	if lease.ExpiresAt != 0 {
		dump.ExpiresIn = time.Duration(lease.ExpiresAt - Now())
		dump.AgentPresent = dump.ExpiresIn > 0
	}
	var latest bpfHeartbeat
	if err = errors.Join(err, d.maps.Heartbeat.Lookup(firstEntry, &latest)); latest.HeardAt != 0 {
		dump.Heartbeat = HeartbeatDump{table.Instance(latest.Instance), time.Duration(Now() - KernelTime(latest.HeardAt))}
	}
	return dump, err
}

func (d *Dataplane) dumpEchoes() ([]EchoDump, error) {
	members := map[table.Instance]table.MemberID{}
	for _, member := range d.Table().Members {
		members[member.Instance] = member.ID
	}

	dumps := []EchoDump{}
	for probe := range MaxProbes {
		reply, err := d.EchoReply(probe)
		if err != nil {
			return nil, fmt.Errorf("read echo replies: %w", err)
		}
		if reply.SentAt != 0 {
			age := time.Duration(Now()-reply.SentAt) - reply.RoundTrip
			dumps = append(dumps, EchoDump{
				probe, members[reply.Instance], reply.Instance, reply.Revision, reply.AgentPresent, reply.RoundTrip, age,
			})
		}
	}
	return dumps, nil
}

func (d *Dataplane) dumpHeirs() ([]HeirDump, error) {
	lease, err := d.Lease()
	if err != nil {
		return nil, err
	}

	live := d.live.Load()
	dumps := []HeirDump{}
	for _, i := range sortedEntries(live.services, table.ServiceID.Compare) {
		var raw bpfHeir
		if err := d.maps.Heirs.Lookup(uint32(i), &raw); err != nil {
			return nil, fmt.Errorf("read heirs: %w", err)
		}
		if service, heardAt := live.services[i], KernelTime(raw.HeardAt); raw.ServiceKey == live.raw.Services[i].Key {
			age := time.Duration(Now() - heardAt)
			dumps = append(dumps, HeirDump{service.VIP, service.Port.Number, raw.Endpoint.decode(), age, heardAt > lease.ExpiresAt})
		}
	}
	return dumps, nil
}

func (d *Dataplane) dumpMemo() (*MemoDump, error) {
	memo, err := d.Memo()
	sysctls := each(slices.Sorted(maps.Keys(memo.Sysctls)), func(index table.Ifindex) SysctlsDump {
		return SysctlsDump{interfaceOf(index), memo.Sysctls[index]}
	})
	return &MemoDump{memo.Drained, sysctls}, err
}
