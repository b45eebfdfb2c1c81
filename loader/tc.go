package loader

import (
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/loader/table"
)

// A tcDirection is one of an interface's two tc hooks.
type tcDirection int

const (
	inbound tcDirection = iota
	outbound
)

func (d tcDirection) attachType() ebpf.AttachType {
	return [...]ebpf.AttachType{inbound: ebpf.AttachTCXIngress, outbound: ebpf.AttachTCXEgress}[d]
}

func (d tcDirection) filterParent() uint32 {
	return [...]uint32{inbound: netlink.HANDLE_MIN_INGRESS, outbound: netlink.HANDLE_MIN_EGRESS}[d]
}

// A tcLine is the dataplane's place among the programs on one tc hook.
type tcLine struct {
	tc sharedHook
	// retaken is when its program last went back to the head of the line.
	retaken time.Time
}

func (at *attacher) newTCLine(pinName string, ifindex table.Ifindex, way tcDirection) tcLine {
	if !at.withoutTCX && haveTCX() {
		return tcLine{tc: at.newTCXHook(pinName, ifindex, way)}
	}
	return tcLine{tc: filterHook{ifindex, way}}
}

// retakeInterval keeps the dataplane from fighting another program that also wants to be first.
const retakeInterval = time.Minute

// mayRetake reports whether to get ahead of a later tc program. A CNI's comes after the static pod
// has started, and may end the chain even for the traffic that it lets pass.
func (l *tcLine) mayRetake() bool {
	if time.Since(l.retaken) < retakeInterval || l.tc.place() != overtaken {
		return false
	}
	l.retaken = time.Now()
	return true
}
