package loader

import (
	"errors"
	"net"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// A Dump is the contents of every map, decoded, without the table's lanes and buckets, which are derived
// from the rest. No field is nil, so that one left out can be told from one that is empty.
type Dump struct {
	Identity  *IdentityDump  `json:"identity,omitzero"`
	Lease     *LeaseDump     `json:"lease,omitzero"`
	Links     []LinkDump     `json:"links,omitzero"`
	Members   []MemberDump   `json:"members,omitzero"`
	VIPs      []VIPDump      `json:"vips,omitzero"`
	Services  []ServiceDump  `json:"services,omitzero"`
	Hints     []Hint         `json:"hints,omitzero"`
	Counters  *Counters      `json:"counters,omitzero"`
	Echoes    []EchoDump     `json:"echoes,omitzero"`
	Rivals    []RivalDump    `json:"rivals,omitzero"`
	Heirs     []HeirDump     `json:"heirs,omitzero"`
	Steerings []SteeringDump `json:"steerings,omitzero"`
	Flows     []Flow         `json:"flows,omitzero"`
	Condemned []Condemnation `json:"condemned,omitzero"`
	Sightings []Sighting     `json:"sightings,omitzero"`
	BFD       []BFDSession   `json:"bfd,omitzero"`
	Memo      *MemoDump      `json:"memo,omitzero"`
}

// An IdentityDump says which dataplane this is.
type IdentityDump struct {
	Layout      uint32         `json:"layout"`
	Instance    table.Instance `json:"instance"`
	ActiveTable uint32         `json:"activeTable"`
}

// An Interface is an index, and the name that it has now. The name is empty if the interface is gone.
type Interface struct {
	Index table.Ifindex `json:"index"`
	Name  string        `json:"name"`
}

// A LinkDump is a table.Link, and how the dataplane is attached to it. Mode is empty if it is not.
type LinkDump struct {
	Interface Interface  `json:"interface"`
	Mode      Mode       `json:"mode"`
	MAC       table.MAC  `json:"mac"`
	IPv4      netip.Addr `json:"ipv4,omitzero"`
	IPv6      netip.Addr `json:"ipv6,omitzero"`
}

// A MemberDump is a table.Member.
type MemberDump struct {
	ID       table.MemberID `json:"id"`
	Instance table.Instance `json:"instance"`
	Self     bool           `json:"self"`
}

// A VIPDump is a table.VIP without its services.
type VIPDump struct {
	Address   netip.Addr    `json:"address"`
	Interface Interface     `json:"interface,omitzero"`
	Holder    bool          `json:"holder"`
	Yielded   bool          `json:"yielded"` // to a rival, whatever Holder says
	Stations  []StationDump `json:"stations"`
	ReplyVia  table.Tunnel  `json:"replyVia,omitzero"`
}

// A StationDump is a table.Station.
type StationDump struct {
	Member    table.MemberID `json:"member"`
	Address   netip.Addr     `json:"address"`
	MAC       table.MAC      `json:"mac"`
	TunnelMTU table.MTU      `json:"tunnelMTU,omitempty"`
	BothWays  bool           `json:"bothWays,omitempty"`
}

// Dump decodes every map. The services' rows, which are large, are included only on request.
func (d *Dataplane) Dump(withRows bool) (Dump, error) {
	live := d.live.Load()
	t := live.table()
	dump := Dump{
		Identity: &IdentityDump{Layout: d.pinnedLayout, Instance: d.instance, ActiveTable: live.index},
		Links: each(t.Links, func(link table.Link) LinkDump {
			return LinkDump{interfaceOf(link.Index), d.PinnedMode(link.Index), link.MAC, link.IPv4, link.IPv6}
		}),
		Members: each(t.Members, func(member table.Member) MemberDump {
			return MemberDump{member.ID, member.Instance, member.ID == t.Self}
		}),
		Counters: new(Counters),
	}

	// Rivals would let the next Acknowledge forget claims that only this dump has seen.
	readings, err := d.claims.readPending(live.vips)
	if err != nil {
		return Dump{}, err
	}
	rivals := rivalsIn(readings)
	dump.Rivals = []RivalDump{}
	dump.VIPs = each(t.VIPs, func(vip table.VIP) VIPDump {
		rival, claimed := rivals[vip.Address]
		if claimed {
			dump.Rivals = append(dump.Rivals, RivalDump{vip.Address, rival})
		}
		stations := each(vip.Stations, func(station table.Station) StationDump { return StationDump(station) })
		return VIPDump{vip.Address, interfaceOf(vip.Link), vip.Holder, rival.Yielded, stations, vip.ReplyVia}
	})

	var errs [12]error
	dump.Services, errs[0] = d.dumpServices(live, withRows)
	*dump.Counters, errs[1] = d.Counters()
	dump.Lease, errs[2] = d.dumpLease()
	dump.Echoes, errs[3] = d.dumpEchoes()
	dump.Heirs, errs[4] = d.dumpHeirs()
	dump.Steerings, errs[5] = d.dumpSteerings()
	dump.Memo, errs[6] = d.dumpMemo()
	dump.Flows = []Flow{}
	errs[7] = d.VisitFlows(func(flow Flow) { dump.Flows = append(dump.Flows, flow) })
	dump.Condemned, errs[8] = d.dumpCondemned()
	dump.Sightings, errs[9] = d.Sightings()
	dump.BFD, errs[10] = d.BFD()
	dump.Hints, errs[11] = d.dumpHints(live)
	return dump, errors.Join(errs[:]...)
}

func interfaceOf(index table.Ifindex) Interface {
	if found, err := net.InterfaceByIndex(int(index)); err == nil {
		return Interface{index, found.Name}
	}
	return Interface{Index: index}
}

// each converts a list. The result is never nil.
func each[From, To any](list []From, convert func(From) To) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = convert(item)
	}
	return converted
}
