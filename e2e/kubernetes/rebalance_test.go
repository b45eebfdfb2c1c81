//go:build kubernetes

package kubernetes

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab/labtest"
)

const watchCount = 300

var goawayLimit = flag.Duration("goaway", 0, "measure how --goaway-chance evens out the watches, for up to this `long` under each kind of balance")

// testRollingRestart restarts each apiserver under 300 watches, and then evens those out.
func (c *cluster) testRollingRestart(t *testing.T) {
	operator := c.masters[0]
	operator.await(t, "kubectl create configmap counter --from-literal count=0")
	all := c.client.startInformers(t, watchCount, 5*time.Minute)
	c.testAPIServersRestart(t)
	all.awaitWatching(t)
	all.requireEveryCount(t, 0)
	operator.await(t, "xdplb status | grep Uneven")

	before, failedBefore := all.spread()
	least := 0
	for _, count := range before {
		least += max(count-watchCount/len(c.masters), 0)
	}
	began := time.Now()
	shown := operator.run(t, `xdplb rebalance >/root/rebalance 2>&1 & rebalance=$!
		for ((count = 1; ; count++)); do
			until kubectl patch configmap counter -p "{\"data\": {\"count\": \"$count\"}}" >/dev/null; do :; done
			kill -0 $rebalance 2>/dev/null || break
			sleep 0.5
		done
		wait $rebalance || { cat /root/rebalance >&2; exit 1; }
		echo $count`)
	took := time.Since(began)
	all.awaitWatching(t)

	after, failed := all.spread()
	t.Logf("from %v to %v in %s, by closing %d where %d is the least", before, after, took.Round(time.Second), failed-failedBefore, least)
	if all.unevenness(c.masters) > 0.1 || float64(failed-failedBefore) > 1.2*float64(least) || took > time.Minute {
		t.Errorf("that is too uneven, too many or too slow:\n%s", operator.run(t, "cat /root/rebalance"))
	}
	last, err := strconv.Atoi(strings.TrimSpace(shown))
	labtest.Check(t, err)
	all.requireEveryCount(t, last)
}

// TestGoaway is the measurement in docs/balancing.md. Its informers renew their watches 300 times as often as
// those of client-go, and it reports in requests per client, which is all that the chance depends on.
func TestGoaway(t *testing.T) {
	if *goawayLimit == 0 {
		t.Skip("it is a measurement; pass -goaway 6m")
	}
	const watchTime, meanWatchTime = time.Second, 1500 * time.Millisecond
	c := newCluster(t, clusterConfig{Endpoint: defaultEndpoint, ProxyMode: nftablesMode, GoawayChance: 0.02})
	c.bootstrap(t, func(m *node) { c.install(t, m, "--vip 10.0.0.10") })
	c.awaitHealthy(t)
	c.masters[0].await(t, "kubectl create configmap counter --from-literal count=0")

	for _, balance := range []string{"load", "hash"} {
		t.Run(balance, func(t *testing.T) {
			for _, m := range c.masters {
				m.write(t, "/etc/xdplb/config.yaml", fmt.Sprintf("vips: [{address: 10.0.0.10, services: [{balance: %s, check: {type: https}}]}]\n", balance))
			}
			empty := c.masters[2]
			empty.run(t, "xdplb drain")
			all := c.client.startInformers(t, watchCount, watchTime)
			empty.run(t, "xdplb undrain")

			began := time.Now()
			for _, goal := range []float64{0.75, 0.5, 0.25, 0.1} {
				for all.unevenness(c.masters) > goal && time.Since(began) < *goawayLimit {
					time.Sleep(100 * time.Millisecond)
				}
				spread, _ := all.spread()
				t.Logf("%.0f%% off after %.0f requests a client: %v", 100*all.unevenness(c.masters), float64(time.Since(began))/float64(meanWatchTime), spread)
			}
		})
	}
}
