package control

import (
	"errors"
	"fmt"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/internal/advertise"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// ErrAgentRunning means that the host has an agent already.
var ErrAgentRunning = host.ErrLocked

// Cleanup removes all that xdplb has put in the kernel, and restores what it changed. It is no error
// if there is nothing. It refuses while an agent runs, which would only put everything back.
//
// It removes even a dataplane that it can't read, such as a later version's. The
// error then says what is left to do.
func Cleanup() error {
	if err := host.CheckPrivileges(); err != nil {
		return err
	}
	lock, err := host.AcquireLock()
	if err != nil {
		return err
	}
	defer lock.RemoveDirectory()

	// Another user's pins could lead to programs that are not xdplb's.
	if err := host.ClaimPins(string(loader.DefaultPins)); err != nil {
		return err
	}
	var ledger host.Ledger = lostLedger{}
	dataplane, unread := loader.Open(loader.DefaultPins)
	if unread == nil {
		defer dataplane.Close()
		if ledger, err = readMemo(dataplane); err != nil {
			return err
		}
	}

	// The routes go first: without the dataplane, this node would reset others' connections.
	if err := errors.Join(advertise.RemoveRoutes(), host.NewKeeper(ledger).Serve(nil)); err != nil {
		return fmt.Errorf("restore the host's routes and sysctls: %w", err)
	}
	if err := loader.Remove(loader.DefaultPins); err != nil {
		return fmt.Errorf("remove the dataplane: %w", err)
	}
	return errors.Join(netfilter.Remove(), host.ReleaseNATPorts(), admin.RemoveSocket(), host.UnmountBPFFS(), explainLostSysctls(unread))
}

// explainLostSysctls says what follows from an error in opening the dataplane.
func explainLostSysctls(unread error) error {
	if unread == nil || errors.Is(unread, loader.ErrNoDataplane) {
		return nil
	}
	cause := "was damaged"
	if layout, unknown := errors.AsType[loader.LayoutError](unread); unknown {
		cause = fmt.Sprintf("had map layout %d, which this build can't read", layout.Found)
	}
	return fmt.Errorf("the dataplane is removed, but it %s, so net.ipv4.conf.*.arp_ignore and arp_announce keep xdplb's values: "+
		"they do no harm, and a reboot restores them", cause)
}

// lostLedger stands in for pins that are gone or unreadable. Routes can still be found without them.
type lostLedger struct{}

func (lostLedger) Sysctls() map[table.Ifindex]loader.ARPSysctls          { return nil }
func (lostLedger) SaveSysctls(map[table.Ifindex]loader.ARPSysctls) error { return nil }
