package cluster

import (
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// An outbox sends reports in the background. A member that is slow or dead holds up no other, and costs
// one stream at a time and a queue with the latest report of each author.
//
// It tries nothing twice. A member that misses a report gets another's copy, or learns of the gap from
// its next echo and syncs.
type outbox struct {
	log     *zap.Logger
	send    func(to table.MemberID, message []byte) error
	drained mailbox.Mailbox[struct{}]

	mutex sync.Mutex
	// queues has an entry for as long as a goroutine sends on that route.
	queues map[route][]*encodedReport
	// failing has the routes whose latest failure has been logged, and that have not worked since.
	failing map[route]bool
	closed  bool
}

// A route is a way to a member. Datagrams have their own, so that they never wait for a stream to time out.
type route struct {
	to       table.MemberID
	datagram bool
}

// An encodedReport is shared by all the queues that it is in.
type encodedReport struct {
	instance table.Instance
	revision plan.Revision
	own      bool
	message  []byte
}

func newOutbox(log *zap.Logger, send func(table.MemberID, []byte) error) *outbox {
	return &outbox{log: log, send: send, drained: mailbox.New[struct{}](), queues: map[route][]*encodedReport{}, failing: map[route]bool{}}
}

// publish sends this node's report to all members, ahead of those that it only forwards.
func (o *outbox) publish(report plan.Report, members []table.MemberID) {
	encoded := &encodedReport{instance: report.Instance, revision: report.Revision, own: true, message: encodeReports(report)}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	maps.DeleteFunc(o.failing, func(r route, _ bool) bool { return !slices.Contains(members, r.to) })
	for _, member := range members {
		o.enqueue(member, encoded)
	}
}

// forward sends another member's report.
func (o *outbox) forward(report plan.Report, members []table.MemberID) {
	if len(members) == 0 {
		return
	}
	encoded := &encodedReport{instance: report.Instance, revision: report.Revision, message: encodeReports(report)}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for _, member := range members {
		o.enqueue(member, encoded)
	}
}

func (o *outbox) enqueue(to table.MemberID, report *encodedReport) {
	via := route{to, fitsDatagram(report.message)}
	queue, sending := o.queues[via]
	earlier := slices.IndexFunc(queue, func(queued *encodedReport) bool { return queued.instance == report.instance })
	switch {
	case earlier >= 0:
		if report.revision >= queue[earlier].revision {
			queue[earlier] = report
		}
	case report.own:
		queue = slices.Insert(queue, 0, report)
	case len(queue) < maxWaitingReports:
		queue = append(queue, report)
	default:
		o.log.Warn("report not relayed, because too many are waiting", zap.Stringer("member", to))
	}
	o.queues[via] = queue
	if !sending {
		go o.drain(via)
	}
}

func (o *outbox) drain(via route) {
	for {
		report := o.next(via)
		if report == nil {
			return
		}
		o.noteResult(via, o.send(via.to, report.message))
	}
}

// next takes a report from a queue. If there is none, it removes the queue and returns nil.
func (o *outbox) next(via route) *encodedReport {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	queue := o.queues[via]
	if len(queue) == 0 || o.closed {
		delete(o.queues, via)
		o.drained.Put(struct{}{})
		return nil
	}
	report := queue[0]
	o.queues[via] = slices.Delete(queue, 0, 1)
	return report
}

// noteResult warns of the first failure in a row.
func (o *outbox) noteResult(via route, err error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	switch {
	case err == nil:
		delete(o.failing, via)
	case !o.failing[via] && !o.closed:
		o.failing[via] = true
		o.log.Warn("reports can't be sent to a member", zap.Stringer("member", via.to), zap.Error(err))
	}
}

// flush waits until nothing is left to send, or the time is up.
func (o *outbox) flush(limit time.Duration) {
	timeout := time.After(limit)
	for o.busy() {
		select {
		case <-o.drained:
		case <-timeout:
			return
		}
	}
}

func (o *outbox) busy() bool {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return len(o.queues) > 0
}

// close abandons what is waiting.
func (o *outbox) close() {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.closed = true
}
