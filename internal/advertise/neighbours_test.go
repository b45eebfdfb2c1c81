package advertise

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func TestNeighboursAreToldOncePerSerial(t *testing.T) {
	var sent int
	var failure error
	neighbours := NewNeighbours(func(table.Link, netip.Addr) error {
		sent++
		return failure
	})
	withSerial := func(serial uint64) []plan.Advertisement {
		return []plan.Advertisement{{VIP: netip.MustParseAddr("10.0.0.10"), Serial: serial}}
	}
	for _, step := range []struct {
		name    string
		wanted  []plan.Advertisement
		failure error
		sends   int
	}{
		{"a claim", withSerial(1), nil, 1},
		{"the same again", withSerial(1), nil, 0},
		{"a reminder that fails", withSerial(2), errors.New("no buffer"), 1},
		{"its retry", withSerial(2), nil, 1},
		{"another that fails", withSerial(3), errors.New("no buffer"), 1},
		{"a withdrawal", nil, nil, 0},
	} {
		sent, failure = 0, step.failure
		if err := neighbours.Set(step.wanted); sent != step.sends || !errors.Is(err, step.failure) {
			t.Errorf("%s: %d announcements and the error %v", step.name, sent, err)
		}
	}
}
