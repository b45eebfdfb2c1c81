package e2e

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

const (
	quicPort     = 443
	quicProtocol = "echo"
)

// serveQUIC echoes every stream. Its certificate has the node's name. Without checksum offload it is bound to the VIPs,
// since any DNAT rule then makes Linux spoil the batches in which it sends.
func (d deployment) serveQUIC(path udpPath, nodes ...*fleet.Node) {
	d.t.Helper()
	for _, node := range nodes {
		identity := &tls.Config{Certificates: []tls.Certificate{labtest.Must(workload.SelfSigned(node.Name()))(d.t)}, NextProtos: []string{quicProtocol}}
		labtest.Check(d.t, node.SetSysctl("net.ipv6.ip_nonlocal_bind", "1"))
		for _, address := range map[bool][]netip.Addr{true: {{}}, false: bothVIPs}[path.offloads] {
			listener := labtest.Must(quic.Listen(d.listenUDP(&node.Node, netip.AddrPortFrom(address, quicPort)), identity, nil))(d.t)
			go func() {
				for conn, err := listener.Accept(d.t.Context()); err == nil; conn, err = listener.Accept(d.t.Context()) {
					go echoStreams(d.t.Context(), conn)
				}
			}()
		}
	}
}

func echoStreams(ctx context.Context, conn *quic.Conn) {
	for stream, err := conn.AcceptStream(ctx); err == nil; stream, err = conn.AcceptStream(ctx) {
		_, _ = io.Copy(stream, stream)
		_ = stream.Close()
	}
}

// A quicConn keeps sending, so that any datagram that goes astray for a moment has its effect.
type quicConn struct {
	*quic.Conn
	backend string
}

// dialQUIC connects to both VIPs, until each of the nodes has several connections to each.
func (d deployment) dialQUIC(client *lab.Host, nodes ...*fleet.Node) (conns []quicConn) {
	d.t.Helper()
	const several = 4
	trusting := &tls.Config{InsecureSkipVerify: true, NextProtos: []string{quicProtocol}} //nolint:gosec // The name is all that matters.
	for _, vip := range bothVIPs {
		counts := map[string]int{}
		labtest.Eventually(d.t, func() error {
			socket, target := d.listenUDP(&client.Node, anywhere(0)), net.UDPAddrFromAddrPort(netip.AddrPortFrom(vip, quicPort))
			conn := labtest.Must(quic.Dial(d.t.Context(), socket, target, trusting, &quic.Config{KeepAlivePeriod: 100 * time.Millisecond}))(d.t)
			backend := conn.ConnectionState().TLS.PeerCertificates[0].Subject.CommonName
			conns = append(conns, quicConn{conn, backend})
			counts[backend]++
			if slices.ContainsFunc(nodes, func(n *fleet.Node) bool { return counts[n.Name()] < several }) {
				return fmt.Errorf("the connections to %s are on %v", vip, counts)
			}
			return nil
		})
	}
	return conns
}

func (c quicConn) echo(size int) error {
	stream, err := c.OpenStream()
	if err != nil {
		return err
	}
	if err := stream.SetDeadline(time.Now().Add(10 * workload.DefaultTimeout)); err != nil {
		return err
	}
	var sending sync.WaitGroup
	var sendErr error
	sending.Go(func() {
		_, err := stream.Write(make([]byte, size))
		sendErr = errors.Join(err, stream.Close())
	})
	echoed, err := io.Copy(io.Discard, stream)
	sending.Wait()
	if err = errors.Join(err, sendErr); err == nil && echoed != int64(size) {
		err = fmt.Errorf("%d of %d bytes came back", echoed, size)
	}
	return err
}

func (d deployment) expectQUIC(after string, size int, conns []quicConn) {
	d.t.Helper()
	for _, conn := range conns {
		if err := conn.echo(size); err != nil {
			d.t.Fatalf("after %s, the connection from %s to %s on %s: %v", after, conn.LocalAddr(), conn.RemoteAddr(), conn.backend, err)
		}
	}
}

func TestRealQUICConnectionsSurviveAllButTheirOwnMastersDeath(t *testing.T) {
	onEveryPath(t, "{port: 443, protocol: udp}", func(d deployment, client *lab.Host, path udpPath) {
		holder, others := d.Nodes[0], d.Nodes[1:]
		d.serveQUIC(path, others...)
		d.awaitUDP(quicPort, others, d.Nodes...)
		conns := d.dialQUIC(client, others...)
		d.expectQUIC("the handshake", 100<<10, conns)
		const mostSizeProbes = 20
		if count := d.countOf("too_big", others...); count > uint64(mostSizeProbes*len(conns)) {
			d.t.Errorf("%d replies on %d connections were too big: a batch counts by the size of its datagrams", count, len(conns))
		}

		d.serveQUIC(path, holder)
		d.awaitUDP(quicPort, d.Nodes, d.Nodes...)
		d.expectQUIC("a third server came", 1, conns)

		labtest.Check(d.t, holder.PowerOff())
		d.awaitUDP(quicPort, others, others...)
		d.expectQUIC("the holder's death", 1, conns)

		// Those on the new holder pass no tunnel while they find out how large a datagram may be. They will after the drain.
		conns = append(conns, d.dialQUIC(client, others...)...)
		d.expectQUIC("more handshakes", 100<<10, conns)
		drained := d.holder(fleet.VIP6, others...)
		last := d.Except(holder, drained)[0]
		d.succeed(drained, "drain")
		d.awaitHolder(fleet.VIP6, last, drained)
		d.expectQUIC("a drain", 100<<10, conns)

		labtest.Check(d.t, last.Agent.Kill())
		labtest.Check(d.t, last.StartAgent())
		d.awaitUDP(quicPort, []*fleet.Node{last}, others...)
		d.expectQUIC("a new agent", 1, conns)
	})
}
