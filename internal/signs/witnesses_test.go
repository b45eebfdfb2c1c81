package signs

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

func (r *rig) askWitnesses(about plan.LifeQuery, clients ...netip.Addr) inquiry {
	return r.start(order{Request{Queries: []plan.LifeQuery{about}, WitnessesOn: []table.Ifindex{about.Link}}, clients})
}

// meet leaves an address in the node's neighbour table.
func (r *rig) meet(address netip.Addr) {
	labtest.Eventually(r.t, func() error {
		conn, err := r.node.Dial(r.t.Context(), "udp", netip.AddrPortFrom(address, 9))
		if err != nil {
			return err
		}
		defer conn.Close()
		_, _ = conn.Write(nil)
		if mac, err := r.node.Neighbor(address); mac == nil {
			return errors.Join(err, errors.New("not resolved"))
		}
		return nil
	})
}

func TestNoNeighbourStandsInForAGatewayThatHasAnswered(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, r *rig) {
		router, _ := r.addRouted()
		r.meet(r.addHost(r.lan, 0, 30).Addr())
		peer := r.member(r.addHost(r.lan, 0, 11))
		asking := r.askWitnesses(peer)
		asking.expectAnswers(witnessOn(peer.Link))
		labtest.Check(t, router.PowerOff())
		asking.expectSilence(witnessOn(peer.Link))
	})
}

func TestANeighbourStandsInForAGatewayThatHasNeverAnswered(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, r *rig) {
		router, _ := r.addRouted()
		labtest.Check(t, router.PowerOff())
		r.meet(r.addHost(r.lan, 0, 30).Addr())
		r.askWitnesses(agentless(r.addHost(r.lan, 0, 11))).expectAnswers(witnessOn(0))
	})
}

func TestOnlyItsRouterIsAWitnessForAMachineBehindOne(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, r *rig) {
		router, backend := r.addRouted()
		r.meet(r.addHost(r.lan, 0, 30).Addr())
		labtest.Check(t, router.PowerOff())
		asking := r.askWitnesses(agentless(backend))
		asking.expectSilence(witnessOn(0))
		labtest.Check(t, router.PowerOn())
		asking.expectAnswers(witnessOn(0))
	})
}

func TestAClientIsAWitnessAndAMemberIsNone(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, r *rig) {
		member, client := r.addHost(r.lan, 0, 11), r.addHost(r.lan, 0, 30)
		alias := r.address(0, 111)
		eth0 := labtest.Must(r.netlink(member).LinkByName("eth0"))(t)
		labtest.Check(t, r.netlink(member).AddrAdd(eth0, &netlink.Addr{IPNet: netlink.NewIPNet(alias.AsSlice()), Flags: unix.IFA_F_NODAD}))
		r.meet(member.Addr())
		r.meet(alias)

		clients := []netip.Addr{client.Addr()}
		for dead := range 2 * maxNeighbours {
			clients = append(clients, r.address(0, 40+dead))
		}
		peer := r.member(member)
		asking := r.askWitnesses(peer, clients...)
		asking.expectAnswers(witnessOn(peer.Link))
		labtest.Check(t, client.PowerOff())
		asking.expectSilence(witnessOn(peer.Link))
	})
}

func TestAGuestOnTheNodesOwnBridgeIsNoWitness(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, r *rig) {
		// The node's NIC joins its pods' bridge, on whose subnet a peer and a stranger live.
		pick := func(index uint8) netip.Addr {
			both := r.node.PodAddrs(index)
			if r.family == ipv4Family {
				return both[0]
			}
			return both[1]
		}
		addOutside := func(name string, index uint8) *lab.Host {
			return labtest.Must(r.lan.AddHost(name, netip.PrefixFrom(pick(index), r.bits).String()))(t)
		}
		peer, stranger := addOutside("peer", 10), addOutside("stranger", 11)
		labtest.Must(r.node.AddPod("guest", r.node.PodAddrs(0)...))(t)
		bridge, handle := r.link(r.node, "cni0"), r.netlink(r.node)
		labtest.Check(t, handle.LinkSetMasterByIndex(labtest.Must(handle.LinkByName("eth0"))(t), int(bridge)))
		for _, address := range []netip.Addr{pick(0), peer.Addr(), stranger.Addr()} {
			r.meet(address)
		}

		asking := r.askWitnesses(plan.LifeQuery{Address: peer.Addr(), Link: bridge, MAC: table.MAC(peer.MAC())})
		asking.expectAnswers(witnessOn(bridge))
		labtest.Check(t, r.node.NIC(0).Pull())
		asking.expectSilence(witnessOn(bridge))
	})
}

func TestAGatewayThatOnlyItsRouteCallsOnLinkIsAskedThere(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, r *rig) {
		gateway := r.addHost(r.lan, 1, 1) // It is in none of the node's subnets, and answers no echo.
		link := r.link(r.node, "eth0")
		labtest.Check(t, r.netlink(gateway).RouteAdd(&netlink.Route{
			LinkIndex: int(r.link(gateway, "eth0")), Dst: netlink.NewIPNet(r.node.Addr().AsSlice()),
		}))
		labtest.Check(t, r.netlink(r.node).RouteAdd(&netlink.Route{LinkIndex: int(link), Gw: gateway.Addr().AsSlice(), Flags: unix.RTNH_F_ONLINK}))

		asking := r.askWitnesses(r.member(r.addHost(r.lan, 0, 11)))
		asking.expectAnswers(witnessOn(link))
		labtest.Check(t, gateway.PowerOff())
		asking.expectSilence(witnessOn(link))
	})
}
