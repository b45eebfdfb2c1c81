package install

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/port"
)

// checkMetricsAddress tries a new address, since an agent that can't listen there would not start in the place of one that works.
func (r Request) checkMetricsAddress(next netip.AddrPort, agent file) error {
	if !r.Root.Live() || !agent.exists {
		return nil
	}
	installed, err := r.Root.read(config.DefaultPath)
	if err != nil {
		return err
	}
	before, _ := config.Source{}.Parse(installed.content) // A broken file has no address.
	if !before.MetricsAddress.IsValid() || before.MetricsAddress == next {
		return nil
	}

	trial, err := port.ListenTCP(next, new(port.Budget))
	if err == nil {
		return trial.Close()
	}
	probedThere := bytes.Contains(agent.content, fmt.Appendf(nil, `:%d"`, next.Port()))
	if errors.Is(err, syscall.EADDRINUSE) && (next.Port() == before.MetricsAddress.Port() || probedThere) {
		return nil // The agent's own.
	}
	return fmt.Errorf("the agent could not serve its metrics: %w; give a free port on one of this node's addresses, or on 0.0.0.0", err)
}
