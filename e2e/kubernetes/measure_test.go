//go:build kubernetes

package kubernetes

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/kubeadmbench"
	"github.com/xdplb/xdplb/internal/usage"
	"github.com/xdplb/xdplb/lab/labtest"
)

var (
	cuts       = flag.Int("cuts", 1, "how often each contender's holder loses power")
	idleWarmUp = flag.Duration("warm-up", time.Second, "how long a contender idles before it is watched")
	idleWindow = flag.Duration("idle", time.Second, "how long it is watched")
)

const (
	watchesPerCut = 60

	connectInterval = 2 * time.Millisecond
	// connectTimeout ends before TCP repeats a SYN, so that a lost one counts as a failure.
	connectTimeout = 500 * time.Millisecond
	// calm is how long no connection must fail for an outage to be over.
	calm = 3 * time.Second
)

// A contender is a program that keeps the VIP, as it is set up on the masters.
type contender struct {
	name       report.Contender
	program    string
	awaitReady func(*testing.T)
}

// measure watches the contender idle, and then cuts its holder's power. All masters are up on return.
func (c *cluster) measure(t *testing.T, part *report.Part, who contender) {
	c.awaitSteady(t, who)
	t.Logf("%s idles", who.name)
	time.Sleep(*idleWarmUp)
	var gauges []usage.Gauge
	for _, m := range c.masters {
		gauges = append(gauges, usage.Gauge{Name: who.name, PIDs: m.processes(t, who.program)})
	}
	labtest.Check(t, usage.Watch(t.Context(), part, gauges, *idleWindow, kubeadmbench.RSS, kubeadmbench.IdleCPU))

	for range *cuts {
		c.measureCut(t, part, who.name).powerOn(t)
		c.awaitSteady(t, who)
	}
}

// awaitSteady waits until the cluster can lose any master.
func (c *cluster) awaitSteady(t *testing.T, who contender) {
	for _, m := range c.masters {
		m.await(t, fmt.Sprintf("kubectl get --server https://%s:6443 --raw /readyz", m.Addr()))
	}
	who.awaitReady(t)
	c.client.awaitMasters(t)
}

// processes returns the machine's IDs for the node's processes of that name.
func (n *node) processes(t *testing.T, program string) (pids []int) {
	network := labtest.Must(os.Readlink(fmt.Sprintf("/proc/%d/ns/net", n.init.PID())))(t)
	for _, directory := range labtest.Must(filepath.Glob("/proc/[0-9]*"))(t) {
		// One that has ended since matches nothing.
		name, _ := os.ReadFile(directory + "/comm")
		itsNetwork, _ := os.Readlink(directory + "/ns/net")
		if string(name) == program+"\n" && itsNetwork == network {
			pids = append(pids, labtest.Must(strconv.Atoi(filepath.Base(directory)))(t))
		}
	}
	if len(pids) == 0 {
		t.Fatalf("%s does not run on %s", program, n.Name())
	}
	return pids
}

// measureCut cuts the holder's power, and returns that master.
func (c *cluster) measureCut(t *testing.T, part *report.Part, name report.Contender) *node {
	watches := make([]*watch, watchesPerCut)
	for i := range watches {
		watches[i] = c.client.openWatch(t)
	}
	requireUnbroken(t, c.masters[0], watches)
	// The outage depends on where between two probes, or two renewals of a lease, the cut falls.
	time.Sleep(2*time.Second + rand.N(2*time.Second))

	holder := c.client.holder(t, c.masters)
	outage := c.client.outageAfter(t, holder.PowerOff)

	var others []*watch
	for _, w := range watches {
		if w.master != holder.Name() {
			others = append(others, w)
		}
	}
	lost, broken := len(watches)-len(others), len(awaitWatches(t, c.mastersBut(holder)[0], others))
	t.Logf("%s: connections failed for %s after the cut of %s, which had %d watches; %d of the other %d broke",
		name, outage.Round(time.Millisecond), holder.Name(), lost, broken, len(others))
	part.Record(kubeadmbench.Outage, name, outage.Seconds()*1e3)
	part.Record(kubeadmbench.WatchesOnDead, name, 100*float64(lost)/watchesPerCut)
	part.Record(kubeadmbench.WatchesOnOther, name, 100*float64(broken)/watchesPerCut)
	return holder
}

// outageAfter returns the time from the start of fault to that of the last TCP connection that fails.
// The connections do not wait for each other, nor for fault to return.
func (c *client) outageAfter(t *testing.T, fault func() error) time.Duration {
	var (
		running sync.WaitGroup
		mutex   sync.Mutex
		outage  time.Duration
	)
	defer running.Wait()
	ticker := time.NewTicker(connectInterval)
	defer ticker.Stop()

	start := time.Now()
	running.Go(func() {
		if err := fault(); err != nil {
			t.Error(err)
		}
	})
	for {
		<-ticker.C
		elapsed := time.Since(start)
		mutex.Lock()
		soFar := outage
		mutex.Unlock()
		switch {
		case soFar > patience:
			t.Fatalf("connections still fail after %s", patience)
		case elapsed > calm && soFar == 0:
			t.Fatal("no connection failed, so the fault missed the holder")
		case elapsed > soFar+calm:
			return soFar
		}
		running.Go(func() {
			if !c.connects(t.Context()) {
				mutex.Lock()
				defer mutex.Unlock()
				outage = max(outage, elapsed)
			}
		})
	}
}

func (c *client) connects(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := c.dial(ctx)
	if err == nil {
		conn.Close()
	}
	return err == nil
}
