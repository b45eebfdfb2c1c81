//go:build kubernetes

package kubernetes

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

const routedPage = "../../docs/routed.md"

// TestRoutedRacks makes the three racks of docs/routed.md, with that page's config and its router.
func TestRoutedRacks(t *testing.T) {
	labtest.Require(t, "frr", fleet.FRR.Installed())
	s := newSite(t)
	router := s.addRacks(t)
	routing := labtest.Must(fleet.StartRouting(t.Context(), fleet.FRR, router, labtest.Example(t, routedPage, "frr")))(t)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(routing.Log())
		}
	})

	c := &cluster{clusterConfig: clusterConfig{Endpoint: fleet.RoutedAPI, ProxyMode: nftablesMode}}
	outsider := labtest.Must(s.lab.AddHost(s.inRack(0, "client", 50)))(t)
	c.client = &client{Host: outsider, endpoint: c.Endpoint, userAgent: "client"}
	for rack := 1; rack <= 3; rack++ {
		c.masters = append(c.masters, s.boot(t, s.inRack(rack, fmt.Sprint("cp", rack), 10+rack)))
	}
	c.prepare(t, s)

	config := labtest.Example(t, routedPage, "yaml")
	c.bootstrap(t, func(m *node) {
		m.write(t, "/root/config.yaml", config)
		// This cluster has the release's image, as from a registry, and a key that is copied.
		const image = "registry.example.com/xdplb:v1"
		m.write(t, "/root/"+imageArchive, released(t, imageArchive))
		m.run(t, ctrImages+"import /root/"+imageArchive+"; "+ctrImages+"tag $("+ctrImages+"list -q | grep localhost/xdplb:) "+image)
		c.install(t, m, "--config /root/config.yaml --image "+image)
	})
	c.awaitHealthy(t)

	runSteps(t, []step{
		{"every apiserver sees the client's address", c.testAudit},
		{"no node takes the VIP for its own", c.testNodeAddresses},
		{"a drain and a new pod break nothing, and that runs the host's hook", func(t *testing.T) { c.testRoutesChange(t, router, config) }},
		{"a master loses power", func(t *testing.T) { c.cutPower(t, c.masters[0]) }},
	})
}

// addRacks returns the router between them. Rack 0 is the client's.
func (s *site) addRacks(t *testing.T) *lab.Host {
	router := lab.HostConfig{Name: "router", Router: true}
	for rack := range 4 {
		s.racks = append(s.racks, labtest.Must(s.lab.AddSwitch())(t))
		router.NICs = append(router.NICs, s.inRack(rack, "", 1).NICs...)
	}
	return labtest.Must(s.lab.AddHost(router))(t)
}

func (s *site) inRack(rack int, name string, number int) lab.HostConfig {
	nic := s.racks[rack].NIC(fmt.Sprintf("10.2.%d.%d/24", rack, number))
	nic.DefaultOffloads = true
	return lab.HostConfig{Name: name, NICs: []lab.NICConfig{nic}, Gateways: []netip.Addr{netip.MustParseAddr(fmt.Sprintf("10.2.%d.1", rack))}}
}

func (c *cluster) testRoutesChange(t *testing.T, router *lab.Host, config string) {
	awaitNextHops := func(count int) {
		await(t, func() error {
			hops, err := fleet.NextHops(router, fleet.RoutedVIP)
			if err == nil && len(hops) != count {
				err = fmt.Errorf("want %d next hops, got %v", count, hops)
			}
			return err
		})
	}
	awaitNextHops(3)
	m := c.masters[1]
	watches := c.client.openWatches(t, c.masters)
	result := c.client.connectDuring(t, func() {
		m.run(t, "xdplb drain")
		awaitNextHops(2)
		m.run(t, "xdplb undrain")
		awaitNextHops(3)

		m.write(t, "/usr/local/bin/hook", "#!/bin/sh\necho $XDPLB_STATE >/root/told\n")
		m.write(t, "/etc/xdplb/config.yaml", config+"  - {address: 10.2.2.200, notify: {command: [/usr/local/bin/hook]}}\n")
		m.run(t, "chmod +x /usr/local/bin/hook && xdplb install")
		m.await(t, "grep -x holder /root/told")
		awaitNextHops(3)
	})
	labtest.Check(t, result.failures())
	requireUnbroken(t, c.masters[0], watches)
}
