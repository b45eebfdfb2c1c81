package cluster

import (
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func memberID(i int) table.MemberID {
	return table.MemberID{Addr: netip.AddrFrom4([4]byte{10, 0, byte(i / 200), byte(i%200 + 1)})}
}

func reportOf(i int, revision plan.Revision) plan.Report {
	return plan.Report{ID: memberID(i), Instance: table.Instance(i + 1), Revision: revision}
}

// A mesh is members whose relays and outboxes are joined in memory. Each relays what is news to it, as an agent does.
type mesh struct {
	relays map[table.MemberID]*relay

	mutex  sync.Mutex
	copies map[table.MemberID]int // of the one report under test
}

func newMesh(t *testing.T, size int, broken func(from, to table.MemberID) bool) (m *mesh, reports []plan.Report) {
	m = &mesh{relays: map[table.MemberID]*relay{}, copies: map[table.MemberID]int{}}
	for i := range size {
		self := memberID(i)
		m.relays[self] = &relay{self: self, outbox: newOutbox(zap.NewNop(), func(to table.MemberID, message []byte) error {
			if broken(self, to) {
				return syscall.EHOSTUNREACH
			}
			m.deliver(t, to, message)
			return nil
		})}
		reports = append(reports, reportOf(i, 0))
	}
	return m, reports
}

func (m *mesh) deliver(t *testing.T, to table.MemberID, message []byte) {
	reports, err := decodeReports(message[2:])
	if err != nil {
		t.Error(err)
		return
	}
	m.mutex.Lock()
	m.copies[to]++
	news := m.copies[to] == 1
	m.mutex.Unlock()
	if news {
		m.relays[to].pass(reports[0])
	}
}

func TestAReportThatReachesOneMemberReachesAll(t *testing.T) {
	for _, size := range []int{3, 5, plan.MaxMembers} {
		for reached := 1; reached < size; reached++ {
			synctest.Test(t, func(t *testing.T) {
				author := memberID(0)
				m, reports := newMesh(t, size, func(from, to table.MemberID) bool { return from == author && to != memberID(reached) })
				for _, member := range m.relays {
					member.setMembers(reports)
				}
				m.relays[author].outbox.publish(reportOf(0, 1), m.relays[author].ring)
				synctest.Wait()

				for _, member := range m.relays[author].ring {
					if copies := m.copies[member]; copies == 0 || copies > 1+relayFanout {
						t.Errorf("%d members, by way of %s: %s got %d copies", size, memberID(reached), member, copies)
					}
				}
				if m.copies[author] > 0 {
					t.Error("the report came back to its author")
				}
			})
		}
	}
}

func TestAReportGetsPastTwoDeadNeighbours(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 10
		dead := []table.MemberID{memberID(4), memberID(5)}
		m, reports := newMesh(t, size, func(_, to table.MemberID) bool { return slices.Contains(dead, to) })
		for _, member := range m.relays {
			member.setMembers(reports)
		}
		m.relays[memberID(0)].outbox.publish(reportOf(0, 1), []table.MemberID{memberID(1)})
		synctest.Wait()
		if want := size - 1 - len(dead); len(m.copies) != want {
			t.Errorf("want %d members reached: %v", want, m.copies)
		}
	})
}

func TestANewRecipientGetsWhatWasRelayedBeforeItWasKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, reports := newMesh(t, 3, func(_, _ table.MemberID) bool { return false })
		middle := m.relays[memberID(1)]
		reports[0].Revision = 1
		middle.setMembers(reports[:2])
		middle.pass(reports[0])
		for range 2 {
			middle.setMembers(reports)
			synctest.Wait()
		}
		if len(m.copies) != 1 || m.copies[memberID(2)] != 1 {
			t.Errorf("want one copy for %s: %v", memberID(2), m.copies)
		}
	})
}
