package orphans

import "github.com/xdplb/xdplb/control/cluster"

// Lists returns all that are stored. They must not be modified.
func (s *ReplicaStore) Lists() []*cluster.ConnectionList {
	s.mutex.Lock()
	defer s.mutex.Unlock()

	lists := make([]*cluster.ConnectionList, 0, len(s.replicas))
	for _, kept := range s.replicas {
		lists = append(lists, kept.list)
	}
	return lists
}
