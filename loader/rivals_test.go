package loader

import (
	"net/netip"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// hearClaim gives the dataplane a claim to the VIP, with or without an agent.
func (r *rig) hearClaim(t *testing.T, host byte, agent bool) {
	t.Helper()
	lease := Lease{}
	if agent {
		lease.ExpiresAt = forever
	}
	check(t, r.SetLease(lease))
	r.expect(t, "claim", r.claim(host), unchanged(pass, r.claim(host), "rival_claim"))
}

// expectRival checks what the agent is told, and that the dataplane answers for the VIP unless it has yielded.
func (r *rig) expectRival(t *testing.T, what string, want Rival) {
	t.Helper()
	question, answer := r.neighbourExchange()
	if want.Yielded {
		r.expect(t, what, question, unchanged(drop, question, "neighbour_ignored"))
	} else {
		r.expect(t, what, question, transmitted(answer, "neighbour_answered"))
	}
	rivals := map[netip.Addr]Rival{}
	if want != (Rival{}) {
		rivals[r.address(hostVIP)] = want
	}
	equal(t, what, must(r.Rivals()), rivals)
}

func TestAcknowledgeForgetsOnlyWhatRivalsReturned(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		r.serve(t)
		vip := r.address(hostVIP)
		for _, later := range []byte{hostStranger, hostRouter} {
			for _, agent := range [][2]bool{{true, true}, {true, false}, {false, true}, {false, false}} {
				r.hearClaim(t, hostStranger, agent[0])
				r.expectRival(t, "the first claim", Rival{mac(hostStranger), !agent[0]})
				r.hearClaim(t, later, agent[1])
				must(r.Dump(false)) // A look is not the agent's reading.
				check(t, r.Acknowledge(vip))
				check(t, r.Acknowledge(vip))
				r.expectRival(t, "the later claim", Rival{mac(later), !agent[1]})

				check(t, r.Acknowledge(vip))
				r.expectRival(t, "both acknowledged", Rival{})
			}
		}

		r.hearClaim(t, hostStranger, false)
		check(t, r.Acknowledge(vip))
		r.expectRival(t, "a claim that was never returned", Rival{mac(hostStranger), true})
	})
}

func TestVIPInAnothersEntryStartsWithoutRivalsAndKeepsItsOwn(t *testing.T) {
	r := newRig(t, bpfProgXdplbXdp, ipv4)
	r.serve(t)
	r.hearClaim(t, hostStranger, false)
	must(r.Rivals())
	r.hearClaim(t, hostStranger, false)

	check(t, r.Commit(table.Table{VIPs: []table.VIP{{Address: r.address(6)}}}))
	r.serve(t)
	check(t, r.Acknowledge(r.address(hostVIP)))
	r.expectRival(t, "back in the entry", Rival{})
	r.hearClaim(t, hostRouter, true)
	r.expectRival(t, "a new claim", Rival{MAC: mac(hostRouter)})
}

// Each claim comes while the agent reads and acknowledges without a pause, and must be returned all the same.
func TestConcurrentClaimsAreNeverLost(t *testing.T) {
	r := newRig(t, bpfProgXdplbXdp, ipv4)
	r.serve(t)
	vip := r.address(hostVIP)
	claimants := []byte{hostStranger, hostRouter}
	for round := range 2000 {
		first, second := claimants[round%2], claimants[1-round%2]
		_, _, err := r.run(r.claim(first))
		check(t, err)

		sent := make(chan error, 1)
		go func() {
			_, _, err := r.run(r.claim(second))
			sent <- err
		}()
		var last Rival
		for done := false; !done; {
			done = len(sent) > 0
			rival, claimed := must(r.Rivals())[vip]
			if claimed {
				last = rival
			}
			check(t, r.Acknowledge(vip))
		}
		check(t, <-sent)
		equal(t, "the last rival that was returned", last.MAC, mac(second))
	}
}

// releasedRivals opens the map of claims as the release does.
func releasedRivals(t *testing.T, pins Pins) *ebpf.Map {
	t.Helper()
	pinned := must(openPinnedMaps(releasedSchema().specs(), pins.maps()))
	t.Cleanup(pinned.close)
	return pinned[bpfMapRivals]
}

func TestDowngradeAndMigrationCarryOnlyPendingClaims(t *testing.T) {
	const withAgent, withoutAgent = true, false
	for name, row := range map[string]struct {
		acknowledged, pending []bool
		seen, yielded         uint8
	}{
		"a pending claim":                     {nil, []bool{withAgent}, 1, 0},
		"a pending yield":                     {nil, []bool{withoutAgent}, 1, 1},
		"an acknowledged yield":               {[]bool{withoutAgent}, nil, 0, 0},
		"a claim after an acknowledged yield": {[]bool{withoutAgent}, []bool{withAgent}, 1, 0},
		"a yield after an acknowledged one":   {[]bool{withoutAgent}, []bool{withoutAgent}, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, bpfProgXdplbXdp, ipv4)
			pins, vip := Pins(filepath.Join(mount(t, "bpf"), "xdplb")), r.address(hostVIP)
			r.serve(t)
			check(t, r.Pin(pins))
			for _, agent := range row.acknowledged {
				r.hearClaim(t, hostRouter, agent)
				must(r.Rivals())
				check(t, r.Acknowledge(vip))
			}
			var want Rival
			for _, agent := range row.pending {
				r.hearClaim(t, hostStranger, agent)
				want = Rival{mac(hostStranger), !agent}
			}

			check(t, Downgrade(pins))
			var released bpfRival
			check(t, releasedRivals(t, pins).Lookup(firstEntry, &released))
			equal(t, "the flags that the release finds", []uint8{released.Seen, released.Yielded}, []uint8{row.seen, row.yielded})
			r.expectRival(t, "until the release replaces the programs", want)

			// Now the flags are all there is, as if the release's programs had raised them.
			migrated := &rig{family: ipv4, Dataplane: must(Open(pins)), name: r.name}
			defer migrated.Close()
			check(t, migrated.Pin(pins))
			migrated.program = must(migrated.loadProgram(variant{name: r.name}))
			defer migrated.program.Close()
			migrated.expectRival(t, "after migrating", want)
			check(t, migrated.Acknowledge(vip))
			migrated.expectRival(t, "acknowledged after migrating", Rival{})
		})
	}
}
