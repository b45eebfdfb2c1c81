package loader

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// A ServiceDump is a table.Service, with what its rows in the kernel add up to.
type ServiceDump struct {
	VIP        netip.Addr     `json:"vip"`
	Port       uint16         `json:"port"`
	Protocol   table.Protocol `json:"protocol,omitzero"`
	Name       string         `json:"name"`
	Target     netip.AddrPort `json:"target,omitzero"`
	Redirected bool           `json:"redirected"`
	Accepting  bool           `json:"accepting"`
	Patient    bool           `json:"patient"`
	LocalFirst bool           `json:"localFirst,omitempty"`
	// Overflows says that it has more backends than a row holds, so a walk goes on to all of them.
	Overflows bool             `json:"overflows,omitempty"`
	Backends  []BackendDump    `json:"backends"`
	Peers     []netip.AddrPort `json:"peers"`
	// Seeks and Flows are for UDP. A datagram is first offered to the backends that may have its flow while it Seeks.
	Seeks bool     `json:"seeks,omitempty"`
	Flows UDPFlows `json:"flows,omitzero"`
	// Rows has each slot's backends, first choice first.
	Rows [][]table.MemberID `json:"rows,omitzero"`
}

// ID names it.
func (s ServiceDump) ID() table.ServiceID { return s.Protocol.At(netip.AddrPortFrom(s.VIP, s.Port)) }

// A BackendDump is a table.Backend, and its part of the table.Slots slots.
type BackendDump struct {
	Member table.MemberID `json:"member"`
	State  table.State    `json:"state"`
	// Slots counts the rows that it leads.
	Slots int `json:"slots"`
	// SYNSlots counts the rows in which a SYN tries it first, given the states of all.
	SYNSlots int `json:"synSlots"`
	// NAT says that new connections reach it by NAT instead of direct return.
	NAT bool `json:"nat"`
	// Weight is zero at its default.
	Weight table.Weight `json:"weight,omitempty"`
	// Passes counts the new connections that are yet to pass over it.
	Passes int `json:"passes,omitempty"`
}

func (d *Dataplane) dumpServices(live *liveTable, withRows bool) ([]ServiceDump, error) {
	flows, err := d.UDPFlows()
	if err != nil {
		return nil, err
	}
	dumps := []ServiceDump{}
	for _, vip := range live.table().VIPs {
		for _, service := range vip.Services {
			index := live.services.index(service.PortID().On(vip.Address))
			raw := &live.raw.Services[index]
			rows, err := d.readRowSet(raw.RowSet)
			if err != nil {
				return nil, fmt.Errorf("read rows: %w", err)
			}
			passes, err := d.passesOf(live, index)
			if err != nil {
				return nil, fmt.Errorf("read passes: %w", err)
			}

			dump := ServiceDump{
				VIP: vip.Address, Port: service.Port, Protocol: service.Protocol, Name: service.Name, Target: service.Target,
				Redirected: service.Redirected, Accepting: service.Accepting, Patient: service.Patient, LocalFirst: service.LocalFirst,
				Overflows: raw.Overflows, Seeks: service.Seeks(),
				Backends: live.shares(service.Backends, raw, rows, &passes),
				Peers:    append([]netip.AddrPort{}, service.Peers...),
			}
			if id := dump.ID(); id.IsUDP() {
				dump.Flows = flows[id.AddrPort()]
			}
			if withRows {
				dump.Rows = each(rows[:], live.decodeRow)
			}
			dumps = append(dumps, dump)
		}
	}
	return dumps, nil
}

func (l layout) shares(backends []table.Backend, raw *bpfService, rows *rowSet, passes *bpfPasses) []BackendDump {
	var slots, synSlots [bpfLimitMAX_NODES]int
	for _, row := range rows {
		slots[nodeIndex(row[0])]++
		for _, role := range []table.Roles{table.Ready, table.Fallback} {
			hasRole := func(node uint8) bool { return table.Roles(raw.Roles[nodeIndex(node)])&role != 0 }
			if position := slices.IndexFunc(row[:], hasRole); position >= 0 {
				synSlots[nodeIndex(row[position])]++
				break
			}
		}
	}
	return each(backends, func(backend table.Backend) BackendDump {
		node := l.nodes.index(backend.Member)
		return BackendDump{
			Member: backend.Member, State: backend.Roles.State(), Slots: slots[node], SYNSlots: synSlots[node],
			NAT: backend.Roles&table.NAT != 0, Weight: backend.Weight, Passes: int(passes.Left[node]),
		}
	})
}

func (l layout) decodeRow(row [table.RowLength]uint8) []table.MemberID {
	members := each(row[:], func(node uint8) table.MemberID { return l.nodes[nodeIndex(node)] })
	return slices.DeleteFunc(members, func(id table.MemberID) bool { return !id.IsValid() })
}

// nodeIndex reads a row's byte as node_at in bpf/steps.h does.
func nodeIndex(raw uint8) int { return int(raw) % int(bpfLimitMAX_NODES) }
