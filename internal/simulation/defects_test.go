package simulation

import (
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

// A defect is a fault that is planted in every agent, where it meets the model, to show that the checks can fail.
type defect string

const (
	defectLateTable       defect = "commits its table last"
	defectEarlyRoutes     defect = "acknowledges routes before they are there"
	defectImpatient       defect = "resets while in doubt"
	defectDropsDraining   defect = "leaves Draining backends out of the rows"
	defectDropsFlows      defect = "stops translating while it has flows"
	defectIgnoresDeaths   defect = "leaves connections to dead backends open"
	defectForgetsClaims   defect = "acknowledges claims that it has not read"
	defectForgetsRevision defect = "starts its revision anew after a spell as a client"
	defectSeeksOnlyTakers defect = "seeks no flows at a backend that takes no new ones"
)

func (d defect) spoilStart(start *agent.Start) {
	if d == defectForgetsRevision && !start.Table.Self.IsValid() {
		start.Table, start.Lease.Revision = table.Table{}, 0
	}
}

func (d defect) spoilTable(t table.Table) table.Table {
	if d == "" {
		return t
	}
	t.VIPs = slices.Clone(t.VIPs)
	for i := range t.VIPs {
		t.VIPs[i].Services = slices.Clone(t.VIPs[i].Services)
		for j := range t.VIPs[i].Services {
			d.spoilService(&t.VIPs[i].Services[j])
		}
	}
	return t
}

func (d defect) spoilService(service *table.Service) {
	switch d {
	case defectImpatient:
		service.Patient = false
	case defectDropsDraining:
		service.Backends = those(service.Backends, func(b table.Backend) bool { return b.Roles.State() != table.StateDraining })
	case defectDropsFlows:
		service.Translating = slices.ContainsFunc(service.Backends, func(b table.Backend) bool { return b.Roles&table.NAT != 0 })
	case defectSeeksOnlyTakers:
		service.Backends = slices.Clone(service.Backends)
		for i, b := range service.Backends {
			if b.Roles&table.Taker == 0 {
				service.Backends[i].Roles &^= table.Sought
			}
		}
	default:
	}
}

func TestPlantedDefectsAreFound(t *testing.T) {
	const mostSeeds = 1000
	for planted, complaint := range map[defect]string{
		defectLateTable:       "ahead of its table",
		defectEarlyRoutes:     "before its routes and programs are in place",
		defectImpatient:       `(excuse: "")`,
		defectDropsDraining:   `(excuse: "")`,
		defectDropsFlows:      "by NAT on",
		defectIgnoresDeaths:   "which has no power",
		defectForgetsRevision: "revision goes from",
		defectSeeksOnlyTakers: "moved or refused",
	} {
		t.Run(string(planted), func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(mostSeeds) {
				w := newWorld(seed)
				w.defect, w.timeline = planted, nil
				if w.simulate().failure != nil && strings.Contains(w.failure.Error(), complaint) {
					t.Logf("seed %d: %v", seed, w.failure)
					return
				}
			}
			t.Errorf("none of %d seeds fails with %q", mostSeeds, complaint)
		})
	}
}

// Random faults seldom make a single claim matter.
func TestALostClaimIsFound(t *testing.T) {
	w := newWorld(1)
	w.defect = defectForgetsClaims
	if err := w.play(readScenario(t, "testdata/claim-during-a-step.txt")); err == nil || !strings.Contains(err.Error(), "points to stranger") {
		t.Errorf("the scenario ends with %v", err)
	}
}
