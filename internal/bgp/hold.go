package bgp

import (
	"errors"
	"net"
	"os"
	"time"
)

// secondLook is for what arrived while the agent was starved. A deadline that has passed hides that.
const secondLook = 100 * time.Millisecond

// A holdTimer reads from a router, and objects once that has been silent for too long.
type holdTimer struct {
	conn     net.Conn
	patience time.Duration // zero: for ever
}

func (h *holdTimer) Read(into []byte) (int, error) {
	for _, wait := range []time.Duration{h.patience, secondLook} {
		var deadline time.Time
		if wait > 0 {
			deadline = time.Now().Add(wait)
		}
		if err := h.conn.SetReadDeadline(deadline); err != nil {
			return 0, err
		}
		if size, err := h.conn.Read(into); !errors.Is(err, os.ErrDeadlineExceeded) {
			return size, err
		}
	}
	return 0, &objection{code: holdTimerExpired, Problem: Problem{"it was silent for " + h.patience.String(), "check that it is up, and the way to it"}}
}
