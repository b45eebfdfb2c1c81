package reconcile

import (
	"slices"
	"sync"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// Tables is the agent.Kernel of a real dataplane. A program finds its interface in the table, so that must
// list every interface that is attached or about to be, whether or not the plan has a VIP on it.
type Tables struct {
	*loader.Dataplane

	mutex     sync.Mutex
	planned   table.Table
	attached  []table.Link
	committed table.Table
}

// NewTables carries on from the table that the dataplane has.
func NewTables(dataplane *loader.Dataplane) *Tables {
	adopted := dataplane.Table()
	t := &Tables{Dataplane: dataplane, planned: adopted, attached: adopted.Links, committed: adopted}
	t.planned.Links = nil // An interface may have changed since.
	return t
}

// Now reads the dataplane's clock.
func (*Tables) Now() loader.KernelTime { return loader.Now() }

// Table returns the one in use.
func (t *Tables) Table() table.Table {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.committed
}

// Commit installs the plan's table.
func (t *Tables) Commit(planned table.Table) error {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.install(planned, t.attached)
}

// list installs the interfaces that are attached or about to be.
func (t *Tables) list(attached []table.Link) error {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.install(t.planned, attached)
}

func (t *Tables) install(planned table.Table, attached []table.Link) error {
	if next := withLinks(planned, attached); !next.Equal(t.committed) {
		if err := t.Dataplane.Commit(next); err != nil {
			return err
		}
		t.committed = next
	}
	t.planned, t.attached = planned, attached
	return nil
}

// withLinks prefers the plan's description of an interface, which does not wait for the verifier. A VIP whose
// interface finds no room stays out until another has been detached.
func withLinks(planned table.Table, attached []table.Link) table.Table {
	links := slices.Clone(attached)
	for _, link := range planned.Links {
		if i := indexOfLink(links, link.Index); i >= 0 {
			links[i] = link
		} else if len(links) < config.MaxVIPs {
			links = append(links, link)
		}
	}
	planned.Links = links
	planned.VIPs = slices.DeleteFunc(slices.Clone(planned.VIPs), func(vip table.VIP) bool {
		return vip.Link != 0 && indexOfLink(links, vip.Link) < 0
	})
	return planned
}

func indexOfLink(links []table.Link, index table.Ifindex) int {
	return slices.IndexFunc(links, func(link table.Link) bool { return link.Index == index })
}

// DetachAll takes the dataplane off every interface, as a node that has become a client must.
func (t *Tables) DetachAll() error {
	if err := t.DetachExcept(nil); err != nil {
		return err
	}
	return t.list(nil)
}
