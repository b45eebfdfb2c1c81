package control

import (
	"maps"
	"sync"

	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A memo is the pinned loader.Memo, which the admin handler and the host's keeper both write.
type memo struct {
	dataplane *loader.Dataplane

	mutex   sync.Mutex
	current loader.Memo
}

func readMemo(dataplane *loader.Dataplane) (*memo, error) {
	current, err := dataplane.Memo()
	return &memo{dataplane: dataplane, current: current}, err
}

func (m *memo) update(change func(*loader.Memo)) error {
	m.mutex.Lock()
	defer m.mutex.Unlock()

	next := m.current
	change(&next)
	if err := m.dataplane.SetMemo(next); err != nil {
		return err
	}
	m.current = next
	return nil
}

func (m *memo) drained() bool {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.current.Drained
}

func (m *memo) setDrained(drained bool) error {
	return m.update(func(next *loader.Memo) { next.Drained = drained })
}

func (m *memo) Sysctls() map[table.Ifindex]loader.ARPSysctls {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return maps.Clone(m.current.Sysctls)
}

func (m *memo) SaveSysctls(saved map[table.Ifindex]loader.ARPSysctls) error {
	return m.update(func(next *loader.Memo) { next.Sysctls = saved })
}
