package port

import (
	"net"
	"net/netip"
	"testing"
	"time"
)

// The kernel would reply to all of 127.0.0.0/8 from 127.0.0.1, which a connected socket does not take.
func TestAReplyComesFromTheAddressThatWasAsked(t *testing.T) {
	for name, listen := range map[string]string{"both families": "udp", "a kernel without IPv6": "udp4"} {
		t.Run(name, func(t *testing.T) {
			conn, err := net.ListenUDP(listen, nil)
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			if err := askForDestinations(conn); err != nil {
				t.Fatal(err)
			}
			server := UDP{&binding[*net.UDPConn]{socket: conn, bound: true}}
			asked := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.2"), netip.MustParseAddrPort(conn.LocalAddr().String()).Port())
			client, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(asked))
			if err != nil {
				t.Fatal(err)
			}
			defer client.Close()

			_, _ = client.Write([]byte("question"))
			buffer := make([]byte, 16)
			question, err := server.ReceiveDatagram(buffer)
			if err == nil {
				err = server.Reply(question, []byte("answer"))
			}
			if err != nil {
				t.Fatal(err)
			}
			_ = client.SetReadDeadline(time.Now().Add(10 * time.Second))
			if size, err := client.Read(buffer); err != nil || string(buffer[:size]) != "answer" {
				t.Errorf("%q, %v", buffer[:size], err)
			}
		})
	}
}
