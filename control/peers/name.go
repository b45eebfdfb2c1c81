package peers

import (
	"context"
	"errors"
	"net"
	"net/netip"
)

// networks are asked for one by one, because a lookup of both hides the failure of either.
var networks = [...]string{"ip4", "ip6"}

// A name is a DNS name, and what is known of it in each of the networks.
type name struct {
	text     string
	families [len(networks)]family
}

type family struct {
	pending <-chan reply // nil unless a lookup is under way
	latest  reply
	kept    []netip.Addr // from the last reply that was believed
}

// A reply that is not answered tells nothing. One that is may have no addresses.
type reply struct {
	addresses []netip.Addr
	answered  bool
}

// ask starts the lookups that are not under way. Only resolv.conf limits their time: by default the
// second server is not even asked for five seconds.
func (n *name) ask(ctx context.Context, lookup lookupFunc) {
	for i, network := range networks {
		if f := &n.families[i]; f.pending == nil {
			pending, known := make(chan reply, 1), len(f.kept) > 0
			f.pending = pending
			go func() { pending <- resolve(ctx, lookup, network, n.text, known) }()
		}
	}
}

// collect takes the replies that come before ctx ends. It reports whether the addresses are so stale
// as to be worth a warning: some servers never answer for a network in which a name has no address.
func (n *name) collect(ctx context.Context) (stale, answered bool) {
	unknown := true
	for i := range n.families {
		n.families[i].await(ctx)
		unknown = unknown && len(n.families[i].latest.addresses) == 0
	}
	if unknown {
		return true, false
	}

	answered = true
	for i := range n.families {
		if f := &n.families[i]; f.latest.answered {
			f.kept = f.latest.addresses
		} else {
			stale, answered = stale || len(f.kept) > 0, false
		}
	}
	return stale, answered
}

func (f *family) await(ctx context.Context) {
	if len(f.pending) > 0 {
		ctx = context.WithoutCancel(ctx) // Another's slowness is no reason to leave this reply.
	}
	select {
	case f.latest = <-f.pending:
		f.pending = nil
	case <-ctx.Done():
	}
}

func (n *name) addresses() (all []netip.Addr) {
	for _, f := range n.families {
		for _, address := range f.kept {
			all = append(all, address.Unmap())
		}
	}
	return all
}

// A lookupFunc asks for a name's addresses in one network. A strict lookup fails if any of its queries does.
type lookupFunc func(ctx context.Context, network, name string, strict bool) ([]netip.Addr, error)

func systemLookup(ctx context.Context, network, name string, strict bool) ([]netip.Addr, error) {
	resolver := net.DefaultResolver
	if strict {
		resolver = &net.Resolver{StrictErrors: true}
	}
	return resolver.LookupNetIP(ctx, network, name)
}

// resolve asks twice before it gives up known addresses. When a search domain fails, the default resolver
// goes on to the bare name and reports that as missing. A strict one never gets past such a domain.
func resolve(ctx context.Context, lookup lookupFunc, network, name string, known bool) reply {
	got := newReply(lookup(ctx, network, name, false))
	if known && got.answered && len(got.addresses) == 0 {
		return newReply(lookup(ctx, network, name, true))
	}
	return got
}

func newReply(addresses []netip.Addr, err error) reply {
	// Any other kind of error says that the hosts file has the name, but not in this network.
	dnsErr, failed := errors.AsType[*net.DNSError](err)
	return reply{addresses, !failed || dnsErr.IsNotFound}
}
