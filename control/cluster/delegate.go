package cluster

import (
	"maps"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// maxWaitingReports is the most authors whose reports can wait to be taken, or to be sent to one member.
const maxWaitingReports = 4 * plan.MaxMembers

// delegate is what memberlist calls, on its own goroutines.
type delegate struct {
	options Options
	arrived mailbox.Mailbox[struct{}]
	onKnown func([]plan.Report) // if set, SetKnown calls it

	mutex sync.Mutex
	inbox map[table.Instance]plan.Report
	known []plan.Report
}

func newDelegate(options Options) *delegate {
	return &delegate{options: options, arrived: mailbox.New[struct{}](), inbox: map[table.Instance]plan.Report{}}
}

// Arrived signals that TakeReports has something.
func (d *delegate) Arrived() <-chan struct{} { return d.arrived }

// TakeReports returns the latest report to arrive from each member since it was last called.
func (d *delegate) TakeReports() []plan.Report {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	defer clear(d.inbox)
	return slices.Collect(maps.Values(d.inbox))
}

// SetKnown sets the reports of the present members. A member that syncs with this one gets them, and
// Relay picks its recipients among them.
func (d *delegate) SetKnown(reports []plan.Report) {
	d.mutex.Lock()
	d.known = reports
	d.mutex.Unlock()
	if d.onKnown != nil {
		d.onKnown(reports)
	}
}

func (d *delegate) NotifyMsg(message []byte) {
	if err := d.receive(message); err != nil {
		d.options.Log.Warn("message ignored", zap.Error(err))
	}
}

func (d *delegate) receive(message []byte) error {
	kind, body, err := open(message)
	if err != nil {
		return err
	}
	switch kind {
	case kindReports:
		reports, err := decodeReports(body)
		d.deliver(reports)
		return err
	case kindConnections:
		return d.deliverList(decodeConnections(body))
	case kindPositions:
		return d.deliverList(decodePositions(body))
	case kindNotice:
		if d.options.OnNotice == nil {
			return nil
		}
		return d.options.OnNotice(body)
	default:
		return nil // A later version's, which does not expect this one to understand.
	}
}

func (d *delegate) deliverList(list *ConnectionList, err error) error {
	if err == nil {
		d.options.OnConnections(list)
	}
	return err
}

func (d *delegate) deliver(reports []plan.Report) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	dropped := 0
	for _, report := range reports {
		waiting, exists := d.inbox[report.Instance]
		switch {
		case exists && report.Revision <= waiting.Revision: // It is no news.
		case !exists && len(d.inbox) >= maxWaitingReports:
			dropped++
		default:
			d.inbox[report.Instance] = report
			d.arrived.Put(struct{}{})
		}
	}
	if dropped > 0 {
		d.options.Log.Warn("reports ignored, because too many are waiting", zap.Int("count", dropped))
	}
}

func (d *delegate) LocalState(bool) []byte {
	d.mutex.Lock()
	known := d.known
	d.mutex.Unlock()
	return encodeReports(known...)
}

func (d *delegate) MergeRemoteState(state []byte, _ bool) { d.NotifyMsg(state) }

func (d *delegate) NodeMeta(int) []byte { return nil }

func (d *delegate) GetBroadcasts(int, int) [][]byte { return nil }
