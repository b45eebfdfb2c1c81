package cluster

import (
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func largeReportOf(i int, revision plan.Revision) plan.Report {
	report := reportOf(i, revision)
	report.Hostname = strings.Repeat("h", maxDatagram)
	return report
}

func observeWarnings() (*zap.Logger, *observer.ObservedLogs) {
	core, warnings := observer.New(zap.WarnLevel)
	return zap.New(core), warnings
}

func TestASlowMemberGetsOnlyTheLatestReportsAndHoldsUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type sent struct {
			author   table.MemberID
			revision plan.Revision
		}
		slow, quick := memberID(8), memberID(9)
		inboxes := map[table.MemberID]chan sent{slow: make(chan sent), quick: make(chan sent, 100)}
		o := newOutbox(zap.NewNop(), func(to table.MemberID, message []byte) error {
			reports, err := decodeReports(message[2:])
			inboxes[to] <- sent{reports[0].ID, reports[0].Revision}
			return err
		})
		for revision := range plan.Revision(10) {
			o.forward(largeReportOf(1, revision), []table.MemberID{slow, quick})
			synctest.Wait()
			o.publish(largeReportOf(0, revision), []table.MemberID{slow, quick})
			synctest.Wait()
		}
		if got := len(inboxes[quick]); got != 20 {
			t.Errorf("the quick member got %d reports of 20", got)
		}

		var got []sent
		for o.busy() {
			got = append(got, <-inboxes[slow])
			synctest.Wait()
		}
		if want := []sent{{memberID(1), 0}, {memberID(0), 9}, {memberID(1), 9}}; !slices.Equal(got, want) {
			t.Errorf("the slow member got %v, want %v", got, want)
		}
	})
}

func TestEachRunOfFailuresIsLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, warnings := observeWarnings()
		var result error
		o := newOutbox(log, func(table.MemberID, []byte) error { return result })
		for _, result = range []error{syscall.ECONNREFUSED, syscall.ETIMEDOUT, nil, syscall.ECONNREFUSED} {
			o.publish(largeReportOf(0, 1), []table.MemberID{memberID(1)})
			synctest.Wait()
		}
		if warnings.Len() != 2 {
			t.Errorf("want two warnings: %v", warnings.All())
		}
	})
}

func TestAFullQueueIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, warnings := observeWarnings()
		o := newOutbox(log, func(table.MemberID, []byte) error {
			<-t.Context().Done()
			return nil
		})
		const underWay, tooMany = 1, 1
		for i := range underWay + maxWaitingReports + tooMany {
			o.forward(reportOf(i, 1), []table.MemberID{memberID(0)})
			synctest.Wait()
		}
		if warnings.Len() != tooMany {
			t.Errorf("want one warning: %v", warnings.All())
		}
	})
}

func TestFlushWaitsForReportsButNotForAFrozenMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		frozen, delivered := memberID(1), make(chan table.MemberID, 2)
		o := newOutbox(zap.NewNop(), func(to table.MemberID, _ []byte) error {
			if to == frozen {
				<-t.Context().Done()
				return nil
			}
			time.Sleep(flushLimit / 2)
			delivered <- to
			return nil
		})
		o.publish(largeReportOf(0, 1), []table.MemberID{frozen, memberID(2)})
		o.flush(flushLimit)
		if len(delivered) != 1 {
			t.Error("the last report was left behind")
		}
	})
}
