package peers

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// What a zone can do in place of answering.
const (
	fail = "fail"
	hang = "hang"
	// failSearch is a search domain that fails, which only a strict resolver tells from a missing name.
	failSearch = "fail in a search domain"
)

const resolverTimeout = 10 * time.Second

// A rig is a Resolver and its DNS.
type rig struct {
	*Resolver
	t      *testing.T
	latest List

	mutex sync.Mutex
	zone  map[string]string // by network and name
}

func resolverTest(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{Resolver: NewResolver(), t: t, zone: map[string]string{}}
		r.lookup = r.answer
		go func() { _ = r.Run(t.Context()) }()
		test(r)
	})
}

func (r *rig) answer(ctx context.Context, network, name string, strict bool) (addresses []netip.Addr, err error) {
	r.mutex.Lock()
	record := r.zone[network+" "+name]
	r.mutex.Unlock()

	switch {
	case record == hang:
		select {
		case <-ctx.Done():
		case <-time.After(resolverTimeout):
		}
		return nil, &net.DNSError{IsTimeout: true}
	case record == fail, record == failSearch && strict:
		return nil, &net.DNSError{IsTemporary: true}
	case record == "", record == failSearch:
		return nil, &net.DNSError{IsNotFound: true}
	}
	for text := range strings.FieldsSeq(record) {
		addresses = append(addresses, netip.MustParseAddr(text))
	}
	return addresses, nil
}

func (r *rig) set(name, ipv4, ipv6 string) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.zone["ip4 "+name], r.zone["ip6 "+name] = ipv4, ipv6
}

func parse(texts string) (peers []config.Peer) {
	for text := range strings.FieldsSeq(texts) {
		if address, err := netip.ParseAddr(text); err == nil {
			peers = append(peers, config.Peer{Address: address})
		} else {
			peers = append(peers, config.Peer{Name: text})
		}
	}
	return peers
}

func (r *rig) configure(peers string) {
	r.Configs.Put(config.Config{Peers: parse(peers), VIPs: []config.VIP{{Address: netip.MustParseAddr("10.0.0.100")}}})
}

// news waits for the resolver to rest, and reports whether it has a new list.
func (r *rig) news() bool {
	synctest.Wait()
	select {
	case r.latest = <-r.Lists:
		return true
	default:
		return false
	}
}

func (r *rig) expect(addresses string, complete bool, problems int) {
	r.t.Helper()
	r.news()
	if fmt.Sprint(r.latest.Addresses) != "["+addresses+"]" || r.latest.Complete != complete || len(r.latest.Problems) != problems {
		r.t.Fatalf("got %+v, want [%s], complete: %t, and %d problems", r.latest, addresses, complete, problems)
	}
}

func settle() { time.Sleep(time.Minute) }

func TestAddressesAreSortedUniqueAndOfOtherMachines(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.configure("10.0.0.2 10.0.0.100 10.0.0.1")
		r.expect("10.0.0.1 10.0.0.2", true, 0)
		r.set("cp", "::ffff:10.0.0.3 10.0.0.2 127.0.1.1 0.0.0.0 10.0.0.100", "fd00::1 ::1")
		r.configure("cp 10.0.0.2")
		r.expect("10.0.0.2 10.0.0.3 fd00::1", true, 0)
	})
}

func TestANameIsFollowedAndOnlyChangesAreNews(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.set("cp", "10.0.0.1 10.0.0.2", "fd00::1")
		r.configure("cp")
		r.expect("10.0.0.1 10.0.0.2 fd00::1", true, 0)
		r.set("cp", "10.0.0.2 10.0.0.1", "fd00::1")
		settle()
		if r.news() {
			r.t.Errorf("another order made a new list: %+v", r.latest)
		}
		r.set("cp", "10.0.0.3", "")
		time.Sleep(lookupInterval)
		r.expect("10.0.0.3", true, 0)
	})
}

func TestANameKeepsItsAddressesWhileDNSFails(t *testing.T) {
	for _, failure := range [][2]string{{fail, fail}, {hang, hang}, {"", ""}, {fail, "fd00::1"}, {"10.0.0.1", hang}, {failSearch, "fd00::1"}} {
		t.Run(fmt.Sprint(failure), func(t *testing.T) {
			resolverTest(t, func(r *rig) {
				r.set("cp", "10.0.0.1", "fd00::1")
				r.configure("cp")
				r.expect("10.0.0.1 fd00::1", true, 0)
				r.set("cp", failure[0], failure[1])
				settle()
				r.expect("10.0.0.1 fd00::1", false, 1)
				r.set("cp", "10.0.0.2", "")
				settle()
				r.expect("10.0.0.2", true, 0)
			})
		})
	}
}

func TestAFamilyThatNeverAnswersIsNoProblem(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.set("cp", "10.0.0.1", hang)
		r.configure("cp")
		settle()
		r.expect("10.0.0.1", false, 0)
	})
}

func TestASlowNameHoldsUpNoAddressAndOtherNamesOnlyBriefly(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.set("a", hang, hang)
		r.set("b", "10.0.0.2", "")
		r.configure("a b 10.0.0.1")
		r.expect("10.0.0.1", false, 0)
		time.Sleep(lookupPatience)
		r.expect("10.0.0.1 10.0.0.2", false, 1)
	})
}

func TestANewConfigDoesNotWaitForTheOldOnesNames(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.set("cp", hang, hang)
		r.configure("cp 10.0.0.1")
		r.expect("10.0.0.1", false, 0)
		r.configure("10.0.0.2")
		r.expect("10.0.0.2", true, 0)
	})
}

func TestAReloadKeepsTheAddressesOfOnlyTheNamesThatStay(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.set("cp", "10.0.0.1", "")
		r.configure("cp")
		r.expect("10.0.0.1", true, 0)
		r.set("cp", fail, fail)
		r.configure("cp 10.0.0.2")
		r.expect("10.0.0.1 10.0.0.2", false, 1)
		r.configure("10.0.0.2")
		r.expect("10.0.0.2", true, 0)
		r.configure("cp 10.0.0.2")
		r.expect("10.0.0.2", false, 1)
	})
}

func TestBackendsAreOfTheirVIPsFamilyAndAreNoPeers(t *testing.T) {
	resolverTest(t, func(r *rig) {
		r.set("web", "10.0.0.5", "fd00::5")
		services := []config.Service{{Port: 443, Backends: parse("web 10.0.0.4")}, {Port: 6443}}
		r.Configs.Put(config.Config{VIPs: []config.VIP{
			{Address: netip.MustParseAddr("10.0.0.100"), Services: services},
			{Address: netip.MustParseAddr("fd00::100"), Services: services},
		}})
		r.expect("", true, 0)
		const want = "map[10.0.0.100:443:[10.0.0.4 10.0.0.5] [fd00::100]:443:[fd00::5]]"
		if got := fmt.Sprint(r.latest.Backends); got != want {
			r.t.Errorf("got %s, want %s", got, want)
		}
	})
}

func TestAHugeAnswerIsCutShort(t *testing.T) {
	resolverTest(t, func(r *rig) {
		var many []string
		for i := range 1000 {
			many = append(many, fmt.Sprintf("fd00::1:%d", i))
		}
		r.set("cp", "", strings.Join(many, " "))
		r.configure("cp")
		r.news()
		if got := len(r.latest.Addresses); got != 2*config.MaxPeers {
			r.t.Errorf("got %d addresses, want %d", got, 2*config.MaxPeers)
		}
	})
}
