package loader

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/sockdiag"
	"github.com/xdplb/xdplb/loader/table"
)

// A SteeringDump is an open connection, or a UDP socket's flow, that the connect hook redirected.
type SteeringDump struct {
	Client   netip.AddrPort `json:"client"`
	Dialled  netip.AddrPort `json:"dialled"`
	Protocol table.Protocol `json:"protocol,omitzero"`
	Actual   netip.AddrPort `json:"actual"`
}

// dumpSteerings asks each socket in this network namespace, since socket storage can't be listed.
func (d *Dataplane) dumpSteerings() ([]SteeringDump, error) {
	dumps := []SteeringDump{}
	add := func(namespace sockdiag.Namespace, protocol table.Protocol, storage int) error {
		return namespace.Dump(^sockdiag.SetOf(unix.BPF_TCP_LISTEN, unix.BPF_TCP_TIME_WAIT), func(socket sockdiag.Socket) {
			for stored := range slices.Chunk(socket.Stored(), binary.Size(bpfSteering{})) {
				var raw bpfSteering
				if _, err := binary.Decode(stored, binary.NativeEndian, &raw); err == nil && raw.Dialled.Port != 0 {
					dumps = append(dumps, SteeringDump{socket.Local(), raw.Dialled.decode(), protocol, raw.Actual.decode()})
				}
			}
		}, sockdiag.WithStorage(storage))
	}
	var here sockdiag.Namespace
	err := add(here, table.TCP, d.SteeringMap())
	if d.live.Load().raw.ServesUdp {
		err = errors.Join(err, add(here.UDP(), table.UDP, d.SteeringMap()), add(here.UDP(), table.UDP, d.maps.UdpSteerings.FD()))
	}
	slices.SortFunc(dumps, func(a, b SteeringDump) int { return a.Client.Compare(b.Client) })
	return dumps, err
}
