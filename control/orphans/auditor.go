package orphans

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/netfilter"
)

// auditGaps come before each round of an audit. The clients' resets find this node only once it is
// back in the holder's rows.
var auditGaps = [...]time.Duration{300 * time.Millisecond, 2 * time.Second}

// An Auditor ends those of this node's connections that their clients have forgotten, as they do
// while the node is taken for Gone. Such a socket would keep `drain --wait` waiting, and would take
// the packets of its client's next connection from that port.
//
// It hands each socket a challenge in the client's name. The socket answers with an ACK, which a client
// ignores if it has the connection and resets if not.
type Auditor struct {
	onError func(error)
	wake    mailbox.Mailbox[struct{}]

	mutex sync.Mutex
	due   map[netip.Addr]bool
}

// NewAuditor returns one that does nothing until it is Run.
func NewAuditor(onError func(error)) *Auditor {
	return &Auditor{onError: onError, wake: mailbox.New[struct{}](), due: map[netip.Addr]bool{}}
}

// Audit asks for an audit of a VIP's connections, and does not wait for it.
func (a *Auditor) Audit(vip netip.Addr) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	a.due[vip] = true
	a.wake.Put(struct{}{})
}

// Run carries audits out, one at a time, until ctx ends.
func (a *Auditor) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-a.wake:
			a.auditDue(ctx)
		}
	}
}

func (a *Auditor) auditDue(ctx context.Context) {
	a.mutex.Lock()
	vips := slices.Collect(maps.Keys(a.due))
	clear(a.due)
	a.mutex.Unlock()

	for _, gap := range auditGaps {
		if !sleep(ctx, gap) {
			return
		}
		if err := audit(ctx, vips); err != nil && ctx.Err() == nil {
			a.onError(err)
		}
	}
}

func audit(ctx context.Context, vips []netip.Addr) error {
	lists := make(map[netip.Addr]*cluster.ConnectionList, len(vips))
	for _, vip := range vips {
		lists[vip] = &cluster.ConnectionList{VIP: vip}
	}
	add := func(connection sockets.Connection) {
		if list := lists[connection.Local.Addr()]; list != nil && connection.Open && connection.Remote.Addr() != list.VIP {
			list.Add(connection.Local.Port(), connection.Remote)
		}
	}
	// A challenge passes conntrack by, so it has to bear the addresses that the socket has.
	type ends struct{ service, client netip.AddrPort }
	translations := map[ends]netfilter.Translation{}
	toService := func(list *cluster.ConnectionList, i int) (netip.Addr, []byte) {
		service, client := list.At(i)
		if t, translated := translations[ends{service, client}]; translated {
			return synACK(t.ClientAsSeen, t.Backend)
		}
		return synACK(client, service)
	}

	var conntrack netfilter.Conntrack
	defer conntrack.Close()
	err := conntrack.VisitTranslations(vips, func(t netfilter.Translation) {
		translations[ends{t.Service, t.Client}] = t
		add(sockets.Connection{Local: t.Service, Remote: t.Client, Open: t.Open})
	})
	if errors.Is(err, netfilter.ErrNoConntrack) {
		err = nil // The census says so where it matters.
	}
	errs := []error{err, sockets.VisitConnections(vips, add)}
	for vip, list := range lists {
		if err := sendChallenges(ctx, list, toService); err != nil {
			errs = append(errs, fmt.Errorf("on %s: %w", vip, err))
		}
	}
	return errors.Join(errs...)
}
