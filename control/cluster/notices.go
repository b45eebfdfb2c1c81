package cluster

import (
	"sync"

	"github.com/xdplb/xdplb/loader/table"
)

// noticeSender sends each member one notice at a time. One that would have to wait is dropped, as another follows soon.
type noticeSender struct {
	send func(to table.MemberID, message []byte) error
	busy sync.Map // of the members that one is on its way to
}

// SendNotice passes this node's counts of connections to the members, without waiting for them.
func (s *noticeSender) SendNotice(body []byte, members []table.MemberID) {
	message := append(kindNotice.header(), body...)
	for _, member := range members {
		if _, busy := s.busy.LoadOrStore(member, struct{}{}); !busy {
			go func() {
				defer s.busy.Delete(member)
				_ = s.send(member, message) // The reports take the same way, and their failures are logged.
			}()
		}
	}
}
