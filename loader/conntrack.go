package loader

import "github.com/cilium/ebpf/btf"

// AsksConntrack reports whether the dataplane can find the connections that the host's netfilter
// translates. That takes Linux 5.18 with BTF, and nf_conntrack loaded before the first program is.
func AsksConntrack() bool { return kernelOffsets().conntrack != bpfEntryOffsets{} }

// Translated returns how many packets the dataplane has found in conntrack.
func (d *Dataplane) Translated() (uint64, error) { return d.count(bpfReasonREASON_FOUND_IN_CONNTRACK) }

// conntrackEntry returns the type that this kernel's lookup finds, or void if it has no lookup.
func conntrackEntry(cache *btf.Cache) btf.Type {
	types, err := cache.Module("nf_conntrack")
	if err != nil {
		types, err = cache.Kernel() // It may be built in.
	}
	var lookup *btf.Func
	if err == nil && types.TypeByName("bpf_xdp_ct_lookup", &lookup) == nil {
		if result, ok := lookup.Type.(*btf.FuncProto).Return.(*btf.Pointer); ok {
			return result.Target
		}
	}
	return &btf.Void{}
}
