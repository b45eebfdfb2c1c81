package main

import (
	"strings"
	"testing"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader"
)

func TestEveryForwardingCaseTakesItsPath(t *testing.T) {
	labtest.RequireRoot(t)
	part := new(report.Part)
	err := withForwardRig(func(rig *forwardRig) error {
		cases, err := rig.xdplbCases()
		if err != nil {
			return err
		}
		return rig.round(part, cases, 1000)
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range forwardingTable.Rows {
		if _, measured := (report.Results{"": part}).Find(row.Measure, xdplb); !measured {
			t.Errorf("%s was not measured", row.Measure)
		}
	}
}

func TestForwardingLapNoticesAnotherPath(t *testing.T) {
	labtest.RequireRoot(t)
	err := withForwardRig(func(rig *forwardRig) error {
		plain, err := rig.loadXdplb(plainView)
		if err != nil {
			return err
		}
		// All packets but one in 64 are for a port that this table lacks.
		manyFlows := forwardFlow.with(func(s *forwardSegment) { s.manyPorts = true })
		_, _, err = rig.lap(forwardCase{oneFlow, plain.xdp, manyFlows, transmit, []loader.Reason{countedTry}, nil}, 1000)
		return err
	})
	if err == nil || !strings.Contains(err.Error(), "another path") {
		t.Fatalf("got %v", err)
	}
}
