package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/internal/hook"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

// A provider is an API that routes a floating address to the node that last asked for it.
type provider struct {
	router *lab.Host
	down   atomic.Bool

	mutex   sync.Mutex
	callers []string
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var notice hook.Notice
	err := json.NewDecoder(r.Body).Decode(&notice)
	switch {
	case p.down.Load():
		http.Error(w, "maintenance", http.StatusServiceUnavailable)
		return
	case err == nil && notice.State == hook.Holder:
		p.mutex.Lock()
		defer p.mutex.Unlock()
		p.callers = append(p.callers, notice.Hostname)
		err = p.router.SetRoute(netip.PrefixFrom(notice.VIP, notice.VIP.BitLen()), notice.Node)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
	}
}

// takeCallers returns those who have moved the address since it was last called.
func (p *provider) takeCallers() (callers []string) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	callers, p.callers = slices.Compact(p.callers), nil
	return callers
}

func TestAHookMovesAFloatingAddress(t *testing.T) {
	t.Parallel()
	vips := []netip.Addr{fleet.RoutedVIP}
	s := newSite(t, "vips: [{address: 10.9.0.10, announceBy: notify, notify: {url: 'http://10.2.0.1:8080/move', interval: 1s}}]\n", false, 1, 2, 3)
	api := &provider{router: s.router()}
	server := http.Server{Handler: api, ReadHeaderTimeout: time.Second}
	listener := labtest.Must(s.router().Listen(netip.MustParseAddrPort("10.2.0.1:8080")))(t)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	awaitRoute := func(node *fleet.Node) {
		t.Helper()
		labtest.Eventually(t, func() error { return s.routesTo(s.router(), vips, node) })
	}

	api.down.Store(true)
	s.launch(s.Nodes...)
	holder := s.holder(fleet.RoutedVIP, s.Nodes...)
	if status := s.awaitWarning(holder, "until its notify hook is mended: 10.2.0.1:8080 answered 503: maintenance"); status.Condition != admin.Down {
		t.Errorf("the address has not moved, and the status is %s", status.Condition)
	}
	api.down.Store(false)
	s.awaitServing(s.Nodes...)
	holder = s.holder(fleet.RoutedVIP, s.Nodes...)
	awaitRoute(holder)

	labtest.Check(t, s.Spread(fleet.RoutedVIP))
	awaitRoute(holder) // It says so again.
	stream := s.streamFrom(s.Client, fleet.RoutedAPI)
	stream.expectTrueAddresses(fleet.RoutedAPI)
	stream.tolerance += time.Second

	api.takeCallers()
	s.expectSessionsOn(s.Nodes, stream)
	s.cutPower(holder, stream)
	successor := s.holder(fleet.RoutedVIP, s.Except(holder)...)
	awaitRoute(successor)
	if callers := slices.DeleteFunc(api.takeCallers(), func(name string) bool { return name == holder.Name() }); !slices.Equal(callers, []string{successor.Name()}) {
		t.Errorf("%v moved the address, and only %s should have", callers, successor.Name())
	}
}

func TestAHookIsToldOfEachChangeAndDelaysNoFailover(t *testing.T) {
	t.Parallel()
	const script = "#!/bin/sh\necho \"$XDPLB_VIP $XDPLB_STATE $1\" >>/run/told\n[ -e /run/hang ] && exec sleep 60\nexit 0\n"
	d := newDeployment(t, "vips: [{address: 10.0.0.10, notify: {command: [/etc/xdplb/hook, '$HOME; x'], timeout: 1m}}]\n")
	for _, node := range d.addNodes(2) {
		labtest.Check(t, node.WriteFile("/etc/xdplb/hook", []byte(script), 0o755))
	}
	awaitTold := func(node *fleet.Node, state hook.State) {
		t.Helper()
		labtest.Eventually(t, func() error {
			told, err := node.ReadFile("/run/told")
			if err == nil && !strings.HasSuffix(string(told), fmt.Sprintf("10.0.0.10 %s $HOME; x\n", state)) {
				err = fmt.Errorf("the hook on %s was told:\n%s", node.Name(), told)
			}
			return err
		})
	}
	d.launch(d.Nodes...)
	first := d.holder(fleet.VIP, d.Nodes...)
	second := d.Except(first)[0]
	awaitTold(first, hook.Holder)
	awaitTold(second, hook.Standby)

	labtest.Check(t, first.StopAgent(t.Context()))
	awaitTold(first, hook.Standby)
	awaitTold(second, hook.Holder)

	labtest.Check(t, first.WriteFile("/run/hang", nil, 0o644))
	labtest.Check(t, first.StartAgent())
	d.settle(d.Nodes...)
	d.cutPower(second, d.streamFrom(d.Client, fleet.API))
	d.awaitHolder(fleet.VIP, first)
}
