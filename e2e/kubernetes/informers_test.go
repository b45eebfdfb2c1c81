//go:build kubernetes

package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"
)

// informers each follow one ConfigMap over an HTTP/2 connection of their own. Like those of client-go, they
// resume a watch from the last version that they saw, and wait about a second after one that has failed.
type informers struct {
	mutex   sync.Mutex
	watches map[string]int // by master
	// reached has each informer's latest count, and gaps describes every count that did not follow the last.
	reached []int
	gaps    []string
	// failures counts the watches that ended with an error.
	failures int
}

type countedMap struct {
	Metadata struct{ ResourceVersion string }
	Data     struct{ Count string }
}

// startInformers follows the ConfigMap named counter for as long as the test runs. Each watch lasts from
// watchTime to twice that.
func (c *client) startInformers(t *testing.T, count int, watchTime time.Duration) *informers {
	all := &informers{watches: map[string]int{}, reached: slices.Repeat([]int{-1}, count)}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for i := range count {
		transport := &http.Transport{
			DialContext:     func(ctx context.Context, _, _ string) (net.Conn, error) { return c.dial(ctx) },
			TLSClientConfig: c.tls.Clone(), ForceAttemptHTTP2: true, TLSHandshakeTimeout: dialTimeout,
		}
		running.Go(func() {
			defer transport.CloseIdleConnections()
			for version := "0"; t.Context().Err() == nil; {
				url := fmt.Sprintf("https://%s/api/v1/namespaces/default/configmaps?watch=1&allowWatchBookmarks=1&fieldSelector=metadata.name=counter"+
					"&resourceVersion=%s&timeoutSeconds=%.0f", c.endpoint, version, (watchTime + rand.N(watchTime)).Seconds())
				if err := all.watch(t.Context(), transport, url, i, &version); err != nil {
					all.locked(func() { all.failures++ })
					time.Sleep(800*time.Millisecond + rand.N(800*time.Millisecond))
				}
			}
		})
		time.Sleep(5 * time.Millisecond)
	}
	all.awaitWatching(t)
	return all
}

func (all *informers) locked(do func()) {
	all.mutex.Lock()
	defer all.mutex.Unlock()
	do()
}

func (all *informers) watch(ctx context.Context, transport http.RoundTripper, url string, informer int, version *string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	master := masterOf(response)
	all.locked(func() { all.watches[master]++ })
	defer all.locked(func() { all.watches[master]-- })

	for events := json.NewDecoder(response.Body); ; {
		var event struct {
			Type   string
			Object countedMap
		}
		if err := events.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if event.Type == "ERROR" { // The version is older than a restarted apiserver's cache.
			*version = "0"
			return nil
		}
		*version = event.Object.Metadata.ResourceVersion
		if count, err := strconv.Atoi(event.Object.Data.Count); err == nil {
			all.locked(func() {
				if last := all.reached[informer]; last >= 0 && count > last+1 {
					all.gaps = append(all.gaps, fmt.Sprintf("from %d to %d", last, count))
				}
				all.reached[informer] = count
			})
		}
	}
}

func (all *informers) spread() (spread map[string]int, failures int) {
	all.locked(func() { spread, failures = maps.Clone(all.watches), all.failures })
	return spread, failures
}

func (all *informers) awaitWatching(t *testing.T) {
	t.Helper()
	await(t, func() error {
		spread, _ := all.spread()
		missing := len(all.reached)
		for _, count := range spread {
			missing -= count
		}
		if missing != 0 {
			return fmt.Errorf("%d informers have no watch: %v", missing, spread)
		}
		return nil
	})
}

// unevenness returns how far the master that is furthest from an equal part of the watches is from it, as a fraction.
func (all *informers) unevenness(masters []*node) (worst float64) {
	spread, _ := all.spread()
	for _, m := range masters {
		worst = max(worst, math.Abs(float64(spread[m.Name()]*len(masters))/float64(len(all.reached))-1))
	}
	return worst
}

// requireEveryCount waits until all have seen the last, and fails if any has skipped one.
func (all *informers) requireEveryCount(t *testing.T, last int) {
	t.Helper()
	await(t, func() (err error) {
		all.locked(func() {
			if least := slices.Min(all.reached); least != last {
				err = fmt.Errorf("an informer is at %d of %d", least, last)
			}
		})
		return err
	})
	all.locked(func() {
		if len(all.gaps) > 0 {
			t.Errorf("informers missed events %d times, as %s", len(all.gaps), all.gaps[0])
		}
	})
}
