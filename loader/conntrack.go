package loader

import (
	"sync"

	"github.com/cilium/ebpf/btf"
)

// AsksConntrack reports whether the dataplane can find the connections that the host's netfilter
// translates. That takes Linux 5.18 with BTF, and nf_conntrack loaded before the first program is.
func AsksConntrack() bool { return conntrackOffsets() != bpfEntryOffsets{} }

// Translated returns how many packets the dataplane has found in conntrack.
func (d *Dataplane) Translated() (uint64, error) { return d.count(bpfReasonREASON_FOUND_IN_CONNTRACK) }

var conntrackOffsets = sync.OnceValue(func() bpfEntryOffsets {
	cache := btf.NewCache()
	types, err := cache.Module("nf_conntrack")
	if err != nil {
		types, err = cache.Kernel() // It may be built in.
	}
	var lookup *btf.Func
	var entry *btf.Struct
	if err != nil || types.TypeByName("bpf_xdp_ct_lookup", &lookup) != nil {
		return bpfEntryOffsets{}
	}
	if result, ok := lookup.Type.(*btf.FuncProto).Return.(*btf.Pointer); ok {
		entry, _ = btf.As[*btf.Struct](result.Target)
	}
	if entry == nil {
		return bpfEntryOffsets{}
	}

	status, hasStatus := offsetOf(entry, "status")
	state, hasState := offsetOf(entry, "proto", "tcp", "state")
	if !hasStatus || !hasState {
		return bpfEntryOffsets{}
	}
	return bpfEntryOffsets{Status: uint16(status.Bytes()), TcpState: uint16(state.Bytes())}
})

// offsetOf follows a path of fields through structs and unions.
func offsetOf(outer btf.Type, path ...string) (offset btf.Bits, found bool) {
	if len(path) == 0 {
		return 0, true
	}
	var members []btf.Member
	switch outer := btf.UnderlyingType(outer).(type) {
	case *btf.Struct:
		members = outer.Members
	case *btf.Union:
		members = outer.Members
	}
	for _, member := range members {
		if member.Name == path[0] {
			offset, found = offsetOf(member.Type, path[1:]...)
			return member.Offset + offset, found
		}
	}
	return 0, false
}
