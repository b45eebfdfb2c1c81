package workload_test

import (
	"errors"
	"testing"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

// The sessions go by IPv4 and their twins by IPv6, so that a fault can tell them apart.
func TestATwinBreaksOnlyIfPlainTCPDoes(t *testing.T) {
	t.Parallel()
	const ipv4Only, versionMask = 0x40, 0xf0
	for name, tt := range map[string]struct {
		harm      func(pair) error
		twinBroke bool
	}{
		"the backend dies": {func(p pair) error { return p.backend.Kill() }, true},
		"the session's path fails": {func(p pair) error {
			_, err := p.Drop(lab.Match{Protocol: lab.TCP, Bits: lab.HeaderBits{Mask: versionMask, Value: ipv4Only}})
			return err
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			load := p.start(t, workload.Config{Idle: 1, Twins: &workload.Directory{"server": target6}})
			labtest.Eventually(t, func() error {
				if labtest.Must(load.Snapshot())(t).Sessions[0].Twin.OpenedAt.IsZero() {
					return errors.New("the twin is not open")
				}
				return nil
			})
			labtest.Check(t, tt.harm(p))
			if session := labtest.Must(load.Stop())(t).Sessions[0]; session.OK() || session.Twin.OK() == tt.twinBroke {
				t.Errorf("want it broken, and its twin too: %v; got %v", tt.twinBroke, session)
			}
		})
	}
}
