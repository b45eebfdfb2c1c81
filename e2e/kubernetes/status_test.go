//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/loader/table"
)

// awaitStatus waits until condition accepts the VIP as each master's agent describes it.
func (c *cluster) awaitStatus(t *testing.T, condition func(admin.VIP) error) {
	t.Helper()
	for _, m := range c.masters {
		await(t, func() error {
			printed, err := m.try("xdplb status -o json || (($? > 1))", "") // 2 and 3 are conditions
			if err != nil {
				return err
			}
			var status admin.Status
			if err := json.Unmarshal([]byte(printed), &status); err != nil {
				return err
			}
			if !status.Agent || len(status.VIPs) != 1 {
				return fmt.Errorf("%s has no agent with one VIP:\n%s", m.Name(), printed)
			}
			if err := condition(status.VIPs[0]); err != nil {
				return fmt.Errorf("on %s: %w", m.Name(), err)
			}
			return nil
		})
	}
}

// awaitReady waits until each master knows a holder, and that many services for which all masters are Ready.
func (c *cluster) awaitReady(t *testing.T, services int) {
	t.Helper()
	c.awaitStatus(t, func(view admin.VIP) error {
		if !view.Holder.IsValid() || len(view.Services) != services {
			return fmt.Errorf("the holder is %q, and there are %d services", view.Holder, len(view.Services))
		}
		for _, service := range view.Services {
			ready := 0
			for _, backend := range service.Backends {
				if backend.State == table.StateReady {
					ready++
				}
			}
			if ready != len(c.masters) {
				return fmt.Errorf("%s has the backends %+v", service.Name, service.Backends)
			}
		}
		return nil
	})
}
