package control

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/liveness"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A member is the agent of a node that may hold VIPs and serve them.
type member struct {
	*node
	id      table.MemberID
	planner *plan.Planner
	last    plan.Plan // the latest that was settled
	lease   loader.Lease

	attacher   attacher
	preparer   preparer
	sender     *frame.Sender
	prober     *liveness.Prober
	surveys    surveys
	cluster    *cluster.Cluster
	discovery  discovery
	backends   *backend.Monitor
	testator   *orphans.Testator
	executor   *orphans.Executor
	auditor    *orphans.Auditor
	funerals   sync.WaitGroup
	translator translator
	delivery   delivery

	// The latest observations.
	scans    mailbox.Mailbox[scan]
	repairs  chan string
	network  host.Network
	sites    host.Sites
	segments map[netip.Addr]plan.Segment
	// idleAnswerers has the MACs from which the kernel may answer for each VIP unbidden.
	idleAnswerers map[netip.Addr][]table.MAC
	snapshot      backend.Snapshot
	echoes        map[plan.Endpoint]plan.Echo
	stopping      bool

	nextInspection time.Time
	served         map[netip.Addr]table.Ifindex // as last told to the keeper; nil before that
	views          []plan.VIPView
}

func newMember(n *node) *member {
	m := &member{
		node:       n,
		attacher:   attacher{node: n, choices: map[table.Ifindex]*choice{}},
		preparer:   newPreparer(),
		executor:   orphans.NewExecutor(),
		auditor:    orphans.NewAuditor(n.logFailedAudit),
		backends:   backend.NewMonitor(n.dataplane, n.metrics.ObserveCheck),
		translator: newTranslator(n),
		scans:      mailbox.New[scan](),
		repairs:    make(chan string, 16),
	}
	m.delivery = newDelivery(n, m.noteRepair)
	return m
}

func (m *member) start() (err error) {
	cfg := m.settings.config
	if m.network, err = host.ReadNetwork(); err != nil {
		return err
	}
	var problems []error
	if m.sites, problems = m.network.Locate(cfg, m.committed); len(problems) > 0 {
		return problems[0]
	}
	if err := m.sites.Preflight(); err != nil {
		return err
	}
	if m.id = m.committed.Self; !m.network.Has(m.id.Addr) {
		m.id = table.MemberID{Addr: m.sites[cfg.VIPs[0].Address].Address}
	}
	if err := m.listen(); err != nil {
		return err
	}
	if err := m.refuseDuplicate(); err != nil {
		return err
	}

	if m.lease, err = m.dataplane.Lease(); err != nil {
		return err
	}
	hostname, _ := os.Hostname()
	identity := plan.Identity{ID: m.id, Instance: m.dataplane.Instance(), Hostname: printable.Line(hostname, 64), Version: version.String()}
	adopted := m.committed

	if err := m.pin(); err != nil {
		return err
	}
	if err := m.attacher.ensure(cfg, m.sites); err != nil {
		return errors.Join(err, m.attacher.keepOnly(adopted.Links))
	}
	m.attachConnectHookOrWarn()
	if err := m.discovery.duplicates.Err(); err != nil {
		return err // A busy duplicate has answered late.
	}
	m.planner = plan.New(time.Now(), cfg, identity, adopted, plan.Revision(m.lease.Revision))
	m.translator.adopt(adopted)
	m.noteSites()

	m.lease.EchoToken = m.prober.Token()
	return m.dataplane.SetLease(m.lease)
}

// listen opens the sockets.
func (m *member) listen() (err error) {
	if m.sender, err = frame.NewSender(); err != nil {
		return err
	}
	m.prober = liveness.NewProber(m.dataplane, m.sender)
	m.surveys = surveys{sender: m.sender, byVIP: map[netip.Addr]*survey{}}

	m.cluster, err = cluster.Listen(cluster.Options{Self: m.id, Keys: m.settings.keys, Log: m.log, OnConnections: m.executor.Keep})
	if err != nil {
		return err
	}
	m.testator = orphans.NewTestator(m.dataplane.Instance(), m.cluster.ShareConnections)
	return m.discovery.open(m.cluster, m.sender)
}

func (m *member) close() {
	m.funerals.Wait()
	m.surveys.close()
	m.translator.checks.Close()
	m.discovery.close()
	if m.cluster != nil {
		_ = m.cluster.Close()
	}
	if m.sender != nil {
		_ = m.sender.Close()
	}
}

func (m *member) tasks() []task {
	return []task{
		m.cluster.Run, m.discovery.watch, m.backends.Run, m.testator.Run, m.auditor.Run, m.translator.finder.Run, m.watchHost, m.preparer.run,
		m.delivery.rules.Run, m.delivery.relay.Run,
	}
}

func (m *member) attachConnectHookOrWarn() {
	err := m.attachConnectHook()
	if err != nil {
		err = fmt.Errorf("this node's own clients reach a VIP only while its own backend listens on that port, because %w", err)
	}
	m.problems.set("connect hook", err)
}
